"""ArviZ's further groups: the log-likelihood, the log prior and predictive draws."""

import numpy as np
import xarray as xr

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.display import listing
from fa_pymc.families.sampler import LOG_PRIOR
from fa_pymc.gaussian.rows import log_likelihood_parts
from fa_pymc.inference.covariates import covariate_log_likelihoods
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.workflow.bayes.rows import pointwise_log_likelihood, replicates
from fa_pymc.workflow.draws.standardized import is_cheap_to_standardize, with_standardized
from fa_pymc.workflow.draws.tree import has_prior_draws, prior_as_posterior, prior_group
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.posterior.layout import draws_group
from fa_pymc.workflow.posterior.reader import Posterior

GROUPS = ("standardized", "log_likelihood", "log_prior", "posterior_predictive", "prior_predictive")
SMALL_LIKELIHOOD = 5e6  # values: 40 MB
SMALL_PREDICTIVE = 1e6
PREDICTIVE_DRAWS = 100
NO_IMPUTATION = (
    "New observations from the model, with the data's missing values. To fill those in, use "
    "fa.impute."
)


@progress.shown("Extending the draws")
def extend(
    posterior: xr.DataTree, *groups: str, draws: int | None = None, random_seed: Seed = 0
) -> xr.DataTree:
    """A copy of a posterior with more of ArviZ's groups.

    `sample` adds by itself the log prior, the log-likelihood up to 5 million values, 100
    predictive draws of each kind up to a million values, and `standardized` up to 10 million.

    Parameters
    ----------
    *groups : str
        "log_likelihood" (per observation, with missing values integrated out), "log_prior",
        "posterior_predictive" or "prior_predictive" (which adds "prior" too). By default, all.
        Posterior predictive draws are new observations, with NaN where the data have it: see
        `impute`.
        "standardized" adds that variable and `r_squared` to the posterior group.
    draws : int, optional
        Predictive draws per chain, evenly spaced. By default, one for each posterior draw.
    """
    if unknown := set(groups) - set(GROUPS):
        raise ValueError(f"groups must be among {listing(GROUPS)}; got {listing(unknown)}.")
    read, rng, tree = Posterior.read(posterior), as_rng(random_seed), posterior.copy()
    thinned = read.thinned(draws)
    for group in groups or _offered(read):
        if group == "standardized":
            tree["posterior"] = with_standardized(read)
        elif group == "log_likelihood":
            tree[group] = draws_group({"y": pointwise_log_likelihood(read)})
        elif group == "log_prior":
            tree[group] = draws_group(_log_prior(read))
        elif group == "posterior_predictive":
            # A replicate knows nothing of its row's other values, so in a gap it would mislead.
            new = replicates(thinned, rng)
            if (gaps := np.isnan(np.asarray(read.rows))).any():
                new["y"].to_numpy()[..., gaps] = np.nan
            tree[group] = new.assign_attrs(note=NO_IMPUTATION)
        else:
            prior = prior_as_posterior(read, thinned.tree.posterior["draw"].to_numpy(), rng)
            tree[group], tree["prior"] = replicates(prior, rng), prior_group(prior)
    return tree


def add_small_groups(tree: xr.DataTree, data: GroupedMoments) -> xr.DataTree:
    """Add the groups that take little time and memory. `data` are those that were sampled."""
    groups, sizes = ["log_prior"], tree.posterior.sizes
    read = Posterior.read(tree)
    if is_cheap_to_standardize(read):
        groups.append("standardized")
    if "observed_data" in tree.children:
        n, p = tree.observed_data["y"].shape
        if n * sizes["chain"] * sizes["draw"] <= SMALL_LIKELIHOOD:
            groups.append("log_likelihood")
        if n * p * PREDICTIVE_DRAWS <= SMALL_PREDICTIVE:
            groups += ["posterior_predictive", "prior_predictive"]
    else:
        tree = tree.assign(log_likelihood=xr.DataTree(_log_likelihood_of_moments(read, data)))
    groups = [group for group in groups if group in _offered(read)]
    if not groups:
        return tree
    seed = np.random.default_rng([int(tree.attrs["random_seed"]), 1])
    return extend(tree, *groups, draws=max(PREDICTIVE_DRAWS // sizes["chain"], 1), random_seed=seed)


def _log_likelihood_of_moments(read: Posterior, data: GroupedMoments) -> xr.Dataset:
    """Two terms, whose sum is that of the observations' log-likelihoods.

    `az.psense` adds them up. `az.loo` refuses two, where it would take one for an observation.
    """
    parts = map(log_likelihood_parts, data.stacks, read.points)
    of_covariance, of_mean = np.sum(list(parts), axis=0)
    of_covariance += np.sum(data.log_jacobians - covariate_log_likelihoods(data, read.covariates))
    terms = {"sample_covariance": of_covariance, "sample_mean": of_mean}
    return draws_group({name: read.labelled(term) for name, term in terms.items()})


def _offered(read: Posterior) -> tuple[str, ...]:
    """The groups that can be added. Adopted draws come without their priors."""
    lacking = {
        "log_prior": read.is_adopted
        or (read.family.sampler.records_log_prior and not _recorded_log_prior(read)),
        "prior_predictive": read.is_adopted or not has_prior_draws(read),
    }
    return tuple(group for group in GROUPS if not lacking.get(group))


def _recorded_log_prior(read: Posterior) -> dict[str, xr.DataArray]:
    return {
        str(name).removeprefix(LOG_PRIOR): term
        for name, term in read.tree.get("sample_stats", {}).items()
        if str(name).startswith(LOG_PRIOR)
    }


def _log_prior(read: Posterior) -> dict[str, xr.DataArray]:
    if read.family.sampler.records_log_prior:
        if recorded := _recorded_log_prior(read):
            return recorded
        raise ValueError(
            "This model's log_prior is recorded while it is sampled, and these sample_stats lack "
            "it. Sample again."
        )
    if read.table is None:
        terms = _prior_of_points(read)
    else:  # a joint term for each kind of parameter, standardised, and less LKJ's constant
        terms = TablePrior.of(read.scaling.working, read.priors).log_terms(read.theta)
    for name, prior in read.distribution.own_priors(read.model, read.priors).items():
        terms[name] = prior.log_density(read.own[name][:, None])
    return {
        name: read.labelled(term, "indicator") if term.ndim == 2 else read.labelled(term)
        for name, term in terms.items()
    }


def _prior_of_points(read: Posterior) -> dict[str, Array]:
    """Densities in the data's units; the loadings have one joint term, as their scale is shared."""
    priors, draws, free, log_scale = read.priors, read.draws, read.pattern, np.log(read.scale)
    loadings = priors.of_loadings.take(np.flatnonzero(free)).log_density(draws.loadings[:, free])
    return {
        "loadings": loadings - free.sum(axis=1) @ log_scale,
        "uniquenesses": priors.of_uniquenesses.log_densities(draws.uniquenesses) - 2 * log_scale,
        "mean": priors.of_means.log_density(draws.mean[..., None]) - log_scale,
    }
