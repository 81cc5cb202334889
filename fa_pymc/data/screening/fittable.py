"""Refusing data that no factor model can be fitted to, by naming the columns at fault."""

import warnings
from collections import deque
from contextlib import suppress
from itertools import islice

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.moments import Moments
from fa_pymc.data.saturated import em_steps
from fa_pymc.data.standardized import SINGULAR, Standardized
from fa_pymc.display import count, listing

NEARLY_SINGULAR = 5e-5  # real tables rarely come this near to a dependence
ROUNDED = 0.01  # a coarsely rounded total does, and is known by its items' equal weights


def check_fittable(moments: Moments) -> None:
    """Raise a ValueError for empty, constant, copied or dependent columns."""
    if moments.n_obs < 2:
        raise ValueError(f"data has {count(moments.n_obs, 'row')} with values; give at least 2.")
    data = moments.standardized
    if data.n_obs == 2 and data.n_variables > 1:
        raise ValueError("data has 2 rows, so all its columns correlate perfectly; give more rows.")

    def named(columns: Array) -> str:
        return listing(moments.names[j] for j in columns)

    # A spread within a few roundings of the mean is what arithmetic leaves of a constant.
    constant = np.sqrt(data.variance) <= 4 * np.finfo(float).eps * np.abs(data.center)
    for faulty, fault in [
        (data.counts == 0, "Empty columns, with every value missing: {}. Drop them."),
        (~np.isfinite(data.variance), "Values too large to square in {}. Rescale them."),
        (constant, "Constant columns, with no variance to explain: {}. Drop them."),
    ]:
        if faulty.any():
            raise ValueError(fault.format(named(np.flatnonzero(faulty))))
    if (pair := _copies(data) if data.is_complete else _copies_with_gaps(data)) is not None:
        raise ValueError(
            f"Columns {named(pair)} are copies or multiples of each other, which makes the "
            "likelihood unbounded. Drop one of them."
        )
    columns, weights, left = _dependence(data)
    if left < SINGULAR:
        raise ValueError(
            f"Columns {named(columns)} are linearly dependent, as a total is on its items, so "
            "their errors cannot be independent. Drop the derived column."
        )
    suspect = left < NEARLY_SINGULAR or (
        left < ROUNDED and _is_total(weights / data.scale[columns])
    )
    if suspect and data.n_obs > 2 * data.n_variables:
        warnings.warn(
            f"Columns {named(columns)} are almost linearly dependent, as a rounded total is on "
            "its items. If one is derived from the others, drop it: it distorts the factors.",
            stacklevel=4,
        )
    if moments.n_empty_rows:
        warnings.warn(
            f"Left out {count(moments.n_empty_rows, 'row')} with every value missing.", stacklevel=4
        )


def _copies(data: Standardized) -> Array | None:
    """A perfectly correlated pair. Copies have equal rows in ±R, so they sort side by side."""
    if data.pivots.min() > SINGULAR:
        return None
    probes = np.random.default_rng(0).standard_normal((data.n_variables, 4))
    marks = np.abs(data.multiply(probes))
    order = np.argsort(marks[:, 0])
    marks, reach = marks[order], 1e-4 * marks.max()
    for lag in range(1, data.n_variables):
        gaps = np.abs(marks[lag:] - marks[:-lag])
        if gaps[:, 0].min() > reach:
            break
        for i in np.flatnonzero(gaps.max(axis=1) <= reach):
            a, b = pair = np.sort(order[[i, i + lag]])
            r = data.dense()[a, b] if data.blocks else np.mean(data.rows[:, a] * data.rows[:, b])
            if 1 - r**2 < SINGULAR:
                return pair
    return None


def _copies_with_gaps(data: Standardized) -> Array | None:
    """A pair that is perfectly correlated wherever both are observed, if that is often enough."""
    values, mean_weights, missingness, observed, _ = data.stack
    seen, p = observed[missingness], data.n_variables
    weighted, weights, squares = (
        values * mean_weights[:, None],
        seen * mean_weights[:, None] ** 2,
        values**2,
    )
    for some in np.array_split(np.arange(p), 1 + p // 256):
        n = np.maximum(weights[:, some].T @ seen, 1)
        sum_a, sum_b = weighted[:, some].T @ seen, seen[:, some].T @ weighted
        var_a = squares[:, some].T @ seen - sum_a**2 / n
        var_b = seen[:, some].T @ squares - sum_b**2 / n
        cross = values[:, some].T @ values - sum_a * sum_b / n
        enough = n > np.clip(np.minimum.outer(data.counts[some], data.counts) / 2, 3, 20)
        varying = np.minimum(var_a, var_b) > SINGULAR * n
        copies = enough & varying & (cross**2 > (1 - SINGULAR) * var_a * var_b)
        copies[np.arange(len(some)), some] = False
        if copies.any():
            a, b = np.argwhere(copies)[0]
            return np.array([some[a], b])
    return None


def _is_total(weights: Array) -> bool:
    """Whether a combination, in the data's units, is one column against a sum or mean of others."""
    sizes = np.sort(np.abs(weights))
    sizes, m = sizes / np.median(sizes), len(sizes) - 1
    return m > 1 and any(np.allclose(sizes, [1] * m + [last], rtol=0.2) for last in (1, m))


def _dependence(data: Standardized) -> tuple[Array, Array, float]:
    """The columns nearest to a linear dependence, their weights, and the variance left in it."""
    none = np.arange(0), np.zeros(0), 1.0
    p = data.n_variables
    if data.n_obs <= p:
        return none
    if data.is_complete:
        # Among very many variables small eigenvalues are usual, and finding them is slow.
        matrix, near = data.dense(), ROUNDED if p <= 150 else NEARLY_SINGULAR
        if data.pivots.min() > p * near:
            return none
        with suppress(np.linalg.LinAlgError):  # settles it at a tenth of the eigenvalues' cost
            np.linalg.cholesky(matrix - near * np.eye(p))
            return none
    else:
        matrix = deque(islice(em_steps(data), 25), maxlen=1)[0].covariance
    spectrum, vectors = np.linalg.eigh(matrix)
    sizes = np.linalg.norm(vectors[:, spectrum <= max(spectrum[0], SINGULAR)], axis=1)
    cut = 1e-4 if spectrum[0] < SINGULAR else 0.02 if spectrum[0] < NEARLY_SINGULAR else 0.05
    columns = np.flatnonzero(sizes > cut * sizes.max())
    if data.is_complete:
        return columns, vectors[columns, 0], spectrum[0]
    # EM only suggests the columns. The rows that observe them all decide.
    values, mean_weights, missingness, observed, _ = data.stack
    whole = observed[:, columns].all(axis=1)[missingness]
    values, mean_weights = values[whole][:, columns], mean_weights[whole]
    if (n := mean_weights @ mean_weights) < len(columns) + 10:
        return none
    covariance = (
        values.T @ values - np.outer(mean_weights @ values, mean_weights @ values) / n
    ) / n
    if covariance.diagonal().min() < NEARLY_SINGULAR:
        return none
    spectrum, vectors = np.linalg.eigh(covariance)
    return columns, vectors[:, 0], spectrum[0]
