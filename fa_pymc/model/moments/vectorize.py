"""A graph of one vector, and PyTensor's gradients of it, run by NumPy at many vectors at once.

To vectorise and compile such a graph takes far longer than all the work that is then asked of it.
So its steps are run one by one, on arrays with two more leading axes: the vectors, and the weights
of a gradient. A step without a rule here is run by PyTensor, for each vector in turn.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from itertools import compress
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Variable, graph_inputs
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg import Cholesky, MatrixInverse, Solve, SolveTriangular
from pytensor.tensor.math import All, Dot, Max, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from scipy import sparse

from fa_pymc.data.arrays import Array
from fa_pymc.graph.uncompiled import performer

type Rule = Callable[..., list[Array]]

LEADING = 2
REDUCTIONS: dict[type, Any] = {Sum: np.sum, All: np.all, Max: np.max}
SETTING = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
REARRANGING = (
    *SETTING,
    *(subtensor.Subtensor, subtensor.AdvancedSubtensor, Reshape, SpecifyShape),
    *(basic.Alloc, basic.ExtractDiag, basic.Join, basic.MakeVector, basic.Split),
)


def batched(x: Tensor, outputs: list[Tensor]) -> Callable[[Array], list[Array]]:
    """Expressions in the vector x, as a function of a batch (s, ·) of vectors."""
    program = _Program([x], outputs, {})
    return lambda values: [result[:, 0] for result in program.run(values[:, None])]


def batched_pullback(x: Tensor, output: Tensor) -> Callable[[Array, Array], Array]:
    """The gradients (s, c, ·) of some weighted sums (c, ·) of a vector, at a batch (s, ·) of x."""
    weights = output.type()
    gradient = pt.grad(None, x, known_grads={output: weights}, disconnected_inputs="ignore")
    program = _Program([x, weights], [gradient], {})
    return lambda values, weights: program.run(values[:, None], weights[None])[0]


class _Program:
    """The first run settles all shapes, what is `fixed`, and a rule for each of the other steps."""

    def __init__(self, inputs: list[Any], outputs: list[Any], fixed: dict[Variable, Any]) -> None:
        self.inputs, self.outputs, self.fixed = inputs, outputs, fixed
        self.rules: dict[Apply, Rule | None] = dict.fromkeys(toposort(outputs))
        for source in set(graph_inputs(outputs)) - {*inputs, *fixed}:
            fixed[source] = source.data if hasattr(source, "data") else source.get_value()

    def run(self, *arguments: Array) -> list[Array]:
        # Even in Python, PyTensor would compile the body of a loop over a batch.
        with pytensor.config.change_flags(cxx=""), np.errstate(all="ignore"):
            results = self(*arguments)
        leading = _leading(arguments)
        return [np.broadcast_to(one, leading + one.shape[LEADING:]) for one in results]

    def __call__(self, *arguments: Array) -> list[Array]:
        varying, fixed = dict(zip(self.inputs, arguments)), self.fixed

        def value_of(variable: Variable) -> Array:
            return varying[variable] if variable in varying else _lifted(fixed[variable])

        for node, rule in list(self.rules.items()):
            if rule is None:
                own = [varying[v][0, 0] if v in varying else fixed[v] for v in node.inputs]
                is_shape = isinstance(node.op, Shape | Shape_i)
                if is_shape or not any(variable in varying for variable in node.inputs):
                    fixed.update(zip(node.outputs, performer(node)(*own)))
                    del self.rules[node]
                    continue
                rule = self.rules[node] = _rule(node, own, [v in varying for v in node.inputs])
            varying.update(zip(node.outputs, rule(*map(value_of, node.inputs))))
        return list(map(value_of, self.outputs))


def _lifted(value: Any) -> Array:
    return np.asarray(value)[None, None]


def _leading(arrays: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(*(array.shape[:LEADING] for array in arrays))


def _rule(node: Apply, example: list[Any], varies: list[bool]) -> Rule:
    """The step for arrays with leading axes. `example` has inputs without them."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if isinstance(op, Elemwise) and len(node.outputs) == 1:
        return _elementwise(node)
    if isinstance(op, ViewOp):
        return lambda a: [a]
    if isinstance(op, Dot):
        return lambda a, b: [a @ b]
    if isinstance(op, Cholesky | MatrixInverse | Solve | SolveTriangular):
        return partial(_linear_algebra, op)
    n_stacked = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
    if isinstance(op, OpFromGraph):
        return _inner_graph(op, example, varies, n_stacked)
    if n_stacked:
        return partial(_one_by_one, performer(node), example, varies)
    if isinstance(op, DimShuffle):
        order = [*range(LEADING), *(LEADING + axis for axis in [*op.shuffle, *op.drop])]
        core = performer(node)(*example)[0].shape
        return lambda a: [a.transpose(order).reshape(a.shape[:LEADING] + core)]
    if type(op) in REDUCTIONS:
        axes = range(node.inputs[0].ndim) if op.axis is None else op.axis
        return lambda a: [REDUCTIONS[type(op)](a, axis=tuple(LEADING + axis for axis in axes))]
    if isinstance(op, REARRANGING) and node.outputs[0].dtype == "float64":
        is_data = _is_data(node)
        if np.greater(varies, is_data).any():  # an index depends on the vector
            return partial(_one_by_one, performer(node), example, varies)
        if isinstance(op, SETTING) and not op.set_instead_of_inc:
            return _adding(op, example)
        return _rearranging(node, example, is_data)
    return partial(_one_by_one, performer(node), example, varies)


