"""Diagonally weighted least squares: F = Σ over i ≤ j of wᵢⱼ (rᵢⱼ − Σᵢⱼ)², and so for thresholds.

An ordinal variable's latent response has the variance 1: the delta parameterisation. Its
uniqueness stays in θ, so that the floor applies to it, and Σⱼⱼ = 1 is a constraint. That is held by
the method of multipliers, which has nothing to do unless the uniqueness is fixed or on the floor.

A model may give an item a scale factor s, one over the standard deviation of its latent response.
Then sᵢsⱼΣᵢⱼ stands for Σᵢⱼ in all of this, and sⱼτ for a threshold τ.

The weights W are only the diagonal of the right ones. With Γ the statistics' covariance, the score
has the covariance n²ΔᵀWΓWΔ. Under the model, nF is a weighted sum of χ²₁ variables, whose weights
are the eigenvalues of nUΓ, where U = W − WΔ(ΔᵀWΔ)⁻¹ΔᵀW.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import nan, sqrt
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Correction
from fa_pymc.inference.modification import REDUNDANT
from fa_pymc.inference.sampling_error import FLAT_EXPECTED, tangent_basis
from fa_pymc.optimize.derivatives import CellDerivatives, derivatives_by_group
from fa_pymc.optimize.problem import Objective, Problem
from fa_pymc.spec.syntax import SCALE, THRESHOLD
from fa_pymc.spec.table import Cells, ParameterTable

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

    name = "objective"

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
        scales = self.scales(table, theta)
        covariance = table.matrices(theta).take(0).covariance(table.correlated)
        return self._observed - covariance * np.outer(scales, scales)

    def scales(self, table: ParameterTable, theta: Any) -> Any:
        """Each variable's scale factor (p,), which is 1 if the table has none. Also for tensors."""
        cells = np.flatnonzero(table.cells.op == SCALE)
        if not len(cells):
            return np.ones(table.n_variables)
        return (
            1 + (table.values(theta)[cells] - 1) @ np.eye(table.n_variables)[table.cells.row[cells]]
        )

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
        """Scale factors that give the variance 1, and the thresholds that are best for those."""
        if len(structural) == table.n_parameters:
            return np.empty(0)
        op, _, row, _ = table.cells
        values = np.pad(
            table.structure.values(structural), (0, len(op) - len(table.structure.index))
        )
        values[op == SCALE] = (
            table.structure.matrices(structural).variances()[0, row[op == SCALE]] ** -0.5
        )
        scales = self.scales(table, table.nearest_theta(values))[row[op == THRESHOLD]]
        values[op == THRESHOLD] = self._thresholds / scales
        weights = np.ones(len(op))
        weights[op == THRESHOLD] = self._threshold_weights * scales**2
        own = slice(len(structural), None)
        return table.sum_by_parameter(weights * values)[own] / table.sum_by_parameter(weights)[own]

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        ((moves, jacobian),) = derivatives_by_group(table, theta)
        scales = self.scales(table, theta)
        products = np.outer(scales, scales)
        residuals = self._observed - moves.covariance * products
        of_thresholds = self._threshold_residuals(table, theta)
        total = np.triu(self._weights * residuals**2).sum() + moves.mean @ moves.mean
        total += 2 * np.sum(self.multipliers * residuals.diagonal())
        total += self._threshold_weights @ of_thresholds**2

        n, slopes = self.data.n_obs, self._slopes(residuals)
        gradient = moves.gradient(slopes * products, -n * moves.mean) @ jacobian
        if table is not table.structure:
            gradient += 2 * (slopes * moves.covariance) @ scales @ _scale_jacobian(table)
            of_thresholds = n * self._threshold_weights * of_thresholds
            gradient += of_thresholds @ self._threshold_jacobian(table, theta)
        return -n * float(total) / 2, gradient

    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Array:
        """nΔᵀWΔ, for the Jacobian Δ; unless `expected`, less what the residuals add by bending."""
        weighted = self.jacobian(table, theta) * np.sqrt(self.data.n_obs * self.weights)[:, None]
        if expected:
            return weighted.T @ weighted
        ((moves, jacobian),) = derivatives_by_group(table, theta)
        n, scales = self.data.n_obs, self.scales(table, theta)
        slopes = self._slopes(self.residuals(table, theta))
        of_cells = moves.bending(slopes * np.outer(scales, scales), -n * moves.mean)
        information = weighted.T @ weighted - jacobian.T @ of_cells @ jacobian
        if not (table.cells.op == SCALE).any():
            return information

        # A scale factor multiplies covariances, other scale factors and thresholds.
        of_scales, own = _scale_jacobian(table), np.flatnonzero(table.cells.op == THRESHOLD)
        a, b, scaled = moves.basis[:, moves.a], moves.basis[:, moves.b], slopes * scales
        mixed = 2 * moves.w * (a * (scaled @ b) + b * (scaled @ a)) @ jacobian
        mixed += (slopes * moves.covariance) @ of_scales
        of_thresholds = n * self._threshold_weights * self._threshold_residuals(table, theta)
        mixed += (np.eye(len(scales))[:, table.cells.row[own]] * of_thresholds) @ table.jacobian(
            own
        )
        half = of_scales.T @ mixed
        return information - half - half.T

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
        moments = self._moment_jacobian(table, theta, *np.triu_indices(table.n_variables))
        return np.vstack([*moments, self._threshold_jacobian(table, theta)])

    def constraint_normals(self, table: ParameterTable, theta: Array) -> Array:
        """The gradients of the ordinal variables' variances and means, which cannot move."""
        ordinal = np.flatnonzero(self.statistics.margins.is_ordinal)
        of_variances, of_means = self._moment_jacobian(table, theta, ordinal, ordinal)
        return np.vstack([of_variances, of_means[ordinal]])

    def _moment_jacobian(
        self, table: ParameterTable, theta: Array, first: Array, second: Array
    ) -> tuple[Array, Array]:
        """The derivatives in θ of the scaled covariances [first, second], and of the means."""
        ((moves, jacobian),) = derivatives_by_group(table, theta)
        of_covariances = moves.of_covariance(first, second) @ jacobian
        if (table.cells.op == SCALE).any():
            scales = self.scales(table, theta)
            of_logs = _scale_jacobian(table) / scales[:, None]
            of_covariances += moves.covariance[first, second, None] * (
                of_logs[first] + of_logs[second]
            )
            of_covariances *= (scales[first] * scales[second])[:, None]
        return of_covariances, moves.of_mean() @ jacobian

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
        own = table.cells.op == THRESHOLD
        return (
            self._thresholds
            - table.values(theta)[own] * self.scales(table, theta)[table.cells.row[own]]
        )

    def _threshold_jacobian(self, table: ParameterTable, theta: Array) -> Array:
        if table is table.structure:
            return np.zeros((len(self._thresholds), table.n_parameters))
        own = np.flatnonzero(table.cells.op == THRESHOLD)
        variables = table.cells.row[own]
        of_thresholds = np.diag(self.scales(table, theta)[variables]) @ table.jacobian(own)
        return of_thresholds + table.values(theta)[own, None] * _scale_jacobian(table)[variables]

    def _slopes(self, residuals: Array) -> Array:
        """The gradient in the scaled Σ. A pair's weight is shared between its two entries."""
        weighted = self._weights * residuals
        return (
            self.data.n_obs * (weighted + np.diag(weighted.diagonal() + 2 * self.multipliers)) / 2
        )


