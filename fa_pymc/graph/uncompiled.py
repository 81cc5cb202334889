"""Running a graph with NumPy alone, for work that ends before a compiler would."""

from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pytensor
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import FAST_COMPILE
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import Add, Mul, Second
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.blas import Dot22
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Shape

from fa_pymc.data.arrays import Array
from fa_pymc.graph.precision import double_precision

# Simplifying a graph's algebra saves up to half of each call, and costs several hundred calls.
CALLS_BEFORE_SIMPLIFYING = 300
# These look for diagonal, selecting and symmetric matrices, slowly, and find next to nothing.
FRUITLESS = ("dot_diag_to_elemwise", "selection_dot_to_indexing", "useless_symmetric_transpose")


def numpy_function(inputs: list[Tensor], outputs: list[Tensor]) -> Callable[..., list[Array]]:
    """As `pm.compile` gives in the mode FAST_COMPILE, but quicker to make and to call.

    The graph is simplified only once it has been called often, or has given a value that is not
    finite: simplifying also removes the 0 × ∞ from the gradient of a branch that is not taken.
    """
    calls = count()

    @cache
    def program(is_simplified: bool) -> _Program:
        # Without these flags, the precision is the caller's and inner graphs go to the C compiler.
        with double_precision(), pytensor.config.change_flags(cxx=""):
            return _Program(inputs, _simplified(outputs) if is_simplified else outputs)

    @np.errstate(all="ignore")
    def call(*values: Array) -> list[Array]:
        if next(calls) < CALLS_BEFORE_SIMPLIFYING:
            results = program(False)(values)
            if all(np.isfinite(result).all() for result in results):
                return results
        return program(True)(values)

    return call


def _simplified(outputs: list[Tensor]) -> list[Tensor]:
    graph = FunctionGraph(outputs=outputs, copy_inputs=False)
    mode = FAST_COMPILE.including("local_check_parameter_to_ninf_switch").excluding(*FRUITLESS)
    mode.optimizer.rewrite(graph)
    return graph.outputs


class _Step(NamedTuple):
    """A function, with the places of its arguments and its result in a list of values."""

    function: Callable
    arguments: tuple[int, ...]
    result: int


