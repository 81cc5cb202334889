"""The directions that the data leave open under a text or a zero pattern."""

import numpy as np
from scipy.linalg import orth
from scipy.special import chdtri

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import standardize
from fa_pymc.gaussian.objective import GaussianLikelihood
from fa_pymc.identification.directions import (
    EMPTY_FACTOR,
    FEW_ROWS,
    MOVED,
    MOVED_AT_ALL,
    NEVER_WEAK,
    Directions,
    Move,
    error_of_null_vectors,
    expecting,
    largest,
)
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.identification.profiling_out import NULL, ProfiledOut, simplest_basis, without
from fa_pymc.identification.support import LEVEL
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.scales import standard_deviations, unit_of
from fa_pymc.spec.syntax import INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable

# A ridge that one estimate's sampling error has tilted gets about χ²(1) rows of information.
ROWS_FROM_NOISE = float(chdtri(1, LEVEL))
NEARLY_SINGULAR = 0.05  # information above this is low for want of rows, and not from a ridge
STEP = 1e-5  # of a central difference, in standardised units
UNMOVED = 1e-5  # a standardised cell that a unit move changes by less is determined


def find_table_directions(
    point: ModelPoint, n_obs: int | None, forms: tuple[Forms, ...]
) -> Directions:
    """As `find_directions`, with the expected information in θ under each group's `forms`."""
    table, (matrix, units) = point.table, _information_per_row(point, forms)
    is_uniqueness = table.is_free & table.cells.is_variance & (table.cells.row < table.n_variables)
    uniquenesses = np.unique(table.index[is_uniqueness])
    empty = _empty_factors(point)
    idle = np.concatenate([np.arange(0), *(table.index[cells] for cells in empty)])
    others = np.setdiff1d(np.arange(len(units)), np.union1d(uniquenesses, idle))
    profiled = ProfiledOut.of(matrix, uniquenesses, others)

    def of_others(vectors: Array) -> Array:
        changes = np.zeros((len(units), vectors.shape[1]))
        changes[others] = vectors * units[others, None]
        return changes

    def of_uniquenesses(kind: str, vector: Array, least_share: float) -> Move:
        steps = np.zeros(len(units))
        steps[uniquenesses], steps[others] = vector, profiled.offsetting(vector)
        moved = np.isin(table.index, uniquenesses[largest(vector, least_share)]) & is_uniqueness
        known = float(vector @ profiled.information @ vector) if kind == "weak" else 0.0
        return Move(kind, steps * units, np.unique(table.cells.row[moved]), known)

    moves = [_move(table, "rotational", change) for change in point.rotations.T]
    for cells in empty:
        moves.append(_move(table, "singular", np.isin(range(len(units)), table.index[cells]) * 1.0))
    alone = simplest_basis(without(of_others(profiled.flat), point.rotations))
    moves += [_move(table, "structural", change) for change in alone.T]

    spectrum, vectors = np.linalg.eigh(profiled.information)
    is_null = spectrum < NULL
    is_weak = ~is_null & _is_weak(spectrum, n_obs, NEVER_WEAK)
    inexact = error_of_null_vectors(spectrum[is_null])
    for kind, chosen, least_share in [("structural", is_null, inexact), ("weak", is_weak, MOVED)]:
        basis = simplest_basis(vectors[:, chosen])
        moves += [of_uniquenesses(kind, vector, least_share) for vector in basis.T]
    listed = np.array([move.change / units for move in moves]).reshape(-1, len(units)).T
    for steps in _other_weak_steps(table, matrix, np.union1d(uniquenesses, others), listed, n_obs):
        moves.append(_move(table, "weak", steps * units, float(steps @ matrix @ steps)))

    kinds = np.select([is_null, is_weak], ["structural", "weak"], "identified")
    return Directions(tuple(moves), len(idle), len(empty), np.where(is_null, 0, spectrum), kinds)


