"""`Loadings` beside `pm.Normal` loadings, under nutpie: bfi with covariates in the mean.

The figure is the least effective draws of ΛΛᵀ, ψ and the coefficients, per second of sampling.
An argument sets the draws of each chain, and the tuning steps.
"""

import sys
from functools import partial

import arviz as az
import numpy as np
import nutpie
import pymc as pm

import fa_pymc as fa
from tests.benchmarks.common import header, row, timed
from tests.helpers import BFI, invariants

N_DRAWS = int(sys.argv[1]) if sys.argv[1:] else 300
complete = BFI.dropna()
rows, rng = (complete - complete.mean()) / complete.std(), np.random.default_rng(0)
# The bundled table has only the items, so the two covariates are simulated.
covariates = np.column_stack([np.ones(len(rows)), rng.normal(size=(len(rows), 2))])


def run(loadings):
    with pm.Model() as model:
        effects = pm.Normal("effects", shape=(3, 25))
        psi = pm.Gamma("psi", 2, 2, shape=25)
        fa.FactorNormal("y", covariates @ effects, loadings(), psi, observed=rows)
    compiled = nutpie.compile_pymc_model(model)
    options = {"draws": N_DRAWS, "tune": N_DRAWS, "chains": 2, "seed": 0, "progress_bar": False}
    seconds, tree = timed(partial(nutpie.sample, compiled, **options))
    effects = tree.posterior["effects"].to_numpy().reshape(2, N_DRAWS, -1)
    draws = np.dstack([invariants(tree.posterior["L"], tree.posterior["psi"]), effects])
    ess = az.ess(draws, chain_axis=0, draw_axis=1).min()
    return seconds, ess, int(tree.sample_stats["n_steps"].sum())


header("Loadings", "seconds", "least ESS", "gradients per effective draw", "per second", "ratio")
plain = run(lambda: pm.Normal("L", shape=(25, 5)))
ours = run(lambda: fa.Loadings("L", rows, 5))
for name, (seconds, ess, steps) in {"`pm.Normal`": plain, "`fa.Loadings`": ours}.items():
    ratio = ess / seconds / (plain[1] / plain[0])
    row(
        name,
        f"{seconds:.1f}",
        f"{ess:,.0f}",
        f"{steps / ess:.0f}",
        f"{ess / seconds:.1f}",
        f"{ratio:.1f}×",
    )
