"""Confirmatory fits beside lavaan's `cfa()`: their speed, then their optima on random models.

An argument gives the number of random models; 0 skips them.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row, timed
from tests.helpers import BFI, HS, SCHOOLS, THREE, with_gaps

FIVE = "\n".join(f"{f} =~ " + " + ".join(f"{f}{i}" for i in range(1, 6)) for f in "ACENO")
EQUAL = ["loadings", "intercepts", "residuals"]


def lavaan(cases, **options):
    with TemporaryDirectory() as folder:
        jobs = []
        for i, (rows, model) in enumerate(cases):
            rows.to_csv(path := Path(folder, f"{i}.csv"), index=False)
            jobs.append(json.loads(model.to_json()) | options)
            jobs[-1] |= {"file": str(path), "text": model.definition}
        (path := Path(folder, "jobs.json")).write_text(json.dumps(jobs))
        command = ["Rscript", Path(__file__).with_suffix(".R"), path]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def random_case(seed):
    """A text and rows from a truth that it only roughly describes, in units of any size."""
    rng = np.random.default_rng(seed)
    k, n = int(rng.integers(1, 5)), int(rng.choice([80, 200, 500]))
    owner = np.repeat(np.arange(k), rng.integers(3, 6, k) + (k == 1))
    p, names = len(owner), np.array([f"v{j}" for j in range(len(owner))])
    sizes = rng.uniform(rng.choice([0.1, 0.4]), 0.9, p) * rng.choice([1, 1, -1], p)
    loadings = np.eye(k)[owner] * sizes[:, None]
    loadings += rng.normal(0, rng.choice([0, 0.05, 0.15]), (p, k))
    root = np.column_stack([np.eye(k), rng.uniform(0.3, 1.5, k)])
    root /= np.linalg.norm(root, axis=1, keepdims=True)
    truth = fa.Parameters(loadings @ root, rng.uniform(0.1, 0.8, p), rng.normal(3, 1, p))
    values = truth.simulate(n, rng) * 10 ** rng.uniform(-0.5, 0.5, p)
    rows = pd.DataFrame(with_gaps(values, rng.choice([0, 0, 0, 0.05]), seed), columns=names)

    lines = [f"f{f} =~ " + " + ".join(names[owner == f]) for f in range(k)]
    kind = rng.choice(["plain", "cross", "residual", "equal", "second", "bifactor", "groups"])
    options = {"unit_variance": bool(rng.random() < 0.3)}
    if kind == "cross" and k > 1:
        lines.append(f"f0 =~ {names[-1]}\nf1 =~ {names[1]}")
    elif kind == "residual":
        lines.append(f"{names[0]} ~~ {names[-1]}" + f"\n{names[1]} ~~ {names[-1]}" * (k > 1))
    elif kind == "equal":
        lines.append(f"f0 =~ a*{names[1]}\nf{k - 1} =~ a*{names[-1]}")
    elif kind == "second" and k > 2:
        lines.append("g =~ " + " + ".join(f"f{f}" for f in range(k)))
    elif kind == "bifactor" and k > 2:
        lines.append("g =~ " + " + ".join(names))
        lines += [f"f{a} ~~ 0*g" + "".join(f" + 0*f{b}" for b in range(a)) for a in range(k)]
    elif kind == "groups" and n > 80:
        rows["half"] = np.where(np.arange(n) % 2, "a", "b")
        options |= {"group": "half", "equal": EQUAL[: rng.integers(4)]}
    return rows, fa.FactorModel("\n".join(lines), **options)


def with_errors(rows, model):
    return fa.fit(rows, model).table(robust=False)


def speed():
    scalar = fa.FactorModel(THREE, group="school", equal=EQUAL[:2])
    cases = {
        "Holzinger–Swineford": (HS, fa.FactorModel(THREE)),
        "by school, scalar": (SCHOOLS.dropna(axis=1), scalar),
        "bfi, complete rows": (BFI.dropna(), fa.FactorModel(FIVE)),
        "bfi, with missing cells": (BFI, fa.FactorModel(FIVE)),
    }
    header("Model", "`fit` and `table`", "`cfa()`", "ratio")
    peers = lavaan(cases.values(), se="standard", test="standard", repeats=5, iterations=10_000)
    for (name, case), peer in zip(cases.items(), peers):
        ours, theirs = timed(partial(with_errors, *case), 7)[0], peer["seconds"]
        row(name, f"{1e3 * ours:.0f} ms", f"{1e3 * theirs:,.0f} ms", f"{theirs / ours:.1f}×")


def optima(n_cases):
    cases = [random_case(seed) for seed in range(n_cases)]
    fits = [fa.fit(*case) for case in cases]
    # With its default of 10,000 iterations, a fit that does not converge can take a minute.
    peers = lavaan(cases, se="none", test="none", repeats=1, iterations=300)
    gains = np.array(
        [f.log_likelihood - p["log_likelihood"] for f, p in zip(fits, peers) if p["proper"]]
    )
    header("Models", "ours converged", "lavaan proper", "ours worse", "equal", "ours better")
    counts = [gains < -1e-4, np.abs(gains) <= 1e-4, gains > 1e-4]
    row(n_cases, sum(fit.converged for fit in fits), len(gains), *map(np.sum, counts))


if __name__ == "__main__":
    speed()
    if n_cases := int(sys.argv[1]) if sys.argv[1:] else 300:
        optima(n_cases)
