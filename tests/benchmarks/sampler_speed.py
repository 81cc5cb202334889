"""Least effective draws per second on bfi's complete rows, k = 5, with compiling left out."""

from functools import partial

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

import fa_pymc as fa
from tests.benchmarks.common import header, in_r, row, simulated, timed
from tests.helpers import BFI, invariants

rows = BFI.dropna()
Z = ((rows - rows.mean()) / rows.std(ddof=0)).to_numpy()
(n, p), k = Z.shape, 5


def least_ess(loadings, uniquenesses):
    return az.ess(invariants(loadings, uniquenesses), chain_axis=0, draw_axis=1).min()


def ours(data, k):
    seconds, tree = timed(partial(fa.sample, data, k, progressbar=False))
    some = tree.posterior.isel(indicator=slice(50))
    return (
        seconds,
        least_ess(some["loadings"], some["uniquenesses"]),
        int(tree.sample_stats["n_steps"].sum()),
    )


def free_loadings(dense, **options):
    with pm.Model() as model:
        L, psi = pm.Normal("L", 0, 1, shape=(p, k)), pm.Gamma("psi", 2, 2, shape=p)
        if dense:
            pm.MvNormal("y", np.zeros(p), L @ L.T + pt.diag(psi), observed=Z)
        else:
            weighted = L / psi[:, None]
            root = pt.linalg.cholesky(pt.eye(k) + L.T @ weighted)
            half = pt.linalg.solve_triangular(root, weighted.T, lower=True)
            trace = pt.sum(1 / psi) - pt.sum(half @ (Z.T @ Z / n) * half)
            pm.Potential(
                "y", -n / 2 * (pt.log(psi).sum() + 2 * pt.log(pt.diag(root)).sum() + trace)
            )
    compiled = nutpie.compile_pymc_model(model)
    seconds, tree = timed(partial(nutpie.sample, compiled, seed=0, progress_bar=False, **options))
    return (
        seconds,
        least_ess(tree.posterior["L"], tree.posterior["psi"]),
        int(tree.sample_stats["n_steps"].sum()),
    )


def gibbs():
    peer = in_r("mcmc", Z, k)
    draws = np.array(peer["draws"])[None]
    return peer["seconds"], least_ess(draws[..., :-p].reshape(1, -1, p, k), draws[..., -p:]), None


ours(rows, k)
base = min(ours(rows, k) for _ in range(3))
header("Sampler", "seconds", "least ESS", "per second", "gradients per effective draw", "ratio")
for name, run in {
    "`sample`, 4 × 1,000": lambda: base,
    "Free loadings in a Potential, 4 × 1,000": partial(free_loadings, False, chains=4, tune=300),
    "`pm.MvNormal`, 2 × 100": partial(free_loadings, True, chains=2, tune=100, draws=100),
    "`MCMCfactanal`, 1 × 10,000": gibbs,
}.items():
    seconds, ess, steps = run()
    cost, ratio = f"{steps / ess:.0f}" if steps else "", base[1] / base[0] * seconds / ess
    row(name, f"{seconds:.1f}", f"{ess:,.0f}", f"{ess / seconds:,.1f}", cost, f"{ratio:,.0f}×")

header("Simulated n × p, k (from moments)", "seconds", "least ESS", "µs per gradient kept")
for size in [(2000, 25, 5), (2_000_000, 25, 5), (2000, 200, 10)]:
    seconds, ess, steps = ours(fa.Moments.from_data(simulated(*size)), size[2])
    row(
        "{:,} × {}, {}".format(*size),
        f"{seconds:.1f}",
        f"{ess:,.0f}",
        f"{1e6 * seconds / steps:.0f}",
    )
