"""Finding columns that are exact copies or linear combinations of others."""

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.saturated import stand_in
from fa_pymc.data.standardized import SINGULAR, Standardized

CLEARLY_INDEPENDENT = 1e-4  # a share of variance, given the earlier columns
SAME_PROJECTION = 1e-4  # copies differ by about √SINGULAR, so this is generous
PAIR_MATRICES = 10  # held at once, with an entry for each pair of columns
SPARE_ROWS = 10  # rows beyond the number of columns, before a dependence is believed


def find_copies(data: Standardized) -> Array | None:
    """A pair of perfectly correlated columns, if there is one."""
    return _copies_in_complete_data(data) if data.is_complete else _copies_with_gaps(data)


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
    """Copies have equal rows in ±R, so random projections of those rows sort them side by side."""
    if data.pivots.min() > SINGULAR:
        return None
    directions = np.random.default_rng(0).standard_normal((data.n_variables, 4))
    projections = np.abs(data.multiply(directions))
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
