"""The Gaussian log-likelihood as a function of a table's θ, with its first two derivatives."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.gaussian import curvature
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.optimize.derivatives import CellDerivatives, derivatives_by_group
from fa_pymc.optimize.problem import Objective, Problem, pose_table
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import ParameterTable

CACHED_VALUES = 2**16  # products of gathered entries are fastest while they fit in the cache


@dataclass(frozen=True, eq=False)
class GaussianLikelihood(Objective):
    """The likelihood of each group's stand-in rows; by default, of `data` as one group."""

    data: Standardized
    by_group: tuple[Stack, ...] | None = None

    @classmethod
    def of(cls, data: GroupedMoments) -> Self:
        return cls(data.pooled.standardized, data.stacks if data.is_grouped else None)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.by_group or (self.data.stack,)

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        matrices, total, gradients = table.matrices(theta), 0.0, []
        for group, stack in enumerate(self.stacks):
            reduction = Reduction.of(matrices.take(group), table.correlated)
            value, gradient = evaluate(stack, reduction.point)
            total += value
            gradients.append(reduction.pullback(gradient))
        return total, table.pullback(gradients)

    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Array:
        total = np.zeros((len(theta), len(theta)))
        for stack, (moves, jacobian) in zip(self.stacks, derivatives_by_group(table, theta)):
            total += jacobian.T @ gaussian_derivatives(stack, moves, expected)[1] @ jacobian
        return total

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        """They follow each variable's spread given the others. A factor's spread is about 1."""
        points = table.points(theta)
        spreads = np.ones((len(table.groups), table.n_variables + table.n_factors))
        for number, spread in enumerate(spreads):
            spread[: table.n_variables] = points.take(number).precisions() ** -0.5
        op, group, row, column = table.cells
        units = spreads[group, row] * np.where(op == COVARIANCE, spreads[group, column], 1)
        units *= np.where(table.cells.is_variance, np.sqrt(2), 1)
        return table.sum_by_parameter(table.coefficient / units**2) ** -0.5


@dataclass(frozen=True, eq=False)
class ExploratoryLikelihood(GaussianLikelihood):
    """The same for a table whose θ is a `Point`, which takes less time and memory."""

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        value, gradient = evaluate(self.stacks[0], _point(table, theta))
        return value, gradient.ravel()

    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Array:
        return curvature.information(self.stacks[0], _point(table, theta), expected)

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        return curvature.natural_units(_point(table, theta))


def exploratory_problem(
    data: Standardized, n_factors: int, floor: float = 1e-6, priors: Priors | None = None
) -> Problem[GaussianLikelihood]:
    """The problem of so many free factors, for variables that need no names."""
    table = FactorModel(n_factors).table(tuple(range(data.n_variables)))
    return pose_table(ExploratoryLikelihood(data), table, floor, priors, can_rotate=True)


def with_stacks(problem: Problem, stacks: tuple[Stack, ...]) -> Problem[GaussianLikelihood]:
    """The Gaussian problem of these stand-in rows, for the parameters that make μ and Σ."""
    kind = ExploratoryLikelihood if problem.can_rotate else GaussianLikelihood
    return replace(problem, objective=kind(problem.data, stacks), scaling=problem.scaling.structure)


def _point(table: ParameterTable, theta: Array) -> Point:
    return Point.of_vector(theta, table.n_variables, table.n_factors)


def gaussian_derivatives(
    stack: Stack, moves: CellDerivatives, expected: bool = False
) -> tuple[Array, Array]:
    """The gradient of ℓ over the cells, and minus its Hessian or that Hessian's expectation.

    For the n rows that observe the same variables, let K = Σ⁻¹ on those, u = Σᵢ K rᵢ and
    P = Σᵢ K rᵢ rᵢᵀ K. The gradients in Σ and μ are (P − nK)/2 and u, and the information is

        ½ tr(K ∂Σ (2P − nK) ∂Σ) + n ∂μᵀK ∂μ + 2 ∂μᵀK ∂Σ u − `bending`,

    in which P has the expectation nK, and u and the bending have the expectation zero.
    """
    p, size = len(moves.mean), len(moves.a)
    residuals = stack.values - np.outer(stack.mean_weights, moves.mean)
    order = np.argsort(stack.missingness, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(stack.missingness))[:-1])
    a, b = moves.basis[:, moves.a], moves.basis[:, moves.b]
    information, mixed = np.zeros((2, size, size))
    of_covariance, total_precision, of_mean = np.zeros((p, p)), np.zeros((p, p)), np.zeros(p)

    for some in batches(len(stack.counts), max(size, p) ** 2, CACHED_VALUES):
        precisions = observed_precisions(moves.covariance, stack.observed[some])
        weighted = [residuals[members[g]] @ precision for g, precision in zip(some, precisions)]
        sums = np.array([stack.mean_weights[members[g]] @ rows for g, rows in zip(some, weighted)])
        squares = np.array([rows.T @ rows for rows in weighted])
        counted = stack.counts[some, None, None] * precisions
        of_covariance += (squares - counted).sum(axis=0) / 2
        of_mean += sums.sum(axis=0)
        total_precision += counted.sum(axis=0)
        if expected:
            information += moves.trace_form(precisions, counted)
            continue
        information += moves.trace_form(precisions, 2 * squares - counted)
        moved = (precisions @ a) * (sums @ b)[:, None] + (precisions @ b) * (sums @ a)[:, None]
        mixed += moves.of_mean().T @ moved.sum(axis=0) * moves.w

    information += moves.of_mean().T @ total_precision @ moves.of_mean()
    if not expected:
        information += mixed + mixed.T - moves.bending(of_covariance, of_mean)
    return moves.gradient(of_covariance, of_mean), information


def observed_precisions(covariance: Array, observed: Array) -> Array:
    """Σ⁻¹ (g, p, p) on each set of `observed` variables (g, p), and zero elsewhere."""
    both = observed[:, :, None] * observed[:, None, :]
    filler = np.eye(len(covariance)) * (1 - observed)[:, None, :]
    return np.linalg.inv(covariance * both + filler) * both
