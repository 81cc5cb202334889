"""The prior over a table's parameters: which prior each one gets."""

from dataclasses import dataclass

import numpy as np

from fa_pymc.core.constrained.boundary import CovarianceBlock, covariance_blocks
from fa_pymc.data.arrays import Array
from fa_pymc.spec.priors import LKJ, Normal, Prior, Priors
from fa_pymc.spec.syntax import INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.tabulated import Tabulated


@dataclass(frozen=True, eq=False)
class TablePrior:
    """`parts` gives a name, a prior and their positions in θ for all but the covariances.

    Those have the LKJ prior on the correlations of each of `blocks`. As in PyMC, the density is
    that of variances and correlations, with no Jacobian for the step to covariances.
    """

    table: ParameterTable
    parts: dict[str, tuple[Prior, Array]]
    correlations: LKJ
    blocks: list[CovarianceBlock]

    @classmethod
    def of(cls, table: ParameterTable, priors: Priors) -> "TablePrior":
        first = table.cells.take(table.first_cells)
        observed, is_loading = first.row < table.n_variables, first.op == LOADING
        is_cross = table.is_cross_loading[table.first_cells]
        # An intercept that is fixed, or equal to another, can force the free ones far from zero.
        forced = np.abs(table.offset[table.cells.op == INTERCEPT]).max()
        assigned: dict[str, tuple[Prior, Array]] = {
            "loadings": (priors.of_loadings, is_loading & observed & ~is_cross),
            "cross_loadings": (priors.of_cross_loadings, is_cross),
            "higher_order": (priors.of_higher_order, is_loading & ~observed),
            "uniquenesses": (priors.of_uniquenesses, first.is_variance & observed),
            "factor_variances": (priors.of_factor_variances, first.is_variance & ~observed),
            "mean": (Normal(priors.of_means.scale * (1 + forced)), first.op == INTERCEPT),
        }
        # Where a prior differs by variable or by loading, a parameter takes its first cell's.
        in_loadings = first.row * table.n_factors + first.column - table.n_variables
        entry = np.where(is_loading, in_loadings, first.row)
        parts = {
            name: (prior.take(entry[chosen]), np.flatnonzero(chosen))
            for name, (prior, chosen) in assigned.items()
            if chosen.any()
        }
        return cls(table, parts, priors.of_correlations, covariance_blocks(table))

    @property
    def support(self) -> tuple[Array, Array]:
        """The ends (q,) of each variance's prior; 0 and ∞ for the other parameters."""
        lower, upper = np.zeros(self.table.n_parameters), np.full(self.table.n_parameters, np.inf)
        for prior, positions in self.parts.values():
            if isinstance(prior, Tabulated):
                lower[positions], upper[positions] = prior.support
        return lower, upper

    def log_density(self, theta: Array) -> tuple[float, Array]:
        """With its gradient. LKJ's constant is left out."""
        value, gradient = 0.0, np.zeros(len(theta))
        for prior, positions in self.parts.values():
            value += float(prior.log_density(theta[positions]))
            gradient[positions] = prior.gradient(theta[positions])
        for block in self.blocks:
            matrix = block.matrix(self.table.values(theta))
            value += float(self.correlations.log_density(matrix))
            gradient += block.pullback(self.table, self.correlations.gradient(matrix))
        return value, gradient

    def curvature(self, theta: Array) -> Array:
        curvature = np.zeros((len(theta), len(theta)))
        for prior, positions in self.parts.values():
            curvature[np.ix_(positions, positions)] = prior.curvature(theta[positions])
        for block in self.blocks:
            # log|R| = log|M| − Σ log Mᵢᵢ
            matrix = block.matrix(self.table.values(theta))
            inverse, on_diagonal = np.linalg.inv(matrix), block.rows == block.columns
            of_logs = block.jacobian(self.table)[on_diagonal]
            of_logs /= matrix.diagonal()[block.rows[on_diagonal], None]
            of_log_det = block.trace_form(self.table, inverse, inverse) - of_logs.T @ of_logs
            curvature += (self.correlations.eta - 1) * of_log_det
        return curvature
