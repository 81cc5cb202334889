"""A t model given its covariates, against SciPy's density of the residuals."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fa_pymc as fa
from tests.helpers import QUIET

N, Y, X = 300, [*"abc"], ["dummy", "skewed"]
TEXT = "f =~ a + b + c\nf ~ dummy + skewed"
MODEL = fa.FactorModel(TEXT, family="student")
WEIGHTS = 1.0 + np.arange(N) % 3


@cache
def data(has_gaps=False):
    rng = np.random.default_rng(5)
    x = np.column_stack([rng.random(N) < 0.2, rng.lognormal(0, 1, N)])
    noise = np.outer(rng.normal(size=N), [1, 0.8, 0.7]) + 0.6 * rng.normal(size=(N, 3))
    y = np.outer(x @ [0.8, 0.3], [1, 0.8, 0.7]) + noise / np.sqrt(rng.chisquare(4, (N, 1)) / 4)
    if has_gaps:
        y[:30, 0] = y[27:50, 1] = y[27:29, 2] = np.nan  # two observations have only covariates
    return pd.DataFrame(np.column_stack([y, x]), columns=Y + X)


def densities(rows, intercepts, slopes, scale, nu):
    residuals = rows[Y].to_numpy() - intercepts - rows[X].to_numpy() @ slopes
    seen, found = ~np.isnan(residuals), np.zeros(len(rows))
    for pattern in np.unique(seen[seen.any(axis=1)], axis=0):
        own = (seen == pattern).all(axis=1)
        t = stats.multivariate_t(shape=scale[np.ix_(pattern, pattern)], df=nu)
        found[own] = t.logpdf(residuals[own][:, pattern])
    return found


def mimic(v):
    """The intercepts, two loadings, two paths, and the logarithms of four variances and ν."""
    loadings = np.append(1, v[3:5])
    scale = np.exp(v[7]) * np.outer(loadings, loadings) + np.diag(np.exp(v[8:11]))
    return v[:3], np.outer(v[5:7], loadings), scale, np.exp(v[-1])


def saturated(v):
    root = np.eye(3)
    root[np.tril_indices(3)] += v[9:15]
    return v[:3], v[3:9].reshape(2, 3), root @ root.T, np.exp(v[-1])


def baseline(v):
    return v[:3], np.zeros((2, 3)), np.diag(np.exp(v[3:6])), np.exp(v[-1])


def maximum(rows, weights, form, size):
    """The maximum, where it is, and there the observed information and the score's covariance."""

    def by_row(v):
        return weights * densities(rows, *form(v))

    start = np.append(np.full(size - 1, 0.1), 1.5)
    v = optimize.minimize(lambda v: -by_row(v).mean(), start, options={"gtol": 1e-6}).x
    steps = 1e-4 * np.eye(size)

    def scores(v):
        return np.array([by_row(v + step) - by_row(v - step) for step in steps]) / 2e-4

    at = scores(v)
    information = [(at - scores(v + step)).sum(axis=1) / 1e-4 for step in steps]
    return by_row(v).sum(), v, np.array(information), at @ at.T


def paths(fit):
    return fit.table().query("op == '~'")


def test_a_weighted_fit_with_missing_values_is_that_of_a_generic_optimiser():
    rows, weights = data(True), WEIGHTS / WEIGHTS.mean()
    fit = fa.fit(rows, MODEL, weights=WEIGHTS)
    found = [maximum(rows, weights, *one) for one in [(mimic, 12), (saturated, 16), (baseline, 7)]]
    (height, v, information, meat), (highest, *_), (lowest, *_) = found
    assert_allclose(fit.log_likelihood, height, atol=1e-5)
    assert_allclose([*paths(fit)["estimate"], np.log(fit.nu)], v[[5, 6, -1]], atol=1e-3)
    bread = np.linalg.inv(information)
    assert_allclose(paths(fit)["se"], np.sqrt(np.diag(bread @ meat @ bread))[5:7], rtol=2e-3)
    assert_allclose(fa.log_likelihood(fit, rows), densities(rows, *mimic(v)).sum(), atol=0.01)

    chi_square, of_baseline = 2 * (highest - height), 2 * (highest - lowest)
    assert (fit.df, fit.indices.n_parameters) == (4, 12)
    assert_allclose(fit.indices.chi_square, chi_square, atol=1e-4)
    assert_allclose(fit.indices.tli, (of_baseline / 9 - chi_square / 4) / (of_baseline / 9 - 1))
    traces = [np.trace(np.linalg.solve(*one[2:])) for one in found]
    scaled = chi_square * 4 / (traces[1] - traces[0])
    assert_allclose(fit.indices.chi_square_scaled, scaled, rtol=5e-3)


