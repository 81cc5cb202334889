"""Judging chains on quantities that no rotation or change of sign alters: ΛΛᵀ, ψ, μ and others.

Alignment would not do, because it can make a surplus factor look steady.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.bridge import LogIntegral
from fa_pymc.spec.point import Point

# ArviZ's diagnostics are dear, so a cheap screen picks the slowest variables, and then the
# slowest entries among them.
N_VARIABLES, N_ENTRIES = 30, 24
SEPARATE_MODES = 1.3  # an R-hat that slow mixing alone seldom reaches
LEAST_DRAWS = 8  # per chain, for any diagnostic at all
LEAST_ESS = 100  # however short the run
LEAST_IN_MODE = 400  # draws; with fewer, a minor mode's R-hat and ESS are too noisy to judge by
WEIGHT_TOLERANCE = 0.03  # between a mode's true mass and its share of the draws
LEAST_MISSED = 5  # the draws per chain that a mode must be due, for having none to be a fault


@dataclass(frozen=True)
class Mixing:
    """The least bulk ESS and the largest R-hat among the quantities that mix worst."""

    n_draws: int
    divergences: int
    ess: float
    rhat: float

    @property
    def agrees(self) -> bool:
        """Whether R-hat is at most 1.01; in a short run, whose R-hat is noisy, at most 1.05."""
        return bool(self.rhat <= np.clip(1 + 40 / self.n_draws, 1.01, 1.05))

    @property
    def ok(self) -> bool:
        """Whether the chains agree, never diverge, and have an ESS of 400 (100 in a short run)."""
        enough = self.ess >= np.clip(self.n_draws / 10, LEAST_ESS, 400)
        return bool(enough and self.agrees and not self.divergences)


@dataclass(frozen=True, eq=False)
class Modes:
    """The weights of a posterior's separate modes, heaviest first, with their errors.

    `log_mass` is the integral of likelihood × prior over them all, as a `Target` gives it.
    """

    weights: Array
    errors: Array
    log_mass: LogIntegral

    def shares(self, labels: Array) -> Array:
        """Each mode's share of the draws, whose modes are `labels` (chain, draw)."""
        return np.bincount(labels.ravel(), minlength=len(self.weights)) / labels.size

    def are_weighed(self, n_draws: int) -> bool:
        return bool(2 * self.errors.max() <= _tolerance(n_draws))

    def are_represented(self, labels: Array) -> bool:
        shares = self.shares(labels)
        is_missed = (shares == 0) & (self.weights * labels.shape[1] >= LEAST_MISSED)
        is_near = np.abs(shares - self.weights) <= _tolerance(labels.size)
        return bool(is_near.all() and not is_missed.any())

    def ok(self, labels: Array) -> bool:
        return self.are_weighed(labels.size) and self.are_represented(labels)


@dataclass(frozen=True)
class Settings:
    """What the user chose for a run."""

    draws: int
    tune: int
    chains: int
    cores: int | None
    progressbar: bool
    target_accept: float | None = None


@dataclass(frozen=True, eq=False)
class Run:
    """Draws of θ (chain, draw, q) on the standardised scale, from any sampler.

    Attributes
    ----------
    stats : dict
        PyMC's sample statistics (chain, draw), and with separate modes each draw's "mode".
    attrs : dict
        What the tree records of how the draws were made.
    modes : Modes or None
        The weights of the separate modes among the draws, if there are several.
    """

    theta: Array
    stats: dict[str, Array]
    mixing: Mixing
    attrs: dict[str, Any]
    modes: Modes | None = None

    @property
    def n_modes(self) -> int:
        return 1 if self.modes is None else len(self.modes.weights)

    @property
    def ok(self) -> bool:
        return self.mixing.ok and (self.modes is None or self.modes.ok(self.stats["mode"]))


# Judges a run's θ and statistics as `diagnose` will. Every sampler goes on until that is satisfied.
type Assess = Callable[[Array, dict[str, Array]], Mixing]


def _tolerance(n_draws: int) -> float:
    """The tolerance on a mode's share. For few draws it is four binomial standard errors."""
    return max(WEIGHT_TOLERANCE, 2 * n_draws**-0.5)


