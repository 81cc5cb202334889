"""The search for a constrained model's best optimum."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import FINAL_SCORE, SEARCH_SCORE
from fa_pymc.optimize import newton, quasi_newton
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import (
    Climb,
    Search,
    continued,
    one_by_one,
    search,
    with_best_finished,
    with_one_more,
)
from fa_pymc.optimize.starts import (
    Composites,
    can_be_rotated_to,
    starting_theta,
)
from fa_pymc.optimize.stationary import FULL_HESSIAN
from fa_pymc.spec.syntax import LOADING

type RotatedStart = Callable[[Problem, np.random.Generator], Array]

CHEAP_HESSIAN = 3e5  # entries, over all patterns of missing cells, up to which every step has one
CLEAR_LOADING = 0.3  # standardised; a factor with three such indicators is unlikely to have a rival
FEW_STARTS, SOME_STARTS, MANY_STARTS = 3, 16, 40  # if clear, if all agree, and if not
LEAST_CONTESTED = 8  # starts, whatever they cost, if they disagree
WORK = 1e6  # a search's budget in starts, times the cost of one
FINALISTS = 4  # optima of the screening data that are climbed on the real data


def solve(
    problem: Problem,
    n_starts: int | None,
    rng: np.random.Generator,
    rotated_start: RotatedStart,
    screen: Problem | None = None,
) -> Search:
    """The best optimum that can be found, with the others met on the way.

    `screen` stands in for the problem while starts are tried, if the data are dear to evaluate.
    """
    tried, finish = screen or problem, partial(climb, problem, tolerance=FINAL_SCORE)
    # NumPy and SciPy each bring a BLAS, whose idle threads spin against each other in these loops.
    with one_blas_thread():
        rough = partial(climb, tried, tolerance=SEARCH_SCORE)
        found = search_table(tried, rough, n_starts, rng, rotated_start)
        if screen is None:
            return with_best_finished(found, finish)
        return continued(problem, found, finish, [end.theta for end in found.optima[:FINALISTS]])


def climb(problem: Problem, start: Array, tolerance: float) -> Solution:
    """From one start, by whichever method the problem's size allows."""
    n_patterns = sum(len(stack.counts) for stack in problem.stacks)
    size = len(start) / len(problem.stacks)
    if n_patterns * size**2 > CHEAP_HESSIAN:
        end = problem.assess(quasi_newton.climb(problem, start, tolerance))
        if end.stationarity < max(tolerance, SEARCH_SCORE / 10) or len(start) > FULL_HESSIAN:
            return end
        start = end.theta
    return problem.assess(newton.climb(problem, start, tolerance))


def search_table(
    problem: Problem,
    climb: Climb,
    n_starts: int | None,
    rng: np.random.Generator,
    rotated_start: RotatedStart,
) -> Search:
    """Run `climb` from `n_starts` starts; by default, until the best is beyond much doubt.

    If some climbs do not converge, one more start is an exploratory solution, rotated to the table.
    """
    ordinary = starts(problem, rng)
    found = search(
        problem,
        next_starts=lambda found: [next(ordinary)],
        climb_all=one_by_one(climb),
        is_enough=lambda found: found.n_starts >= _starts_wanted(problem, found),
        n_starts=n_starts,
    )
    is_unsettled = n_starts is None and sum(found.counts) < found.n_starts
    if is_unsettled and can_be_rotated_to(problem.table):
        with suppress(np.linalg.LinAlgError):  # the zeros may give two factors the same direction
            return with_one_more(problem, found, climb, rotated_start(problem, rng))
    return found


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
