"""Invariance over time and for ordinal items: against semTools, and on simulated truth."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.cli.commands import app
from fa_pymc.workflow.fitting.latent_means import latent_means
from tests.workflow.selection.test_invariance import ONE, advised, only, said, simulated

SEMTOOLS = json.loads((Path(__file__).parents[2] / "reference" / "invariance.json").read_text())
CUTS = {2: [3], 3: [2, 4], 4: [2, 3, 4], 6: [1, 2, 3, 4, 5]}
TWICE = "before =~ a1 + b1 + c1 + d1\nafter =~ a2 + b2 + c2 + d2"
WAVES = ["before", "after"]
WITH_MEANS = ["waves", "six_point"]  # which semTools gives for factors of variance 1


def rows_of(categories):
    if not categories:
        return fa.datasets.holzinger_swineford(covariates=True)
    columns = ["N1", "N2", "N3", "N4", "N5", "A2", "A3", "A5", "E3", "E4", "E5", "gender"]
    rows = fa.datasets.bfi(covariates=True)[columns][:900].dropna()
    cut = {name: np.searchsorted(CUTS[n], rows[name]) for name, n in categories.items() if n}
    return rows.assign(**cut)


@cache
def steps_of(name):
    case = SEMTOOLS[name]
    ordinal = [item for item, n in dict(case["categories"]).items() if n]
    options = {"partial": case["partial"], "unit_variance": name in WITH_MEANS}
    model = fa.FactorModel(case["text"], ordinal=ordinal, **options)
    return fa.invariance(rows_of(case["categories"]), model, case["group"], case["waves"])


@pytest.mark.parametrize("name", WITH_MEANS)
def test_the_latent_means_are_those_of_semtools(name):
    case = SEMTOOLS[name]
    rows, ordinal = rows_of(case["categories"]), list(case["categories"])
    syntax = steps_of(name).attrs["syntax"]["scalar"]
    fit = fa.fit(rows, fa.FactorModel(syntax, ordinal=ordinal, group=case["group"]), n_starts=4)
    found = latent_means(fit, series=[fit.factors])
    assert_allclose(found[["estimate", "se"]].T, [case["means"], case["errors"]], rtol=0.01)
    assert_allclose(found["z"][1:], np.divide(case["means"][1:], case["errors"][1:]), rtol=0.01)


@pytest.mark.parametrize("name", SEMTOOLS)
def test_the_steps_are_those_of_semtools(name):
    case, table = SEMTOOLS[name], steps_of(name)
    assert (np.diff(table["df"]) >= 0).all()
    found = table.loc[case["steps"]]
    assert list(found["df"]) == case["df"]
    assert_allclose(found["chi_square_scaled"], case["chi_square_scaled"], rtol=0.005)
    is_against_the_same = (found["df"].diff() == found["df_diff"]).to_numpy()
    differences = np.array(case["chi_square_diff_scaled"], dtype=float)[is_against_the_same]
    assert_allclose(found["chi_square_diff_scaled"][is_against_the_same], differences, rtol=0.02)


def over_time(seed=0, n=400, loadings=0, intercepts=0):
    """The factor gains 0.5, and each item has a part of its own that lasts."""
    rng = np.random.default_rng(seed)
    first, lasting = rng.standard_normal((n, 1)), 0.4 * rng.standard_normal((n, 4))
    second = 0.5 + 0.7 * first + rng.standard_normal((n, 1))
    true = np.hstack([0.8 * first + lasting, (0.8 + loadings) * second + lasting + intercepts])
    columns = [item + wave for wave in "12" for item in "abcd"]
    return pd.DataFrame(true + 0.5 * rng.standard_normal((n, 8)), columns=columns)


@pytest.mark.parametrize(
    "text",
    [
        TWICE,
        "before =~ NA*a1 + b1 + c1 + d1; after =~ NA*a2 + b2 + c2 + d2\n"
        "before ~~ 1*before; after ~~ 1*after; a2 ~~ a1",
        "before =~ a1 + p*b1 + q*c1 + r*d1; after =~ a2 + p*b2 + q*c2 + r*d2\n"
        "a1 + a2 ~ 0*1; before + after ~ 1",
        "before =~ NA*a1 + o*a1 + p*b1 + q*c1 + r*d1; after =~ NA*a2 + o*a2 + p*b2 + q*c2 + r*d2\n"
        "o + p + q + r == 4",
        TWICE + "; after ~ before",
    ],
)
def test_a_marker_that_drifts_is_named_however_the_model_is_written(text):
    rows = over_time(intercepts=np.array([0.5, 0, 0, 0]))
    table = fa.invariance(rows, text, waves=WAVES)
    assert list(table["df"]) == [15, 18, 21, 25]
    assert (table.attrs["failing"], advised(table)) == ("scalar", ["a1 ~ 1"])
    assert "between the occasions" in said(table)
    assert not table.attrs["means"]
    mended = fa.invariance(rows, fa.FactorModel(text, partial=["a2 ~ 1"]), waves=WAVES)
    assert list(mended["df"]) == [15, 18, 20, 24]
    assert "scalar" in mended.attrs["holding"]


def test_the_change_in_the_mean_is_reported_and_the_syntax_gives_the_same_fit():
    rows = over_time()
    table = fa.invariance(rows, fa.FactorModel(TWICE, unit_variance=True), waves=WAVES)
    before, after = table.attrs["means"]
    assert before["estimate"] == 0
    assert after["lower"] < 0.5 < after["upper"] < after["lower"] + 0.3
    assert after["d_lower"] < 0.5 / np.sqrt((1 + 1.49) / 2) < after["d_upper"]
    assert "Latent means" in repr(table)
    refit = fa.fit(rows, table.attrs["syntax"]["scalar"]).indices
    assert refit.chi_square == pytest.approx(table.loc["scalar", "chi_square"])
    assert_allclose(table["aic"].diff()[1:], (table["chi_square_diff"] - 2 * table["df_diff"])[1:])


def test_several_factors_at_each_occasion():
    rows = pd.concat([over_time(), over_time(1, loadings=np.eye(4)[2] / 2).add_prefix("z")], axis=1)
    text = TWICE + "\nearly =~ za1 + zb1 + zc1 + zd1\nlate =~ za2 + zb2 + zc2 + zd2"
    table = fa.invariance(rows, text, waves=[["before", "early"], ["after", "late"]])
    assert list(table["df_diff"][1:]) == [6, 6, 8]
    assert advised(table) == ["early =~ zc1"]


@pytest.mark.parametrize(
    "text, waves, message",
    [
        (TWICE, None, "needs group="),
        (TWICE, "before", "two or more"),
        (TWICE, ["before", "later"], "waves names later"),
        (TWICE, ["before", "before"], "several occasions"),
        (TWICE, [["before", "after"], ["after"]], "as many factors"),
        (TWICE.removesuffix(" + d2"), WAVES, "after has 3 indicators"),
        (TWICE + "; after ~ 1", WAVES, "same model"),
        (TWICE.replace("b1", "p*b1").replace("b2", "q*b2") + "; p == q", WAVES, "different occas"),
        (2, ["F1", "F2"], "needs model syntax"),
    ],
)
def test_occasions_that_do_not_correspond_are_refused(text, waves, message):
    with pytest.raises(ValueError, match=message):
        fa.invariance(over_time(n=50), text, waves=waves)


def answers(rows, n_categories, shift=0.0):
    """The rows cut into categories. `shift` moves the third item's lowest threshold in group b."""
    found, items = rows.copy(), rows.columns.drop("g", errors="ignore")
    for number, (name, n) in enumerate(zip(items, np.resize(n_categories, len(items)))):
        if n:
            cuts = np.linspace(-1.5, 1.5, n + 1)[1:-1] + 0.4 * (number % 4 - 1)
            moved = shift * (number == 2) * (rows.get("g", "a") == "b") * np.ones(len(rows))
            found[name] = np.sum(
                rows[[name]].to_numpy() > cuts - np.outer(moved, cuts == cuts[0]), 1
            )
    return found


