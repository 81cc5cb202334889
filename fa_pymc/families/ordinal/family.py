"""The ordinal family: answers cut from Gaussian responses, fitted as lavaan's WLSMV fits them."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy.special import ndtr

from fa_pymc import progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding, Items
from fa_pymc.display import count, figure, listing
from fa_pymc.families.family import AnswerCovariances, Family
from fa_pymc.families.ordinal import least_squares, solve
from fa_pymc.families.ordinal.cells import family_cells
from fa_pymc.families.ordinal.correlations import FEWEST_ROWS, LARGEST, Correlations, Margins
from fa_pymc.families.ordinal.least_squares import LeastSquares, searched
from fa_pymc.families.ordinal.scores import Answers, answers_to, posterior_modes
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.families.ordinal.sums import AnswerScores
from fa_pymc.families.refusals import Feature
from fa_pymc.identification.model_point import Forms
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Correction, Indices
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.table import Cells, ParameterTable

# With fewer rows outside an item's commonest answer, its correlations come mostly from the half
# counts put into empty cells: a loading of 0.75 comes out as 0.42 ± 0.06 from two rows.
FEWEST_OTHERS = 5
SIMULATED_ROWS = 20_000  # a determinacy of 0.85 then has a standard error of 0.002
PAIRS_NAMED = 4
SAVED_MARGINS = ("cuts", "center", "scale", "counts")
SAVED_STATISTICS = ("correlations", "weights", "answer_covariance", "corrected")
MAX_VARIABLES = 200  # their 20,000 correlations have a covariance matrix of 3 GB
AS_CONTINUOUS = "FactorModel(..., ordinal=False), or --ordinal none on the command line"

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
        Feature.PREDICTING_COLUMNS: "Keep to regressions on factors",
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
        Feature.REGRESSED_COLUMNS: "Write y ~ f as the loading f =~ y, or use fit",
        Feature.FEEDBACK_POSTERIOR: "Drop one of the loop's paths, or use fit",
        Feature.FIXED_OWN_PARAMETERS: "Drop those terms, or use fit (in compare, loo=False)",
    }
    comparison_columns = (
        *("n_parameters", "chi_square", "chi_square_scaled", "df", "p_value", "p_value_scaled"),
        *("rmsea_scaled", "cfi_scaled", "tli_scaled", "srmr"),
    )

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
        if model.structural_columns:
            self.require(Feature.PREDICTING_COLUMNS, listing(model.structural_columns))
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

    def own_cells(self, table: ParameterTable) -> Cells:
        return family_cells(table, self.coding)

    def pose(
        self,
        data: GroupedMoments,
        model: FactorModel,
        priors: Priors | None = None,
        floor: float = 1e-6,
    ) -> Problem[LeastSquares]:
        problem = super().pose(data, model, priors, floor)
        generic = np.random.default_rng(0).uniform(0.5, 1, problem.table.n_parameters)
        if len(cells := least_squares.open_scales(problem, generic)):
            raise ValueError(
                f"The model does not identify {listing(map(problem.table.describe, cells))}. A "
                "free scale factor needs its item's loading or thresholds to be fixed, not at 0, "
                "or equal to those of an item whose scale is known."
            )
        if len(cells := least_squares.negative_scales(problem, generic)):
            raise ValueError(
                f"{listing(map(problem.table.describe, cells))} would have to be negative: the "
                "item's thresholds lie on the other side of 0 from those that the model gives "
                "them. Free those thresholds, or check the item's coding."
            )
        return problem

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
        part = searched(problem)
        end = solve.climb(part, start[: part.table.n_parameters], tolerance)
        return replace(end, theta=problem.completed(end.theta))

    def estimate(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[LeastSquares],
        best: Solution,
    ) -> OrdinalEstimate:
        objective = problem.objective
        is_crossed = (np.diff(least_squares.fitted_cuts(problem, best.theta)) < 0).any(axis=1)
        if is_crossed.any():
            items = listing(self.coding.names[j] for j in np.flatnonzero(is_crossed))
            raise ValueError(
                f"The model puts the thresholds of {items} out of order. Free some, or "
                "change their values."
            )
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
        problem, shared = estimate.problem, estimate.problem.data
        whole = Scaling.standardize(problem.scaling.stated, shared.center, shared.scale)
        theta = np.append(theta, estimate.theta[problem.n_structural :])
        return least_squares.score_tests(replace(problem, scaling=whole), theta, cells)

    def difference_test(
        self, narrow: OrdinalEstimate, wide: OrdinalEstimate, of_narrow: Indices, of_wide: Indices
    ) -> tuple[float, int, float]:
        """Satorra's (2000) statistic, as in lavaan's `anova`. The unscaled one is no χ²."""
        df = of_narrow.df - of_wide.df
        correction = least_squares.difference_mixture(narrow, wide).correction(df)
        return correction.apply(of_narrow.chi_square - of_wide.chi_square), df, np.nan

    def with_rows(self, estimate: OrdinalEstimate, data: GroupedMoments) -> OrdinalEstimate:
        if data.items is None or _statistics(estimate).influence:
            return estimate
        objective = replace(estimate.problem.objective, statistics=Statistics.of(data.items))
        return replace(estimate, problem=replace(estimate.problem, objective=objective))

    def spectra(
        self, data: GroupedMoments, size: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Those of the latent correlations, an unknown one being 0. Noise is shuffled columns."""

        def spectrum(items: Items) -> Array:
            return np.linalg.eigvalsh(np.nan_to_num(Correlations.of(items).matrix))[::-1]

        assert data.items is not None
        check_width(len(self.coding.names))
        simulated = []
        with progress.task("Parallel analysis", "replicates", total=size) as task:
            for _ in range(size):
                simulated.append(spectrum(data.items.shuffled(rng)))
                task.advance()
        return spectrum(data.items), np.array(simulated)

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
        scales = estimate.problem.objective.scales(estimate.problem.table, estimate.theta)
        covariance = _statistics(estimate).correlations / np.outer(scales, scales)
        return np.full(len(scales), np.nan), covariance

    def corrections(self, estimate: OrdinalEstimate) -> tuple[Correction, Correction]:
        model, baseline = (least_squares.Mixture(*sums) for sums in _row_sums(estimate)[1].tolist())
        return model.correction(self.df(estimate)), baseline.correction(self.count_pairs(estimate))

    def forms(self, estimate: OrdinalEstimate) -> tuple[Forms, ...]:
        return (Forms.covering(~np.isnan(_statistics(estimate).correlations), estimate.n_obs),)

    def normal_data(self, estimate: OrdinalEstimate) -> None:
        return None

    def efficiency(self, estimate: OrdinalEstimate) -> float:
        return float(np.median(self.reliability(estimate)) ** 2)

    def reliability(self, estimate: OrdinalEstimate) -> Array:
        """An item tells about as much as its latent response would with this reliability.

        A normal correlation's variance, over that of a pair of items, is the product of theirs.
        """
        statistics = estimate.problem.objective.statistics
        if not statistics.n_pairs:
            return super().reliability(estimate)
        ratios = statistics.weights * (1 - statistics.correlations**2) ** 2
        np.fill_diagonal(ratios, np.nan)
        pairs = np.ma.masked_invalid(ratios)
        typical = np.ma.median(pairs)
        return np.minimum(np.ma.median(pairs, axis=1).filled(typical) / np.sqrt(typical), 1)

    def can_fit(self, data: GroupedMoments) -> bool:
        return data.items is not None

    def has_every_pair(self, estimate: OrdinalEstimate) -> bool:
        return not len(_statistics(estimate).unpaired)

    @property
    def categories(self) -> dict[Any, list[Any]]:
        coding = self.coding
        return {name: list(own) for name, own in zip(coding.names, coding.categories) if own}

    def cuts(self, estimate: OrdinalEstimate) -> Array:
        return least_squares.fitted_cuts(estimate.problem, estimate.theta)

    def answer_covariances(self, cuts: Array) -> AnswerCovariances:
        return AnswerScores.of(self.coding, cuts).covariance

    def sample_answer_covariance(self, estimate: OrdinalEstimate, group: int) -> Array:
        return _statistics(estimate).answer_covariance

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
        answers = Answers.of(values, self.cuts(estimate), margins.is_ordinal)
        return posterior_modes(answers, reduction.point)[0][:, :k] @ reduction.disturbance_root.T

    def determinacy(self, estimate: OrdinalEstimate, matrices: Matrices) -> Array:
        """By simulation from the fit, since answers tell less than their latent responses would."""
        margins, rng = _statistics(estimate).margins, np.random.default_rng(0)
        reduction = Reduction.of(matrices, estimate.problem.table.correlated)
        loadings, uniquenesses, mean = reduction.point
        factors = rng.standard_normal((SIMULATED_ROWS, loadings.shape[1]))
        noise = np.sqrt(uniquenesses) * rng.standard_normal((SIMULATED_ROWS, len(mean)))
        responses = mean + factors @ loadings.T + noise
        rows = np.where(margins.is_ordinal, answers_to(responses, self.cuts(estimate)), responses)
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

    @property
    def attrs(self) -> dict[str, str]:
        return {"coding": self.coding.to_json()}

    def saved(self, estimate: OrdinalEstimate) -> dict[str, Array]:
        objective, statistics = estimate.problem.objective, _statistics(estimate)
        return {
            "multipliers": objective.multipliers + np.zeros(len(self.coding.names)),
            "stiffness": np.array(objective.stiffness),
            **{name: getattr(statistics.margins, name) for name in SAVED_MARGINS},
            **{name: getattr(statistics, name) for name in SAVED_STATISTICS},
        }

    def restored(
        self, data: GroupedMoments, saved: dict[str, Array], can_rotate: bool
    ) -> LeastSquares:
        margins = Margins(self.coding.is_ordinal, **{name: saved[name] for name in SAVED_MARGINS})
        arrays: dict[str, Any] = {name: saved[name] for name in SAVED_STATISTICS}
        statistics = Statistics(self.coding, margins, data.pooled.n_obs, **arrays)
        latent = statistics.latent_moments.standardized
        return LeastSquares(latent, statistics, saved["multipliers"], float(saved["stiffness"]))


def _statistics(estimate: OrdinalEstimate) -> Statistics:
    return estimate.problem.objective.statistics


def _row_sums(estimate: OrdinalEstimate) -> list[Array]:
    compute = partial(least_squares.row_sums, estimate.problem, estimate.theta)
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


def check_width(p: int) -> None:
    remedy = f"Select fewer, or treat them as continuous, with {AS_CONTINUOUS}."
    limits.require(p, MAX_VARIABLES, "variables for an ordinal model", remedy)
