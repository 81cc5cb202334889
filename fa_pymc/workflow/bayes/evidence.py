"""The marginal likelihood of a model, from its posterior's draws."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display, progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.families.refusals import Feature
from fa_pymc.identification.equivalents import Status
from fa_pymc.inference.covariates import covariate_log_likelihoods
from fa_pymc.model.sampler.modes import Target, separate
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.optimize.problem import Problem
from fa_pymc.rotation.orientation import consensus
from fa_pymc.sampling.bridge import LogIntegral
from fa_pymc.sampling.prior_mass import (
    SCALINGS,
    Changes,
    log_prior_mass,
    scale_sensitivity,
    sensitivity,
)
from fa_pymc.spec.signs import OpenSigns
from fa_pymc.workflow.bayes.diagnose import mixing_of
from fa_pymc.workflow.bayes.sample import known_solutions
from fa_pymc.workflow.draws.modes import judge_modes, recorded_modes
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.inputs import Seed, as_seed
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.posterior.reader import Posterior, was_sampled

WANTED_ERROR, LARGEST_ERROR = 0.08, 0.2  # above these it anneals, and withholds
LEAST_GRADIENTS = 3e5  # that annealing may take; or as many as the sampling took, if that is more
# Draws are refused only if they would bias the estimate; mere imprecision shows in its error.
LEAST_ESS, LARGEST_RHAT, MOST_DIVERGING = 50, 1.1, 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Evidence(display.Printable):
    """A model's marginal likelihood: the density of the data, averaged over the prior.

    Attributes
    ----------
    log_evidence : float
        In the data's units and given any covariates, as `Fit.log_likelihood` is. NaN if withheld.
    error : float
        Its Monte Carlo standard error.
    withheld : str or None
        Why no estimate can be trusted, with the remedy.
    sensitivity : DataFrame
        For each prior, the change in `log_evidence` if its scale were `halved` or `doubled`. For
        correlations, that is LKJ's η doubled or halved. NaN where these draws cannot tell.
    """

    log_evidence: float
    error: float
    withheld: str | None
    sensitivity: pd.DataFrame

    def presentation(self) -> list[display.Part]:
        if self.withheld is not None:
            return [f"The log evidence is withheld. {self.withheld}"]
        return [
            f"Log evidence {self.log_evidence:.2f}, with a Monte Carlo error of {self.error:.2f}.",
            display.Table(
                "The change in the log evidence if the scale of one prior were halved or doubled",
                self.sensitivity,
                number="{:+z.2f}".format,
            ),
            "A change that is the same for every model, as that of free means is, cancels when "
            "they are compared.",
        ]


@progress.shown("Estimating the evidence")
def evidence(posterior: xr.DataTree, data: Any = None, *, random_seed: Seed = 0) -> Evidence:
    """The log marginal likelihood of a posterior's model, by bridge sampling.

    It counts every rotation, change of sign and known mode. It is withheld, with the reason, if
    the chains or the bridge cannot be trusted. It is not offered for ordinal items.

    Parameters
    ----------
    posterior : DataTree
        From `sample`, or `load`.
    data : optional
        What was given to `sample`. It is needed only if the posterior holds neither the raw data
        nor their covariance matrix, as when it came from moments with missing values.
    """
    read = Posterior.read(posterior)
    read.family.require(Feature.EVIDENCE)
    if read.is_adopted:
        raise ValueError(
            "The evidence needs the priors, and those of adopted draws are unknown. Use sample, or "
            "for your own model pm.sample_smc."
        )
    if posterior.posterior.attrs.get("sampler") == "Laplace":
        raise ValueError(
            "The evidence needs draws of the exact posterior: use sample, not laplace."
        )
    sampled_names = json.loads(posterior.posterior.attrs.get("indicators", "[]"))
    if len(read.names) < len(sampled_names) or "sample_stats" not in posterior.children:
        raise ValueError("The evidence needs all the variables and groups that sample returned.")
    moments = read.data if data is None else observe(data, read.fitted_model).moments
    if moments is None or not was_sampled(moments, read):
        problem = (
            "The posterior does not hold all its data" if data is None else "These data differ"
        )
        raise ValueError(f"{problem}: pass what was given to sample, as evidence(posterior, data).")
    return evidence_of(read, moments, np.random.default_rng(as_seed(random_seed)))


def evidence_of(read: Posterior, data: GroupedMoments, rng: np.random.Generator) -> Evidence:
    """`evidence`, for a posterior and data that are known to suit it."""
    sampler = read.family.sampler
    problem = sampler.pose(data, read.model, read.priors)
    if reason := _fault_of_chains(read) or _fault_of_modes(read, data, problem):
        return _withheld(reason)
    with one_blas_thread(), progress.task("Bridge sampling", "steps"):
        mass = _log_mass(read, problem, sampler.completed(problem, read.theta, read.own), rng)
        prior = TablePrior.of(problem.table.structure, problem.priors)
        of_prior, changes = log_prior_mass(prior, rng), sensitivity(prior, read.theta, rng)
        for name, own_prior in read.distribution.own_priors(read.model, read.priors).items():
            changes[name] = scale_sensitivity(own_prior, read.own[name][:, None])
    if not of_prior.error <= LARGEST_ERROR:
        return _withheld(
            "The prior could not be normalised under the constraints on the covariances. Fix or "
            "equate fewer of them."
        )
    if not (error := float(np.hypot(mass.error, of_prior.error))) <= LARGEST_ERROR:
        size = f"a Monte Carlo error of {error:.2f}" if np.isfinite(error) else "no estimate"
        return _withheld(
            f"The posterior is too far from Gaussian for these draws, which give {size}. Raise "
            "draws, or use fewer factors."
        )
    value = mass.value - of_prior.value + problem.data.log_jacobian
    value -= covariate_log_likelihoods(data, read.covariates).sum()
    return Evidence(float(value), error, None, _as_table(changes))


def _withheld(reason: str) -> Evidence:
    return Evidence(np.nan, np.nan, reason, _as_table({}))


def _as_table(changes: Changes) -> pd.DataFrame:
    index = pd.Index(list(changes), name="prior")
    return pd.DataFrame(list(changes.values()), index, list(SCALINGS), float)


def _fault_of_chains(read: Posterior) -> str | None:
    mixing = mixing_of(read)
    divergences = mixing.divergences
    if divergences > MOST_DIVERGING * read.size:
        return (
            f"{display.count(divergences, 'draw')} diverged, so the chains may have missed part of "
            "the posterior. Raise the target acceptance rate."
        )
    if mixing.rhat > LARGEST_RHAT:
        return f"The chains disagree, with an R-hat of {mixing.rhat:.2f}."
    if not mixing.ess >= LEAST_ESS:
        return f"The chains have fewer than {LEAST_ESS} effective draws. Raise draws."
    return None


def _fault_of_modes(read: Posterior, data: GroupedMoments, problem: Problem) -> str | None:
    has_all_modes, sentence = judge_modes(read.tree)
    if not has_all_modes:
        return sentence
    if "n_modes" not in read.tree.posterior.attrs:  # format 1
        known = known_solutions(data, fit_model(data, read.model, rotation=None))
        if len(separate(read.family.sampler.target(problem, known))) > 1:
            return (
                "The posterior has separate modes, whose weights this run did not estimate. "
                "Sample again."
            )
    if read.model.is_exploratory and data.pooled.standardized.n_unpaired:
        fit = fit_model(data, read.model, rotation=None)
        if fit.rivals.equivalents.status == Status.UNIDENTIFIED:
            return (
                "Some variables are never observed together, and the model is not identified. The "
                "chains may have missed equivalent solutions. Use fewer factors."
            )
    return None


def _log_mass(
    read: Posterior, problem: Problem, theta: Array, rng: np.random.Generator
) -> LogIntegral:
    """The log integral of the unnormalised posterior, summed over any separate modes."""
    if (modes := recorded_modes(read.tree)) is not None:
        return modes.log_mass
    if problem.can_rotate:
        loadings = consensus(problem.point_at(theta).loadings)
        center = np.append(loadings, theta[:, loadings.size :].mean(axis=0))
    else:
        center = OpenSigns.of(problem.table).mean(theta)
    target = Target(problem, [center], read.family.sampler.density_at)
    most_gradients = max(LEAST_GRADIENTS, float(read.tree.sample_stats["n_steps"].sum()))
    return target.log_mass(theta, rng, WANTED_ERROR, most_gradients)
