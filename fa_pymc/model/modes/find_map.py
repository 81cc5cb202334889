"""`find_map`: the modes of any PyMC model."""

from collections import Counter
from itertools import cycle, islice
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_fn

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.model.modes.describe import describe_modes
from fa_pymc.model.modes.flat_model import FlatModel, with_plain_loadings
from fa_pymc.model.modes.local_minimum import Landscape, Minimum, NoMinimum, find_minimum
from fa_pymc.model.modes.mode import Mode

JITTERS = (0.5, 1, 2)  # how far starts may lie from the initial point, by turns
MOST_HALVINGS = 12  # of a jitter that lands where the density is not finite


def find_map(
    model: Any = None,
    *,
    n_starts: int = 8,
    max_iterations: int = 10_000,
    initvals: dict[str, Any] | None = None,
    random_seed: int | np.random.Generator | None = 0,
    compile_kwargs: dict[str, Any] | None = None,
) -> Mode:
    """The highest mode found of any PyMC model with continuous variables.

    The model is compiled once. Starts are jittered, which avoids the saddle at zero loadings, and
    each must pass a check of gradient and curvature.

    Parameters
    ----------
    model : pm.Model, optional
        By default, the one in context.
    max_iterations : int
        For each start.
    initvals : dict, optional
        The values that starts are jittered about.
    compile_kwargs : dict, optional
        `{"mode": "FAST_COMPILE"}` skips the compiler, which suits small models.

    Raises
    ------
    RuntimeError
        If no start reaches a mode, with the reasons.
    """
    model, rng = pm.modelcontext(model), np.random.default_rng(random_seed)
    n_starts = as_integer(n_starts, "n_starts", 1)
    max_iterations = as_integer(max_iterations, "max_iterations", 1)
    if model.discrete_value_vars or not model.value_vars:
        raise ValueError(
            "find_map needs free variables that are all continuous; marginalise or fix any "
            f"discrete ones: {display.listing(v.name for v in model.discrete_value_vars)}."
        )
    model, loadings = with_plain_loadings(model)
    given = {getattr(variable, "name", variable) for variable in initvals or {}}
    to_rotate = [name for name in loadings if name not in given]
    initial = make_initial_point_fn(model=model, overrides=initvals)(int(rng.integers(2**30)))
    flat = FlatModel(model, initial)
    limits.require(flat.center.size, limits.DENSE_PARAMETERS, "parameters", "Use pm.find_MAP.")
    landscape = flat.landscape(compile_kwargs or {})

    reached: Counter[Minimum] = Counter()
    failures: Counter[str] = Counter()
    with one_blas_thread(), np.errstate(all="ignore"):
        for i, jitter in enumerate(islice(cycle(JITTERS), n_starts)):
            center = flat.rotated_center(to_rotate, reflect=i % 2 == 1, rng=rng)
            start = _jittered(landscape, center, jitter, rng)
            try:
                reached[find_minimum(landscape, start, max_iterations, list(reached))] += 1
            except NoMinimum as reason:
                failures[str(reason)] += 1
        if not reached:
            raise RuntimeError(f"No start converged to a mode: {'; '.join(failures)}.")
        return describe_modes(flat, reached, dict(failures))


def _jittered(
    landscape: Landscape, center: Array, jitter: float, rng: np.random.Generator
) -> Array:
    for halvings in range(MOST_HALVINGS):
        start = center + jitter / 2**halvings * rng.uniform(-1, 1, len(center))
        if np.isfinite(landscape.loss(start)[0]):
            break
    return start
