"""Having `pm.find_MAP` climb from a start to an optimum, for any objective.

`pm.find_MAP` rebuilds its graph on every call, which costs more than a whole climb. So the many
starts of a search are screened on one compiled function. That tells how high the best optimum is
and where to start, but the point reported is always one that `pm.find_MAP` reached.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import pymc as pm
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data

from fa_pymc.data.arrays import Array
from fa_pymc.gaussian.objective import with_stacks
from fa_pymc.optimize.problem import Problem

# A fit needs thousands of gradients, not millions: NumPy finishes before Numba would compile.
UNCOMPILED = "FAST_COMPILE"
# L-BFGS-B stops only on the gradient, or when rounding ends all progress.
OPTIONS = {"ftol": 0.0, "gtol": 1e-10, "maxcor": 20, "maxls": 40, "maxiter": 3000}
MOST_RESTARTS = 4  # each is in steps scaled anew to where the last one ended
# Starts, as shares of the way from the screened optimum back to a start that knows nothing of it.
# The nearer ones serve only if the farther lead to a lower optimum.
START_DISTANCES = (1.0, 0.3, 0.1, 0.01)
AS_HIGH = 1e-8  # in the objective, which is per row: what a converged climb may still lack


class End(Protocol):
    """Where a climb ended. Lower objectives are better."""

    @property
    def objective(self) -> float: ...

    @property
    def converged(self) -> bool: ...


def without_units(problem: Problem) -> Problem:
    """The Gaussian problem with the standardised data as the data: units then cost no digits."""
    data = problem.data
    unitless = replace(data, center=np.zeros_like(data.center), scale=np.ones_like(data.scale))
    gaussian = with_stacks(problem, problem.stacks)
    return replace(gaussian, objective=replace(gaussian.objective, data=unitless))


def untransformed(model: Any) -> Any:
    """A copy whose logp takes the variables themselves, with their shapes fixed."""
    return remove_value_transforms(freeze_dims_and_data(model, data=[]))


def best_step(log_density: Callable[[Any], Any], lower: Array, upper: Array) -> Array:
    """The step at which `pm.find_MAP`, starting from no step, finds `log_density` highest."""
    with pm.Model(model=None), warnings.catch_warnings():
        # Convergence is judged by the score, and not by the optimiser's flag.
        warnings.filterwarnings("ignore", "The optimizer did not converge")
        pm.Potential("density", log_density(pm.Flat("step", shape=len(lower))))
        result = pm.find_MAP(
            bounds=list(zip(lower, upper)),
            jitter=False,
            random_seed=0,
            progressbar=False,
            return_inferencedata=True,
            compile_kwargs={"mode": UNCOMPILED},
            **OPTIONS,
        )
    return result.posterior["step"].to_numpy().ravel()


def climb_as_high[E: End](
    screened: E, start_at: Callable[[float], E], climb: Callable[[E], E]
) -> E:
    """The end of the first of `pm.find_MAP`'s climbs that gets as high as screening did.

    `start_at` takes one of `START_DISTANCES`, and `climb` makes one call to `best_step`. If no
    climb gets there, the best is returned, with an infinite `stationarity`: it has not converged.
    """
    ends = []
    for distance in START_DISTANCES:
        end = start_at(distance)
        for _ in range(MOST_RESTARTS):
            before, end = end, climb(end)
            if end.converged or not end.objective < before.objective:
                break
        if end.converged and end.objective <= screened.objective + AS_HIGH:
            return end
        ends.append(end)
    best: Any = min(ends, key=lambda end: end.objective)
    return replace(best, stationarity=np.inf) if best.converged else best
