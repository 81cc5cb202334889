import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from fa_pymc.families.student.sampler import _reweighted
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.sampling.density import gaussian_density
from tests.helpers import QUIET, numeric_jacobian
from tests.posteriors import target_of
from tests.workflow.student.cases import GAPS, MODELS, ROWS, TEXT, dense_t, student

SHORT = {"draws": 400, "tune": 200, "chains": 2} | QUIET


@pytest.fixture(scope="module")
def posterior():
    return fa.sample(GAPS, student(2), **SHORT)


@pytest.mark.parametrize("case", MODELS)
def test_the_samplers_density_is_the_t_posterior(case):
    fit = fa.fit(*MODELS[case])
    target = target_of(fit, fa.Priors())
    density, problem, peak = target.density(), target.problem, target.peaks[0]
    z = np.random.default_rng(0).standard_normal(density.size)
    value, gradient = density.compiled.log_density(z)
    slopes = numeric_jacobian(lambda y: density.compiled.log_density(y)[0], z, 1e-4)
    assert_allclose(gradient, slopes, atol=1e-6)

    # The Gaussian density has the same priors and coordinates, so only the likelihoods differ.
    theta, units = density.thetas(z), fit.problem.data
    nu, weighted = 1 / theta[-1], _reweighted(problem, problem.objective.terms(problem.table, peak))
    expected = gaussian_density(weighted, peak[:-1]).compiled.log_density(z[:-1])[0]
    expected += stats.gamma(2, scale=10).logpdf(nu)
    for group, rows in enumerate(fit.problem.objective.rows):
        point = fit.problem.table.points(theta).take(group)
        scale = point.loadings @ point.loadings.T + np.diag(point.uniquenesses)
        expected += dense_t((rows - units.center) / units.scale, point.mean, scale, nu).sum()
        expected -= evaluate(weighted.stacks[group], point)[0]
    slope = numeric_jacobian(lambda y: 1 / density.thetas(y)[-1], z)[-1]
    assert_allclose(value, expected + np.log(slope), rtol=1e-9)


def test_the_posterior_agrees_with_the_fit(posterior):
    nu, fit = posterior.posterior["nu"], fa.fit(GAPS, student(2))
    row = fit.table(robust=False).iloc[-1]
    assert abs(nu.mean() - row["estimate"]) < row["se"] and 0.8 < nu.std() / row["se"] < 1.5
    assert_allclose(
        posterior.posterior["loadings"].mean(("chain", "draw")), fit.loadings, atol=0.06
    )
    assert_allclose(posterior.log_prior["nu"], stats.gamma(2, scale=10).logpdf(nu))
    assert "nu" in posterior.prior


def test_log_likelihood_is_scipys_after_saving_and_rotating(posterior, tmp_path):
    fa.save(fa.rotate(posterior, "oblimin"), tmp_path / "t.nc")
    tree = fa.extend(fa.load(tmp_path / "t.nc"), "log_likelihood")
    one, scale = tree.isel(chain=1, draw=7), fa.covariance_draws(tree)[1, 7]
    expected = dense_t(GAPS, one.posterior["mean"], scale, one.posterior["nu"])
    assert_allclose(one.log_likelihood["y"], expected)


def test_replicates_and_scores_have_the_tails(posterior):
    replicates = posterior.posterior_predictive["y"].to_numpy().reshape(-1, 6)
    assert stats.kurtosis(replicates, nan_policy="omit").min() > 1
    assert not fa.predictive_checks(posterior, draws=100).concerns
    rows = GAPS.iloc[:2].copy()
    rows.iloc[:] = ROWS.mean().to_numpy() + np.outer([0, 4], [1, -1, 0, 1, -1, 0])
    usual, far = fa.factor_scores(posterior, rows).std(("chain", "draw"))
    assert (far > 3 * usual).all()


def test_loo_prefers_the_t():
    table = fa.compare(ROWS, models={"normal": TEXT, "t": student(TEXT)}, **SHORT)
    assert table.index[table["recommended"]].tolist() == ["t"]


def test_the_kurtosis_check_measures_the_fault_and_gives_the_call():
    checks = fa.predictive_checks(fa.sample(ROWS, TEXT, **SHORT), draws=100)
    robust, normal = (fa.fit(ROWS, TEXT).standard_errors(flag) for flag in (True, False))
    assert checks.too_narrow_at_most >= (robust.uniquenesses / normal.uniquenesses).max() - 1e-6
    assert 1.2 < checks.too_narrow < checks.too_narrow_at_most
    assert f"{checks.too_narrow:.2f} times as wide" in checks.concerns[-1]
    assert "fa.sample(data, fa.FactorModel(text, family='student'))" in checks.concerns[-1]


def test_laplace_has_nu():
    tree = fa.laplace(ROWS, student(0), draws=200)
    assert abs(np.log(tree.posterior["nu"].median() / fa.fit(ROWS, student(0)).nu)) < 0.1
