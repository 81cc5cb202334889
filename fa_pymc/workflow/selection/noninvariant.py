"""Which parameters differ between the groups: those already freed, and those that should be."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import chdtrc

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


def untested_factors(table: ParameterTable, op: str) -> list[Any]:
    """The factors with only one loading, or intercept, left equal once the others are freed.

    That one only carries the factor's unit, or origin, to the other groups.
    """
    if op == COVARIANCE:
        return []
    _, _, row, column = table.cells
    freed, by_term = already_freed(table, op), _cells_by_term(table, op)
    firsts = np.array([cells[0] for cells in by_term.values()], dtype=int)
    is_equal = np.array([term not in freed for term in by_term], dtype=bool)
    is_loading = (table.cells.op == LOADING) & (table.is_free | (table.offset != 0))
    found = []
    for number, factor in enumerate(table.factors, table.n_variables):
        is_own = np.isin(row[firsts], row[is_loading & (column == number)])
        if op == LOADING:
            is_own &= column[firsts] == number
        if (is_own & ~is_equal).any() and np.count_nonzero(is_own & is_equal) < 2:
            found.append(factor)
    return found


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
        freed = wider.table(fit.names, table.groups).structure
        if freed.n_parameters > table.n_parameters and cells[-1] not in tested:
            parameters = np.unique(freed.index[cells][freed.is_free[cells]])
            fills = freed.index[:, None] == parameters
            directions[term] = fills / units[:, None]
            tested.update(np.flatnonzero(fills.any(axis=1)))  # with any that share its label

    theta = scaling.theta_of(fit.values[: len(table.index)])
    tests = fit.family.joint_score_tests(fit.estimate, scaling, theta, list(directions.values()))
    found = [
        Release(term, mi, df, robust, min(float(chdtrc(df, robust)) * len(tests) * n_steps, 1.0))
        for term, (mi, robust, df) in zip(directions, tests)
        if df
    ]
    return sorted(found, key=lambda release: -release.mi)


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
