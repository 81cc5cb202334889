"""The ordinal family: answers cut from Gaussian responses, fitted as lavaan's WLSMV fits them."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, ClassVar

import numpy as np
from scipy.special import ndtr

from fa_pymc import progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.dropout import selectively_missing
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding, Items
from fa_pymc.display import IN_UNITS, count, figure, listing, visible
from fa_pymc.families.family import AnswerCovariances, Family
from fa_pymc.families.ordinal import solve
from fa_pymc.families.ordinal.answer_covariances import AnswerScores
from fa_pymc.families.ordinal.asymptotics import Linearized, Mixture
from fa_pymc.families.ordinal.conditional import check_distances, given_covariates
from fa_pymc.families.ordinal.correlations import FEWEST_ROWS, LARGEST, Correlations
from fa_pymc.families.ordinal.implied import own_scale
from fa_pymc.families.ordinal.least_squares import LeastSquares, is_held, searched
from fa_pymc.families.ordinal.margins import REMOTE, Margins
from fa_pymc.families.ordinal.normal_integrals import FAR, density
from fa_pymc.families.ordinal.observed import ExactSample, Sample, coding_of, samples_of
from fa_pymc.families.ordinal.origins import check_origins_and_units, without_unknown
from fa_pymc.families.ordinal.scores import Answers, answers_to, posterior_modes
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.families.ordinal.thresholds_and_scales import (
    cuts_of,
    family_cells,
    scales_of,
    shifted_cuts,
)
from fa_pymc.families.refusals import Feature
from fa_pymc.identification.model_point import Forms
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Correction, Indices, Misfit
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import INTERCEPT, THRESHOLD
from fa_pymc.spec.table import Cells, ParameterTable
from fa_pymc.spec.terms import THETA

# With fewer rows outside an item's commonest answer, its correlations come mostly from the half
# counts put into empty cells: a loading of 0.75 comes out as 0.42 ± 0.06 from two rows.
FEWEST_OTHERS = 5
SIMULATED_ROWS = 20_000  # a determinacy of 0.85 then has a standard error of 0.002
PAIRS_NAMED = 4
SAVED_MARGINS = ("cuts", "center", "scale", "counts", "covariates", "slopes", "separated")
SAVED_STATISTICS = (
    *("correlations", "weights", "answer_covariance", "corrected"),
    *("mean_weights", "threshold_weights"),
)
AS_CONTINUOUS = "FactorModel(..., ordinal=False), or --ordinal none on the command line"

logger = logging.getLogger("fa_pymc")

type OrdinalEstimate = Estimate[LeastSquares]


@dataclass(frozen=True)
class Ordinal(Family[LeastSquares]):
    """Rows in which the variables that have a `coding` are answers in ordered categories.

    Such a variable's estimates are for its latent response. That has the mean 0 and the
    variance 1, unless the model says otherwise.
    """

    coding: Coding = field()  # which has no default here

    has_likelihood = False
    theory = "least squares"
    remedies: ClassVar = {
        Feature.OTHER_FAMILY: "Leave family at its default",
        Feature.SUMMARIES: "Give the raw data in memory",
        Feature.MAP: "Use sample, or fit without priors",
        Feature.EVIDENCE: "Compare by LOO",
        Feature.FIT_INDICES: (
            "They need the likelihood of a saturated model, which for ordinal items is an integral "
            "over every item. Use predictive_checks, and the indices of fit"
        ),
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
    }
    comparison_columns = (
        *("n_parameters", "chi_square", "chi_square_scaled", "df", "p_value", "p_value_scaled"),
        *("rmsea_scaled", "cfi_scaled", "tli_scaled", "srmr"),
        *("rmsea_robust", "cfi_robust", "tli_robust"),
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
        _check_n_variables(len(self.coding.names))
        if priors is not None:
            self.require(Feature.MAP)

    def as_fitted(self, model: FactorModel) -> FactorModel:
        """A model that states ordinal items' variances lists those items, and so ignores them."""
        if "residuals" in model.equal and model.parameterization != THETA:
            logger.warning(
                "As in lavaan, equal='residuals' leaves out the ordinal items: under the delta "
                "parameterisation their residual variances are not parameters. To hold those "
                "equal, pass parameterization='theta'."
            )
        if not model.is_text:
            return model
        ordinal = tuple(self.coding.ordinal)
        ignored = replace(model, ordinal=False).text.ignored_variances(ordinal)
        if not ignored:
            return model
        logger.warning(
            "The stated variances of %s are ignored, as in lavaan: an ordinal item's residual "
            "variance is 1 minus what the factors explain. To keep them, pass "
            "parameterization='theta', or treat the items as continuous, with %s.",
            listing([term.lhs for term in ignored], most=6),
            AS_CONTINUOUS,
        )
        return replace(model, ordinal=ordinal)

    def objective(self, data: GroupedMoments, can_rotate: bool) -> LeastSquares:
        assert data.items is not None
        objective = LeastSquares.of(data.labels, samples_of(data.items))
        for label, sample in zip(data.labels, objective.samples):
            if len(alone := sample.layout.variables[sample.statistics.unconnected]):
                raise ValueError(
                    f"{_where(label)}{listing(self.coding.names[j] for j in alone)}: too few "
                    "observations have them together with any other variable to give a "
                    "correlation. Drop them."
                )
        return objective

    def table(
        self,
        data: GroupedMoments,
        model: FactorModel,
        priors: Priors | None,
        objective: LeastSquares | None,
    ) -> ParameterTable:
        """The whole table. Without an objective, it keeps the thresholds that have no statistic."""
        table = super().table(data, model, priors, objective)
        if objective is None:
            return table
        return without_unknown(table, objective, model.parameterization == THETA)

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
        check_distances(problem)
        check_origins_and_units(problem, model.parameterization == THETA)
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
        objective, table = problem.objective, problem.table
        cuts = cuts_of(table, table.values(best.theta), self.coding)
        is_crossed = (np.diff(cuts) < 0).any(axis=(0, 2))
        # About an answer that some group never gave, different groups decide the two thresholds,
        # which can then cross by chance.
        is_crossed[[j for sample in objective.samples for j, _ in sample.unused]] = False
        if is_crossed.any():
            items = listing(self.coding.names[j] for j in np.flatnonzero(is_crossed))
            raise ValueError(
                f"The model puts the thresholds of {items} out of order. Free some, or "
                "change their values."
            )
        latent = {
            label: replace(own, weighting=seen.weighting, clustering=seen.clustering)
            for (label, own), seen in zip(objective.latent.groups.items(), data.groups.values())
        }
        return Estimate(
            model=model,
            data=replace(data, groups=latent, items=None),
            row_sums=_dropout(problem.table, data.items),
            problem=solve.settled(problem, best),
            theta=best.theta,
            value=float(objective.values_by_group(table, best.theta).sum()),
            stationarity=best.stationarity,
        )

    def sampling_error(self, estimate: OrdinalEstimate, robust: bool) -> SamplingError:
        """Always the sandwich: the weights are not the inverse of the statistics' covariance."""
        inflation = estimate.n_obs / self.test_size(estimate)  # as in lavaan
        return estimate.inverse_expected.sandwich(inflation * _row_sums(estimate)[0])

    def error_method(self, estimate: OrdinalEstimate, robust: bool) -> str:
        return (
            "the robust (Huber–White) estimator, with the sampling covariance of the polychoric "
            "correlations"
        )

    def unestimable(self, estimate: OrdinalEstimate) -> list[Any]:
        is_one_sided = np.zeros(len(self.coding.names), dtype=bool)
        for sample in _samples(estimate):
            margins = sample.statistics.margins
            spreads = np.sqrt(sample.statistics.total_covariance.diagonal())
            commonest = np.diff(ndtr(margins.cuts / spreads[:, None]), axis=1).max(axis=1)
            is_rare = np.round(margins.counts * (1 - commonest)) < FEWEST_OTHERS
            is_one_sided[sample.layout.variables] |= margins.is_ordinal & is_rare
        return [self.coding.names[j] for j in np.flatnonzero(is_one_sided)]

    def score_tests(
        self, estimate: OrdinalEstimate, scaling: Scaling, theta: Array, cells: Cells, robust: bool
    ) -> tuple[Array, Array]:
        """lavaan's statistics, but with `robust` or clusters the robust ones."""
        has_clusters = estimate.data.pooled.clustering is not None
        return _as_scaled(estimate, scaling, theta).score_tests(cells, robust or has_clusters)

    def tested_table(self, stated: ParameterTable) -> ParameterTable:
        """Thresholds and scale factors can be tested too."""
        return stated

    def joint_score_tests(
        self, estimate: OrdinalEstimate, scaling: Scaling, theta: Array, hypotheses: list[Array]
    ) -> list[tuple[float, float, int]]:
        return _as_scaled(estimate, scaling, theta).joint_score_tests(hypotheses)

    def difference_test(
        self, narrow: OrdinalEstimate, wide: OrdinalEstimate, of_narrow: Indices, of_wide: Indices
    ) -> tuple[float, int, float]:
        """Satorra's (2000) statistic, as in lavaan's `anova`. The unscaled one is no χ²."""
        df = of_narrow.df - of_wide.df
        correction = _linearized(wide).difference_from(_linearized(narrow)).correction(df)
        return correction.apply(of_narrow.chi_square - of_wide.chi_square), df, np.nan

    def has_nested_own_parameters(self, narrow: OrdinalEstimate, wide: OrdinalEstimate) -> bool:
        """Models of different groups fit different statistics."""
        return narrow.data.labels == wide.data.labels

    def implied_problem(self, narrow: OrdinalEstimate, wide: OrdinalEstimate) -> Problem:
        """Least squares, since μ and Σ depend on how each model scales the latent responses."""
        implied, samples = narrow.problem.objective.implied(narrow.problem.table, narrow.theta), []
        for one, sample in zip(implied, _samples(wide)):
            exact = (one.sample.observed - one.residuals)[sample.places_in(one.sample)]
            samples.append(ExactSample(sample.coding, sample.is_used, sample.statistics, exact))
        return replace(wide.problem, objective=LeastSquares.of(wide.data.labels, tuple(samples)))

    def with_rows(self, estimate: OrdinalEstimate, data: GroupedMoments) -> OrdinalEstimate:
        if data.items is None or _samples(estimate)[0].statistics.influence:
            return estimate
        return _with_samples(estimate, samples_of(data.items))

    def shuffled_correlations(
        self, data: GroupedMoments, size: int, rng: np.random.Generator
    ) -> tuple[Array, Iterator[Array]]:
        """The latent correlations, an unknown one being 0."""

        def shuffled(items: Items) -> Iterator[Array]:
            with progress.task("Parallel analysis", "replicates", total=size) as task:
                for _ in range(size):
                    yield np.nan_to_num(Correlations.of(items.shuffled(rng)).matrix)
                    task.advance()

        assert data.items is not None
        _check_n_variables(len(self.coding.names))
        return np.nan_to_num(Correlations.of(data.items).matrix), shuffled(data.items)

    def count_statistics(self, estimate: OrdinalEstimate) -> int:
        """The correlations, thresholds and slopes, and the continuous means and variances."""
        return sum(int(np.count_nonzero(sample.weights)) for sample in _samples(estimate))

    def count_parameters(self, estimate: OrdinalEstimate) -> int:
        """Each constraint on an item's latent response takes up one of θ."""
        n_held = sum(int(is_held(one, estimate.problem.table).sum()) for one in _samples(estimate))
        return estimate.n_effective_parameters - n_held

    def count_pairs(self, estimate: OrdinalEstimate) -> int:
        return sum(sample.statistics.n_pairs for sample in _samples(estimate))

    def has_mean_structure(self, estimate: OrdinalEstimate) -> bool:
        return True

    def test_size(self, estimate: OrdinalEstimate) -> int:
        return estimate.n_obs - len(estimate.data.groups)

    def why_unsaturated(self, estimate: OrdinalEstimate) -> str:
        return ""

    def saturated_value(self, estimate: OrdinalEstimate) -> float:
        return 0.0

    def independence_value(self, estimate: OrdinalEstimate) -> float:
        squares = [(one.weights * one.observed**2)[one.is_pair].sum() for one in _samples(estimate)]
        return -float(estimate.problem.objective.sizes @ squares) / 2

    def observed_moments(self, estimate: OrdinalEstimate, group: int) -> tuple[Array, Array]:
        table, sample = estimate.problem.table, _samples(estimate)[group]
        units = own_scale(sample, estimate.problem.data)[0]
        units = units * scales_of(table, table.values(estimate.theta))[group]
        correlations = sample.among_all(sample.statistics.residual_correlations)
        return np.full(len(units), np.nan), correlations / np.outer(units, units)

    def fitted_covariance(self, estimate: OrdinalEstimate, group: int) -> Array:
        """Given any covariates, as the observed one is."""
        table = estimate.problem.table
        matrices = table.matrices(estimate.theta).take(group)
        return given_covariates(table, matrices, matrices.mean()).covariance(table.correlated)

    def corrections(self, estimate: OrdinalEstimate) -> tuple[Correction, Correction]:
        model, baseline = (Mixture(*sums) for sums in _row_sums(estimate)[1].tolist())
        return model.correction(self.df(estimate)), baseline.correction(self.count_pairs(estimate))

    def misfit(self, estimate: OrdinalEstimate, tested: Misfit) -> Misfit | str:
        """What maximum likelihood would show of the latent responses' covariances."""
        if reason := _why_no_normal_misfit(estimate):
            return reason
        _row_sums(estimate)
        if (found := estimate.row_sums.get("normal_misfit")) is None:
            return "they need the raw data"
        if np.isnan(found).any():
            return "the observed or fitted polychoric correlations are not positive definite"
        # As in lavaan, the degrees of freedom are those that the covariances alone would leave.
        table, df = estimate.problem.table, tested.df
        df += int(np.isin(table.cells.op[table.first_cells], [INTERCEPT, THRESHOLD]).sum())
        for one in _samples(estimate):
            is_counted = (one.weights > 0) | is_held(one, table)
            df -= int(is_counted[len(one.layout.first) :].sum())
        if df <= 0:
            return "the correlations alone leave no degrees of freedom"
        return Misfit(df, *found.ravel().tolist())._replace(is_partial=df < tested.df)

    def forms(self, estimate: OrdinalEstimate) -> tuple[Forms, ...]:
        return tuple(
            Forms.covering(
                ~np.isnan(one.among_all(one.statistics.correlations)), one.statistics.n_obs
            )
            for one in _samples(estimate)
        )

    def normal_data(self, estimate: OrdinalEstimate) -> None:
        return None

    def efficiency(self, estimate: OrdinalEstimate) -> float:
        return float(np.median(self.reliability(estimate)) ** 2)

    def reliability(self, estimate: OrdinalEstimate) -> Array:
        """An item tells about as much as its latent response would with this reliability.

        A normal correlation's variance, over that of a pair of items, is the product of theirs.
        """
        if not self.count_pairs(estimate):
            return super().reliability(estimate)
        by_group = []
        for sample in _samples(estimate):
            found = sample.statistics
            ratios = found.weights * (1 - found.residual_correlations**2) ** 2
            np.fill_diagonal(ratios, np.nan)
            by_group.append(sample.among_all(ratios))
        pairs = np.ma.masked_invalid(np.hstack(by_group))
        typical = np.ma.median(pairs)
        shares = np.minimum(np.ma.median(pairs, axis=1).filled(typical) / np.sqrt(typical), 1)
        shares[list(estimate.problem.table.covariates)] = 1
        return shares

    def can_fit(self, data: GroupedMoments) -> bool:
        return data.items is not None

    def has_every_pair(self, estimate: OrdinalEstimate) -> bool:
        p = len(self.coding.names) - len(estimate.problem.table.covariates)
        return self.count_pairs(estimate) == len(_samples(estimate)) * math.comb(p, 2)

    @property
    def categories(self) -> dict[Any, list[Any]]:
        coding = self.coding
        return {name: list(own) for name, own in zip(coding.names, coding.categories) if own}

    def cuts(self, estimate: OrdinalEstimate) -> Array:
        """An item has no cuts in a group that was not asked it, and no part in sums or scores."""
        table = estimate.problem.table
        cuts = cuts_of(table, table.values(estimate.theta), self.coding)
        cuts = shifted_cuts(cuts, _drifts(estimate))
        cuts[np.array([~one.is_used.any(axis=1) for one in _samples(estimate)]), 1:] = FAR
        return np.maximum.accumulate(cuts, axis=-1)

    def answer_covariances(self, cuts: Array) -> AnswerCovariances:
        return AnswerScores.of(self.coding, cuts).covariance

    def sample_answer_covariance(self, estimate: OrdinalEstimate, group: int) -> Array:
        sample = _samples(estimate)[group]
        return sample.among_all(sample.statistics.answer_covariance)

    def values_by_group(self, estimate: OrdinalEstimate) -> Array:
        return estimate.problem.objective.values_by_group(estimate.problem.table, estimate.theta)

    def standardized_rows(self, estimate: OrdinalEstimate, rows: Any) -> tuple[Array, Any]:
        (values, index), shared = self.coding.encode(rows), estimate.problem.data
        standardized = (values - shared.center) / shared.scale
        return np.where(self.coding.is_ordinal, values, standardized), index

    def factor_scores(
        self, estimate: OrdinalEstimate, group: int, matrices: Matrices, values: Array, method: str
    ) -> Array:
        """The mode of each row's factors given its answers: lavaan's `EBM`.

        An answer beyond all those of its group counts as the nearest of them.
        """
        if method != "regression":
            self.require(Feature.BARTLETT_SCORES, f"method={method!r}")
        cuts, is_ordinal = self.cuts(estimate)[group], self.coding.is_ordinal
        ends = np.sum(cuts <= -FAR, axis=1) - 1, np.sum(cuts < FAR, axis=1) - 1
        values = np.where(is_ordinal, values.clip(*ends), values + _drifts(estimate)[group])
        answers = Answers.of(values, cuts, is_ordinal)
        reduction = Reduction.of(matrices, estimate.problem.table.correlated)
        modes = posterior_modes(answers, reduction.point)[0][:, : estimate.model.n_factors]
        return matrices.factor_mean() + modes @ reduction.disturbance_root.T

    def determinacy(self, estimate: OrdinalEstimate, group: int, matrices: Matrices) -> Array:
        """The determinacies are simulated, since categories tell less than latent responses."""
        rng = np.random.default_rng(0)
        reduction = Reduction.of(matrices, estimate.problem.table.correlated)
        loadings, uniquenesses, mean = reduction.point
        factors = rng.standard_normal((SIMULATED_ROWS, loadings.shape[1]))
        residuals = np.sqrt(uniquenesses) * rng.standard_normal((SIMULATED_ROWS, len(mean)))
        responses = mean + factors @ loadings.T + residuals
        answers = answers_to(responses, self.cuts(estimate)[group])
        rows = np.where(self.coding.is_ordinal, answers, responses)
        true = factors[:, : estimate.model.n_factors] @ reduction.disturbance_root.T
        scores = self.factor_scores(estimate, group, matrices, rows, "regression")
        scores -= scores.mean(axis=0)
        sizes = np.linalg.norm(true, axis=0) * np.linalg.norm(scores, axis=0)
        return np.sum(true * scores, axis=0) / np.where(sizes > 0, sizes, 1)

    def estimator(self, estimate: OrdinalEstimate) -> str:
        return "Weighted least squares for ordinal items (WLSMV)"

    def describe_data(self, estimate: OrdinalEstimate, group: int | None = None) -> str:
        samples = _samples(estimate) if group is None else [_samples(estimate)[group]]
        n, p = sum(one.statistics.n_obs for one in samples), len(self.coding.names)
        n_missing = int(n * p - sum(one.statistics.margins.counts.sum() for one in samples))
        counts = count(n, "observation"), count(p, "variable"), count(n_missing, "missing value")
        return ", ".join(counts) + (estimate.data.describe_groups() if group is None else "")

    def describe_scale(self, table: ParameterTable) -> str:
        scale = "on the latent scale" if table.restricts_means else "standardised"
        return f"{scale} for ordinal variables, and otherwise {IN_UNITS}"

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
                f"Nearly every observation has the same response to {listing(one_sided)}. The "
                "loadings of such an item are underestimated, and have no standard errors. Drop "
                "the item, or use Bayesian estimation."
            )
        for label, sample in zip(estimate.data.labels, _samples(estimate)):
            notes = _category_notes(sample) + _correlation_notes(sample.statistics)
            found += [_where(label) + note for note in notes]
        if any(
            (one.statistics.margins.counts < one.statistics.n_obs).any()
            for one in _samples(estimate)
        ):
            found.append(
                "Each correlation uses the observations that have both its variables (pairwise "
                "deletion). That is unbiased if values are missing completely at random. Bayesian "
                "estimation assumes only that they are missing at random."
            )
        return found

    def biasing_means(self, estimate: OrdinalEstimate) -> list[Any]:
        return list(compress(self.coding.names, estimate.row_sums.get("selectively_missing", ())))

    def without_rows(self, estimate: OrdinalEstimate) -> OrdinalEstimate:
        _row_sums(estimate)
        samples = (
            replace(sample, statistics=replace(sample.statistics, influence=None))
            for sample in _samples(estimate)
        )
        return _with_samples(estimate, tuple(samples))

    @property
    def attrs(self) -> dict[str, str]:
        return {"coding": self.coding.to_json()}

    def saved(self, estimate: OrdinalEstimate) -> dict[str, Array]:
        objective = estimate.problem.objective
        saved = {"multipliers": objective.multipliers, "stiffness": np.array(objective.penalty)}
        for group, sample in enumerate(objective.samples):
            own = {name: getattr(sample.statistics.margins, name) for name in SAVED_MARGINS}
            own |= {name: getattr(sample.statistics, name) for name in SAVED_STATISTICS}
            own["is_used"] = sample.is_used
            saved |= {_saved_as(name, group): array for name, array in own.items()}
        return saved

    def restored(
        self, data: GroupedMoments, saved: dict[str, Array], can_rotate: bool
    ) -> LeastSquares:
        n_answers, samples = self.coding.n_categories.clip(1), []
        all_used = np.arange(n_answers.max()) < n_answers[:, None]
        for group, moments in enumerate(data.groups.values()):
            of_margins, of_statistics = (
                {name: saved[key] for name in names if (key := _saved_as(name, group)) in saved}
                for names in (SAVED_MARGINS, SAVED_STATISTICS)
            )
            is_used = saved.get(_saved_as("is_used", group), all_used)
            coding = coding_of(self.coding, is_used)
            margins = Margins(coding.is_ordinal, **of_margins)
            arrays: dict[str, Any] = _plain_weights(margins, moments.n_obs) | of_statistics
            statistics = Statistics(coding, margins, moments.n_obs, **arrays)
            samples.append(Sample(self.coding, is_used, statistics))
        return replace(
            LeastSquares.of(data.labels, tuple(samples)),
            multipliers=np.atleast_2d(saved["multipliers"]),
            penalty=float(saved["stiffness"]),
        )