def test_every_standardised_loading_is_that_of_the_variances():
    fit = fa.fit(data(), MODEL)
    table = fit.table().set_index(["lhs", "op", "rhs"]).sort_index()
    estimate, inflation = table["estimate"], fit.nu / (fit.nu - 2)
    loadings, slopes = estimate["f", "=~"].to_numpy(), estimate["f", "~"][X]
    variance = slopes @ data()[X].cov(ddof=0) @ slopes + inflation * estimate["f", "~~", "f"]
    common = loadings**2 * variance
    shares = common / (common + inflation * np.array([estimate[y, "~~", y] for y in Y]))
    unit = fit.standardized()
    assert_allclose(table["standardized"]["f", "=~"] ** 2, shares)
    assert_allclose(unit.loadings["f"][Y] ** 2, shares)
    assert_allclose(unit.communalities[Y], shares)
    assert_allclose(fa.reliability(fit)["ave"], shares.mean())
    assert_allclose(inflation * fit.loadings["f"][Y] ** 2, common)


def test_a_huge_nu_gives_the_normal_fit():
    rows = data(True).assign(g=np.arange(N) % 2)
    rows[Y] = rows[Y].clip(-3, 5)
    normal = fa.fit(rows, fa.FactorModel(TEXT, group="g", equal="loadings"))
    model = replace(normal.model, definition=TEXT + "\nnu == 10000", family="student")
    fit = fa.fit(rows, model)
    assert fit.df == normal.df
    assert_allclose(fit.log_likelihood, normal.log_likelihood, atol=0.1)
    for column in ("estimate", "se"):
        assert_allclose(paths(fit)[column], paths(normal)[column], atol=2e-3)
    for index in ("chi_square", "cfi", "srmr"):
        assert_allclose(getattr(fit.indices, index), getattr(normal.indices, index), rtol=0.01)
    ours, theirs = (one.modification_indices()["mi"].nlargest(5) for one in (fit, normal))
    assert_allclose(ours, theirs, rtol=0.01)


def test_groups_add_up_if_they_share_nothing():
    rows, model = data().assign(g=np.arange(N) % 2), replace(MODEL, definition=TEXT + "\nnu == 4")
    fit = fa.fit(rows, replace(model, group="g"), weights=WEIGHTS)
    apart = [fa.fit(rows[g::2], model, weights=WEIGHTS[g::2]) for g in range(2)]
    assert_allclose(fit.indices.chi_square, sum(one.indices.chi_square for one in apart), atol=1e-4)
    for view, one in zip(fit.groups.values(), apart):
        assert_allclose(view.log_likelihood, one.log_likelihood)


def test_an_extreme_covariate_on_the_regression_line_is_no_outlier():
    fit = fa.fit(data(), MODEL)
    sigma = fit.covariance
    moved = data().copy()
    moved.loc[0, "skewed"] += 40
    moved.loc[0, Y] += 40 * np.linalg.solve(sigma.loc[X, X], sigma.loc[X, Y])[1]
    assert_allclose(fa.log_likelihood(fit, moved), fit.log_likelihood)


