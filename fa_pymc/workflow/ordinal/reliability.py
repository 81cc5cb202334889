"""Omega and alpha for sums of ordinal answers (Green and Yang, 2009).

Users add up answers, and not latent responses, whose sum would be more reliable.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from fa_pymc.core.ordinal.normal import bivariate_cdf, density
from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding
from fa_pymc.spec.matrices import Matrices
from fa_pymc.workflow.fitting.reliability import Sums
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.ordinal.result import OrdinalFit

ALMOST_ONE = 1 - 1e-15  # stands for a response's correlation with itself
ROUNDING = 1e-7  # by which that can fall short of 1; an answer's variance would magnify it


@dataclass(frozen=True, eq=False)
class OrdinalSums(Sums):
    """An answer rises by its `steps` (p, C − 1) at its thresholds, which are taken as known."""

    is_ordinal: Array
    thresholds: Array
    steps: Array

    @classmethod
    def of_answers(cls, sums: Sums, coding: Coding, cuts: Array) -> "OrdinalSums":
        steps = np.zeros_like(cuts[:, 1:-1])
        for own, scores in zip(steps, coding.scores):
            own[: max(len(scores) - 1, 0)] = np.diff(scores)
        return cls(sums.keys, sums.correlated, coding.is_ordinal, cuts[:, 1:-1], steps)

    def omega(self, matrices: Matrices) -> Array:
        """The covariance of two such sums that share only this factor, over the variance of one."""
        spreads = np.sqrt(np.linalg.diagonal(matrices.factor_covariance()))[..., None, :]
        loadings = matrices.loadings @ matrices.total_effects() * spreads
        covariance = matrices.covariance(self.correlated)
        found = np.full((*loadings.shape[:-2], len(self.n_items)), np.nan)
        for factor in np.flatnonzero(self.n_items):
            own = np.flatnonzero(self.keys[:, factor])
            keys, shared = self.keys[own, factor], loadings[..., own, factor, None]
            true = self._of_answers(shared * shared.mT, own) @ keys @ keys
            total = self._of_answers(covariance[..., own[:, None], own], own) @ keys @ keys
            found[..., factor] = true / total
        return found

    def implied_alpha(self, matrices: Matrices) -> Array:
        latent = matrices.covariance(self.correlated)
        covariance = np.zeros_like(latent)
        for keys in self.keys.T:
            own = np.flatnonzero(keys)
            covariance[..., own[:, None], own] = self._of_answers(
                latent[..., own[:, None], own], own
            )
        return self.alpha(covariance)

    def _of_answers(self, latent: Array, own: Array) -> Array:
        """The covariances (..., m, m) of these variables' answers, from their responses' own."""
        is_ordinal, steps = self.is_ordinal[own], self.steps[own]
        thresholds = self.thresholds[own]
        # Against a continuous variable, an answer counts as its regression on its own response.
        slopes = np.where(is_ordinal, np.vecdot(steps, density(thresholds)), 1.0)
        found = latent * np.outer(slopes, slopes)
        first, second = np.nonzero(np.triu(np.outer(is_ordinal, is_ordinal)))
        h, k = thresholds[first, :, None], thresholds[second, None, :]
        rho = latent[..., first, second, None, None].clip(-ALMOST_ONE, ALMOST_ONE)
        rho = np.where(rho > 1 - ROUNDING, ALMOST_ONE, rho)
        excess = bivariate_cdf(h, k, rho) - ndtr(h) * ndtr(k)
        of_pairs = np.vecdot(np.matvec(excess, steps[second]), steps[first])
        found[..., first, second] = found[..., second, first] = of_pairs
        return found


def sums_of_fit(fit: Fit, sums: Sums) -> tuple[OrdinalSums, Array]:
    """With the answers' observed covariance (1, p, p), for alpha."""
    assert isinstance(fit, OrdinalFit)
    statistics = fit.statistics
    of_answers = OrdinalSums.of_answers(sums, statistics.coding, statistics.margins.cuts)
    return of_answers, statistics.answer_covariance[None]