def _plain_weights(margins: Margins, n: int) -> dict[str, Any]:
    """The weights for independent rows of equal weight, which files of format 2 do not hold."""
    shares, cuts = margins.counts / n, margins.thresholds[margins.threshold_places]
    precisions = density(cuts) ** 2 / (ndtr(cuts) * ndtr(-cuts)).clip(np.finfo(float).tiny)
    return {
        "mean_weights": shares * ~margins.is_ordinal,
        "threshold_weights": shares[margins.threshold_places[0]] * precisions,
    }


def _saved_as(name: str, group: int) -> str:
    return f"{name}_of_group_{group}" if group else name


def _drifts(estimate: OrdinalEstimate) -> Array:
    """The shifts (groups, p) that make the thresholds and intercepts right at the covariates' mean.

    Free ones are the sample's where the covariates are 0. Wherever the model's slopes are not the
    sample's, they miss the observations by more the farther those lie from 0.
    """
    table = estimate.problem.table
    is_restricted = (table.cells.op == THRESHOLD) & (table.is_tied | ~table.is_free)
    if not table.covariates or is_restricted.any():
        return np.zeros((len(table.groups), table.n_variables))
    drifts = np.array(
        [one.drift for one in estimate.problem.objective.implied(table, estimate.theta)]
    )
    drifts[:, table.covariates] = 0
    return drifts


