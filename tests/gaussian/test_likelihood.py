import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats

import fa_pymc as fa
from fa_pymc.gaussian.objective import exploratory_problem
from fa_pymc.optimize import stationary
from tests.helpers import BOUNDARY, HS, dense_rows, numeric_jacobian, random_parameters, with_gaps

covariance = fa.Moments.from_covariance


@given(st.integers(1, 30), st.integers(1, 6), st.integers(0, 3), st.sampled_from([0, 0.3]))
def test_log_likelihood_is_the_dense_one_and_ignores_rotation(n, p, k, share):
    point = random_parameters(p, k, n)
    rows = with_gaps(3 * np.random.default_rng(p).normal(size=(n, p)), share)
    moments = fa.Moments.from_chunks([rows])
    expected = dense_rows(rows, point.mean, point.covariance).sum()
    turn = np.linalg.qr(np.random.default_rng(k).normal(size=(k, k)))[0]
    turned = fa.Parameters(point.loadings @ turn, point.uniquenesses, point.mean)
    assert_allclose([fa.log_likelihood(x, moments) for x in (point, turned)], expected, 1e-11)


@pytest.mark.parametrize("share", [0, 0.3])
def test_no_mean_is_the_best_mean(share):
    point = random_parameters(3, 1, 0)
    rows = with_gaps(point.simulate(25), share)
    best = optimize.minimize(lambda m: -dense_rows(rows, m, point.covariance).sum(), point.mean)
    profiled = fa.log_likelihood(fa.Parameters(point.loadings, point.uniquenesses), rows)
    assert_allclose(profiled, -best.fun, 1e-9)


@pytest.mark.parametrize("n, share", [(40, 0), (3, 0), (40, 0.2)])
def test_score_is_the_gradient(n, share):
    point, rows = random_parameters(5, 2, 1), with_gaps(10 + 3 * HS.iloc[:n, :5], share)
    parts = {name: getattr(point, name) for name in ("loadings", "uniquenesses", "mean")}
    score = fa.score(point, rows)
    for name, value in parts.items():

        def height(x, name=name):
            moved = fa.Parameters(**parts | {name: x})
            return dense_rows(rows, moved.mean, moved.covariance).sum()

        assert_allclose(getattr(score, name).ravel(), numeric_jacobian(height, value), 1e-5)
    assert_allclose(score.loadings, n * score.residual @ point.loadings)
    assert_allclose(score.uniquenesses, n / 2 * score.residual.diagonal())


def test_named_parameters_are_matched_by_name(hs_fit):
    reversed_columns = HS[HS.columns[::-1]]
    assert_allclose(fa.log_likelihood(hs_fit.parameters, reversed_columns), hs_fit.log_likelihood)


def test_the_two_identities(hs_fit):
    point, S = random_parameters(9, 2, 3), HS.cov(ddof=0).to_numpy()
    inverse, gap = np.linalg.inv(point.covariance), HS.mean().to_numpy() - point.mean
    F = np.linalg.slogdet(point.covariance)[1] + np.trace(S @ inverse)
    reduced = -301 / 2 * (9 * np.log(2 * np.pi) + F + gap @ inverse @ gap)
    assert_allclose(fa.log_likelihood(point, HS), reduced)
    a = linalg.eigvalsh(hs_fit.covariance, S)
    assert_allclose(hs_fit.discrepancy, np.sum(np.log(a) + 1 / a - 1))


def test_not_stationary():
    point, data = (
        fa.Parameters([0.5, 0.4], [0.75, 0.84]),
        covariance([[1.1, 0.25], [0.25, 0.9]], 100),
    )
    score = fa.score(point, data)
    assert_allclose(score.residual, np.array([[0.076, 0.052], [0.052, -0.116]]) / 0.96**2)
    assert_allclose(score.loadings.ravel() / 100, [0.06380, -0.02214], atol=5e-6)
    assert_allclose(score.uniquenesses / 100, [0.04123, -0.06293], atol=5e-6)
    assert fa.classify(point, data).kind == "not stationary"


@given(st.floats(0.01, 1.99), st.sampled_from([-1, 1]))
def test_ridge(psi, sign):
    data, point = covariance([[2.0]], 50), fa.Parameters([sign * np.sqrt(2 - psi)], [psi])
    assert_allclose(fa.score(point, data).residual, 0, atol=1e-12)
    assert fa.classify(point, data).kind == "ridge"
    assert_allclose(
        fa.score(fa.Parameters([1], [psi]), data).residual, (1 - psi) / (1 + psi) ** 2, atol=1e-12
    )


