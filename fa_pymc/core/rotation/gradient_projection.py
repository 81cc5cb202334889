"""Gradient-projection rotation of standardised loadings, for many starts or draws at once.

A rotation is a matrix M: the loadings become ΛM, the factors M⁻¹f, and Φ = (MᵀM)⁻¹.
"""

import numpy as np

from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.data.arrays import Array

NEGLIGIBLE = 1e-6  # a row or column of standardised loadings this short has no direction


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


def row_weights(loadings: Array, rotation: Rotation) -> Array:
    """What Kaiser normalisation divides each row by (..., p, 1)."""
    lengths = _lengths(loadings, -1)[..., None]
    return np.where((lengths > NEGLIGIBLE) & bool(rotation.normalize), lengths, 1.0)


def complete(loadings: Array, axes: Array, rotation: Rotation) -> Array:
    """M for the factor axes that `descend` found, with promax's step beyond varimax."""
    if rotation.method != "promax":
        return np.linalg.inv(axes).mT if rotation.oblique else axes
    varimax = loadings @ axes
    sharpened = varimax * np.abs(varimax) ** (rotation.power - 1)
    step = np.linalg.solve(varimax.mT @ varimax, varimax.mT @ sharpened)
    return axes @ step * _lengths(np.linalg.inv(step), -1)[..., None, :]


def slope(scaled: Array, weights: Array, axes: Array, rotation: Rotation) -> tuple[Array, Array]:
    """The criterion at the factor axes (..., k, k), and its gradient within the allowed axes."""
    p, k = scaled.shape[-2:]
    criterion = rotation.criterion(p, k, weights)
    if not rotation.searches_oblique:
        value, gradient = criterion(rotated := scaled @ axes)
        torque = rotated.mT @ gradient
        return value, axes @ (torque - torque.mT) / 2
    matrix = np.linalg.inv(axes).mT
    value, gradient = criterion(rotated := scaled @ matrix)
    gradient = -matrix @ (gradient.mT @ rotated)
    return value, gradient - axes * np.vecdot(axes.mT, gradient.mT)[..., None, :]


def descend(
    loadings: Array, axes: Array, rotation: Rotation, tolerance: float, max_iterations: int = 3000
) -> tuple[Array, Array]:
    """Local minima from the starting `axes` (s, k, k), and their values.

    `loadings` is (p, k), or (s, p, k) for one matrix per start. Step lengths are
    Barzilai–Borwein's, accepted against a running average of the values.
    """
    weights = row_weights(loadings, rotation)
    scaled = loadings / weights
    size = float(np.mean(scaled**2)) * scaled.shape[-2]
    axes, active = axes.copy(), np.arange(len(axes))
    values, gradients = slope(scaled, weights, axes, rotation)
    here, gradient, level = axes, gradients, values.copy()
    length = np.full(len(axes), 1 / max(size, NEGLIGIBLE))
    for _ in range(max_iterations):
        squares = _inner(gradient, gradient)
        going = (squares > (tolerance * size) ** 2) & (length * size > 1e-12)
        if not going.all():
            active, here, gradient, level, length, squares = (
                part[going] for part in (active, here, gradient, level, length, squares)
            )
            if loadings.ndim == 3:
                scaled, weights = scaled[going], weights[going]
            if not len(active):
                break
        length = np.minimum(length, 0.5 / np.sqrt(squares))
        trial = _retract(here, length[:, None, None] * gradient, rotation.searches_oblique)
        value, new = slope(scaled, weights, trial, rotation)
        accept = value <= level - 1e-4 * length * squares + 1e-14 * np.abs(level)
        change = new - gradient
        bend = _inner(trial - here, change)
        secant = np.where(bend > 0, bend / (_inner(change, change) + 1e-300), np.inf)
        length = np.where(accept, secant, length / 3)
        level = np.where(accept, 0.7 * level + 0.3 * value, level)
        here = np.where(accept[:, None, None], trial, here)
        gradient = np.where(accept[:, None, None], new, gradient)
        axes[active], values[active[accept]] = here, value[accept]
    return axes, values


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


def _retract(axes: Array, step: Array, oblique: bool) -> Array:
    if oblique:
        return (axes - step) / _lengths(axes - step, -2)[..., None, :]
    # Cayley's transform: orthogonal to rounding, and cheaper in batches than an SVD.
    half = step @ axes.mT
    return np.linalg.solve(np.eye(axes.shape[-1]) + (half - half.mT) / 4, 2 * axes) - axes


def _lengths(matrix: Array, axis: int) -> Array:
    moved = np.moveaxis(matrix, axis, -1)
    return np.sqrt(np.vecdot(moved, moved))


def _inner(a: Array, b: Array) -> Array:
    return np.einsum("sij,sij->s", a, b)
