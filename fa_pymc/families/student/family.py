"""The Student t family: maximum likelihood, from starts that reweighted Gaussian fits give."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.row_sources import Chunk, KeptRows
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import FINAL_SCORE
from fa_pymc.data.weights import weigh
from fa_pymc.families.family import Family
from fa_pymc.families.normal.family import FAMILY as NORMAL
from fa_pymc.families.refusals import Feature
from fa_pymc.families.student.likelihood import (
    StudentLikelihood,
    StudentTerms,
    Unrestricted,
    fit_unrestricted,
    nu_at,
    row_scores,
    terms_at,
    unrestricted_trace,
)
from fa_pymc.families.student.tails import LEAST_NU, MOST_NU, Distances, nu_prior
from fa_pymc.gaussian.objective import GaussianLikelihood
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Indices
from fa_pymc.inference.row_scores import SolvedRows
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize.blocks import Matrix, rescaled
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search, continued
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM, NU, Term, mistake
from fa_pymc.spec.table import Cells, ParameterTable

ROUGH_NU = 4.0  # for the first weights
N_REWEIGHTINGS = 2  # quick fits that improve the weights before the search
N_FINALISTS = 6  # of the search's optima
START_FLOOR = 1e-4  # as a share of the weighted variance, which keeps a start off the true bound
# Outliers can inflate a variance until the lower bound, a share of it, is above the true
# uniqueness. The bound is lowered so that it reflects no more inflation than this.
MOST_INFLATION = 100
MOST_WORK = 2e8  # patterns of missing values × p³, which each step of the saturated fit costs
MOST_TRACE_WORK = 1e9  # patterns × the saturated model's parameters², for the scaled test
NOT_FITTED = Unrestricted(np.nan, np.empty(0), np.empty(0))

type StudentEstimate = Estimate[StudentLikelihood]


@dataclass(frozen=True)
class StudentT(Family[StudentLikelihood]):
    """Multivariate t rows given any covariates, with the scale matrix Σ. Groups share one ν."""

    theory = "Student t theory"
    remedies: ClassVar = {
        Feature.SUMMARIES: (
            "It reweights each observation at every step, so it needs the raw data in memory. Give "
            "a DataFrame or an array, or use family='normal'"
        ),
    }

    def refusal(self, subject: str, feature: Feature) -> str:
        return f"{subject} is not offered for family='student'. {self.remedies[feature]}."

    @property
    def distribution(self) -> Any:
        from fa_pymc.families.student.distribution import StudentDistribution

        return StudentDistribution()

    @property
    def sampler(self) -> Any:
        from fa_pymc.families.student.sampler import StudentSampler

        return StudentSampler()

    @property
    def pymc(self) -> Any:
        from fa_pymc.families.student.pymc_form import StudentPyMCForm

        return StudentPyMCForm()

    def check_nu(self, term: Term) -> None:
        if not LEAST_NU <= term.values[0] <= MOST_NU:
            raise mistake(term.line, f"nu must be between {LEAST_NU} and {MOST_NU:,.0f}.")

    def check_terms(self, model: FactorModel, priors: Priors | None) -> None:
        if priors is None or (prior := priors.terms.get(NU)) is None:
            return
        if any(term.op == DEGREES_OF_FREEDOM for term in model.family_terms):
            raise ValueError("The model fixes nu, so it takes no prior. Drop one of the two.")
        lower, upper = prior.support
        if lower < 0 or lower >= MOST_NU or upper <= LEAST_NU:
            raise ValueError(
                f"The prior of nu must be positive, and allow values between {LEAST_NU} and "
                f"{MOST_NU:,.0f}; got {prior}."
            )

    def objective(self, data: GroupedMoments, can_rotate: bool) -> StudentLikelihood:
        if any(own.source is None or own.source.can_change for own in data.groups.values()):
            self.require(Feature.SUMMARIES)
        kept = [moments.rows_in_memory() for moments in data.groups.values()]
        return replace(
            self.restored(data, {}, can_rotate),
            rows=tuple(own.values for own in kept),
            row_weights=tuple(
                np.ones(len(own.values)) if own.weights is None else own.weights for own in kept
            ),
            row_clusters=tuple(own.clusters for own in kept),
        )

    def has_nested_own_parameters(self, narrow: Estimate, wide: Estimate) -> bool:
        """A free ν can take any value, and a fixed one only its own. It is a table's last cell."""
        of_narrow, of_wide = narrow.problem.scaling.stated, wide.problem.scaling.stated
        is_same = not of_narrow.is_free[-1] and of_narrow.offset[-1] == of_wide.offset[-1]
        return bool(of_wide.is_free[-1] or is_same)

    def own_cells(self, table: ParameterTable) -> Cells:
        first = np.zeros(1, dtype=int)
        return Cells(np.array([DEGREES_OF_FREEDOM]), first, first, first)

    def lowest_variance(self, floor: float, objective: StudentLikelihood) -> float:
        scale = objective.data.scale
        spreads = np.min([_robust_spreads(rows, scale) for rows in objective.rows], axis=0)
        return floor * min(1, MOST_INFLATION * (spreads / scale).min() ** 2)

    def search(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[StudentLikelihood],
        n_starts: int | None,
        rng: np.random.Generator,
        on_engine: Callable[[Problem], Problem] = lambda normal: normal,
    ) -> Search:
        """The optima that are uphill of those of a Gaussian search on reweighted rows.

        `on_engine` may give each Gaussian problem another implementation of its density.
        """
        objective = problem.objective
        outcomes = np.setdiff1d(np.arange(problem.data.n_variables), problem.table.covariates)
        scale = problem.data.scale[outcomes]
        weights = [_rough_weights(rows[:, outcomes], scale) for rows in objective.rows]
        for _ in range(N_REWEIGHTINGS):
            starts, _ = _normal_optima(data, model, problem, weights, 1, rng, on_engine)
            weights = objective.terms(problem.table, starts[0]).weights
        starts, found = _normal_optima(data, model, problem, weights, n_starts, rng, on_engine)
        with one_blas_thread():
            return continued(
                problem, found, partial(self.climb, problem, tolerance=FINAL_SCORE), starts
            )

    def estimate(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[StudentLikelihood],
        best: Solution,
    ) -> StudentEstimate:
        table = problem.table
        is_heaviest = nu_at(table, best.theta) == LEAST_NU
        residuals = np.arange(table.n_variables)  # a structural column's is that of its factor
        residuals[list(table.structural_columns)] = table.factors_of(table.structural_columns)
        on_floor = problem.variances_on_floor(best.theta)[:, np.delete(residuals, table.covariates)]
        if (is_heaviest and on_floor.any()) or on_floor.all(axis=1).any():
            if data.pooled.weighting is not None:
                raise ValueError(
                    "The Student t likelihood has no maximum for these data. So much of the "
                    "sampling weight is on one observation, or on identical ones, that the "
                    "variances go to zero. Trim the largest weights, or use family='normal', whose "
                    "standard errors are robust."
                )
            raise ValueError(
                "The Student t likelihood has no maximum for these data. So many observations have "
                "the same values, such as all zeros, that the variances go to zero. Use "
                "family='normal', whose standard errors are robust, or ordinal=True if the "
                "variables are rating scales."
            )
        return super().estimate(data, model, problem, best)

    def sampling_error(self, estimate: StudentEstimate, robust: bool) -> SamplingError:
        information, score_covariance = _information_and_scores(estimate)
        error = estimate.inverse(information, is_expected=False)
        return error.sandwich(score_covariance) if robust else error

    def error_method(self, estimate: StudentEstimate, robust: bool) -> str:
        source = "the robust (Huber–White) estimator" if robust else "the observed information"
        return f"{source} of the Student t likelihood"

    def cell_derivatives(
        self, estimate: StudentEstimate, group: int, moves: CellDerivatives
    ) -> tuple[Array, Array]:
        objective, size = estimate.problem.objective, len(moves.a) + _is_nu_estimated(estimate)
        table, stack = estimate.problem.table, objective.row_stacks[group]
        nu, point = nu_at(table, estimate.theta), estimate.points.take(group)
        terms = StudentTerms.at([stack], [point], table.covariates, nu)
        score, information = objective.expected_derivatives(terms, 0, moves)
        return score[:size], information[:size, :size]

    def row_scores(
        self, estimate: StudentEstimate, rows: SolvedRows, moves: CellDerivatives
    ) -> Array:
        table = estimate.problem.table
        scores = row_scores(nu_at(table, estimate.theta), table.covariates, rows, moves)
        return scores[:, : len(moves.a) + _is_nu_estimated(estimate)]

    def traces(self, estimate: StudentEstimate) -> Array | str:
        """The test is scaled only with weights or clusters."""
        if estimate.data.pooled.is_simple_sample:
            return ""
        return _why_unscaled(estimate) or estimate.kept(["traces"], lambda: [_traces(estimate)])[0]

    def difference_test(
        self, narrow: StudentEstimate, wide: StudentEstimate, of_narrow: Indices, of_wide: Indices
    ) -> tuple[float, int, float]:
        """A fixed ν has its own saturated model, so its test is scaled by the fits' own traces."""
        statistic, df, scaled = super().difference_test(narrow, wide, of_narrow, of_wide)
        if _fixed_nu(narrow) == _fixed_nu(wide):
            return statistic, df, scaled
        if wide.data.pooled.is_simple_sample or not _is_nu_estimated(wide) or _why_unscaled(wide):
            return statistic, df, np.nan
        added = _fitted_trace(wide, has_nu=True) - _fitted_trace(narrow, has_nu=False)
        return statistic, df, statistic * df / added if added > 0 else np.nan

    def why_unsaturated(self, estimate: StudentEstimate) -> str:
        if np.isfinite(_unrestricted(estimate, "saturated").log_likelihood):
            return ""
        unreached = "the saturated t model has no maximum that could be reached"
        return _why_not_tried(estimate) or unreached

    def saturated_value(self, estimate: StudentEstimate) -> float:
        saturated = _unrestricted(estimate, "saturated")
        return saturated.log_likelihood + estimate.problem.data.log_jacobian

    def independence_value(self, estimate: StudentEstimate) -> float:
        diagonal = _unrestricted(estimate, "diagonal")
        return diagonal.log_likelihood + estimate.problem.data.log_jacobian

    def observed_moments(self, estimate: StudentEstimate, group: int) -> tuple[Array, Array]:
        """The location and the scale matrix of the saturated t model."""
        if reason := self.why_unsaturated(estimate):
            raise ValueError(f"There are no residuals: {reason}.")
        unpaired = estimate.data.groups[estimate.data.labels[group]].standardized.unpaired()
        saturated = _unrestricted(estimate, "saturated")
        return saturated.means[group], np.where(unpaired, np.nan, saturated.scales[group])

    def normal_data(self, estimate: StudentEstimate) -> None:
        return None

    def efficiency(self, estimate: StudentEstimate) -> float:
        table = estimate.problem.table
        nu, p = nu_at(table, estimate.theta), table.n_variables - len(table.covariates)
        return super().efficiency(estimate) * (1 - 2 / (nu + p + 2))

    def can_fit(self, data: GroupedMoments) -> bool:
        return all(moments.source is not None for moments in data.groups.values())

    def values_by_group(self, estimate: StudentEstimate) -> Array:
        def compute() -> list[Array]:
            terms = estimate.problem.objective.terms(estimate.problem.table, estimate.theta)
            return [terms.log_likelihoods + estimate.data.log_jacobians]

        return estimate.kept(["log_likelihoods"], compute)[0]

    def estimator(self, estimate: StudentEstimate) -> str:
        return f"{super().estimator(estimate)} for Student t data"

    def describe_objective(
        self, estimate: StudentEstimate, value: float, discrepancy: float
    ) -> str:
        nu = nu_at(estimate.problem.table, estimate.theta)
        sentence = f"Log-likelihood {value:.4f}, {self.df(estimate)} degrees of freedom."
        is_free = estimate.problem.table.is_free[-1]
        if is_free and nu == MOST_NU:
            return (
                f"{sentence} ν is at its upper bound, {MOST_NU:,.0f}, so the normal family fits as "
                "well."
            )
        tails = f"The t distribution has ν = {nu:.3g}"
        if not is_free:
            tails += ", which the model fixes"
        elif nu == LEAST_NU:
            tails += ", which is its lower bound"
        if is_free and estimate.problem.priors is not None:
            tails += f", under the prior {nu_prior(estimate.problem.priors)}"
        covariance = "the data have no finite covariance"
        if nu > 2:
            covariance = f"the covariance is {nu / (nu - 2):.3g} times Σ"
        given = " given the covariates" if estimate.problem.table.covariates else ""
        return f"{sentence} {tails}. The estimates are of the scale matrix Σ{given}; {covariance}."

    def without_rows(self, estimate: StudentEstimate) -> StudentEstimate:
        problem = estimate.problem
        if not problem.objective.rows:
            return estimate
        self.values_by_group(estimate)
        if not self.why_unsaturated(estimate) and problem.priors is None:
            _unrestricted(estimate, "diagonal")
            if self.df(estimate) > 0:
                self.traces(estimate)
        if problem.priors is None and problem.largest_block <= limits.DENSE_PARAMETERS:
            _information_and_scores(estimate)
        objective = replace(problem.objective, rows=(), row_weights=(), row_clusters=())
        bare = replace(problem, objective=objective)
        return replace(estimate, data=estimate.data.without_rows(), problem=bare)

    def restored(
        self, data: GroupedMoments, saved: dict[str, Array], can_rotate: bool
    ) -> StudentLikelihood:
        return StudentLikelihood(data.pooled.standardized, GaussianLikelihood.of(data), rows=())


