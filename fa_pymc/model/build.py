"""The factor model as plain PyMC."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor

from fa_pymc.core.problem import Problem
from fa_pymc.data.arrays import Array, Names
from fa_pymc.graph.likelihood import total_log_likelihood
from fa_pymc.model.distributions.normal import FactorNormal
from fa_pymc.spec.point import Point, factor_names


def factor_model(
    problem: Problem, names: Names, rows: Array | None = None, start: Point | None = None
) -> Any:
    """A `pm.Model` with `FactorNormal` on `rows`, or without them a Potential on the moments.

    The free variables are standardised; `loadings`, `uniquenesses` and `mean` are in the data's
    units. With no priors they are flat, so that the mode is the maximum-likelihood point.
    """
    data, priors = problem.data, problem.priors
    coords = {"indicator": list(names), "factor": factor_names(problem.n_factors)}
    initial = [None] * 3 if start is None else list(start)
    of_loadings: dict[str, Any] = {"dims": ("indicator", "factor"), "initval": initial[0]}
    of_uniquenesses: dict[str, Any] = {"dims": "indicator", "initval": initial[1]}
    of_mean: dict[str, Any] = {"dims": "indicator", "initval": initial[2]}

    with pm.Model(coords=coords, model=None) as model:
        if priors is None:
            loadings = pm.Flat("loadings_std", **of_loadings)
            uniquenesses = pm.HalfFlat("uniquenesses_std", **of_uniquenesses)
            mean = pm.Flat("mean_std", **of_mean)
        else:
            loadings = priors.of_loadings.to_pymc("loadings_std", **of_loadings)
            uniquenesses = priors.of_uniquenesses.to_pymc("uniquenesses_std", **of_uniquenesses)
            mean = priors.of_means.to_pymc("mean_std", **of_mean)
        if problem.pattern is not None:
            loadings = loadings * problem.pattern

        # Large constants would defeat the compiler's cache, so data enter as shared variables.
        center = pm.Data("center", data.center, dims="indicator")
        spread = pm.Data("scale", data.scale, dims="indicator")
        in_units = (
            pm.Deterministic("mean", center + spread * mean, dims="indicator"),
            pm.Deterministic("loadings", spread[:, None] * loadings, dims=("indicator", "factor")),
            pm.Deterministic("uniquenesses", spread**2 * uniquenesses, dims="indicator"),
        )
        if rows is None:
            stack = [pytensor.shared(part, shape=part.shape) for part in data.stack]
            total = total_log_likelihood(stack, mean, loadings, uniquenesses)
            pm.Potential("likelihood", total + data.log_jacobian)
        else:
            model.add_coord("row", range(len(rows)))
            dims = ("row", "indicator")
            observed = (
                rows if np.isnan(rows).any() else pm.Data("rows", rows.astype(float), dims=dims)
            )
            FactorNormal("y", *in_units, observed=observed, dims=dims)
    return model
