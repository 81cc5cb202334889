"""Ordinal items: python -m tests.benchmarks.ordinal fit | sample | posteriors FOLDER [ROWS]

"fit" is beside lavaan's WLSMV, and "sample" beside plain `pm.OrderedProbit`. "posteriors" is beside
the version of the package in FOLDER, on all of bfi's rows or the first few.
"""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import arviz as az
import numpy as np

import fa_pymc as fa
from tests.benchmarks.common import header, row, timed
from tests.benchmarks.confirmatory import FIVE
from tests.helpers import BFI, invariants

# The plain model has a parameter for every row, so the samplers get only a part of the table.
ITEMS = BFI.filter(regex="^[CN]").dropna().head(300)
N_FACTORS, N_ANSWERS = 2, 6
RUN = {"chains": 2, "tune": 300, "draws": 500}

# A small run comes first, so that neither imports nor compiling are counted in the times.
POSTERIORS = """
import json, sys, time, warnings
import arviz as az, numpy as np
import fa_pymc as fa
warnings.simplefilter("ignore")
rows, found = fa.datasets.bfi().iloc[: int(sys.argv[1]), :25], {}
def sample(rows, k, **run):
    return fa.sample(rows, fa.FactorModel(k, ordinal=True), cores=1, progressbar=False, **run)
fa.extend(sample(rows.iloc[:100, 15:20], 1, draws=10, tune=10), "log_likelihood")
for name, items, k in ("N1 to N5", rows.iloc[:, 15:20], 1), ("all 25 items, k = 5", rows, 5):
    began, tree = time.process_time(), sample(items, k)
    seconds, draws = time.process_time() - began, tree.posterior
    loadings, (i, j) = draws["loadings"].to_numpy(), np.tril_indices(items.shape[1])
    thresholds = draws["thresholds"].to_numpy().reshape(*loadings.shape[:2], -1)
    values = np.dstack([(loadings @ loadings.mT)[..., i, j], draws["uniquenesses"], thresholds])
    found[name] = seconds, np.nanmin(az.ess(values, chain_axis=0, draw_axis=1))
began = time.process_time()
az.loo(fa.extend(tree.isel(draw=slice(100)), "log_likelihood"))
print(json.dumps([found, time.process_time() - began]))
"""
LONG = """
import json, resource, sys, time
import numpy as np
import fa_pymc as fa
truth = fa.Parameters(0.7 * np.kron(np.eye(5), np.ones((40, 1))), np.full(200, 0.51))
rows = np.digitize(truth.simulate(min(int(sys.argv[1]), 2000)), [-1.2, -0.4, 0.4, 1.2])
fit, began = fa.fit, time.process_time()  # which imports it first
str(fit(rows, fa.FactorModel(5, ordinal=True)).summary())
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps([time.process_time() - began, peak]))
"""


def fit_in_full(rows, definition):
    """With all that lavaan computes: the rotation, the errors and the scaled test."""
    rotation = "oblimin" if isinstance(definition, int) else None
    fit = fa.fit(rows, fa.FactorModel(definition, ordinal=True), rotation=rotation)
    fit.standard_errors()
    return fit.uniquenesses, fit.indices.chi_square_scaled


