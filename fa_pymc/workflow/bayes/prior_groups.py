"""A posterior's prior: its density at each draw, and draws from it."""

from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.core.constrained.prior import TablePrior
from fa_pymc.core.student.tails import NU_PRIOR
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.layout import DRAWS, MATRIX
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.table_variables import table_variables


def log_prior(read: Posterior) -> dict[str, xr.DataArray]:
    read.refuse_ordinal("The log prior", "Sample again with other priors to see what they change")
    terms = _log_prior_of_point(read) if read.table is None else _log_prior_of_table(read)
    if read.nu is not None:
        terms["nu"] = read.labelled(NU_PRIOR.log_density(read.nu[:, None]))
    return terms


def prior_draws(
    read: Posterior, shape: tuple[int, int], rng: np.random.Generator
) -> tuple[dict[str, Any], list[Point]]:
    """The `prior` group's variables (chain, draw, ...), and each group's standardised points."""
    size = shape[0] * shape[1]
    if read.table is not None:
        theta = _draw_theta(read, size, rng)
        points = read.scaling.working.points(theta)
        variables = table_variables(
            read.scaling, read.center, read.scale, theta.reshape(*shape, -1)
        )
        return variables, [points.take(np.s_[:, g]) for g in range(len(read.groups))]
    free, priors = _free_loadings(read), read.priors
    loadings = np.zeros((size, *free.shape))
    of_free = priors.of_loadings.take(np.flatnonzero(free))
    loadings[:, free] = of_free.draw(rng, (size, int(free.sum())))
    points = Point(
        loadings=loadings,
        uniquenesses=priors.of_uniquenesses.draw(rng, (size, len(free))),
        mean=priors.of_means.draw(rng, (size, len(free))),
    )
    variables = {
        name: ((*DRAWS, *MATRIX[: part.ndim - 1]), part.reshape(*shape, *part.shape[1:]))
        for name, part in points.rescaled(read.scale, read.center)._asdict().items()
    }
    return variables, [points]


def _log_prior_of_point(read: Posterior) -> dict[str, xr.DataArray]:
    """Densities in the data's units; the loadings have one joint term, as their scale is shared."""
    free, priors, draws = _free_loadings(read), read.priors, read.draws
    loadings = priors.of_loadings.take(np.flatnonzero(free)).log_density(draws.loadings[:, free])
    uniquenesses = priors.of_uniquenesses.log_densities(draws.uniquenesses)
    mean, log_scale = priors.of_means.log_density(draws.mean[..., None]), np.log(read.scale)
    return {
        "loadings": read.labelled(loadings - free.sum(axis=1) @ log_scale),
        "uniquenesses": read.labelled(uniquenesses - 2 * log_scale, "indicator"),
        "mean": read.labelled(mean - log_scale, "indicator"),
    }


def _log_prior_of_table(read: Posterior) -> dict[str, xr.DataArray]:
    """One joint term for each kind of parameter, on the standardised scale, less LKJ's constant."""
    prior, theta = TablePrior.of(read.scaling.working, read.priors), read.theta
    terms = {name: part.log_density(theta[:, where]) for name, (part, where) in prior.parts.items()}
    if prior.blocks:
        values = prior.table.values(theta)
        of_blocks = [prior.correlations.log_density(block.matrix(values)) for block in prior.blocks]
        terms["correlations"] = np.sum(of_blocks, axis=0)
    return {name: read.labelled(term) for name, term in terms.items()}


def _draw_theta(read: Posterior, size: int, rng: np.random.Generator) -> Array:
    """LKJ, given what the model fixes or ties, has no direct draws, so a chain supplies those."""
    from fa_pymc.model.sampler.nuts import sample_prior

    table = read.scaling.working
    prior, theta = TablePrior.of(table, read.priors), np.empty((size, table.n_parameters))
    for part, where in prior.parts.values():
        theta[:, where] = part.draw(rng, (size, len(where)))
    # A variance can share its label, and so its prior, with a parameter of another kind.
    variances = table.index[table.is_free & table.cells.is_variance]
    theta[:, variances] = np.abs(theta[:, variances])
    if prior.blocks:
        cells = np.concatenate([block.cells for block in prior.blocks])
        where = table.index[cells[table.is_free[cells]]]
        theta[:, where] = sample_prior(table, read.priors, read.theta[0], size, rng)[:, where]
    return theta


def _free_loadings(read: Posterior) -> Array:
    if read.pattern is None:
        return np.ones((len(read.names), read.model.n_factors), dtype=bool)
    return read.pattern
