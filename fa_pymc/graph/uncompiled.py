"""Running a graph with NumPy alone, for work that ends before a compiler would."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile.mode import FAST_COMPILE
from pytensor.graph import Apply, FunctionGraph, Op, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.scalar import Add, Mul
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.rewriting.basic import constant_folding, local_second_to_alloc

from fa_pymc.data.arrays import Array
from fa_pymc.graph.precision import double_precision

# Simplifying a graph's algebra saves about a third of each call, and costs several hundred calls.
CALLS_BEFORE_SIMPLIFYING = 300
# These look for diagonal, selecting and symmetric matrices, slowly, and find next to nothing.
FRUITLESS = ("dot_diag_to_elemwise", "selection_dot_to_indexing", "useless_symmetric_transpose")
FIRST, LAST = 1, 101  # positions among PyTensor's rewrites: that of simplifying, and after them all


def numpy_function(inputs: list[Tensor], outputs: list[Tensor]) -> Callable[..., list[Array]]:
    """As `pm.compile` gives in the mode FAST_COMPILE, but quicker to make and to call.

    The graph is simplified only once it has been called often, or has given a value that is not
    finite: simplifying also removes the 0 × ∞ from the gradient of a branch that is not taken.
    """
    n_calls = 0

    @cache
    def function(is_simplified: bool) -> Any:
        mode = FAST_COMPILE.excluding(*FRUITLESS).register((in2out(_call_directly), LAST))
        if not is_simplified:
            folding = in2out(constant_folding, local_second_to_alloc)
            mode = mode.excluding("canonicalize").register((folding, FIRST))
        # Without these flags, the precision is the caller's and inner graphs go to the C compiler.
        with double_precision(), pytensor.config.change_flags(cxx=""):
            return pm.compile(inputs, outputs, mode=mode, on_unused_input="ignore")

    @np.errstate(all="ignore")
    def call(*values: Array) -> list[Array]:
        nonlocal n_calls
        n_calls += 1
        if n_calls <= CALLS_BEFORE_SIMPLIFYING:
            results = function(False)(*values)
            if all(np.isfinite(result).all() for result in results):
                return results
        return function(True)(*values)

    return call


class _DirectCall(Op):
    """An elementwise step without PyTensor's checks, which take longer than its arithmetic."""

    def __init__(self, function: Callable) -> None:
        self.function = function

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[Any]) -> None:
        output_storage[0][0] = np.asarray(self.function(*inputs), node.outputs[0].type.dtype)


@node_rewriter([Elemwise])
def _call_directly(fgraph: FunctionGraph, node: Apply) -> list[Tensor] | None:
    """Only for doubles, since NumPy would take the log of a small integer in half precision."""
    module, _, name = (node.op.nfunc_spec or [""])[0].rpartition(".")
    if module or not name or all(one.type.dtype != "float64" for one in node.inputs):
        return None
    function = getattr(np, name)
    if isinstance(node.op.scalar_op, Add | Mul):  # which take any number of terms
        call = _DirectCall(lambda *terms: reduce(function, terms))
    else:
        call = _DirectCall(function)
    return Apply(call, node.inputs, [node.outputs[0].type()]).outputs
