"""Simulation-based calibration under the default priors. Writes its figure to the docs.

The columns are centred but not scaled: priors that follow the data's own scale are not priors that
data can be simulated from. An argument gives the number of replicates, and a second one, `ordinal`
or `paths`, stops after the ordinal or the structural model.
"""

import sys
import warnings
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

import fa_pymc as fa
from fa_pymc.data.standardized import standardize
from fa_pymc.families.choose import family_of
from fa_pymc.families.ordinal.gibbs.chains import Chains
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.observations import observe
from tests.benchmarks.common import header, row

REPLICATES = int(sys.argv[1]) if sys.argv[1:] else 150
N, P, K = 100, 6, 2
COLUMNS = [f"x{j}" for j in range(1, P + 1)]
TEXT = "f =~ x1 + x2 + x3\ng =~ x4 + x5 + x6"
MODELS = {
    "Two factors": fa.FactorModel(K),
    "Confirmatory, with x1 ~~ x4": fa.FactorModel(TEXT + "\nx1 ~~ x4"),
    "Second of two groups, equal loadings": fa.FactorModel(TEXT, group="half", equal=["loadings"]),
}
NAMES = ["ψ₁", "Σ₁₁", "Σ₁₂", "Σ₁₄", "Σ₃₅", "log det Σ"]
PATHS = TEXT + "\nf ~ a*age\ng ~ b*f\nx2 ~ age\nindirect := a*b"
PATH_NAMES = ["f ~ age", "g ~ f", "x2 ~ age", "indirect", "f ~ age, standardised", "R² of g"]
N_ANSWERS = 50  # rows in each group
CUT_SCALE = 1.0  # in place of the default, under which nearly every data set lacks some answer
ORDINAL_NAMES = ["R²", "t1", "t2", "difference in means", "factor variance ratio", "ψ ratio"]


def centred_only(blocks, rows):
    data = standardize(blocks, rows)
    scale = data.scale
    blocks = tuple(
        replace(b, mean=b.mean * scale, covariance=b.covariance * np.outer(scale, scale))
        for b in data.blocks
    )
    return replace(data, scale=np.ones(len(scale)), blocks=blocks, rows=data.rows * scale)


def lkj(rng):
    """A 2 × 2 correlation matrix from LKJ(1)."""
    r = 2 * rng.beta(1, 1) - 1
    return np.array([[1, r], [r, 1]])


def from_prior(model, rng):
    """Each group's ψ and Σ."""
    loadings = rng.normal(0, stats.invgamma(2, scale=0.5).rvs(random_state=rng) ** 0.5, (P, K))
    if model.is_text:
        loadings *= np.kron(np.eye(K), np.ones((3, 1)))
    groups, log_variances = [], rng.normal(0, 1.5, (2, K))
    for group in range(2 if model.group else 1):
        psi = rng.gamma(2, 1 / 2, P)
        residual, factors = np.diag(psi), lkj(rng) if model.is_text else np.eye(K)
        if model.group:
            sd = np.exp((log_variances[group] - log_variances.mean(axis=0)) / 2)
            factors *= np.outer(sd, sd)
        if model.is_text and not model.group:
            residual[0, 3] = residual[3, 0] = lkj(rng)[0, 1] * np.sqrt(psi[0] * psi[3])
        groups.append((psi, loadings @ factors @ loadings.T + residual))
    return groups


def quantities(psi, sigma):
    cells = sigma[..., [0, 0, 0, 2], [0, 1, 3, 4]]
    return np.concatenate([psi[..., :1], cells, np.linalg.slogdet(sigma)[1][..., None]], axis=-1)


def ranks(model, rng):
    groups = from_prior(model, rng)
    values = np.vstack([rng.multivariate_normal(np.zeros(P), sigma, N) for _, sigma in groups])
    rows = pd.DataFrame(values, columns=COLUMNS)
    if model.group:
        rows["half"] = np.repeat(["a", "b"], N)
    tree = fa.sample(rows, model, draws=500, chains=2, cores=1, progressbar=False)
    psi, sigma = tree.posterior["uniquenesses"], fa.covariance_draws(tree)
    if model.group:
        psi, sigma = psi.sel(group="b"), sigma.sel(group="b")
    kept = quantities(psi.to_numpy(), sigma.to_numpy()).reshape(-1, len(NAMES))[10::10]
    return np.sum(kept < quantities(*groups[-1]), axis=0)


def ranks_of_paths(rng):
    """The disturbances have variance 1 under the prior, and the text's scale is the markers'."""
    scale = stats.invgamma(2, scale=0.5).rvs(random_state=rng) ** 0.5
    loadings, psi, (a, b, direct) = (
        rng.normal(0, scale, P),
        rng.gamma(2, 1 / 2, P),
        rng.normal(0, 2, 3),
    )
    age = stats.zscore(rng.standard_normal(N))
    f = a * age + rng.standard_normal(N)
    g = b * f + rng.standard_normal(N)
    values = np.repeat([f, g], 3, axis=0).T * loadings + rng.normal(0, np.sqrt(psi), (N, P))
    values[:, 1] += direct * age
    rows = pd.DataFrame(values, columns=COLUMNS).assign(age=age)
    draws = fa.sample(
        rows, PATHS, draws=250, tune=300, chains=2, cores=1, progressbar=False
    ).posterior
    stated = draws["parameters"].sel(parameter=["f ~ age", "g ~ f", "x2 ~ age", "indirect"])
    unit, share = draws["standardized"].sel(term="f ~ age"), draws["r_squared"].sel(outcome="g")
    kept = np.dstack([stated, unit, share]).reshape(-1, len(PATH_NAMES))[5::5]
    of_f, of_g, explained = loadings[0], loadings[3], b**2 * (1 + a**2)
    truth = [a * of_f, b * of_g / of_f, direct, a * b * of_g]
    truth += [np.sign(of_f) * a / np.hypot(1, a), explained / (1 + explained)]
    return np.sum(kept < truth, axis=0)


