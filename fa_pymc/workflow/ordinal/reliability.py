"""Omega and alpha for sums of ordinal answers (Green and Yang, 2009).

Users add up answers, and not latent responses, whose sum would be more reliable.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from fa_pymc.core.ordinal.margins import Margins
from fa_pymc.core.ordinal.normal import bivariate_cdf, density
from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding
from fa_pymc.spec.matrices import Matrices
from fa_pymc.workflow.fitting.reliability import Sums

ALMOST_ONE = 1 - 1e-15  # stands for a response's correlation with itself
ROUNDING = 1e-7  # by which that can fall short of 1; an answer's variance would magnify it


@dataclass(frozen=True, eq=False)
class OrdinalSums(Sums):
    """An answer rises by its `steps` (p, C − 1) at its thresholds, which are taken as known."""

    margins: Margins
    steps: Array

    @classmethod
    def of_answers(cls, sums: Sums, coding: Coding, margins: Margins) -> "OrdinalSums":
        steps = np.zeros(margins.thresholds.shape)
        for own, scores in zip(steps, coding.scores):
            own[: max(len(scores) - 1, 0)] = np.diff(scores)
        return cls(sums.keys, sums.correlated, margins, steps)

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
            covariance[..., own[:, None], own] = self._of_answers(latent[..., own[:, None], own], own)
        return self.alpha(covariance)

    def _of_answers(self, latent: Array, own: Array) -> Array:
        """The covariances (..., m, m) of these variables' answers, from those of their responses."""
        is_ordinal, steps = self.margins.is_ordinal[own], self.steps[own]
        thresholds = self.margins.cuts[own, 1:-1]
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
