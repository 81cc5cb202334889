"""Screening starts on something cheaper than the density, so that each optimum is climbed once.

A screen takes starting uniquenesses (s, p) to points near optima. Starts that it takes to the same
point share one climb of the true density, which alone decides heights and convergence.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import LOWEST_FLOOR, SAME_ESTIMATE, SUFFICIENT_DECREASE
from fa_pymc.exploratory import newton
from fa_pymc.exploratory.quasi_newton import starting_point
from fa_pymc.exploratory.search import as_complete, is_clear_for, stand_in_is_reliable, usual_start
from fa_pymc.gaussian.likelihood import evaluate_by_normal_equations
from fa_pymc.gaussian.objective import ExploratoryLikelihood
from fa_pymc.optimize import ties
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.spec.point import Point

type Screen = Callable[[Array], list[Point]]

# Where the solution is not clear, rival optima hang on sampling noise. The stand-in has the same
# noise only if every pair of variables is observed together in this share of the rows.
MOST_ROWS = 0.7

LOCKSTEP_CELLS = 8000  # in the stack. Beyond, NumPy's arithmetic costs more than its calls.
LOCKSTEP_PARAMETERS = 150  # beyond, so does BFGS's square matrix

LEAST_GAIN = 1e-10  # a climb ends when its next step promises no more than this, per row
MAX_ITERATIONS = 400
LONGEST_STEP = 0.5  # in any one coordinate: half a standard deviation
BACKTRACKING = 0.3  # a step that fails is shortened to this share


@dataclass(eq=False)
class SharedClimbs:
    """Climbs from the ends of a screen, remembered so that none is repeated."""

    screen: Screen
    climb: Callable[[Point], Solution]
    known: list[tuple[Point, Solution]] = field(default_factory=list)

    def solve(self, starts: Array) -> list[Solution]:
        return [self._climb_once(end) for end in self.screen(starts)]

    def _climb_once(self, end: Point) -> Solution:
        for earlier, solution in self.known:
            # Comparing ψ first spares most pairs the rotation that `distance` needs.
            alike = np.abs(earlier.uniquenesses - end.uniquenesses).max() < SAME_ESTIMATE
            if alike and ties.distance(earlier, end) < SAME_ESTIMATE:
                return solution
        solution = self.climb(end)
        self.known.append((end, solution))
        return solution


def choose_screen(problem: Problem) -> Screen | None:
    """The cheapest screen that can be trusted with this problem, if there is one."""
    if problem.n_factors == 0:
        return None
    if (screen := _complete_data_screen(problem)) is not None:
        return screen
    n_parameters = problem.data.n_variables * (problem.n_factors + 2)
    is_small = (
        problem.data.stack.values.size <= LOCKSTEP_CELLS and n_parameters <= LOCKSTEP_PARAMETERS
    )
    if is_small and problem.priors is None:
        return partial(_climb_in_lockstep, problem)
    return None


def _complete_data_screen(problem: Problem) -> Screen | None:
    """Maximum likelihood on a stand-in covariance, where its optima are the problem's own."""
    data = problem.data
    if not stand_in_is_reliable(data):
        return None
    complete = replace(problem, objective=ExploratoryLikelihood(as_complete(data)), priors=None)

    def screen(starts: Array) -> list[Point]:
        points = [
            end.point.rescaled(complete.data.scale, complete.data.center)
            for end in newton.solve(complete, starts)
        ]
        return [at._replace(uniquenesses=at.uniquenesses.clip(problem.floor)) for at in points]

    if problem.priors is None and data.fewest_paired_rows >= MOST_ROWS * data.n_obs:
        return screen
    first = newton.solve(complete, usual_start(complete)[None])[0]
    return screen if is_clear_for(complete, first.point) else None


