"""The Student t family in PyMC: `FactorStudentT`, with one ν for all groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg, stats

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.choose import family_of
from fa_pymc.families.normal.pymc_form import NormalPyMCForm
from fa_pymc.families.pymc_form import LikelihoodForm
from fa_pymc.families.reference import RawData, RowDensity
from fa_pymc.families.student.tails import nu_prior
from fa_pymc.graph.likelihood import total_log_likelihood
from fa_pymc.model.build import GroupParameters, observed_as
from fa_pymc.model.distributions import FactorStudentT
from fa_pymc.model.engine import Graph, symbolic_point, table_log_density, with_gradient
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.search import Search
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.scales import scale_share
from fa_pymc.spec.tabulated import Rescaled

TRIED_NU = (2.0, 30.0)  # the range of ν at the random points


@dataclass(frozen=True)
class StudentPyMCForm(LikelihoodForm):
    shared_by_engines = (
        f"{LikelihoodForm.shared_by_engines} Each starts from its own normal-theory fits of "
        "reweighted observations, and they share the rule for those weights."
    )

    def observe(
        self, problem: Problem, rows: list[Array] | None, groups: list[GroupParameters]
    ) -> None:
        """Rows with sampling weights are no random variable, so they enter as a Potential."""
        table, objective, nu = problem.table, problem.objective, _nu(problem)
        columns = "indicator"
        if table.covariates:
            columns = "outcome"
            names = [name for j, name in enumerate(table.names) if j not in table.covariates]
            pm.modelcontext(None).add_coord(columns, names)
        for own, weights, group in zip(rows or objective.rows, objective.row_weights, groups):
            if table.covariates:
                own, group = _given_covariates(list(table.covariates), own, group)
            mean, loadings, uniquenesses, suffix = group
            parameters = {
                "nu": nu,
                "mean": mean,
                "loadings": loadings,
                "uniquenesses": uniquenesses,
            }
            if (weights == 1).all():
                FactorStudentT(**parameters, **observed_as(own, suffix, columns))
            else:
                by_row = pm.logp(FactorStudentT.dist(**parameters), pt.constant(own))
                pm.Potential(f"likelihood{suffix}", pt.sum(weights * by_row))

    def covariate_share(self, problem: Problem) -> Any:
        return scale_share(_nu(problem), pt) if problem.table.covariates else None

    def graph(self, problem: Problem) -> Graph:
        table, data = problem.table, problem.data
        theta = pt.tensor("theta", shape=(table.n_parameters,))
        rows = [(own - data.center) / data.scale for own in problem.objective.rows]
        own = {"nu": 1 / table.values(theta)[-1]} if table.is_free[-1] else {}
        observe = partial(self.observe, problem, rows)
        logp = table_log_density(problem, theta, observe, **own)
        if table.covariates:  # the objective counts them as normal, at their own moments
            for values, weights in zip(rows, problem.objective.row_weights):
                covariance = np.cov(values[:, table.covariates].T, aweights=weights, ddof=0)
                log_det = np.linalg.slogdet(2 * np.pi * np.e * np.atleast_2d(covariance)).logabsdet
                logp -= weights.sum() * log_det / 2
        return Graph(problem, theta, logp)

    def search(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem,
        n_starts: int | None,
        rng: np.random.Generator,
    ) -> Search:
        """The Gaussian fits that give the starts are this engine's own, too."""
        graph, family = self.graph(problem), cast(Any, family_of(data, model))
        found = family.search(data, model, graph.on_graph, n_starts, rng, _on_graph)
        return graph.finish(found)

    def raw_data(self, data: GroupedMoments, rows: list[Array] | None) -> list[RawData]:
        """The t density needs the rows, which these data have kept with any weights."""
        if rows is not None:
            return super().raw_data(data, rows)
        kept = [moments.rows_in_memory() for moments in data.groups.values()]
        return [
            RawData.of(values) if weights is None else RawData(values, weights)
            for values, weights, _ in kept
        ]

    def random_thetas(self, problem: Problem, rng: np.random.Generator) -> list[Array]:
        thetas = super().random_thetas(problem, rng)
        tried = TRIED_NU
        if isinstance(prior := nu_prior(problem.priors), Rescaled):
            tried = tuple((1 / prior.quantiles([0.1, 0.9])).clip(*problem.family_bounds) ** -1)
        for theta in thetas:
            theta[problem.n_structural :] = np.exp(-rng.uniform(*np.log(tried)))
        return thetas

    def row_density(self, problem: Problem, theta: Array) -> RowDensity:
        return partial(_log_density, 1 / problem.table.values(theta)[-1])

    def shown_density(self, fit: Any) -> RowDensity:
        return partial(_log_density, fit.nu)

    def with_rows(self, problem: Problem, raw: list[RawData]) -> Problem:
        rows, weights = tuple(own.rows for own in raw), tuple(own.weights for own in raw)
        objective = replace(problem.objective, rows=rows, row_weights=weights)
        return replace(problem, objective=objective)

    def as_in_prior(self, own: Array) -> Array:
        """θ has 1/ν, and the prior is a density of ν."""
        return 1 / own


