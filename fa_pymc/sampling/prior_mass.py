"""What the evidence needs of a prior: its normalising constant, and the effect of its scale.

LKJ's density leaves out a constant, which depends on the model.
Correlations that a model fixes or ties are conditioned on, so the prior is divided by its integral
over the matrices that remain. That integral is taken by importance sampling, row by row through
the Cholesky factor as in `kernels/constrained.py`. Each partial correlation is proposed from the
Beta law that LKJ gives it in a full matrix: for one, all weights are equal and the answer is exact.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import betaln, logsumexp, softmax

from fa_pymc.data.arrays import Array
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.sampling.bridge import NO_ESTIMATE, LogIntegral
from fa_pymc.sampling.kernels.constrained import Block
from fa_pymc.sampling.table_coordinates import filling_order, log_correlation_units
from fa_pymc.spec.priors import LKJ

N_DRAWS = 4000

SCALINGS = {"halved": 0.5, "doubled": 2.0}
LEAST_EFFECTIVE_DRAWS = 40  # after reweighting; with fewer, the other posterior lies elsewhere
UNBOUNDED = (0.0, np.inf)

type Changes = dict[str, list[float]]  # for each prior, one for each of SCALINGS


def log_prior_mass(prior: TablePrior, rng: np.random.Generator) -> LogIntegral:
    """The log integral of `prior.log_density` over u and the correlations."""
    table, blocks = prior.table, filling_order(prior)
    theta = prior.exchangeable.to_theta(prior.draw(rng, N_DRAWS))
    # A variance that shares its label with a loading has that one's prior, cut off at zero.
    is_valid = (theta[:, table.index[table.is_free & table.cells.is_variance]] > 0).all(axis=1)
    log_weights = np.where(is_valid, log_correlation_units(prior, blocks), -np.inf)
    with np.errstate(invalid="ignore", divide="ignore"):  # where no valid matrix remains
        for block in blocks:
            log_weights += _fill(block, prior.correlations.eta, theta, rng)
    if not np.isfinite(log_weights).any():
        return NO_ESTIMATE
    largest = np.nanmax(log_weights)
    weights = np.nan_to_num(np.exp(log_weights - largest))
    error = weights.std() / weights.mean() / np.sqrt(N_DRAWS)
    return LogIntegral(float(largest + np.log(weights.mean())), float(error))


def _fill(block: Block, eta: float, theta: Array, rng: np.random.Generator) -> Array:
    """Write the block's new parameters to θ (s, q). Gives the log of prior over proposal."""
    (offset, coefficient, position), size = block.entries, len(block.variance_powers)

    def entry(i: int, j: int) -> Array:
        if coefficient[i, j] == 0:
            return np.full(len(theta), offset[i, j])
        return offset[i, j] + coefficient[i, j] * theta[:, position[i, j]]

    shapes = eta + (block.is_new.sum(axis=0) - 1) / 2
    root, log_weights = np.zeros((len(theta), size, size)), np.zeros(len(theta))
    for i in range(size):
        variance = left = entry(i, i)
        for j in range(i):
            shared = np.vecdot(root[:, i, :j], root[:, j, :j])
            if block.is_new[i, j]:
                partial = 2 * rng.beta(shapes[j], shapes[j], len(theta)) - 1
                root[:, i, j] = partial * np.sqrt(left)
                covariance = shared + root[:, i, j] * root[:, j, j]
                theta[:, position[i, j]] = (covariance - offset[i, j]) / coefficient[i, j]
                proposal = (shapes[j] - 1) * np.log1p(-(partial**2)) - betaln(shapes[j], 0.5)
                log_weights += np.log(np.sqrt(left) * root[:, j, j]) - proposal
            else:
                root[:, i, j] = (entry(i, j) - shared) / root[:, j, j]
            left = left - root[:, i, j] ** 2
        root[:, i, i] = np.sqrt(left)
        log_weights += (eta - 1) * np.log(left / variance)
        log_weights -= block.variance_powers[i] * np.log(variance)
    return log_weights


def sensitivity(prior: TablePrior, theta: Array, rng: np.random.Generator) -> Changes:
    """The change in the log evidence under wider or narrower priors, from the draws (s, q).

    The ratio of two priors' evidences is the posterior mean, under one, of the ratio of the priors.
    """
    u = prior.exchangeable.from_theta(theta)
    changes = {
        name: scale_sensitivity(part, u[:, where]) for name, (part, where) in prior.parts.items()
    }
    if prior.blocks:
        changes["correlations"] = _with_other_etas(prior, theta, rng)
    return changes


def scale_sensitivity(prior: Any, values: Array) -> list[float]:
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
