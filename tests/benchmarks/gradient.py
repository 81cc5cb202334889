"""One log density and gradient at n = 1,000: FactorNormal beside pm.MvNormal."""

from functools import partial

import pymc as pm
import pytensor.tensor as pt

import fa_pymc as fa
from tests.benchmarks.common import header, row, simulated, timed


def seconds(p, dense, can_change):
    k = min(p // 3, 5)
    rows = simulated(1000, p, k)
    with pm.Model() as model:
        mean, L = pm.Normal("mean", shape=p), pm.Normal("L", shape=(p, k), initval="prior")
        psi = pm.Gamma("psi", 2, 2, shape=p)
        observed = pm.Data("rows", rows) if can_change else rows
        if dense:
            pm.MvNormal("y", mean, L @ L.T + pt.diag(psi), observed=observed)
        else:
            fa.FactorNormal("y", mean, L, psi, observed=observed)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    point = pm.blocking.DictToArrayBijection.map(model.initial_point(0))
    return timed(partial(function, point), 50)[0]


header("p", "rows", "`FactorNormal`", "`pm.MvNormal`", "ratio")
for p, can_change in [(6, True), (6, False), (25, True), (200, True), (1000, True)]:
    ours, theirs = seconds(p, False, can_change), seconds(p, True, can_change)
    kind = "`pm.Data`" if can_change else "fixed"
    row(f"{p:,}", kind, f"{1e3 * ours:.3f} ms", f"{1e3 * theirs:.3f} ms", f"{theirs / ours:.1f}×")
