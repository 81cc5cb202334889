"""Confirmatory and structural fits beside lavaan's, at its best ordinary settings.

Name some of `speed`, `optima` and `starts` to run only those. A number gives how many random
cross-sectional models there are. Each of the other designs has a fifth as many.
"""

import json
import re
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.helpers import BFI, HS, SCHOOLS, THREE, with_gaps

FIVE = "\n".join(f"{f} =~ " + " + ".join(f"{f}{i}" for i in range(1, 6)) for f in "ACENO")
MIMIC = THREE + "; visual + verbal + speed ~ sex + ageyr"
REPEATS, REPLICATES = 7, 100
SAME = 1e-4  # log-likelihoods that differ by less are equal
EQUAL = ["loadings", "intercepts", "residuals"]


def lavaan(cases, task, estimator="ML", repeats=1):
    """What confirmatory.R finds for each pair of rows and a model."""
    with TemporaryDirectory() as folder:
        jobs = []
        for i, (rows, model) in enumerate(cases):
            rows.to_csv(path := Path(folder, f"{i}.csv"), index=False)
            job = {"file": str(path), "text": model.definition, "task": task, "repeats": repeats}
            job |= {"estimator": estimator, "shares_labels": not can_rescale(model)}
            jobs.append(json.loads(model.to_json()) | job | {"replicates": REPLICATES})
        (path := Path(folder, "jobs.json")).write_text(json.dumps(jobs))
        command = ["Rscript", Path(__file__).with_suffix(".R"), path]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def can_rescale(model):
    """Whether the model is the same with markers as with factors of variance 1."""
    return not any("=~" in line and "*" in line for line in re.split("[;\n]", model.definition))


def scaled(case, unit_variance):
    rows, model = case
    return rows, replace(model, unit_variance=unit_variance) if can_rescale(model) else model


def best_of_lavaan(cases):
    """For each case, its higher proper solution with markers or with `std.lv=TRUE`; else None."""
    found = [lavaan([scaled(case, unit) for case in cases], "optimum") for unit in (False, True)]
    proper = ([one for one in both if one["proper"]] for both in zip(*found))
    return [max(own, key=lambda one: one["log_likelihood"], default=None) for own in proper]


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


def waves_case(rng, n):
    """Equal loadings over two or three occasions, with a factor mean that may move far."""
    n_waves, n_items = rng.integers(2, 4), rng.integers(3, 5)
    names = np.array([[f"{item}{t}" for item in "abcd"[:n_items]] for t in range(n_waves)])
    factors = rng.normal(size=(n, 1)) * rng.uniform(0.3, 1.5) + rng.normal(size=(n, n_waves))
    factors += rng.choice([0.3, 5]) * np.arange(n_waves)
    values = factors[..., None] * rng.uniform(0.4, 1, n_items) + rng.normal(3, 1, n_items)
    values += rng.normal(0, 0.7, values.shape) + rng.normal(0, 0.3, (n, 1, n_items))
    lines = [
        f"t{t} =~ " + " + ".join(f"l{j}*{name}" for j, name in enumerate(wave))
        for t, wave in enumerate(names)
    ]
    lines += [f"{a} ~~ {b}" for item in names.T for a, b in combinations(item, 2)]
    lines += [f"{name} ~ 0*1" for name in names[:, 0]] + [f"t{t} ~ 1" for t in range(n_waves)]
    if rng.random() < 0.5:  # equal intercepts too
        lines += [f"{name} ~ i{j}*1" for wave in names for j, name in enumerate(wave) if j]
    rows = pd.DataFrame(values.reshape(n, -1), columns=names.ravel())
    return rows, fa.FactorModel("\n".join(lines))


