"""Choosing the factors' orientation: the best rotation, and then their order and signs."""

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.rotation import orthomax
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.gradient_projection import (
    NEGLIGIBLE,
    complete,
    descend,
    gradient_scale,
    lengths,
    minimize,
    row_weights,
)
from fa_pymc.spec.signs import signs

# Geomin and partial targets have narrow best minima; the quartic criteria seldom do.
RANDOM_STARTS, RANDOM_STARTS_IF_NARROW = 10, 100
MANY_LOADINGS = 2000  # beyond, the random starts thin out in proportion, to a fifth
SEARCH_GRADIENT = 1e-4  # the relative gradient to which every start descends
FINAL_GRADIENT = 1e-9  # and the best of them
SAME_VALUE = 1e-7  # relative: criteria this near are tied, and rounding must not choose
MERGED = 1e6  # the condition number of axes of which two have run together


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
    used = np.count_nonzero(lengths(unrotated, 0) > NEGLIGIBLE)
    if used > 1:
        matrix[:, :used] = matrix[:, :used] @ _best_rotation(unrotated[:, :used], rotation)
    correlation = factor_correlation(matrix) if rotation.oblique else np.eye(k)
    return matrix @ convention(loadings @ matrix, correlation)


def canonical(loadings: Array, uniquenesses: Array) -> Array:
    """The orthogonal M (..., k, k) that makes ΛᵀΨ⁻¹Λ diagonal."""
    whitened = loadings / np.sqrt(uniquenesses)[..., None]
    return np.linalg.svd(whitened, full_matrices=False).Vh.mT


def factor_correlation(matrix: Array) -> Array:
    """Φ = (MᵀM)⁻¹."""
    inverse = np.linalg.inv(matrix)
    return inverse @ inverse.mT


def explained(loadings: Array, correlation: Array) -> Array:
    """Each factor's share (k,) of the summed communalities: diag(ΦΛᵀΛ)."""
    return np.vecdot(correlation, loadings.T @ loadings)


def convention(loadings: Array, correlation: Array) -> Array:
    """The signed permutation (k, k) into falling explained variance and positive sums."""
    order = (-explained(loadings, correlation)).argsort(kind="stable")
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
    axes = _descend_fully(loadings, ends[_first_best(values)], rotation)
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
    return _descend_fully(loadings, best, rotation)


def _starts(loadings: Array, rotation: Rotation) -> Array:
    """Axes (s, k, k) to descend from: those given, and random ones."""
    k = loadings.shape[1]
    is_narrow = rotation.method in ("geomin", "target")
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


def _descend_fully(loadings: Array, axes: Array, rotation: Rotation) -> Array:
    ends, _ = descend(loadings, axes[None], rotation, FINAL_GRADIENT)
    return ends[0]
