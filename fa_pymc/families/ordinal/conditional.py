"""A model's moments given its covariates, and their derivatives.

Covariates that have no variance and are held at 0 leave the others' conditional μ and Σ. With the
covariance matrix I instead, their covariances with the others are the slopes on them.
"""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Standardized
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.table import Cells, ParameterTable


def given_covariates(
    table: ParameterTable, matrices: Matrices, shared: Standardized, variance: float = 0.0
) -> Matrices:
    """The matrices (..., ·) with uncorrelated covariates, whose means are 0 in the data's units."""
    if not table.covariates:
        return matrices
    columns, own = list(table.covariates), table.factors_of(table.covariates) - table.n_variables
    covariance, means = matrices.disturbance_covariance.copy(), matrices.factor_intercepts.copy()
    covariance[..., own[:, None], own] = variance * np.eye(len(own))
    means[..., own] = -(shared.center / shared.scale)[columns] - matrices.intercepts[..., columns]
    return matrices._replace(disturbance_covariance=covariance, factor_intercepts=means)


@dataclass(frozen=True, eq=False)
class ConditionalDerivatives:
    """As `CellDerivatives`, for the conditional μ and Σ, with slopes where `is_slope` (p, p)."""

    held: CellDerivatives
    varying: CellDerivatives
    is_slope: Array

    @classmethod
    def at(
        cls, table: ParameterTable, matrices: Matrices, shared: Standardized, cells: Cells
    ) -> "ConditionalDerivatives | CellDerivatives":
        if not table.covariates:
            return CellDerivatives.at(matrices, table.correlated, cells)
        given = (given_covariates(table, matrices, shared, variance) for variance in (0, 1))
        held, varying = (CellDerivatives.at(own, table.correlated, cells) for own in given)
        is_covariate = np.isin(np.arange(table.n_variables), table.covariates)
        return cls(held, varying, is_covariate != is_covariate[:, None])

    @property
    def mean(self) -> Array:
        return self.held.mean

    @property
    def covariance(self) -> Array:
        return np.where(self.is_slope, self.varying.covariance, self.held.covariance)

    def of_mean(self) -> Array:
        return self.held.of_mean()

    def of_covariance(self, first: Array, second: Array) -> Array:
        found, slopes = self.held.of_covariance(first, second), self.is_slope[first, second]
        found[slopes] = self.varying.of_covariance(first[slopes], second[slopes])
        return found

    def gradient(self, of_covariance: Array, of_mean: Array) -> Array:
        by_slopes = self.varying.gradient(of_covariance * self.is_slope, 0 * of_mean)
        return by_slopes + self.held.gradient(of_covariance * ~self.is_slope, of_mean)

    def bending(self, of_covariance: Array, of_mean: Array) -> Array:
        by_slopes = self.varying.bending(of_covariance * self.is_slope, 0 * of_mean)
        return by_slopes + self.held.bending(of_covariance * ~self.is_slope, of_mean)
