"""ℓ and its analytic score on stand-in rows, factorising only k × k matrices.

For each set of observed columns let W = Ψ⁻¹ on those columns and M = I + ΛᵀWΛ. A row with the
residual r has the expected factors f = M⁻¹ΛᵀWr, and the error e = r − Λf. Then

    log|Σ| = Σⱼ log ψⱼ + log|M|,        rᵀΣ⁻¹r = eᵀWe + fᵀf.

The second is a sum of squares, which stays accurate when a uniqueness is tiny. f minimises it,
so its derivatives are those with f held fixed.
"""

import math
from typing import NamedTuple

import numpy as np

from fa_pymc.core.sampling.kernels.compiler import kernel
from fa_pymc.data.arrays import Array

LOG_TWO_PI = math.log(2 * math.pi)
CHUNK_CELLS = 8192  # rows are taken about this many cells at a time, to stay in the CPU's cache
LEAST_CHUNK_ROWS = 16  # with fewer, matrix products are slow


class Rows(NamedTuple):
    """The fields of a `Stack`, and the number of observed cells in each column."""

    values: Array  # (m, p)
    mean_weights: Array  # (m,)
    missingness: Array  # (m,)
    observed: Array  # (g, p)
    counts: Array  # (g,)
    column_counts: Array  # (p,)


class Values(NamedTuple):
    """Λ (p, k), ψ (p,) and μ (p,), or the gradient in them: a `Point` for compiled code."""

    loadings: Array
    uniquenesses: Array
    mean: Array


