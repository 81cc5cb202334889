"""A posterior's separate modes: how a tree records them, and whether its draws weigh them."""

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.model.sampler.mixing import Modes
from fa_pymc.sampling.bridge import LogIntegral
from fa_pymc.workflow.posterior.layout import DRAWS, by_name, dataset


def mode_constants(modes: Modes) -> xr.Dataset:
    """What `constant_data` gains in a posterior with separate modes."""
    recorded = {
        "mode_weight": (("mode",), modes.weights),
        "mode_weight_error": (("mode",), modes.errors),
        "log_mass": ((), np.array(modes.log_mass.value)),
        "log_mass_error": ((), np.array(modes.log_mass.error)),
    }
    return dataset(recorded)


def recorded_modes(tree: xr.DataTree) -> Modes | None:
    constants = tree.constant_data
    if "mode_weight" not in constants:
        return None
    return Modes(
        weights=constants["mode_weight"].to_numpy(),
        errors=constants["mode_weight_error"].to_numpy(),
        log_mass=LogIntegral(float(constants["log_mass"]), float(constants["log_mass_error"])),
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
    if modes is None or labels is None:
        return False, (
            f"{found}, and their weights are not recorded with these draws. Use the whole result "
            "of the sampling."
        )
    found += f", with weights of {display.listing(map(display.percent, modes.weights))}."
    if not modes.are_weighed(labels.size):
        error = display.percent(float(modes.errors.max()))
        return False, (
            f"{found} The weights are unreliable, with standard errors of up to {error}. Raise "
            "the draws."
        )
    if not modes.are_represented(labels):
        shares = display.listing(map(display.percent, modes.shares(labels)))
        return False, (
            f"{found} But the modes have {shares} of these draws, so the draws misstate the "
            "posterior."
        )
    return True, f"{found} A mean over all the draws may lie in none of them."
