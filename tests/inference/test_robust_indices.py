import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.inference import missing_information
from fa_pymc.optimize import blocks
from fa_pymc.report import study
from tests.workflow.fitting.test_robust import GAPPY, SCALAR, SKEWED, TEXT

LAVAAN = json.loads((Path(__file__).parents[1] / "reference/robust_indices.json").read_text())
NAMES = ["rmsea_robust", "rmsea_robust_lower", "rmsea_robust_upper", "cfi_robust", "tli_robust"]
PUPILS = fa.datasets.holzinger_swineford(covariates=True)[["school", "ageyr"]]
ITEMS = ["A2", "A3", "A5", "C1", "C2", "C3"]
BFI = pd.read_csv(Path(fa.__file__).parent / "data/tables/bfi.csv")[:700]
ANSWERS = BFI[ITEMS].clip(lower=3).join(BFI[["gender", "age"]])
ONE = "F =~ " + " + ".join(ITEMS)


def with_design(rows):
    number = np.arange(1, len(rows) + 1)
    return rows.assign(w=0.25 + (number % 7) ** 2 / 8, classroom=number // 4)


def robust(fit):
    return [getattr(fit.indices, name) for name in NAMES]


def binary_items(n, correlation, seed, p=12):
    """Two factors with this correlation, each with half of the items."""
    rng = np.random.default_rng(seed)
    shared, own = rng.normal(size=(n, 1)), rng.normal(size=(n, 2))
    factors = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    responses = 0.7 * factors[:, np.arange(p) % 2] + 0.51**0.5 * rng.normal(size=(n, p))
    return pd.DataFrame(1 * (responses > 0.5)).add_prefix("y")


@pytest.mark.parametrize("kind, rows", [("complete", SKEWED), ("missing", GAPPY)])
@pytest.mark.parametrize(
    "case, model, options",
    [
        ("plain", TEXT, {}),
        ("weights", TEXT, {"weights": "w"}),
        ("clusters", TEXT, {"cluster": "classroom"}),
        ("scalar", SCALAR, {}),
        ("covariate", TEXT + "\n visual + verbal + speed ~ ageyr", {}),
    ],
)
def test_continuous_items_have_lavaans_indices(kind, rows, case, model, options):
    fit = fa.fit(with_design(rows.join(PUPILS)), model, n_starts=1, **options)
    assert_allclose(robust(fit), LAVAAN[kind][case], atol=5e-5)


@pytest.mark.parametrize("case, weights", [("plain", None), ("weights", "w")])
def test_ordinal_items_have_lavaans_indices(case, weights):
    fit = fa.fit(with_design(ANSWERS), fa.FactorModel(ONE, ordinal=ITEMS), weights=weights)
    assert_allclose(robust(fit), LAVAAN["ordinal"][case], atol=5e-5)


@pytest.mark.parametrize(
    "case, equal", [("configural", []), ("scalar", ["thresholds", "loadings", "intercepts"])]
)
def test_ordinal_items_in_groups_have_lavaans_rmsea(case, equal):
    fit = fa.fit(ANSWERS, fa.FactorModel(ONE, ordinal=ITEMS, group="gender", equal=equal))
    assert_allclose(robust(fit)[:3], LAVAAN["ordinal"][case][:3], atol=5e-5)
    assert fit.indices.robust_is_partial == bool(equal)


@pytest.mark.parametrize(
    "rows, text, ordinal", [(ANSWERS, ONE, ITEMS), (ANSWERS, ONE, ITEMS[:3]), (GAPPY, TEXT, False)]
)
def test_copies_of_a_group_have_its_indices(rows, text, ordinal, monkeypatch):
    """lavaan's CFI for ordinal items fails this: it falls with each copy."""
    monkeypatch.setattr(blocks, "FEW_PARAMETERS", 0)
    alone = fa.fit(rows, fa.FactorModel(text, ordinal=ordinal), n_starts=1)
    copies = pd.concat([rows.assign(copy=number) for number in range(3)], ignore_index=True)
    together = fa.fit(copies, fa.FactorModel(text, ordinal=ordinal, group="copy"), n_starts=1)
    for name in ("rmsea_robust", "cfi_robust", "tli_robust"):
        assert getattr(together.indices, name) == pytest.approx(getattr(alone.indices, name), 1e-4)


@pytest.mark.parametrize("constant", ["MANY_ENTRIES", "MANY_ROWS"])
def test_the_shortcuts_for_large_data_change_nothing(constant, monkeypatch):
    monkeypatch.setattr(missing_information, "MANY_ROWS", 100)
    monkeypatch.setattr(missing_information, constant, 0)
    assert_allclose(robust(fa.fit(GAPPY, TEXT, n_starts=1)), LAVAAN["missing"]["plain"], atol=5e-5)


@pytest.mark.parametrize(
    "rows, model", [(GAPPY, TEXT), (ANSWERS, fa.FactorModel(ONE, ordinal=ITEMS))]
)
def test_a_saved_fit_keeps_them(rows, model, tmp_path):
    fit = fa.fit(rows, model, n_starts=1)
    fa.save(fit, tmp_path / "fit.nc")
    assert_allclose(robust(fa.load(tmp_path / "fit.nc")), robust(fit), equal_nan=False)


@pytest.mark.parametrize(
    "rows, model, reason",
    [
        (binary_items(60, 1, 0, p=20), 1, "not positive definite"),
        (ANSWERS, fa.FactorModel(ONE + "\n F ~ age", ordinal=ITEMS), "with covariates"),
    ],
)
def test_without_them_the_scaled_indices_stand_in_and_the_reason_is_given(rows, model, reason):
    indices = fa.fit(rows, model, n_starts=1).indices
    assert np.isnan(indices.cfi_robust) and indices.tests[0].cfi == indices.cfi_scaled
    assert reason in " ".join(str(indices).split())


def test_unequal_thresholds_are_judged_by_the_scaled_indices_which_see_them():
    rng = np.random.default_rng(0)
    responses = rng.normal(size=(2000, 1)) + rng.normal(size=(2000, 6))
    responses[1::2] += [0.8, -0.8, 0.8, -0.8, 0, 0]
    rows = pd.DataFrame(np.digitize(responses, [-1, 0, 1]), columns=ITEMS)
    model = fa.FactorModel(ONE, group="g", equal=["thresholds", "loadings", "intercepts"])
    indices = fa.fit(rows.assign(g=np.arange(2000) % 2), model, n_starts=1).indices
    assert indices.cfi_robust > 0.95 > indices.cfi_scaled == indices.tests[0].cfi


@pytest.mark.parametrize(
    "n, correlation, seed, said",
    [(1000, 0.75, 0, "It fits poorly: robust RMSEA"), (200, 1, 1, "The data show no misfit")],
)
def test_the_verdict_rests_on_them_but_allows_for_chance(n, correlation, seed, said, monkeypatch):
    monkeypatch.setattr(study, "_to_fit_better", lambda study: "")
    fit = fa.fit(binary_items(n, correlation, seed), 1, n_starts=1)
    assert fit.indices.rmsea_robust > 0.06 > fit.indices.rmsea_scaled
    assert study._fit(SimpleNamespace(fit=fit)).text.startswith(said)


def test_invariance_rests_on_the_fall_in_the_robust_cfi():
    table = fa.invariance(SKEWED.join(PUPILS), TEXT, group="school")
    assert table["cfi_robust"]["scalar"] == pytest.approx(LAVAAN["complete"]["scalar"][3], abs=5e-5)
    assert_allclose(table["cfi_diff_robust"], table["cfi_robust"].diff())
    assert "cfi_diff_robust" in str(table) and "robust CFI falls" in str(table.attrs["verdict"])
