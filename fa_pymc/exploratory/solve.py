"""The SciPy engine: the solver that suits each problem, under the search over starts."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import FINAL_SCORE, SAME_ESTIMATE, SEARCH_SCORE
from fa_pymc.exploratory import newton, subspace
from fa_pymc.exploratory.quasi_newton import Density, climb, starting_point
from fa_pymc.exploratory.search import (
    FEW_VARIABLES,
    SOME_STARTS,
    Screen,
    choose_screen,
    is_clear,
    search_uniquenesses,
)
from fa_pymc.gaussian.likelihood import log_density
from fa_pymc.gaussian.objective import exploratory_problem
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search, tally, with_best_finished
from fa_pymc.optimize.solve import rotated_theta
from fa_pymc.optimize.stationary import Kind, examine
from fa_pymc.optimize.ties import distance
from fa_pymc.spec.point import Point

# The most starts that a search may take. A budget of work is divided by the cost of one start.
NEWTON_STARTS = 600
SUBSPACE_STARTS, SUBSPACE_WORK = 300, 5e5  # a start costs p²
CLIMBING_STARTS, CLIMBING_WORK = 200, 1e6  # a start costs the operations in one likelihood
SCREENING_GAIN = 4  # a screened start is at least this much cheaper
VERY_MANY_VARIABLES, VERY_FEW_STARTS = 1000, 5  # where rival optima are rarest and dearest

# Subspace iteration converges in about ten steps if the factors are clear, and otherwise crawls.
QUICK_ITERATIONS, QUICK_SPARE_VECTORS = 30, 2
ITERATIONS_BEFORE_NEWTON, ITERATIONS_BEFORE_CLIMBING = 40, 200

SADDLE_CHECK_WORK = 5e5  # patterns × p², up to which the curvature costs less than the search
SADDLE_EXITS = (0.2, -0.2, 0.02, -0.02)  # steps along the negative curvature, in natural units
SADDLE_EXIT_SCORE = 1e-8  # the slope beside a saddle can be under `SEARCH_SCORE`
LEAST_DESCENT = 1e-12  # a smaller fall in the objective is rounding


def solve(problem: Problem, n_starts: int | None, rng: np.random.Generator) -> Search:
    """The best optimum that can be found, with the others met on the way."""
    data = problem.data
    if problem.priors is not None or not data.is_complete:
        density = partial(log_density, problem)
        finish = partial(climb, problem, density, tolerance=FINAL_SCORE)
        return solve_density(problem, density, finish, n_starts, rng, choose_screen(problem))
    if data.n_variables <= FEW_VARIABLES:
        return search_uniquenesses(
            problem, partial(newton.solve, problem), n_starts, rng, NEWTON_STARTS
        )
    return _solve_many_variables(problem, n_starts, rng)


def rotated_start(problem: Problem, rng: np.random.Generator) -> Array:
    """A θ for a table that cannot rotate: the exploratory solution, rotated toward its zeros."""
    unrestricted = exploratory_problem(problem.data, problem.n_factors, problem.floor)
    return rotated_theta(problem, solve(unrestricted, None, rng).optima[0].point)


def _solve_many_variables(
    problem: Problem, n_starts: int | None, rng: np.random.Generator
) -> Search:
    """Maximum likelihood for complete rows: one quick try, and a search if that leaves doubt."""
    p = problem.data.n_variables
    if n_starts in (None, 1):
        quick, values = subspace.solve(problem, np.ones(p), QUICK_SPARE_VECTORS, QUICK_ITERATIONS)
        if quick.stationarity < subspace.TARGET_SCORE and is_clear(quick.point, values):
            return tally([quick])

    def from_starts(starts: Array) -> list[Solution]:
        return [_solve_by_subspace(problem, start) for start in starts]

    fewest = SOME_STARTS if p < VERY_MANY_VARIABLES else VERY_FEW_STARTS
    budget = int(np.clip(SUBSPACE_WORK / p**2, fewest, SUBSPACE_STARTS))
    return search_uniquenesses(problem, from_starts, n_starts, rng, budget)


def _solve_by_subspace(problem: Problem, start: Array) -> Solution:
    """Subspace iteration crawls toward a floor, so a second-order method takes over there."""
    can_use_newton = problem.data.n_variables <= subspace.FULL_EIGENPROBLEM
    n_iterations = ITERATIONS_BEFORE_NEWTON if can_use_newton else ITERATIONS_BEFORE_CLIMBING
    n_spare = problem.n_factors + subspace.SPARE_VECTORS
    end, _ = subspace.solve(problem, start, n_spare, n_iterations)
    if end.stationarity < subspace.TARGET_SCORE:
        return end
    if can_use_newton:
        return newton.solve(problem, end.point.uniquenesses[None])[0]
    restart = starting_point(problem, end.point.uniquenesses)
    with one_blas_thread():
        return climb(problem, partial(log_density, problem), restart, FINAL_SCORE)


def solve_density(
    problem: Problem,
    density: Density,
    finish: Callable[[Point], Solution],
    n_starts: int | None,
    rng: np.random.Generator,
    screen: Screen | None = None,
) -> Search:
    """Search by climbing `density`; `finish` takes the best end point to full precision.

    Starts that the `screen` takes to the same point share one climb of `density`, which alone
    decides heights and convergence.
    """

    def finish_at(theta: Array) -> Solution:
        best = finish(problem.point_at(theta))
        return _leave_saddles(problem, density, finish, best) if _may_be_saddle(problem) else best

    known: list[tuple[Point, Solution]] = []

    def climb_once(end: Point) -> Solution:
        for earlier, solution in known:
            # Comparing ψ first spares most pairs the rotation that `distance` needs.
            alike = np.abs(earlier.uniquenesses - end.uniquenesses).max() < SAME_ESTIMATE
            if alike and distance(earlier, end) < SAME_ESTIMATE:
                return solution
        known.append((end, climb(problem, density, end, SEARCH_SCORE)))
        return known[-1][1]

    def climb_all(starts: Array) -> list[Solution]:
        ends = screen(starts) if screen else [starting_point(problem, start) for start in starts]
        return [climb_once(end) for end in ends]

    budget = _climbing_budget(problem, is_screened=screen is not None)
    # NumPy and SciPy each bring a BLAS, whose idle threads spin against each other in this loop.
    with one_blas_thread():
        found = search_uniquenesses(problem, climb_all, n_starts, rng, budget)
        return with_best_finished(found, finish_at)


def _climbing_budget(problem: Problem, is_screened: bool) -> int:
    stack = problem.data.stack
    # A pattern's factorisation costs about ten times as much per loading as a row does per cell.
    cost = stack.values.size + 10 * stack.observed.size * problem.n_factors
    work = CLIMBING_WORK * SCREENING_GAIN if is_screened else CLIMBING_WORK
    return int(np.clip(work / cost, SOME_STARTS, CLIMBING_STARTS))


def _may_be_saddle(problem: Problem) -> bool:
    """Only a symmetry of the data and the start leads to a saddle.

    Many variables start from random vectors, and many patterns leave no symmetry.
    """
    p, n_patterns = problem.data.n_variables, len(problem.data.stack.counts)
    return p <= subspace.FULL_EIGENPROBLEM and n_patterns * p**2 <= SADDLE_CHECK_WORK


def _leave_saddles(
    problem: Problem, density: Density, finish: Callable[[Point], Solution], end: Solution
) -> Solution:
    """Step off along the negative curvature and climb again, for as long as that helps."""
    while end.converged:
        examined = examine(problem, end.theta)
        if examined.kind != Kind.SADDLE:
            break
        exits = []
        for length in SADDLE_EXITS:
            moved = problem.point_at(end.theta + length * examined.direction)
            moved = moved._replace(uniquenesses=moved.uniquenesses.clip(problem.floor))
            exits.append(climb(problem, density, moved, SADDLE_EXIT_SCORE))
        lower = min(exits, key=lambda solution: solution.objective)
        if lower.objective > end.objective - LEAST_DESCENT:
            break
        end = finish(lower.point)
    return end
