"""Ordinal fits against lavaan 0.7-2's WLSMV, whose answers make_ordinal.R wrote."""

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
from fa_pymc.families.ordinal import correlations
from fa_pymc.families.ordinal.least_squares import LeastSquares
from tests.helpers import BFI
from tests.workflow.ordinal.cases import TWO, easy_and_hard, latent_responses, two_factors

LAVAAN = json.loads((Path(__file__).parents[2] / "reference" / "ordinal.json").read_text())
TEN = BFI.iloc[:, :10]
INDICES = {
    "chisq": "chi_square",
    "chisq.scaled": "chi_square_scaled",
    "df": "df",
    "npar": "n_parameters",
    "rmsea.scaled": "rmsea_scaled",
    "cfi.scaled": "cfi_scaled",
    "tli.scaled": "tli_scaled",
    "srmr": "srmr",
}


def rows_of(name):
    case = LAVAAN["cases"][name]
    rows = TEN[: case["n"]]
    return (1.0 * (rows > case["cut"])).where(rows.notna()) if case["cut"] else rows


@cache
def fitted(name):
    case = LAVAAN["cases"][name]
    return fa.fit(rows_of(name), fa.FactorModel(case["text"], ordinal=case["ordinal"]))


def keyed(table):
    table = pd.DataFrame(table)
    terms = zip(table["op"], table["lhs"], table["rhs"])
    return table.set_axis(
        [f"{op} {sorted([a, b]) if op == '~~' else [a, b]}" for op, a, b in terms]
    )


def assert_same_indices(ours, theirs):
    for name, value in theirs.items():
        assert getattr(ours, INDICES[name]) == pytest.approx(value, rel=5e-3, abs=1e-3), name


@pytest.mark.parametrize("name", LAVAAN["cases"])
def test_confirmatory_fits_match_lavaan(name):
    case, fit = LAVAAN["cases"][name], fitted(name)
    theirs = keyed(case["table"])
    ours = keyed(fit.table()).loc[theirs.index]
    assert_allclose(ours["estimate"], theirs["est"], atol=1e-3)
    assert_allclose(ours["standardized"], theirs["std.all"], atol=1e-3)
    has_error = theirs["se"] > 0  # lavaan gives none for an ordinal item's uniqueness
    assert_allclose(ours["se"][has_error], theirs["se"][has_error], rtol=0.01)
    assert_same_indices(fit.indices, case["indices"])
    if case["scores"]:
        spreads = keyed(fit.table()).loc[["~~ ['A', 'A']", "~~ ['C', 'C']"], "estimate"] ** 0.5
        scores = fit.factor_scores(rows_of(name)[:5]) * spreads.to_numpy()
        assert_allclose(scores.abs(), np.abs(case["scores"]), atol=2e-3)


def test_modification_indices_match_lavaan():
    theirs = keyed(LAVAAN["cases"]["likert"]["modifications"])
    ours = keyed(fitted("likert").modification_indices()).loc[theirs.index]
    assert_allclose(ours[["mi", "epc"]], theirs[["mi", "epc"]], rtol=5e-3)


def test_an_exploratory_fit_matches_lavaan():
    fit = fa.fit(TEN, fa.FactorModel(2, ordinal=True), rotation="oblimin")
    theirs = pd.DataFrame(LAVAAN["exploratory"]["table"]).query("op == '=~'")
    theirs = theirs.pivot(index="rhs", columns="lhs", values=["est.std", "se"]).abs()
    order = np.argsort(fit.loadings.loc["A3"].abs().to_numpy())
    same = np.argsort(theirs["est.std"].loc["A3"].to_numpy())
    assert_allclose(fit.loadings.abs().iloc[:, order], theirs["est.std"].iloc[:, same], atol=1e-3)
    errors = fit.standard_errors().loadings
    assert_allclose(errors.iloc[:, order], theirs["se"].iloc[:, same], rtol=0.01)
    indices = LAVAAN["exploratory"]["indices"]
    # lavaan counts the k(k − 1) parameters that the rotation fixes.
    assert_same_indices(fit.indices, indices | {"npar": indices["npar"] - 2})


def test_the_difference_test_matches_lavaan():
    text = LAVAAN["cases"]["likert"]["text"]
    models = {"narrow": text, "wide": text + "\nC4 ~~ C5\nA1 ~~ A2"}
    table = fa.compare(TEN, models=models, ordinal=True, loo=False)
    assert table.loc["narrow", "chi_square_diff"] == pytest.approx(LAVAAN["difference"], rel=5e-4)


@pytest.mark.parametrize("seed", range(3))
def test_easy_and_hard_items_have_one_factor(seed):
    rows = easy_and_hard(seed)
    fit = fa.fit(rows, 1)
    assert_allclose(fit.loadings, 0.8, atol=0.13)
    assert fit.correlations.to_numpy()[np.triu_indices(12, 1)].max() < 0.9
    assert "Half a count" in " ".join(fit.notes)
    assert fa.compare(rows, [1, 2], loo=False)["recommended"].idxmax() == 1
    assert fa.parallel_analysis(rows, n_replicates=20).n_factors == 1


