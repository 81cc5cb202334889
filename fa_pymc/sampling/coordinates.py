"""Coordinates z for the exploratory posterior: without the rotation, and close to N(0, I).

Three ideas make them. Each is an exact change of variables, so the constants chosen here affect
the sampler's speed and never its target. `kernels.exploratory.Coordinates` has the equations.

1. **The rotation is left out.** Write Λ = Ψ̂^(1/2) U T Q, with Ψ̂ the mode's uniquenesses, U a
   fixed orthogonal p × p basis and Q orthogonal k × k. Q is used up in *pinning* the first rows
   of T: making them zero right of the diagonal. Neither likelihood nor prior depends on Q, so T
   has the posterior's density at Q = I times ∏ |Tᵢᵢ|^(k−i) over the pinned rows. The first
   columns of U are the factors' directions at the mode, so there T is diagonal, and so is the
   Fisher information about T. The mean is written in the same basis: μ = Ψ̂^(1/2) U m.
2. **The uniquenesses are kept positive** by ψ = transition × softplus(u): see `transforms.py`.
3. **Everything is centred and scaled** by the mode and the information there. *Whitening* also
   removes the correlations among the u, and moves T to its best value for each u.

With p = 4, k = 2 and both rows pinned, z has four entries for the u and one for each * below. A
cell that is 0 has no coordinate, and is marked by a `scale` of 0.

    [T, m] = * 0 *      At the mode, T = d₁ 0    where d holds the singular values of Ψ̂^(−1/2) Λ̂.
             * * *                       0  d₂
             * * *                       0  0
             * * *                       0  0

The factor |Tᵢᵢ|^(k−i) is that of polar coordinates: pinning row i replaces a vector in k − i + 1
dimensions by its length. Fewer than k rows are pinned if a factor is weak, since chains would then
meet the zero of the density at Tᵢᵢ = 0.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln

from fa_pymc.data.arrays import Array
from fa_pymc.exploratory import subspace
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling.kernels.common import LowRankUpdate
from fa_pymc.sampling.kernels.exploratory import Coordinates
from fa_pymc.sampling.transforms import (
    TRANSITION,
    cap_for,
    from_variance,
    inverse_root,
    log_det,
    no_whitening,
    unwhiten,
    variance_slope,
)
from fa_pymc.spec.point import Point

MOST_WHITENED = 300  # with more variables, the correlations among the u are too small to matter
# Pinning a factor with a smaller eigenvalue of ΛᵀΨ⁻¹Λ would put the zero of |Tᵢᵢ| inside the
# posterior's bulk, where chains diverge.
STRONG_FACTOR = 1.5
# So would pinning one that can move to other variables, as a spurious factor does up to here.
STEADY_FACTOR = 4.0
DIFFERENCE = 1e-6  # relative: the step over which the prior's curvature is taken


@dataclass(frozen=True)
class _Uniquenesses:
    """u at the mode, d log ψ/du there, and the information about each u."""

    transition: Array
    lower: Array
    cap: Array
    center: Array
    log_slope: Array
    information: Array


@dataclass(frozen=True)
class _Triangle:
    """[T, m] at the mode, (p, k + 1), and the information about each of its cells."""

    basis: LowRankUpdate
    center: Array
    information: Array
    factor_directions: Array  # (p, k): the first columns of U
    response: Array  # (p, k): the best T falls by this much per unit of Uᵀ diag(δ log ψ) U


def choose_coordinates(
    problem: Problem, mode: Point, n_pinned: int, whiten: bool, transition: float = TRANSITION
) -> Coordinates:
    """Coordinates centred on `mode`. Whiten only where the posterior is near Gaussian."""
    p, k = mode.loadings.shape
    u = _uniquenesses(problem, mode, transition)
    free = np.ones((p, k + 1), dtype=bool)
    free[:n_pinned, :k] = np.tri(n_pinned, k, dtype=bool)
    triangle = _triangle(problem, mode, n_pinned)
    u_information, u_whitening = u.information, no_whitening(p)
    directions, response = np.zeros((2, p, k + 1))
    if whiten:  # a larger ψ leaves less for the loadings to explain, so T is made to follow u
        directions[:, :k] = triangle.factor_directions * u.log_slope[:, None]
        response[:, :k] = np.where(free[:, :k], triangle.response, 0)
        u_information, u_whitening = _whiten(problem, mode, u, triangle.factor_directions)
    coordinates = Coordinates(
        u_center=u.center,
        u_scale=u_information**-0.5,
        u_whitening=u_whitening,
        transition=u.transition,
        lower=u.lower,
        cap=u.cap,
        unique_sd=np.sqrt(mode.uniquenesses),
        basis=triangle.basis,
        center=triangle.center,
        scale=np.where(free, triangle.information**-0.5, 0),
        directions=directions,
        response=response,
        n_pinned=n_pinned,
        log_jacobian_constant=0.0,
    )
    return coordinates._replace(log_jacobian_constant=_log_jacobian_constant(coordinates))


def symmetric_coordinates(problem: Problem, mode: Point) -> Coordinates:
    """Coordinates that keep the rotation: nothing is pinned, and all factors are scaled alike."""
    k = mode.loadings.shape[1]
    coordinates = choose_coordinates(problem, mode, n_pinned=0, whiten=False)
    scale = coordinates.scale.copy()
    scale[:, :k] = scale[:, :k].min(axis=1, keepdims=True, initial=np.inf)
    coordinates = coordinates._replace(scale=scale)
    return coordinates._replace(log_jacobian_constant=_log_jacobian_constant(coordinates))


def n_strong_factors(mode: Point, least: float = STRONG_FACTOR) -> int:
    """The number of eigenvalues of ΛᵀΨ⁻¹Λ that are over `least`."""
    whitened = mode.loadings / np.sqrt(mode.uniquenesses)[:, None]
    return int(np.sum(np.linalg.svdvals(whitened) ** 2 > least))


def n_coordinates(coordinates: Coordinates) -> int:
    return len(coordinates.u_center) + int(np.count_nonzero(coordinates.scale))


def locate(coordinates: Coordinates, points: Point) -> Array:
    """The z (..., size) with the Σ and μ of `points`: the map's inverse, with pinned Tᵢᵢ > 0."""
    k, basis = points.loadings.shape[-1], coordinates.basis
    u = from_variance(
        points.uniquenesses, coordinates.transition, coordinates.lower, coordinates.cap
    )
    delta = u - coordinates.u_center
    of_u = unwhiten(coordinates.u_whitening, delta / coordinates.u_scale)

    both = np.concatenate([points.loadings, points.mean[..., None]], axis=-1)
    triangle = _in_basis(basis, both / coordinates.unique_sd[:, None])
    if coordinates.n_pinned:  # find the Q that makes the first k rows lower triangular
        rotation, upper = np.linalg.qr(triangle[..., :k, :k].mT)
        signs = np.copysign(1, np.linalg.diagonal(upper))
        triangle[..., :k] = triangle[..., :k] @ (rotation * signs[..., None, :])
    triangle += coordinates.response * _in_basis(basis, delta[..., None] * coordinates.directions)
    free = coordinates.scale != 0
    of_triangle = (triangle - coordinates.center)[..., free] / coordinates.scale[free]
    return np.concatenate([of_u, of_triangle], axis=-1)


