"""Linear equalities. The figures are those of lavaan's `cfa()`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS, SCHOOLS

MARKED = "f =~ x1 + a*x2 + b*x3\ng =~ x4 + x5 + x6\n"
UNSCALED = "f =~ NA*x1 + a*x1 + b*x2 + c*x3\ng =~ x4 + x5 + x6\n"
INTERCEPTS = "x1 ~ i*1\nx2 ~ j*1\nx3 ~ k*1\n"
CODED = UNSCALED + "a + b + c == 3\n" + INTERCEPTS + "f ~ m*1\ni + j + k == 0\n"
LAVAAN = json.loads((Path(__file__).parents[1] / "reference/equalities.json").read_text())
ITEMS = HS.loc[:, "x1":"x6"].apply(np.digitize, bins=[2.5, 4.5])


def fitted(name, **options):
    case = LAVAAN[name]
    settings = {key: case[key] for key in ("unit_variance", "group", "ordinal") if key in case}
    data = ITEMS if "ordinal" in case else SCHOOLS
    return fa.fit(data, fa.FactorModel(case["text"], **settings), **options)


@pytest.mark.parametrize("name", LAVAAN)
def test_estimates_errors_and_tests_are_those_of_lavaan(name):
    fit, case = fitted(name), LAVAAN[name]
    assert fit.converged and fit.df == case["df"]
    assert fit.indices.chi_square == pytest.approx(case["chisq"], abs=2e-3)
    table, key = fit.table(robust="ordinal" in case), ["lhs", "op", "rhs", "group"]
    table["group"] = pd.factorize(table["group"])[0] + 1
    both = pd.DataFrame(case["table"]).merge(table, "left", key, suffixes=("_lavaan", ""))
    assert_allclose(both["estimate"], both["est"], atol=1e-3)
    assert_allclose(both["se"], both["se_lavaan"], rtol=0.01)


def test_a_sum_survives_saving_and_resampling(tmp_path):
    fit = fitted("paths")
    fa.save(fit, tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(fa.load(tmp_path / "fit.nc").table(False), fit.table(False))
    assert fa.identify(fit).status in ("global", "local")


def test_releasing_any_term_of_a_sum_has_lavaans_score_test():
    found = fitted("marker").modification_indices(equalities=True)
    assert_allclose(found.loc[found["op"] == "=~", "mi"], [0.656] * 4, atol=1e-3)


def test_a_variance_that_others_give_stays_positive():
    text = MARKED + "x1 ~~ u*x1\nx2 ~~ v*x2\nx4 ~~ w*x4\n"
    fit = fa.fit(HS, text + "w == u - v - 3")
    held = fa.fit(HS, text + "w == 0\nu == v + 3")
    assert labelled(fit, "uvw")["estimate"].min() > 0
    assert fit.converged and fit.log_likelihood >= held.log_likelihood - 0.01


def test_a_sum_holds_in_any_units_and_for_heavy_tails():
    text = "f =~ x1 + a*x2 + b*x3 + c*x9\n"
    fit = fa.fit(HS, fa.FactorModel(text + "a + b == c + 1", family="student"))
    rescaled = HS.assign(x2=1000 * HS["x2"], x9=-HS["x9"] / 50)
    other = fa.fit(rescaled, fa.FactorModel(text + "a/1000 + b == 1 - 50*c", family="student"))
    found = labelled(fit, "abc")["estimate"]
    assert found @ [1, 1, -1] == pytest.approx(1)
    assert_allclose(labelled(other, "abc")["estimate"], found * [1000, 1, -1 / 50], rtol=1e-4)


@pytest.mark.parametrize("partial", [[], ["f =~ x1", "x1 ~ 1"]])
def test_effects_coding_changes_no_step_of_invariance(partial):
    coded, marked = (
        fa.invariance(SCHOOLS, fa.FactorModel(text, partial=partial), "school")
        for text in (CODED, "f =~ x1 + x2 + x3\ng =~ x4 + x5 + x6")
    )
    assert_allclose(coded[["chi_square", "df"]], marked[["chi_square", "df"]], atol=1e-4)
    assert coded.attrs["verdict"] == marked.attrs["verdict"]


def test_an_equality_holds_within_each_group_at_each_step():
    stated, shared = (
        fa.invariance(SCHOOLS, fa.FactorModel(text, partial=["f =~ x2"]), "school")
        for text in (MARKED + "a == b", MARKED.replace("b*", "a*"))
    )
    assert_allclose(stated[["chi_square", "df"]], shared[["chi_square", "df"]], atol=1e-4)
    with pytest.raises(ValueError, match="labels of different groups"):
        fa.invariance(SCHOOLS, LAVAAN["groups"]["text"], "school")


def test_a_definition_that_divides_by_zero_has_no_value():
    assert labelled(fa.fit(HS, MARKED + "d := a/(b - b)"), "d").isna().all(axis=None)


def test_the_observations_needed_for_a_label_or_a_definition():
    found = fa.identify(fa.fit(HS, MARKED + "same := a\ntwice := 2*a"))
    needed = found.rows_needed(0.05, "f =~ x2")
    assert found.rows_needed(0.05, "a") == found.rows_needed(0.05, "same") == needed
    assert found.rows_needed(0.1, ["twice", "a"]) == needed


def labelled(fit, labels):
    return fit.table(robust=False).set_index("label").loc[list(labels), ["estimate", "se"]]


def test_one_label_as_a_linear_function_of_another():
    fit = fa.fit(HS, MARKED + "a == 2*b - 1")
    assert fit.df == 9
    assert_allclose(labelled(fit, "ab"), [[0.5782, 0.1081], [0.7891, 0.0541]], atol=1e-4)


def test_effects_coding_of_loadings_and_intercepts(tmp_path):
    fit = fa.fit(HS, CODED)
    assert fit.df == 8
    estimates = [1.3234, 0.7397, 0.9369, -0.9199, 2.8150, -1.8951, 4.4247]
    errors = [0.1121, 0.0932, 0.0947, 0.4978, 0.4153, 0.4212, 0.0499]
    assert_allclose(labelled(fit, "abcijkm").T, [estimates, errors], atol=1e-4)
    assert_allclose(fit.log_likelihood, fa.fit(HS, MARKED).log_likelihood)
    fa.save(fit, tmp_path / "fit.nc")
    assert_allclose(labelled(fa.load(tmp_path / "fit.nc"), "abcijkm"), labelled(fit, "abcijkm"))


def test_expected_changes_are_on_the_coded_scale():
    found = fa.fit(HS, UNSCALED + "a + b + c == 3").modification_indices()
    marked = fa.fit(HS, MARKED).modification_indices()
    on_f = [frame.query("lhs == 'f' and rhs == 'x5'")["epc"].item() for frame in (found, marked)]
    assert on_f[0] == pytest.approx(1.3234 * on_f[1], rel=1e-3)


def test_every_draw_meets_the_coding():
    posterior = fa.sample(HS, CODED, random_seed=0).posterior
    draws = posterior["parameters"].isel(chain=0).to_pandas()
    assert_allclose(draws[["f =~ x1", "f =~ x2", "f =~ x3"]].sum(axis=1), 3)
    assert_allclose(draws[["x1 ~ 1", "x2 ~ 1", "x3 ~ 1"]].sum(axis=1), 0, atol=1e-10)
    assert abs(draws["f ~ 1"].mean() - np.mean(HS[["x1", "x2", "x3"]].to_numpy())) < 0.05


@pytest.mark.parametrize(
    "text, message",
    [
        (MARKED + "a == 1\na == 2", "Line 4.*contradicts"),
        ("f =~ a*x1 + x2 + x3\na == 2", "contradicts.*NA"),
        (MARKED + "a == 1/0", "not finite"),
        (MARKED + "x1 ~~ v*x1\nv == -1", "negative"),
        (MARKED + "x1 ~~ v*x1\nx2 ~~ w*x2\nv + w == -1", "negative"),
        (MARKED + "d := a*b\nd == 1", "nonlinear"),
        (MARKED + "g ~ 1\ng ~~ 0*g", r"Add f ~~ 0\*g"),
        (MARKED + "x1 | s*t1\nx2 | t*t1\ns == t", "thresholds"),
    ],
)
def test_other_equalities_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(HS, text)


@pytest.mark.parametrize("label", ["a", "b"])
def test_a_profile_under_effects_coding_is_that_of_a_share_of_the_loadings(label):
    marker = "f =~ x1 + b*x2 + c*x3; h =~ x4 + x5 + x6; of_a := 3/(1 + b + c); of_b := b*of_a"
    coded = "f =~ NA*x1 + a*x1 + b*x2 + c*x3; h =~ x4 + x5 + x6; a + b + c == 3"
    share = fa.profile(fa.fit(HS, marker), f"of_{label}", steps=6)
    assert_allclose(fa.profile(fa.fit(HS, coded), label, steps=6).interval, share.interval, 1e-4)


def test_what_cannot_follow_an_equality_says_so():
    with pytest.raises(ValueError, match="posterior, are not offered where == gives f =~ x9"):
        fa.sample(HS, LAVAAN["marker"]["text"])
