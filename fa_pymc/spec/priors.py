"""The priors. Each is written once: its density, its derivatives, its draws and its PyMC form.

All are on the standardised scale. A prior is over a vector of m free values: `log_density` takes
(..., m) and gives the joint density (...,), and `curvature` is minus its Hessian (m, m).
"""

import numbers
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np
from scipy.special import gammaln

from fa_pymc.data.arrays import Array

MODE_SCALE = 1.0  # where a MAP holds the scale of the loadings, which it cannot learn
MEAN_SCALE = 10.0  # in standard deviations: wide enough to leave the means to the data
# Against a disturbance of variance 1, a standardised loading of 0.9 on a higher factor is 2.1.
HIGHER_ORDER_SCALE = 2.0


class Prior(Protocol):
    """What the solvers, the sampler and the PyMC model ask of a prior."""

    @property
    def rotation_invariant(self) -> bool:
        """Whether, as a prior on Λ, it is unchanged by Λ → ΛQ."""

    def log_density(self, values: Array) -> Array: ...

    def gradient(self, values: Array) -> Array: ...

    def curvature(self, values: Array) -> Array: ...

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array: ...

    def to_pymc(self, name: str, **options: Any) -> Any:
        """A random variable in the current model. `options` are PyMC's, such as `dims`."""


@dataclass(frozen=True)
class Normal:
    """Independent values, each Normal(0, `scale`)."""

    scale: float
    rotation_invariant: ClassVar[bool] = True
    degrees_of_freedom: ClassVar[float] = np.inf  # as a multivariate t, which the sampler takes

    def precision(self, values: Array) -> float:
        return self.scale**-2

    def log_density(self, values: Array) -> Array:
        terms = (values / self.scale) ** 2 + np.log(2 * np.pi * self.scale**2)
        return -terms.sum(axis=-1) / 2

    def gradient(self, values: Array) -> Array:
        return -values / self.scale**2

    def curvature(self, values: Array) -> Array:
        return np.eye(len(values)) / self.scale**2

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.scale * rng.standard_normal(shape)

    def to_pymc(self, name: str, **options: Any) -> Any:
        import pymc as pm

        return pm.Normal(name, mu=0, sigma=self.scale, **options)

    def scale_to_pymc(self) -> Any:
        """The standard deviation of the values, for the current model."""
        return self.scale

    def __str__(self) -> str:
        return f"Normal(0, {self.scale:g})"


@dataclass(frozen=True)
class SharedScaleNormal:
    """Values that are Normal(0, s) for one shared s² ~ InverseGamma(`shape`, `rate`).

    With s integrated out they are jointly a multivariate t, and that is the density given here.
    """

    shape: float = 2.0
    rate: float = 0.5
    rotation_invariant: ClassVar[bool] = True

    @property
    def degrees_of_freedom(self) -> float:
        return 2 * self.shape

    @property
    def scale(self) -> float:
        """The scale of that multivariate t."""
        return float(np.sqrt(self.rate / self.shape))

    def precision(self, values: Array) -> float:
        """The expectation of 1/s² given the values."""
        return float((2 * self.shape + values.size) / (2 * self.rate + np.sum(values**2)))

    def log_density(self, values: Array) -> Array:
        size = values.shape[-1]
        power = self.shape + size / 2
        constant = gammaln(power) - gammaln(self.shape) - size / 2 * np.log(2 * np.pi * self.rate)
        return constant - power * np.log1p(np.vecdot(values, values) / (2 * self.rate))

    def gradient(self, values: Array) -> Array:
        return -self.precision(values) * values

    def curvature(self, values: Array) -> Array:
        precision = self.precision(values)
        coupling = 2 * precision**2 / (2 * self.shape + len(values))
        return precision * np.eye(len(values)) - coupling * np.outer(values, values)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        scale = rng.gamma(self.shape, 1 / self.rate, (*shape[:-1], 1)) ** -0.5
        return scale * rng.standard_normal(shape)

    def to_pymc(self, name: str, **options: Any) -> Any:
        import pymc as pm

        return pm.Normal(name, mu=0, sigma=self.scale_to_pymc(), **options)

    def scale_to_pymc(self) -> Any:
        """s, whose square is added to the current model."""
        import pymc as pm

        return pm.math.sqrt(pm.InverseGamma("loading_variance", alpha=self.shape, beta=self.rate))

    def __str__(self) -> str:
        return f"Normal(0, s) with s² ~ InverseGamma({self.shape:g}, {self.rate:g})"


