"""The priors, as data and as a NumPy density."""

import numbers
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaln

from fa_pymc.data.arrays import Array

SCALE_SHAPE, SCALE_RATE = 2.0, 0.5  # inverse-gamma on the square of a learned loading scale
MODE_SCALE = 1.0
MEAN_SCALE = 10.0


@dataclass(frozen=True)
class Priors:
    """Priors on the standardised scale, so they follow the data's units.

    Loadings are Normal(0, `loading_scale`), uniquenesses are Gamma(`uniqueness_shape`,
    `uniqueness_rate`) and means are Normal(sample mean, 10).

    Parameters
    ----------
    loading_scale : float or None
        None learns one shared scale, with InverseGamma(2, 0.5) on its square. A joint mode over
        a learned scale is pulled toward Λ = 0, so a MAP fit holds it at 1 instead.
    uniqueness_shape : float
        Above 1, it keeps uniquenesses away from zero.
    uniqueness_rate : float
    """

    loading_scale: float | None = None
    uniqueness_shape: float = 2
    uniqueness_rate: float = 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "loading_scale" and value is None:
                continue
            if not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
                raise ValueError(f"{name} must be a positive number; got {value!r}.")
            object.__setattr__(self, name, float(value))

    def for_mode(self) -> "Priors":
        return replace(self, loading_scale=self.loading_scale or MODE_SCALE)


DEFAULT_PRIORS = Priors()


def loading_precision(priors: Priors, loadings: Array, n_free: int) -> float:
    """1 / scale², or its expectation given the loadings: the prior's score is −precision · Λ."""
    if priors.loading_scale is not None:
        return priors.loading_scale**-2
    return float((2 * SCALE_SHAPE + n_free) / (2 * SCALE_RATE + np.sum(loadings**2)))


def log_prior_terms(
    priors: Priors, loadings: Array, uniquenesses: Array, mean: Array, n_free: int
) -> tuple[Array, Array, Array]:
    """Log densities of Λ (..., p, k) as a whole, and of each entry of ψ and μ (..., p)."""
    squares = np.sum(loadings**2, axis=(-2, -1))
    if priors.loading_scale is None:
        power = SCALE_SHAPE + n_free / 2
        of_loadings = gammaln(power) - gammaln(SCALE_SHAPE)
        of_loadings -= n_free / 2 * np.log(2 * np.pi * SCALE_RATE)
        of_loadings -= power * np.log1p(squares / (2 * SCALE_RATE))
    else:
        variance = priors.loading_scale**2
        of_loadings = -0.5 * (squares / variance + n_free * np.log(2 * np.pi * variance))
    shape, rate = priors.uniqueness_shape, priors.uniqueness_rate
    of_uniquenesses = (shape - 1) * np.log(uniquenesses) - rate * uniquenesses
    of_uniquenesses += shape * np.log(rate) - gammaln(shape)
    of_mean = -0.5 * ((mean / MEAN_SCALE) ** 2 + np.log(2 * np.pi * MEAN_SCALE**2))
    return of_loadings, of_uniquenesses, of_mean
