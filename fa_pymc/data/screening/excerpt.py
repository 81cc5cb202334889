"""What the screens need to know of the rows, beyond their moments. It is never saved."""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.screening.tally import Tally, combine, tally

EXCERPT_ROWS = 1000  # a rule that holds in this many rows is no accident
REAL_VALUES = "real_values"  # the key, in a DataFrame's attrs, of the values declared to be real


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Some `rows`; each column's tally, unless codes are already ruled out; the `real` values."""

    rows: Array
    tallies: tuple[Tally, ...] = ()
    real: frozenset[float] = frozenset()

    def select(self, columns: Array) -> "Excerpt":
        tallies = tuple(self.tallies[j] for j in columns) if self.tallies else ()
        return Excerpt(self.rows[:, columns], tallies, self.real)


def declared_real(data: object) -> frozenset[float]:
    return frozenset(getattr(data, "attrs", {}).get(REAL_VALUES, ()))


def excerpt_of_table(values: Array) -> Excerpt:
    """For a whole table that has been screened for codes. One that is wide needs no rows."""
    n, p = values.shape
    return Excerpt(_spaced_rows(values if n > p else values[:0]))


def excerpt_of_chunk(values: Array, real: frozenset[float]) -> Excerpt:
    """For part of a table, since codes can be judged only once all the parts are in."""
    return Excerpt(_spaced_rows(values), tuple(map(tally, values.T)), real)


def merge_excerpts(first: Excerpt | None, second: Excerpt | None) -> Excerpt | None:
    if first is None or second is None:
        return first or second
    tallies = first.tallies or second.tallies
    if first.tallies and second.tallies:
        tallies = tuple(map(combine, first.tallies, second.tallies))
    rows = _spaced_rows(np.vstack([first.rows, second.rows]))
    return Excerpt(rows, tallies, first.real | second.real)


def _spaced_rows(values: Array) -> Array:
    return values[np.linspace(0, len(values) - 1, min(len(values), EXCERPT_ROWS), dtype=int)]
