"""The constant that LKJ's density leaves out, which depends on the model.

Correlations that a model fixes or ties are conditioned on, so the prior is divided by its integral
over the matrices that remain. That integral is taken by importance sampling, row by row through
the Cholesky factor as in `kernels/covariances.py`. Each partial correlation is proposed from the
Beta law that LKJ gives it in a full matrix: for one, all weights are equal and the answer is exact.
"""

import numpy as np
from scipy.special import betaln

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.sampling.bridge import NO_ESTIMATE, LogIntegral
from fa_pymc.sampling.kernels.covariances import Block
from fa_pymc.sampling.table_coordinates import filling_order, log_correlation_units

N_DRAWS = 4000


def log_prior_mass(prior: TablePrior, rng: np.random.Generator) -> LogIntegral:
    """The log integral of `prior.log_density` over u and the correlations."""
    table, blocks = prior.table, filling_order(prior)
    theta = prior.exchangeable.to_theta(prior.draw(rng, N_DRAWS))
    # A variance that shares its label with a loading has that one's prior, cut off at zero.
    is_valid = (theta[:, table.index[table.is_free & table.cells.is_variance]] > 0).all(axis=1)
    log_weights = np.where(is_valid, log_correlation_units(prior, blocks), -np.inf)
    with np.errstate(invalid="ignore", divide="ignore"):  # where no valid matrix remains
        for block in blocks:
            log_weights += _fill(block, prior.correlations.eta, theta, rng)
    if not np.isfinite(log_weights).any():
        return NO_ESTIMATE
    largest = np.nanmax(log_weights)
    weights = np.nan_to_num(np.exp(log_weights - largest))
    error = weights.std() / weights.mean() / np.sqrt(N_DRAWS)
    return LogIntegral(float(largest + np.log(weights.mean())), float(error))


def _fill(block: Block, eta: float, theta: Array, rng: np.random.Generator) -> Array:
    """Write the block's new parameters to θ (s, q). Gives the log of prior over proposal."""
    (offset, coefficient, position), size = block.entries, len(block.variance_powers)

    def entry(i: int, j: int) -> Array:
        if coefficient[i, j] == 0:
            return np.full(len(theta), offset[i, j])
        return offset[i, j] + coefficient[i, j] * theta[:, position[i, j]]

    shapes = eta + (block.is_new.sum(axis=0) - 1) / 2
    root, log_weights = np.zeros((len(theta), size, size)), np.zeros(len(theta))
    for i in range(size):
        variance = left = entry(i, i)
        for j in range(i):
            shared = np.vecdot(root[:, i, :j], root[:, j, :j])
            if block.is_new[i, j]:
                partial = 2 * rng.beta(shapes[j], shapes[j], len(theta)) - 1
                root[:, i, j] = partial * np.sqrt(left)
                covariance = shared + root[:, i, j] * root[:, j, j]
                theta[:, position[i, j]] = (covariance - offset[i, j]) / coefficient[i, j]
                proposal = (shapes[j] - 1) * np.log1p(-(partial**2)) - betaln(shapes[j], 0.5)
                log_weights += np.log(np.sqrt(left) * root[:, j, j]) - proposal
            else:
                root[:, i, j] = (entry(i, j) - shared) / root[:, j, j]
            left = left - root[:, i, j] ** 2
        root[:, i, i] = np.sqrt(left)
        log_weights += (eta - 1) * np.log(left / variance)
        log_weights -= block.variance_powers[i] * np.log(variance)
    return log_weights
