"""A vector whose sum has a cheaper formula than adding up its entries.

A PyMC distribution must give the log density of each row, which LOO needs. Samplers and
optimisers use only the sum, and rows that share a mean give that from their moments. So the graph
carries both, and two rewrites keep whichever is used.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, FunctionGraph, Op, node_rewriter
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.math import Sum
from pytensor.tensor.rewriting.basic import register_canonicalize, register_specialize


class WithKnownSum(Op):
    """(entries, total) → entries."""

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, entries: Tensor, total: Tensor) -> Apply:
        return Apply(self, [pt.as_tensor(entries), pt.as_tensor(total)], [entries.type()])

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[Any]) -> None:
        output_storage[0][0] = inputs[0]

    def infer_shape(self, node: Apply, input_shapes: list[Any]) -> list[Any]:
        return [input_shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: list[Tensor]) -> list[Any]:
        return [cotangents[0], disconnected_type()]


with_known_sum = WithKnownSum()


@register_canonicalize("fast_compile")
@node_rewriter([Sum])
def use_known_sum(fgraph: FunctionGraph, node: Apply) -> list[Tensor] | None:
    """PyMC runs this stage before it differentiates, so the gradient is the cheap one too."""
    source = node.inputs[0].owner
    if source is None or source.op != with_known_sum or node.outputs[0].ndim > 0:
        return None
    return [source.inputs[1].astype(node.outputs[0].dtype)]


@register_specialize("fast_compile")
@node_rewriter([WithKnownSum])
def use_entries(fgraph: FunctionGraph, node: Apply) -> list[Tensor]:
    """Whatever is left after `use_known_sum` needs the entries."""
    return [node.inputs[0]]
