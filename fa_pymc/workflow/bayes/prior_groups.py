"""Draws from a posterior's prior, laid out as the posterior's own are."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import standard_deviations, unit_of
from fa_pymc.spec.signs import OpenSigns
from fa_pymc.spec.syntax import INTERCEPT
from fa_pymc.workflow.bayes.layout import DRAWS, MATRIX, dataset, rotation_from_json
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.table_variables import table_variables
from fa_pymc.workflow.bayes.tree import aligned_variables


def prior_as_posterior(read: Posterior, draws: Array, rng: np.random.Generator) -> Posterior:
    """Draws from the prior, under these labels in each chain, in place of the posterior's."""
    shape = read.shape[0], len(draws)
    if read.table is None:
        variables = _point_variables(read, shape, rng)
    else:
        variables = _table_variables(read, shape, rng)
    # The groups share the family's own variables.
    by_group = variables["uniquenesses"][1].reshape(*shape, len(read.groups), -1)
    own = read.distribution.draw_own_prior(by_group[:, :, 0], rng)
    for name, value in read.family.sampler.fixed_variables(read.model).items():
        own[name] = np.full(shape, value)
    labels = dict(read.labels)
    for name, dims in read.distribution.own_dims.items():
        variables[name] = (*DRAWS, *dims), own[name]
        labels |= dims
    chains = read.tree.posterior["chain"].to_numpy()
    group = dataset(variables, chain=chains, draw=draws, **labels)
    if read.table is None:
        group = xr.Dataset(aligned_variables(read.with_draws(group), _rotation(read)) | dict(group))
    return read.with_draws(group)


def prior_group(prior: Posterior) -> xr.Dataset:
    """Without the description of the model, which the tree has already."""
    return prior.tree.posterior.to_dataset().drop_attrs().assign_attrs(sample_dims=list(DRAWS))


def _point_variables(
    read: Posterior, shape: tuple[int, int], rng: np.random.Generator
) -> dict[str, Any]:
    free, priors = _free_loadings(read), read.priors
    loadings = np.zeros((*shape, *free.shape))
    of_free = priors.of_loadings.take(np.flatnonzero(free))
    loadings[..., free] = of_free.draw(rng, (*shape, int(free.sum())))
    is_latent = read.distribution.is_latent(len(read.names))
    points = Point(
        loadings=loadings,
        uniquenesses=priors.of_uniquenesses.draw(rng, (*shape, len(free))),
        mean=priors.of_means.draw(rng, (*shape, len(free))) * ~is_latent,
    )
    points = points.rescaled(np.where(is_latent, points.variances() ** -0.5, 1))
    raw, uniquenesses, mean = points.rescaled(read.scale, read.center)
    vector = (*DRAWS, "indicator")
    return {
        "uniquenesses": (vector, uniquenesses),
        "communalities": (vector, np.vecdot(raw, raw)),
        "mean": (vector, mean),
        "loadings_raw": ((*DRAWS, *MATRIX), raw),
    }


def _table_variables(
    read: Posterior, shape: tuple[int, int], rng: np.random.Generator
) -> dict[str, Any]:
    table, theta = read.scaling.working, _draw_theta(read, shape[0] * shape[1], rng)
    if (
        is_latent := np.pad(read.distribution.is_latent(len(read.names)), (0, table.n_factors))
    ).any():
        values = table.values(theta)
        values *= unit_of(
            table.cells, np.where(is_latent, 1 / standard_deviations(table, values), 1)
        )
        values[:, (table.cells.op == INTERCEPT) & is_latent[table.cells.row]] = 0
        theta = table.nearest_theta(values)
    theta = theta.reshape(*shape, -1)
    settled = OpenSigns.of(table).align_to(theta, read.theta.mean(axis=0))
    return table_variables(read.scaling, read.center, read.scale, settled, theta)


def _rotation(read: Posterior) -> Rotation | None:
    """The posterior's. Its target is recorded in the data's order, which the tree may have lost."""
    rotation = rotation_from_json(read.tree.posterior.attrs["rotation"])
    if rotation is None or rotation.target is None:
        return rotation
    return replace(rotation, target=rotation.target[[*map(read.data_names.index, read.names)]])


def _draw_theta(read: Posterior, size: int, rng: np.random.Generator) -> Array:
    """LKJ, given what the model fixes or ties, has no direct draws, so a chain supplies those."""
    from fa_pymc.model.sampler.nuts import sample_prior

    table = read.scaling.working
    prior = TablePrior.of(table, read.priors)
    u, is_ratio = prior.draw(rng, size), prior.exchangeable.contrasts_of("log variances")
    # A variance can share its label, and so its prior, with a parameter of another kind.
    variances = table.index[table.is_free & table.cells.is_variance]
    u[:, variances] = np.where(is_ratio[variances], u[:, variances], np.abs(u[:, variances]))
    if prior.blocks:
        cells = np.concatenate([block.cells for block in prior.blocks])
        where = np.union1d(table.index[cells[table.is_free[cells]]], np.flatnonzero(is_ratio))
        chain = sample_prior(table, read.priors, read.theta[0], size, rng)
        u[:, where] = prior.exchangeable.from_theta(chain)[:, where]
    return prior.exchangeable.to_theta(u)


def _free_loadings(read: Posterior) -> Array:
    if read.pattern is None:
        return np.ones((len(read.names), read.model.n_factors), dtype=bool)
    return read.pattern
