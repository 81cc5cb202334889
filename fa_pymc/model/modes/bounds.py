"""Telling what a coordinate that has run far out means.

PyMC maps a bounded variable to the whole line, by a log or a logit. A bound is then at infinity,
and the loss levels off toward it whichever way it truly slopes there. So a far coordinate may be
at a true optimum on the bound, stalled on its way back, or running into a pole of the density.
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.model.modes.steps import CLEARLY_CURVED, FLAT, Loss

SAME_LOSS = 1e-6  # losses that differ by less are equal
CLEARLY_WORSE = 1e-3
# Distances from zero on the transformed scale, where a variable is about exp(−distance) from its
# bound.
FAR, NEAR_BOUND, AT_BOUND = 3, 6, 12
RETURN_TO = (15, 10, 6, 3, 0)  # where a stalled coordinate is tried
# A density like s^(−a) at s = 0 falls by the steady a per unit of log s, with no curvature.
POLE_SLOPE, POLE_CURVATURE = 0.01, 0.1  # the least a, and the most curvature per unit of a


def at_pole(x: Array, gradient: Array, hessian: Array, is_bounded: Array) -> Array:
    """True for the coordinates along which the loss keeps falling toward a bound."""
    fall = -gradient * np.sign(x)
    is_levelling = hessian.diagonal() > POLE_CURVATURE * fall
    return is_bounded & (np.abs(x) > AT_BOUND) & (fall > POLE_SLOPE) & ~is_levelling


def returns_from_bounds(x: Array, hessian: Array, is_bounded: Array) -> list[Array]:
    """Points to try in case a coordinate has stalled: each has one brought back from its bound."""
    has_stalled = is_bounded & (np.abs(x) > NEAR_BOUND) & _is_level(hessian)
    candidates = []
    for i in np.flatnonzero(has_stalled):
        for distance in RETURN_TO:
            candidates.append(x.copy())
            candidates[-1][i] = np.sign(x[i]) * distance
    return candidates


def way_to_infinity(loss: Loss, x: Array, value: float, hessian: Array, is_bounded: Array) -> Array:
    """The unit direction in which x has run out onto a plateau, or zero if it has not.

    Bounded coordinates are the likely ones, so they are asked first.
    """
    for among in (is_bounded, np.abs(x) > FAR):
        curvatures, axes = np.linalg.eigh(hessian[np.ix_(among, among)])
        level_axes, outward = axes[:, np.abs(curvatures) < FLAT], np.zeros_like(x)
        outward[among] = level_axes @ (x[among] @ level_axes)
        if np.linalg.norm(outward) <= FAR:
            continue
        is_level_beyond = loss(x + outward)[0] < value + SAME_LOSS
        if is_level_beyond and loss(x - outward)[0] > value + SAME_LOSS + CLEARLY_WORSE:
            return outward / np.linalg.norm(outward)
    return np.zeros_like(x)


def held_in_place(hessian: Array, outward: Array, is_held: Array) -> Array:
    """The Hessian with curvature added where a bound holds x, since that is no flat direction."""
    return (
        hessian + np.outer(outward, outward) + np.diag(np.where(is_held & _is_level(hessian), 1, 0))
    )


def _is_level(hessian: Array) -> Array:
    return np.abs(hessian.diagonal()) < CLEARLY_CURVED
