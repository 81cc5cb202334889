import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from fa_pymc.workflow.selection.ranking import rank
from tests.helpers import BOUNDARY, HS, QUIET, SCHOOLS, THREE

ONE = "g =~ " + " + ".join(HS)


def test_the_ladder_by_school():
    table = fa.invariance(SCHOOLS, THREE, "school")
    assert list(table.index) == ["configural", "metric", "scalar", "strict"]
    assert_allclose(table["chi_square"], [115.851, 124.044, 164.103, 181.511], atol=1e-3)
    assert list(table["df"]) == [48, 54, 60, 69]
    assert_allclose(table["chi_square_diff"][1:], [8.192, 40.059, 17.409], atol=1e-3)
    assert_allclose(table.loc["metric", "p_diff"], stats.chi2(6).sf(8.1922), rtol=1e-4)
    assert "first step to fail is scalar" in repr(table)


def test_releasing_equalities_finds_the_partial_model():
    scalar = fa.FactorModel(THREE, group="school", equal=["loadings", "intercepts"])
    fit = fa.fit(SCHOOLS, scalar)
    worst = fit.modification_indices(equalities=True).query("op == '~1'").iloc[0]
    partial = fa.invariance(SCHOOLS, fa.FactorModel(THREE, partial=["x3 ~ 1"]), "school")
    assert worst["lhs"] == "x3"
    gain = fit.indices.chi_square - partial.loc["scalar", "chi_square"]
    assert worst["mi"] == pytest.approx(gain, rel=0.15)


def test_nesting_is_found_however_the_models_are_written():
    models = {
        "one": ONE,
        "three": THREE,
        "cross": fa.FactorModel("visual =~ x9\n" + THREE, unit_variance=True),
        "other": "a =~ x1 + x2 + x7\nb =~ x4 + x5 + x6\nc =~ x3 + x8 + x9",
    }
    table = fa.compare(SCHOOLS, models=models, loo=False)
    assert table["nested_in"][list(models)].tolist() == ["three", "cross", "", ""]
    assert_allclose(table.loc["three", ["chi_square_diff", "df_diff"]].tolist(), [32.923, 1], 1e-4)
    assert "conservative" in table.loc["one", "flags"]
    assert "conservative" not in table.loc["three", "flags"]
    assert list(table.index[table["recommended"]]) == ["cross"]


def test_models_with_and_without_groups_count_their_means_alike():
    strict = ["loadings", "intercepts", "residuals", "lv.variances", "lv.covariances", "means"]
    models = {"pooled": THREE, "equal": fa.FactorModel(THREE, group="school", equal=strict), "k": 3}
    table = fa.compare(SCHOOLS, models=models, loo=False)
    assert_allclose(table.loc["pooled", "bic"], table.loc["equal", "bic"])
    assert table.loc["pooled", "nested_in"] == "k"


def test_models_of_different_variables_are_refused():
    with pytest.raises(ValueError, match="differ in x9"):
        fa.compare(HS, models={"all": ONE, "most": ONE.removesuffix("+ x9")}, loo=False)


def test_loo_between_texts():
    table = fa.compare(HS, models={"one": ONE, "three": THREE}, draws=400, chains=2, **QUIET)
    assert_allclose(table["elpd_loo"], -table["aic"] / 2 - 9, atol=4)  # AIC leaves the means out
    assert table["recommended"]["three"]


def test_an_improper_recommendation_is_said_to_be_one():
    table = fa.compare(fa.Moments.from_covariance(BOUNDARY, 100), [0, 1], loo=False)
    assert table["recommended"][1]
    assert "improper (Heywood" in table.attrs["verdict"][1]
    assert "best proper solution is 0 factors" in table.attrs["verdict"][1]


def test_a_proper_solution_is_preferred_where_it_is_as_good():
    columns = {"bic": [10.0, 12, 30], "aic": [9.0, 8, 7], "n_parameters": [5, 6, 7]}
    table = rank(pd.DataFrame(columns).assign(flags=["Heywood", "", ""]), str)
    assert np.flatnonzero(table["recommended"]).tolist() == [1]
    assert "passes over 0" in repr(table)
    assert "By BIC the best is 0.\nBy AIC the best is 2." in repr(table)


@pytest.mark.parametrize("residual_covariance", [0.0, 0.1])
def test_the_verdict_says_if_a_difference_test_rejects_the_recommendation(residual_covariance):
    covariance = pd.DataFrame(0.5 + 0.5 * np.eye(6), list("abcdef"), list("abcdef"))
    covariance.loc["a", "b"] = covariance.loc["b", "a"] = 0.5 + residual_covariance
    one = "g =~ a + b + c + d + e + f"
    models = {"plain": one, "idle": f"{one}\nc ~~ d", "needed": f"{one}\na ~~ b"}
    table = fa.compare(fa.Moments.from_covariance(covariance, 400), models=models, loo=False)
    verdict = " ".join(table.attrs["verdict"])
    assert table["recommended"]["plain"]
    assert ("rejects plain in favour of needed" in verdict) == (residual_covariance > 0)
    assert "in favour of idle" not in verdict
