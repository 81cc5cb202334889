"""The posterior, by NUTS or by Laplace's approximation."""

import warnings
from typing import Any

import numpy as np
import xarray as xr

from fa_pymc import progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import as_integer
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.families.ordinal.refusals import not_offered
from fa_pymc.model.sampler import nuts
from fa_pymc.model.sampler.chains import Settings
from fa_pymc.model.sampler.mixture import sample_modes, separate
from fa_pymc.model.sampler.targets import ConstrainedTarget, ExploratoryTarget
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.sampling.laplace import laplace_draws
from fa_pymc.sampling.positive import ALWAYS_LOG
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors, can_rotate
from fa_pymc.workflow.bayes.diagnose import diagnose, mixing_of
from fa_pymc.workflow.bayes.extend import add_small_groups
from fa_pymc.workflow.bayes.modes import known_points, known_thetas, with_modes
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.tree import build_tree
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import (
    N_CHAINS,
    N_DRAWS,
    N_TUNE,
    Seed,
    as_priors,
    as_probability,
    as_seed,
)
from fa_pymc.workflow.observations import Observations, observe
from fa_pymc.workflow.ordinal.detection import refuse_ordinal
from fa_pymc.workflow.ordinal.sample import sample_ordinal
from fa_pymc.workflow.problems import as_model, pose
from fa_pymc.workflow.student.target import StudentTarget

RELIABLE_PARETO_K = 0.7
LEAST_LAPLACE_DRAWS = 100  # for a Pareto k
COPIES = 6  # each kept draw is held about this many times over while it is rotated and aligned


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
    n_factors: int | None = None,
    pattern: Any = None,
) -> xr.DataTree:
    """Draw from the exact posterior of a factor model with NUTS.

    Separate modes each get their share of the draws, and `diagnose` gives their weights.

    Chains that diverge or crawl are run again more carefully. If that fails too, one
    `ConvergenceWarning` gives the likely cause. Other arguments are those of `fit` and `pm.sample`.

    Ordinal columns (see `FactorModel`) are ordered-probit items, and have a Gibbs sampler.

    Parameters
    ----------
    target_accept : float, optional
        The acceptance rate that the first run tunes its steps to; a repeat never aims lower. By
        default 0.6 or 0.7 where the posterior looks regular, and otherwise 0.97.
    explore_rotations : bool
        For a number of factors. By default NUTS leaves the rotation out, and `loadings_raw` gets
        a uniformly random one afterward, which is exact. With True, NUTS itself travels along the
        rotations, in one run, and `loadings_raw` is what it sampled. That is many times slower.

    Returns
    -------
    DataTree
        `posterior` has `loadings` (in the orientation, order and signs of `fit`), `loadings_raw`,
        `uniquenesses`, `communalities`, `mean` and, if the factors can correlate,
        `factor_correlation`. A text adds `parameters` on its own scale, and any
        `residual_covariance`. Groups add a `group` dim, `factor_mean` and `factor_sd`. Ordinal
        items add `thresholds`. The Student t family adds `nu`, whose prior is Gamma(2, 0.1). See
        `extend` for the other groups of the tree.
    """
    model, seed = as_model(model, n_factors, pattern), as_seed(random_seed)
    as_priors(priors, required=True)
    if explore_rotations and not can_rotate(model, priors):
        raise ValueError(
            "explore_rotations needs a number of factors: a text or a pattern fixes the rotation, "
            "and so does a scale for each loading."
        )
    with progress.silenced(when=not progressbar):
        seen = observe(data, model)
        n_variables = len(seen.moments.pooled.names) * len(seen.moments.groups)
        check_sampling(n_variables, model.n_factors, draws, tune, chains, cores, target_accept)
        tree = sample_fitted(
            seen,
            reference_fit(seen, model, rotation, priors),
            priors=priors,
            random_seed=seed,
            progressbar=progressbar,
            draws=draws,
            tune=tune,
            chains=chains,
            cores=cores,
            target_accept=target_accept,
            explore_rotations=explore_rotations,
        )
        if not tree.attrs["mixed_well"]:
            warnings.warn(diagnose(tree).verdict, ConvergenceWarning, stacklevel=2)
        return add_small_groups(tree)


def sample_fitted(
    seen: Observations,
    reference: Fit,
    *,
    priors: Priors = DEFAULT_PRIORS,
    random_seed: Seed = 0,
    progressbar: bool = True,
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    target_accept: float | None = None,
    explore_rotations: bool = False,
) -> xr.DataTree:
    """`sample` from the model's maximum-likelihood fit, without the warning or optional groups."""
    n_variables = len(reference.names) * len(seen.moments.groups)
    check_sampling(n_variables, reference.n_factors, draws, tune, chains, cores, target_accept)
    settings = Settings(int(draws), int(tune), int(chains), cores, bool(progressbar), target_accept)
    seed = as_seed(random_seed)
    rng = np.random.default_rng(seed)
    if reference.ordinal:
        if explore_rotations:
            raise not_offered("explore_rotations", reference.ordinal, "Leave it out")
        recorded = {"random_seed": _recorded(seed)}
        return _checked(sample_ordinal(seen, reference, priors, settings, rng, recorded))
    target = find_target(reference, priors)
    sampler = nuts.explore_rotations if explore_rotations else nuts.sample_posterior
    run, modes = sample_modes(sampler, target, settings, rng)
    is_sound = run.mixing.ok and (modes is None or modes.ok(run.stats["mode"]))
    attrs = {
        "sampler": "NUTS (nutpie)",
        "sampler_plan": str(run.plan),
        "sampler_runs": run.n_runs,
        "tuning_steps": settings.tune,
        "mixed_well": int(is_sound),
        "n_modes": 1 if modes is None else len(modes.weights),
        "random_seed": _recorded(seed),
    }
    rotating = None if explore_rotations else rng
    tree = build_tree(seen, reference, target.problem, run.draws, run.stats, attrs, rotating)
    return _checked(with_modes(tree, modes))


