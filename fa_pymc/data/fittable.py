"""Refusing data that no factor model can be fitted to, by naming the columns at fault."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names, batches
from fa_pymc.data.moments import Moments
from fa_pymc.data.saturated import stand_in
from fa_pymc.data.standardized import Standardized
from fa_pymc.data.tolerances import SINGULAR
from fa_pymc.display import count, listing, visible

CLEARLY_INDEPENDENT = 1e-4  # a share of variance, given the earlier columns
SAME_PROJECTION = 1e-4  # copies differ by about √SINGULAR, so this is generous
PAIR_MATRICES = 10  # held at once, with an entry for each pair of columns
SPARE_ROWS = 10  # rows beyond the number of columns, before a dependence is believed

MOST_DECIMALS = 8
ROUNDING_VARIANCE = 0.2  # in squared units of rounding: 1/12 is usual, and halves give 1/8
SIGNIFICANT = 1e-5  # a share of a value: what writing six significant digits loses
UNEXPLAINED_WITH_GAPS = 0.25  # a few steps of EM leave a total less of its variance than this
UNEXPLAINED_WITHOUT_ROWS = 0.01  # where rows cannot decide, only a close match is worth a word
CHANCE = 1e-5  # that an ordinary item matches a total in every row
LONGEST_RUN = 100  # of neighbouring columns that are tried as a mean's items
N_SIZES_TRIED = 3  # sampling error can put the number of items out by one or two


@dataclass(frozen=True, eq=False)
class Total:
    """`column` is the "sum" or "mean" of `items`, times `signs`: −1 for a reversed item."""

    column: int
    kind: str
    items: Array
    signs: Array

    @property
    def weights(self) -> Array:
        return self.signs / len(self.items) if self.kind == "mean" else self.signs


def check_fittable(moments: Moments) -> None:
    """Raise a ValueError for empty, constant, copied or dependent columns."""
    if moments.n_obs < 2:
        raise ValueError(
            f"data has {count(moments.n_obs, 'observation')} with values; give at least 2."
        )
    if moments.n_obs == 2 and len(moments.names) > 1:
        raise ValueError(
            "data has 2 observations, so all its variables correlate perfectly; give more."
        )
    data = moments.standardized
    # A spread within a few roundings of the mean is what arithmetic leaves of a constant.
    constant = np.sqrt(data.variance) <= 4 * np.finfo(float).eps * np.abs(data.center)
    for faulty, fault in [
        (data.counts == 0, "Empty columns, with every value missing: {}. Drop them."),
        (~np.isfinite(data.variance), "Values too large to square in {}. Rescale them."),
        (constant, "Constant columns, with no variance to explain: {}. Drop them."),
    ]:
        if faulty.any():
            raise ValueError(fault.format(_named(np.flatnonzero(faulty), moments.names)))
    _check_independence(moments)
    if moments.excerpt is None and (totals := suspect_totals(data)):
        display.warn(
            f"Columns are almost linearly dependent: {_describe(totals, moments.names)}, or nearly."
            " If a column is derived from others, drop it: it distorts the factors.",
        )
    if moments.n_empty_rows:
        display.warn(
            f"Left out {count(moments.n_empty_rows, 'observation')} with every value missing.",
        )


def _check_independence(moments: Moments) -> None:
    data, names = moments.standardized, moments.names
    pair = _copies_in_complete_data(data) if data.is_complete else _copies_with_gaps(data)
    if pair is not None:
        raise ValueError(
            f"Columns {_named(pair, names)} are copies or multiples of each other, which makes the "
            "likelihood unbounded. Drop one of them."
        )
    dependent = find_dependent(data)
    totals = [] if moments.excerpt is None else find_totals(data, moments.excerpt.rows)
    if dependent is None and not totals:
        return
    fault = "Columns are linearly dependent up to rounding"
    if dependent is not None:
        fault = f"Columns {_named(dependent, names)} are linearly dependent"
    remedy = "Drop the derived column, such as a total of the others."
    if totals:
        derived = listing((names[total.column] for total in totals), most=len(totals))
        remedy = f"Drop {derived} (--exclude on the command line): {_describe(totals, names)}."
    raise ValueError(f"{fault}, so their residuals cannot be independent. {remedy}")


def _describe(totals: list[Total], names: Names, most: int = 5) -> str:
    return "; ".join(
        f"{visible(names[total.column])} is the {total.kind} of {_named(total.items, names)}"
        + (", some reversed" if (total.signs < 0).any() else "")
        for total in totals[:most]
    )


def _named(columns: Array, names: Names) -> str:
    return listing(names[j] for j in columns)


# Exact copies and linear combinations


def find_dependent(data: Standardized) -> Array | None:
    """The columns that take part in an exact linear dependence, if there is one."""
    if data.n_obs <= data.n_variables:
        return None
    if not data.is_complete:
        return _dependent_with_gaps(data)
    if data.pivots.min() > CLEARLY_INDEPENDENT:
        return None
    return _null_space_columns(data.dense())


def _null_space_columns(covariance: Array) -> Array | None:
    spectrum, vectors = np.linalg.eigh(covariance)
    if spectrum[0] >= SINGULAR:
        return None
    weights = np.linalg.norm(vectors[:, spectrum < SINGULAR], axis=1)
    return np.flatnonzero(weights > 10 * np.sqrt(SINGULAR) * weights.max())


def _dependent_with_gaps(data: Standardized) -> Array | None:
    """EM suggests the columns, by its direction of least variance. Rows with them all decide."""
    weights = np.abs(np.linalg.eigh(stand_in(data).covariance).eigenvectors[:, 0])
    columns = np.flatnonzero(weights > weights.max() / 20)
    stack = data.stack
    has_all = stack.observed[:, columns].all(axis=1)[stack.missingness]
    values, mean_weights = stack.values[has_all][:, columns], stack.mean_weights[has_all]
    n = mean_weights @ mean_weights
    if n < len(columns) + SPARE_ROWS:
        return None
    mean = mean_weights @ values / n
    covariance = values.T @ values / n - np.outer(mean, mean)
    if covariance.diagonal().min() < CLEARLY_INDEPENDENT:  # constant in these rows only
        return None
    dependent = _null_space_columns(covariance)
    return None if dependent is None else columns[dependent]


def _copies_in_complete_data(data: Standardized) -> Array | None:
    """Copies are equal up to sign, in R or in the rows, so random projections pair them."""
    if data.pivots.min() > SINGULAR:
        return None
    rows = data.dense() if data.blocks else data.rows
    projections = np.abs(np.random.default_rng(0).standard_normal((4, len(rows))) @ rows).T
    order = np.argsort(projections[:, 0])
    projections, tolerance = projections[order], SAME_PROJECTION * projections.max()
    for lag in range(1, data.n_variables):
        distances = np.abs(projections[lag:] - projections[:-lag])
        if distances[:, 0].min() > tolerance:
            break
        for i in np.flatnonzero(distances.max(axis=1) <= tolerance):
            a, b = pair = np.sort(order[[i, i + lag]])
            r = data.dense()[a, b] if data.blocks else np.mean(data.rows[:, a] * data.rows[:, b])
            if 1 - r**2 < SINGULAR:
                return pair
    return None


def _copies_with_gaps(data: Standardized) -> Array | None:
    """A pair that is perfectly correlated wherever both are observed, if that is often enough."""
    stack, p = data.stack, data.n_variables
    values, seen = stack.values, stack.observed[stack.missingness]
    sums = values * stack.mean_weights[:, None]
    counts = seen * stack.mean_weights[:, None] ** 2
    squares = values**2
    for some in batches(p, PAIR_MATRICES * p):
        # Entry (a, b) of each matrix is a sum over the rows that observe both columns.
        n = np.maximum(counts[:, some].T @ seen, 1)
        sum_a, sum_b = sums[:, some].T @ seen, seen[:, some].T @ sums
        scatter_a = squares[:, some].T @ seen - sum_a**2 / n
        scatter_b = seen[:, some].T @ squares - sum_b**2 / n
        cross = values[:, some].T @ values - sum_a * sum_b / n
        # Half the rows of the sparser column, but more than 3, and 20 are always enough.
        enough = n > np.clip(np.minimum.outer(data.counts[some], data.counts) / 2, 3, 20)
        varying = np.minimum(scatter_a, scatter_b) > SINGULAR * n
        copies = enough & varying & (cross**2 > (1 - SINGULAR) * scatter_a * scatter_b)
        copies[np.arange(len(some)), some] = False
        if copies.any():
            a, b = np.argwhere(copies)[0]
            return np.array([some[a], b])
    return None


# Sums and means of other columns, up to their rounding. The regression of each column on the others
# suggests its items. The column must then match their sum or mean in every row, so columns that are
# merely collinear pass.


def find_totals(data: Standardized, rows: Array) -> list[Total]:
    """The totals that some of the data's `rows`, in their own units, bear out."""
    if data.n_obs <= data.n_variables or not len(rows):
        return []
    units = _rounding_units(rows)
    if data.is_complete and not units.any():
        return []
    # The share of its variance that a total could leave unexplained; its items are rounded too.
    most_unexplained = ROUNDING_VARIANCE * units**2 / data.variance + 100 * SIGNIFICANT**2
    if ((units > 0) & (units < 1)).any():
        most_unexplained = np.maximum(most_unexplained, UNEXPLAINED_WITHOUT_ROWS)
    if not data.is_complete:
        most_unexplained += UNEXPLAINED_WITH_GAPS
    found: dict[int, Total] = {}
    # One total can hide another of the same items, so look again without those found.
    while True:
        columns = np.setdiff1d(np.arange(data.n_variables), list(found))
        n_known = len(found)
        for total in _suggestions(data, columns, most_unexplained):
            is_new = total.column not in found and not _restates(total, found)
            if is_new and _holds_in_rows(total, rows, units):
                found[total.column] = total
        if len(found) == n_known:
            return [found[column] for column in sorted(found)]


