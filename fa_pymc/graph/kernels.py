"""The kernels that stand in for parts of the graph under Numba. `with_kernel.py` has their form.

Numba's cache watches only this file and `sampling/kernels`, so the code may call nothing else.
"""

import math
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.common import cholesky
from fa_pymc.sampling.kernels.compiler import kernel, summing_kernel
from fa_pymc.sampling.kernels.likelihood import LOG_TWO_PI, Rows, Values, log_likelihood

type Arrays = tuple[Array, ...]

# One pass loses digits in proportion to λᵀλ/ψ. Up to here, twelve are left.
MOST_SIGNAL_FOR_ONE_PASS = 1e4


def small_total(inputs: Arrays) -> Arrays:
    """The normal ℓ of a standardised stack, and its score, for parameters in the data's units."""
    value, score = _log_likelihood_by_projection(_standardized(*inputs[:5]), *inputs[5:])
    return _in_units(value, score, inputs[4])


def total(inputs: Arrays) -> Arrays:
    """`small_total` by the sampler's kernel, whose `Rows` follow the stack. They end in a count."""
    point = _standardized(*inputs[:5])
    if _n_passes(point.loadings, point.uniquenesses) == 1:
        fields: Any = inputs[10:-1] + (inputs[-1][0],)  # noqa: RUF005
        value, score = log_likelihood(Rows(*fields), point)
    else:
        value, score = _log_likelihood_by_projection(point, *inputs[5:10])
    return _in_units(value, score, inputs[4])


@kernel
def _standardized(
    mean: Array, loadings: Array, uniquenesses: Array, center: Array, scale: Array
) -> Values:
    p, k = loadings.shape
    point = Values(np.empty((p, k)), np.empty(p), np.empty(p))
    for j in range(p):
        unit = 1 / scale[j]
        point.mean[j] = unit * (mean[j] - center[j])
        point.uniquenesses[j] = unit * unit * uniquenesses[j]
        for a in range(k):
            point.loadings[j, a] = unit * loadings[j, a]
    return point


@kernel
def _in_units(value: float, score: Values, scale: Array) -> Arrays:
    p, k = score.loadings.shape
    for j in range(p):
        unit = 1 / scale[j]
        score.mean[j] *= unit
        score.uniquenesses[j] *= unit * unit
        for a in range(k):
            score.loadings[j, a] *= unit
    return np.array(value), score.mean, score.loadings, score.uniquenesses


@kernel
def _log_likelihood_by_projection(
    point: Values,
    values: Array,
    mean_weights: Array,
    missingness: Array,
    observed: Array,
    counts: Array,
) -> tuple[float, Values]:
    """ℓ and its score. Unlike the sampler's, they keep their digits when a uniqueness is tiny."""
    m, p = values.shape
    residuals, of_distances, of_log_dets = np.empty((m, p)), np.empty(m), np.empty(len(observed))
    for i in range(m):
        for j in range(p):
            residuals[i, j] = values[i, j] - mean_weights[i] * point.mean[j]
    inputs = residuals, point.loadings, point.uniquenesses, observed, missingness
    distances, log_dets, roots, bases, remainders = _mahalanobis(*inputs)
    deviance = 0.0
    for i in range(m):
        deviance += distances[i]
        of_distances[i] = -0.5
    for g in range(len(observed)):
        deviance += counts[g] * log_dets[g]
        for j in range(p):
            deviance += LOG_TWO_PI * counts[g] * observed[g, j]
        of_log_dets[g] = -0.5 * counts[g]
    in_residuals, in_loadings, in_uniquenesses = _pull_back_mahalanobis(
        missingness, roots, bases, remainders, of_distances, of_log_dets
    )
    in_mean = np.zeros(p)
    for i in range(m):
        for j in range(p):
            in_mean[j] -= mean_weights[i] * in_residuals[i, j]
    return -deviance / 2, Values(in_loadings, in_uniquenesses, in_mean)


def mahalanobis(inputs: Arrays) -> Arrays:
    return _mahalanobis(*inputs)


def mahalanobis_pullback(inputs: Arrays) -> Arrays:
    return _pull_back_mahalanobis(*inputs[4:])


