"""The posterior in a chart, as one compiled function that serves every data set and size."""

from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import get_mode

from fa_pymc.core.problem import Problem
from fa_pymc.core.sampling.coordinates import Chart, unfold
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.graph.likelihood import total_log_likelihood
from fa_pymc.spec.priors import MEAN_SCALE, SharedScaleNormal

_VECTORS = {"u_center", "u_scale", "knee", "mean_weights", "missingness", "counts", "prior"}
_INTEGERS = {"slot", "missingness"}


def arguments(problem: Problem, chart: Chart) -> list[Array]:
    """What the compiled function takes after z."""
    priors = problem.priors
    assert priors is not None
    learned = priors.loading_scale is None
    prior = [
        0.0 if priors.loading_scale is None else priors.loading_scale**-2 / 2,
        learned * (SharedScaleNormal.shape + problem.free.sum() / 2),
        priors.uniqueness_shape,
        priors.uniqueness_rate,
    ]
    return [np.ascontiguousarray(a) for a in (*chart, *problem.data.stack, np.array(prior))]


@cache
def compiled() -> Any:
    """(z, *arguments) → (log density up to a constant, gradient), as a PyTensor function.

    No size or value is a constant of the graph, so Numba's cache holds it across processes.
    """
    inputs = [
        pt.tensor(
            name,
            shape=(None,) if name in _VECTORS else (None, 1 if name == "spread" else None),
            dtype="int64" if name in _INTEGERS else "float64",
        )
        for name in (*Chart._fields, *Stack._fields, "prior")
    ]
    chart, stack, prior = Chart(*inputs[:-6]), inputs[-6:-1], inputs[-1]
    with pm.Model(model=None) as model:
        z = pm.Flat("z", shape=pt.lscalar("size"))
        (loadings, uniquenesses, mean), block, u = unfold(chart, z, pt.softplus)
        squares = pt.sum(loadings**2)
        likelihood = total_log_likelihood(stack, mean, loadings, uniquenesses, first_order=True)
        gamma = (prior[2] - 1) * pt.log(uniquenesses) - prior[3] * uniquenesses
        pm.Potential("likelihood", likelihood)
        # Normal loadings, or with their scale integrated out a multivariate t: one weight is 0.
        pm.Potential(
            "loadings",
            -prior[0] * squares - prior[1] * pt.log1p(squares / SharedScaleNormal.rate / 2),
        )
        pm.Potential("uniquenesses", pt.sum(gamma - pt.softplus(-u)))
        pm.Potential("mean", -pt.sum((mean / MEAN_SCALE) ** 2) / 2)
        pm.Potential("orbit", log_orbit_volume(chart.powers, block))
    logp, value = model.logp(model.potentials), model.rvs_to_values[z]
    # The shapes agree by construction, and checking them is a third of the graph.
    mode = get_mode("NUMBA").including("local_remove_all_assert")
    return pm.compile([value, *inputs], [logp, pt.grad(logp, value)], mode=mode)


def log_orbit_volume(powers: Any, block: Any) -> Any:
    """log ∏ |Tᵢᵢ|^(k−i): the Jacobian of leaving the rotation out."""
    return pt.sum(powers * pt.log(pt.switch(powers > 0, block**2, 1.0))) / 2
