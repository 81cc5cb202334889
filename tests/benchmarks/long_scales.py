"""False findings on long answer scales, under ordinal="auto" and with the answers as numbers.

Designs are drawn at random and sorted by what the rule makes of them, so that those just under its
limits, where it is likeliest to fail, are counted apart.
"""

import warnings
from itertools import count, islice

import numpy as np

import fa_pymc as fa
from fa_pymc.data import distortion
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.selection.ranking import difference_test
from tests.benchmarks.common import header, row
from tests.workflow.ordinal.cases import rated, rated_in_groups

ONE = "f =~ " + " + ".join(f"q{j}" for j in range(1, 9))
FAR, NEAR, ORDINAL = "continuous, under half the limit", "continuous, near the limit", "ordinal"
N_SAMPLES = {FAR: 50, NEAR: 120, ORDINAL: 60}


def design(seed):
    rng = np.random.default_rng(seed)
    loadings = rng.uniform(0.55, 0.8) + rng.uniform(-0.08, 0.08, 8)
    return rng, rng.choice([150, 300, 500, 1000]), loadings, rng.choice([5, 5, 7, 11])


def opposite_skews(seed):
    rng, n, loadings, points = design(seed)
    size = rng.uniform(0, 1.8)
    rows = rated(2 * n, loadings, np.tile([size, -size], 4), seed, points=points)
    found = distortion.factor_distortion(rows.to_numpy(float), np.ones(8, dtype=bool))
    return rows, found / distortion.FACTOR_LIMIT


def floors_in_groups(seed):
    rng, n, loadings, points = design(seed)
    difficulties = rng.uniform(-0.3, 1.2) + np.linspace(0, rng.uniform(0, 1.5), 8)
    rows = rated_in_groups(n, loadings, difficulties, seed, rng.uniform(0.2, 1), points)
    parts = [own.drop(columns="g").to_numpy(float) for _, own in rows.groupby("g")]
    return rows, distortion.loadings_distortion(parts) / distortion.LOADINGS_LIMIT


def has_false_factor(rows, is_ordinal):
    table = fa.compare(rows, [1, 2], loo=False, ordinal=is_ordinal, progressbar=False)
    return not table["recommended"][1]


def fails_metric(rows, is_ordinal):
    """By the scaled difference test, as in `invariance`."""
    before = ["thresholds"] * is_ordinal
    wide, narrow = (
        fa.fit(rows, fa.FactorModel(ONE, group="g", equal=equal, ordinal=is_ordinal))
        for equal in (before, [*before, "loadings"])
    )
    test = difference_test(narrow, wide).columns
    return test["p_diff" if is_ordinal else "p_diff_scaled"] < 0.05


def samples(simulate, wanted):
    for seed in count():
        rows, share = simulate(seed)
        model = fa.FactorModel(ONE, group="g" if "g" in rows else None)
        is_ordinal = observe(rows, model).moments.items is not None
        if wanted == (ORDINAL if is_ordinal else NEAR if share > 0.5 else FAR):
            yield rows


warnings.simplefilter("ignore")
for title, simulate, finding in [
    ("A false factor", opposite_skews, has_false_factor),
    ("Unequal loadings", floors_in_groups, fails_metric),
]:
    header(title, "Samples", "Under auto", "As numbers")
    for kind, size in N_SAMPLES.items():
        chosen = list(islice(samples(simulate, kind), size))
        as_numbers = sum(finding(rows, False) for rows in chosen)
        found = sum(finding(rows, True) for rows in chosen) if kind == ORDINAL else as_numbers
        row(kind, size, found, as_numbers)
