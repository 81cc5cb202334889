"""The part of a family that states its model in PyMC and PyTensor, and tells `verify` its truth.

`build_model`, the PyMC engine and `verify` are written once, against `PyMCForm`. A family that has
a likelihood extends `LikelihoodForm`, and need only say how its observations enter.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pymc as pm

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.families.choose import family_of
from fa_pymc.families.reference import (
    N_POINTS,
    Errors,
    RawData,
    ReferenceValue,
    RowDensity,
    five_point,
    random_point,
    worst,
)
from fa_pymc.gaussian.objective import with_stacks
from fa_pymc.model.build import THETA, GroupParameters, constrained_model, exploratory_model
from fa_pymc.model.engine import Graph
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.search import Search
from fa_pymc.optimize.solve import starts
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.tabulated import bounded

JITTER = 0.3  # of the points that are tried, in natural units or the sampler's standard deviations
PART_ROWS = 10  # of each group, if its patterns of missing values are too many for a dense Σ
# A difference of two values is good to about 1e-15 of them over the step. So that this stays below
# the tolerance, a gradient counts as being at least this share of the value.
LEAST_SLOPE = 1e-5
MOST_COORDINATES = 600  # with more, the sampler's Jacobian is too large to take by differences


class Case(NamedTuple):
    """What `verify` was given. `raw` has each group's data for the dense formulas."""

    data: GroupedMoments
    model: FactorModel
    raw: list[RawData]


class PyMCForm(ABC):
    """A family's PyMC model, its objective as a graph, and the checks of both.

    Attributes
    ----------
    reference_name : str
        What messages call the `reference_value`.
    shared_by_engines : str
        A sentence on what the two engines have in common, and so cannot check in each other.
    """

    reference_name: ClassVar[str]
    shared_by_engines: ClassVar[str] = (
        "The two engines search independently. They share the data as read, the model's parameter "
        "table, and the rules for starting values, step sizes and convergence."
    )

    @abstractmethod
    def model(
        self, data: GroupedMoments, model: FactorModel, problem: Problem, rows: list[Array] | None
    ) -> Any:
        """The `pm.Model` of a posterior's problem. `rows` are each group's, if they were given."""

    # The PyMC engine.

    @abstractmethod
    def graph(self, problem: Problem) -> Graph:
        """The problem's log density as a graph in θ."""

    def search(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem,
        n_starts: int | None,
        rng: np.random.Generator,
    ) -> Search:
        """The family's search on PyTensor's gradient, with `pm.find_MAP` climbing to the best."""
        graph = self.graph(problem)
        found = family_of(data, model).search(data, model, graph.on_graph, n_starts, rng)
        return graph.finish(found)

    # What `verify` asks.

    def raw_data(self, data: GroupedMoments, rows: list[Array] | None) -> list[RawData]:
        """Each group's rows if they were given, and else its moments as they were given."""
        if rows is None:
            return [RawData.of(moments.rows, moments.blocks) for moments in data.groups.values()]
        return [RawData.of(own) for own in rows]

    def problem_to_check(self, problem: Problem, rng: np.random.Generator) -> Problem:
        """A fit's problem, with every term of its objective in play."""
        return problem

    def affordable_part(
        self, problem: Problem, raw: list[RawData]
    ) -> tuple[Problem, list[RawData]]:
        """The problem itself, or the same model for as much data as `reference_value` can take."""
        return problem, raw

    def random_thetas(self, problem: Problem, rng: np.random.Generator) -> list[Array]:
        """Proper points away from any optimum, each moved at random by as much as is safe."""
        boundary, found = problem.boundary, []
        origins = _random_points(problem, rng) if problem.can_rotate else starts(problem, rng)
        for origin in islice(origins, N_POINTS):
            move = JITTER * problem.natural_units(origin) * rng.standard_normal(len(origin))
            move = np.where(np.isfinite(boundary.lower), np.abs(move), move)
            move = np.minimum(move, (boundary.upper - origin) / 2)
            while move.any() and not boundary.contains(origin + 2 * move):
                move /= 2
            found.append(origin + move)
        return found

    @abstractmethod
    def reference_value(self, problem: Problem, raw: list[RawData], theta: Array) -> ReferenceValue:
        """The problem's `log_density` by a slow and obvious route, which shares no other's code."""

    @abstractmethod
    def check_fits(self, case: Case, fits: list[Any], rng: np.random.Generator) -> Errors:
        """The checks that only this family has, given each engine's `Fit`."""

    @abstractmethod
    def check_sampler(self, case: Case, problem: Problem, rng: np.random.Generator) -> Errors:
        """The checks of what `sample` would run, for a posterior's problem."""


