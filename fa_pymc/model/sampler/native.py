"""Handing the compiled density to nutpie as a C function.

`nutpie.compile_pymc_model` fixes the sizes and builds its C entry point anew on every call, and
`from_pyfunc` holds the GIL. This entry point reads its sizes from a buffer, so it is compiled
once and cached on disk. It fills in nutpie's own record, which is why nutpie is pinned.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from nutpie.compile_pymc import CompiledPyMCModel
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS, compile_numba_function_src

from fa_pymc.data.arrays import Array

_DOUBLES = types.CPointer(types.double)
_LOGP = types.int64(types.uint64, _DOUBLES, _DOUBLES, _DOUBLES, types.voidptr)
_EXPAND = types.int64(types.uint64, types.uint64, _DOUBLES, _DOUBLES, types.voidptr)

# A positive return code tells nutpie to count a divergence and carry on.
_LOGP_SOURCE = """
def logp(size, z, gradient, value, buffer):
    head = carray(buffer, ({count}, 4), np.int64)
    floats = carray(buffer, head[-1, 1], np.float64)
    integers = carray(buffer, head[-1, 1], np.int64)
    try:
        result, slope = density(carray(z, size), {arguments})
    except Exception:
        return 1
    value[0] = total = result.item()
    for i in range(size):
        gradient[i] = slope[i]
        total += slope[i]
    return 0 if np.isfinite(total) else 1
"""
_EXPAND_SOURCE = """
def expand(size, stored, z, out, buffer):
    for i in range(size):
        out[i] = z[i]
    return 0
"""


def nutpie_model(
    function: Any, arguments: list[Array], size: int, start: Callable[[int], Array]
) -> CompiledPyMCModel:
    """A model of one vector `z` from a Numba-mode function (z, *arguments) → (logp, gradient)."""
    logp, expand = _entry_points(function)
    return CompiledPyMCModel(
        dims={},
        compiled_logp_func=logp,
        compiled_expand_func=expand,
        initial_point_func=start,
        shared_data={},
        shared_var_keys={},
        user_data=_pack(arguments),
        n_expanded=size,
        shape_info=(["z"], [slice(0, size)], [(size,)]),
        logp_func=function,
        expand_func=None,
        _n_dim=size,
        _shapes={"z": (size,)},
        _coords={},
    )


def _pack(arrays: list[Array]) -> Array:
    """One buffer of 8-byte words: each array's start, end, rows and columns, then the arrays."""
    ends = 4 * len(arrays) + np.cumsum([array.size for array in arrays])
    head = [(end - a.size, end, len(a), a.shape[-1]) for a, end in zip(arrays, ends)]
    return np.concatenate([np.ravel(head), *(array.ravel().view(np.int64) for array in arrays)])


@cache
def _entry_points(function: Any) -> tuple[Any, Any]:
    views = [
        f"{'integers' if variable.dtype == 'int64' else 'floats'}[head[{i}, 0] : head[{i}, 1]]"
        + (f".reshape(head[{i}, 2], head[{i}, 3])" if variable.ndim == 2 else "")
        for i, variable in enumerate(function.maker.fgraph.inputs[1:])
    ]
    density = function.vm.jit_fn
    graph_key = CACHED_SRC_FUNCTIONS.get(density.py_func)
    scope = {"np": np, "carray": numba.carray, "density": density, "__name__": __name__}

    def build(name: str, source: str, signature: Any) -> Any:
        key = hashlib.sha256(f"{graph_key}{source}".encode()).hexdigest()
        python = compile_numba_function_src(source, name, scope, cache_key=key)
        return numba.cfunc(signature, cache=graph_key is not None)(python)

    source = _LOGP_SOURCE.format(count=len(views), arguments=", ".join(views))
    return build("logp", source, _LOGP), build("expand", _EXPAND_SOURCE, _EXPAND)
