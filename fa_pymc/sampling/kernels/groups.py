"""One group's log-likelihood as a function of θ: `spec.matrices.Reduction`, for compiled code.

The intercepts ride along as a last column of the loadings. With T = (I − B)⁻¹ and Z = CCᵀ,

    [ΛTC, μ] = [Λ, ν] F,    where F = [[TC, Tα], [0, 1]] solves F = B̃F + R,

for B̃ = [[B, 0], [0, 0]] and R = [[C, α], [0, 1]]. Residual covariances become further factors:
among their variables Θ = D + LLᵀ, where D is a share of Θ's diagonal.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import kernel
from fa_pymc.sampling.kernels.covariances import Entries
from fa_pymc.sampling.kernels.likelihood import Rows, Values

MOST_HALVINGS = 40  # of the share in D; a Θ that needs more is singular to rounding
PADDING = 1e-12  # of Z's diagonal, so that it has a root where a correlation is fixed at 1


class Group(NamedTuple):
    rows: Rows
    loadings: Entries  # (p, k + 1): [Λ, ν]
    higher_order: Entries  # (k + 1, k + 1): B̃
    n_orders: int  # the longest chain of factors that load on factors
    disturbances: Entries  # (k, k): Z
    factor_intercepts: Entries  # (k, 1): α
    uniquenesses: Entries  # (p, 1)
    residuals: Entries  # (r, r): Θ among the `correlated` variables
    correlated: Array  # (r,)


@kernel
def group_log_likelihood(
    group: Group, theta: Array, in_theta: Array, log_likelihood: Any, rows: Any
) -> float:
    """A family's `log_likelihood` kernel of its `rows`, adding the gradient to `in_theta`."""
    loadings, higher_order = _matrix(group.loadings, theta), _matrix(group.higher_order, theta)
    p, k, r = len(loadings), len(higher_order) - 1, len(group.correlated)
    disturbance_root = _cholesky(_matrix(group.disturbances, theta), -PADDING)
    share, residual_root = _split_residuals(_matrix(group.residuals, theta))
    factors = _source(disturbance_root, _matrix(group.factor_intercepts, theta))
    factors = _total_effect(higher_order, group.n_orders, factors)
    reduced, variances = np.dot(loadings, factors), _matrix(group.uniquenesses, theta)

    point = Values(np.zeros((p, k + r)), np.empty(p), np.empty(p))
    for j in range(p):
        for a in range(k):
            point.loadings[j, a] = reduced[j, a]
        point.uniquenesses[j], point.mean[j] = variances[j, 0], reduced[j, k]
    for i in range(r):
        point.uniquenesses[group.correlated[i]] *= share
        for a in range(r):
            point.loadings[group.correlated[i], k + a] = residual_root[i, a]

    # Twin models have more factors than variables, and ψ = 0. Surplus factors then cost digits.
    evaluated = _with_fewest_factors(point) if k > p else point
    value, gradient = log_likelihood(rows, evaluated)
    if k > p:
        in_sigma = _in_covariance(gradient.loadings, evaluated.loadings)
        in_loadings = np.dot(in_sigma, point.loadings)
        for j in range(p):
            for a in range(k + r):
                in_loadings[j, a] *= 2
        gradient = Values(in_loadings, gradient.uniquenesses, gradient.mean)

    in_reduced, in_variances = np.empty((p, k + 1)), np.empty((p, 1))
    for j in range(p):
        for a in range(k):
            in_reduced[j, a] = gradient.loadings[j, a]
        in_variances[j, 0], in_reduced[j, k] = gradient.uniquenesses[j], gradient.mean[j]
    in_residual_root = np.empty((r, r))
    for i in range(r):
        in_variances[group.correlated[i], 0] = 0  # it is counted in Θ
        for a in range(r):
            in_residual_root[i, a] = gradient.loadings[group.correlated[i], k + a]
    in_source = np.dot(loadings.T, in_reduced)
    in_source = _total_effect(_transposed(higher_order), group.n_orders, in_source)
    in_intercepts = np.empty((k, 1))
    for a in range(k):
        in_intercepts[a, 0] = in_source[a, k]

    _add_gradient(group.loadings, np.dot(in_reduced, factors.T), in_theta)
    _add_gradient(group.higher_order, np.dot(in_source, factors.T), in_theta)
    _add_gradient(group.disturbances, _in_covariance(in_source, disturbance_root), in_theta)
    _add_gradient(group.factor_intercepts, in_intercepts, in_theta)
    _add_gradient(group.uniquenesses, in_variances, in_theta)
    _add_gradient(group.residuals, _in_covariance(in_residual_root, residual_root), in_theta)
    return value


