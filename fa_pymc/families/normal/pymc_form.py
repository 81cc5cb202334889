"""The normal family in PyMC: `FactorNormal` for rows, and a Potential for moments."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import on_scale_of
from fa_pymc.data.standardized import regroup, standardize
from fa_pymc.families.pymc_form import Case, LikelihoodForm
from fa_pymc.families.reference import (
    N_POINTS,
    AnalyticScore,
    Errors,
    RawData,
    RowDensity,
    ValueAndGradient,
    normal_log_density,
    point_units,
    random_point,
    worst,
)
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.gaussian.objective import exploratory_problem, with_stacks
from fa_pymc.gaussian.rows import stack_of_rows
from fa_pymc.graph.likelihood import log_likelihood_in_units
from fa_pymc.model.build import GroupParameters, exploratory_model, observed_as
from fa_pymc.model.distributions import FactorNormal
from fa_pymc.model.engine import (
    ExploratoryGraph,
    Graph,
    log_density_at,
    symbolic_point,
    table_log_density,
    with_gradient,
    without_units,
)
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS
from fa_pymc.spec.tabulated import log_jacobian, unbounded

# The part of the data on which an exploratory model is checked, if a dense Σ is too large.
EXPLORATORY_ROWS, EXPLORATORY_COLUMNS = 300, 200
# FactorNormal is checked on a table of at most this size, which takes the same code as any larger.
N_ROWS, N_COLUMNS = 100, 50
N_INCOMPLETE = 3  # rows that lose a value, so that their density is checked too


@dataclass(frozen=True)
class NormalPyMCForm(LikelihoodForm):
    def observe(
        self, problem: Problem, rows: list[Array] | None, groups: list[GroupParameters]
    ) -> None:
        for number, (mean, loadings, uniquenesses, suffix) in enumerate(groups):
            if rows is None:
                total = _from_moments(problem, number, mean, loadings, uniquenesses)
                pm.Potential(f"likelihood{suffix}", total)
            else:
                options = observed_as(rows[number], suffix)
                FactorNormal(mean=mean, loadings=loadings, uniquenesses=uniquenesses, **options)

    def graph(self, problem: Problem) -> Graph:
        if problem.can_rotate:
            return ExploratoryGraph(problem, *self._exploratory_logp(problem, transformed=False))
        theta = pt.tensor("theta", shape=(problem.table.n_parameters,))
        observe = partial(self.observe, without_units(problem), None)
        return Graph(problem, theta, table_log_density(problem, theta, observe))

    def row_density(self, problem: Problem, theta: Array) -> RowDensity:
        return normal_log_density

    def with_rows(self, problem: Problem, raw: list[RawData]) -> Problem:
        owns = [standardize(*regroup(own.blocks, own.rows)) for own in raw]
        stacks = tuple(on_scale_of(problem.data, own, own.stack) for own in owns)
        return with_stacks(problem, stacks)

    def affordable_part(
        self, problem: Problem, raw: list[RawData]
    ) -> tuple[Problem, list[RawData]]:
        """An exploratory model can do without some of its variables, too."""
        if not problem.can_rotate or raw[0].is_affordable:
            return super().affordable_part(problem, raw)
        part = raw[0].part(EXPLORATORY_ROWS, EXPLORATORY_COLUMNS)
        data = standardize(*regroup(part.blocks, part.rows))
        n_factors = min(problem.n_factors, data.n_variables)
        priors = problem.priors and problem.priors.for_first(data.n_variables, n_factors)
        return exploratory_problem(data, n_factors, problem.floor, priors), [part]

    def check_fits(self, case: Case, fits: list[Any], rng: np.random.Generator) -> Errors:
        """The reported fits, the logp that PyMC's samplers see, and `FactorNormal`."""
        problem, errors = fits[0].problem, super().check_fits(case, fits, rng)
        if problem.can_rotate:
            density, away = self._transformed_density(problem), self.random_thetas(problem, rng)
            found = AnalyticScore.of(problem).errors_of(density, away)
            errors |= Errors(gradients={"transformed": found})
        return errors | _check_factor_normal(problem, case.raw[0], rng)

    def _exploratory_logp(self, problem: Problem, transformed: bool) -> tuple[Tensor, Tensor]:
        """A vector of Λ, ψ and μ, or of their `transformed` values; and the model's logp there."""
        unitless = without_units(problem)
        model = exploratory_model(unitless, partial(self.observe, unitless, None))
        theta, point = symbolic_point(problem.data.n_variables, problem.n_factors)
        values = {f"{name}_std": part for name, part in point._asdict().items()}
        return theta, log_density_at(model, values, transformed)

    def _transformed_density(self, problem: Problem) -> ValueAndGradient:
        """The log density in θ, by way of the logp in t = log ψ, which has the Jacobian added.

        Under a prior with bounds, t is ψ's logit between them.
        """
        in_t = with_gradient(*self._exploratory_logp(problem, transformed=True))
        lower, upper = map(np.asarray, (problem.priors or DEFAULT_PRIORS).of_uniquenesses.support)

        def density(theta: Array) -> tuple[float, Array]:
            point = problem.point_at(theta)
            t = unbounded(point.uniquenesses, lower, upper)
            value, gradient = in_t(point._replace(uniquenesses=t).ravel())
            below, above = 1 / (point.uniquenesses - lower), 1 / (upper - point.uniquenesses)
            slopes = point.unravel(gradient)
            of_psi = slopes.uniquenesses * (below + above) - (below - above)
            value -= log_jacobian(t, lower, upper).sum()
            return value, slopes._replace(uniquenesses=of_psi).ravel()

        return density


