"""The sampling distribution of θ̂, and by the delta method that of any smooth function of it.

If θ̂ varies independently along some directions, with the spreads sᵢ, then f(θ̂) has the variance
Σᵢ (sᵢ f′ᵢ)², where f′ᵢ is its derivative along the i-th. Central differences give those.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.tolerances import DIFFERENCE_STEP, SAME_ESTIMATE

# Information per row, in natural units, that counts as none. The observed information is less
# exact than the expected, since on a ridge it is of the size of the score that is left.
FLAT_EXPECTED, FLAT_OBSERVED = 1e-9, 1e-6
UNMOVED = 1e-4  # a standardised quantity that a flat direction moves by less is identified
CONSTANT = 1e-9  # and one whose standardised error is less is fixed; the rest is rounding
CHUNK_VALUES = 2**16  # of the values that a function is given at a time


@dataclass(frozen=True, eq=False)
class SamplingError:
    """Cov(θ̂) = Σᵢ sᵢ² dᵢdᵢᵀ over the `directions` d (m, q) and their `spreads` s (m,).

    Each direction has length 1 in natural units. A spread is infinite where the data say nothing.
    """

    directions: Array
    spreads: Array

    @classmethod
    def from_information(
        cls, information: Array, units: Array, held: Array, n_obs: int, is_expected: bool
    ) -> "SamplingError":
        """The inverse of the `information`, among moves that leave the rows of `held` · θ alone."""
        scaled = information * np.outer(units, units) / n_obs
        if len(held):
            allowed = tangent_basis(held * units)
            values, vectors = np.linalg.eigh(allowed.T @ scaled @ allowed)
            vectors = allowed @ vectors
        else:
            values, vectors = np.linalg.eigh(scaled)
        is_known = values >= (FLAT_EXPECTED if is_expected else FLAT_OBSERVED)
        spreads = np.full(len(values), np.inf)
        spreads[is_known] = (n_obs * values[is_known]) ** -0.5
        return cls(vectors.T * units, spreads)

    def sandwich(self, score_covariance: Array) -> "SamplingError":
        """A⁻¹BA⁻¹, where this is A⁻¹ and B is the covariance (q, q) of the estimating equations."""
        is_known = np.isfinite(self.spreads)
        known = self.directions[is_known]
        scaled = known * self.spreads[is_known, None] ** 2
        variances, vectors = np.linalg.eigh(scaled @ score_covariance @ scaled.T)
        return SamplingError(
            directions=np.vstack([vectors.T @ known, self.directions[~is_known]]),
            spreads=np.concatenate([np.sqrt(variances.clip(0)), self.spreads[~is_known]]),
        )

    def trace(self, matrix: Array) -> float:
        """tr(Cov(θ̂) B) for a `matrix` B (q, q), without the directions that the data leave open."""
        is_known = np.isfinite(self.spreads)
        root = self.directions[is_known] * self.spreads[is_known, None]
        return float(np.sum((root @ matrix) * root))


def tangent_basis(normals: Array) -> Array:
    """An orthonormal basis (q, ·) of the vectors at right angles to the rows of `normals`."""
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    _, sizes, vectors = np.linalg.svd(normals / np.maximum(lengths, np.finfo(float).tiny))
    return vectors[np.sum(sizes > np.sqrt(np.finfo(float).eps)) :].T


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The reported values (m, cells) one small step `ahead` and `behind` along each direction.

    `rivals` (solutions, cells) has the values of all that fit equally well, if several do.
    """

    ahead: Array
    behind: Array
    spreads: Array
    rivals: Array | None = None

    @classmethod
    def of(
        cls, values_at: Callable[[Array], Array], theta: Array, error: SamplingError
    ) -> "Neighbours":
        steps = DIFFERENCE_STEP * error.directions
        return cls(values_at(theta + steps), values_at(theta - steps), error.spreads)

    def errors(self, function: Callable[[Array], Array], scale: Array | float = 1.0) -> Array:
        """The standard errors of `function`, which maps values (m, cells) to quantities (m, ...).

        An error is NaN if a direction of which the data say nothing moves its quantity, or if
        rivals disagree on it. `scale` has the quantities' units, by which that is judged.
        """
        variances, drifts = np.zeros(()), np.zeros(())
        for some in batches(len(self.spreads), self.ahead.shape[1], CHUNK_VALUES):
            slopes = (function(self.ahead[some]) - function(self.behind[some])) / (
                2 * DIFFERENCE_STEP * scale
            )
            spreads, is_flat = self.spreads[some], np.isinf(self.spreads[some])
            variances = variances + np.tensordot(spreads[~is_flat] ** 2, slopes[~is_flat] ** 2, 1)
            drifts = drifts + np.sum(slopes[is_flat] ** 2, axis=0)
        errors = np.where(variances < CONSTANT**2, 0, np.sqrt(variances))
        if self.rivals is not None:
            errors = np.where(disagree(function(self.rivals) / scale), np.nan, errors)
        return np.where(drifts > UNMOVED**2, np.nan, errors) * scale


def disagree(standardized: Array) -> Array:
    """True for the quantities (solutions, ...) that are not the same in all solutions."""
    return np.ptp(standardized, axis=0) > SAME_ESTIMATE
