"""Bringing draws or replicates of the loadings (s, p, k) into one orientation.

Each draw gets a matrix M (s, k, k), such that the ΛM agree. `align_draws` takes the orientation
from a reference, such as a fit; `orient_draws` finds one in the draws themselves.
"""

from collections.abc import Callable

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.gradient_projection import NEGLIGIBLE, complete, descend
from fa_pymc.rotation.orientation import canonical, convention, factor_correlation, find_rotation
from fa_pymc.spec.signs import signs

CONSENSUS_DRAWS, CONSENSUS_ROUNDS = 500, 10  # the consensus is only a starting orientation
TOLERANCE, MOST_ITERATIONS = 1e-4, 200  # for one draw's rotation: far within any posterior spread
APART = 0.5  # groups turn apart if orienting each alone leaves less than this share of the scatter
CHUNK_VALUES = 2**17  # loadings that are rotated at once, to stay in the CPU's cache


def procrustes(loadings: Array, reference: Array) -> Array:
    """The orthogonal Q (..., k, k) that brings ΛQ nearest to `reference`."""
    u, _, vt = np.linalg.svd(loadings.mT @ reference)
    return u @ vt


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


def reflect(loadings: Array, reference: Array) -> Array:
    """The diagonal matrices of ±1 (..., k, k) that bring `loadings` nearest to `reference`."""
    return signs(loadings, reference)[..., None, :] * np.eye(loadings.shape[-1])


# For each symmetry of a model, how a draw is brought nearest to a reference.
SYMMETRIES = {"rotations": procrustes, "permutations": match, "signs": reflect}


def consensus(draws: Array, symmetry: str = "rotations") -> Array:
    """The (p, k) matrix nearest to all `draws` (s, p, k), once each is turned toward it."""
    draws = _thinned(draws)
    center = draws[0]
    for _ in range(CONSENSUS_ROUNDS):
        center = np.mean(draws @ SYMMETRIES[symmetry](draws, center), axis=0)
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


def orient_draws(
    draws: Array,
    symmetry: str,
    rotation: Rotation | None = None,
    uniquenesses: Array | None = None,
    like: Array | None = None,
) -> Array:
    """M (s, k, k) that aligns `draws` with their own consensus, as far as the `symmetry` allows.

    The consensus is rotated, ordered and signed as a fit would be, or else takes the order and
    signs of `like` (p, k). Standardised draws come with their `uniquenesses` (s, p). Without
    those or a rotation, each draw goes as near to the consensus as it can.
    """
    s, p, k = draws.shape
    has_target = rotation is not None and rotation.target is not None
    if symmetry == "rotations" and uniquenesses is None and not has_target:
        # Without ψ there is no standardised scale; one common factor keeps tolerances meaningful.
        draws = draws / np.sqrt(k * np.mean(draws**2))
    variances = np.ones((s, p)) if uniquenesses is None else uniquenesses
    center = consensus(draws, symmetry)
    if symmetry == "rotations":
        matrix = find_rotation(center, variances.mean(axis=0), rotation)
    else:
        matrix = np.diag(signs(center)) if symmetry == "signs" else convention(center, np.eye(k))
    if like is not None:
        arrange = reflect if symmetry == "signs" else match
        matrix = matrix @ arrange((center @ matrix)[None], like)[0]

    if rotation is not None or uniquenesses is not None:
        return align_draws(draws, variances, rotation, center @ matrix, factor_correlation(matrix))
    matrices = SYMMETRIES[symmetry](draws, center @ matrix)
    if symmetry == "signs" and s > 1:  # a factor with a loading fixed off zero keeps its sign
        is_fixed = ((draws == draws[0]).all(axis=0) & (draws[0] != 0)).any(axis=0)
        matrices[:, is_fixed] = np.eye(k)[is_fixed]
    return matrices


def within_pattern(pattern: Array, s: int, rotate: Callable[[Array], Array]) -> Array:
    """M (s, k, k) that keeps a pattern's zeros: `rotate` acts on each set of like factors."""
    k = pattern.shape[1]
    matrices = np.zeros((s, k, k))
    kinds = np.unique(pattern, axis=1, return_inverse=True)[1].ravel()
    for kind in np.unique(kinds):
        alike = np.flatnonzero(kinds == kind)
        matrices[:, alike[:, None], alike] = rotate(alike)
    return matrices


def groups_turn_apart(draws: Array, symmetry: str) -> bool:
    """Whether each group of `draws` (s, groups, p, k) has an orientation of its own.

    That is so if nothing in the model ties one group's factors to another's. Then no single
    matrix for each draw can bring all the groups to rest.
    """
    some = _thinned(draws)

    def scatter(loadings: Array) -> float:
        return float(np.var(loadings @ orient_draws(loadings, symmetry), axis=0).sum())

    together = scatter(some.reshape(len(some), -1, some.shape[-1]))
    return sum(scatter(group) for group in some.swapaxes(0, 1)) < APART * together


def _thinned(draws: Array) -> Array:
    return draws[:: max(len(draws) // CONSENSUS_DRAWS, 1)]
