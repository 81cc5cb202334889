"""The ordered-probit posterior, against importance sampling with the factors summed on a grid."""

from itertools import product

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fa_pymc as fa
from tests.workflow.ordinal.cases import TWO, latent_responses, two_factors

QUIET = {"progressbar": False, "cores": 1}


def grid(k, size):
    nodes, weights = special.roots_hermitenorm(size)
    places = np.array(list(product(range(size), repeat=k)))
    return nodes[places], (weights / weights.sum())[places].prod(axis=1)


def stacked(tree, name):
    values = tree.posterior[name].to_numpy()
    return values.reshape(-1, *values.shape[2:])


def exact_moments(rows, free, tree, n_nodes):
    """The means and spreads of the loadings, thresholds and any correlation, for binary items.

    The draws only shape the proposal: the weights hold the model as the manual states it.
    """
    rng, (p, k), size = np.random.default_rng(0), free.shape, 12_000
    spreads = np.sqrt(stacked(tree, "uniquenesses"))
    drawn = [
        np.arcsinh(stacked(tree, "loadings")[:, free] / spreads),
        stacked(tree, "thresholds")[..., 0],
    ]
    if k == 2:
        drawn.append(np.arctanh(stacked(tree, "factor_correlation")[:, 0, 1:]))
    drawn = np.hstack(drawn)
    proposal = stats.multivariate_t(drawn.mean(axis=0), np.cov(drawn.T), df=4, seed=rng)
    points = proposal.rvs(size)
    slopes, stretch, rho = (
        np.sinh(points[:, :p]),
        np.cosh(points[:, :p]),
        np.tanh(points[:, 2 * p :]),
    )
    cuts = points[:, p : 2 * p] * stretch

    hidden = np.sqrt(rng.gamma(2, 1 / 2, (10, size, p)))  # √ψ, from its prior
    of_slopes = stats.multivariate_t(np.zeros(p), np.eye(p) / 4, df=4).pdf(slopes * hidden)
    log_weights = np.log(np.mean(of_slopes * hidden.prod(axis=-1), axis=0))
    log_weights += np.sum(stats.norm(0, 5).logpdf(cuts) + 2 * np.log(stretch), axis=1)
    log_weights += 2 * np.log1p(-(rho**2)).sum(axis=1)  # LKJ(2), and the Jacobian of tanh
    log_weights -= proposal.logpdf(points)

    nodes, weights = grid(k, n_nodes)
    patterns, counts = np.unique(rows, axis=0, return_counts=True)
    for some in np.array_split(np.arange(size), 20):
        factors = np.tile(nodes, (len(some), 1, 1))
        if k == 2:
            factors[..., 1] = rho[some] * nodes[:, 0] + np.sqrt(1 - rho[some] ** 2) * nodes[:, 1]
        predictors = factors[..., free.argmax(axis=1)] * slopes[some, None] - cuts[some, None]
        chances = special.ndtr(predictors).clip(1e-14, 1 - 1e-14)
        given = np.exp(np.log(chances) @ patterns.T + np.log1p(-chances) @ (1 - patterns.T))
        log_weights[some] += np.log(weights @ given) @ counts

    shares = special.softmax(log_weights)
    assert 1 / np.sum(shares**2) > 1000
    values = np.hstack([slopes / stretch, points[:, p : 2 * p], rho])
    return shares @ values, np.sqrt(shares @ (values - shares @ values) ** 2)


