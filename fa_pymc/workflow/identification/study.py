"""The study of one point: its open directions, its equivalents, and its surplus factors."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.identification.directions import MOVED, Directions, Move, find_directions, largest
from fa_pymc.identification.equivalents import (
    THOROUGH,
    Equivalents,
    Status,
    can_take_rank,
    find_equivalents,
)
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.identification.proofs import row_deletion_holds
from fa_pymc.identification.support import Support
from fa_pymc.identification.table_directions import (
    STEP,
    UNMOVED,
    find_table_directions,
    standardized_change,
    stated_change,
)
from fa_pymc.rotation.freedom import degrees_of_freedom
from fa_pymc.rotation.orientation import canonical
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.identification.direction import Direction
from fa_pymc.workflow.identification.result import Identification

SELDOM = 0.25  # missing cells change the directions if some pair is in under this share of rows
NEARLY_ALL = 0.75  # of a factor's squared loadings; sampling error gives the others some
NEARLY_NONE = 1e-12  # the information of a flat direction that leads to no other solution


def check_size(p: int) -> None:
    limits.require(p, limits.DENSE_VARIABLES, "variables for identify", "Study a subset.")


def study(
    model: FactorModel,
    point: ModelPoint,
    n_obs: int | None,
    has_mean: bool,
    equivalents: Equivalents | None = None,
    efficiency: float = 1.0,
) -> Identification:
    """`equivalents` are searched for unless they are given.

    `efficiency` is the information in a row, as a share of that in an unweighted normal row.
    """
    found = _find_directions(point, None if n_obs is None else max(round(efficiency * n_obs), 1))
    equivalents = _reconciled(point, equivalents or find_equivalents(point), found)
    moves, kinds = list(found.moves), found.kinds
    if equivalents.status != Status.UNIDENTIFIED:  # then a flat direction is no ridge
        moves = [_as_weak(move) if move.kind == "structural" else move for move in moves]
        kinds = np.where(kinds == "structural", "weak", kinds)
    is_diagonal = not len(point.table.correlated)
    return Identification(
        model=model,
        point=point,
        equivalents=equivalents,
        directions=tuple(_labelled(point, move) for move in moves),
        n_singular=found.n_singular,
        spectrum=pd.Series(found.spectrum, kinds),
        degrees_of_freedom=_degrees_of_freedom(point),
        anderson_rubin=is_diagonal and _row_deletion_proves(point),
        n_supported=point.table.n_factors - found.n_empty,
        n_surplus=found.n_empty,
        n_obs=n_obs,
        efficiency=efficiency,
        has_mean=has_mean,
        has_normal_rows=not model.is_student and model.ordinal in ("auto", False, ()),
    )


def with_support(found: Identification, support: Support) -> Identification:
    """Each surplus factor of an exploratory model gets the direction that hands it to ψ."""
    if found.has_pattern:
        return replace(
            found,
            n_supported=min(support.n_supported, found.n_supported),
            n_surplus=max(support.n_surplus, found.n_surplus),
            unsupported=[found.factors[i] for i in support.unsupported],
            surplus=[found.factors[i] for i in sorted(support.surplus)],
            absent=[(found.factors[i], found.point.table.groups[g]) for i, g in support.absent],
        )
    point = found.point.scaling.stated.points(found.point.values[: len(found.point.theta)]).take(0)
    n_surplus = max(support.n_surplus, found.n_surplus)
    axes = canonical(point.loadings, point.uniquenesses).T
    surplus = []
    for axis in axes[found.n_factors - n_surplus : found.n_supported]:  # empty ones have theirs
        column = point.loadings @ axis
        variables = largest(column**2 / point.variances(), MOVED)
        direction = Direction(
            kind="singular",
            variables=tuple(found.names[j] for j in variables),
            loadings=-np.outer(column, axis),
            uniquenesses=2 * column**2,
            information=np.nan,
        )
        surplus.append(direction)
    return replace(
        found,
        directions=(*found.directions, *surplus),
        n_supported=min(support.n_supported, found.n_supported),
        n_surplus=n_surplus,
    )


def _find_directions(point: ModelPoint, n_obs: int | None) -> Directions:
    p, q = point.table.n_variables, len(point.theta)
    if not point.is_exploratory:
        limits.require(q, limits.DENSE_PARAMETERS, "parameters", "Study a subset.")
        forms = [
            own if _is_uneven(own) else Forms.complete(p, own.counts.sum()) for own in point.forms
        ]
        return find_table_directions(point, n_obs, tuple(forms))
    unit = point.table.points(point.theta).take(0)
    if q <= limits.DENSE_PARAMETERS and _is_uneven(point.forms[0]):
        return find_directions(unit, n_obs, point.forms[0])
    return find_directions(unit, n_obs)


def _is_uneven(forms: Forms) -> bool:
    return bool(forms.rows_per_pair().min() < SELDOM * forms.counts.sum())


def _reconciled(point: ModelPoint, equivalents: Equivalents, found: Directions) -> Equivalents:
    """A flat direction is taken for a ridge where the model is too large to follow it."""
    is_flat = any(move.kind in ("structural", "singular") for move in found.moves)
    is_unchecked = equivalents.status != Status.GLOBAL and not can_take_rank(point, THOROUGH)
    if found.n_empty or (is_flat and is_unchecked):
        return replace(equivalents, status=Status.UNIDENTIFIED, proof=None)
    return equivalents


def _as_weak(move: Move) -> Move:
    return move._replace(kind="weak", information=NEARLY_NONE)


def _labelled(point: ModelPoint, move: Move) -> Direction:
    """With names, and in the user's units."""
    stated = point.scaling.stated
    direction = Direction(
        kind=move.kind,
        variables=tuple(stated.names[j] for j in move.variables),
        loadings=np.empty(0),
        uniquenesses=np.empty(0),
        information=move.information,
    )
    if point.is_exploratory:
        p, k = stated.n_variables, stated.n_factors
        scale, psi = point.scaling.units[0, :p], move.change[p * k : p * k + p]
        loadings = move.change[: p * k].reshape(p, k) * scale[:, None]
        return replace(
            direction,
            loadings=loadings,
            uniquenesses=psi * scale**2,
            defines_factor=_define_a_factor(point, move.variables),
            lacks_pairs=not point.paired[0][move.variables].all(),
        )

    change = move.change / np.linalg.norm(move.change)
    cells, sizes = stated_change(point, change), np.abs(standardized_change(point, change))
    least = MOVED * sizes.max() if move.kind == "weak" else UNMOVED
    moved = point.values + np.outer([STEP, -STEP], cells)
    moved = np.where(stated.cells.is_variance, np.maximum(moved, 0), moved)  # one may be at zero
    ahead, behind = stated.arrange(moved).with_unit_factors().loadings
    group = stated.cells.group[sizes.argmax()]
    return replace(
        direction,
        loadings=(ahead - behind)[group] / (2 * STEP),
        uniquenesses=stated.arrange(cells).uniquenesses[group],
        parameters=tuple(stated.describe(cell) for cell in np.flatnonzero(sizes > least).tolist()),
        cells=cells,
    )


def _define_a_factor(point: ModelPoint, variables: Array) -> bool:
    """Whether, in some rotation, these variables have nearly all of one factor's loadings."""
    axes = np.linalg.svd(point.matrices.loadings[0], full_matrices=False)[0]
    shares = np.linalg.svd(axes[variables], compute_uv=False) ** 2
    return bool(shares.max(initial=0) > NEARLY_ALL)


def _degrees_of_freedom(point: ModelPoint) -> int:
    if not point.is_pattern:
        return point.n_moments - len(point.theta)
    n_unpaired = int(np.sum(~point.paired[0])) // 2
    return degrees_of_freedom(point.table.free_loadings) - n_unpaired


def _row_deletion_proves(point: ModelPoint) -> bool:
    loadings = point.table.points(point.theta).loadings
    return all(paired.all() for paired in point.paired) and all(map(row_deletion_holds, loadings))
