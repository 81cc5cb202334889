"""What a t density adds to a Gaussian one, all of it a function of each row's distance.

A row with q observed values, at the squared distance d = rᵀΣ⁻¹r, has the log density

    log Γ((ν + q)/2) − log Γ(ν/2) − (q/2) log νπ − ((ν + q)/2) log(1 + d/ν) − ½ log|Σ|.

Given the row, its w is Gamma((ν + q)/2, rate (ν + d)/2). The mean of that is the row's weight.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, gammaln, polygamma

from fa_pymc.data.arrays import Array
from fa_pymc.spec.priors import Gamma, Priors
from fa_pymc.spec.syntax import NU
from fa_pymc.spec.tabulated import Rescaled

# A fit keeps ν between these. Toward 0 the likelihood is unbounded, as Σ shrinks about one row;
# at the upper end the t is normal for all purposes.
LEAST_NU, MOST_NU = 0.5, 1e4
NU_PRIOR = Gamma(2.0, 0.1)  # of Juárez and Steel (2010): 95% of it is between 2.4 and 56


def nu_prior(priors: Priors | None) -> Gamma | Rescaled:
    return NU_PRIOR if priors is None else priors.terms.get(NU, NU_PRIOR)


class Distances(NamedTuple):
    """Each row's d and q. They broadcast with each other and with ν."""

    squared: Array
    n_observed: Array

    @classmethod
    def of(cls, squared: Array, rows: Array) -> "Distances":
        """Pair the `squared` distances (..., n) with the sizes of the `rows` (n, p) with NaN."""
        return cls(squared, np.sum(~np.isnan(rows), axis=1))

    def log_density(self, nu: Array | float) -> Array:
        """The log density without its term in |Σ|."""
        d, q = self
        constant = gammaln((nu + q) / 2) - gammaln(nu / 2) - q / 2 * np.log(nu * np.pi)
        return constant - (nu + q) / 2 * np.log1p(d / nu)

    def log_ratio_to_normal(self, nu: Array | float) -> Array:
        return self.log_density(nu) + (self.squared + self.n_observed * np.log(2 * np.pi)) / 2

    def weights(self, nu: Array | float) -> Array:
        return (nu + self.n_observed) / (nu + self.squared)

    def slopes(self, nu: float) -> Array:
        """The derivative of `log_density` in log ν."""
        d, q = self
        of_constant = digamma((nu + q) / 2) - digamma(nu / 2)
        return nu / 2 * (of_constant - np.log1p(d / nu) + (d - q) / (nu + d))

    def second_derivatives(self, nu: float) -> Array:
        """The second derivative of `log_density` in log ν."""
        d, q = self
        of_constant = (polygamma(1, (nu + q) / 2) - polygamma(1, nu / 2)) / 2
        of_distance = d / (nu * (nu + d)) - (d - q) / (nu + d) ** 2
        return self.slopes(nu) + nu**2 / 2 * (of_constant + of_distance)

    def draw_spreads(self, nu: Array | float, rng: np.random.Generator) -> Array:
        """1/√w given the row: the factor by which a Gaussian conditional draw's error is scaled."""
        return rng.gamma((nu + self.n_observed) / 2, 2 / (nu + self.squared)) ** -0.5


def best_nu(distances: Distances, has_prior: bool = False, counts: Array | float = 1.0) -> float:
    """The ν that maximises the log density of rows that count so many times, and any prior."""
    from scipy.optimize import brentq

    def slope(log_nu: float) -> float:
        nu = np.exp(log_nu)
        of_prior = nu * NU_PRIOR.gradient(np.array([nu]))[0] if has_prior else 0.0
        return float(np.sum(counts * distances.slopes(nu)) + of_prior)

    lowest, highest = np.log([LEAST_NU, MOST_NU])
    if not slope(lowest) > 0:
        return LEAST_NU
    if slope(highest) >= 0:
        return MOST_NU
    return float(np.exp(brentq(slope, lowest, highest, xtol=1e-13)))


def with_tails(normal: Array, mean: Array, nu: Array, rng: np.random.Generator) -> Array:
    """Rows (..., n, p) from N(μ, Σ), made into rows from the t with this μ (..., p) and ν (...)."""
    nu, mean = np.asarray(nu)[..., None, None], mean[..., None, :]
    weights = rng.gamma(nu / 2, 2 / nu, (*normal.shape[:-1], 1))
    return mean + (normal - mean) / np.sqrt(np.maximum(weights, np.finfo(float).tiny))
