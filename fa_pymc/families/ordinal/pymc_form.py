"""The ordinal family in PyMC: its weighted sum of squares as a graph, and the checks of that."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor
from scipy import optimize, stats

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding, Items
from fa_pymc.display import magnitude
from fa_pymc.families.ordinal import solve
from fa_pymc.families.ordinal.correlations import LARGEST
from fa_pymc.families.ordinal.gibbs.model import Responses
from fa_pymc.families.ordinal.implied import own_scale
from fa_pymc.families.ordinal.least_squares import LeastSquares, searched
from fa_pymc.families.ordinal.observed import Sample
from fa_pymc.families.ordinal.pymc_probit import ordinal_model
from fa_pymc.families.ordinal.sampler import OrdinalSampler
from fa_pymc.families.ordinal.sampler_checks import check_draws
from fa_pymc.families.pymc_form import Case, PyMCForm
from fa_pymc.families.reference import Check, Errors, RawData, ReferenceValue
from fa_pymc.model.engine import Graph
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.search import Search
from fa_pymc.optimize.solve import starts
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import SCALE, THRESHOLD
from fa_pymc.spec.table import ParameterTable

N_PAIRS = 8  # whose correlations are estimated again
CORRELATION_TOLERANCE = 1e-5  # a maximum found from values alone has about half their digits
NO_LIMIT = 9.0  # in standard deviations: as good as infinite


@dataclass(frozen=True)
class OrdinalPyMCForm(PyMCForm):
    """The objective is −nF/2, and its reference value is F written out term by term."""

    coding: Coding

    reference_name = "term-by-term sum"
    shared_by_engines = (
        f"{PyMCForm.shared_by_engines} They fit the same thresholds and correlations, with the "
        "same weights."
    )

    def model(
        self, data: GroupedMoments, model: FactorModel, problem: Problem, rows: list[Array] | None
    ) -> Any:
        assert data.items is not None
        responses = Responses.of(problem.table, model, self.coding)
        return ordinal_model(
            problem, responses, data.items, as_matrix=not model.is_text and model.group is None
        )

    def graph(self, problem: Problem[LeastSquares]) -> Graph:
        """One graph serves each objective that the method of multipliers makes of the first."""
        table, objective = problem.table, problem.objective
        op, group, row, number = table.cells
        multipliers = pytensor.shared(np.zeros(objective.multipliers.shape))
        penalty = pytensor.shared(np.float64(1))

        def follow(objective: LeastSquares) -> None:
            multipliers.set_value(objective.multipliers)
            penalty.set_value(np.float64(objective.penalty))

        theta = pt.tensor("theta", shape=(table.n_parameters,))
        values, total = table.values(theta), 0
        for g, (sample, size) in enumerate(zip(objective.samples, objective.sizes)):
            (mean, covariance), layout = _moments(table, theta, g), sample.layout
            scaled, cut = (np.flatnonzero((op == of) & (group == g)) for of in (SCALE, THRESHOLD))
            units, origins = own_scale(sample, objective.data)
            mean, covariance = _conditioned(table, mean, covariance, origins, pt.linalg.inv)
            units = pt.as_tensor(units)[row[scaled]].set(values[scaled])
            thresholds = pt.as_tensor(sample.by_threshold(sample.observed))
            thresholds = thresholds[row[cut], number[cut]].set(values[cut])
            implied = [
                (pt.outer(units, units) * covariance)[layout.first, layout.second],
                (units * (mean - origins))[layout.variables],
                (units[:, None] * (thresholds - mean[:, None]))[layout.cut, layout.number],
            ]
            residuals = sample.observed - pt.concatenate(implied)
            unit = np.flatnonzero(sample.is_unit)
            weights = sample.weights + sample.is_origin * (not table.restricts_means)
            pull = 2 * multipliers[g][layout.first[unit]]
            of_constraints = pt.sum((penalty * residuals[unit] + pull) * residuals[unit])
            total += size * (pt.sum(weights * residuals**2) + of_constraints)
        return Graph(problem, theta, -total / 2, follow)

    def search(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem,
        n_starts: int | None,
        rng: np.random.Generator,
    ) -> Search:
        """`pm.find_MAP` climbs under the multipliers at which the screening has settled."""
        graph = self.graph(searched(problem))
        found = solve.search(graph.on_graph, n_starts, rng)
        graph = replace(graph, problem=solve.settled(graph.problem, found.optima[0]))
        found = graph.finish(found)
        ends = solve.solution_of(graph.problem, found.optima[0]), *found.optima[1:]
        optima = [replace(end, theta=problem.completed(end.theta)) for end in ends]
        return replace(found, optima=tuple(optima))

    def problem_to_check(self, problem: Problem[LeastSquares], rng: np.random.Generator) -> Problem:
        """Multipliers that are not zero put their part of the objective to the test too."""
        multipliers = rng.standard_normal(problem.objective.multipliers.shape)
        return replace(problem, objective=replace(problem.objective, multipliers=multipliers))

    def reference_value(
        self, problem: Problem[LeastSquares], raw: list[RawData], theta: Array
    ) -> ReferenceValue:
        table, objective, shared = problem.table, problem.objective, problem.data
        cells, terms = dict(zip(zip(*table.cells), table.values(theta))), []
        for g, (sample, size) in enumerate(zip(objective.samples, objective.sizes)):
            matrices = (
                table.matrices(theta)
                .take(g)
                .rescaled(shared.scale, shared.center, table.correlated)
            )
            margins, layout = sample.statistics.margins, sample.layout
            mean, covariance = matrices.mean(), matrices.covariance(table.correlated)
            origins = sample.among_all(margins.intercepts, 0)
            mean, covariance = _conditioned(table, mean, covariance, origins, np.linalg.inv)
            mean -= origins
            scales = [cells.get((SCALE, g, j, j), 1) for j in range(len(mean))]
            scales /= sample.among_all(margins.scale ** np.where(margins.is_covariate, -1, 1))
            seen = sample.by_threshold(sample.observed)
            implied = [
                *(
                    scales[i] * covariance[i, j] * scales[j]
                    for i, j in zip(layout.first, layout.second)
                ),
                *(scales[j] * mean[j] for j in layout.variables),
                *(
                    scales[j] * (cells.get((THRESHOLD, g, j, c), seen[j, c]) - mean[j])
                    for j, c in zip(layout.cut, layout.number)
                ),
            ]
            for i, residual in enumerate(sample.observed - implied):
                if sample.is_unit[i]:
                    multiplier = objective.multipliers[g, layout.first[i]]
                    own = [objective.penalty * residual**2, 2 * multiplier * residual]
                elif sample.is_origin[i]:
                    own = [0 if table.restricts_means else residual**2]
                else:
                    own = [sample.weights[i] * residual**2]
                terms += [size * term / 2 for term in own]
        return ReferenceValue(-float(np.sum(terms)), float(np.sum(np.abs(terms))))

    def check_fits(self, case: Case, fits: list[Any], rng: np.random.Generator) -> Errors:
        """Some correlations, found afresh from the rows with `scipy.stats` and an optimiser."""
        assert case.data.items is not None
        groups = zip(case.data.items.by_group, fits[0].problem.objective.samples)
        error = max(_correlation_error(items, sample, rng) for items, sample in groups)
        summary = (
            f"{self.coding.describe()} Their correlations are within {magnitude(error)} of an "
            "independent estimate by SciPy."
        )
        if error <= CORRELATION_TOLERANCE:
            return Errors(checks=(Check(summary),))
        return Errors(
            checks=(Check(summary, "SciPy's independent estimates contradict the correlations"),)
        )

    def check_sampler(self, case: Case, problem: Problem, rng: np.random.Generator) -> Errors:
        augmented = OrdinalSampler(self.coding).augmented(problem, case.data, case.model)
        return check_draws(augmented, next(starts(problem, rng)), rng)


def _moments(table: ParameterTable, theta: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """μ = ν + ΛTα and Σ = ΛTZTᵀΛᵀ + Θ, where T = (I − B)⁻¹."""
    matrices, correlated = table.matrices(theta).take(group), table.correlated
    mean, covariance = matrices.intercepts, pt.diag(matrices.uniquenesses)
    if table.n_factors:
        effects = pt.linalg.inv(np.eye(table.n_factors) - matrices.higher_order)
        loadings = matrices.loadings @ effects
        mean += loadings @ matrices.factor_intercepts
        covariance += loadings @ matrices.disturbance_covariance @ loadings.T
    if len(correlated):
        covariance = covariance[correlated[:, None], correlated].inc(matrices.residual_covariance)
    return mean, covariance


def _conditioned(
    table: ParameterTable, mean: Any, covariance: Any, origins: Array, inverse: Any
) -> tuple[Any, Any]:
    """μ and Σ given covariates at their `origins`, with the slopes in their rows and columns."""
    if not table.covariates:
        return mean, covariance
    chosen = np.eye(table.n_variables)[list(table.covariates)]
    slopes = covariance @ chosen.T @ inverse(chosen @ covariance @ chosen.T) @ chosen
    return mean + slopes @ (origins - mean), covariance - slopes @ covariance + slopes + slopes.T


def _correlation_error(items: Items, sample: Sample, rng: np.random.Generator) -> float:
    """The largest error over some pairs that have no filled cell and are not at the limit."""
    statistics = sample.statistics
    special = [*statistics.corrected.tolist(), *statistics.at_limit.tolist()]
    special += statistics.unpaired.tolist()
    modelled = np.flatnonzero(~statistics.margins.is_covariate).tolist()
    pairs = [pair for pair in combinations(modelled, 2) if [*pair] not in special]
    gaps = [0.0]
    for i, j in rng.permutation(np.reshape(pairs, (-1, 2)))[:N_PAIRS]:
        found = optimize.minimize_scalar(
            partial(_pair_deviance, _pair_cases(items, sample, i, j)),
            bounds=(-LARGEST, LARGEST),
            options={"xatol": 1e-9},
        )
        gaps.append(abs(found.x - statistics.correlations[i, j]))
    return float(np.max(gaps))


def _pair_cases(items: Items, sample: Sample, *pair: int) -> tuple[Array, Array, Array]:
    """The distinct rows' lower and upper ends (cases, 2), any continuous one first; and weights.

    With covariates, the ends are those of the residuals from the fit's own regressions.
    """
    margins, values = sample.statistics.margins, items.values[:, sample.layout.variables]
    weights, ends = items.relative_weights, []
    predicted = margins.standardize(values)[:, margins.covariates] @ margins.slopes.T
    for j in sorted(pair, key=lambda j: margins.is_ordinal[j]):
        column, is_seen = values[:, j], ~np.isnan(values[:, j])
        if margins.is_ordinal[j]:
            shares = pd.Series(weights / weights[is_seen].sum()).groupby(column).sum()
            cuts = np.r_[-np.inf, stats.norm.ppf(shares.cumsum().iloc[:-1]), np.inf]
            if len(margins.covariates):
                cuts[1:-1] = margins.cuts[j, 1 : len(shares)]
            own = [pd.Series(end, shares.index).reindex(column) for end in (cuts[:-1], cuts[1:])]
            ends += [(end.to_numpy() - predicted[:, j]).clip(-NO_LIMIT, NO_LIMIT) for end in own]
        else:
            column = column - margins.scale[j] * predicted[:, j]
            column -= np.average(column[is_seen], weights=weights[is_seen])
            ends += [column / np.average(column[is_seen] ** 2, weights=weights[is_seen]) ** 0.5] * 2
    rows = np.column_stack(ends)
    is_paired = ~np.isnan(rows).any(axis=1)
    cases, index = np.unique(rows[is_paired], axis=0, return_inverse=True)
    return cases[:, ::2], cases[:, 1::2], np.bincount(index, weights[is_paired])


def _pair_deviance(cases: tuple[Array, Array, Array], rho: float) -> float:
    lower, upper, counts = cases
    joint, is_point = stats.multivariate_normal(cov=[[1, rho], [rho, 1]]), lower[0] == upper[0]
    if is_point.all():
        likelihoods = joint.pdf(lower)
    elif is_point[0]:
        given = stats.norm(rho * lower[:, 0], np.sqrt(1 - rho**2))
        from_below = given.cdf(upper[:, 1]) - given.cdf(lower[:, 1])
        likelihoods = np.maximum(from_below, given.sf(lower[:, 1]) - given.sf(upper[:, 1]))
    else:
        likelihoods = joint.cdf(upper, lower_limit=lower)
    return -float(counts @ np.log(np.maximum(likelihoods, np.finfo(float).tiny)))