def _samples(estimate: OrdinalEstimate) -> tuple[Sample, ...]:
    return estimate.problem.objective.samples


def _dropout(table: ParameterTable, items: Items | None) -> dict[str, Array]:
    """For `row_sums`: which items are selectively missing, if that can bias a latent mean."""
    factor = table.cells.row - table.n_variables
    is_mean = (table.cells.op == INTERCEPT) & (factor >= 0) & (factor < table.n_latent)
    if items is None or not table.is_estimated[is_mean].any():
        return {}
    found = selectively_missing(items)
    return {"selectively_missing": np.array([float(name in found) for name in items.coding.names])}


def _with_samples(estimate: OrdinalEstimate, samples: tuple[Sample, ...]) -> OrdinalEstimate:
    objective = replace(estimate.problem.objective, samples=samples)
    return replace(estimate, problem=replace(estimate.problem, objective=objective))


def _linearized(estimate: OrdinalEstimate) -> Linearized:
    return Linearized(estimate.problem.objective, estimate.problem.table, estimate.theta)


def _as_scaled(estimate: OrdinalEstimate, scaling: Scaling, theta: Array) -> Linearized:
    """The linearised model, with the factors scaled as `scaling` and θ have them."""
    problem, structure = estimate.problem, scaling.working.structure
    table = structure.joined(problem.table.take(~problem.table.cells.is_structural))
    theta = np.append(theta[: structure.n_parameters], estimate.theta[problem.n_structural :])
    return Linearized(problem.objective, table, theta)


