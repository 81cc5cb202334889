"""The priors. Each is written once: its density, its derivatives, its draws and its PyMC form.

All are on the standardised scale. A prior is over a vector of m free values: `log_density` takes
(..., m) and gives the joint density (...,), and `curvature` is minus its Hessian (m, m).
"""

import json
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import pandas as pd
from scipy.special import gammaln

from fa_pymc.data.arrays import Array, Names, as_names, positions
from fa_pymc.display import visible
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.tabulated import Rescaled, Tabulated

MODE_SCALE = 1.0  # where a MAP holds the scale of the loadings, which it cannot learn
MEAN_SCALE = 10.0  # in standard deviations: wide enough to leave the means to the data


class Prior(Protocol):
    """What the solvers, the sampler and the PyMC model ask of a prior."""

    def log_density(self, values: Array) -> Array: ...

    def gradient(self, values: Array) -> Array: ...

    def curvature(self, values: Array) -> Array: ...

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array: ...

    def take(self, chosen: Array) -> "Prior":
        """The prior of the values at these positions, which may repeat."""

    def to_pymc(self, name: str, **options: Any) -> Any:
        """A random variable in the current model. `options` are PyMC's, such as `dims`."""


@dataclass(frozen=True)
class Normal:
    """Independent values, each Normal(0, `scale`). An array gives each its own, row by row."""

    scale: Any
    degrees_of_freedom: ClassVar[float] = np.inf  # as a multivariate t, which the sampler takes

    @property
    def rotation_invariant(self) -> bool:
        """Whether, as a prior on Λ, it is unchanged by Λ → ΛQ."""
        return np.ndim(self.scale) < 2 or bool((self.scale == self.scale[:, :1]).all())

    def precision(self, values: Array) -> float:
        """A typical precision, for choosing coordinates."""
        return float(np.mean(self.scale) ** -2)

    def log_density(self, values: Array) -> Array:
        variances = np.ravel(self.scale) ** 2
        return -np.sum(values**2 / variances + np.log(2 * np.pi * variances), axis=-1) / 2

    def gradient(self, values: Array) -> Array:
        return -values / np.ravel(self.scale) ** 2

    def curvature(self, values: Array) -> Array:
        return np.eye(len(values)) / np.ravel(self.scale) ** 2

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.ravel(self.scale) * rng.standard_normal(shape)

    def take(self, chosen: Array) -> "Normal":
        return Normal(np.ravel(self.scale)[chosen]) if np.ndim(self.scale) else self

    def to_pymc(self, name: str, **options: Any) -> Any:
        import pymc as pm

        return pm.Normal(name, mu=0, sigma=self.scale, **options)

    def scale_to_pymc(self) -> Any:
        """The standard deviation of the values, for the current model."""
        if np.ndim(self.scale) == 2 and self.rotation_invariant:
            return self.scale[:, :1]
        return self.scale

    def __str__(self) -> str:
        if np.ndim(self.scale):
            return f"Normal(0, s) with s from {self.scale.min():g} to {self.scale.max():g}"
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

    def take(self, chosen: Array) -> "SharedScaleNormal":
        return self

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
    support: ClassVar[tuple[float, float]] = (0.0, np.inf)

    def log_densities(self, values: Array) -> Array:
        constant = self.shape * np.log(self.rate) - gammaln(self.shape)
        return constant + (self.shape - 1) * np.log(values) - self.rate * values

    def log_density(self, values: Array) -> Array:
        return self.log_densities(values).sum(axis=-1)

    def gradient(self, values: Array) -> Array:
        return (self.shape - 1) / values - self.rate

    def curvature(self, values: Array) -> Array:
        return np.diag((self.shape - 1) / values**2)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.gamma(self.shape, 1 / self.rate, shape)

    def take(self, chosen: Array) -> "Gamma":
        return self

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


