"""Ordinal items: `fit` beside lavaan's WLSMV, then `sample` beside plain `pm.OrderedProbit`.

An argument, "fit" or "sample", runs that half alone.
"""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import arviz as az
import numpy as np
import nutpie
import pymc as pm

import fa_pymc as fa
from fa_pymc.workflow.bayes.diagnose import mixing_of
from fa_pymc.workflow.posterior.reader import Posterior
from tests.benchmarks.common import header, row, timed
from tests.benchmarks.confirmatory import FIVE
from tests.helpers import BFI, invariants

# The plain model has a parameter for every row, so the samplers get only a part of the table.
ITEMS = BFI.filter(regex="^[CN]").dropna().head(300)
N_FACTORS, N_ANSWERS = 2, 6
RUN = {"chains": 2, "tune": 300, "draws": 500}


def fit_in_full(definition):
    """With all that lavaan computes: the rotation, the errors and the scaled test."""
    rotation = "oblimin" if isinstance(definition, int) else None
    fit = fa.fit(BFI, fa.FactorModel(definition, ordinal=True), rotation=rotation)
    fit.standard_errors()
    return fit.uniquenesses, fit.indices.chi_square_scaled


def lavaan(definition):
    with TemporaryDirectory() as folder:
        BFI.to_csv(path := Path(folder, "items.csv"), index=False)
        command = ["Rscript", Path(__file__).with_suffix(".R"), path, str(definition)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def compare_fits():
    header("Model", "`fit`, seconds", "lavaan", "ratio", "largest gap in ψ", "scaled χ²", "lavaan")
    for name, definition in {"confirmatory": FIVE, "exploratory, oblimin": 5}.items():
        seconds, (uniquenesses, chi_square) = timed(partial(fit_in_full, definition), 2)
        peer = lavaan(definition)
        row(
            name,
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


def time_posteriors():
    """With the default run, on one core."""
    header("Model", "CPU seconds", "least ESS", "per second")
    rows, worry = fa.datasets.bfi().iloc[:, :25], "f =~ N1 + N2 + N3 + N4 + N5"
    models = {"N1 to N5": worry, "with `N1 ~~ N2`": worry + "\nN1 ~~ N2", "all, five factors": 5}
    run = partial(fa.sample, cores=1, progressbar=False)
    run(rows[:100], fa.FactorModel(worry, ordinal=True), draws=10, tune=10)  # loads the sampler
    for name, definition in models.items():
        start = time.process_time()
        tree = run(rows, fa.FactorModel(definition, ordinal=True))
        seconds, ess = time.process_time() - start, mixing_of(Posterior.read(tree)).ess
        row(name, f"{seconds:.1f}", f"{ess:,.0f}", f"{ess / seconds:.0f}")


if __name__ == "__main__":
    parts = {"fit": compare_fits, "sample": compare_samplers, "posteriors": time_posteriors}
    for part in sys.argv[1:] or parts:
        parts[part]()