def _uniquenesses(problem: Problem, mode: Point, transition: float) -> _Uniquenesses:
    """The constants of the u. Given the rest, the data's information on ψⱼ is (n/2) (Σ⁻¹)ⱼⱼ²."""
    assert problem.priors is not None
    psi = mode.uniquenesses
    about_psi = problem.data.n_obs / 2 * mode.precisions() ** 2
    transitions = transition / np.sqrt(about_psi)
    prior = problem.priors.of_uniquenesses
    lower, cap = np.full(len(psi), prior.support[0]), cap_for(transitions, *prior.support)
    center = from_variance(psi, transitions, lower, cap)
    log_slope = variance_slope(center, transitions, cap) / psi
    about_log_psi = about_psi * psi**2 + _prior_information(prior, psi)
    return _Uniquenesses(
        transition=transitions,
        lower=lower,
        cap=cap,
        center=center,
        log_slope=log_slope,
        information=about_log_psi * log_slope**2,
    )


def _prior_information(prior: Any, psi: Array) -> Array:
    """The prior's information about log ψ at a mode: a Gamma's shape. Each bound adds its own."""
    below, above = psi - prior.support[0], prior.support[1] - psi
    step = DIFFERENCE * below
    curvature = (prior.gradient(psi - step) - prior.gradient(psi)) / step
    return psi**2 * (curvature.clip(0) + below**-2 + above**-2)


