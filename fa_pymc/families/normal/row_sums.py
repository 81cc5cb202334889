"""The sums over the rows, at the estimates, that robust errors and the scaled test need.

They are taken when first asked for, in one pass over each group's rows, and then kept.
"""

from enum import StrEnum
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.inference.as_if_complete import misfit_as_if_complete
from fa_pymc.inference.covariates import covariate_traces
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.missing_information import saturated_trace
from fa_pymc.inference.row_scores import (
    Share,
    can_read_rows,
    exploratory_trace,
    independence_trace,
    score_products,
    sum_over_rows,
)
from fa_pymc.inference.score_sums import covariance_of, total_trace
from fa_pymc.optimize.derivatives import derivatives_by_group

FEW_PARAMETERS = 1000  # up to these, inverting the information takes a fraction of a second


class Sum(StrEnum):
    """The sums that can be taken. The values are also their names in a saved file."""

    SCORES = "score_covariance"  # B (q, q)
    MODEL = "model_trace"  # tr(A⁻¹B), only where it has a closed form
    SATURATED = "saturated_trace"
    INDEPENDENCE = "independence_trace"
    COVARIATES = "covariate_traces"  # their parts of the last two
    COMPLETED = "misfit_as_if_complete"  # with missing values, for the robust indices
    ROWS = "n_rows_summed"  # on record even if nothing else is: the fit was made from rows


def has_rows(estimate: Estimate) -> bool:
    """Whether the fit was made from rows, and not from their moments alone."""
    return bool(estimate.row_sums) or can_read_rows(estimate.data)


def sums(estimate: Estimate, wanted: list[Sum]) -> list[Array]:
    if lacking := [name for name in wanted if name not in estimate.row_sums]:
        estimate.row_sums.update(_sum_over_groups(estimate, lacking))
    return [estimate.row_sums[name] for name in wanted]


def take_every_sum(estimate: Estimate, df: int) -> None:
    """Take every sum that the fit could ask for, so that it needs its rows no more."""
    wanted = [Sum.ROWS]
    if estimate.problem.priors is None and estimate.converged:
        if estimate.problem.largest_block <= limits.DENSE_PARAMETERS:
            wanted.append(Sum.SCORES)
        if df > 0 and not (why_unscaled(estimate) or estimate.data.why_unsaturated):
            wanted += _sums_for_test(estimate)
    sums(estimate, list(dict.fromkeys(wanted)))


def why_unscaled(estimate: Estimate) -> str:
    """Why a fit that has a test of fit has no scaled one; empty if it has."""
    data = estimate.problem.data
    if not has_rows(estimate):
        return "it needs the raw data"
    if not estimate.converged:
        return "the fit has not converged"
    if not data.is_complete and data.n_variables > limits.SCALED_TEST_VARIABLES:
        return f"with missing values it is limited to {limits.SCALED_TEST_VARIABLES} variables"
    is_large = estimate.problem.largest_block > limits.SCALED_TEST_PARAMETERS
    if is_large and not _has_closed_trace(estimate):
        return f"it is limited to {limits.SCALED_TEST_PARAMETERS:,} parameters in a group"
    clustering, p = estimate.data.pooled.clustering, data.n_variables
    if clustering and len(clustering.sizes) * p * (p + 3) / 2 > limits.CLUSTER_SCORES:
        return "the saturated model's scores in so many clusters would not fit in memory"
    return ""


def traces(estimate: Estimate) -> tuple[float, float, float]:
    """tr(A⁻¹B) of the saturated model, the independence model and the fitted one."""
    saturated, independence, of_model, *of_covariates = sums(estimate, _sums_for_test(estimate))
    if of_covariates:
        saturated, independence = np.array([saturated, independence]) - of_covariates[0]
    fitted = of_model if _has_closed_trace(estimate) else estimate.inverse_observed.trace(of_model)
    return float(saturated), float(independence), float(fitted)


def completed_misfit(estimate: Estimate) -> Array | str:
    """The statistics and expectations of `misfit_as_if_complete`; or why there are none."""
    if not _can_complete(estimate):
        return "some pairs of variables are never observed together"
    sums(estimate, _sums_for_test(estimate))
    if Sum.COMPLETED not in estimate.row_sums:
        return "they need the raw data"
    of_covariates = estimate.row_sums.get(Sum.COVARIATES, [0.0])[0]
    return estimate.row_sums[Sum.COMPLETED] - [0.0, of_covariates]


def _can_complete(estimate: Estimate) -> bool:
    groups = [moments.standardized for moments in estimate.data.groups.values()]
    has_every_pair = all(own.counts.all() and not own.n_unpaired for own in groups)
    return has_every_pair and not estimate.problem.data.is_complete


def _has_closed_trace(estimate: Estimate) -> bool:
    """Whether the scaled test uses `exploratory_trace`, and so forms no information matrix."""
    problem, is_large = estimate.problem, len(estimate.theta) > FEW_PARAMETERS
    is_independent = estimate.data.pooled.clustering is None
    return problem.can_rotate and problem.data.is_complete and is_large and is_independent


def _sums_for_test(estimate: Estimate) -> list[Sum]:
    of_model = Sum.MODEL if _has_closed_trace(estimate) else Sum.SCORES
    of_covariates = [Sum.COVARIATES] if estimate.problem.table.covariates else []
    return [Sum.SATURATED, Sum.INDEPENDENCE, of_model, *of_covariates]


def _sum_over_groups(estimate: Estimate, wanted: list[Sum]) -> dict[str, Array]:
    totals: dict[Sum, Any] = dict.fromkeys(wanted, 0.0)
    problem, scores = estimate.problem, []
    if Sum.SATURATED in wanted and _can_complete(estimate):  # both need the same large inverse
        totals[Sum.SATURATED], totals[Sum.COMPLETED] = misfit_as_if_complete(estimate)
        wanted = [name for name in wanted if name != Sum.SATURATED]
    derivatives = (
        derivatives_by_group(problem.table, estimate.theta) if Sum.SCORES in wanted else []
    )
    for group, moments in enumerate(estimate.data.groups.values()):
        shares: dict[Sum, list[Share]] = {}
        if Sum.SCORES in wanted:
            moves, jacobian = derivatives[group]
            shares[Sum.SCORES] = [partial(score_products, units=problem.data, moves=moves)]
        if Sum.MODEL in wanted:
            point = estimate.points.take(0)
            on_floor = problem.point_at(problem.boundary.on_floor(estimate.theta)).uniquenesses
            shares[Sum.MODEL] = [exploratory_trace(problem.data, point, on_floor)]
        if Sum.SATURATED in wanted:
            assert not isinstance(moments.saturated, str)
            shares[Sum.SATURATED] = [saturated_trace(moments.standardized, moments.saturated)]
        if Sum.INDEPENDENCE in wanted:
            shares[Sum.INDEPENDENCE] = [independence_trace(moments.standardized)]
        if Sum.COVARIATES in wanted:
            shares[Sum.COVARIATES] = covariate_traces(
                estimate.data, group, problem.table.covariates
            )

        found = iter(sum_over_rows(moments, list(chain(*shares.values()))))
        for name, own in shares.items():
            if name == Sum.SCORES:
                scores.append((next(found), jacobian))
            else:
                totals[name] += np.squeeze([total_trace(next(found)) for _ in own])
    if Sum.SCORES in wanted:
        totals[Sum.SCORES] = covariance_of(scores)
    if Sum.ROWS in wanted:
        totals[Sum.ROWS] = estimate.n_obs
    return {name: own if name == Sum.SCORES else np.asarray(own) for name, own in totals.items()}
