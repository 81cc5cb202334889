"""A column's outermost values and how often each occurs: where missing-value codes would be."""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array

KEPT_AT_EACH_END = 16  # more than the longest answer scale, with its codes


@dataclass(frozen=True, eq=False)
class Tally:
    """Distinct `values`, ascending, with their `counts`, among `n_observed` cells.

    Where there are many, only the lowest and the highest are kept, so a stream needs no memory.
    """

    values: Array
    counts: Array
    n_observed: int


def tally(column: Array) -> Tally:
    observed = column[~np.isnan(column)]
    values, counts = np.unique(observed, return_counts=True)
    return _trimmed(values.astype(float), counts, len(observed))


def combine(*tallies: Tally) -> Tally:
    """The tally of all these cells together."""
    values, index = np.unique(np.concatenate([t.values for t in tallies]), return_inverse=True)
    counts = np.bincount(index, np.concatenate([t.counts for t in tallies]))
    return _trimmed(values, counts, sum(t.n_observed for t in tallies))


def _trimmed(values: Array, counts: Array, n_observed: int) -> Tally:
    if len(values) > 2 * KEPT_AT_EACH_END:
        ends = np.arange(-KEPT_AT_EACH_END, KEPT_AT_EACH_END) % len(values)
        ends.sort()
        values, counts = values[ends], counts[ends]
    return Tally(values, counts, n_observed)
