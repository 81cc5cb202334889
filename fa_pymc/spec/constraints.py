"""What the `==` lines of a model do to its table.

A linear equality removes one free parameter. One of three or more parameters that only sets a
factor's scale or origin restricts nothing, and is kept as a `Coding`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.scales import (
    ROUNDING,
    fix_parameter,
    linked_factors,
    origin_slopes,
    with_equality,
)
from fa_pymc.spec.syntax import INTERCEPT, mistake
from fa_pymc.spec.table import Coding, ParameterTable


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
        sizes = abs(table.jacobian(cells)).T @ np.abs(weights[cells])
        found[np.abs(found) <= ROUNDING * sizes] = 0
        has_cancelled = abs(rest) <= ROUNDING * np.abs(weights) @ np.abs(table.offset)
        return found, 0.0 if has_cancelled else float(rest)

    def as_coding(self, table: ParameterTable, members: Array, cell: int) -> Coding:
        """As the coding of the factors that `members` marks. `cell` is fixed in its place."""
        held, weights = np.flatnonzero(table.index == table.index[cell]), [*self.weights.values()]
        sets_origin = bool(table.cells.op[cell] == INTERCEPT)
        return Coding(members, self.cells(table), np.array(weights), self.total, held, sets_origin)


def constrained(table: ParameterTable, equalities: Sequence[Equality]) -> ParameterTable:
    """The table in which the equalities hold, or a ValueError for one that no table can hold.

    Equalities of one or two parameters are applied first, since they can fix or link the factors'
    scales. Any that do more than set a scale or an origin come next, and each removes a parameter.
    The rest become codings: in place of each, a loading is fixed at 1 or a factor's mean at 0
    while the model is fitted, and the factor is rescaled or shifted afterwards to satisfy it.
    """
    left = list(equalities)
    while left:
        simple = [one for one in left if np.count_nonzero(one.in_theta(table)[0]) <= 2]
        codings, others = ([], simple) if simple else _codings_among(left, table)
        if not others:
            for coding in codings:
                table = fix_parameter(table, coding.held[0], 0.0 if coding.sets_origin else 1.0)
            return replace(table, codings=tuple(codings))
        table = _without_a_parameter(table, others[0])
        left.remove(others[0])
    return table


def _without_a_parameter(table: ParameterTable, equality: Equality) -> ParameterTable:
    weights, total = equality.in_theta(table)
    if not weights.any():
        if total:
            raise mistake(
                equality.line,
                "this constraint contradicts another, or a fixed value. A factor's first loading "
                "is fixed at 1 unless NA* frees it.",
            )
        return table
    table = with_equality(table, weights, total)
    if (table.offset[table.cells.is_variance & ~table.is_free] < 0).any():
        raise mistake(equality.line, "this constraint makes a variance negative.")
    return table


def _codings_among(
    equalities: list[Equality], table: ParameterTable
) -> tuple[list[Coding], list[Equality]]:
    """Those that set a scale, and then those that set an origin; and the other equalities."""
    left, codings = list(equalities), []
    for linked in linked_factors(table):
        loadings = np.intersect1d(linked.own_loadings(table), np.flatnonzero(table.is_free))
        loadings = loadings[~table.is_in_sum[loadings]]
        own = [one for one in left if one.total and np.isin(one.cells(table), loadings).all()]
        if own and linked.keeps_equalities(table) and not len(linked.anchors(table)):
            marker = own[0].cells(table).min()
            codings.append(own[0].as_coding(table, linked.members, marker))
            left.remove(own[0])
    origins: list[Coding] = []
    for equality in left.copy():
        if origin := _origin_set_by(equality, table, origins):
            origins.append(origin)
            left.remove(equality)
    return [*codings, *origins], left


def _origin_set_by(
    equality: Equality, table: ParameterTable, earlier: list[Coding]
) -> Coding | None:
    """The equality as a coding, if shifting a factor can satisfy it without changing the fit.

    Each free factor mean is tried, in its own group and then in all. Shifting the factor changes
    its mean and its indicators' intercepts. Those changes must keep every fixed value and
    equality, and must move this equality's sum independently of the `earlier` codings' sums.
    Both are tested at arbitrary values of the parameters.
    """
    (op, group, row, _), p = table.cells, table.n_variables
    generic = table.values(np.random.default_rng(0).uniform(1, 2, table.n_parameters))
    is_mean = (op == INTERCEPT) & (row >= p) & (row < p + table.n_latent) & table.is_free
    is_mean &= ~table.is_in_sum & (op[equality.cells(table)] == INTERCEPT).all()
    for other in earlier:
        is_mean[other.held] = False
    for mean in np.flatnonzero(is_mean):
        for groups in (group[mean], slice(None)):
            is_shifted = np.zeros((len(table.groups), p + table.n_factors), dtype=bool)
            is_shifted[groups, row[mean]] = True
            coding = equality.as_coding(table, is_shifted, int(mean))
            changes, slopes = origin_slopes(table, generic, [*earlier, coding])
            moved = generic + changes[-1]
            can_move = np.allclose(table.values(table.nearest_theta(moved)), moved)
            if can_move and np.linalg.matrix_rank(slopes, tol=ROUNDING) == len(slopes):
                return coding
    return None
