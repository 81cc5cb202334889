"""The ordinal family in PyMC: its weighted sum of squares as a graph, and the checks of that."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, combinations_with_replacement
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
from fa_pymc.families.choose import family_of
from fa_pymc.families.ordinal import solve
from fa_pymc.families.ordinal.correlations import LARGEST
from fa_pymc.families.ordinal.gibbs import tables
from fa_pymc.families.ordinal.least_squares import LeastSquares, searched
from fa_pymc.families.ordinal.probit_model import ordinal_model
from fa_pymc.families.ordinal.sampler_checks import (
    check_gibbs_densities,
    check_gibbs_draws,
    check_pymc_model,
)
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.families.pymc_form import Case, PyMCForm
from fa_pymc.families.reference import Check, Errors, RawData, ReferenceValue
from fa_pymc.model.engine import Graph
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.search import Search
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

    reference_name = "plain sum"
    shared_by_engines = (
        f"{PyMCForm.shared_by_engines} They fit the same thresholds and correlations, with the "
        "same weights."
    )

    def model(
        self, data: GroupedMoments, model: FactorModel, problem: Problem, rows: list[Array] | None
    ) -> Any:
        answers, cuts = family_of(data, model).sampler.rows(data)
        return ordinal_model(problem, answers, cuts, as_matrix=not model.is_text)

    def graph(self, problem: Problem[LeastSquares]) -> Graph:
        """One graph serves each objective that the method of multipliers makes of the first."""
        table, statistics = problem.table, problem.objective.statistics
        margins, (op, _, row, column) = statistics.margins, table.cells
        multipliers = pytensor.shared(np.zeros(table.n_variables))
        stiffness = pytensor.shared(np.float64(1))

        def follow(objective: LeastSquares) -> None:
            multipliers.set_value(objective.multipliers + np.zeros(table.n_variables))
            stiffness.set_value(np.float64(objective.stiffness))

        theta = pt.tensor("theta", shape=(table.n_parameters,))
        values, (mean, covariance) = table.values(theta), _moments(table, theta)
        stated = np.flatnonzero(op == SCALE)
        scales = pt.ones(table.n_variables)[row[stated]].set(values[stated])
        residuals = np.nan_to_num(statistics.correlations) - pt.outer(scales, scales) * covariance
        shortfalls = pt.diagonal(residuals) * margins.is_ordinal
        total = pt.sum(np.triu(statistics.weights) * residuals**2) + pt.sum(mean**2)
        total += pt.sum(stiffness * shortfalls**2 + 2 * multipliers * shortfalls)

        cells = np.flatnonzero(op == THRESHOLD)
        places = row[cells], column[cells]
        gaps = margins.thresholds[places] - scales[row[cells]] * values[cells]
        of_thresholds = pt.sum((gaps / margins.threshold_errors[places]) ** 2)
        return Graph(problem, theta, -(statistics.n_obs * total + of_thresholds) / 2, follow)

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
        multipliers = rng.standard_normal(len(self.coding.names)) * self.coding.is_ordinal
        return replace(problem, objective=replace(problem.objective, multipliers=multipliers))

    def reference_value(
        self, problem: Problem[LeastSquares], raw: list[RawData], theta: Array
    ) -> ReferenceValue:
        table, objective = problem.table, problem.objective
        statistics, margins = objective.statistics, objective.statistics.margins
        cells = list(zip(table.cells.op, table.cells.row, table.cells.column, table.values(theta)))
        scales = {j: value for op, j, _, value in cells if op == SCALE}
        matrices = table.matrices(theta).take(0)
        fitted, terms = matrices.covariance(table.correlated), list(matrices.mean() ** 2)
        for i, j in combinations_with_replacement(range(len(fitted)), 2):
            scaled = scales.get(i, 1) * fitted[i, j] * scales.get(j, 1)
            residual = statistics.correlations[i, j] - scaled
            if i == j and margins.is_ordinal[j]:
                multiplier = np.broadcast_to(objective.multipliers, len(fitted))[j]
                terms += [objective.stiffness * residual**2, 2 * multiplier * residual]
            elif not np.isnan(residual):
                terms.append(statistics.weights[i, j] * residual**2)
        observed, errors = margins.thresholds, margins.threshold_errors
        for op, j, number, value in cells:
            if op == THRESHOLD:
                residual = observed[j, number] - scales.get(j, 1) * value
                terms.append((residual / errors[j, number]) ** 2 / statistics.n_obs)
        half = statistics.n_obs / 2
        return ReferenceValue(-half * float(np.sum(terms)), half * float(np.sum(np.abs(terms))))

    def check_fits(self, case: Case, fits: list[Any], rng: np.random.Generator) -> Errors:
        """Some correlations, found afresh from the rows with `scipy.stats` and an optimiser."""
        assert case.data.items is not None
        error = _correlation_error(case.data.items, fits[0].problem.objective.statistics, rng)
        summary = (
            f"{self.coding.describe()} Their correlations are within {magnitude(error)} of "
            "scipy.stats' own."
        )
        if error <= CORRELATION_TOLERANCE:
            return Errors(checks=(Check(summary),))
        return Errors(checks=(Check(summary, "scipy.stats contradicts the correlations"),))

    def check_sampler(self, case: Case, problem: Problem, rng: np.random.Generator) -> Errors:
        """The Gibbs sampler is checked or, where that cannot go, the model that NUTS is given."""
        assert problem.priors is not None
        rows, cuts = family_of(case.data, case.model).sampler.rows(case.data)
        structure = tables.structure_of(problem.table, problem.priors, case.model.is_exploratory)
        if structure is None:
            return check_pymc_model(problem, rows, cuts, rng)
        densities = check_gibbs_densities(problem, structure, rows, cuts, rng)
        return densities | check_gibbs_draws(problem, structure, self.coding.n_categories, rng)


def _moments(table: ParameterTable, theta: Tensor) -> tuple[Tensor, Tensor]:
    """μ = ν and Σ = ΛTZTᵀΛᵀ + Θ, where T = (I − B)⁻¹. Such a model's factors have no means."""
    matrices, correlated = table.matrices(theta).take(0), table.correlated
    covariance = pt.diag(matrices.uniquenesses)
    if table.n_factors:
        effects = pt.linalg.inv(np.eye(table.n_factors) - matrices.higher_order)
        loadings = matrices.loadings @ effects
        covariance += loadings @ matrices.disturbance_covariance @ loadings.T
    if len(correlated):
        covariance = covariance[correlated[:, None], correlated].inc(matrices.residual_covariance)
    return matrices.intercepts, covariance


