"""Choosing the factors' orientation: the best rotation, and then their order and signs."""

import numpy as np

from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.core.rotation.gradient_projection import NEGLIGIBLE, _lengths, complete, descend
from fa_pymc.data.arrays import Array


def find_rotation(loadings: Array, uniquenesses: Array, rotation: Rotation | None) -> Array:
    """M (k, k) for the best rotation found, with the factors ordered and signed."""
    k = loadings.shape[1]
    turn = canonical(loadings, uniquenesses)
    turn = turn @ convention(loadings @ turn, np.eye(k))
    if rotation is None or k == 0:
        return turn
    # A factor without loadings is left alone: an oblique rotation could not tell it from any other.
    used = k if rotation.target is not None else np.sum(_lengths(loadings @ turn, 0) > NEGLIGIBLE)
    matrix = np.eye(k)
    if used > 1 or rotation.target is not None:
        matrix[:used, :used] = _best_rotation((loadings @ turn)[:, :used], rotation)
    matrix = turn @ matrix
    rotated = loadings @ matrix
    if rotation.target is None:
        return matrix @ convention(rotated, factor_correlation(matrix))
    agreement = np.nansum(rotated * rotation.target, axis=0)
    return matrix * np.where(agreement == 0, signs(rotated), np.sign(agreement))


def canonical(loadings: Array, uniquenesses: Array) -> Array:
    """The orthogonal M (..., k, k) that makes ΛᵀΨ⁻¹Λ diagonal."""
    return np.linalg.svd(loadings / np.sqrt(uniquenesses)[..., None], full_matrices=False)[2].mT


def factor_correlation(matrix: Array) -> Array:
    inverse = np.linalg.inv(matrix)
    return inverse @ inverse.mT


def explained(loadings: Array, correlation: Array) -> Array:
    """Each factor's share (k,) of the summed communalities: diag(ΦΛᵀΛ)."""
    return np.vecdot(correlation, loadings.T @ loadings)


def signs(loadings: Array) -> Array:
    """±1 to make each column's sum positive; its sum of cubes, if the sum is zero."""
    sums = loadings.sum(axis=0)
    tied = np.abs(sums) < 1e-7
    return np.copysign(1, np.where(tied, (loadings**3).sum(axis=0), sums) if tied.any() else sums)


def convention(loadings: Array, correlation: Array) -> Array:
    """The signed permutation (k, k) into falling explained variance and positive sums."""
    order = np.argsort(-explained(loadings, correlation), kind="stable")
    return np.diag(signs(loadings))[:, order]


def haar(rng: np.random.Generator, shape: tuple[int, ...], k: int) -> Array:
    """Uniformly random orthogonal matrices (*shape, k, k)."""
    q, r = np.linalg.qr(rng.standard_normal((*shape, k, k)))
    return q * np.copysign(1, np.linalg.diagonal(r))[..., None, :]


def _best_rotation(loadings: Array, rotation: Rotation) -> Array:
    p, k = loadings.shape
    # Geomin and partial targets have narrow best minima; the quartic criteria seldom do.
    most = 100 if rotation.method in ("geomin", "target") else 10
    n_random = int(np.clip(2000 * most / (p * k), most // 5, most))
    starts = np.concatenate([np.eye(k)[None], haar(np.random.default_rng(0), (n_random,), k)])
    if rotation.target is not None:  # signs matter, and no descent can change the determinant's
        starts = np.concatenate([starts, starts * np.where(np.arange(k) == 0, -1, 1)])
    axes, values = descend(loadings, starts, rotation, 1e-4)
    # Among equally good ends, the earliest: the choice must not hang on rounding.
    best = np.argmax(values <= values.min() + 1e-7 * (1 + abs(values.min())))
    axes, _ = descend(loadings, axes[[best]], rotation, 1e-9)
    if np.linalg.cond(axes[0]) > 1e6:
        raise ValueError(
            f"The {rotation.method} rotation merges two factors here. Use an orthogonal "
            "rotation, or fewer factors."
        )
    return complete(loadings, axes[0], rotation)
