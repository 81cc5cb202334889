"""What the `==` lines of a model do to its table.

A linear equality of one or two free parameters removes one of them. An equality of more is taken
only as a `Coding`, which sets a factor's scale or origin and restricts nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.scales import fix_parameter, linked_factors, origin_slopes
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, mistake
from fa_pymc.spec.table import Coding, ParameterTable

ROUNDING = 1e-10  # relative to the terms of a sum, below which they have cancelled


class Equality(NamedTuple):
    """The sum of the labelled parameters, each times its weight, is `total`."""

    weights: dict[str, float]
    total: float
    line: int

    def cells(self, table: ParameterTable) -> Array:
        return np.array([table.cell_labels.index(label) for label in self.weights], dtype=int)

    def in_theta(self, table: ParameterTable) -> tuple[Array, float]:
        """The weights (q,) and the total of the same equality in θ."""
        cells, weights = self.cells(table), np.zeros(len(table.index))
        weights[cells] = [*self.weights.values()]
        found, rest = table.sum_by_parameter(weights), self.total - weights @ table.offset
        sizes = np.abs(weights * table.coefficient)[table.is_free]
        found[np.abs(found) <= ROUNDING * np.bincount(table.index[table.is_free], sizes)] = 0
        has_cancelled = abs(rest) <= ROUNDING * np.abs(weights) @ np.abs(table.offset)
        return found, 0.0 if has_cancelled else float(rest)

    def as_coding(self, table: ParameterTable, members: Array, cell: int) -> Coding:
        """As the coding of these factors, in whose place this loading or mean is held."""
        held, weights = np.flatnonzero(table.index == table.index[cell]), [*self.weights.values()]
        sets_origin = bool(table.cells.op[cell] == INTERCEPT)
        return Coding(members, self.cells(table), np.array(weights), self.total, held, sets_origin)


def constrained(table: ParameterTable, equalities: Sequence[Equality]) -> ParameterTable:
    """The table in which the equalities hold, or a ValueError for one that no table can hold."""
    left = list(equalities)
    while short := [one for one in left if np.count_nonzero(one.in_theta(table)[0]) <= 2]:
        table = _without_a_parameter(table, short[0])
        left.remove(short[0])
    return _with_codings(table, left) if left else table


def _without_a_parameter(table: ParameterTable, equality: Equality) -> ParameterTable:
    weights, total = equality.in_theta(table)
    used = np.flatnonzero(weights)
    if not len(used):
        if total:
            raise mistake(
                equality.line,
                "this constraint contradicts another, or a fixed value. A factor's first loading "
                "is fixed at 1 unless NA* frees it.",
            )
        return table
    is_removed, constant = table.index == used[-1], total / weights[used[-1]]
    if len(used) == 1:
        cell = table.first_cells[used[0]]
        table = fix_parameter(table, cell, table.offset[cell] + table.coefficient[cell] * constant)
        if (table.offset[is_removed & table.cells.is_variance] < 0).any():
            raise mistake(equality.line, "this constraint makes a variance negative.")
        return table
    ratio = -weights[used[0]] / weights[used[1]]
    if (constant or ratio < 0) and (table.cells.op[np.isin(table.index, used)] == COVARIANCE).any():
        raise mistake(
            equality.line,
            "a variance or a covariance can only be fixed, or be a positive multiple of another "
            "parameter. To test this constraint, define its difference with := instead.",
        )
    return replace(
        table,
        index=np.where(is_removed, used[0], table.index),
        offset=table.offset + np.where(is_removed, table.coefficient * constant, 0),
        coefficient=table.coefficient * np.where(is_removed, ratio, 1),
    ).renumbered()


def _with_codings(table: ParameterTable, equalities: list[Equality]) -> ParameterTable:
    """With a loading held at 1 for each scale that is set, and a mean at 0 for each origin."""
    left, codings = list(equalities), []
    for linked in linked_factors(table):
        loadings = np.intersect1d(linked.own_loadings(table), np.flatnonzero(table.is_free))
        own = [one for one in left if one.total and np.isin(one.cells(table), loadings).all()]
        if own and linked.keeps_equalities(table) and not len(linked.anchors(table)):
            marker = own[0].cells(table).min()
            codings.append(own[0].as_coding(table, linked.members, marker))
            left.remove(own[0])
    origins: list[Coding] = []
    for equality in left:
        origins.append(_origin_set_by(equality, table, origins))
    for coding in (*codings, *origins):
        table = fix_parameter(table, coding.held[0], 0.0 if coding.sets_origin else 1.0)
    return replace(table, codings=(*codings, *origins))


def _origin_set_by(equality: Equality, table: ParameterTable, earlier: list[Coding]) -> Coding:
    """Seeks a factor whose origin is free to move, in one group or in all, and so to meet it."""
    (op, group, row, _), p = table.cells, table.n_variables
    generic = table.values(np.random.default_rng(0).uniform(1, 2, table.n_parameters))
    is_mean = (op == INTERCEPT) & (row >= p) & (row < p + table.n_latent) & table.is_free
    is_mean &= (op[equality.cells(table)] == INTERCEPT).all()
    for other in earlier:
        is_mean[other.held] = False
    for mean in np.flatnonzero(is_mean):
        for groups in (group[mean], slice(None)):
            members = np.zeros((len(table.groups), p + table.n_factors), dtype=bool)
            members[groups, row[mean]] = True
            coding = equality.as_coding(table, members, int(mean))
            gains, slopes = origin_slopes(table, generic, [*earlier, coding])
            moved = generic + gains[-1]
            can_move = np.allclose(table.values(table.nearest_theta(moved)), moved)
            if can_move and np.linalg.matrix_rank(slopes, tol=ROUNDING) == len(slopes):
                return coding
    raise mistake(
        equality.line,
        "a constraint on three or more free parameters is supported only as effects coding: it "
        "must set the scale of a factor that has no fixed loading or variance, or the origin of "
        "one whose mean and whose indicators' intercepts are free. To test any other, define its "
        "difference with := and read that row of the table.",
    )