@summing_kernel
def _mahalanobis(
    residuals: Array, loadings: Array, uniquenesses: Array, observed: Array, missingness: Array
) -> Arrays:
    """Each row's rᵀΣ⁻¹r and each pattern's log|Σ|, by Gram–Schmidt; and what their gradients need.

    The factors f are the regression of (√w r, 0) on the columns of (√w Λ, I), where w is 1/ψ or 0.
    Its remainder is (√w (r − Λf), −f), whose squared length is rᵀΣ⁻¹r.
    """
    (m, p), k, n_patterns = residuals.shape, loadings.shape[1], len(observed)
    n_passes = _n_passes(loadings, uniquenesses)
    roots, log_dets = np.empty((n_patterns, p)), np.zeros(n_patterns)
    for j in range(p):
        root, log_uniqueness = 1 / math.sqrt(uniquenesses[j]), math.log(uniquenesses[j])
        for g in range(n_patterns):
            roots[g, j] = observed[g, j] * root
            log_dets[g] += observed[g, j] * log_uniqueness

    bases = np.zeros((n_patterns * k, p + k))  # k orthonormal rows for each pattern
    for g in range(n_patterns):
        for a in range(k):
            row = g * k + a
            for j in range(p):
                bases[row, j] = roots[g, j] * loadings[j, a]
            bases[row, p + a] = 1
            squares = _project_out(bases, g * k, a, bases, row, n_passes)
            log_dets[g] += math.log(squares)
            unit = 1 / math.sqrt(squares)
            for j in range(p + k):
                bases[row, j] *= unit

    remainders, distances = np.zeros((m, p + k)), np.empty(m)
    for i in range(m):
        g = missingness[i]
        for j in range(p):
            remainders[i, j] = roots[g, j] * residuals[i, j]
        distances[i] = _project_out(bases, g * k, k, remainders, i, n_passes)
    return distances, log_dets, roots, bases, remainders


@kernel
def _n_passes(loadings: Array, uniquenesses: Array) -> int:
    """A second projection removes the rounding errors of the first, which 1/ψ would magnify."""
    for j in range(loadings.shape[0]):
        communality = 0.0
        for a in range(loadings.shape[1]):
            communality += loadings[j, a] * loadings[j, a]
        if communality > MOST_SIGNAL_FOR_ONE_PASS * uniquenesses[j]:
            return 2
    return 1


@summing_kernel
def _project_out(bases: Array, first: int, n: int, vectors: Array, i: int, n_passes: int) -> float:
    """Make the i-th vector orthogonal to n rows of `bases`, and give its squared length."""
    for _ in range(n_passes):
        for a in range(first, first + n):
            along = 0.0
            for j in range(bases.shape[1]):
                along += bases[a, j] * vectors[i, j]
            for j in range(bases.shape[1]):
                vectors[i, j] -= along * bases[a, j]
    squares = 0.0
    for j in range(bases.shape[1]):
        squares += vectors[i, j] * vectors[i, j]
    return squares


@summing_kernel
def _pull_back_mahalanobis(
    missingness: Array,
    roots: Array,
    bases: Array,
    remainders: Array,
    of_distances: Array,
    of_log_dets: Array,
) -> Arrays:
    """With s = Σ⁻¹r, the distance has the gradients 2s in r, −2sfᵀ in Λ and −s² in ψ.

    log|Σ| has 2Σ⁻¹Λ and diag Σ⁻¹. For the basis (U, V), Σ⁻¹Λ = √w UᵀV and Σ⁻¹ = √w (I − UᵀU) √w.
    """
    m, (n_patterns, p) = len(remainders), roots.shape
    k = bases.shape[1] - p
    in_residuals, by_factor, in_uniquenesses = np.empty((m, p)), np.zeros((k, p)), np.zeros(p)
    for i in range(m):
        g, weight = missingness[i], of_distances[i]
        for j in range(p):
            solved = roots[g, j] * remainders[i, j]
            in_residuals[i, j] = 2 * weight * solved
            in_uniquenesses[j] -= weight * solved * solved
        for a in range(k):
            minus_factor = remainders[i, p + a]
            for j in range(p):
                by_factor[a, j] += in_residuals[i, j] * minus_factor
    for g in range(n_patterns):
        weight = of_log_dets[g]
        for j in range(p):
            rest = 1.0
            for row in range(g * k, g * k + k):
                rest -= bases[row, j] * bases[row, j]
            in_uniquenesses[j] += weight * roots[g, j] * roots[g, j] * rest
        for row in range(g * k, g * k + k):
            for a in range(k):
                share = 2 * weight * bases[row, p + a]
                for j in range(p):
                    by_factor[a, j] += share * roots[g, j] * bases[row, j]
    in_loadings = np.empty((p, k))
    for j in range(p):
        for a in range(k):
            in_loadings[j, a] = by_factor[a, j]
    return in_residuals, in_loadings, in_uniquenesses


