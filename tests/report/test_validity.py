"""The verdict on the scales, where it should speak and where it should not."""

import numpy as np
import pandas as pd
import pytest

from fa_pymc.report.document import Gravity
from fa_pymc.report.study import verdict_on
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