def suspect_totals(data: Standardized) -> list[Total]:
    """What look like totals in a covariance matrix, where there are no rows to decide."""
    p, limit = data.n_variables, UNEXPLAINED_WITHOUT_ROWS
    if not data.is_complete or data.n_obs <= 2 * p or data.pivots.min() > p * limit:
        return []
    found: dict[int, Total] = {}
    for total in _suggestions(data, np.arange(p), np.full(p, limit)):
        columns = np.append(total.items, total.column)
        contrast = np.append(total.weights, -1) * data.scale[columns] / data.scale[total.column]
        unexplained = contrast @ data.dense()[np.ix_(columns, columns)] @ contrast
        if unexplained < limit and not _restates(total, found):
            found.setdefault(total.column, total)
    return list(found.values())


def _restates(total: Total, found: dict[int, Total]) -> bool:
    """Whether this only solves a known total for one of its items."""
    return any(total.column in found[item].items for item in total.items if item in found)


def _suggestions(data: Standardized, columns: Array, most_unexplained: Array) -> Iterator[Total]:
    """For each of `columns` that the others nearly determine, the totals nearest its regression.

    With P the inverse of the correlation matrix, column j has the unexplained share 1/Pⱼⱼ and the
    standardised weights −Pⱼᵢ/Pⱼⱼ. The best explained come first: a total before its items.
    """
    correlation = data.dense() if data.is_complete else stand_in(data).covariance
    precision = np.linalg.inv(
        correlation[np.ix_(columns, columns)] + SINGULAR * np.eye(len(columns))
    )
    unexplained, scale = 1 / precision.diagonal(), data.scale[columns]
    for j in np.argsort(unexplained):
        if unexplained[j] > most_unexplained[columns[j]]:
            continue
        weights = -precision[j] * unexplained[j] * scale[j] / scale
        weights[j] = 0
        for kind, items in _nearest_totals(weights):
            yield Total(int(columns[j]), kind, columns[items], np.sign(weights[items]))
        for run in _nearest_runs(weights, j):
            yield Total(int(columns[j]), "mean", columns[run], np.ones(len(run)))


