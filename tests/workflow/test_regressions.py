"""Regressions, covariates and defined parameters, against lavaan's `sem()`."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fa_pymc as fa

ROOT = Path(__file__).parents[2]
LAVAAN = json.loads((ROOT / "tests/reference/regressions.json").read_text())
CASES = LAVAAN["cases"]
TESTS = pd.read_csv(ROOT / "fa_pymc/data/tables/holzinger_swineford.csv")
TESTS["born"] = 1939 - TESTS["ageyr"]
GAPS = TESTS.assign(
    **{
        f"x{j}": TESTS[f"x{j}"].mask((np.arange(1, 302) + j * j) % (10 + j) == 0)
        for j in range(1, 10)
    }
)
TABLES = {"tests": TESTS, "gaps": GAPS}
TABLES |= {name: pd.DataFrame(columns) for name, columns in LAVAAN["tables"].items()}
MIMIC, MEDIATION = CASES["mimic"]["text"], CASES["mediation"]["text"]
every_case = pytest.mark.parametrize("name", CASES)


@cache
def fitted(name):
    case = CASES[name]
    options = {
        key: case[key] for key in ("unit_variance", "orthogonal", "group", "equal") if key in case
    }
    return fa.fit(TABLES[case["data"]], fa.FactorModel(case["text"], **options))


def by_term(frame):
    """Indexed so that neither a covariance's order nor a group's label matters."""
    frame = pd.DataFrame(frame)
    groups = frame.get("group", pd.Series(1, frame.index)).replace({"Pasteur": 1, "Grant-White": 2})
    keys = [
        " ".join(
            [*(sorted([lhs, rhs]) if op == "~~" else [lhs, rhs * (op != ":=")]), op, str(group)]
        )
        for lhs, op, rhs, group in zip(frame["lhs"], frame["op"], frame["rhs"], groups)
    ]
    return frame.set_axis(keys)


@every_case
def test_estimates_and_errors_are_lavaans(name):
    theirs = by_term(CASES[name]["estimates"])
    ours, robust = (by_term(fitted(name).table(robust=robust)) for robust in (False, True))
    assert sorted(ours.index) == sorted(theirs.index)
    ours, robust = ours.loc[theirs.index], robust.loc[theirs.index]
    assert_allclose(ours["estimate"], theirs["est"], rtol=1e-3, atol=1e-3)
    assert_allclose(ours["standardized"], theirs["std.all"], rtol=1e-3, atol=1e-3)
    assert_allclose(ours["se"], theirs["se"], rtol=0.01)
    assert_allclose(robust["se"], theirs["robust_se"], rtol=0.01)


@every_case
def test_indices_are_lavaans(name):
    fit, theirs = fitted(name), CASES[name]["fit"]
    names = {"chisq": "chi_square", "npar": "n_parameters"}
    names |= {"chisq.scaled": "chi_square_scaled", "cfi.scaled": "cfi_scaled"}
    ours = {key: getattr(fit.indices, names.get(key, key)) for key in theirs if key != "logl"}
    assert ours | {"logl": fit.log_likelihood} == pytest.approx(theirs, abs=5e-3)
    assert fit.optima["log_likelihood"][0] == pytest.approx(fit.log_likelihood)


@every_case
def test_modification_indices_and_r_squared_are_lavaans(name):
    fit, case = fitted(name), CASES[name]
    theirs = by_term(case["modifications"])
    theirs = theirs[(theirs["op"] != "~") | ~theirs["lhs"].isin(fit.model.covariates)]["mi"]
    ours = by_term(fit.modification_indices())["mi"].loc[theirs.index]
    assert len(ours) >= 3
    assert_allclose(ours, theirs, rtol=0.01)
    if case["r_squared"]:
        assert fit.r_squared.to_dict() == pytest.approx(case["r_squared"], abs=1e-3)


def test_bollens_published_chi_square():
    assert fitted("democracy").indices.chi_square == pytest.approx(38.125, abs=1e-3)
    assert fitted("democracy").df == 35


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e3))
def test_a_covariates_origin_and_unit_change_only_its_slope(origin, unit):
    moved = fa.fit(TESTS.assign(born=origin + unit * TESTS["born"]), MIMIC)
    assert moved.log_likelihood == pytest.approx(fitted("mimic").log_likelihood)
    assert_allclose(moved.table()["z"], fitted("mimic").table()["z"], atol=1e-3)


@pytest.mark.parametrize("priors", [None, fa.Priors()])
def test_under_equal_intercepts_a_covariates_origin_changes_no_slope_or_score(priors):
    text, equal = "f =~ x4 + x5 + x6; f ~ ageyr", ["loadings", "intercepts"]
    model = fa.FactorModel(text, group="school", equal=equal)
    tables = [TESTS.assign(ageyr=TESTS["ageyr"] + origin) for origin in (-13, 2000)]
    near, far = (fa.fit(rows, model, priors=priors) for rows in tables)
    slopes = [fit.table().query("op == '~'")["estimate"] for fit in (near, far)]
    assert_allclose(*slopes, atol=1e-5)
    assert_allclose(near.factor_scores(tables[0]), far.factor_scores(tables[1]), atol=1e-4)


@pytest.mark.parametrize("name", ["mimic", "mediation", "growth", "equal_paths", "orthogonal"])
def test_a_saved_fit_is_whole(name, tmp_path):
    fa.save(fitted(name), tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.table(), fitted(name).table())
    assert loaded.summary() == fitted(name).summary()


def test_rows_without_a_covariate_are_left_out_aloud():
    rows = TESTS.assign(sex=TESTS["sex"].mask(TESTS.index < 7))
    with pytest.warns(UserWarning, match="Left out 7 observations with no value of sex"):
        fit = fa.fit(rows, MIMIC)
    assert fit.log_likelihood == pytest.approx(fa.fit(TESTS[7:], MIMIC).log_likelihood)
    assert fa.fit(rows, MIMIC + "\nsex ~~ sex + born").n_obs == 301
    with pytest.raises(ValueError, match="covariate sex has missing values"):
        fa.fit(fa.Moments.from_data(rows.drop(columns=["school", "ageyr"])), MIMIC)


def test_a_dict_of_groups_leaves_out_rows_without_a_covariate():
    rows = TESTS.assign(sex=TESTS["sex"].mask(TESTS.index < 7))
    model = fa.FactorModel("f =~ x1 + x2 + x3; f ~ sex", group="school")
    with pytest.warns(UserWarning, match="Left out 7 observations with no value of sex"):
        fit = fa.fit(dict(list(rows.groupby("school"))), model)
    assert fit.log_likelihood == pytest.approx(fa.fit(TESTS[7:], model).log_likelihood)


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_group_without_a_covariate_is_refused_by_name(as_dict):
    rows = TESTS.assign(wave=TESTS.index % 3, sex=TESTS["sex"].mask(TESTS.index % 3 == 2))
    data = dict(list(rows.groupby("wave"))) if as_dict else rows
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="where wave is 2"):
        fa.fit(data, fa.FactorModel(MIMIC, group="wave"))


def test_a_covariance_matrix_is_not_taken_for_rows():
    with pytest.raises(ValueError, match="from_covariance"):
        fa.fit(TESTS.cov(numeric_only=True), MIMIC)


def test_a_modelled_covariate_of_true_and_false_is_not_ordinal():
    text = MIMIC + "\nsex ~~ sex + born"
    fit = fa.fit(TESTS.assign(sex=TESTS["sex"] == 2), text)
    assert not fit.ordinal
    assert fit.log_likelihood == pytest.approx(fa.fit(TESTS, text).log_likelihood)


def test_a_covariate_of_true_and_false_is_a_dummy():
    fit = fa.fit(TESTS.assign(sex=TESTS["sex"] == 2), MIMIC)
    assert not fit.ordinal
    assert fit.log_likelihood == pytest.approx(fitted("mimic").log_likelihood)


@pytest.mark.parametrize("kind", [object, "category"])
def test_a_covariate_of_text_is_refused_with_the_remedy(kind):
    with pytest.raises(ValueError, match="get_dummies"):
        fa.fit(TESTS.assign(sex=TESTS["school"].astype(kind)), MIMIC)


@pytest.mark.parametrize("options", [{"family": "student"}, {"ordinal": True}])
def test_a_saturated_structure_fits_as_correlated_factors_do(options):
    rows = TESTS.filter(like="x").drop(columns="sex")
    rows = rows > rows.median() if "ordinal" in options else rows
    paths, free = (
        fa.fit(rows, fa.FactorModel(text, **options))
        for text in (MEDIATION, CASES["orthogonal"]["text"])
    )
    assert paths.df == free.df
    assert_allclose(paths.covariance, free.covariance, atol=1e-4)
    aged = rows.assign(age=TESTS["ageyr"])
    paths, free = (
        fa.fit(aged, fa.FactorModel(f"{text}\nvisual + verbal + speed ~ age", **options))
        for text in (MEDIATION, CASES["orthogonal"]["text"])
    )
    assert paths.df == free.df
    assert_allclose(paths.covariance, free.covariance, atol=1e-4)


def test_a_factor_and_a_covariate_taken_as_uncorrelated_are_pointed_out():
    assert "add visual ~~ ageyr; verbal ~~ ageyr." in " ".join(fitted("unit_variance").notes)
    for name in ("mimic", "mediation", "covarying_column", "columns_only"):
        assert "uncorrelated" not in " ".join(fitted(name).notes)


def test_a_labelled_matrix_is_no_rows_for_a_measurement_model_either():
    with pytest.raises(ValueError, match="from_covariance"):
        fa.fit(TESTS.loc[:, "x1":"x9"].corr(), "f =~ x1 + x2 + x3; g =~ x4 + x5 + x6")


def test_a_loop_reaches_the_maximum_beyond_infinite_paths():
    """The structure is saturated, so it must fit as well as its reduced form. lavaan diverges."""
    measurement = "f =~ x1 + x2 + x3; g =~ x4 + x5 + x6; "
    fit = fa.fit(TESTS, measurement + "f ~ g + ageyr; g ~ f + x9; f ~~ g")
    reduced = fa.fit(TESTS, measurement + "f + g ~ ageyr + x9")
    assert fit.converged and fit.n_starts <= 16
    assert fit.log_likelihood == pytest.approx(reduced.log_likelihood, abs=1e-5)


def test_an_explosive_loop_is_solved_without_a_long_search():
    rng = np.random.default_rng(0)
    x, z, u, v = rng.normal(size=(4, 500))
    scores = np.linalg.solve([[1, -1.2], [-0.9, 1]], [0.2 * x + u, 0.2 * z + v])
    items = np.repeat(scores, 3, axis=0) + 0.7 * rng.normal(size=(6, 500))
    rows = pd.DataFrame(items.T).add_prefix("y").assign(x=x, z=z)
    measurement = "f =~ y0 + y1 + y2; g =~ y3 + y4 + y5; "
    fit = fa.fit(rows, measurement + "f ~ g + x; g ~ f + z; f ~~ g")
    reduced = fa.fit(rows, measurement + "f + g ~ x + z")
    assert fit.converged and fit.n_starts <= 16
    assert fit.log_likelihood == pytest.approx(reduced.log_likelihood, abs=1e-5)


def test_a_fit_keeps_the_count_of_observations_left_out(tmp_path):
    rows = TESTS.assign(sex=TESTS["sex"].mask(TESTS.index < 7))
    with pytest.warns(UserWarning, match="Left out 7"):
        fit = fa.fit(rows, MIMIC)
    with pytest.warns(UserWarning, match="Left out 7"):
        assert fa.log_likelihood(fit, rows) == pytest.approx(fit.log_likelihood)
    fa.save(fit, tmp_path / "fit.nc")
    for shown in (fit, fit.summary(), fa.load(tmp_path / "fit.nc")):
        assert "7 observations with a missing covariate left out" in str(shown)


def test_a_weighted_dict_of_groups_leaves_out_rows_without_a_covariate():
    rows = TESTS.assign(sex=TESTS["sex"].mask(TESTS.index < 7), w=1 + TESTS.index % 3)
    model = fa.FactorModel("f =~ x1 + x2 + x3; f ~ sex", group="school")
    with pytest.warns(UserWarning, match="Left out 7"):
        fit = fa.fit(dict(list(rows.groupby("school"))), model, weights="w")
    assert fit.log_likelihood == pytest.approx(fa.fit(rows[7:], model, weights="w").log_likelihood)


def test_covariates_that_cannot_serve_are_told_why():
    with pytest.raises(ValueError, match="born holds dates"):
        fa.fit(TESTS.assign(born=pd.date_range("1925", periods=301)), MIMIC)
    with pytest.raises(ValueError, match="both the group and a covariate"):
        fa.fit(TESTS, fa.FactorModel(MIMIC, group="sex"))


def test_a_covariate_is_not_ordinal_however_its_accent_is_typed():
    rows = TESTS.assign(**{"e\u0301cole": pd.Categorical(TESTS["sex"], ordered=True)})
    assert not fa.fit(rows, "f =~ x1 + x2 + x3; f ~ \u00e9cole").ordinal


def test_the_parameters_of_a_regression_keep_its_likelihood_and_are_not_classified():
    fit = fitted("mimic")
    rows = TESTS[list(fit.names)]
    assert fa.log_likelihood(fit.parameters, rows) == pytest.approx(fit.log_likelihood)
    for name in ("mimic", "mediation"):
        with pytest.raises(ValueError, match=r"Use classify\(fit\)"):
            fa.classify(fitted(name).parameters, TESTS[list(fitted(name).names)])


def test_modification_indices_of_a_true_model_average_one_under_weights(tmp_path):
    """Each is chi-square on 1 df. Ignoring these weights would make them about twice as large."""
    rng, names = np.random.default_rng(0), [f"y{j}" for j in range(16)]
    rows = pd.DataFrame(rng.normal(size=(2000, 1)) + rng.normal(size=(2000, 16)), columns=names)
    fit = fa.fit(rows, "f =~ " + " + ".join(names), weights=rng.exponential(size=2000))
    fa.save(fit, tmp_path / "fit.nc")
    found = fa.load(tmp_path / "fit.nc").modification_indices()
    pd.testing.assert_frame_equal(found, fit.modification_indices())
    assert 0.7 < found["mi"].mean() < 1.3
    del fit.estimate.row_sums["mi"]  # as in a file of format 2
    with pytest.warns(UserWarning, match="effective sample size"):
        assert 0.7 < fit.without_rows().modification_indices()["mi"].mean() < 1.3


def test_a_loop_whose_fixed_paths_have_no_solution_is_refused():
    with pytest.raises(ValueError, match="fixed paths make I − B singular"):
        fa.fit(TESTS, "f =~ x1 + x2 + x3; g =~ x4 + x5 + x6; f ~ 1*g + sex; g ~ 1*f")
