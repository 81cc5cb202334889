"""ℓ and its analytic score on stand-in rows, factorising only k × k matrices.

For each set of observed columns let W = Ψ⁻¹ on those columns and M = I + ΛᵀWΛ. A row with the
residual r has the expected factors f = M⁻¹ΛᵀWr, and the error e = r − Λf. Then

    log|Σ| = Σⱼ log ψⱼ + log|M|,        rᵀΣ⁻¹r = eᵀWe + fᵀf.

The second is a sum of squares, which stays accurate when a uniqueness is tiny. f minimises it,
so its derivatives are those with f held fixed.

Rows and sets of columns lie along the last axis of every array here, so that the innermost loops
are long and the processor takes several entries at a time. A symmetric or lower triangular matrix
is held as its lower triangle, row after row. Loops take no view of a row, as Numba would count
the references to each.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel
from fa_pymc.sampling.kernels.products import combine_rows, inner_products

LOG_TWO_PI = math.log(2 * math.pi)
# Working from a scatter matrix loses digits in proportion to 1/ψ. Down to here, twelve are left.
LEAST_UNIQUENESS_FOR_SCATTER = 1e-4
LARGE_PRODUCT = 1e100  # one logarithm serves for many terms, until their product nears overflow


class Rows(NamedTuple):
    """The fields of a `Stack`, sorted by missingness and cut into chunks that fit the CPU's cache.

    Chunks are padded with rows of zeros, and the sets of columns with some whose count is 0.
    The rows of the first `n_scatter_chunks`, if any, are complete and have weights of 1.
    Their scatter matrix can stand for them at a third of the cost.
    """

    starts: Array  # (chunks + 1,): the first row of each
    values: Array  # (m × p,): each chunk's (p, rows) in turn
    seen: Array  # like `values`: 1 for a value that is observed, and otherwise 0
    positions: Array  # (m,): where each row is in the stack
    mean_weights: Array  # (m,)
    missingness: Array  # (m,)
    observed: Array  # (p, g)
    counts: Array  # (g,)
    sizes: Array  # (g,): the number of columns in each set
    column_counts: Array  # (p,): the observed values in each column
    scatter: Array  # (p + 1, p + 1): of the values, and last the mean weights
    n_scatter_chunks: int


class Values(NamedTuple):
    """Λ (p, k), ψ (p,) and μ (p,), or the gradient in them: a `Point` for compiled code."""

    loadings: Array
    uniquenesses: Array
    mean: Array


class _Conditioning(NamedTuple):
    """What takes a row to its factors and errors. The mean is treated as a last factor."""

    loadings: Array  # (p, k + 1): [Λ, μ]
    weighted: Array  # (k + 1, p): ΛᵀΨ⁻¹, and a row of zeros
    precisions: Array  # (1, p + 1): 1/ψ, and the factors' 1
    roots: Array  # (·, g): the triangle R with M⁻¹ = RᵀR, and below it the row μᵀWΛ


class _ErrorSums(NamedTuple):
    """For each column j, weighted sums over the rows that observe it."""

    times_factors: Array  # (p, k + 1): Σ eⱼf, and Σ eⱼ × mean_weight
    squares: Array  # (p + 1,): Σ eⱼ², and last Σ fᵀf


@kernel
def log_likelihood(rows: Rows, point: Values) -> tuple[float, Values]:
    """ℓ and its gradient. Both are NaN if rounding leaves some M not positive definite."""
    return weighted_log_likelihood(rows, point, _unit_weights, 0)


@kernel
def _unit_weights(own: Any, start: int, precisions: Array, squares: Array) -> Array:
    weights = np.empty((1, squares.shape[1]))
    for i in range(squares.shape[1]):
        weights[0, i] = 1
    return weights


@kernel
def weighted_log_likelihood(
    rows: Rows, point: Values, weigh: Any, own: Any
) -> tuple[float, Values]:
    """ℓ with each row's rᵀΣ⁻¹r multiplied by a weight, and its gradient with the weights held.

    The kernel `weigh` takes `own`, a chunk's start, and two matrices whose product (1, rows) has
    the chunk's rᵀΣ⁻¹r. It gives their weights. Rows that a scatter stands for have weights of 1.

    With nⱼ values in column j, and Cⱼ = Σ count × M⁻¹ over the sets of columns that include it,

        ∂ℓ/∂λⱼ = (Σ eⱼf − Cⱼλⱼ)/ψⱼ,            ∂ℓ/∂μⱼ = Σ eⱼ × mean_weight/ψⱼ,
        ∂ℓ/∂ψⱼ = ½ [(Σ eⱼ² + λⱼᵀCⱼλⱼ)/ψⱼ² − nⱼ/ψⱼ].
    """
    p, k = point.loadings.shape
    parts = _condition(rows, point)
    deviance = _invert_cholesky(parts.roots, rows.counts, k)
    inverse_sums = inner_products(_counted_inverses(parts.roots, rows.counts, k), rows.observed)

    sums, first = _ErrorSums(np.zeros((p, k + 1)), np.zeros(p + 1)), rows.n_scatter_chunks
    for j in range(p):
        if point.uniquenesses[j] < LEAST_UNIQUENESS_FOR_SCATTER:
            first = 0
    if first > 0:
        _add_scatter(rows, parts, sums)
    for chunk in range(first, len(rows.starts) - 1):
        start, stop = rows.starts[chunk], rows.starts[chunk + 1]
        factors = _expected_factors(rows, start, stop, parts)
        errors, squares = _errors(rows, start, stop, parts.loadings, factors)
        _add_rows(factors, errors, squares, weigh(own, start, parts.precisions, squares), sums)

    deviance += sums.squares[p]
    gradient = Values(np.empty((p, k)), np.empty(p), np.empty(p))
    for j in range(p):
        weight, n_values = parts.precisions[0, j], rows.column_counts[j]
        deviance += n_values * (LOG_TWO_PI - math.log(weight)) + weight * sums.squares[j]
        in_psi = weight * (weight * sums.squares[j] - n_values)
        for a in range(k):
            from_determinant = 0.0
            for b in range(k):
                from_determinant += (
                    inverse_sums[_at(max(a, b), min(a, b)), j] * parts.weighted[b, j]
                )
            gradient.loadings[j, a] = weight * sums.times_factors[j, a] - from_determinant
            in_psi += from_determinant * parts.weighted[a, j]
        gradient.uniquenesses[j] = in_psi / 2
        gradient.mean[j] = weight * sums.times_factors[j, k]
    return -deviance / 2, gradient


@kernel
def _at(a: int, b: int) -> int:
    """Where a lower triangle has its entry in row a and column b."""
    return a * (a + 1) // 2 + b


@kernel
def _condition(rows: Rows, point: Values) -> _Conditioning:
    """The parts for this point. `roots` holds ΛᵀWΛ until `_invert_cholesky` turns it into R."""
    p, k = point.loadings.shape
    loadings, weighted = np.empty((p, k + 1)), np.zeros((k + 1, p))
    precisions, products = np.empty((1, p + 1)), np.empty((_at(k + 1, 0), p))
    for j in range(p):
        precisions[0, j], loadings[j, k] = 1 / point.uniquenesses[j], point.mean[j]
        for a in range(k):
            loadings[j, a] = point.loadings[j, a]
            weighted[a, j] = precisions[0, j] * point.loadings[j, a]
        for a in range(k + 1):
            for b in range(a + 1):
                products[_at(a, b), j] = loadings[j, a] * weighted[b, j]
    precisions[0, p] = 1
    return _Conditioning(loadings, weighted, precisions, combine_rows(products, rows.observed))


@kernel
def _invert_cholesky(matrices: Array, counts: Array, k: int) -> float:
    """Replace each k × k matrix A by L⁻¹, for LLᵀ = I + A. Gives Σ count × log|I + A|."""
    n_sets = len(counts)
    total = np.empty(n_sets)
    for a in range(k):
        for b in range(a + 1):
            cell, diagonal = _at(a, b), _at(b, b)
            for c in range(b):
                left, right = _at(a, c), _at(b, c)
                for g in range(n_sets):
                    matrices[cell, g] -= matrices[left, g] * matrices[right, g]
            if b < a:
                for g in range(n_sets):
                    matrices[cell, g] *= matrices[diagonal, g]
            else:  # the diagonal is inverted at once
                for g in range(n_sets):
                    matrices[cell, g] = 1 / math.sqrt(1 + matrices[cell, g])
    for a in range(k):
        for b in range(a):
            for g in range(n_sets):
                total[g] = 0
            for c in range(b, a):
                left, right = _at(a, c), _at(c, b)
                for g in range(n_sets):
                    total[g] += matrices[left, g] * matrices[right, g]
            cell, diagonal = _at(a, b), _at(a, a)
            for g in range(n_sets):
                matrices[cell, g] = -total[g] * matrices[diagonal, g]
    log_dets = 0.0
    for g in range(n_sets):
        product = 1.0
        for a in range(k):
            product *= matrices[_at(a, a), g]
            if a == k - 1 or product < 1 / LARGE_PRODUCT:
                log_dets -= 2 * counts[g] * math.log(product)
                product = 1.0
    return log_dets


@kernel
def _counted_inverses(roots: Array, counts: Array, k: int) -> Array:
    """count × M⁻¹ for each set of columns."""
    inverses = np.zeros((_at(k, 0), len(counts)))
    for a in range(k):
        for b in range(a + 1):
            cell = _at(a, b)
            for c in range(a, k):
                left, right = _at(c, a), _at(c, b)
                for g in range(len(counts)):
                    inverses[cell, g] += counts[g] * roots[left, g] * roots[right, g]
    return inverses


@kernel
def _expected_factors(rows: Rows, start: int, stop: int, parts: _Conditioning) -> Array:
    """Each row's f = M⁻¹(ΛᵀWx − mean_weight × ΛᵀWμ), and then its mean weight."""
    (p, k), n_rows = (len(parts.loadings), len(parts.weighted) - 1), stop - start
    missingness, mean_weights = rows.missingness[start:stop], rows.mean_weights[start:stop]
    factors = combine_rows(parts.weighted, rows.values[start * p : stop * p].reshape((p, n_rows)))
    if missingness[0] == missingness[n_rows - 1]:
        for a in range(k):
            of_mean = parts.roots[_at(k, a), missingness[0]]
            for i in range(n_rows):
                factors[a, i] -= mean_weights[i] * of_mean
        factors = _solve(parts.roots, missingness[0], factors)
    else:
        roots = np.empty((len(parts.roots), n_rows))
        for cell in range(len(roots)):
            for i in range(n_rows):
                roots[cell, i] = parts.roots[cell, np.uint64(missingness[i])]
        for a in range(k):
            for i in range(n_rows):
                factors[a, i] -= mean_weights[i] * roots[_at(k, a), i]
        factors = _solve_each(roots, factors)
    for i in range(n_rows):
        factors[k, i] = mean_weights[i]
    return factors


