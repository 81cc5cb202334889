"""The normal family: maximum likelihood, with robust standard errors and a scaled test."""

from dataclasses import dataclass, replace
from math import nan
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments, on_scale_of
from fa_pymc.data.moments import Moments
from fa_pymc.data.saturated import stand_in
from fa_pymc.data.standardized import Stack
from fa_pymc.exploratory import solve as exploratory
from fa_pymc.exploratory.preconditioned import climb
from fa_pymc.families.family import Family
from fa_pymc.families.normal import row_sums
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.gaussian.objective import (
    ExploratoryLikelihood,
    GaussianLikelihood,
    derivatives_of_new_cells,
    with_stacks,
)
from fa_pymc.gaussian.rows import stack_of_moments
from fa_pymc.inference.covariates import covariate_log_likelihoods
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Indices, Misfit, bartlett_size
from fa_pymc.inference.row_scores import can_read_rows, correlation_correction
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize import solve
from fa_pymc.optimize.blocks import Matrix, sum_of_blocks
from fa_pymc.optimize.derivatives import CellDerivatives, derivatives_by_group
from fa_pymc.optimize.problem import Problem, Solution, from_objective
from fa_pymc.optimize.search import Search
from fa_pymc.spec.model import FactorModel

FEW_PATTERNS = 12  # of missing values; up to these, the data are as cheap as a stand-in

type NormalEstimate = Estimate[GaussianLikelihood]


@dataclass(frozen=True)
class Normal(Family[GaussianLikelihood]):
    """Multivariate normal rows, which enter the likelihood through their moments."""

    theory = "normal theory"

    @property
    def distribution(self) -> Any:
        from fa_pymc.families.normal.distribution import NormalDistribution

        return NormalDistribution()

    @property
    def sampler(self) -> Any:
        from fa_pymc.families.normal.sampler import NormalSampler

        return NormalSampler()

    @property
    def pymc(self) -> Any:
        from fa_pymc.families.normal.pymc_form import NormalPyMCForm

        return NormalPyMCForm()

    def objective(self, data: GroupedMoments, can_rotate: bool) -> GaussianLikelihood:
        return (ExploratoryLikelihood if can_rotate else GaussianLikelihood).of(data)

    def search(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem,
        n_starts: int | None,
        rng: np.random.Generator,
    ) -> Search:
        """An exploratory model has solvers of its own, which profile the loadings out."""
        if problem.can_rotate:
            return exploratory.find_optima(problem, n_starts, rng)
        stacks = screening_stacks(data) if problem.density is None else None
        screen = None if stacks is None else with_stacks(problem, stacks)
        return solve.find_optima(problem, n_starts, rng, exploratory.rotated_start, screen)

    def has_quick_search(self, problem: Problem) -> bool:
        return problem.can_rotate

    def climb(self, problem: Problem, start: Array, tolerance: float) -> Solution:
        if problem.can_rotate:
            return climb(problem, start, tolerance)
        return super().climb(problem, start, tolerance)

    def sampling_error(self, estimate: NormalEstimate, robust: bool) -> SamplingError:
        """The sandwich around the observed information, or else normal theory as in lavaan."""
        if robust and row_sums.has_rows(estimate):
            (score_covariance,) = row_sums.sums(estimate, [row_sums.Sum.SCORES])
            return estimate.inverse_observed.sandwich(score_covariance)
        if not estimate.problem.data.is_complete:
            return estimate.inverse_observed
        if _is_of_correlations(estimate.data):
            return estimate.inverse_expected.sandwich(_score_covariance_of_correlations(estimate))
        return estimate.inverse_expected

    def error_method(self, estimate: NormalEstimate, robust: bool) -> str:
        if robust and row_sums.has_rows(estimate):
            return "the robust (Huber–White) estimator"
        kind = "expected" if estimate.problem.data.is_complete else "observed"
        method = f"the {kind} information (normal theory"
        if _is_of_correlations(estimate.data):
            return f"{method}, for a correlation matrix)"
        if estimate.data.pooled.weighting is not None:
            return f"{method}, which ignores the precision lost to the weights)"
        if robust:
            return f"{method}; robust standard errors need the raw data)"
        return f"{method})"

    def new_cell_derivatives(
        self, estimate: NormalEstimate, group: int, moves: CellDerivatives, is_new: Array
    ) -> tuple[Array, Array, Array]:
        return derivatives_of_new_cells(estimate.problem.stacks[group], moves, is_new)

    def why_unsaturated(self, estimate: NormalEstimate) -> str:
        return estimate.data.why_unsaturated

    def saturated_value(self, estimate: NormalEstimate) -> float:
        groups = estimate.data.groups.values()
        return sum(_in_units(_saturated_objective(moments), moments) for moments in groups)

    def independence_value(self, estimate: NormalEstimate) -> float:
        groups = estimate.data.groups.values()
        apart = sum(_in_units(_independence_objective(moments), moments) for moments in groups)
        # Covariates keep their covariances with each other.
        columns = estimate.problem.table.covariates
        of_covariates = covariate_log_likelihoods(estimate.data, columns, independent=True)
        return apart + float(np.sum(estimate.covariate_values - of_covariates))

    def observed_moments(self, estimate: NormalEstimate, group: int) -> tuple[Array, Array]:
        moments, shared = estimate.data.groups[estimate.data.labels[group]], estimate.problem.data
        covariance = moments.covariance / np.outer(shared.scale, shared.scale)
        return (moments.mean - shared.center) / shared.scale, covariance

    def traces(self, estimate: NormalEstimate) -> tuple[float, float, float] | str:
        return row_sums.why_unscaled(estimate) or row_sums.traces(estimate)

    def misfit(self, estimate: NormalEstimate, tested: Misfit) -> Misfit | str:
        """Missing values hide misfit, so it is estimated as if the data were complete."""
        if estimate.problem.data.is_complete:
            return tested
        if isinstance(found := row_sums.completed_misfit(estimate), str):
            return found
        return Misfit(tested.df, *found.ravel().tolist())

    def with_own_indices(self, estimate: NormalEstimate, found: Indices) -> Indices:
        """Add Bartlett's tests and the KMO measure, for one group of independent rows."""
        if estimate.data.is_grouped or estimate.data.pooled.clustering is not None:
            return found
        moments = estimate.data.pooled
        n, p = moments.n_obs, len(moments.names)
        if not estimate.model.is_text:
            corrected = found.chi_square * bartlett_size(n, p, estimate.model.n_factors) / n
            found = replace(found, chi_square_bartlett=corrected)
        return _with_adequacy(found, moments, bartlett_size(n, p))

    def values_by_group(self, estimate: NormalEstimate) -> Array:
        stacks, points = estimate.problem.stacks, estimate.points
        values = [evaluate(stack, points.take(group))[0] for group, stack in enumerate(stacks)]
        return values + estimate.data.log_jacobians

    def describe_objective(self, estimate: NormalEstimate, value: float, discrepancy: float) -> str:
        bound = ""
        if not self.why_unsaturated(estimate):
            bound = f", discrepancy D = {discrepancy:.6f} from the saturated model"
        return f"Log-likelihood {value:.4f}{bound}, {self.df(estimate)} degrees of freedom."

    def without_rows(self, estimate: NormalEstimate) -> NormalEstimate:
        """Moments that hold all their rows anyway, and need no clusters, are left as they are."""
        is_summarized = any(moments.blocks for moments in estimate.data.groups.values())
        if not is_summarized and estimate.data.pooled.clustering is None:
            return estimate
        if can_read_rows(estimate.data):
            row_sums.take_every_sum(estimate, self.df(estimate))
        return replace(estimate, data=estimate.data.without_rows())


