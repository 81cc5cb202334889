"""The search for a constrained model's best optimum."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.exploratory import solve as exploratory
from fa_pymc.exploratory.search import Search, tally
from fa_pymc.gaussian.objective import exploratory_problem
from fa_pymc.optimize import newton, quasi_newton, ties
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.starts import (
    Composites,
    can_be_rotated_to,
    rotated_theta,
    starting_theta,
)
from fa_pymc.spec.syntax import LOADING

type Climb = Callable[[Array], Solution]

SCREENING = 1e-6  # the scaled score to which every start is climbed
PRECISE = 1e-9  # and the best one
NEWTON_PARAMETERS = 1500  # beyond this many, no Hessian is formed
CHEAP_HESSIAN = 3e5  # entries, over all patterns of missing cells, up to which every step has one
CLEAR_LOADING = 0.3  # standardised; a factor with three such indicators is unlikely to have a rival
FEW_STARTS, SOME_STARTS, MANY_STARTS = 3, 16, 40  # if clear, if all agree, and if not
LEAST_CONTESTED = 8  # starts, whatever they cost, if they disagree
MOST_FAILURES = 40  # climbs that break down, before a search ends with what it has
WORK = 1e6  # a search's budget in starts, times the cost of one
FINALISTS = 4  # optima of the screening data that are climbed on the real data


def solve(
    problem: Problem,
    n_starts: int | None,
    rng: np.random.Generator,
    screen: Problem | None = None,
) -> Search:
    """The best optimum that can be found, with the others met on the way.

    `screen` stands in for the problem while starts are tried, if the data are dear to evaluate.
    """
    tried = screen or problem
    # NumPy and SciPy each bring a BLAS, whose idle threads spin against each other in these loops.
    with one_blas_thread():
        found = search(tried, lambda start: climb(tried, start, SCREENING), n_starts, rng)
        finish = partial(climb, problem, tolerance=PRECISE)
        if screen is None:
            return with_best_finished(found, finish)
        finalists = [optimum.theta for optimum in found.optima[:FINALISTS]]
        ends = climb_finalists(finish, finalists, found.counts)
    return replace(tally(ends, partial(ties.separate, problem)), n_starts=found.n_starts)


def climb(problem: Problem, start: Array, tolerance: float) -> Solution:
    """From one start, by whichever method the problem's size allows."""
    n_patterns = sum(len(stack.counts) for stack in problem.stacks)
    size = len(start) / len(problem.stacks)
    if n_patterns * size**2 > CHEAP_HESSIAN:
        end = problem.assess(quasi_newton.climb(problem, start, tolerance))
        if end.stationarity < max(tolerance, SCREENING / 10) or len(start) > NEWTON_PARAMETERS:
            return end
        start = end.theta
    return problem.assess(newton.climb(problem, start, tolerance))


def search(
    problem: Problem, climb: Climb, n_starts: int | None, rng: np.random.Generator
) -> Search:
    """Run `climb` from `n_starts` starts; by default, until the best is beyond much doubt."""
    solutions = climb_until_enough(
        climb, starts(problem, rng), n_starts, partial(_starts_wanted, problem)
    )
    is_unsettled = n_starts is None and not all(end.converged for end in solutions)
    if is_unsettled and can_be_rotated_to(problem.table):
        unrestricted = exploratory_problem(problem.data, problem.n_factors, problem.floor)
        point = exploratory.solve(unrestricted, None, rng).optima[0].point
        with suppress(np.linalg.LinAlgError):  # the zeros may give two factors the same direction
            theta = rotated_theta(problem.boundary, point, problem.stacks)
            solutions += _attempt(climb, problem.completed(theta[: problem.n_structural]))
    return tally(solutions, partial(ties.separate, problem))


