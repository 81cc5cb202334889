"""The peak of a log density, and the Gaussian that matches it there: Laplace's approximation.

The coordinates z should be scaled so that the density's spread is of the order of 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import HESSIAN_STEP

AT_PEAK = 1e-4  # the squared distance to the peak, in standard deviations, that counts as none
NEWTON_STEPS = 20

type LogDensity = Callable[[Array], tuple[float, Array]]  # which may be −inf; and its gradient


def find_peak(log_density: LogDensity, start: Array) -> Array:
    """The z near the peak at which L-BFGS ends."""
    from scipy.optimize import minimize

    at_start = log_density(start)[0]

    def loss(z: Array) -> tuple[float, Array]:
        value, gradient = log_density(z)
        if value == -np.inf:  # L-BFGS backs off from a high value, but not from an infinite one
            return 1.0, np.zeros(len(z))
        return at_start - value, -gradient

    return minimize(loss, start, jac=True, method="L-BFGS-B", options={"gtol": 1e-4}).x


def curvature_column(log_density: LogDensity, z: Array, i: int) -> Array:
    """Column i of minus the Hessian, by central differences of the exact gradient."""
    progress.tick()
    step = np.zeros(len(z))
    step[i] = HESSIAN_STEP
    difference = log_density(z - step)[1] - log_density(z + step)[1]
    return difference / (2 * HESSIAN_STEP)


def curvature_at(log_density: LogDensity, z: Array) -> Array:
    """Minus the Hessian."""
    columns = np.array([curvature_column(log_density, z, i) for i in range(len(z))])
    return (columns + columns.T) / 2


class Gaussian(NamedTuple):
    """A density's peak, its log there, and the eigenvalues and eigenvectors of its curvature."""

    log_density: LogDensity
    peak: Array
    height: float
    curvatures: Array
    axes: Array

    @property
    def log_mass(self) -> float:
        """Laplace's approximation to the log of the density's integral."""
        return self.height - float(np.log(self.curvatures / (2 * np.pi)).sum()) / 2

    def draw(self, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draws of z, and their log importance ratios."""
        noise = rng.standard_normal((size, len(self.peak)))
        draws = self.peak + noise / np.sqrt(self.curvatures) @ self.axes.T
        log_gaussian = self.height - self.log_mass - np.vecdot(noise, noise) / 2
        return draws, np.array([self.log_density(z)[0] for z in draws]) - log_gaussian


def gaussian_at_peak(log_density: LogDensity, size: int) -> Gaussian:
    """The Gaussian at the peak that is uphill of z = 0."""
    z = find_peak(log_density, np.zeros(size))
    for _ in range(NEWTON_STEPS):
        matrix = curvature_at(log_density, z)
        if not np.isfinite(matrix).all():
            break
        values, axes = np.linalg.eigh(matrix)
        if values[0] <= 0:
            break
        height, gradient = log_density(z)
        slopes = gradient @ axes
        if np.sum(slopes**2 / values) < AT_PEAK:
            return Gaussian(log_density, z, height, values, axes)
        z = z + axes @ (slopes / values)
    raise ValueError("The posterior has no mode for a Laplace approximation. Use sample.")
