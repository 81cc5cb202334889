"""The ordinal family: answers cut from Gaussian responses, fitted as lavaan's WLSMV fits them."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy.special import ndtr

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding
from fa_pymc.display import count, figure, listing
from fa_pymc.families.family import Family
from fa_pymc.families.ordinal import inference, solve
from fa_pymc.families.ordinal.correlations import FEWEST_ROWS, LARGEST
from fa_pymc.families.ordinal.least_squares import LeastSquares
from fa_pymc.families.ordinal.margins import Margins
from fa_pymc.families.ordinal.refusals import AS_CONTINUOUS, check_width
from fa_pymc.families.ordinal.scores import Answers, answers_to, posterior_modes
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.families.refusals import Feature
from fa_pymc.identification.model_point import Forms
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Correction
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import THRESHOLD
from fa_pymc.spec.table import Cells, ParameterTable

# With fewer rows outside an item's commonest answer, its correlations come mostly from the half
# counts put into empty cells: a loading of 0.75 comes out as 0.42 ± 0.06 from two rows.
FEWEST_OTHERS = 5
SIMULATED_ROWS = 20_000  # a determinacy of 0.85 then has a standard error of 0.002
PAIRS_NAMED = 4

logger = logging.getLogger("fa_pymc")

type OrdinalEstimate = Estimate[LeastSquares]


@dataclass(frozen=True)
class Ordinal(Family[LeastSquares]):
    """Rows in which the variables that have a `coding` are answers in ordered categories.

    Such a variable's estimates are for its latent response, of mean 0 and variance 1.
    """

    coding: Coding = field()  # which has no default here

    has_likelihood = False
    theory = ""
    remedies: ClassVar = {
        Feature.GROUPS: "Fit each group by itself",
        Feature.WEIGHTS: "Leave out the weights",
        Feature.OTHER_FAMILY: "Leave family at its default",
        Feature.SUMMARIES: "Give the rows in memory",
        Feature.INTERCEPTS: "Drop its ~ 1 terms",
        Feature.MAP: "Use sample, or fit without priors",
        Feature.EVIDENCE: "Compare by LOO",
        Feature.LAPLACE: "Use sample",
        Feature.COMPARE_METHODS: "Use fit and sample",
        Feature.PROFILE: "Use identify, standard_errors or bootstrap",
        Feature.WALK: "Use identify, standard_errors or bootstrap",
        Feature.BARTLETT_SCORES: "Use method='regression'",
        Feature.IMPUTE_FROM_FIT: "Give a posterior from sample",
        Feature.LIKELIHOOD_OF_FIT: "Give a posterior from sample",
        Feature.GAUSSIAN_LIKELIHOOD: "Use fit or sample",
        Feature.EXPLORE_ROTATIONS: "Leave it out",
        Feature.NO_PRIORS: "Give priors",
        Feature.UNEQUAL_LOADING_SCALES: "Use lavaan's syntax with cross_loading_scale",
        Feature.CONSTRAINED_POSTERIOR: "Free them, or use fit (in compare, loo=False)",
    }

    def refusal(self, subject: str, feature: Feature) -> str:
        """The message also says how to treat the columns as continuous."""
        ordinal = self.coding.ordinal
        option = "ordinal=False" if feature is Feature.GAUSSIAN_LIKELIHOOD else AS_CONTINUOUS
        return (
            f"{subject} is not offered for ordinal columns, which {listing(ordinal, most=6)} "
            f"{'is' if len(ordinal) == 1 else 'are'} taken to be. {self.remedies[feature]}; or "
            f"treat them as continuous, with {option}."
        )

    @property
    def distribution(self) -> Any:
        from fa_pymc.families.ordinal.distribution import OrdinalDistribution

        return OrdinalDistribution(self.coding)

    @property
    def sampler(self) -> Any:
        from fa_pymc.families.ordinal.sampler import OrdinalSampler

        return OrdinalSampler(self.coding)

    @property
    def pymc(self) -> Any:
        from fa_pymc.families.ordinal.pymc_form import OrdinalPyMCForm

        return OrdinalPyMCForm(self.coding)

    def check(self, data: GroupedMoments, model: FactorModel, priors: Priors | None) -> None:
        check_width(len(self.coding.names))
        if model.table(self.coding.names).restricts_means:
            self.require(Feature.INTERCEPTS)
        if priors is not None:
            self.require(Feature.MAP)

    def as_fitted(self, model: FactorModel) -> FactorModel:
        """A model that states ordinal items' variances lists those items, and so ignores them."""
        if not model.is_text:
            return model
        ordinal = tuple(self.coding.ordinal)
        ignored = replace(model, ordinal=False).text.ignored_variances(ordinal)
        if not ignored:
            return model
        logger.warning(
            "The stated variances of %s are ignored, as in lavaan: an ordinal item's residual "
            "variance is 1 minus what the factors explain. To keep them, treat the items as "
            "continuous, with %s.",
            listing([term.lhs for term in ignored], most=6),
            AS_CONTINUOUS,
        )
        return replace(model, ordinal=ordinal)

    def objective(self, data: GroupedMoments, can_rotate: bool) -> LeastSquares:
        assert data.items is not None
        statistics = Statistics.of(data.items)
        if len(alone := statistics.unconnected):
            raise ValueError(
                f"{listing(self.coding.names[j] for j in alone)}: too few rows observe them "
                "together with any other column to give a correlation. Drop them."
            )
        return LeastSquares.of(statistics)

    def with_own_cells(self, table: ParameterTable, objective: LeastSquares) -> ParameterTable:
        variable, number = objective.statistics.margins.threshold_places
        cells = Cells(np.full(len(number), THRESHOLD), np.zeros_like(number), variable, number)
        return table.with_free_cells(cells)

    def search(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[LeastSquares],
        n_starts: int | None,
        rng: np.random.Generator,
    ) -> Search:
        return solve.search(problem, n_starts, rng)

    def climb(self, problem: Problem[LeastSquares], start: Array, tolerance: float) -> Solution:
        structural = replace(problem, scaling=problem.scaling.structure)
        end = solve.climb(structural, start[: problem.n_structural], tolerance)
        return replace(end, theta=problem.completed(end.theta))

    def search_with_pymc(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[LeastSquares],
        n_starts: int | None,
        rng: np.random.Generator,
    ) -> Search:
        graph = self.graph(replace(problem, scaling=problem.scaling.structure))
        found = solve.search(graph.on_graph, n_starts, rng)
        graph = replace(graph, problem=solve.settled(graph.problem, found.optima[0]))
        found = graph.finish(found)
        ends = solve.solution_of(graph.problem, found.optima[0]), *found.optima[1:]
        optima = [replace(end, theta=problem.completed(end.theta)) for end in ends]
        return replace(found, optima=tuple(optima))

    def graph(self, problem: Problem[LeastSquares]) -> Any:
        from fa_pymc.model.engine.ordinal import least_squares_graph

        return least_squares_graph(problem)

    def estimate(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[LeastSquares],
        best: Solution,
    ) -> OrdinalEstimate:
        objective = problem.objective
        return Estimate(
            model=model,
            data=GroupedMoments.single(objective.statistics.latent_moments),
            problem=solve.settled(problem, best),
            theta=best.theta,
            value=-problem.data.n_obs * objective.discrepancy(problem.table, best.theta) / 2,
            stationarity=best.stationarity,
        )

    def sampling_error(self, estimate: OrdinalEstimate, robust: bool) -> SamplingError:
        """Always the sandwich: the weights are not the inverse of the statistics' covariance."""
        n, (score_covariance, _) = estimate.n_obs, _row_sums(estimate)
        return estimate.inverse_expected.sandwich(score_covariance * n / (n - 1))  # as in lavaan

    def error_method(self, estimate: OrdinalEstimate, robust: bool) -> str:
        return "the sandwich, with the sampling covariance of the polychoric correlations"

    def unestimable(self, estimate: OrdinalEstimate) -> list[Any]:
        margins = _statistics(estimate).margins
        commonest = np.diff(ndtr(margins.cuts), axis=1).max(axis=1)
        n_others = np.round(margins.counts * (1 - commonest))
        is_one_sided = margins.is_ordinal & (n_others < FEWEST_OTHERS)
        return [self.coding.names[j] for j in np.flatnonzero(is_one_sided)]

    def score_tests(
        self, estimate: OrdinalEstimate, scaling: Scaling, theta: Array, cells: Cells
    ) -> tuple[Array, Array]:
        return inference.score_tests(replace(estimate.problem, scaling=scaling), theta, cells)

    def count_statistics(self, estimate: OrdinalEstimate) -> int:
        """The correlations, the thresholds, and the continuous variables' means and variances."""
        categories = self.coding.n_categories
        return self.count_pairs(estimate) + int(np.where(categories, categories - 1, 2).sum())

    def count_parameters(self, estimate: OrdinalEstimate) -> int:
        """An ordinal variable's intercept and uniqueness follow from the other parameters."""
        return estimate.n_effective_parameters - 2 * len(self.coding.ordinal)

    def count_pairs(self, estimate: OrdinalEstimate) -> int:
        return _statistics(estimate).n_pairs

    def has_mean_structure(self, estimate: OrdinalEstimate) -> bool:
        return True

    def test_size(self, estimate: OrdinalEstimate) -> int:
        return estimate.n_obs - 1

    def why_unsaturated(self, estimate: OrdinalEstimate) -> str:
        return ""

    def saturated_value(self, estimate: OrdinalEstimate) -> float:
        return 0.0

    def independence_value(self, estimate: OrdinalEstimate) -> float:
        statistics = _statistics(estimate)
        squares = np.triu(statistics.weights * statistics.correlations**2, 1)
        return -estimate.n_obs * float(np.nansum(squares)) / 2

    def observed_moments(self, estimate: OrdinalEstimate, group: int) -> tuple[Array, Array]:
        return np.full(len(self.coding.names), np.nan), _statistics(estimate).correlations

    def corrections(self, estimate: OrdinalEstimate) -> tuple[Correction, Correction]:
        model, baseline = (inference.Mixture(*sums) for sums in _row_sums(estimate)[1].tolist())
        return model.correction(self.df(estimate)), baseline.correction(self.count_pairs(estimate))

    def forms(self, estimate: OrdinalEstimate) -> tuple[Forms, ...]:
        return (Forms.covering(~np.isnan(_statistics(estimate).correlations), estimate.n_obs),)

    def has_every_pair(self, estimate: OrdinalEstimate) -> bool:
        return not len(_statistics(estimate).unpaired)

    @property
    def categories(self) -> dict[Any, list[Any]]:
        coding = self.coding
        return {name: list(own) for name, own in zip(coding.names, coding.categories) if own}

    def values_by_group(self, estimate: OrdinalEstimate) -> Array:
        return np.array([estimate.value])

    def standardized_rows(self, estimate: OrdinalEstimate, rows: Any) -> tuple[Array, Any]:
        values, index = self.coding.encode(rows)
        return _statistics(estimate).margins.standardize(values), index

    def factor_scores(
        self, estimate: OrdinalEstimate, matrices: Matrices, values: Array, method: str
    ) -> Array:
        """The mode of each row's factors given its answers: lavaan's `EBM`."""
        if method != "regression":
            self.require(Feature.BARTLETT_SCORES, f"method={method!r}")
        margins, k = _statistics(estimate).margins, estimate.model.n_factors
        reduction = Reduction.of(matrices, estimate.problem.table.correlated)
        answers = Answers.of(values, margins.cuts, margins.is_ordinal)
        return posterior_modes(answers, reduction.point)[0][:, :k] @ reduction.disturbance_root.T

    def determinacy(self, estimate: OrdinalEstimate, matrices: Matrices) -> Array:
        """By simulation from the fit, since answers tell less than their latent responses would."""
        margins, rng = _statistics(estimate).margins, np.random.default_rng(0)
        reduction = Reduction.of(matrices, estimate.problem.table.correlated)
        loadings, uniquenesses, mean = reduction.point
        factors = rng.standard_normal((SIMULATED_ROWS, loadings.shape[1]))
        noise = np.sqrt(uniquenesses) * rng.standard_normal((SIMULATED_ROWS, len(mean)))
        responses = mean + factors @ loadings.T + noise
        rows = np.where(margins.is_ordinal, answers_to(responses, margins.cuts), responses)
        true = factors[:, : estimate.model.n_factors] @ reduction.disturbance_root.T
        scores = self.factor_scores(estimate, matrices, rows, "regression")
        scores -= scores.mean(axis=0)
        sizes = np.linalg.norm(true, axis=0) * np.linalg.norm(scores, axis=0)
        return np.sum(true * scores, axis=0) / np.where(sizes > 0, sizes, 1)

    def estimator(self, estimate: OrdinalEstimate) -> str:
        return "Weighted least squares for ordinal items (WLSMV)"

    def describe_data(self, estimate: OrdinalEstimate) -> str:
        n, p = estimate.n_obs, len(self.coding.names)
        n_missing = int(n * p - _statistics(estimate).margins.counts.sum())
        return f"{count(n, 'row')}, {count(p, 'variable')}, {count(n_missing, 'missing cell')}"

    def describe_variables(self) -> str:
        return self.coding.describe()

    def describe_objective(
        self, estimate: OrdinalEstimate, value: float, discrepancy: float
    ) -> str:
        df = self.df(estimate)
        return f"Weighted sum of squares F = {discrepancy:.6f}, {df} degrees of freedom."

    def notes(self, estimate: OrdinalEstimate) -> list[str]:
        found = []
        if one_sided := self.unestimable(estimate):
            found.append(
                f"Nearly every row has the same answer to {listing(one_sided)}. The loadings of "
                "such an item come out too small, and get no errors: drop it, or use sample()."
            )
        return found + correlation_notes(_statistics(estimate))

    def without_rows(self, estimate: OrdinalEstimate) -> OrdinalEstimate:
        _row_sums(estimate)
        statistics = replace(_statistics(estimate), influence=None)
        objective = replace(estimate.problem.objective, statistics=statistics)
        return replace(estimate, problem=replace(estimate.problem, objective=objective))

    def saved(self, estimate: OrdinalEstimate) -> dict[str, Array]:
        objective, statistics = estimate.problem.objective, _statistics(estimate)
        return {
            "multipliers": objective.multipliers + np.zeros(len(self.coding.names)),
            "stiffness": np.array(objective.stiffness),
            "cuts": statistics.margins.cuts,
            "center": statistics.margins.center,
            "scale": statistics.margins.scale,
            "counts": statistics.margins.counts,
            "correlations": statistics.correlations,
            "weights": statistics.weights,
            "answer_covariance": statistics.answer_covariance,
            "corrected": statistics.corrected,
        }

    def restored(
        self, data: GroupedMoments, saved: dict[str, Array], can_rotate: bool
    ) -> LeastSquares:
        of_margins = (saved[name] for name in ("cuts", "center", "scale", "counts"))
        statistics = Statistics(
            coding=self.coding,
            margins=Margins(self.coding.is_ordinal, *of_margins),
            n_obs=data.pooled.n_obs,
            correlations=saved["correlations"],
            weights=saved["weights"],
            answer_covariance=saved["answer_covariance"],
            corrected=saved["corrected"],
        )
        objective = LeastSquares.of(statistics)
        return replace(
            objective, multipliers=saved["multipliers"], stiffness=float(saved["stiffness"])
        )


