"""The log-likelihood and the analytic score equations, in O(pk) per stand-in row.

Below, r = x − μ is a row's residual, and "solved" residuals are u = Σ⁻¹r.
"""

from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.spec.point import Point

MANY_PATTERNS = 20  # from here on, a QR factorisation for each costs more than all the rest
TINY_UNIQUENESS = 1e-9  # dividing by a smaller one magnifies rounding enough to need a correction
MEAN_TOLERANCE = 1e-12  # relative, on the linear equations for μ: nearly all that rounding allows

MOST_SIGNAL = 1000  # variance over uniqueness, up to which ten digits of the gradient are left


class Conditioning(NamedTuple):
    """Σ restricted to each of g patterns, from the QR factors of [Ψ^(-1/2) Λ; I].

    Σ⁻¹ = diag(weights) − basis basisᵀ, and Cov(factors | row) = root rootᵀ.
    """

    weights: Array  # (g, p): 1/ψ, or 0 for a variable that is missing
    basis: Array  # (g, p, k)
    root: Array  # (g, k, k)
    log_det: Array  # (g,): log|Σ|


def condition(loadings: Array, uniquenesses: Array, observed: Array) -> Conditioning:
    """Factorise Σ for each pattern. Arguments broadcast, so g can count patterns, draws or both.

    With RᵀR = I + ΛᵀΨ⁻¹Λ, |Σ| = |Ψ| |R|², and Q = [Ψ^(-1/2) Λ; I] R⁻¹ holds the rest.
    """
    p, k = loadings.shape[-2:]
    weights = observed / uniquenesses
    whiten = np.sqrt(weights)[..., None]
    stacked = np.empty((*weights.shape[:-1], p + k, k))
    stacked[..., :p, :], stacked[..., p:, :] = whiten * loadings, np.eye(k)
    q, r = np.linalg.qr(stacked)
    log_det = np.vecdot(observed, np.log(uniquenesses))
    log_det += 2 * np.log(np.abs(np.linalg.diagonal(r))).sum(axis=-1)
    return Conditioning(weights, basis=whiten * q[..., :p, :], root=q[..., p:, :], log_det=log_det)


def split_rows(
    residuals: Array, loadings: Array, parts: Conditioning, missingness: Array
) -> tuple[Array, Array, Array]:
    """Each row's expected factors z = ΛᵀΣ⁻¹r (m, k), Σ⁻¹r (m, p) and rᵀΣ⁻¹r (m,).

    The last is ‖Ψ^(-1/2)(r − Λz)‖² + ‖z‖², which stays accurate for tiny uniquenesses.
    """
    if len(parts.weights) == 1:
        weights = parts.weights
        factors = residuals @ parts.basis[0] @ parts.root[0].T
    else:
        weights, root = parts.weights[missingness], parts.root[missingness]
        factors = np.matvec(root, np.vecmat((residuals * weights) @ loadings, root))
        if parts.weights.max() > 1 / TINY_UNIQUENESS:  # one step of iterative refinement
            lacking = ((residuals - factors @ loadings.T) * weights) @ loadings - factors
            factors += np.matvec(root, np.vecmat(lacking, root))
    errors = residuals - factors @ loadings.T
    solved = errors * weights
    return factors, solved, np.vecdot(errors, solved) + np.vecdot(factors, factors)


