"""The exploratory model as plain PyMC."""

from typing import Any

import numpy as np
import pymc as pm

from fa_pymc.data.arrays import Array, Names
from fa_pymc.model.build.likelihood import (
    degrees_of_freedom,
    observe_moments,
    observe_rows,
    units_of,
)
from fa_pymc.model.loadings import rotation_free_loadings
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.point import factor_names

BY_LOADING = ("indicator", "factor")


def exploratory_model(
    problem: Problem,
    names: Names,
    rows: Array | None = None,
    factors: Names | None = None,
    rotation_free: bool = False,
    is_student: bool = False,
) -> Any:
    """A `pm.Model` with `FactorNormal` on `rows`, or without them a Potential on the moments.

    The free variables are standardised; `loadings`, `uniquenesses` and `mean` are in the data's
    units. With no priors they are flat, so that the mode is the maximum-likelihood point.
    `rotation_free` gives the loadings the sampler's coordinates and a start off the saddle.
    """
    data, priors = problem.data, problem.priors
    coords = {"indicator": list(names), "factor": list(factors or factor_names(problem.n_factors))}
    with pm.Model(coords=coords, model=None) as model:
        loadings = _loadings(problem, rotation_free)
        if priors is None:
            uniquenesses = pm.HalfFlat("uniquenesses_std", dims="indicator")
            mean = pm.Flat("mean_std", dims="indicator")
        else:
            uniquenesses = priors.of_uniquenesses.to_pymc("uniquenesses_std", dims="indicator")
            mean = priors.of_means.to_pymc("mean_std", dims="indicator")

        center, scale = units_of(data)
        mean = pm.Deterministic("mean", center + scale * mean, dims="indicator")
        loadings = pm.Deterministic("loadings", scale[:, None] * loadings, dims=BY_LOADING)
        uniquenesses = pm.Deterministic("uniquenesses", scale**2 * uniquenesses, dims="indicator")
        if rows is None:
            observe_moments(data.stack, data, mean, loadings, uniquenesses)
        else:
            nu = degrees_of_freedom(priors is not None) if is_student else None
            observe_rows(rows, mean, loadings, uniquenesses, nu=nu)
    return model


def _loadings(problem: Problem, rotation_free: bool) -> Any:
    prior = None if problem.priors is None else problem.priors.of_loadings
    if rotation_free:
        return rotation_free_loadings(
            "loadings_std",
            problem,
            units=np.ones(problem.data.n_variables),
            scale=None if prior is None else prior.scale_to_pymc(),
            dims=BY_LOADING,
        )
    if prior is None:
        return pm.Flat("loadings_std", dims=BY_LOADING)
    return prior.to_pymc("loadings_std", dims=BY_LOADING)