@dataclass(eq=False)
class _Climbs:
    """The state of s unfinished climbs in d coordinates."""

    starts: Array  # (s,): which of the starts these are
    position: Array  # (s, d)
    loss: Array  # (s,): −ℓ/n
    gradient: Array  # (s, d)
    inverse_hessian: Array  # (s, d, d)
    length: Array  # (s,): the share of the full step to try next

    def select(self, chosen: Array) -> "_Climbs":
        return _Climbs(**{name: values[chosen] for name, values in vars(self).items()})


def _climb_in_lockstep(problem: Problem, uniquenesses: Array) -> list[Point]:
    """A point near a local maximum of the likelihood from each start, by BFGS on all at once.

    On a small table one likelihood costs little more than the calls to NumPy, so thirty starts take
    hardly longer than one. The coordinates are Λ, μ and t with ψ = floor + t², and need no bounds.
    """
    starts = [starting_point(problem, start) for start in uniquenesses]
    if len(starts) == 1:
        return starts
    floor, layout = max(problem.floor, LOWEST_FLOOR), starts[0]

    def to_points(positions: Array) -> Point:
        points = layout.unravel(positions)
        return points._replace(uniquenesses=floor + points.uniquenesses**2)

    def loss_and_gradient(positions: Array) -> tuple[Array, Array]:
        values, gradient = evaluate_by_normal_equations(problem.data.stack, to_points(positions))
        of_roots = 2 * layout.unravel(positions).uniquenesses * gradient.uniquenesses
        flat = np.hstack([gradient.loadings.reshape(len(values), -1), of_roots, gradient.mean])
        return -values / problem.data.n_obs, -flat / problem.data.n_obs

    # Each start has t = √ψ, not √(ψ − floor): t = 0 is stationary, and would never be left.
    ends = np.array([s._replace(uniquenesses=np.sqrt(s.uniquenesses)).ravel() for s in starts])
    n_starts, size = ends.shape
    loss, gradient = loss_and_gradient(ends)
    climbs = _Climbs(
        starts=np.arange(n_starts),
        position=ends.copy(),
        loss=loss,
        gradient=gradient,
        inverse_hessian=np.tile(np.eye(size), (n_starts, 1, 1)),
        length=np.ones(n_starts),
    )
    for _ in range(MAX_ITERATIONS):
        step = -np.matvec(climbs.inverse_hessian, climbs.gradient) * climbs.length[:, None]
        going = -np.vecdot(step, climbs.gradient) > LEAST_GAIN
        if not going.any():
            break
        if not going.all():
            climbs, step = climbs.select(going), step[going]
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True) / LONGEST_STEP, 1)
        loss, gradient = loss_and_gradient(climbs.position + step)
        _update(climbs, step, loss, gradient)
        ends[climbs.starts] = climbs.position
        progress.tick()
    return [to_points(end) for end in ends]


def _update(climbs: _Climbs, step: Array, loss: Array, gradient: Array) -> None:
    """Take the steps that lowered the loss enough, and shorten the others."""
    taken = loss <= climbs.loss + SUFFICIENT_DECREASE * np.vecdot(step, climbs.gradient)
    change = gradient - climbs.gradient
    climbs.inverse_hessian += _bfgs_correction(climbs.inverse_hessian, step, change, taken)
    climbs.position[taken] += step[taken]
    climbs.loss[taken] = loss[taken]
    climbs.gradient[taken] = gradient[taken]
    climbs.length = np.where(taken, 1.0, BACKTRACKING * climbs.length)


def _bfgs_correction(inverse_hessian: Array, step: Array, change: Array, taken: Array) -> Array:
    """svᵀ + vsᵀ with v = (ρ + ρ² yᵀHy) s/2 − ρHy, for the step s and the gradient's change y.

    ρ = 1/sᵀy. The correction is zero unless the step was taken and met positive curvature.
    """
    curvature = np.vecdot(step, change)
    rho = 1 / np.where(taken & (curvature > 0), curvature, np.inf)[:, None]
    image = np.matvec(inverse_hessian, change)
    partner = (rho + rho**2 * np.vecdot(change, image)[:, None]) * step / 2 - rho * image
    return np.stack([step, partner], axis=2) @ np.stack([partner, step], axis=1)
