"""The measurement part of a model: how its factors show in their indicators.

A table keeps regressions among its loadings, and structural columns among its factors. Users see
neither there.
"""

from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.scales import with_scales
from fa_pymc.spec.syntax import LOADING
from fa_pymc.spec.table import ParameterTable

MAIN_LOADING = 0.3  # standardised: the customary least size of a loading that is interpreted


def without_regressions(table: ParameterTable, matrices: Matrices) -> Matrices:
    """`matrices` (..., groups, ·) with every regression at zero."""
    paths = table.arrange(1.0 * table.is_regression)
    return matrices._replace(
        loadings=np.where(paths.loadings, 0, matrices.loadings),
        higher_order=np.where(paths.higher_order, 0, matrices.higher_order),
    )


def latent_loadings(table: ParameterTable, matrices: Matrices) -> Array:
    """Each column's loadings (..., groups, p, latent factors), a structural column's too."""
    direct, k = without_regressions(table, matrices), table.n_latent
    loadings = direct.loadings[..., :k]
    loadings[..., list(table.structural_columns), :] = direct.higher_order[..., k:, :k]
    return loadings


def unit_loadings(table: ParameterTable, matrices: Matrices) -> Array:
    """`latent_loadings`, for factors of variance 1."""
    spreads = np.sqrt(np.linalg.diagonal(matrices.factor_covariance()))
    return latent_loadings(table, matrices) * spreads[..., None, : table.n_latent]


def residual_variances(table: ParameterTable, matrices: Matrices) -> Array:
    """The residual variances (..., groups, p). A structural column's is that of its factor."""
    variances = matrices.uniquenesses.copy()
    disturbances = np.linalg.diagonal(matrices.disturbance_covariance)
    variances[..., list(table.structural_columns)] = disturbances[..., table.n_latent :]
    return variances


def are_measured(table: ParameterTable) -> Array:
    """True (p,) but for the predictors and outcomes that are no factor's indicators."""
    is_indicator = table.is_measurement & ~table.is_cross_loading
    found = latent_loadings(table, table.arrange(1.0 * is_indicator)).any(axis=(0, 2))
    in_paths = [*table.structural_columns, *table.cells.row[table.is_regression]]
    return found | ~np.isin(np.arange(table.n_variables), in_paths)


def are_residual_variances(table: ParameterTable) -> Array:
    """True for the variance cells of the indicators and outcomes, which each have an R²."""
    has_causes, row = (table.cells.op == LOADING) & table.is_nonzero, table.cells.row
    return table.cells.is_variance & np.isin(row, row[has_causes]) & ~table.is_implicit


def has_plain_indicators(table: ParameterTable) -> bool:
    """Whether no column is an outcome, and no structural column is an indicator."""
    p, (op, _, row, _) = table.n_variables, table.cells
    of_structural = (op == LOADING) & (row >= p + table.n_latent)
    return not (of_structural | (table.is_regression & (row < p))).any()


class Estimates(NamedTuple):
    """Everything that gets a standard error (..., groups, ·), or those errors."""

    loadings: Array
    uniquenesses: Array
    mean: Array
    factor_correlation: Array
    standardized_loadings: Array
    standardized_uniquenesses: Array
    variances: Array

    @classmethod
    def of(cls, table: ParameterTable, values: Array) -> "Estimates":
        matrices, k = table.arrange(with_scales(table, values)), table.n_latent
        unit, loadings = matrices.with_unit_factors(), unit_loadings(table, matrices)
        uniquenesses, variances = residual_variances(table, matrices), unit.variances()
        return cls(
            loadings=loadings,
            uniquenesses=uniquenesses,
            mean=unit.mean(),
            factor_correlation=unit.disturbance_covariance[..., :k, :k],
            standardized_loadings=loadings / np.sqrt(variances)[..., None],
            standardized_uniquenesses=uniquenesses / variances,
            variances=variances,
        )

    def standardized(self) -> "Estimates":
        return self._replace(
            loadings=self.standardized_loadings,
            uniquenesses=self.standardized_uniquenesses,
            mean=np.zeros_like(self.mean),
        )

    def flatten(self) -> Array:
        """The estimates, joined along one last axis."""
        batch = self.mean.shape[:-2]
        sizes = [int(np.prod(part.shape[len(batch) :])) for part in self]
        return np.concatenate([part.reshape(*batch, n) for part, n in zip(self, sizes)], axis=-1)

    def unflatten(self, vector: Array) -> "Estimates":
        pieces = np.split(vector, np.cumsum([part.size for part in self])[:-1])
        return Estimates(*(piece.reshape(part.shape) for piece, part in zip(pieces, self)))

    def units(self) -> "Estimates":
        """The size of each entry's unit, from the variables' standard deviations."""
        spread = np.sqrt(self.variances)
        ones = Estimates(*map(np.ones_like, self))
        loadings = ones.loadings * spread[..., None]
        return ones._replace(
            loadings=loadings, uniquenesses=spread**2, mean=spread, variances=spread**2
        )

    def take(self, groups: list[int]) -> "Estimates":
        return Estimates(*(part[groups] for part in self))
