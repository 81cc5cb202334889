"""One orientation for draws of Λ (s, p, k) from any model, with no fit to take it from.

Each function gives a matrix M (s, k, k) for each draw, such that the ΛM agree.
"""

from collections.abc import Callable

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.rotation.alignment import align_draws, consensus, match, procrustes
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.orientation import convention, factor_correlation, find_rotation, signs

type Orient = Callable[[Array], Array]

N_ROUNDS = 10  # of matching the draws to their mean, and taking the mean anew
N_PROBES = 500  # draws that are enough to tell how groups hang together
# Groups count as turning apart if orienting each alone leaves less than this share of the scatter.
APART = 0.5


def by_rotation(draws: Array, rotation: Rotation | None) -> Array:
    """To the rotation's optimum for each draw; or, with None, as near as it goes to their mean."""
    _, p, k = draws.shape
    if rotation is None or rotation.target is None:
        # Without ψ there is no standardised scale; one common factor keeps tolerances meaningful.
        draws = draws / np.sqrt(k * np.mean(draws**2))
    center = consensus(draws)
    matrix = find_rotation(center, np.ones(p), rotation)
    if rotation is None:
        return procrustes(draws, center @ matrix)
    correlation = factor_correlation(matrix) if rotation.oblique else np.eye(k)
    return align_draws(draws, np.ones(draws.shape[:2]), rotation, center @ matrix, correlation)


def by_permutation(draws: Array) -> Array:
    """By signs and order alone, into falling sums of squares and positive sums."""
    some, center = _probes(draws), draws[0]
    for _ in range(N_ROUNDS):
        center = np.mean(some @ match(some, center), axis=0)
    return match(draws, center @ convention(center, np.eye(draws.shape[-1])))


def by_sign(draws: Array) -> Array:
    """By signs alone, into positive sums. A factor with a loading fixed off zero keeps its sign."""
    center = draws[0]
    for _ in range(N_ROUNDS):
        center = np.mean(draws * _signs_toward(draws, center)[:, None, :], axis=0)
    flips = _signs_toward(draws, center * signs(center))
    if len(draws) > 1:
        is_fixed = (draws == draws[0]).all(axis=0) & (draws[0] != 0)
        flips[:, is_fixed.any(axis=0)] = 1
    return flips[:, None, :] * np.eye(draws.shape[-1])


def groups_turn_apart(draws: Array, orient: Orient) -> bool:
    """Whether each group of `draws` (s, groups, p, k) has an orientation of its own.

    That is so if nothing in the model ties one group's factors to another's. Then no single
    matrix for each draw can bring all the groups to rest.
    """
    some = _probes(draws)

    def scatter(loadings: Array) -> float:
        return float(np.var(loadings @ orient(loadings), axis=0).sum())

    together = scatter(some.reshape(len(some), -1, some.shape[-1]))
    return sum(scatter(group) for group in some.swapaxes(0, 1)) < APART * together


def _signs_toward(draws: Array, center: Array) -> Array:
    return np.where(np.sum(draws * center, axis=1) < 0, -1.0, 1.0)


def _probes(draws: Array) -> Array:
    return draws[:: max(len(draws) // N_PROBES, 1)]
