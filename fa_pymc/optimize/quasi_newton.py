"""L-BFGS-B in θ, for problems whose Hessian is too large or too dear for every step."""

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.optimize.problem import Problem

ROUNDS = (15, 60, 200, 800)  # iterations; each round begins with the units of its own start


def climb(problem: Problem, start: Array, tolerance: float) -> Array:
    """Toward a maximum, with the floor as a bound. It stops short of a singular covariance."""
    theta = start
    for iterations in ROUNDS:
        before, theta = theta, _round(problem, theta, iterations, tolerance)
        if (theta == before).all() or problem.assess(theta).stationarity < tolerance:
            break
    return theta


def _round(problem: Problem, start: Array, iterations: int, tolerance: float) -> Array:
    from scipy.optimize import Bounds, minimize

    boundary, n, units = problem.boundary, problem.data.n_obs, problem.natural_units(start)
    worse_than_start = 1 - problem.log_density(start)[0] / n

    def theta_after(step: Array) -> Array:
        return boundary.clip(start + units * step)

    def loss(step: Array) -> tuple[float, Array]:
        progress.tick()
        if not boundary.contains(theta_after(step)):  # L-BFGS-B backs off from a high value
            return worse_than_start, np.zeros(len(step))
        value, gradient = problem.log_density(theta_after(step))
        return -value / n, -gradient * units / n

    result = minimize(
        loss,
        np.zeros(len(start)),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds((boundary.lower - start) / units, (boundary.upper - start) / units),
        options={"maxiter": iterations, "gtol": tolerance / 5, "ftol": 0, "maxcor": 20},
    )
    return theta_after(result.x)
