"""The sampler's coordinates for Λ, as a PyMC transform. `core.sampling.coordinates` chooses them.

    Λ = D U T Q,        T = center + step × z.

D is diagonal and U orthogonal, both fixed. The first rows of T are *pinned*: zero right of the
diagonal. If the density is the same for every rotation Q, then Q can be held at I, and T has that
density times ∏ |Tᵢᵢ|^(k−i) over the pinned rows. If Q is instead given the uniform distribution
and sampled too, the same factor makes this a change of variables that is exact for any density.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.core.problem import Problem
from fa_pymc.core.sampling.coordinates import choose_coordinates
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point

# Pinning a weaker factor than this (an eigenvalue of ΛᵀΨ⁻¹Λ) would put the zero of |Tᵢᵢ| inside
# the posterior's bulk, where chains diverge.
STRONG_FACTOR = 1.5
# Q is a k × k matrix G made orthonormal. Any density of G that rotation leaves unchanged makes Q
# uniform. This one, |det G|^power exp(−‖G‖²/2), keeps G from singular matrices, where Q jumps.
DETERMINANT_POWER = 4


@dataclass(frozen=True, eq=False)
class RotationFree(Transform):
    """z holds the free cells of T and then, if `explores`, the cells of G."""

    name = "rotationfree"  # PyMC takes an underscore for the start of the name

    diagonal: Array  # D (p, 1)
    left: Array  # U = I + left rightᵀ
    right: Array
    center: Array  # (p, k)
    step: Array  # (p, k), and 0 in the pinned cells
    n_pinned: int
    explores: bool

    @classmethod
    def about(cls, problem: Problem, mode: Point, units: Array, explores: bool) -> "RotationFree":
        """Centred on a standardised `mode`, for loadings that are `units` (p,) times those."""
        strengths = np.linalg.svdvals(mode.loadings / np.sqrt(mode.uniquenesses)[:, None]) ** 2
        n_pinned = int(np.sum(strengths > STRONG_FACTOR))
        chosen = choose_coordinates(problem, mode, n_pinned, whiten=False)
        return cls(
            diagonal=(units * chosen.unique_sd)[:, None],
            left=chosen.basis.left,
            right=chosen.basis.right,
            center=chosen.center[:, :-1],
            step=chosen.scale[:, :-1],
            n_pinned=n_pinned,
            explores=explores,
        )

    @property
    def start(self) -> Array:
        """Λ at the centre."""
        return self._loadings(self.center)

    def backward(self, z: Tensor, *_: Any) -> Tensor:
        triangle = self._triangle(z)
        if self.explores:
            square = self._square(z)
            triangle = triangle @ pt.linalg.solve_triangular(_root(square), square, lower=True)
        return pt.specify_shape(self._loadings(triangle), self.center.shape)

    def forward(self, loadings: Tensor, *_: Any) -> Tensor:
        k = self.center.shape[1]
        scaled = loadings / self.diagonal
        in_basis = scaled + self.right @ (self.left.T @ scaled)
        rotation, upper = pt.linalg.qr(in_basis[:k].T)
        rotation = rotation * pt.switch(pt.diagonal(upper) < 0, -1.0, 1.0)
        free = np.nonzero(self.step)
        z = (in_basis @ rotation - self.center)[free] / self.step[free]
        if not self.explores:
            return z
        typical_length = np.sqrt(k + DETERMINANT_POWER)  # of a row of G
        return pt.concatenate([z, typical_length * rotation.T.ravel()])

    def log_jac_det(self, z: Tensor, *_: Any) -> Tensor:
        """Up to a constant."""
        k = self.center.shape[1]
        pinned = np.arange(min(self.n_pinned, k - 1))
        total = pt.sum((k - 1 - pinned) * pt.log(pt.abs(self._triangle(z)[pinned, pinned])))
        if self.explores:
            square = self._square(z)
            log_determinant = pt.log(pt.diagonal(_root(square))).sum()
            total += DETERMINANT_POWER * log_determinant - pt.sum(square**2) / 2
        return total

    def _triangle(self, z: Tensor) -> Tensor:
        is_free = self.step != 0
        entry_of_z = np.where(is_free, np.cumsum(is_free).reshape(is_free.shape) - 1, 0)
        return self.center + self.step * z[entry_of_z.ravel()].reshape(is_free.shape)

    def _square(self, z: Tensor) -> Tensor:
        k = self.center.shape[1]
        return z[-k * k :].reshape((k, k))

    def _loadings(self, triangle: Any) -> Any:
        return self.diagonal * (triangle + self.left @ (self.right.T @ triangle))


def _root(square: Tensor) -> Tensor:
    """The lower-triangular L with G = LQ."""
    return pt.linalg.cholesky(square @ square.T)
