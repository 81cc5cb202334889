"""Refusing loadings that were built from `Loadings` in a way that rotation changes."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph import ancestors, graph_replace
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.core.rotation.orientation import haar
from fa_pymc.data.arrays import Array
from fa_pymc.model.distributions.started import StartedRV

UNCOMPILED = "FAST_COMPILE"
SAME = 1e-8  # relative: a rotation changes an invariant by rounding alone


class PinnedLoadingsRV(StartedRV):
    """Loadings that are sampled in one orientation only."""

    name = "loadings"
    _print_name = ("Loadings", "\\operatorname{Loadings}")


def require_rotation_invariance(loadings: Tensor) -> None:
    """Raise unless ΛΛᵀ stays the same when each pinned matrix behind Λ is rotated.

    The other random variables are drawn once. They may stay as they are, or those with an axis of
    factors may rotate along, as coefficients on the factors do.
    """
    variables = [variable for variable in ancestors([loadings]) if _is_random(variable)]
    pinned = [variable for variable in variables if isinstance(variable.owner.op, PinnedLoadingsRV)]
    if not pinned or loadings in pinned:
        return
    try:
        drawn = pm.draw(variables, random_seed=0, mode=UNCOMPILED)
    except NotImplementedError:  # a flat prior has no draws, and then there is no telling
        return
    values, rng = dict(zip(variables, drawn)), np.random.default_rng(0)
    before = _evaluate(loadings, values)
    for matrix in pinned:
        k = values[matrix].shape[-1]
        rotation = haar(rng, (), k) if k > 1 else -np.eye(1)
        attached = [v for v in variables if v not in pinned and values[v].shape[-1:] == (k,)]
        for rotated in ([matrix], [matrix, *attached]):
            after = _evaluate(loadings, values | {v: values[v] @ rotation for v in rotated})
            if _have_same_covariance(before, after, rng):
                break
        else:
            raise ValueError(
                f"Rotating {matrix.name} changes this covariance, but Loadings is only for models "
                "that rotation leaves unchanged. With fixed zeros, a scale for each factor or "
                "loading, or correlated factors, use pm.Normal for the loadings."
            )


def _is_random(variable: Any) -> bool:
    is_drawn = variable.owner is not None and isinstance(variable.owner.op, MeasurableOp)
    return is_drawn and isinstance(variable, Tensor)


def _evaluate(expression: Tensor, values: dict[Tensor, Array]) -> Array:
    constants = {old: old.type.filter_variable(pt.constant(new)) for old, new in values.items()}
    return graph_replace(expression, constants, strict=False).eval(mode=UNCOMPILED)


def _have_same_covariance(first: Array, second: Array, rng: np.random.Generator) -> bool:
    """Whether ΛΛᵀv is the same for a random v, which spares forming ΛΛᵀ."""
    probe = rng.standard_normal(first.shape[-2])
    before, after = (np.matvec(loadings, probe @ loadings) for loadings in (first, second))
    return bool(np.abs(after - before).max() <= SAME * np.abs(before).max())
