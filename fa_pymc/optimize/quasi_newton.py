"""L-BFGS-B, for problems whose Hessian is too large or too dear for every step.

It runs in rounds, each longer than the last and in coordinates that suit the point where it begins.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import RELATIVE_ROUNDING
from fa_pymc.optimize.problem import Problem, Solution, from_objective

ROUNDS = (15, 60, 200, 800)  # iterations between changes of coordinates
OPTIONS = {"ftol": 0.0, "maxcor": 20, "maxls": 40}  # stop only on the gradient, or on rounding
SCORE_PER_GRADIENT = 5  # about the most by which the scaled score exceeds the gradient in a step
IDLE_STEPS = 4  # with the loss level to rounding and the gradient not halved, these end a round


class Coordinates(Protocol):
    """Steps from an origin, in which the objective is about equally curved every way."""

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The least and the greatest step that keep every parameter within its bounds."""

    def theta_after(self, step: Array) -> Array: ...

    def gradient_in_steps(self, gradient: Array) -> Array: ...


class _NaturalUnits:
    """Coordinates in which each parameter steps in its own natural unit."""

    def __init__(self, problem: Problem, origin: Array) -> None:
        self.boundary, self.origin = problem.boundary, origin
        self.units = problem.natural_units(origin)
        lower, upper = self.boundary.lower, self.boundary.upper
        self.bounds = (lower - origin) / self.units, (upper - origin) / self.units

    def theta_after(self, step: Array) -> Array:
        return self.boundary.clip(self.origin + self.units * step)

    def gradient_in_steps(self, gradient: Array) -> Array:
        return gradient * self.units


def climb(problem: Problem, start: Array, tolerance: float) -> Array:
    """The θ that L-BFGS-B reaches within the bounds. It stops short of a singular covariance."""
    coordinates_at = partial(_NaturalUnits, problem)
    return climb_in_rounds(problem, problem.log_density, coordinates_at, start, tolerance).theta


def climb_in_rounds(
    problem: Problem,
    log_density: Callable[[Array], tuple[float, Array]],
    coordinates_at: Callable[[Array], Coordinates],
    start: Array,
    tolerance: float,
    rounds: tuple[int, ...] = ROUNDS,
) -> Solution:
    """Climb `log_density` within the problem's boundary, to a scaled score under `tolerance`."""
    from scipy.optimize import Bounds, minimize

    n, best = problem.data.n_obs, problem.solution(start, *log_density(start))
    worse_than_start = 1 - from_objective(best.objective, problem.data) / n

    def loss(step: Array, coordinates: Coordinates, record: _BestStep) -> tuple[float, Array]:
        task.advance()
        theta, (lower, upper) = coordinates.theta_after(step), coordinates.bounds
        if not problem.boundary.contains(theta):  # L-BFGS-B backs off from a high value
            return worse_than_start, np.zeros(len(step))
        value, in_theta = log_density(theta)
        gradient = -coordinates.gradient_in_steps(in_theta) / n
        is_held = np.where(gradient > 0, step <= lower, step >= upper)
        record.note(step, -value / n, np.where(is_held, 0, gradient))
        return -value / n, gradient

    options = OPTIONS | {"gtol": tolerance / SCORE_PER_GRADIENT}
    with progress.task("Optimising", "evaluations") as task:
        for n_iterations in rounds:
            if best.stationarity < tolerance:
                break
            coordinates, record = coordinates_at(best.theta), _BestStep(np.zeros(len(start)))
            try:
                result = minimize(
                    loss,
                    record.step,
                    args=(coordinates, record),
                    method="L-BFGS-B",
                    jac=True,
                    bounds=Bounds(*coordinates.bounds),
                    options=options | {"maxiter": n_iterations},
                )
                step, stopped_early = result.x, result.nit < n_iterations
            except _RoundingLimit:
                step, stopped_early = record.step, True
            theta = coordinates.theta_after(step)
            previous, best = best, problem.solution(theta, *log_density(theta))
            has_improved = best.objective < previous.objective
            if not has_improved or (best.converged and stopped_early):
                break
    return best


class _RoundingLimit(Exception):
    """Rounding hides any further progress."""


@dataclass(eq=False)
class _BestStep:
    """The best step so far: by the loss, and by the gradient where rounding makes losses level.

    There, L-BFGS-B would spend dozens of evaluations on a line search that cannot succeed.
    """

    step: Array
    loss: float = np.inf
    slope: float = np.inf
    n_idle: int = 0

    def note(self, step: Array, loss: float, gradient: Array) -> None:
        slope = float(np.abs(gradient).max())
        is_level = abs(loss - self.loss) <= RELATIVE_ROUNDING * abs(loss)
        self.n_idle = self.n_idle + 1 if is_level and slope > self.slope / 2 else 0
        is_better = slope < self.slope if is_level else loss < self.loss
        if is_better:
            self.step, self.loss, self.slope = step.copy(), loss, slope
        if self.n_idle >= IDLE_STEPS:
            raise _RoundingLimit