@kernel
def _with_fewest_factors(point: Values) -> Values:
    """The same μ and Σ from p factors, with uniquenesses that are a fair share of the variances."""
    covariance = np.dot(point.loadings, point.loadings.T)
    for j in range(len(covariance)):
        covariance[j, j] += point.uniquenesses[j]
    share, root = _split_residuals(covariance)
    uniquenesses = np.empty(len(covariance))
    for j in range(len(covariance)):
        uniquenesses[j] = share * covariance[j, j]
    return Values(root, uniquenesses, point.mean)


@kernel
def _matrix(entries: Entries, theta: Array) -> Array:
    matrix = np.empty((entries.offset.shape[0], entries.offset.shape[1]))
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            parameter = theta[entries.position[i, j]]
            matrix[i, j] = entries.offset[i, j] + entries.coefficient[i, j] * parameter
    return matrix


@kernel
def _add_gradient(entries: Entries, in_matrix: Array, in_theta: Array) -> None:
    for i in range(entries.offset.shape[0]):
        for j in range(entries.offset.shape[1]):
            if entries.coefficient[i, j] != 0:
                in_theta[entries.position[i, j]] += entries.coefficient[i, j] * in_matrix[i, j]


@kernel
def _source(disturbance_root: Array, factor_intercepts: Array) -> Array:
    """R = [[C, α], [0, 1]]."""
    k = len(disturbance_root)
    source = np.zeros((k + 1, k + 1))
    for a in range(k):
        for b in range(k):
            source[a, b] = disturbance_root[a, b]
        source[a, k] = factor_intercepts[a, 0]
    source[k, k] = 1
    return source


@kernel
def _total_effect(direct: Array, n_orders: int, source: Array) -> Array:
    """(I − B)⁻¹R = R + BR + B²R + …, which ends since no factor loads on itself."""
    total = source
    for _ in range(n_orders):
        total = np.dot(direct, total)
        for a in range(len(total)):
            for b in range(len(total)):
                total[a, b] += source[a, b]
    return total


@kernel
def _transposed(matrix: Array) -> Array:
    result = np.empty((len(matrix), len(matrix)))
    for a in range(len(matrix)):
        for b in range(len(matrix)):
            result[a, b] = matrix[b, a]
    return result


@kernel
def _cholesky(matrix: Array, share: float) -> Array:
    """The root of `matrix` less this share of its diagonal. If there is none, it ends in NaN."""
    size = len(matrix)
    root = np.zeros((size, size))
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[i, j]
            for c in range(j):
                rest -= root[i, c] * root[j, c]
            root[i, j] = rest / root[j, j] if j < i else math.sqrt(rest - share * matrix[i, i])
    return root


@kernel
def _split_residuals(covariance: Array) -> tuple[float, Array]:
    """A share for D that could be doubled, so that L is well away from singular; and L."""
    share, last = 0.25, len(covariance) - 1
    for _ in range(MOST_HALVINGS):
        if last < 0 or _cholesky(covariance, 2 * share)[last, last] > 0:
            break
        share /= 2
    return share, _cholesky(covariance, share)


@kernel
def _in_covariance(in_root: Array, root: Array) -> Array:
    """The symmetric gradient G in LLᵀ, from that in all the entries of L, which is 2GL."""
    size = len(root)
    gradient = np.empty((size, size))
    for i in range(size):
        for j in range(size - 1, -1, -1):
            rest = in_root[i, j] / 2
            for c in range(j + 1, size):
                rest -= gradient[i, c] * root[c, j]
            gradient[i, j] = rest / root[j, j]
    return gradient
