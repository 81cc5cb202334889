"""The numerical steps that a minimisation is made of, for any smooth loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize

from fa_pymc.data.arrays import Array

type Loss = Callable[[Array], tuple[float, Array]]

REAL_GAIN = 1e-8  # a loss that falls by less has only been rounded differently
DIFFERENCE_STEP = 1e-5  # relative: near the cube root of the machine's precision, as is best
NO_SCALE = 1e-200  # a second derivative below this says nothing of a coordinate's scale
# Curvatures are eigenvalues of the Hessian scaled to a unit diagonal, so 1 is typical.
FLAT = 1e-6  # the error of a Hessian by differences: less is none
LEAST_CURVATURE = 1e-5  # steps are never longer than if the curvature were this
NEWTON_CURVATURE = 1e-4  # a Newton step is taken only along axes at least this curved
CLEARLY_CURVED = 1e-3


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The loss about a point, in coordinates divided by `spread` and along its principal `axes`.

    A coordinate's spread is its standard deviation if the loss is minus a log density and the
    other coordinates are held.
    """

    spread: Array
    axes: Array
    curvatures: Array  # rising
    slopes: Array

    @classmethod
    def of(cls, gradient: Array, hessian: Array) -> "Quadratic":
        diagonal = np.abs(hessian.diagonal())
        spread = np.where(diagonal > NO_SCALE, diagonal, 1.0) ** -0.5
        curvatures, axes = np.linalg.eigh(hessian * np.outer(spread, spread))
        return cls(spread, axes, curvatures, slopes=(gradient * spread) @ axes)

    @cached_property
    def unit_steps(self) -> Array:
        """A step along each axis (columns), all of which bend the loss equally."""
        return self.spread[:, None] * self.axes / np.sqrt(self._floored)

    @property
    def is_flat(self) -> Array:
        """By axis. Just beside a bent ridge, the curvature along it is as large as the slope."""
        beside = np.linalg.norm(self.slopes[np.abs(self.curvatures) > CLEARLY_CURVED])
        return np.abs(self.curvatures) < FLAT + beside

    @property
    def is_saddle(self) -> bool:
        return bool(self.curvatures[0] < 0 and not self.is_flat[0])

    @property
    def decrement(self) -> float:
        """Newton's decrement, squared: twice the gain that a Newton step promises."""
        return float(np.sum(self.slopes**2 / self._floored))

    @property
    def newton_step(self) -> Array:
        lengths = self.slopes / np.sqrt(self._floored)
        return -self.unit_steps @ np.where(self.curvatures > NEWTON_CURVATURE, lengths, 0)

    @property
    def _floored(self) -> Array:
        return np.maximum(np.abs(self.curvatures), LEAST_CURVATURE)


def is_finite(value: float, array: Array) -> bool:
    return bool(np.isfinite(value) and np.isfinite(array).all())


def lowest_below(loss: Loss, value: float, candidates: list[Array]) -> Array | None:
    """The candidate with the lowest loss, if that is really below `value`."""
    lowest, best = value - REAL_GAIN, None
    for candidate in candidates:
        if (found := loss(candidate)[0]) < lowest:
            lowest, best = found, candidate
    return best


def quasi_newton(loss: Loss, x: Array, steps: Array | None, iterations: int) -> tuple[Array, int]:
    """L-BFGS-B from x, in multiples of the columns of `steps`; and the iterations that it took."""
    at_start = loss(x)[0]
    higher_than_start = at_start + abs(at_start) + 1

    def moved(step: Array) -> Array:
        return x + (step if steps is None else steps @ step)

    def loss_after(step: Array) -> tuple[float, Array]:
        value, gradient = loss(moved(step))
        if not is_finite(value, gradient):  # L-BFGS-B backs off from a high value, but not from NaN
            return higher_than_start, np.zeros_like(x)
        return value, gradient if steps is None else gradient @ steps

    options = {"maxiter": iterations, "ftol": 0, "gtol": 1e-8, "maxcor": 20, "maxls": 50}
    result = minimize(loss_after, np.zeros_like(x), jac=True, method="L-BFGS-B", options=options)
    return moved(result.x), result.nit


def hessian_by_differences(loss: Loss, x: Array, spread: Array | None) -> Array:
    """Central differences of the gradient, so that nothing more is compiled.

    Steps follow each coordinate's size and, once that is known, a thousandth of its spread.
    """
    lengths = DIFFERENCE_STEP * np.maximum(np.abs(x), 0.1)
    if spread is not None:
        lengths = np.clip(spread / 1000, DIFFERENCE_STEP * lengths, 10 * lengths)
    rows = np.array([loss(x + step)[1] - loss(x - step)[1] for step in np.diag(lengths)])
    rows /= 2 * lengths[:, None]
    return (rows + rows.T) / 2
