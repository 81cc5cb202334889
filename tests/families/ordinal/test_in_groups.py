"""Ordinal items in groups and over time. `make_ordinal_groups.R` gives lavaan's numbers."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.spec.scales import Scaling

LAVAAN = json.loads((Path(__file__).parents[2] / "reference" / "ordinal_groups.json").read_text())
ITEMS = ["A2", "A3", "A5", "C1", "C2", "C3"]
_bfi = pd.read_csv(Path(fa.__file__).parent / "data" / "tables" / "bfi.csv")[:700]
ROWS = _bfi[ITEMS].clip(lower=3).assign(gender=_bfi["gender"])
ROWS["C3"] = (ROWS["C3"] > 4).astype(float).where(ROWS["C3"].notna())
INDICES = {
    **{"chisq": "chi_square", "chisq.scaled": "chi_square_scaled", "df": "df"},
    **{"npar": "n_parameters", "rmsea.scaled": "rmsea_scaled", "cfi.scaled": "cfi_scaled"},
    **{"tli.scaled": "tli_scaled", "srmr": "srmr"},
}


def model_of(name):
    return fa.FactorModel(**LAVAAN["cases"][name]["model"])


@cache
def fit_of(name):
    return fa.fit(ROWS, model_of(name))


def by_term(frame):
    return frame.assign(group=frame.get("group", 1)).set_index(["lhs", "op", "rhs", "group"])


@pytest.mark.parametrize("name", LAVAAN["cases"])
def test_the_fit_is_lavaans(name):
    fit, case = fit_of(name), LAVAAN["cases"][name]
    found = [getattr(fit.indices, ours) for ours in INDICES.values()]
    assert_allclose(found, [case["indices"][theirs] for theirs in INDICES], rtol=2e-3, atol=2e-4)
    table, expected = by_term(fit.table()), by_term(pd.DataFrame(case["table"]))
    assert set(table.index) == set(expected.index)
    table = table.loc[expected.index]
    assert_allclose(table[["estimate", "standardized"]], expected[["est", "std.all"]], atol=5e-4)
    has_error = expected["se"] > 0  # lavaan gives none for what follows from the rest
    assert_allclose(table["se"][has_error], expected["se"][has_error], rtol=5e-3)


@pytest.mark.parametrize("name", ["configural", "scalar", "strict", "mixed"])
def test_the_modification_indices_are_lavaans(name):
    expected = by_term(pd.DataFrame(LAVAAN["cases"][name]["modifications"]))
    found = by_term(fit_of(name).modification_indices()).loc[expected.index]
    assert_allclose(found, expected, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("case", LAVAAN["differences"], ids=lambda case: case["narrow"])
def test_the_difference_test_is_lavaans(case):
    narrow, wide = fit_of(case["narrow"]), fit_of(case["wide"])
    pair = narrow.estimate, wide.estimate, narrow.indices, wide.indices
    assert_allclose(wide.family.difference_test(*pair)[0], case["statistic"], rtol=1e-3)


def test_sparse_jacobians_give_what_dense_ones_do(monkeypatch):
    def results():
        text, clusters = "f =~ A2 + A3 + A5 + C1", np.arange(len(ROWS)) // 2
        equalities = ["thresholds"], ["thresholds", "loadings"]
        models = [fa.FactorModel(text, group="gender", equal=one) for one in equalities]
        wide, narrow = (fa.fit(ROWS, model, cluster=clusters) for model in models)
        pair = narrow.estimate, wide.estimate, narrow.indices, wide.indices
        tables = narrow.table().select_dtypes("number"), by_term(narrow.modification_indices())
        return *tables, wide.family.difference_test(*pair)

    dense = results()
    monkeypatch.setattr("fa_pymc.families.ordinal.implied.DENSE_ENTRIES", 200)
    for found, expected in zip(results(), dense):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


def test_clusters_within_groups_leave_each_group_its_own_errors():
    text, rows = (
        "f =~ A2 + A3 + A5 + C1",
        ROWS.assign(school=ROWS.index // 9 + 100 * ROWS["gender"]),
    )
    together = fa.fit(rows, fa.FactorModel(text, group="gender"), cluster="school").table()
    for group, own in rows.groupby("gender"):
        alone = fa.fit(own, text, cluster="school").table().query("op == '=~'")
        found = together[(together["group"] == group) & (together["op"] == "=~")]
        assert_allclose(found["z"], alone["z"], rtol=5e-3)


def test_the_scores_are_lavaans():
    fit = fit_of("scalar")
    scores = fit.factor_scores(ROWS.iloc[LAVAAN["scores"]["rows"]].iloc[:1])
    second = fit.factor_scores(ROWS[ROWS["gender"] == 2].iloc[:1])
    spreads = np.sqrt([by_term(fit.table()).loc[(f, "~~", f, 1), "estimate"] for f in "AC"])
    assert_allclose(pd.concat([scores, second]) * spreads, LAVAAN["scores"]["values"], atol=1e-3)


def test_score_tests_of_an_equality_foretell_what_releasing_it_gains():
    fit = fit_of("theta_scalar")
    wider = fa.fit(ROWS, replace(fit.model, partial=["A3 | t1"]))
    pair = fit.estimate, wider.estimate, fit.indices, wider.indices
    fall = fit.indices.chi_square - wider.indices.chi_square
    single = by_term(fit.modification_indices(equalities=True)).loc[("A3", "|", "t1", 2), "mi"]
    table, shared = fit.stated, fit.problem.data
    scaling = Scaling.standardize(table, shared.center, shared.scale)
    hypothesis = [
        term == ("A3", "|", "t1") for term in table.terms(table.cells)
    ] * table.cells.group
    ((joint, robust, df),) = fit.family.joint_score_tests(
        fit.estimate, scaling, scaling.theta_of(fit.values), [1.0 * hypothesis[:, None]]
    )
    assert_allclose([single, joint, df], [fall, fall, 1], rtol=0.05)
    assert_allclose(robust, fit.family.difference_test(*pair)[0], rtol=0.05)


@pytest.mark.parametrize("name", ["mixed", "theta_scalar"])
def test_the_information_is_the_derivative_of_the_gradient(name):
    fit = fit_of(name)
    problem, theta = fit.problem, fit.theta + np.linspace(0, 0.1, len(fit.theta))
    steps = 1e-6 * np.eye(len(theta))
    behind, ahead = ([problem.value_and_gradient(at) for at in theta + s] for s in (-steps, steps))
    slopes, bends = ([(a[i] - b[i]) / 2e-6 for a, b in zip(ahead, behind)] for i in (0, 1))
    assert_allclose(problem.value_and_gradient(theta)[1], slopes, atol=1e-5)
    assert_allclose(-problem.information(theta), bends, atol=1e-4)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.permutations([0, 1, 2]), st.sampled_from(["delta", "theta"]))
def test_the_order_of_groups_does_not_matter(order, parameterization):
    """Without binary items, whose scale every group's model fixes."""
    rows = ROWS.assign(C3=_bfi["C3"].clip(lower=3), gender=np.digitize(_bfi["age"], [21, 30]))
    model = replace(model_of("scalar"), parameterization=parameterization)
    first, other = (
        fa.fit(pd.concat([rows[rows["gender"] == g] for g in groups]), model)
        for groups in ([0, 1, 2], order)
    )
    for name in INDICES.values():
        assert_allclose(getattr(other.indices, name), getattr(first.indices, name), rtol=1e-5)
    for group, view in first.groups.items():
        same = other.groups[group]
        assert_allclose(same.standardized().loadings, view.standardized().loadings, atol=1e-5)
        assert_allclose(fa.reliability(same)["omega"], fa.reliability(view)["omega"], atol=1e-5)


