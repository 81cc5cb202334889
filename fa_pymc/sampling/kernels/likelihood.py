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

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel

LOG_TWO_PI = math.log(2 * math.pi)
CHUNK_CELLS = 8192  # rows are taken about this many cells at a time, to stay in the CPU's cache
LEAST_CHUNK_ROWS = 16  # with fewer, matrix products are slow
# Working from a scatter matrix loses digits in proportion to 1/ψ. Down to here, twelve are left.
LEAST_UNIQUENESS_FOR_SCATTER = 1e-4


class Rows(NamedTuple):
    """The fields of a `Stack`, with some sums of them.

    The first `n_scatter_rows` rows, if any, are complete and have no part in the mean. Their
    scatter matrix can stand for them at a third of the cost.
    """

    values: Array  # (m, p)
    mean_weights: Array  # (m,)
    missingness: Array  # (m,)
    observed: Array  # (g, p)
    counts: Array  # (g,)
    column_counts: Array  # (p,): the observed cells in each column
    scatter: Array  # (p, p)
    n_scatter_rows: int


class Values(NamedTuple):
    """Λ (p, k), ψ (p,) and μ (p,), or the gradient in them: a `Point` for compiled code."""

    loadings: Array
    uniquenesses: Array
    mean: Array


class _ErrorSums(NamedTuple):
    """For each column j, sums over the rows that observe it."""

    times_factors: Array  # (p, k): Σ eⱼf
    squares: Array  # (p,): Σ eⱼ²
    times_mean_weights: Array  # (p,): Σ eⱼ × mean_weight


@kernel
def log_likelihood(rows: Rows, point: Values) -> tuple[float, Values]:
    """ℓ and its gradient. Both are NaN if rounding leaves some M not positive definite.

    With nⱼ cells in column j, and Cⱼ = Σ count × M⁻¹ over the sets of columns that include it,

        ∂ℓ/∂λⱼ = (Σ eⱼf − Cⱼλⱼ)/ψⱼ,            ∂ℓ/∂μⱼ = Σ eⱼ × mean_weight/ψⱼ,
        ∂ℓ/∂ψⱼ = ½ [(Σ eⱼ² + λⱼᵀCⱼλⱼ)/ψⱼ² − nⱼ/ψⱼ].
    """
    p, k = point.loadings.shape
    weighted = np.empty((p, k))  # Ψ⁻¹Λ
    for j in range(p):
        weight = 1 / point.uniquenesses[j]
        for a in range(k):
            weighted[j, a] = weight * point.loadings[j, a]
    roots, log_dets = factorize(rows, point.loadings, weighted)
    inverse_sums = np.dot(rows.observed.T, _counted_inverses(roots, rows.counts, k))
    sums, factor_squares = _sum_errors(rows, point, weighted, roots)

    deviance = log_dets + factor_squares
    gradient = Values(np.empty((p, k)), np.empty(p), np.empty(p))
    for j in range(p):
        weight, n_cells = 1 / point.uniquenesses[j], rows.column_counts[j]
        deviance += n_cells * (LOG_TWO_PI - math.log(weight)) + weight * sums.squares[j]
        in_psi = weight * (weight * sums.squares[j] - n_cells)
        for a in range(k):
            from_determinant = 0.0
            for b in range(k):
                from_determinant += inverse_sums[j, a * k + b] * weighted[j, b]
            gradient.loadings[j, a] = weight * sums.times_factors[j, a] - from_determinant
            in_psi += from_determinant * weighted[j, a]
        gradient.uniquenesses[j] = in_psi / 2
        gradient.mean[j] = weight * sums.times_mean_weights[j]
    return -deviance / 2, gradient


