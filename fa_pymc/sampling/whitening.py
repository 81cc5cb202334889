"""Undoing a posterior's correlations with a matrix that differs from I in few directions."""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.algebra import LowRankUpdate

# Directions whose curvature is within this factor of 1 are left alone: whitening them would cost
# more in each gradient than it saves in steps.
NEAR_ONE = 1.1
# A direction with less curvature is no wider for it, since a ridge that long is seldom straight.
LEAST_CURVATURE = 1e-3


def identity(size: int) -> LowRankUpdate:
    return LowRankUpdate(np.zeros((size, 1)), np.zeros((size, 1)))


def inverse_root(curvature: Array, near_one: float = NEAR_ONE) -> LowRankUpdate:
    """About `curvature`^(−1/2), for a symmetric matrix with ones on its diagonal."""
    values, vectors = np.linalg.eigh(curvature)
    values = np.maximum(np.abs(values), LEAST_CURVATURE)
    kept = (values > near_one) | (values < 1 / near_one)
    if not kept.any():
        return identity(len(values))
    return LowRankUpdate(vectors[:, kept] * (values[kept] ** -0.5 - 1), vectors[:, kept])


def undo(update: LowRankUpdate, vectors: Array) -> Array:
    """The inverse of the matrix times each of `vectors` (..., size), by Woodbury's identity."""
    left, right = update
    inner = np.linalg.inv(np.eye(left.shape[1]) + left.T @ right)
    return vectors - vectors @ right @ inner @ left.T


def log_det(update: LowRankUpdate) -> float:
    left, right = update
    return float(np.linalg.slogdet(np.eye(left.shape[1]) + right.T @ left).logabsdet)
