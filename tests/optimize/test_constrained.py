"""The constrained route against dense formulas, its invariances, and its boundaries."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fa_pymc as fa
from fa_pymc.optimize import derivatives, solve, stationary
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import pose
from tests.benchmarks.confirmatory import random_case
from tests.helpers import BIFACTOR, HS, SCHOOLS, THREE, dense_rows, numeric_jacobian, with_gaps

GAPS = SCHOOLS.assign(**dict(zip(HS, with_gaps(HS, 0.03).T)))
EVERYTHING = fa.FactorModel(
    THREE + "g =~ visual + a*verbal + a*speed\nx1 ~~ x9 + x4\nspeed =~ 0.2*x2",
    group="school",
    equal=["loadings", "intercepts"],
)


def exactly(covariance, n_obs=500):
    names = [f"x{j + 1}" for j in range(len(covariance))]
    return fa.Moments.from_covariance(pd.DataFrame(covariance, names, names), n_obs)


@pytest.mark.parametrize("priors", [None, fa.Priors(cross_loading_scale=0.1, lkj_eta=3)])
def test_the_derivatives_are_those_of_the_density(priors):
    problem = pose(observe(GAPS, EVERYTHING).moments, EVERYTHING, priors)
    theta = next(solve.starts(problem, np.random.default_rng(0))) + 0.02
    slopes = numeric_jacobian(lambda x: np.append(*problem.log_density(x)), theta)
    assert_allclose(problem.log_density(theta)[1], slopes[:, 0], atol=1e-5)
    assert_allclose(problem.curvature(theta), -slopes[:, 1:], atol=1e-5)


@pytest.mark.parametrize("on_grid", [True, False])
def test_the_information_is_the_derivative_with_many_patterns(on_grid, monkeypatch):
    monkeypatch.setattr(derivatives.CellDerivatives, "_is_grid_quicker", lambda *_: on_grid)
    rows = SCHOOLS.assign(**dict(zip(HS, with_gaps(HS, 0.08).T)))
    problem = pose(observe(rows, EVERYTHING).moments, EVERYTHING, None)
    rng = np.random.default_rng(0)
    theta = next(solve.starts(problem, rng)) + 0.02
    step = 1e-6 * rng.normal(size=len(theta))
    change = problem.log_density(theta - step)[1] - problem.log_density(theta + step)[1]
    assert_allclose(problem.curvature(theta) @ step * 1e6, change * 1e6 / 2, atol=1e-4)


def test_each_groups_view_has_the_dense_likelihood_and_scores():
    fit, total = fa.fit(GAPS, EVERYTHING), 0
    for school, rows in GAPS.groupby("school"):
        view = fit.groups[school]
        own = dense_rows(rows[list(HS)], view.mean.to_numpy(), view.covariance.to_numpy()).sum()
        assert_allclose(
            [view.log_likelihood, fa.log_likelihood(view.parameters, rows[list(HS)])], own
        )
        assert view.n_obs == len(rows)
        pd.testing.assert_frame_equal(view.loadings, fit.loadings.loc[school])
        pd.testing.assert_frame_equal(
            view.factor_scores(rows), fit.factor_scores(GAPS).loc[rows.index]
        )
        total += own
    assert_allclose(total, fit.log_likelihood)


@given(st.integers(0, 1000))
def test_units_signs_and_orders_change_nothing(seed):
    rng, plain = np.random.default_rng(seed), fa.fit(HS, THREE)
    units = rng.choice([-1, 1], 9) * 10 ** rng.uniform(-4, 4, 9)
    rows = ((HS + rng.uniform(-100, 100, 9)) * units).iloc[:, rng.permutation(9)]
    text = "\n".join(
        f"{factor} =~ " + " + ".join(rng.permutation(plain.loadings.query(f"{factor} != 0").index))
        for factor in plain.loadings
    )
    fit = fa.fit(rows, text, random_seed=seed)
    assert_allclose(fit.indices.chi_square, 85.3055, atol=1e-4)
    assert_allclose(
        fit.standardized().loadings.loc[list(HS)].abs(), plain.standardized().loadings, atol=1e-6
    )
    assert (fit.table().query("op == '=~'").groupby("lhs")["standardized"].first() > 0).all()


def test_a_first_indicator_that_measures_nothing():
    loadings = np.array([0, 0.7, 0.7, -0.6, 0.5])
    data = exactly(np.outer(loadings, loadings) + np.diag(1 - loadings**2))
    fit = fa.fit(data, "f =~ x1 + x2 + x3 + x4 + x5")
    assert fit.discrepancy < 1e-12
    assert_allclose(fit.loadings["f"].abs(), np.abs(loadings), atol=1e-7)


def test_the_search_finds_the_better_of_two_clusters():
    loadings = np.array([[0.85] * 3 + [0] * 5, [0] * 3 + [0.66] * 5]).T
    data = exactly(loadings @ loadings.T + np.diag(1 - np.sum(loadings**2, axis=1)))
    text = "f =~ " + " + ".join(data.names)
    assert_allclose(fa.fit(data, text).log_likelihood, fa.fit(data, 1).log_likelihood)
    assert fa.fit(data, text, n_starts=1).log_likelihood < fa.fit(data, 1).log_likelihood - 1


def test_a_singular_phi_is_named_and_is_the_best_proper_solution():
    text = "a =~ x4 + x7 + x1\nb =~ x5 + x8 + x2\nc =~ x6 + x9 + x3"
    fit = fa.fit(HS, text)
    assert fit.converged
    assert not fit.is_proper
    assert "singular" in fit.summary()
    assert fa.classify(fit).kind == "boundary maximum"
    assert 0 < np.linalg.eigvalsh(fit.factor_correlation)[0] < 1e-4
    rows, mask = (HS[list(fit.names)] - fit.mean).to_numpy(), fit.loadings.to_numpy() != 0

    def loss(x):  # any Φ, as a product, so that every point is proper
        loadings = mask * x[:9, None] @ x[18:].reshape(3, 3)
        covariance = loadings @ loadings.T + np.diag(x[9:18] ** 2)
        return -stats.multivariate_normal(cov=covariance).logpdf(rows).sum()

    best = optimize.minimize(loss, np.r_[np.full(18, 0.7), np.eye(3).ravel() + 0.3])
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-3)
    assert fit.standard_errors().factor_correlation.isna().any(axis=None)


@pytest.mark.parametrize("unit_variance", [False, True])
def test_a_negative_disturbance_is_named(unit_variance):
    phi = np.array([[1, 0.7, 0.7], [0.7, 1, 0.35], [0.7, 0.35, 1]])
    loadings = np.kron(np.eye(3), np.full((3, 1), 0.7))
    model = fa.FactorModel(THREE + "g =~ visual + verbal + speed", unit_variance=unit_variance)
    fit = fa.fit(exactly(loadings @ phi @ loadings.T + 0.51 * np.eye(9)), model)
    assert (fit.converged, fit.heywood) == (True, ["visual"])
    assert fit.factor_correlation.loc["visual", "g"] == pytest.approx(1, abs=1e-5)


def test_fixed_values_that_no_covariance_has():
    model = fa.FactorModel(THREE + "visual ~~ 1.2*verbal", unit_variance=True)
    with pytest.raises(ValueError, match=r"visual ~~ verbal.*positive-definite"):
        fa.fit(HS, model)


def test_two_factors_fixed_to_be_one():
    two = fa.FactorModel("a =~ x1 + x2 + x3\nb =~ x4 + x5 + x6\na ~~ 1*b", unit_variance=True)
    assert_allclose(fa.fit(HS, two).log_likelihood, fa.fit(HS.iloc[:, :6], 1).log_likelihood)


def test_matrices_serve_as_rows_do():
    def moments(rows):
        return fa.Moments.from_covariance(rows.cov(), len(rows), ddof=1, mean=rows.mean())

    model = fa.FactorModel(
        "f =~ x6 + x4 + x5 + x1", group="school", equal=["loadings", "intercepts"]
    )
    parts = {
        label: moments(rows[list(HS)]) for label, rows in SCHOOLS.groupby("school", sort=False)
    }
    pd.testing.assert_frame_equal(
        fa.fit(parts, model).table(), fa.fit(SCHOOLS, model).table(robust=False), atol=1e-6
    )
    some = fa.fit(fa.Moments.from_data(GAPS[list(HS)]), model.definition)
    assert_allclose(some.log_likelihood, fa.fit(GAPS, model.definition).log_likelihood)
    with pytest.raises(ValueError, match="needs the means"):
        fa.fit(fa.Moments.from_covariance(HS.cov(), 301), THREE + "x1 ~ 5*1")


def test_rows_with_no_group_are_reported():
    rows = SCHOOLS.assign(
        school=SCHOOLS["school"].mask(SCHOOLS.index < 3).mask(SCHOOLS.index == 5, " ")
    )
    with pytest.warns(UserWarning, match="4 observations with no value of school"):
        fit = fa.fit(rows, fa.FactorModel(THREE, group="school"))
    assert fit.n_obs == 297
    assert "4 observations with no group" in fit.summary()


def test_a_pattern_keeps_its_names_and_is_the_same_as_its_text():
    pattern = pd.DataFrame(BIFACTOR, HS.columns, ["general", "verbal", "speed"])[::-1]
    fit = fa.fit(HS, 3, pattern=pattern)
    assert list(fit.standard_errors().loadings) == list(fit.factor_scores(HS)) == list(pattern)
    by_school = fa.fit(SCHOOLS[[*HS, "school"]], fa.FactorModel(pattern, group="school"))
    apart = [fa.fit(rows[list(HS)], pattern) for _, rows in SCHOOLS.groupby("school")]
    assert_allclose(by_school.log_likelihood, sum(one.log_likelihood for one in apart))
    assert by_school.df == 2 * fit.df


def test_the_methods_for_large_problems_reach_the_same_point(monkeypatch):
    expected = fa.fit(GAPS, EVERYTHING).table(robust=False)
    monkeypatch.setattr(solve, "CHEAP_HESSIAN", 0)
    monkeypatch.setattr(solve, "FULL_HESSIAN", 0)
    monkeypatch.setattr("fa_pymc.families.normal.family.FEW_PATTERNS", 10**6)
    found = fa.fit(GAPS, EVERYTHING, n_starts=2).table(robust=False)
    pd.testing.assert_frame_equal(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "model",
    [THREE, BIFACTOR, "f =~ x1 + x2\ng =~ x4 + x5 + x6\nf ~~ 0*g"],
    ids=["text", "zeros", "ridge"],
)
def test_curvature_without_a_hessian_is_the_same(model, monkeypatch):
    fit = fa.fit(HS, model)
    dense = fa.classify(fit)
    monkeypatch.setattr(stationary, "FULL_HESSIAN", 0)
    from_gradients = fa.classify(fit)
    assert from_gradients.kind == dense.kind
    assert from_gradients.curvature == pytest.approx(dense.curvature, abs=1e-6)


def test_a_climb_converges_on_an_edge_that_presses_back_hard():
    fit = fa.fit(*random_case(161), n_starts=1)
    assert fit.singular and fit.stationarity < 1e-7
