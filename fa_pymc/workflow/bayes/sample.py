"""The posterior, by NUTS or by Laplace's approximation."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits

from fa_pymc.core.gaussian.likelihood import log_density
from fa_pymc.core.problem import Problem
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.core.sampling.laplace import laplace_draws
from fa_pymc.core.solvers.quasi_newton import climb, starting_point
from fa_pymc.core.solvers.search import Search, tally, usual_start
from fa_pymc.core.solvers.solve import solve
from fa_pymc.data import limits
from fa_pymc.data.arrays import as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments, as_moments
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.bayes.diagnose import diagnose
from fa_pymc.workflow.bayes.extend import add_small_groups
from fa_pymc.workflow.bayes.posterior import build_tree
from fa_pymc.workflow.fitting.fit import ConvergenceWarning, make_fit, rotation_for
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import (
    N_CHAINS,
    N_DRAWS,
    N_TUNE,
    Seed,
    as_priors,
    as_seed,
    make_problem,
    raw_rows,
)

RELIABLE_PARETO_K = 0.7
RIVAL = 8  # a mode within this much log density of the best gets chains of its own


@dataclass(frozen=True, eq=False)
class Setup:
    """A checked problem, its maximum-likelihood fit and its posterior modes, best first."""

    problem: Problem
    reference: Fit
    modes: list[Point]
    seed: int
    rng: np.random.Generator


def sample(
    data: Any,
    n_factors: int,
    *,
    priors: Priors = DEFAULT_PRIORS,
    rotation: str | Rotation | None = "varimax",
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
    random_seed: Seed = 0,
    progressbar: bool = True,
    pattern: Any = None,
) -> xr.DataTree:
    """Draw from the posterior of the unconstrained, rotation-invariant model with NUTS.

    Chains that diverge or crawl are run again more carefully. If that fails too, one
    `ConvergenceWarning` gives the likely cause. Other arguments are those of `fit` and `pm.sample`.

    Returns
    -------
    DataTree
        `posterior` has `loadings` (aligned to `rotation`, in the order and signs of `fit`),
        `loadings_raw` (over all rotations), `uniquenesses`, `communalities`, `mean` and, for an
        oblique rotation, `factor_correlation`. See `extend` for the other groups.
    """
    moments = as_moments(data)
    problem = make_problem(moments, n_factors, as_priors(priors, required=True), pattern=pattern)
    options: dict[str, Any] = {"draws": draws, "tune": tune, "chains": chains, "cores": cores}
    tree = run_nuts(moments, problem, raw_rows(data), rotation, random_seed, progressbar, **options)
    if not tree.attrs["mixed_well"]:
        warnings.warn(diagnose(tree).verdict, ConvergenceWarning, stacklevel=2)
    return add_small_groups(tree)


def run_nuts(
    moments: Moments,
    problem: Problem,
    rows: pd.DataFrame | None,
    rotation: str | Rotation | None,
    random_seed: Seed,
    progressbar: bool,
    draws: int,
    tune: int,
    chains: int,
    cores: int | None,
) -> xr.DataTree:
    """`sample` for a checked problem, without its warning and its optional groups."""
    p, k = problem.free.shape
    check_sampling(p, k, draws, tune, chains, cores)
    setup = prepare(moments, problem, rotation, random_seed)
    from fa_pymc.model.sampler.nuts import Settings, sample_posterior

    settings = Settings(int(draws), int(tune), int(chains), cores, bool(progressbar))
    run = sample_posterior(problem, setup.modes, settings, setup.rng)
    attrs = {
        "sampler": "NUTS (nutpie)",
        "sampler_plan": str(run.plan),
        "sampler_runs": run.n_runs,
        "tuning_steps": tune,
        "mixed_well": int(run.mixing.ok),
    }
    return _tree(setup, run.draws, run.stats, rows, attrs)


def check_sampling(
    p: int,
    k: int,
    draws: int = N_DRAWS,
    tune: int = N_TUNE,
    chains: int = N_CHAINS,
    cores: int | None = None,
) -> None:
    # Each kept draw is held about six times over while it is mapped, rotated and aligned.
    copies = 6 * as_integer(draws, "draws", 1) + 2 * as_integer(tune, "tune", 0)
    limits.check_draws(
        as_integer(chains, "chains", 1) * copies * p * (k + 2), "Lower draws or chains."
    )
    if cores is not None:
        as_integer(cores, "cores", 1)


def laplace(
    data: Any,
    n_factors: int,
    *,
    priors: Priors = DEFAULT_PRIORS,
    rotation: str | Rotation | None = "varimax",
    draws: int = 2000,
    random_seed: Seed = 0,
) -> xr.DataTree:
    """Laplace's approximation to the posterior of `sample`, in the same layout, as one chain.

    It takes the exact curvature, in coordinates without the rotation. `attrs["pareto_k"]` is the
    tail index of its importance ratios, which are in `sample_stats`; above 0.7 it warns.
    """
    from arviz_stats.base import array_stats

    moments, size = as_moments(data), as_integer(draws, "draws", 100)
    problem = make_problem(moments, n_factors, as_priors(priors, required=True))
    n_parameters = problem.free.size + 2 * len(moments.names)
    limits.require(n_parameters, limits.DENSE_PARAMETERS, "parameters to invert", "Use sample.")
    limits.check_draws(6 * size * n_parameters, "Lower draws.")
    setup = prepare(moments, problem, rotation, random_seed)
    with threadpool_limits(1):
        points, ratios = laplace_draws(problem, setup.modes[0], size, setup.rng)
    # psislw takes log-likelihoods, whose negatives are the log ratios.
    pareto_k = float(array_stats.psislw(-ratios)[1])
    if not pareto_k <= RELIABLE_PARETO_K:
        warnings.warn(
            f"The Laplace approximation is unreliable here (Pareto k = {pareto_k:.2f}, above "
            f"{RELIABLE_PARETO_K}): the posterior is not near Gaussian. Use sample.",
            ConvergenceWarning,
            stacklevel=2,
        )
    chain, stats = points.as_batch(), {"log_ratio": ratios[None]}
    attrs = {"sampler": "Laplace", "pareto_k": pareto_k}
    return add_small_groups(_tree(setup, chain, stats, raw_rows(data), attrs))


def prepare(
    moments: Moments, problem: Problem, rotation: str | Rotation | None, random_seed: Seed
) -> Setup:
    model = FactorModel(problem.n_factors)
    turn, seed = rotation_for(model, moments.names, rotation), as_seed(random_seed)
    likelihood = replace(problem, priors=None)
    # The default seed of `fit`, so that order and signs match it whatever seed the chains have.
    found = solve(likelihood, None, np.random.default_rng(0))
    reference = make_fit(GroupedMoments.single(moments), model, likelihood, found, turn)
    return Setup(problem, reference, find_modes(problem, found), seed, np.random.default_rng(seed))


def find_modes(problem: Problem, likelihood: Search) -> list[Point]:
    """Posterior modes, climbed from the usual start and from the likelihood's best optima."""
    held = problem.for_mode()
    starts = [starting_point(held, usual_start(held))]
    for optimum in likelihood.optima[:4]:
        point = optimum.point
        starts.append(point._replace(uniquenesses=point.uniquenesses + 0.05 / point.precisions()))
    with threadpool_limits(1):
        modes = tally([climb(held, partial(log_density, held), s, 1e-6) for s in starts]).optima
    reach = modes[0].objective + 2 * RIVAL / problem.data.n_obs
    return [mode.point for mode in modes if mode.objective <= reach]


def _tree(
    setup: Setup, draws: Point, stats: Any, rows: pd.DataFrame | None, attrs: dict[str, Any]
) -> xr.DataTree:
    assert setup.problem.priors is not None
    # netCDF holds no integer past 64 bits.
    attrs = attrs | {"random_seed": setup.seed if setup.seed < 2**63 else str(setup.seed)}
    return build_tree(setup.reference, setup.problem.priors, draws, stats, rows, setup.rng, attrs)
