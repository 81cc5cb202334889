"""Errors and tests for least squares, whose weights are only the diagonal of the right ones.

With Γ the statistics' covariance, the score has the covariance n²ΔᵀWΓWΔ. Under the model, nF is a
weighted sum of χ²₁ variables. The weights are the eigenvalues of nUΓ, where U = W − WΔ(ΔᵀWΔ)⁻¹ΔᵀW.
"""

from dataclasses import dataclass
from math import nan, sqrt
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.families.ordinal.least_squares import LeastSquaresProblem, statistics_jacobian
from fa_pymc.inference.modification import REDUNDANT
from fa_pymc.inference.sampling_error import FLAT_EXPECTED, SamplingError, tangent_basis
from fa_pymc.optimize.derivatives import CellDerivatives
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

    def scaled(self, statistic: float, df: int) -> float:
        """Scaled and shifted to the mean and variance of χ² (Asparouhov and Muthén, 2010)."""
        return max((statistic - self.total) / self.scaling_factor(df) + df, 0.0)


@dataclass(frozen=True, eq=False)
class Sandwich:
    """What a fit's errors and tests take from the rows. `baseline` is for independence."""

    score_covariance: Array
    model: Mixture
    baseline: Mixture

    @classmethod
    def at(cls, problem: LeastSquaresProblem, theta: Array) -> "Sandwich":
        root, n = whitened_root(problem), problem.data.n_obs
        scores = root @ (problem.jacobian(theta) * np.sqrt(n * problem.weights)[:, None])
        fitted = fitted_directions(problem, theta)
        first, second = np.triu_indices(problem.table.n_variables)
        return cls(
            score_covariance=scores.T @ scores,
            model=Mixture.of(root - root @ fitted @ fitted.T),
            baseline=Mixture.of(root[:, np.flatnonzero(first != second)]),
        )


def whitened_root(problem: LeastSquaresProblem) -> Array:
    """A root of the covariance of the statistics, once they are multiplied by √(nW)."""
    influence = problem.statistics.influence
    if influence is None:
        raise ValueError("This needs the rows, which a saved fit does not keep. Fit them again.")
    return influence.root * np.sqrt(problem.data.n_obs * problem.weights)


def fitted_directions(problem: LeastSquaresProblem, theta: Array) -> Array:
    """An orthonormal basis of the moves that the model can make, in the statistics times √W."""
    jacobian = problem.jacobian(theta)
    allowed = tangent_basis(problem.constraint_normals(jacobian))
    moves = jacobian @ allowed * np.sqrt(problem.weights)[:, None]
    values, vectors = np.linalg.eigh(moves.T @ moves)
    return moves @ (vectors[:, values > FLAT_EXPECTED] / np.sqrt(values[values > FLAT_EXPECTED]))


def sampling_error(problem: LeastSquaresProblem, theta: Array, sandwich: Sandwich) -> SamplingError:
    """The constraints, and whatever lies on the boundary, are held."""
    constraints = problem.constraint_normals(problem.jacobian(theta))
    naive = SamplingError.from_information(
        problem.information(theta, expected=True),
        units=problem.natural_units(theta),
        held=np.vstack([constraints, problem.boundary.normals(theta)]),
        n_obs=problem.data.n_obs,
        is_expected=True,
    )
    n = problem.data.n_obs
    return naive.sandwich(sandwich.score_covariance * n / (n - 1))  # lavaan's divisor is n − 1


def score_tests(problem: LeastSquaresProblem, theta: Array, cells: Cells) -> tuple[Array, Array]:
    """The expected fall in nF on freeing each cell, and its change; NaN if it adds nothing.

    Each ordinal uniqueness is taken to follow, so that its variable's variance stays at 1.
    """
    table, p = problem.table, problem.table.n_variables
    weights = np.concatenate([problem.statistics.weights[np.triu_indices(p)], np.zeros(p)])
    residuals = np.pad(problem.residuals(theta)[np.triu_indices(p)], (0, p)) * np.sqrt(weights)
    fitted, matrices = fitted_directions(problem, theta), table.matrices(theta).take(0)
    scores, left = np.zeros((2, len(cells.op)))
    for some in batches(len(cells.op), len(weights)):
        moves = CellDerivatives.at(matrices, table.correlated, cells.take(some))
        added = statistics_jacobian(moves) * np.sqrt(weights)[:, None]
        own = np.sum(added**2, axis=0)
        unexplained = own - np.sum((fitted.T @ added) ** 2, axis=0)
        scores[some] = residuals @ added
        left[some] = np.where(unexplained > REDUNDANT * own, unexplained, np.nan)
    return problem.data.n_obs * scores**2 / left, scores / left
