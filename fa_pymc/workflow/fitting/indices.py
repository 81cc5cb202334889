"""Tests and indices of fit, defined as in lavaan."""

from dataclasses import dataclass
from math import nan

import numpy as np

from fa_pymc import display
from fa_pymc.core.problem import to_objective
from fa_pymc.data.arrays import Array
from fa_pymc.data.moments import Moments
from fa_pymc.spec.point import Point


@dataclass(frozen=True, repr=False)
class Indices(display.Printable):
    """Tests and indices of fit. Those that do not exist are NaN, and `unavailable` says why.

    Attributes
    ----------
    chi_square, df, p_value
        The likelihood-ratio test against the saturated model: nD.
    chi_square_bartlett, p_value_bartlett
        With n − 1 − (2p + 5)/6 − 2k/3 in place of n, as R's factanal reports it.
    rmsea, rmsea_lower, rmsea_upper
        With its 90% interval.
    cfi, tli
        Against the independence model.
    srmr
        Including the diagonal and, with missing cells, the means.
    aic, bic, n_parameters
        The means count as parameters only with missing cells.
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
        lines = {
            "p_value": "Chi-square {chi_square:.2f} on {df} df, p = {p_value:.3g} (Bartlett-"
            "corrected {chi_square_bartlett:.2f}, p = {p_value_bartlett:.3g}).",
            "rmsea": "RMSEA {rmsea:.3f} (90% interval {rmsea_lower:.3f} to {rmsea_upper:.3f}), "
            "CFI {cfi:.3f}, TLI {tli:.3f}.",
            "aic": "AIC {aic:.2f}, BIC {bic:.2f}, {n_parameters} parameters.",
            "kmo": "KMO {kmo:.3f}.",
            "srmr": "SRMR {srmr:.3f}. Sphericity: chi-square "
            "{sphericity_chi_square:.1f} on {sphericity_df:.0f} df, p = {sphericity_p_value:.3g}.",
        }
        shown = [
            line.format(**vars(self)) for key, line in lines.items() if vars(self)[key] >= -np.inf
        ]
        reason = [f"No test of fit: {self.unavailable}."] * bool(self.unavailable)
        return shown + reason

    def __str__(self) -> str:
        return display.paragraphs(self.sentences)


def discrepancy(moments: Moments, log_likelihood: float) -> float:
    if isinstance(moments.saturated, str):
        return nan
    data = moments.standardized
    objective = to_objective(log_likelihood - data.log_jacobian, data)
    return max(objective - moments.saturated.objective, 0.0)


def correlation_residuals(moments: Moments, point: Point) -> Array:
    data = moments.standardized
    observed = moments.covariance / np.outer(data.scale, data.scale)
    fitted = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
    return (observed - fitted) / np.sqrt(np.outer(observed.diagonal(), observed.diagonal()))


def fit_indices(
    moments: Moments, point: Point, log_likelihood: float, df: int, is_mode: bool
) -> Indices:
    data, saturated = moments.standardized, moments.saturated
    n, (p, k) = data.n_obs, point.loadings.shape
    n_pairs = p * (p - 1) // 2 - data.n_unpaired
    n_parameters = p + n_pairs - max(df, 0) + p * (not data.is_complete)
    values: dict[str, float] = {}
    reason = "it needs the maximum-likelihood fit, not a MAP" * is_mode
    if not is_mode:
        deviance = -2 * log_likelihood
        values |= {"aic": deviance + 2 * n_parameters, "bic": deviance + np.log(n) * n_parameters}
    if isinstance(saturated, str):
        return Indices(df, n_parameters, **values, unavailable=saturated)

    independence = max(data.counts.sum() / n - saturated.objective, 0.0)
    values |= _adequacy(moments.covariance, n_pairs, independence, n)
    residuals = [correlation_residuals(moments, point)[np.tril_indices(p)]]
    if not data.is_complete:
        residuals.append((saturated.mean - point.mean) / np.sqrt(saturated.covariance.diagonal()))
    values["srmr"] = float(np.sqrt(np.nanmean(np.concatenate(residuals) ** 2)))
    if not is_mode:
        distance = discrepancy(moments, log_likelihood)
        values["chi_square"] = n * distance
        values["chi_square_bartlett"] = (n - 1 - (2 * p + 5) / 6 - 2 * k / 3) * distance
        if df > 0:
            values |= _tests(values, df, n * independence, n_pairs, n)
        else:
            reason = "the model leaves no degrees of freedom"
    return Indices(df, n_parameters, **{k: float(v) for k, v in values.items()}, unavailable=reason)


def _tests(known: dict[str, float], df: int, base: float, base_df: int, n: int) -> dict[str, float]:
    from scipy.special import chdtrc, chndtrinc

    chi_square = known["chi_square"]
    excess, p_value = max(chi_square - df, 0), chdtrc(df, chi_square)
    # The noncentralities that put the statistic at their 95th and 5th percentiles.
    ends = [chndtrinc(chi_square, df, q) if 1 - p_value > q else 0 for q in (0.95, 0.05)]
    rmsea = np.sqrt(np.array([excess, *ends]) / (n * df))
    return {
        "p_value": p_value,
        "p_value_bartlett": chdtrc(df, known["chi_square_bartlett"]),
        **dict(zip(("rmsea", "rmsea_lower", "rmsea_upper"), rmsea)),
        "cfi": 1 - excess / max(base - base_df, excess) if excess else 1.0,
        "tli": (base / base_df - chi_square / df) / (base / base_df - 1),
    }


def _adequacy(covariance: Array, df: int, independence: float, n: int) -> dict[str, float]:
    from scipy.special import chdtrc

    scaled = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    plain, partial = (
        np.sum(np.triu(m, 1) ** 2 / np.outer(m.diagonal(), m.diagonal()))
        for m in (scaled, np.linalg.inv(scaled))
    )
    statistic = (n - 1 - (2 * len(scaled) + 5) / 6) * independence
    return {
        "kmo": plain / (plain + partial) if plain else nan,
        "sphericity_chi_square": statistic,
        "sphericity_df": df,
        "sphericity_p_value": chdtrc(df, statistic),
    }