def _checked(tree: xr.DataTree) -> xr.DataTree:
    """With `mixed_well` judged on every parameter, and not only on those that a sampler watches."""
    mixed_well = int(tree.attrs["mixed_well"] and mixing_of(Posterior.read(tree)).ok)
    tree.attrs["mixed_well"] = tree.posterior.attrs["mixed_well"] = mixed_well
    return tree


def laplace(
    data: Any,
    model: Any = None,
    *,
    priors: Priors = DEFAULT_PRIORS,
    rotation: str | Rotation | None = "varimax",
    draws: int = 2000,
    random_seed: Seed = 0,
    n_factors: int | None = None,
    pattern: Any = None,
) -> xr.DataTree:
    """Laplace's approximation to the posterior of `sample`, in the same layout, as one chain.

    It is Gaussian in the sampler's coordinates, with variances on the log scale.
    `attrs["pareto_k"]` is the tail index of its importance ratios, which are in `sample_stats`;
    above 0.7 it warns, as it does if the posterior has separate modes.
    """
    from arviz_stats.base import array_stats

    model, seed = as_model(model, n_factors, pattern), as_seed(random_seed)
    size, seen = as_integer(draws, "draws", LEAST_LAPLACE_DRAWS), observe(data, model)
    as_priors(priors, required=True)
    refuse_ordinal(seen.moments, "Laplace's approximation", "Use sample")
    n_values = len(seen.moments.pooled.names) * len(seen.moments.groups) * (model.n_factors + 2)
    limits.require(n_values, limits.DENSE_PARAMETERS, "parameters to invert", "Use sample.")
    limits.check_draws(COPIES * size * n_values, "Lower draws.")
    reference, rng = reference_fit(seen, model, rotation, priors), np.random.default_rng(seed)
    target = find_target(reference, priors)
    density = target.density(careful=False, whiten=True, transition=ALWAYS_LOG)
    with one_blas_thread(), progress.task("Laplace's approximation", "draws", total=size):
        z, ratios = laplace_draws(density.compiled, size, rng)
    # psislw takes log-likelihoods, whose negatives are the log ratios.
    pareto_k = float(array_stats.psislw(-ratios)[1])
    if (n_modes := len(separate(target))) > 1:
        warnings.warn(
            f"The Laplace approximation is unreliable here: it covers one of {n_modes} separate "
            "modes. Use sample.",
            ConvergenceWarning,
            stacklevel=2,
        )
    elif not pareto_k <= RELIABLE_PARETO_K:
        warnings.warn(
            f"The Laplace approximation is unreliable here (Pareto k = {pareto_k:.2f}, above "
            f"{RELIABLE_PARETO_K}): the posterior is not near Gaussian. Use sample.",
            ConvergenceWarning,
            stacklevel=2,
        )
    chain, stats = density.read(density.compiled.outputs(z[None])), {"log_ratio": ratios[None]}
    attrs = {"sampler": "Laplace", "pareto_k": pareto_k, "random_seed": _recorded(seed)}
    attrs["n_modes"] = n_modes
    return add_small_groups(build_tree(seen, reference, target.problem, chain, stats, attrs, rng))


def check_sampling(
    p: int,
    k: int,
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    target_accept: float | None = None,
) -> None:
    """Refuse bad options, and a run that would not fit in memory, before any work is done."""
    per_chain = COPIES * as_integer(draws, "draws", 1) + 2 * as_integer(tune, "tune", 0)
    n_values = as_integer(chains, "chains", 1) * per_chain * p * (k + 2)
    limits.check_draws(n_values, "Lower draws or chains.")
    if cores is not None:
        as_integer(cores, "cores", 1)
    if target_accept is not None:
        as_probability(target_accept, "target_accept")


def find_target(reference: Fit, priors: Priors) -> Any:
    """The posterior of a maximum-likelihood fit's model and data, with its modes."""
    if reference.model.is_student:
        return StudentTarget.of(reference, priors)
    problem = pose(reference.data, reference.model, priors)
    if problem.can_rotate:
        return ExploratoryTarget.near(problem, known_points(reference))
    if not problem.table.n_parameters:
        raise ValueError("The model fixes every parameter, so there is nothing to sample.")
    modes = reference.family.search(
        reference.data, reference.model, problem.for_center(), None, np.random.default_rng(0)
    )
    return ConstrainedTarget.near(problem, modes, known_thetas(reference, problem))


def reference_fit(
    seen: Observations, model: FactorModel, rotation: str | Rotation | None, priors: Priors
) -> Fit:
    """With the default seed of `fit`, so that order and signs match it for any chains.

    It is by maximum likelihood, unless the priors have a part in orienting the factors.
    """
    is_oriented = not (model.is_text or priors.of_loadings.rotation_invariant)
    return fit_model(seen.moments, model, priors=priors if is_oriented else None, rotation=rotation)


def _recorded(seed: int) -> int | str:
    """netCDF holds no integer past 64 bits."""
    return seed if seed < 2**63 else str(seed)
