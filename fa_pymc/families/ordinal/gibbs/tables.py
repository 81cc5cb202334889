"""Between a model's parameter table and what the Gibbs sampler holds."""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs.model import Draws, Structure
from fa_pymc.optimize.boundary import covariance_blocks
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import standard_deviations, unit_of
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable


def constraints_on_variables(table: ParameterTable) -> Array:
    """The cells of observed variables that are tied to another, or fixed and not just left out.

    Without any, each variable can be rescaled by itself, which is how a draw gets latent responses
    of variance 1.
    """
    is_fixed = ~table.is_free & ((table.offset != 0) | table.cells.is_variance)
    return np.flatnonzero((table.cells.row < table.n_variables) & (is_fixed | table.is_tied))


def structure_of(table: ParameterTable, priors: Priors, is_exploratory: bool) -> Structure | None:
    """For a working table without `constraints_on_variables`; None if the sampler cannot take it.

    It takes factors of variance 1, in sets that correlate freely, and independent residuals.
    """
    p, (op, _, row, _) = table.n_variables, table.cells
    of_factors, is_used = row >= p, table.is_nonzero
    is_variance = of_factors & table.cells.is_variance
    is_correlation = of_factors & (op == COVARIANCE) & ~is_variance
    is_plain = (is_variance & ~table.is_free & (table.offset == 1)) | (
        is_correlation & table.is_free & ~table.is_tied
    )
    if len(table.correlated) or (of_factors & (is_used | is_variance) & ~is_plain).any():
        return None
    blocks = [block.variables - p for block in covariance_blocks(table)]
    if sum(len(b) * (len(b) - 1) // 2 for b in blocks) != np.sum(is_correlation & is_used):
        return None
    in_blocks = {factor for block in blocks for factor in block.tolist()}
    blocks += [np.array([factor]) for factor in range(table.n_factors) if factor not in in_blocks]
    return Structure(
        free=table.free_loadings,
        is_cross=table.arrange(1.0 * table.is_cross_loading).loadings[0] > 0,
        blocks=None if is_exploratory else blocks,
        priors=priors,
    )


def cell_values(table: ParameterTable, draws: Draws) -> Array:
    """The table's cells (..., cells) for the sampler's draws."""
    p, (op, _, row, column) = table.n_variables, table.cells
    values = np.zeros((*draws.mean.shape[:-1], len(op)))
    chosen = (op == LOADING) & (row < p)
    values[..., chosen] = draws.loadings[..., row[chosen], column[chosen] - p]
    chosen = (op == COVARIANCE) & (row >= p)
    values[..., chosen] = draws.factor_correlation[..., row[chosen] - p, column[chosen] - p]
    chosen = table.cells.is_variance & (row < p)
    values[..., chosen] = draws.uniquenesses[..., row[chosen]]
    chosen = (op == INTERCEPT) & (row < p)
    values[..., chosen] = draws.mean[..., row[chosen]]
    return values


def with_unit_responses(table: ParameterTable, values: Array, is_ordinal: Array) -> Array:
    """The cells (..., cells), with each ordinal variable's latent response at variance 1."""
    is_rescaled = np.pad(is_ordinal, (0, table.n_factors))
    units = np.where(is_rescaled, standard_deviations(table, values), 1.0)
    return values / unit_of(table.cells, units)
