import json

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from tests.helpers import (
    BFI,
    BIFACTOR,
    HS,
    QUIET,
    dense_rows,
    invariants,
    second_factor_on,
    standard,
    with_gaps,
)

DRAWS = ("chain", "draw")
SHORT = {"draws": 400, "chains": 2, "progressbar": False}


def test_aligned_loadings_are_the_fits(hs_posterior, hs_fit):
    group = hs_posterior.posterior
    assert group["loadings"].dims == (*DRAWS, "indicator", "factor")
    assert_allclose(group["loadings"].mean(DRAWS), hs_fit.loadings, atol=0.04)
    assert_allclose(group["mean"].std(DRAWS), HS.sem(), rtol=0.06)
    assert az.rhat(hs_posterior, var_names="loadings")["loadings"].max() < 1.01
    aligned, raw = (
        invariants(group[name], group["communalities"]) for name in ("loadings", "loadings_raw")
    )
    assert_allclose(aligned, raw, atol=1e-10)


def test_raw_loadings_cover_the_rotations(hs_posterior):
    raw = hs_posterior.posterior["loadings_raw"].to_numpy().reshape(-1, 9, 3)
    # On the sphere in three dimensions, each coordinate is uniform.
    directions = raw[:, 0] / np.linalg.norm(raw[:, 0], axis=1, keepdims=True)
    assert stats.kstest(directions, stats.uniform(-1, 2).cdf).pvalue.min() > 0.001
    assert 0.47 < np.mean(np.linalg.det(raw[:, [0, 3, 6]]) > 0) < 0.53


def test_bfi_mixes_in_few_gradients():
    tree = fa.sample(BFI.dropna(), 5, **QUIET)
    assert az.rhat(tree, var_names="loadings")["loadings"].max() < 1.01
    values = invariants(tree.posterior["loadings"], tree.posterior["uniquenesses"])
    assert tree.sample_stats["n_steps"].sum() / az.ess(values, chain_axis=0, draw_axis=1).min() < 10
    assert "posterior_predictive" not in tree.children


def test_units_order_and_covariance_input(hs_posterior):
    scale = 10.0 ** np.linspace(-4, 5, 9)
    matrix = (HS * scale).iloc[:, ::-1].cov(ddof=0)
    tree = fa.sample(fa.Moments.from_covariance(matrix, 301), 3, **QUIET)
    means = tree.posterior["loadings"].mean(DRAWS).sel(indicator=list(HS)) / scale[:, None]
    assert_allclose(means, hs_posterior.posterior["loadings"].mean(DRAWS), atol=0.01)
    with pytest.raises(ValueError, match=r"LOO.*needs the raw data"):
        fa.extend(tree, "log_likelihood")


def test_a_seed_reproduces_whatever_the_cores():
    first, second, other = (
        fa.sample(HS, 1, random_seed=s, cores=c, **SHORT) for s, c in [(5, 1), (5, 2), (6, 2)]
    )
    assert first.equals(second)
    assert not first.posterior.equals(other.posterior)
    assert first.attrs["random_seed"] == 5
    assert json.loads(first.attrs["priors"])["uniqueness_shape"] == 2


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz_")  # ArviZ's own use of xarray
def test_arviz_works_untouched(hs_posterior, tmp_path):
    assert az.summary(hs_posterior, var_names="uniquenesses")["ess_bulk"].min() > 1000
    assert az.loo(hs_posterior).p == pytest.approx(42, abs=5)
    assert len(az.psense_summary(hs_posterior, var_names=["uniquenesses"])) == 9
    for plot in (az.plot_forest, az.plot_trace):
        plot(hs_posterior, var_names=["uniquenesses"])
    az.plot_ppc_dist(hs_posterior)
    az.plot_ppc_dist(hs_posterior, group="prior_predictive")
    plt.close("all")
    hs_posterior.to_netcdf(tmp_path / "tree.nc")
    assert xr.load_datatree(tmp_path / "tree.nc").equals(hs_posterior)


def test_poor_mixing_gives_one_warning_with_a_cause():
    with pytest.warns(fa.ConvergenceWarning, match="raise the draws and the tuning") as caught:
        fa.sample(HS, 3, draws=20, tune=5, **QUIET)
    assert len(caught) == 1


def test_draws_too_large_are_refused_at_once():
    with pytest.raises(ValueError, match="Lower draws"):
        fa.sample(HS, 3, draws=10**8)


def test_groups_against_dense_formulas():
    rows = with_gaps(HS.iloc[:80, :5] * 7, 0.15)
    tree = fa.sample(rows, 1, priors=fa.Priors(0.7, 3, 2), **SHORT)
    draw = tree.posterior.isel(chain=1, draw=7)
    covariance = fa.covariance_draws(tree)[1, 7].to_numpy()
    assert_allclose(covariance, fa.Parameters(draw["loadings"], draw["uniquenesses"]).covariance)
    assert_allclose(
        tree.log_likelihood["y"][1, 7], dense_rows(rows, draw["mean"].to_numpy(), covariance)
    )
    prior, sd = tree.log_prior.isel(chain=1, draw=7), np.nanstd(rows, axis=0)
    assert_allclose(prior["loadings"], stats.norm(0, 0.7 * sd).logpdf(draw["loadings"][:, 0]).sum())
    assert_allclose(
        prior["uniquenesses"], stats.gamma(3, scale=sd**2 / 2).logpdf(draw["uniquenesses"])
    )
    assert_allclose(
        prior["mean"], stats.norm(np.nanmean(rows, axis=0), 10 * sd).logpdf(draw["mean"])
    )
    full = fa.extend(tree)
    replicated = full.posterior_predictive["y"].to_numpy().reshape(-1, 5)
    assert len(replicated) == 2 * 400 * 80
    assert (np.isnan(replicated).reshape(-1, 80, 5) == np.isnan(np.asarray(rows))).all()
    expected = fa.covariance_draws(tree).mean(DRAWS)
    assert_allclose(pd.DataFrame(replicated).cov(), expected, rtol=0.03, atol=1)
    assert_allclose(full.prior["uniquenesses"].mean(DRAWS), 1.5 * sd**2, rtol=0.08)


