"""The verdicts on invariance, for simulated data whose truth is known."""

import ast
import re
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.workflow.selection.invariance import fit_model

ONE = "f =~ y1 + y2 + y3 + y4 + y5 + y6"
LABELLED = "f =~ y1 + b*y2 + c*y3 + d*y4 + e*y5 + g*y6"


def simulated(seed=0, n=300, groups="ab", loadings=0, intercepts=0, split=False, tails=None):
    """The factor's mean and variance differ by group; the other differences are in the last."""
    rng, parts = np.random.default_rng(seed), []
    for number, label in enumerate(groups):
        is_last = label == groups[-1]
        factor = 0.3 * number + (1 + 0.3 * number) * rng.standard_normal((n, 1))
        if split and is_last:
            factor = np.repeat(rng.standard_normal((n, 2)), 3, axis=1)
        noise = 0.6 * rng.standard_normal((n, 6))
        if tails:
            noise *= np.sqrt(tails / rng.chisquare(tails, (n, 1)))
        values = factor * (0.8 + is_last * np.array(loadings)) + is_last * np.array(intercepts)
        parts.append(pd.DataFrame(values + noise, columns=re.findall(r"y\d", ONE)).assign(g=label))
    return pd.concat(parts, ignore_index=True)


def only(item, size):
    return size * np.eye(6)[item - 1]


def said(table):
    return " ".join(table.attrs["verdict"])


def advised(table):
    found = re.search(r"partial=(\[.*\])", said(table))
    return ast.literal_eval(found[1]) if found else []


@pytest.mark.parametrize(
    "text, unit_variance",
    [
        (ONE, False),
        (ONE, True),
        (LABELLED, False),
        (ONE + "; f ~~ v*f", True),
        (ONE.replace("y1", "1*y1"), False),
        (ONE.replace("y1", "NA*y1") + "; f ~~ 1*f; f ~ 0*1", False),
    ],
)
def test_the_marker_is_named_and_freeing_it_mends_the_model(text, unit_variance):
    rows = simulated(loadings=only(1, -0.4))
    table = fa.invariance(rows, fa.FactorModel(text, unit_variance=unit_variance), "g")
    assert list(table["df"]) == [18, 23, 28, 34]
    assert table.attrs["failing"] == "metric"
    assert advised(table) == ["f =~ y1"]

    model = fa.FactorModel(text, unit_variance=unit_variance, partial=advised(table))
    mended = fa.invariance(rows, model, "g")
    assert list(mended["df"]) == [18, 22, 27, 33]
    assert "Partial scalar invariance holds, with f =~ y1 freed." in said(mended)
    assert "Metric invariance holds" not in said(mended)


def test_the_markers_index_is_that_under_unit_variance():
    rows = simulated(loadings=only(1, -0.4))
    reported = fa.invariance(rows, ONE, "g").attrs["differing"][0]["mi"]
    for unit_variance in (False, True):
        model = fa.FactorModel(ONE, group="g", equal="loadings", unit_variance=unit_variance)
        best = fa.fit(rows, model).modification_indices(equalities=True).iloc[0]
        assert best["rhs"] == "y1"
        assert best["mi"] == pytest.approx(reported, rel=1e-4)


@pytest.mark.parametrize("tails", [None, 5])
def test_the_order_of_the_groups_changes_nothing(tails):
    rows = simulated(1, groups="abc", loadings=only(1, -0.3), tails=tails)
    forward, backward = (fa.invariance(one, ONE, "g") for one in (rows, rows[::-1]))
    columns = ["chi_square", "df", "chi_square_scaled"]
    assert_allclose(forward[columns], backward[columns], rtol=1e-4)
    assert advised(forward) == advised(backward) == ["f =~ y1"]
    first, second = (table.attrs["differing"][0] for table in (forward, backward))
    assert first["df"] == 2
    assert first["chi_square"] == pytest.approx(second["chi_square"], rel=1e-3)


def test_invariant_items_with_heavy_tails_are_left_alone():
    tables = [fa.invariance(simulated(seed, 200, tails=3), ONE, "g") for seed in range(6)]
    assert sum((table["p_diff"] < 0.05).any() for table in tables) >= 4  # normal theory is misled
    assert not any(map(advised, tables))


def test_a_step_can_fail_with_no_parameter_to_blame():
    covariance = pd.DataFrame(0.64 + 0.36 * np.eye(6), *[re.findall(r"y\d", ONE)] * 2)
    shifts = {"a": np.zeros(6), "b": np.tile([0.08, -0.08], 3)}
    groups = {g: fa.Moments.from_covariance(covariance, 300, mean=m) for g, m in shifts.items()}
    table = fa.invariance(groups, ONE, "g")
    assert table.attrs["failing"] == "scalar"
    assert "no single one differs significantly" in said(table)
    assert advised(table) == []


def test_two_indicators_cannot_be_told_apart():
    rows = simulated(loadings=only(2, -0.5))
    table = fa.invariance(rows, fa.FactorModel("f =~ y1 + y2 + y3", partial="f =~ y3"), "g")
    assert "cannot tell which of" in said(table)
    assert advised(table) == []


def test_labels_hold_within_groups_in_invariance_and_across_them_in_fit():
    rows = simulated(loadings=only(3, -0.5))
    assert_allclose(*(fa.invariance(rows, text, "g")["chi_square"] for text in (LABELLED, ONE)))
    tied = fa.fit(rows, fa.FactorModel(LABELLED, group="g"))
    assert tied.df == 23
    assert "a label holds its parameters equal across the groups" in tied.summary()
    assert "label" not in fa.fit(rows, fa.FactorModel(ONE, group="g")).summary()
    assert "label" not in fa.fit(rows, LABELLED).summary()


