"""Tests and indices of fit, defined as in lavaan."""

from dataclasses import replace
from math import log, nan, sqrt
from typing import TYPE_CHECKING

import numpy as np

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.inference.chi_square import ChiSquareTest
from fa_pymc.optimize.solution import from_objective
from fa_pymc.workflow.fitting.indices_result import Indices

if TYPE_CHECKING:
    from fa_pymc.workflow.fitting.result import Fit


def has_mean_structure(fit: "Fit") -> bool:
    """Whether lavaan would count the means: with missing cells, in groups, or if restricted."""
    moments = fit.data.pooled
    if fit.data.is_grouped or not moments.standardized.is_complete:
        return moments.has_mean
    return fit.model.is_text and fit.stated.restricts_means


def count_moments(data: GroupedMoments) -> int:
    """The means, variances and covariances that the groups observe."""
    p = len(data.pooled.names)
    return sum(2 * p + _count_pairs(moments) for moments in data.groups.values())


def why_unsaturated(data: GroupedMoments) -> str:
    """Why there is no saturated fit to test against; empty if there is one."""
    for label, moments in data.groups.items():
        if isinstance(moments.saturated, str):
            where = f"in group {display.visible(label)}, " if data.is_grouped else ""
            return where + moments.saturated
    return ""


def discrepancy(data: GroupedMoments, log_likelihood: float) -> float:
    if why_unsaturated(data):
        return nan
    bound = sum(map(_saturated_log_likelihood, data.groups.values()))
    return max(2 * (bound - log_likelihood) / data.pooled.n_obs, 0.0)


def residuals(fit: "Fit", group: int) -> tuple[Array, Array]:
    """A group's observed minus fitted covariances and means, over the observed spreads."""
    (mean, observed), point = fit.observed_moments(group), fit.points.take(group)
    fitted = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
    spread = np.sqrt(observed.diagonal())
    return (observed - fitted) / np.outer(spread, spread), (mean - point.mean) / spread


def information_criteria(fit: "Fit", n_further: int = 0) -> Indices:
    """`n_further` counts the parameters that are no part of μ or Σ."""
    data, n, df = fit.data, fit.n_obs, fit.df
    n_parameters = count_moments(data) - max(df, 0) + n_further
    if not has_mean_structure(fit):
        n_parameters -= len(data.groups) * len(fit.names)
    found = Indices(df=df, n_parameters=n_parameters)
    if fit.priors is None:
        deviance = -2 * fit.log_likelihood
        found = replace(
            found, aic=deviance + 2 * n_parameters, bic=deviance + log(n) * n_parameters
        )
    return found


def fit_indices(fit: "Fit") -> Indices:
    data, n, df, found = fit.data, fit.n_obs, fit.df, information_criteria(fit)
    if reason := why_unsaturated(data):
        return replace(found, unavailable=reason)

    found = replace(found, srmr=srmr(fit))
    if not data.is_grouped:
        found = _with_adequacy(found, data.pooled)
    if fit.priors is not None:
        return replace(found, unavailable="it needs the maximum-likelihood fit, not a MAP")

    found = replace(found, chi_square=n * fit.discrepancy)
    if not (fit.model.is_text or data.is_grouped):
        corrected_n = _bartlett_n(data.pooled) - 2 * fit.n_factors / 3
        found = replace(found, chi_square_bartlett=corrected_n * fit.discrepancy)
    if df <= 0:
        return replace(found, unavailable="the model leaves no degrees of freedom")
    return with_tests(found, independence_chi_square(data), count_pairs(data), n / len(data.groups))


def independence_chi_square(data: GroupedMoments) -> float:
    return sum(part.n_obs * _independence_discrepancy(part) for part in data.groups.values())


def count_pairs(data: GroupedMoments) -> int:
    """The independence model's degrees of freedom."""
    return sum(map(_count_pairs, data.groups.values()))


def with_tests(found: Indices, baseline: float, baseline_df: int, n_per_group: float) -> Indices:
    """With what follows from `chi_square`, beside the independence model's."""
    from scipy.special import chdtrc

    test = ChiSquareTest(found.chi_square, found.df, n_per_group)
    return replace(
        found,
        p_value=test.p_value,
        p_value_bartlett=float(chdtrc(found.df, found.chi_square_bartlett)),
        rmsea=test.rmsea,
        rmsea_lower=test.rmsea_bound(0.95),
        rmsea_upper=test.rmsea_bound(0.05),
        cfi=test.cfi(baseline, baseline_df),
        tli=test.tli(baseline, baseline_df),
    )


