"""The standard normal distribution in one and two dimensions, on whole arrays."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, owens_t

from fa_pymc.data.arrays import Array

FAR = 1e3  # stands for an infinite threshold, which would turn differences into NaN
NEAR_ZERO = 1e-14  # stands for a threshold of zero, by which Owen's formula divides
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


def density(x: Array) -> Array:
    return np.exp(-(x**2) / 2 - LOG_ROOT_TWO_PI)


def bivariate_density(h: Array, k: Array, rho: Array) -> Array:
    """φ₂(h, k; ρ), which is also the derivative of Φ₂ in ρ."""
    unexplained = 1 - rho**2
    exponent = (h**2 - 2 * rho * h * k + k**2) / (2 * unexplained)
    return np.exp(-exponent) / (2 * np.pi * np.sqrt(unexplained))


def bivariate_cdf(h: Array, k: Array, rho: Array) -> Array:
    """Φ₂(h, k; ρ) for |ρ| < 1, from Owen's (1956) T function."""
    h, k = np.where(h == 0, NEAR_ZERO, h), np.where(k == 0, NEAR_ZERO, k)
    spread = np.sqrt(1 - rho**2)
    wedges = owens_t(h, (k - rho * h) / (h * spread)) + owens_t(k, (h - rho * k) / (k * spread))
    return (ndtr(h) + ndtr(k)) / 2 - wedges - np.where(h * k < 0, 0.5, 0.0)


class Interval(NamedTuple):
    """For P = Φ(upper) − Φ(lower): log P, and the density at each end over P."""

    log_probability: Array
    at_lower: Array
    at_upper: Array

    @classmethod
    def between(cls, lower: Array, upper: Array) -> "Interval":
        """Accurate far into either tail, since an interval above zero is reflected."""
        is_above = lower + upper > 0
        low, high = np.where(is_above, -upper, lower), np.where(is_above, -lower, upper)
        log_high = log_ndtr(high)
        log_probability = log_high + np.log(-np.expm1(log_ndtr(low) - log_high))
        return cls(
            log_probability,
            at_lower=np.exp(-(lower**2) / 2 - LOG_ROOT_TWO_PI - log_probability),
            at_upper=np.exp(-(upper**2) / 2 - LOG_ROOT_TWO_PI - log_probability),
        )
