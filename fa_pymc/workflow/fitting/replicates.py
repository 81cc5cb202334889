"""Bootstraps and simulation studies, on any `concurrent.futures.Executor`.

Every replicate has its own seed, so results do not depend on the workers.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.core.inference.delta_method import Estimates
from fa_pymc.core.problem import Problem
from fa_pymc.core.rotation.alignment import align_draws
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.core.solvers.solve import solve
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.moments import Moments
from fa_pymc.spec.point import Point
from fa_pymc.workflow.fitting.fit import fit
from fa_pymc.workflow.fitting.standard_errors import StandardErrors, withhold
from fa_pymc.workflow.inputs import Seed, as_rng, raw_rows
from fa_pymc.workflow.parameters import Parameters

_TASK = 20  # replicates per task, so that the rows are not sent again for each


def run_all(
    function: Callable[[Any], Any], items: Iterable[Any], executor: Executor | None
) -> list[Any]:
    return list(map(function, items) if executor is None else executor.map(function, items))


def bootstrap(
    data: Any,
    n_factors: int,
    *,
    rotation: str | Rotation | None = "varimax",
    n_replicates: int = 500,
    min_uniqueness: float = 1e-6,
    random_seed: Seed = 0,
    executor: Executor | None = None,
) -> StandardErrors:
    """Standard errors and percentile intervals from resampled rows, which need not be Gaussian.

    Each replicate is fitted by maximum likelihood, rotated, and given the order and signs of the
    fit to all rows.
    """
    if (rows := raw_rows(data)) is None:
        raise ValueError("bootstrap resamples rows, so data must be a DataFrame or an array.")
    rngs = as_rng(random_seed).spawn(as_integer(n_replicates, "n_replicates", 2))
    whole = fit(data, n_factors, rotation=rotation, min_uniqueness=min_uniqueness)
    task = partial(_refit, rows.to_numpy(), whole.n_factors, whole.problem.floor)
    tasks = [rngs[i : i + _TASK] for i in range(0, len(rngs), _TASK)]
    points = [point for part in run_all(task, tasks, executor) for point in part]
    if len(points) < max(0.5 * n_replicates, 2):
        raise ValueError(
            f"Only {len(points)} of {n_replicates} replicates could be fitted; use more rows."
        )

    batch = Point(*map(np.array, zip(*points)))
    unit, reference = batch.unit_variance(), whole.standardized().loadings.to_numpy()
    correlation = whole.factor_correlation.to_numpy()
    matrices = align_draws(unit.loadings, unit.uniquenesses, whole.rotation, reference, correlation)
    replicates = Estimates.of(batch, matrices)
    errors = Estimates(*(part.std(axis=0, ddof=1) for part in replicates))
    errors.factor_correlation[errors.factor_correlation < 1e-10] = 0
    reasons = withhold(whole.moments, whole.problem, whole.point, errors)
    if lost := n_replicates - len(points):
        reasons += (
            f"{lost} replicates had a constant column or did not converge, and are left out.",
        )
    scale, center = whole.problem.data.scale, whole.problem.data.center
    estimates = Estimates.of(whole.point.rescaled(scale, center), whole.matrix)
    method = f"{len(points)} bootstrap replicates"
    return StandardErrors(whole.names, estimates, errors, method, reasons, replicates)


def simulation_study(
    parameters: Parameters,
    n_obs: int,
    statistic: Callable[[Array], Any],
    *,
    n_replicates: int = 500,
    random_seed: Seed = 0,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """`statistic(rows)` for each of many data sets (n_obs, p) simulated from `parameters`.

    It may return a number, a sequence or a dict, which becomes one row of the result.
    """
    rngs = as_rng(random_seed).spawn(as_integer(n_replicates, "n_replicates", 1))
    return pd.DataFrame(run_all(partial(_simulate, parameters, n_obs, statistic), rngs, executor))


def _simulate(
    parameters: Parameters, n_obs: int, statistic: Callable[[Array], Any], rng: np.random.Generator
) -> Any:
    return statistic(parameters.simulate(n_obs, rng))


def _refit(rows: Array, k: int, floor: float, rngs: list[np.random.Generator]) -> list[Point]:
    points = []
    for rng in rngs:
        data = Moments.from_chunks([rows[rng.integers(len(rows), size=len(rows))]]).standardized
        if (
            data.variance.all()
            and (best := solve(Problem(data, k, floor), None, rng).optima[0]).converged
        ):
            points.append(best.point.rescaled(data.scale, data.center))
    return points
