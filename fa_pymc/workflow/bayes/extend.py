"""ArviZ's further groups: the log-likelihood, the log prior and predictive draws."""

import numpy as np
import xarray as xr

from fa_pymc.core.gaussian.rows import row_terms
from fa_pymc.core.student.tails import NU_PRIOR, Distances, with_tails
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer, batches
from fa_pymc.display import listing
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.layout import DRAWS, dataset
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.prior_groups import log_prior, prior_draws
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.ordinal.posterior import OrdinalPosterior

GROUPS = ("log_likelihood", "log_prior", "posterior_predictive", "prior_predictive")
SMALL_LIKELIHOOD = 5e6  # values: 40 MB
SMALL_PREDICTIVE = 1e6
PREDICTIVE_DRAWS = 100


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
    draws : int, optional
        Predictive draws per chain, evenly spaced. By default, one for each posterior draw.
    """
    if unknown := set(groups) - set(GROUPS):
        raise ValueError(f"groups must be among {listing(GROUPS)}; got {listing(unknown)}.")
    read, rng, tree = Posterior.read(posterior), as_rng(random_seed), posterior.copy()
    chains, length = read.shape
    count = length if draws is None else min(as_integer(draws, "draws", 1), length)
    kept = np.arange(count) * length // count
    thinned = read.labels | {dim: tree.posterior[dim].to_numpy() for dim in DRAWS}
    thinned["draw"] = thinned["draw"][kept]
    for group in groups or _offered(read):
        if group == "log_likelihood":
            tree[group] = _as_group({"y": _log_likelihood(read)})
        elif group == "log_prior":
            tree[group] = _as_group(log_prior(read))
        elif group == "posterior_predictive":
            positions = np.add.outer(np.arange(chains) * length, kept).ravel()
            points = [own.take(positions) for own in read.points]
            if read.coding is not None:
                ordinal = OrdinalPosterior(read)
                tree[group] = ordinal.replicates(points[0], ordinal.cuts[positions], thinned, rng)
                continue
            nu = None if read.nu is None else read.nu[positions]
            replicates = _predictive(read, points, nu, thinned, rng)
            if read.row_offsets is not None:
                offsets = read.row_offsets[positions] * read.scale
                replicates["y"] += offsets.reshape(replicates["y"].shape)
            tree[group] = replicates
        elif read.coding is not None:
            tree["prior"], tree[group] = OrdinalPosterior(read).prior_groups(
                (chains, count), thinned, rng
            )
        else:
            variables, points = prior_draws(read, (chains, count), rng)
            nu = None if read.nu is None else NU_PRIOR.draw(rng, (chains * count,))
            if nu is not None:
                variables["nu"] = (DRAWS, nu.reshape(chains, count))
            tree[group] = _predictive(read, points, nu, thinned, rng)
            tree["prior"] = dataset(variables, **thinned)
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
    if read.coding is not None:
        return tuple(group for group in GROUPS if group != "log_prior")
    return ("log_likelihood", "posterior_predictive") if read.is_adopted else GROUPS


def _as_group(variables: dict[str, xr.DataArray]) -> xr.Dataset:
    return xr.Dataset(variables, attrs={"sample_dims": list(DRAWS)})


def _log_likelihood(read: Posterior) -> xr.DataArray:
    if read.coding is not None:
        return OrdinalPosterior(read).log_likelihood()
    rows = read.require_rows("The pointwise log-likelihood, and so LOO,")
    limits.check_draws(read.size * len(rows), "Select fewer draws with posterior.sel.")
    values = np.empty((read.size, len(rows)))
    for points, own in zip(read.points, _rows_by_group(read)):
        for terms in row_terms(rows[own], points, read.row_offsets):
            densities = terms.log_density
            if read.nu is not None:
                distances = Distances.of(terms.distance, rows[own])
                densities = densities + distances.log_ratio_to_normal(
                    read.nu[terms.positions, None]
                )
            values[terms.positions[0] : terms.positions[-1] + 1, own] = densities
    values -= ~np.isnan(rows) @ np.log(read.scale)  # back to the data's units
    return read.labelled(values, "row", row=read.tree.observed_data["row"].to_numpy())


def _predictive(
    read: Posterior,
    points: list[Point],
    nu: Array | None,
    labels: dict[str, Array],
    rng: np.random.Generator,
) -> xr.Dataset:
    """A replicate of every row for each draw in `points`, which has a batch for each group."""
    n, p = read.require_rows("A predictive draw").shape
    size = len(points[0].mean)
    limits.check_draws(size * n * p, "Lower draws.")
    rows = np.empty((size, n, p))
    for standardized, own in zip(points, _rows_by_group(read)):
        in_units, n_own = standardized.rescaled(read.scale, read.center), len(np.arange(n)[own])
        for some in batches(size, n * p):
            drawn = in_units.take(some).simulate(n_own, rng)
            if nu is not None:
                drawn = with_tails(drawn, in_units.mean[some], nu[some], rng)
            rows[some[0] : some[-1] + 1, own] = drawn
    variable = (*DRAWS, "row", "indicator"), rows.reshape(read.shape[0], -1, n, p)
    return dataset({"y": variable}, row=read.tree.observed_data["row"], **labels)


def _rows_by_group(read: Posterior) -> list[Array | slice]:
    if not read.group_dims:
        return [slice(None)]  # which is much quicker to index with
    return [np.flatnonzero(read.row_groups == group) for group in range(len(read.groups))]
