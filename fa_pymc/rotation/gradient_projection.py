"""Gradient-projection rotation of standardised loadings, for many starts or draws at once.

A rotation is a matrix M: the loadings become ΛM, the factors M⁻¹f, and Φ = (MᵀM)⁻¹. The search is
over the factor axes T, whose columns have length 1: M = T if they are orthogonal, and otherwise
M = (Tᵀ)⁻¹ (Jennrich 2001, 2002).
"""

from collections.abc import Callable

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import NEGLIGIBLE_LOADING, RELATIVE_ROUNDING, SUFFICIENT_DECREASE
from fa_pymc.rotation.criteria import Rotation, inner

# The values and projected gradients at some axes (s, k, k), given which starts (s,) these are.
type Slope = Callable[[Array, Array], tuple[Array, Array]]

MAX_ITERATIONS = 3000
LONGEST_STEP = 0.5  # about 30°, within which the criteria are roughly quadratic
SHORTEST_LENGTH = 1e-12  # relative to the first: a descent that needs less has met rounding
MEMORY = 0.7  # the weight of the past in the running average that a step must improve on


def lengths(matrix: Array, axis: int) -> Array:
    """The Euclidean lengths along one axis."""
    return np.sqrt(np.square(matrix).sum(axis=axis))


def row_weights(loadings: Array, rotation: Rotation) -> Array:
    """What Kaiser normalisation divides each row by (..., p, 1)."""
    if not rotation.normalize:
        return np.ones((*loadings.shape[:-1], 1))
    of_rows = lengths(loadings, -1)[..., None]
    return np.where(of_rows > NEGLIGIBLE_LOADING, of_rows, 1.0)


def complete(loadings: Array, axes: Array, rotation: Rotation) -> Array:
    """M for the factor axes that `descend` found, with promax's step beyond varimax.

    That step regresses a power of the varimax loadings on them, and restores unit variances.
    A general factor is uncorrelated with the others at any optimum, and is made exactly so.
    """
    if rotation.has_general_factor:
        general, groups = axes[..., :1], axes[..., 1:]
        groups = groups - general @ (general.mT @ groups)
        axes = np.concatenate([general, groups / lengths(groups, -2)[..., None, :]], axis=-1)
    if rotation.method != "promax":
        return np.linalg.inv(axes).mT if rotation.oblique else axes
    varimax = loadings @ axes
    sharpened = varimax * np.abs(varimax) ** (rotation.power - 1)
    step = np.linalg.solve(varimax.mT @ varimax, varimax.mT @ sharpened)
    return axes @ step * lengths(np.linalg.inv(step), -1)[..., None, :]


def slope(scaled: Array, weights: Array, axes: Array, rotation: Rotation) -> tuple[Array, Array]:
    """The criterion at the factor axes (..., k, k), and its gradient within the allowed axes.

    `scaled` holds the loadings, divided by their `row_weights`.
    """
    p, k = scaled.shape[-2:]
    criterion = rotation.criterion(p, k, weights)
    matrix = np.linalg.inv(axes).mT if rotation.searches_oblique else axes
    rotated = scaled @ matrix
    value, of_rotated = criterion(rotated)
    crossed = rotated.mT @ of_rotated
    if not rotation.searches_oblique:  # the axes may move by TS, with S skew
        return value, axes @ (crossed - crossed.mT) / 2
    gradient = -matrix @ crossed.mT  # each axis may move at right angles to itself
    return value, gradient - axes * np.vecdot(axes.mT, gradient.mT)[..., None, :]


def descend(
    loadings: Array,
    axes: Array,
    rotation: Rotation,
    tolerance: float,
    max_iterations: int = MAX_ITERATIONS,
) -> tuple[Array, Array]:
    """Local minima from the starting `axes` (s, k, k), and their values.

    `loadings` is (p, k), or (s, p, k) for one matrix per start.
    """
    weights = row_weights(loadings, rotation)
    scaled = loadings / weights

    def slope_at(trial: Array, starts: Array) -> tuple[Array, Array]:
        if scaled.ndim == 3 and len(starts) < len(scaled):
            return slope(scaled[starts], weights[starts], trial, rotation)
        return slope(scaled, weights, trial, rotation)

    return minimize(
        slope_at, axes, rotation.searches_oblique, gradient_scale(scaled), tolerance, max_iterations
    )


def gradient_scale(scaled: Array) -> float:
    """The size of a typical gradient: a factor's sum of squared loadings."""
    return float(np.mean(scaled**2)) * scaled.shape[-2]


def minimize(
    slope_at: Slope,
    axes: Array,
    oblique: bool,
    scale: float,
    tolerance: float,
    max_iterations: int = MAX_ITERATIONS,
) -> tuple[Array, Array]:
    """Descend from each of the `axes` until the gradient is under `tolerance` × `scale`.

    Step lengths are Barzilai–Borwein's, accepted against a running average of the values.
    """
    ends, unfinished = axes.copy(), np.arange(len(axes))
    values, gradient = slope_at(axes, unfinished)
    average, length = values.copy(), np.full(len(axes), 1 / max(scale, NEGLIGIBLE_LOADING))
    for _ in range(max_iterations):
        squares = inner(gradient, gradient)
        going = (squares > (tolerance * scale) ** 2) & (length * scale > SHORTEST_LENGTH)
        if not going.all():
            if not going.any():
                break
            state = unfinished, axes, gradient, average, length, squares
            unfinished, axes, gradient, average, length, squares = (part[going] for part in state)
        length = np.minimum(length, LONGEST_STEP / np.sqrt(squares))
        trial = _retract(axes, length[:, None, None] * gradient, oblique)
        value, new_gradient = slope_at(trial, unfinished)
        needed = SUFFICIENT_DECREASE * length * squares - RELATIVE_ROUNDING * np.abs(average)
        taken = value <= average - needed
        length = np.where(taken, _secant_length(trial - axes, new_gradient - gradient), length / 3)
        axes = np.where(taken[:, None, None], trial, axes)
        gradient = np.where(taken[:, None, None], new_gradient, gradient)
        average = np.where(taken, MEMORY * average + (1 - MEMORY) * value, average)
        ends[unfinished], values[unfinished[taken]] = axes, value[taken]
        progress.tick()
    return ends, values


def _secant_length(step: Array, change: Array) -> Array:
    """sᵀy / yᵀy, for the step s and the gradient's change y; unlimited where sᵀy ≤ 0."""
    curvature, unlimited = inner(step, change), np.full(len(step), np.inf)
    return np.divide(curvature, inner(change, change), out=unlimited, where=curvature > 0)


def cayley(skew: Array) -> Array:
    """(I − S/2)⁻¹(I + S/2): orthogonal, and equal to exp S to second order."""
    identity = np.eye(skew.shape[-1])
    return np.linalg.solve(identity - skew / 2, identity + skew / 2)


def _retract(axes: Array, step: Array, oblique: bool) -> Array:
    """Allowed axes near `axes - step`."""
    if oblique:
        return (axes - step) / lengths(axes - step, -2)[..., None, :]
    crossed = step.mT @ axes
    return axes @ cayley((crossed - crossed.mT) / 2)
