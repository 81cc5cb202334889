"""The standard normal's density and probabilities, in one dimension and in two."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss
from scipy.special import log_ndtr, ndtr, owens_t

from fa_pymc.data.arrays import Array

FAR = 1e3  # stands for an infinite threshold, which would turn differences into NaN
NEAR_ZERO = 1e-14  # stands for a threshold of zero, by which Owen's formula divides
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
# The largest |ρ| for which each Gauss–Legendre rule gives Φ₂ to rounding error (Genz, 2004).
RULES = {0.3: leggauss(6), 0.75: leggauss(12), 0.925: leggauss(20)}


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


def dependence(h: Array, k: Array, rho: float) -> tuple[Array, Array]:
    """Φ₂(h, k; ρ) − Φ(h)Φ(k), and φ₂, at many points (n,) for one ρ.

    The first is the integral of the second from 0 to ρ, which is smooth in arcsin ρ.
    """
    rule = next((rule for limit, rule in RULES.items() if abs(rho) <= limit), None)
    if rule is None:
        at = np.array(rho)
        return bivariate_cdf(h, k, at) - ndtr(h) * ndtr(k), bivariate_density(h, k, at)
    (nodes, weights), angle = rule, np.arcsin(rho)
    sines = np.append(np.sin(angle * (1 + nodes) / 2), rho)
    coefficients = np.array([sines, np.full_like(sines, -0.5)]) / (1 - sines**2)
    heights = coefficients.T @ np.array([h * k, h**2 + k**2])
    np.exp(heights, out=heights)
    return weights * angle / (4 * np.pi) @ heights[:-1], heights[-1] / (2 * np.pi * np.cos(angle))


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
