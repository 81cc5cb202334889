"""PyMC models of bfi's complete cases under nutpie: compiling from empty caches, and sampling.

Each model has a process of its own. Times are CPU seconds. Arguments choose among `TITLES`,
and the ratios of compiling are to the first.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from tempfile import TemporaryDirectory

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.helpers import BFI

ROWS = BFI.dropna()
FIVE = "\n".join(f"{f} =~ " + " + ".join(f"{f}{i}" for i in range(1, 6)) for f in "ACENO")
BUILT = {
    "confirmatory": fa.FactorModel(FIVE, ordinal=False),
    "exploratory": fa.FactorModel(5, ordinal=False),
}
TITLES = {
    "plain": "Five correlated factors by `pm.MvNormal`",
    "own": "The same by `FactorNormal`",
    "confirmatory": "The same by `build_model`",
    "exploratory": "Five exploratory factors by `build_model`",
}
N_SEEDS = 3


def by_hand(is_plain):
    rows = ((ROWS - ROWS.mean()) / ROWS.std()).to_numpy()
    with pm.Model() as model:
        loadings = pm.Normal("loadings", shape=25)[:, None] * np.eye(5).repeat(5, axis=0)
        loadings @= pm.LKJCorr("root", n=5, eta=2)
        mean, psi = pm.Normal("mean", shape=25), pm.Gamma("psi", 2, 2, shape=25)
        if is_plain:
            pm.MvNormal("y", mean, loadings @ loadings.T + pt.diag(psi), observed=rows)
        else:
            fa.FactorNormal("y", mean, loadings, psi, observed=rows)
    return model


def cpu_timed(function):
    began, result = time.process_time(), function()
    return time.process_time() - began, result


def per_second(draw):
    """The least effective draws of μ, ψ and the communalities per second: a median over seeds."""
    rates = []
    for seed in range(N_SEEDS):
        seconds, tree = cpu_timed(partial(draw, seed))
        draws = tree.posterior
        parts = [draws["mean"], draws["uniquenesses"], (draws["loadings"] ** 2).sum("factor")]
        rates.append(az.ess(np.dstack(parts), chain_axis=0, draw_axis=1).min() / seconds)
    return float(np.median(rates))


def measure(name):
    model = fa.build_model(ROWS, BUILT[name]) if name in BUILT else by_hand(name == "plain")
    seconds, compiled = cpu_timed(partial(nutpie.compile_pymc_model, model))
    draw = partial(nutpie.sample, compiled, chains=4, cores=1, progress_bar=False)
    return seconds, per_second(lambda seed: draw(seed=seed)) if name in BUILT else None


def in_new_process(name):
    with TemporaryDirectory() as cache:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-m", __spec__.name, "--measure", name]
        done = subprocess.run(command, check=True, capture_output=True, env=os.environ | caches)
    return json.loads(done.stdout)


def rate_of_sample(name):
    draw = partial(fa.sample, ROWS, BUILT[name], cores=1, progressbar=False)
    return per_second(lambda seed: draw(random_seed=seed))


if __name__ == "__main__" and sys.argv[1:2] == ["--measure"]:
    print(json.dumps(measure(sys.argv[2])))
elif __name__ == "__main__":
    header("Model", "compiling", "ratio", "least ESS per second", "`sample`'s", "ratio")
    first = None
    for name in sys.argv[1:] or ["plain", *BUILT]:
        seconds, rate = in_new_process(name)
        first, rates = first or seconds, ["", "", ""]
        if rate is not None:
            best = rate_of_sample(name)
            rates = [f"{rate:,.0f}", f"{best:,.0f}", f"{best / rate:.1f}×"]
        row(TITLES[name], f"{seconds:.0f} s", f"{seconds / first:.2f}", *rates)
