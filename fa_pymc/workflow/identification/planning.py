"""The standard errors to expect of a study, and the rows that it needs."""

import math
import numbers
from functools import partial
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.optimize.problem import Solution
from fa_pymc.optimize.search import Search
from fa_pymc.rotation.criteria import Rotation, as_rotation
from fa_pymc.spec.scales import standard_deviations, standardized_values, unit_of
from fa_pymc.spec.syntax import INTERCEPT
from fa_pymc.workflow.fitting.fit import make_fit
from fa_pymc.workflow.fitting.parameter_table import term_columns
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.points import MANY_ROWS, cells_of, exact_data, problem_for

if TYPE_CHECKING:
    from fa_pymc.workflow.identification.result import Identification

Z_95 = NormalDist().inv_cdf(0.975)
WIDE = 0.5  # an interval for a standardised uniqueness that covers half of its possible range
MOST_PARAMETERS = 1000  # beyond this, standard errors cost far more than the rest of `identify`


def expected_errors(found: "Identification", n_obs: int | None) -> pd.DataFrame:
    if n_obs is None:
        raise ValueError("Expected errors need a sample size: pass n_obs.")
    fit = _fit_to_exact_moments(found)
    table, values = fit.stated, fit.values
    root = np.sqrt(as_integer(n_obs, "n_obs", 2) * found.efficiency)
    errors, standardized = np.array(_errors_for_one_row(fit)) / root
    frame = term_columns(table, table.cells).assign(
        value=values,
        se=errors,
        standardized=standardized_values(table, values),
        standardized_se=standardized,
    )
    return frame[_is_of_interest(fit, standardized)].reset_index(drop=True)


def rows_needed(found: "Identification", se: float, parameters: Any) -> float:
    """Errors fall as 1/√n, so n = (the error for one row / se)²."""
    if not isinstance(se, numbers.Real) or not 0 < se < math.inf:
        raise ValueError(f"se must be a positive standardised error, such as 0.05; got {se!r}.")
    fit = _fit_to_exact_moments(found)
    _, errors = _errors_for_one_row(fit)
    if parameters is None:
        chosen = errors[_is_of_interest(fit, errors)]
    else:
        terms = [parameters] if isinstance(parameters, str) else list(parameters)
        if not terms:
            raise ValueError("parameters is empty. Name some, as in 'f =~ x2', or leave it out.")
        chosen = np.concatenate([errors[cells_of(term, fit.stated)] for term in terms])
    return (
        math.inf
        if np.isnan(chosen).any()
        else math.ceil((chosen.max() / se) ** 2 / found.efficiency)
    )


def imprecise(found: "Identification") -> list[Any] | None:
    """By the errors that the fit reports; for `Parameters`, by those to be expected."""
    if found.n_obs is None or found.point.scaling.stated.n_parameters > MOST_PARAMETERS:
        return None
    if found.fit is not None:
        fit, scale = found.fit, 1.0
    elif found.has_normal_rows:
        fit, scale = _fit_to_exact_moments(found), np.sqrt(MANY_ROWS / found.n_obs)
    else:
        return None
    reported = fit.standard_errors()
    margins = Z_95 * scale * reported.errors.uniquenesses
    widths = 2 * Z_95 * scale * reported.errors.standardized_uniquenesses
    is_precise = (margins <= reported.estimates.uniquenesses) & (widths < WIDE)  # NaN is not
    return [fit.names[j] for j in np.flatnonzero(~is_precise.all(axis=0))]


def _fit_to_exact_moments(found: "Identification") -> Fit:
    """The fit that a sample with exactly the point's moments would give.

    An exploratory one is rotated toward the point's own loadings.
    """
    if found.is_design:
        raise ValueError(
            "Errors depend on the parameters' values, and a design has none. Use "
            "identify(parameters, model=model, n_obs=n)."
        )
    if not found.has_normal_rows:
        raise ValueError(
            "Expected errors are for normal rows, and other rows give larger ones. Simulate such "
            "rows and fit them, or use standard_errors on a pilot's fit."
        )
    point = found.point
    data = exact_data(point, MANY_ROWS)
    problem, rotation = problem_for(data, found.model), None
    if not problem.can_rotate:
        solution: Solution = problem.assess(problem.scaling.theta_of(point.values))
    else:
        unit = point.table.points(point.theta).take(0)
        solution = Solution.at(unit._replace(mean=0 * unit.mean), objective=0.0, stationarity=0.0)
        rotation = as_rotation(Rotation("target", oblique=False, target=unit.loadings))
    return make_fit(data, found.model, problem, Search((solution,), (1,), 1), rotation)


def _errors_for_one_row(fit: Fit) -> tuple[Array, Array]:
    """√n times the standard errors of the cells, and of the standardised cells."""
    table, neighbours = fit.stated, fit.neighbours(robust=False)
    units = unit_of(table.cells, standard_deviations(table, fit.values))
    root = np.sqrt(fit.n_obs)
    return (
        root * neighbours.errors(lambda values: values, units),
        root * neighbours.errors(partial(standardized_values, table)),
    )


def _is_of_interest(fit: Fit, standardized_errors: Array) -> Array:
    """The cells that vary on either scale; but intercepts only if the model restricts them."""
    table = fit.stated
    varies = table.is_free | (standardized_errors != 0)
    return varies if table.restricts_means else varies & (table.cells.op != INTERCEPT)