def searched(problem: Problem[LeastSquares]) -> Problem[LeastSquares]:
    """The problem to climb. Without scale factors, the best thresholds are known beforehand."""
    if (problem.table.cells.op == SCALE).any():
        return problem
    return replace(problem, scaling=problem.scaling.structure)


def _scale_jacobian(table: ParameterTable) -> Array:
    """The derivatives (p, q) of the scale factors in θ."""
    cells = np.flatnonzero((table.cells.op == SCALE) & table.is_free)
    jacobian = np.zeros((table.n_variables, table.n_parameters))
    jacobian[table.cells.row[cells], table.index[cells]] = table.coefficient[cells]
    return jacobian


class Mixture(NamedTuple):
    """A weighted sum of χ²₁ variables, by the sums of its weights and of their squares."""

    total: float
    squares: float

    @classmethod
    def of(cls, root: Array) -> "Mixture":
        """The weights are the eigenvalues of `root` `root`ᵀ."""
        product = root @ root.T if len(root) <= root.shape[1] else root.T @ root
        return cls(float(np.trace(product)), float(np.vdot(product, product)))

    def scaling_factor(self, df: int) -> float:
        return sqrt(self.squares / df) if df > 0 and self.squares > 0 else nan

    def correction(self, df: int) -> Correction:
        """The scale and shift to the mean and variance of χ² (Asparouhov and Muthén, 2010)."""
        factor = self.scaling_factor(df)
        return Correction(factor, shift=df - self.total / factor)


def row_sums(problem: Problem[LeastSquares], theta: Array) -> tuple[Array, list[Mixture]]:
    """The score's covariance, and the mixtures of the model's test and the independence model's."""
    objective, root = problem.objective, whitened_root(problem.objective)
    weights = np.sqrt(problem.data.n_obs * objective.weights)
    scores = root @ (objective.jacobian(problem.table, theta) * weights[:, None])
    fitted = fitted_directions(problem, theta)
    first, second = np.triu_indices(problem.table.n_variables)
    baseline = Mixture.of(root[:, np.flatnonzero(first != second)])
    return scores.T @ scores, [Mixture.of(root - root @ fitted @ fitted.T), baseline]


def whitened_root(objective: LeastSquares) -> Array:
    """A root of the covariance of the statistics, once they are multiplied by √(nW)."""
    influence = objective.statistics.influence
    if influence is None:
        raise ValueError("This needs the rows, which a saved fit does not keep. Fit them again.")
    return influence.root * np.sqrt(objective.data.n_obs * objective.weights)


