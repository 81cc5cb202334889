"""`laplace` of a user's PyMC model."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from fa_pymc.model.modes import find_map
from tests.helpers import HS

FAST = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
FEW = FAST | {"n_starts": 2, "draws": 200}


def test_a_gaussian_posterior_is_exact_in_any_units_and_has_its_labels(tmp_path):
    rng, units = np.random.default_rng(0), np.array([1e-3, 1e3])
    x = (rng.normal(size=(30, 2)) + 2) * units
    y = x @ (1 / units) + rng.normal(size=30)
    with pm.Model(coords={"term": ["a", "b"], "row": range(30)}) as model:
        beta = pm.Normal("beta", 0, 2 / units, dims="term")
        mean = pm.Deterministic("mean", pm.Data("x", x, dims=("row", "term")) @ beta, dims="row")
        pm.Normal("y", mean, 1, observed=y, dims="row")
    tree = fa.laplace(model, draws=4000, **FAST)

    covariance = np.linalg.inv(x.T @ x + np.diag(units**2 / 4))
    draws = tree.posterior["beta"].sel(chain=0, term=["a", "b"]).to_numpy()
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - covariance @ x.T @ y).T)
    assert_allclose(white.mean(axis=1), 0, atol=0.05)
    assert_allclose(np.cov(white), np.eye(2), atol=0.07)
    evidence = stats.multivariate_normal(cov=np.eye(30) + 4 * (x / units) @ (x / units).T).logpdf(y)
    assert_allclose(tree.sample_stats["log_ratio"], evidence, atol=1e-4)
    assert tree.attrs["pareto_k"] == tree.posterior.attrs["pareto_k"] == 0
    assert tree.posterior["mean"].dims == ("chain", "draw", "row")
    assert_allclose(tree.posterior["mean"][0], draws @ x.T)
    assert (tree.observed_data["y"].dims, tree.constant_data["x"].shape) == (("row",), (30, 2))
    tree.to_netcdf(tmp_path / "draws.nc")


def test_the_jacobian_counts_and_one_function_is_compiled(monkeypatch):
    """A log-normal's log is Gaussian about 1, though its own mode has the log 1 − 1.5²."""
    modes, compile_ = [], find_map._compile

    def recorded(vector, outputs, **options):
        modes.append(options.get("mode"))
        return compile_(vector, outputs, **options | {"mode": "FAST_COMPILE"})

    monkeypatch.setattr(find_map, "_compile", recorded)
    with pm.Model() as model:
        least = pm.LogNormal("least", 1, 1.5)
        # Its transform depends on another variable. Given that, its logit is N(0.5, 0.8²).
        between = pm.Uniform("between", least, 2 * least)
        logit = pt.log((between - least) / (2 * least - between))
        share = between / least - 1
        pm.Potential(
            "shape", pm.logp(pm.Normal.dist(0.5, 0.8), logit) - pt.log(share * (1 - share))
        )
        pm.Deterministic("logit", logit)
    tree = fa.laplace(model, n_starts=2, draws=800)
    assert modes.count(None) == 1
    assert set(tree.posterior) == {"least", "between", "logit"}
    assert_allclose(tree.sample_stats["log_ratio"], 0, atol=1e-4)
    logs, logits = np.log(tree.posterior["least"]), tree.posterior["logit"]
    assert_allclose([logs.mean(), logs.std()], [1, 1.5], atol=0.12)
    assert_allclose([logits.mean(), logits.std()], [0.5, 0.8], atol=0.07)


def test_a_conjugate_rate():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=np.full(20, 3))
    tree = fa.laplace(model, **FAST)
    rate, weights = tree.posterior["rate"], np.exp(tree.sample_stats["log_ratio"])
    assert_allclose(np.log(rate).std(), 62**-0.5, rtol=0.05)
    assert_allclose((rate * weights).sum() / weights.sum(), 62 / 21, rtol=0.01)


