"""A fit's parameters, and those that it might gain, one to a row as lavaan lists them."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.inference.modification import candidates
from fa_pymc.spec.scales import Scaling, standard_deviations, standardized_values, unit_of
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import Cells, ParameterTable
from fa_pymc.workflow.fitting import withholding
from fa_pymc.workflow.fitting.indices import has_mean_structure
from fa_pymc.workflow.fitting.standard_errors import wald_interval

if TYPE_CHECKING:
    from fa_pymc.workflow.fitting.result import Fit

MODIFIABLE_VARIABLES = 500  # their pairs are already 125,000 candidates


def estimates_table(fit: "Fit", robust: bool, prob: float) -> pd.DataFrame:
    table, values = fit.stated, fit.values
    errors = _cell_errors(fit, robust)
    lower, upper = wald_interval(values, errors, prob)
    frame = term_columns(table, table.cells).assign(
        estimate=values,
        se=errors,
        lower=lower,
        upper=upper,
        standardized=standardized_values(table, values),
    )
    is_listed = np.isin(table.cells.group, fit.shown_groups)
    if not (has_mean_structure(fit) or fit.ordinal):
        is_listed &= table.cells.op != INTERCEPT
    # Within a group: loadings factor by factor, then variances and covariances, then intercepts.
    op, group, _, column = table.cells
    rank = np.select([op == LOADING, op == COVARIANCE], [0, 1], 2)
    order = np.lexsort((np.where(op == LOADING, column, 0), rank, group))
    return frame.iloc[order[is_listed[order]]].reset_index(drop=True)


def term_columns(table: ParameterTable, cells: Cells) -> pd.DataFrame:
    """`lhs`, `op`, `rhs` and `group`, which is 1 if there are no groups, as in lavaan."""
    labels = table.groups if len(table.groups) > 1 else (1,)
    frame = pd.DataFrame(table.terms(cells), columns=["lhs", "op", "rhs"])
    return frame.assign(group=[labels[group] for group in cells.group])


def _cell_errors(fit: "Fit", robust: bool) -> Array:
    table, p = fit.stated, len(fit.names)
    if withholding.reason_for_none(fit):
        return np.where(table.is_free, np.nan, 0.0)
    op, group, row, column = table.cells
    units = unit_of(table.cells, standard_deviations(table, fit.values))
    errors = fit.neighbours(robust).errors(lambda values: values, units)
    standardized = fit.neighbours(robust).errors(lambda values: standardized_values(table, values))
    doubts = withholding.find_doubts(fit, table.arrange(standardized).uniquenesses)
    invalid = withholding.is_useless(standardized) | (doubts.any[group, row] & (row < p))
    invalid |= table.cells.is_variance & doubts.on_floor[group, row]
    invalid |= (
        (row != column)
        & (op == COVARIANCE)
        & (doubts.singular[group, row] & doubts.singular[group, column])
    )
    return np.where(table.is_free, np.where(invalid & (op != INTERCEPT), np.nan, errors), 0.0)


def modification_table(fit: "Fit", equalities: bool) -> pd.DataFrame:
    if fit.priors is not None or not fit.converged:
        raise ValueError("Modification indices need a maximum-likelihood fit that has converged.")
    limits.require(len(fit.names), MODIFIABLE_VARIABLES, "variables to pair", "Study a subset.")
    table, shared = fit.stated, fit.data.pooled.standardized
    # The tests are made with the factors scaled as the text has them, which the changes depend on.
    scaling = Scaling.standardize(table, shared.center, shared.scale)
    cells = candidates(table, equalities)
    tests, changes = fit.score_tests(scaling, cells)
    frame = term_columns(table, cells).assign(mi=tests, epc=changes * unit_of(cells, scaling.units))
    frame = frame[np.isin(cells.group, fit.shown_groups)].dropna(subset="mi")
    if not fit.data.is_grouped:
        frame = frame.drop(columns="group")
    return frame.sort_values("mi", ascending=False, kind="stable", ignore_index=True)