@pytest.mark.parametrize(
    ("model", "free", "n_nodes"),
    [(1, np.ones((6, 1), bool), 21), (TWO, np.repeat(np.eye(2, dtype=bool), 3, axis=0), 11)],
)
def test_the_posterior_is_exact(model, free, n_nodes):
    """With so few rows the priors matter, and so would a wrong Jacobian in any step."""
    responses = latent_responses(70, 0.75 * free, seed=2, correlation=0.4)
    rows = 1 * (responses > np.linspace(-0.6, 0.6, 6))
    priors = fa.Priors(lkj_eta=2)  # a flat one has tails too long for `exact_moments`
    tree = fa.sample(rows, model, priors=priors, draws=200, tune=100, chains=24, **QUIET)
    drawn = [stacked(tree, "loadings")[:, free], stacked(tree, "thresholds")[..., 0]]
    if model == TWO:
        drawn.append(stacked(tree, "factor_correlation")[:, 0, 1:])
    mean, spread = exact_moments(rows, free, tree, n_nodes)
    assert_allclose((np.hstack(drawn).mean(axis=0) - mean) / spread, 0, atol=0.13)
    assert_allclose(np.hstack(drawn).std(axis=0), spread, rtol=0.12)


@pytest.fixture(scope="module")
def mixed():
    """Three categories, a boolean, a continuous column in large units, and missing cells."""
    responses = latent_responses(250, 0.75 * np.repeat(np.eye(2), 3, axis=0), 0, correlation=0.4)
    rows = two_factors(250, 0).assign(q2=responses["q2"] > 0.3, q6=50 + 10 * responses["q6"])
    return rows.assign(
        q1=rows["q1"].mask(rows.index % 7 == 0), q6=rows["q6"].mask(rows.index % 9 == 0)
    )


@pytest.fixture(scope="module")
def tree(mixed):
    return fa.sample(mixed, TWO, draws=150, tune=100, **QUIET)


def on_grid(tree, rows, draw):
    """The factors (m, 2) of a fine grid, and each one's joint density with each row (n, m)."""
    at, (nodes, weights) = tree.posterior.isel(chain=0, draw=draw), grid(2, 50)
    factors = nodes @ np.linalg.cholesky(at["factor_correlation"].to_numpy()).T
    joint = np.tile(weights, (len(rows), 1))
    for name, column in rows.dropna(axis=1, how="all").items():
        own, values = at.sel(indicator=name), column.dropna().astype(float)
        predictor = own["mean"].item() + factors @ own["loadings"].to_numpy()
        given = stats.norm(predictor, own["uniquenesses"].item() ** 0.5)
        if name == "q6":
            joint[column.notna()] *= given.pdf(values.to_numpy()[:, None])
            continue
        cuts = np.r_[-np.inf, at["thresholds"].sel(indicator=name).dropna("threshold"), np.inf]
        joint[column.notna()] *= np.diff(given.cdf(cuts[:, None]), axis=0)[
            values.astype(int) - (name != "q2")
        ]
    return factors, joint


def test_it_agrees_with_the_fit_and_says_how_columns_were_treated(mixed, tree):
    fit, draws = fa.fit(mixed, TWO), tree.posterior.to_dataset()
    for name in ("loadings", "thresholds", "mean"):
        fitted = getattr(fit, name).reindex(mixed.columns).to_numpy()
        gap = draws[name].mean(("chain", "draw")) - fitted
        assert not (np.abs(gap) > draws[name].std(("chain", "draw")) + 1e-9).any()
    assert tree.attrs["variables"] == "Ordinal: q1, q2, q3, q4 and q5. Continuous: q6."
    assert fa.diagnose(tree).ok
    assert_allclose(fa.reliability(tree)["omega"], fa.reliability(fit)["omega"], atol=0.04)


def test_each_rows_likelihood_matches_a_fine_grid(mixed, tree):
    for draw in (1, 70):
        exact = np.log(on_grid(tree, mixed, draw)[1].sum(axis=1))
        assert_allclose(tree.log_likelihood["y"][0, draw], exact, atol=5e-3)
    assert az.loo(tree).p == pytest.approx(17, abs=4)  # the number of parameters


def test_factor_scores_match_a_fine_grid(mixed, tree):
    rows, moments = mixed[:8], []
    for draw in range(0, 150, 10):
        factors, joint = on_grid(tree, rows, draw)
        moments.append([joint @ factors**m / joint.sum(axis=1, keepdims=True) for m in (1, 2)])
    mean, square = np.mean(moments, axis=0)
    scores = fa.factor_scores(tree, rows.iloc[:, ::-1])
    assert_allclose(scores.mean(("chain", "draw")), mean, atol=0.12)
    assert_allclose(scores.std(("chain", "draw")), np.sqrt(square - mean**2), rtol=0.15)


