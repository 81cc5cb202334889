"""What the evidence needs of a prior: its normalising constant, and the effect of its scale.

LKJ's density leaves out a constant, which depends on the model.
Correlations that a model fixes or ties are conditioned on, so the prior is divided by its integral
over the matrices that remain. That integral is taken by importance sampling, row by row through
the Cholesky factor as in `kernels/constrained.py`. Each partial correlation is proposed from the
Beta law that LKJ gives it in a full matrix: for one, all weights are equal and the answer is exact.

A covariance with a prior of its own loses the part of it that is not positive definite. Half of
its proposals come from that prior, so the weights stay bounded whether it is narrow or wide.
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
from fa_pymc.spec.tabulated import Rescaled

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
            log_weights += _fill(block, prior, theta, rng)
    if not np.isfinite(log_weights).any():
        return NO_ESTIMATE
    largest = np.nanmax(log_weights)
    weights = np.nan_to_num(np.exp(log_weights - largest))
    error = weights.std() / weights.mean() / np.sqrt(N_DRAWS)
    log_share, variance = prior.log_polarity_share(rng, N_DRAWS)
    value = largest + np.log(weights.mean()) + log_share
    return LogIntegral(float(value), float(np.sqrt(error**2 + variance)))


def _fill(block: Block, prior: TablePrior, theta: Array, rng: np.random.Generator) -> Array:
    """Write the block's new parameters to θ (s, q). Gives the log of prior over proposal."""
    (offset, coefficient, position), size = block.entries, len(block.variance_powers)
    eta, terms = prior.correlations.eta, prior.terms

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
                reach, own = np.sqrt(left) * root[:, j, j], terms.get(position[i, j])
                if own is not None:  # θ has a draw from it
                    is_kept = rng.random(len(theta)) < 0.5
                    partial = np.where(is_kept, (entry(i, j) - shared) / reach, partial)
                root[:, i, j] = partial * np.sqrt(left)
                covariance = shared + partial * reach
                theta[:, position[i, j]] = (covariance - offset[i, j]) / coefficient[i, j]
                proposal = (shapes[j] - 1) * np.log1p(-(partial**2)) - betaln(shapes[j], 0.5)
                proposal -= np.log(reach)
                if own is not None:  # the weights are then of densities of θ, not of the cell
                    size_of_step = np.log(np.abs(coefficient[i, j]))
                    density = own.log_density(theta[:, position[i, [j]]]) - size_of_step
                    proposal = np.logaddexp(proposal, density) - np.log(2)
                    log_weights += density + size_of_step
                log_weights -= proposal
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
    changes = {}
    for name, (part, where) in prior.parts.items():
        changes[name] = scale_sensitivity(part, u[:, where])
        if prior.terms and np.isfinite(changes[name]).any() and _is_conditioned(prior, where):
            changes[name] = list(changes[name] - _changes_of_mass(prior, name, rng))
    if prior.blocks:
        changes["correlations"] = _with_other_etas(prior, theta, rng)
    return changes


def scale_sensitivity(prior: Any, values: Array) -> list[float]:
    """The changes for one prior of the draws (s, m)."""
    if not (others := _scaled(prior)):
        return [np.nan] * len(SCALINGS)  # it would allow values that no draw can have
    own = prior.log_density(values)
    return [_log_mean(other.log_density(values) - own) for other in others]


def _scaled(prior: Any) -> list[Rescaled]:
    """The prior under each of SCALINGS, if that keeps its support.

    A term's own is scaled about its bound, or about its median if it has none.
    """
    ends = getattr(prior, "support", UNBOUNDED)
    if isinstance(prior, Rescaled):
        if len(bounds := [end for end in ends if np.isfinite(end)]) == 2:
            return []
        center = bounds[0] if bounds else prior.quantiles([0.5])[0]
        return [prior.moved(center * (1 - scaling), scaling) for scaling in SCALINGS.values()]
    if any(np.any(end != unbounded) for end, unbounded in zip(ends, UNBOUNDED)):
        return []
    return [Rescaled(prior, 0, scaling) for scaling in SCALINGS.values()]


def _is_conditioned(prior: TablePrior, positions: Array) -> bool:
    """Whether positive definiteness or a factor's polarity cuts off the prior of these."""
    sets = [prior.table.index[block.cells] for block in prior.blocks]
    sets += [one.loadings for one in prior.polarities if one.priors]
    return any(np.isin(own, positions).any() for own in sets)


def _changes_of_mass(prior: TablePrior, name: str, rng: np.random.Generator) -> Array:
    """What scaling one part does to `log_prior_mass`; by the same random numbers each time."""
    (part, where), seed = prior.parts[name], rng.integers(2**62)
    priors = [replace(prior, parts=prior.parts | {name: (one, where)}) for one in _scaled(part)]
    masses = [log_prior_mass(one, np.random.default_rng(seed)).value for one in (prior, *priors)]
    return np.array(masses[1:]) - masses[0]


def _with_other_etas(prior: TablePrior, theta: Array, rng: np.random.Generator) -> list[float]:
    """The changes for the LKJ prior. Correlations have no scale, so η is divided instead."""

    def log_density(eta: float) -> Array:
        other = replace(prior, correlations=LKJ(eta))
        return other.log_terms(theta)["correlations"] - log_prior_mass(other, rng).value

    eta = prior.correlations.eta
    own = log_density(eta)
    return [_log_mean(log_density(eta / scaling) - own) for scaling in SCALINGS.values()]


def _log_mean(log_ratios: Array) -> float:
    if not np.isfinite(log_ratios.max()):
        return np.nan
    if 1 / np.sum(softmax(log_ratios) ** 2) < LEAST_EFFECTIVE_DRAWS:
        return np.nan
    return float(logsumexp(log_ratios) - np.log(len(log_ratios)))
