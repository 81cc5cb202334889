"""Telling apart optima of equal height: separate solutions, or points on one ridge?"""

from collections.abc import Callable

import numpy as np

from fa_pymc.gaussian.stationary import Kind, examine
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.spec.point import Point

type Distance = Callable[[Solution, Solution], float]

SAME_POINT = 1e-3  # standardised estimates that differ by less would be printed alike
ERROR_MARGIN = 10  # on score / curvature, which is about how far a solver stopped from its optimum


def distance(first: Point, second: Point) -> float:
    """The largest difference in any parameter, once the loadings are rotated to agree."""
    left, _, right = np.linalg.svd(second.loadings.T @ first.loadings)
    rotated = second._replace(loadings=second.loadings @ left @ right)
    return float(np.abs(first.ravel() - rotated.ravel()).max())


def separate(problem: Problem, tied: list[Solution]) -> list[list[Solution]]:
    """`separate_by`, for an exploratory model."""

    def kind_and_curvature(solution: Solution) -> tuple[Kind, float]:
        evidence = examine(problem, solution.point)
        return evidence.kind, evidence.curvature

    return separate_by(tied, lambda a, b: distance(a.point, b.point), kind_and_curvature)


def separate_by(
    tied: list[Solution],
    distance: Distance,
    kind_and_curvature: Callable[[Solution], tuple[Kind, float]],
) -> list[list[Solution]]:
    """Solutions of equal height, grouped by the isolated optimum that each has reached.

    If any lies on a ridge, where every start ends elsewhere, they are all one group.
    """
    groups = _group_within(SAME_POINT, tied, distance)
    if len(groups) == 1:
        return groups
    least_curvature = np.inf
    for group in groups:
        kind, curvature = kind_and_curvature(group[0])
        if kind not in (Kind.MAXIMUM, Kind.BOUNDARY_MAXIMUM):
            return [tied]
        least_curvature = min(least_curvature, curvature)
    error = max(solution.stationarity for solution in tied) / least_curvature
    return _group_within(SAME_POINT + ERROR_MARGIN * error, tied, distance)


def _group_within(
    reach: float, solutions: list[Solution], distance: Distance
) -> list[list[Solution]]:
    """Each solution joins the first group whose first member is within `reach`."""
    groups: list[list[Solution]] = []
    for solution in solutions:
        for group in groups:
            if distance(group[0], solution) < reach:
                group.append(solution)
                break
        else:
            groups.append([solution])
    return groups
