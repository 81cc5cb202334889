"""Telling apart optima of equal height: separate solutions, or points on one ridge?"""

from collections.abc import Callable

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import SAME_ESTIMATE
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.stationary import Kind, examine
from fa_pymc.spec.point import Point
from fa_pymc.spec.signs import cell_signs
from fa_pymc.spec.table import ParameterTable

ERROR_MARGIN = 10  # on score / curvature, which is about how far a solver stopped from its optimum


def separate(problem: Problem, tied: list[Solution]) -> list[list[Solution]]:
    """Solutions of equal height, grouped by the isolated optimum that each has reached.

    If any lies on a ridge, where every start ends elsewhere, they are all one group.
    """
    groups = _group_within(SAME_ESTIMATE, problem, tied)
    if len(groups) == 1:
        return groups
    least_curvature = np.inf
    for group in groups:
        found = examine(problem, group[0].theta)
        if found.kind not in (Kind.MAXIMUM, Kind.BOUNDARY_MAXIMUM):
            return [tied]
        least_curvature = min(least_curvature, found.curvature)
    error = max(solution.stationarity for solution in tied) / least_curvature
    return _group_within(SAME_ESTIMATE + ERROR_MARGIN * error, problem, tied)


def distance(first: Point, second: Point) -> float:
    """The largest difference in any parameter, once the loadings are rotated to agree."""
    left, _, right = np.linalg.svd(second.loadings.T @ first.loadings)
    rotated = second._replace(loadings=second.loadings @ left @ right)
    return float(np.abs(first.ravel() - rotated.ravel()).max())


def with_signs_of(table: ParameterTable, reference: Array, values: Array) -> Array:
    """The cells `values`, with each factor's sign the one that agrees best with `reference`."""
    return values * cell_signs(table, values, reference)


def _group_within(
    reach: float, problem: Problem, solutions: list[Solution]
) -> list[list[Solution]]:
    """The solutions in groups, each within `reach` of its first member."""

    def is_near(first: Solution, second: Solution) -> bool:
        if problem.can_rotate:
            return distance(first.point, second.point) < reach
        one, other = (problem.table.values(end.theta) for end in (first, second))
        return bool(np.abs(with_signs_of(problem.table, one, other) - one).max() < reach)

    return group_alike(solutions, is_near)


def group_alike[T](items: list[T], is_alike: Callable[[T, T], bool]) -> list[list[T]]:
    """The items in groups. Each joins the first group whose first member `is_alike` to it."""
    groups: list[list[T]] = []
    for item in items:
        for group in groups:
            if is_alike(group[0], item):
                group.append(item)
                break
        else:
            groups.append([item])
    return groups