def test_saddle_at_zero_loadings():
    point, data = fa.Parameters([0, 0], [1, 1]), covariance([[1, 0.2], [0.2, 1]], 100)
    assert_allclose(fa.score(point, data).residual, [[0, 0.2], [0.2, 0]], atol=1e-14)
    found = fa.classify(point, data)
    assert found.kind == "saddle"
    moved = fa.Parameters(0.1 * found.direction.loadings, [1, 1])
    assert fa.log_likelihood(moved, data) > fa.log_likelihood(point, data)


def test_the_saddle_that_solvers_stop_at():
    S = linalg.toeplitz(0.4 ** np.arange(4))
    data = covariance(S, 100)

    def symmetric(x):
        return fa.Parameters(x[[0, 1, 1, 0]], x[[2, 3, 3, 2]])

    def equations(x):
        score = fa.score(symmetric(x), data)
        return [*score.loadings[:2, 0], *score.uniquenesses[:2]]

    saddle = symmetric(optimize.fsolve(equations, [0.4, 0.65, 0.84, 0.58], xtol=1e-12))
    saturated = stats.multivariate_normal(cov=S).entropy()
    assert_allclose(
        -2 * (fa.log_likelihood(saddle, data) / 100 + saturated), 0.1266836917, atol=1e-10
    )
    assert fa.classify(saddle, data).kind == "saddle"
    for options in ({}, {"n_starts": 1}, {"n_starts": 1, "engine": "pymc"}):
        fit = fa.fit(data, 1, **options)
        assert_allclose(fit.discrepancy, 0.1266816340, atol=1e-10)
        psi = fit.uniquenesses.to_numpy()
        assert_allclose(
            psi if psi[0] > psi[3] else psi[::-1],
            [0.852902, 0.609160, 0.553823, 0.826107],
            atol=2e-5,
        )
        assert fa.classify(fit).kind == "maximum"


@pytest.mark.parametrize("floor", [1e-12, 1e-6, 0.005])
def test_boundary(floor):
    data = covariance(BOUNDARY, 100)
    fit = fa.fit(data, 1, min_uniqueness=floor)
    assert fit.converged
    assert fit.heywood == [0]
    assert_allclose(fit.uniquenesses, [floor, 0.36, 0.36], rtol=0.01)
    assert fa.score(fit.parameters, data).residual[0, 0] < 0
    assert fa.classify(fit.parameters, data, min_uniqueness=floor).kind == "boundary maximum"


def test_a_floor_that_the_score_pulls_away_from_is_no_maximum():
    S = np.array([[1, 0.5, 0.5], [0.5, 1, 0.5], [0.5, 0.5, 1]])
    stuck = fa.Parameters([np.sqrt(1 - 1e-6), 0.5, 0.5], [1e-6, 0.75, 0.75])
    assert fa.classify(stuck, covariance(S, 100)).kind == "not stationary"


@pytest.mark.parametrize("priors", [None, fa.Priors(), fa.Priors(0.5, 3, 1)])
@pytest.mark.parametrize("share", [0, 0.2])
def test_curvature_is_the_derivative_of_the_score(priors, share):
    data = fa.Moments.from_data(with_gaps(HS.iloc[:60, :4], share)).standardized
    problem, point = exploratory_problem(data, 2, priors=priors), random_parameters(4, 2, 5).point
    value = numeric_jacobian(lambda x: problem.log_density(x)[0], point.ravel())
    slope = numeric_jacobian(lambda x: problem.log_density(x)[1], point.ravel())
    assert_allclose(problem.log_density(point.ravel())[1], value, atol=1e-5)
    assert_allclose(problem.curvature(point.ravel()), -slope, atol=1e-5)


def test_matrix_free_curvature_agrees_with_the_dense(hs_fit, monkeypatch):
    surplus = fa.Parameters(
        np.pad(hs_fit.parameters.loadings, [(0, 0), (0, 1)]), hs_fit.uniquenesses.to_numpy()
    )
    points = [hs_fit.parameters, surplus, fa.fit(HS, 4).parameters]
    dense = [fa.classify(point, HS) for point in points]
    assert [found.kind for found in dense] == ["maximum", "saddle", "boundary maximum"]
    monkeypatch.setattr(stationary, "FULL_HESSIAN", 0)
    assert_allclose(
        [fa.classify(x, HS).curvature for x in points], [d.curvature for d in dense], atol=1e-6
    )
