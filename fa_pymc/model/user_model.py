"""What is read from any PyMC model: its initial point, and the labels of its variables' entries."""

from itertools import product
from typing import Any

import pytensor
from pymc.initial_point import make_initial_point_fn

from fa_pymc.data.arrays import Array


def initial_point(model: Any, seed: int, **options: Any) -> dict[str, Array]:
    """PyMC's initial point, without the C compiler that it would call for a `pm.LKJCorr`."""
    with pytensor.config.change_flags(cxx=""):
        return make_initial_point_fn(model=model, **options)(seed)


def entry_labels(model: Any, name: str, shape: tuple[int, ...]) -> list[str]:
    """A label such as `x1, F2` for each entry of a variable: by its coords, or else by position."""
    dims = model.named_vars_to_dims.get(name) or [None] * len(shape)
    axes = [model.coords.get(dim) or range(size) for dim, size in zip(dims, shape)]
    return [", ".join(map(str, labels)) for labels in product(*axes)]


def entry_name(variable: str, label: str) -> str:
    return f"{variable}[{label}]" if label else variable
