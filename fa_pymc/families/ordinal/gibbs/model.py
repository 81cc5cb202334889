"""What the Gibbs sampler is given, and what it moves.

The priors are those of the Gaussian model, on latent responses λᵀf + √ψ ε. An ordinal item shows
only a = λ/√ψ, which is what the sampler holds; its ψ then matters to the prior alone. Its cuts, in
units of √ψ too, are sorted draws from Normal(0, CUT_SCALE).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.rows import scaled_cuts
from fa_pymc.spec.priors import Priors


@dataclass(frozen=True, eq=False)
class Structure:
    """`free` (p, k) marks the loadings, and `is_cross` those of them that have the narrow prior.

    `blocks` are the sets of factors that correlate freely; None for an exploratory model.
    """

    free: Array
    is_cross: Array
    blocks: list[Array] | None
    priors: Priors

    def log_prior_of(self, loadings: Array) -> Array:
        """For λ (..., p, k), with any shared scale integrated out."""
        listed = self.free & ~self.is_cross
        prior = self.priors.of_loadings.take(np.flatnonzero(listed))
        total = prior.log_density(loadings[..., listed])
        if self.is_cross.any():
            total += self.priors.of_cross_loadings.log_density(loadings[..., self.is_cross])
        return total

    def draw_precisions(self, loadings: Array, rng: np.random.Generator) -> Array:
        """Each λ's prior precision (chains, p, k), with any shared scale drawn given them all."""
        prior, shared = self.priors.of_loadings, loadings[:, self.free & ~self.is_cross]
        precision = np.ones(loadings.shape) / prior.scale**2
        if np.isfinite(df := prior.degrees_of_freedom):
            squares = df * prior.scale**2 + np.vecdot(shared, shared)
            drawn = rng.chisquare(df + shared.shape[1], len(loadings)) / squares
            precision[:] = drawn[:, None, None]
        return np.where(self.is_cross, self.priors.of_cross_loadings.scale**-2, precision)


class Draws(NamedTuple):
    """With leading axes. An ordinal item's are for its latent response, of variance 1."""

    loadings: Array
    factor_correlation: Array
    uniquenesses: Array
    mean: Array
    cuts: Array


@dataclass(eq=False)
class State:
    """Where the chains are. Every array has them on its first axis.

    `slopes` (p, k) and `cuts` (p, C + 1) are in units of each variable's residual spread √ψ.
    """

    slopes: Array
    cuts: Array
    uniquenesses: Array
    mean: Array
    factor_correlation: Array
    factors: Array

    @property
    def loadings(self) -> Array:
        """λ, on which the prior is."""
        return self.slopes * np.sqrt(self.uniquenesses)[..., None]

    def as_draws(self, is_ordinal: Array) -> Draws:
        explained = np.vecdot(self.slopes @ self.factor_correlation, self.slopes)
        uniquenesses = np.where(is_ordinal, 1 / (1 + explained), self.uniquenesses)
        spread = np.sqrt(uniquenesses)[..., None]
        return Draws(
            loadings=self.slopes * spread,
            factor_correlation=self.factor_correlation.copy(),
            uniquenesses=uniquenesses,
            mean=self.mean.copy(),
            cuts=scaled_cuts(self.cuts, spread),
        )
