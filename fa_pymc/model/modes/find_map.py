"""`find_map`: the modes of any PyMC model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.initial_point import make_initial_point_fn
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from pymc.util import is_transformed_name
from threadpoolctl import threadpool_limits

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.model.modes.local_minimum import Minimum, descend


@dataclass(frozen=True, eq=False, repr=False)
class Mode(display.Printable):
    """A point where the gradient vanishes and no direction leads up.

    Attributes
    ----------
    point : dict
        Free and deterministic variables by name; `mode["x"]` is `mode.point["x"]`.
    logp : float
        Without transform Jacobians, as in `pm.find_MAP`.
    n_starts : int
        How many starts ended here; on a flat mode, at this height.
    flat_directions : tuple of dict
        A basis of the directions without curvature. Each maps the free variables that it moves
        to their change, on the unconstrained scale.
    at_bound : tuple of str
        The variables with an entry at a bound of its prior.
    others : tuple of Mode
        The other modes met, best first.
    failures : dict
        Why starts ended at no mode, and how many did.
    """

    point: dict[str, Array]
    logp: float
    n_starts: int
    flat_directions: tuple[dict[str, Array], ...]
    at_bound: tuple[str, ...]
    others: tuple["Mode", ...]
    failures: dict[str, int]

    @property
    def flat_variables(self) -> list[str]:
        """The free variables that some flat direction moves."""
        return list(dict.fromkeys(name for moved in self.flat_directions for name in moved))

    def __getitem__(self, name: str) -> Array:
        return self.point[name]

    def __str__(self) -> str:
        modes = [
            (mode.logp, mode.n_starts, len(mode.flat_directions)) for mode in (self, *self.others)
        ]
        lines = [f"{display.count(n, 'start')} failed: {why}." for why, n in self.failures.items()]
        if self.flat_directions:
            lines.append(f"The best mode is flat along {display.listing(self.flat_variables)}.")
        if self.at_bound:
            lines.append(f"At a bound: {display.listing(self.at_bound)}.")
        table = display.table(pd.DataFrame(modes, columns=["logp", "starts", "flat directions"]))
        return f"Modes, best first:\n{table}\n{display.paragraphs(lines)}".rstrip()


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
    budget = as_integer(max_iterations, "max_iterations", 1)
    if model.discrete_value_vars or not model.value_vars:
        raise ValueError(
            "find_map needs free variables that are all continuous; marginalise or fix any "
            f"discrete ones: {display.listing(v.name for v in model.discrete_value_vars)}."
        )
    initial = make_initial_point_fn(model=model, overrides=initvals)(int(rng.integers(2**30)))
    center = DictToArrayBijection.map({v.name: initial[v.name] for v in model.value_vars})
    limits.require(center.data.size, limits.DENSE_PARAMETERS, "parameters", "Use pm.find_MAP.")
    [logp], flat = join_nonshared_inputs(initial, [model.logp(jacobian=False)], model.value_vars)
    cost = rewrite_pregrad(-logp)
    function = pm.compile([flat], [cost, pt.grad(cost, flat)], **compile_kwargs or {})

    def loss(x: Array) -> tuple[float, Array]:
        value, gradient = function(x.astype(flat.dtype))
        return float(value), np.array(gradient, dtype=float)

    sizes = [initial[value.name].size for value in model.value_vars]
    transformed = [
        model.rvs_to_transforms[model.values_to_rvs[v]] is not None for v in model.value_vars
    ]
    names = {value.name: model.values_to_rvs[value].name for value in model.value_vars}
    labels = np.repeat(list(names.values()), sizes)
    ends: list[Minimum | str] = []
    with threadpool_limits(1), np.errstate(all="ignore"):
        for i in range(as_integer(n_starts, "n_starts", 1)):
            for shrink in 0.5 ** np.arange(12):  # until the density is finite
                x = center.data + shrink * (0.5, 1, 2)[i % 3] * rng.uniform(-1, 1, center.data.size)
                if np.isfinite(loss(x)[0]):
                    break
            known = [end for end in ends if isinstance(end, Minimum)]
            ends.append(descend(loss, x, labels, np.repeat(transformed, sizes), budget, known))
    failures = dict(Counter(end for end in ends if isinstance(end, str)))
    minima = Counter(end for end in ends if isinstance(end, Minimum))
    if not minima:
        raise RuntimeError(f"No start converged to a mode: {'; '.join(failures)}.")

    outputs = [v for v in model.unobserved_value_vars if not is_transformed_name(v.name)]
    report = model.compile_fn(
        outputs, inputs=model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
    )

    def unravel(vector: Array) -> dict[str, Array]:
        return DictToArrayBijection.rmap(RaveledVars(vector, center.point_map_info))

    def describe(minimum: Minimum, others: tuple[Mode, ...] = ()) -> Mode:
        directions = tuple(
            {
                names[n]: part
                for n, part in unravel(move).items()
                if np.abs(unravel(weight)[n]).max(initial=0) > 1e-3
            }
            for move, weight in zip(minimum.flat.T, minimum.weights.T)
        )
        at_bound = tuple(
            names[n] for n, part in unravel(1.0 * minimum.at_bound).items() if part.any()
        )
        point = {v.name: np.array(value) for v, value in zip(outputs, report(unravel(minimum.x)))}
        return Mode(point, -minimum.loss, minima[minimum], directions, at_bound, others, failures)

    best, *rest = sorted(minima, key=lambda minimum: minimum.loss)
    return describe(best, tuple(map(describe, rest)))
