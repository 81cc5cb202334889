"""The sums over the rows, at the estimates, that robust errors and the scaled test need.

They are taken when first asked for, in one pass over each group's rows, and then kept.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.data.row_sources import Chunk
from fa_pymc.inference.row_scores import score_products
from fa_pymc.inference.scaled_test import independence_trace, saturated_trace
from fa_pymc.workflow.fitting import indices

if TYPE_CHECKING:
    from fa_pymc.workflow.fitting.gaussian import GaussianFit

UNCHANGED = 1e-6  # in standard deviations: how near a second pass's means are to the first's


class Sum(StrEnum):
    """The values are also the names in a saved file."""

    SCORES = "score_covariance"  # B (q, q)
    MODEL = "model_trace"  # tr(A⁻¹B), only where it has a closed form
    SATURATED = "saturated_trace"
    INDEPENDENCE = "independence_trace"
    ROWS = "n_rows_summed"  # on record even if nothing else is: the fit was made from rows


def can_read_rows(data: GroupedMoments) -> bool:
    return all(moments.source is not None for moments in data.groups.values())


def sums(fit: "GaussianFit", wanted: list[Sum]) -> list[Array]:
    if lacking := [name for name in wanted if name not in fit.row_sums]:
        fit.row_sums.update(_sum_over_groups(fit, lacking))
    return [fit.row_sums[name] for name in wanted]


def release_rows(fit: "GaussianFit") -> GroupedMoments:
    """The fit's data without their rows, after taking every sum that the fit could ask for.

    Moments that hold all their rows anyway are left as they are.
    """
    groups = fit.data.groups
    if not any(moments.blocks for moments in groups.values()):
        return fit.data
    if can_read_rows(fit.data):
        sums(fit, _all_sums(fit))
    bare = {label: replace(moments, source=None, excerpt=None) for label, moments in groups.items()}
    return replace(fit.data, groups=bare)


def why_unscaled(fit: "GaussianFit") -> str:
    """Why a fit that has a test of fit has no scaled one; empty if it has."""
    if not fit.has_rows:
        return "it needs the rows"
    if not fit.converged:
        return "the fit has not converged"
    if not fit.problem.data.is_complete and len(fit.names) > limits.SCALED_TEST_VARIABLES:
        return f"with missing cells it takes up to {limits.SCALED_TEST_VARIABLES} variables"
    if not fit.has_closed_trace and fit.stated.n_parameters > limits.SCALED_TEST_PARAMETERS:
        return f"it takes up to {limits.SCALED_TEST_PARAMETERS:,} parameters"
    return ""


def scaling_factors(fit: "GaussianFit") -> tuple[float, float]:
    """Those of the model's test and of the independence model's; see `inference.scaled_test`."""
    saturated, independence, of_model = sums(fit, _sums_for_test(fit))
    model = of_model if fit.has_closed_trace else fit.inverse_observed.trace(of_model)
    return (
        float(saturated - model) / fit.df,
        float(saturated - independence) / max(indices.count_pairs(fit.data), 1),
    )


def _sums_for_test(fit: "GaussianFit") -> list[Sum]:
    return [Sum.SATURATED, Sum.INDEPENDENCE, Sum.MODEL if fit.has_closed_trace else Sum.SCORES]


def _all_sums(fit: "GaussianFit") -> list[Sum]:
    wanted = [Sum.ROWS]
    if fit.priors is not None or not fit.converged:
        return wanted
    if fit.stated.n_parameters <= limits.DENSE_PARAMETERS:
        wanted.append(Sum.SCORES)
    if fit.df > 0 and not (why_unscaled(fit) or indices.why_unsaturated(fit.data)):
        wanted += _sums_for_test(fit)
    return list(dict.fromkeys(wanted))


def _sum_over_groups(fit: "GaussianFit", wanted: list[Sum]) -> dict[Sum, Array]:
    totals: dict[Sum, Any] = dict.fromkeys(wanted, 0.0)
    derivatives = fit.derivatives() if Sum.SCORES in wanted else []
    for group, moments in enumerate(fit.data.groups.values()):
        shares: dict[Sum, Callable[[Chunk], Any]] = {}
        if Sum.SCORES in wanted:
            moves, jacobian = derivatives[group]
            shares[Sum.SCORES] = partial(score_products, units=fit.problem.data, moves=moves)
        if Sum.MODEL in wanted:
            shares[Sum.MODEL] = fit.closed_trace()
        if Sum.SATURATED in wanted:
            assert not isinstance(moments.saturated, str)
            shares[Sum.SATURATED] = saturated_trace(moments.standardized, moments.saturated)
        if Sum.INDEPENDENCE in wanted:
            shares[Sum.INDEPENDENCE] = independence_trace(moments.standardized)

        found = dict(zip(shares, sum_over_rows(moments, list(shares.values()))))
        found[Sum.ROWS] = np.array(moments.n_obs)
        if Sum.SCORES in wanted:
            found[Sum.SCORES] = jacobian.T @ found[Sum.SCORES] @ jacobian
        totals = {name: total + found[name] for name, total in totals.items()}
    return {name: np.asarray(total) for name, total in totals.items()}


def sum_over_rows(moments: Moments, shares: list[Callable[[Chunk], Any]]) -> list[Any]:
    """Each function's sum over the chunks; a ValueError if they are no longer the same rows."""
    source, data = moments.source, moments.standardized
    assert source is not None
    if not shares:
        return []
    if not source.can_change:
        return source.reduce(lambda chunk: [share(chunk) for share in shares], _added)

    def powers(chunk: Chunk) -> Array:
        scores = np.nan_to_num((chunk.values - data.center) / data.scale)
        weights = np.ones(len(scores)) if chunk.weights is None else chunk.weights
        return np.array([weights @ scores, weights @ scores**2]) / data.counts

    *found, (mean, variance) = source.reduce(
        lambda chunk: [share(chunk) for share in (*shares, powers)], _added
    )
    if max(np.abs(mean).max(), np.abs(variance - 1).max()) > UNCHANGED:
        raise ValueError(
            "The rows changed between two readings, and robust errors need both. Fit a copy that "
            "nothing is writing to."
        )
    return found


def _added(first: list[Any], second: list[Any]) -> list[Any]:
    return [one + other for one, other in zip(first, second)]
