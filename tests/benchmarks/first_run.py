"""Whole processes, with an empty compiler cache and then with a full one."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks.common import header, row, timed

LOAD = """
import fa_pymc as fa, sys
k = int(sys.argv[1])
x = fa.datasets.holzinger_swineford().iloc[k:, : 3 * k]
"""
OURS = LOAD + "fa.sample(x, k, progressbar=False)"
PLAIN = f"""{LOAD}
import pymc as pm, pytensor.tensor as pt
with pm.Model():
    L, psi = pm.Normal("L", shape=(3 * k, k)), pm.Gamma("psi", 2, 2, shape=3 * k)
    pm.MvNormal("y", 0, L @ L.T + pt.diag(psi), observed=(x - x.mean()) / x.std())
    pm.sample(chains=4, progressbar=False, random_seed=0)
"""
DEMO = [Path(sys.executable).with_name("fa-pymc"), "demo"]

header("Process", "cold", "warm", "warm, with new data and k")
for name, commands in {
    "`sample`": [[sys.executable, "-c", OURS, k] for k in "332"],
    "`pm.MvNormal` under `pm.sample`": [[sys.executable, "-c", PLAIN, k] for k in "332"],
    "`fa-pymc demo`": [DEMO, DEMO],
}.items():
    with TemporaryDirectory() as cache:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        environment = os.environ | caches
        run = partial(subprocess.run, check=True, capture_output=True, env=environment)
        row(name, *[*(f"{timed(partial(run, c))[0]:.0f} s" for c in commands), ""][:3])
