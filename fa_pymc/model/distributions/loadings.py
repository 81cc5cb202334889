"""A matrix of normal loadings in the sampler's coordinates, as a variable of a PyMC model."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.exploratory.quasi_newton import climb, starting_point
from fa_pymc.exploratory.search import usual_start
from fa_pymc.gaussian.likelihood import log_density
from fa_pymc.model.distributions.rotation_free import RotationFree
from fa_pymc.model.distributions.started import StartedRV
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.priors import DEFAULT_PRIORS

ROUGHLY = 1e-3  # the score at which a point is near enough to the mode to centre coordinates on


def rotation_free_loadings(
    name: str, problem: Problem, units: Array, scale: Any, dims: Any
) -> Tensor:
    """Λ (p, k) ~ Normal(0, `scale`), or flat if that is None, in the current model.

    `problem` only chooses the coordinates, for loadings that are `units` times its own.
    """
    shape = problem.data.n_variables, problem.n_factors
    if scale is None:
        distribution = pm.Flat.dist(shape=shape)
    else:
        distribution = pm.Normal.dist(0, _as_scale(scale, *shape), shape=shape)
    model = pm.modelcontext(None)
    _check_dims(model, dims, shape)
    if problem.n_factors == 0:
        return model.register_rv(distribution, name, dims=dims)

    problem = replace(problem, priors=DEFAULT_PRIORS.for_mode())
    start = starting_point(problem, usual_start(problem).clip(0.05))
    with one_blas_thread():
        mode = climb(problem, partial(log_density, problem), start, ROUGHLY).point
    transform = RotationFree.about(problem, mode, units)
    variable = StartedRV.rv_op(distribution, transform.start)
    return model.register_rv(variable, name, dims=dims, default_transform=transform)


def _as_scale(scale: Any, p: int, k: int) -> Tensor:
    """The scale in a shape that broadcasts to (p, k). A vector of length p is by variable."""
    tensor = pt.as_tensor(scale)
    shape = tuple(tensor.shape.eval(mode="FAST_COMPILE").tolist()) if tensor.ndim else ()
    if shape == (p,) and p != k:
        tensor, shape = tensor[:, None], (p, 1)
    is_ambiguous = shape == (p,) and p > 1  # there are as many factors as variables
    if is_ambiguous or shape not in [(), (1,), (k,), (1, 1), (p, 1), (1, k), (p, k)]:
        raise ValueError(
            f"scale must be one value, or have the shape ({p}, 1) for one to each variable, "
            f"(1, {k}) for one to each factor, or ({p}, {k}); got shape {shape}."
        )
    if hasattr(tensor, "data") and not (np.isfinite(tensor.data) & (tensor.data > 0)).all():
        raise ValueError(f"scale must be positive; got {scale!r}.")
    return pt.specify_shape(tensor, shape)


def _check_dims(model: Any, dims: Any, shape: tuple[int, int]) -> None:
    """Dims that the model lacks are added, as PyMC's distributions add them."""
    if dims is None:
        return
    if isinstance(dims, str) or len(dims) != 2:
        raise ValueError(f"dims must name the variables, then the factors; got {dims!r}.")
    for dim, size in zip(dims, shape):
        if dim is None:
            continue
        if dim not in model.dim_lengths:
            model.add_coord(dim, length=size)
        elif (length := int(model.dim_lengths[dim].eval(mode="FAST_COMPILE"))) != size:
            raise ValueError(
                f"The loadings have shape {shape}, from data and n_factors, but the dim {dim!r} "
                f"has length {length}. Give dims in the order (variables, factors)."
            )
