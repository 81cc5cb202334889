"""From the rows' scores to the covariance B of their sum, for robust standard errors.

For independent rows B is Σᵢ wᵢ² sᵢsᵢᵀ, over the sampling weights w and the scores s. With clusters,
the weighted scores are first summed within each cluster, and B is the sum of those sums' outer
products. As in lavaan, each group's sums are widened by √(G/(G − 1)) for its G clusters. A cluster
that spans groups has one sum over all of them.

What a chunk of rows gives can be added to what the next gives, until a group is complete.
"""

from collections.abc import Iterable

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.clusters import ClusterSums
from fa_pymc.optimize.blocks import Matrix, sum_of_blocks, used_columns

type ScoreSums = Array | ClusterSums  # B itself (m, m), or each cluster's score


def sum_products(scores: Array, weights: Array | None, clusters: Array | None) -> ScoreSums:
    """What rows with these `scores` (n, m) add to B."""
    weighted = scores if weights is None else scores * weights[:, None]
    return weighted.T @ weighted if clusters is None else ClusterSums.of(weighted, clusters)


def sum_squares(scores: Array, weights: Array | None, clusters: Array | None) -> ScoreSums:
    """What they add to the trace of B."""
    if clusters is not None:
        return sum_products(scores, weights, clusters)
    squares = np.einsum("ij,ij->i", scores, scores)  # quicker than `vecdot` on columns
    return np.asarray(squares.sum() if weights is None else weights**2 @ squares)


def total_trace(sums: ScoreSums | float) -> float:
    """The trace of B, from a whole group's `sum_squares`."""
    return float(np.sum(_widened(sums) ** 2) if isinstance(sums, ClusterSums) else sums)


def covariance_of(by_group: Iterable[tuple[ScoreSums, Matrix]]) -> Matrix:
    """B (q, q), from each group's sums over m cells and its Jacobian (m, q)."""
    sums, jacobians = zip(*by_group)
    if not isinstance(sums[0], ClusterSums):
        return sum_of_blocks(sums, jacobians)
    codes = np.concatenate([np.flatnonzero(own.values.any(axis=1)) for own in sums])
    if len(np.unique(codes)) == len(codes):  # no cluster spans groups
        return sum_of_blocks((own.T @ own for own in map(_widened, sums)), jacobians)
    remedy = "With clusters that span the groups, they count together. Fit fewer groups."
    limits.check_parameters(jacobians[0].shape[1], "parameters", remedy)
    scores = cluster_scores(zip(sums, jacobians))
    return scores.T @ scores


def cluster_scores(by_group: Iterable[tuple[ClusterSums, Matrix]]) -> Array:
    """Each cluster's score (clusters, q), over all the groups."""
    sums, jacobians = zip(*by_group)
    total = np.zeros((max(len(own.values) for own in sums), jacobians[0].shape[1]))
    for own, jacobian in zip(sums, jacobians):
        columns, used = used_columns(jacobian)
        total[: len(own.values), columns] += _widened(own) @ used
    return total


def of_new_cells(
    sums: ScoreSums, is_new: Array, jacobian: Array, of_clusters: Array
) -> tuple[Array, Array]:
    """The variances of some of a group's scores, and their covariances (·, q) with those of θ.

    The Jacobian is that of the group's other cells. With clusters, θ has these `cluster_scores`.
    """
    if isinstance(sums, ClusterSums):
        own = ClusterSums(_widened(sums)[:, is_new]).padded(len(of_clusters))
        return np.sum(own**2, axis=0), own.T @ of_clusters
    return sums.diagonal()[is_new], sums[np.ix_(is_new, ~is_new)] @ jacobian


def _widened(sums: ClusterSums) -> Array:
    n_clusters = int(np.count_nonzero(sums.values.any(axis=1)))
    return sums.values * np.sqrt(n_clusters / max(n_clusters - 1, 1))
