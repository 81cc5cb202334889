"""Compiling kernels, caching them on disk, and handing a density its inputs.

A density's inputs are one nested NamedTuple of arrays and numbers, passed by address. No size or
value is compiled in, so one compilation serves every data set and model.
"""

import copy
import ctypes
import hashlib
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial, wraps
from importlib.resources import files
from itertools import chain
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from fa_pymc import progress
from fa_pymc.data.arrays import Array


class _UnfinishedCode(JITCodeLibrary):
    """A kernel's code, which is optimised and made machine code only as part of an entry point.

    Numba would do both for every function, each time with a copy of all that it calls.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(Compiler):
    def define_pipelines(self) -> list:
        codegen = copy.copy(self.state.targetctx.codegen())
        codegen.set_env = lambda name, environment: None  # it would write into the machine code
        self.state.library = _UnfinishedCode(codegen, self.state.func_id.func_qualname)
        return super().define_pipelines()


_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": _KernelCompiler}
# Marks a function that compiled code may call. Dividing by zero gives inf, as in NumPy. There is
# no fastmath, so the arithmetic, and with it the draws of a seed, is the same however it is built.
kernel = register_jitable(**_OPTIONS)
# A kernel whose sums may be taken in any order, as BLAS takes them, and so several terms at a time.
summing_kernel = register_jitable(**_OPTIONS, fastmath={"reassoc", "contract"})

# What the C functions return. nutpie counts a positive code as a divergence, and carries on.
SUCCESS, NOT_FINITE = 0, 1

_DOUBLES = types.CPointer(types.float64)
_DENSITY = (types.uint64, _DOUBLES, _DOUBLES, _DOUBLES)  # size, z, gradient, value
_PARAMETERS = (types.uint64, types.uint64, _DOUBLES, _DOUBLES)  # size, n_outputs, z, outputs
_COMPILING = threading.Lock()
# The fields in which Numba holds an array, in the order that `_array_words` writes them.
ARRAY_FIELDS = ("meminfo", "parent", "nitems", "itemsize", "data", "shape", "strides")


@dataclass(frozen=True, eq=False)
class CompiledDensity:
    """Two C functions of a vector z, in the form that nutpie calls, bound to their inputs.

    `density` gives the log density and its gradient. `parameters` gives the `n_outputs` numbers
    that are kept of a draw, and is None for a sampler that does not ask for them.
    """

    density: Any
    parameters: Any
    size: int
    n_outputs: int
    inputs: tuple
    record: Array  # the inputs, as the C functions read them
    held: list[Array]  # the arrays that `record` points to

    def log_density(self, z: Array) -> tuple[float, Array]:
        """The log density at z (size,) and its gradient; −inf and 0 where NUTS would reject z."""
        z = self._checked(z)
        value, gradient = np.zeros(1), np.zeros(self.size)
        call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)
        addresses = [array.ctypes.data for array in (z, gradient, value, self.record)]
        status = call(self.density.address)(self.size, *addresses)
        if status != SUCCESS:
            return -np.inf, np.zeros(self.size)
        return float(value[0]), gradient

    def log_densities(self, z: Array) -> tuple[Array, Array]:
        """`log_density` at each of z (s, size)."""
        z = self._checked(z)
        values, gradients = np.zeros(len(z)), np.zeros(z.shape)
        call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)
        function, record = call(self.density.address), self.record.ctypes.data
        addresses = [
            (array.ctypes.data + array.strides[0] * np.arange(len(z))).tolist()
            for array in (z, gradients, values)
        ]
        statuses = [function(self.size, *of_row, record) for of_row in zip(*addresses)]
        failed = np.array(statuses) != SUCCESS
        values[failed], gradients[failed] = -np.inf, 0
        return values, gradients

    def outputs(self, z: Array) -> Array:
        """The outputs (..., n_outputs) at z (..., size)."""
        z = self._checked(z)
        outputs = np.zeros((*z.shape[:-1], self.n_outputs))
        call = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * 2, *[ctypes.c_void_p] * 3)
        function = call(self.parameters.address)
        for one, out in zip(z.reshape(-1, self.size), outputs.reshape(-1, self.n_outputs)):
            addresses = [array.ctypes.data for array in (one, out, self.record)]
            function(self.size, self.n_outputs, *addresses)
        return outputs

    def _checked(self, z: Array) -> Array:
        if np.shape(z)[-1:] != (self.size,):
            raise ValueError(f"z must have {self.size} coordinates; got shape {np.shape(z)}.")
        return np.ascontiguousarray(z, dtype=float)


def compile_density(
    density: Callable, parameters: Callable | None, inputs: tuple, size: int, n_outputs: int
) -> CompiledDensity:
    """Compile the two entry points, or load them from disk, and bind them to `inputs`."""
    held: list[Array] = []
    input_type, words = _lay_out(inputs, held)
    _check_layout(input_type, len(words))
    pointer = types.CPointer(input_type)
    with _COMPILING, showing_compilation("Compiling the sampler, for this and all later runs"):
        return CompiledDensity(
            density=c_function(density, types.int64(*_DENSITY, pointer)),
            parameters=parameters and c_function(parameters, types.int64(*_PARAMETERS, pointer)),
            size=size,
            n_outputs=n_outputs,
            inputs=inputs,
            record=np.array(words, dtype=np.int64),
            held=held,
        )


def compiled(function: Callable) -> Callable:
    """A function of arrays that Python calls, compiled at its first call. It holds no GIL."""
    _name_after_sources(function)
    try:
        dispatcher = numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # there is no folder that a cache can be written to
        return numba.njit(nogil=True, error_model="numpy")(function)
    return wraps(function)(partial(_repairing_cache, function, dispatcher))


@contextmanager
def showing_compilation(label: str) -> Iterator[None]:
    """A task that counts the functions that Numba compiles."""
    with progress.task(label, "functions") as task:

        class Counter(event.Listener):
            def on_start(self, _: event.Event) -> None:
                pass

            def on_end(self, _: event.Event) -> None:
                task.advance()

        with event.install_listener("numba:compile", Counter()):
            yield


def _name_after_sources(function: Any) -> None:
    """Numba names a cache file after the function, and watches only the function's own source file.

    With the digest in the name, an edit to any file in this folder leads to a new cache file too.
    """
    function.__qualname__ = f"{function.__name__}_{SOURCE_DIGEST}"


@cache
def c_function(function: Any, signature: Any) -> Any:
    _name_after_sources(function)
    try:
        # The cache is beside the source or, if that is read-only, in the user's cache folder.
        with_cache = numba.cfunc(signature, cache=True, error_model="numpy")
        return _repairing_cache(function, with_cache, function)
    except (RuntimeError, OSError):  # neither can be written
        return numba.cfunc(signature, error_model="numpy")(function)


def _repairing_cache(function: Callable, load: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call `load`, which reads `function` from the cache; and again if a file there is damaged.

    A full disk or a power cut can leave a file cut short. Numba then compiles it anew.
    """
    try:
        return load(*args, **kwargs)
    except (EOFError, pickle.UnpicklingError):
        FunctionCache(function).flush()
    return load(*args, **kwargs)