def ordinal_study(rows, n_categories, partial=(), **options):
    ordinal = [f"y{j + 1}" for j, n in enumerate(np.resize(n_categories, 6)) if n]
    model = fa.FactorModel(ONE, ordinal=ordinal, partial=partial)
    return fa.invariance(answers(rows, n_categories, **options), model, "g")


@pytest.mark.parametrize(
    "n_categories, holding",
    [
        (2, ["scalar", "strict"]),
        (3, ["metric", "scalar", "strict"]),
        ([2, 3, 5, 0], ["thresholds", "metric", "scalar", "strict"]),
    ],
)
def test_invariant_items_pass_every_step_that_can_be_tested(n_categories, holding):
    table = ordinal_study(simulated(100, 600), n_categories)
    assert list(table.index) == ["configural", "thresholds", "metric", "scalar", "strict"]
    assert table.attrs["holding"] == holding == list(table.index[table["p_diff"].notna()])
    assert said(table).count("cannot be tested by itself") == 4 - len(holding)
    assert ("does not test the thresholds of y1, y2" in said(table)) == (len(holding) == 4)


@pytest.mark.parametrize("n_categories, step", [(2, "scalar"), (3, "metric"), (4, "thresholds")])
def test_a_shifted_threshold_is_named_and_freeing_it_mends_the_model(n_categories, step):
    rows = simulated(100, 600)
    table = ordinal_study(rows, n_categories, shift=0.6)
    assert (table.attrs["failing"], advised(table)) == (step, ["y3 | t1"])
    assert "scalar" in ordinal_study(rows, n_categories, ["y3 | t1"], shift=0.6).attrs["holding"]


