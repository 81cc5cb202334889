"""A model's moments given its covariates, and their derivatives.

Covariates that have no variance and are held at their origin leave the others' conditional μ and
Σ. With the covariance matrix I instead, their covariances with the others are the slopes on them.
"""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.table import Cells, ParameterTable

# Standard deviations from a covariate's mean to 0. Thresholds that a model restricts are stated at
# 0, and beyond this they are so nearly collinear with the slopes that searches may stall.
FARTHEST = 50


def check_distances(problem: Problem) -> None:
    table, shared = problem.table, problem.data
    far = [j for j in table.covariates if abs(shared.center[j]) > FARTHEST * shared.scale[j]]
    if far and table.restricts_means:
        raise ValueError(
            "This model's thresholds apply where the covariates are 0, but the values of "
            f"{listing(table.names[j] for j in far)} lie over {FARTHEST} standard deviations from "
            f"0. Subtract a typical value, such as {shared.center[far[0]]:.0f}."
        )


def given_covariates(
    table: ParameterTable, matrices: Matrices, origins: Array, variance: float = 0.0
) -> Matrices:
    """The matrices (..., ·) with uncorrelated covariates, whose means are `origins` (..., p)."""
    if not table.covariates:
        return matrices
    columns, own = list(table.covariates), table.factors_of(table.covariates) - table.n_variables
    covariance, means = matrices.disturbance_covariance.copy(), matrices.factor_intercepts.copy()
    covariance[..., own[:, None], own] = variance * np.eye(len(own))
    means[..., own] = (origins - matrices.intercepts)[..., columns]
    return matrices._replace(disturbance_covariance=covariance, factor_intercepts=means)


@dataclass(frozen=True, eq=False)
class ConditionalDerivatives:
    """As `CellDerivatives`, for the conditional μ and Σ, with slopes where `is_slope` (p, p)."""

    held: CellDerivatives
    varying: CellDerivatives
    is_slope: Array

    @classmethod
    def at(
        cls, table: ParameterTable, matrices: Matrices, origins: Array, cells: Cells
    ) -> "ConditionalDerivatives | CellDerivatives":
        if not table.covariates:
            return CellDerivatives.at(matrices, table.correlated, cells)
        given = (given_covariates(table, matrices, origins, variance) for variance in (0, 1))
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