FAMILY = StudentT()


def _normal_optima(
    data: GroupedMoments,
    model: FactorModel,
    problem: Problem[StudentLikelihood],
    weights: list[Array],
    n_starts: int | None,
    rng: np.random.Generator,
    on_engine: Callable[[Problem], Problem],
) -> tuple[list[Array], Search]:
    """The Gaussian search on rows with these weights, and its best optima as the problem's θ."""
    objective = problem.objective
    chunks = map(Chunk, objective.rows, map(np.multiply, objective.row_weights, weights))
    groups = {
        label: weigh(replace(moments, source=KeptRows(chunk)))
        for (label, moments), chunk in zip(data.groups.items(), chunks)
    }
    weighted, shared = GroupedMoments(groups), problem.data
    shrinkage = (shared.variance / weighted.pooled.standardized.variance).max()
    floor = max(START_FLOOR, min(2 * problem.floor * shrinkage, 0.5))
    normal = NORMAL.pose(weighted, model, problem.priors, floor)
    if problem.can_rotate:  # whose solvers are much quicker without priors
        normal = replace(normal, priors=None)
    as_normal = replace(model, family="normal")
    found = NORMAL.search(weighted, as_normal, on_engine(normal), n_starts, rng)
    starts = [
        problem.start_at(normal.scaling.stated_values(optimum.theta))
        for optimum in found.optima[:N_FINALISTS]
    ]
    return starts, found


