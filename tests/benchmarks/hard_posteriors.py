"""CPU time and effective draws, on posteriors that are harder than a complete normal table's.

    python -m tests.benchmarks.hard_posteriors FOLDER [bfi] [ridges] [groups] [sizes]

FOLDER holds another version of the package, which `bfi` and `sizes` run on the same rows.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.common import header, row

# A short run of each kind comes first, so that neither imports nor compiling are counted.
PROGRAM = """
import json, sys, time, warnings
import arviz as az, numpy as np, pandas as pd
import fa_pymc as fa
warnings.simplefilter("ignore")
quiet = dict(cores=1, progressbar=False)
bfi, tests = fa.datasets.bfi().iloc[:, :25], fa.datasets.holzinger_swineford()
three = "v =~ x1 + x2 + x3; t =~ x4 + x5 + x6; s =~ x7 + x8 + x9; "
rng = np.random.default_rng(1)
noise = rng.normal(size=(200, 8))
large = fa.Parameters(rng.normal(0, 0.6, (300, 5)), rng.uniform(0.3, 1.5, 300)).simulate(1000)

def in_groups(n_groups, equal):
    truth = fa.Parameters(0.7 * np.kron(np.eye(3), np.ones((3, 1))), np.full(9, 0.51))
    rows = pd.DataFrame(np.asarray(truth.simulate(300 * n_groups)), columns=tests.columns)
    model = fa.FactorModel(three, group="g", equal=equal)
    return fa.sample(rows.assign(g=np.arange(len(rows)) % n_groups), model, **quiet)

first, calls = json.loads(sys.argv[1])
for model in first:
    fa.sample(tests, eval(model), draws=20, tune=20, **quiet)
for call in calls:
    began = time.process_time()
    result = eval(call)
    seconds, ess = time.process_time() - began, 1
    if not isinstance(result, pd.DataFrame):
        ess = az.ess(result, var_names=["communalities", "uniquenesses"])
        ess = min(float(own.min()) for own in ess.dataset.values())
    print(json.dumps([seconds, ess]))
"""
STUDENT = "fa.FactorModel(5, family='student')"
COMPARED = {
    "bfi": {
        "`sample`, complete cases": "fa.sample(bfi.dropna(), 5, **quiet)",
        "`sample`, with missing values": "fa.sample(bfi, 5, **quiet)",
        "`sample`, Student t": f"fa.sample(bfi, {STUDENT}, **quiet)",
        "`compare`, k = 4 to 6": "fa.compare(bfi, [4, 5, 6], **quiet)",
    },
    "sizes": {
        "`sample`, 1,000 × 300, k = 5": "fa.sample(large, 5, **quiet)",
        "`sample`, k = 2, on 200 × 8 of noise": "fa.sample(noise, 2, **quiet)",
    },
}
RIDGES = {
    "None": "three",
    "A free factor mean": "three + 'v ~ NA*1'",
    "A factor with no scale": "three.replace('x1', 'NA*x1')",
    "An uncorrelated factor with two indicators": "'v =~ x1 + x2; t =~ x4 + x5 + x6; v ~~ 0*t'",
    "Three indicators and a residual covariance": "'v =~ x1 + x2 + x3; x1 ~~ x2'",
    "A second-order factor over two": "'v =~ x1 + x2 + x3; t =~ x4 + x5 + x6; g =~ v + t'",
}
EQUAL = {"Nothing": [], "Loadings and intercepts": ["loadings", "intercepts"]}
OURS, other = Path(__file__).parents[2], Path(sys.argv[1]).resolve()


def measure(folder, first, calls):
    """The seconds and least ESS of each call, in a process of their own."""
    environment = os.environ | {"PYTHONPATH": str(folder), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PROGRAM, json.dumps([first, list(calls)])]
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def cell(seconds, ess):
    return f"{seconds:.1f} s" + (f", ESS {ess:,.0f}" if ess != 1 else "")


for part in sys.argv[2:] or ["bfi", "ridges", "groups", "sizes"]:
    if part in COMPARED:
        first = ["3", STUDENT.replace("5", "2")] if part == "bfi" else ["3"]
        found = [measure(folder, first, COMPARED[part].values()) for folder in (OURS, other)]
        header("Call", "ours", "other", "ratio of effective draws per second, or of times")
        for name, ours, theirs in zip(COMPARED[part], *found):
            ratio = theirs[0] / ours[0] * ours[1] / theirs[1]
            row(name, cell(*ours), cell(*theirs), f"{ratio:.1f}×")
    elif part == "ridges":
        calls = [f"fa.sample(tests, {text}, **quiet)" for text in RIDGES.values()]
        found = measure(OURS, ["three"], calls)
        header("What is not identified", "`sample`", "time over the identified model's")
        for name, own in zip(RIDGES, found):
            row(name, cell(*own), f"{own[0] / found[0][0]:.1f}×")
    else:
        calls = [f"in_groups({size}, {equal})" for equal in EQUAL.values() for size in (3, 12)]
        found = measure(OURS, ["three"], calls)
        header("Equal over groups", "3 groups", "12 groups", "ratio of times")
        for name, few, many in zip(EQUAL, found[::2], found[1::2]):
            row(name, cell(*few), cell(*many), f"{many[0] / few[0]:.1f}×")
