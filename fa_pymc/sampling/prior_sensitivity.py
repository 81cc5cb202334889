"""How the log evidence would change under wider or narrower priors, from the draws at hand.

The ratio of two priors' evidences is the posterior mean, under one, of the ratio of the priors.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.sampling.prior_mass import log_prior_mass
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import LKJ, Priors

SCALINGS = {"halved": 0.5, "doubled": 2.0}
LEAST_EFFECTIVE_DRAWS = 40  # after reweighting; with fewer, the other posterior lies elsewhere
UNBOUNDED = (0.0, np.inf)

type Changes = dict[str, list[float]]  # for each prior, one for each of SCALINGS


def of_points(priors: Priors, draws: Point) -> Changes:
    size, p, k = draws.loadings.shape
    parts = {
        "loadings": (priors.of_loadings.take(np.arange(p * k)), draws.loadings.reshape(size, -1)),
        "uniquenesses": (priors.of_uniquenesses, draws.uniquenesses),
        "mean": (priors.of_means, draws.mean),
    }
    return {name: rescaled(*part) for name, part in parts.items() if part[1].size}


def of_table(prior: TablePrior, theta: Array, rng: np.random.Generator) -> Changes:
    u = prior.exchangeable.from_theta(theta)
    changes = {name: rescaled(part, u[:, where]) for name, (part, where) in prior.parts.items()}
    if prior.blocks:
        changes["correlations"] = _with_other_etas(prior, theta, rng)
    return changes


def rescaled(prior: Any, values: Array) -> list[float]:
    """The changes for one prior of the draws (s, m). Scaled by c, it is p(values / c) / cᵐ."""
    ends = getattr(prior, "support", UNBOUNDED)
    if any(np.any(end != unbounded) for end, unbounded in zip(ends, UNBOUNDED)):
        return [np.nan] * len(SCALINGS)  # it would allow values that no draw can have
    own, size = prior.log_density(values), values.shape[1]
    return [
        _log_mean(prior.log_density(values / scaling) - size * np.log(scaling) - own)
        for scaling in SCALINGS.values()
    ]


def _with_other_etas(prior: TablePrior, theta: Array, rng: np.random.Generator) -> list[float]:
    """Correlations have no scale, so η is divided in its place."""
    values = prior.table.values(theta)

    def log_density(eta: float) -> Array:
        other = replace(prior, correlations=LKJ(eta))
        of_blocks = [other.correlations.log_density(block.matrix(values)) for block in prior.blocks]
        return np.sum(of_blocks, axis=0) - log_prior_mass(other, rng).value

    eta = prior.correlations.eta
    own = log_density(eta)
    return [_log_mean(log_density(eta / scaling) - own) for scaling in SCALINGS.values()]


def _log_mean(log_ratios: Array) -> float:
    if not np.isfinite(log_ratios.max()):
        return np.nan
    if 1 / np.sum(softmax(log_ratios) ** 2) < LEAST_EFFECTIVE_DRAWS:
        return np.nan
    return float(logsumexp(log_ratios) - np.log(len(log_ratios)))
