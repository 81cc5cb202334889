"""Regressions: likelihoods against lavaan's, verdicts against exact ranks, and sampling times.

Name some of `likelihoods`, `ranks` and `times` to run only those.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row, timed
from tests.benchmarks.confirmatory import MIMIC, best_of_lavaan
from tests.designs import exact_nullities, random_structural_design
from tests.helpers import THREE

N_MODELS = 200
SAME = 1e-3  # log-likelihoods that differ by less are equal
MEDIATION = THREE + "; visual ~ verbal; speed ~ visual + verbal"


def random_model(seed):
    """Data, a text and its kind. Two to four factors or columns, with covariates in odd units.

    In every other model the first two are a feedback loop, whose instruments may be weak. The
    text leaves out some of the true paths.
    """
    rng, has_loop = np.random.default_rng(seed), seed % 2
    k, q, n = rng.integers(2, 5), rng.integers(2 * has_loop, 4), rng.choice([80, 200, 600])
    paths = rng.uniform(-0.6, 0.6, (k, k + q)) * (rng.random((k, k + q)) < 0.7)
    paths[:, :k] = np.tril(paths[:, :k], -1)
    paths[np.arange(1, k), np.arange(k - 1)] = rng.uniform(0.2, 0.6, k - 1)
    is_stated = (paths != 0) & ((rng.random(paths.shape) < 0.85) | np.eye(k, k + q, -1, dtype=bool))
    covariates, disturbances = rng.standard_normal((n, q)), rng.standard_normal((n, k))
    is_joined = has_loop and rng.random() < 0.7
    if has_loop:
        paths[0, 1], paths[:2, k : k + 2] = rng.uniform(-0.6, 0.6), np.diag(rng.uniform(0, 0.6, 2))
        is_stated[0, 1], is_stated[:2, k : k + 2] = True, np.eye(2)
        disturbances[:, 1] += is_joined * rng.uniform(-0.5, 0.5) * disturbances[:, 0]
    causes = covariates @ paths[:, k:].T + disturbances
    scores = np.linalg.solve(np.eye(k) - paths[:, :k], causes.T)

    columns = {f"c{j}": 10 ** rng.uniform(-1, 1) * (covariates[:, j] + 20) for j in range(q)}
    names, lines = [*(f"f{i}" for i in range(k)), *columns], []
    for name, score in zip(names, scores):
        items = [f"{name}_{j}" for j in range(rng.choice([0, 3, 3, 4]))]
        columns |= {item: rng.uniform(0.6, 1.3) * score + rng.standard_normal(n) for item in items}
        if items:
            lines.append(f"{name} =~ {' + '.join(items)}")
        else:
            columns[name] = score
    lines += [f"{names[i]} ~ {names[j]}" for i, j in np.argwhere(is_stated)]
    lines += ["f0 ~~ f1"] * int(is_joined)
    return pd.DataFrame(columns), "\n".join(lines), "feedback" if has_loop else "recursive"


def likelihoods(n_models=N_MODELS):
    models, records = [random_model(seed) for seed in range(n_models)], []
    peers = best_of_lavaan([(rows, fa.FactorModel(text)) for rows, text, _ in models])
    for (rows, text, kind), theirs in zip(models, peers):
        with warnings.catch_warnings(action="ignore"):
            seconds, fit = timed(partial(fa.fit, rows, text))
        gain = fit.log_likelihood - theirs["log_likelihood"] if theirs else np.nan
        records.append(
            {
                "kind": kind,
                "Models": 1,
                "Ours converged": fit.converged,
                "lavaan's proper": bool(theirs),
                "Same df": bool(theirs) and theirs["n_parameters"] == fit.indices.n_parameters,
                "Ours equal": abs(gain) <= SAME,
                "Ours better": gain > SAME,
                "Ours worse": gain < -SAME,
                "seconds": seconds,
            }
        )
    frame = pd.DataFrame(records)
    counted = frame.columns[1:-1]
    header("Kind", *counted, "Our longest")
    for kind, own in frame.groupby("kind", sort=False):
        row(kind, *own[counted].sum(), f"{own['seconds'].max():.1f} s")
    return frame


def ranks(n_designs=N_MODELS):
    header("Designs", "Unidentified", "Agree with the exact rank")
    n_unidentified = n_right = 0
    for design in map(random_structural_design, range(n_designs)):
        n_open, found = exact_nullities(design)[1], fa.identify(design.model, **design.options)
        n_unidentified += n_open > 0
        n_right += (found.n_structural, found.status == "unidentified") == (n_open, n_open > 0)
    row(n_designs, n_unidentified, n_right)


def times():
    tests = fa.datasets.holzinger_swineford(covariates=True)
    header("Model", "`sample`, over its time for the measurement model")
    alone = timed(partial(fa.sample, tests, THREE), 3)[0]
    for name, text in {"Two covariates": MIMIC, "Mediation": MEDIATION}.items():
        row(name, f"{timed(partial(fa.sample, tests, text), 3)[0] / alone:.1f}")


if __name__ == "__main__":
    for part in (likelihoods, ranks, times):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
