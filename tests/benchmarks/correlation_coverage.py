"""How often 95% posterior intervals cover high correlations of factors, in samples of 150."""

import sys
import warnings

import numpy as np
import pandas as pd

import fa_pymc as fa
from tests.benchmarks.common import header, row

N_OBS, N_ITEMS, LOADING = 150, 4, 0.7  # items for each factor
SHORT = {"draws": 400, "tune": 300, "chains": 1, "progressbar": False}


def factor_correlation(k, pair, others):
    """The first two factors correlate by `pair`, and all else by `others`."""
    matrix = np.full((k, k), others) + (1 - others) * np.eye(k)
    matrix[0, 1] = matrix[1, 0] = pair
    return matrix


def covered(truth, priors, rng):
    """The share of intervals that cover, among the highest correlations, and their mean error."""
    k = len(truth)
    factors = rng.multivariate_normal(np.zeros(k), truth, N_OBS)
    noise = np.sqrt(1 - LOADING**2) * rng.standard_normal((N_OBS, k * N_ITEMS))
    rows = pd.DataFrame(LOADING * np.repeat(factors, N_ITEMS, axis=1) + noise).add_prefix("y")
    items = rows.columns.to_numpy().reshape(k, N_ITEMS)
    text = "\n".join(f"f{i} =~ {' + '.join(own)}" for i, own in enumerate(items))
    posterior = fa.sample(rows, text, priors=priors, **SHORT).posterior
    draws = posterior["factor_correlation"].to_numpy()[0][:, np.triu(truth == truth[0, 1])]
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    return np.mean((low <= truth[0, 1]) & (truth[0, 1] <= high)), draws.mean() - truth[0, 1]


def measure(k, pair, others, eta, samples):
    rng, truth = np.random.default_rng(0), factor_correlation(k, pair, others)
    found = [covered(truth, fa.Priors(lkj_eta=eta), rng) for _ in range(samples)]
    coverage, bias = np.mean(found, axis=0)
    row(k, pair, others, f"LKJ({eta:g})", samples, f"{coverage:.1%}", f"{bias:+.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", fa.ConvergenceWarning)
    header("Factors", "one pair", "the others", "prior", "samples", "coverage", "bias")
    for design in [(2, 0.9, 0), (2, 0.95, 0), (5, 0.9, 0.4), (5, 0.95, 0.4), (5, 0.9, 0.9)]:
        measure(*design, fa.Priors().lkj_eta, int(sys.argv[1]) if sys.argv[1:] else 200)
