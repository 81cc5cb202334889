"""Finding values that are likely to be codes for a missing response, such as -99.

There are two signs: a conventional value far from the rest of its column, and a value beyond a gap
in an otherwise unbroken response scale. docs/files.md gives the rules in words.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names, as_frame, as_names, as_rows, check_finite, positions
from fa_pymc.display import listing

KEPT_AT_EACH_END = 16  # more than the longest response scale, with its codes

EXCERPT_ROWS = 1000  # a rule that holds in this many rows is no accident
REAL_VALUES = "real_values"  # the key, in a DataFrame's attrs, of the values declared to be real

_REPEATED_DIGITS = [int(str(digit) * length) for digit in range(5, 10) for length in range(2, 10)]
_NINES = [10**length - less for length in range(2, 10) for less in (2, 3, 4)]  # 98, 997, 9996
_FRACTIONS = [9.99, 99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99]
_POSITIVE = [*_REPEATED_DIGITS, *_NINES, *_FRACTIONS]
_CONVENTIONAL = {*_POSITIVE, *(-code for code in _POSITIVE), *range(-9, 0)}
_SINGLE_PRECISION_FRACTIONS = np.array([*_FRACTIONS, *np.negative(_FRACTIONS)], np.float32)

MOST_LEVELS = 11  # the longest response scale: 0 to 10
MOST_CODES = 4  # surveys tell apart a few reasons for not answering
ENOUGH = 10  # fewer values than this say little about a column's range
FALSE_ALARM_RATE = 1e-4  # for a table whose gaps arise by chance
BATTERY_COLUMNS = 300  # enough to show the scale that a table's items share
CACHED_VALUES = 2**13  # three blocks of this size fit in a processor's cache
SAMPLE_ROWS = 1000  # enough to see every level of a response scale
FEW_NEW_ROWS = 30  # more show their codes by themselves
FAR_FROM_FIT = 10  # standard deviations


# What is kept of the rows for screening. It is never saved.


@dataclass(frozen=True, eq=False)
class Tally:
    """Distinct `values`, ascending, with their `counts`, among `n_observed` values.

    Where there are many, only the lowest and the highest are kept, so a stream needs no memory.
    """

    values: Array
    counts: Array
    n_observed: int


def tally(column: Array) -> Tally:
    is_observed = ~np.isnan(column)
    n_observed, is_kept = np.count_nonzero(is_observed), is_observed
    if len(column) > 10 * SAMPLE_ROWS:  # a sample shows which values need not be sorted
        ends = tally(column[np.linspace(0, len(column) - 1, SAMPLE_ROWS, dtype=int)]).values
        if len(ends) == 2 * KEPT_AT_EACH_END:
            is_kept = (column <= ends[KEPT_AT_EACH_END - 1]) | (column >= ends[KEPT_AT_EACH_END])
    values, counts = np.unique(column[is_kept], return_counts=True)
    return _trimmed(values.astype(float), counts, int(n_observed))


def pool_tallies(*tallies: Tally) -> Tally:
    """The tally of all these columns together."""
    values, index = np.unique(np.concatenate([t.values for t in tallies]), return_inverse=True)
    counts = np.bincount(index, np.concatenate([t.counts for t in tallies]))
    return _trimmed(values, counts, sum(t.n_observed for t in tallies))


def _trimmed(values: Array, counts: Array, n_observed: int) -> Tally:
    if len(values) > 2 * KEPT_AT_EACH_END:
        ends = np.r_[:KEPT_AT_EACH_END, -KEPT_AT_EACH_END:0]
        values, counts = values[ends], counts[ends]
    return Tally(values, counts, n_observed)


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Some `rows`; each column's tally, unless codes are already ruled out; the `real` values."""

    rows: Array
    tallies: tuple[Tally, ...] = ()
    real: frozenset[float] = frozenset()

    @classmethod
    def of(cls, values: Array, tallies: Iterable[Tally] = (), real: Iterable[float] = ()) -> Self:
        """An excerpt with evenly spaced rows of `values` (n, p)."""
        spaced = np.linspace(0, len(values) - 1, min(len(values), EXCERPT_ROWS), dtype=int)
        return cls(values[spaced], tuple(tallies), frozenset(real))

    def merge(self, other: "Excerpt") -> "Excerpt":
        tallies = self.tallies or other.tallies
        if self.tallies and other.tallies:
            tallies = tuple(map(pool_tallies, self.tallies, other.tallies))
        return Excerpt.of(np.vstack([self.rows, other.rows]), tallies, self.real | other.real)

    def select(self, columns: Array) -> "Excerpt":
        tallies = tuple(self.tallies[j] for j in columns) if self.tallies else ()
        return Excerpt(self.rows[:, columns], tallies, self.real)


