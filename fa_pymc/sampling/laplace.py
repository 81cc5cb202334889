"""The peak of a density in the sampler's coordinates, and the Gaussian that matches it there."""

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import HESSIAN_STEP
from fa_pymc.sampling.kernels.compiler import CompiledDensity

AT_PEAK = 1e-4  # the squared distance to the peak, in standard deviations, that counts as none
NEWTON_STEPS = 20


def climb(density: CompiledDensity, start: Array) -> Array:
    """A z near the peak, by L-BFGS."""
    from scipy.optimize import minimize

    at_start = density.log_density(start)[0]

    def loss(z: Array) -> tuple[float, Array]:
        value, gradient = density.log_density(z)
        if value == -np.inf:  # L-BFGS backs off from a high value, but not from an infinite one
            return 1.0, np.zeros(len(z))
        return at_start - value, -gradient

    return minimize(loss, start, jac=True, method="L-BFGS-B", options={"gtol": 1e-4}).x


def curvature_column(density: CompiledDensity, z: Array, i: int) -> Array:
    """Column i of minus the Hessian, by central differences of the exact gradient."""
    progress.tick()
    step = np.zeros(len(z))
    step[i] = HESSIAN_STEP
    return (density.log_density(z - step)[1] - density.log_density(z + step)[1]) / (
        2 * HESSIAN_STEP
    )


def curvature(density: CompiledDensity, z: Array) -> Array:
    """Minus the Hessian."""
    columns = np.array([curvature_column(density, z, i) for i in range(len(z))])
    return (columns + columns.T) / 2


def laplace_draws(
    density: CompiledDensity, size: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draws of z from the Gaussian at the peak nearest 0, and their log importance ratios."""
    peak, values, axes = _peak(density)
    noise = rng.standard_normal((size, len(peak)))
    draws = peak + noise / np.sqrt(values) @ axes.T
    log_gaussian = (np.log(values / (2 * np.pi)).sum() - np.vecdot(noise, noise)) / 2
    return draws, np.array([density.log_density(z)[0] for z in draws]) - log_gaussian


def _peak(density: CompiledDensity) -> tuple[Array, Array, Array]:
    """The peak, and the eigenvalues and eigenvectors of the curvature there."""
    z = climb(density, np.zeros(density.size))
    for _ in range(NEWTON_STEPS):
        matrix = curvature(density, z)
        if not np.isfinite(matrix).all():
            break
        values, axes = np.linalg.eigh(matrix)
        if values[0] <= 0:
            break
        slopes = density.log_density(z)[1] @ axes
        if np.sum(slopes**2 / values) < AT_PEAK:
            return z, values, axes
        z = z + axes @ (slopes / values)
    raise ValueError("The posterior has no peak for a Laplace approximation; use sample.")
