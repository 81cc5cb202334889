"""The reliability of each factor's sum score: omega and alpha."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.display import captioned, listing
from fa_pymc.spec.matrices import Matrices
from fa_pymc.workflow.fitting import withholding
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.standard_errors import wald_interval
from fa_pymc.workflow.inputs import as_probability
from fa_pymc.workflow.labels import Labels

LEAST_LOADING = 0.3  # standardised: an exploratory factor's items have their main loading above it


def reliability(result: Any, prob: float = 0.95, robust: bool = True) -> pd.DataFrame:
    """Omega and alpha for the sum of each factor's items, from a fit or a posterior.

    A factor's items are those that the model lets load on it; in an exploratory model, those
    whose main loading is on it and above 0.3. Items that run against the rest are reversed.

    Returns
    -------
    DataFrame
        By factor. `omega` is the share of the sum's variance that is due to this factor, as the
        model has it; for a general or a second-order factor, that is omega hierarchical. `alpha`
        is Cronbach's, from the data. Each has a `_lower` and an `_upper` end: for a fit, by the
        delta method; for a posterior, quantiles, with alpha from each draw's Σ. `n_items` and
        `reversed` describe the sum.
    """
    if isinstance(result, Fit):
        table = _of_fit(result, as_probability(prob), robust)
    else:
        from fa_pymc.workflow.bayes.reliability import posterior_reliability

        table = posterior_reliability(result, as_probability(prob))
    return captioned(table, f"Reliability of each factor's sum, with {100 * prob:g}% intervals")


@dataclass(frozen=True, eq=False)
class Sums:
    """`keys` (p, k) is 1 for each factor's items, −1 for its reversed ones, and 0 otherwise."""

    keys: Array
    correlated: Array

    @classmethod
    def of(cls, matrices: Matrices, correlated: Array, is_exploratory: bool) -> "Sums":
        """From estimates (groups, ·) in which loadings that are no items' are exactly zero."""
        spreads = np.sqrt(matrices.variances())[..., None]
        loadings = np.mean(matrices.loadings @ matrices.total_effects() / spreads, axis=0)
        if is_exploratory:
            largest = np.abs(loadings).max(axis=1, keepdims=True, initial=LEAST_LOADING)
            loadings = np.where(np.abs(loadings) == largest, loadings, 0)
        keys = np.sign(loadings)
        if not is_exploratory:
            keys = _keyed_together(keys, matrices)
        # The sum is the same whichever way round its factor is: reverse the fewer items.
        return cls(np.where(keys.sum(axis=0) < 0, -keys, keys), correlated)

    @property
    def n_items(self) -> Array:
        return np.count_nonzero(self.keys, axis=0)

    def omega(self, matrices: Matrices) -> Array:
        """(Σ loadings)² Var(factor) / Var(sum), as (..., k)."""
        total = np.sum(self.keys * (matrices.loadings @ matrices.total_effects()), axis=-2)
        true_variance = total**2 * np.linalg.diagonal(matrices.factor_covariance())
        loadings = self.keys.T @ matrices.loadings
        own = self.keys[self.correlated]
        variance = np.vecdot(loadings @ matrices.factor_covariance(), loadings)
        variance += matrices.uniquenesses @ self.keys**2
        variance += np.sum(own * (matrices.residual_covariance @ own), axis=-2)
        return true_variance / np.where(self.n_items > 0, variance, np.nan)

    def alpha(self, covariance: Array) -> Array:
        """m/(m − 1) · (1 − Σ item variances / Var(sum)), as (..., k)."""
        m = np.where(self.n_items > 1, self.n_items, np.nan)
        of_items = np.linalg.diagonal(covariance) @ self.keys**2
        of_sum = np.sum(self.keys * (covariance @ self.keys), axis=-2)
        return m / (m - 1) * (1 - of_items / np.where(self.n_items > 1, of_sum, np.nan))

    def implied_alpha(self, matrices: Matrices) -> Array:
        return self.alpha(matrices.covariance(self.correlated))

    def table(self, labels: Labels, omega: list[Array], alpha: list[Array]) -> pd.DataFrame:
        """Each of the two is an estimate, a lower end and an upper end (groups, k)."""
        names = [f"{name}{end}" for name in ("omega", "alpha") for end in ("", "_lower", "_upper")]
        frame = labels.frame(np.stack([*omega, *alpha], axis=-1), labels.factors, tuple(names))
        reversed_items = [
            listing(labels.names[j] for j in np.flatnonzero(keys < 0)) for keys in self.keys.T
        ]
        n_groups = len(labels.groups)
        return frame.assign(
            n_items=np.tile(self.n_items, n_groups), reversed=reversed_items * n_groups
        )


