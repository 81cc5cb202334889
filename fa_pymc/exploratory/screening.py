"""Screening starts on something cheaper than the density, so that each optimum is climbed once.

A screen takes starting uniquenesses (s, p) to points near optima. Starts that it takes to the same
point share one climb of the true density, which alone decides heights and convergence.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.exploratory import lockstep, newton
from fa_pymc.exploratory.completion import as_complete, stand_in_is_reliable
from fa_pymc.exploratory.quasi_newton import starting_point
from fa_pymc.exploratory.search import is_clear_for, usual_start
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
            alike = np.abs(earlier.uniquenesses - end.uniquenesses).max() < ties.SAME_POINT
            if alike and ties.distance(earlier, end) < ties.SAME_POINT:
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
        return partial(_lockstep_screen, problem)
    return None


def _lockstep_screen(problem: Problem, starts: Array) -> list[Point]:
    points = [starting_point(problem, start) for start in starts]
    return points if len(points) == 1 else lockstep.approach(problem, points)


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
