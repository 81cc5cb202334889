"""Drawing each variable's own parameters, given the factors.

An ordinal item's slopes and cuts move together, with its latent responses integrated out. Drawing
cuts given those responses would barely move them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.correlations import FAR
from fa_pymc.families.ordinal.gibbs.model import State, Structure
from fa_pymc.families.ordinal.kernels import item_likelihood
from fa_pymc.families.ordinal.rows import CUT_SCALE, Rows
from fa_pymc.spec.priors import MEAN_SCALE

type ForChains = Callable[[Callable[[int], object]], list]

SPREAD_OF_LOG = 1.5  # of the step in an ordinal item's log ψ: about twice its prior's spread


class _Quadratic(NamedTuple):
    """Each item's log density at `position`, with Newton's `step` and the curvature's root."""

    position: Array
    value: Array
    step: Array
    root: Array  # L, with LLᵀ minus the Hessian

    def propose(self, persistence: Array, noise: Array) -> Array:
        """An autoregression about the top of the quadratic, which would leave it unchanged."""
        spread = np.linalg.solve(self.root.mT, noise[..., None])[..., 0]
        return self._center(persistence) + np.sqrt(1 - persistence**2)[..., None] * spread

    def log_proposal(self, position: Array, persistence: Array) -> Array:
        white = np.vecmat(position - self._center(persistence), self.root)
        log_determinant = np.log(np.linalg.diagonal(self.root)).sum(axis=-1)
        return log_determinant - np.vecdot(white, white) / (2 * (1 - persistence**2))

    def _center(self, persistence: Array) -> Array:
        return self.position + (1 - persistence)[..., None] * self.step


def draw_ordinal_items(
    state: State,
    rows: Rows,
    structure: Structure,
    precisions: Array,
    persistence: Array,
    for_chains: ForChains,
    rng: np.random.Generator,
) -> Array:
    """One Metropolis–Hastings step for each item. Returns the chances (chains, p) of acceptance.

    `persistence` (chains, p) is near 1 for a cautious step, and negative for one that overshoots.
    """
    k, free = state.slopes.shape[-1], structure.free & rows.is_ordinal[:, None]
    is_moving = np.hstack([free, np.abs(state.cuts[0]) < FAR])
    of_slopes = precisions * state.uniquenesses[..., None]
    prior = (
        np.concatenate([of_slopes, np.full(state.cuts.shape, CUT_SCALE**-2)], axis=-1) * is_moving
    )

    def quadratic_at(position: Array) -> _Quadratic:
        slopes, cuts = position[..., :k].copy(), position[..., k:].copy()
        parts = for_chains(
            lambda c: item_likelihood(
                rows.answers_by_item, state.factors[c], slopes[c], cuts[c], free
            )
        )
        value, gradient, lower = map(np.array, zip(*parts))
        information = (lower + np.tril(lower, -1).mT) * (is_moving[:, None] & is_moving[..., None])
        information += np.eye(position.shape[-1]) * np.where(is_moving, prior, 1)[..., None]
        gradient = gradient * is_moving - prior * position
        return _Quadratic(
            position=position,
            value=value - np.vecdot(prior, position**2) / 2,
            step=np.linalg.solve(information, gradient[..., None])[..., 0],
            root=_root(information),
        )

    here = quadratic_at(np.concatenate([state.slopes, state.cuts], axis=-1))
    proposal = here.propose(persistence, rng.standard_normal(here.position.shape) * is_moving)
    is_ordered = (np.diff(proposal[..., k:]) >= 0).all(axis=-1)
    there = quadratic_at(np.where(is_ordered[..., None] & is_moving, proposal, here.position))
    log_ratio = there.value + there.log_proposal(here.position, persistence)
    log_ratio -= here.value + here.log_proposal(there.position, persistence)
    chance = np.nan_to_num(np.exp(np.minimum(log_ratio, 0))) * is_ordered
    is_accepted = rng.random(chance.shape) < chance
    position = np.where(is_accepted[..., None], there.position, here.position)
    state.slopes, state.cuts = position[..., :k].copy(), position[..., k:].copy()
    return chance