@dataclass(frozen=True, eq=False)
class Priors:
    """Priors on the standardised scale, so they follow the data's units.

    Loadings are Normal(0, `loading_scale`), uniquenesses are Gamma(`uniqueness_shape`,
    `uniqueness_rate`) and means are Normal(sample mean, 10). Regressions are Normal(0, 2), where
    columns, and factors or their disturbances, have variance 1.

    Parameters
    ----------
    loading_scale : float, array, Series, DataFrame or None
        None learns one shared scale, with InverseGamma(2, 0.5) on its square. A joint mode over
        a learned scale is pulled toward Λ = 0, so a MAP fit holds it at 1 instead. A vector
        (p,) has a scale for each variable, and a table (p, k) one for each loading; labels are
        matched by name. Scales that differ within a row orient the factors, as a pattern does,
        so the result takes no rotation.
    uniqueness_shape : float
        Above 1, it keeps uniquenesses away from zero.
    uniqueness_rate : float
    cross_loading_scale : float, optional
        Frees the loadings that the syntax or the pattern leaves out, each with a Normal prior of
        this scale, such as 0.1.
    lkj_eta : float
        Correlations of factors, and of residuals, are LKJ(`lkj_eta`). 1 is uniform; more pulls
        high correlations down.
    uniquenesses : PyMC distribution, optional
        In place of the Gamma: any proper, continuous and positive one, such as
        `pm.InverseGamma.dist(1.1, 0.05)`. Its parameters may have an entry for each variable, in
        the model's order: that of the columns, or the order in which the syntax names them.
    exchangeable : bool
        Whether the priors treat all groups alike, with priors of their own for the differences
        between groups. With False they are stated for the first group's factors, so results
        depend on the order of the groups. Results that were saved under such priors have False.
    terms : dict, optional
        Priors for single parameters, in place of their defaults and in the units that `Fit.table`
        shows them in: `{"visual =~ x2": pm.Normal.dist(1, 0.5)}`. A key is a row of that table,
        such as `"f ~ age"`, `"f ~~ g"`, `"x1 ~ 1"` or `"nu"`, or a label. In groups it names the
        row in each of them, and `"x1 ~ 1 in Pasteur"` that of one. A value is any proper,
        continuous PyMC distribution of one value. Priors on covariances are cut off where their
        matrix is not positive definite.
    """

    loading_scale: Any = None
    uniqueness_shape: float = 2
    uniqueness_rate: float = 2
    cross_loading_scale: float | None = None
    lkj_eta: float = 1
    uniquenesses: Any = None
    exchangeable: bool = True
    terms: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "loading_scale", _as_loading_scale(self.loading_scale))
        object.__setattr__(self, "uniquenesses", _as_tabulated(self.uniquenesses))
        object.__setattr__(self, "exchangeable", bool(self.exchangeable))
        object.__setattr__(self, "terms", _as_terms(self.terms))
        for name in ("uniqueness_shape", "uniqueness_rate", "cross_loading_scale", "lkj_eta"):
            if name != "cross_loading_scale" or self.cross_loading_scale is not None:
                object.__setattr__(self, name, _as_positive(getattr(self, name), name))
        has_gamma = (self.uniqueness_shape, self.uniqueness_rate) != (2, 2)
        if has_gamma and self.uniquenesses is not None:
            raise ValueError(
                "Give uniquenesses, or uniqueness_shape and uniqueness_rate, but not both."
            )

    @classmethod
    def from_dict(cls, options: dict[str, Any]) -> "Priors":
        """The inverse of `to_dict`. Priors that were saved without `exchangeable` were not so."""
        return cls(**{"exchangeable": False} | options)

    def matched(self, names: Names, factors: Names) -> "Priors":
        """The priors, with any that differ by variable or factor labelled and in this order."""
        scale, uniquenesses = self.loading_scale, self.uniquenesses
        if np.ndim(scale):
            scale = _matched_scale(scale, names, factors)
        if uniquenesses is not None:
            uniquenesses = uniquenesses.matched(names)
        return replace(self, loading_scale=scale, uniquenesses=uniquenesses)

    def for_first(self, n_variables: int, n_factors: int) -> "Priors":
        """The priors of the first variables and factors of the model that they are `matched` to."""
        scale, uniquenesses = self.loading_scale, self.uniquenesses
        return replace(
            self,
            loading_scale=scale.iloc[:n_variables, :n_factors] if np.ndim(scale) else scale,
            uniquenesses=uniquenesses and uniquenesses.take(np.arange(n_variables)),
        )

    @property
    def of_loadings(self) -> Normal | SharedScaleNormal:
        """The prior of Λ, row by row. Once `matched`, a scale for each loading is (p, k)."""
        if self.loading_scale is None:
            return SharedScaleNormal()
        if np.ndim(self.loading_scale):
            return Normal(np.asarray(self.loading_scale))
        return Normal(self.loading_scale)

    def scales_within(self, pattern: Array) -> Array:
        """The loadings' scales (p, k), 0 if fixed. Factors with equal columns can be rotated."""
        return pattern * self.of_loadings.scale

    @property
    def of_uniquenesses(self) -> Gamma | Tabulated:
        return self.uniquenesses or Gamma(self.uniqueness_shape, self.uniqueness_rate)

    @property
    def of_means(self) -> Normal:
        return Normal(MEAN_SCALE)

    def for_mode(self) -> "Priors":
        return replace(self, loading_scale=MODE_SCALE) if self.loading_scale is None else self

    def for_center(self) -> "Priors":
        """Priors whose mode lies in the posterior's bulk, where the sampler's coordinates centre.

        A prior that does not vanish at a bound can put the MAP on it, so the Jacobian is added.
        """
        held = replace(self.for_mode(), lkj_eta=self.lkj_eta + (self.lkj_eta <= 1))
        held = replace(held, terms={key: one.of_unbounded() for key, one in self.terms.items()})
        if self.uniquenesses is not None:
            return replace(held, uniquenesses=self.uniquenesses.of_unbounded())
        if self.uniqueness_shape <= 1:
            return replace(held, uniqueness_shape=self.uniqueness_shape + 1)
        return held

    def to_dict(self) -> dict[str, Any]:
        """The priors as plain numbers and strings, for JSON."""
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        if isinstance(self.loading_scale, pd.DataFrame):
            options["loading_scale"] = self.loading_scale.to_dict("split")
        elif isinstance(self.loading_scale, np.ndarray):
            options["loading_scale"] = self.loading_scale.tolist()
        if self.uniquenesses is not None:
            options["uniquenesses"] = self.uniquenesses.to_dict()
        return options | {"terms": {key: one.to_dict() for key, one in self.terms.items()}}

    def describe_terms(self) -> list[str]:
        """A sentence on the priors of individual parameters, if there are any."""
        each = "; ".join(f"{visible(key)} has {prior}" for key, prior in self.terms.items())
        limit = "The joint prior is normalised over positive-definite covariance matrices."
        sentences = f"Priors on individual parameters, in their own units: {each}. {limit}"
        return [sentences] if each else []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Priors) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_dict(), sort_keys=True))


