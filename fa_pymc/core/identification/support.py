"""How many factors the data support, and whether the rest are surplus or only unproven."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, chndtr

LEVEL = 0.001  # of the test for a factor
MODEST_LOADING = 0.5  # standardised: a factor that is worth keeping has some of at least this size
RULED_OUT = 0.05  # the level at which a modest factor is rejected


class Support(NamedTuple):
    """Of k factors, the first `n_supported` are shown by the data and the last `n_surplus` are
    ruled out. Of any between, there are too few rows to tell."""

    n_supported: int
    n_surplus: int


def find_support(log_likelihood: Callable[[int], float], p: int, k: int, n_obs: int) -> Support:
    """From the highest log-likelihood for each number of factors, asked for from k downward."""
    n_surplus, upper = 0, log_likelihood(k)
    for m in range(k, 0, -1):
        lower = log_likelihood(m - 1)
        gain = 2 * (upper - lower)
        if gain > gain_needed(p, m):
            return Support(m, n_surplus)
        if n_surplus == k - m and _rules_out_modest_factor(gain, p, m, n_obs):
            n_surplus += 1
        upper = lower
    return Support(0, n_surplus)


def gain_needed(p: int, m: int) -> float:
    """The rise in 2ℓ that shows an m-th factor.

    A surplus factor takes the largest noise eigenvalue, which is worth up to twice its df
    parameters and not once, so the χ² quantile alone would raise false alarms.
    """
    df = p - m + 1
    return float(chdtri(df, LEVEL)) + df


def _rules_out_modest_factor(gain: float, p: int, m: int, n_obs: int) -> bool:
    """Whether a modest m-th factor would usually have been shown, and have gained more than this.

    It has half an even share of the variables, or three. Their correlation matrix R, with r off
    its diagonal, gives the gain the noncentrality −n log|R|.
    """
    size, r, df = max(3, p / m / 2), MODEST_LOADING**2, p - m + 1
    noncentrality = -n_obs * (np.log(1 + (size - 1) * r) + (size - 1) * np.log(1 - r))
    would_show = noncentrality + df > gain_needed(p, m)
    return bool(would_show and chndtr(max(gain, 0), df, noncentrality) < RULED_OUT)
