"""The log-likelihood and the analytic score equations, in O(pk) per stand-in row."""

from typing import NamedTuple

import numpy as np

from fa_pymc.core.problem import Problem
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import MEAN_SCALE, loading_precision, log_prior_terms


class Conditioning(NamedTuple):
    """Σ restricted to each of g patterns, from the QR factors of [Ψ^(-1/2) Λ; I].

    Σ⁻¹ = diag(weights) − basis basisᵀ, and Cov(factors | row) = root rootᵀ.
    """

    weights: Array  # (g, p)
    basis: Array  # (g, p, k)
    root: Array  # (g, k, k)
    log_det: Array  # (g,)


def condition(loadings: Array, uniquenesses: Array, observed: Array) -> Conditioning:
    """Arguments broadcast, so g can count patterns, draws or both."""
    p, k = loadings.shape[-2:]
    weights = observed / uniquenesses
    whiten = np.sqrt(weights)[..., None]
    identity = np.broadcast_to(np.eye(k), (*weights.shape[:-1], k, k))
    q, r = np.linalg.qr(np.concatenate([whiten * loadings, identity], axis=-2))
    log_det = np.vecdot(observed, np.log(uniquenesses))
    log_det += 2 * np.log(np.abs(np.linalg.diagonal(r))).sum(axis=-1)
    return Conditioning(weights, whiten * q[..., :p, :], q[..., p:, :], log_det)


def split_rows(
    residuals: Array, loadings: Array, parts: Conditioning, pattern: Array
) -> tuple[Array, Array, Array]:
    """Each row's expected factors (m, k), Σ⁻¹r (m, p) and rᵀΣ⁻¹r (m,).

    The quadratic form is a sum of squares, which stays accurate for tiny uniquenesses.
    """
    if len(parts.weights) == 1:
        weights, factors = parts.weights, residuals @ parts.basis[0] @ parts.root[0].T
    else:
        weights, root = parts.weights[pattern], parts.root[pattern]
        factors = np.matvec(root, np.vecmat((residuals * weights) @ loadings, root))
    errors = residuals - factors @ loadings.T
    pulls = errors * weights
    return factors, pulls, np.vecdot(errors, pulls) + np.vecdot(factors, factors)


def evaluate(data: Standardized, point: Point) -> tuple[float, Point]:
    """ℓ on the standardised scale, and its gradient nBΛ, (n/2) diag B, nΣ⁻¹(x̄ − μ)."""
    values, lever, pattern, observed, counts = data.stack
    parts = condition(point.loadings, point.uniquenesses, observed)
    residuals = values - lever[:, None] * point.mean
    factors, pulls, distances = split_rows(residuals, point.loadings, parts, pattern)
    if point.uniquenesses.min() < 1e-9:
        # Dividing by so small a ψ magnifies rounding. One step toward ΛᵀΣ⁻¹r = factors undoes it.
        root = parts.root[pattern]
        defect = np.matvec(root, np.vecmat(pulls @ point.loadings - factors, root))
        pulls -= defect @ point.loadings.T * parts.weights[pattern]
    constant = data.counts.sum() * np.log(2 * np.pi)
    precisions = counts @ (parts.weights - np.vecdot(parts.basis, parts.basis))
    return -0.5 * float(constant + counts @ parts.log_det + distances.sum()), Point(
        pulls.T @ factors - np.tensordot(counts, parts.basis @ parts.root.mT, 1),
        (np.einsum("ij,ij->j", pulls, pulls) - precisions) / 2,
        lever @ pulls,
    )


def log_density(problem: Problem, point: Point) -> tuple[float, Point]:
    """`evaluate`, plus the log prior if the problem has one."""
    value, gradient = evaluate(problem.data, point)
    if (priors := problem.priors) is None:
        return value, gradient
    n_free = int(problem.free.sum())
    value += sum(float(np.sum(term)) for term in log_prior_terms(priors, *point, n_free))
    barrier = (priors.uniqueness_shape - 1) / point.uniquenesses
    return value, Point(
        gradient.loadings - loading_precision(priors, point.loadings, n_free) * point.loadings,
        gradient.uniquenesses + barrier - priors.uniqueness_rate,
        gradient.mean - point.mean / MEAN_SCALE**2,
    )


def score_matrix(stack: Stack, point: Point) -> Array:
    """B = Σ⁻¹(S − Σ)Σ⁻¹ (p, p), with S about μ; averaged over patterns if cells are missing."""
    values, lever, pattern, observed, counts = stack
    parts = condition(point.loadings, point.uniquenesses, observed)
    _, pulls, _ = split_rows(values - lever[:, None] * point.mean, point.loadings, parts, pattern)
    low_rank = np.hstack(list(parts.basis * np.sqrt(counts)[:, None, None]))
    return (
        pulls.T @ pulls + low_rank @ low_rank.T - np.diag(counts @ parts.weights)
    ) / counts.sum()


def profile_mean(data: Standardized, point: Point) -> Point:
    """The point with the best μ for its Σ: x̄, or generalised least squares with missing cells."""
    zero = np.zeros(data.n_variables)
    if data.is_complete:
        return point._replace(mean=zero)
    from scipy.sparse.linalg import LinearOperator, cg

    _, _, _, observed, counts = data.stack
    parts = condition(point.loadings, point.uniquenesses, observed)

    def information(v: Array) -> Array:
        return counts @ (parts.weights * v - np.matvec(parts.basis, np.vecmat(v, parts.basis)))

    def covariance(v: Array) -> Array:
        return point.loadings @ (v @ point.loadings) + point.uniquenesses * v

    shape = len(zero), len(zero)
    target = evaluate(data, point._replace(mean=zero))[1].mean
    mean, _ = cg(
        LinearOperator(shape, information), target, rtol=1e-12, M=LinearOperator(shape, covariance)
    )
    return point._replace(mean=mean)
