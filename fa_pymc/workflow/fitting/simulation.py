"""Simulation studies. Every replicate has its own seed, so workers do not change the results."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.parameters import Parameters
from fa_pymc.workflow.tasks import run_all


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

    It may return a number, a sequence or a dict, which becomes one row of the result.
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
