"""The prior in the hidden units, written with NumPy: for weighing modes, and for checks."""

import numpy as np
from scipy import stats

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs.model import Responses, response_of
from fa_pymc.families.ordinal.rows import CUT_SCALE
from fa_pymc.optimize.prior import TablePrior


def log_prior(responses: Responses, prior: TablePrior, theta: Array, tau: Array) -> Array:
    """Up to a constant, the density (s,) of proper θ (s, q) and ordered τ (s, m) themselves."""
    table, thresholds = responses.table, responses.thresholds
    values, u = table.values(theta), prior.exchangeable.from_theta(theta)
    total = np.zeros(len(theta))
    total += sum(part.log_density(u[:, where]) for part, where in prior.parts.values())
    total += sum(prior.correlations.log_density(block.matrix(values)) for block in prior.blocks)
    total += (
        np.log(theta[:, prior.exchangeable.scale.variances])
        @ (prior.exchangeable.jacobian_powers[prior.exchangeable.scale.variances])
    )
    covariances = np.unique(table.index[prior.correlation_shares > 0])
    total -= np.log(prior.correlation_units(values, covariances)).sum(axis=1)

    means = table.matrices(theta).mean().reshape(len(theta), -1)
    own, shares = response_of(thresholds), thresholds.slopes(np.arange(tau.shape[1])).T
    shares /= shares.sum(axis=0)
    spreads = np.exp(np.log(values[:, responses.variance_cells[own]]) @ shares / 2)
    return total + stats.norm.logpdf(tau, means[:, own] @ shares, CUT_SCALE * spreads).sum(axis=1)
