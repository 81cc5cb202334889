"""Which parameters differ between the groups: those already freed, and those that should be."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import chdtrc

from fa_pymc.data.arrays import Array
from fa_pymc.gaussian.information import gaussian_derivatives
from fa_pymc.inference.modification import joint_score_tests
from fa_pymc.inference.row_scores import can_read_rows, score_products, sum_over_rows
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.spec.scales import Scaling, unit_of
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.result import Fit


@dataclass(frozen=True)
class Release:
    """The score test for freeing one parameter in every group, as `partial=[term]` does.

    `mi` is by normal theory. `p_value` is robust if the rows are at hand, and is multiplied by the
    number of tests (Bonferroni).
    """

    term: str
    mi: float
    df: int
    chi_square: float
    p_value: float


def already_freed(table: ParameterTable, op: str) -> list[str]:
    """The loadings, intercepts or residual variances that are not held equal in all the groups."""
    return [
        term
        for term, cells in _cells_by_term(table, op).items()
        if len({(table.index[cell], table.offset[cell]) for cell in cells}) > 1
    ]


def releases(fit: Fit, op: str, n_steps: int) -> list[Release]:
    """A test for each parameter of this kind that is held equal, the largest `mi` first.

    Each is taken from the model that `partial` would give, so a marker is tested like any other
    loading. The p-values allow for as many tests at each of `n_steps` steps.
    """
    table, shared = fit.stated.structure, fit.data.pooled.standardized
    scaling = Scaling.standardize(table, shared.center, shared.scale)
    units = unit_of(table.cells, scaling.units)
    directions, tested = {}, set[int]()
    for term, cells in _cells_by_term(table, op).items():
        wider = replace(fit.model, partial=(*fit.model.partial, term))
        freed = wider.table(fit.names, table.groups)
        if freed.n_parameters > table.n_parameters and cells[-1] not in tested:
            parameters = np.unique(freed.index[cells][freed.is_free[cells]])
            fills = freed.index[:, None] == parameters
            directions[term] = fills / units[:, None]
            tested.update(np.flatnonzero(fills.any(axis=1)))  # with any that share its label

    tests = joint_score_tests(
        scaling.working, _derivatives_by_group(fit, scaling), list(directions.values())
    )
    found = [
        Release(term, mi, df, robust, min(float(chdtrc(df, robust)) * len(tests) * n_steps, 1.0))
        for term, (mi, robust, df) in zip(directions, tests)
        if df
    ]
    return sorted(found, key=lambda release: -release.mi)


def _derivatives_by_group(fit: Fit, scaling: Scaling) -> list[tuple[Array, Array, Array]]:
    """Over each group's cells: the score, the expected information and the score's covariance."""
    table, found = scaling.working, []
    matrices = table.matrices(scaling.theta_of(fit.values[: len(table.index)]))
    for group, (moments, stack) in enumerate(zip(fit.data.groups.values(), fit.data.stacks)):
        cells = table.cells.take(table.cells.group == group)
        moves = CellDerivatives.at(matrices.take(group), table.correlated, cells)
        score, information = gaussian_derivatives(stack, moves, expected=True)
        covariance = information
        if can_read_rows(fit.data):
            products = partial(score_products, units=fit.data.pooled.standardized, moves=moves)
            (covariance,) = sum_over_rows(moments, [products])
        found.append((score, information, covariance))
    return found


def _cells_by_term(table: ParameterTable, op: str) -> dict[str, list[int]]:
    """The cells of each loading, intercept or residual variance, under a name that parses."""
    is_chosen = table.cells.op == op
    if op != LOADING:
        is_chosen &= table.cells.row < table.n_variables
    if op == COVARIANCE:
        is_chosen &= table.cells.is_variance
    found: dict[str, list[int]] = {}
    for cell, (lhs, _, rhs) in zip(
        np.flatnonzero(is_chosen), table.terms(table.cells.take(is_chosen))
    ):
        right = "~ 1" if op == INTERCEPT else f"{op} {_quoted(rhs)}"
        found.setdefault(f"{_quoted(lhs)} {right}", []).append(int(cell))
    return found


def _quoted(name: object) -> str:
    text = str(name).strip()
    if all(character.isalnum() or character in "._ " for character in text):
        return text
    return f'"{text}"' if "`" in text else f"`{text}`"