def _nearest_totals(weights: Array) -> Iterator[tuple[str, Array]]:
    """The items of the sums and the means whose weights are nearest to these, signs aside.

    With c on m items and 0 elsewhere, the squared distance is a constant + mc² − 2cΣ|w|.
    """
    order = np.argsort(-np.abs(weights))[: np.count_nonzero(weights)]
    sizes, sums = np.arange(1, len(order) + 1), np.cumsum(np.abs(weights[order]))
    for kind, distances in [("sum", sizes - 2 * sums), ("mean", (1 - 2 * sums) / sizes)]:
        for m in sizes[np.argsort(distances)[:N_SIZES_TRIED]]:
            if m > 1:
                yield kind, np.sort(order[:m])


def _nearest_runs(weights: Array, own: int) -> list[Array]:
    """The runs of neighbouring columns whose mean is nearest, which resists sampling error."""
    others = np.delete(np.arange(len(weights)), own)
    sums = np.cumulative_sum(weights[others], include_initial=True)
    runs = []
    for m in range(2, min(len(others), LONGEST_RUN) + 1):
        distances = (1 - 2 * (sums[m:] - sums[:-m])) / m
        runs.append((distances.min(), distances.argmin(), m))
    return [others[first : first + m] for _, first, m in sorted(runs)[:N_SIZES_TRIED]]


