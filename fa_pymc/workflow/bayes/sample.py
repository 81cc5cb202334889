"""Draws from a model's posterior, and from its prior."""

import logging
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc import display, progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.choose import unequal_scales
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.families.sampler import KnownSolutions
from fa_pymc.model.sampler.mixing import Mixing, Settings
from fa_pymc.optimize.solve import starts
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors, can_rotate
from fa_pymc.workflow.bayes.diagnose import diagnose, mixing_of
from fa_pymc.workflow.bayes.extend import add_small_groups
from fa_pymc.workflow.bayes.rows import replicates
from fa_pymc.workflow.draws.modes import mode_constants
from fa_pymc.workflow.draws.tree import posterior_tree, prior_as_posterior, prior_group
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import (
    N_CHAINS,
    N_DRAWS,
    N_TUNE,
    Seed,
    as_priors,
    as_probability,
    as_rng,
    as_seed,
)
from fa_pymc.workflow.observations import Observations, observe
from fa_pymc.workflow.posterior.reader import Posterior
from fa_pymc.workflow.problems import as_model

MOST_PREDICTIVE = 1e7  # values in a prior predictive group: 80 MB
COPIES = 6  # each kept draw is held about this many times over while it is rotated and aligned


@progress.shown("Sampling the posterior")
def sample(
    data: Any,
    model: Any = None,
    *,
    priors: Priors = DEFAULT_PRIORS,
    rotation: str | Rotation | None = "varimax",
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    target_accept: float | None = None,
    random_seed: Seed = 0,
    progressbar: bool = True,
    explore_rotations: bool = False,
    cluster: Any = None,
    n_factors: int | None = None,
    pattern: Any = None,
) -> xr.DataTree:
    """Draw from the exact posterior of a factor model with NUTS.

    Separate modes each get their share of the draws, and `diagnose` gives their weights.

    Chains that diverge or mix slowly are run again more carefully. If that fails too, one
    `ConvergenceWarning` gives the likely cause. Other arguments are those of `fit` and `pm.sample`.

    Ordinal columns (see `FactorModel`) are ordered-probit items, and have a Gibbs sampler.

    Parameters
    ----------
    target_accept : float, optional
        The acceptance rate that the first run tunes its steps to; a repeat never aims lower. By
        default 0.6 or 0.7 where the posterior looks regular, and otherwise 0.97.
    cluster : optional
        Refused, since a posterior takes the observations as independent. `fit` allows for clusters.
    explore_rotations : bool
        For a number of factors. By default NUTS leaves the rotation out, and `loadings_raw` gets
        a uniformly random one afterward, which is exact. With True, NUTS itself travels along the
        rotations, in one run, and `loadings_raw` is what it sampled. That is many times slower.

    Returns
    -------
    DataTree
        `posterior` has `loadings` (in the orientation, order and signs of `fit`), `loadings_raw`,
        `uniquenesses`, `communalities`, `mean` and, if the factors can correlate,
        `factor_correlation`. Model syntax adds `parameters` on its own scale, and any
        `residual_covariance`. Groups add a `group` dim, `factor_mean` and `factor_sd`. Ordinal
        items add `thresholds`. The Student t family adds `nu`, whose prior is Gamma(2, 0.1). See
        `extend` for the other groups of the tree.

        `parameters` includes regressions (`"f ~ age"`), and defined parameters under their names.
        `standardized` has each `term` of `Fit.table` whose standardised value varies, and
        `r_squared` each `outcome` of `Fit.r_squared`. With over 10 million values, see `extend`.
    """
    check_design(Feature.POSTERIOR, clusters=cluster)
    model, seed = as_model(model, n_factors, pattern), as_seed(random_seed)
    as_priors(priors, required=True)
    if explore_rotations and not can_rotate(model, priors):
        raise ValueError(
            "explore_rotations needs a number of factors: model syntax or a pattern fixes the "
            "rotation, and so does a scale for each loading."
        )
    gaussian_for = Feature.EXPLORE_ROTATIONS if explore_rotations else ""
    seen = observe(data, model, gaussian_for=gaussian_for or unequal_scales(model, priors))
    options: dict[str, Any] = {"draws": draws, "tune": tune, "chains": chains, "cores": cores}
    options |= {"target_accept": target_accept, "progressbar": progressbar}
    check_sampling(_count_variables(seen), model.n_factors, **options)
    reference = reference_fit(seen, model, rotation, priors)
    for note in seen.moments.describe_unasked():
        logging.getLogger("fa_pymc").warning(note)
    tree = sample_fitted(seen, reference, priors, seed, explore_rotations, **options)
    if not tree.attrs["mixed_well"]:
        display.warn(diagnose(tree).verdict, ConvergenceWarning)
    return add_small_groups(tree, seen.moments)