def test_a_configural_model_is_its_groups_own_fits():
    fit = fit_of("configural")
    for label, view in fit.groups.items():
        rows = ROWS[ROWS["gender"] == label]
        alone = fa.fit(rows, replace(fit.model, group=None))
        for name in ("loadings", "thresholds", "residuals", "determinacy"):
            assert_allclose(getattr(view, name), getattr(alone, name), atol=1e-5)
        assert_allclose(fa.reliability(view)["omega"], fa.reliability(alone)["omega"], atol=1e-5)


@pytest.mark.parametrize(("answer", "instead"), [(3, 4), (4, 5), (6, 5)])
def test_an_answer_that_a_group_never_gave_has_no_statistic(answer, instead, tmp_path):
    rows = ROWS.copy()
    rows.loc[(rows["gender"] == 2) & (rows["A3"] == answer), "A3"] = instead
    free, equal = (fa.fit(rows, model_of(name)) for name in ("configural", "scalar"))
    alone = fa.fit(rows[rows["gender"] == 2], replace(free.model, group=None))
    assert free.df == fit_of("configural").df
    assert_allclose(
        free.thresholds.loc[2, "A3"].dropna(), alone.thresholds.loc["A3"].dropna(), 1e-5
    )
    assert equal.df == fit_of("scalar").df - 1
    assert equal.thresholds.loc[2].equals(equal.thresholds.loc[1])
    assert any(f"group 2: No observation has the response {answer} to A3" in n for n in equal.notes)
    assert np.abs(free.factor_scores(ROWS)).max().max() < 5
    fa.save(free, tmp_path / "fit.nc")
    assert fa.load(tmp_path / "fit.nc").table().equals(free.table())


@pytest.mark.parametrize("parameterization", ["delta", "theta"])
@pytest.mark.parametrize("gender", [1, 2])
def test_an_item_with_one_threshold_in_a_group_keeps_its_unit(gender, parameterization):
    rows = ROWS.assign(A3=ROWS["A3"].clip(lower=4 + (ROWS["gender"] == gender)))
    fit = fa.fit(rows, replace(model_of("thresholds"), parameterization=parameterization))
    assert fit.df == fit_of("thresholds").df - 1
    assert fit.table()["se"].notna().all()


