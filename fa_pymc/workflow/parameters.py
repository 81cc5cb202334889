"""A point of the model in the data's units, and simulation studies from it."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names, as_integer, as_names, frozen, positions
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.tasks import run_all


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Parameters(display.Printable):
    """Loadings, uniquenesses and, optionally, a mean. The factors are uncorrelated.

    Parameters
    ----------
    loadings : array or DataFrame (p, k)
        A vector is one factor. A DataFrame's labels name the variables and the factors.
    uniquenesses : array (p,)
        Positive variances.
    mean : array (p,), optional
        None profiles the mean out of a likelihood, and simulates about zero.
    covariates : names, optional
        The variables on which `log_likelihood` is conditional.
    is_restricted : bool
        Whether they stand for a model that no pattern of zeros describes, which `classify` then
        refuses to judge from them.
    """

    loadings: Array
    uniquenesses: Array
    mean: Array | None
    names: Names
    factors: Names
    covariates: Names
    is_restricted: bool

    def __init__(
        self,
        loadings: Any,
        uniquenesses: Any,
        mean: Any = None,
        *,
        covariates: Names = (),
        is_restricted: bool = False,
    ) -> None:
        matrix = frozen(loadings)
        matrix = matrix.reshape(-1, 1) if matrix.ndim < 2 else matrix
        if matrix.ndim != 2 or not len(matrix) or not np.isfinite(matrix).all():
            raise ValueError(f"loadings must be a finite (p, k) matrix; got shape {matrix.shape}.")
        labelled = isinstance(loadings, pd.DataFrame | pd.Series)
        names = as_names(loadings.index) if labelled else tuple(range(len(matrix)))

        def vector(values: Any, what: str) -> Array:
            if isinstance(values, pd.Series):
                values = values.iloc[positions(as_names(values.index), names, what)]
            array = np.atleast_1d(frozen(values))
            if array.shape != (len(matrix),) or not np.isfinite(array).all():
                raise ValueError(
                    f"{what} must be {len(matrix)} finite values, one for each row of loadings; "
                    f"got shape {array.shape}."
                )
            return array

        variances = vector(uniquenesses, "uniquenesses")
        if (variances <= 0).any():
            culprits = display.listing(names[j] for j in np.flatnonzero(variances <= 0))
            raise ValueError(f"uniquenesses must be positive; those of {culprits} are not.")
        center = None if mean is None else vector(mean, "mean")
        factors = tuple(factor_names(matrix.shape[1]))
        if isinstance(loadings, pd.DataFrame) and loadings.columns.inferred_type == "string":
            factors = tuple(loadings.columns)
        if unknown := [name for name in covariates if name not in names]:
            raise ValueError(f"covariates names {display.listing(unknown)}, which loadings lacks.")
        values = matrix, variances, center, names, factors, tuple(covariates), is_restricted
        for field, value in zip(fields(self), values):
            object.__setattr__(self, field.name, value)

    @property
    def covariance(self) -> Array:
        """Σ = ΛΛᵀ + Ψ, (p, p)."""
        limits.check_covariances(len(self.names), 2)
        return self.loadings @ self.loadings.T + np.diag(self.uniquenesses)

    @property
    def point(self) -> Point:
        mean = np.zeros(len(self.names)) if self.mean is None else self.mean
        return Point(self.loadings, self.uniquenesses, mean)

    def simulate(self, n_obs: int, random_seed: Seed = 0) -> Array:
        """Independent observations (n_obs, p) from N(μ, Σ)."""
        n_obs = as_integer(n_obs, "n_obs", 1)
        limits.check_memory(2 * n_obs * len(self.names), "the simulated data", "Lower n_obs.")
        return self.point.simulate(n_obs, as_rng(random_seed))

    def presentation(self) -> list[display.Part]:
        frame = pd.DataFrame(self.loadings, list(self.names), list(self.factors))
        frame = frame.assign(uniqueness=self.uniquenesses)
        frame = frame if self.mean is None else frame.assign(mean=self.mean)
        return [display.Table("Parameters, in the variables' own units", frame)]


def simulation_study(
    parameters: Parameters,
    n_obs: int,
    statistic: Callable[[Array], Any],
    *,
    n_replicates: int = 500,
    random_seed: Seed = 0,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """`statistic(rows)` for each of many Gaussian data sets (n_obs, p) from `parameters`.

    It may return a number, a sequence or a dict, which becomes one row of the result. Every
    replicate has its own seed, so workers do not change the results.
    """
    if not isinstance(parameters, Parameters):
        raise ValueError("parameters must be a Parameters, such as fit.parameters.")
    rngs = as_rng(random_seed).spawn(as_integer(n_replicates, "n_replicates", 1))
    return pd.DataFrame(
        run_all(partial(_simulate, parameters, n_obs, statistic), rngs, executor, "Simulating")
    )


def _simulate(
    parameters: Parameters, n_obs: int, statistic: Callable[[Array], Any], rng: np.random.Generator
) -> Any:
    return statistic(parameters.simulate(n_obs, rng))