def can_rotate(model: FactorModel, priors: Priors | None) -> bool:
    """Whether rotating the factors changes neither the model nor its priors."""
    return model.is_exploratory and (priors is None or priors.of_loadings.rotation_invariant)


def _as_positive(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive number; got {value!r}.")
    return float(value)


def _as_tabulated(distribution: Any) -> Tabulated | None:
    if distribution is None or isinstance(distribution, Tabulated):
        return distribution
    if isinstance(distribution, dict) and "coefficients" in distribution:
        return Tabulated.from_dict(distribution)
    from fa_pymc.spec.pymc_priors import from_distribution

    return from_distribution(distribution)


def _as_terms(terms: Any) -> dict[str, Rescaled]:
    terms = {} if terms is None else terms
    if not isinstance(terms, Mapping) or not all(isinstance(key, str) for key in terms):
        raise ValueError(
            "terms must be a dict from parameters to PyMC distributions, such as "
            f"{{'f =~ x2': pm.Normal.dist(1, 0.5)}}; got {terms!r}."
        )
    made: dict[int, Rescaled] = {}  # one distribution often serves many terms
    for key, prior in terms.items():
        if isinstance(prior, Rescaled):
            made[id(prior)] = prior
        elif isinstance(prior, dict) and "base" in prior:
            made[id(prior)] = Rescaled.from_dict(prior)
        elif id(prior) not in made:
            from fa_pymc.spec.pymc_priors import term_prior

            made[id(prior)] = term_prior(prior, visible(key))
    return {key: made[id(prior)] for key, prior in terms.items()}


def _as_loading_scale(scale: Any) -> float | Array | pd.DataFrame | None:
    """The checked option. A table is copied, and its one column may serve for every factor."""
    if scale is None:
        return None
    if isinstance(scale, dict) and scale.keys() == {"index", "columns", "data"}:
        scale = pd.DataFrame(**scale)
    if hasattr(scale, "to_pandas"):  # xarray's
        scale = scale.to_pandas()
    if np.ndim(scale) == 0:
        return _as_positive(scale, "loading_scale")
    values = np.array(scale)
    is_numeric = values.dtype.kind in "fiu" and values.ndim <= 2 and values.size
    if not is_numeric or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(
            "loading_scale must be a positive number, or have one for each variable (p,) or each "
            "loading (p, k). To fix a loading at zero, use a loading pattern or model syntax."
        )
    values = values.astype(float).reshape(len(values), -1)
    if isinstance(scale, pd.Series):
        return pd.DataFrame(values, list(as_names(scale.index)))
    if isinstance(scale, pd.DataFrame):
        return pd.DataFrame(values, list(as_names(scale.index)), list(as_names(scale.columns)))
    return values


def _matched_scale(scale: Array | pd.DataFrame, names: Names, factors: Names) -> Any:
    """A DataFrame (p, k). Columns with none of the factors' names are taken in order."""
    p, k = len(names), len(factors)
    if k == 0:
        return MODE_SCALE  # there are no loadings to have it
    if isinstance(scale, pd.DataFrame):
        scale = scale.iloc[positions(as_names(scale.index), names, "loading_scale")]
        if set(scale.columns) & set(factors):
            scale = scale.iloc[:, positions(as_names(scale.columns), factors, "loading_scale")]
    if scale.shape not in [(p, 1), (p, k)]:
        raise ValueError(
            f"loading_scale must have shape ({p},) or ({p}, {k}), for the model's variables and "
            f"factors; got {scale.shape}."
        )
    return pd.DataFrame(np.broadcast_to(scale, (p, k)), list(names), list(factors))


DEFAULT_PRIORS = Priors()
