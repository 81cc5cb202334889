"""Diagonally weighted least squares: F = Σ over i ≤ j of wᵢⱼ (rᵢⱼ − Σᵢⱼ)².

An ordinal variable's latent response has the variance 1: the delta parameterisation. Its
uniqueness stays in θ, so that the floor applies to it, and Σⱼⱼ = 1 is a constraint. That is held by
the method of multipliers, which has nothing to do unless the uniqueness is fixed or on the floor.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.optimize.problem import ConstrainedProblem

STIFFENING = 10  # of the constraints' weight, each time that they are found not to hold
MAX_STIFFNESS = 1e3  # beyond this, the valley along them is too narrow to climb


@dataclass(frozen=True, eq=False, kw_only=True)
class LeastSquaresProblem(ConstrainedProblem):
    """−nF/2 in place of the log-likelihood. `data` and `stacks` are those of the latent moments.

    With d = 1 − Σⱼⱼ, each constraint adds `stiffness` · d² + 2 · `multipliers` · d to F. The means
    are free, and add their own squares.
    """

    statistics: Statistics
    multipliers: Array | float = 0.0
    stiffness: float = 1.0

    def discrepancy(self, theta: Array) -> float:
        """F."""
        squares = self.statistics.weights * self.residuals(theta) ** 2
        return float(np.triu(squares).sum())

    def residuals(self, theta: Array) -> Array:
        """Observed minus fitted (p, p)."""
        return self._observed - self.table.matrices(theta).take(0).covariance(self.table.correlated)

    def shortfalls(self, theta: Array) -> Array:
        """d (p,), and 0 for a continuous variable."""
        return np.where(self.statistics.margins.is_ordinal, self.residuals(theta).diagonal(), 0)

    def tightened(self, theta: Array) -> "LeastSquaresProblem":
        """The next problem of the method of multipliers, once this one's maximum is θ."""
        return replace(
            self,
            multipliers=self.multipliers + self.stiffness * self.shortfalls(theta),
            stiffness=min(STIFFENING * self.stiffness, MAX_STIFFNESS),
        )

    def log_likelihood(self, theta: Array) -> tuple[float, Array]:
        ((moves, jacobian),) = self.derivatives(theta)
        residuals = self._observed - moves.covariance
        total = np.triu(self._weights * residuals**2).sum() + moves.mean @ moves.mean
        total += 2 * np.sum(self.multipliers * residuals.diagonal())
        gradient = moves.gradient(*self._slopes(moves)) @ jacobian
        return -self.data.n_obs * float(total) / 2, gradient

    def information(self, theta: Array, expected: bool = False) -> Array:
        """nΔᵀWΔ, for the Jacobian Δ; unless `expected`, less what the residuals add by bending."""
        weighted = self.jacobian(theta) * np.sqrt(self.data.n_obs * self.weights)[:, None]
        if expected:
            return weighted.T @ weighted
        ((moves, jacobian),) = self.derivatives(theta)
        return weighted.T @ weighted - jacobian.T @ moves.bending(*self._slopes(moves)) @ jacobian

    def natural_units(self, theta: Array) -> Array:
        """F bends about as much in every standardised cell, however small a uniqueness is."""
        return self.table.sum_by_parameter(self.table.coefficient) ** -0.5

    @cached_property
    def weights(self) -> Array:
        """W's diagonal, for the statistics in the order that `Influence` has them."""
        p = self.table.n_variables
        return np.concatenate([self._weights[np.triu_indices(p)], np.ones(p)])

    def jacobian(self, theta: Array) -> Array:
        """Δ (statistics, q)."""
        ((moves, jacobian),) = self.derivatives(theta)
        return statistics_jacobian(moves) @ jacobian

    def constraint_normals(self, jacobian: Array) -> Array:
        """The rows of Δ for the ordinal variables' variances and means, which cannot move."""
        is_ordinal = self.statistics.margins.is_ordinal
        first, second = np.triu_indices(len(is_ordinal))
        return jacobian[np.concatenate([(first == second) & is_ordinal[first], is_ordinal])]

    @cached_property
    def _observed(self) -> Array:
        return np.nan_to_num(self.statistics.correlations)

    @cached_property
    def _weights(self) -> Array:
        return self.statistics.weights + self.stiffness * np.diag(
            self.statistics.margins.is_ordinal
        )

    def _slopes(self, moves: CellDerivatives) -> tuple[Array, Array]:
        """The gradients in Σ and μ. A pair's weight is shared between its two entries."""
        weighted = self._weights * (self._observed - moves.covariance)
        of_covariance = (weighted + np.diag(weighted.diagonal() + 2 * self.multipliers)) / 2
        return self.data.n_obs * of_covariance, -self.data.n_obs * moves.mean


def statistics_jacobian(moves: CellDerivatives) -> Array:
    """How the covariances' upper triangle, and then the means, move with each cell."""
    return np.vstack([moves.of_covariance(*np.triu_indices(len(moves.mean))), moves.of_mean()])
