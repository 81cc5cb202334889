"""Sparse loadings under a regularised horseshoe prior, which finds a simple structure by itself.

The prior is changed by a rotation, so `Loadings` does not apply, and the draws may be aligned only
by their signs and order.
"""

import numpy as np
import pymc as pm

import fa_pymc as fa

truth = np.repeat(np.eye(2), 4, axis=0) * [0.8, 0.6]
rows = fa.Parameters(truth, 1 - np.sum(truth**2, axis=1)).simulate(500)

with pm.Model(coords={"indicator": range(8), "factor": ["F1", "F2"]}):
    dims = ("indicator", "factor")
    spread = 0.05 * pm.HalfCauchy("local", 1, dims=dims)
    scale = spread / pm.math.sqrt(1 + spread**2)  # no wider than Normal(0, 1)
    L = pm.Deterministic("L", scale * pm.Normal("z", dims=dims), dims=dims)
    psi = pm.Gamma("psi", 2, 2, dims="indicator")
    fa.FactorNormal("y", 0, L, psi, observed=rows)
    tree = pm.sample(
        400,
        tune=400,
        target_accept=0.95,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )

aligned = fa.align(tree, "L", symmetry="permutations")
loadings = aligned.posterior["L"].mean(("chain", "draw")).to_pandas()
print(loadings.round(2))
print(fa.diagnose(fa.adopt(tree, rows, loadings="L", uniquenesses="psi", symmetry="permutations")))
assert np.abs(loadings - truth).max(axis=None) < 0.15
