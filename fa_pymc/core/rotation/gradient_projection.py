"""Gradient-projection rotation of standardised loadings, for many starts or draws at once.

A rotation is a matrix M: the loadings become ΛM, the factors M⁻¹f, and Φ = (MᵀM)⁻¹.
"""

import numpy as np

from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.data.arrays import Array

NEGLIGIBLE = 1e-6  # a row or column of standardised loadings this short has no direction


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
