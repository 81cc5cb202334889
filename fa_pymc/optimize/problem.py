"""What to maximise over a table's parameters."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.optimize.boundary import Boundary
from fa_pymc.optimize.derivatives import CellDerivatives, gaussian_derivatives
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.optimize.solution import Solution, to_objective
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import ParameterTable


@dataclass(frozen=True, eq=False)
class ConstrainedSolution(Solution):
    """Where a solver ended, as θ. `point` is the first group's."""

    theta: Array


@dataclass(frozen=True, eq=False)
class ConstrainedProblem:
    """The Gaussian likelihood of each group's `stacks`, times any prior, as a function of θ.

    `data` is all the groups together, and its centre and scale are those of every stack. The
    solvers ask only for `log_likelihood` and `information`, so another objective replaces those.
    """

    data: Standardized
    stacks: tuple[Stack, ...]
    scaling: Scaling
    floor: float = 1e-6
    priors: Priors | None = None

    @property
    def table(self) -> ParameterTable:
        """The working table, whose parameters θ is."""
        return self.scaling.working

    @property
    def n_factors(self) -> int:
        return self.table.n_factors

    @cached_property
    def boundary(self) -> Boundary:
        boundary = Boundary.of(self.table, self.floor)
        return boundary if self.prior is None else boundary.within(self.prior.support)

    @cached_property
    def prior(self) -> TablePrior | None:
        return None if self.priors is None else TablePrior.of(self.table, self.priors)

    def for_mode(self) -> "ConstrainedProblem":
        return self if self.priors is None else replace(self, priors=self.priors.for_mode())

    def for_center(self) -> "ConstrainedProblem":
        return self if self.priors is None else replace(self, priors=self.priors.for_center())

    def log_likelihood(self, theta: Array) -> tuple[float, Array]:
        """ℓ on the standardised scale, and its gradient."""
        matrices, total, gradients = self.table.matrices(theta), 0.0, []
        for group, stack in enumerate(self.stacks):
            reduction = Reduction.of(matrices.take(group), self.table.correlated)
            value, gradient = evaluate(stack, reduction.point)
            total += value
            gradients.append(reduction.pullback(gradient))
        return total, self.table.pullback(gradients)

    def information(self, theta: Array, expected: bool = False) -> Array:
        """Minus the Hessian of ℓ, or its expectation."""
        total = np.zeros((len(theta), len(theta)))
        for stack, (moves, jacobian) in zip(self.stacks, self.derivatives(theta)):
            total += jacobian.T @ gaussian_derivatives(stack, moves, expected)[1] @ jacobian
        return total

    def derivatives(self, theta: Array) -> list[tuple[CellDerivatives, Array]]:
        """For each group, how its free cells move μ and Σ, and their Jacobian in θ (cells, q)."""
        table, matrices = self.table, self.table.matrices(theta)
        return [
            (CellDerivatives.at(matrices.take(group), table.correlated, cells), jacobian)
            for group, (cells, jacobian) in enumerate(table.free_cells)
        ]

    def log_density(self, theta: Array) -> tuple[float, Array]:
        """`log_likelihood`, plus the log prior if there is one."""
        value, gradient = self.log_likelihood(theta)
        if self.prior is None:
            return value, gradient
        of_prior, prior_gradient = self.prior.log_density(theta)
        return value + of_prior, gradient + prior_gradient

    def curvature(self, theta: Array) -> Array:
        """Minus the Hessian of `log_density`."""
        if self.prior is None:
            return self.information(theta)
        return self.information(theta) + self.prior.curvature(theta)

    def natural_units(self, theta: Array) -> Array:
        """Steps (q,) over which one row's log-likelihood bends by about 1.

        They follow each variable's spread given the others. A factor's spread is about 1.
        """
        table, points = self.table, self.table.points(theta)
        spreads = np.ones((len(self.stacks), table.n_variables + table.n_factors))
        for number, spread in enumerate(spreads):
            spread[: table.n_variables] = points.take(number).precisions() ** -0.5
        op, group, row, column = table.cells
        units = spreads[group, row] * np.where(op == COVARIANCE, spreads[group, column], 1)
        units *= np.where(table.cells.is_variance, np.sqrt(2), 1)
        return table.sum_by_parameter(table.coefficient / units**2) ** -0.5

    def stationarity(self, theta: Array, gradient: Array) -> float:
        """The largest score per row in natural units, apart from what the boundary resists."""
        units = self.natural_units(theta)
        score = self.boundary.unresisted(theta, gradient, units) * units / self.data.n_obs
        return float(np.abs(score).max(initial=0))

    def variances_on_floor(self, theta: Array) -> Array:
        """True (groups, p + k) for the variables whose own free variance lies on the floor."""
        table = self.table
        cells = np.flatnonzero(table.cells.is_variance & table.is_free)
        cells = cells[self.boundary.on_floor(theta)[table.index[cells]]]
        if self.prior is not None:  # the prior's own lower end is no floor
            cells = cells[self.prior.support[0][table.index[cells]] < self.floor]
        found = np.zeros((len(table.groups), table.n_variables + table.n_factors), dtype=bool)
        found[table.cells.group[cells], table.cells.row[cells]] = True
        for edge in self.boundary.edges(theta):
            if len(edge.variables) == 1:
                found[edge.block.group, edge.variables] = True
        return found

    def assess(self, theta: Array) -> ConstrainedSolution:
        value, gradient = self.log_density(theta)
        first_group: Point = self.table.points(theta).take(0)
        return ConstrainedSolution(
            point=first_group,
            objective=to_objective(value, self.data),
            stationarity=self.stationarity(theta, gradient),
            theta=theta,
        )
