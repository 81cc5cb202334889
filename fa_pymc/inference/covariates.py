"""What taking the exogenous covariates as given removes from the likelihood and its tests.

A model is fitted to all its columns, with the covariates' moments fixed at the sample's. The
normal likelihood factorises, so that of the other columns, given the covariates, is the whole less
the covariates' own, which no parameter moves.
"""

from collections.abc import Callable

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.row_sources import Chunk
from fa_pymc.display import listing


def covariate_log_likelihoods(
    data: GroupedMoments, columns: tuple[int, ...], independent: bool = False
) -> Array:
    """Each group's normal log-likelihood (groups,) of these complete columns, at their moments."""
    sizes = np.array([moments.n_obs for moments in data.groups.values()])
    if not columns:
        return np.zeros(len(sizes))
    _, covariances = data.moments_of(columns)
    if independent:
        covariances = covariances * np.eye(len(columns))
    per_row = np.linalg.slogdet(covariances).logabsdet + len(columns) * (1 + np.log(2 * np.pi))
    return -sizes * per_row / 2


def covariate_traces(
    data: GroupedMoments, group: int, columns: tuple[int, ...]
) -> Callable[[Chunk], Array]:
    """A function that gives what some rows add, through the covariates, to two traces (2,).

    These are `saturated_trace` and `independence_trace`, for the q covariates alone. A row at the
    squared Mahalanobis distance d² adds (d⁴ + q)/2n to the first. With the standardised values z,
    it adds (Σz⁴ + q)/2n to the second. Both are multiplied by the square of its sampling weight.
    """
    mean, covariance = (part[group] for part in data.moments_of(columns))
    n_obs, spreads = data.groups[data.labels[group]].n_obs, np.sqrt(covariance.diagonal())
    precision = np.linalg.inv(covariance / np.outer(spreads, spreads))

    def share(chunk: Chunk) -> Array:
        scores = (chunk.values[:, columns] - mean) / spreads
        weights = np.ones(len(scores)) if chunk.weights is None else chunk.weights
        by_row = [np.vecdot(scores @ precision, scores) ** 2, np.sum(scores**4, axis=1)]
        return (np.array(by_row) + len(columns)) @ weights**2 / (2 * n_obs)

    return share


def check_covariates(data: GroupedMoments, columns: tuple[int, ...]) -> None:
    """Refuse covariates with missing values, on which nothing can be conditioned."""
    for moments in data.groups.values():
        observed = moments.standardized.stack.observed[:, columns].all(axis=0)
        if lacking := [moments.names[j] for j, is_whole in zip(columns, observed) if not is_whole]:
            raise ValueError(
                f"The covariate {listing(lacking)} has missing values. Leave those observations "
                f"out, or keep them by modelling it: regress {lacking[0]} on the other covariates, "
                f"or add {lacking[0]} ~~ {lacking[0]} if there are none."
            )