def _quantiles(rows: Array, levels: Any) -> Array:
    """The quantiles of each column; 0 for a column that this group was not asked."""
    if not np.isnan(rows).any():  # `nanquantile` takes the columns one by one
        return np.quantile(rows, levels, axis=0)
    return np.nanquantile(np.where(np.isnan(rows).all(axis=0), 0, rows), levels, axis=0)


def _robust_spreads(rows: Array, otherwise: Array) -> Array:
    """About each column's standard deviation, from its 10% and 90% quantiles if they differ."""
    lower, upper = _quantiles(rows, [0.1, 0.9])
    return np.where(upper > lower, (upper - lower) / 2.56, otherwise)


def _rough_weights(rows: Array, scale: Array) -> Array:
    """The rows' t weights as if the columns were uncorrelated."""
    scores = (rows - _quantiles(rows, 0.5)) / _robust_spreads(rows, scale)
    return Distances.of(np.nansum(scores**2, axis=1), rows).weights(ROUGH_NU)


def _information_and_scores(estimate: StudentEstimate) -> list[Matrix]:
    """The observed information, and the covariance of the score."""
    problem, theta = estimate.problem, estimate.theta

    def compute() -> list[Matrix]:
        return [
            problem.objective.information(problem.table, theta),
            problem.objective.score_covariance(problem.table, theta),
        ]

    return estimate.kept(["information", "score_covariance"], compute)


