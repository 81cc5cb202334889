"""What a solver maximises: a family's objective, times any prior, over a table's parameters θ."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.data.tolerances import STATIONARY
from fa_pymc.display import listing
from fa_pymc.optimize.blocks import Matrix, as_dense, largest_block, owners_of
from fa_pymc.optimize.boundary import Boundary
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.table import ParameterTable


class Objective(ABC):
    """The data's part of a problem: a log-likelihood, or what a family has in its place.

    Attributes
    ----------
    data : Standardized
        All the groups together. Its centre and scale are those of every group.
    name : str
        What messages call it.
    is_conditional : bool
        Whether it leaves out the covariates' own distribution.
    bounds : (float, float)
        The range of the family's own parameters, as the working table has them.
    """

    data: Standardized
    name: ClassVar[str] = "log-likelihood"
    is_conditional: ClassVar[bool] = False
    bounds: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    @property
    @abstractmethod
    def stacks(self) -> tuple[Stack, ...]:
        """Each group's stand-in rows, from which starting values are taken."""

    @abstractmethod
    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        """The objective on the standardised scale, and its gradient (q,)."""

    @abstractmethod
    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Matrix:
        """Minus the Hessian (q, q), or its expectation. With many groups it is sparse."""

    @abstractmethod
    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        """The steps (q,) over which one observation's part of the objective bends by about 1."""

    def prior(self, priors: Priors) -> Any:
        """The prior of the family's own parameters, if it has any; its `support` bounds them."""
        return None

    def constraint_normals(self, table: ParameterTable, theta: Array) -> Matrix:
        """The gradients (m, q) of whatever the objective holds constant."""
        return np.empty((0, len(theta)))

    def family_start(self, table: ParameterTable, structural: Array, has_prior: bool) -> Array:
        """Starting values for the family's own parameters, given the others."""
        return np.empty(0)

    @property
    def log_jacobian(self) -> float:
        """What the objective gains on returning to the data's units."""
        return self.data.log_jacobian


@dataclass(frozen=True, eq=False)
class Solution:
    """Where a solver ended. `point` is the first group's at `theta`.

    `objective` is −2/n times the log-likelihood plus log prior, without the 2π term: for maximum
    likelihood on complete rows, F. `stationarity` is the largest scaled score.
    """

    theta: Array
    point: Point
    objective: float
    stationarity: float

    @classmethod
    def at(cls, point: Point, objective: float, stationarity: float) -> "Solution":
        """The solution of an exploratory model, whose θ is its point."""
        return cls(point.ravel(), point, objective, stationarity)

    @property
    def converged(self) -> bool:
        return bool(self.stationarity < STATIONARY)


