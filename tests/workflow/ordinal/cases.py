"""Simulated answers."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

TWO = "f =~ q1 + q2 + q3\ng =~ q4 + q5 + q6"


def latent_responses(n, loadings, seed, correlation=0.0):
    """Of variance 1, for loadings (p, k) on factors that all correlate alike."""
    rng, (p, k) = np.random.default_rng(seed), loadings.shape
    total = loadings @ np.linalg.cholesky(correlation + (1 - correlation) * np.eye(k))
    noise = rng.standard_normal((n, p)) * np.sqrt(1 - np.vecdot(total, total))
    values = rng.standard_normal((n, k)) @ total.T + noise
    return pd.DataFrame(values, columns=[f"q{j + 1}" for j in range(p)])


def easy_and_hard(seed, n=600):
    """Twelve binary items with one factor, whose Pearson correlations suggest two."""
    responses = latent_responses(n, np.full((12, 1), 0.8), seed)
    return 1 * (responses > ndtri(np.linspace(0.08, 0.92, 12)))


def two_factors(n, seed, cuts=(-0.6, 0.5)):
    responses = latent_responses(n, 0.75 * np.repeat(np.eye(2), 3, axis=0), seed, correlation=0.4)
    return responses.apply(lambda column: 1 + np.searchsorted(cuts, column))


def rated(n, loadings, difficulties, seed, mean=0.0, points=5):
    """Answers on one factor. An item of difficulty 0 is symmetric, and one of 1.2 has a floor."""
    loadings = np.broadcast_to(loadings, len(difficulties))
    responses = latent_responses(n, loadings[:, None], seed) + mean * loadings - difficulties
    cuts = np.linspace(-2, 2, points + 1)[1:-1]
    return responses.apply(lambda column: 1 + np.searchsorted(cuts, column))


def rated_in_groups(n, loadings, difficulties, seed, difference, points=5):
    """Perfectly invariant items, in two groups of n whose factor means differ."""
    parts = [
        rated(n, loadings, difficulties, [seed, g], g * difference, points).assign(g=g)
        for g in (0, 1)
    ]
    return pd.concat(parts, ignore_index=True)
