"""The Laplace approximation in coordinates without the rotation: (T, log ψ, μ)."""

import numpy as np

from fa_pymc.core.gaussian.curvature import curvature
from fa_pymc.core.gaussian.likelihood import log_density
from fa_pymc.core.problem import Problem
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point


def laplace_draws(
    problem: Problem, mode: Point, size: int, rng: np.random.Generator
) -> tuple[Point, Array]:
    """Draws from the Gaussian with the exact mode and curvature, and their log importance ratios.

    T is the triangular factor of `core.chart`, with every row pinned.
    """
    from scipy.linalg import block_diag
    from scipy.optimize import minimize

    p, k = mode.loadings.shape
    spread = np.sqrt(mode.uniquenesses)[:, None]
    vectors, sizes, _ = np.linalg.svd(mode.loadings / spread)
    lower = np.tri(p, k, dtype=bool)
    basis = block_diag(np.kron(spread * vectors, np.eye(k))[:, lower.ravel()], np.eye(2 * p))
    # Coordinates that enter the Jacobian as a power, and those that are logarithms.
    powers = np.pad((np.eye(p, k) * np.arange(k - 1, -1, -1))[lower], (0, 2 * p))
    logs = np.repeat([False, True, False], [lower.sum(), p, p])
    start = (np.eye(p, k) * np.maximum(sizes, 0.1))[lower], np.log(mode.uniquenesses), mode.mean

    def point_at(x: Array) -> Point:
        return mode.unravel(np.where(logs, np.exp(x * logs), x) @ basis.T)

    def loss(x: Array) -> tuple[float, Array]:
        value, gradient = log_density(problem, point_at(x))
        pinned = np.where(powers > 0, x, 1)
        value += powers @ np.log(np.abs(pinned)) + x[logs].sum()
        return -value, -(gradient.ravel() @ basis * np.exp(x * logs) + powers / pinned + logs)

    def hessian(x: Array) -> Array:
        stretched = basis * np.exp(x * logs)
        bend = powers / np.where(powers > 0, x, 1) ** 2 + logs * (loss(x)[1] + 1)
        return stretched.T @ curvature(problem, point_at(x)) @ stretched + np.diag(bend)

    center = minimize(loss, np.concatenate(start), jac=True, hess=hessian, method="trust-exact").x
    values, axes = np.linalg.eigh(hessian(center))
    if values[0] <= 0 or np.sum((loss(center)[1] @ axes) ** 2 / values) > 1e-4:
        raise ValueError("The posterior has no peak for a Laplace approximation; use sample.")
    noise = rng.standard_normal((size, len(center)))
    draws = center + noise / np.sqrt(values) @ axes.T
    ratios = np.vecdot(noise, noise) / 2 - np.array([loss(x)[0] for x in draws])
    # Tᵢᵢ and −Tᵢᵢ give the same orbits, so the target is the half with positive signs.
    flipped = (draws * center)[:, powers > 0].min(axis=1, initial=1) < 0
    return point_at(draws), np.where(flipped, ratios.min(), ratios)
