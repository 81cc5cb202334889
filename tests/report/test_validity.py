"""The verdict on the scales, where it should speak and where it should not."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest

import fa_pymc as fa
from fa_pymc.report.document import Gravity
from fa_pymc.report.study import _to_fit_better, verdict_on
from tests.report.test_verdict import study_of

TWO = "a =~ q0 + q1 + q2 + q3\nb =~ q4 + q5 + q6 + q7"


def two_scales(loading, correlation, n, seed=0):
    covariance = loading**2 * np.kron([[1, correlation], [correlation, 1]], np.ones((4, 4)))
    np.fill_diagonal(covariance, 1)
    noise = np.random.default_rng(seed).normal(size=(n, 8))
    return pd.DataFrame(noise @ np.linalg.cholesky(covariance).T).add_prefix("q")


def verdict_of(rows, model=TWO):
    return verdict_on(study_of(rows, model), [], [])


@pytest.mark.parametrize("correlation, n", [(0.95, 200), (0.95, 2000), (-0.95, 2000)])
def test_two_factors_that_may_be_one(correlation, n):
    verdict = verdict_of(two_scales(0.75, correlation, n))
    assert verdict.headline.startswith("The factors a and b may be one")
    assert "Report" not in verdict.lines["Next"] and "merges a and b" in verdict.lines["Next"]


def test_distinct_factors_and_a_stable_trait_are_not_questioned():
    assert verdict_of(two_scales(0.7, 0.7, 500)).gravity == Gravity.NONE
    over_time = TWO + "".join(f"\nq{j} ~~ q{j + 4}" for j in range(4))
    assert verdict_of(two_scales(0.75, 0.92, 1000), over_time).gravity == Gravity.NONE


@pytest.mark.parametrize("seed", range(3))
def test_weak_items_in_a_large_sample_need_no_more_data(seed):
    verdict = verdict_of(two_scales(0.3, 0.3, 1000, seed))
    assert "The items of a correlate" in verdict.lines["Validity"]
    assert "weak items" in verdict.lines["Next"] and "more data" not in verdict.lines["Next"]


def test_sound_items_in_a_small_sample_do():
    verdict = verdict_of(two_scales(0.55, 0.3, 60))
    assert "Validity" not in verdict.lines and "more data" in verdict.lines["Next"]


def test_the_tables_are_in_the_workbook_and_the_json(facts, saved, tmp_path):
    rows = two_scales(0.7, 0.5, 300)
    found = facts("fit", saved(rows), "--model", saved(TWO), "--export", tmp_path / "out.xlsx")
    book = pd.read_excel(tmp_path / "out.xlsx", sheet_name=None)
    corrected = rows["q0"].corr(rows[["q1", "q2", "q3"]].sum(axis=1))
    assert book["items"].loc[0, "corrected_item_total"] == pytest.approx(corrected)
    assert found["item_statistics"]["a"]["q0"]["corrected_item_total"] == pytest.approx(corrected)
    ratio = found["discriminant_validity"]["a"]["b"]["htmt"]
    assert book["discriminant validity"].loc[0, "htmt"] == pytest.approx(ratio)


def cut(rows):
    return rows.apply(np.digitize, bins=[-1, 0, 1])


def test_a_stable_trait_is_compared_over_time(facts, saved):
    rows = cut(two_scales(0.7, 0.92, 350) + np.repeat([0, 0.3], 4))
    found = facts("fit", saved(rows), "--model", saved(TWO), "--waves", "a,b")
    assert found["verdict"][0] == "The model fits well, and it is identified."
    assert found["latent_means"][1]["d"] == pytest.approx(0.3 / 0.7, abs=0.15)
    assert "latent means" in found["verdict"][-1] and found["parallel_analysis"] is None


def test_factors_that_may_be_one_are_still_compared_across_groups(facts, saved):
    rows = two_scales(0.7, 0.95, 300).assign(g=np.arange(300) % 2)
    found = facts("fit", saved(rows), "--model", saved(TWO), "--group", "g")
    assert found["verdict"][0].startswith("The factors a and b may be one")
    assert "scalar" in found["invariance_verdict"]["holding"]
    assert "do not tell" in " ".join(found["verdict"])


@pytest.mark.parametrize("is_selective", [True, False])
def test_selective_dropout_puts_ordinal_latent_means_in_doubt(is_selective, facts, saved):
    rows = cut(two_scales(0.75, 0.7, 600))
    reason = rows.iloc[:, :4].sum(axis=1) if is_selective else np.arange(600) % 12
    rows.loc[reason > 7, "q4":] = np.nan
    found = facts("fit", saved(rows), "--model", saved(TWO), "--waves", "a,b")
    assert (found["latent_means"][1]["p"] < 0.01) == is_selective  # though nothing has changed
    assert found["verdict"][0].startswith("The latent means may be biased") == is_selective
    assert ("Do not report" in found["verdict"][-1]) == is_selective


@pytest.mark.parametrize("is_selective", [True, False])
def test_a_plain_fit_of_ordinal_latent_means_reports_dropout(is_selective, facts, saved, tmp_path):
    rows = cut(two_scales(0.75, 0.7, 600))
    reason = rows.iloc[:, :4].sum(axis=1) if is_selective else np.arange(600) % 12
    rows.loc[reason > 7, "q4":] = np.nan
    equal = [f"q{j} | u{j % 4}*t1 + v{j % 4}*t2 + w{j % 4}*t3" for j in range(8)]
    text = "\n".join([TWO, *equal, "b ~ NA*1"])
    found = facts("fit", saved(rows), "--model", saved(text))
    assert found["verdict"][0].startswith("The latent means may be biased") == is_selective
    assert ("Do not report" in found["verdict"][-1]) == is_selective
    fit = fa.fit(rows, fa.FactorModel(text, ordinal=True))
    fa.save(fit, tmp_path / "fit.nc")
    for own in (fit, fa.load(tmp_path / "fit.nc")):
        assert ("q4, q5, q6 and q7 are not missing" in " ".join(own.notes)) == is_selective
    with warnings.catch_warnings(record=True, action="always") as warned:
        fit.latent_means()
    assert any("not missing" in str(one.message) for one in warned) == is_selective
    without_means = fa.fit(rows, fa.FactorModel(TWO, ordinal=True))
    assert "not missing" not in " ".join(without_means.notes)


def test_heavy_tails_call_for_no_addition_but_an_omitted_covariance_does():
    n_advised = 0
    for seed in range(20):
        spreads = np.random.default_rng([seed, 1]).chisquare(4, (200, 1)) ** -0.5
        n_advised += "addition" in _to_fit_better(
            study_of(two_scales(0.7, 0.4, 200, seed) * spreads, TWO)
        )
    assert n_advised <= 1
    rng, rows = np.random.default_rng(1), two_scales(0.7, 0.4, 1000)
    rows[["q0", "q5"]] += 0.7 * rng.normal(size=(1000, 1))
    rows /= np.sqrt(rng.chisquare(4, (1000, 1)))
    assert "help most is q0 ~~ q5" in verdict_of(rows).lines["Next"]


def test_a_reversed_marker_is_named_beside_the_latent_means():
    rows = two_scales(0.7, 0.4, 400).assign(g=np.arange(400) % 2)
    assert "marker" not in " ".join(fa.invariance(rows, TWO, "g").attrs["verdict"])
    found = fa.invariance(rows.assign(q0=-rows["q0"]), TWO, "g")
    assert "a rises with its marker q0" in " ".join(found.attrs["verdict"])


def bifactor_rows(general):
    groups = np.kron(np.eye(3), np.ones((4, 1)))[np.arange(12) * 5 % 12]
    loadings = np.column_stack([general, 0.45 * groups])
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(3000, 12)) * np.sqrt(1 - np.sum(loadings**2, axis=1))
    return pd.DataFrame(rng.normal(size=(3000, 4)) @ loadings.T + noise).add_prefix("q"), groups


@pytest.mark.parametrize("k", [3, 4])
def test_a_bifactor_rotation_of_correlated_factors_is_questioned(k, facts, saved):
    rows, _ = bifactor_rows(np.full(12, 0.6))
    found = facts("fit", saved(rows), "-k", k, "--rotation", "bigeomin")
    assert "-k 3 --rotation oblimin" in found["verdict"][-1]
    assert "-k 4" not in found["verdict"][-1]


@pytest.mark.parametrize("is_confirmatory", [False, True])
def test_bifactor_loadings_are_sorted_by_their_group_factor(is_confirmatory, run, saved):
    rows, groups = bifactor_rows(np.tile([0.8, 0.3, 0.7, 0.5], 3))
    model = ["-k", 4, "--rotation", "bigeomin"]
    if is_confirmatory:
        lines = [f"s{k} =~ {' + '.join(rows.columns[own > 0])}" for k, own in enumerate(groups.T)]
        lines += [f"g =~ {' + '.join(rows)}", "g + s0 ~~ 0*s1 + 0*s2", "g ~~ 0*s0", "s1 ~~ 0*s2"]
        model = ["--model", saved("\n".join(lines))]
    _, out, _ = run("fit", saved(rows), *model)
    table = out.split("Standardised loadings, sorted")[1].split("Variance explained")[0]
    order = [int(number) for number in re.findall(r"^q(\d+) ", table, re.MULTILINE)]
    assert len(order) == 12 and np.count_nonzero(np.diff(groups.argmax(axis=1)[order])) == 2
    assert table.count("*") == 24 and "The model fits well" in out


def test_a_group_factor_that_contrasts_two_subscales_is_questioned(facts, saved):
    groups = np.repeat([[0.5, 0], [0, 0.4], [0, -0.4]], 4, axis=0)
    keys = np.tile([1, 1, -1, 1], 3)[:, None]
    truth = fa.Parameters(keys * np.column_stack([np.full(12, 0.6), groups]), np.full(12, 0.4))
    rows = pd.DataFrame(truth.simulate(1000, random_seed=0)).add_prefix("q")
    found = facts("fit", saved(rows), "-k", 3, "--rotation", "bigeomin")
    assert "no group factor of their own" in " ".join(found["verdict"])
