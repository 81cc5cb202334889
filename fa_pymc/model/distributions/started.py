"""A random variable that starts from a chosen value, in every copy of its model too.

Zero-mean loadings would start at Λ = 0, a saddle that optimisers do not leave. PyMC's `initval=`
moves the start, but a model that has one raises under `copy`, `pm.do`, `pm.observe` and
`pm.compute_log_likelihood`. So the start is made part of the variable, as its support point.
"""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.logprob.abstract import _logprob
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