def _correlation_error(items: Items, statistics: Statistics, rng: np.random.Generator) -> float:
    """Over pairs whose estimate is a plain maximum: without a filled cell, and off the limit."""
    special = [*statistics.corrected.tolist(), *statistics.at_limit.tolist()]
    special += statistics.unpaired.tolist()
    pairs = [
        pair for pair in combinations(range(items.values.shape[1]), 2) if [*pair] not in special
    ]
    gaps = [0.0]
    for i, j in rng.permutation(np.reshape(pairs, (-1, 2)))[:N_PAIRS]:
        found = optimize.minimize_scalar(
            partial(_pair_deviance, _pair_cases(items, i, j)),
            bounds=(-LARGEST, LARGEST),
            options={"xatol": 1e-9},
        )
        gaps.append(abs(found.x - statistics.correlations[i, j]))
    return float(np.max(gaps))


def _pair_cases(items: Items, first: int, second: int) -> tuple[Array, Array, Array]:
    """The distinct rows' lower and upper ends (cases, 2), any continuous one first; and counts."""
    ends = []
    for j in sorted([first, second], key=lambda j: items.coding.is_ordinal[j]):
        column = pd.Series(items.values[:, j])
        if items.coding.is_ordinal[j]:
            shares = [(column.rank(method="min") - 1), column.rank(method="max")]
            ends += [stats.norm.ppf(s / column.count()).clip(-NO_LIMIT, NO_LIMIT) for s in shares]
        else:
            ends += [((column - column.mean()) / column.std(ddof=0)).to_numpy()] * 2
    rows = np.column_stack(ends)
    cases, counts = np.unique(rows[~np.isnan(rows).any(axis=1)], axis=0, return_counts=True)
    return cases[:, ::2], cases[:, 1::2], counts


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