FAMILY = Normal()


def screening_stacks(data: GroupedMoments) -> tuple[Stack, ...] | None:
    """Complete stand-ins for groups that have many patterns of missing values; else None."""
    if max(len(stack.counts) for stack in data.stacks) <= FEW_PATTERNS:
        return None
    stacks = []
    for own in (moments.standardized for moments in data.groups.values()):
        estimate = stand_in(own)
        root = np.linalg.cholesky(estimate.covariance).T
        stack = stack_of_moments(estimate.mean, root, own.n_obs)
        stack = stack._replace(observed=1.0 * (own.counts > 0)[None])  # an item may not be asked
        stacks.append(on_scale_of(data.pooled.standardized, own, stack))
    return tuple(stacks)


def _is_of_correlations(data: GroupedMoments) -> bool:
    return any(moments.is_correlation for moments in data.groups.values())


def _score_covariance_of_correlations(estimate: Estimate) -> Matrix:
    by_group, jacobians = zip(*derivatives_by_group(estimate.problem.table, estimate.theta))
    blocks = []
    for moments, moves in zip(estimate.data.groups.values(), by_group):
        precision = np.linalg.inv(moves.covariance)
        of_row = moves.trace_form(precision[None], precision[None])
        of_row += moves.of_mean().T @ precision @ moves.of_mean()
        if moments.is_correlation:
            of_row += correlation_correction(moves)
        blocks.append(moments.n_obs * of_row)
    return sum_of_blocks(blocks, jacobians)


def _saturated_objective(moments: Moments) -> float:
    assert not isinstance(moments.saturated, str)
    return moments.saturated.objective


def _independence_objective(moments: Moments) -> float:
    """With unit variances, each observed value adds 1 to the independence model's objective."""
    values_per_row = float(moments.standardized.counts.sum()) / moments.n_obs
    return max(values_per_row, _saturated_objective(moments))


def _in_units(objective: float, moments: Moments) -> float:
    """The log-likelihood, in the data's units, that a group's `objective` stands for."""
    return from_objective(objective, moments.standardized) + moments.standardized.log_jacobian


def _with_adequacy(found: Indices, moments: Moments, size: float) -> Indices:
    from scipy.special import chdtrc

    def squared_correlations(matrix: Array) -> float:
        squares = np.triu(matrix, 1) ** 2 / np.outer(matrix.diagonal(), matrix.diagonal())
        return float(squares.sum())

    scale = moments.standardized.scale
    covariance = moments.covariance / np.outer(scale, scale)
    plain, partial = map(squared_correlations, (covariance, np.linalg.inv(covariance)))
    statistic = size * (_independence_objective(moments) - _saturated_objective(moments))
    df = moments.n_pairs
    return replace(
        found,
        kmo=plain / (plain + partial) if plain else nan,
        sphericity_chi_square=statistic,
        sphericity_df=float(df),
        sphericity_p_value=float(chdtrc(df, statistic)),
    )
