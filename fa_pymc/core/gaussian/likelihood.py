"""The log-likelihood and the analytic score equations, in O(pk) per stand-in row."""

from typing import NamedTuple

import numpy as np

from fa_pymc.core.problem import Problem
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.spec.point import Point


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
    residuals: Array, loadings: Array, parts: Conditioning, missingness: Array
) -> tuple[Array, Array, Array]:
    """Each row's expected factors (m, k), Σ⁻¹r (m, p) and rᵀΣ⁻¹r (m,).

    The quadratic form is a sum of squares, which stays accurate for tiny uniquenesses.
    """
    if len(parts.weights) == 1:
        weights, factors = parts.weights, residuals @ parts.basis[0] @ parts.root[0].T
    else:
        weights, root = parts.weights[missingness], parts.root[missingness]
        factors = np.matvec(root, np.vecmat((residuals * weights) @ loadings, root))
    errors = residuals - factors @ loadings.T
    pulls = errors * weights
    return factors, pulls, np.vecdot(errors, pulls) + np.vecdot(factors, factors)


def evaluate(stack: Stack, point: Point) -> tuple[float, Point]:
    """ℓ on the standardised scale, and its gradient nBΛ, (n/2) diag B, nΣ⁻¹(x̄ − μ)."""
    values, mean_weights, missingness, observed, counts = stack
    parts = condition(point.loadings, point.uniquenesses, observed)
    residuals = values - mean_weights[:, None] * point.mean
    factors, pulls, distances = split_rows(residuals, point.loadings, parts, missingness)
    if point.uniquenesses.min() < 1e-9:
        # Dividing by so small a ψ magnifies rounding. One step toward ΛᵀΣ⁻¹r = factors undoes it.
        root = parts.root[missingness]
        defect = np.matvec(root, np.vecmat(pulls @ point.loadings - factors, root))
        pulls -= defect @ point.loadings.T * parts.weights[missingness]
    constant = (counts @ observed).sum() * np.log(2 * np.pi)
    precisions = counts @ (parts.weights - np.vecdot(parts.basis, parts.basis))
    return -0.5 * float(constant + counts @ parts.log_det + distances.sum()), Point(
        pulls.T @ factors - np.tensordot(counts, parts.basis @ parts.root.mT, 1),
        (np.einsum("ij,ij->j", pulls, pulls) - precisions) / 2,
        mean_weights @ pulls,
    )


def log_density(problem: Problem, point: Point) -> tuple[float, Point]:
    """`evaluate`, plus the log prior if the problem has one."""
    value, gradient = evaluate(problem.data.stack, point)
    if (priors := problem.priors) is None:
        return value, gradient
    free_loadings = point.loadings[problem.free]
    value += float(
        priors.of_loadings.log_density(free_loadings)
        + priors.of_uniquenesses.log_density(point.uniquenesses)
        + priors.of_means.log_density(point.mean)
    )
    gradient.loadings[problem.free] += priors.of_loadings.gradient(free_loadings)
    return value, Point(
        gradient.loadings,
        gradient.uniquenesses + priors.of_uniquenesses.gradient(point.uniquenesses),
        gradient.mean + priors.of_means.gradient(point.mean),
    )


def score_matrix(stack: Stack, point: Point) -> Array:
    """B = Σ⁻¹(S − Σ)Σ⁻¹ (p, p), with S about μ; averaged over patterns if cells are missing."""
    values, mean_weights, missingness, observed, counts = stack
    parts = condition(point.loadings, point.uniquenesses, observed)
    _, pulls, _ = split_rows(
        values - mean_weights[:, None] * point.mean, point.loadings, parts, missingness
    )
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
    target = evaluate(data.stack, point._replace(mean=zero))[1].mean
    mean, _ = cg(
        LinearOperator(shape, information), target, rtol=1e-12, M=LinearOperator(shape, covariance)
    )
    return point._replace(mean=mean)
