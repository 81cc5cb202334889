"""All that least squares needs to know about ordinal rows, with its sampling covariance.

Each estimate's error is, to first order, a sum of one term per row: that row's influence (Muthén,
1984). For a correlation it is (sᵨ − Σ A·the influence on its two variables' own estimates) / Σ sᵨ²,
where sᵨ is its score and A sums sᵨ times their scores. The covariance sums their outer products.
A row's influence is multiplied by its sampling weight, and those of a cluster are added up first.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csc_array

from fa_pymc import progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.items import Coding, Items
from fa_pymc.data.moments import Moments
from fa_pymc.data.standardized import Block
from fa_pymc.families.ordinal.correlations import LARGEST, Correlations
from fa_pymc.families.ordinal.margins import MEAN, VARIANCE, Margins

VALUES_AT_ONCE = 2**21  # rows times p²
NO_INFORMATION = 1e-100  # keeps a flat likelihood's variance finite; its weight is still nil
LEAST_SAMPLING_VARIANCE = 1e-6  # times n: about that of the largest correlation allowed
AT_LIMIT = LARGEST - 1e-6


def covariance_places(p: int) -> Array:
    """Where each covariance (p, p) is among the statistics."""
    first, second = np.triu_indices(p)
    place = np.zeros((p, p), dtype=int)
    place[first, second] = place[second, first] = np.arange(len(first))
    return place


@dataclass(frozen=True, eq=False)
class Influence:
    """The statistics are the covariances' upper triangle by rows, the means and the thresholds.

    All are on the standardised scale. An ordinal variable's variance and mean have no error, nor
    have the covariates' own moments. `clusters` (n,) has the number of each row's cluster, if any.
    """

    correlations: Correlations
    clusters: Array | None = None

    @cached_property
    def variances(self) -> Array:
        """Each statistic's variance. It ignores clusters, which thus change no estimate."""
        return np.sum([np.einsum("ij,ij->j", part, part) for part in self._by_rows()], axis=0)

    @cached_property
    def root(self) -> Array:
        """G, with GᵀG the statistics' covariance. It has no more rows than columns.

        With clusters, row c is instead that of cluster c, which other groups may have a part of.
        """
        n, size = len(self.correlations.responses.rows), len(self.variances)
        height = min(n, size) if self.clusters is None else self.clusters.max() + 1
        n_values = 2 * height * size + 3 * min(height, size) ** 2  # G twice, and GGᵀ three times
        limits.check_memory(
            n_values, "ordinal standard errors and tests", "Select fewer variables."
        )
        if self.clusters is not None:
            return self._by_clusters(self.clusters)
        if n <= size:
            return np.vstack(list(self._by_rows()))
        covariance = np.zeros((size, size))
        for part in self._by_rows():
            covariance += part.T @ part
        # The matrix is singular, so this is Cholesky's factorisation with pivots.
        spreads = np.sqrt(np.where(self.variances > 0, self.variances, 1.0))
        factor, pivots, rank, _ = lapack.dpstrf(covariance / np.outer(spreads, spreads))
        return np.triu(factor[:rank])[:, np.argsort(pivots)] * spreads

    def _by_clusters(self, clusters: Array) -> Array:
        """Each cluster's summed influence. The sums add up to 0, which c/(c − 1) corrects for."""
        n, n_clusters = len(clusters), len(np.unique(clusters))
        membership, sums, start = csc_array((np.ones(n), (clusters, np.arange(n)))), 0, 0
        for part in self._by_rows():
            sums += membership[:, start : start + len(part)] @ part
            start += len(part)
        return sums * np.sqrt(n_clusters / (n_clusters - 1))

    def _by_rows(self) -> Iterator[Array]:
        found, (own_information, through_margins) = self.correlations, self._coefficients
        responses, margins = found.responses, found.margins
        n, p = responses.rows.shape
        (first, second), place = np.triu_indices(p), covariance_places(p)
        variable, number = margins.threshold_places
        scorers = [pairs.scorer(rho) for pairs, rho in zip(found.pairs, found.estimates)]
        for some in batches(n, p * p, VALUES_AT_ONCE):
            progress.tick()
            of_margins = responses.influence(some)
            halves = through_margins @ of_margins
            influence = halves[first, second] + halves[second, first]
            for pairs, scorer, information in zip(found.pairs, scorers, own_information):
                influence[place[pairs.first, pairs.second]] += scorer(some) / information[:, None]
            of_shifts = margins.origin @ of_margins[:, margins.n_parameters - len(margins.origin) :]
            of_means = np.where(margins.is_ordinal[:, None], 0, of_margins[:, MEAN] + of_shifts)
            of_thresholds = of_margins[variable, number] - of_shifts[variable]
            whole = np.vstack([influence, of_means, of_thresholds])
            whole *= responses.weights[some]
            yield whole.T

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
        q = len(margins.covariates)
        through_margins[:, margins.covariates] = np.eye(
            q, margins.n_parameters, margins.n_parameters - q
        )
        return own_information, through_margins


