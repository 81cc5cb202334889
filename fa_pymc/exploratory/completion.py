"""Complete data that stand in for a table with gaps, and when they can be trusted to."""

import numpy as np

from fa_pymc.data.saturated import stand_in
from fa_pymc.data.standardized import Block, Standardized, standardize
from fa_pymc.exploratory.subspace import FULL_EIGENPROBLEM

ROWS_PER_VARIABLE = 100  # with fewer, the gaps and any prior can make optima of their own
ROWS_PER_PAIR = 10  # a few rows can lie on a line by chance, and make a peak of the likelihood


def stand_in_is_reliable(data: Standardized) -> bool:
    """Whether a p × p stand-in is affordable, and every part of it rests on enough rows."""
    p = data.n_variables
    if p > FULL_EIGENPROBLEM or data.n_obs <= p or data.counts.min() < ROWS_PER_VARIABLE:
        return False
    return data.fewest_paired_rows >= ROWS_PER_PAIR


def as_complete(data: Standardized) -> Standardized:
    """Complete rows with the moments of `stand_in`. Their "units" are the scale of `data`."""
    p, estimate = data.n_variables, stand_in(data)
    block = Block(np.ones(p, dtype=bool), data.n_obs, estimate.mean, estimate.covariance)
    return standardize((block,), np.empty((0, p)))