def _root(information: Array) -> Array:
    """Cholesky's factor. Rounding can spoil the curvature at an absurd point, which is rejected."""
    try:
        return np.linalg.cholesky(information)
    except np.linalg.LinAlgError:
        is_sound = np.linalg.eigvalsh(information)[..., :1, None] > np.finfo(float).eps ** 0.5
        return np.linalg.cholesky(np.where(is_sound, information, np.eye(information.shape[-1])))


def draw_hidden_scales(
    state: State, rows: Rows, structure: Structure, precisions: Array, rng: np.random.Generator
) -> None:
    """An ordinal item's ψ, given its slopes a ~ N(0, 1/(ψ · precision)): a step in log ψ."""
    squares = np.vecdot(precisions * structure.free, state.slopes**2)
    power = 1 + structure.free.sum(axis=1) / 2

    def log_density(uniquenesses: Array) -> Array:
        prior = structure.priors.of_uniquenesses.log_densities(uniquenesses)
        return prior + power * np.log(uniquenesses) - uniquenesses * squares / 2

    proposal = state.uniquenesses * np.exp(SPREAD_OF_LOG * rng.standard_normal(squares.shape))
    with np.errstate(invalid="ignore"):  # where a prior has bounds
        log_ratio = log_density(proposal) - log_density(state.uniquenesses)
    is_accepted = accept(log_ratio, rng) & rows.is_ordinal
    state.uniquenesses = np.where(is_accepted, proposal, state.uniquenesses)


def draw_continuous_items(
    state: State, rows: Rows, structure: Structure, precisions: Array, rng: np.random.Generator
) -> None:
    """A regression on the factors: λ and μ given ψ; then ψ, proposed from the likelihood."""
    own = np.flatnonzero(~rows.is_ordinal)
    observed, values = ~np.isnan(rows.values.T[own]), np.nan_to_num(rows.values.T[own])
    design = np.concatenate([state.factors, np.ones((*state.factors.shape[:2], 1))], axis=-1)
    is_free = np.pad(structure.free[own], [(0, 0), (0, 1)], constant_values=True)
    precision = np.pad(precisions[:, own], [(0, 0), (0, 0), (0, 1)], constant_values=MEAN_SCALE**-2)
    uniquenesses = state.uniquenesses[:, own]

    products = np.stack([(design.mT * seen) @ design for seen in observed], axis=1)
    information = products / uniquenesses[..., None, None] * (is_free[:, None] & is_free[..., None])
    root = np.linalg.cholesky(information + np.eye(design.shape[-1]) * precision[..., None])
    white = np.linalg.solve(root, (values @ design / uniquenesses[..., None])[..., None])
    white += rng.standard_normal(white.shape)
    coefficients = np.linalg.solve(root.mT, white * is_free[..., None])[..., 0]

    squares = np.sum((values - coefficients @ design.mT) ** 2 * observed, axis=-1)
    proposal = squares / rng.chisquare(observed.sum(axis=1), squares.shape)
    prior = structure.priors.of_uniquenesses.take(own)
    with np.errstate(invalid="ignore"):  # where it has bounds
        log_ratio = prior.log_densities(proposal) - prior.log_densities(uniquenesses)
    is_accepted = accept(log_ratio + np.log(proposal / uniquenesses), rng)
    uniquenesses = np.where(is_accepted, proposal, uniquenesses)
    state.uniquenesses[:, own], state.mean[:, own] = uniquenesses, coefficients[..., -1]
    state.slopes[:, own] = coefficients[..., :-1] / np.sqrt(uniquenesses)[..., None]


def accept(log_ratio: Array, rng: np.random.Generator) -> Array:
    return log_ratio > -rng.standard_exponential(log_ratio.shape)
