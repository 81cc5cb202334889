"""The likelihood of `likelihood.evaluate`, quickly for many patterns or many points.

Each pattern's M = I + ΛᵀΨ⁻¹Λ, over its observed variables, comes from one matrix product for all
patterns. Forming M squares the condition number that a QR factorisation would meet, so the
gradient loses digits when a uniqueness is small beside its loadings.
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.spec.point import Point

MOST_SIGNAL = 1000  # communality over uniqueness, up to which ten digits of the gradient are left


def is_accurate(point: Point) -> bool:
    communalities = np.vecdot(point.loadings, point.loadings)
    return bool((communalities < MOST_SIGNAL * point.uniquenesses).all())


def evaluate(stack: Stack, points: Point) -> tuple[Array, Point]:
    """ℓ (...) and its gradient, for points with any leading axes.

    With C = M⁻¹ the covariance of a row's factors, z = CΛᵀΨ⁻¹r their mean, and
    u = Σ⁻¹r = Ψ⁻¹(r − Λz), a row adds uzᵀ − Ψ⁻¹ΛC to the gradient in Λ, (u² − diag Σ⁻¹)/2 to
    that in ψ, and u to that in μ.
    """
    loadings, uniquenesses, mean = points
    *batch, p, k = loadings.shape
    n_patterns = len(stack.counts)
    weights = 1 / uniquenesses
    weighted = loadings * weights[..., None]  # Ψ⁻¹Λ

    of_variables = (weighted[..., :, None] * loadings[..., None, :]).reshape(*batch, p, k * k)
    precision = np.eye(k) + (stack.observed @ of_variables).reshape(*batch, n_patterns, k, k)  # M
    covariance, log_det = _invert(precision)

    seen = stack.observed[stack.missingness]
    residuals = stack.residuals(mean[..., None, :])
    residuals *= seen
    factors = np.matvec(covariance[..., stack.missingness, :, :], residuals @ weighted)  # z
    errors = factors @ -loadings.mT  # built in place: new arrays of this size are the main cost
    errors *= seen
    errors += residuals
    squared_errors = np.einsum("...mp,...mp->...p", errors, errors)

    n_seen = stack.counts @ stack.observed
    deviance = np.log(2 * np.pi * uniquenesses) @ n_seen + log_det @ stack.counts
    deviance += np.vecdot(squared_errors, weights) + np.sum(factors**2, axis=(-2, -1))

    # For each variable, the sum of C over the rows that observe it.
    counted = covariance.reshape(*batch, n_patterns, k * k) * stack.counts[:, None]
    total_covariance = (stack.observed.T @ counted).reshape(*batch, p, k, k)
    uncertainty = np.matvec(total_covariance, weighted)  # ∑ Ψ⁻¹ΛC
    precisions = n_seen * weights - np.vecdot(uncertainty, weighted)  # ∑ diag Σ⁻¹
    return -deviance / 2, Point(
        loadings=(errors.mT @ factors) * weights[..., None] - uncertainty,
        uniquenesses=(squared_errors * weights**2 - precisions) / 2,
        mean=(stack.mean_weights @ errors) * weights,
    )


def _invert(matrices: Array) -> tuple[Array, Array]:
    """Inverses and log-determinants of positive-definite matrices (..., k, k).

    This is the sweep operator on all of them at once. For small k, LAPACK would spend most of its
    time in starting on each matrix.
    """
    swept = np.moveaxis(matrices, (-2, -1), (0, 1)).copy()
    log_det = np.zeros(matrices.shape[:-2])
    for j in range(len(swept)):
        pivot, column = swept[j, j].copy(), swept[j].copy()
        log_det += np.log(pivot)
        ratios = column / pivot
        swept -= column[:, None] * ratios
        swept[j] = swept[:, j] = ratios
        swept[j, j] = -1 / pivot
    return np.negative(np.moveaxis(swept, (0, 1), (-2, -1)), order="C"), log_det