@kernel
def _solve(roots: Array, g: int, vectors: Array) -> Array:
    """The g-th M⁻¹ times the first k of `vectors` (k + 1, ·). Forming M⁻¹ would cost digits."""
    root = np.zeros((len(vectors), len(vectors)))
    transposed = np.zeros((len(vectors), len(vectors)))
    for a in range(len(vectors) - 1):
        for b in range(a + 1):
            root[a, b] = transposed[b, a] = roots[_at(a, b), g]
    return combine_rows(transposed, combine_rows(root, vectors))


@kernel
def _solve_each(roots: Array, vectors: Array) -> Array:
    """`_solve`, with a root of its own for each vector."""
    k, n_rows = len(vectors) - 1, vectors.shape[1]
    halfway, solved = np.zeros((k, n_rows)), np.zeros((k + 1, n_rows))
    for a in range(k):
        for b in range(a + 1):
            for i in range(n_rows):
                halfway[a, i] += roots[_at(a, b), i] * vectors[b, i]
        for b in range(a + 1):
            for i in range(n_rows):
                solved[b, i] += roots[_at(a, b), i] * halfway[a, i]
    return solved


@kernel
def _errors(
    rows: Rows, start: int, stop: int, loadings: Array, factors: Array
) -> tuple[Array, Array]:
    """Each row's e (p, rows); and its squares, followed by fᵀf."""
    p, n_rows = len(loadings), stop - start
    errors, squares = combine_rows(loadings, factors), np.empty((p + 1, n_rows))
    values = rows.values[start * p : stop * p].reshape((p, n_rows))
    seen = rows.seen[start * p : stop * p].reshape((p, n_rows))
    for j in range(p):
        for i in range(n_rows):
            error = values[j, i] - seen[j, i] * errors[j, i]
            errors[j, i], squares[j, i] = error, error * error
    for i in range(n_rows):
        squares[p, i] = 0
    for a in range(len(factors) - 1):
        for i in range(n_rows):
            squares[p, i] += factors[a, i] * factors[a, i]
    return errors, squares


