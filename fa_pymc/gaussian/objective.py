"""The Gaussian log-likelihood as a function of a table's θ, with its first two derivatives."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.gaussian.information import natural_units, table_information
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.optimize.problem import Objective, Problem, pose_table
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import ParameterTable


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
        return table_information(self.stacks, table, theta, expected)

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
    """The same for a table whose θ is a `Point`, whose gradient then needs no table."""

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        value, gradient = evaluate(self.stacks[0], _point(table, theta))
        return value, gradient.ravel()

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        return natural_units(_point(table, theta))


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