@dataclass(frozen=True, eq=False)
class Problem[O: Objective]:
    """An objective and any priors, as a function of the θ of `scaling.working`.

    Attributes
    ----------
    floor : float
        The least that a variance may be.
    can_rotate : bool
        Whether rotating the factors changes neither the model nor its priors. θ then begins with
        the entries of a `Point`.
    density : function of the problem and θ, optional
        It takes the place of `log_density`, so that the solvers can climb another implementation.
    """

    objective: O
    scaling: Scaling
    floor: float = 1e-6
    priors: Priors | None = None
    can_rotate: bool = False
    density: Callable[[Any, Array], tuple[float, Array]] | None = None

    @property
    def data(self) -> Standardized:
        return self.objective.data

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.objective.stacks

    @property
    def table(self) -> ParameterTable:
        """The working table, whose parameters θ is."""
        return self.scaling.working

    @property
    def n_factors(self) -> int:
        return self.table.n_factors

    @property
    def n_structural(self) -> int:
        """The number of parameters that make μ and Σ. The family's own follow them in θ."""
        return self.table.structure.n_parameters

    @cached_property
    def owners(self) -> Array:
        return owners_of(self.table)

    @cached_property
    def largest_block(self) -> int:
        """The most parameters that `curvature` joins. A prior may join those of all the groups."""
        return self.table.n_parameters if self.priors is not None else largest_block(self.owners)

    @cached_property
    def boundary(self) -> Boundary:
        support = None if self.prior is None else self.prior.support
        return Boundary.of(self.table, self.floor, support, self.family_bounds)

    @property
    def family_bounds(self) -> tuple[float, float]:
        return self.objective.bounds if self.family_prior is None else self.family_prior.support

    @cached_property
    def family_prior(self) -> Any:
        return None if self.priors is None else self.objective.prior(self.priors)

    @cached_property
    def prior(self) -> TablePrior | None:
        """The prior of the parameters that make μ and Σ."""
        if self.priors is None:
            return None
        if dependent := [*map(self.table.describe, np.flatnonzero(self.table.is_dependent))]:
            raise ValueError(
                f"Priors, and so a posterior, are not offered where == gives {listing(dependent)} "
                "from other parameters. Each prior is stated for one parameter, so the result "
                "would depend on which parameter is left without a prior. Fit by maximum "
                "likelihood, with bootstrap intervals. Or drop the constraint, and define the "
                "difference between its two sides with := to see the posterior of that."
            )
        return TablePrior.of(self.table, self.priors)

    def for_mode(self) -> Self:
        """The problem with the priors that a MAP fit uses; see `Priors.for_mode`."""
        return self if self.priors is None else replace(self, priors=self.priors.for_mode())

    def for_center(self) -> Self:
        return self if self.priors is None else replace(self, priors=self.priors.for_center())

    def point_at(self, theta: Array) -> Point:
        """The `Point` of a problem that `can_rotate`, without going through its table."""
        return Point.of_vector(theta, self.data.n_variables, self.n_factors)

    def completed(self, structural: Array) -> Array:
        """The θ that has these values, and starting values for the family's own parameters."""
        own = self.objective.family_start(self.table, structural, self.priors is not None)
        return np.append(structural, own.clip(*self.family_bounds))

    def start_at(self, structural_values: Array) -> Array:
        """A θ to start from, for the cells that make μ and Σ as the stated table has them."""
        boundary, size = self.boundary, self.n_structural
        theta = self.scaling.structure.theta_of(structural_values)
        return self.completed(theta.clip(boundary.lower[:size], boundary.upper[:size]))

    def value_and_gradient(self, theta: Array) -> tuple[float, Array]:
        return self.objective.value_and_gradient(self.table, theta)

    def information(self, theta: Array, expected: bool = False) -> Array:
        return as_dense(self.objective.information(self.table, theta, expected))

    def natural_units(self, theta: Array) -> Array:
        return self.objective.natural_units(self.table, theta)

    def log_density(self, theta: Array) -> tuple[float, Array]:
        """The objective plus any log prior, and the gradient."""
        if self.density is not None:
            return self.density(self, theta)
        value, gradient = self.value_and_gradient(theta)
        if self.prior is None:
            return value, gradient
        of_prior, prior_gradient = self.log_prior(theta)
        return value + of_prior, gradient + prior_gradient

    def log_prior(self, theta: Array) -> tuple[float, Array]:
        assert self.prior is not None
        value, gradient = self.prior.log_density(theta)
        if (of_family := self.family_prior) is not None and len(theta) > self.n_structural:
            own = theta[self.n_structural :]
            value += float(of_family.log_density(own))
            gradient[self.n_structural :] = of_family.gradient(own)
        return value, gradient

    def curvature(self, theta: Array) -> Matrix:
        """Minus the Hessian of `log_density`."""
        if self.prior is None:
            return self.objective.information(self.table, theta)
        curvature, size = self.information(theta) + self.prior.curvature(theta), self.n_structural
        if (of_family := self.family_prior) is not None and len(theta) > size:
            curvature[size:, size:] += of_family.curvature(theta[size:])
        return curvature

    def variances_on_floor(self, theta: Array) -> Array:
        """True (groups, p + k) for the variables whose own free variance lies on the floor."""
        table = self.table
        cells = np.flatnonzero(table.cells.is_variance & table.is_free & ~table.is_dependent)
        cells = cells[self.boundary.on_floor(theta)[table.index[cells]]]
        if self.prior is not None:  # the prior's own lower end is no floor
            cells = cells[self.prior.support[0][table.index[cells]] < self.floor]
        found = np.zeros((len(table.groups), table.n_variables + table.n_factors), dtype=bool)
        found[table.cells.group[cells], table.cells.row[cells]] = True
        for edge in self.boundary.edges(theta):
            if len(edge.variables) == 1:
                found[edge.block.group, edge.variables] = True
        return found

    def stationarity(self, theta: Array, gradient: Array) -> float:
        """The largest entry of the projected gradient, per observation and in natural units."""
        units = self.natural_units(theta)
        score = self.boundary.projected_gradient(theta, gradient, units) * units / self.data.n_obs
        return float(np.abs(score).max(initial=0))

    def assess(self, theta: Array) -> Solution:
        """The solution that θ would be."""
        value, gradient = self.log_density(theta)
        return Solution(
            theta=theta,
            point=self.point_at(theta) if self.can_rotate else self.table.points(theta).take(0),
            objective=to_objective(value, self.data),
            stationarity=self.stationarity(theta, gradient),
        )


def to_objective(log_density: float, data: Standardized) -> float:
    """A log density as a `Solution.objective`."""
    return float(-2 * log_density - data.counts.sum() * np.log(2 * np.pi)) / data.n_obs


def from_objective(objective: float, data: Standardized) -> float:
    """The inverse of `to_objective`."""
    return -0.5 * float(objective * data.n_obs + data.counts.sum() * np.log(2 * np.pi))
