"""The SciPy engine: the solver that suits each problem, under the search over starts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from fa_pymc.core.gaussian.likelihood import log_density
from fa_pymc.core.gaussian.stationary import Kind, examine
from fa_pymc.core.problem import Problem, Solution
from fa_pymc.core.solvers import newton, subspace
from fa_pymc.core.solvers.quasi_newton import Density, climb, starting_point
from fa_pymc.core.solvers.search import SMALL, Search, is_clear, search, tally
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point

SCREENING = 1e-6  # the score to which every start is climbed; the best one goes further


def solve(problem: Problem, n_starts: int | None, rng: np.random.Generator) -> Search:
    """The best optimum that can be found, with the others met on the way."""
    data, p, k = problem.data, problem.data.n_variables, problem.n_factors
    density = partial(log_density, problem)
    finish = partial(climb, problem, density, tolerance=1e-9)
    if problem.priors is not None or problem.pattern is not None or not data.is_complete:
        return solve_density(problem, density, finish, n_starts, rng)

    if p <= SMALL:
        return search(problem, partial(newton.solve, problem), n_starts, rng, budget=600)
    if n_starts in (None, 1):
        quick, values = subspace.solve(problem, np.ones(p), spare=2, max_iterations=30)
        if quick.stationarity < subspace.TOLERANCE and is_clear(quick.point, values):
            return tally([quick])

    def solve_large(start: Array) -> Solution:
        # Subspace iteration crawls toward a floor, so a second-order method takes over there.
        end, _ = subspace.solve(problem, start, k + 10, 40 if p <= subspace.DENSE else 200)
        if end.stationarity < subspace.TOLERANCE:
            return end
        if p <= subspace.DENSE:
            return newton.solve(problem, end.point.uniquenesses[None])[0]
        with threadpool_limits(1):
            return finish(starting_point(problem, end.point.uniquenesses))

    budget = int(np.clip(5e5 / p**2, 9 if p < 1000 else 5, 300))
    return search(problem, lambda starts: [*map(solve_large, starts)], n_starts, rng, budget)


def solve_density(
    problem: Problem,
    density: Density,
    finish: Callable[[Point], Solution],
    n_starts: int | None,
    rng: np.random.Generator,
) -> Search:
    """Search by climbing `density`; `finish` takes the best end point to full precision."""

    def from_starts(starts: Array) -> list[Solution]:
        return [climb(problem, density, starting_point(problem, s), SCREENING) for s in starts]

    stack = problem.data.stack
    cost = stack.values.size + 10 * stack.observed.size * problem.n_factors
    # NumPy and SciPy each bring a BLAS, whose idle threads spin against each other in this loop.
    with threadpool_limits(1):
        found = search(problem, from_starts, n_starts, rng, int(np.clip(1e6 / cost, 9, 200)))
        best = _leave_saddles(problem, density, finish, finish(found.optima[0].point))
    counts = (max(found.counts[0], 1) if best.converged else 0, *found.counts[1:])
    return replace(found, optima=(best, *found.optima[1:]), counts=counts)


def _leave_saddles(
    problem: Problem, density: Density, finish: Callable[[Point], Solution], end: Solution
) -> Solution:
    # Only a symmetric start leads to a saddle. Large problems start from random vectors.
    while end.converged and problem.data.n_variables <= subspace.DENSE:
        evidence = examine(problem, end.point)
        if evidence.kind != Kind.SADDLE:
            break
        exits = []
        for length in (0.2, -0.2, 0.02, -0.02):
            moved = end.point.unravel(end.point.ravel() + length * evidence.direction.ravel())
            moved = moved._replace(uniquenesses=moved.uniquenesses.clip(problem.floor))
            exits.append(climb(problem, density, moved, SCREENING / 100))
        lower = min(exits, key=lambda solution: solution.objective)
        if lower.objective > end.objective - 1e-12:
            break
        end = finish(lower.point)
    return end
