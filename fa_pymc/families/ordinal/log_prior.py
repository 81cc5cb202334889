"""The prior density of what ordinal items determine: loadings and thresholds in units of √ψ.

The priors are stated for an item's λ and ψ, but its answers depend on a = λ/√ψ alone, and a
posterior keeps no more. So ψ is integrated out. For m loadings with prior variances v,

    p(a) = Π (2πv)^(−1/2) · E[ψ^(m/2) exp(−ψq/2)],  where q = Σ a²/v.

If the loadings share a learned scale, that is integrated out as well. Both integrands are smooth
and fall quickly on a log scale, where the trapezoid rule converges geometrically.
"""

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import gammaln, logsumexp

from fa_pymc.data.arrays import Array
from fa_pymc.families.distribution import Measurement
from fa_pymc.families.ordinal.gibbs.model import CUT_SCALE
from fa_pymc.spec.priors import Gamma, Normal
from fa_pymc.spec.tabulated import Tabulated, bounded, log_jacobian

LOG_SQUARES = np.arange(-25, 20, 0.1)  # the knots in log q; the spline's error is about 1e-7
LOG_UNIQUENESSES = np.arange(-35, 35, 0.005)  # fine enough for a prior that holds ψ to 1%
WIDEST_STEP = 0.15  # in log ψ, which is enough unless the prior is narrower than twice this
LOG_PRECISIONS = (-12, 7)  # the range of the shared 1/s², relative to its prior mean
UNDERFLOW = 700  # a fall in log density beyond which a node adds nothing


def of_thresholds(thresholds: Array, uniquenesses: Array) -> Array:
    """The log density (s,) of `thresholds` (s, items, C − 1) over √ψ, with NaN for none.

    They are sorted draws from Normal(0, CUT_SCALE), and sorting m values multiplies it by m!.
    """
    is_used = ~np.isnan(thresholds[0])
    values = (thresholds / np.sqrt(uniquenesses)[..., None])[:, is_used]
    return Normal(CUT_SCALE).log_density(values) + gammaln(is_used.sum(axis=1) + 1).sum()


def of_loadings(measurement: Measurement, is_ordinal: Array) -> Array:
    """The joint log density (s,) of the items' λ/√ψ and the continuous variables' λ."""
    (loadings, uniquenesses, _), is_free, is_cross, priors = measurement
    is_listed = is_free & ~is_cross
    variances = np.where(is_cross, priors.of_cross_loadings.scale, priors.of_loadings.scale) ** 2
    squares = loadings**2 / variances / np.where(is_ordinal, uniquenesses, 1)[..., None]
    listed, cross = np.sum(squares * is_listed, axis=-1), np.sum(squares * is_cross, axis=-1)

    n_listed = int(is_listed.sum())
    precisions, log_weights = _shared_precisions(priors.of_loadings.degrees_of_freedom, n_listed)
    total = np.tile(log_weights + n_listed / 2 * np.log(precisions), (len(loadings), 1))
    for j in np.flatnonzero(is_free.any(axis=1)):
        q = np.outer(listed[:, j], precisions) + cross[:, j, None]
        if is_ordinal[j]:
            expectation = _log_expectation(priors.of_uniquenesses.take(j[None]), is_free[j].sum())
            total += expectation(np.log(q.clip(*np.exp(LOG_SQUARES[[0, -1]]))))
        else:
            total -= q / 2
    return logsumexp(total, axis=1) - np.log(2 * np.pi * variances[is_free]).sum() / 2


def _shared_precisions(degrees_of_freedom: float, n_loadings: int) -> tuple[Array, Array]:
    """Nodes and log weights for the Gamma factor by which a multivariate t scales its precision."""
    if np.isinf(degrees_of_freedom):
        return np.ones(1), np.zeros(1)
    # This is under the standard deviation of its log, given the loadings.
    step = (degrees_of_freedom + n_loadings) ** -0.5
    nodes, half = np.exp(np.arange(*LOG_PRECISIONS, step)), degrees_of_freedom / 2
    return nodes, Gamma(half, half).log_densities(nodes) + np.log(step * nodes)


def _log_expectation(prior: Gamma | Tabulated, n_loadings: int) -> CubicSpline:
    """log E[ψ^(m/2) exp(−ψq/2)] under one item's `prior`, as a function of log q."""
    t, (lower, upper) = LOG_UNIQUENESSES, map(np.asarray, prior.support)
    values = bounded(t, lower, upper)
    log_densities = prior.log_densities(values[:, None])[:, 0] + log_jacobian(t, lower, upper)
    spread = np.sqrt(np.cov(t, aweights=np.exp(log_densities), ddof=0))
    stride = max(int(min(WIDEST_STEP, spread / 2) / (t[1] - t[0])), 1)
    nodes = np.flatnonzero(log_densities > log_densities.max() - UNDERFLOW)[::stride]
    log_weights = log_densities[nodes] + np.log(stride * (t[1] - t[0]))
    log_weights += n_loadings / 2 * np.log(values[nodes])
    exponents = log_weights - np.outer(np.exp(LOG_SQUARES), values[nodes]) / 2
    return CubicSpline(LOG_SQUARES, logsumexp(exponents, axis=1))
