"""Errors and tests for least squares, whose weights are only the diagonal of the right ones.

With Γ the statistics' covariance, the score has the covariance n²ΔᵀWΓWΔ. Under the model, nF is a
weighted sum of χ²₁ variables. The weights are the eigenvalues of nUΓ, where U = W − WΔ(ΔᵀWΔ)⁻¹ΔᵀW.
"""

from math import nan, sqrt
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.families.ordinal.least_squares import LeastSquares
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Correction
from fa_pymc.inference.modification import REDUNDANT
from fa_pymc.inference.sampling_error import FLAT_EXPECTED, tangent_basis
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.syntax import SCALE
from fa_pymc.spec.table import Cells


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


def open_scales(problem: Problem[LeastSquares], theta: Array) -> Array:
    """The cells of the scale factors that can move without changing any fitted statistic."""
    table = problem.table
    cells = np.flatnonzero((table.cells.op == SCALE) & table.is_free)
    if not len(cells):
        return cells
    flat = tangent_basis(problem.objective.jacobian(table, theta))
    return cells[np.sum(flat[table.index[cells]] ** 2, axis=1) > REDUNDANT]