def _triangle(problem: Problem, mode: Point, n_pinned: int) -> _Triangle:
    """In the basis U the mode has T = diag(d) and Σ = diag(θ), with θ = 1 + d², then ones.

    The data's information is n dₐ²/(θⱼθₐ) about Tⱼₐ, twice that about Tₐₐ, and n/θⱼ about mⱼ.
    """
    assert problem.priors is not None
    n, (p, k), psi = problem.data.n_obs, mode.loadings.shape, mode.uniquenesses
    vectors, sizes, _ = np.linalg.svd(mode.loadings / np.sqrt(psi)[:, None], full_matrices=False)
    basis = _basis(problem, psi, vectors)
    factor_directions = np.eye(p, k) + basis.left @ basis.right[:k].T

    theta = np.concatenate([1 + sizes**2, np.ones(p - k)])
    # The information about Tⱼₐ, divided by dₐ, which may be 0.
    per_size = n * (1 + np.eye(p, k)) * sizes / np.outer(theta, theta[:k])
    # A factor without loadings has no Fisher information; its quartic term then sets the scale.
    quartic = np.sqrt(n) / theta
    typical_psi = np.concatenate([psi @ factor_directions**2, np.full(p - k, psi.mean())])
    prior = problem.priors.of_loadings.precision(mode.loadings) * typical_psi
    information = per_size * sizes + (quartic + prior)[:, None]

    if n_pinned:  # stay a standard error away from Tᵢᵢ = 0, where the density vanishes
        sizes = np.maximum(sizes, information.diagonal() ** -0.5)
    mean = _in_basis(basis, (mode.mean / np.sqrt(psi))[:, None])
    return _Triangle(
        basis=basis,
        center=np.column_stack([np.eye(p, k) * sizes, mean]),
        information=np.column_stack([information, n / theta]),
        factor_directions=factor_directions,
        response=per_size / (1 + np.eye(p, k)) / information,
    )


def _basis(problem: Problem, psi: Array, factor_directions: Array) -> LowRankUpdate:
    """U as a product of Householder reflections, in place of a dense p × p matrix.

    Its first columns are ±`factor_directions`. The next follow the largest eigenvalues that the
    model leaves out, along which the posterior is widest.
    """
    p, k = factor_directions.shape
    left_out = subspace.leading(problem.data, psi, min(p, 2 * k + 6))[1][:, k:]
    packed, factors = np.linalg.qr(np.hstack([factor_directions, left_out]), mode="raw")
    right = np.tril(packed.T, -1) + np.eye(p, len(factors))
    left = np.zeros_like(right)
    for i, normal in enumerate(right.T):
        left[:, i] = -factors[i] * (normal + left @ (normal @ right))
    return LowRankUpdate(left, right)


def _whiten(
    problem: Problem, mode: Point, u: _Uniquenesses, factor_directions: Array
) -> tuple[Array, LowRankUpdate]:
    """The information about each u once T follows it, and the matrix that decorrelates the u.

    With P the projection off the factors' directions, the data's information about log ψ is then
    (n/2) P ∘ P, in place of (n/2) (ψⱼ (Σ⁻¹)ⱼⱼ)² on the diagonal.
    """
    p, weights = len(factor_directions), u.log_slope * np.sqrt(problem.data.n_obs / 2)
    marginal = (1 - np.vecdot(factor_directions, factor_directions)) ** 2
    conditional = (mode.uniquenesses * mode.precisions()) ** 2
    information = u.information + weights**2 * (marginal - conditional)
    if p > MOST_WHITENED:
        return information, no_whitening(p)
    weights = weights / np.sqrt(information)
    correlation = np.outer(weights, weights) * (factor_directions @ factor_directions.T) ** 2
    np.fill_diagonal(correlation, 1)
    return information, inverse_root(correlation)


def _log_jacobian_constant(coordinates: Coordinates) -> float:
    """The linear steps' determinants, and the volume of the rotations that were left out.

    Pinning row i = 1, 2, … leaves out the direction of a vector in k − i + 1 dimensions.
    """
    k = coordinates.center.shape[1] - 1
    dimensions = k - np.arange(coordinates.n_pinned)
    log_sphere_areas = np.log(2) + dimensions / 2 * np.log(np.pi) - gammaln(dimensions / 2)
    return float(
        log_det(coordinates.u_whitening)
        + np.log(coordinates.u_scale * coordinates.transition).sum()
        + np.log(coordinates.scale[coordinates.scale != 0]).sum()
        + (k + 1) * np.log(coordinates.unique_sd).sum()
        + log_sphere_areas.sum()
    )


def _in_basis(basis: LowRankUpdate, matrix: Array) -> Array:
    """Uᵀ times `matrix` (..., p, c)."""
    return matrix + basis.right @ (basis.left.T @ matrix)
