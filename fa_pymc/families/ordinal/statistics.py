"""All that least squares needs to know about ordinal rows, with its sampling covariance.

Each estimate's error is, to first order, a sum of one term per row: that row's influence (Muthén,
1984). For a correlation it is (sᵨ − Σ A·the influence on its two variables' own estimates) / Σ sᵨ²,
where sᵨ is its score and A sums sᵨ times their scores. The covariance sums their outer products.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.items import Coding, Items
from fa_pymc.data.moments import Moments
from fa_pymc.data.standardized import Block
from fa_pymc.families.ordinal.correlations import (
    LARGEST,
    MEAN,
    VARIANCE,
    Correlations,
    MarginInfluence,
    Margins,
)

VALUES_AT_ONCE = 2**21  # rows times p²
NO_INFORMATION = 1e-100  # keeps a flat likelihood's variance finite; its weight is still nil
LEAST_SAMPLING_VARIANCE = 1e-6  # times n: about that of the largest correlation allowed
AT_LIMIT = LARGEST - 1e-6


@dataclass(frozen=True, eq=False)
class Influence:
    """The statistics are the covariances' upper triangle by rows, the means and the thresholds.

    All are on the standardised scale. An ordinal variable's variance and mean have no error.
    """

    correlations: Correlations

    @cached_property
    def variances(self) -> Array:
        """Of each statistic."""
        return np.sum([np.einsum("ij,ij->j", part, part) for part in self._by_rows()], axis=0)

    @cached_property
    def root(self) -> Array:
        """G, with GᵀG the statistics' covariance. It has no more rows than columns."""
        n, size = len(self.correlations.rows), len(self.variances)
        if n <= size:
            return np.vstack(list(self._by_rows()))
        covariance = np.zeros((size, size))
        for part in self._by_rows():
            covariance += part.T @ part
        # The matrix is singular, so this is Cholesky's factorisation with pivots.
        spreads = np.sqrt(np.where(self.variances > 0, self.variances, 1.0))
        factor, pivots, rank, _ = lapack.dpstrf(covariance / np.outer(spreads, spreads))
        return np.triu(factor[:rank])[:, np.argsort(pivots)] * spreads

    def _by_rows(self) -> Iterator[Array]:
        found, (own_information, through_margins) = self.correlations, self._coefficients
        (n, p), margins = found.rows.shape, MarginInfluence(found.margins, found.rows)
        first, second = np.triu_indices(p)
        place = np.zeros((p, p), dtype=int)
        place[first, second] = place[second, first] = np.arange(len(first))
        for some in batches(n, p * p, VALUES_AT_ONCE):
            progress.tick()
            of_margins = margins.of(some)
            halves = through_margins @ of_margins.mT
            influence = halves[first, second] + halves[second, first]
            for pairs, rho, information in zip(found.pairs, found.estimates, own_information):
                scores = pairs.row_scores(rho, some)
                influence[place[pairs.first, pairs.second]] += (scores / information).T
            of_means = np.where(found.margins.is_ordinal[:, None], 0, of_margins[..., MEAN])
            variable, number = found.margins.threshold_places
            yield np.vstack([influence, of_means, of_margins[variable, :, number]]).T

    @cached_property
    def _coefficients(self) -> tuple[list[Array], Array]:
        """Each batch's Σ sᵨ²; and how covariance (i, j) follows i's own estimates (p, p, ·)."""
        found, margins = self.correlations, self.correlations.margins
        p, own_information = len(margins.counts), []
        through_margins = np.zeros((p, p, margins.n_parameters))
        for pairs, rho in zip(found.pairs, found.estimates):
            information, with_first, with_second = pairs.information(rho)
            information = np.maximum(information, NO_INFORMATION)
            through_margins[pairs.first, pairs.second] = -with_first / information[:, None]
            through_margins[pairs.second, pairs.first] = -with_second / information[:, None]
            own_information.append(information)
        # A covariance is ρ times the square roots of two variances, which are 1.
        continuous = ~margins.is_ordinal
        through_margins[continuous, :, VARIANCE] += np.nan_to_num(found.matrix[continuous]) / 2
        return own_information, through_margins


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
        variances = np.maximum(n * influence.variances[: len(first)], LEAST_SAMPLING_VARIANCE)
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
        """The moments of the latent responses, in the data's units. An unknown covariance is 0."""
        names, margins = self.coding.names, self.margins
        covariance = np.nan_to_num(self.correlations) * np.outer(margins.scale, margins.scale)
        block = Block(np.ones(len(names), dtype=bool), self.n_obs, margins.center, covariance)
        return Moments(names, (block,), np.empty((0, len(names))))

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
