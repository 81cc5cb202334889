"""Coordinates for the sampler in which the rotation is gone and the posterior is near N(0, I).

Write Λ = Ψ̂^(1/2) U T Q, with U orthogonal and fixed, Q uniform over rotations, and the first
`n_pinned` rows of T zero right of the diagonal. T then has the posterior's density at Q = I
times ∏ |Tᵢᵢ|^(k−i) over those rows. This is exact for any U and any number of pinned rows, so
every choice below affects speed alone. Tᵢᵢ keeps its sign, since both signs give the same orbit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fa_pymc.core.problem import Problem
from fa_pymc.core.solvers import subspace
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point

KNEE = 3  # in conditional standard deviations of ψ; above it, a ridge is straighter in ψ than log ψ
WHITENED = 300  # variables up to which the uniquenesses are whitened jointly


class Chart(NamedTuple):
    """A map from z to (Λ, ψ, μ). Its fields are inputs of the compiled density, not constants.

    The first p entries of z give u, and ψ = knee · softplus(u): like log ψ below the knee and
    like ψ above it. The others fill the (p, k + 1) block [T, m], where μ = Ψ̂^(1/2) U m.
    """

    u_center: Array  # (p,)
    u_scale: Array  # (p,)
    u_left: Array  # (p, s); I + left rightᵀ undoes the correlations within u
    u_right: Array
    knee: Array  # (p,)
    spread: Array  # (p, 1): Ψ̂^(1/2)
    left: Array  # (p, r); U = I + left rightᵀ
    right: Array
    slot: Array  # (p, k + 1): the entry of z behind each cell of the block
    center: Array  # (p, k + 1)
    scale: Array  # (p, k + 1); 0 where T is fixed
    lean: Array  # (p, k + 1); with `shear`, how T follows a change in u
    shear: Array
    powers: Array  # (p, k + 1): k − i on the pinned diagonal, else 0

    @property
    def size(self) -> int:
        return len(self.knee) + int(np.count_nonzero(self.scale))


def unfold(chart: Chart, z: Any, softplus: Callable[[Any], Any]) -> tuple[Point, Any, Any]:
    """The point at z (..., size), with its block [T, m] and its u. For arrays or tensors."""
    moved = z[..., : chart.knee.shape[0]]
    moved = (moved + moved @ chart.u_right @ chart.u_left.T) * chart.u_scale
    drag = moved[..., None] * chart.lean
    drag = drag + chart.right @ (chart.left.T @ drag)
    block = chart.center + chart.scale * z[..., chart.slot] - chart.shear * drag
    both = chart.spread * (block + chart.left @ (chart.right.T @ block))
    u = chart.u_center + moved
    return Point(both[..., :-1], chart.knee * softplus(u), both[..., -1]), block, u


def points_at(chart: Chart, z: Array) -> Point:
    return unfold(chart, z, lambda u: np.logaddexp(0, u))[0]


def locate(chart: Chart, point: Point) -> Array:
    """A z whose point has the same Σ and μ as this one."""
    p, k = point.loadings.shape
    z = np.zeros(chart.size)
    moved = _inverse_softplus(point.uniquenesses / chart.knee) - chart.u_center
    z[:p] = moved / chart.u_scale
    inner = np.eye(chart.u_left.shape[1]) + chart.u_right.T @ chart.u_left
    z[:p] -= chart.u_left @ np.linalg.solve(inner, z[:p] @ chart.u_right)
    block = np.column_stack([point.loadings, point.mean]) / chart.spread
    block += chart.right @ (chart.left.T @ block)
    if chart.powers.any():
        turn, triangle = np.linalg.qr(block[:k, :k].T)
        block[:, :k] = block[:, :k] @ (turn * np.copysign(1, triangle.diagonal()))
    free = chart.scale != 0
    z[chart.slot[free]] = (block - unfold(chart, z, np.exp)[1])[free] / chart.scale[free]
    return z


def make_chart(problem: Problem, mode: Point, n_pinned: int, whiten: bool) -> Chart:
    """A chart centred on `mode`, scaled by the Fisher information and the prior there.

    `whiten` also removes the correlations with and among the uniquenesses, which holds only
    where the posterior is near Gaussian.
    """
    assert problem.priors is not None
    n_pinned *= problem.pattern is None
    n, (p, k) = problem.data.n_obs, mode.loadings.shape
    psi, precisions = mode.uniquenesses, mode.precisions()
    prior = problem.priors.of_loadings.precision(mode.loadings[problem.free])
    knees = KNEE * np.sqrt(2 / n) / precisions
    u_center = _inverse_softplus(psi / knees)
    slope = -np.expm1(-psi / knees) * knees / psi  # d log ψ / du
    u_information = (
        n / 2 * (psi * precisions * slope) ** 2 + problem.priors.uniqueness_shape * slope**2
    )

    spread, none = np.sqrt(psi)[:, None], np.zeros((p, 1))
    u_left = u_right = left = right = none
    center = np.column_stack([mode.loadings, mode.mean]) / spread
    free = np.column_stack([problem.free, np.ones(p, dtype=bool)])
    lean, shear, powers = np.zeros((3, p, k + 1))
    information = np.tile((n * psi * precisions + prior * psi)[:, None], k + 1)

    if problem.pattern is None and k > 0:
        vectors, sizes, _ = np.linalg.svd(center[:, :k], full_matrices=False)
        left, right = _reflectors(problem, psi, vectors)
        rows, columns = np.indices((p, k + 1))
        pinned = (rows < n_pinned) & (columns < k)
        free &= ~(pinned & (columns > rows))
        powers = np.where(pinned & (columns == rows), k - 1.0 - rows, 0.0)
        vectors = np.eye(p, k) + left @ right[:k].T
        center[:, k] += right @ (left.T @ center[:, k])
        center[:, :k] = np.eye(p, k) * sizes
        # In this basis Σ is diag(θ) and the information about T is diagonal.
        theta = np.concatenate([1 + sizes**2, np.ones(p - k)])
        doubled = 1 + np.eye(p, k)
        fisher = n * doubled * sizes**2 / np.outer(theta, theta[:k])
        typical = np.concatenate([psi @ vectors**2, np.full(p - k, psi.mean())])
        information[:, :k] = fisher + np.sqrt(n) / theta[:, None] + prior * typical[:, None]
        information[:, k] = n / theta
        if n_pinned:
            center[:k, :k] = np.diag(np.maximum(sizes, information[:k, :k].diagonal() ** -0.5))
        if whiten:
            lean[:, :k] = vectors * slope[:, None]
            shear[:, :k] = fisher / information[:, :k] / (doubled * sizes) * free[:, :k]
            outside = 1 - np.vecdot(vectors, vectors)
            u_information += n / 2 * slope**2 * (outside**2 - (psi * precisions) ** 2)
            if p <= WHITENED:
                tied = np.outer(slope, slope) * n / 2 * (vectors @ vectors.T) ** 2
                tied /= np.sqrt(np.outer(u_information, u_information))
                np.fill_diagonal(tied, 1)
                values, u_right = np.linalg.eigh(tied)
                u_left = u_right * (values**-0.5 - 1)

    slot = np.where(free, p - 1 + np.cumsum(free).reshape(free.shape), 0)
    return Chart(
        *(u_center, u_information**-0.5, u_left, u_right, knees, spread, left, right),
        *(slot, center, free / np.sqrt(information), lean, shear, powers),
    )


def _reflectors(problem: Problem, psi: Array, factors: Array) -> tuple[Array, Array]:
    """U = I + left rightᵀ from Householder reflectors, in place of a dense p × p matrix.

    Its first columns are ±`factors`. The next follow the largest eigenvalues that the model
    leaves out, along which the posterior is widest.
    """
    p, k = factors.shape
    others = subspace.leading(problem.data, psi, min(p, 2 * k + 6))[1][:, k:]
    packed, tau = np.linalg.qr(np.hstack([factors, others]), mode="raw")
    right = np.tril(packed.T, -1) + np.eye(p, len(tau))
    left = np.zeros_like(right)
    for i, v in enumerate(right.T):
        left[:, i] = -tau[i] * (v + left @ (v @ right))
    return left, right


def _inverse_softplus(x: Array) -> Array:
    return x + np.log(-np.expm1(-x))