def _fixed_nu(estimate: StudentEstimate) -> float | None:
    table = estimate.problem.table
    return None if table.is_free[-1] else nu_at(table, estimate.theta)


def _is_nu_estimated(estimate: StudentEstimate) -> bool:
    """Whether ν is neither fixed nor held at one of its limits."""
    table = estimate.problem.table
    return bool(table.is_free[-1]) and LEAST_NU < nu_at(table, estimate.theta) < MOST_NU


def _why_unscaled(estimate: StudentEstimate) -> str:
    if not estimate.converged:
        return "the fit has not converged"
    p, stacks = estimate.problem.data.n_variables, estimate.problem.stacks
    size, n_patterns = p * (p + 3) // 2, sum(len(stack.counts) for stack in stacks)
    if size > limits.SCALED_TEST_PARAMETERS or n_patterns * size**2 > MOST_TRACE_WORK:
        return "the information of the saturated t model is too large to compute"
    if not np.isfinite(_unrestricted(estimate, "diagonal").log_likelihood):
        return "the t model of uncorrelated variables has no maximum that could be reached"
    return ""


def _traces(estimate: StudentEstimate) -> list[float]:
    """tr(A⁻¹B) of the saturated model, the independence model and the fitted one.

    ν counts in all three or in none, since the degrees of freedom leave it out.
    """
    objective, covariates = estimate.problem.objective, estimate.problem.table.covariates
    models = _unrestricted(estimate, "saturated"), _unrestricted(estimate, "diagonal")
    terms = [
        terms_at(objective.row_stacks, found, covariates, _fixed_nu(estimate)) for found in models
    ]
    has_nu = _is_nu_estimated(estimate) and all(LEAST_NU < own.nu < MOST_NU for own in terms)
    return [
        unrestricted_trace(objective, terms[0], models[0], diagonal=False, has_nu=has_nu),
        unrestricted_trace(objective, terms[1], models[1], diagonal=True, has_nu=has_nu),
        _fitted_trace(estimate, has_nu),
    ]