def test_ordered_categoricals_keep_their_groups_when_rows_are_left_out():
    words = pd.CategoricalDtype(["low", "some", "more", "high"], ordered=True)
    rows = ROWS.assign(A2=ROWS["A2"].map(dict(zip(range(3, 7), words.categories))).astype(words))
    rows = pd.concat([rows[:3].assign(gender=np.nan), rows])
    with pytest.warns(UserWarning, match="Left out 3 observations"):
        fit = fa.fit(rows, model_of("scalar"))
    assert fit.categories["A2"] == list(words.categories)
    assert_allclose(fit.values, fit_of("scalar").values)
    assert "in 2 groups" in str(fit)
    assert f"{ROWS[ROWS['gender'] == 2].isna().sum().sum()} missing values" in str(fit.groups[2])
    assert_allclose(fa.fit(dict(list(rows.groupby("gender"))), fit.model).values, fit.values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"equal": ["loadings", "intercepts"]}, "both 'thresholds' and 'intercepts'"),
        ({"partial": ["C3 | t2"]}, r"partial, there is no C3 \| t2"),
        ({"parameterization": "gamma"}, "'delta' or 'theta'"),
        ({"parameterization": "theta", "definition": "A =~ A2 + A3; A2 ~*~ A2"}, "A2 ~~ A2"),
        (
            {"parameterization": "theta", "definition": 1, "group": None, "equal": []},
            "model syntax",
        ),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(ROWS, replace(model_of("scalar"), **options))


def test_equal_residuals_under_delta_are_said_to_do_nothing(caplog):
    model = replace(model_of("strict"), parameterization="delta")
    assert fa.fit(ROWS, model).df == fit_of("scalar").df
    assert "parameterization='theta'" in caplog.text


def test_compare_finds_which_models_are_nested_whatever_their_parameterisation():
    models = {name: model_of(name) for name in ("thresholds", "theta_scalar", "strict")}
    models["other"] = replace(model_of("scalar"), partial=["A3 | t1"])
    table = fa.compare(ROWS, models, loo=False)
    assert table.loc["strict", "nested_in"] == "theta_scalar"
    assert table.loc["theta_scalar", "nested_in"] == "thresholds"
    assert pd.isna(table.loc["other", "nested_in"]) or not table.loc["other", "nested_in"]
    expected = LAVAAN["differences"][2]["statistic"]
    assert_allclose(table.loc["strict", "chi_square_diff"], expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["scalar", "strict", "theta_waves"])
def test_identify_counts_the_thresholds(name):
    found = fa.identify(fit_of(name))
    assert found.status != "unidentified"
    assert found.degrees_of_freedom == LAVAAN["cases"][name]["indices"]["df"]


def test_a_fixed_residual_variance_does_not_identify_a_factor_with_two_items():
    model = fa.FactorModel("A =~ A2 + A3 + A5; C =~ C1 + C2", parameterization="theta")
    assert fa.identify(fa.fit(ROWS, model)).status != "unidentified"
    assert fa.identify(fa.fit(ROWS, replace(model, orthogonal=True))).status == "unidentified"


def test_equal_thresholds_of_continuous_columns_are_said_to_do_nothing(caplog):
    fa.fit(ROWS, replace(model_of("thresholds"), ordinal=False))
    assert "equal='thresholds' does nothing" in caplog.text


@pytest.mark.parametrize(("gender", "parameterization"), [(1, "theta"), (2, "delta")])
def test_an_item_that_a_group_was_not_asked_has_no_statistics(gender, parameterization):
    rows = ROWS.assign(A4=_bfi["A4"].clip(lower=3).mask(ROWS["gender"] == gender))
    text = "A =~ A2 + A3 + A5 + A4; C =~ C1 + C2 + C3"
    model = fa.FactorModel(text, group="gender", parameterization=parameterization)
    alone = [
        fa.fit(rows[rows["gender"] == gender], model_of("configural").definition),
        fa.fit(rows[rows["gender"] != gender], text),
    ]
    free = fa.fit(rows, model)
    assert free.df == sum(fit.df for fit in alone)
    assert_allclose(free.indices.chi_square, sum(fit.indices.chi_square for fit in alone))
    assert any("A4" in note for note in free.notes)
    for n_equal in (1, 3):
        equal = ["thresholds", "loadings", "intercepts"][:n_equal]
        fit = fa.fit(rows, replace(model, equal=equal))
        without = fa.fit(ROWS, replace(model, definition=alone[0].model.definition, equal=equal))
        assert fit.converged and fit.df == without.df + 5  # six correlations, one loading
    omega = [fa.reliability(one).loc[(gender, "A"), "omega"] for one in (fit, without)]
    assert_allclose(*omega, atol=0.01)