def _holds_in_rows(total: Total, rows: Array, units: Array) -> bool:
    """Whether the column is within its rounding of the total, in enough rows to rule out chance."""
    cells = rows[:, np.append(total.items, total.column)].astype(float)
    cells = cells[~np.isnan(cells).any(axis=1)]
    if len(cells) < len(total.items) + SPARE_ROWS:
        return False
    items, column = cells[:, :-1], cells[:, -1]
    exact = items @ total.weights
    width = _width_of_rounding(total, units) + SIGNIFICANT * np.abs(column).max()
    # Reversing an item adds a constant, so only the range of the errors counts. A binary column
    # is spared: among ordered binary items, each is the rounded mean of its neighbours.
    if np.ptp(column - exact) > width or len(np.unique(column)) < 3:
        return False
    # An ordinary item would match in each row about as often as these items do.
    deviations = items * total.signs - exact[:, None]
    share_matching = np.mean(np.abs(deviations - np.median(deviations, axis=0)) <= width / 2)
    at_most = share_matching + 1 / np.sqrt(len(cells))  # two standard errors more
    return bool(len(cells) * np.log(at_most) < np.log(CHANCE))


def _width_of_rounding(total: Total, units: Array) -> float:
    """The range of the errors that rounding can leave between a column and its total.

    Whole-number items are exact. Others may have been rounded after the total was taken. Their
    errors add in squares, and twice the root of the squared units is seven standard deviations.
    """
    item_units = np.where(units[total.items] < 1, units[total.items], 0) * np.abs(total.weights)
    return float(units[total.column] + min(item_units.sum(), 2 * np.linalg.norm(item_units)))


def _rounding_units(rows: Array) -> Array:
    """The coarsest of 1, 0.1, 0.01, ... that each column is rounded to (p,); 0 if there is none."""
    units = np.zeros(rows.shape[1])
    columns = np.flatnonzero(_is_rounded(rows[:20], MOST_DECIMALS))  # spares continuous data
    for decimals in range(MOST_DECIMALS + 1):
        if not len(columns):
            break
        is_rounded = _is_rounded(rows[:, columns], decimals)
        units[columns[is_rounded]] = 10.0**-decimals
        columns = columns[~is_rounded]
    return units


def _is_rounded(rows: Array, decimals: int) -> Array:
    """True (p,) for the columns that are rounded to `decimals`, in double or single precision."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.round(rows.astype(float), decimals)
        matches = (rounded == rows) | (rounded.astype(np.float32) == rows)
    return (matches | np.isnan(rows)).all(axis=0)
