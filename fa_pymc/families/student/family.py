"""The Student t family: maximum likelihood, from starts that reweighted Gaussian fits give."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.row_sources import Chunk, KeptRows
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.weights import weigh
from fa_pymc.families.family import Family
from fa_pymc.families.normal.family import FAMILY as NORMAL
from fa_pymc.families.refusals import Feature
from fa_pymc.families.student.likelihood import Curvatures, StudentLikelihood, nu_at
from fa_pymc.families.student.tails import LEAST_NU, MOST_NU, NU_PRIOR, Distances
from fa_pymc.families.student.unrestricted import Unrestricted, fit_unrestricted
from fa_pymc.gaussian.objective import GaussianLikelihood
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize import solve
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search, tally
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM
from fa_pymc.spec.table import Cells, ParameterTable

ROUGH_NU = 4.0  # for the first weights
N_REWEIGHTINGS = 2  # quick fits that improve the weights before the search
N_FINALISTS = 6  # of the search's optima
START_FLOOR = 1e-4  # as a share of the weighted variance, which keeps a start off the real floor
# Outliers can swell a variance until the floor, a share of it, is above the real uniqueness. The
# floor is lowered so as to allow for no more swelling than this.
MOST_SWELLING = 100
MOST_WORK = 2e8  # patterns of missing cells × p³, which each step of the saturated fit costs
NOT_FITTED = Unrestricted(np.nan, np.empty(0), np.empty(0))

type StudentEstimate = Estimate[StudentLikelihood]


@dataclass(frozen=True)
class StudentT(Family[StudentLikelihood]):
    """Multivariate t rows, whose Σ is the scale matrix. All groups share one ν."""

    theory = "Student t theory"
    remedies: ClassVar = {
        Feature.WEIGHTS: "Use the same model with family='normal'",
        Feature.SUMMARIES: (
            "It weighs each row anew at every step, so it needs the rows in memory: give a "
            "DataFrame or an array, or use family='normal'"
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

    def check(self, data: GroupedMoments, model: FactorModel, priors: Priors | None) -> None:
        if data.pooled.weighting is not None:
            self.require(Feature.WEIGHTS)

    def objective(self, data: GroupedMoments, can_rotate: bool) -> StudentLikelihood:
        rows = []
        for moments in data.groups.values():
            if moments.source is None or moments.source.can_change:
                self.require(Feature.SUMMARIES)
            rows.append(moments.rows_in_memory().values)
        return replace(self.restored(data, {}, can_rotate), rows=tuple(rows))

    def with_own_cells(self, table: ParameterTable, objective: StudentLikelihood) -> ParameterTable:
        first = np.zeros(1, dtype=int)
        return table.with_free_cells(Cells(np.array([DEGREES_OF_FREEDOM]), first, first, first))

    def lowest_variance(self, floor: float, objective: StudentLikelihood) -> float:
        scale = objective.data.scale
        spreads = np.min([_robust_spreads(rows, scale) for rows in objective.rows], axis=0)
        return floor * min(1, MOST_SWELLING * (spreads / scale).min() ** 2)

    def search(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[StudentLikelihood],
        n_starts: int | None,
        rng: np.random.Generator,
    ) -> Search:
        """The optima that are uphill of those of a Gaussian search on reweighted rows."""
        objective = problem.objective
        weights = [_rough_weights(rows, problem.data.scale) for rows in objective.rows]
        for _ in range(N_REWEIGHTINGS):
            starts, _ = _normal_optima(data, model, problem, weights, 1, rng)
            weights = objective.terms(problem.table, starts[0]).weights
        starts, found = _normal_optima(data, model, problem, weights, n_starts, rng)
        climb = partial(self.climb, problem, tolerance=solve.PRECISE)
        with one_blas_thread():
            ends = solve.climb_finalists(climb, starts, found.counts)
        return replace(tally(ends), n_starts=found.n_starts)

    def graph(self, problem: Problem[StudentLikelihood]) -> Any:
        from fa_pymc.model.engine.student import student_graph

        return student_graph(problem)

    def estimate(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[StudentLikelihood],
        best: Solution,
    ) -> StudentEstimate:
        is_heaviest = nu_at(problem.table, best.theta) == LEAST_NU
        if is_heaviest and problem.variances_on_floor(best.theta).any():
            raise ValueError(
                "The Student t likelihood has no maximum for these rows: so many have the same "
                "values, such as all zeros, that it shrinks to a spike on them. Use "
                "family='normal', whose errors are robust; or ordinal=True, if the columns are "
                "answers on a scale."
            )
        return super().estimate(data, model, problem, best)

    def sampling_error(self, estimate: StudentEstimate, robust: bool) -> SamplingError:
        information, score_covariance = _curvatures(estimate)
        error = estimate.inverse(information, is_expected=False)
        return error.sandwich(score_covariance) if robust else error

    def error_method(self, estimate: StudentEstimate, robust: bool) -> str:
        source = "the sandwich estimator (robust)" if robust else "the observed information"
        return f"{source} of the Student t likelihood"

    def score_tests(
        self, estimate: StudentEstimate, scaling: Scaling, theta: Array, cells: Cells
    ) -> tuple[Array, Array]:
        raise estimate.model.not_offered(
            "modification_indices", "See fit.residuals, and compare models that free a parameter."
        )

    def why_unsaturated(self, estimate: StudentEstimate) -> str:
        if np.isfinite(_saturated(estimate).log_likelihood):
            return ""
        unreached = "the saturated t model has no maximum that could be reached"
        return _why_not_tried(estimate) or unreached

    def saturated_value(self, estimate: StudentEstimate) -> float:
        return float(_saturated(estimate).log_likelihood) + estimate.problem.data.log_jacobian

    def independence_value(self, estimate: StudentEstimate) -> float:
        return float(_diagonal(estimate).log_likelihood) + estimate.problem.data.log_jacobian

    def observed_moments(self, estimate: StudentEstimate, group: int) -> tuple[Array, Array]:
        """The location and the scale matrix of the saturated t model."""
        if reason := self.why_unsaturated(estimate):
            raise ValueError(f"There are no residuals: {reason}.")
        unpaired = estimate.data.groups[estimate.data.labels[group]].standardized.unpaired()
        saturated = _saturated(estimate)
        return saturated.means[group], np.where(unpaired, np.nan, saturated.scales[group])

    def values_by_group(self, estimate: StudentEstimate) -> Array:
        def compute() -> list[Array]:
            terms = estimate.problem.objective.terms(estimate.problem.table, estimate.theta)
            return [terms.log_likelihoods + estimate.data.log_jacobians]

        return estimate.kept(["log_likelihoods"], compute)[0]

    def estimator(self, estimate: StudentEstimate) -> str:
        return f"{super().estimator(estimate)} for Student t rows"

    def describe_objective(
        self, estimate: StudentEstimate, value: float, discrepancy: float
    ) -> str:
        nu = nu_at(estimate.problem.table, estimate.theta)
        height = f"Log-likelihood {value:.4f}, {self.df(estimate)} degrees of freedom."
        if nu == MOST_NU:
            return f"{height} ν is at its limit, {MOST_NU:,.0f}: the normal family will do."
        tails = f"The tails have ν = {nu:.3g}"
        if nu == LEAST_NU:
            tails += ", its lower limit"
        if estimate.problem.priors is not None:
            tails += f", under the prior {NU_PRIOR}"
        covariance = "the rows have no finite covariance"
        if nu > 2:
            covariance = f"the covariance is {nu / (nu - 2):.3g} times that"
        return f"{height} {tails}. The estimates are of the scale matrix Σ; {covariance}."

    def without_rows(self, estimate: StudentEstimate) -> StudentEstimate:
        problem = estimate.problem
        if not problem.objective.rows:
            return estimate
        self.values_by_group(estimate)
        if not self.why_unsaturated(estimate) and problem.priors is None:
            _diagonal(estimate)
        if problem.priors is None and len(estimate.theta) <= limits.DENSE_PARAMETERS:
            _curvatures(estimate)
        bare = replace(problem, objective=replace(problem.objective, rows=()))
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
) -> tuple[list[Array], Search]:
    """The Gaussian search on rows with these weights, and its best optima as the problem's θ."""
    groups = {
        label: weigh(replace(moments, source=KeptRows(Chunk(rows, own))))
        for (label, moments), rows, own in zip(data.groups.items(), problem.objective.rows, weights)
    }
    weighted, shared = GroupedMoments(groups), problem.data
    shrinkage = (shared.variance / weighted.pooled.standardized.variance).max()
    floor = max(START_FLOOR, min(2 * problem.floor * shrinkage, 0.5))
    normal = NORMAL.pose(weighted, model, problem.priors, floor)
    if problem.can_rotate:  # whose solvers are much quicker without priors
        normal = replace(normal, priors=None)
    found = NORMAL.search(weighted, model, normal, n_starts, rng)
    starts = [
        problem.start_at(normal.scaling.stated_values(optimum.theta))
        for optimum in found.optima[:N_FINALISTS]
    ]
    return starts, found