@dataclass(frozen=True, eq=False)
class Statistics:
    """The latent responses' `correlations` (p, p), and the `weights` (p, p) to fit them with.

    A weight is one over n times its statistic's variance. It is 0 for an ordinal variable's own
    variance, and for a pair without a correlation, which is NaN. `corrected` lists the pairs with
    an empty cell that was filled. `influence` holds the rows, and is None in a loaded fit.

    With covariates, the correlations are the residuals', and a covariate's row and column hold the
    slopes on it. There are also `mean_weights` (p,), which are 0 but for the continuous variables
    that are modelled, and `threshold_weights` in the order of `Margins.threshold_places`.
    """

    coding: Coding
    margins: Margins
    n_obs: int
    correlations: Array
    weights: Array
    answer_covariance: Array
    corrected: Array
    mean_weights: Array
    threshold_weights: Array
    influence: Influence | None = None

    @classmethod
    def of(cls, items: Items) -> "Statistics":
        if items.clusters is not None and np.ptp(items.clusters) == 0:
            raise ValueError(
                "All the observations of a group are in one cluster, so the variance between its "
                "clusters cannot be estimated. Leave out cluster=, or that group."
            )
        found, (n, p) = Correlations.of(items), items.values.shape
        influence, (first, second) = Influence(found, items.clusters), np.triu_indices(p)
        margins, weights = found.margins, np.zeros((p, p))
        inverses = 1 / np.maximum(n * influence.variances, LEAST_SAMPLING_VARIANCE)
        of_pairs, of_means, of_thresholds = np.split(inverses, [len(first), len(first) + p])
        weights[first, second] = weights[second, first] = of_pairs
        weights[np.isnan(found.matrix) | np.diag(margins.is_ordinal)] = 0
        weights[np.ix_(margins.covariates, margins.covariates)] = 0
        return cls(
            coding=items.coding,
            margins=margins,
            n_obs=n,
            correlations=found.matrix,
            weights=weights,
            answer_covariance=items.answer_covariance(),
            corrected=found.corrected,
            influence=influence,
            mean_weights=of_means * ~(margins.is_ordinal | margins.is_covariate),
            threshold_weights=of_thresholds,
        )

    @cached_property
    def residual_correlations(self) -> Array:
        """`correlations`, with NaN for the covariates."""
        is_covariate = self.margins.is_covariate
        return np.where(is_covariate | is_covariate[:, None], np.nan, self.correlations)

    @cached_property
    def total_covariance(self) -> Array:
        """The standardised responses' covariance, with the covariates' part; 0 if unknown."""
        given = self.margins.covariates
        slopes = self.correlations[:, given]
        slopes[given] = np.eye(len(given))
        explained = slopes @ self.correlations[np.ix_(given, given)] @ slopes.T
        return np.nan_to_num(self.residual_correlations) + explained

    @cached_property
    def latent_moments(self) -> Moments:
        """The responses' moments: in the data's units, or with the mean 0 and the variance 1."""
        names, margins, total = self.coding.names, self.margins, self.total_covariance
        units = np.where(margins.is_ordinal, total.diagonal() ** -0.5, margins.scale)
        covariance = total * np.outer(units, units)
        block = Block(np.ones(len(names), dtype=bool), self.n_obs, margins.center, covariance)
        return Moments(names, (block,), np.empty((0, len(names))))

    @property
    def n_modelled(self) -> int:
        """The number of variables that are not covariates."""
        return len(self.correlations) - len(self.margins.covariates)

    @property
    def n_pairs(self) -> int:
        return math.comb(self.n_modelled, 2) - len(self.unpaired)

    @property
    def unpaired(self) -> Array:
        """The pairs (·, 2) that have no correlation."""
        return np.argwhere(np.triu(np.isnan(self.correlations)))

    @property
    def unconnected(self) -> Array:
        """The variables that have a correlation with no other, though there are others."""
        n_unknown = np.count_nonzero(np.isnan(self.correlations), axis=0)
        return np.flatnonzero((n_unknown > 0) & (n_unknown == self.n_modelled - 1))

    @property
    def at_limit(self) -> Array:
        """The pairs (·, 2) whose likelihood still rises at the largest correlation allowed."""
        return np.argwhere(np.triu(np.abs(self.residual_correlations) > AT_LIMIT, 1))

    @property
    def least_eigenvalue(self) -> float:
        """Negative if the pairs' correlations are those of no distribution. NaN if some lack."""
        if len(self.unpaired):
            return np.nan
        is_modelled = ~self.margins.is_covariate
        return float(np.linalg.eigvalsh(self.correlations[np.ix_(is_modelled, is_modelled)])[0])