def _from_moments(
    problem: Problem, group: int, mean: Tensor, loadings: Tensor, uniquenesses: Tensor
) -> Tensor:
    """A group's log-likelihood, for parameters in the data's units."""

    def as_shared(part: Array) -> Tensor:
        """Large constants would defeat the compiler's cache."""
        return pytensor.shared(part, shape=part.shape)

    stack, data, parameters = problem.stacks[group], problem.data, (mean, loadings, uniquenesses)
    return log_likelihood_in_units(stack, data.center, data.scale, parameters, as_shared)


def _check_factor_normal(problem: Problem, raw: RawData, rng: np.random.Generator) -> Errors:
    """Both of `FactorNormal`'s routes, on some of the rows once standardised.

    A fixed table is reduced to its moments. One that is held as `pm.Data` holds it is evaluated
    row by row. Data that came as moments have no rows, so random ones stand in.
    """
    rows, data = raw.part(N_ROWS, N_COLUMNS).rows, problem.data
    p = rows.shape[1]
    rows = (rows - data.center[:p]) / data.scale[:p]
    if raw.blocks:
        rows = rng.standard_normal((N_ROWS, p))
    incomplete = rows[:N_INCOMPLETE].copy()
    incomplete[np.arange(len(incomplete)), rng.integers(p, size=len(incomplete))] = np.nan
    incomplete = np.vstack([rows, incomplete[~np.isnan(incomplete).all(axis=1)]])

    points = [random_point(p, min(max(problem.n_factors, 1), p), rng) for _ in range(N_POINTS)]
    by_moments = _check_rows("FactorNormal", rows, pt.constant(rows), points)
    return by_moments | _check_rows(
        "FactorNormal by row", incomplete, pytensor.shared(incomplete), points
    )


def _check_rows(name: str, rows: Array, value: Tensor, points: list[Point]) -> Errors:
    """`FactorNormal`'s density of `rows` as this tensor, differentiated as PyMC's samplers do."""
    layout = points[0]
    theta, (loadings, uniquenesses, mean) = symbolic_point(*layout.loadings.shape)
    logp = pm.logp(FactorNormal.dist(mean, loadings, uniquenesses), value).sum()
    density = with_gradient(theta, rewrite_pregrad(logp))

    stack = stack_of_rows(rows)
    score = AnalyticScore(
        score=lambda vector: evaluate(stack, layout.unravel(vector))[1].ravel(),
        kinds=np.repeat(Point._fields, [part.size for part in layout]),
        units=lambda vector: point_units(layout.unravel(vector)),
        n_obs=len(rows),
    )
    value_errors = []
    for point in points:
        covariance = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
        expected = RawData.of(rows).log_likelihood(point.mean, covariance)
        value_errors.append(expected.error_of(density(point.ravel())[0]))
    return Errors(
        values={name: worst(value_errors)},
        gradients={name: score.errors_of(density, [point.ravel() for point in points])},
    )