def times_cholesky(inputs: Arrays) -> Arrays:
    matrix, covariance = inputs
    lower = cholesky(covariance, 0.0)
    return _product(matrix, lower), lower


def times_cholesky_pullback(inputs: Arrays) -> Arrays:
    matrix, _, lower, of_product = inputs
    in_lower = _product(matrix.T, of_product)
    return _product(of_product, lower.T), _pull_back_cholesky(lower, in_lower)


@kernel
def _product(left: Array, right: Array) -> Array:
    """`left @ right`, for matrices too narrow to repay the compiling of `np.dot`."""
    product = np.zeros((left.shape[0], right.shape[1]))
    for i in range(left.shape[0]):
        for a in range(left.shape[1]):
            for j in range(right.shape[1]):
                product[i, j] += left[i, a] * right[a, j]
    return product


@kernel
def _pull_back_cholesky(lower: Array, gradient: Array) -> Array:
    """Turn the gradient in a Cholesky factor into that in the matrix's lower triangle, in place."""
    for i in range(len(lower) - 1, -1, -1):
        for j in range(i + 1, len(lower)):
            gradient[i, j] = 0
        for j in range(i, -1, -1):
            if j < i:
                gradient[i, j] /= lower[j, j]
                gradient[j, j] -= gradient[i, j] * lower[i, j]
            else:
                gradient[i, i] /= 2 * lower[i, i]
            for c in range(j):
                gradient[i, c] -= gradient[i, j] * lower[j, c]
                gradient[j, c] -= gradient[i, j] * lower[i, c]
    return gradient


def trace_of_inverse(inputs: Arrays) -> Arrays:
    """tr A⁻¹, and its gradient in A's lower triangle: −A⁻², doubled below the diagonal."""
    lower = cholesky(inputs[0], 0.0)
    size, trace = len(lower), 0.0
    inverse, gradient = np.zeros((size, size)), np.zeros((size, size))
    for i in range(size):
        inverse[i, i] = 1
        for a in range(i, size):  # solve by L, and then by Lᵀ
            for b in range(i, a):
                inverse[i, a] -= lower[a, b] * inverse[i, b]
            inverse[i, a] /= lower[a, a]
        for a in range(size - 1, -1, -1):
            inverse[i, a] /= lower[a, a]
            for b in range(a):
                inverse[i, b] -= lower[a, b] * inverse[i, a]
        trace += inverse[i, i]
        for j in range(i + 1):
            product = 0.0
            for a in range(size):
                product += inverse[i, a] * inverse[j, a]
            gradient[i, j] = -product if j == i else -2 * product
    return np.array(trace), gradient


def log_determinant(inputs: Arrays) -> Arrays:
    """log|R| and its gradient, for the entries of R below the diagonal, row by row."""
    lower = cholesky(_unit_triangle(inputs[0]), 0.0)
    value, in_lower = 0.0, np.zeros(lower.shape)
    for i in range(len(lower)):
        value += 2 * math.log(lower[i, i])
        in_lower[i, i] = 2 / lower[i, i]
    return np.array(value), _below_diagonal(_pull_back_cholesky(lower, in_lower))


def unit_rows(inputs: Arrays) -> Arrays:
    """The correlations between the rows of a `_unit_triangle`, and those rows' 1/length."""
    rows = _unit_triangle(inputs[0])
    units, products = np.empty(len(rows)), np.zeros(rows.shape)
    for i in range(len(rows)):
        for j in range(i + 1):
            for c in range(j + 1):
                products[i, j] += rows[i, c] * rows[j, c]
        units[i] = 1 / math.sqrt(products[i, i])
        for j in range(i):
            products[i, j] *= units[i] * units[j]
    return _below_diagonal(products), units


def unit_rows_pullback(inputs: Arrays) -> Arrays:
    z, units, of_correlations = inputs
    rows, weights = _unit_triangle(z), _unit_triangle(of_correlations)
    gradient = np.zeros(rows.shape)
    for i in range(len(rows)):
        for j in range(i):
            weight, product = weights[i, j] * units[i] * units[j], 0.0
            for c in range(j + 1):
                product += rows[i, c] * rows[j, c]
            for c in range(i):
                gradient[i, c] += weight * (rows[j, c] - product * units[i] * units[i] * rows[i, c])
                gradient[j, c] += weight * (rows[i, c] - product * units[j] * units[j] * rows[j, c])
    return (_below_diagonal(gradient),)


