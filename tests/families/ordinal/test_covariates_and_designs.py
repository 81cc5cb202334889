"""Ordinal fits with covariates, weights and clusters. make_ordinal_samples.R wrote lavaan's."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import ndtr

import fa_pymc as fa
from tests.families.ordinal.test_least_squares import assert_same_indices, keyed

LAVAAN = json.loads((Path(__file__).parents[2] / "reference" / "ordinal_samples.json").read_text())
ROWS = fa.datasets.bfi(covariates=True)[:600].reset_index(drop=True)
ROWS["female"], ROWS["half"] = ROWS["gender"] - 1, ROWS.index % 2
ROWS["E4"] = (1.0 * (ROWS["E4"] > 4)).where(ROWS["E4"].notna())
ROWS["weight"] = 1 + ROWS.index % 7 / 2 + ROWS["female"]
ROWS["school"] = (ROWS[["A2", "A3", "A5"]].sum(axis=1) + ROWS.index % 11).rank(method="first")
ROWS["school"] = (ROWS["school"] - 1) // 10
MIMIC = LAVAAN["clustered_mimic"]["text"]


def fit_of(name, rows=ROWS, **options):
    case = LAVAAN[name]
    model = fa.FactorModel(
        case["text"], ordinal=case["ordinal"], group=case.get("group"), equal=case.get("equal", ())
    )
    if case["missing"] == "listwise":
        rows = rows.dropna(subset=[name for name in rows if name in case["text"]])
    design = {key: case[key] for key in ("weights", "cluster") if key in case}
    return fa.fit(rows, model, **design | options)


fitted = cache(fit_of)


def by_group(table):
    table = keyed(table)
    return table.set_index(table.groupby(level=0).cumcount(), append=True)


@pytest.mark.parametrize("name", LAVAAN)
def test_fits_match_lavaan(name):
    fit, table = fitted(name), pd.DataFrame(LAVAAN[name]["table"]).replace("NA", np.nan)
    theirs = by_group(table.query("op != 'r2'"))
    theirs = theirs[~theirs["lhs"].isin(["age", "female"])]  # lavaan divides theirs by n − 1
    ours = by_group(fit.table()).loc[theirs.index]
    assert_allclose(ours["estimate"], theirs["est"], atol=1e-3)
    assert_allclose(ours["standardized"], theirs["std.all"].astype(float), atol=2e-3)
    has_error = theirs["se"] > 0
    assert_allclose(ours["se"][has_error], theirs["se"][has_error].astype(float), rtol=0.01)
    assert_same_indices(fit.indices, LAVAAN[name]["indices"])
    shares = table.query("op == 'r2'")
    assert_allclose(np.sort(fit.r_squared), np.sort(shares["est"]), atol=1e-3)


@pytest.mark.parametrize("name", ["mimic", "mediator", "outcome"])
def test_modification_indices_match_lavaan(name):
    theirs = keyed(LAVAAN[name]["modifications"]).query("lhs != rhs")
    ours = keyed(fitted(name).modification_indices())
    theirs = theirs[(theirs["op"] != "~") | theirs["rhs"].isin(["A", "C", "age", "female"])]
    assert_allclose(ours.loc[theirs.index, ["mi", "epc"]], theirs[["mi", "epc"]], rtol=5e-3)


def test_a_score_is_the_mode_given_the_answers_and_the_covariates():
    centred = ROWS.assign(**{name: ROWS[name] - ROWS[name].mean() for name in ("age", "female")})
    fit, rows = fa.fit(centred, fa.FactorModel(MIMIC, ordinal=True)), centred[:5]
    table = fit.table().set_index(["lhs", "op", "rhs"]).sort_index()
    estimates, items = table["estimate"], ["A2", "A3", "A4", "A5"]
    slopes, variance = estimates["A", "~"], estimates["A", "~~", "A"]

    def deviance(factor, row):
        total = (factor - slopes @ row[slopes.index]) ** 2 / (2 * variance)
        for item in items:
            cuts = np.r_[-np.inf, estimates[item, "|"], np.inf][int(row[item]) - 1 :][:2]
            ends = (cuts - estimates["A", "=~", item] * factor) / estimates[item, "~~", item] ** 0.5
            total -= np.log(np.diff(ndtr(ends))[0])
        return total

    modes = [minimize_scalar(deviance, bounds=(-2, 3), args=(row,)).x for _, row in rows.iterrows()]
    mean = slopes @ fit.mean[slopes.index]
    spread = (variance / table["standardized"]["A", "~~", "A"]) ** 0.5
    assert_allclose(fit.factor_scores(rows)["A"], (np.array(modes) - mean) / spread, atol=1e-4)


@pytest.mark.parametrize("shift, options", [(20_000, {}), (500, {"parameterization": "theta"})])
def test_a_covariate_far_from_zero_counts_as_centred(shift, options):
    model = fa.FactorModel(MIMIC, ordinal=True, **options)
    samples = [ROWS.assign(age=ROWS["age"] - ROWS["age"].mean() + one) for one in (0, shift)]
    near, far = (fa.fit(sample, model) for sample in samples)
    assert far.converged and len(far.optima) == 1
    assert ["fitted at the mean" in " ".join(fit.notes) for fit in (near, far)] == [False, True]
    paths = [fit.table().query("op in ['~', '=~']")[["estimate", "se"]] for fit in (near, far)]
    assert_allclose(*paths, atol=1e-5)
    scores = [fit.factor_scores(sample[:5]).diff() for fit, sample in zip((near, far), samples)]
    assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("ordinal", [True, ["A2", "A3"]])
def test_scores_and_reliability_do_not_depend_on_a_covariates_origin(ordinal):
    found = []
    for rows in (ROWS, ROWS.assign(age=ROWS["age"] + 150)):
        fit = fa.fit(rows, fa.FactorModel(MIMIC, ordinal=ordinal))
        found.append([*fit.factor_scores(rows[:5])["A"], *fa.reliability(fit)["omega"]])
    assert_allclose(*found, atol=1e-4)


def test_restricted_thresholds_are_not_extrapolated_without_limit():
    with pytest.raises(ValueError, match="Subtract a typical value, such as 20029"):
        fit_of("groups", ROWS.assign(age=ROWS["age"] + 20_000))


@pytest.mark.parametrize("name", ["mixed", "groups"])
def test_the_derivatives_are_those_of_the_objective(name):
    problem, rng = fitted(name).problem, np.random.default_rng(0)
    theta = fitted(name).theta + 0.05 * rng.standard_normal(len(fitted(name).theta))
    step = 1e-6 * rng.standard_normal(len(theta))
    above, below = (problem.value_and_gradient(theta + side * step / 2) for side in (1, -1))
    assert above[0] - below[0] == pytest.approx(problem.value_and_gradient(theta)[1] @ step, 1e-5)
    assert_allclose(below[1] - above[1], problem.information(theta) @ step, atol=1e-9)


def test_a_saved_fit_keeps_its_slopes_and_weights(tmp_path):
    fit = fitted("mixed")
    fa.save(fit, tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.table(), fit.table())
    pd.testing.assert_frame_equal(loaded.modification_indices(), fit.modification_indices())
    assert loaded.indices.chi_square_scaled == pytest.approx(fit.indices.chi_square_scaled)


def test_a_dummy_is_a_covariate_and_no_item():
    rows = (1.0 * (ROWS[["A2", "A3", "A4", "A5"]] > 4)).assign(female=ROWS["female"] == 1)
    assert fa.fit(rows, "A =~ A2 + A3 + A4 + A5; A ~ female").ordinal == ["A2", "A3", "A4", "A5"]


def test_clusters_that_span_groups_tie_their_errors():
    """Two groups with the same rows in the same clusters cannot differ by chance."""
    rows = pd.concat([ROWS.assign(half=0), ROWS.assign(half=1)], ignore_index=True)
    text = "A =~ A2 + A3 + A4; A ~ c(a, b)*age; gap := a - b"
    model = fa.FactorModel(text, ordinal=True, group="half")
    shared, apart = (
        fa.fit(rows, model, cluster=codes).table().set_index("label")["se"]
        for codes in (rows["school"], rows["school"] + 100 * rows["half"])
    )
    assert shared["a"] == pytest.approx(apart["a"])
    assert shared["gap"] < 1e-6 * shared["a"]
    assert apart["gap"] == pytest.approx(np.sqrt(2) * apart["a"], rel=1e-4)
    with pytest.raises(ValueError, match="in one cluster"):
        fa.fit(rows.assign(school=rows["half"] * (1 + rows["school"])), model, cluster="school")


@pytest.mark.parametrize("spans_groups", [True, False])
def test_with_clusters_a_modification_index_foretells_the_scaled_difference_test(spans_groups):
    model = fa.FactorModel(
        "A =~ A2 + A3 + A4 + A5", ordinal=True, group="half", equal=["loadings", "thresholds"]
    )
    cluster = ROWS["school"] + (0 if spans_groups else 100) * ROWS["half"]
    fit = fa.fit(ROWS, model, cluster=cluster)
    found = fit.modification_indices(equalities=True).set_index(["lhs", "op", "rhs", "group"])
    wider = fa.fit(ROWS, replace(model, partial=["A3 | t1"]), cluster=cluster)
    test = fit.family.difference_test(fit.estimate, wider.estimate, fit.indices, wider.indices)
    assert found["mi"]["A3", "|", "t1", 1] == pytest.approx(test[0], rel=0.05)


def test_copies_within_a_cluster_add_nothing_to_a_modification_index():
    model = fa.FactorModel(MIMIC, ordinal=True)
    once, thrice = (
        keyed(fa.fit(pd.concat([ROWS] * n), model, cluster="school").modification_indices())
        for n in (1, 3)
    )
    assert_allclose(thrice.loc[once.index, ["mi", "epc"]], once[["mi", "epc"]], rtol=0.02)


def test_a_path_between_two_outcomes_has_the_modification_index_of_their_covariance():
    """The three additions give equivalent models."""
    text = "A =~ A1 + A2 + A3; A4 + A5 ~ A; A4 ~~ 0*A5"
    found = fa.fit(ROWS, fa.FactorModel(text, ordinal=True)).modification_indices()
    indices = found.set_index(["lhs", "op", "rhs"])["mi"]
    paths = indices[[("A4", "~", "A5"), ("A5", "~", "A4")]]
    assert_allclose(paths, indices["A4", "~~", "A5"], rtol=1e-5)