def _nu(problem: Problem) -> Any:
    """ν: its fixed value, or the current model's variable, which the first call adds."""
    if not problem.table.is_free[-1]:
        return 1 / problem.table.offset[-1]
    if "nu" in (variables := pm.modelcontext(None).named_vars):
        return variables["nu"]
    return pm.HalfFlat("nu") if problem.priors is None else nu_prior(problem.priors).to_pymc("nu")


def _given_covariates(
    covariates: list[int], rows: Array, group: GroupParameters
) -> tuple[Array, GroupParameters]:
    """The other columns, and their parameters given the covariates, with a mean for each row.

    Covariates have no residuals, so they fix the factors in as many directions.
    """
    outcomes = np.setdiff1d(np.arange(rows.shape[1]), covariates)
    of_covariates, of_outcomes = group.loadings[covariates], group.loadings[outcomes]
    slopes = pt.linalg.solve(of_covariates @ of_covariates.T, of_covariates @ of_outcomes.T)
    return rows[:, outcomes], group._replace(
        mean=group.mean[outcomes] + (rows[:, covariates] - group.mean[covariates]) @ slopes,
        loadings=of_outcomes - slopes.T @ of_covariates,
        uniquenesses=group.uniquenesses[outcomes],
    )


def _on_graph(problem: Problem) -> Problem:
    """A Gaussian problem on PyTensor's gradient. It gives only starts, so it needs no find_MAP."""
    if not problem.can_rotate:
        return NormalPyMCForm().graph(problem).on_graph
    [stack] = problem.stacks
    types = tuple(pt.TensorType(part.dtype.name, part.shape) for part in stack)
    of_stack = _exploratory_likelihood(problem.data.n_variables, problem.n_factors, types)
    return replace(problem, density=lambda _, theta: of_stack(theta, *stack))


@lru_cache(maxsize=1)  # a search asks again each time that it reweights the rows
def _exploratory_likelihood(p: int, k: int, stack_types: tuple[Any, ...]) -> Callable:
    """The normal ℓ and its gradient, as a function of a raveled `Point` and a stack's arrays."""
    theta, (loadings, uniquenesses, mean) = symbolic_point(p, k)
    stack = [kind() for kind in stack_types]
    return with_gradient(theta, total_log_likelihood(stack, mean, loadings, uniquenesses), *stack)


def _log_density(nu: float, rows: Array, mean: Array, lower: Array) -> Array:
    """`scipy.stats.multivariate_t` is given whitened rows, since it would judge Σ's rank."""
    whitened = linalg.solve_triangular(lower, (rows - mean).T, lower=True).T
    spherical = stats.multivariate_t(shape=np.eye(len(mean)), df=nu)
    return spherical.logpdf(whitened) - np.log(lower.diagonal()).sum()
