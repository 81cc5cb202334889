"""The distribution of single observations given the parameters, as each family supplies it.

Whatever is computed from draws is written once, against `Distribution`. Its methods take one
group's standardised rows (n, p), with NaN for missing values, and a batch of s draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.items import Items
from fa_pymc.data.missing_codes import check_against_fit, declared_real, rows_for
from fa_pymc.data.standardized import Stack
from fa_pymc.inference.estimate import Estimate
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Prior, Priors
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.table import ParameterTable

type DrawTheta = Callable[[ParameterTable], Array]  # from the prior of any table

CHECK_LEVEL = 0.01  # a posterior predictive check fires at a p-value under this
DATA, REPLICATE = 0, 1  # the columns of a discrepancy


class ParameterDraws(NamedTuple):
    """A batch of s values of one group's parameters, on the standardised scale."""

    points: Point
    own: dict[str, Array]  # the family's own variables (s, ·), by their names in a posterior
    offsets: Array | None = None  # (s, n, p), added to the mean if that differs by row
    covariates: tuple[int, ...] = ()  # the variables that are taken as given

    @property
    def size(self) -> int:
        return len(self.points.mean)

    def take(self, chosen: Array | slice) -> "ParameterDraws":
        own = {name: values[chosen] for name, values in self.own.items()}
        offsets = None if self.offsets is None else self.offsets[chosen]
        return self._replace(points=self.points.take(chosen), own=own, offsets=offsets)

    def only_covariates(self, rows: Array) -> Array:
        """The rows (n, p), with every other variable missing."""
        return np.where(np.isin(np.arange(rows.shape[1]), self.covariates), rows, np.nan)


class Discrepancies(NamedTuple):
    """What predictive checks compare, in each draw for the `DATA` and for a `REPLICATE`."""

    largest_z: Array  # (s, 2): the largest |z| among the residual correlations
    # (3, s, 2): the sum of z², which shows misfit that is spread over many pairs; that of the rows'
    # squared Mahalanobis distances; and that of their squares.
    sums: Array
    residuals: Array  # (pairs,): the data's residual correlations, averaged over the draws
    z: Array  # (pairs,)


class Kurtosis(NamedTuple):
    """What a failed check of the kurtosis means, with the figures of `PredictiveChecks`."""

    description: str  # for a reader who writes no Python
    advice: str = ""  # the same with a call that is a remedy, if there is one
    too_narrow: float = np.nan
    too_narrow_at_most: float = np.nan


class Distribution(ABC):
    """The density, simulation and conditional draws of a family's observations."""

    # The family's own variables, beside Λ, ψ and μ.

    def own_dims(self, groups: Sequence[Any] = ()) -> dict[str, dict[str, list[Any]]]:
        """The dims of each own variable after chain and draw, with their labels."""
        return {}

    def own_in_group(self, own: dict[str, Array], group: int) -> dict[str, Array]:
        """One group's part of the own variables, as `ParameterDraws` takes them."""
        return own

    def own_estimates(self, estimate: Estimate[Any]) -> dict[str, Array]:
        """A fit's values of the own variables, as a batch of one."""
        return {}

    def with_own_cells(
        self, table: ParameterTable, values: Array, own: dict[str, Array]
    ) -> tuple[ParameterTable, Array]:
        """A table and its draws (s, cells), then any own cells on which standardising depends."""
        return table, values

    def own_terms(self, own: dict[str, Array], spreads: Array, groups: Names) -> dict[str, Array]:
        """The draws (s,) of each own parameter, standardised, under its name in a fit's table."""
        return own

    def draw_own_prior(
        self, uniquenesses: Array, model: FactorModel, priors: Priors, rng: np.random.Generator
    ) -> dict[str, Array]:
        """A prior draw (..., ·) of the own variables for each of the `uniquenesses` (..., p)."""
        return {}

    def draw_table_prior(
        self, scaling: Scaling, model: FactorModel, draw: DrawTheta, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Array]]:
        """Prior draws (s, q) of a working table's θ, and any own variables that go with them."""
        return draw(scaling.working), {}

    def has_prior_draws(self, scaling: Scaling, model: FactorModel) -> bool:
        """Whether `draw_table_prior` can serve this model."""
        return True

    def own_priors(self, model: FactorModel, priors: Priors) -> dict[str, Prior]:
        """The priors of the own variables that are free, and independent of all else."""
        return {}

    def describe_own(self, own: dict[str, Array], tails: tuple[float, float]) -> list[str]:
        """Sentences on the draws of the own variables, with intervals between these quantiles."""
        return []

    # Observations, between the data's units and the standardised scale.

    def is_latent(self, n_variables: int) -> Array:
        """True (p,) for unobserved responses, whose mean is set to 0 and whose variance to 1."""
        return np.zeros(n_variables, dtype=bool)

    def encode(self, rows: Any, names: Names, center: Array, scale: Array) -> tuple[Array, Any]:
        """A user's rows as numbers (n, p) in the data's units, and their index.

        The columns, like `center` and `scale`, are in the order of `names`.
        """
        values, index = rows_for(rows, names)
        check_against_fit(values, (values - center) / scale, names, declared_real(rows))
        return values, index

    def standardize(self, in_units: Array, center: Array, scale: Array) -> Array:
        """Rows (n, p) in the data's units, as the methods below take them."""
        return (in_units - center) / scale

    def in_units(self, rows: Array, center: Array, scale: Array) -> Array:
        """The inverse of `standardize`, for rows (..., n, p)."""
        return center + scale * rows

    def log_jacobian(self, rows: Array, scale: Array) -> Array:
        """What each row's `log_density` gains (n,) in the data's units."""
        return ~np.isnan(rows) @ np.where(self.is_latent(len(scale)), 0.0, -np.log(scale))

    def items(self, in_units: Array) -> Items | None:
        """The answers in these rows, if a fit of this family needs them apart from the moments."""
        return None

    # Densities and draws.

    @abstractmethod
    def log_density(self, rows: Array, draws: ParameterDraws) -> tuple[Array, float]:
        """Each row's log density (s, n), and the root mean square error of any quadrature."""

    def log_likelihood(self, stack: Stack, rows: Array | None, draws: ParameterDraws) -> Array:
        """The log density (s,) of all the rows, whose sufficient statistics are `stack`."""
        assert rows is not None
        return self.log_density(rows, draws)[0].sum(axis=1)

    @abstractmethod
    def simulate(self, n_rows: int, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        """New rows (s, n, p)."""

    def replicate(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        """New rows (s, n, p) in place of these, with the same covariates."""
        if not draws.covariates:
            return self.simulate(len(rows), draws, rng)
        return self.draw_missing(draws.only_covariates(rows), draws, rng)

    @abstractmethod
    def draw_factors(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        """The points' uncorrelated factors (s, n, k), given each row."""

    @abstractmethod
    def draw_missing(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        """The rows (s, n, p), with each missing value drawn given the rest of its row."""

    # Posterior predictive checks.

    @abstractmethod
    def discrepancies(
        self, rows: Array, draws: ParameterDraws, rng: np.random.Generator
    ) -> Discrepancies:
        """Compare the rows with one replicate for each draw, which has the same values missing."""

    @abstractmethod
    def explain_kurtosis(
        self, ratio: float, model: FactorModel, from_refit: Callable[[], Array]
    ) -> Kurtosis:
        """Explain a kurtosis that is `ratio` times the expected value.

        `from_refit` gives robust over normal-theory standard errors, and may give none.
        """