def sample_fitted(
    seen: Observations,
    reference: Fit,
    priors: Priors = DEFAULT_PRIORS,
    random_seed: Seed = 0,
    explore_rotations: bool = False,
    **options: Any,
) -> xr.DataTree:
    """`sample` from the model's maximum-likelihood fit, without the warning or optional groups."""
    settings = check_sampling(_count_variables(seen), reference.n_factors, **options)
    seed, sampler = as_seed(random_seed), reference.family.sampler
    rng = np.random.default_rng(seed)
    if explore_rotations:
        reference.family.require(Feature.EXPLORE_ROTATIONS)
    problem = sampler.pose(reference.data, reference.model, priors)
    tree_of = partial(posterior_tree, seen, reference, problem)

    def assess(theta: Array, stats: dict[str, Array]) -> Mixing:
        return mixing_of(Posterior.read(tree_of(theta, stats, {}, align=False)))

    known = known_solutions(seen.moments, reference)
    run = sampler.draw(problem, known, settings, assess, rng, explore_rotations)
    attrs = run.attrs | {
        "tuning_steps": settings.tune,
        "mixed_well": int(run.ok),
        "n_modes": run.n_modes,
        "random_seed": recorded_seed(seed),
    }
    tree = tree_of(run.theta, run.stats, attrs, rng=None if explore_rotations else rng)
    if run.modes is not None:
        tree["constant_data"] = tree.constant_data.to_dataset().assign(mode_constants(run.modes))
    return tree


@progress.shown("Sampling the prior")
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
        From raw data, and up to 10 million values, `prior_predictive` has a table for each draw.
    """
    model, rng = as_model(model, n_factors, pattern), as_rng(random_seed)
    size = as_integer(draws, "draws", 1)
    as_priors(priors, required=True)
    seen = observe(data, model, gaussian_for=unequal_scales(model, priors))
    limits.check_draws(
        COPIES * size * _count_variables(seen) * (model.n_factors + 2), "Lower draws."
    )
    reference = reference_fit(seen, model, rotation, priors)
    problem = reference.family.sampler.pose(reference.data, reference.model, priors)
    # The prior takes its layout from a posterior, whose one draw is any proper point.
    theta = reference.theta if problem.can_rotate else next(starts(problem, rng))
    attrs = {"sampler": "prior"}
    layout = posterior_tree(seen, reference, problem, theta[None, None], {}, attrs, rng, own={})
    prior = prior_as_posterior(Posterior.read(layout), np.arange(size), rng)
    tree = layout.drop_nodes(["posterior", "sample_stats"])
    tree["prior"] = prior_group(prior)
    if prior.rows is not None and size * prior.rows.size <= MOST_PREDICTIVE:
        tree["prior_predictive"] = replicates(prior, rng)
    return tree


def check_sampling(
    p: int,
    k: int,
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    target_accept: float | None = None,
    progressbar: bool = True,
) -> Settings:
    """Refuse bad options, and a run that would not fit in memory, before any work is done."""
    per_chain = COPIES * as_integer(draws, "draws", 1) + 2 * as_integer(tune, "tune", 0)
    n_values = as_integer(chains, "chains", 1) * per_chain * p * (k + 2)
    limits.check_draws(n_values, "Lower draws or chains.")
    if cores is not None:
        as_integer(cores, "cores", 1)
    if target_accept is not None:
        as_probability(target_accept, "target_accept")
    return Settings(int(draws), int(tune), int(chains), cores, bool(progressbar), target_accept)


def known_solutions(data: GroupedMoments, fit: Fit) -> KnownSolutions:
    """The optima and equivalent solutions of a fit, near which the posterior's modes may lie."""
    optima, rivals = () if fit.search is None else fit.search.optima, fit.rivals
    return KnownSolutions(data, fit.estimate, optima, rivals.points[1:], rivals.equivalents)


def reference_fit(
    seen: Observations, model: FactorModel, rotation: str | Rotation | None, priors: Priors
) -> Fit:
    """The fit that orients the draws. It has the default seed, so that it matches `fit`.

    It is by maximum likelihood, unless the priors have a part in orienting the factors.
    """
    is_oriented = not (model.is_text or priors.of_loadings.rotation_invariant)
    return fit_model(seen.moments, model, priors=priors if is_oriented else None, rotation=rotation)


def _count_variables(seen: Observations) -> int:
    """The number of variables, counting each group's apart."""
    return len(seen.moments.pooled.names) * len(seen.moments.groups)


def recorded_seed(seed: int) -> int | str:
    """netCDF holds no integer past 64 bits."""
    return seed if seed < 2**63 else str(seed)