def twins_case(rng, n):
    """Additive, common and unique paths to one trait. The common one may be absent."""
    a, c, e = rng.uniform(0.4, 0.9), rng.choice([0, 0.3, 0.6]), rng.uniform(0.3, 0.7)
    is_identical = np.arange(n) % 2 == 0
    shared = np.where(is_identical, 1, 0.5)[:, None]
    values = np.sqrt(a**2 * shared + c**2) * rng.normal(size=(n, 1))
    values = values + np.sqrt(a**2 * (1 - shared) + e**2) * rng.normal(size=(n, 2))
    rows = pd.DataFrame((values + 2) * 10 ** rng.uniform(-0.5, 0.5), columns=["y1", "y2"])
    rows["kind"] = np.where(is_identical, "identical", "fraternal")
    lines = [f"{f}{t} =~ c({f.lower()}, {f.lower()})*y{t}" for f in "ACE" for t in (1, 2)]
    lines += ["A1 ~~ c(1, 0.5)*A2", "C1 ~~ c(1, 1)*C2", "E1 ~~ c(0, 0)*E2"]
    lines += [f"{f}1 + {f}2 ~~ c(0, 0)*{g}1 + c(0, 0)*{g}2" for f, g in combinations("ACE", 2)]
    lines += [f"y{t} ~~ c(0, 0)*y{t}\ny{t} ~ c(m, m)*1" for t in (1, 2)]
    return rows, fa.FactorModel("\n".join(lines), group="kind", unit_variance=True)


def growth_case(rng, n):
    """Linear or quadratic growth, whose slopes may not vary at all."""
    times = np.arange(rng.integers(4, 7))
    slopes = rng.normal(rng.choice([0.2, 2]), rng.choice([0, 0.1, 0.5]), (n, 1))
    values = rng.normal(5, 1, (n, 1)) + slopes * times + rng.normal(0, 0.7, (n, len(times)))
    lines = [
        f"{factor} =~ " + " + ".join(f"{t**power}*y{t}" for t in times) + f"\n{factor} ~ 1"
        for power, factor in enumerate("isq"[: rng.choice([2, 2, 3])])
    ]
    lines += [f"y{t} ~ 0*1" for t in times]
    if rng.random() < 0.5:
        lines += [f"y{t} ~~ v*y{t}" for t in times]
    return pd.DataFrame(values).add_prefix("y"), fa.FactorModel("\n".join(lines))


def multitrait_case(rng, n):
    """Three correlated traits by three methods, of which the first may be a reference."""
    traits, methods = rng.normal(size=(2, n, 3)) + 0.6 * rng.normal(size=(2, n, 1))
    values = traits[:, :, None] * rng.uniform(0.4, 0.9, (3, 3)) + rng.normal(0, 0.6, (n, 3, 3))
    values += methods[:, None, :] * rng.uniform(0.2, 0.6, (3, 3))
    names = np.array([[f"t{t}m{m}" for m in range(3)] for t in range(3)])
    modelled = range(rng.integers(2), 3)
    lines = [f"trait{t} =~ " + " + ".join(names[t]) for t in range(3)]
    lines += [f"method{m} =~ " + " + ".join(names[:, m]) for m in modelled]
    lines += [f"method{m} ~~ 0*trait0 + 0*trait1 + 0*trait2" for m in modelled]
    rows = pd.DataFrame(values.reshape(n, -1), columns=names.ravel())
    return rows, fa.FactorModel("\n".join(lines), unit_variance=bool(rng.random() < 0.5))


DESIGNS = {
    "longitudinal": waves_case,
    "twin": twins_case,
    "growth": growth_case,
    "multitrait–multimethod": multitrait_case,
}


def design_case(design, seed):
    rng = np.random.default_rng(seed)
    return DESIGNS[design](rng, rng.choice([100, 300, 1000]))


def clustered_case(seed):
    """One factor for two or three clusters of items, each of which may draw it to itself."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 5, rng.integers(2, 4))
    owner, n = np.repeat(np.arange(len(sizes)), sizes), rng.choice([60, 150, 600])
    shared = rng.uniform(0.25, 0.75)
    loadings = (rng.uniform(0.55, 0.92) + rng.normal(0, 0.05, len(owner))).clip(0, 0.97)
    factors = np.sqrt(shared) * rng.normal(size=(n, 1))
    factors = factors + np.sqrt(1 - shared) * rng.normal(size=(n, len(sizes)))
    errors = rng.normal(size=(n, len(owner))) * np.sqrt(1 - loadings**2)
    rows = pd.DataFrame(factors[:, owner] * loadings + errors).add_prefix("v")
    return rows, fa.FactorModel("f =~ " + " + ".join(rows))


def cpu_seconds(function, repeats):
    """The least of several calls, and the last result."""
    times = []
    for _ in range(repeats):
        began, result = time.process_time(), function()
        times.append(time.process_time() - began)
    return min(times), result


def report(rows, model, robust):
    """The model is read anew, as lavaan's is."""
    fit = fa.fit(rows, replace(model))
    return fit, fit.table(robust=robust), fit.indices


