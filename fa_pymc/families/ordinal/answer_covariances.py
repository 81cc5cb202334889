"""The covariances of the observed ordinal responses, for the reliability of their sum."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding
from fa_pymc.families.ordinal.normal_integrals import bivariate_cdf, density

ALMOST_ONE = 1 - 1e-15  # stands for a response's correlation with itself
NEARLY_ONE = 1e-7  # by which that can fall short of 1; an answer's variance would magnify it


@dataclass(frozen=True, eq=False)
class AnswerScores:
    """An ordinal answer rises by its `steps` (p, C − 1) at its thresholds, taken as known.

    Users add up answers, and not latent responses, whose sum would be more reliable.
    """

    is_ordinal: Array
    thresholds: Array
    steps: Array

    @classmethod
    def of(cls, coding: Coding, cuts: Array) -> "AnswerScores":
        """From `cuts` (p, C + 1), or (groups, p, C + 1), for standard responses."""
        steps = np.zeros(cuts[..., 1:-1].shape[-2:])
        for own, scores in zip(steps, coding.scores):
            own[: max(len(scores) - 1, 0)] = np.diff(scores)
        return cls(coding.is_ordinal, cuts[..., 1:-1], steps)

    def covariance(self, latent: Array, items: Array) -> Array:
        """The covariances (..., m, m) of these items' answers, from those of their responses.

        `latent[0]` is the responses' whole covariance, and the rest are parts of it.
        """
        is_ordinal, steps = self.is_ordinal[items], self.steps[items]
        thresholds = self.thresholds[..., items, :]
        spreads = np.where(is_ordinal, np.sqrt(np.linalg.diagonal(latent[0])), 1)
        latent = latent / (spreads[..., :, None] * spreads[..., None, :])
        # Against a continuous variable, an answer counts as its regression on its own response.
        slopes = np.where(is_ordinal, np.vecdot(steps, density(thresholds)), 1.0)
        found = latent * slopes[..., :, None] * slopes[..., None, :]
        first, second = np.nonzero(np.triu(np.outer(is_ordinal, is_ordinal)))
        h, k = thresholds[..., first, :, None], thresholds[..., second, None, :]
        rho = latent[..., first, second, None, None].clip(-ALMOST_ONE, ALMOST_ONE)
        rho = np.where(rho > 1 - NEARLY_ONE, ALMOST_ONE, rho)
        excess = bivariate_cdf(h, k, rho) - ndtr(h) * ndtr(k)
        of_pairs = np.vecdot(np.matvec(excess, steps[second]), steps[first])
        found[..., first, second] = found[..., second, first] = of_pairs
        return found
