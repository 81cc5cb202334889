"""Tests and indices of a t fit, against t models that are saturated or diagonal."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fa_pymc.families.student.unrestricted import Unrestricted, fit_unrestricted
from fa_pymc.workflow.fitting import indices
from fa_pymc.workflow.fitting.indices_result import Indices

if TYPE_CHECKING:
    from fa_pymc.workflow.student.result import StudentFit

MOST_WORK = 2e8  # patterns of missing cells × p³, which each step of the saturated fit costs
NOT_FITTED = Unrestricted(np.nan, np.empty(0), np.empty(0))


def saturated(fit: "StudentFit") -> Unrestricted:
    if _why_not_tried(fit):
        return NOT_FITTED
    return fit_unrestricted(fit.problem.row_stacks, fit.points, diagonal=False)


def diagonal(fit: "StudentFit") -> Unrestricted:
    return fit_unrestricted(fit.problem.row_stacks, fit.points, diagonal=True)


def why_unsaturated(fit: "StudentFit") -> str:
    """Why there is no saturated fit to test against; empty if there is one."""
    if np.isfinite(fit.saturated.log_likelihood):
        return ""
    return _why_not_tried(fit) or "the saturated t model has no maximum that could be reached"


def student_indices(fit: "StudentFit") -> Indices:
    found = indices.information_criteria(fit, n_further=1)
    if reason := why_unsaturated(fit):
        return replace(found, unavailable=reason)
    found = replace(found, srmr=indices.srmr(fit))
    if fit.priors is not None:
        return replace(found, unavailable="it needs the maximum-likelihood fit, not a MAP")
    found = replace(found, chi_square=fit.n_obs * fit.discrepancy, theory="Student t theory")
    if fit.df <= 0:
        return replace(found, unavailable="the model leaves no degrees of freedom")
    baseline = float(2 * (fit.saturated.log_likelihood - fit.diagonal.log_likelihood))
    n_per_group = fit.n_obs / len(fit.data.groups)
    return indices.with_tests(found, baseline, indices.count_pairs(fit.data), n_per_group)


def _why_not_tried(fit: "StudentFit") -> str:
    if sum(len(stack.counts) for stack in fit.data.stacks) * len(fit.names) ** 3 > MOST_WORK:
        return "the saturated t model is too large to fit"
    return indices.why_unsaturated(fit.data)
