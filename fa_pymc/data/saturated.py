"""The unrestricted Gaussian fit: the sample moments, or their estimates where cells are missing.

EM gets near the maximum safely, but crawls when much is missing, so L-BFGS finishes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.expectation import Batch, expect, split_into_batches
from fa_pymc.data.standardized import Standardized
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import SINGULAR

LEAST_EIGENVALUE = 100 * SINGULAR  # an estimate with a smaller one has become singular
STAND_IN_STEPS = 12  # of EM, at most. Stopping early shrinks what the data say little about.
STAND_IN_GAIN = 1e-4  # per variable: a smaller fall in the objective ends those steps
TARGET_SCORE = 1e-9  # per row, in whitened units: L-BFGS goes on to this, if rounding allows
ZERO_SCORE = 1e-5  # the largest such score at which the estimate counts as a maximum
ROUND_LENGTHS = (50, 100, 200, 400)  # iterations of L-BFGS between changes of its units

NO_MAXIMUM = "with these missing cells, the unrestricted covariance is singular or undetermined"


@dataclass(frozen=True, eq=False)
class Saturated:
    """Standardised estimates, and their −2ℓ/n without the 2π term: the least that F can be."""

    mean: Array
    covariance: Array
    objective: float


class _BecameSingular(Exception):
    """The likelihood rises all the way to a singular covariance."""


_stand_ins: WeakKeyDictionary[Standardized, Saturated] = WeakKeyDictionary()


def saturate(data: Standardized) -> Saturated | str:
    """The best that any Gaussian can do on these data, or the reason that there is no best."""
    n, p = data.n_obs, data.n_variables
    if data.pivots.min() < SINGULAR:
        cause = f"{n:,} rows, {p:,} variables" if n <= p else "dependent columns"
        return f"the sample covariance is singular ({cause})"
    if data.is_complete:
        return Saturated(np.zeros(p), data.dense(), float(np.log(data.pivots).sum()) + p)

    batches = split_into_batches(data.stack)
    # NumPy and SciPy each bring a BLAS, whose idle threads spin against each other in this loop.
    with progress.task("Fitting the saturated model", "steps") as task, one_blas_thread():
        estimate = stand_in(data)
        for n_iterations in ROUND_LENGTHS:
            try:
                estimate, score = _improve(batches, estimate, n_iterations, task)
            except _BecameSingular:
                return NO_MAXIMUM
            if score < ZERO_SCORE:
                return estimate
    return NO_MAXIMUM


def stand_in(data: Standardized) -> Saturated:
    """A mean and a positive-definite covariance, as if no cell were missing, for screening starts.

    They are a few steps of EM: near the estimates if little is missing, and shrunk toward
    independence if much is. They exist even where the estimates do not, and are computed once.
    """
    if data not in _stand_ins:
        previous = np.inf
        with progress.task("Filling in missing cells", "steps") as task:
            for estimate in islice(em_steps(data), STAND_IN_STEPS + 1):
                task.advance()
                if previous - estimate.objective < STAND_IN_GAIN * data.n_variables:
                    break
                previous = estimate.objective
        _stand_ins[data] = estimate
    return _stand_ins[data]


def em_steps(data: Standardized) -> Iterator[Saturated]:
    """Successive EM estimates, from independence. Ends only if they become singular."""
    batches = split_into_batches(data.stack)
    mean, covariance = np.zeros(data.n_variables), np.eye(data.n_variables)
    while not _is_singular(covariance):
        expected = expect(batches, mean, covariance)
        yield Saturated(mean, covariance, expected.objective)
        mean = mean + expected.residual
        covariance = expected.scatter - np.outer(expected.residual, expected.residual)


def _is_singular(covariance: Array) -> bool:
    return bool(np.linalg.eigvalsh(covariance)[0] <= LEAST_EIGENVALUE)


def _improve(
    batches: list[Batch], start: Saturated, n_iterations: int, task: progress.Task
) -> tuple[Saturated, float]:
    """Where L-BFGS gets from `start`, and the largest score there.

    With A a square root of the starting covariance, a step (X, z) leads to Σ = LLᵀ with
    L = A(I + X/2), and to μ + Az/√2. In these units complete data have a curvature of 1, and
    minus the gradient is the step of EM. A singular Σ is an ordinary point of L, which is
    reached in a few steps where EM would take thousands.
    """
    from scipy.optimize import minimize

    p = len(start.mean)
    units = np.linalg.cholesky(start.covariance)

    def root_and_mean(step: Array) -> tuple[Array, Array]:
        root = units + units @ step[p:].reshape(p, p) / 2
        return root, start.mean + units @ step[:p] / np.sqrt(2)

    def objective_and_gradient(step: Array) -> tuple[float, Array]:
        root, mean = root_and_mean(step)
        covariance = root @ root.T
        if _is_singular(covariance):
            raise _BecameSingular
        expected = expect(batches, mean, covariance)
        task.advance()
        # By Fisher's identity, the gradient is that of complete data with the expected moments.
        precision = np.linalg.inv(covariance)
        of_covariance = precision @ (covariance - expected.scatter) @ precision
        of_mean = -2 * precision @ expected.residual
        gradient = [units.T @ of_mean / np.sqrt(2), (units.T @ of_covariance @ root).ravel()]
        return expected.objective, np.concatenate(gradient)

    result = minimize(
        objective_and_gradient,
        np.zeros(p + p * p),
        method="L-BFGS-B",
        jac=True,
        options={"maxiter": n_iterations, "gtol": TARGET_SCORE, "ftol": np.finfo(float).eps},
    )
    root, mean = root_and_mean(result.x)
    return Saturated(mean, root @ root.T, float(result.fun)), float(np.abs(result.jac).max())
