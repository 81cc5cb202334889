"""Choosing the factors' orientation: the best rotation, and then their order and signs.

Draws or replicates (s, p, k) each get a matrix M (s, k, k), such that the ΛM agree. `align_draws`
takes the orientation from a reference, such as a fit; `orient_draws` finds one in the draws.
"""

from collections.abc import Callable

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.tolerances import NEGLIGIBLE_LOADING
from fa_pymc.rotation import orthomax
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.gradient_projection import (
    complete,
    descend,
    gradient_scale,
    lengths,
    minimize,
    row_weights,
)
from fa_pymc.spec.signs import signs

# Geomin, bifactor rotations and partial targets have narrow best minima; the rest seldom do.
RANDOM_STARTS, RANDOM_STARTS_IF_NARROW = 10, 100
MANY_LOADINGS = 2000  # beyond, the random starts thin out in proportion, to a fifth
SEARCH_GRADIENT = 1e-4  # the relative gradient to which every start descends
FINAL_GRADIENT = 1e-9  # and the best of them
SAME_VALUE = 1e-7  # relative: criteria this near are tied, and rounding must not choose
MERGED = 1e6  # the condition number of axes of which two have run together
CONSENSUS_DRAWS, CONSENSUS_ROUNDS = 500, 10  # the consensus is only a starting orientation
TOLERANCE, MOST_ITERATIONS = 1e-4, 200  # for one draw's rotation: far within any posterior spread
APART = 0.5  # groups turn apart if orienting each alone leaves less than this share of the scatter
CHUNK_VALUES = 2**17  # loadings that are rotated at once, to stay in the CPU's cache


def find_rotation(loadings: Array, uniquenesses: Array, rotation: Rotation | None) -> Array:
    """M (k, k) for the best rotation found, with the factors ordered and signed."""
    k = loadings.shape[1]
    # Beginning from a conventional form makes the result independent of the given orientation.
    matrix = canonical(loadings, uniquenesses)
    matrix = matrix @ convention(loadings @ matrix, np.eye(k))
    if rotation is None or k == 0:
        return matrix
    unrotated = loadings @ matrix

    if rotation.target is not None:
        matrix = matrix @ _best_rotation(unrotated, rotation)
        return matrix * signs(loadings @ matrix, np.nan_to_num(rotation.target))

    # A factor without loadings is left alone: an oblique rotation could not tell it from any other.
    used = np.count_nonzero(lengths(unrotated, 0) > NEGLIGIBLE_LOADING)
    if used > 1:
        matrix[:, :used] = matrix[:, :used] @ _best_rotation(unrotated[:, :used], rotation)
    correlation = factor_correlation(matrix) if rotation.oblique else np.eye(k)
    return matrix @ convention(loadings @ matrix, correlation, rotation)


def canonical(loadings: Array, uniquenesses: Array) -> Array:
    """The orthogonal M (..., k, k) that makes ΛᵀΨ⁻¹Λ diagonal."""
    whitened = loadings / np.sqrt(uniquenesses)[..., None]
    return np.linalg.svd(whitened, full_matrices=False).Vh.mT


def factor_correlation(matrix: Array) -> Array:
    """Φ = (MᵀM)⁻¹."""
    inverse = np.linalg.inv(matrix)
    return inverse @ inverse.mT


def convention(loadings: Array, correlation: Array, rotation: Rotation | None = None) -> Array:
    """The signed permutation (k, k) into falling explained variance and positive sums."""
    explained = np.vecdot(correlation, loadings.T @ loadings)  # diag(ΦΛᵀΛ)
    if rotation is not None and rotation.has_general_factor:
        explained[0] = np.inf  # it stays first, however weak it is
    order = (-explained).argsort(kind="stable")
    return np.diag(signs(loadings))[:, order]


def haar(rng: np.random.Generator, shape: tuple[int, ...], k: int) -> Array:
    """Uniformly random orthogonal matrices (*shape, k, k)."""
    q, r = np.linalg.qr(rng.standard_normal((*shape, k, k)))
    return q * np.copysign(1, np.linalg.diagonal(r))[..., None, :]


def _best_rotation(loadings: Array, rotation: Rotation) -> Array:
    with progress.task("Rotating the factors"):
        if rotation.is_orthomax and loadings.shape[1] <= orthomax.MOST_FACTORS:
            axes = _best_orthomax_axes(loadings, rotation)
        else:
            axes = _best_axes(loadings, rotation)
    return complete(loadings, axes, rotation)


