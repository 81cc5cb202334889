"""The coverage of an ordinal MIMIC model's intervals, with clusters and sampling weights."""

import sys

import numpy as np
import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row

MODEL = fa.FactorModel("f =~ a + b + c + d + e; f ~ z + x", ordinal=True)
N_CLUSTERS, SIZE = 50, 15
THRESHOLDS = [-0.5, 0.6]
TRUTH = np.r_[[1] * 4, 0.3, 0.2, THRESHOLDS * 5]


def outcomes(rng):
    school, n = np.arange(N_CLUSTERS).repeat(SIZE), N_CLUSTERS * SIZE

    def noise(between, *shape):
        shared = np.sqrt(between) * rng.normal(size=(N_CLUSTERS, *shape))[school]
        return shared + np.sqrt(1 - between) * rng.normal(size=(n, *shape))

    z, x = rng.normal(size=N_CLUSTERS)[school], 1.0 * (rng.random(n) < 0.5)
    factor = 0.3 * z + 0.2 * x + 0.7 * noise(0.25)
    answers = np.digitize(factor[:, None] + np.sqrt(0.51) * noise(0.1, 5), THRESHOLDS)
    rows = pd.DataFrame(answers, columns=[*"abcde"]).assign(z=z, x=x)
    fit = fa.fit(rows, MODEL, cluster=school, weights=rng.uniform(0.5, 2, n), n_starts=1)
    table = fit.table().query("op in ['=~', '~', '|'] and se > 0")
    covers = ((table["lower"] < TRUTH) & (table["upper"] > TRUTH)).to_numpy()
    return [covers[:4].mean(), *covers[4:6], covers[6:].mean(), fit.indices.p_value < 0.05]


def main(n_samples=368):
    rng = np.random.default_rng(1)
    header("loadings", "a cluster's covariate", "a row's covariate", "thresholds", "test rejects")
    found = [outcomes(rng) for _ in range(n_samples)]
    row(*(f"{share:.1%}" for share in np.mean(found, axis=0)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