def _row_sums(estimate: OrdinalEstimate) -> list[Array]:
    """The score's covariance and the mixtures. The robust indices' sums share their work."""

    def compute() -> tuple[Any, ...]:
        linearized = _linearized(estimate)
        if not _why_no_normal_misfit(estimate):
            estimate.row_sums["normal_misfit"] = linearized.normal_misfit()
        return linearized.row_sums()

    return estimate.kept(["score_covariance", "mixtures"], compute)


def _why_no_normal_misfit(estimate: OrdinalEstimate) -> str:
    if estimate.problem.table.covariates:
        return "they are not defined for ordinal items with covariates"
    if any(len(one.statistics.unpaired) for one in _samples(estimate)):
        return "some pairs of items have no correlation"
    return ""


def _where(label: Any) -> str:
    return "" if label is None else f"In group {visible(label)}: "


def _category_notes(sample: Sample) -> list[str]:
    names, categories = sample.coding.names, sample.coding.categories
    if not sample.unused:
        return []
    unused = (f"{categories[j][answer]} to {names[j]}" for j, answer in sample.unused)
    return [
        f"No observation has the response {listing(unused, PAIRS_NAMED)}. No categories were "
        "merged. Each empty category leaves one threshold without a sample statistic, and that "
        "threshold is estimated only if it is constrained equal to another."
    ]


