"""The search for the least weighted sum of squares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.families.normal.solvers.search import Search, tally
from fa_pymc.families.ordinal.least_squares import LeastSquaresProblem
from fa_pymc.optimize import newton, quasi_newton
from fa_pymc.optimize import solve as constrained
from fa_pymc.optimize.problem import ConstrainedProblem, ConstrainedSolution
from fa_pymc.spec.point import Point

type Ascent = Callable[[LeastSquaresProblem, Array, float], Array]

MAX_TIGHTENINGS = 12  # each gains a digit or more
CHEAP_HESSIAN = 3e6  # statistics times squared parameters, up to which every step has a Hessian
DEAR_HESSIAN = 5e9  # and beyond which none has
FEW_STARTS, MANY_STARTS = 4, 24  # for an exploratory model: if they all agree, and if not
WORK = 2e5  # its budget in starts, times p²
AXIS_STEPS = 3  # of principal-axis factoring, for a start
SETTLED_STIFFNESS = 10.0  # enough, once the multipliers are known


@dataclass(frozen=True, eq=False)
class LeastSquaresSolution(ConstrainedSolution):
    """Its `problem` has the multipliers under which θ is a maximum."""

    problem: LeastSquaresProblem


def solve(
    problem: LeastSquaresProblem,
    is_exploratory: bool,
    n_starts: int | None,
    rng: np.random.Generator,
    ascent: Ascent | None = None,
) -> Search:
    """The best optimum that can be found, with the others met on the way."""

    def screen(start: Array) -> ConstrainedSolution:
        return climb(problem, start, constrained.SCREENING, ascent)

    with one_blas_thread():
        if is_exploratory:
            found = _search_exploratory(problem, screen, n_starts, rng)
        else:
            found = constrained.search(problem, screen, n_starts, rng)
        finish = partial(climb, problem, tolerance=constrained.PRECISE, ascent=ascent)
        return constrained.with_best_finished(found, finish)


def climb(
    problem: LeastSquaresProblem, start: Array, tolerance: float, ascent: Ascent | None = None
) -> LeastSquaresSolution:
    """From one start, to an optimum at which the latent responses have the variance 1."""
    ascent = ascent or ascend
    theta = ascent(problem, start, tolerance)
    for _ in range(MAX_TIGHTENINGS):
        if np.abs(problem.shortfalls(theta)).max() < 2 * tolerance:
            break
        problem = problem.tightened(theta)
        theta = ascent(problem, theta, tolerance)
    settled = replace(problem.tightened(theta), stiffness=min(problem.stiffness, SETTLED_STIFFNESS))
    return solution_of(settled, settled.assess(theta))


def solution_of(problem: LeastSquaresProblem, end: ConstrainedSolution) -> LeastSquaresSolution:
    """What the variances still lack of 1 counts against its `stationarity`."""
    stationarity = max(end.stationarity, float(np.abs(problem.shortfalls(end.theta)).max()))
    return LeastSquaresSolution(end.point, end.objective, stationarity, end.theta, problem)


def best_of(found: Search) -> LeastSquaresSolution:
    assert isinstance(found.optima[0], LeastSquaresSolution)
    return found.optima[0]


def ascend(problem: ConstrainedProblem, start: Array, tolerance: float) -> Array:
    """For one set of multipliers, by whichever method the problem's size allows."""
    cost = problem.table.n_variables**2 / 2 * len(start) ** 2
    if cost > CHEAP_HESSIAN:
        start = quasi_newton.climb(problem, start, tolerance)
        if cost > DEAR_HESSIAN or problem.assess(start).stationarity < tolerance:
            return start
    return newton.climb(problem, start, tolerance)


def _search_exploratory(
    problem: LeastSquaresProblem,
    screen: constrained.Climb,
    n_starts: int | None,
    rng: np.random.Generator,
) -> Search:
    solutions = constrained.climb_until_enough(
        screen, _principal_axes(problem, rng), n_starts, partial(_starts_wanted, problem)
    )
    return tally(solutions)


def _starts_wanted(problem: LeastSquaresProblem, found: Search) -> int:
    is_proper = not problem.boundary.on_floor(constrained.theta_of(found.optima[0])).any()
    if is_proper and found.counts == (found.n_starts,):
        return FEW_STARTS
    return int(np.clip(WORK / problem.table.n_variables**2, FEW_STARTS, MANY_STARTS))


def _principal_axes(problem: LeastSquaresProblem, rng: np.random.Generator) -> Iterator[Array]:
    """Leading eigenvectors of R − Ψ: first for a moderate Ψ, and then for random ones."""
    correlations, k = np.nan_to_num(problem.statistics.correlations), problem.n_factors
    p = len(correlations)
    uniquenesses, n_steps = np.full(p, 0.5), AXIS_STEPS
    while True:
        for _ in range(n_steps):
            values, vectors = np.linalg.eigh(correlations - np.diag(uniquenesses))
            loadings = vectors[:, p - k :] * np.sqrt(values[p - k :].clip(0.01))
            uniquenesses = (1 - np.vecdot(loadings, loadings)).clip(max(0.05, problem.floor))
        yield Point(loadings, uniquenesses, np.zeros(p)).ravel()
        uniquenesses, n_steps = rng.uniform(0, 1, p), 1