def _fitted_trace(estimate: StudentEstimate, has_nu: bool) -> float:
    information, score_covariance = _information_and_scores(estimate)
    if not has_nu:
        is_kept = 1.0 * (np.arange(len(estimate.theta)) < estimate.problem.n_structural)
        information = rescaled(information, is_kept, is_kept)
    return estimate.inverse(information, is_expected=False).trace(score_covariance)


def _unrestricted(estimate: StudentEstimate, name: str) -> Unrestricted:
    """The "saturated" t model, or the "diagonal" one."""

    def compute() -> Unrestricted:
        if _why_not_tried(estimate):
            return NOT_FITTED
        stacks, nu = estimate.problem.objective.row_stacks, _fixed_nu(estimate)
        covariates = estimate.problem.table.covariates
        return fit_unrestricted(stacks, estimate.points, covariates, name == "diagonal", nu)

    names = [f"{name}_{part}" for part in Unrestricted._fields]
    log_likelihood, means, scales = estimate.kept(names, compute)
    return Unrestricted(float(log_likelihood), means, scales)


def _why_not_tried(estimate: StudentEstimate) -> str:
    n_patterns = sum(len(stack.counts) for stack in estimate.problem.stacks)
    if n_patterns * estimate.problem.data.n_variables**3 > MOST_WORK:
        return "the saturated t model is too large to fit"
    return estimate.data.why_unsaturated