def test_the_learned_scale_gives_a_multivariate_t(hs_posterior):
    loadings = hs_posterior.posterior["loadings"][0, 0].to_numpy().ravel()
    shape = np.diag(np.repeat(HS.var(ddof=0), 3)) * 0.5 / 2
    assert_allclose(
        hs_posterior.log_prior["loadings"][0, 0],
        stats.multivariate_t(shape=shape, df=4).logpdf(loadings),
    )


def test_factor_scores_are_gaussian_conditioning():
    truth = fa.Parameters(np.kron(np.eye(2), np.ones((4, 1))) + 0.2, 10.0 ** np.linspace(-3, 1, 8))
    tree = fa.sample(truth.simulate(2000), 2, rotation="oblimin", draws=2000, chains=2, **QUIET)
    rows = with_gaps(truth.simulate(6, 1), 0.25)
    scores = fa.factor_scores(tree, rows).to_numpy()
    loadings, phi, mean = (
        tree.posterior[name].to_numpy() for name in ("loadings", "factor_correlation", "mean")
    )
    covariance = fa.covariance_draws(tree).to_numpy()
    assert_allclose(
        loadings @ phi @ loadings.mT
        + tree.posterior["uniquenesses"].to_numpy()[..., None] * np.eye(8),
        covariance,
        atol=1e-9,
    )
    for i, seen in enumerate(~np.isnan(rows)):
        cross = (loadings @ phi)[..., seen, :]
        gain = np.linalg.solve(covariance[..., seen, :][..., seen], cross).mT
        gaps = scores[:, :, i] - np.matvec(gain, (rows[i] - mean)[..., seen])
        white = np.linalg.solve(np.linalg.cholesky(phi - gain @ cross), gaps[..., None])
        assert stats.kstest(white.ravel(), "norm").pvalue > 0.001


def test_rotating_a_posterior_and_back(hs_posterior, hs_fit):
    oblique, fit = fa.rotate(hs_posterior, "promax"), fa.rotate(hs_fit, "promax")
    assert_allclose(
        oblique.posterior["factor_correlation"].mean(DRAWS), fit.factor_correlation, atol=0.04
    )
    assert oblique.posterior["factor_correlation"][..., 0, 1].std() > 0.03
    back = fa.rotate(oblique, "varimax")
    xr.testing.assert_allclose(
        back.posterior.to_dataset(), hs_posterior.posterior.to_dataset(), atol=1e-8
    )


@pytest.mark.parametrize("rotation", ["varimax", None])
def test_aligning_anyones_draws(rotation):
    rng = np.random.default_rng(0)
    loadings = 100 * np.kron(np.eye(4), np.ones((3, 1))) + rng.normal(size=(2, 50, 12, 4))
    turns = stats.ortho_group.rvs(4, 100, rng).reshape(2, 50, 4, 4)
    parts = {
        "L": (loadings @ turns).mT,
        "f": rng.normal(size=(7, 4)) @ turns,
        "b": np.arange(4.0) @ turns,
    }
    tree = az.from_dict({"posterior": parts}, dims={"L": ["factor", "item_name"]})
    group = fa.align(tree, loadings="L", also=["f", "b"], rotation=rotation).posterior
    assert group["L"].std(DRAWS).max() < 1.5
    assert group["b"].std(DRAWS).max() < 0.03
    assert_allclose(
        group["f"].to_numpy() @ group["L"].to_numpy(), parts["f"] @ parts["L"], atol=1e-8
    )
    assert_allclose(tree.posterior["L"], parts["L"])
    with pytest.raises(ValueError, match="which dim of square"):
        fa.align(az.from_dict({"posterior": {"L": loadings, "square": turns}}), "L", ["square"])
    with pytest.raises(ValueError, match="orthogonal"):
        fa.align(tree, "L", also="b", rotation="oblimin")


def test_a_pattern_keeps_its_zeros():
    tree = fa.sample(HS, 3, pattern=BIFACTOR, **QUIET)
    assert not tree.posterior["loadings_raw"].to_numpy()[..., ~BIFACTOR].any()
    assert_allclose(
        tree.posterior["loadings"].mean(DRAWS), fa.fit(HS, 3, pattern=BIFACTOR).loadings, atol=0.05
    )
    assert fa.identify(tree).n_rotational == 0


def test_laplace_is_close_where_the_posterior_is_gaussian():
    rows = standard(np.kron(np.eye(2), np.full((4, 1), 0.7))).simulate(3000)
    approximate, exact = fa.laplace(rows, 2, draws=4000), fa.sample(rows, 2, **QUIET)
    assert approximate.attrs["pareto_k"] < 0.5
    for name in ("loadings", "uniquenesses", "mean"):
        ours, theirs = approximate.posterior[name], exact.posterior[name]
        assert np.abs((ours.mean(DRAWS) - theirs.mean(DRAWS)) / theirs.std(DRAWS)).max() < 0.15
        assert_allclose(ours.std(DRAWS), theirs.std(DRAWS), rtol=0.08)


def test_laplace_warns_on_a_ridge():
    with pytest.warns(fa.ConvergenceWarning, match="Pareto k"):
        fa.laplace(second_factor_on(2, p=5).simulate(20_000), 2)
