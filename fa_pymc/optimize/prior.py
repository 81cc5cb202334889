"""The prior over a table's parameters: which prior each one gets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.boundary import CovarianceBlock, covariance_blocks
from fa_pymc.optimize.exchangeable import Exchangeable
from fa_pymc.spec.priors import LKJ, Gamma, Normal, Prior, Priors
from fa_pymc.spec.signs import Polarity, polarities
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.tabulated import Rescaled, Tabulated

# Against a disturbance of variance 1, a standardised loading of 0.9 on a higher factor is 2.1.
HIGHER_ORDER_SCALE = 2.0
REGRESSION_SCALE = 2.0  # likewise; columns have variance 1
# The standard deviations of groups about their average; a difference of two has √2 times as much.
# The evidence charges a model for each free intercept, so theirs is no wider than it must be.
INTERCEPT_SPREAD = 0.5  # in the variable's standard deviations
FACTOR_MEAN_SPREAD = 1.0  # in the factor's
LOG_VARIANCE_SPREAD = 1.5  # two groups' variances are within a ratio of 64 with probability 0.95
FACTOR_VARIANCES = Gamma(2, 2)  # for those that have no fixed one to be compared with


@dataclass(frozen=True, eq=False)
class TablePrior:
    """The prior as data, from which the solvers, the sampler and the PyMC model all take it.

    As in PyMC, its density is that of the quantities on which it is stated: u, and correlations.
    The Jacobian from θ to those is left to the sampler.

    Attributes
    ----------
    exchangeable : Exchangeable
        The map from θ to u, which singles out no group.
    parts : dict
        For all but the correlations: a name, a prior, and the positions in u that have it. A
        term's own prior is a `Rescaled`, under the name of that term. On a covariance it is a
        density of the covariance itself, which then has no correlation among the quantities.
    correlations : LKJ
        The prior on the correlations of each of `blocks`.
    correlation_shares : array (cells,)
        A covariance that several cells share has one correlation: the geometric mean of theirs,
        with these weights.
    """

    table: ParameterTable
    exchangeable: Exchangeable
    parts: dict[str, tuple[Prior, Array]]
    correlations: LKJ
    blocks: list[CovarianceBlock]
    correlation_shares: Array

    @classmethod
    def of(cls, table: ParameterTable, priors: Priors) -> "TablePrior":
        first = table.cells.take(table.first_cells)
        observed = first.row < table.n_variables
        is_loading = table.is_measurement[table.first_cells]
        is_cross = table.is_cross_loading[table.first_cells]
        exchangeable = Exchangeable.of(table, priors.exchangeable)
        of_intercepts, of_factor_means, of_variances = map(
            exchangeable.contrasts_of, ["intercepts", "factor means", "log variances"]
        )
        is_variance = first.is_variance & ~of_variances
        is_mean = (first.op == INTERCEPT) & ~of_intercepts & ~of_factor_means
        # An intercept that is fixed, or equal to another, can force the free ones far from zero.
        widening = 1 + np.abs(table.offset[table.cells.op == INTERCEPT]).max()
        assigned: dict[str, tuple[Prior, Array]] = {
            "loadings": (priors.of_loadings, is_loading & observed & ~is_cross),
            "cross_loadings": (Normal(priors.cross_loading_scale), is_cross),
            "higher_order": (Normal(HIGHER_ORDER_SCALE), is_loading & ~observed),
            "regressions": (Normal(REGRESSION_SCALE), table.is_regression[table.first_cells]),
            "uniquenesses": (priors.of_uniquenesses, is_variance & observed),
            "factor_variances": (FACTOR_VARIANCES, is_variance & ~observed),
            "mean": (Normal(priors.of_means.scale * widening), is_mean),
            "intercept_differences": (Normal(INTERCEPT_SPREAD * widening), of_intercepts),
            "factor_mean_differences": (Normal(FACTOR_MEAN_SPREAD * widening), of_factor_means),
            "factor_variance_ratios": (Normal(LOG_VARIANCE_SPREAD), of_variances),
        }
        # Where a prior differs by variable or by loading, a parameter takes its first cell's.
        in_loadings = first.row * table.n_factors + first.column - table.n_variables
        entry = np.where(is_loading, in_loadings, first.row)
        has_default = ~table.has_term_prior[table.first_cells]
        parts = {
            name: (prior.take(entry[chosen]), np.flatnonzero(chosen))
            for name, (prior, of_kind) in assigned.items()
            if (chosen := of_kind & has_default).any()
        }
        for cell, term in table.term_priors_by_cell.items():
            if term.key is not None:
                shift, multiplier = as_stated(table, cell)
                prior = priors.terms[term.key].moved(-shift / multiplier, 1 / multiplier)
                parts[table.describe(cell)] = prior, table.index[[cell]]
        return cls(
            table=table,
            exchangeable=exchangeable,
            parts=parts,
            correlations=LKJ(priors.lkj_eta),
            blocks=covariance_blocks(table),
            correlation_shares=_correlation_shares(table, priors.exchangeable),
        )

    @property
    def support(self) -> tuple[Array, Array]:
        """The ends (q,) of each parameter's prior."""
        table = self.table
        lower, upper = np.full(table.n_parameters, -np.inf), np.full(table.n_parameters, np.inf)
        lower[table.index[table.is_free & table.cells.is_variance]] = 0
        for prior, positions in self.parts.values():
            if isinstance(prior, Tabulated | Rescaled):
                lower[positions] = np.maximum(prior.support[0], lower[positions])
                upper[positions] = prior.support[1]
        return lower, upper

    @property
    def terms(self) -> dict[int, Rescaled]:
        """The `parts` that are terms' own priors, by their positions."""
        parts = self.parts.values()
        return {int(where[0]): part for part, where in parts if isinstance(part, Rescaled)}

    @cached_property
    def polarities(self) -> list[Polarity]:
        """The ways that the factors face, on which the prior is conditioned."""
        return polarities(self.table, self.terms)

    def log_terms(self, theta: Array) -> dict[str, Array]:
        """The log density (s,) of each of `parts`, and of the correlations, at θ (s, q)."""
        u, values = self.exchangeable.from_theta(theta), self.table.values(theta)
        terms = {
            as_variable_name(name): part.log_density(u[:, where])
            for name, (part, where) in self.parts.items()
        }
        if self.blocks:
            of_blocks = [self.correlations.log_density(one.matrix(values)) for one in self.blocks]
            terms["correlations"] = np.sum(of_blocks, axis=0)
        return terms

    def draw(self, rng: np.random.Generator, size: int) -> Array:
        """u (size, q) from `parts`, with zeros for the covariances that are in none."""
        u = self._draw_parts(rng, size)
        for one in self.polarities:
            while (rows := np.flatnonzero(one.is_reversed(u))).size:
                # Symmetric priors may share a scale with other factors', which a reflection keeps.
                other = self._draw_parts(rng, len(rows)) if one.priors else -u[rows]
                u[np.ix_(rows, one.loadings)] = other[:, one.loadings]
        return u

    def log_polarity_share(self, rng: np.random.Generator, size: int) -> tuple[float, float]:
        """The log probability of the signed `polarities` under `parts`, and its squared error."""
        signed = [one for one in self.polarities if one.is_signed]
        u = self._draw_parts(rng, size if signed else 0)
        shares = np.array([1 - one.is_reversed(u).mean() if one.priors else 0.5 for one in signed])
        is_drawn = [bool(one.priors) for one in signed]
        return float(np.log(shares).sum()), float((1 / shares - 1) @ is_drawn / size)

    def _draw_parts(self, rng: np.random.Generator, size: int) -> Array:
        u = np.zeros((size, self.table.n_parameters))
        for prior, positions in self.parts.values():
            u[:, positions] = prior.draw(rng, (size, len(positions)))
        return u

    def correlation_units(self, values: Any, positions: Array, library: Any = np) -> Any:
        """The covariances at these `positions` in θ over their correlations, at cell `values`."""
        cells = np.flatnonzero(np.isin(self.table.index, positions) & (self.correlation_shares > 0))
        _, group, row, column = self.table.cells.take(cells)
        one, other = (values[..., self._variance_cells[group, own]] for own in (row, column))
        logs = library.log(one * other / self.table.coefficient[cells] ** 2) / 2
        is_own = self.table.index[cells, None] == positions
        return library.exp(logs @ (is_own * self.correlation_shares[cells, None]))

    def log_density(self, theta: Array) -> tuple[float, Array]:
        """The log prior and its gradient in θ. LKJ's constant is left out."""
        value, in_u = self._log_density_of_parts(self.exchangeable.from_theta(theta))
        gradient = self.exchangeable.pullback(theta, in_u)
        for block in self.blocks:
            matrix = block.matrix(self.table.values(theta))
            value += float(self.correlations.log_density(matrix))
            gradient += block.pullback(self.table, self.correlations.gradient(matrix))
        return value, gradient

    def curvature(self, theta: Array) -> Array:
        u, in_u = self.exchangeable.from_theta(theta), np.zeros((len(theta), len(theta)))
        for prior, positions in self.parts.values():
            in_u[np.ix_(positions, positions)] = prior.curvature(u[positions])
        gradient = self._log_density_of_parts(u)[1]
        curvature = self.exchangeable.pull_back_curvature(theta, gradient, in_u)
        for block in self.blocks:
            # log|R| = log|M| − Σ log Mᵢᵢ
            matrix = block.matrix(self.table.values(theta))
            inverse, on_diagonal = np.linalg.inv(matrix), block.rows == block.columns
            variances = matrix.diagonal()[block.rows[on_diagonal]]
            of_log_det, diagonal = block.trace_form(inverse, inverse), np.flatnonzero(on_diagonal)
            of_log_det[diagonal, diagonal] -= variances**-2
            jacobian = self.table.jacobian(block.cells)
            curvature += (self.correlations.eta - 1) * (jacobian.T @ of_log_det @ jacobian)
        return curvature

    def _log_density_of_parts(self, u: Array) -> tuple[float, Array]:
        value, gradient = 0.0, np.zeros(len(u))
        for prior, positions in self.parts.values():
            value += float(prior.log_density(u[positions]))
            gradient[positions] = prior.gradient(u[positions])
        return value, gradient

    @cached_property
    def _variance_cells(self) -> Array:
        """The cell of each variable's variance (groups, p + k)."""
        table, variances = self.table, np.flatnonzero(self.table.cells.is_variance)
        cells = np.zeros((len(table.groups), table.n_variables + table.n_factors), dtype=int)
        cells[table.cells.group[variances], table.cells.row[variances]] = variances
        return cells


def as_stated(table: ParameterTable, cell: int) -> tuple[float, float]:
    """a and b, such that a + bθ is the value on which a cell's own prior is stated."""
    _, _, origin, unit = table.term_priors_by_cell[cell]
    return float(origin + unit * table.offset[cell]), float(unit * table.coefficient[cell])


def as_variable_name(term: str) -> str:
    """PyMC and DataTrees take a slash, and PyMC a colon, for a separator."""
    return term.replace("/", "_").replace(":", "_")


def _correlation_shares(table: ParameterTable, is_exchangeable: bool) -> Array:
    """Each cell's weight in its covariance's correlation: equal, or else all on the first."""
    is_covariance = (table.cells.op == COVARIANCE) & ~table.cells.is_variance
    cells = np.flatnonzero(is_covariance & table.is_free & ~table.has_term_prior)
    firsts = table.first_cells[table.index[cells]]
    cells = cells[is_covariance[firsts] if is_exchangeable else cells == firsts]
    shares = np.zeros(len(table.index))
    shares[cells] = 1 / np.bincount(table.index[cells])[table.index[cells]]
    return shares