def declared_real(data: object) -> frozenset[float]:
    return frozenset(getattr(data, "attrs", {}).get(REAL_VALUES, ()))


# The checks


def check_rows(values: Array, names: Names, real: Collection[float]) -> None:
    """Raise a ValueError if the rows (n, p) hold a likely code that is not among `real`.

    Only the columns that could hold a code are tallied, so clean data cost one pass.
    """
    tallies = {j: tally(values[:, j]) for j in _columns_with_gaps(values)}
    if any(_has_few_levels(found) for found in tallies.values()):  # the others are evidence too
        others = [j for j in range(len(names)) if j not in tallies][:BATTERY_COLUMNS]
        tallies |= {j: tally(values[:, j]) for j in others}
    order = sorted(tallies)
    check_tallies([tallies[j] for j in order], tuple(names[j] for j in order), real)


def check_tallies(tallies: Sequence[Tally], names: Names, real: Collection[float]) -> None:
    """Refuse a likely code that is not among `real`, given each column's tally."""
    _refuse(find_codes(tallies), names, real)


def check_labels(labels: Sequence[object], name: object, real: Collection[float]) -> None:
    """Refuse a code among group labels. They may have gaps, so only a far, usual one counts."""
    if labels and all(isinstance(label, int | float) for label in labels):
        codes = _far_conventional_values(tally(np.array(labels, dtype=float)))
        _refuse({code: [0] for code in codes}, (name,), real)


def check_against_fit(values: Array, scores: Array, names: Names, real: Collection[float]) -> None:
    """Refuse a code in new rows that are too few to show it, if its z-score is extreme."""
    if len(values) >= FEW_NEW_ROWS:
        return
    found = defaultdict(list)
    for j, column in enumerate(values.T):
        for value in np.unique(column[np.abs(scores[:, j]) > FAR_FROM_FIT]).tolist():
            if abs(value) > 9 and _as_typed(value) in _CONVENTIONAL:
                found[_as_typed(value)].append(j)
    _refuse(found, names, real)


def _refuse(found: dict[float, list[int]], names: Names, real: Collection[float]) -> None:
    codes = {code: where for code, where in found.items() if code not in real}
    if not codes:
        return
    places = "; ".join(
        f"{code:.10g} in {listing(names[j] for j in columns)}" for code, columns in codes.items()
    )
    as_option = ",".join(f"{code:.10g}" for code in codes)
    as_list = f"[{as_option.replace(',', ', ')}]"
    raise ValueError(
        f"Likely missing-value codes, set apart from the other values: {places}. If they mean "
        f"missing, pass --missing {as_option} for every column or --missing COLUMNS={as_option} "
        f"for some (in Python: missing={as_list} in read_table, or data.replace({as_list}, "
        f"np.nan)). If they are real, pass --real {as_option} (in Python: real={as_list} in "
        f"read_table, or fa.declare_real(data, {as_list})). Correct any that is a typing error."
    )


