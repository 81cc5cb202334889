"""The likelihood around a posterior's draws of one variable."""

from dataclasses import replace
from typing import Any

import numpy as np

from fa_pymc.core.identification.surface import Surface, likelihood_surface
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments, summarize_rows
from fa_pymc.workflow.bayes.layout import by_name
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.fitting.fit import fit_model

N_UNIQUENESSES, N_VARIANCES = 13, 5  # the grid; ℓ is nearly quadratic in the variance
REACH = 5.0  # of the grid, in posterior standard deviations from the mean
LEAST_SHARE = 0.01  # of the variance: the grid keeps this far from no ψ and from no communality


def surface_around(
    read: Posterior, variable: int, group: int, uniquenesses: Array, variances: Array
) -> Surface | None:
    """ℓ less its maximum, on a grid that covers these draws. None without Gaussian data."""
    data = _data(read)
    if data is None or read.model.is_student or read.coding is not None:
        return None
    fit: Any = fit_model(data, read.model, rotation=None)
    optimum = fit.point if read.model.is_exploratory else fit.theta
    least, most = np.array([LEAST_SHARE, 1 - LEAST_SHARE]) * variances.mean()
    surface = likelihood_surface(
        fit.problem,
        optimum,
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


def _data(read: Posterior) -> GroupedMoments | None:
    """What was sampled from, again. Its standardisation is the posterior's."""
    if read.rows is not None:
        values = read.rows
        if read.row_offsets is not None:  # the likelihood is that at the rows' average means
            values = values - read.row_offsets.mean(axis=0) * read.scale
        rows = [values[read.row_groups == g] for g in range(len(read.groups))]
        if len(read.rows) != read.n_obs:  # some were selected, and they have another likelihood
            return None
        return GroupedMoments(dict(zip(read.groups, (summarize_rows(x, read.names) for x in rows))))
    constants = read.tree.constant_data
    if "sample_covariance" not in constants:
        return None

    def by_group(name: str, *dims: str) -> Array:
        values = by_name(constants[name], (*read.group_dims, *dims), read.labels)
        return values if read.group_dims else values[None]

    groups = {}
    for label, size, mean, covariance in zip(
        read.groups,
        by_group("sample_size"),
        by_group("sample_mean", "indicator"),
        by_group("sample_covariance", "indicator", "indicator_bis"),
    ):
        moments = Moments.from_covariance(covariance, int(size), mean=mean)
        groups[label] = replace(moments, names=read.names)
    return GroupedMoments(groups)