def evaluate(stack: Stack, point: Point) -> tuple[float, Point]:
    """ℓ on the standardised scale, and its gradient nBΛ, (n/2) diag B, nΣ⁻¹(x̄ − μ)."""
    if point.loadings.shape[1] > len(point.loadings):
        # Twin models have more factors than variables, and ψ = 0. Surplus factors then cost digits.
        rotation, root = np.linalg.qr(point.loadings.T)
        value, gradient = evaluate(stack, point._replace(loadings=root.T))
        return value, gradient._replace(loadings=gradient.loadings @ rotation.T)
    if (
        len(stack.counts) >= MANY_PATTERNS
        and (point.variances() < MOST_SIGNAL * point.uniquenesses).all()
    ):
        height, gradient = evaluate_by_normal_equations(stack, point)
        return float(height), gradient

    loadings, counts = point.loadings, stack.counts
    parts = condition(loadings, point.uniquenesses, stack.observed)
    residuals = stack.residuals(point.mean)
    factors, solved, distances = split_rows(residuals, loadings, parts, stack.missingness)
    if point.uniquenesses.min() < TINY_UNIQUENESS:
        solved = _refined(solved, factors, loadings, parts, stack.missingness)

    constant = (counts @ stack.observed).sum() * np.log(2 * np.pi)
    deviance = constant + counts @ parts.log_det + distances.sum()
    # Summed over the rows: Σ⁻¹Λ, and diag Σ⁻¹.
    solved_loadings = np.einsum("g,gpk->pk", counts, parts.basis @ parts.root.mT)
    precisions = counts @ (parts.weights - np.vecdot(parts.basis, parts.basis))
    return -0.5 * float(deviance), Point(
        loadings=solved.T @ factors - solved_loadings,
        uniquenesses=(np.einsum("ij,ij->j", solved, solved) - precisions) / 2,
        mean=stack.mean_weights @ solved,
    )


def _refined(
    solved: Array, factors: Array, loadings: Array, parts: Conditioning, missingness: Array
) -> Array:
    """Σ⁻¹r after one step of iterative refinement on the identity ΛᵀΣ⁻¹r = z."""
    root = parts.root[missingness]
    correction = np.matvec(root, np.vecmat(solved @ loadings - factors, root))
    return solved - correction @ loadings.T * parts.weights[missingness]


def score_matrix(stack: Stack, point: Point) -> Array:
    """B = Σ⁻¹(S − Σ)Σ⁻¹ (p, p), with S about μ: the average over the rows of uuᵀ − Σ⁻¹."""
    parts = condition(point.loadings, point.uniquenesses, stack.observed)
    _, solved, _ = split_rows(stack.residuals(point.mean), point.loadings, parts, stack.missingness)
    side_by_side = np.hstack(list(parts.basis * np.sqrt(stack.counts)[:, None, None]))
    total_precision = np.diag(stack.counts @ parts.weights) - side_by_side @ side_by_side.T
    return (solved.T @ solved - total_precision) / stack.counts.sum()


def profile_mean(data: Standardized, point: Point) -> Point:
    """The point with the best μ for its Σ: x̄, or generalised least squares with missing values.

    That solves (∑ Σ⁻¹) μ = ∑ Σ⁻¹x, by conjugate gradients with Σ as the preconditioner.
    """
    p = data.n_variables
    centred = point._replace(mean=np.zeros(p))
    if data.is_complete:
        return centred
    from scipy.sparse.linalg import LinearOperator, cg

    stack = data.stack
    parts = condition(point.loadings, point.uniquenesses, stack.observed)

    def times_information(vector: Array) -> Array:
        common = np.matvec(parts.basis, np.vecmat(vector, parts.basis))
        return stack.counts @ (parts.weights * vector - common)

    def times_covariance(vector: Array) -> Array:
        return point.loadings @ (vector @ point.loadings) + point.uniquenesses * vector

    mean, _ = cg(
        LinearOperator((p, p), times_information),
        evaluate(stack, centred)[1].mean,
        rtol=MEAN_TOLERANCE,
        M=LinearOperator((p, p), times_covariance),
    )
    return point._replace(mean=mean)


def evaluate_by_normal_equations(stack: Stack, points: Point) -> tuple[Array, Point]:
    """`evaluate`, quickly for many patterns, or for points with any leading axes.

    Each pattern's M = I + ΛᵀΨ⁻¹Λ, over its observed variables, comes from one matrix product for
    all patterns. Forming M squares the condition number that a QR factorisation would meet, so the
    gradient loses digits when a uniqueness is small beside its loadings.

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
