"""Posteriors of models with regressions, against dense formulas and maximum likelihood."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import quad

import fa_pymc as fa

MEDIATION = "f =~ y1 + y2 + y3\nf ~ a*year + treated\nout ~ b*f + year\nindirect := a*b"
QUICK = {"draws": 500, "chains": 2, "cores": 1, "progressbar": False}


def simulate(n, seed=0):
    rng = np.random.default_rng(seed)
    year, treated = rng.normal(2000, 10, n), 1.0 * (rng.random(n) < 0.2)
    f = 0.05 * (year - 2000) + treated + rng.normal(size=n)
    columns = {f"y{j}": f * (1.2 - j / 5) + rng.normal(0, 0.6, n) for j in (1, 2, 3)}
    out = 30 * f - (year - 2000) + rng.normal(0, 40, n)
    return pd.DataFrame(columns | {"out": out, "year": year, "treated": treated})


@pytest.fixture(scope="module")
def data():
    rows = simulate(2000)
    rows.loc[:49, "out"] = np.nan
    return rows


@pytest.fixture(scope="module")
def posterior(data):
    return fa.sample(data, MEDIATION, **QUICK)


def test_many_observations_give_the_maximum_likelihood_estimates(data, posterior):
    table = fa.fit(data, MEDIATION).table()
    for row in table[table.op.isin(["~", ":="])].itertuples():
        name = row.lhs if row.op == ":=" else f"{row.lhs} ~ {row.rhs}"
        draws = posterior.posterior["parameters"].sel(parameter=name)
        assert float(draws.mean()) == pytest.approx(row.estimate, abs=0.2 * row.se)
        assert float(draws.std()) == pytest.approx(row.se, rel=0.15)


def test_the_log_likelihood_is_given_the_covariates(data, posterior):
    draw = posterior.posterior["parameters"][0, 7].to_series()
    loadings = np.array([1, draw["f =~ y2"], draw["f =~ y3"], draw["out ~ f"]])
    names, rows = ["y1", "y2", "y3", "out"], data[50:]
    factor = draw["f ~ year"] * rows.year + draw["f ~ treated"] * rows.treated
    means = draw[[f"{name} ~ 1" for name in names]].to_numpy() + np.outer(factor, loadings)
    means[:, 3] += draw["out ~ year"] * rows.year
    covariance = draw["f ~~ f"] * np.outer(loadings, loadings)
    covariance += np.diag(draw[[f"{name} ~~ {name}" for name in names]])
    expected = stats.multivariate_normal(cov=covariance).logpdf(rows[names] - means)
    np.testing.assert_allclose(posterior.log_likelihood["y"][0, 7, 50:], expected, atol=1e-5)
    assert draw["indirect"] == pytest.approx(draw["f ~ year"] * draw["out ~ f"])


def test_replicates_keep_the_covariates(data, posterior):
    replicates = fa.extend(posterior, "posterior_predictive", draws=2).posterior_predictive["y"]
    np.testing.assert_allclose(replicates.sel(indicator="treated")[0, 0], data.treated, atol=1e-12)
    checks = fa.predictive_checks(posterior, draws=100)
    assert checks.kurtosis_ok and checks.residuals_ok  # although one covariate is binary


def test_imputations_use_the_covariates(data, posterior):
    rows = data[:50].assign(y1=np.nan, y2=np.nan, y3=np.nan)
    means = fa.impute(posterior, rows).sel(indicator="out").mean(["chain", "draw"])
    np.testing.assert_allclose(means, 0.5 * (rows.year - 2000) + 30 * rows.treated, atol=10)


def test_a_saved_posterior_keeps_its_covariates(posterior, tmp_path):
    fa.save(posterior, tmp_path / "posterior.nc")
    loaded = fa.extend(fa.load(tmp_path / "posterior.nc"), "log_likelihood")
    np.testing.assert_allclose(loaded.log_likelihood["y"], posterior.log_likelihood["y"])


def test_the_evidence_of_a_simple_regression_is_its_integral():
    rows = simulate(40)[["out", "year"]]
    y, x = ((rows - rows.mean()) / rows.std(ddof=0)).to_numpy().T

    def density(variance):
        covariance = variance * np.eye(len(y)) + 2**2 * np.outer(x, x) + 10**2
        prior = stats.gamma(2, scale=1 / 2).pdf(variance)
        return stats.multivariate_normal(cov=covariance).pdf(y) * prior

    integral = quad(density, 0.1, 6, epsabs=0)[0]
    expected = np.log(integral) - len(y) * np.log(rows.out.std(ddof=0))
    found = fa.evidence(fa.sample(rows, "out ~ year", **QUICK))
    assert found.log_evidence == pytest.approx(expected, abs=0.05)


def test_a_feedback_loop_is_refused():
    with pytest.raises(ValueError, match="feedback loop"):
        fa.sample(simulate(200), "y1 ~ out + treated\nout ~ y1 + year", **QUICK)