@dataclass(frozen=True)
class Gamma:
    """Independent positive values, each Gamma(`shape`, `rate`)."""

    shape: float
    rate: float
    rotation_invariant: ClassVar[bool] = False

    @property
    def standard_deviation(self) -> float:
        return float(np.sqrt(self.shape) / self.rate)

    def log_density(self, values: Array) -> Array:
        constant = self.shape * np.log(self.rate) - gammaln(self.shape)
        return np.sum(constant + (self.shape - 1) * np.log(values) - self.rate * values, axis=-1)

    def gradient(self, values: Array) -> Array:
        return (self.shape - 1) / values - self.rate

    def curvature(self, values: Array) -> Array:
        return np.diag((self.shape - 1) / values**2)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.gamma(self.shape, 1 / self.rate, shape)

    def to_pymc(self, name: str, **options: Any) -> Any:
        import pymc as pm

        return pm.Gamma(name, alpha=self.shape, beta=self.rate, **options)

    def __str__(self) -> str:
        return f"Gamma({self.shape:g}, {self.rate:g})"


@dataclass(frozen=True)
class LKJ:
    """The correlations R of a covariance matrix M have a density in proportion to |R|^(`eta` − 1).

    Unlike the others, it takes the matrix (..., b, b). Correlations that a model fixes or ties
    are conditioned on, so its constant depends on the model, and is left out.
    """

    eta: float

    def log_density(self, matrix: Array) -> Array:
        of_variances = np.log(np.linalg.diagonal(matrix)).sum(axis=-1)
        return (self.eta - 1) * (np.linalg.slogdet(matrix)[1] - of_variances)

    def gradient(self, matrix: Array) -> Array:
        return (self.eta - 1) * (np.linalg.inv(matrix) - np.diag(1 / matrix.diagonal()))

    def __str__(self) -> str:
        return f"LKJ({self.eta:g})"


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
    cross_loading_scale : float, optional
        Frees the loadings that a text or a pattern leaves out, each with a Normal prior of this
        scale, such as 0.1.
    lkj_eta : float
        Correlations of factors, and of residuals, are LKJ(`lkj_eta`). 1 is uniform.
    """

    loading_scale: float | None = None
    uniqueness_shape: float = 2
    uniqueness_rate: float = 2
    cross_loading_scale: float | None = None
    lkj_eta: float = 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("loading_scale", "cross_loading_scale") and value is None:
                continue
            if not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
                raise ValueError(f"{name} must be a positive number; got {value!r}.")
            object.__setattr__(self, name, float(value))

    @property
    def of_loadings(self) -> Normal | SharedScaleNormal:
        if self.loading_scale is None:
            return SharedScaleNormal()
        return Normal(self.loading_scale)

    @property
    def of_uniquenesses(self) -> Gamma:
        return Gamma(self.uniqueness_shape, self.uniqueness_rate)

    @property
    def of_means(self) -> Normal:
        return Normal(MEAN_SCALE)

    @property
    def of_cross_loadings(self) -> Normal:
        """Only for a table that has cross-loadings, which takes a `cross_loading_scale`."""
        return Normal(self.cross_loading_scale or np.nan)

    @property
    def of_higher_order(self) -> Normal:
        return Normal(HIGHER_ORDER_SCALE)

    @property
    def of_factor_variances(self) -> Gamma:
        """For those that are free, such as a later group's. Its mean is the first group's 1."""
        return Gamma(2, 2)

    @property
    def of_correlations(self) -> LKJ:
        return LKJ(self.lkj_eta)

    def for_mode(self) -> "Priors":
        return replace(self, loading_scale=self.loading_scale or MODE_SCALE)


DEFAULT_PRIORS = Priors()
