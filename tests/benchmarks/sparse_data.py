"""`fit` and `summary` with missing values or a wide pattern, on one thread.

    python -m tests.benchmarks.sparse_data [FOLDER [SECONDS]]

FOLDER holds another version of the package, to be timed on the same rows. It is stopped after
SECONDS on each table (by default 10, or six times ours), and its time is then a lower bound.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fa_pymc as fa
from tests.benchmarks.common import header, row, simulated
from tests.helpers import with_gaps

# Each timing has its own process. A small fit comes first, so that imports are not counted.
PROGRAM = """
import json, signal, sys, time
import numpy as np
import fa_pymc as fa
rows, k, limit = np.load(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
fa.fit(fa.datasets.bfi().iloc[:200, :5], 1, n_starts=1).summary()
signal.alarm(limit)
p = rows.shape[1]
pattern = np.eye(k, dtype=bool)[np.arange(p) % k] if p > len(rows) else None
runs = []
while len(runs) < 3 and sum(run[1] for run in runs) < 2:  # one short run can be out by half
    began = time.perf_counter()
    fit = fa.fit(rows, k, pattern=pattern)
    fitted = time.perf_counter()
    fit.summary()
    runs.append([fitted - began, time.perf_counter() - began, fit.log_likelihood])
print(json.dumps(min(runs, key=lambda run: run[1])))
"""


def measure(folder, path, k, limit=0):
    """Seconds for `fit`, seconds with `summary`, and ℓ; None if the limit passed."""
    environment = os.environ | {"PYTHONPATH": str(folder), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PROGRAM, path, str(k), str(limit)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode > 0:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout) if done.returncode == 0 else None


def three_forms(n, p, k):
    """A planned design: everyone has the first quarter of the items, and two of the other three."""
    rows = simulated(n, p, k)
    rows[np.arange(p) * 4 // p == 1 + np.arange(n)[:, None] % 3] = np.nan
    return rows


def tables():
    yield "28 × 12, 65% missing", with_gaps(simulated(28, 12, 1), 0.65), 1
    yield "2,000 × 40, three forms", three_forms(2000, 40, 3), 3
    for share in (0.05, 0.75):
        yield f"2,000 × 40, {share:.0%} missing", with_gaps(simulated(2000, 40, 3), share), 3
    yield "2,000 × 100, 3% missing", with_gaps(simulated(2000, 100, 5), 0.03), 5
    yield "30,000 × 30, 10% missing", with_gaps(simulated(30_000, 30, 3), 0.1), 3
    rng = np.random.default_rng(0)
    loadings = np.eye(5)[np.arange(3000) % 5] * rng.uniform(0.3, 0.9, (3000, 1))
    yield "500 × 3,000, zero pattern", fa.Parameters(loadings, np.full(3000, 0.5)).simulate(500), 5


other = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else None
header("Table, k", "`fit`", "with `summary`", *(["other", "ratio", "gain in ℓ"] if other else []))
for name, rows, k in tables():
    with TemporaryDirectory() as folder:
        np.save(path := Path(folder, "rows.npy"), rows)
        fitting, ours, height = measure(Path(__file__).parents[2], path, k)
        cells = [f"{name}, {k}", f"{fitting:.2f} s", f"{ours:.2f} s"]
        limit = int(sys.argv[2]) if len(sys.argv) > 2 else max(10, round(6 * ours))
        if other and (peer := measure(other, path, k, limit)):
            cells += [f"{peer[1]:.2f} s", f"{peer[1] / ours:.1f}×", f"{height - peer[2]:.0e}"]
        elif other:
            cells += [f"over {limit} s", f"over {limit / ours:.1f}×", ""]
    row(*cells)
