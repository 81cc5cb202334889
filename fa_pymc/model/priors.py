"""Priors that PyMC lacks: loadings in the sampler's coordinates, a chosen start, LKJ as a vector.

Zero-mean loadings would start at Λ = 0, a saddle that optimisers do not leave. PyMC's `initval=`
moves the start, but a model that has one raises under `copy`, `pm.do`, `pm.observe` and
`pm.compute_log_likelihood`. So the start is made part of the variable, as its support point.

`pm.LKJCorr` is a distribution of the matrix's Cholesky factor. That has the same draws, but
another mode than `fit` finds, whose prior is on the correlations themselves.

The sampler's coordinates for the loadings are

    Λ = D U T Q,        T = center + step × z.

D is diagonal and U orthogonal, both fixed. The first rows of T are *pinned*: zero right of the
diagonal. Q is a rotation or a reflection, and is sampled too. With Q uniform, the Jacobian is
∏ |Tᵢᵢ|^(k−i) over the pinned rows, whatever the model. Where the density does not depend on Q,
NUTS meets T and Q as independent and nearly normal, in place of the curved ridge that Λ has.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.exploratory.preconditioned import climb, starting_point
from fa_pymc.exploratory.solve import usual_start
from fa_pymc.graph.with_kernel import Kernel, with_kernel
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling.coordinates import choose_coordinates, n_strong_factors
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import DEFAULT_PRIORS

ROUGHLY = 1e-3  # the score at which a point is near enough to the mode to centre coordinates on
# Q is a k × k matrix G made orthonormal. Any density of G that rotation leaves unchanged makes Q
# uniform. This one, |det G|^power exp(−‖G‖²/2), keeps G from singular matrices.
# Near them Q turns fast: with a power of 4, chains diverged there.
DETERMINANT_POWER = 25
# No path leads from a rotation to a reflection, so Q's last column takes the sign of one more
# coordinate, whose density has normal peaks at ± this value. Chains then try the other sign every
# few dozen draws. Nearer peaks would waste many steps in a model that rejects the other sign.
SIGN_PEAK = 3.0
SIGN_START = 0.1  # so near zero that jittered chains start with either sign

ROTATION_FREE = Kernel(
    "rotation_free", ("z",), ("p", "pr", "pr", "pk", "pk", "k"), kept=("pk", "kk", "kk")
)
UNIT_ROWS = Kernel("unit_rows", ("c",), kept=("k",))
LOG_DETERMINANT = Kernel("log_determinant", ("c",))


def rotation_free_loadings(
    name: str, problem: Problem, units: Array, scale: Any, dims: Any
) -> Tensor:
    """Λ (p, k) ~ Normal(0, `scale`), or flat if that is None, in the current model.

    `problem` only chooses the coordinates, for loadings that are `units` times its own.
    """
    shape = problem.data.n_variables, problem.n_factors
    if scale is None:
        distribution = pm.Flat.dist(shape=shape)
    else:
        distribution = pm.Normal.dist(0, _as_scale(scale, *shape), shape=shape)
    model = pm.modelcontext(None)
    _check_dims(model, dims, shape)
    if problem.n_factors == 0:
        return model.register_rv(distribution, name, dims=dims)

    problem = replace(problem, priors=DEFAULT_PRIORS.for_mode())
    start = starting_point(problem, usual_start(problem).clip(0.05))
    with one_blas_thread():
        mode = climb(problem, start.ravel(), ROUGHLY).point
    transform = RotationFree.about(problem, mode, units)
    variable = StartedRV.rv_op(distribution, transform.start)
    return model.register_rv(variable, name, dims=dims, default_transform=transform)


def _as_scale(scale: Any, p: int, k: int) -> Tensor:
    """The scale in a shape that broadcasts to (p, k). A vector of length p is by variable."""
    tensor = pt.as_tensor(scale)
    shape = tuple(tensor.shape.eval(mode="FAST_COMPILE").tolist()) if tensor.ndim else ()
    if shape == (p,) and p != k:
        tensor, shape = tensor[:, None], (p, 1)
    is_ambiguous = shape == (p,) and p > 1  # there are as many factors as variables
    if is_ambiguous or shape not in [(), (1,), (k,), (1, 1), (p, 1), (1, k), (p, k)]:
        raise ValueError(
            f"scale must be one value, or have the shape ({p}, 1) for one to each variable, "
            f"(1, {k}) for one to each factor, or ({p}, {k}); got shape {shape}."
        )
    if hasattr(tensor, "data") and not (np.isfinite(tensor.data) & (tensor.data > 0)).all():
        raise ValueError(f"scale must be positive; got {scale!r}.")
    return pt.specify_shape(tensor, shape)


def _check_dims(model: Any, dims: Any, shape: tuple[int, int]) -> None:
    """Dims that the model lacks are added, as PyMC's distributions add them."""
    if dims is None:
        return
    if isinstance(dims, str) or len(dims) != 2:
        raise ValueError(f"dims must name the variables, then the factors; got {dims!r}.")
    for dim, size in zip(dims, shape):
        if dim is None:
            continue
        if dim not in model.dim_lengths:
            model.add_coord(dim, length=size)
        elif (length := int(model.dim_lengths[dim].eval(mode="FAST_COMPILE"))) != size:
            raise ValueError(
                f"The loadings have shape {shape}, from data and n_factors, but the dim {dim!r} "
                f"has length {length}. Give dims in the order (variables, factors)."
            )