def test_replicates_are_answers_like_the_data(mixed, tree):
    replicates = tree.posterior_predictive["y"]
    assert set(np.unique(replicates.sel(indicator="q3"))) == {1, 2, 3}
    assert_allclose(replicates.mean(("chain", "draw", "row")), mixed.mean(), rtol=0.04)
    assert set(np.unique(tree.prior_predictive["y"].sel(indicator="q2"))) == {0, 1}


def test_a_saved_and_sorted_posterior_is_the_same(tree, tmp_path):
    fa.save(tree, tmp_path / "posterior.nc")
    loaded = fa.load(tmp_path / "posterior.nc").isel(indicator=[5, 4, 3, 2, 1, 0])
    again = fa.extend(loaded, "log_likelihood")
    assert_allclose(again.log_likelihood["y"], tree.log_likelihood["y"])


def test_the_checks_pass_the_true_model_and_catch_a_missing_factor(tree):
    assert fa.predictive_checks(tree, draws=150).concerns == []
    too_few = fa.sample(two_factors(400, 1), 1, draws=150, tune=100, **QUIET)
    assert not fa.predictive_checks(too_few, draws=150).residuals_ok


def test_imputed_answers_follow_the_rest_of_the_row(mixed, tree):
    filled, is_missing = fa.impute(tree).sel(indicator="q1"), mixed["q1"].isna().to_numpy()
    assert (filled[..., ~is_missing] == mixed["q1"].dropna().to_numpy()).all()
    gaps = mixed[is_missing]
    expected = []
    for draw in range(0, 150, 10):
        each = [on_grid(tree, gaps.assign(q1=answer), draw)[1].sum(axis=1) for answer in (1, 2, 3)]
        expected.append(np.array([1, 2, 3]) @ each / np.sum(each, axis=0))
    found = filled[..., is_missing].mean(("chain", "draw"))
    assert_allclose(found, np.mean(expected, axis=0), atol=0.12)
    continuous = fa.impute(tree, mixed.iloc[:10, ::-1], draws=50).sel(indicator="q6")
    assert_allclose(continuous[0, 0, 1:9], mixed["q6"][1:9])
    assert 6 < continuous[..., 0].std() < 10  # between its residual spread and its whole one


def test_the_pymc_model_has_this_likelihood(mixed):
    model = fa.build_model(mixed, TWO)
    point = model.initial_point()
    point["factors_std"] = np.random.default_rng(0).standard_normal((250, 2))
    names = ["loadings", "factor_correlation", "uniquenesses", "mean", "thresholds"]
    outputs = model.replace_rvs_by_values([model[name] for name in names])
    compiled = model.compile_fn(
        [*outputs, model.observedlogp],
        inputs=model.value_vars,
        mode="FAST_COMPILE",
        on_unused_input="ignore",
    )
    loadings, correlation, uniquenesses, mean, thresholds, found = compiled(point)
    predictors = mean + point["factors_std"] @ np.linalg.cholesky(correlation).T @ loadings.T
    given, values = stats.norm(predictors, uniquenesses**0.5), mixed.astype(float).to_numpy()
    expected = np.nansum(given.logpdf(values)[:, 5] + np.log(mixed["q6"].std(ddof=0)))
    for j, own in enumerate(thresholds[:5]):
        cuts = np.r_[-np.inf, own[~np.isnan(own)], np.inf]
        seen = np.flatnonzero(~np.isnan(values[:, j]))
        chances = np.diff(given.cdf(cuts[:, None, None])[..., j], axis=0)
        expected += np.log(chances[values[seen, j].astype(int) - (j != 1), seen]).sum()
    assert found == pytest.approx(expected)
