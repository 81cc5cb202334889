"""The search over starts, which every model and family shares, and the list of what it met."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.optimize import ties
from fa_pymc.optimize.problem import Problem, Solution

type Climb = Callable[[Array], Solution]
type Starts = Array | Sequence[Array]  # one in each row

SAME_HEIGHT = 1e-7  # objectives that differ by less are equal, within the solvers' precision
CLEARLY_BETTER = 1e-5  # a difference in the objective that imprecision cannot explain
MOST_FAILURES = 40  # climbs that break down, before a search ends with what it has


@dataclass(frozen=True, eq=False)
class Search:
    """The distinct optima met, best first, and how many starts led to each.

    Separate optima of equal height have the very same `objective`; a ridge is listed once. If no
    start converged, `optima` holds only the best point reached, with a count of 0.
    """

    optima: tuple[Solution, ...]
    counts: tuple[int, ...]
    n_starts: int

    def with_best(self, best: Solution) -> "Search":
        """The search with its best optimum as another climb has reached it."""
        count = max(self.counts[0], 1) if best.converged else 0
        return Search((best, *self.optima[1:]), (count, *self.counts[1:]), self.n_starts)


def search(
    problem: Problem,
    next_starts: Callable[[Search | None], Starts],
    climb_all: Callable[[Any], list[Solution]],
    is_enough: Callable[[Search], bool],
    n_starts: int | None,
) -> Search:
    """Climb from batches of starts: `n_starts` in all, or by default until there are enough.

    `next_starts` is told what has been found so far, if anything. A start whose climb breaks down
    does not count, and the search goes on without it.
    """
    ends: list[Solution] = []
    found = None
    with progress.task("Searching for the best optimum", "starts", total=n_starts) as task:
        while task.done - len(ends) < MOST_FAILURES:
            starts = next_starts(found)
            ends += _attempt(climb_all, starts)
            task.advance(len(starts))
            if ends:
                found = tally(ends)
                if is_enough(found) if n_starts is None else len(ends) >= n_starts:
                    break
    return _result(problem, ends, len(ends))


def one_by_one(climb: Climb) -> Callable[[Starts], list[Solution]]:
    """The `climb_all` of a solver that takes one start at a time."""
    return lambda starts: [climb(start) for start in starts]


def continued(problem: Problem, found: Search, climb: Climb, starts: Iterable[Array]) -> Search:
    """The search that `found` becomes on another problem, from `starts` at its best optima."""
    ends: list[Solution] = []
    for start, count in zip(starts, found.counts):
        ends += _attempt(one_by_one(climb), [start]) * max(count, 1)
    return _result(problem, ends, found.n_starts)


def with_one_more(problem: Problem, found: Search, climb: Climb, start: Array) -> Search:
    """The search with the climb from one more start."""
    ends = [end for end, count in zip(found.optima, found.counts) for _ in range(max(count, 1))]
    last = _attempt(one_by_one(climb), [start])
    return _result(problem, ends + last, found.n_starts + len(last))


def with_best_finished(found: Search, finish: Climb) -> Search:
    """The search with its best optimum climbed to full precision, if that climb succeeds."""
    ends = _attempt(one_by_one(finish), [found.optima[0].theta])
    return found.with_best(ends[0]) if ends else found


def tally(solutions: list[Solution], problem: Problem | None = None) -> Search:
    """Group the solutions by height and, given their `problem`, tell tied optima apart."""
    optima, counts = [], []
    for tied in _group_by_height(solutions):
        for group in [tied] if problem is None else ties.separate(problem, tied):
            # The earliest start stands for its group: the first needs no random numbers.
            optima.append(replace(group[0], objective=tied[0].objective))
            counts.append(len(group))
    lowest = min(solutions, key=lambda solution: solution.objective)
    if not optima or optima[0].objective - lowest.objective > CLEARLY_BETTER:
        # An unfinished climb that already beats every optimum shows that none of them is the best.
        optima, counts = [lowest, *optima], [0, *counts]
    return Search(tuple(optima), tuple(counts), len(solutions))


def _group_by_height(solutions: list[Solution]) -> list[list[Solution]]:
    """The converged solutions: the best group first, and each group in the order of its starts."""
    converged = [solution for solution in solutions if solution.converged]
    groups: list[list[Solution]] = []
    for solution in sorted(converged, key=lambda solution: solution.objective):
        if not groups or solution.objective - groups[-1][0].objective > SAME_HEIGHT:
            groups.append([])
        groups[-1].append(solution)
    return [sorted(group, key=solutions.index) for group in groups]


def _attempt(climb_all: Callable[[Any], list[Solution]], starts: Starts) -> list[Solution]:
    """The ends of the climbs, without those that meet a singular matrix."""
    try:
        return [end for end in climb_all(starts) if np.isfinite(end.objective)]
    except np.linalg.LinAlgError:
        if len(starts) == 1:
            return []
        return [end for i in range(len(starts)) for end in _attempt(climb_all, starts[i : i + 1])]


def _result(problem: Problem, ends: list[Solution], n_starts: int) -> Search:
    if not ends:
        raise ValueError(
            "The model-implied covariance matrix is singular from every start. Look for variances "
            "that are fixed at 0 and correlations that are fixed at 1, and free one of them."
        )
    return replace(tally(ends, problem), n_starts=n_starts)
