"""Checking the arguments that the public functions share."""

import numbers
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names, as_frame, as_integer, as_names, positions
from fa_pymc.display import listing
from fa_pymc.spec.priors import Priors

type Seed = int | np.random.Generator | None

N_DRAWS, N_TUNE, N_CHAINS = 1000, 300, 4  # the defaults wherever NUTS is run


def as_floor(value: float) -> float:
    if not isinstance(value, numbers.Real) or not 1e-12 <= value < 1:
        raise ValueError(
            f"min_uniqueness is a share of variance, from 1e-12 to below 1; got {value!r}."
        )
    return float(value)


def as_priors(priors: Any, required: bool = False) -> Priors | None:
    if not isinstance(priors, Priors) and (required or priors is not None):
        raise ValueError(f"priors must be a Priors, such as Priors(); got {priors!r}.")
    return priors


def by_variable(table: Any, names: Names, what: str) -> Array:
    """A table with one row per variable, matched by name if it has names."""
    if hasattr(table, "dims"):  # of the other tables, only xarray's name their rows
        table = as_frame(table)
    if isinstance(table, pd.DataFrame):
        return table.to_numpy()[positions(as_names(table.index), names, what)]
    return np.asarray(table)


def as_seed(random_seed: Seed) -> int:
    """An integer that can be recorded. None draws a fresh one."""
    if random_seed is None or isinstance(random_seed, np.random.Generator):
        return int(np.random.default_rng(random_seed).integers(2**62))
    return as_integer(random_seed, "random_seed", 0)


def as_rng(random_seed: Seed) -> np.random.Generator:
    return np.random.default_rng(as_seed(random_seed))


def as_probability(value: float, name: str = "prob") -> float:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1; got {value!r}.")
    return value


def position_of(variable: Any, names: Names) -> int:
    if variable not in names:
        raise ValueError(f"variable must be one of {listing(names)}; got {variable!r}.")
    return names.index(variable)