def _statistics(estimate: OrdinalEstimate) -> Statistics:
    return estimate.problem.objective.statistics


def _row_sums(estimate: OrdinalEstimate) -> list[Array]:
    compute = partial(inference.row_sums, estimate.problem, estimate.theta)
    return estimate.kept(["score_covariance", "mixtures"], compute)


def correlation_notes(statistics: Statistics) -> list[str]:
    def named(pairs: Array) -> str:
        names = statistics.coding.names
        return listing((f"{names[i]} with {names[j]}" for i, j in pairs), PAIRS_NAMED)

    found = []
    if len(pairs := statistics.at_limit):
        found.append(
            f"The correlation is at its limit, ±{LARGEST}, for {named(pairs)}: no row contradicts "
            "a perfect one. Drop or merge one of each pair."
        )
    if len(pairs := statistics.corrected):
        found.append(
            f"Empty cells would make the correlation ±1 for {named(pairs)}. Half a count was put "
            "into one, as lavaan does for 2 × 2 tables; such correlations are rough."
        )
    if (least := statistics.least_eigenvalue) < 0:
        found.append(
            f"The correlation matrix is indefinite (least eigenvalue {figure(least)}), as "
            "estimates made pair by pair can be. It is fitted as it is, since least squares needs "
            "no inverse."
        )
    if len(pairs := statistics.unpaired):
        found.append(
            f"Fewer than {FEWEST_ROWS} rows observe {named(pairs)}. The fit and its degrees of "
            "freedom leave out such pairs."
        )
    if (statistics.margins.counts < statistics.n_obs).any():
        found.append(
            "Each correlation uses the rows that have both its variables, which is unbiased if "
            "cells are missing completely at random. sample() needs only missing at random."
        )
    return found
