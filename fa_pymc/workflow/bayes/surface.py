"""The likelihood around a posterior's draws of one variable."""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.identification.profile import Surface, likelihood_surface
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.posterior.reader import Posterior

N_UNIQUENESSES, N_VARIANCES = 13, 5  # the grid; ℓ is nearly quadratic in the variance
REACH = 5.0  # of the grid, in posterior standard deviations from the mean
LEAST_SHARE = 0.01  # of the variance: the grid keeps this far from no ψ and from no communality


def surface_around(
    read: Posterior, variable: int, group: int, uniquenesses: Array, variances: Array
) -> Surface | None:
    """ℓ less its maximum, on a grid that covers these draws. None if there is no likelihood."""
    if not read.family.has_likelihood or read.data is None:
        return None
    fit = fit_model(read.data, read.model, rotation=None)
    least, most = np.array([LEAST_SHARE, 1 - LEAST_SHARE]) * variances.mean()
    surface = likelihood_surface(
        fit.problem,
        fit.theta,
        variable,
        group,
        uniquenesses=_grid(uniquenesses, least, most, N_UNIQUENESSES),
        variances=_grid(variances, 0.3 * variances.mean(), np.inf, N_VARIANCES),
    )
    highest = max(fit.log_likelihood - fit.problem.data.log_jacobian, surface.log_likelihood.max())
    return surface._replace(log_likelihood=surface.log_likelihood - highest)


def _grid(draws: Array, least: float, most: float, size: int) -> Array:
    mean, reach = draws.mean(), REACH * draws.std()
    lower = max(mean - reach, min(least, draws.min()))
    return np.linspace(lower, min(mean + reach, max(most, draws.max())), size)
