"""What follows from a posterior row by row: likelihoods, predictions and factor scores."""

from typing import Any

import numpy as np
import xarray as xr

from fa_pymc.core.gaussian.rows import row_terms
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer, batches
from fa_pymc.display import listing
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.workflow.bayes.posterior import (
    DRAWS,
    MATRIX,
    Posterior,
    dataset,
    merge_chains,
    row_labels,
)
from fa_pymc.workflow.inputs import Seed, as_rng, rows_for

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
    coords = dict(tree.posterior.coords)
    if read.rows is not None:
        coords["row"] = tree.observed_data["row"]
    thinned = coords | {"draw": coords["draw"].to_numpy()[kept]}

    def predictive(points: Point) -> xr.Dataset:
        n = len(read.require_rows("A predictive draw"))
        limits.check_draws(points.mean.size * n, "Lower draws.")
        points, rows = points.rescaled(read.scale, read.center), np.empty((chains * count, n, p))
        for some in batches(len(rows), n * p):
            rows[some] = points.take(some).simulate(n, rng)
        variable = (*DRAWS, "row", "indicator"), rows.reshape(chains, count, n, p)
        return dataset({"y": variable}, **thinned)

    p = len(read.names)
    for group in groups or GROUPS:
        if group == "log_likelihood":
            tree[group] = dataset({"y": ((*DRAWS, "row"), _log_likelihood(read))}, **coords)
        elif group == "log_prior":
            tree[group] = dataset(_log_prior(read), **coords)
        elif group == "posterior_predictive":
            tree[group] = predictive(
                read.draws.take(np.add.outer(np.arange(chains) * length, kept).ravel())
            )
        else:
            points = _prior_draws(read, chains * count, rng)
            tree[group] = predictive(points)
            raw = points.rescaled(read.scale, read.center)
            prior = {
                name: (
                    (*DRAWS, *MATRIX[: part.ndim - 1]),
                    part.reshape(chains, count, *part.shape[1:]),
                )
                for name, part in raw._asdict().items()
            }
            tree["prior"] = dataset(prior, **thinned)
    return tree


def add_small_groups(tree: xr.DataTree) -> xr.DataTree:
    groups, sizes = ["log_prior"], tree.posterior.sizes
    if "observed_data" in tree.children:
        n, p = tree.observed_data["y"].shape
        if n * sizes["chain"] * sizes["draw"] <= SMALL_LIKELIHOOD:
            groups.append("log_likelihood")
        if n * p * PREDICTIVE_DRAWS <= SMALL_PREDICTIVE:
            groups += ["posterior_predictive", "prior_predictive"]
    seed = np.random.default_rng([int(tree.attrs["random_seed"]), 1])
    return extend(tree, *groups, draws=max(PREDICTIVE_DRAWS // sizes["chain"], 1), random_seed=seed)


def factor_scores(
    posterior: xr.DataTree, rows: Any = None, *, random_seed: Seed = 0
) -> xr.DataArray:
    """One draw of each row's factors for each posterior draw, in the aligned orientation.

    `rows` defaults to the rows that were sampled. New ones are matched by column name and may
    have missing cells. The result has dims (chain, draw, row, factor).
    """
    read, rng, group = Posterior.read(posterior), as_rng(random_seed), posterior.posterior
    if rows is None:
        values, labels = read.require_rows("Scoring"), posterior.observed_data["row"]
    elif not group.attrs["has_mean"]:
        raise ValueError("Factor scores need the means: pass mean= to Moments.from_covariance.")
    else:
        values, index = rows_for(rows, read.names)
        values, labels = (values - read.center) / read.scale, row_labels(index)
    s, _, k = read.draws.loadings.shape
    limits.check_draws(s * len(values) * k, "Score fewer rows, or select fewer draws.")
    # With Φ = CCᵀ, the loadings ΛC have uncorrelated factors, which C takes to the aligned ones.
    roots = np.broadcast_to(np.eye(k), (s, k, k))
    if "factor_correlation" in group:
        roots = np.linalg.cholesky(merge_chains(group["factor_correlation"].to_numpy()))
    loadings = merge_chains(group["loadings"].to_numpy()) / read.scale[:, None] @ roots
    scores = np.empty((s, len(values), k))
    for some, _, _, location, root in row_terms(values, read.draws._replace(loadings=loadings)):
        white = location + rng.standard_normal(location.shape)
        scores[some] = np.matvec(root, white) @ roots[some].mT
    coords = {dim: group[dim] for dim in DRAWS} | {"row": labels, "factor": factor_names(k)}
    return dataset({"scores": ((*DRAWS, "row", "factor"), read.by_chain(scores))}, **coords)[
        "scores"
    ]


def _log_likelihood(read: Posterior) -> Array:
    rows = read.require_rows("The pointwise log-likelihood, and so LOO,")
    limits.check_draws(len(read.draws.mean) * len(rows), "Select fewer draws with posterior.sel.")
    values, units = (
        np.empty((len(read.draws.mean), len(rows))),
        ~np.isnan(rows) @ np.log(read.scale),
    )
    for terms in row_terms(rows, read.draws):
        values[terms.positions] = terms.log_density - units
    return read.by_chain(values)


def _log_prior(read: Posterior) -> dict[str, Any]:
    """Densities in the data's units; the loadings have one joint term, as their scale is shared."""
    free = np.ones(read.draws.loadings.shape[1:], dtype=bool)
    if read.pattern is not None:
        free = read.pattern
    loadings = read.priors.of_loadings.log_density(read.draws.loadings[:, free])
    uniquenesses = read.priors.of_uniquenesses.log_density(read.draws.uniquenesses[..., None])
    mean = read.priors.of_means.log_density(read.draws.mean[..., None])
    logs, vector = np.log(read.scale), (*DRAWS, "indicator")
    return {
        "loadings": (DRAWS, read.by_chain(loadings - free.sum(axis=1) @ logs)),
        "uniquenesses": (vector, read.by_chain(uniquenesses - 2 * logs)),
        "mean": (vector, read.by_chain(mean - logs)),
    }


def _prior_draws(read: Posterior, size: int, rng: np.random.Generator) -> Point:
    (_, p, k), priors = read.draws.loadings.shape, read.priors
    loadings = priors.of_loadings.draw(rng, (size, p * k)).reshape(size, p, k)
    return Point(
        loadings * (1 if read.pattern is None else read.pattern),
        priors.of_uniquenesses.draw(rng, (size, p)),
        priors.of_means.draw(rng, (size, p)),
    )
