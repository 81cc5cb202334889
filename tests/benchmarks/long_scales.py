"""False findings on long answer scales, under ordinal="auto" and with the answers as numbers."""

import warnings
from itertools import product

import numpy as np

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.workflow.ordinal.cases import rated, rated_in_groups

N_SAMPLES = 4  # for each of the 12 combinations below, in each row of a table
DESIGNS = list(product([0.6, 0.8, np.linspace(0.5, 0.85, 8)], [5, 7], [200, 700]))
ONE = "f =~ " + " + ".join(f"q{j}" for j in range(1, 9))


def has_false_factor(rows, ordinal):
    table = fa.compare(rows, [1, 2], loo=False, ordinal=ordinal, progressbar=False)
    return not table["recommended"][1], bool(table.attrs["ordinal"])


def fails_metric(rows, ordinal):
    table = fa.invariance(rows, fa.FactorModel(ONE, ordinal=ordinal), "g")
    return "metric" in table.attrs["first_failing"], "thresholds" in table.index


def tabulate(title, finding, simulate, cases):
    header(title, "Taken as ordinal", "False under auto", "False as numbers")
    for name, difficulties in cases.items():
        counts = np.zeros(3)
        for seed, (loadings, points, n) in enumerate(DESIGNS * N_SAMPLES):
            rows = simulate(n, loadings, difficulties, seed, points)
            is_false, is_ordinal = finding(rows, "auto")
            counts += is_ordinal, is_false, finding(rows, False)[0] if is_ordinal else is_false
        row(name, *(f"{count:.0f} of {seed + 1}" for count in counts))


warnings.simplefilter("ignore")
tabulate(
    "A second factor; difficulties",
    has_false_factor,
    lambda n, loadings, difficulties, seed, points: rated(
        2 * n, loadings, difficulties, seed, points=points
    ),
    {f"±{size}": np.tile([size, -size], 4) for size in (0.5, 1.0, 1.5)},
)
tabulate(
    "Unequal loadings; difficulties",
    fails_metric,
    lambda n, loadings, difficulties, seed, points: rated_in_groups(
        n, loadings, difficulties, seed, 0.6, points
    ),
    {
        f"{low} to {high}": np.linspace(low, high, 8)
        for low, high in [(0, 0), (0.2, 0.8), (0, 1.2), (0.8, 2)]
    },
)