def fitted_directions(problem: Problem[LeastSquares], theta: Array) -> Array:
    """An orthonormal basis of the moves that the model can make, in the statistics times √W."""
    objective, table = problem.objective, problem.table
    allowed = tangent_basis(objective.constraint_normals(table, theta))
    moves = objective.jacobian(table, theta) @ allowed * np.sqrt(objective.weights)[:, None]
    values, vectors = np.linalg.eigh(moves.T @ moves)
    return moves @ (vectors[:, values > FLAT_EXPECTED] / np.sqrt(values[values > FLAT_EXPECTED]))


def score_tests(problem: Problem[LeastSquares], theta: Array, cells: Cells) -> tuple[Array, Array]:
    """The expected fall in nF on freeing each cell, and its change; NaN if it adds nothing.

    Each ordinal uniqueness is taken to follow, so that its variable's variance stays at 1.
    """
    objective, table = problem.objective, problem.table
    first, second = np.triu_indices(table.n_variables)
    roots, scales = np.sqrt(objective.statistics.weights), objective.scales(table, theta)
    residuals = (objective.residuals(table, theta) * roots)[first, second]
    weights = (roots * np.outer(scales, scales))[first, second, None]
    fitted = fitted_directions(problem, theta)[: len(first)]
    matrices = table.matrices(theta).take(0)
    scores, left = np.zeros((2, len(cells.op)))
    for some in batches(len(cells.op), len(first)):
        moves = CellDerivatives.at(matrices, table.correlated, cells.take(some))
        added = moves.of_covariance(first, second) * weights
        own = np.sum(added**2, axis=0)
        unexplained = own - np.sum((fitted.T @ added) ** 2, axis=0)
        scores[some] = residuals @ added
        left[some] = np.where(unexplained > REDUNDANT * own, unexplained, np.nan)
    return problem.data.n_obs * scores**2 / left, scores / left


def difference_mixture(narrow: Estimate[LeastSquares], wide: Estimate[LeastSquares]) -> Mixture:
    """The distribution of the rise in nF, along the moves that only the wider model can make."""
    of_narrow, of_wide = (fitted_directions(own.problem, own.theta) for own in (narrow, wide))
    names = narrow.problem.table.names
    variables = np.array([names.index(name) for name in wide.problem.table.names])
    # The narrow model's statistics are put in the wider one's order of variables.
    p = len(names)
    first, second = np.triu_indices(p)
    place = np.zeros((p, p), dtype=int)
    place[first, second] = place[second, first] = np.arange(len(first))
    has_threshold = narrow.problem.objective.statistics.margins.threshold_places[0]
    order = np.concatenate(
        [
            place[variables[first], variables[second]],
            len(first) + variables,
            len(first) + p + np.argsort(np.argsort(variables)[has_threshold], kind="stable"),
        ]
    )
    added = of_wide @ tangent_basis(of_narrow[order].T @ of_wide)
    return Mixture.of(whitened_root(wide.problem.objective) @ added)


def open_scales(problem: Problem[LeastSquares], theta: Array, by_thresholds: bool = True) -> Array:
    """The cells of the scale factors that can move without changing any fitted statistic.

    The thresholds count among the statistics only if `by_thresholds`.
    """
    table = problem.table
    cells = np.flatnonzero((table.cells.op == SCALE) & table.is_free)
    if not len(cells):
        return cells
    jacobian = problem.objective.jacobian(table, theta)
    if not by_thresholds:
        jacobian = jacobian[: -np.count_nonzero(table.cells.op == THRESHOLD)]
    flat = tangent_basis(jacobian)
    return cells[np.sum(flat[table.index[cells]] ** 2, axis=1) > REDUNDANT]


def negative_scales(problem: Problem[LeastSquares], theta: Array) -> Array:
    """The cells of the scale factors that only thresholds determine, and those as negative.

    Such a threshold is fixed at, or equal to, one on the other side of zero from the sample's.
    """
    table, cells = problem.table, open_scales(problem, theta, by_thresholds=False)
    own = table.take(table.cells.op == THRESHOLD)
    _, _, row, column = own.cells
    sample = problem.objective.statistics.margins.cuts[row, column + 1]
    is_known = ~np.isin(row, table.cells.row[cells])
    is_equal = (own.index[:, None] == own.index) & is_known
    wanted = np.where(own.is_free, is_equal @ sample, own.offset)
    agreement = np.bincount(row, sample * wanted, minlength=table.n_variables)
    return cells[agreement[table.cells.row[cells]] < 0]


def fitted_cuts(problem: Problem[LeastSquares], theta: Array) -> Array:
    table, cuts = problem.table, problem.objective.statistics.margins.cuts.copy()
    own = table.cells.op == THRESHOLD
    cuts[table.cells.row[own], table.cells.column[own] + 1] = table.values(theta)[own]
    return cuts
