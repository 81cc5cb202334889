"""The Bayesian indices of fit, and the χ² posterior predictive p-value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from fa_pymc.workflow.bayes import indices
from fa_pymc.workflow.bayes.diagnose import quiet_fit
from fa_pymc.workflow.posterior.reader import Posterior
from tests.helpers import HS, QUIET
from tests.workflow.ordinal.cases import TWO, latent_responses

THREE = "visual =~ x1 + x2 + x3; verbal =~ x4 + x5 + x6; speed =~ x7 + x8 + x9"
SHORT = {"draws": 200, "tune": 200, "chains": 2, **QUIET}
pytestmark = [
    pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning"),
    pytest.mark.usefixtures("few_extras"),
]


@pytest.fixture(scope="module")
def posterior():
    return fa.sample(HS, THREE, draws=500, **QUIET)


def two_factors(n, seed):
    return latent_responses(n, 0.75 * np.repeat(np.eye(2), 3, axis=0), seed, correlation=0.6)


def test_the_draws_follow_the_published_formulas(posterior):
    rows, saturated = HS.to_numpy(), stats.multivariate_normal(HS.mean(), HS.cov(ddof=0)).logpdf(HS)

    def chi_square(mean, covariance):
        return 2 * np.sum(saturated - stats.multivariate_normal.logpdf(rows, mean, covariance))

    found = fa.fit_indices(posterior)
    means = posterior.posterior["mean"].to_numpy().reshape(-1, 9)
    covariances = fa.covariance_draws(posterior).to_numpy().reshape(-1, 9, 9)
    draws = np.array([*map(chi_square, means, covariances)])
    effective = found.attrs["effective_parameters"]
    at_mean = chi_square(means.mean(axis=0), covariances.mean(axis=0))
    assert effective == pytest.approx(draws.mean() - at_mean, abs=1)
    baseline = chi_square(HS.mean(), np.diag(HS.var(ddof=0)))
    df, ratio = 54 - effective, baseline / 36
    assert effective == pytest.approx(30, abs=2)
    assert_allclose(found["rmsea"].to_numpy().ravel(), np.sqrt((draws - 54) / df / 301))
    assert_allclose(found["cfi"].to_numpy().ravel(), 1 - (draws - 54) / (baseline - 36))
    tli = (ratio - (draws - effective) / df) / (ratio - 1)
    assert_allclose(found["tli"].to_numpy().ravel(), tli)
    assert found["rmsea"].mean() == pytest.approx(0.092, abs=0.003)
    assert found.attrs["p_value"] < 0.001


def test_a_matrix_gives_what_its_rows_give():
    """In a short run, the Monte Carlo error of pD alone is as large as the tolerance."""
    ours, theirs = (
        fa.fit_indices(fa.sample(data, THREE, **QUIET)).mean().to_dataarray()
        for data in (fa.Moments.from_covariance(HS.cov(ddof=0), 301), HS)
    )
    assert_allclose(ours, theirs, atol=0.004)


@pytest.mark.parametrize("case", ["exploratory", "groups", "missing", "covariate", "student"])
def test_they_are_near_those_of_the_fit(case):
    rows, model = HS, THREE + "; visual ~ x; verbal ~ x" * (case == "covariate")
    if case == "exploratory":
        model = 2
    elif case == "groups":
        rows = HS.assign(g=np.arange(301) < 156)
        model = fa.FactorModel(THREE, group="g", equal=["loadings", "intercepts"])
    elif case == "missing":
        rows = HS.mask(np.random.default_rng(0).random(HS.shape) < 0.05)
    else:
        rows = HS.assign(x=np.arange(301) / 100) if case == "covariate" else HS
        model = fa.FactorModel(model, family="student" if case == "student" else "normal")
    # Two factors fit so badly that each unit of Monte Carlo error in pD moves the TLI by 0.01.
    run = {"draws": 4000, **QUIET} if case == "exploratory" else SHORT | {"draws": 1000}
    found = fa.fit_indices(fa.sample(rows, model, **run), replicates=5)
    fitted = fa.fit(rows, model).indices
    assert found.attrs["df"] == pytest.approx(fitted.df, abs=3)
    assert found["rmsea"].mean() == pytest.approx(fitted.rmsea, abs=0.005)
    assert_allclose(
        [found["cfi"].mean(), found["tli"].mean()], [fitted.cfi, fitted.tli], atol=0.012
    )
    assert found.attrs["p_value"] < 0.01


def test_the_exact_reference_is_that_of_replicates():
    """With so few rows that it is far from a χ²; in groups, and given a covariate."""
    rows = two_factors(36, 0).assign(x=np.arange(36) % 5, half=np.arange(36) % 2)
    model = fa.FactorModel(TWO + "\nf ~ x", group="half", ordinal=False)
    read, rng = Posterior.read(fa.sample(rows, model, **SHORT)), np.random.default_rng(0)
    estimate = quiet_fit(read.data, read.model).estimate
    exact = indices._exact_chi_squares(read.data, 1, rng)
    simulated = indices._scaled_chi_squares(read, estimate, 150, rng)
    assert exact.mean() > 1.15 * read.family.count_statistics(estimate)
    assert simulated.mean() == pytest.approx(exact.mean(), abs=3 * exact.std() / np.sqrt(150))


@pytest.mark.parametrize("case", ["complete", "missing", "student"])
def test_the_p_value_tells_a_true_model_from_a_false_one(case):
    rng, rows = np.random.default_rng(1), two_factors(300, 1)
    if case == "missing":
        rows = rows.mask(rng.random(rows.shape) < 0.1)
    elif case == "student":
        rows /= np.sqrt(rng.chisquare(4, (300, 1)) / 4)
    family = "student" if case == "student" else "normal"
    true, false = (fa.sample(rows, fa.FactorModel(one, family=family), **SHORT) for one in (TWO, 1))
    assert 0.1 < fa.fit_indices(true, replicates=20).attrs["p_value"] < 0.9
    assert fa.fit_indices(false, replicates=20).attrs["p_value"] < 0.01
    assert np.isnan(fa.fit_indices(true, replicates=0).attrs["p_value"]) == (case != "complete")


def test_a_saturated_model_has_only_the_p_value():
    found = fa.fit_indices(fa.sample(HS[["x4", "x5", "x6"]], 1, **SHORT))
    assert found.to_dataarray().isnull().all() and 0.4 < found.attrs["p_value"] < 0.6


def test_it_needs_all_the_data(posterior):
    with pytest.raises(ValueError, match="select no observations"):
        fa.fit_indices(posterior.isel(row=slice(100), missing_dims="ignore"))
