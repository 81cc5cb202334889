"""The prior in the hidden units, in NumPy: for `log_prior`, the modes' weights and checks."""

import numpy as np
from scipy import stats

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs.model import Responses
from fa_pymc.families.ordinal.kernel_inputs import CUT_SCALE
from fa_pymc.optimize.prior import TablePrior


def log_prior_terms(
    responses: Responses, prior: TablePrior, theta: Array, tau: Array
) -> dict[str, Array]:
    """Up to constants, a log density (s,) for each kind of quantity on which the prior is stated.

    The thresholds are taken about their responses' means, and in units of √ψ.
    """
    means, spreads = responses.threshold_prior(theta)
    of_thresholds = stats.norm.logpdf((tau - means) / spreads, 0, CUT_SCALE).sum(axis=1)
    return prior.log_terms(theta) | {"thresholds": of_thresholds}


def log_prior(responses: Responses, prior: TablePrior, theta: Array, tau: Array) -> Array:
    """Up to a constant, the density (s,) of proper θ (s, q) and ordered τ (s, m) themselves."""
    values, variances = responses.table.values(theta), prior.exchangeable.scale.variances
    total = np.sum(list(log_prior_terms(responses, prior, theta, tau).values()), axis=0)
    total += np.log(theta[:, variances]) @ prior.exchangeable.jacobian_powers[variances]
    covariances = np.unique(responses.table.index[prior.correlation_shares > 0])
    total -= np.log(prior.correlation_units(values, covariances)).sum(axis=1)
    return total - np.log(responses.threshold_prior(theta)[1]).sum(axis=1)
