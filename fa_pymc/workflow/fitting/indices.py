"""Tests and indices of fit, defined as in lavaan."""

from dataclasses import dataclass, replace
from math import isnan, log, nan, sqrt
from typing import TYPE_CHECKING

import numpy as np

from fa_pymc import display
from fa_pymc.core.problem import from_objective
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments

if TYPE_CHECKING:
    from fa_pymc.workflow.fitting.result import Fit


@dataclass(frozen=True, repr=False)
class Indices(display.Printable):
    """Tests and indices of fit. Those that do not exist are NaN, and `unavailable` says why.

    Attributes
    ----------
    chi_square, df, p_value
        The likelihood-ratio test against the saturated model: nD.
    chi_square_bartlett, p_value_bartlett
        With n − 1 − (2p + 5)/6 − 2k/3 in place of n, as R's factanal reports it. Not for a text.
    rmsea, rmsea_lower, rmsea_upper
        With its 90% interval.
    cfi, tli
        Against the independence model.
    srmr
        Including the diagonal and any means that count.
    aic, bic, n_parameters
        The means count as parameters only with missing cells, in groups, or if a text has `~ 1`.
    kmo
        The Kaiser–Meyer–Olkin measure of sampling adequacy.
    sphericity_chi_square, sphericity_df, sphericity_p_value
        Bartlett's test that the variables are uncorrelated.
    """

    df: int
    n_parameters: int
    aic: float = nan
    bic: float = nan
    chi_square: float = nan
    p_value: float = nan
    chi_square_bartlett: float = nan
    p_value_bartlett: float = nan
    rmsea: float = nan
    rmsea_lower: float = nan
    rmsea_upper: float = nan
    cfi: float = nan
    tli: float = nan
    srmr: float = nan
    kmo: float = nan
    sphericity_chi_square: float = nan
    sphericity_df: float = nan
    sphericity_p_value: float = nan
    unavailable: str = ""

    @property
    def sentences(self) -> list[str]:
        lines = []
        if not isnan(self.p_value):
            test = f"Chi-square {self.chi_square:.2f} on {self.df} df, p = {self.p_value:.3g}"
            if not isnan(self.chi_square_bartlett):
                test += (
                    f" (Bartlett-corrected {self.chi_square_bartlett:.2f}, "
                    f"p = {self.p_value_bartlett:.3g})"
                )
            lines.append(f"{test}.")
            lines.append(
                f"RMSEA {self.rmsea:.3f} (90% interval {self.rmsea_lower:.3f} to "
                f"{self.rmsea_upper:.3f}), CFI {self.cfi:.3f}, TLI {self.tli:.3f}."
            )
        if not isnan(self.aic):
            lines.append(f"AIC {self.aic:.2f}, BIC {self.bic:.2f}, {self.n_parameters} parameters.")
        if not isnan(self.srmr):
            lines.append(f"SRMR {self.srmr:.3f}.")
        if not isnan(self.kmo):
            lines.append(
                f"KMO {self.kmo:.3f}. Sphericity: chi-square {self.sphericity_chi_square:.1f} on "
                f"{self.sphericity_df:.0f} df, p = {self.sphericity_p_value:.3g}."
            )
        if self.unavailable:
            lines.append(f"No test of fit: {self.unavailable}.")
        return lines

    def __str__(self) -> str:
        return display.paragraphs(self.sentences)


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
    moments, shared = fit.data.groups[fit.data.labels[group]], fit.data.pooled.standardized
    point = fit.points.take(group)
    observed = moments.covariance / np.outer(shared.scale, shared.scale)
    fitted = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
    spread = np.sqrt(observed.diagonal())
    of_means = (moments.mean - shared.center) / shared.scale - point.mean
    return (observed - fitted) / np.outer(spread, spread), of_means / spread


def fit_indices(fit: "Fit") -> Indices:
    data, n, df = fit.data, fit.n_obs, fit.df
    n_parameters = count_moments(data) - max(df, 0)
    if not has_mean_structure(fit):
        n_parameters -= len(data.groups) * len(fit.names)
    found = Indices(df=df, n_parameters=n_parameters)
    if fit.priors is None:
        deviance = -2 * fit.log_likelihood
        found = replace(
            found, aic=deviance + 2 * n_parameters, bic=deviance + log(n) * n_parameters
        )
    if reason := why_unsaturated(data):
        return replace(found, unavailable=reason)

    found = replace(found, srmr=_srmr(fit))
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
    groups = data.groups.values()
    baseline = sum(moments.n_obs * _independence_discrepancy(moments) for moments in groups)
    return with_tests(found, baseline, sum(map(_count_pairs, groups)), n / len(groups))


def with_tests(found: Indices, baseline: float, baseline_df: int, n_per_group: float) -> Indices:
    """With what follows from `chi_square`, beside the independence model's."""
    from scipy.special import chdtrc, chndtrinc

    chi_square, df = found.chi_square, found.df
    excess, p_value = max(chi_square - df, 0), float(chdtrc(df, chi_square))

    def rmsea(noncentrality: float) -> float:
        return sqrt(noncentrality / (n_per_group * df))

    def noncentrality_at(percentile: float) -> float:
        return chndtrinc(chi_square, df, percentile) if 1 - p_value > percentile else 0

    baseline_ratio = baseline / baseline_df if baseline_df else nan
    return replace(
        found,
        p_value=p_value,
        p_value_bartlett=float(chdtrc(df, found.chi_square_bartlett)),
        rmsea=rmsea(excess),
        rmsea_lower=rmsea(noncentrality_at(0.95)),
        rmsea_upper=rmsea(noncentrality_at(0.05)),
        cfi=1 - excess / max(baseline - baseline_df, excess) if excess else 1.0,
        tli=(baseline_ratio - chi_square / df) / (baseline_ratio - 1),
    )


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


def _srmr(fit: "Fit") -> float:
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