def test_compare_prefers_the_t_on_the_same_covariates():
    table = fa.compare(data(), models={"normal": TEXT, "t": MODEL}, loo=False)
    assert table["recommended"].to_dict() == {"normal": False, "t": True}
    assert_allclose(table.loc["t", "aic"], fa.fit(data(), MODEL).indices.aic)


def test_verify_passes_in_groups_with_missing_values():
    rows = data(True).assign(g=np.arange(N) % 2)
    assert fa.verify(rows, replace(MODEL, group="g", equal="loadings")).failures == []


@pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning")
def test_replicates_keep_the_covariates_which_do_not_widen_them():
    posterior = fa.sample(data(), MODEL, draws=200, chains=2, **QUIET)
    fit, checks = fa.fit(data(), MODEL), fa.predictive_checks(posterior, draws=100)
    assert checks.concerns == []
    assert not checks.worst_pairs[["first", "second"]].isin(X).all(axis=1).any()
    drawn = fa.extend(posterior, "posterior_predictive").posterior_predictive["y"]
    assert_allclose(drawn.sel(indicator=X) - data()[X].to_numpy(), 0, atol=1e-9)
    spread = (
        abs(drawn - drawn.median(["chain", "draw"])).sel(indicator="a").median(["chain", "draw"])
    )
    extreme = data()["skewed"].nlargest(5).index
    assert_allclose(spread[extreme].mean(), spread.mean(), rtol=0.2)
    draws = posterior.posterior.sel(indicator="b", factor="f")
    assert_allclose(draws["nu"].median(), fit.nu, rtol=0.2)
    unit = draws["loadings"] / np.sqrt(draws["communalities"] + draws["uniquenesses"])
    assert_allclose(unit, draws["standardized"].sel(term="f =~ b"))
    assert_allclose(fa.reliability(posterior)["ave"], fa.reliability(fit)["ave"], atol=0.015)


def test_parameters_and_determinacy_are_on_the_scale_of_the_standardised_column():
    fit = fa.fit(data(), MODEL)
    assert_allclose(fit.parameters.covariance, fit.covariance, atol=1e-6)
    table = fit.table().set_index(["lhs", "op", "rhs"])["standardized"].sort_index()
    information = np.sum(1 / (table["f", "=~"].to_numpy() ** -2 - 1))
    left = 1 / (1 / table["f", "~~", "f"] + information)  # of f's variance, given an observation
    assert_allclose(fit.determinacy, np.sqrt(1 - left), rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("text", [TEXT, "f =~ a + b + c\na ~ dummy + skewed\nnu == 4"])
def test_prior_draws_and_build_model_are_on_that_scale_too(text, tmp_path):
    model = replace(MODEL, definition=text)
    built = fa.build_model(data(), model)
    drawn = pm.sample_prior_predictive(
        20, built, var_names=[v.name for v in built.deterministics + built.free_RVs], random_seed=0
    ).prior.to_dataset()
    drawn = drawn if "nu" in drawn else drawn.assign(nu=4 + 0 * drawn["chain"] * drawn["draw"])
    spread = drawn["loadings"].sel(indicator="skewed", factor="skewed")
    assert_allclose(
        spread**2, data()["skewed"].var(ddof=0) * (1 - 2 / drawn["nu"]).clip(0), 0, 1e-5
    )
    adopted = fa.adopt(xr.DataTree.from_dict({"posterior": drawn}), data(), model=model)
    fa.save(adopted, tmp_path / "draws.nc")
    of_f = {"indicator": "b", "factor": "f"}
    assert_allclose(
        abs(adopted.posterior["loadings"].sel(of_f)), abs(drawn["loadings"].sel(of_f)), 1e-5
    )
    prior = fa.sample_prior(data(), model, draws=20).prior
    for draws in (fa.load(tmp_path / "draws.nc").posterior.sel(of_f), prior.sel(of_f)):
        unit = draws["loadings"] / np.sqrt(draws["communalities"] + draws["uniquenesses"])
        assert_allclose(unit, draws["standardized"].sel(term="f =~ b"), 1e-6)