def climb_until_enough(
    climb: Climb, starts: Iterator[Array], n_starts: int | None, wanted: Callable[[Search], int]
) -> list[Solution]:
    """The ends of `n_starts` climbs; by default, of as many as are `wanted` given those so far.

    A start whose climb breaks down is replaced by the next.
    """
    solutions: list[Solution] = []
    with progress.task("Searching", "starts") as task:
        for start in starts:
            solutions += _attempt(climb, start)
            task.advance()
            if task.done - len(solutions) >= MOST_FAILURES:
                break
            if solutions and len(solutions) >= (n_starts or wanted(tally(solutions))):
                break
    return _at_least_one(solutions)


def climb_finalists(climb: Climb, starts: Iterable[Array], counts: Iterable[int]) -> list[Solution]:
    """The ends of climbs from an earlier search's optima, each as often as that search met it."""
    ends: list[Solution] = []
    for start, count in zip(starts, counts):
        ends += _attempt(climb, start) * max(count, 1)
    return _at_least_one(ends)


def with_best_finished(found: Search, finish: Climb) -> Search:
    """The search with its best optimum climbed to full precision, if that climb succeeds."""
    best = _attempt(finish, found.optima[0].theta) or found.optima[:1]
    return replace(found, optima=(*best, *found.optima[1:]))


def _attempt(climb: Climb, start: Array) -> list[Solution]:
    """The end of the climb from one start; or nothing, if it meets a singular matrix."""
    try:
        end = climb(start)
    except np.linalg.LinAlgError:
        return []
    return [end] if np.isfinite(end.objective) else []


def _at_least_one(solutions: list[Solution]) -> list[Solution]:
    if not solutions:
        raise ValueError(
            "The model's covariance matrix is singular from every start. Look for variances that "
            "are fixed at 0 and correlations that are fixed at 1, and free one of them."
        )
    return solutions


def starts(problem: Problem, rng: np.random.Generator) -> Iterator[Array]:
    """The principal components' start, then without end random ones, near and far by turns."""
    table, boundary, stacks = problem.table, problem.boundary, problem.stacks

    def start_at(rough: Composites, rng: np.random.Generator | None) -> Array:
        theta = starting_theta(boundary, rough, stacks, rng)
        return problem.completed(theta[: problem.n_structural])

    yield start_at(Composites.of(table, stacks), None)
    while True:
        for spread in (0.05, 0.05, 0.3, 0.6):
            yield start_at(Composites.of(table, stacks, rng).jittered(rng, spread), rng)


def _starts_wanted(problem: Problem, found: Search) -> int:
    cost = sum(stack.values.size for stack in problem.stacks) + problem.table.n_parameters**2 / 4
    affordable = max(int(WORK / cost), 2)
    if not any(found.counts) and can_be_rotated_to(problem.table):
        return LEAST_CONTESTED  # the rotated exploratory solution is then the likelier way
    if found.counts != (found.n_starts,):
        return min(MANY_STARTS, max(affordable, LEAST_CONTESTED))
    if found.n_starts < min(FEW_STARTS, affordable) or _is_clear(problem, found.optima[0]):
        return min(FEW_STARTS, affordable)
    return min(SOME_STARTS, max(affordable, FEW_STARTS))


def _is_clear(problem: Problem, solution: Solution) -> bool:
    """Off the boundary, with each variable on one factor, and each factor well measured."""
    table, theta = problem.table, solution.theta
    op, group, row, column = table.cells
    loadings = np.flatnonzero(
        (op == LOADING) & (group == 0) & (table.is_free | (table.offset != 0))
    )
    if len(problem.boundary.normals(theta)) or len(set(row[loadings])) < len(loadings):
        return False
    matrices = table.matrices(theta).take(0)
    variances = np.concatenate([matrices.variances(), matrices.factor_covariance().diagonal()])
    sizes = np.abs(table.values(theta)) * np.sqrt(variances[column] / variances[row])
    strong = loadings[sizes[loadings] > CLEAR_LOADING]
    n_strong, n_listed = (
        np.bincount(column[cells] - table.n_variables, minlength=table.n_factors)
        for cells in (strong, loadings)
    )
    # Two indicators that a factor leaves out could be a rival factor by themselves.
    return bool(((n_strong >= 3) & (n_listed - n_strong < 2)).all())
