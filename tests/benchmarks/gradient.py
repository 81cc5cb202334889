"""One log density and gradient at n = 1,000 and k = 5: FactorNormal beside pm.MvNormal."""

from functools import partial

import pymc as pm
import pytensor.tensor as pt

import fa_pymc as fa
from tests.benchmarks.common import header, row, simulated, timed


def seconds(p, dense):
    rows = simulated(1000, p, 5)
    with pm.Model() as model:
        mean, L = pm.Normal("mean", shape=p), pm.Normal("L", shape=(p, 5), initval="prior")
        psi = pm.Gamma("psi", 2, 2, shape=p)
        if dense:
            pm.MvNormal("y", mean, L @ L.T + pt.diag(psi), observed=pm.Data("rows", rows))
        else:
            fa.FactorNormal("y", mean, L, psi, observed=pm.Data("rows", rows))
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    point = pm.blocking.DictToArrayBijection.map(model.initial_point(0))
    return timed(partial(function, point), 50)[0]


header("p", "`FactorNormal`", "`pm.MvNormal`", "ratio")
for p in (25, 200, 1000):
    ours, theirs = seconds(p, False), seconds(p, True)
    row(f"{p:,}", f"{1e3 * ours:.2f} ms", f"{1e3 * theirs:.2f} ms", f"{theirs / ours:.0f}×")
