"""Posteriors of models with regressions, against dense formulas and maximum likelihood."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import quad
from scipy.special import logsumexp, softmax

import fa_pymc as fa
from tests.helpers import HS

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


def terms_of(table):
    """As a posterior labels the rows of a fit's table, in one group."""
    named = table["lhs"] + " " + table["op"].replace("~1", "~ 1") + " " + table["rhs"]
    return named.str.strip().mask(table["op"] == ":=", table["lhs"])


def test_standardized_draws_and_r_squared_are_those_of_the_fit(data, posterior):
    fit, draws = fa.fit(data, MEDIATION), posterior.posterior
    table = fit.table().query("lhs not in ['year', 'treated'] and not (lhs == 'f' and op == '~1')")
    assert list(draws["term"].to_numpy()) == list(terms_of(table))
    gaps = draws["standardized"].mean(["chain", "draw"]) - table["standardized"].to_numpy()
    assert (abs(gaps) < 0.25 * draws["standardized"].std(["chain", "draw"])).all()
    shares = draws["r_squared"].mean(["chain", "draw"]).to_series()
    assert shares.to_dict() == pytest.approx(fit.r_squared.to_dict(), abs=0.005)


def test_an_exploratory_posterior_is_standardized_in_its_own_rotation():
    tree = fa.rotate(fa.sample(HS, 2, **QUICK), "oblimin")
    draws = tree.posterior
    spread = np.sqrt(draws["communalities"] + draws["uniquenesses"])
    expected = (draws["loadings"] / spread).sel(indicator="x2", factor="F2")
    np.testing.assert_allclose(draws["standardized"].sel(term="F2 =~ x2"), expected)
    np.testing.assert_allclose(draws["r_squared"], draws["communalities"] / spread**2)
    table = fa.fit(HS, 2, rotation="oblimin").table().query("se > 0")
    assert list(draws["term"].to_numpy()) == list(terms_of(table))


@pytest.mark.parametrize(
    "name", ["1_posterior", "1_pattern_posterior", "2_posterior", "3_posterior"]
)
def test_an_old_posterior_can_be_standardized(name):
    old = fa.load(Path(__file__).parents[2] / "reference" / f"format_{name}.nc")
    draws = fa.extend(old, "standardized").posterior
    shares = draws["communalities"] / (draws["communalities"] + draws["uniquenesses"])
    found = draws["r_squared"].sel(outcome=draws["indicator"])
    np.testing.assert_allclose(found, shares, rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "f =~ y1 + y2 + y3\nf ~ treated\nout ~ f",
        # y1 is an indicator that predicts.
        "f =~ y1 + y2 + y3\nf ~ treated\nout ~ f + y1",
    ],
)
def test_the_measurement_part_is_that_of_the_fit(data, text):
    fit, tree = fa.fit(data, text), fa.sample(data, text, **QUICK)
    means = tree.posterior.to_dataset().mean(["chain", "draw"])
    assert list(means["factor"].to_numpy()) == ["f"]
    for name in ("loadings", "uniquenesses", "communalities", "factor_correlation"):
        np.testing.assert_allclose(means[name], getattr(fit, name), rtol=0.02, atol=1e-9)
    scores = fa.factor_scores(tree, data[:100]).mean(["chain", "draw"])
    np.testing.assert_allclose(scores, fit.factor_scores(data[:100]), atol=0.1)


def test_compare_methods_has_the_paths(data):
    found = fa.compare_methods(data[50:], MEDIATION, **QUICK)
    for kind, size in [("regressions", 4), ("defined", 1)]:
        estimates, widths = found.estimates.loc[kind], found.widths.loc[kind]
        assert len(estimates) == size
        assert (np.ptp(estimates.to_numpy(), axis=1) < 0.1 * widths["ML"]).all()
        np.testing.assert_allclose(widths["NUTS"], widths["ML"], rtol=0.15)
    assert "indirect" in str(found)


def loop(n, forward, back):
    """Two columns that cause each other, each with an instrument."""
    instruments, noise = np.random.default_rng(0).standard_normal((2, n, 2))
    effects = np.linalg.inv([[1, -forward], [-back, 1]])
    values = np.hstack([(instruments + noise) @ effects.T, instruments])
    return pd.DataFrame(values, columns=["y", "z", "u", "v"])


@pytest.mark.parametrize("paths", [(0.4, -0.3), (1.5, 1.6)])  # det(I − B) has either sign
def test_a_feedback_loop_is_recovered(paths):
    rows, text = loop(2000, *paths), "y ~ z + u\nz ~ y + v\ny ~~ z"
    table, draws = fa.fit(rows, text).table(), fa.sample(rows, text, **QUICK).posterior
    table.index = terms_of(table)
    for name, truth in zip(["y ~ z", "z ~ y"], paths):
        own, (estimate, se) = (
            draws["parameters"].sel(parameter=name),
            table.loc[name, "estimate":"se"],
        )
        assert estimate == pytest.approx(truth, abs=3 * se)
        assert float(own.mean()) == pytest.approx(estimate, abs=0.3 * se)
        assert float(own.std()) == pytest.approx(se, rel=0.15)


def test_the_evidence_of_a_feedback_loop_counts_both_sides_of_the_singularity():
    """Without instruments, b and 1/b fit equally well if the variances follow."""
    rows = loop(30, 0.3, 0.3)[["y", "z"]]
    (y, z), n = ((rows - rows.mean()) / rows.std(ddof=0)).to_numpy().T, len(rows)
    rows = pd.DataFrame({"y": y, "z": z})
    b, variance = np.meshgrid(np.arange(-11.995, 12, 0.01), np.arange(0.005, 16, 0.01))
    # Each intercept is integrated out, and each equation has the same sum of squares.
    of_equation = -n * (1 + b**2 - 2 * b * np.mean(y * z)) / (2 * variance)
    of_equation -= (n * np.log(2 * np.pi * variance) + np.log1p(n * 10**2 / variance)) / 2
    of_equation += stats.gamma(2, scale=1 / 2).logpdf(variance)
    b = b[0]
    heights = 2 * logsumexp(of_equation, axis=0, b=0.01) + n * np.log(np.abs(1 - b**2))
    heights += stats.norm(0, 2).logpdf(b)
    tree = fa.sample(rows, "y ~ b*z\nz ~ b*y", **QUICK)
    beyond = float((abs(tree.posterior["parameters"].sel(parameter="y ~ z")) > 1).mean())
    assert beyond == pytest.approx(softmax(heights)[np.abs(b) > 1].sum(), abs=0.03)
    assert fa.evidence(tree).log_evidence == pytest.approx(logsumexp(heights, b=0.01), abs=0.1)
