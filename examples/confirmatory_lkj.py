"""A confirmatory model written in PyMC: fixed zeros, and an LKJ prior on the factors' correlations.

`fa.sample` fits this model from its text. Writing it out is the start for one that no text gives.
"""

import numpy as np
import pymc as pm

import fa_pymc as fa

data = fa.datasets.holzinger_swineford()
tests = (data - data.mean()) / data.std()
factors = ["visual", "verbal", "speed"]
pattern = np.repeat(np.eye(3), 3, axis=0)  # three tests for each factor

with pm.Model(coords={"test": tests.columns, "factor": factors, "factor_bis": factors}):
    free = pm.Normal("free", 0, 1, dims="test")
    L = pm.Deterministic("L", free[:, None] * pattern, dims=("test", "factor"))
    root = pm.LKJCorr("root", n=3, eta=2, initval=np.eye(3))  # the Cholesky factor of Φ
    Phi = pm.Deterministic("Phi", root @ root.T, dims=("factor", "factor_bis"))
    psi = pm.Gamma("psi", 2, 2, dims="test")
    fa.FactorNormal("y", 0, L, psi, factor_covariance=Phi, observed=tests)
    # Each chain picks its own signs for the factors, so PyMC's R-hat would mislead.
    tree = pm.sample(
        500, tune=500, random_seed=0, progressbar=False, compute_convergence_checks=False
    )

posterior = fa.adopt(tree, tests, loadings="L", uniquenesses="psi", factor_correlation="Phi")
correlation = posterior.posterior["factor_correlation"].mean(("chain", "draw")).to_pandas()
print(correlation.round(2), fa.diagnose(posterior), fa.identify(posterior), sep="\n\n")
print(fa.predictive_checks(posterior, draws=100))
assert abs(correlation.loc["visual", "verbal"] - 0.459) < 0.05  # the maximum-likelihood value
