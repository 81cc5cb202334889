"""Bringing draws or replicates of the loadings into one orientation."""

from collections.abc import Callable

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.gradient_projection import NEGLIGIBLE, complete, descend
from fa_pymc.rotation.orientation import canonical

CONSENSUS_DRAWS, CONSENSUS_ROUNDS = 500, 10  # the consensus is only a starting orientation
TOLERANCE, MOST_ITERATIONS = 1e-4, 200  # for one draw's rotation: far within any posterior spread
CHUNK_VALUES = 2**17  # loadings that are rotated at once, to stay in the CPU's cache


def procrustes(loadings: Array, reference: Array) -> Array:
    """The orthogonal Q (..., k, k) that brings ΛQ nearest to `reference`."""
    u, _, vt = np.linalg.svd(loadings.mT @ reference)
    return u @ vt


def consensus(draws: Array) -> Array:
    """The (p, k) matrix nearest to all `draws` (s, p, k) once each is rotated toward it."""
    draws = draws[:: max(len(draws) // CONSENSUS_DRAWS, 1)]
    center = draws[0]
    for _ in range(CONSENSUS_ROUNDS):
        center = np.mean(draws @ procrustes(draws, center), axis=0)
    return center


def align_draws(
    draws: Array,
    uniquenesses: Array,
    rotation: Rotation | None,
    reference: Array,
    correlation: Array,
) -> Array:
    """M (s, k, k) for each of the standardised `draws` (s, p, k).

    Each draw goes to its own optimum of the rotation's criterion, from the start nearest to
    `reference`, whose factors have this `correlation`. Optimal assignment then gives it the
    reference's order and signs.
    """
    s, p, k = draws.shape
    matrices = np.empty((s, k, k))
    root = np.linalg.cholesky(correlation)
    for some in batches(s, p * k, CHUNK_VALUES) if k else []:
        loadings = draws[some]
        if rotation is None or k == 1:
            matrix = canonical(loadings, uniquenesses[some])
        else:
            axes = procrustes(loadings, reference @ root)
            axes = axes @ root.T if rotation.searches_oblique else axes
            axes, _ = descend(loadings, axes, rotation, TOLERANCE, MOST_ITERATIONS)
            matrix = complete(loadings, axes, rotation)
        matrices[some] = matrix @ match(loadings @ matrix, reference)
    return matrices


def match(loadings: Array, reference: Array) -> Array:
    """The signed permutations (s, k, k) that bring each of `loadings` nearest to `reference`."""
    from scipy.optimize import linear_sum_assignment

    agreement = loadings.mT @ reference
    # A reference factor without loadings takes what is left over, signed by its sum.
    agreement += NEGLIGIBLE * loadings.sum(axis=-2)[..., None]
    sizes = np.abs(agreement)
    # Where each factor's best match is a different one, that is the optimal assignment.
    permutations = 1.0 * (sizes == sizes.max(axis=-1, keepdims=True, initial=0))
    is_settled = (permutations.sum(axis=-1) == 1) & (permutations.sum(axis=-2) == 1)
    for i in np.flatnonzero(~is_settled.all(axis=-1)):
        permutations[i] = 0
        permutations[i][linear_sum_assignment(sizes[i], maximize=True)] = 1
    return np.copysign(permutations, agreement)


def within_pattern(pattern: Array, s: int, rotate: Callable[[Array], Array]) -> Array:
    """M (s, k, k) that keeps a pattern's zeros: `rotate` acts on each set of like factors."""
    k = pattern.shape[1]
    matrices = np.zeros((s, k, k))
    kinds = np.unique(pattern, axis=1, return_inverse=True)[1].ravel()
    for kind in np.unique(kinds):
        alike = np.flatnonzero(kinds == kind)
        matrices[:, alike[:, None], alike] = rotate(alike)
    return matrices
