"""The path along one entry of a user's model, for `profile` and `walk`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.identification.profile import FunctionPath, Smooth
from fa_pymc.model.modes.find_map import find_map
from fa_pymc.model.modes.mode import Mode, Origin
from fa_pymc.model.user_model import entry_name
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.projection import first_open

# A transform puts a bound at infinity. At this distance a variable is within exp(−10) of it.
FAR = 10
LEVELLED = 1e-3  # of the way so far: a variable that goes no further than this has met a bound
SLIGHT_LOSS, MOST_RETURNS = 1e-3, 60  # a coordinate returns from a bound until it costs so much


def own_path(result: Any, along: Any) -> tuple[str, FunctionPath, Callable[[Array], dict]]:
    """The entry's name, the path from a mode or a model's maximum likelihood, and x's variables."""
    label = along if isinstance(along, str) else _entry_of(result, along)
    if not isinstance(result, Mode):
        result = find_map(result, with_priors=False)
    flat, problem, minimum = result.compiled
    function, x = flat.entry(label), _off_the_bounds(result.compiled)
    path = FunctionPath.through(problem.loss, function, x, minimum.spread)
    path.lowest, path.highest = (_bound(function, x, side) for side in (-1, 1))
    return label, path, flat.all_values


def _entry_of(result: Any, direction: Any) -> str:
    """An entry that a direction moves; by default, the first open one."""
    found = identify(result) if direction is None else None
    direction = direction if found is None else first_open(found)
    if isinstance(direction, pd.Series):  # a mode's
        return entry_name(*direction.abs().idxmax())
    if not getattr(direction, "parameters", ()):
        raise ValueError(
            "Name an entry of a variable, such as 'g[0]', or give one of the directions that "
            f"identify finds; got {direction!r}."
        )
    # Holding an entry that is free to rotate would lead along the rotation instead.
    found = found or identify(result.compiled.flat.model if isinstance(result, Mode) else result)
    rotated = {name for one in found.of_kind("rotational") for name in one.parameters}
    return min(direction.parameters, key=lambda name: name in rotated)


def _off_the_bounds(origin: Origin) -> Array:
    """The mode, with each coordinate that is at a bound near enough for a gradient to move it."""
    _, problem, minimum = origin
    x = minimum.x
    for inward in np.diag(-np.sign(x))[minimum.at_bound]:
        for _ in range(MOST_RETURNS):
            if not problem.loss(x + inward)[0] < minimum.loss + SLIGHT_LOSS:
                break
            x = x + inward
    return x


def _bound(function: Smooth, x: Array, side: int) -> float:
    """Where the function levels off on this side; infinite if it does not."""
    start, slope = function(x)
    with np.errstate(all="ignore"):
        far, further = (function(x + side * n * FAR * slope / abs(slope).max())[0] for n in (1, 2))
    is_level = abs(further - far) < LEVELLED * side * (far - start)
    return far if is_level else side * np.inf
