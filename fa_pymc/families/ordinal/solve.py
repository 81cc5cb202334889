"""The search for the least weighted sum of squares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import FINAL_SCORE, SEARCH_SCORE
from fa_pymc.exploratory.solve import rotated_start
from fa_pymc.families.ordinal.least_squares import LeastSquares, searched
from fa_pymc.optimize import newton, quasi_newton
from fa_pymc.optimize import search as searching
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.quasi_newton import Coordinates, Whitened
from fa_pymc.optimize.search import Search, one_by_one, with_best_finished
from fa_pymc.optimize.solve import search_table
from fa_pymc.spec.point import Point

MAX_UPDATES = 12  # of the multipliers; each gains a digit or more
CHEAP_HESSIAN = 3e6  # statistics times squared parameters, up to which every step has a Hessian
COSTLY_HESSIAN = 5e9  # and that in one group, beyond which none has
FEW_STARTS, MANY_STARTS = 4, 24  # for an exploratory model: if they all agree, and if not
WORK = 2e5  # its budget in starts, times p²
AXIS_STEPS = 3  # of principal-axis factoring, for a start
SETTLED_PENALTY = 10.0  # enough, once the multipliers are known


@dataclass(frozen=True, eq=False)
class LeastSquaresSolution(Solution):
    """An optimum, with the multipliers and the penalty under which θ is a maximum."""

    multipliers: Array
    penalty: float


def search(
    problem: Problem[LeastSquares], n_starts: int | None, rng: np.random.Generator
) -> Search:
    """The best optimum that can be found, with the others met on the way.

    Free thresholds are fitted exactly whatever the rest is, so the search leaves them out.
    """
    structural = searched(problem)

    def screen(start: Array) -> Solution:
        return climb(structural, start, SEARCH_SCORE)

    with one_blas_thread():
        if problem.can_rotate:
            axes, is_enough = _principal_axes(problem, rng), partial(_is_enough, structural)
            found = searching.search(
                structural, lambda found: [next(axes)], one_by_one(screen), is_enough, n_starts
            )
        else:
            found = search_table(structural, screen, n_starts, rng, rotated_start)
        finish = partial(climb, structural, tolerance=FINAL_SCORE)
        found = with_best_finished(found, finish)
    optima = [replace(end, theta=problem.completed(end.theta)) for end in found.optima]
    return replace(found, optima=tuple(optima))


def climb(problem: Problem[LeastSquares], start: Array, tolerance: float) -> LeastSquaresSolution:
    """Climb from one start to an optimum at which the latent responses have the variance 1."""
    objective, table = problem.objective, problem.table
    theta = _maximize(problem, start, tolerance).theta
    for _ in range(MAX_UPDATES):
        penalty = min(objective.penalty, SETTLED_PENALTY)  # with which they enter the score
        if penalty * np.abs(objective.violations(table, theta)).max() < 2 * tolerance:
            break
        objective = objective.updated(table, theta)
        theta = _maximize(replace(problem, objective=objective), theta, tolerance).theta
    settled = replace(objective.updated(table, theta), penalty=penalty)
    problem = replace(problem, objective=settled)
    return solution_of(problem, problem.assess(theta))


def solution_of(problem: Problem[LeastSquares], end: Solution) -> LeastSquaresSolution:
    """What the variances still lack of 1 counts against its `stationarity`."""
    objective = problem.objective
    violation = float(np.abs(objective.violations(problem.table, end.theta)).max())
    found = end.theta, end.point, end.objective, max(end.stationarity, violation)
    return LeastSquaresSolution(*found, objective.multipliers, objective.penalty)


def settled(problem: Problem[LeastSquares], end: Solution) -> Problem[LeastSquares]:
    """The problem with the multipliers under which `end` is a maximum."""
    assert isinstance(end, LeastSquaresSolution)
    objective = replace(problem.objective, multipliers=end.multipliers, penalty=end.penalty)
    return replace(problem, objective=objective)


def _maximize(problem: Problem, start: Array, tolerance: float) -> Solution:
    """The maximum for one set of multipliers, by whichever method the problem's size allows."""
    cost = problem.table.n_variables**2 / 2 * len(start) ** 2
    is_affordable = problem.table.n_variables**2 / 2 * problem.largest_block**2 < COSTLY_HESSIAN
    if cost > CHEAP_HESSIAN:
        # Scales, means and thresholds can make up for each other, which leaves narrow valleys.
        has_valleys = is_affordable and problem.table.restricts_means
        end = quasi_newton.climb(
            problem, start, tolerance, Whitened if has_valleys else Coordinates
        )
        if not is_affordable or end.stationarity < tolerance:
            return end
        start = end.theta
    return newton.climb(problem, start, tolerance)


def _is_enough(problem: Problem[LeastSquares], found: Search) -> bool:
    is_proper = not problem.boundary.on_floor(found.optima[0].theta).any()
    if is_proper and found.counts == (found.n_starts,):
        return found.n_starts >= FEW_STARTS
    affordable = WORK // problem.table.n_variables**2
    return found.n_starts >= min(max(affordable, FEW_STARTS), MANY_STARTS)


def _principal_axes(problem: Problem[LeastSquares], rng: np.random.Generator) -> Iterator[Array]:
    """Leading eigenvectors of R − Ψ: first for a moderate Ψ, and then for random ones."""
    correlations = np.nan_to_num(problem.objective.samples[0].statistics.correlations)
    p, k = len(correlations), problem.n_factors
    uniquenesses, n_steps = np.full(p, 0.5), AXIS_STEPS
    while True:
        for _ in range(n_steps):
            values, vectors = np.linalg.eigh(correlations - np.diag(uniquenesses))
            loadings = vectors[:, p - k :] * np.sqrt(values[p - k :].clip(0.01))
            uniquenesses = (1 - np.vecdot(loadings, loadings)).clip(max(0.05, problem.floor))
        yield Point(loadings, uniquenesses, np.zeros(p)).ravel()
        uniquenesses, n_steps = rng.uniform(0, 1, p), 1
