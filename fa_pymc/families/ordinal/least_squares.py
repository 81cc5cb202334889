"""Diagonally weighted least squares: F = Σ over i ≤ j of wᵢⱼ (rᵢⱼ − Σᵢⱼ)², and so for thresholds.

An ordinal variable's latent response has the variance 1: the delta parameterisation. Its
uniqueness stays in θ, so that the floor applies to it, and Σⱼⱼ = 1 is a constraint. That is held by
the method of multipliers, which has nothing to do unless the uniqueness is fixed or on the floor.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.optimize.derivatives import CellDerivatives, derivatives_by_group
from fa_pymc.optimize.problem import Objective
from fa_pymc.spec.syntax import THRESHOLD
from fa_pymc.spec.table import ParameterTable

STIFFENING = 10  # of the constraints' weight, each time that they are found not to hold
MAX_STIFFNESS = 1e3  # beyond this, the valley along them is too narrow to climb


@dataclass(frozen=True, eq=False)
class LeastSquares(Objective):
    """−nF/2, in place of a log-likelihood. `data` are the moments of the latent responses.

    With d = 1 − Σⱼⱼ, each constraint adds `stiffness` · d² + 2 · `multipliers` · d to F. The means
    are free, and add their own squares. A table without thresholds takes them as observed.
    """

    data: Standardized
    statistics: Statistics
    multipliers: Array | float = 0.0
    stiffness: float = 1.0

    @classmethod
    def of(cls, statistics: Statistics) -> "LeastSquares":
        return cls(statistics.latent_moments.standardized, statistics)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return (self.data.stack,)

    @property
    def log_jacobian(self) -> float:
        return 0.0

    def discrepancy(self, table: ParameterTable, theta: Array) -> float:
        """F."""
        squares = self.statistics.weights * self.residuals(table, theta) ** 2
        of_thresholds = self._threshold_weights @ self._threshold_residuals(table, theta) ** 2
        return float(np.triu(squares).sum() + of_thresholds)

    def residuals(self, table: ParameterTable, theta: Array) -> Array:
        """The observed minus the fitted covariances (p, p)."""
        return self._observed - table.matrices(theta).take(0).covariance(table.correlated)

    def shortfalls(self, table: ParameterTable, theta: Array) -> Array:
        """d (p,), and 0 for a continuous variable."""
        residuals = self.residuals(table, theta).diagonal()
        return np.where(self.statistics.margins.is_ordinal, residuals, 0)

    def tightened(self, table: ParameterTable, theta: Array) -> "LeastSquares":
        """The next objective of the method of multipliers, once this one's maximum is θ."""
        return replace(
            self,
            multipliers=self.multipliers + self.stiffness * self.shortfalls(table, theta),
            stiffness=min(STIFFENING * self.stiffness, MAX_STIFFNESS),
        )

    def family_start(self, table: ParameterTable, structural: Array, has_prior: bool) -> Array:
        """The observed thresholds."""
        if len(structural) == table.n_parameters:
            return np.empty(0)
        values = np.append(table.structure.values(structural), self._thresholds)
        return table.nearest_theta(values)[len(structural) :]

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        ((moves, jacobian),) = derivatives_by_group(table, theta)
        residuals, of_thresholds = (
            self._observed - moves.covariance,
            self._threshold_residuals(table, theta),
        )
        total = np.triu(self._weights * residuals**2).sum() + moves.mean @ moves.mean
        total += 2 * np.sum(self.multipliers * residuals.diagonal())
        total += self._threshold_weights @ of_thresholds**2
        gradient = moves.gradient(*self._slopes(moves)) @ jacobian
        slopes = self.data.n_obs * self._threshold_weights * of_thresholds
        gradient += slopes @ self._threshold_jacobian(table)
        return -self.data.n_obs * float(total) / 2, gradient

    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Array:
        """nΔᵀWΔ, for the Jacobian Δ; unless `expected`, less what the residuals add by bending."""
        weighted = self.jacobian(table, theta) * np.sqrt(self.data.n_obs * self.weights)[:, None]
        if expected:
            return weighted.T @ weighted
        ((moves, jacobian),) = derivatives_by_group(table, theta)
        return weighted.T @ weighted - jacobian.T @ moves.bending(*self._slopes(moves)) @ jacobian

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        """F bends about as much in every standardised cell, however small a uniqueness is."""
        return table.sum_by_parameter(table.coefficient) ** -0.5

    @cached_property
    def weights(self) -> Array:
        """W's diagonal, for the statistics in the order that `Influence` has them."""
        p = self.data.n_variables
        of_covariances = self._weights[np.triu_indices(p)]
        return np.concatenate([of_covariances, np.ones(p), self._threshold_weights])

    def jacobian(self, table: ParameterTable, theta: Array) -> Array:
        """Δ (statistics, q)."""
        ((moves, jacobian),) = derivatives_by_group(table, theta)
        return np.vstack([statistics_jacobian(moves) @ jacobian, self._threshold_jacobian(table)])

    def constraint_normals(self, table: ParameterTable, theta: Array) -> Array:
        """The gradients of the ordinal variables' variances and means, which cannot move."""
        ((moves, jacobian),) = derivatives_by_group(table, theta)
        ordinal = np.flatnonzero(self.statistics.margins.is_ordinal)
        return (
            np.vstack([moves.of_covariance(ordinal, ordinal), moves.of_mean()[ordinal]]) @ jacobian
        )

    @cached_property
    def _observed(self) -> Array:
        return np.nan_to_num(self.statistics.correlations)

    @cached_property
    def _weights(self) -> Array:
        is_ordinal = self.statistics.margins.is_ordinal
        return self.statistics.weights + self.stiffness * np.diag(is_ordinal)

    @cached_property
    def _thresholds(self) -> Array:
        margins = self.statistics.margins
        return margins.thresholds[margins.threshold_places]

    @cached_property
    def _threshold_weights(self) -> Array:
        margins = self.statistics.margins
        return 1 / (self.data.n_obs * margins.threshold_errors[margins.threshold_places] ** 2)

    def _threshold_residuals(self, table: ParameterTable, theta: Array) -> Array:
        if table is table.structure:
            return np.zeros(len(self._thresholds))
        return self._thresholds - table.values(theta)[table.cells.op == THRESHOLD]

    def _threshold_jacobian(self, table: ParameterTable) -> Array:
        size = len(self._thresholds)
        if table is table.structure:
            return np.zeros((size, table.n_parameters))
        return np.eye(size) @ table.jacobian(np.flatnonzero(table.cells.op == THRESHOLD))

    def _slopes(self, moves: CellDerivatives) -> tuple[Array, Array]:
        """The gradients in Σ and μ. A pair's weight is shared between its two entries."""
        weighted = self._weights * (self._observed - moves.covariance)
        of_covariance = (weighted + np.diag(weighted.diagonal() + 2 * self.multipliers)) / 2
        return self.data.n_obs * of_covariance, -self.data.n_obs * moves.mean


def statistics_jacobian(moves: CellDerivatives) -> Array:
    """How the covariances' upper triangle, and then the means, move with each cell."""
    return np.vstack([moves.of_covariance(*np.triu_indices(len(moves.mean))), moves.of_mean()])