def lavaan(rows, definition):
    with TemporaryDirectory() as folder:
        rows.to_csv(path := Path(folder, "items.csv"), index=False)
        command = ["Rscript", Path(__file__).with_suffix(".R"), path, str(definition)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def compare_fits():
    header("Model", "`fit`, seconds", "lavaan", "ratio", "largest gap in ψ", "scaled χ²", "lavaan")
    models = {"confirmatory": FIVE, "exploratory, oblimin": 5}
    tables = {"complete cases": BFI.dropna(), "with missing values": BFI}
    for (name, definition), (kind, rows) in product(models.items(), tables.items()):
        seconds, (uniquenesses, chi_square) = timed(partial(fit_in_full, rows, definition), 3)
        peer = lavaan(rows, definition)
        row(
            f"{name}, {kind}",
            f"{seconds:.2f}",
            f"{peer['seconds']:.2f}",
            f"{peer['seconds'] / seconds:.1f}×",
            f"{np.abs(uniquenesses - peer['uniquenesses']).max():.0e}",
            f"{chi_square:,.1f}",
            f"{peer['chi_square']:,.1f}",
        )


def least_ess(loadings, uniquenesses, thresholds):
    draws = np.dstack(
        [invariants(loadings, uniquenesses), thresholds.reshape(*thresholds.shape[:2], -1)]
    )
    return az.ess(draws, chain_axis=0, draw_axis=1).min()


def ours():
    model = fa.FactorModel(N_FACTORS, ordinal=True)
    seconds, tree = timed(partial(fa.sample, ITEMS, model, progressbar=False, **RUN), 2)
    names = "loadings", "uniquenesses", "thresholds"
    return seconds, least_ess(*(tree.posterior[name].to_numpy() for name in names))


def plain():
    import nutpie
    import pymc as pm

    (n, p), answers = ITEMS.shape, ITEMS.to_numpy(dtype=int) - 1
    with pm.Model() as model:
        slopes = pm.Normal("slopes", shape=(p, N_FACTORS))
        factors = pm.Normal("factors", shape=(n, N_FACTORS))
        cuts = pm.Normal(
            "cuts",
            sigma=3,
            shape=(p, N_ANSWERS - 1),
            transform=pm.distributions.transforms.ordered,
            initval=np.tile(np.linspace(-1.5, 1.5, N_ANSWERS - 1), (p, 1)),
        )
        pm.OrderedProbit("y", factors @ slopes.T, cuts, compute_p=False, observed=answers)
    compiled = nutpie.compile_pymc_model(model, var_names=["slopes", "cuts"], jitter_rvs={slopes})
    seconds, tree = timed(partial(nutpie.sample, compiled, seed=0, progress_bar=False, **RUN))
    slopes, cuts = (tree.posterior[name].to_numpy() for name in ("slopes", "cuts"))
    spread = np.sqrt(1 + np.sum(slopes**2, axis=-1, keepdims=True))
    return seconds, least_ess(slopes / spread, spread[..., 0] ** -2, cuts / spread)


def compare_samplers():
    header("Sampler", "seconds", "least ESS", "per second", "ratio")
    runs = {"`pm.OrderedProbit` under nutpie": plain(), "`sample`": ours()}
    rates = [ess / seconds for seconds, ess in runs.values()]
    for (name, (seconds, ess)), rate in zip(runs.items(), rates):
        row(name, f"{seconds:.1f}", f"{ess:,.0f}", f"{rate:.1f}", f"{rate / rates[0]:.1f}×")


def in_both(program, other, n_rows):
    """What a program prints, with this version of the package and then with the `other`."""
    for folder in Path(__file__).parents[2], Path(other).resolve():
        environment = os.environ | {"PYTHONPATH": str(folder), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-c", program, str(n_rows)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
        yield json.loads(done.stdout)


def compare_versions(other, n_rows=None):
    """Default runs on one core, in CPU time."""
    (runs, loo), (their_runs, their_loo) = in_both(POSTERIORS, other, n_rows or len(BFI))
    header("Posterior", "seconds", "least ESS", "other's seconds", "least ESS", "ratio per second")
    for name, (seconds, ess) in runs.items():
        theirs, their_ess = their_runs[name]
        ratio = ess / seconds / (their_ess / theirs)
        row(
            name,
            f"{seconds:.1f}",
            f"{ess:,.0f}",
            f"{theirs:.1f}",
            f"{their_ess:,.0f}",
            f"{ratio:.1f}×",
        )
    header("Call", "CPU time", "other", "ratio")
    row(
        "LOO of 400 draws, 25 items",
        f"{loo:.1f} s",
        f"{their_loo:.1f} s",
        f"{their_loo / loo:.1f}×",
    )
    both = list(in_both(LONG, other, n_rows or len(BFI)))
    cells = [f"{seconds:.1f} s, {memory:,.0f} MB" for seconds, memory in both]
    row("`fit` and `summary`, 2,000 × 200, k = 5", *cells, f"{both[1][0] / both[0][0]:.1f}×")


if __name__ == "__main__":
    parts = {"fit": compare_fits, "sample": compare_samplers, "posteriors": compare_versions}
    parts[sys.argv[1]](*sys.argv[2:])
