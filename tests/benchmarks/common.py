"""Benchmarks print Markdown tables. From the project's root: python -m tests.benchmarks.NAME"""

import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fa_pymc as fa


def timed(function, repeats=1):
    """The least time of several calls, and the last result."""
    times = []
    for _ in range(repeats):
        began, result = time.perf_counter(), function()
        times.append(time.perf_counter() - began)
    return min(times), result


def simulated(n, p, k):
    rng = np.random.default_rng(0)
    return fa.Parameters(rng.normal(0, 0.6, (p, k)), rng.uniform(0.3, 1.5, p)).simulate(n)


def in_r(job, rows, *arguments):
    """What peers.R measures for a job."""
    with TemporaryDirectory() as folder:
        np.savetxt(path := Path(folder, "rows.csv"), rows, delimiter=",")
        command = ["Rscript", Path(__file__).with_name("peers.R"), job, path, *map(str, arguments)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
