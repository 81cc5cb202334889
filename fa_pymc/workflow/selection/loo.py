"""Leave-one-out densities by Pareto smoothed importance sampling (Vehtari et al. 2024).

These are the numbers of `az.loo`, which smooths one observation at a time. Here many are smoothed
at once, which takes a fraction of the time.
"""

import math
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import exprel, softmax

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches

LEAST_TAIL = 5  # draws
PRIOR_SHAPE, PRIOR_DRAWS = 0.5, 10  # the Pareto shape is shrunk to this, as by so many draws
GOOD_SHAPE = 0.7  # with a larger shape the estimate is unreliable, however many draws there are


class LeftOut(NamedTuple):
    """For each observation (n,), its log predictive density without it and with it."""

    elpd: Array
    within_sample: Array
    pareto_k: Array
    n_draws: int

    @property
    def columns(self) -> dict[str, float]:
        good = min(1 - 1 / np.log10(self.n_draws), GOOD_SHAPE)
        return {
            "elpd_loo": self.elpd.sum(),
            "se": np.sqrt(len(self.elpd) * self.elpd.var(ddof=1)),
            "p_loo": np.sum(self.within_sample - self.elpd),
            "bad_pareto_k": int(np.sum(self.pareto_k > good)),
        }


def relative_efficiency(posterior: xr.Dataset) -> float:
    """The variables' average ESS per draw; 1 for a single chain."""
    import arviz as az

    if posterior.sizes["chain"] == 1:
        return 1.0
    sizes = np.hstack([np.ravel(own) for own in az.ess(posterior, method="mean").values()])
    return float(np.nanmean(sizes)) / (posterior.sizes["chain"] * posterior.sizes["draw"])


def leave_one_out(log_likelihood: Array, efficiency: float) -> LeftOut:
    """From each draw's log density of each observation (s, n)."""
    s, n = log_likelihood.shape
    n_tail = math.floor(3 * math.sqrt(s / efficiency) if s * efficiency > 225 else s / 5)
    if n_tail < LEAST_TAIL:
        raise ValueError(f"LOO needs at least {5 * LEAST_TAIL} draws in all; got {s}. Raise draws.")
    found = np.empty((3, n))
    for some in batches(n, s, 2**17):
        own = log_likelihood[:, some[0] : some[-1] + 1].T.copy()
        found[:, some] = _smooth(own, n_tail)
        progress.tick()
    return LeftOut(found[0], found[1], found[2], s)


def _smooth(values: Array, n_tail: int) -> tuple[Array, Array, Array]:
    """For log densities (n, s). The importance ratios are the densities' reciprocals."""
    values.partition(n_tail, axis=1)
    lowest = np.sort(values[:, : n_tail + 1], axis=1)[:, ::-1]
    least, most = lowest[:, -1:], values.max(axis=1, keepdims=True)
    within_sample = most[:, 0] + np.log(np.exp(values - most).mean(axis=1))

    ratios = np.exp(least - lowest)  # rising to 1, from the last that is not in the tail
    cutoff, tail = ratios[:, :1], ratios[:, 1:]
    with np.errstate(all="ignore"):
        shape, scale = _fit_pareto(tail - cutoff)
        exponential = -np.log1p(-np.arange(0.5, n_tail) / n_tail)
        quantiles = cutoff + scale * exponential * exprel(shape * exponential)
        log_weights = np.where(np.isfinite(shape), np.log(quantiles.clip(max=1)), np.log(tail))
        # Outside the tail, weight × density is the same for every draw.
        gains = np.where(np.isfinite(shape), log_weights + lowest[:, 1:] - least, 0)
    n_others = values.shape[1] - n_tail
    log_total = np.logaddexp(np.logaddexp.reduce(gains, axis=1), np.log(n_others))
    weights = np.exp(least - values[:, n_tail:]).sum(axis=1) + np.exp(log_weights).sum(axis=1)
    return least[:, 0] + log_total - np.log(weights), within_sample, shape[:, 0]


def _fit_pareto(excess: Array) -> tuple[Array, Array]:
    """Shape and scale (n, 1) of the generalised Pareto, by Zhang and Stephens (2009).

    The rows of `excess` are sorted. The shape is NaN if a row's lowest quarter is all the same.
    """
    size = excess.shape[1]
    quartile, n_grid = excess[:, [int(size / 4 - 0.5)]], 30 + math.isqrt(size)
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(n_grid / np.arange(0.5, n_grid))) / (3 * quartile)
    shapes = np.log1p(-grid[:, :, None] * excess[:, None]).mean(axis=2)
    posterior = softmax(size * (np.log(-grid / shapes) - shapes), axis=1)
    rate = np.sum(grid * posterior, axis=1, keepdims=True)
    shape = np.log1p(-rate * excess).mean(axis=1, keepdims=True)
    shrunk = (size * shape + PRIOR_DRAWS * PRIOR_SHAPE) / (size + PRIOR_DRAWS)
    shrunk[np.isnan(shrunk)] = np.inf
    return np.where(quartile > excess[:, :1], shrunk, np.nan), -shape / rate
