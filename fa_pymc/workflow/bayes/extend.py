"""ArviZ's further groups: the log-likelihood, the log prior and predictive draws."""

import numpy as np
import xarray as xr

from fa_pymc.display import listing
from fa_pymc.workflow.bayes.layout import DRAWS
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.prior_groups import log_prior, prior_as_posterior, prior_group
from fa_pymc.workflow.bayes.rows import pointwise_log_likelihood, replicates
from fa_pymc.workflow.inputs import Seed, as_rng

GROUPS = ("log_likelihood", "log_prior", "posterior_predictive", "prior_predictive")
SMALL_LIKELIHOOD = 5e6  # values: 40 MB
SMALL_PREDICTIVE = 1e6
PREDICTIVE_DRAWS = 100
NO_IMPUTATION = "New rows from the model, with the gaps of the data. To fill those, use fa.impute."


def extend(
    posterior: xr.DataTree, *groups: str, draws: int | None = None, random_seed: Seed = 0
) -> xr.DataTree:
    """A copy of a posterior with more of ArviZ's groups.

    `sample` adds by itself the log prior, the log-likelihood up to 5 million values, and 100
    predictive draws of each kind up to a million values.

    Parameters
    ----------
    *groups : str
        "log_likelihood" (per row, with missing cells integrated out), "log_prior",
        "posterior_predictive" or "prior_predictive" (which adds "prior" too). By default, all.
        Posterior predictive draws are new rows, with NaN where the data have it: see `impute`.
    draws : int, optional
        Predictive draws per chain, evenly spaced. By default, one for each posterior draw.
    """
    if unknown := set(groups) - set(GROUPS):
        raise ValueError(f"groups must be among {listing(GROUPS)}; got {listing(unknown)}.")
    read, rng, tree = Posterior.read(posterior), as_rng(random_seed), posterior.copy()
    thinned = read.thinned(draws)
    for group in groups or _offered(read):
        if group == "log_likelihood":
            tree[group] = _as_group({"y": pointwise_log_likelihood(read)})
        elif group == "log_prior":
            tree[group] = _as_group(log_prior(read))
        elif group == "posterior_predictive":
            tree[group] = _with_gaps_of_data(replicates(thinned, rng), read)
        else:
            prior = prior_as_posterior(read, thinned.tree.posterior["draw"].to_numpy(), rng)
            tree[group], tree["prior"] = replicates(prior, rng), prior_group(prior)
    return tree


def add_small_groups(tree: xr.DataTree) -> xr.DataTree:
    """With the groups that take little time and memory."""
    groups, sizes = ["log_prior"], tree.posterior.sizes
    if "observed_data" in tree.children:
        n, p = tree.observed_data["y"].shape
        if n * sizes["chain"] * sizes["draw"] <= SMALL_LIKELIHOOD:
            groups.append("log_likelihood")
        if n * p * PREDICTIVE_DRAWS <= SMALL_PREDICTIVE:
            groups += ["posterior_predictive", "prior_predictive"]
    offered = _offered(Posterior.read(tree))
    groups = [group for group in groups if group in offered]
    if not groups:
        return tree
    seed = np.random.default_rng([int(tree.attrs["random_seed"]), 1])
    return extend(tree, *groups, draws=max(PREDICTIVE_DRAWS // sizes["chain"], 1), random_seed=seed)


def _offered(read: Posterior) -> tuple[str, ...]:
    """Adopted draws come without their priors, and thresholds' priors have no closed form."""
    if read.is_adopted:
        return ("log_likelihood", "posterior_predictive")
    if read.coding is not None:
        return tuple(group for group in GROUPS if group != "log_prior")
    return GROUPS


def _as_group(variables: dict[str, xr.DataArray]) -> xr.Dataset:
    return xr.Dataset(variables, attrs={"sample_dims": list(DRAWS)})


def _with_gaps_of_data(group: xr.Dataset, read: Posterior) -> xr.Dataset:
    """A replicate knows nothing of its row's other cells, so in a gap it would be a false guess."""
    assert read.rows is not None
    group["y"].to_numpy()[..., np.isnan(read.rows)] = np.nan
    return group.assign_attrs(note=NO_IMPUTATION)
