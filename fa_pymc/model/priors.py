"""Two priors that PyMC lacks: one with a chosen start, and LKJ as a vector of correlations.

Zero-mean loadings would start at Λ = 0, a saddle that optimisers do not leave. PyMC's `initval=`
moves the start, but a model that has one raises under `copy`, `pm.do`, `pm.observe` and
`pm.compute_log_likelihood`. So the start is made part of the variable, as its support point.

`pm.LKJCorr` is a distribution of the matrix's Cholesky factor. That has the same draws, but
another mode than `fit` finds, whose prior is on the correlations themselves.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array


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
    """That of C, less the log Jacobian of C → R, which is Σ (size − i) log Cᵢᵢ."""
    [correlations] = values
    size = _size_for(op.inner_outputs[0].type.shape[0])
    lower = _cholesky_factor(correlations, size)
    log_jacobian = pt.sum(np.arange(size)[::-1] * pt.log(pt.diagonal(lower)))
    return pm.logp(cholesky_factor, lower) - log_jacobian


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
        lower = self._lower(z)
        return (lower @ lower.T)[self.below]

    def log_jac_det(self, z: Tensor, *_: Any) -> Tensor:
        """Row i contributes Cᵢᵢ^(i + 1) for z → C, and Cᵢᵢ^(size − i) for C → R."""
        return (self.size + 1) * pt.log(pt.diagonal(self._lower(z))).sum()

    def _lower(self, z: Tensor) -> Tensor:
        rows = pt.eye(self.size)[self.below].set(z)
        return rows / pt.sqrt(pt.sum(rows**2, axis=1, keepdims=True))


def _cholesky_factor(correlations: Tensor, size: int) -> Tensor:
    below = pt.zeros((size, size))[np.tril_indices(size, -1)].set(correlations)
    return pt.linalg.cholesky(below + below.T + np.eye(size))


def _size_for(n_correlations: int) -> int:
    return int(np.ceil(np.sqrt(2 * n_correlations)))