def test_a_perfect_trend_in_a_larger_table_does_not_sway_the_fit():
    responses = latent_responses(300, np.full((5, 1), 0.8), seed=1)
    cuts = {"q1": (-1.9, -1.5), "q2": (1.5, 1.9)}
    rows = responses.apply(lambda x: np.searchsorted(cuts.get(x.name, (-0.5, 0.5)), x))
    assert not rows.query("q1 < 2")["q2"].any()
    fit = fa.fit(rows, 1)
    assert 0 < fit.correlations.loc["q1", "q2"] < 0.9
    for one, other in [("q1", "q2"), ("q2", "q1")]:
        alone = fa.fit(rows.drop(columns=other), 1)
        gap = fit.loadings.loc[one, "F1"] - alone.loadings.loc[one, "F1"]
        assert abs(gap) < alone.standard_errors().loadings.loc[one, "F1"]
    assert "q1 with q2" in " ".join(fit.notes)


def test_an_indefinite_matrix_and_unseen_pairs_are_stated():
    few = fa.fit(easy_and_hard(0, n=70), 1)
    assert np.linalg.eigvalsh(few.correlations)[0] < 0
    assert few.converged and "not positive definite" in " ".join(few.notes)

    rows = two_factors(400, 0).astype(float)
    rows.loc[:199, "q1"] = rows.loc[200:, "q4"] = np.nan
    fit = fa.fit(rows, TWO)
    assert fit.df == 7 and "q1 with q4" in " ".join(fit.notes)


@settings(max_examples=5)
@given(st.permutations(range(6)), st.integers(0, 5))
def test_order_and_coding_do_not_matter(order, reversed_item):
    rows = two_factors(200, 3)
    other = 10.0 ** rows.iloc[::-1, list(order)]
    other.iloc[:, reversed_item] *= -1
    first, second = fa.fit(rows, 1), fa.fit(other, 1)
    assert_allclose(second.uniquenesses[rows.columns], first.uniquenesses, atol=1e-6)
    assert second.indices.chi_square_scaled == pytest.approx(first.indices.chi_square_scaled)


def test_omega_is_that_of_the_sum_of_answers():
    """Two forms that share their factor correlate by the reliability of either."""
    responses = latent_responses(40_000, np.full((8, 1), 0.7), seed=0)
    rows = responses.apply(lambda column: np.searchsorted([0.3, 1.2], column))
    first, second = rows.iloc[:, :4], rows.iloc[:, 4:]
    found = fa.reliability(fa.fit(first, 1)).iloc[0]
    assert found["omega"] == pytest.approx(first.sum(axis=1).corr(second.sum(axis=1)), abs=0.01)
    assert found["alpha"] == pytest.approx(
        4 / 3 * (1 - first.var().sum() / first.sum(axis=1).var())
    )


def test_the_bootstrap_agrees_with_the_sandwich():
    rows = two_factors(500, 1)
    ratios = (
        fa.bootstrap(rows, TWO, n_replicates=60).loadings
        / fa.fit(rows, TWO).standard_errors().loadings
    )
    assert np.nanmedian(ratios) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("model", [2, TWO])
def test_saving_keeps_the_errors_and_no_rows(model, tmp_path):
    rows = two_factors(333, 0).assign(q6=lambda x: x["q5"] + np.sin(np.arange(333)) + x["q6"])
    fit = fa.fit(rows, model)
    fa.save(fit, tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.table(), fit.table())
    pd.testing.assert_frame_equal(loaded.factor_scores(rows), fit.factor_scores(rows))
    assert str(loaded.summary()) == str(fit.summary())
    assert loaded.problem.objective.samples[0].statistics.influence is None


def test_verify_passes_and_catches_faults(monkeypatch):
    rows = two_factors(200, 0).assign(q6=lambda x: x["q6"] + np.sin(np.arange(200)))
    assert fa.verify(rows, TWO).failures == []

    exact, maximize = LeastSquares.value_and_gradient, correlations._maximize

    def with_wrong_gradient(self, table, theta):
        value, gradient = exact(self, table, theta)
        return value, 1.01 * gradient

    monkeypatch.setattr(LeastSquares, "value_and_gradient", with_wrong_gradient)
    monkeypatch.setattr(correlations, "_maximize", lambda *given: maximize(*given) + 1e-3)
    failures = " ".join(fa.verify(rows, TWO).failures)
    assert "gradient" in failures and "correlations" in failures


def test_determinacy_is_that_of_the_answers():
    rng = np.random.default_rng(5)
    factor = rng.standard_normal(20_000)
    rows = pd.DataFrame(0.8 * factor[:, None] + 0.6 * rng.standard_normal((20_000, 5)) > 0.8)
    fit = fa.fit(rows, 1)
    reached = np.corrcoef(factor, fit.factor_scores(rows)["F1"])[0, 1]
    assert reached < 0.85  # the latent responses would give 0.95
    assert fit.determinacy["F1"] == pytest.approx(reached, abs=0.015)
    assert "standardised for ordinal variables" in " ".join(str(fit.standard_errors()).split())


def test_an_item_that_two_rows_endorse_gets_no_error():
    responses = latent_responses(400, np.full((6, 1), 0.75), seed=0)
    for n_endorsing, is_withheld in [(2, True), (10, False)]:
        fit = fa.fit((responses > 0).assign(q1=responses["q1"].rank() > 400 - n_endorsing), 1)
        assert fit.standard_errors().loadings["F1"].isna().tolist() == [is_withheld] + [False] * 5
        assert np.isnan(fit.table()["se"][0]) == is_withheld
        assert ("same response to q1" in " ".join(fit.notes)) == is_withheld
