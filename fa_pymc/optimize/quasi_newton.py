"""L-BFGS-B, for problems whose Hessian is too large or too dear for every step.

It runs in rounds, each longer than the last and in coordinates that suit the point where it begins.
"""

from dataclasses import dataclass

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import RELATIVE_ROUNDING
from fa_pymc.optimize.blocks import Matrix, diagonalize, rescaled, submatrix
from fa_pymc.optimize.problem import Problem, Solution, from_objective

OPTIONS = {"ftol": 0.0, "maxcor": 20, "maxls": 40}  # stop only on the gradient, or on rounding
SCORE_PER_GRADIENT = 5  # about the most by which the scaled score exceeds the gradient in a step
IDLE_STEPS = 4  # with the loss level to rounding and the gradient not halved, these end a round
RIDGE = 1e-4  # added to the information per row, which keeps flat directions from running away


class Coordinates:
    """Steps from an origin, in which the objective is about equally curved every way.

    Here each parameter steps in its own natural unit. `bounds` are the least and the greatest step
    that keep every parameter within its own, and `rounds` the iterations between new origins.
    """

    rounds: tuple[int, ...] = (15, 60, 200, 800)

    def __init__(self, problem: Problem, origin: Array) -> None:
        self.boundary, self.origin = problem.boundary, origin
        self.units = problem.natural_units(origin)
        lower, upper = self.boundary.lower, self.boundary.upper
        self.bounds = (lower - origin) / self.units, (upper - origin) / self.units

    def theta_after(self, step: Array) -> Array:
        return self.boundary.clip(self.origin + self.units * step)

    def gradient_in_steps(self, gradient: Array) -> Array:
        return gradient * self.units


class Whitened(Coordinates):
    """Steps in which the expected information per row, with any `added` to it, is the identity.

    They have no bounds, but for any parameters that `is_bounded` marks, which step alone.
    """

    rounds = (6, 12, 25, 25)  # then a floor is in the way, and Newton's method does better

    def __init__(
        self, problem: Problem, origin: Array, added: Matrix = 0, is_bounded: Array | bool = False
    ) -> None:
        super().__init__(problem, origin)
        self.joint = joint = ~np.broadcast_to(is_bounded, origin.shape)
        information = problem.objective.information(problem.table, origin, expected=True)
        scaled = rescaled(information / problem.data.n_obs + added, self.units, self.units)
        values, vectors, _ = diagonalize(submatrix(scaled, joint), problem.owners[joint])
        self.whitening = rescaled(vectors, columns=(np.abs(values) + RIDGE) ** -0.5)
        self.bounds[0][joint], self.bounds[1][joint] = -np.inf, np.inf

    def theta_after(self, step: Array) -> Array:
        step = step.copy()
        step[self.joint] = self.whitening @ step[self.joint]
        return super().theta_after(step)

    def gradient_in_steps(self, gradient: Array) -> Array:
        found = super().gradient_in_steps(gradient)
        found[self.joint] = self.whitening.T @ found[self.joint]
        return found


def climb(
    problem: Problem, start: Array, tolerance: float, kind: type[Coordinates] = Coordinates
) -> Solution:
    """The optimum that L-BFGS-B reaches within the bounds, in coordinates of this `kind`.

    Its scaled score is under `tolerance`, unless it stops short of a singular covariance.
    """
    from scipy.optimize import Bounds, minimize

    n, best = problem.data.n_obs, problem.assess(start)
    worse_than_start = 1 - from_objective(best.objective, problem.data) / n

    def loss(step: Array, coordinates: Coordinates, record: _BestStep) -> tuple[float, Array]:
        task.advance()
        theta, (lower, upper) = coordinates.theta_after(step), coordinates.bounds
        if not problem.boundary.contains(theta):  # L-BFGS-B backs off from a high value
            return worse_than_start, np.zeros(len(step))
        value, in_theta = problem.log_density(theta)
        gradient = -coordinates.gradient_in_steps(in_theta) / n
        is_held = np.where(gradient > 0, step <= lower, step >= upper)
        record.note(step, -value / n, np.where(is_held, 0, gradient))
        return -value / n, gradient

    options = OPTIONS | {"gtol": tolerance / SCORE_PER_GRADIENT}
    with progress.task("Optimising", "evaluations") as task:
        for n_iterations in kind.rounds:
            if best.stationarity < tolerance:
                break
            coordinates, record = kind(problem, best.theta), _BestStep(np.zeros(len(start)))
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
            previous, best = best, problem.assess(coordinates.theta_after(step))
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
