"""Minimising any smooth loss until its gradient and curvature vouch for the point."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing

type Loss = Callable[[Array], tuple[float, Array]]

SAME = 1e-6  # losses that differ by less are equal


@dataclass(frozen=True, eq=False)
class Minimum:
    """`flat` (d, m) spans the directions without curvature; `weights` has them in scaled units."""

    x: Array
    loss: float
    flat: Array
    weights: Array
    at_bound: Array
    spread: Array

    def holds(self, x: Array, loss: float) -> bool:
        """Whether another end point is this one: as high, and as near unless this one is flat."""
        near = (np.abs(x - self.x) < 0.1 * self.spread) | self.at_bound
        return bool(abs(loss - self.loss) < SAME and (self.flat.size or near.all()))


def descend(
    loss: Loss, x: Array, names: Array, bounded: Array, max_iterations: int, known: list[Minimum]
) -> Minimum | str:
    """The minimum reached from `x`, which may be a `known` one; or why there is none.

    `names` has each coordinate's variable. `bounded` marks those whose infinities stand for a
    bound of that variable.
    """
    basis, spread, left = None, None, max_iterations
    for attempt in range(20):
        if not _finite(*loss(x)):
            return "the log density or its gradient is not finite"
        if left <= 0:
            return "the iteration budget ran out (raise max_iterations)"
        x, used = _quasi_newton(loss, x, basis, min(left, 100 * 3**attempt))
        left -= max(used, 1)
        value, gradient = loss(x)
        for minimum in known:
            if minimum.holds(x, value):
                return minimum
        hessian = _hessian(loss, x, spread)
        # Far out on a transformed scale, a steady pull outward is a pole at the variable's bound.
        far = bounded & (np.abs(x) > 12)
        pull = -gradient * np.sign(x)
        pulled = far & (pull > 0.01) & ~(hessian.diagonal() > 0.1 * pull)
        if pulled.any() and (attempt > 1 or not _finite(value, hessian)):
            return f"the density is unbounded at a bound of {listing(dict.fromkeys(names[pulled]))}"
        if not _finite(value, hessian):
            culprits = names[far if far.any() else ~np.isfinite(hessian.diagonal())]
            return (
                f"the gradient is not finite beside the {listing(dict.fromkeys(culprits))} reached"
            )

        # A transform flattens the loss near a bound, whichever way it truly slopes there.
        far = bounded & (np.abs(x) > 6) & (np.abs(hessian.diagonal()) < 1e-3)
        moves = [np.eye(1, len(x), i)[0] * np.sign(x[i]) for i in np.flatnonzero(far)]
        inward = [x + move * (size - x @ move) for move in moves for size in (15, 10, 6, 3, 0)]
        if (better := _better(loss, value, inward)) is not None:
            x, basis = better, None
            continue
        outward = _endless(loss, x, value, hessian, bounded)
        if not outward.any():
            outward = _endless(loss, x, value, hessian, np.abs(x) > 3)
        at_bound = np.abs(outward) > 1e-3
        # What a bound holds is no flat direction.
        hessian += np.outer(outward, outward) + np.diag(
            at_bound & (np.abs(hessian.diagonal()) < 1e-3)
        )

        diagonal = np.abs(hessian.diagonal())
        spread = np.where(diagonal > 1e-200, diagonal, 1.0) ** -0.5
        curvatures, axes = np.linalg.eigh(hessian * np.outer(spread, spread))
        slopes = (gradient * spread) @ axes
        floored = np.maximum(np.abs(curvatures), 1e-5)
        basis = spread[:, None] * axes / np.sqrt(floored)
        flat = np.abs(curvatures) < 1e-6 + np.linalg.norm(slopes[np.abs(curvatures) > 1e-3])
        # Twice the gain that a Newton step promises.
        decrement = np.sum(slopes**2 / floored)
        if decrement > 1e-3:
            continue
        if curvatures[0] < 0 and not flat[0]:
            exits = [x + size * basis[:, 0] for size in (1, -1, 0.1, -0.1, 0.01, -0.01)]
            if (better := _better(loss, value, exits)) is not None:
                x = better
                continue
        if decrement < (1e-10 if attempt < 2 else 1e-6):
            if (at_bound & ~bounded).any():
                who = listing(dict.fromkeys(names[at_bound & ~bounded]))
                return f"the density only rises as {who} goes to infinity (it needs a prior)"
            return Minimum(
                x, value, spread[:, None] * axes[:, flat], axes[:, flat], at_bound, spread
            )
        # Rounding in the loss stops a line search before the gradient is as small as it can be.
        newton = x - basis @ np.where(curvatures > 1e-4, slopes / np.sqrt(floored), 0)
        x = newton if loss(newton)[0] < value + SAME else x
    return "the gradient never vanished (the density may be unbounded, or not smooth)"


def _finite(value: float, array: Array) -> bool:
    return bool(np.isfinite(value) and np.isfinite(array).all())


def _better(loss: Loss, value: float, candidates: list[Array]) -> Array | None:
    values = np.nan_to_num([value - 1e-8, *(loss(x)[0] for x in candidates)], nan=np.inf)
    return candidates[values.argmin() - 1] if values.argmin() else None


def _endless(loss: Loss, x: Array, value: float, hessian: Array, among: Array) -> Array:
    """The unit direction `among` some coordinates in which `x` has run onto a plateau, or zero."""
    curvatures, axes = np.linalg.eigh(hessian[np.ix_(among, among)])
    level, out = axes[:, np.abs(curvatures) < 1e-6], np.zeros_like(x)
    out[among] = level @ (x[among] @ level)
    if np.linalg.norm(out) > 3 and loss(x + out)[0] < value + SAME < loss(x - out)[0] - 1e-3:
        return out / np.linalg.norm(out)
    return np.zeros_like(x)


def _quasi_newton(loss: Loss, x: Array, basis: Array | None, iterations: int) -> tuple[Array, int]:
    start = loss(x)[0]

    def stepped(step: Array) -> tuple[float, Array]:
        value, gradient = loss(x + (step if basis is None else basis @ step))
        if not _finite(value, gradient):  # L-BFGS-B backs off from a high value, but not from NaN
            return start + abs(start) + 1, np.zeros_like(x)
        return value, gradient if basis is None else gradient @ basis

    options = {"maxiter": iterations, "ftol": 0, "gtol": 1e-8, "maxcor": 20, "maxls": 50}
    result = minimize(stepped, np.zeros_like(x), jac=True, method="L-BFGS-B", options=options)
    return x + (result.x if basis is None else basis @ result.x), result.nit


def _hessian(loss: Loss, x: Array, spread: Array | None) -> Array:
    """Central differences of the gradient, so that nothing more is compiled."""
    steps = 1e-5 * np.maximum(np.abs(x), 0.1)
    if spread is not None:
        steps = np.clip(1e-3 * spread, 1e-5 * steps, 10 * steps)
    rows = [(loss(x + h)[1] - loss(x - h)[1]) / (2 * h.sum()) for h in np.diag(steps)]
    return (np.array(rows) + np.array(rows).T) / 2