def find_codes(tallies: Sequence[Tally]) -> dict[float, list[int]]:
    """Each likely code, and the positions of the columns in which it stands apart."""
    scales = [found for found in tallies if _has_few_levels(found)]
    # A rare code shows better in a whole battery than in any one of its items.
    batteries = defaultdict(list)
    for found in scales:
        if (found.values >= 0).any():
            batteries[found.values[found.values >= 0][0]].append(found)
    pooled = [pool_tallies(*members) for members in batteries.values()]

    codes = {code for found in tallies for code in _far_conventional_values(found)}
    for found in scales + pooled:
        codes.update(_values_beyond_scale(found, FALSE_ALARM_RATE / len(scales)))
    places = {
        _as_typed(code): [j for j, found in enumerate(tallies) if _stands_apart(code, codes, found)]
        for code in sorted(codes)
    }
    return {code: columns for code, columns in places.items() if columns}


def _stands_apart(code: float, codes: set[float], found: Tally) -> bool:
    """Whether the column has this code, with a gap between it and the values that are not codes."""
    if code not in found.values:
        return False
    others = [value for value in found.values if value not in codes]
    return bool(others) and not others[0] - 1 <= code <= others[-1] + 1


def _as_typed(value: float) -> float:
    """-99.9 for what single precision makes of it."""
    if value % 1 and np.float32(value) in _SINGLE_PRECISION_FRACTIONS:
        return round(value, 2)
    return value


def _far_conventional_values(found: Tally) -> list[float]:
    """The conventional values at either end of a column that lie far from the rest."""
    values = found.values.tolist()
    first, last = 0, len(values) - 1  # the ends of the rest
    while first < last and _as_typed(values[first]) in _CONVENTIONAL:
        first += 1
    while first < last and _as_typed(values[last]) in _CONVENTIONAL:
        last -= 1
    # A real value may be conventional too, so the innermost ones are given back one by one.
    while first > 0 and not _is_far(found, slice(0, first), slice(first, last + 1)):
        first -= 1
    while last < len(values) - 1 and not _is_far(
        found, slice(last + 1, None), slice(first, last + 1)
    ):
        last += 1
    return values[:first] + values[last + 1 :]


def _is_far(found: Tally, outer: slice, inner: slice) -> bool:
    """Whether the `outer` values, all conventional, are too far from the `inner` to be real."""
    codes, rest = found.values[outer], found.values[inner]
    is_below = codes[0] < rest[0]
    code = codes[-1] if is_below else codes[0]
    gap = rest[0] - code if is_below else code - rest[-1]
    spread, n_codes = rest[-1] - rest[0], found.counts[outer].sum()
    n_others = found.n_observed - n_codes
    is_only_negative = code < 0 <= rest[0]
    if gap <= 1 or len(rest) < 2:
        return False
    if code <= -66 or code >= 996:  # hardly ever real, so that one is enough
        if is_only_negative or gap > spread:
            return True
    elif abs(code) > 9 and n_others >= ENOUGH and gap > 3 * spread:
        # Skewed counts have lone outliers of their own, and one may happen to be 77.
        is_skewed_count = rest[0] == 0 and rest[-1] % 1 == 0 and found.counts[inner][-1] < 3
        if n_codes > 1 or code < 0 or not is_skewed_count:
            return True
    # In a finely graded column, the same value again and again is no ordinary outlier.
    is_repeated = found.counts[outer].max() >= 3
    return bool(is_repeated and len(rest) >= ENOUGH and (is_only_negative or gap > spread / 4))


def _has_few_levels(found: Tally) -> bool:
    values = found.values
    return 2 <= len(values) <= MOST_LEVELS + MOST_CODES and all(map(float.is_integer, values))