@dataclass(frozen=True, eq=False)
class RotationFree(Transform):
    """z holds the free cells of T, then the cells of G, and last the coordinate of the sign."""

    name = "rotationfree"  # PyMC takes an underscore for the start of the name

    diagonal: Array  # D (p, 1)
    left: Array  # U = I + left rightᵀ
    right: Array
    center: Array  # (p, k)
    step: Array  # (p, k), and 0 in the pinned cells
    n_pinned: int

    @classmethod
    def about(cls, problem: Problem, mode: Point, units: Array) -> "RotationFree":
        """The transform centred on a standardised `mode`, for loadings `units` (p,) times those."""
        n_pinned = n_strong_factors(mode)
        chosen = choose_coordinates(problem, mode, n_pinned, whiten=False)
        return cls(
            diagonal=(units * chosen.unique_sd)[:, None],
            left=chosen.basis.left,
            right=chosen.basis.right,
            center=chosen.center[:, :-1],
            step=chosen.scale[:, :-1],
            n_pinned=n_pinned,
        )

    @property
    def start(self) -> Array:
        """Λ at the centre."""
        return self._loadings(self.center)

    def backward(self, z: Tensor, *_: Any) -> Tensor:
        return self._mapped(z)[0].astype(z.dtype)

    def forward(self, loadings: Tensor, *_: Any) -> Tensor:
        k = self.center.shape[1]
        scaled = loadings / self.diagonal
        in_basis = scaled + self.right @ (self.left.T @ scaled)
        rotation, upper = pt.linalg.qr(in_basis[:k].T)
        rotation = rotation * pt.switch(pt.diagonal(upper) < 0, -1.0, 1.0)
        free = np.nonzero(self.step)
        z = (in_basis @ rotation - self.center)[free] / self.step[free]
        sign = _sign(pt.linalg.det(rotation))
        square = rotation.T[:, -1].set(sign * rotation[-1])
        return pt.concatenate([z, square.ravel(), [sign * SIGN_START]]).astype(loadings.dtype)

    def log_jac_det(self, z: Tensor, *_: Any) -> Tensor:
        """The log-Jacobian up to a constant, plus the log densities of G and of the sign."""
        k = self.center.shape[1]
        of_triangle, log_determinant = self._mapped(z)[1:]
        of_square = DETERMINANT_POWER * log_determinant - pt.sum(z[-k * k - 1 : -1] ** 2) / 2
        of_sign = pt.logaddexp(-((z[-1] - SIGN_PEAK) ** 2) / 2, -((z[-1] + SIGN_PEAK) ** 2) / 2)
        return of_triangle + of_square + of_sign

    def _mapped(self, z: Tensor) -> list[Tensor]:
        """Λ, the log Jacobian of the pinned rows, and log|det G|."""
        k = self.center.shape[1]
        pinned = np.arange(min(self.n_pinned, k - 1))
        powers = np.where(np.arange(k) < len(pinned), k - 1 - np.arange(k), 0)

        def definition(z: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
            triangle, square = self._triangle(z), z[-k * k - 1 : -1].reshape((k, k))
            root = pt.linalg.cholesky(square @ square.T)  # PyTensor takes a 1 × 1 G as it is
            rotation = pt.linalg.solve_triangular(root, square, lower=True)
            # Without this, Q would jump where det G changes sign, and stop an optimiser there.
            rotation = rotation[-1].set(_sign(pt.linalg.det(rotation)) * rotation[-1])
            rotation = rotation[:, -1].set(_sign(z[-1]) * rotation[:, -1])
            return (
                pt.specify_shape(self._loadings(triangle @ rotation), self.center.shape),
                pt.sum(powers[pinned] * pt.log(pt.abs(triangle[pinned, pinned]))),
                pt.log(pt.abs(pt.linalg.det(square))),
            )

        data = self.diagonal[:, 0], self.left, self.right, self.center, self.step, powers
        z = pt.specify_shape(z, np.count_nonzero(self.step) + k * k + 1)
        return with_kernel(ROTATION_FREE, definition, z, *map(np.ascontiguousarray, data))

    def _triangle(self, z: Tensor) -> Tensor:
        is_free = self.step != 0
        entry_of_z = np.where(is_free, np.cumsum(is_free).reshape(is_free.shape) - 1, 0)
        return self.center + self.step * z[entry_of_z.ravel()].reshape(is_free.shape)

    def _loadings(self, triangle: Any) -> Any:
        return self.diagonal * (triangle + self.left @ (self.right.T @ triangle))


def _sign(value: Tensor) -> Tensor:
    """−1 or 1, and never 0."""
    return pt.switch(value < 0, -1, 1)


class StartedRV(SymbolicRandomVariable):
    """(distribution, start) → a draw from that distribution."""

    name = "started"
    ndim_supp = 0
    _print_name = ("Started", "\\operatorname{Started}")

    @classmethod
    def rv_op(cls, distribution: Tensor, start: Array) -> Tensor:
        """`distribution` is a `.dist()` of independent real values, with the shape of `start`."""
        inputs = [distribution, pt.as_tensor(start).astype(distribution.dtype)]
        inner = [variable.type() for variable in inputs]
        return cls(inputs=inner, outputs=[inner[0].copy()])(*inputs)


@_logprob.register(StartedRV)
def _log_density(op: Any, values: list[Tensor], distribution: Tensor, *_: Any, **__: Any) -> Tensor:
    [value] = values
    return pm.logp(distribution, value)


@_support_point.register(StartedRV)
def _start(op: Any, rv: Tensor, distribution: Tensor, start: Tensor) -> Tensor:
    return start


class CorrelationsRV(SymbolicRandomVariable):
    """(a `pm.LKJCorr.dist`) → the entries of R = CCᵀ below the diagonal, row by row."""

    name = "correlations"
    ndim_supp = 1
    _print_name = ("Correlations", "\\operatorname{Correlations}")


def lkj_correlations(name: str, size: int, eta: float, dim: str) -> Tensor:
    """The size (size − 1)/2 correlations, as a free variable of the current model."""
    cholesky_factor = pm.LKJCorr.dist(n=size, eta=eta)
    inner = cholesky_factor.type()
    below = (inner @ inner.T)[np.tril_indices(size, -1)]
    variable = CorrelationsRV(inputs=[inner], outputs=[below])(cholesky_factor)
    return pm.modelcontext(None).register_rv(
        variable, name, dims=(dim,), default_transform=_UnitRows(size)
    )


@_logprob.register(CorrelationsRV)
def _lkj_log_density(op: Any, values: list[Tensor], cholesky_factor: Tensor, **_: Any) -> Tensor:
    """(η − 1) log|R|, plus the log density at R = I, where C → R has a Jacobian of 1."""
    [correlations] = values
    size = int(np.ceil(np.sqrt(2 * op.inner_outputs[0].type.shape[0])))
    _, eta = cholesky_factor.owner.op.dist_params(cholesky_factor.owner)
    log_det = _log_determinant(correlations, size)
    log_density = pm.logp(cholesky_factor, np.eye(size)) + (eta - 1) * log_det
    return pt.switch(pt.isnan(log_det), -np.inf, log_density)


@_support_point.register(CorrelationsRV)
def _uncorrelated(op: Any, rv: Tensor, cholesky_factor: Tensor) -> Tensor:
    return pt.zeros(rv.type.shape)


class _UnitRows(Transform):
    """Any vector z gives a correlation matrix: row i of C is (zᵢ, 1), scaled to length 1."""

    name = "unitrows"

    def __init__(self, size: int) -> None:
        self.size = size
        self.below = np.tril_indices(size, -1)

    def forward(self, correlations: Tensor, *_: Any) -> Tensor:
        lower = _cholesky_factor(correlations, self.size)
        return (lower / pt.diagonal(lower)[:, None])[self.below]

    def backward(self, z: Tensor, *_: Any) -> Tensor:
        z = pt.specify_shape(z, len(self.below[0]))
        return with_kernel(UNIT_ROWS, self._correlations, z).astype(z.dtype)

    def log_jac_det(self, z: Tensor, *_: Any) -> Tensor:
        """Row i contributes Cᵢᵢ^(i + 1) for z → C, and Cᵢᵢ^(size − i) for C → R."""
        return (self.size + 1) / 2 * _log_determinant(self.backward(z), self.size)

    def _correlations(self, z: Tensor) -> Tensor:
        rows = pt.eye(self.size)[self.below].set(z)
        lower = rows / pt.sqrt(pt.sum(rows**2, axis=1, keepdims=True))
        return (lower @ lower.T)[self.below]


def _log_determinant(correlations: Tensor, size: int) -> Tensor:
    """log|R|, or NaN if R is not positive definite."""

    def definition(correlations: Tensor) -> Tensor:
        return 2 * pt.log(pt.diagonal(_cholesky_factor(correlations, size))).sum()

    correlations = pt.specify_shape(correlations, size * (size - 1) // 2)
    return with_kernel(LOG_DETERMINANT, definition, correlations)


def _cholesky_factor(correlations: Tensor, size: int) -> Tensor:
    below = pt.zeros((size, size))[np.tril_indices(size, -1)].set(correlations)
    return pt.linalg.cholesky(below + below.T + np.eye(size))