def with_scaled_tests(
    found: Indices, statistic: float, baseline: float, baseline_df: int, n_per_group: float
) -> Indices:
    """With what follows from a corrected `statistic`, and the independence model's likewise."""
    test = ChiSquareTest(statistic, found.df, n_per_group)
    return replace(
        found,
        chi_square_scaled=statistic,
        p_value_scaled=test.p_value,
        rmsea_scaled=test.rmsea,
        rmsea_scaled_lower=test.rmsea_bound(0.95),
        rmsea_scaled_upper=test.rmsea_bound(0.05),
        cfi_scaled=test.cfi(baseline, baseline_df),
        tli_scaled=test.tli(baseline, baseline_df),
    )


def with_scaling_factors(
    found: Indices, data: GroupedMoments, factor: float, baseline_factor: float
) -> Indices:
    """With the tests divided by these factors."""
    if not (factor > 0 and baseline_factor > 0):
        return replace(found, scaling_unavailable="its scaling factor is not positive")
    baseline = independence_chi_square(data) / baseline_factor
    n_per_group = data.pooled.n_obs / len(data.groups)
    found = replace(found, scaling_factor=factor)
    statistic = found.chi_square / factor
    found = with_scaled_tests(found, statistic, baseline, count_pairs(data), n_per_group)
    # As in lavaan, the interval is that of the unscaled test on c·df degrees of freedom.
    test = ChiSquareTest(found.chi_square, factor * found.df, n_per_group)
    return replace(
        found, rmsea_scaled_lower=test.rmsea_bound(0.95), rmsea_scaled_upper=test.rmsea_bound(0.05)
    )


def scaled_difference(restricted: Indices, general: Indices) -> float:
    """Satorra and Bentler's (2001) test of a model against one that it is nested in.

    The difference of the unscaled statistics is divided by (d₀c₀ − d₁c₁)/(d₀ − d₁), for scaling
    factors c on d degrees of freedom. NaN if either is unscaled, or that is not positive.
    """
    of_general = general.df * general.scaling_factor if general.df else 0.0
    difference = restricted.df * restricted.scaling_factor - of_general
    if not (restricted.df > general.df and difference > 0):
        return nan
    factor = difference / (restricted.df - general.df)
    return max(restricted.chi_square - general.chi_square, 0.0) / factor


def _count_pairs(moments: Moments) -> int:
    p = len(moments.names)
    return p * (p - 1) // 2 - moments.standardized.n_unpaired


def _saturated_objective(moments: Moments) -> float:
    assert not isinstance(moments.saturated, str)
    return moments.saturated.objective


def _saturated_log_likelihood(moments: Moments) -> float:
    data = moments.standardized
    return from_objective(_saturated_objective(moments), data) + data.log_jacobian


def _independence_discrepancy(moments: Moments) -> float:
    """With unit variances, each observed cell adds 1 to the independence model's objective."""
    cells_per_row = float(moments.standardized.counts.sum()) / moments.n_obs
    return max(cells_per_row - _saturated_objective(moments), 0.0)


def srmr(fit: "Fit") -> float:
    """Each group's, weighted by its rows."""
    total = 0.0
    for group, moments in enumerate(fit.data.groups.values()):
        of_covariances, of_means = residuals(fit, group)
        terms = of_covariances[np.tril_indices(len(of_means))]
        if has_mean_structure(fit):
            terms = np.concatenate([terms, of_means])
        total += moments.n_obs * sqrt(np.nanmean(terms**2))
    return total / fit.n_obs


def _bartlett_n(moments: Moments) -> float:
    return moments.n_obs - 1 - (2 * len(moments.names) + 5) / 6


def _with_adequacy(found: Indices, moments: Moments) -> Indices:
    from scipy.special import chdtrc

    def squared_correlations(matrix: Array) -> float:
        squares = np.triu(matrix, 1) ** 2 / np.outer(matrix.diagonal(), matrix.diagonal())
        return float(squares.sum())

    scale = moments.standardized.scale
    covariance = moments.covariance / np.outer(scale, scale)
    plain, partial = map(squared_correlations, (covariance, np.linalg.inv(covariance)))
    statistic, df = _bartlett_n(moments) * _independence_discrepancy(moments), _count_pairs(moments)
    return replace(
        found,
        kmo=plain / (plain + partial) if plain else nan,
        sphericity_chi_square=statistic,
        sphericity_df=float(df),
        sphericity_p_value=float(chdtrc(df, statistic)),
    )