def test_it_agrees_with_sample():
    rows, text = HS.loc[:, "x1":"x6"], "visual =~ x1 + x2 + x3; verbal =~ x4 + x5 + x6"
    priors = fa.Priors(loading_scale=1)
    tree = fa.laplace(fa.build_model(rows, text, priors=priors), n_starts=2, draws=1000, **FAST)
    ours = fa.adopt(tree, rows, model=text, priors=priors).posterior["parameters"]
    theirs = fa.sample(rows, text, priors=priors, progressbar=False).posterior["parameters"]
    low, middle, high = theirs.quantile([0.16, 0.5, 0.84], ("chain", "draw")).to_numpy()
    quantiles = ours.quantile([0.16, 0.5, 0.84], ("chain", "draw")).to_numpy()
    assert np.abs((quantiles[1] - middle) / (high - low) * 2).max() < 0.3
    assert_allclose(quantiles[2] - quantiles[0], high - low, rtol=0.2)


@pytest.mark.parametrize("likelihood", ["FactorNormal", "MvNormal"])
def test_a_rotation_is_refused_with_its_remedy(likelihood):
    rows = (HS - HS.mean()).loc[:, "x1":"x6"]
    with pm.Model() as model:
        psi = pm.Gamma("psi", 2, 2, shape=6)
        if likelihood == "FactorNormal":
            fa.FactorNormal("y", 0, fa.Loadings("L", rows, 2), psi, observed=rows)
        else:
            loadings = pm.Normal("L", shape=(6, 2))
            pm.MvNormal("y", 0, loadings @ loadings.T + pt.diag(psi), observed=rows)
            pm.Flat("unused")
    with pytest.raises(ValueError, match=r"along .*L.*rotation accounts for 1\. Fix") as error:
        fa.laplace(model, **FEW)
    assert ("unused" in str(error.value)) == ("each other" in str(error.value))
    assert ("unused" in str(error.value)) == (likelihood == "MvNormal")


def test_a_ridge_is_refused_by_name_and_is_not_called_a_rotation():
    rows = (HS - HS.mean()).loc[:, "x1":"x5"]
    with pm.Model(coords={"test": rows.columns}) as model:
        free, psi = pm.Flat("g", dims="test"), pm.Uniform("psi", 0, 2, dims="test")
        loadings = free[:, None] * np.repeat(np.eye(2), [3, 2], axis=0)
        fa.FactorNormal("y", 0, loadings, psi, observed=rows)
    with pytest.raises(ValueError, match=r"1 direction, along g\[x4\], g\[x5\], psi") as error:
        fa.laplace(model, **FEW)
    assert "rotation" not in str(error.value)


def test_a_factor_with_no_scale_is_no_rotation():
    rows = (HS - HS.mean()).loc[:, "x4":"x6"]
    with pm.Model() as model:
        loadings, variance = pm.Flat("L", shape=(3, 1)), pm.HalfFlat("variance", shape=(1, 1))
        fa.FactorNormal("y", 0, loadings, 0.4, factor_covariance=variance, observed=rows)
    with pytest.raises(ValueError, match=r"1 direction, along L and variance\. For each direction"):
        fa.laplace(model, **FEW)


def two_peaks(weight, sd):
    pm.NormalMixture("x", w=[weight, 1 - weight], mu=[-1, 1], sigma=sd, initval=0)


def truncated():
    pm.Potential("edge", pt.switch(pm.Normal("x", 1, 1) > -0.5, 0, -np.inf))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: two_peaks(0.3, 0.1), "one of 2 separate modes"),
        (lambda: two_peaks(0.3, [0.3, 0.1]), "one of 2 separate modes"),
        (lambda: pm.HalfNormal("tau"), "has tau at a bound"),
        (lambda: pm.StudentT("x", nu=1, shape=6), "Pareto k = "),
        (truncated, "% of its draws lie where the posterior has no density"),
    ],
)
def test_it_warns_once_at_the_callers_line(build, message):
    with pm.Model() as model:
        build()
    with pytest.warns(fa.ConvergenceWarning, match=message) as caught:
        fa.laplace(model, draws=500, **FAST)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_mode_of_negligible_mass_brings_no_warning():
    with pm.Model() as model:
        two_peaks(1e-5, 0.1)
    assert len(pickle.loads(pickle.dumps(fa.find_map(model, **FAST))).others) == 1
    assert fa.laplace(model, draws=100, **FAST).attrs["n_modes"] == 1


def test_options_that_do_not_apply_are_refused():
    with pytest.raises(ValueError, match="leave out priors"):
        fa.laplace(pm.Model(), priors=fa.Priors(loading_scale=1))
    with pytest.raises(TypeError, match="no argument n_starts"):
        fa.laplace(HS, 1, n_starts=2)
