"""From draws of a table's θ to the variables that users see."""

from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.measurement import residual_variances, unit_loadings
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.scales import Scaling, with_scales
from fa_pymc.spec.syntax import INTERCEPT, describe
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.posterior.layout import DRAWS, MATRIX


class Pairs(NamedTuple):
    """Residuals that covary, by their places among the table's `correlated` variables."""

    first: Array
    second: Array
    labels: list[str]


def parameter_labels(table: ParameterTable) -> list[str]:
    """Each parameter's first term in the model syntax: `visual =~ x2`."""
    return [table.describe(cell) for cell in table.reported_cells]


def residual_pairs(table: ParameterTable) -> Pairs:
    is_listed = table.arrange(1.0 * table.is_nonzero).residual_covariance
    first, second = np.nonzero(np.triu(is_listed.any(axis=0)))
    names = [table.names[j] for j in table.correlated]
    return Pairs(first, second, [describe(names[i], "~~", names[j]) for i, j in zip(first, second)])


def table_variables(
    model: FactorModel,
    scaling: Scaling,
    center: Array,
    scale: Array,
    theta: Array,
    own: dict[str, Array],
    as_sampled: Array | None = None,
) -> dict[str, Any]:
    """The variables at θ (chain, draw, q), in the data's units, as (dims, values).

    `own` has the draws of the family's own variables.
    """
    table, stated = scaling.working, scaling.stated
    nu = own.get("nu", np.empty(0))[..., None]
    working = table.arrange(with_scales(table, table.values(theta), nu))
    shown = working.with_unit_factors().rescaled(scale, center, table.correlated)
    uniquenesses, k = residual_variances(table, working) * scale**2, table.n_latent
    of_columns = uniquenesses - shown.uniquenesses  # structural columns' residuals
    by_group = {
        "loadings": (MATRIX, unit_loadings(table, working) * scale[:, None]),
        "factor_correlation": (("factor", "factor_bis"), shown.disturbance_covariance[..., :k, :k]),
        "uniquenesses": (("indicator",), uniquenesses),
        "communalities": (("indicator",), shown.communalities() - of_columns),
        "mean": (("indicator",), shown.mean()),
    }
    if len(table.correlated):
        first, second, _ = residual_pairs(stated)
        by_group["residual_covariance"] = (("pair",), shown.residual_covariance[..., first, second])
    values = scaling.stated_values(theta)
    if table.groups != (None,) or _has_factor_means(stated):
        relative = _relative_spreads(stated, with_scales(stated, values, nu))[..., :k]
        by_group["factor_mean"] = (("factor",), shown.factor_intercepts[..., :k] * relative)
        by_group["factor_sd"] = (("factor",), relative)
    if as_sampled is not None:
        raw = unit_loadings(table, table.arrange(with_scales(table, table.values(as_sampled), nu)))
        by_group["loadings_raw"] = (MATRIX, raw * scale[:, None])

    if table.groups == (None,):
        variables = {name: ((*DRAWS, *dims), x[:, :, 0]) for name, (dims, x) in by_group.items()}
    else:
        variables = {name: ((*DRAWS, "group", *dims), x) for name, (dims, x) in by_group.items()}
    parameters = np.dstack([values[..., stated.reported_cells], model.defined(stated, values)])
    return variables | {"parameters": ((*DRAWS, "parameter"), parameters)}


def _has_factor_means(table: ParameterTable) -> bool:
    of_factors = (table.cells.op == INTERCEPT) & (table.cells.row >= table.n_variables)
    of_factors &= table.cells.row < table.n_variables + table.n_latent
    return bool((of_factors & table.is_nonzero).any())


def _relative_spreads(table: ParameterTable, values: Array) -> Array:
    """Each factor's standard deviation (..., groups, k) over that in the first group."""
    spreads = np.sqrt(np.linalg.diagonal(table.arrange(values).factor_covariance()))
    first = spreads[..., :1, :]
    return spreads / np.where(first > 0, first, 1.0)
