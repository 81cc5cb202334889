"""Simulation-based calibration of ψ and Σ under the default priors. Writes its figure to the docs.

It calls the sampler below `sample`, on data left unstandardised: priors that follow the data's
own scale are not priors that data can be simulated from.
"""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import fa_pymc as fa
from fa_pymc.core.gaussian.likelihood import log_density
from fa_pymc.core.problem import Problem
from fa_pymc.core.solvers.quasi_newton import climb, starting_point
from fa_pymc.data.standardized import Standardized
from fa_pymc.model.sampler.nuts import Settings, sample_posterior
from tests.benchmarks.common import header, row

REPLICATES, N, P, K = 400, 60, 6, 2
NAMES = ["ψ₁", "ψ₂", "Σ₁₁", "Σ₁₂", "Σ₃₄", "log |Σ|"]


def quantities(loadings, psi):
    S = loadings @ loadings.mT + psi[..., None] * np.eye(P)
    parts = (
        psi[..., 0],
        psi[..., 1],
        S[..., 0, 0],
        S[..., 0, 1],
        S[..., 2, 3],
        np.linalg.slogdet(S)[1],
    )
    return np.stack(parts, axis=-1)


def ranks(rng):
    scale = stats.invgamma(2, scale=0.5).rvs(random_state=rng) ** 0.5
    truth = fa.Parameters(
        rng.normal(0, scale, (P, K)), rng.gamma(2, 1 / 2, P), rng.normal(0, 10, P)
    )
    moments, one = fa.Moments.from_data(truth.simulate(N, rng)), np.ones(P)
    data = Standardized(N, N * one, 0 * one, one, one, moments.blocks, moments.rows)
    problem = Problem(data, K, priors=fa.Priors())
    start = starting_point(problem, moments.covariance.diagonal() / 2)._replace(mean=moments.mean)
    mode = climb(problem, partial(log_density, problem.for_mode()), start, 1e-6).point
    draws = sample_posterior(problem, [mode], Settings(500, 300, 2, None, False), rng).draws
    kept = quantities(draws.loadings, draws.uniquenesses).reshape(-1, len(NAMES))[10::10]
    return np.sum(kept < quantities(truth.loadings, truth.uniquenesses), axis=0)


results = np.array([ranks(rng) for rng in np.random.default_rng(0).spawn(REPLICATES)])
counts = [np.bincount(column // 10, minlength=10) for column in results.T]
header("Quantity", *(name.replace("|", "&#124;") for name in NAMES))
row("p-value of uniform ranks", *(f"{stats.chisquare(c).pvalue:.2f}" for c in counts))
figure, axes = plt.subplots(2, 3, figsize=(9, 4.6), layout="constrained", sharex=True, sharey=True)
for ax, name, heights in zip(axes.flat, NAMES, counts):
    ax.axhspan(*stats.binom(REPLICATES, 0.1).interval(0.99), color="0.88")
    ax.stairs(heights, np.arange(0, 101, 10), color="#0072B2", linewidth=2)
    ax.set_title(name)
figure.supxlabel("rank of the true value among 99 draws (grey: the 99% band for each bin)")
figure.supylabel("replicates")
figure.savefig("docs/figures/calibration.png")

header("n = 100, p = 300, k = 2", "coverage of 90% intervals", "estimated / true common variance")
rng, covered, ratios = np.random.default_rng(1), [], []
for _ in range(5):
    truth = fa.Parameters(rng.normal(0, 0.4, (300, 2)), rng.uniform(0.4, 1, 300))
    draws = fa.sample(
        truth.simulate(100, rng), 2, draws=500, chains=2, progressbar=False
    ).posterior["communalities"]
    common, (lower, upper) = (
        np.sum(truth.loadings**2, axis=1),
        np.quantile(draws, [0.05, 0.95], axis=(0, 1)),
    )
    covered.append(np.mean((lower < common) & (common < upper)))
    ratios.append(float(draws.mean()) / common.mean())
row(
    "five data sets",
    f"{min(covered):.0%} to {max(covered):.0%}",
    f"{min(ratios):.2f} to {max(ratios):.2f}",
)