def _source_digest() -> str:
    sources = [path for path in files(__package__).iterdir() if path.name.endswith(".py")]
    texts = [path.read_bytes() for path in sorted(sources, key=lambda path: path.name)]
    return hashlib.sha256(b"".join(texts)).hexdigest()[:16]


SOURCE_DIGEST = _source_digest()


def _lay_out(value: Any, held: list[Array]) -> tuple[Any, list[int]]:
    """The Numba type of `value`, and the 8-byte words in which Numba would hold it.

    Numbers become float64 or int64, so that the type never varies. A NamedTuple is its fields in
    order. A list, which must not be empty, becomes an array. `held` collects the arrays that the
    words point to.
    """
    if isinstance(value, tuple):
        field_types, words = zip(*(_lay_out(field, held) for field in value))
        return types.BaseTuple.from_types(field_types, type(value)), list(chain(*words))
    if isinstance(value, list):
        item_types, words = zip(*(_lay_out(item, held) for item in value))
        held.append(np.array(words, dtype=np.int64))
        items = held[-1].view(f"V{held[-1][0].nbytes}").ravel()
        return types.Array(item_types[0], 1, "C"), _array_words(items)
    dtype = np.float64 if np.asarray(value).dtype.kind == "f" else np.int64
    if isinstance(value, np.ndarray):
        held.append(np.array(value, dtype=dtype, order="C"))
        return types.Array(numba.from_dtype(dtype), value.ndim, "C"), _array_words(held[-1])
    return numba.from_dtype(dtype), [int(dtype(value).view(np.int64))]


def _check_layout(input_type: Any, n_words: int) -> None:
    """Refuse a Numba that would misread the words that `_lay_out` has written."""
    context = cpu_target.target_context
    array = context.data_model_manager[types.Array(types.float64, 2, "C")]
    n_bytes = context.get_abi_sizeof(context.get_data_type(input_type))
    if array._fields != ARRAY_FIELDS or n_bytes != 8 * n_words:
        raise RuntimeError(
            f"Numba {numba.__version__} lays out arrays in a way that the sampler does not know. "
            "Use a 64-bit Python, and run `pip install --upgrade fa-pymc` for a Numba that it does."
        )


def _array_words(array: Array) -> list[int]:
    """The struct of Numba's `_arraystruct.h`. With no owner, threads count no references to it."""
    owner = [0, 0]
    return [*owner, array.size, array.itemsize, array.ctypes.data, *array.shape, *array.strides]


@kernel
def hand_over(value: float, gradient: Array, value_out: Any, gradient_out: Any) -> int:
    """Write a density's results to the caller's memory, and say whether they are finite."""
    value_out[0] = value
    total = value
    for i in range(len(gradient)):
        gradient_out[i] = gradient[i]
        total += gradient[i]
    return SUCCESS if np.isfinite(total) else NOT_FINITE