def _values_beyond_scale(found: Tally, rate: float) -> list[float]:
    """The few values outside a response scale, if the gap before them is unlikely by chance."""
    values = found.values
    runs = np.split(np.arange(len(values)), np.flatnonzero(np.diff(values) > 1) + 1)
    scale = next((run for run in runs if _is_response_scale(values[run])), None)
    if scale is None:
        return []
    outside = np.delete(values, scale)
    look_like_codes = all(value in _CONVENTIONAL or value in (7, 8, 9) for value in outside)
    is_mostly_scale = len(scale) > max(len(outside), 2)
    is_symmetric = np.array_equal(values, -values[::-1])  # as -2, -1, 1, 2
    if len(outside) > MOST_CODES or is_symmetric or not (look_like_codes or is_mostly_scale):
        return []
    beyond: list[float] = []
    below, above = np.arange(scale[0]), np.arange(scale[-1] + 1, len(values))
    for inner, outer in [(scale[::-1], below[::-1]), (scale, above)]:
        if len(outer) and _log_chance_of_gap(found, inner, outer[0]) < np.log(rate):
            beyond += values[outer].tolist()
    return beyond


def _is_response_scale(levels: Array) -> bool:
    """Whether consecutive whole numbers start at 0 or 1, or are centred on 0."""
    return 2 <= len(levels) <= MOST_LEVELS and levels[0] in (0, 1, -levels[-1])


def _log_chance_of_gap(found: Tally, scale: Array, outlier: int) -> float:
    """Roughly, how likely a count with a smooth tail is to leave this gap empty.

    `scale` runs toward the gap. The tail would put about m = (last count) × (its ratio to the one
    before, at most ½) on the first empty level, which stays empty with probability exp(−m). Each
    of the g empty levels is also at least as likely as the outlier, so its c values all avoid them
    with probability at most (g + 1)^−c.
    """
    before_last, last = found.counts[scale[-2:]]
    expected = last * min(last / before_last, 0.5)
    n_empty = abs(found.values[outlier] - found.values[scale[-1]]) - 1
    # A single outlier had to fall somewhere, so only its repeats count.
    return float(-expected - (found.counts[outlier] - 1) * np.log(n_empty + 1))


def _columns_with_gaps(values: Array) -> list[int]:
    """The columns that end in a whole number or a code, and may have a gap of more than 1."""
    if not values.size or values.dtype.kind == "b":
        return []
    ends = _extremes(values).astype(float)
    with np.errstate(over="ignore"):
        is_fraction_code = np.isin(ends.astype(np.float32), _SINGLE_PRECISION_FRACTIONS)
    columns = np.flatnonzero(((ends == np.round(ends)) | is_fraction_code).any(axis=0))
    sample = values[:: max(len(values) // SAMPLE_ROWS, 1), columns]
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.diff(np.sort(np.vstack([sample, ends[:, columns]]), axis=0), axis=0)
    return columns[(steps > 1).any(axis=0)].tolist()


def _extremes(values: Array) -> Array:
    """Each column's least and greatest value (2, p), ignoring NaN."""
    n, p = values.shape
    step = CACHED_VALUES // p
    if not values.flags.c_contiguous or not 1 < step < n:
        return np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
    # NumPy is slow along short rows, so blocks of rows are compared cell by cell first.
    least, greatest = values[-step:].copy(), values[-step:].copy()
    for start in range(0, n - step, step):
        block = values[start : start + step]
        np.fmin(least, block, out=least)
        np.fmax(greatest, block, out=greatest)
    return np.array([np.fmin.reduce(least), np.fmax.reduce(greatest)])


def rows_for(rows: Any, names: Names) -> tuple[Array, Any]:
    """New rows (n, p) in the order of `names`, and their index. Other columns are ignored."""
    rows = as_frame(rows)
    if isinstance(rows, pd.DataFrame):
        rows = rows.iloc[:, positions(as_names(rows.columns), names, "rows")]
    values = as_rows(rows)[0].astype(float, copy=False)
    if values.shape[1] != len(names):
        raise ValueError(f"rows must have {len(names)} variables; got {values.shape[1]}.")
    check_finite(values, names)
    check_rows(values, names, declared_real(rows))
    return values, getattr(rows, "index", pd.RangeIndex(len(values)))
