"""Sampling weights, score tests and a fixed ν, against SciPy's density and against refits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize

import fa_pymc as fa
from fa_pymc.optimize.derivatives import derivatives_by_group
from tests.workflow.student.cases import GAPS, ROWS, TEXT, TRUTH, dense_t, student

COUNTS = np.random.default_rng(0).integers(0, 4, len(ROWS))


@pytest.mark.parametrize("model", [student(1), student(TEXT)], ids=["exploratory", "confirmatory"])
def test_integer_weights_give_the_estimates_of_repeated_rows(model):
    weighted = fa.fit(GAPS, model, weights=COUNTS)
    repeated = fa.fit(GAPS.loc[GAPS.index.repeat(COUNTS)], model)
    assert_allclose(weighted.table()["estimate"], repeated.table()["estimate"], rtol=1e-5)
    assert_allclose(weighted.discrepancy, repeated.discrepancy, rtol=1e-5)


def dense_sandwich(log_densities, theta, weights):
    """A and B, by differences of the rows' log densities."""
    steps = 1e-4 * np.eye(len(theta))

    def scores(at):
        return np.array([log_densities(at + h) - log_densities(at - h) for h in steps]) / 2e-4

    information = np.array([scores(theta - h) - scores(theta + h) for h in steps]) @ weights / 2e-4
    return information, (scores(theta) * weights**2) @ scores(theta).T


def test_weighted_errors_and_scaled_test_are_those_of_dense_sandwiches(tmp_path):
    rows, weights = ROWS[[*"abc"]].to_numpy(), (COUNTS + 0.5) / np.mean(COUNTS + 0.5)
    model = student("f =~ 1*a + 1*b + 1*c")
    fit, lower = fa.fit(ROWS, model, weights=weights), np.tril_indices(3)

    def fitted(theta):
        return dense_t(rows, theta[:3], np.diag(theta[3:6]) + theta[6], theta[7])

    def saturated(theta):
        root = np.zeros((3, 3))
        root[lower] = theta[3:9]
        return dense_t(rows, theta[:3], root @ root.T, theta[9])

    table = fit.table()
    variances = table[table["op"].isin(["~~", "df"])]
    a, b = dense_sandwich(fitted, np.append(fit.mean, variances["estimate"]), weights)
    errors = np.sqrt(np.diag(np.linalg.inv(a) @ b @ np.linalg.inv(a)))
    assert_allclose(variances["se"], errors[3:], rtol=1e-3)

    start = np.concatenate([fit.mean, np.linalg.cholesky(fit.covariance)[lower], [fit.nu]])
    best = minimize(lambda theta: -weights @ saturated(theta), start)
    traces = [
        np.trace(np.linalg.solve(*pair))
        for pair in [dense_sandwich(saturated, best.x, weights), (a, b)]
    ]
    assert_allclose(fit.indices.chi_square, 2 * (-best.fun - fit.log_likelihood), rtol=1e-4)
    assert_allclose(fit.indices.scaling_factor, (traces[0] - traces[1]) / 2, rtol=2e-3)

    fa.save(fit, tmp_path / "fit.nc")
    assert fa.load(tmp_path / "fit.nc").indices.scaling_factor == fit.indices.scaling_factor


def test_modification_indices_foretell_refits():
    rows = stats.multivariate_t(TRUTH.mean, TRUTH.covariance, df=3, seed=2).rvs(4000)
    rows = pd.DataFrame(rows, columns=ROWS.columns)
    fit = fa.fit(rows, student(TEXT))
    for lhs, op, rhs, mi, epc in fit.modification_indices().head(3).to_numpy():
        wider = fa.fit(rows, student(f"{TEXT}\n{lhs} {op} {rhs}"))
        estimate = wider.table().set_index(["lhs", "op", "rhs"]).loc[(lhs, op, rhs), "estimate"]
        assert mi == pytest.approx(2 * (wider.log_likelihood - fit.log_likelihood), rel=0.1)
        assert epc == pytest.approx(estimate, rel=0.1)


