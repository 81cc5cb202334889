"""How often `identify` flags weak directions and surplus factors, in simulated samples."""

import warnings
from functools import partial

import numpy as np

import fa_pymc as fa
from tests.benchmarks.common import header, row
from tests.helpers import second_factor_on, standard

warnings.simplefilter("ignore", fa.ConvergenceWarning)


def blocks(k, each):
    return standard(np.kron(np.eye(k), np.full((each, 1), 0.7)))


def flags(k, posterior, rows):
    short = {"draws": 300, "tune": 200, "chains": 2, "progressbar": False}
    found = fa.identify(
        fa.sample(fa.Moments.from_data(rows), k, **short) if posterior else fa.fit(rows, k)
    )
    return bool(found.weak), found.weak == [0, 1], found.overfactored, found.too_few_rows


header("Truth", "n", "should flag", "any weak", "exactly the two", "overfactored", "too few rows")
for name, truth, n, k, expected in [
    ("two-variable factor, p = 9", second_factor_on(2), 800, 2, "the two"),
    ("two-variable factor, p = 9", second_factor_on(2), 200, 2, "the two"),
    ("two-variable factor, p = 30", second_factor_on(2, 30), 800, 2, "the two"),
    ("three-variable factor, p = 9", second_factor_on(3), 800, 2, "nothing"),
    ("four-variable factor, p = 9", second_factor_on(4), 800, 2, "nothing"),
    ("3 factors of 3 variables", blocks(3, 3), 300, 3, "nothing"),
    ("3 factors of 3 variables", blocks(3, 3), 100, 3, "no surplus"),
    ("3 factors of 3 variables", blocks(3, 3), 60, 3, "no surplus"),
    ("2 factors of 5, fitted with 3", blocks(2, 5), 100, 3, "either"),
    ("2 factors of 5, fitted with 3", blocks(2, 5), 300, 3, "overfactored"),
    ("2 factors of 20, fitted with 3", blocks(2, 20), 300, 3, "overfactored"),
]:
    fits, posteriors = (
        fa.simulation_study(truth, n, partial(flags, k, posterior), n_replicates=size).mean()
        for posterior, size in [(False, 100), (True, 25)]
    )
    row(name, n, expected, *(f"{a:.0%} / {b:.0%}" for a, b in zip(fits, posteriors)))