@kernel
def factorize(rows: Rows, loadings: Array, weighted: Array) -> tuple[Array, float]:
    """For each set of columns, the lower triangle R with M⁻¹ = RᵀR; and Σ count × log|M|.

    Each k × k matrix here is flattened into one row of a (·, k²) array.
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
        log_dets += rows.counts[g] * _invert_cholesky(roots, g, k)
    return roots, log_dets


@kernel
def _invert_cholesky(matrices: Array, g: int, k: int) -> float:
    """Replace the lower triangle of the g-th matrix A by L⁻¹, for LLᵀ = I + A. Gives log|I + A|."""
    log_det = 0.0
    for a in range(k):
        for b in range(a + 1):
            rest = matrices[g, a * k + b]
            for c in range(b):
                rest -= matrices[g, a * k + c] * matrices[g, b * k + c]
            if b < a:
                matrices[g, a * k + b] = rest * matrices[g, b * k + b]
            else:  # the diagonal is inverted at once
                matrices[g, a * k + a] = 1 / math.sqrt(1 + rest)
                log_det += math.log(1 + rest)
    for a in range(k):
        for b in range(a):
            total = 0.0
            for c in range(b, a):
                total += matrices[g, a * k + c] * matrices[g, c * k + b]
            matrices[g, a * k + b] = -total * matrices[g, a * k + a]
    return log_det


@kernel
def _counted_inverses(roots: Array, counts: Array, k: int) -> Array:
    """count × M⁻¹ for each set of columns."""
    inverses = np.empty((len(roots), k * k))
    for g in range(len(roots)):
        for a in range(k):
            for b in range(a + 1):
                total = 0.0
                for c in range(a, k):
                    total += roots[g, c * k + a] * roots[g, c * k + b]
                inverses[g, a * k + b] = inverses[g, b * k + a] = counts[g] * total
    return inverses


@kernel
def _sum_errors(
    rows: Rows, point: Values, weighted: Array, roots: Array
) -> tuple[_ErrorSums, float]:
    """The errors' sums over all rows, and Σ fᵀf."""
    p, k = weighted.shape
    sums = _ErrorSums(np.zeros((p, k)), np.zeros(p), np.zeros(p))
    use_scatter = rows.n_scatter_rows > 0
    for j in range(p):
        if point.uniquenesses[j] < LEAST_UNIQUENESS_FOR_SCATTER:
            use_scatter = False
    factor_squares, first = 0.0, 0
    if use_scatter:
        factor_squares = _add_scatter(rows, point.loadings, weighted, roots, sums)
        first = rows.n_scatter_rows
    chunk = max(CHUNK_CELLS // p, LEAST_CHUNK_ROWS)
    for start in range(first, len(rows.values), chunk):
        n_rows = min(chunk, len(rows.values) - start)
        factor_squares += _add_rows(rows, start, n_rows, point, weighted, roots, sums)
    return sums, factor_squares


@kernel
def _add_rows(
    rows: Rows,
    start: int,
    n_rows: int,
    point: Values,
    weighted: Array,
    roots: Array,
    sums: _ErrorSums,
) -> float:
    """Add some rows to `sums`, and give their Σ fᵀf."""
    p, k = weighted.shape
    residuals = np.empty((n_rows, p))
    for i in range(n_rows):
        row = start + i
        g, mean_weight = rows.missingness[row], rows.mean_weights[row]
        for j in range(p):
            residuals[i, j] = (
                rows.values[row, j] - mean_weight * point.mean[j] * rows.observed[g, j]
            )

    factors, factor_squares = np.dot(residuals, weighted), 0.0
    for i in range(n_rows):
        factor_squares += solve_in_place(roots, rows.missingness[start + i], factors, i)

    errors = np.dot(factors, point.loadings.T)
    for i in range(n_rows):
        g, mean_weight = rows.missingness[start + i], rows.mean_weights[start + i]
        for j in range(p):
            errors[i, j] = residuals[i, j] - errors[i, j] * rows.observed[g, j]
        for j in range(p):
            sums.squares[j] += errors[i, j] ** 2
            sums.times_mean_weights[j] += mean_weight * errors[i, j]
    times_factors = np.dot(errors.T, factors)
    for j in range(p):
        for a in range(k):
            sums.times_factors[j, a] += times_factors[j, a]
    return factor_squares


@kernel
def _add_scatter(
    rows: Rows, loadings: Array, weighted: Array, roots: Array, sums: _ErrorSums
) -> float:
    """`_add_rows` for rows with the scatter S. As f = Gᵀr for G = WΛM⁻¹, Σ rfᵀ = SG."""
    p, k = weighted.shape
    gain = weighted.copy()
    for j in range(p):
        solve_in_place(roots, rows.missingness[0], gain, j)
    residuals_by_factors = np.dot(rows.scatter, gain)
    factors_by_factors = np.dot(gain.T, residuals_by_factors)
    fitted_by_factors = np.dot(loadings, factors_by_factors)
    for j in range(p):
        sums.squares[j] += rows.scatter[j, j]
        for a in range(k):
            times_factor = residuals_by_factors[j, a] - fitted_by_factors[j, a]
            sums.times_factors[j, a] += times_factor
            sums.squares[j] -= loadings[j, a] * (residuals_by_factors[j, a] + times_factor)
    factor_squares = 0.0
    for a in range(k):
        factor_squares += factors_by_factors[a, a]
    return factor_squares


@kernel
def solve_in_place(roots: Array, g: int, vectors: Array, i: int) -> float:
    """Multiply the i-th of `vectors` by the g-th M⁻¹ = RᵀR. Gives the result's sum of squares."""
    k = vectors.shape[1]
    for a in range(k - 1, -1, -1):
        total = 0.0
        for b in range(a + 1):
            total += roots[g, a * k + b] * vectors[i, b]
        vectors[i, a] = total
    squares = 0.0
    for a in range(k):
        total = 0.0
        for b in range(a, k):
            total += roots[g, b * k + a] * vectors[i, b]
        vectors[i, a] = total
        squares += total * total
    return squares