def test_the_expected_information_is_the_covariance_of_the_scores():
    rows = stats.multivariate_t(TRUTH.mean, TRUTH.covariance, df=6, seed=3).rvs(40_000)
    rows[::2, :2] = np.nan
    fit = fa.fit(pd.DataFrame(rows, columns=ROWS.columns), student(TEXT))
    objective, table = fit.problem.objective, fit.problem.table
    ((moves, _),) = derivatives_by_group(table, fit.theta)
    expected = fit.family.cell_derivatives(fit.estimate, 0, moves)[1]
    units = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    found = objective.cell_score_covariance(objective.terms(table, fit.theta), 0, moves)
    assert_allclose(found / units, expected / units, atol=0.05)  # its error is about 0.01


def test_nu_can_be_fixed(tmp_path):
    free, fixed = fa.fit(GAPS, student(TEXT)), fa.fit(GAPS, student(TEXT + "\nnu == 9"))
    assert fixed.nu == 9 and fixed.table()["se"].iloc[-1] == 0
    assert fixed.indices.n_parameters == free.indices.n_parameters - 1
    assert_allclose(fixed.log_likelihood, dense_t(GAPS, fixed.mean, fixed.covariance, 9).sum())
    at_best = fa.fit(GAPS, student(f"{TEXT}\nnu == {free.nu}"))
    assert_allclose(at_best.table()["estimate"], free.table()["estimate"], rtol=1e-5)
    fa.save(fixed, tmp_path / "fit.nc")
    assert fa.load(tmp_path / "fit.nc").table().equals(fixed.table())


@pytest.mark.parametrize(
    ("line", "family", "message"),
    [
        ("nu == 4", "normal", "family='student'"),
        ("nu == 0.1", "student", "between"),
        ("nu == a", "student", "Give a number"),
    ],
)
def test_a_mistaken_nu_is_refused(line, family, message):
    with pytest.raises(ValueError, match=f"Line 3.*{message}"):
        fa.fit(ROWS, fa.FactorModel(f"{TEXT}\n{line}", family=family))


def weighted_t_rows():
    """With ν = 4, and weights that inflate chi-square by more than half."""
    rng = np.random.default_rng(1)
    rows = 0.7 * rng.standard_normal((1000, 1)) + 0.7 * rng.standard_normal((1000, 5))
    rows /= np.sqrt(rng.chisquare(4, (1000, 1)) / 4)
    return pd.DataFrame(rows, columns=[*"abcde"]), rng.lognormal(0, 1, 1000)


ONE = "f =~ a + b + c + d + e"


def test_unequal_weights_do_not_hide_a_wrong_nu():
    rows, weights = weighted_t_rows()
    models = {"free": student(ONE), "wrong": student(f"{ONE}; nu == 30")}
    table = fa.compare(rows, models=models, weights=weights, loo=False)
    assert table["recommended"].idxmax() == "free" and "criterion" not in table
    models["wrong"] = student(f"{ONE}; a ~~ b")
    assert "criterion" in fa.compare(rows, models=models, weights=weights, loo=False)


def test_the_test_of_a_fixed_nu_allows_for_the_weights():
    rows, weights = weighted_t_rows()
    models = {"free": student(ONE), "fixed": student(f"{ONE}; nu == 4")}
    test = fa.compare(rows, models=models, weights=weights, loo=False).loc["fixed"]
    free = fa.fit(rows, models["free"], weights=weights)
    robust, plain = (free.table(robust=is_robust)["se"].iloc[-1] for is_robust in (True, False))
    factor = test["chi_square_diff"] / test["chi_square_diff_scaled"]
    assert_allclose(factor, (robust / plain) ** 2, rtol=0.15)


def test_a_spike_on_one_heavy_row_is_blamed_on_its_weight():
    rows, _ = weighted_t_rows()
    with pytest.raises(ValueError, match="Trim the largest weights"):
        fa.fit(rows, student(ONE), weights=np.append(400, np.ones(999)))
