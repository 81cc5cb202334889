"""Choosing starts until the best optimum is beyond reasonable doubt."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fa_pymc.core.problem import Problem, Solution
from fa_pymc.core.solvers import newton, subspace
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point

SMALL = 30  # up to this many variables, the usual start is never trusted alone
CLEARLY_BETTER = 1e-5
SAME = 1e-7  # optima whose objectives differ by less are counted as one


@dataclass(frozen=True, eq=False)
class Search:
    """The distinct optima met, best first, and how many starts led to each.

    If no start converged, `optima` holds only the best point reached, with a count of 0.
    """

    optima: tuple[Solution, ...]
    counts: tuple[int, ...]
    n_starts: int


def tally(solutions: list[Solution]) -> Search:
    ranked = sorted(range(len(solutions)), key=lambda i: solutions[i].objective)
    groups: list[list[int]] = []
    for i in (i for i in ranked if solutions[i].converged):
        if not groups or solutions[i].objective - solutions[groups[-1][0]].objective > SAME:
            groups.append([])
        groups[-1].append(i)
    # On a ridge every start ends elsewhere. The earliest is the one that needs no random numbers.
    optima, counts = [solutions[min(group)] for group in groups], [*map(len, groups)]
    lowest = solutions[ranked[0]]
    if not optima or optima[0].objective - lowest.objective > CLEARLY_BETTER:
        # An unfinished climb that already beats every optimum shows that none of them is the best.
        optima, counts = [lowest, *optima], [0, *counts]
    return Search(tuple(optima), tuple(counts), len(solutions))


def is_clear(point: Point, values: Array) -> bool:
    """No uniqueness near the floor, and a wide gap after the k-th of the eigenvalues `values`."""
    k = point.loadings.shape[1]
    if k == 0:
        return True
    wide = len(values) > k and values[k - 1] > 2 * np.maximum(values[k], 1)
    return bool(wide and (point.uniquenesses * point.precisions()).min() > 0.25)


def usual_start(problem: Problem) -> Array:
    data = problem.data
    p = data.n_variables
    if p > subspace.DENSE or data.n_obs <= p:
        return np.full(p, max(0.5, problem.floor))
    share = 1 - problem.n_factors / (2 * p)
    return (share * newton.partial_variances(data.dense())).clip(problem.floor, 1)


def search(
    problem: Problem,
    solve: Callable[[Array], list[Solution]],
    n_starts: int | None,
    rng: np.random.Generator,
    budget: int,
) -> Search:
    """Run `solve` on batches of starting uniquenesses (s, p): `n_starts`, or up to `budget`."""
    k = problem.n_factors
    solutions = solve(usual_start(problem)[None])
    limit = budget if n_starts is None else n_starts
    while len(solutions) < limit and k > 0:
        found = tally(solutions)
        best = found.optima[0].point
        if n_starts is None:
            clear = is_clear(best, subspace.leading(problem.data, best.uniquenesses, k + 1)[0])
            if len(solutions) >= _starts_wanted(problem, found, clear):
                break
        size = min(max(8, len(solutions) // 2), 32, limit - len(solutions))
        solutions += solve(_draw_starts(best.uniquenesses, k, size, rng).clip(problem.floor, 1))
    return tally(solutions)


def _starts_wanted(problem: Problem, found: Search, clear: bool) -> int:
    small = problem.data.n_variables <= SMALL or problem.pattern is not None
    if found.counts == (found.n_starts,):  # every start agrees
        if clear:
            return 9 if small else 1
        return 33 if small else 9
    # Each optimum met suggests others not yet met, and a best one that is rarely met, a better.
    wanted = 40 + 5 * len(found.optima)
    return max(wanted, found.n_starts + 1) if found.counts[0] < 6 else wanted


def _draw_starts(best: Array, k: int, size: int, rng: np.random.Generator) -> Array:
    """Alternately anywhere, and near the best so far with a few variables made factors.

    Rival optima mostly differ in which uniquenesses lie on the floor.
    """
    p = len(best)
    starts = np.exp(rng.uniform(np.log(0.005), 0, (size, p)))
    for start in starts[1::2]:
        start[:] = np.where(rng.random(p) < 0.5, best, np.maximum(best, np.median(best)))
        chosen = rng.choice(p, rng.integers(1, min(k, 3) + 1), replace=False)
        start[chosen] *= 0.01
    return starts
