"""A posterior's `standardized` and `r_squared`: what `Fit.table` and `Fit.r_squared` have."""

import numpy as np
import xarray as xr

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import CACHED_VALUES
from fa_pymc.spec.measurement import are_residual_variances
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT
from fa_pymc.spec.table import Cells, ParameterTable, pattern_table
from fa_pymc.workflow.fitting.tables import listing_order
from fa_pymc.workflow.posterior.layout import MATRIX
from fa_pymc.workflow.posterior.reader import Posterior

MOST_BY_DEFAULT = 1e7  # values: 80 MB
CONSTANT_RANGE = 1e-9  # a standardised value whose draws differ by less is constant


def is_cheap_to_standardize(read: Posterior) -> bool:
    n_cells = len(read.names) * (read.model.n_factors + 2)
    return read.size * (n_cells if read.table is None else len(read.table.index)) <= MOST_BY_DEFAULT


def with_standardized(read: Posterior) -> xr.Dataset:
    """The posterior group, with both variables worked out anew."""
    draws = without_standardized(read.tree.posterior.to_dataset())
    table, unit = standardized_cells(read)
    has_means = draws.attrs.get("has_mean_structure", draws.attrs["has_mean"])
    cells = listing_order(table)
    cells = cells[(table.cells.op[cells] != INTERCEPT) | bool(has_means)]
    terms = dict(zip(map(table.describe, cells), unit.T[cells]))
    spreads = np.sqrt(read.matrices.variances()) * read.scale
    terms |= read.distribution.own_terms(read.own, spreads, read.groups)
    terms |= dict(zip(read.model.definitions, read.model.defined(table, unit).T))
    terms = {name: own for name, own in terms.items() if not np.ptp(own) <= CONSTANT_RANGE}
    varying = np.reshape(list(terms.values()), (len(terms), read.size)).T

    is_residual = are_residual_variances(table)
    rows = table.cells.row[is_residual & (table.cells.group == 0)]
    variables, by_group = (*table.names, *table.factors), (len(read.groups),) * len(read.group_dims)
    shares = 1 - unit[:, is_residual].reshape(read.size, *by_group, len(rows))
    outcomes = [variables[row] for row in rows]
    return draws.assign(
        standardized=read.labelled(varying, "term", term=list(terms)),
        r_squared=read.labelled(shares, *read.group_dims, "outcome", outcome=outcomes),
    )


def standardized_cells(read: Posterior) -> tuple[ParameterTable, Array]:
    """The table that a fit would list, and its parameters (s, cells), standardised as in a fit."""
    table, values = _cells(read)
    limits.check_draws(2 * values.size, "Select fewer draws with posterior.sel.")
    unit = np.empty_like(values)
    n_values = len(read.groups) * len(read.names) * (table.n_factors + 2)
    for some in batches(read.size, n_values, CACHED_VALUES):
        own = {name: draws[some] for name, draws in read.own.items()}
        whole = read.distribution.with_own_cells(table, values[some], own)
        unit[some] = standardized_values(*whole)[:, : len(table.index)]
    return table, unit


def without_standardized(draws: xr.Dataset) -> xr.Dataset:
    return draws.drop_dims(["term", "outcome"], errors="ignore")


def _cells(read: Posterior) -> tuple[ParameterTable, Array]:
    """The table that a fit would list, and its cells (s, cells) for the aligned factors."""
    if read.table is not None:
        return read.table, read.aligned_values
    p, k, free = len(read.names), read.model.n_factors, read.pattern
    table = pattern_table(free, read.names, read.model.factors)
    values = [
        read.variable("loadings", *MATRIX)[:, free],
        read.variable("uniquenesses", "indicator"),
        read.variable("mean", "indicator"),
        np.ones((read.size, k)),
    ]
    if "factor_correlation" in read.tree.posterior:
        first, second = np.triu_indices(k, 1)
        pairs = Cells(np.full(len(first), COVARIANCE), 0 * first, p + first, p + second)
        table = table.with_free_cells(pairs)
        values.append(read.variable("factor_correlation", "factor", "factor_bis")[:, first, second])
    return table, np.hstack(values)
