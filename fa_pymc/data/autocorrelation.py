"""Whether rows follow on from each other, as in a time series, and so are not independent.

Sorting independent rows by a group or a score also makes neighbours alike. But there a row is no
nearer to the next than to one a few places on, whereas in a series it is. So a column counts as
dependent if its lag-1 autocorrelation is strong, and a sign test finds it further from the value
LAG rows on than from the next.
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments

MOST_ROWS, MOST_COLUMNS = 5000, 200  # the first rows of evenly spaced columns are evidence enough
LEAST_ROWS = 20
LAG = 5
STRONG = 0.5  # at this autocorrelation, a mean has three times the variance that independence gives
CHANCE = 3.0  # standard errors, 1/√n each, that it must also exceed
SIGN_TEST = 2.5  # the z-score that the sign test must exceed
SHARE_OF_COLUMNS = 1 / 3  # this many, and at least two, must be dependent

type Autocorrelation = str  # the finding, in sentences


def dependent_rows(data: GroupedMoments) -> Autocorrelation | None:
    """Sentences on the first group whose rows are dependent; None if none is, or without rows.

    The rows of one cluster may be dependent, so only the first of each is examined.
    """
    for moments in data.groups.values():
        if moments.source is None:
            continue
        values, _, clusters = moments.source.first_chunk()
        if clusters is not None:
            values = values[np.sort(np.unique(clusters, return_index=True)[1])]
        if found := find_autocorrelation(values):
            return found
    return None


def find_autocorrelation(values: Array) -> Autocorrelation | None:
    """Sentences on the autocorrelation of rows (n, p); None if they seem independent."""
    rows = values[:MOST_ROWS, :: -(-values.shape[1] // MOST_COLUMNS)].astype(float)
    if len(rows) < LEAST_ROWS or _is_sorted_by_responses(rows):
        return None
    steps = np.diff(rows, axis=0)
    n_steps = np.maximum(np.sum(~np.isnan(steps), axis=0), 1)
    correlation = _lag_one_correlation(rows)
    is_dependent = correlation > np.maximum(STRONG, CHANCE / np.sqrt(n_steps))
    is_dependent &= _sign_test(rows) > SIGN_TEST
    is_monotone = ~((steps > 0).any(axis=0) & (steps < 0).any(axis=0))
    if np.sum(is_monotone & is_dependent) == 1:  # the table is sorted by that column
        is_dependent &= ~is_monotone
    if is_dependent.sum() < max(2, SHARE_OF_COLUMNS * rows.shape[1]):
        return None
    median = np.median(correlation[is_dependent])
    return (
        f"The observations are not independent: {is_dependent.sum()} of {rows.shape[1]} variables "
        f"examined are strongly autocorrelated (median {median:.2f} at lag 1), as in a time "
        "series. Unrelated series then seem to share factors, and standard errors and tests are "
        "wrong. Analyse the differences between successive observations, or one for each case."
    )


def _lag_one_correlation(rows: Array) -> Array:
    """Each column's correlation with its next value, where both are observed; 0 if constant."""
    is_pair = ~np.isnan(rows[1:] + rows[:-1])

    def centred(part: Array) -> Array:
        mean = np.sum(part, axis=0, where=is_pair) / np.maximum(is_pair.sum(axis=0), 1)
        return np.where(is_pair, part - mean, 0)

    before, after = centred(rows[:-1]), centred(rows[1:])
    size = np.linalg.norm(before, axis=0) * np.linalg.norm(after, axis=0)
    return np.sum(before * after, axis=0) / np.where(size > 0, size, 1)


def _sign_test(rows: Array) -> Array:
    """Each column's z-score for |xₜ₊₅ − xₜ| exceeding |xₜ₊₁ − xₜ| more often than not."""
    near, far = np.abs(rows[1 : 1 - LAG] - rows[:-LAG]), np.abs(rows[LAG:] - rows[:-LAG])
    n_further, n_nearer = np.sum(far > near, axis=0), np.sum(far < near, axis=0)
    return (n_further - n_nearer) / np.sqrt(np.maximum(n_further + n_nearer, 1))


def _is_sorted_by_responses(rows: Array) -> bool:
    """Whether the rows are sorted by the first column, its many ties by the second, and so on."""
    steps = np.nan_to_num(np.diff(rows, axis=0))
    first_change = steps[np.arange(len(steps)), np.argmax(steps != 0, axis=1)]
    is_sorted = (first_change >= 0).all() or (first_change <= 0).all()
    return bool(is_sorted and np.mean(steps[:, 0] == 0) > 1 / 2 and steps[:, 0].any())