def _other_weak_steps(
    table: ParameterTable, matrix: Array, active: Array, listed: Array, n_obs: int | None
) -> Array:
    """Weak moves (·, q) of the `active` parameters, beyond those `listed` (q, ·).

    A ridge may move the uniquenesses little or not at all, as that of traits and methods does.
    Intercepts are judged apart: where a factor's mean is far from zero, a small change in a
    loading makes a large one in them, which is no sign of a ridge.
    """
    intercepts = np.intersect1d(active, table.index[table.cells.op == INTERCEPT])
    rest = np.setdiff1d(active, intercepts)
    profiled = ProfiledOut.of(matrix, rest, intercepts)

    def weak_axes(sizes: Array, axes: Array) -> Array:
        return axes[:, (sizes >= NULL) & _is_weak(sizes, n_obs, NEARLY_SINGULAR)]

    of_rest = without(weak_axes(*np.linalg.eigh(profiled.information)), orth(listed[rest]))
    of_intercepts = weak_axes(profiled.spectrum_of_others, profiled.axes_of_others)
    steps = np.zeros((len(matrix), of_rest.shape[1] + of_intercepts.shape[1]))
    steps[rest, : of_rest.shape[1]] = of_rest
    steps[intercepts] = np.hstack([profiled.offsetting(of_rest), of_intercepts])
    return steps.T


def stated_change(point: ModelPoint, change: Array) -> Array:
    """How the cells in the user's terms (..., cells) move with a `change` (..., q) in θ."""
    ahead, behind = (point.values_at(point.theta + step * change) for step in (STEP, -STEP))
    return (ahead - behind) / (2 * STEP)


def standardized_change(point: ModelPoint, change: Array) -> Array:
    """`stated_change`, with each cell in the standard deviations of its variables."""
    stated = point.scaling.stated
    units = unit_of(stated.cells, standard_deviations(stated, point.values))
    return stated_change(point, change) / units


def open_cells(point: ModelPoint, flat: Array) -> Array:
    """True for the cells in the user's terms that any of the unit vectors `flat` (q, d) moves."""
    return np.linalg.norm(standardized_change(point, flat.T), axis=0) > UNMOVED


def _information_per_row(point: ModelPoint, forms: tuple[Forms, ...]) -> tuple[Array, Array]:
    """The expected information in natural units, and those units."""
    no_data = standardize((), np.zeros((1, point.table.n_variables)))
    problem = Problem(GaussianLikelihood(no_data, tuple(map(expecting, forms))), point.scaling)
    units, n_obs = problem.natural_units(point.theta), sum(own.counts.sum() for own in forms)
    return problem.information(point.theta, expected=True) * np.outer(units, units) / n_obs, units


def _is_weak(information: Array, n_obs: int | None, most: float) -> Array:
    """Whether sampling error could give a ridge this information, up to `most`; or it is tiny."""
    if n_obs is None:
        return np.zeros(len(information), dtype=bool)
    return information < max(min(ROWS_FROM_NOISE / n_obs, most), FEW_ROWS / n_obs)


def _empty_factors(point: ModelPoint) -> list[Array]:
    """The free loadings' cells, for each factor whose loadings are all zero.

    The rank of Λ says nothing here: zeros can identify factors whose loadings are dependent.
    """
    table, values = point.table, point.table.values(point.theta)
    found = []
    for factor in table.n_variables + np.arange(table.n_factors):
        own = (table.cells.op == LOADING) & (table.cells.column == factor)
        if np.sum(values[own] ** 2) < EMPTY_FACTOR:
            found.append(np.flatnonzero(own & table.is_free))
    return found


def _move(table: ParameterTable, kind: str, change: Array, information: float = 0.0) -> Move:
    """A move of any parameters, with the observed variables that it involves."""
    moved = np.isin(table.index, largest(change, MOVED if kind == "weak" else MOVED_AT_ALL))
    rows = np.unique(table.cells.row[moved])
    return Move(kind, change, rows[rows < table.n_variables], information)
