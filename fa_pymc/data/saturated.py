"""The unrestricted Gaussian fit: the sample moments, or EM where cells are missing."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import SINGULAR, Standardized


@dataclass(frozen=True, eq=False)
class Saturated:
    """Standardised estimates, and their −2ℓ/n without the 2π term: the least that F can be."""

    mean: Array
    covariance: Array
    objective: float


def saturate(data: Standardized) -> Saturated | str:
    """The best that any Gaussian can do on these data, or the reason that there is no best."""
    n, p = data.n_obs, data.n_variables
    if data.pivots.min() < SINGULAR:
        cause = f"{n:,} rows, {p:,} variables" if n <= p else "dependent columns"
        return f"the sample covariance is singular ({cause})"
    if data.is_complete:
        return Saturated(np.zeros(p), data.dense(), float(np.log(data.pivots).sum()) + p)
    previous = np.inf
    for estimate in islice(em_steps(data), 5000):
        if previous - estimate.objective < 1e-13 * p:
            return estimate
        previous = estimate.objective
    return "with these missing cells, the unrestricted covariance is singular or undetermined"


def em_steps(data: Standardized) -> Iterator[Saturated]:
    """Successive EM estimates, from independence. Ends only if they become singular."""
    values, mean_weights, missingness, observed, counts = data.stack
    n, p = data.n_obs, data.n_variables
    # Patterns with equally many missing cells are solved as one batch.
    n_absent = p - observed.sum(axis=1).astype(int)
    batches = []
    for q in np.unique(n_absent[n_absent > 0]):
        members, rows = np.flatnonzero(n_absent == q), np.flatnonzero(n_absent[missingness] == q)
        absent = np.nonzero(observed[members] == 0)[1].reshape(-1, q)
        batches.append((counts[members], absent, rows, np.searchsorted(members, missingness[rows])))

    mean, covariance = np.zeros(p), np.eye(p)
    while (spectrum := np.linalg.eigvalsh(covariance))[0] > 100 * SINGULAR:
        precision = np.linalg.inv(covariance)
        residuals = (values - np.outer(mean_weights, mean)) * observed[missingness]
        pull = residuals @ precision
        log_det, spread = n * np.log(spectrum).sum(), np.zeros(p * p)
        for weight, absent, rows, member in batches:
            cells = p * absent[:, :, None] + absent[:, None, :]
            conditional = np.linalg.inv(precision.ravel()[cells])
            log_det -= weight @ np.linalg.slogdet(conditional)[1]
            spread += np.bincount(cells.ravel(), (conditional.T * weight).T.ravel(), p * p)
            where = rows[:, None], absent[member]
            residuals[where] = -np.matvec(conditional[member], pull[where])
        scatter = residuals.T @ residuals
        yield Saturated(mean, covariance, float(log_det + np.vdot(scatter, precision)) / n)
        step = mean_weights @ residuals / n
        mean = mean + step
        covariance = (scatter + spread.reshape(p, p)) / n - np.outer(step, step)
        covariance = (covariance + covariance.T) / 2