@kernel
def _add_rows(
    factors: Array, errors: Array, squares: Array, weights: Array, sums: _ErrorSums
) -> None:
    """Add a chunk's weighted rows to `sums`. This overwrites `factors`."""
    for a in range(len(factors)):
        for i in range(factors.shape[1]):
            factors[a, i] *= weights[0, i]
    times_factors, of_squares = inner_products(errors, factors), inner_products(weights, squares)
    for j in range(len(errors)):
        for a in range(len(factors)):
            sums.times_factors[j, a] += times_factors[j, a]
    for j in range(len(squares)):
        sums.squares[j] += of_squares[0, j]


@kernel
def _add_scatter(rows: Rows, parts: _Conditioning, sums: _ErrorSums) -> None:
    """`_add_rows` for rows z = (x, mean_weight) with the scatter S. As f = Gz, Σ fzᵀ = GS."""
    (p, k), g = (len(parts.loadings), len(parts.weighted) - 1), rows.missingness[0]
    weighted = np.zeros((k + 1, p + 1))
    for a in range(k):
        for j in range(p):
            weighted[a, j] = parts.weighted[a, j]
        weighted[a, p] = -parts.roots[_at(k, a), g]
    gain = _solve(parts.roots, g, weighted)
    gain[k, p] = 1
    factors_by_values = np.dot(gain, rows.scatter)
    factors_by_factors = np.dot(factors_by_values, gain.T)
    fitted_by_factors = np.dot(parts.loadings, factors_by_factors)
    for j in range(p):
        sums.squares[j] += rows.scatter[j, j]
        for a in range(k + 1):
            times_factor = factors_by_values[a, j] - fitted_by_factors[j, a]
            sums.times_factors[j, a] += times_factor
            sums.squares[j] -= parts.loadings[j, a] * (factors_by_values[a, j] + times_factor)
    for a in range(k):
        sums.squares[p] += factors_by_factors[a, a]