def timed_cases():
    reference = json.loads((Path(__file__).parents[1] / "reference/regressions.json").read_text())
    democracy = reference["cases"]["democracy"]
    tests = fa.datasets.holzinger_swineford(covariates=True)[[*HS, "sex", "ageyr"]]
    return {
        "Holzinger–Swineford": (HS, fa.FactorModel(THREE)),
        "by school, scalar": (
            SCHOOLS.dropna(axis=1),
            fa.FactorModel(THREE, group="school", equal=EQUAL[:2]),
        ),
        "on two covariates": (tests, fa.FactorModel(MIMIC)),
        "Political democracy": (
            pd.DataFrame(reference["tables"][democracy["data"]]),
            fa.FactorModel(democracy["text"]),
        ),
        "bfi, complete cases": (BFI.dropna(), fa.FactorModel(FIVE)),
        "on three covariates": (
            fa.datasets.bfi(covariates=True).dropna(),
            fa.FactorModel(FIVE + "\nA + C + E + N + O ~ gender + education + age"),
        ),
        "bfi, with missing values": (BFI, fa.FactorModel(FIVE)),
    }


def speed():
    """A fit with its table of estimates and its indices: robust, as by default, and not.

    Our indices have the scaled test either way. lavaan has `std.lv=TRUE` wherever the model allows.
    """
    header("Model", "default", "lavaan's MLR", "ratio", "`robust=False`", "lavaan's ML", "ratio")
    for name, case in timed_cases().items():
        cells = []
        for robust, estimator in [(True, "MLR"), (False, "ML")]:
            ours, (fit, *_) = cpu_seconds(partial(report, *case, robust), REPEATS)
            (peer,) = lavaan([scaled(case, True)], "report", estimator, REPEATS)
            assert abs(fit.log_likelihood - peer["log_likelihood"]) < 10 * SAME, name
            cells += beside(ours, peer["seconds"])
        row(name, *cells)

    header(f"{REPLICATES} bootstrap replicates", "`bootstrap`", "lavaan", "ratio")
    for name in ("Holzinger–Swineford", "bfi, complete cases"):
        case = timed_cases()[name]
        ours = cpu_seconds(partial(fa.bootstrap, *case, n_replicates=REPLICATES), 2)[0]
        (peer,) = lavaan([scaled(case, True)], "bootstrap", repeats=2)
        row(name, *beside(ours, peer["seconds"]))


def beside(ours, theirs):
    return f"{1e3 * ours:,.0f} ms", f"{1e3 * theirs:,.0f} ms", f"{theirs / ours:.1f}×"


def random_cases(n_cases):
    yield "cross-sectional", [random_case(seed) for seed in range(n_cases)]
    for design in DESIGNS:
        yield design, [design_case(design, seed) for seed in range(n_cases // 5)]


def optima(n_cases):
    header(
        "Kind", "models", "ours converged", "lavaan proper", "ours worse", "equal", "ours better"
    )
    for kind, cases in random_cases(n_cases):
        fits = [fa.fit(*case) for case in cases]
        peers = zip(fits, best_of_lavaan(cases))
        gains = np.array([f.log_likelihood - p["log_likelihood"] for f, p in peers if p])
        counts = [gains < -SAME, np.abs(gains) <= SAME, gains > SAME]
        row(kind, len(cases), sum(fit.converged for fit in fits), len(gains), *map(np.sum, counts))


def starts(n_cases):
    """Among the searches that end after one start, how many would gain by eight."""
    header("Kind", "models", "ended after one start", "bettered by eight")
    clustered = ("one factor for clusters", [clustered_case(seed) for seed in range(n_cases)])
    for kind, cases in [*random_cases(n_cases), clustered]:
        fits = [fa.fit(*case) for case in cases]
        gains = [
            fa.fit(*case, n_starts=8).log_likelihood - fit.log_likelihood
            for case, fit in zip(cases, fits)
            if fit.n_starts == 1
        ]
        row(kind, len(cases), len(gains), sum(gain > SAME for gain in gains))


if __name__ == "__main__":
    n_cases = next((int(word) for word in sys.argv[1:] if word.isdigit()), 300)
    parts = {"speed": speed, "optima": partial(optima, n_cases), "starts": partial(starts, n_cases)}
    with warnings.catch_warnings(action="ignore"):
        for name in [name for name in parts if name in sys.argv] or parts:
            parts[name]()
