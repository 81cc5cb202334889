"""`sample_prior`: what a model and its priors imply, before the data have their say."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.data import limits
from fa_pymc.data.arrays import as_integer
from fa_pymc.optimize.solve import starts
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.prior_groups import prior_as_posterior, prior_group
from fa_pymc.workflow.bayes.rows import replicates
from fa_pymc.workflow.bayes.sample import COPIES, reference_fit
from fa_pymc.workflow.bayes.tree import build_tree
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import N_DRAWS, Seed, as_priors, as_rng
from fa_pymc.workflow.observations import Observations, observe
from fa_pymc.workflow.ordinal.sample import ordinal_layout
from fa_pymc.workflow.problems import as_model, pose

MOST_PREDICTIVE = 1e7  # values: 80 MB


def sample_prior(
    data: Any,
    model: Any = None,
    *,
    priors: Priors = DEFAULT_PRIORS,
    rotation: str | Rotation | None = "varimax",
    draws: int = N_DRAWS,
    random_seed: Seed = 0,
    n_factors: int | None = None,
    pattern: Any = None,
) -> xr.DataTree:
    """Draw from the prior of `sample`, whose arguments these are. `plots.prior` shows the result.

    The data give only the variables, their units, and the order and signs of the factors.

    Returns
    -------
    DataTree
        `prior` has the variables of `sample`'s posterior, aligned in the same way, as one chain.
        From rows, and up to 10 million values, `prior_predictive` has a table for each draw.
    """
    model, rng = as_model(model, n_factors, pattern), as_rng(random_seed)
    size, seen = as_integer(draws, "draws", 1), observe(data, model)
    as_priors(priors, required=True)
    n_values = len(seen.moments.pooled.names) * len(seen.moments.groups) * (model.n_factors + 2)
    limits.check_draws(COPIES * size * n_values, "Lower draws.")
    layout = _layout(seen, reference_fit(seen, model, rotation, priors), priors, rng)
    prior = prior_as_posterior(Posterior.read(layout), np.arange(size), rng)
    tree = layout.drop_nodes(["posterior", "sample_stats"])
    tree["prior"] = prior_group(prior)
    if prior.rows is not None and size * prior.rows.size <= MOST_PREDICTIVE:
        tree["prior_predictive"] = replicates(prior, rng)
    return tree


def _layout(
    seen: Observations, reference: Fit, priors: Priors, rng: np.random.Generator
) -> xr.DataTree:
    """A tree like that of `sample`, whose one draw is any proper point."""
    attrs = {"sampler": "prior"}
    if reference.ordinal:
        return ordinal_layout(seen, reference, priors, attrs, rng)
    problem = pose(reference.data, replace(reference.model, family="normal"), priors)
    if problem.can_rotate:
        draw: Any = reference.points.as_batch()
    else:
        draw = next(starts(problem, rng))[None, None]
    return build_tree(seen, reference, problem, draw, {}, attrs, rng)
