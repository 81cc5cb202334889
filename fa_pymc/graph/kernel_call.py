"""The step of a Numba graph that calls a kernel.

The kernel is called by name, as a C library is. If it were called as a Numba function, its code
would be copied into every function around it, and optimised again in each.
"""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from pytensor.graph import Apply, Op
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorType

from fa_pymc.graph import kernels
from fa_pymc.sampling.kernels.compiler import c_function


@dataclass(eq=False)
class KernelCall(Op):
    """`axes` are as in a `Kernel`. `contiguous` has the positions of the inputs in C order."""

    __props__ = ("name", "axes", "contiguous", "output_types")

    name: str
    axes: tuple[str, ...]
    contiguous: range
    output_types: tuple[TensorType, ...]

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, list(inputs), [kind() for kind in self.output_types])

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[Any]) -> None:
        results = getattr(kernels, self.name)(tuple(inputs))
        for storage, result in zip(output_storage, results):
            storage[0] = result

    def __str__(self) -> str:
        return f"KernelCall{{{self.name}}}"


@register_funcify_and_cache_key(KernelCall)
def _as_numba_function(op: KernelCall, node: Apply, **_: Any) -> tuple[Any, str]:
    """The function, and the key under which PyTensor caches it. Neither holds the kernel's code."""
    layouts = ["C" if i in op.contiguous else "A" for i in range(len(node.inputs))]
    arguments = [_array_type(one.type, layout) for one, layout in zip(node.inputs, layouts)]
    results = [_array_type(kind, "C") for kind in op.output_types]
    signature = types.Tuple(results)(types.Tuple(arguments))
    symbol = f"fa_pymc_{op.name}_{_digest(signature)}"
    binding.add_symbol(symbol, c_function(getattr(kernels, op.name), signature).address)

    names = ", ".join(f"x{i}" for i in range(len(arguments)))
    source = f"""
def {symbol}({names}):
    if {_any_mismatch(op.axes)}:
        raise ValueError("The shapes of a factor model's parameters and data do not match.")
    return call(({names},)){"[0]" if len(node.outputs) == 1 else ""}
"""
    function = compile_numba_function_src(source, symbol, {"call": _caller(symbol, signature)})
    return numba_njit(function), _digest(source)


def _digest(thing: Any) -> str:
    return sha256(str(thing).encode()).hexdigest()[:32]


def _array_type(kind: TensorType, layout: str) -> Any:
    return types.Array(numba.from_dtype(kind.numpy_dtype), kind.ndim, layout)


def _any_mismatch(axes: tuple[str, ...]) -> str:
    """Source for whether two axes of one letter differ in length. Kernels check no bounds."""
    first: dict[str, str] = {}
    differences = ["False"]
    for i, letters in enumerate(axes):
        for axis, letter in enumerate(letters):
            length = f"x{i}.shape[{axis}]"
            differences.append(f"{length} != {first.setdefault(letter, length)}")
    return " or ".join(differences)


def _caller(symbol: str, signature: Any) -> Any:
    """For compiled code: a function of a tuple of arrays, which passes it to the C function."""
    # A graph's constants are read-only. No kernel writes to its inputs.
    accepted = types.Tuple([kind.copy(readonly=True) for kind in signature.args[0]])

    def emit(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        result, *arguments = map(context.get_value_type, (signature.return_type, *signature.args))
        kind = ir.FunctionType(result, arguments)
        function = cgutils.get_or_insert_function(builder.module, kind, symbol)
        return builder.call(function, values)

    return intrinsic(lambda context, arrays: (signature.return_type(accepted), emit))
