"""All that least squares needs to know about ordinal rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.items import Coding, Items
from fa_pymc.data.moments import Moments
from fa_pymc.data.standardized import Block
from fa_pymc.families.ordinal.correlations import LARGEST, Correlations
from fa_pymc.families.ordinal.influence import Influence
from fa_pymc.families.ordinal.margins import Margins

LEAST_VARIANCE = 1e-6  # of a statistic, times n: about that of the largest correlation allowed
AT_LIMIT = LARGEST - 1e-6


@dataclass(frozen=True, eq=False)
class Statistics:
    """The latent responses' `correlations` (p, p), and the `weights` (p, p) to fit them with.

    A weight is one over n times its statistic's variance. It is 0 for an ordinal variable's own
    variance, and for a pair without a correlation, which is NaN. `corrected` lists the pairs with
    an empty cell that was filled. `influence` holds the rows, and is None in a loaded fit.
    """

    coding: Coding
    margins: Margins
    n_obs: int
    correlations: Array
    weights: Array
    answer_covariance: Array
    corrected: Array
    influence: Influence | None = None

    @classmethod
    def of(cls, items: Items) -> "Statistics":
        found, (n, p) = Correlations.of(items), items.values.shape
        influence, (first, second) = Influence(found), np.triu_indices(p)
        weights = np.zeros((p, p))
        variances = np.maximum(n * influence.variances[: len(first)], LEAST_VARIANCE)
        weights[first, second] = weights[second, first] = 1 / variances
        weights[np.isnan(found.matrix) | np.diag(found.margins.is_ordinal)] = 0
        return cls(
            coding=items.coding,
            margins=found.margins,
            n_obs=n,
            correlations=found.matrix,
            weights=weights,
            answer_covariance=items.answer_covariance(),
            corrected=found.corrected,
            influence=influence,
        )

    @cached_property
    def latent_moments(self) -> Moments:
        return latent_moments(self.coding.names, self.margins, self.correlations, self.n_obs)

    @property
    def n_pairs(self) -> int:
        return len(self.correlations) * (len(self.correlations) - 1) // 2 - len(self.unpaired)

    @property
    def unpaired(self) -> Array:
        """The pairs (·, 2) that have no correlation."""
        return np.argwhere(np.triu(np.isnan(self.correlations)))

    @property
    def unconnected(self) -> Array:
        """The variables that have a correlation with no other, though there are others."""
        n_unknown = np.count_nonzero(np.isnan(self.correlations), axis=0)
        return np.flatnonzero((n_unknown > 0) & (n_unknown == len(n_unknown) - 1))

    @property
    def at_limit(self) -> Array:
        """The pairs (·, 2) whose likelihood still rises at the largest correlation allowed."""
        return np.argwhere(np.triu(np.abs(self.correlations) > AT_LIMIT, 1))

    @property
    def least_eigenvalue(self) -> float:
        """Negative if the pairs' correlations are those of no distribution. NaN if some lack."""
        return np.nan if len(self.unpaired) else float(np.linalg.eigvalsh(self.correlations)[0])


def latent_moments(names: Names, margins: Margins, correlations: Array, n_obs: int) -> Moments:
    """The moments of the latent responses, in the data's units. An unknown covariance is 0."""
    covariance = np.nan_to_num(correlations) * np.outer(margins.scale, margins.scale)
    block = Block(np.ones(len(names), dtype=bool), n_obs, margins.center, covariance)
    return Moments(names, (block,), np.empty((0, len(names))))