def assess_mixing(
    groups: list[Point], others: Array, divergences: int, modes: Array | None = None
) -> Mixing:
    """The mixing of each group's draws, and of any `others` (·), with leading axes (chain, draw).

    Given each draw's mode, it is the mixing within the mode where that is worst. Over all of them,
    the distance between modes would hide whatever went wrong inside one.
    """
    if modes is None:
        return _assess(groups, others, divergences)
    labels, counts = np.unique(modes, return_counts=True)
    found = []
    for label in labels[counts >= min(LEAST_IN_MODE, int(counts.max()))]:
        places = [np.flatnonzero(chain == label) for chain in modes]
        length = min(map(len, places))
        own = np.arange(len(modes))[:, None], np.array([chain[:length] for chain in places])
        found.append(_assess([draws.take(own) for draws in groups], others[own], divergences))
    return min(found, key=lambda mixing: (mixing.ok, mixing.ess / max(mixing.n_draws, 1)))


def _assess(groups: list[Point], others: Array, divergences: int) -> Mixing:
    from arviz_stats.base import array_stats

    chains, length = groups[0].mean.shape[:2]
    is_finite = all(np.isfinite(part).all() for draws in groups for part in (*draws, others))
    if length < LEAST_DRAWS or not is_finite:
        return Mixing(chains * length, divergences, np.nan, np.nan)
    values = np.dstack([*map(_slow_entries, groups), *(draws.mean for draws in groups), others])
    slowness = _between_batches(values)
    slowest = np.argsort(-slowness)[:N_ENTRIES]
    values = values[..., slowest[slowness[slowest] > 0]]
    if not values.size:  # the chains never moved
        return Mixing(chains * length, divergences, 0.0, np.inf)
    # ArviZ's bulk ESS and rank R-hat, which would spend most of their time on ranking.
    values = np.moveaxis(np.delete(values, length // 2, axis=1) if length % 2 else values, 2, 0)
    folded = np.abs(values - np.median(values, axis=(1, 2), keepdims=True))
    scores = np.array([_normal_scores(one) for one in (*values, *folded)])
    with np.errstate(all="ignore"):
        ess = array_stats.ess(scores[: len(values)], method="mean").min()
        if chains == 1:  # its halves can still be compared
            scores = scores.reshape(len(scores), 2, -1)
        rhat = np.fmax.reduce(array_stats.rhat(scores, method="split"))
    return Mixing(chains * length, divergences, float(ess), float(rhat))


def _normal_scores(values: Array) -> Array:
    """Blom's normal scores, with tied values at their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts - 1) / 2
    return ndtri((ranks - 3 / 8) / (values.size + 1 / 4))[places]


def _slow_entries(draws: Point) -> Array:
    """The draws (chain, draw, ·) of the slowest entries of ΛΛᵀ, and of the slowest ψ."""
    communalities = np.vecdot(draws.loadings, draws.loadings)
    by_variable = np.maximum(_between_batches(communalities), _between_batches(draws.uniquenesses))
    slow = np.argsort(-by_variable)[:N_VARIABLES]
    loadings, (first, second) = draws.loadings[:, :, slow], np.tril_indices(len(slow))
    # One batch at a time, since all the draws of all the pairs would fill much memory.
    batches = _in_batches(loadings)
    means, variances = np.empty((2, len(batches), len(first)))
    for i, batch in enumerate(batches):
        products = (batch @ batch.mT)[:, first, second]
        means[i], variances[i] = products.mean(axis=0), products.var(axis=0)
    pairs = np.argsort(-_share_between(means, variances))[:N_ENTRIES]
    common = np.vecdot(loadings[:, :, first[pairs]], loadings[:, :, second[pairs]])
    return np.dstack([common, draws.uniquenesses[..., slow]])


def _between_batches(values: Array) -> Array:
    """The share of each quantity's variance that lies between batches of the chains."""
    batches = _in_batches(values)
    return _share_between(batches.mean(axis=1), batches.var(axis=1))


def _in_batches(values: Array) -> Array:
    """The values (chain, draw, ...) as (batch, draw, ...), with about √draws in each batch."""
    chains, length, *rest = values.shape
    size = int(np.sqrt(length))
    n_batches = length // size
    return values[:, : n_batches * size].reshape(chains * n_batches, size, *rest)


def _share_between(means: Array, variances: Array) -> Array:
    """The between-batch share of variance; 0 for a fixed quantity, which varies by rounding."""
    between = means.var(axis=0)
    total = between + variances.mean(axis=0)
    varies = total > (1e3 * np.finfo(float).eps * means.mean(axis=0)) ** 2
    return np.divide(between, total, out=np.zeros_like(total), where=varies)