def _correlation_notes(statistics: Statistics) -> list[str]:
    def named(pairs: Array) -> str:
        names = statistics.coding.names
        return listing((f"{names[i]} with {names[j]}" for i, j in pairs), PAIRS_NAMED)

    found = []
    if remote := list(compress(statistics.coding.names, statistics.margins.is_remote)):
        found.append(
            f"The values of {listing(remote)} lie over {REMOTE} standard deviations from 0. "
            "Thresholds and intercepts are fitted at the mean, and not at 0 as lavaan would."
        )
    if separated := [statistics.coding.names[j] for j in statistics.margins.separated]:
        found.append(
            f"The covariates rule out a response to {listing(separated)} for some observations "
            "(separation), which would make a slope infinite. A weak prior keeps it finite, so "
            "such slopes are only approximate."
        )
    if len(pairs := statistics.at_limit):
        found.append(
            f"The correlation is at its limit, ±{LARGEST}, for {named(pairs)}. The data are "
            "consistent with a perfect correlation. Drop or merge one of each pair."
        )
    if len(pairs := statistics.corrected):
        found.append(
            f"Empty cells would make the correlation ±1 for {named(pairs)}. Half a count was added "
            "to one cell, as lavaan does for 2 × 2 tables, so such correlations are only "
            "approximate."
        )
    if (least := statistics.least_eigenvalue) < 0:
        found.append(
            "The correlation matrix is not positive definite (smallest eigenvalue "
            f"{figure(least)}), which can happen with pairwise estimates. It is fitted as it is, "
            "since least squares does not invert it."
        )
    if len(pairs := statistics.unpaired):
        found.append(
            f"Fewer than {FEWEST_ROWS} observations have both variables for {named(pairs)}. The "
            "fit and its degrees of freedom leave out such pairs."
        )
    return found


def _check_n_variables(p: int) -> None:
    remedy = f"Select fewer, or treat them as continuous, with {AS_CONTINUOUS}."
    limits.require(p, limits.ORDINAL_VARIABLES, "variables for an ordinal model", remedy)