def test_an_ordinal_marker_or_intercept_that_differs_is_named():
    assert advised(ordinal_study(simulated(n=600, loadings=only(1, -0.4)), 4)) == ["f =~ y1"]
    rows = answers(over_time(n=800, intercepts=np.array([0, 0.5, 0, 0])), 4)
    assert advised(fa.invariance(rows, TWICE, waves=WAVES)) == ["b1 ~ 1"]


def test_thresholds_beside_an_answer_that_nobody_gave_are_left_free():
    rows = answers(over_time(n=600), 5)
    rows["b2"] = rows["b2"].clip(1, None)
    rows["c1"] = rows["c1"].replace(2, 1)
    table = fa.invariance(rows, fa.FactorModel(TWICE, ordinal=True), waves=WAVES)
    assert list(table["df_diff"][1:]) == [2 + 1 + 0 + 2, 3, 3, 4]
    assert "Some category of b1, c1 and c2 is not observed" in said(table)
    assert "scalar" in table.attrs["holding"]


def test_the_command_tests_invariance_over_time(tmp_path, capsys, monkeypatch):
    over_time(intercepts=np.array([0, 0, 0.5, 0])).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "model.txt").write_text(f"model <- '{TWICE}'")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        app(["fit", "rows.csv", "--model", "model.txt", "--waves", "before,after", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["invariance_verdict"]["failing"] == "scalar"
    assert "--partial 'c1 ~ 1'" in " ".join(facts["verdict"])
    assert facts["indices"]["df"] == 15


@pytest.mark.parametrize("spread, df", [(0, 28), (0.3, 22)])
def test_a_biased_binary_item_is_named_and_freeing_it_relaxes_the_model(spread, df):
    rows = simulated(2, 500, intercepts=only(3, 0.7))
    items = rows.columns.drop("g")
    rows[items] = 1 * (rows[items] > spread * np.array([-2, 1, 0, -1, 2, 0]))
    table = fa.invariance(rows, ONE, "g")
    assert (table.attrs["failing"], advised(table)) == ("scalar", ["y3 | t1"])
    assert not table.attrs["means"]
    freed = fa.invariance(rows, fa.FactorModel(ONE, partial=["y3 | t1"]), "g")
    assert (table["df"]["scalar"], freed["df"]["scalar"]) == (df, df - 1)
    assert freed["chi_square"]["scalar"] < table["chi_square"]["scalar"]
    assert "scalar" in freed.attrs["holding"]


@pytest.mark.parametrize("item", ["y1", "y4"])
def test_an_item_that_is_reversed_in_one_group_is_named(item):
    rows = answers(simulated(), 4)
    rows[item] = rows[item].where(rows["g"] == "a", 3 - rows[item])
    table = fa.invariance(rows, ONE, "g")
    assert list(table.index) == ["configural", "thresholds"] and not table.attrs["holding"]
    assert f"{item} runs the opposite way in group b" in said(table)
    assert said(table).count("opposite") == 1


def test_an_item_that_only_one_group_was_asked_is_not_said_to_be_compared():
    rows = answers(simulated(), 4)
    rows["y1"] = rows["y1"].where(rows["g"] == "b")
    assert "asked y1, so that is never compared" in said(fa.invariance(rows, ONE, "g"))
    equal = ["thresholds", "loadings", "intercepts"]
    with pytest.raises(ValueError, match="list first an item that every group was asked"):
        fa.fit(rows, fa.FactorModel(ONE, group="g", equal=equal))
    assert fa.fit(rows, fa.FactorModel("f =~ y2+y1+y3+y4+y5+y6", group="g", equal=equal)).converged


@pytest.mark.parametrize("ordinal, shift", [(True, 1), (False, 1), (False, 0)])
def test_a_coding_that_is_shifted_in_one_group_is_pointed_out(ordinal, shift):
    rows = answers(simulated(), 4)
    rows.loc[rows["g"] == "b", rows.columns.drop("g")] += shift
    table = fa.invariance(rows, fa.FactorModel(ONE, ordinal=ordinal), "g")
    assert ("The coding probably differs" in said(table)) == bool(shift)


def test_the_means_are_withheld_if_scale_factors_absorb_the_one_easy_items_bias():
    rows = simulated(0, 600, intercepts=only(3, 0.7))
    items = rows.columns.drop("g")
    rows[items] = 1 * (rows[items] > only(3, -0.6))
    table = fa.invariance(rows, ONE, "g")
    assert (table.attrs["failing"], advised(table)) == ("strict", ["y3 | t1"])
    assert not table.attrs["means"] and "calar invariance holds" not in said(table)
