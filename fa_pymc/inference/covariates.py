"""What taking the exogenous covariates as given removes from the likelihood and its tests.

A model is fitted to all its columns, with the covariates' moments fixed at the sample's. The
normal likelihood factorises, so that of the other columns, given the covariates, is the whole less
the covariates' own, which no parameter moves.
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.display import listing
from fa_pymc.inference.row_scores import Share, complete_trace, independence_trace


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


def covariate_traces(data: GroupedMoments, group: int, columns: tuple[int, ...]) -> list[Share]:
    """The covariates' parts of `saturated_trace` and of `independence_trace`, in one group."""
    own, chosen = data.groups[data.labels[group]].standardized, list(columns)
    scale = own.scale[chosen]
    correlations = data.moments_of(columns)[1][group] / np.outer(scale, scale)
    return [
        complete_trace(own, np.zeros(len(chosen)), correlations, chosen),
        independence_trace(own, chosen),
    ]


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