def _random_points(problem: Problem, rng: np.random.Generator) -> Iterator[Array]:
    """Random θ of a problem that can rotate, within the bounds of its uniquenesses."""
    while True:
        point = random_point(problem.data.n_variables, problem.n_factors, rng)
        if problem.priors is not None:
            t = np.log(point.uniquenesses)
            point = point._replace(uniquenesses=bounded(t, *problem.priors.of_uniquenesses.support))
        point = point._replace(uniquenesses=point.uniquenesses.clip(problem.floor))
        yield problem.completed(point.ravel())


class LikelihoodForm(PyMCForm):
    """The form of a family whose objective is a log-likelihood, and whose sampler is NUTS."""

    reference_name = "dense density"

    @abstractmethod
    def observe(
        self, problem: Problem, rows: list[Array] | None, groups: list[GroupParameters]
    ) -> None:
        """Add the observations, and the family's own parameters, to the current PyMC model."""

    @abstractmethod
    def row_density(self, problem: Problem, theta: Array) -> RowDensity:
        """The `scipy.stats` density of complete rows, given the family's own parameters in θ."""

    @abstractmethod
    def with_rows(self, problem: Problem, raw: list[RawData]) -> Problem:
        """The same problem for other rows, on the same standardised scale."""

    def shown_density(self, fit: Any) -> RowDensity:
        """`row_density`, given the family's own parameters as a `Fit` shows them."""
        return self.row_density(fit.problem, fit.theta)

    def as_in_prior(self, own: Array) -> Array:
        """The family's own entries of θ, as the quantities whose density its prior is."""
        return own

    def model(
        self, data: GroupedMoments, model: FactorModel, problem: Problem, rows: list[Array] | None
    ) -> Any:
        observe = partial(self.observe, problem, rows)
        gaussian = with_stacks(problem, problem.stacks)
        if problem.can_rotate:
            return exploratory_model(gaussian, observe, rotation_free=True)
        is_plain_pattern = not model.is_text and model.group is None
        share = partial(self.covariate_share, problem)
        built, free = constrained_model(gaussian, observe, is_plain_pattern, share)
        with built:
            pm.Deterministic(THETA, free.theta)
        return built

    def covariate_share(self, problem: Problem) -> Any:
        """What puts the covariates' variances on the scale of Σ, if they are not on it."""
        return None

    def affordable_part(
        self, problem: Problem, raw: list[RawData]
    ) -> tuple[Problem, list[RawData]]:
        if all(own.is_affordable for own in raw):
            return problem, raw
        parts = [own.part(PART_ROWS, problem.data.n_variables) for own in raw]
        return self.with_rows(problem, parts), parts

    def reference_value(self, problem: Problem, raw: list[RawData], theta: Array) -> ReferenceValue:
        """ℓ plus the log prior on the standardised scale, from μ = ν + Λα and Σ = ΛΦΛᵀ + Θ."""
        table, center, scale = problem.table, problem.data.center, problem.data.scale
        matrices, density, parts = table.matrices(theta), self.row_density(problem, theta), []
        for group, own in enumerate(raw):
            mean = center + scale * matrices.take(group).mean()
            covariance = matrices.take(group).covariance(table.correlated) * np.outer(scale, scale)
            in_units = own.log_likelihood(mean, covariance, density, table.covariates)
            parts.append(in_units.plus(own.counts @ np.log(scale)))
        total = ReferenceValue.total(parts)
        return total if problem.priors is None else total.plus(problem.log_prior(theta)[0])

    def check_fits(self, case: Case, fits: list[Any], rng: np.random.Generator) -> Errors:
        """Each fit's log-likelihood, against that of the μ and Σ that it shows its user."""
        if not all(own.is_affordable for own in case.raw):
            return Errors()
        errors = []
        for fit in fits:
            density = self.shown_density(fit)
            given, parts = list(fit.stated.covariates), []
            for view, own in zip(list(fit.groups.values()) or [fit], case.raw):
                mean, covariance = view.mean.to_numpy(), view.covariance.to_numpy()
                parts.append(own.log_likelihood(mean, covariance, density, fit.stated.covariates))
                if given:  # the likelihood that is shown is conditional on the covariates
                    theirs = mean[given], covariance[np.ix_(given, given)]
                    parts[-1] = parts[-1].plus(-own.of_columns(given).log_likelihood(*theirs).value)
            errors.append(ReferenceValue.total(parts).error_of(fit.log_likelihood))
        return Errors(values={"the reported fits": worst(errors)})

    def check_sampler(self, case: Case, problem: Problem, rng: np.random.Generator) -> Errors:
        """The density that NUTS is given must be the reference value plus a log Jacobian.

        There is no second formula for its gradient or that Jacobian, so differences stand in.
        """
        problem, raw = self.affordable_part(problem, case.raw)
        center = self.random_thetas(problem, rng)[0]
        density = family_of(case.data, case.model).sampler.density_at(problem, center)
        problem = _with_least_variances(problem)

        def expected(z: Array) -> ReferenceValue:
            at = density.evaluate(z)
            return self.reference_value(problem, raw, at.theta).plus(at.log_jacobian)

        points = JITTER * rng.standard_normal((N_POINTS, density.size))
        value_error = worst([expected(z).error_of(density.evaluate(z).value) for z in points])
        differences = {"gradient": worst([_slope_error(density, expected, z, rng) for z in points])}
        if density.size <= MOST_COORDINATES:
            constants = [
                density.evaluate(z).log_jacobian - self._log_volume(problem, density, z)
                for z in points
            ]
            differences["Jacobian"] = worst([np.ptp(constants)])
        return Errors(values={"the sampler": value_error}, differences=differences)

    def _log_volume(self, problem: Problem, density: Any, z: Array) -> float:
        """The log Jacobian, up to a constant, from z to the quantities that have the priors."""
        prior, table, size = problem.prior, problem.table.structure, problem.n_structural
        assert prior is not None
        covariances = np.flatnonzero(table.cells.is_covariance[table.first_cells])

        def after_steps(step: float) -> Array:
            thetas = density.thetas(z + step * np.eye(len(z)))
            structural, own = np.hsplit(thetas, [size])
            u = prior.exchangeable.from_theta(thetas)[:, :size].copy()
            u[:, covariances] /= prior.correlation_units(table.values(structural), covariances)
            return np.hstack([u, self.as_in_prior(own)])

        moves = list(five_point(after_steps))
        if problem.can_rotate:  # the rotations, Λ → Λ(I + A) for a skew A, span what z leaves out
            loadings = problem.point_at(density.thetas(z)).loadings
            for a, b in combinations(range(problem.n_factors), 2):
                rotated = np.zeros_like(loadings)
                rotated[:, a], rotated[:, b] = loadings[:, b], -loadings[:, a]
                moves.append(np.pad(rotated.ravel(), (0, len(moves[0]) - rotated.size)))
        return float(np.linalg.slogdet(moves).logabsdet)


def _with_least_variances(problem: Problem) -> Problem:
    """The problem as the sampler takes it, with a small variance for one that is fixed at 0."""
    table = problem.table
    is_fixed_variance = table.cells.is_variance & ~table.is_free
    offset = np.where(is_fixed_variance, table.offset.clip(LEAST_VARIANCE), table.offset)
    return replace(problem, scaling=replace(problem.scaling, working=replace(table, offset=offset)))


def _slope_error(
    density: Any, expected: Callable[[Array], ReferenceValue], z: Array, rng: np.random.Generator
) -> float:
    """The error of a sampler's gradient along a random direction, relative to its length.

    The differences are of the `expected` value. Where a uniqueness is fixed at zero the sampler's
    own loses a few digits, which do NUTS no harm but would swamp a difference.
    """
    direction = rng.standard_normal(len(z))
    direction /= np.linalg.norm(direction)
    at, slope = density.evaluate(z), five_point(lambda step: expected(z + step * direction).value)
    size = max(float(np.linalg.norm(at.gradient)), LEAST_SLOPE * abs(at.value))
    return float(abs(at.gradient @ direction - slope) / size)