@kernel
def log_likelihood(rows: Rows, point: Values) -> tuple[float, Values]:
    """ℓ and its gradient. Both are NaN if rounding leaves some M not positive definite."""
    p, k = point.loadings.shape
    weighted = np.empty((p, k))  # Ψ⁻¹Λ
    for j in range(p):
        for a in range(k):
            weighted[j, a] = point.loadings[j, a] / point.uniquenesses[j]
    gradient = Values(np.zeros((p, k)), np.zeros(p), np.zeros(p))
    roots, log_dets = _factorize(rows, point.loadings, weighted)
    value = _determinant_terms(rows, point, weighted, roots, log_dets, gradient)
    chunk = max(CHUNK_CELLS // p, LEAST_CHUNK_ROWS)
    for first in range(0, len(rows.values), chunk):
        n_rows = min(chunk, len(rows.values) - first)
        value += _quadratic_terms(rows, first, n_rows, point, weighted, roots, gradient)
    return value, gradient


@kernel
def _factorize(rows: Rows, loadings: Array, weighted: Array) -> tuple[Array, float]:
    """For each set of columns, the lower triangle R with M⁻¹ = RᵀR, and Σ count × log|M|.

    The matrices R are the rows of one (g, k²) array.
    """
    p, k = loadings.shape
    products = np.empty((p, k * k))  # λⱼλⱼᵀ/ψⱼ
    for j in range(p):
        for a in range(k):
            for b in range(k):
                products[j, a * k + b] = weighted[j, a] * loadings[j, b]
    roots = np.dot(rows.observed, products)
    log_dets = 0.0
    for g in range(len(roots)):
        log_dets += rows.counts[g] * _invert_cholesky(roots[g], k)
    return roots, log_dets


@kernel
def _invert_cholesky(matrix: Array, k: int) -> float:
    """Replace the lower triangle of A (k²,) by L⁻¹, where LLᵀ = I + A. Returns log|I + A|."""
    log_det = 0.0
    for a in range(k):
        for b in range(a + 1):
            rest = matrix[a * k + b]
            for c in range(b):
                rest -= matrix[a * k + c] * matrix[b * k + c]
            if b < a:
                matrix[a * k + b] = rest * matrix[b * k + b]
            else:  # the diagonal is inverted at once
                matrix[a * k + a] = 1 / math.sqrt(1 + rest)
                log_det += math.log(1 + rest)
    for a in range(k):
        for b in range(a):
            total = 0.0
            for c in range(b, a):
                total += matrix[a * k + c] * matrix[c * k + b]
            matrix[a * k + b] = -total * matrix[a * k + a]
    return log_det


@kernel
def _determinant_terms(
    rows: Rows, point: Values, weighted: Array, roots: Array, log_dets: float, gradient: Values
) -> float:
    """−½ Σ count × log|2πΣ|, adding its derivatives to `gradient`.

    With Cⱼ = Σ count × M⁻¹ over the sets that observe column j, which has nⱼ cells, these are
    −Cⱼλⱼ/ψⱼ for λⱼ, and ½ (λⱼᵀCⱼλⱼ/ψⱼ² − nⱼ/ψⱼ) for ψⱼ.
    """
    p, k = weighted.shape
    inverses = np.empty((len(roots), k * k))
    for g in range(len(roots)):
        for a in range(k):
            for b in range(a + 1):
                total = 0.0
                for c in range(a, k):
                    total += roots[g, c * k + a] * roots[g, c * k + b]
                inverses[g, a * k + b] = inverses[g, b * k + a] = rows.counts[g] * total
    summed = np.dot(rows.observed.T, inverses)

    value = log_dets
    for j in range(p):
        value += rows.column_counts[j] * (LOG_TWO_PI + math.log(point.uniquenesses[j]))
        quadratic = 0.0
        for a in range(k):
            total = 0.0
            for b in range(k):
                total += summed[j, a * k + b] * weighted[j, b]
            gradient.loadings[j, a] -= total
            quadratic += total * weighted[j, a]
        gradient.uniquenesses[j] += (quadratic - rows.column_counts[j] / point.uniquenesses[j]) / 2
    return -value / 2


@kernel
def _quadratic_terms(
    rows: Rows,
    first: int,
    n_rows: int,
    point: Values,
    weighted: Array,
    roots: Array,
    gradient: Values,
) -> float:
    """−½ Σ rᵀΣ⁻¹r over some rows, adding its derivatives to `gradient`.

    These are Σ eⱼf/ψⱼ for λⱼ, ½ Σ eⱼ²/ψⱼ² for ψⱼ, and Σ mean_weight × eⱼ/ψⱼ for μⱼ.
    """
    p, k = weighted.shape
    residuals = np.empty((n_rows, p))
    for i in range(n_rows):
        values, observed = rows.values[first + i], rows.observed[rows.missingness[first + i]]
        mean_weight = rows.mean_weights[first + i]
        for j in range(p):
            residuals[i, j] = values[j] - mean_weight * point.mean[j] * observed[j]

    factors = np.dot(residuals, weighted)
    value = 0.0
    for i in range(n_rows):
        value += _solve(roots[rows.missingness[first + i]], factors[i])

    errors = np.dot(factors, point.loadings.T)
    squares, sums = np.zeros(p), np.zeros(p)
    for i in range(n_rows):
        observed = rows.observed[rows.missingness[first + i]]
        mean_weight = rows.mean_weights[first + i]
        for j in range(p):
            error = residuals[i, j] - errors[i, j] * observed[j]
            errors[i, j] = error
            squares[j] += error * error
            sums[j] += mean_weight * error

    cross_products = np.dot(factors.T, errors)
    for j in range(p):
        weight = 1 / point.uniquenesses[j]
        value += weight * squares[j]
        gradient.uniquenesses[j] += weight * weight * squares[j] / 2
        gradient.mean[j] += weight * sums[j]
        for a in range(k):
            gradient.loadings[j, a] += weight * cross_products[a, j]
    return -value / 2


@kernel
def _solve(root: Array, vector: Array) -> float:
    """Replace `vector` (k,) by RᵀR times it, and return the result's sum of squares."""
    k = len(vector)
    for a in range(k - 1, -1, -1):
        total = 0.0
        for b in range(a + 1):
            total += root[a * k + b] * vector[b]
        vector[a] = total
    squares = 0.0
    for a in range(k):
        total = 0.0
        for b in range(a, k):
            total += root[b * k + a] * vector[b]
        vector[a] = total
        squares += total * total
    return squares
