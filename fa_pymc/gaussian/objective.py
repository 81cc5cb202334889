"""The Gaussian log-likelihood as a function of a table's θ, with its first two derivatives.

The information is minus the second derivatives.
Take the n rows that share a pattern of missing values. Let K = Σ⁻¹ on their observed variables and
zero elsewhere, and u = K(x − μ) for each row. The gradients in Σ and μ are (∑uuᵀ − nK)/2 and ∑u.
Between two changes of the parameters, 1 and 2, the information is

    Σ with Σ:   ½ tr(K dΣ₁ V dΣ₂)      V = 2 ∑uuᵀ − nK
    Σ with μ:   (∑u)ᵀ dΣ₁ K dμ₂
    μ with μ:   n dμ₁ᵀ K dμ₂

less the gradients times the second derivatives of Σ and μ. In expectation V = nK, and the
gradients vanish.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.gaussian.likelihood import MANY_PATTERNS, evaluate
from fa_pymc.optimize.blocks import Matrix, sum_of_blocks
from fa_pymc.optimize.derivatives import CellDerivatives, derivatives_by_group
from fa_pymc.optimize.problem import Objective, Problem
from fa_pymc.optimize.solve import pose_table
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import ParameterTable

BATCH_ENTRIES = 2**20  # of the patterns' p × p matrices, enough for matrix products to be quick
WELL_CONDITIONED = 1e4  # a difference between parts of so conditioned a Σ⁻¹ keeps twelve digits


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

    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Matrix:
        by_group, jacobians = zip(*derivatives_by_group(table, theta))
        blocks = (gaussian_derivatives(*own, expected)[1] for own in zip(self.stacks, by_group))
        return sum_of_blocks(blocks, jacobians)

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        """The units follow each variable's spread given the others. A factor's is about 1."""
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
    """The likelihood of a table whose θ is a `Point`, so that the gradient needs no table."""

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        value, gradient = evaluate(
            self.stacks[0], Point.of_vector(theta, table.n_variables, table.n_factors)
        )
        return value, gradient.ravel()

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        """With s each variable's spread given the others: s for Λ and μ, and √2 s² for ψ."""
        s = Point.of_vector(theta, table.n_variables, table.n_factors).precisions() ** -0.5
        return np.concatenate([np.repeat(s, table.n_factors), np.sqrt(2) * s**2, s])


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


# The information.


class _PatternSums(NamedTuple):
    """Sums over the rows of each of g patterns."""

    precisions: Array  # K (g, p, p)
    counted: Array  # nK (g, p, p)
    squares: Array  # ∑uuᵀ (g, p, p)
    totals: Array  # ∑u (g, p)


def _sums_by_pattern(stack: Stack, mean: Array, covariance: Array) -> Iterator[_PatternSums]:
    residuals, members = stack.residuals(mean), stack.rows_by_pattern()
    for some in batches(len(stack.counts), len(mean) ** 2, BATCH_ENTRIES):
        precisions = observed_precisions(covariance, stack.observed[some])
        squares, totals = np.empty_like(precisions), np.empty(precisions.shape[:2])
        for i, pattern in enumerate(some):
            solved = residuals[members[pattern]] @ precisions[i]
            np.matmul(solved.T, solved, out=squares[i])
            totals[i] = stack.mean_weights[members[pattern]] @ solved
        yield _PatternSums(precisions, stack.counts[some, None, None] * precisions, squares, totals)
        progress.tick()


def observed_precisions(covariance: Array, observed: Array) -> Array:
    """Σ⁻¹ (g, p, p) on each set of `observed` variables (g, p), and zero elsewhere.

    Where few variables m are missing, that is P − P[:, m] P[m, m]⁻¹ P[m, :] for P = Σ⁻¹.
    """
    g, p = observed.shape
    most_missing = int(p - observed.sum(axis=1).min(initial=p))
    if most_missing == 0:
        return np.repeat(np.linalg.inv(covariance)[None], g, axis=0)
    is_quicker = g >= MANY_PATTERNS and most_missing < p / 2
    if not is_quicker or np.linalg.cond(covariance) > WELL_CONDITIONED:
        both = observed[:, :, None] * observed[:, None, :]
        return np.linalg.inv(covariance * both + np.eye(p) * (1 - observed)[:, None, :]) * both
    precision = np.linalg.inv(covariance)
    missing = np.argsort(observed, axis=1, kind="stable")[:, :most_missing]  # then observed ones
    is_missing = 1.0 - np.take_along_axis(observed, missing, axis=1)
    rows = precision[missing] * is_missing[:, :, None]
    blocks = np.take_along_axis(rows, missing[:, None, :], axis=2) * is_missing[:, None, :]
    blocks += np.eye(most_missing) * (1 - is_missing[:, None, :])
    precisions = rows.mT @ (np.linalg.inv(blocks) @ -rows)
    precisions += precision
    patterns, variables = np.nonzero(observed == 0)
    precisions[patterns, variables] = precisions[patterns, :, variables] = 0
    return precisions


def gaussian_derivatives(
    stack: Stack, moves: CellDerivatives, expected: bool = False
) -> tuple[Array, Array]:
    """The gradient of ℓ over the cells, and minus its Hessian or that Hessian's expectation."""
    p, size = len(moves.mean), len(moves.a)
    of_covariance, of_mean, total_precision = np.zeros((p, p)), np.zeros(p), np.zeros((p, p))
    information, mixed = np.zeros((size, size)), np.zeros((p, size))
    for precisions, counted, squares, totals in _sums_by_pattern(
        stack, moves.mean, moves.covariance
    ):
        of_covariance += squares.sum(axis=0) / 2
        of_mean += totals.sum(axis=0)
        total_precision += counted.sum(axis=0)
        if expected:
            information += moves.trace_form(precisions, counted)
        else:
            information += moves.trace_form(precisions, 2 * squares - counted)
            mixed += moves.between(precisions, totals)

    of_covariance -= total_precision / 2
    shifting = np.flatnonzero(moves.m)  # the cells that move μ
    shifts = moves.of_mean()[:, shifting]
    information[shifting[:, None], shifting] += shifts.T @ total_precision @ shifts
    if not expected:
        with_mean = shifts.T @ mixed
        information[shifting] += with_mean
        information[:, shifting] += with_mean.T
        information -= moves.bending(of_covariance, of_mean)
    return moves.gradient(of_covariance, of_mean), information


def derivatives_of_new_cells(
    stack: Stack, moves: CellDerivatives, is_new: Array
) -> tuple[Array, Array, Array]:
    """Some cells' scores, their expected information, and that (new, others) with the others.

    The information between two new cells is left out, so that there can be very many of them.
    """
    p, new, others = len(moves.mean), moves.take(is_new), moves.take(~is_new)
    of_covariance, of_mean, total_precision = np.zeros((p, p)), np.zeros(p), np.zeros((p, p))
    own, shared = np.zeros(len(new.a)), np.zeros((len(new.a), len(others.a)))
    for precisions, counted, squares, totals in _sums_by_pattern(
        stack, moves.mean, moves.covariance
    ):
        of_covariance += (squares - counted).sum(axis=0) / 2
        of_mean += totals.sum(axis=0)
        total_precision += counted.sum(axis=0)
        alone, with_others = new.traces_with(others, precisions, counted)
        own += alone
        shared += with_others
    shifting = np.flatnonzero(new.m)
    shifts = new.take(shifting).of_mean()
    own[shifting] += np.sum(shifts * (total_precision @ shifts), axis=0)
    shared[shifting] += shifts.T @ total_precision @ others.of_mean()
    return new.gradient(of_covariance, of_mean), own, shared
