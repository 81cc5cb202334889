"""Verdicts and errors on simulated data, where they should speak and where they should not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.families.normal.family import Normal

ONE = "f =~ x1 + x2 + x3 + x4"
TWO = f"{ONE}; h =~ x5 + x6"


def simulate(n, sizes=(4,), loading=0.7, seed=0, nu=None):
    rng = np.random.default_rng(seed)
    factors = np.sqrt(0.6) * rng.normal(size=(n, len(sizes))) + np.sqrt(0.4) * rng.normal(
        size=(n, 1)
    )
    rows = loading * np.repeat(factors, sizes, axis=1) + 0.7 * rng.normal(size=(n, sum(sizes)))
    if nu is not None:
        rows /= np.sqrt(rng.chisquare(nu, (n, 1)) / nu)
    return pd.DataFrame(rows, columns=[f"x{j + 1}" for j in range(sum(sizes))])


def ladder(first, second, model):
    data = pd.concat([first.assign(g="A"), second.assign(g="B")], ignore_index=True)
    return fa.invariance(data, model, group="g").attrs


def said(attrs):
    return " ".join(attrs["verdict"])


def test_no_invariance_holds_for_a_factor_that_a_group_lacks():
    found = ladder(simulate(400), simulate(150, loading=0, seed=1), ONE)
    assert found["holding"] == []
    assert "do not show f in group B" in said(found)
    assert "metric" in ladder(simulate(400), simulate(150, seed=1), ONE)["holding"]


def test_no_step_holds_after_one_that_cannot_be_tested():
    model = fa.FactorModel(ONE, partial=["x2 ~ 1", "x3 ~ 1", "x4 ~ 1"])
    assert ladder(simulate(300), simulate(300) + 0.5, model)["holding"] == ["metric"]


@pytest.mark.parametrize(("freed", "is_untested"), [("x5 ~ 1", True), ("x2 ~ 1", False)])
def test_one_equal_intercept_tests_nothing(freed, is_untested):
    groups = simulate(300, (4, 2)), simulate(300, (4, 2), seed=1)
    found = ladder(*groups, fa.FactorModel(TWO, partial=[freed]))
    assert "scalar" in found["holding"]
    assert ("not established for h" in said(found)) == is_untested


def test_invariance_names_the_intercept_that_differs_in_a_t_model():
    groups = simulate(250, nu=5), simulate(250, seed=1, nu=5) + np.array([0, 0, 0.8, 0])
    assert "partial=['x3 ~ 1']" in said(ladder(*groups, fa.FactorModel(ONE, family="student")))


def test_compare_says_when_its_choice_does_not_fit_or_has_a_factor_to_spare():
    data = simulate(600, (4, 4))
    wrong = {"one": "f =~ " + " + ".join(data)}
    right = wrong | {"two": f"{TWO} + x7 + x8"}
    assert "does not fit" in said(fa.compare(data, models=wrong, loo=False).attrs)
    assert "does not fit" not in said(fa.compare(data, models=right, loo=False).attrs)
    assert "Try fewer" in said(fa.compare(data, [3, 4], loo=False).attrs)
    assert "Try fewer" not in said(fa.compare(data, [2, 3], loo=False).attrs)


def test_a_single_indicator_has_no_reliability():
    omega = fa.reliability(fa.fit(simulate(300, (4, 1)), f"{ONE}; h =~ x5"))["omega"]
    assert omega.isna().tolist() == [False, True]


def test_a_scale_factor_leaves_reliability_as_it_is():
    answers = simulate(400).round().clip(-1, 1)
    free, scaled = (
        fa.reliability(fa.fit(answers, fa.FactorModel(text, ordinal=True)))["omega"]
        for text in (ONE, f"{ONE}; x2 ~*~ 0.5*x2")
    )
    assert_allclose(scaled, free, atol=1e-4)


@pytest.mark.parametrize("family", ["normal", "student"])
def test_the_bootstrap_agrees_with_robust_errors_under_weights(family):
    data = simulate(400, nu=6 if family == "student" else None)
    weights = np.random.default_rng(1).gamma(1, size=len(data))  # which widen errors by √2
    model = fa.FactorModel(ONE, family=family)
    robust = fa.fit(data, model, weights=weights).standard_errors().intervals()["se"]
    resampled = fa.bootstrap(data, model, weights=weights, n_replicates=100).intervals()["se"]
    assert_allclose(resampled, robust, rtol=0.3)
    assert_allclose((resampled / robust).mean(), 1, atol=0.12)


def test_the_bootstrap_raises_a_failure_of_the_solver(monkeypatch):
    def fail(*_):
        raise np.linalg.LinAlgError("planted")

    monkeypatch.setattr(Normal, "climb", fail)
    with pytest.raises(np.linalg.LinAlgError, match="planted"):
        fa.bootstrap(simulate(200), ONE, n_replicates=4)