def test_parameters_that_share_a_label_are_freed_together():
    rows = simulated(loadings=only(2, -0.4) + only(3, -0.4))
    text = "f =~ y1 + a*y2 + a*y3 + y4 + y5 + y6"
    table = fa.invariance(rows, text, "g")
    assert list(table["df"][:2]) == [20, 24]
    mended = fa.invariance(rows, fa.FactorModel(text, partial=advised(table)), "g")
    assert "Partial metric invariance holds, with f =~ y2 and f =~ y3 freed." in said(mended)


def test_a_label_for_each_group_makes_invariance_partial():
    rows = simulated(loadings=only(2, -0.4))
    table = fa.invariance(rows, ONE.replace("y2", "c(a, b)*y2"), "g")
    assert "Partial metric invariance holds, with f =~ y2 freed." in said(table)


def test_a_step_with_no_degrees_of_freedom_is_not_passed():
    table = fa.invariance(simulated(), "f =~ 1*y1 + 1*y2 + 1*y3 + 1*y4", "g")
    assert table.loc["metric", "df_diff"] == 0
    assert "metric" not in table.attrs["holding"]
    assert "Metric invariance cannot be tested" in said(table)


def test_a_saturated_configural_model_still_gives_a_fall_in_cfi():
    table = fa.invariance(simulated(loadings=only(3, -0.5)), "f =~ y1 + y2 + y3", "g")
    assert table.attrs["first_failing"] == ["metric", "metric"]
    assert "own fit cannot be tested" in said(table)


def test_nothing_holds_if_the_model_does_not_fit_in_one_group():
    rows = simulated(groups="abc", split=True)
    table = fa.invariance(rows, ONE, "g")
    assert table.attrs["holding"] == advised(table) == []
    assert "does not fit in group c," in said(table)
    assert "holds" not in said(table)
    for label, own in rows.groupby("g"):
        assert f"In {label}: chi-square {fa.fit(own, ONE).indices.chi_square:.1f} on 9" in said(
            table
        )


def test_a_small_group_does_not_reject_a_true_model_by_chance():
    rng, names = np.random.default_rng(0), [f"y{j}" for j in range(20)]
    values = rng.standard_normal((330, 1)) + rng.standard_normal((330, 20))
    rows = pd.DataFrame(values, columns=names).assign(g=["large"] * 300 + ["small"] * 30)
    text = "f =~ " + " + ".join(names)
    alone = fa.fit(rows.tail(30), text).indices
    assert alone.p_value_scaled < 0.001 and alone.cfi_scaled < 0.85
    table = fa.invariance(rows, text, "g")
    assert table.attrs["failing"] != "configural"
    assert "the configural fit is doubtful in small" in said(table)


def test_a_heywood_case_is_traced_to_its_group():
    rows = simulated(groups="abc")
    in_b = rows["g"] == "b"
    rows.loc[in_b, "y1"] = rows.loc[in_b, "y2":"y6"].mean(axis=1) + 0.1 * rows.loc[in_b, "y1"]
    fit = fa.fit(rows, fa.FactorModel(ONE, group="g"))
    assert fit.heywood == ["y1"]
    assert "See group b." in " ".join(fit.notes)


def test_the_printed_table_has_what_the_verdict_uses():
    rows = simulated(tails=4)
    table = fa.invariance(rows, ONE, "g")
    assert "Strict invariance" in said(table)
    assert f"{table.loc['metric', 'chi_square_diff_scaled']:.3f}" in repr(table)
    assert not re.search(r"\b(chi_square_diff|cfi_diff|p_diff)\b", repr(table))
    matrices = {
        label: fa.Moments.from_covariance(own.drop(columns="g").cov(), len(own))
        for label, own in rows.groupby("g")
    }
    assert "scaled" not in repr(fa.invariance(matrices, ONE, "g"))


def test_a_name_with_an_operator_is_advised_in_a_form_that_parses():
    rows = simulated(intercepts=only(2, 0.6)).rename(columns={"y2": "y+2"})
    text = ONE.replace("y2", "`y+2`")
    partial = advised(fa.invariance(rows, text, "g"))
    assert (
        "scalar" in fa.invariance(rows, fa.FactorModel(text, partial=partial), "g").attrs["holding"]
    )


def test_factors_that_correlate_perfectly_need_no_search_at_every_step(monkeypatch):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(4000, 1)) + rng.normal(size=(4000, 6))).add_prefix("q")
    rows[["q0", "q3"]] += 0.5 * rng.normal(size=(4000, 1))  # so that a and b correlate beyond 1
    rows, text = rows.assign(g=np.arange(4000) % 2), "a =~ q0 + q1 + q2\nb =~ q3 + q4 + q5"
    module, fits = sys.modules["fa_pymc.workflow.selection.invariance"], []
    monkeypatch.setattr(
        module, "fit_model", lambda *a, **k: fits.append(fit_model(*a, **k)) or fits[-1]
    )
    table = fa.invariance(rows, text, "g")
    steps = [fit for fit in fits if fit.data.is_grouped]
    assert steps[0].singular and steps[-1].singular and steps[-1].n_starts == 1
    searched = fa.fit(rows, fa.FactorModel(table.attrs["syntax"]["strict"], group="g"))
    assert table["chi_square"]["strict"] == pytest.approx(searched.indices.chi_square, rel=1e-5)
