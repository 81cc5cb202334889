"""Parts of a graph that Numba replaces with a kernel.

Numba spends a fraction of a second on each step of each new graph, and several seconds on a
factorisation. A kernel is compiled once for all models. The graph stays the definition: every
other back end runs it, and all derivatives beyond the first are PyTensor's own.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply, FunctionGraph, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor import TensorType
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.graph.precision import double_precision


class Kernel(NamedTuple):
    """A function of `graph/kernels.py`, which takes a tuple of parameters and then data.

    Attributes
    ----------
    parameters, data : tuple of str
        Their axes, with a letter for each length to check. Data have no gradient, and are in C
        order.
    kept : tuple of str, optional
        The axes of what it returns after the graph's outputs. `{name}_pullback` takes the inputs,
        these and the gradients in the outputs, and returns those in the parameters. If there are
        none, the kernel returns one number and then its gradients.
    """

    name: str
    parameters: tuple[str, ...]
    data: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()


def with_kernel(kernel: Kernel, definition: Callable, *inputs: Any) -> Any:
    """`definition(*inputs)` in double precision. It returns a tensor, or a tuple of them."""
    tensors = [pt.as_tensor(one) for one in inputs]
    n_parameters = len(kernel.parameters)
    tensors[:n_parameters] = [one.astype("float64") for one in tensors[:n_parameters]]
    inner = [one.type() for one in tensors]
    with double_precision():
        outputs = definition(*inner)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    return _Value(kernel, inner, outputs)(*tensors)


class _Replaceable(OpFromGraph):
    def __init__(self, kernel: Kernel, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        super().__init__(inputs, outputs, inline=True, name=kernel.name, on_unused_input="ignore")
        self.kernel = kernel


class _Value(_Replaceable):
    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        n_parameters = len(self.kernel.parameters)
        return [[i < n_parameters] * len(node.outputs) for i in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        cotangents = [
            output.zeros_like() if isinstance(given.type, DisconnectedType) else given
            for output, given in zip(outputs, cotangents)
        ]
        cotangents = [one.astype("float64") for one in cotangents]
        gradients = _pullback_of(self)(*inputs, *cotangents, return_list=True)
        return gradients + [disconnected_type() for _ in self.kernel.data]


class _Pullback(_Replaceable):
    """(a value's inputs, the gradients in its outputs) → the gradients in its parameters."""

    value_types: list[TensorType]


@lru_cache  # equal graphs are equal keys, so groups of one shape are differentiated once
@double_precision()
def _pullback_of(value: _Value) -> _Pullback:
    graph = value.fgraph.unfreeze()
    cotangents = [output.type() for output in graph.outputs]
    parameters = graph.inputs[: len(value.kernel.parameters)]
    gradients = pt.grad(None, parameters, known_grads=dict(zip(graph.outputs, cotangents)))
    pullback = _Pullback(value.kernel, [*graph.inputs, *cotangents], gradients)
    pullback.value_types = value.output_types
    return pullback


@node_rewriter([_Replaceable])
def _use_kernel(fgraph: FunctionGraph, node: Apply) -> list[Tensor]:
    """A value and its pullback make the same call, and PyTensor then merges the two."""
    from fa_pymc.graph.kernel_call import KernelCall  # it loads PyTensor's Numba back end

    op, kernel = node.op, node.op.kernel
    axes, n_parameters = kernel.parameters + kernel.data, len(kernel.parameters)
    inputs, cotangents = node.inputs[: len(axes)], node.inputs[len(axes) :]
    value_types = op.value_types if isinstance(op, _Pullback) else op.output_types
    kept_types = [TensorType("float64", (None,) * len(own)) for own in kernel.kept]
    kept_types = kept_types or [one.type for one in inputs[:n_parameters]]
    data = range(n_parameters, len(axes))
    results = KernelCall(kernel.name, axes, data, (*value_types, *kept_types))(*inputs)
    values, kept = results[: len(value_types)], results[len(value_types) :]
    if isinstance(op, _Value):
        return values
    if not kernel.kept:
        return [cotangents[0] * gradient for gradient in kept]
    known = range(n_parameters, len(axes) + len(kept))
    pullback = KernelCall(f"{kernel.name}_pullback", (), known, tuple(op.output_types))
    return pullback(*inputs, *kept, *cotangents, return_list=True)


# This comes just before PyTensor replaces each `OpFromGraph` with its inner graph.
optdb.register("use_factor_kernels", in2out(_use_kernel), "numba", position=-0.02)
