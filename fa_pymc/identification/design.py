"""A design before any data: its generic values, and the conditions that identify it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.identification.directions import UNMOVED, standardized_change
from fa_pymc.identification.equivalents import (
    THOROUGH,
    Equivalents,
    Status,
    can_take_rank,
    find_equivalents,
    flat_directions,
    generic_theta,
)
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.identification.moment_point import MomentPoint
from fa_pymc.optimize.boundary import Boundary
from fa_pymc.optimize.solve import with_positive_definite_blocks
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable

# Whether a second solution is admissible depends on the values, so several are tried. These are
# their shares of negative loadings and covariances.
REVERSED_SHARES = (0.0, 0.0, 0.2, 0.2, 0.5, 0.5, 0.5, 0.5)
FOR_EACH_VALUE = THOROUGH._replace(for_search=1e8, most_starts=32)
LEAST_GENERIC_VARIANCE = 0.01
MOST_FEEDBACK = 0.7  # the spectral radius of generic paths; at 1, a loop has no equilibrium
NO_RANK = 1e-9  # at exact values, a singular value of the Jacobian below this is rounding
MOST_SETS = 50
LEANING_WORK = 2e10  # multiplications: one Jacobian's rank for each parameter


def judge_design(
    stated: ParameterTable, forms: tuple[Forms, ...], is_pattern: bool
) -> tuple[ModelPoint, Equivalents]:
    points = _generic_points(stated, forms, is_pattern)
    return judge_points(points, partial(find_equivalents, effort=FOR_EACH_VALUE))


def judge_points[Point: MomentPoint](
    points: Iterator[Point], judge: Callable[[Point], Equivalents[Point]]
) -> tuple[Point, Equivalents[Point]]:
    """A generic point and the verdict there: the point with a second solution, if any has one."""
    first = next(points)
    at_first = judge(first)
    if at_first.status != Status.LOCAL or not can_take_rank(first, FOR_EACH_VALUE):
        return first, at_first
    n_starts = at_first.n_starts
    for point in points:
        found = judge(point)
        if found.status == Status.AMBIGUOUS:
            return point, found
        n_starts += found.n_starts
    return first, replace(at_first, n_starts=n_starts)


def _generic_points(
    stated: ParameterTable, forms: tuple[Forms, ...], is_pattern: bool
) -> Iterator[ModelPoint]:
    p, rng = stated.n_variables, np.random.default_rng(0)
    scaling = Scaling.standardize(stated, np.zeros(p), np.ones(p)).with_free_markers()
    table = scaling.working
    boundary = Boundary.of(table, LEAST_GENERIC_VARIANCE)
    blocks_only = replace(boundary, floor=0.0)
    for share in REVERSED_SHARES:
        theta = np.maximum(generic_theta(table, rng, share), boundary.lower)
        feedback = np.abs(np.linalg.eigvals(table.matrices(theta).higher_order)).max(initial=0)
        if feedback > MOST_FEEDBACK:
            theta[table.index[table.is_regression & table.is_free]] *= MOST_FEEDBACK / feedback
        values = scaling.stated_values(with_positive_definite_blocks(blocks_only, theta))
        yield ModelPoint.of(stated, values, forms, is_pattern)


def closing_sets(point: ModelPoint, flat: Array) -> list[tuple[int, ...]]:
    """Smallest sets of cells that, once fixed, leave none of the `flat` directions (q, d) open.

    Each constraint closes at most one direction, so each set has d cells, whose moves along the
    directions are independent. Those that are most often fixed come first.
    """
    stated = point.scaling.stated
    moves, cells = standardized_change(point, flat.T).T, stated.first_cells
    op, _, row, _ = stated.cells.take(cells)
    is_variance = stated.cells.is_variance[cells]
    of_factor = is_variance & (row >= stated.n_variables)
    preference = np.select(
        [(op == COVARIANCE) & ~is_variance, op == LOADING, of_factor], [0, 1, 2], 3
    )
    cells = cells[np.argsort(preference, kind="stable")]
    if not stated.restricts_means:  # an outcome's intercept only follows its slopes
        cells = cells[stated.cells.op[cells] != INTERCEPT]
    if not flat.size:
        return []
    return list(islice(_independent_sets(cells, moves[cells], flat.shape[1]), MOST_SETS))


def _independent_sets(cells: Array, moves: Array, size: int) -> Iterator[tuple[int, ...]]:
    """Every choice of `size` cells whose rows of `moves` are independent."""
    if size == 0:
        yield ()
        return
    is_moved = np.linalg.norm(moves, axis=1) > UNMOVED
    cells, moves = cells[is_moved], moves[is_moved]
    for i, cell in enumerate(cells):
        if np.linalg.matrix_rank(moves[i:], tol=UNMOVED) < size:
            return
        axis, later = moves[i] / np.linalg.norm(moves[i]), moves[i + 1 :]
        left_open = later - np.outer(later @ axis, axis)
        for rest in _independent_sets(cells[i + 1 :], left_open, size - 1):
            yield (int(cell), *rest)


def needed_nonzero(point: ModelPoint) -> list[tuple[int, ...]]:
    """Sets of cells that must not all be zero, or the Jacobian at this point loses rank.

    Each loading and covariance is tried alone, and then each factor's covariances together: in each
    group, and in all.
    """
    table = point.table
    if point.is_exploratory or point.n_moments * len(point.theta) ** 3 > LEANING_WORK:
        return []
    op, group, row, column = table.cells
    is_joining = (op == COVARIANCE) & (row != column) & table.is_free & ~table.is_dependent
    nullity = flat_directions(point, NO_RANK).shape[1]

    def is_needed(cells: Array) -> bool:
        theta = point.theta.copy()
        theta[table.index[cells]] = 0
        return flat_directions(point.at(theta), NO_RANK).shape[1] > nullity

    singles = [c for c in table.first_cells if is_joining[c]]
    singles += sorted(c for c in table.first_cells if op[c] == LOADING)
    found: list[tuple[int, ...]] = [(int(cell),) for cell in singles if is_needed(np.array([cell]))]
    in_groups = [*(group == g for g in range(len(table.groups))), group >= 0]
    for factor in table.n_variables + np.arange(table.n_factors):
        for is_in in in_groups:
            own = np.flatnonzero(is_joining & is_in & ((row == factor) | (column == factor)))
            is_new = len(own) > 1 and not any(set(cells) <= set(own) for cells in found)
            if is_new and is_needed(own):
                found.append(tuple(own.tolist()))
    return found
