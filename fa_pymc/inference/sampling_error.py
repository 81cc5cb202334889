"""The sampling distribution of θ̂, as independent directions with a standard deviation each."""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array

# Information per row, in natural units, that counts as none. The observed information is less
# exact than the expected, since on a ridge it is of the size of the score that is left.
FLAT_EXPECTED, FLAT_OBSERVED = 1e-9, 1e-6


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
