"""Compiling a density to a C function, caching it on disk, and handing it its inputs.

A density's inputs are one nested NamedTuple of arrays and numbers, passed by address. No size or
value is compiled in, so one compilation serves every data set and model.
"""

import ctypes
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from fa_pymc.data.arrays import Array

# Marks a function that compiled code may call. Dividing by zero gives inf, as in NumPy. There is
# no fastmath, so the arithmetic, and with it the draws of a seed, is the same however it is built.
kernel = register_jitable(error_model="numpy", no_cfunc_wrapper=True)

# What the C functions return. nutpie counts a positive code as a divergence, and carries on.
SUCCESS, NOT_FINITE = 0, 1

_DOUBLES = types.CPointer(types.float64)
_DENSITY = (types.uint64, _DOUBLES, _DOUBLES, _DOUBLES)  # size, z, gradient, value
_PARAMETERS = (types.uint64, types.uint64, _DOUBLES, _DOUBLES)  # size, n_outputs, z, outputs
_COMPILING = threading.Lock()


@dataclass(frozen=True, eq=False)
class CompiledDensity:
    """Two C functions of a vector z, in the form that nutpie calls, bound to their inputs.

    `density` gives the log density and its gradient. `parameters` gives the `n_outputs` numbers
    that are kept of a draw.
    """

    density: Any
    parameters: Any
    size: int
    n_outputs: int
    inputs: tuple  # held so that the addresses in `record` stay valid
    record: Array

    def log_density(self, z: Array) -> tuple[float, Array]:
        """The log density at z (size,), −inf where NUTS would reject it, and its gradient."""
        z = self._checked(z)
        value, gradient = np.zeros(1), np.zeros(self.size)
        call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)
        addresses = [array.ctypes.data for array in (z, gradient, value, self.record)]
        status = call(self.density.address)(self.size, *addresses)
        return float(value[0]) if status == SUCCESS else -np.inf, gradient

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
    density: Callable, parameters: Callable, inputs: tuple, size: int, n_outputs: int
) -> CompiledDensity:
    """Compile the two entry points, or load them from disk, and bind them to `inputs`."""
    inputs = _plain(inputs)
    pointer = types.CPointer(numba.typeof(inputs))
    with _COMPILING:
        return CompiledDensity(
            density=_c_function(density, types.int64(*_DENSITY, pointer)),
            parameters=_c_function(parameters, types.int64(*_PARAMETERS, pointer)),
            size=size,
            n_outputs=n_outputs,
            inputs=inputs,
            record=np.array(_words(inputs), dtype=np.int64),
        )


@cache
def _c_function(function: Any, signature: Any) -> Any:
    # Numba names a cache file after the function, and watches only that function's own source
    # file. With the digest in the name, an edit to any kernel leads to a new file.
    function.__qualname__ = f"{function.__name__}_{SOURCE_DIGEST}"
    try:
        # The cache is beside the source or, if that is read-only, in the user's cache folder.
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # neither can be written
        return numba.cfunc(signature, error_model="numpy")(function)


def _source_digest() -> str:
    sources = [path for path in files(__package__).iterdir() if path.name.endswith(".py")]
    texts = [path.read_bytes() for path in sorted(sources, key=lambda path: path.name)]
    return hashlib.sha256(b"".join(texts)).hexdigest()[:16]


SOURCE_DIGEST = _source_digest()


def _plain(value: Any) -> Any:
    """A copy with only float64 and int64, and arrays in C order: always the same Numba type."""
    if isinstance(value, tuple):
        return type(value)(*(_plain(field) for field in value))
    dtype = np.float64 if np.asarray(value).dtype.kind == "f" else np.int64
    if isinstance(value, np.ndarray):
        return np.array(value, dtype=dtype, order="C")
    return dtype(value)


def _words(value: Any) -> list[int]:
    """`value` as Numba holds it in memory, in 8-byte words.

    A tuple is its fields in order. An array is the struct of Numba's `_arraystruct.h`, here with
    no owner, so that chains in several threads share it without counting references.
    """
    if isinstance(value, tuple):
        return [word for field in value for word in _words(field)]
    if isinstance(value, np.ndarray):
        owner = [0, 0]
        return [*owner, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides]
    return [int(value.view(np.int64))]


@kernel
def hand_over(value: float, gradient: Array, value_out: Any, gradient_out: Any) -> int:
    """Write a density's results to the caller's memory, and say whether they are finite."""
    value_out[0] = value
    total = value
    for i in range(len(gradient)):
        gradient_out[i] = gradient[i]
        total += gradient[i]
    return SUCCESS if np.isfinite(total) else NOT_FINITE
