"""A posterior's separate modes: where to look for them, and how a tree records them."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.model.sampler.mixing import Modes
from fa_pymc.model.sampler.targets import RIVAL
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling.bridge import Estimate
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.layout import DRAWS, by_name, dataset
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import model_point, values_of

# The likelihood's best optima are followed however low they are: a higher one may rest on a
# uniqueness near zero, which the prior rules out.
N_BEST_OPTIMA = 4


def known_points(fit: Fit) -> list[Point]:
    """An exploratory fit's optima and equivalent solutions, standardised."""
    points = [optimum.point for optimum in _optima(fit)] or [fit.points.take(0)]
    shared = fit.data.pooled.standardized
    for rival in fit.rivals.points[1:]:
        own = rival.scaling.stated.arrange(rival.values).take(0)
        in_units = Point(own.loadings, own.uniquenesses, own.intercepts)
        points.append(in_units.standardize(shared.center, shared.scale))
    return points


def known_thetas(fit: Fit, problem: Problem) -> list[Array]:
    """A fit's optima and equivalent solutions as θ of `problem`; none if there is just one."""
    optima, rivals = _optima(fit), fit.rivals.points[1:]
    if len(optima) <= 1 and not rivals:
        return []
    own = model_point(fit)
    solutions = [values_of(fit, optimum) for optimum in optima] or [own.values]
    solutions += [rival.values for rival in rivals]
    return [_as_theta(own, values, problem) for values in solutions]


def _optima(fit: Fit) -> list[Any]:
    if fit.search is None:
        return []
    optima = fit.search.optima
    reach = optima[0].objective + 2 * RIVAL / fit.data.pooled.n_obs
    return [one for i, one in enumerate(optima) if i < N_BEST_OPTIMA or one.objective <= reach]


def _as_theta(point: ModelPoint, values: Array, problem: Problem) -> Array:
    """A prior may free cells that the fit's table does not list. They start at zero."""
    by_cell = dict(zip(zip(*point.scaling.stated.cells), values))
    wanted = [by_cell.get(cell, 0.0) for cell in zip(*problem.scaling.stated.cells)]
    return problem.scaling.theta_of(np.array(wanted))


def with_modes(tree: xr.DataTree, modes: Modes | None) -> xr.DataTree:
    """The tree, whose `constant_data` now has the weights of the `modes`, if there are several."""
    if modes is not None:
        recorded = {
            "mode_weight": (("mode",), modes.weights),
            "mode_weight_error": (("mode",), modes.errors),
            "log_mass": ((), np.array(modes.log_mass.value)),
            "log_mass_error": ((), np.array(modes.log_mass.error)),
        }
        tree["constant_data"] = tree.constant_data.to_dataset().assign(dataset(recorded))
    return tree


def recorded_modes(tree: xr.DataTree) -> Modes | None:
    constants = tree.constant_data
    if "mode_weight" not in constants:
        return None
    return Modes(
        weights=constants["mode_weight"].to_numpy(),
        errors=constants["mode_weight_error"].to_numpy(),
        log_mass=Estimate(float(constants["log_mass"]), float(constants["log_mass_error"])),
    )


def mode_labels(tree: xr.DataTree) -> Array | None:
    """Each draw's mode (chain, draw), for a posterior that has several."""
    if "sample_stats" not in tree.children or "mode" not in tree.sample_stats.data_vars:
        return None
    return by_name(tree.sample_stats["mode"], DRAWS, {dim: tree.posterior[dim] for dim in DRAWS})


def draws_by_mode(labels: Array | None) -> list[Array]:
    """The numbers of each mode's draws, with the chains end to end; none if there is one mode."""
    return [] if labels is None else [np.flatnonzero(labels == mode) for mode in np.unique(labels)]


def mode_table(tree: xr.DataTree) -> pd.DataFrame:
    """Each mode's `weight`, that weight's `error`, and its `share` of the draws."""
    modes, labels = recorded_modes(tree), mode_labels(tree)
    if modes is not None and labels is not None:
        columns = {"weight": modes.weights, "error": modes.errors, "share": modes.shares(labels)}
    elif (n_modes := tree.posterior.attrs.get("n_modes", 1)) > 1:
        columns = dict.fromkeys(["weight", "error", "share"], np.full(n_modes, np.nan))
    else:
        columns = {"weight": np.ones(1), "error": np.zeros(1), "share": np.ones(1)}
    return pd.DataFrame(columns).rename_axis("mode")


def judge_modes(tree: xr.DataTree) -> tuple[bool, str]:
    """Whether the draws have every known mode in its true share; and what to say, if anything."""
    n_modes = tree.posterior.attrs.get("n_modes", 1)
    if n_modes == 1:
        return True, ""
    found = f"The posterior has {n_modes} separate modes"
    modes, labels = recorded_modes(tree), mode_labels(tree)
    if modes is None and "thresholds" in tree.posterior:
        return False, (
            "The posterior has separate modes, and the sampler for ordinal items cannot weigh "
            "them, so these draws cover only some. Try another number of factors."
        )
    if modes is None or labels is None:
        return False, f"{found}, and these draws do not weigh them: use all that sample returns."
    found += f", with weights of {display.listing(map(display.percent, modes.weights))}."
    if not modes.are_weighed(labels.size):
        error = display.percent(float(modes.errors.max()))
        return False, f"{found} Those are unreliable, with errors of up to {error}: raise draws."
    if not modes.are_represented(labels):
        shares = display.listing(map(display.percent, modes.shares(labels)))
        return False, f"{found} But they have {shares} of these draws, which misstates it."
    return True, (
        f"{found} A mean over all the draws may lie in none of them; sample_stats['mode'] says "
        "which each draw is in."
    )
