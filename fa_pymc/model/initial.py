"""A user's model at its start."""

from typing import Any

import pytensor
from pymc.initial_point import make_initial_point_fn

from fa_pymc.data.arrays import Array


def initial_point(model: Any, seed: int, **options: Any) -> dict[str, Array]:
    """PyMC's initial point, without the C compiler that it would call for a `pm.LKJCorr`."""
    with pytensor.config.change_flags(cxx=""):
        return make_initial_point_fn(model=model, **options)(seed)
