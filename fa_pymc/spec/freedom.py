"""The directions in which loadings rotate without changing Σ, and the degrees of freedom left."""

from itertools import combinations

import numpy as np

from fa_pymc.data.arrays import Array

NO_MOVEMENT = 1e-6  # rotating two factors that have no loadings moves Λ by less than this
ZEROS_KEPT = 1e-10  # a unit move whose fixed loadings have a smaller sum of squares keeps them


def rotation_directions(loadings: Array, free: Array | None = None) -> Array:
    """An orthonormal basis (pk, r) of the moves ΛA, A skew, that leave Σ unchanged.

    Given `free` (p, k), only those that keep the other loadings at zero.
    """
    p, k = loadings.shape
    moves = np.zeros((k * (k - 1) // 2, p, k))
    for move, (a, b) in zip(moves, combinations(range(k), 2)):
        move[:, a], move[:, b] = loadings[:, b], -loadings[:, a]
    basis, sizes, _ = np.linalg.svd(moves.reshape(len(moves), p * k).T, full_matrices=False)
    basis = basis[:, sizes > NO_MOVEMENT]
    if free is None or free.all():
        return basis
    of_fixed = basis[~free.ravel()]
    squares, mixtures = np.linalg.eigh(of_fixed.T @ of_fixed)
    return basis @ mixtures[:, squares < ZEROS_KEPT]


def degrees_of_freedom(free: Array) -> int:
    """The distinct entries of Σ, less the parameters, plus the rotations that `free` allows."""
    p, k = free.shape
    n_rotations = k * (k - 1) // 2
    if not free.all():
        generic = np.random.default_rng(0).standard_normal((p, k)) * free
        n_rotations = rotation_directions(generic, free).shape[1]
    return p * (p - 1) // 2 - int(free.sum()) + n_rotations
