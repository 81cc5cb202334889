"""A fit's parameters, and those that it might gain, one to a row as lavaan lists them."""

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.inference.modification import candidates
from fa_pymc.spec.scales import Scaling, standard_deviations, standardized_values, unit_of
from fa_pymc.spec.syntax import COVARIANCE, DEGREES_OF_FREEDOM, INTERCEPT, LOADING, SCALE, THRESHOLD
from fa_pymc.spec.table import Cells, ParameterTable
from fa_pymc.workflow.fitting.fitted_model import FittedModel
from fa_pymc.workflow.fitting.standard_errors import (
    delta_method,
    find_unreliable,
    is_useless,
    wald_interval,
    why_no_errors,
)

ORDER = (LOADING, THRESHOLD, COVARIANCE, SCALE, INTERCEPT)  # of a table's rows, as in lavaan
MODIFIABLE_VARIABLES = 500  # their pairs are already 125,000 candidates


def estimates_table(fit: FittedModel, robust: bool, prob: float) -> pd.DataFrame:
    table, values = fit.stated, fit.values
    errors = _cell_errors(fit, robust)
    lower, upper = wald_interval(values, errors, prob)
    if (is_nu := table.cells.op == DEGREES_OF_FREEDOM).any():  # its interval is symmetric in log ν
        nu = values[is_nu]
        with np.errstate(over="ignore"):
            lower[is_nu], upper[is_nu] = np.exp(wald_interval(np.log(nu), errors[is_nu] / nu, prob))
    frame = term_columns(table, table.cells).assign(
        estimate=values,
        se=errors,
        lower=lower,
        upper=upper,
        standardized=standardized_values(table, values),
    )
    op, group, row, column = table.cells
    is_latent_mean = (op == INTERCEPT) & np.isin(row, row[op == THRESHOLD])
    frame.loc[is_latent_mean, "estimate":] = 0.0
    frame.loc[is_nu, "group"] = frame["group"].to_numpy()[group == fit.group][0]
    is_listed = (np.isin(group, fit.shown_groups) | is_nu) & (
        (op != INTERCEPT) | fit.has_mean_structure
    )
    # Within a group: loadings factor by factor, and then the other kinds. ν is for all groups.
    rank = np.select([op == kind for kind in ORDER], range(len(ORDER)), len(ORDER))
    order = np.lexsort((np.where(op == LOADING, column, 0), rank, group, is_nu))
    return frame.iloc[order[is_listed[order]]].reset_index(drop=True)


def term_columns(table: ParameterTable, cells: Cells) -> pd.DataFrame:
    """`lhs`, `op`, `rhs` and `group`, which is 1 if there are no groups, as in lavaan."""
    labels = table.groups if len(table.groups) > 1 else (1,)
    frame = pd.DataFrame(table.terms(cells), columns=["lhs", "op", "rhs"])
    return frame.assign(group=[labels[group] for group in cells.group])


def _cell_errors(fit: FittedModel, robust: bool) -> Array:
    table, p = fit.stated, len(fit.names)
    if why_no_errors(fit):
        return np.where(table.is_free, np.nan, 0.0)
    op, group, row, column = table.cells
    units = unit_of(table.cells, standard_deviations(table, fit.values))
    units = np.where(op == DEGREES_OF_FREEDOM, fit.values, units)
    errors = delta_method(fit, robust).errors(lambda values: values, units)
    standardized = delta_method(fit, robust).errors(
        lambda values: standardized_values(table, values)
    )
    unreliable = find_unreliable(fit, table.arrange(standardized).uniquenesses)
    invalid = is_useless(standardized) | (unreliable.any[group, row] & (row < p))
    invalid |= table.cells.is_variance & unreliable.on_floor[group, row]
    invalid |= (
        (row != column)
        & (op == COVARIANCE)
        & (unreliable.singular[group, row] & unreliable.singular[group, column])
    )
    invalid &= (op == LOADING) | (op == COVARIANCE)
    invalid |= ~table.cells.is_structural & (errors == 0)  # which is held at a bound
    return np.where(table.is_free, np.where(invalid, np.nan, errors), 0.0)


def modification_table(fit: FittedModel, equalities: bool) -> pd.DataFrame:
    if fit.priors is not None or not fit.converged:
        raise ValueError("Modification indices need a maximum-likelihood fit that has converged.")
    limits.require(len(fit.names), MODIFIABLE_VARIABLES, "variables to pair", "Study a subset.")
    table, shared = fit.stated.structure, fit.data.pooled.standardized
    # The tests are made with the factors scaled as the text has them, which the changes depend on.
    scaling = Scaling.standardize(table, shared.center, shared.scale)
    cells = candidates(table, equalities)
    theta = scaling.theta_of(fit.values[: len(table.index)])
    tests, changes = fit.family.score_tests(fit.estimate, scaling, theta, cells)
    frame = term_columns(table, cells).assign(mi=tests, epc=changes * unit_of(cells, scaling.units))
    frame = frame[np.isin(cells.group, fit.shown_groups)].dropna(subset="mi")
    if not fit.data.is_grouped:
        frame = frame.drop(columns="group")
    return frame.sort_values("mi", ascending=False, kind="stable", ignore_index=True)
