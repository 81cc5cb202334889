"""Least effective draws per second on one core, with compiling left out.

With the argument `peer`, only the table against the Potential, over three seeds in place of five.
"""

import sys
from functools import partial

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

import fa_pymc as fa
from tests.benchmarks.common import header, row, simulated, timed
from tests.benchmarks.confirmatory import FIVE
from tests.helpers import BFI, HS, QUIET, THREE, invariants

rows = BFI.dropna()
Z = ((rows - rows.mean()) / rows.std(ddof=0)).to_numpy()
(n, p), k = Z.shape, 5


def least_ess(loadings, uniquenesses):
    return az.ess(invariants(loadings, uniquenesses), chain_axis=0, draw_axis=1).min()


def ours(data, model, seed=0):
    seconds, tree = timed(partial(fa.sample, data, model, cores=1, random_seed=seed, **QUIET))
    some = tree.posterior.isel(indicator=slice(50))
    return (
        seconds,
        least_ess(some["loadings"], some["uniquenesses"]),
        int(tree.sample_stats["n_steps"].sum()),
    )


def potential():
    with pm.Model() as model:
        L, psi = pm.Normal("L", 0, 1, shape=(p, k)), pm.Gamma("psi", 2, 2, shape=p)
        weighted = L / psi[:, None]
        root = pt.linalg.cholesky(pt.eye(k) + L.T @ weighted)
        half = pt.linalg.solve_triangular(root, weighted.T, lower=True)
        trace = pt.sum(1 / psi) - pt.sum(half @ (Z.T @ Z / n) * half)
        pm.Potential("y", -n / 2 * (pt.log(psi).sum() + 2 * pt.log(pt.diag(root)).sum() + trace))
    compiled = nutpie.compile_pymc_model(model)
    options = {"chains": 4, "tune": 300, "cores": 1, "progress_bar": False}

    def run(seed):
        seconds, tree = timed(partial(nutpie.sample, compiled, seed=seed, **options))
        ess = least_ess(tree.posterior["L"], tree.posterior["psi"])
        return seconds, ess, int(tree.sample_stats["n_steps"].sum())

    return run


def fastest(data, model):
    return min(ours(data, model) for _ in range(3))


ours(rows, k)
run_potential = potential()
# By turns, so that a slow spell of the machine falls on both.
seeds = range(3 if "peer" in sys.argv else 5)
base, peer = np.median([(ours(rows, k, seed), run_potential(seed)) for seed in seeds], axis=0)
header("Sampler", "seconds", "least ESS", "per second", "gradients per effective draw", "ratio")
for name, (seconds, ess, steps) in {"`sample`": base, "The Potential": peer}.items():
    cost, ratio = f"{steps / ess:.0f}", base[1] / base[0] * seconds / ess
    row(name, f"{seconds:.2f}", f"{ess:,.0f}", f"{ess / seconds:,.0f}", cost, f"{ratio:,.0f}×")
if "peer" in sys.argv:
    sys.exit()

header("Data", "exploratory", "confirmatory", "ratio")
for name, data, models in [
    ("Holzinger–Swineford", HS, (3, THREE)),
    ("bfi, all rows", BFI, (5, FIVE)),
]:
    free, constrained = (fastest(data, model)[0] for model in models)
    row(name, f"{free:.2f} s", f"{constrained:.2f} s", f"{constrained / free:.1f}")

header("Simulated n × p, k (from moments)", "seconds", "least ESS", "µs per gradient kept")
for size in [(2000, 25, 5), (2_000_000, 25, 5), (2000, 200, 10)]:
    seconds, ess, steps = ours(fa.Moments.from_data(simulated(*size)), size[2])
    row(
        "{:,} × {}, {}".format(*size),
        f"{seconds:.1f}",
        f"{ess:,.0f}",
        f"{1e6 * seconds / steps:.0f}",
    )
