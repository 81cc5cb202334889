"""Laplace's approximation: to the posterior of `sample`, or to that of a user's PyMC model."""

from typing import Any

import numpy as np
import xarray as xr

from fa_pymc import display, progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.families.choose import family_of
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.model.sampler.modes import separate
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.sampling.density import Parameterization
from fa_pymc.sampling.peak import gaussian_at_peak
from fa_pymc.sampling.transforms import ALWAYS_LOG
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.workflow.bayes.extend import add_small_groups
from fa_pymc.workflow.bayes.sample import COPIES, known_solutions, recorded_seed, reference_fit
from fa_pymc.workflow.draws.tree import posterior_tree
from fa_pymc.workflow.fitting.fit import ConvergenceWarning
from fa_pymc.workflow.inputs import Seed, as_priors, as_seed
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import as_model

RELIABLE_PARETO_K = 0.7
LEAST_DRAWS = 100  # for a Pareto k
EXACT = 1e-3  # log importance ratios that differ by less have no tail but their rounding
MOST_IMPOSSIBLE = 0.01  # the share of draws with no density; Pareto k sees only the other tail


@progress.shown("Approximating the posterior")
def laplace(
    data: Any,
    model: Any = None,
    *,
    priors: Priors = DEFAULT_PRIORS,
    rotation: str | Rotation | None = "varimax",
    draws: int = 2000,
    random_seed: Seed = 0,
    cluster: Any = None,
    n_factors: int | None = None,
    pattern: Any = None,
    **search: Any,
) -> xr.DataTree:
    """Laplace's approximation to the posterior of `sample`, or of a PyMC model, as one chain.

    It is Gaussian in the sampler's coordinates, with variances on the log scale.
    `attrs["pareto_k"]` is the tail index of its importance ratios, which are in `sample_stats`;
    above 0.7 it warns, as it does if the posterior has separate modes.

    Parameters
    ----------
    data : table, Moments or pm.Model
        Data give a tree in the layout of `sample`, whose arguments these are. A PyMC model gives
        its own free variables and Deterministics, about the mode of `find_map`. A mode that is
        flat is refused, and one at a bound brings a warning.
    **search
        For a PyMC model, the options of `find_map`, such as `initvals` and `compile_kwargs`.
    """
    size, seed = as_integer(draws, "draws", LEAST_DRAWS), as_seed(random_seed)
    if _is_pymc_model(data):
        given = {"model": model, "cluster": cluster, "n_factors": n_factors, "pattern": pattern}
        given["priors"] = None if priors is DEFAULT_PRIORS else priors
        given["rotation"] = None if rotation == "varimax" else rotation
        if unused := [name for name, value in given.items() if value is not None]:
            raise ValueError(
                f"A PyMC model is taken as it is: leave out {display.listing(unused)}."
            )
        return _of_pymc_model(data, size, seed, search)
    if search:
        raise TypeError(f"laplace of data takes no argument {display.listing(search)}.")

    check_design(Feature.POSTERIOR, clusters=cluster)
    model = as_model(model, n_factors, pattern)
    seen = observe(data, model, gaussian_for=Feature.LAPLACE)
    as_priors(priors, required=True)
    family = family_of(seen.moments, model)
    family.require(Feature.LAPLACE)
    n_values = len(seen.moments.pooled.names) * len(seen.moments.groups) * (model.n_factors + 2)
    limits.check_parameters(n_values, "parameters to invert", "Use sample.")
    limits.check_draws(COPIES * size * n_values, "Lower draws.")
    reference, rng = reference_fit(seen, model, rotation, priors), np.random.default_rng(seed)
    problem = family.sampler.pose(reference.data, reference.model, priors)
    target = family.sampler.target(problem, known_solutions(seen.moments, reference))
    density = target.density(Parameterization(transition=ALWAYS_LOG))
    with one_blas_thread(), progress.task("Laplace's approximation", "draws", total=size):
        z, ratios = gaussian_at_peak(density.compiled.log_density, density.size).draw(size, rng)
    attrs = _attrs_with_warning(ratios, len(separate(target)), seed, instead="sample")
    theta, stats = density.thetas(z[None]), {"log_ratio": ratios[None]}
    tree = posterior_tree(seen, reference, problem, theta, stats, attrs, rng)
    return add_small_groups(tree, seen.moments)


def _is_pymc_model(given: Any) -> bool:
    """Without loading PyMC, which data do not need."""
    return hasattr(type(given), "logp_dlogp_function")


def _of_pymc_model(model: Any, size: int, seed: int, search: dict[str, Any]) -> xr.DataTree:
    from arviz import from_dict
    from pymc.backends import arviz as converter

    from fa_pymc.model.modes.approximation import approximate
    from fa_pymc.model.modes.find_map import find_map

    mode = find_map(model, random_seed=seed, **search)
    n_values = sum(values.size for values in mode.point.values())
    limits.check_draws(2 * size * n_values, "Lower draws, or record fewer Deterministics.")
    with one_blas_thread(), np.errstate(all="ignore"):
        draws, ratios, n_modes = approximate(mode, size, np.random.default_rng(seed))
    attrs = _attrs_with_warning(ratios, n_modes, seed, "pm.sample", at_bound=mode.at_bound)
    groups = {
        "posterior": {name: values[None] for name, values in draws.items()},
        "sample_stats": {"log_ratio": ratios[None]},
        "observed_data": converter.find_observations(model),
        "constant_data": converter.find_constants(model),
    }
    coords, dims = converter.coords_and_dims_for_inferencedata(model)
    tree = from_dict(
        {name: group for name, group in groups.items() if group},
        sample_dims=["chain", "draw"],
        coords=coords,
        dims=dims,
    )
    tree.attrs |= attrs
    tree["posterior"].attrs |= attrs
    return tree


def _attrs_with_warning(
    log_ratios: Array,
    n_modes: int,
    seed: int,
    instead: str,
    at_bound: tuple[str, ...] = (),
) -> dict[str, Any]:
    """The attrs of an approximation's tree, after one warning if it is unreliable."""
    from arviz_stats.base import array_stats

    # psislw takes log-likelihoods, whose negatives are the log ratios.
    is_exact = np.max(log_ratios) - np.median(log_ratios) < EXACT
    pareto_k = 0.0 if is_exact else float(array_stats.psislw(-log_ratios)[1])
    reasons = []
    if n_modes > 1:
        reasons.append(f"it covers one of {n_modes} separate modes")
    if at_bound:
        reasons.append(f"the mode has {display.listing(at_bound)} at a bound")
    if (impossible := np.isneginf(log_ratios).mean()) > MOST_IMPOSSIBLE:
        reasons.append(f"{impossible:.0%} of its draws lie where the posterior has no density")
    if not pareto_k <= RELIABLE_PARETO_K:
        figure = f"Pareto k = {pareto_k:.2f}, above {RELIABLE_PARETO_K}"
        reasons.append(f"the posterior is not near Gaussian ({figure})")
    if reasons:
        message = f"The Laplace approximation is unreliable here: {'; '.join(reasons)}."
        display.warn(f"{message} Use {instead}.", ConvergenceWarning)
    attrs = {"sampler": "Laplace", "pareto_k": pareto_k, "random_seed": recorded_seed(seed)}
    return attrs | {"n_modes": n_modes}
