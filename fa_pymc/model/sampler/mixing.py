"""Judging chains on quantities that no rotation changes: ΛΛᵀ and ψ.

Alignment would not do, because it can make a surplus factor look steady.
"""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point


@dataclass(frozen=True)
class Mixing:
    """The least bulk ESS and the largest R-hat among the quantities that mix worst."""

    n_draws: int
    divergences: int
    ess: float
    rhat: float

    @property
    def agrees(self) -> bool:
        """R-hat is within 1.01; short runs, whose R-hat is noisy, are allowed up to 1.05."""
        return not self.rhat > np.clip(1 + 40 / self.n_draws, 1.01, 1.05)

    @property
    def ok(self) -> bool:
        enough = self.ess >= np.clip(self.n_draws / 10, 100, 400)
        return bool(enough and self.agrees and not self.divergences)


def assess_mixing(draws: Point, divergences: int) -> Mixing:
    """For draws with leading axes (chain, draw). A cheap screen picks what ArviZ examines."""
    from arviz_stats.base import array_stats

    chains, length, _, _ = draws.loadings.shape
    if length < 8:
        return Mixing(chains * length, divergences, np.nan, np.nan)
    common = np.vecdot(draws.loadings, draws.loadings)
    slow = np.argsort(-np.maximum(_stickiness(common), _stickiness(draws.uniquenesses)))[:30]
    loadings, pairs = draws.loadings[:, :, slow], np.tril_indices(len(slow))
    values = np.dstack([(loadings @ loadings.mT)[..., *pairs], draws.uniquenesses[..., slow]])
    values = values[..., np.ptp(values, axis=(0, 1)) > 0]
    if not values.size:  # the chains never moved
        return Mixing(chains * length, divergences, 0.0, np.inf)
    values = values[..., np.argsort(-_stickiness(values))[:24]]
    with np.errstate(all="ignore"):
        ess = array_stats.ess(values, chain_axis=0, draw_axis=1).min()
        rhat = array_stats.rhat(values, chain_axis=0, draw_axis=1).max() if chains > 1 else np.nan
    return Mixing(chains * length, divergences, float(ess), float(rhat))


def _stickiness(values: Array) -> Array:
    """The variance of means over stretches of each chain, as a share of the whole variance."""
    chains, length, size = values.shape
    stretch = int(np.sqrt(length))
    means = values[:, : length // stretch * stretch].reshape(chains, -1, stretch, size).mean(axis=2)
    return means.var(axis=(0, 1)) / (values.var(axis=(0, 1)) + 1e-300)