def answers_from_prior(rng, size=20):
    """Two groups' answers to four items, and their μ, Σ and thresholds.

    Every answer is given, and no item is constant in a group. Such conditions on the data alone
    leave the ranks uniform.
    """
    while True:
        scale = stats.invgamma(2, scale=0.5).rvs((size, 1, 1), random_state=rng) ** 0.5
        loadings, psi = scale * rng.normal(size=(size, 1, 4)), rng.gamma(2, 1 / 2, (size, 2, 4))
        means, logs = rng.normal(0, [[[[1]]], [[[1.5]]]], (2, size, 2, 1))
        spreads = np.exp((logs - logs.mean(axis=1, keepdims=True)) / 2)
        cuts = np.sort(rng.normal(0, CUT_SCALE, (size, 4, 2))) * psi.prod(axis=1)[..., None] ** 0.25
        cuts += (loadings * means).mean(axis=1)[..., None]
        factors = means + spreads * rng.normal(size=(size, 2, N_ANSWERS))
        responses = factors[..., None] * loadings[:, None]
        responses += np.sqrt(psi)[:, :, None] * rng.normal(size=responses.shape)
        answers = np.sum(responses.reshape(size, -1, 4, 1) > cuts[:, None], axis=-1)
        is_whole = np.all([(answers == answer).any(axis=1) for answer in range(3)], axis=(0, 2))
        is_whole &= np.ptp(answers.reshape(size, 2, -1, 4), axis=2).all(axis=(1, 2))
        if is_whole.any():
            parts = answers, loadings * means, (loadings * spreads) ** 2, psi, cuts
            return [part[is_whole.argmax()] for part in parts]


def ordinal_quantities(mean, common, psi, cuts):
    """Of an item in both groups (2, ...), in terms that need no unit and no origin."""
    spread = np.sqrt(common + psi)
    in_second = [common[1] / spread[1] ** 2, *((cuts - mean[1]) / spread[1])]
    return [*in_second, (mean[1] - mean[0]) / spread[0], common[1] / common[0], psi[1] / psi[0]]


def ranks_of_answers(rng):
    model = fa.FactorModel(
        "f =~ x1 + x2 + x3 + x4", group="half", equal=["thresholds", "loadings", "intercepts"]
    )
    answers, mean, common, psi, cuts = answers_from_prior(rng)
    rows = pd.DataFrame(answers, columns=COLUMNS[:4]).assign(half=np.repeat(["a", "b"], N_ANSWERS))
    # The chain starts from a plain model, since a first fit would cost more than the sampling.
    data = observe(rows, model).moments
    sampler = family_of(data, model).sampler
    target = sampler.augmented(sampler.pose(data, model, fa.Priors()), data, model)
    chain = Chains.at(target, target.start(target.plain), [rng], lambda run: [run(0)])
    chain.tune(300)
    draws = chain.run(99, n_sweeps=20)
    theta, drawn_cuts = target.responses.as_stated(draws.theta[0], draws.cuts[0])
    matrices = target.problem.table.matrices(theta)
    parts = matrices.mean(), matrices.communalities(), matrices.uniquenesses
    kept = ordinal_quantities(*(part[..., 1].T for part in parts), drawn_cuts[:, 1, 1, 1:-1].T)
    truth = ordinal_quantities(mean[:, 1], common[:, 1], psi[:, 1], cuts[1])
    ranks = np.sum(np.transpose(kept) < truth, axis=0)
    print("ranks:", *ranks, file=sys.stderr)
    return ranks


def histograms(title, ranks_of, standardized=centred_only):
    """Each quantity's counts in ten bins of ranks. It prints their p-values."""
    with (
        patch("fa_pymc.data.moments.standardize", standardized),
        # The first fit only orients the draws, and its solver expects scaled columns.
        patch("fa_pymc.workflow.bayes.sample.fit_model", partial(fit_model, n_starts=2)),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", fa.ConvergenceWarning)  # such runs count too
        results = [ranks_of(rng) for rng in np.random.default_rng(0).spawn(REPLICATES)]
    counts = [np.bincount(column // 10, minlength=10) for column in np.transpose(results)]
    row(title, *(f"{stats.chisquare(heights).pvalue:.2f}" for heights in counts))
    return counts


header("p-value of uniform ranks", *ORDINAL_NAMES)
with (
    fa.progress.silenced(),
    patch("fa_pymc.families.ordinal.gibbs.chains.CUT_SCALE", CUT_SCALE),
):
    histograms("Ordinal items in two groups", ranks_of_answers, standardize)
if "ordinal" in sys.argv:
    sys.exit()

header("p-value of uniform ranks", *PATH_NAMES)
histograms("Structural model", ranks_of_paths)
if "paths" in sys.argv:
    sys.exit()

figure, grid = plt.subplots(3, 6, figsize=(11, 5.4), layout="constrained", sharex=True, sharey=True)
header("p-value of uniform ranks", *NAMES)
for (title, model), axes in zip(MODELS.items(), grid):
    counts = histograms(title, partial(ranks, model))
    axes[0].set_ylabel(title.replace(", ", ",\n"), fontsize=9)
    for ax, heights in zip(axes, counts):
        ax.axhspan(*stats.binom(REPLICATES, 0.1).interval(0.99), color="0.88")
        ax.stairs(heights, np.arange(0, 101, 10), color="#0072B2", linewidth=2)
for ax, name in zip(grid[0], NAMES):
    ax.set_title(name)
figure.supxlabel("rank of the true value among 99 draws (grey: the 99% band for each bin)")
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