def _best_axes(loadings: Array, rotation: Rotation) -> Array:
    ends, values = descend(loadings, _starts(loadings, rotation), rotation, SEARCH_GRADIENT)
    axes = descend(loadings, ends[[_first_best(values)]], rotation, FINAL_GRADIENT)[0][0]
    if np.linalg.cond(axes) > MERGED:
        raise ValueError(
            f"The {rotation.method} rotation merges two factors here. Use an orthogonal "
            "rotation, or fewer factors."
        )
    return axes


def _best_orthomax_axes(loadings: Array, rotation: Rotation) -> Array:
    """What `_best_axes` finds, by the shortcuts that a polynomial criterion allows."""
    scaled = loadings / row_weights(loadings, rotation)
    criterion = orthomax.Orthomax.of(scaled, rotation.complexity_weight(*loadings.shape))
    if (axes := orthomax.plain_structure(scaled, criterion)) is not None:
        return axes
    ends, values = minimize(
        lambda axes, _: criterion.slope(axes),
        _starts(loadings, rotation),
        oblique=False,
        scale=gradient_scale(scaled),
        tolerance=SEARCH_GRADIENT,
    )
    best = ends[_first_best(values)]
    if (axes := criterion.refine(best, orthomax.FLAT)) is not None:
        return axes
    return descend(loadings, best[None], rotation, FINAL_GRADIENT)[0][0]


def _starts(loadings: Array, rotation: Rotation) -> Array:
    """Axes (s, k, k) to descend from: those given, and random ones."""
    k = loadings.shape[1]
    is_narrow = rotation.method in ("geomin", "target") or rotation.has_general_factor
    most = RANDOM_STARTS_IF_NARROW if is_narrow else RANDOM_STARTS
    n_random = int(np.clip(most * MANY_LOADINGS / loadings.size, most // 5, most))
    starts = np.concatenate([np.eye(k)[None], haar(np.random.default_rng(0), (n_random,), k)])
    if rotation.target is None:
        return starts
    reflected = starts.copy()  # signs matter here, and no descent can change the determinant's
    reflected[:, :, 0] *= -1
    return np.concatenate([starts, reflected])


def _first_best(values: Array) -> int:
    least = values.min()
    return int(np.argmax(values <= least + SAME_VALUE * (1 + abs(least))))


# Bringing draws into one orientation.


def procrustes(loadings: Array, reference: Array) -> Array:
    """The orthogonal Q (..., k, k) that brings ΛQ nearest to `reference`."""
    u, _, vt = np.linalg.svd(loadings.mT @ reference)
    return u @ vt


def match(loadings: Array, reference: Array, rotation: Rotation | None = None) -> Array:
    """The signed permutations (s, k, k) that bring each of `loadings` nearest to `reference`.

    The general factor of a bifactor `rotation` changes places with no other.
    """
    from scipy.optimize import linear_sum_assignment

    agreement = loadings.mT @ reference
    # A reference factor without loadings takes what is left over, signed by its sum.
    agreement += NEGLIGIBLE_LOADING * loadings.sum(axis=-2)[..., None]
    sizes = np.abs(agreement)
    if rotation is not None and rotation.has_general_factor:
        sizes[:, 0, 1:] = sizes[:, 1:, 0] = -np.inf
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
        matrices[some] = matrix @ match(loadings @ matrix, reference, rotation)
    return matrices


def orient_draws(draws: Array, symmetry: str, rotation: Rotation | None = None) -> Array:
    """M (s, k, k) that aligns `draws` with their own consensus, as far as the `symmetry` allows.

    The consensus is rotated, ordered and signed as a fit would be. Without a rotation, each draw
    goes as near to it as it can.
    """
    s, p, k = draws.shape
    if symmetry == "rotations" and (rotation is None or rotation.target is None):
        # Without ψ there is no standardised scale; one common factor keeps tolerances meaningful.
        draws = draws / np.sqrt(k * np.mean(draws**2))
    center = consensus(draws, symmetry)
    if symmetry == "rotations":
        matrix = find_rotation(center, np.ones(p), rotation)
    else:
        matrix = np.diag(signs(center)) if symmetry == "signs" else convention(center, np.eye(k))
    reference = center @ matrix
    if rotation is not None:
        return align_draws(draws, np.ones((s, p)), rotation, reference, factor_correlation(matrix))
    matrices = SYMMETRIES[symmetry](draws, reference)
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
