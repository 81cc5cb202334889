"""How many factors the data support, and whether the rest are surplus or only unproven."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, chndtr

LEVEL = 0.001  # of the test for a factor
MODEST_LOADING = 0.5  # standardised: a factor that is worth keeping has some of at least this size
RULED_OUT = 0.05  # the level at which a modest factor is rejected


class Support(NamedTuple):
    """Of k factors, `n_supported` are shown by the data and `n_surplus` are ruled out. Of any
    others, there are too few observations to tell.

    A confirmatory model's factors can be told apart, so it also has the numbers of those that are
    `unsupported`, and among them of the `surplus` ones.
    """

    n_supported: int
    n_surplus: int
    unsupported: tuple[int, ...] = ()
    surplus: tuple[int, ...] = ()
    absent: tuple[tuple[int, int], ...] = ()  # a factor that is shown, and a group where it is not


def find_support(log_likelihood: Callable[[int], float], p: int, k: int, n_obs: float) -> Support:
    """From the highest log-likelihood for each number of factors, asked for from k downward."""
    n_surplus, upper = 0, log_likelihood(k)
    for m in range(k, 0, -1):
        lower = log_likelihood(m - 1)
        gain, df = 2 * (upper - lower), p - m + 1
        if gain > gain_needed(df):
            return Support(m, n_surplus)
        if n_surplus == k - m and is_ruled_out(gain, df, _gain_of_modest_factor(p, m, n_obs)):
            n_surplus += 1
        upper = lower
    return Support(0, n_surplus)


def gain_needed(df: int) -> float:
    """The rise in 2ℓ that shows a factor with df parameters.

    A surplus factor takes the largest noise eigenvalue, which is worth up to twice its df
    parameters and not once, so the χ² quantile alone would raise false alarms.
    """
    return float(chdtri(df, LEVEL)) + df


def is_ruled_out(gain: float, df: int, noncentrality: float) -> bool:
    """Whether a factor with this noncentrality would usually have been shown, and gained more."""
    would_show = noncentrality + df > gain_needed(df)
    return bool(would_show and chndtr(max(gain, 0), df, noncentrality) < RULED_OUT)


def _gain_of_modest_factor(p: int, m: int, n_obs: float) -> float:
    """The noncentrality for a modest m-th factor of an exploratory model.

    It has half an even share of the variables, or three. Their correlation matrix R, with r off
    its diagonal, gives −n log|R|.
    """
    size, r = max(3, p / m / 2), MODEST_LOADING**2
    return float(-n_obs * (np.log(1 + (size - 1) * r) + (size - 1) * np.log(1 - r)))