def _inner_graph(op: OpFromGraph, example: list[Any], varies: list[bool], n_stacked: int) -> Rule:
    """If it is applied to stacks of arrays, their `n_stacked` axes join the second leading one."""
    fixed = {
        variable: value[(0,) * n_stacked + (...,)] if n_stacked else value
        for variable, value, does in zip(op.inner_inputs, example, varies)
        if not does and set(np.shape(value)[:n_stacked]) <= {1}
    }
    is_input = [variable not in fixed for variable in op.inner_inputs]
    inner = _Program(list(compress(op.inner_inputs, is_input)), list(op.inner_outputs), fixed)
    if not n_stacked:
        return lambda *arrays: inner(*compress(arrays, is_input))

    def run(*arrays: Array) -> list[Array]:
        n, inputs = LEADING + n_stacked, list(compress(arrays, is_input))
        axes = np.broadcast_shapes(*(a.shape[:n] for a in inputs))
        full = [np.broadcast_to(a, axes + a.shape[n:]) for a in inputs]
        results = inner.run(*(a.reshape(axes[0], -1, *a.shape[n:]) for a in full))
        return [result.reshape(axes + result.shape[LEADING:]) for result in results]

    return run


def _is_data(node: Apply) -> list[bool]:
    """True for the inputs of a rearranging step that hold values, and not indices or shapes."""
    if isinstance(node.op, basic.Join | basic.MakeVector):
        return [v.ndim > 0 or isinstance(node.op, basic.MakeVector) for v in node.inputs]
    n_data = 2 if isinstance(node.op, SETTING) else 1
    return [i < n_data for i in range(len(node.inputs))]


def _elementwise(node: Apply) -> Rule:
    op, dtype = node.op, node.outputs[0].dtype
    if isinstance(op.scalar_op, scalar.Second | scalar.Cast | scalar.Identity):
        return lambda *arrays: [np.broadcast_arrays(*arrays)[-1].astype(dtype, copy=False)]
    if isinstance(op.scalar_op, scalar.Add | scalar.Mul):  # the commonest, so they skip all checks
        operation = np.add if isinstance(op.scalar_op, scalar.Add) else np.multiply
        if dtype == "float64":
            return lambda *arrays: [reduce(partial(operation, dtype=dtype), arrays)]

    def perform(*arrays: Array) -> list[Array]:
        result: list[Any] = [None]
        op.perform(node, np.broadcast_arrays(*arrays), [result])
        return result

    return perform


def _rearranging(node: Apply, example: list[Any], is_data: list[bool]) -> Rule:
    """Run on the positions of its data, such a step shows where each value comes from."""
    numbered, start = list(example), 0
    for i in np.flatnonzero(is_data):
        numbered[i] = start + np.arange(np.size(example[i]), dtype=float).reshape(
            np.shape(example[i])
        )
        start += numbered[i].size
    sources = [positions.astype(int) for positions in performer(node)(*numbered)]

    def rearrange(*arrays: Array) -> list[Array]:
        data = [a.reshape(*a.shape[:LEADING], a[0, 0].size) for a in compress(arrays, is_data)]
        joined = data[0]
        if len(data) > 1:
            leading = _leading(data)
            joined = np.concatenate([np.broadcast_to(a, (*leading, a.shape[2])) for a in data], 2)
        return [joined[..., positions].astype(float, copy=False) for positions in sources]

    return rearrange


def _adding(op: Any, example: list[Any]) -> Rule:
    """x[index] += y, where the index may repeat."""
    x, y, *indices = example
    index = subtensor.unflatten_index_variables(indices, op.idx_list)
    targets = np.arange(x.size).reshape(x.shape)[tuple(index)]
    sources = np.broadcast_to(np.arange(np.size(y)).reshape(np.shape(y)), targets.shape)
    places = np.ravel(targets), np.ravel(sources)
    adds = sparse.csr_array((np.ones(targets.size), places), shape=(x.size, np.size(y)))

    def add(x: Array, y: Array, *_: Array) -> list[Array]:
        added = (adds @ y.reshape(y.shape[0] * y.shape[1], adds.shape[1]).T).T
        return [x + added.reshape(y.shape[:LEADING] + x.shape[LEADING:])]

    return add


def _linear_algebra(op: Any, matrix: Array, right: Array | None = None) -> list[Array]:
    if isinstance(op, Cholesky):
        root = _or_nan(np.linalg.cholesky, matrix if op.lower else matrix.mT)
        return [root if op.lower else root.mT]
    if isinstance(op, SolveTriangular):
        matrix = np.tril(matrix) if op.lower else np.triu(matrix)
        if op.unit_diagonal:
            matrix = np.where(np.eye(matrix.shape[-1]), 1, matrix)
    inverse = _or_nan(np.linalg.inv, matrix)
    if right is None:
        return [inverse]
    return [np.matvec(inverse, right) if op.b_ndim == 1 else inverse @ right]


def _or_nan(function: Callable[[Array], Array], matrices: Array) -> Array:
    """NaN for each matrix that the function refuses."""
    with suppress(np.linalg.LinAlgError):
        return function(matrices)
    if matrices.ndim == 2:
        return np.full_like(matrices, np.nan)
    return np.array([_or_nan(function, some) for some in matrices])


def _one_by_one(
    perform: Rule, example: list[Any], varies: list[bool], *arrays: Array
) -> list[Array]:
    leading = _leading(arrays)
    arrays = tuple(np.broadcast_to(array, leading + array.shape[LEADING:]) for array in arrays)
    results = [
        perform(*(a[at] if does else one for a, one, does in zip(arrays, example, varies)))
        for at in np.ndindex(leading)
    ]
    return [np.reshape(own, leading + np.shape(own[0])) for own in zip(*results)]