def _keyed_together(keys: Array, matrices: Matrices) -> Array:
    """The signs with which each factor's items agree, by all that they have in common.

    A loading's own sign will not do: beside a general factor, a small negative loading on a group
    factor does not make an item a reversed one. So the signs are those of the first principal
    component of the items' standardised ΛΦΛᵀ.
    """
    loadings = matrices.loadings / np.sqrt(matrices.variances())[..., None]
    together = np.zeros_like(keys)
    for factor in np.flatnonzero(keys.any(axis=0)):
        items = np.flatnonzero(keys[:, factor])
        own = loadings[:, items]
        common = np.mean(own @ matrices.factor_covariance() @ own.mT, axis=0)
        component = np.linalg.eigh(common).eigenvectors[:, -1]
        signs = np.where(component < 0, -1, 1)
        together[items, factor] = signs if signs @ keys[items, factor] >= 0 else -signs
    return together


def _of_fit(fit: Fit, prob: float, robust: bool) -> pd.DataFrame:
    table = fit.stated
    listed = table.arrange(np.where(table.is_cross_loading, 0, fit.values))
    sums = Sums.of(listed, fit.correlated, fit.model.is_exploratory)
    if fit.ordinal:
        from fa_pymc.workflow.ordinal.reliability import sums_of_fit

        sums, observed = sums_of_fit(fit, sums)
    else:
        implied = table.arrange(fit.values).covariance(fit.correlated)
        observed = np.array([_covariance(fit, group, own) for group, own in enumerate(implied)])

    def omega_at(values: Array) -> Array:
        return sums.omega(table.arrange(values))

    def implied_alpha_at(values: Array) -> Array:
        return sums.implied_alpha(table.arrange(values))

    def with_interval(estimate: Array, function: Callable[[Array], Array]) -> list[Array]:
        error = np.full_like(estimate, np.nan)
        if not withholding.reason_for_none(fit):
            error = fit.neighbours(robust).errors(function)
        # Symmetric in log(1 − reliability), which keeps the interval under 1.
        shortfall = np.maximum(1 - estimate, np.finfo(float).eps)
        lower, upper = wald_interval(np.log(shortfall), error / shortfall, prob)
        with np.errstate(over="ignore"):
            ends = 1 - np.exp(upper), 1 - np.exp(lower)
        return [part[fit.shown_groups] for part in (estimate, *ends)]

    omega = with_interval(omega_at(fit.values), omega_at)
    omega[1] = np.maximum(omega[1], 0)
    return sums.table(fit.labels, omega, with_interval(sums.alpha(observed), implied_alpha_at))


def _covariance(fit: Fit, group: int, implied: Array) -> Array:
    """The data's, with the model's wherever missing cells leave it undetermined."""
    if fit.model.is_student:  # heavy tails leave the data's covariance erratic
        return implied
    moments = fit.data.groups[fit.data.labels[group]]
    if not moments.standardized.is_complete and isinstance(moments.saturated, str):
        return implied
    return np.where(np.isnan(moments.covariance), implied, moments.covariance)
