"""From the rows' scores to the covariance B of their sum: the middle of the sandwich.

For independent rows B is Σᵢ wᵢ² sᵢsᵢᵀ, over the sampling weights w and the scores s. With clusters,
the weighted scores are first summed within each cluster, and B is the sum of those sums' outer
products. As in lavaan, each group's sums are widened by √(G/(G − 1)) for its G clusters. A cluster
that spans groups has one sum over all of them.

What a chunk of rows gives can be added to what the next gives, until a group is complete.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.clusters import ClusterSums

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


def in_parameters(by_group: Iterable[tuple[ScoreSums, Any]]) -> ScoreSums:
    """All groups' sums over q parameters, from each one's over m cells and its Jacobian (m, q)."""
    total: Any = 0.0
    for sums, jacobian in by_group:
        if isinstance(sums, ClusterSums):
            total = total + ClusterSums(_widened(sums) @ jacobian)
        else:
            total = total + jacobian.T @ sums @ jacobian
    return total


def covariance_of(total: ScoreSums) -> Array:
    """B (q, q), from `in_parameters`."""
    return total.values.T @ total.values if isinstance(total, ClusterSums) else total


def of_new_cells(
    sums: ScoreSums, is_new: Array, jacobian: Any, total: ScoreSums
) -> tuple[Array, Array]:
    """The variances of some of a group's scores, and their covariances (·, q) with the `total`.

    The Jacobian is that of the group's other cells.
    """
    if isinstance(sums, ClusterSums) and isinstance(total, ClusterSums):
        own = ClusterSums(_widened(sums)[:, is_new]).padded(len(total.values))
        return np.sum(own**2, axis=0), own.T @ total.values
    assert not isinstance(sums, ClusterSums)
    return sums.diagonal()[is_new], sums[np.ix_(is_new, ~is_new)] @ jacobian


def _widened(sums: ClusterSums) -> Array:
    n_clusters = int(np.count_nonzero(sums.values.any(axis=1)))
    return sums.values * np.sqrt(n_clusters / max(n_clusters - 1, 1))