class _Program:
    """A graph as a list of steps. Equal steps are run once, and constant ones only here."""

    def __init__(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.inputs = inputs
        self.values: list[Any] = [None] * len(inputs)  # None, where a value is not constant
        self.steps: list[_Step] = []
        self.known: dict[Any, int] = {}
        self.outputs = self._add(outputs, {one: i for i, one in enumerate(inputs)})
        # Each step that is needed goes with the values that it is the last to use.
        needed, self.plan = set(self.outputs), list[tuple]()
        for function, arguments, result in reversed(self.steps):
            if result in needed:
                self.plan.append((function, _picker(arguments), result, [*set(arguments) - needed]))
                needed.update(arguments)
        self.plan.reverse()
        self.values = [value if i in needed else None for i, value in enumerate(self.values)]

    def __call__(self, given: tuple[Array, ...]) -> list[Array]:
        values = self.values.copy()
        values[: len(given)] = [np.asarray(x, one.dtype) for x, one in zip(given, self.inputs)]
        for function, pick, result, finished in self.plan:
            values[result] = function(*pick(values))
            for i in finished:
                values[i] = None
        return [np.array(values[i]) for i in self.outputs]

    def _add(self, outputs: Any, places: dict[Variable, int]) -> list[int]:
        """Add the steps to these outputs, from the variables that have `places` already."""

        def place_of(variable: Any) -> int:
            if variable in places:
                return places[variable]
            if isinstance(variable, Constant):
                return self._step(variable.signature(), (), lambda: lambda: variable.data)
            read = partial(variable.get_value, borrow=True)  # a shared variable
            return self._step(variable, (), lambda: read, is_constant=False)

        for node in toposort(outputs, blockers=list(places)):
            places.update(zip(node.outputs, self._results(node, tuple(map(place_of, node.inputs)))))
        return list(map(place_of, outputs))

    def _results(self, node: Apply, arguments: tuple[int, ...]) -> list[int]:
        if isinstance(node.op, Blockwise) and not node.op.batch_ndim(node):
            node = node.op.core_op.make_node(*(one.type() for one in node.inputs))
        op = node.op
        if isinstance(op, OpFromGraph):
            return self._add(op.inner_outputs, dict(zip(op.inner_inputs, arguments)))
        if isinstance(op, ViewOp):
            return [arguments[0]]
        shape = getattr(node.inputs[0].type, "shape", [None]) if node.inputs else [None]
        if isinstance(op, Shape) and None not in shape:
            return [self._step((op, shape), (), lambda: partial(np.array, shape, "int64"))]
        if (direct := _direct(node)) is not None:
            return [self._step(op, arguments, lambda: direct)]
        together = self._step(op, arguments, partial(performer, node))
        return [self._step(i, (together,), partial(itemgetter, i)) for i in range(node.nout)]

    def _step(
        self, name: Any, arguments: tuple[int, ...], make: Callable, is_constant: bool = True
    ) -> int:
        """The place of a step's result. If the step is new, `make` gives its function."""
        place = self.known.setdefault((name, arguments), len(self.values))
        if place == len(self.values):
            given = [self.values[i] for i in arguments]
            if is_constant and all(value is not None for value in given):
                self.values.append(make()(*given))
            else:
                self.values.append(None)
                self.steps.append(_Step(make(), arguments, place))
        return place


def _picker(places: tuple[int, ...]) -> Callable:
    """The quickest way to take a sequence of these items from a list."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _direct(node: Apply) -> Callable | None:
    """One of the commonest steps without PyTensor's checks, which take longer than its arithmetic.

    Only for doubles, since NumPy would take the log of a small integer in half precision.
    """
    op = node.op
    if isinstance(op, DimShuffle):
        order = [*op.shuffle, *op.drop]
        kept = [None if axis == "x" else slice(None) for axis in op.new_order]
        index = (*kept, ..., *[0] * len(op.drop))
        return lambda a: np.asarray(a).transpose(order)[index]
    if all(getattr(one.type, "dtype", None) != "float64" for one in node.inputs):
        return None
    if isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf:
        return lambda logp, *conditions: np.where(all(conditions), logp, -np.inf)
    if isinstance(op, Dot | Dot22):
        return np.matmul
    if isinstance(op, Sum) and node.outputs[0].dtype == "float64":
        return partial(np.add.reduce, axis=op.axis)
    if not isinstance(op, Elemwise):
        return None
    if isinstance(op.scalar_op, Second):
        return lambda a, b: np.full(np.broadcast(a, b).shape, b)
    module, _, name = (op.nfunc_spec or [""])[0].rpartition(".")
    if module or not name:
        return None
    if isinstance(op.scalar_op, Add | Mul) and node.nin != 2:
        return lambda *terms: reduce(getattr(np, name), terms)
    return getattr(np, name)


def performer(node: Apply) -> Callable[..., list[Any]]:
    """The step as PyTensor runs it in Python."""
    storage: dict[Variable, list[Any]] = {v: [None] for v in [*node.inputs, *node.outputs]}
    computed = {variable: [True] for variable in storage}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        thunk = node.op.make_thunk(node, storage, computed, [], impl="py")
    inputs = [(storage[variable], isinstance(variable, Tensor)) for variable in node.inputs]
    outputs = [storage[variable] for variable in node.outputs]

    def perform(*values: Any) -> list[Any]:
        for (cell, is_tensor), value in zip(inputs, values):
            cell[0] = np.asarray(value) if is_tensor else value
        for cell in outputs:
            cell[0] = None
        thunk()
        return [cell[0] for cell in outputs]

    return perform
