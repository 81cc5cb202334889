"""Simulation-based calibration with a prior on every term. An argument gives the replicates.

Nothing then depends on the sample's scale, so the data go to `sample` as they are simulated.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import fa_pymc as fa
from tests.benchmarks.common import header, row

REPLICATES = int(sys.argv[1]) if sys.argv[1:] else 100
N = 60
TEXT = "f =~ x1 + x2 + x5\ng =~ x3 + x4 + x6\ng ~ f\nx2 ~~ x4"
COLUMNS = ["x1", "x2", "x3", "x4", "x5", "x6"]
# Each term's prior for the sampler, and the same from SciPy for the truth.
TERMS = {
    "f =~ x2": (pm.Normal.dist(1, 0.3), stats.norm(1, 0.3)),
    "g =~ x4": (pm.Uniform.dist(0.5, 2), stats.uniform(0.5, 1.5)),
    "f =~ x5": (pm.Normal.dist(1, 0.2), stats.norm(1, 0.2)),
    "g =~ x6": (pm.Normal.dist(-1, 0.2), stats.norm(-1, 0.2)),
    "g ~ f": (pm.StudentT.dist(5, mu=0.5, sigma=0.3), stats.t(5, 0.5, 0.3)),
    "f ~~ f": (pm.Gamma.dist(6, 0.06), stats.gamma(6, scale=1 / 0.06)),
    "g ~~ g": (pm.LogNormal.dist(4, 0.4), stats.lognorm(0.4, scale=np.exp(4))),
    "x2 ~~ x4": (pm.Normal.dist(15, 20), stats.norm(15, 20)),
    **{f"{x} ~~ {x}": (pm.Gamma.dist(5, 0.1), stats.gamma(5, scale=10)) for x in COLUMNS},
    **{f"{x} ~ 1": (pm.Normal.dist(50, 3), stats.norm(50, 3)) for x in COLUMNS},
}
SHOWN = ["f =~ x2", "g =~ x4", "g ~ f", "f ~~ f", "x2 ~~ x4", "x2 ~~ x2", "x1 ~ 1"]


def simulate(rng):
    """The truth, from the prior as positive definiteness cuts it off, and rows from it."""
    while True:
        truth = {term: prior.rvs(random_state=rng) for term, (_, prior) in TERMS.items()}
        residual = np.diag([truth[f"{x} ~~ {x}"] for x in COLUMNS])
        residual[1, 3] = residual[3, 1] = truth["x2 ~~ x4"]
        if np.linalg.eigvalsh(residual)[0] > 0:
            break
    f = rng.normal(0, truth["f ~~ f"] ** 0.5, N)
    g = rng.normal(truth["g ~ f"] * f, truth["g ~~ g"] ** 0.5)
    common = np.column_stack([f, truth["f =~ x2"] * f, g, truth["g =~ x4"] * g])
    common = np.column_stack([common, truth["f =~ x5"] * f, truth["g =~ x6"] * g])
    rest = rng.multivariate_normal([truth[f"{x} ~ 1"] for x in COLUMNS], residual, N)
    return truth, pd.DataFrame(common + rest, columns=COLUMNS)


def main():
    priors = fa.Priors(terms={term: prior for term, (prior, _) in TERMS.items()})
    rng, ranks = np.random.default_rng(0), []
    warnings.simplefilter("ignore", fa.ConvergenceWarning)  # one short chain each
    for seed in range(REPLICATES):
        truth, rows = simulate(rng)
        options = {"draws": 300, "tune": 200, "chains": 1, "progressbar": False}
        posterior = fa.sample(rows, TEXT, priors=priors, random_seed=seed, **options).posterior
        draws = posterior["parameters"].sel(parameter=SHOWN).to_numpy()[0, ::3]
        below = np.sum(draws < [truth[term] for term in SHOWN], axis=0)
        ranks.append((below + rng.random(len(SHOWN))) / (len(draws) + 1))
    header("p-value of uniform ranks", *SHOWN)
    p_values = stats.kstest(np.array(ranks), "uniform").pvalue
    row("A prior on every term", *(f"{p:.2f}" for p in p_values))


if __name__ == "__main__":
    main()
