"""Imputation and held-out densities, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fa_pymc as fa

NAMES = [f"x{j}" for j in range(1, 7)]
TABLE = fa.datasets.holzinger_swineford(covariates=True)[[*NAMES, "school"]]
TEXT = "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6\nx1 ~~ x4"
MODELS = {
    "exploratory": fa.FactorModel(2),
    "groups": fa.FactorModel(TEXT, group="school", equal=["loadings", "intercepts"]),
    "student": fa.FactorModel(1, family="student"),
}
QUICK = {"draws": 1000, "chains": 2, "cores": 1, "progressbar": False}

NEW = TABLE.iloc[[0, 1, 299, 300]].set_axis(list("abcd")).iloc[:, ::-1].copy()
NEW.loc["a", ["x1", "x5"]] = NEW.loc["c", "x4"] = NEW.loc["d", NAMES] = np.nan
NEW.loc["c", "x2"] = -5  # so far out that a t row's other cells are much less sure


def data_for(model):
    return TABLE if model.group else TABLE[NAMES]


def conditional(row, mean, covariance):
    """The mean and covariance of the missing cells, and the observed cells' squared distance."""
    gap = np.isnan(row)
    precision, residual = np.linalg.inv(covariance[~gap][:, ~gap]), (row - mean)[~gap]
    slopes = covariance[gap][:, ~gap] @ precision
    left = covariance[gap][:, gap] - slopes @ covariance[~gap][:, gap]
    return mean[gap] + slopes @ residual, left, residual @ precision @ residual


@pytest.fixture(scope="module", params=MODELS)
def posterior(request):
    return fa.sample(data_for(MODELS[request.param]), MODELS[request.param], **QUICK)


def moments_at(posterior, label, draw):
    at = posterior.posterior.to_dataset().assign(sigma=fa.covariance_draws(posterior))
    at = at.isel(chain=0, draw=draw)
    if "group" in at.dims:
        at = at.sel(group=NEW.loc[label, "school"])
    return at["mean"].to_numpy(), at["sigma"].to_numpy(), float(at.get("nu", np.inf))


@pytest.mark.parametrize("kind", MODELS)
def test_a_fit_fills_gaps_with_conditional_means_and_changes_nothing_else(kind):
    fit, before = fa.fit(data_for(MODELS[kind]), MODELS[kind]), NEW.copy()
    filled = fa.impute(fit, NEW)
    pd.testing.assert_frame_equal(NEW, before)
    pd.testing.assert_frame_equal(filled.where(NEW.notna()), NEW, check_exact=True)
    for label in "acd":
        own, row = (
            fit.groups.get(NEW.loc[label, "school"], fit),
            NEW.loc[label, NAMES].astype(float),
        )
        expected, _, _ = conditional(row.to_numpy(), own.mean.to_numpy(), own.covariance.to_numpy())
        assert filled.loc[label, NAMES][row.isna()].tolist() == pytest.approx(expected, abs=1e-7)


def test_arrays_nullable_columns_and_rows_without_a_group():
    fit = fa.fit(TABLE[NAMES], 2)
    expected = fa.impute(fit, NEW)[NAMES].to_numpy()
    assert fa.impute(fit.standardized(), NEW[NAMES].to_numpy()).to_numpy() == pytest.approx(
        expected
    )
    assert fa.impute(fit, NEW.convert_dtypes())[NAMES].to_numpy() == pytest.approx(expected)
    with pytest.raises(ValueError, match="lacks x3"):
        fa.impute(fit, NEW.drop(columns="x3"))
    ungrouped = NEW.assign(school=[None, *NEW["school"][1:]])
    filled = fa.impute(fa.fit(TABLE, MODELS["groups"]), ungrouped)
    assert filled[NAMES].isna().sum(axis=1).tolist() == [2, 0, 0, 0]


def test_draws_follow_the_conditional_distribution(posterior):
    one = posterior.drop_nodes(["posterior_predictive", "prior_predictive", "prior"])
    one = one.isel(chain=[0], draw=[7] * 4000)
    filled = fa.impute(one, NEW)
    assert filled.dims == ("chain", "draw", "row", "indicator")
    assert (filled.sel(row="b") == NEW.loc["b", NAMES].to_numpy(float)).all()
    for label in "acd":
        row, (mean, sigma, nu) = (
            NEW.loc[label, NAMES].to_numpy(float),
            moments_at(posterior, label, 7),
        )
        center, left, distance = conditional(row, mean, sigma)
        errors = filled.sel(row=label).to_numpy()[0][:, np.isnan(row)] - center
        squares = np.vecdot(errors @ np.linalg.inv(left), errors)
        law = stats.chi2(len(center))
        if np.isfinite(nu):
            df = nu + 6 - len(center)
            law = stats.f(len(center), df, scale=len(center) * (nu + distance) / df)
        assert stats.kstest(squares, law.cdf).pvalue > 0.001
    assert fa.impute(posterior, NEW, draws=10).shape == (2, 10, 4, 6)


def test_held_out_densities_are_scipys(posterior):
    found = fa.log_likelihood(posterior, NEW)
    assert found.dims == ("chain", "draw", "row")
    assert found.sel(row="d").to_numpy() == pytest.approx(0, abs=1e-12)
    for label in "abc":
        row, (mean, sigma, nu) = (
            NEW.loc[label, NAMES].to_numpy(float),
            moments_at(posterior, label, 3),
        )
        seen = ~np.isnan(row)
        expected = stats.multivariate_t(mean[seen], sigma[seen][:, seen], df=nu).logpdf(row[seen])
        assert found.sel(row=label)[0, 3].item() == pytest.approx(expected, abs=1e-8)


def test_replicates_have_the_gaps_that_impute_fills():
    truth = TABLE[NAMES]
    gaps = np.outer(np.arange(len(truth)) % 4 == 0, np.array(NAMES) == "x5")
    posterior = fa.sample(truth.mask(gaps), 2, **QUICK)
    assert (posterior.posterior_predictive["y"].isnull() == gaps).all()
    guesses = fa.impute(posterior, draws=100).mean(("chain", "draw")).to_numpy()
    assert np.corrcoef(guesses[gaps], truth.to_numpy()[gaps])[0, 1] > 0.7


@pytest.mark.parametrize("model", [1, 2, "a =~ x1 + x2 + x3; b =~ x4 + x5 + x6"])
def test_a_fit_fills_no_gap_on_which_its_equivalent_solutions_disagree(model):
    forms = TABLE[NAMES] * [1, 10, 100, 1, 10, 100]
    forms.iloc[::2, :3] = forms.iloc[1::2, 3:] = np.nan
    rows = forms.iloc[[1]].assign(x1=np.nan)
    with pytest.warns(UserWarning, match="left in x4, x5 and x6"):
        filled = fa.impute(fa.fit(forms, model), rows)
    assert filled.isna().to_numpy().tolist() == [[False] * 3 + [True] * 3]


@pytest.mark.filterwarnings("error")
def test_a_ridge_that_changes_no_prediction_leaves_no_gap():
    forms = TABLE[NAMES].copy()
    forms.iloc[::2, 0] = forms.iloc[1::2, 1] = np.nan
    fit = fa.fit(forms, "a =~ NA*x1 + x2 + x3; b =~ x4 + x5 + x6")
    assert fa.identify(fit).status == "unidentified"
    assert fa.impute(fit, forms).notna().all(axis=None)