@kernel
def _unit_triangle(below: Array) -> Array:
    """The lower triangle with these entries, row by row, below a diagonal of ones."""
    size = int(math.sqrt(2 * len(below))) + 1
    matrix = np.zeros((size, size))
    for i in range(size):
        matrix[i, i] = 1
        for j in range(i):
            matrix[i, j] = below[i * (i - 1) // 2 + j]
    return matrix


@kernel
def _below_diagonal(matrix: Array) -> Array:
    below = np.empty(len(matrix) * (len(matrix) - 1) // 2)
    for i in range(len(matrix)):
        for j in range(i):
            below[i * (i - 1) // 2 + j] = matrix[i, j]
    return below


def rotation_free(inputs: Arrays) -> Arrays:
    """`RotationFree._mapped`, in the terms of `model/priors.py`. It keeps T, and L and Q for G."""
    z, diagonal, left, right, center, step, powers = inputs
    (p, k), position = center.shape, 0
    triangle, square = np.empty((p, k)), np.empty((k, k))
    for j in range(p):
        for a in range(k):
            triangle[j, a] = center[j, a] + step[j, a] * z[position]
            position += step[j, a] != 0
    for a in range(k):
        for b in range(k):
            square[a, b] = z[position + a * k + b]
    lower, rotation = _lower_times_rotation(square)
    of_triangle = log_determinant = 0.0
    for a in range(k):
        rotation[a, k - 1] *= -1 if z[-1] < 0 else 1
        log_determinant += math.log(abs(lower[a, a]))
        if powers[a]:
            of_triangle += powers[a] * math.log(abs(triangle[a, a]))
    loadings = _product(triangle, rotation)
    change = _product(left, _product(right.T, loadings))
    for j in range(p):
        for a in range(k):
            loadings[j, a] = diagonal[j] * (loadings[j, a] + change[j, a])
    return loadings, np.array(of_triangle), np.array(log_determinant), triangle, lower, rotation


def rotation_free_pullback(inputs: Arrays) -> Arrays:
    """With B = (∂/∂Q) Qᵀ, the gradient in G = LQ is L⁻ᵀXQ, for X the upper triangle of B − Bᵀ.

    X has the gradient in log|det G| on its diagonal.
    """
    z, diagonal, left, right, _, step, powers, triangle, lower, rotation = inputs[:10]
    of_loadings, of_triangle, of_log_determinant = inputs[10:]
    (p, k), gradient, position = step.shape, np.zeros(len(z)), 0
    in_rotated = np.empty((p, k))
    for j in range(p):
        for a in range(k):
            in_rotated[j, a] = diagonal[j] * of_loadings[j, a]
    change = _product(right, _product(left.T, in_rotated))
    for j in range(p):
        for a in range(k):
            in_rotated[j, a] += change[j, a]
    in_triangle = _product(in_rotated, rotation.T)
    turn, upper = _product(triangle.T, in_triangle), np.zeros((k, k))
    for a in range(k - 1, -1, -1):
        if powers[a]:
            in_triangle[a, a] += of_triangle[()] * powers[a] / triangle[a, a]
        upper[a, a] = of_log_determinant[()]
        for b in range(k):
            if b > a:
                upper[a, b] = turn[a, b] - turn[b, a]
            for c in range(a + 1, k):
                upper[a, b] -= lower[c, a] * upper[c, b]
            upper[a, b] /= lower[a, a]
    for j in range(p):
        for a in range(k):
            gradient[position] += step[j, a] * in_triangle[j, a]
            position += step[j, a] != 0
    in_square = _product(upper, rotation)
    for a in range(k):
        in_square[a, k - 1] *= -1 if z[-1] < 0 else 1
        for b in range(k):
            gradient[position + a * k + b] = in_square[a, b]
    return (gradient,)


@kernel
def _lower_times_rotation(lower: Array) -> tuple[Array, Array]:
    """Turn a matrix G into L by Givens rotations, for G = LQ and det Q = 1. Gives L and Q.

    L's diagonal is positive, but for its last entry, which has the sign of det G.
    """
    k = len(lower)
    rotation = np.zeros((k, k))
    for a in range(k):
        rotation[a, a] = 1
    for a in range(k):
        for b in range(a + 1, k):
            length = math.sqrt(lower[a, a] * lower[a, a] + lower[a, b] * lower[a, b])
            if length == 0:
                continue
            cos, sin = lower[a, a] / length, lower[a, b] / length
            for c in range(k):
                one, other = lower[c, a], lower[c, b]
                lower[c, a], lower[c, b] = cos * one + sin * other, cos * other - sin * one
                one, other = rotation[a, c], rotation[b, c]
                rotation[a, c], rotation[b, c] = cos * one + sin * other, cos * other - sin * one
    return lower, rotation
