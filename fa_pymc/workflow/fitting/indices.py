"""A fit's tests and indices, from its family's saturated model and independence model."""

from dataclasses import replace
from math import log, nan, sqrt

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.family import Family
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Indices, with_scaled_tests, with_tests


def discrepancy(family: Family, estimate: Estimate) -> float:
    """The distance from the saturated model, as −2/n times the objective; NaN if there is none."""
    if family.why_unsaturated(estimate):
        return nan
    return max(2 * (family.saturated_value(estimate) - estimate.value) / estimate.n_obs, 0.0)


def residuals(family: Family, estimate: Estimate, group: int) -> tuple[Array, Array]:
    """A group's observed minus fitted covariances and means, over the observed spreads."""
    (mean, observed), point = family.observed_moments(estimate, group), estimate.points.take(group)
    fitted = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
    spread = np.sqrt(observed.diagonal())
    return (observed - fitted) / np.outer(spread, spread), (mean - point.mean) / spread


def fit_indices(family: Family, estimate: Estimate) -> Indices:
    found, size = _information_criteria(family, estimate), family.test_size(estimate)
    if reason := family.why_unsaturated(estimate):
        return replace(found, unavailable=reason)
    found = replace(found, srmr=_srmr(family, estimate))
    if estimate.problem.priors is not None:
        found = replace(found, unavailable="it needs the maximum-likelihood fit, not a MAP")
        return family.with_own_indices(estimate, found)
    found = replace(found, chi_square=size * discrepancy(family, estimate))
    found = family.with_own_indices(estimate, found)
    if found.df <= 0:
        return replace(found, unavailable="the model leaves no degrees of freedom")

    shortfall = family.saturated_value(estimate) - family.independence_value(estimate)
    baseline, baseline_df = 2 * shortfall * size / estimate.n_obs, family.count_pairs(estimate)
    n_per_group = size / len(estimate.data.groups)
    found = with_tests(found, baseline, baseline_df, n_per_group)
    corrections = family.corrections(estimate)
    if isinstance(corrections, str):
        return replace(found, scaling_unavailable=corrections)
    of_model, of_baseline = corrections
    if not (of_model.factor > 0 and of_baseline.factor > 0):
        return replace(found, scaling_unavailable="its scaling factor is not positive")
    return with_scaled_tests(found, of_model, of_baseline.apply(baseline), baseline_df, n_per_group)


def _information_criteria(family: Family, estimate: Estimate) -> Indices:
    df = family.df(estimate)
    n_parameters = family.count_statistics(estimate) - max(df, 0)
    if not family.has_mean_structure(estimate):
        n_parameters -= estimate.points.mean.size
    found = Indices(df=df, n_parameters=n_parameters, theory=family.theory)
    if estimate.problem.priors is not None or not family.has_likelihood:
        return found
    deviance = -2 * estimate.value
    return replace(
        found, aic=deviance + 2 * n_parameters, bic=deviance + log(estimate.n_obs) * n_parameters
    )


def _srmr(family: Family, estimate: Estimate) -> float:
    """The mean of the groups' SRMRs, weighted by their sizes."""
    total = 0.0
    for group, moments in enumerate(estimate.data.groups.values()):
        of_covariances, of_means = residuals(family, estimate, group)
        terms = of_covariances[np.tril_indices(len(of_means))]
        if family.has_mean_structure(estimate):
            terms = np.concatenate([terms, of_means])
        total += moments.n_obs * sqrt(np.nanmean(terms**2))
    return total / estimate.n_obs