def _robust_spreads(rows: Array, otherwise: Array) -> Array:
    """About each column's standard deviation, from its 10% and 90% quantiles if they differ."""
    lower, upper = np.nanquantile(rows, [0.1, 0.9], axis=0)
    return np.where(upper > lower, (upper - lower) / 2.56, otherwise)


def _rough_weights(rows: Array, scale: Array) -> Array:
    """As if the columns were uncorrelated."""
    scores = (rows - np.nanmedian(rows, axis=0)) / _robust_spreads(rows, scale)
    return Distances.of(np.nansum(scores**2, axis=1), rows).weights(ROUGH_NU)


def _curvatures(estimate: StudentEstimate) -> Curvatures:
    problem = estimate.problem
    compute = partial(problem.objective.curvatures, problem.table, estimate.theta)
    return Curvatures(*estimate.kept(Curvatures._fields, compute))


def _saturated(estimate: StudentEstimate) -> Unrestricted:
    return _unrestricted(estimate, "saturated", is_diagonal=False)


def _diagonal(estimate: StudentEstimate) -> Unrestricted:
    return _unrestricted(estimate, "diagonal", is_diagonal=True)


def _unrestricted(estimate: StudentEstimate, name: str, is_diagonal: bool) -> Unrestricted:
    def compute() -> Unrestricted:
        if _why_not_tried(estimate):
            return NOT_FITTED
        return fit_unrestricted(estimate.problem.objective.row_stacks, estimate.points, is_diagonal)

    names = [f"{name}_{part}" for part in Unrestricted._fields]
    log_likelihood, means, scales = estimate.kept(names, compute)
    return Unrestricted(float(log_likelihood), means, scales)


def _why_not_tried(estimate: StudentEstimate) -> str:
    n_patterns = sum(len(stack.counts) for stack in estimate.problem.stacks)
    if n_patterns * estimate.problem.data.n_variables**3 > MOST_WORK:
        return "the saturated t model is too large to fit"
    return estimate.data.why_unsaturated
