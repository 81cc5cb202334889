"""Working in double precision when PyTensor's `floatX` is float32.

Optima are judged by differences far smaller than single precision can hold.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.scalar import Cast
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import CAReduce


@contextmanager
def double_precision() -> Iterator[None]:
    """A context, or decorator, in which the package builds its own graphs in float64."""
    with pytensor.config.change_flags(floatX="float64"):
        yield


def as_double(outputs: list[Variable], replacements: dict[Variable, Variable]) -> list[Variable]:
    """A user's graph with these inputs replaced, and its float32 steps redone in float64."""
    redone = dict(replacements)
    for node in toposort(outputs):
        inputs = [_widened(redone.get(variable, variable)) for variable in node.inputs]
        redone.update(zip(node.outputs, _redo(node, inputs)))
    return [redone.get(output, output) for output in outputs]


def _redo(node: Apply, inputs: list[Variable]) -> list[Variable]:
    op = node.op
    if isinstance(op, OpFromGraph) and any(map(_is_single, [*node.inputs, *node.outputs])):
        return as_double(list(op.inner_outputs), dict(zip(op.inner_inputs, inputs)))
    if isinstance(op, HasInnerGraph):  # a loop, such as Scan, keeps its own precision
        inputs = [
            x.astype("float32") if _is_single(old) else x for old, x in zip(node.inputs, inputs)
        ]
    elif _is_single(node.outputs[0]):
        if isinstance(getattr(op, "scalar_op", None), Cast):
            return [inputs[0].astype("float64")]
        if isinstance(op, MakeVector):
            op = MakeVector("float64")
        elif isinstance(op, CAReduce):
            op = op.clone(dtype="float64", acc_dtype="float64")
    return op.make_node(*inputs).outputs


def _widened(variable: Variable) -> Variable:
    return variable.astype("float64") if _is_single(variable) else variable


def _is_single(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", None) == "float32"
