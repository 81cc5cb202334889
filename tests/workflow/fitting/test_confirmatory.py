"""Confirmatory fits against lavaan 0.7-2, whose answers make_confirmatory.R wrote."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, SCHOOLS

LAVAAN = json.loads((Path(__file__).parents[2] / "reference" / "confirmatory.json").read_text())
GAPS = SCHOOLS.assign(
    **{
        f"x{j}": SCHOOLS[f"x{j}"].mask((np.arange(1, 302) + j * j) % (10 + j) == 0)
        for j in range(1, 10)
    }
)
TABLES = {"tests": SCHOOLS, "gaps": GAPS, "bfi": BFI, "bfi_complete": BFI.dropna()}
INDICES = {"chisq": "chi_square", "npar": "n_parameters"}


@cache
def fitted(name):
    case = LAVAAN[name]
    options = {
        key: case[key] for key in ("unit_variance", "group", "equal", "partial") if key in case
    }
    return fa.fit(TABLES[case["data"]], fa.FactorModel(case["text"], **options))


def keyed(table):
    """By group number and term, whichever way round a covariance is written."""
    table = pd.DataFrame(table)
    groups = table.get("group", pd.Series(1, table.index)).replace({"Pasteur": 1, "Grant-White": 2})
    terms = zip(groups, table["op"], table["lhs"], table["rhs"])
    keys = [f"{g} {op} {sorted([a, b]) if op == '~~' else [a, b]}" for g, op, a, b in terms]
    return table.set_axis(keys)


@pytest.mark.parametrize("name", LAVAAN)
def test_estimates_and_errors(name):
    ours, theirs = keyed(fitted(name).table(robust=False)), keyed(LAVAAN[name]["estimates"])
    assert sorted(ours.index) == sorted(theirs.index)
    ours = ours.loc[theirs.index]
    assert_allclose(ours["estimate"], theirs["est"], atol=2e-4)
    assert_allclose(ours["standardized"], theirs["std.all"], atol=2e-4)
    assert_allclose(ours["se"], theirs["se"], rtol=1e-3)


@pytest.mark.parametrize("name", LAVAAN)
def test_indices(name):
    fit, theirs = fitted(name), dict(LAVAAN[name]["fit"])
    assert fit.log_likelihood == pytest.approx(theirs.pop("logl"), abs=1e-4)
    assert fa.classify(fit).kind == "maximum"
    for key, value in theirs.items():
        ours = getattr(fit.indices, INDICES.get(key, key.replace(".ci.", "_")))
        assert_allclose(ours, value, rtol=1e-5, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", LAVAAN)
def test_modification_indices(name):
    ours, theirs = keyed(fitted(name).modification_indices()), keyed(LAVAAN[name]["modifications"])
    assert_allclose(ours.loc[theirs.index, "mi"], theirs["mi"], rtol=2e-3, atol=1e-3)
    assert_allclose(ours.loc[theirs.index, "epc"], theirs["epc"], rtol=2e-3, atol=1e-3)
    assert_allclose(ours["mi"].iloc[0], theirs["mi"].iloc[0], rtol=2e-3)


@pytest.mark.parametrize("name", [name for name, case in LAVAAN.items() if case["scores"]])
def test_scores_are_lavaans_for_factors_of_variance_1(name):
    fit, rows = fitted(name), TABLES[LAVAAN[name]["data"]].head(3)
    spreads = np.sqrt(fit.stated.arrange(fit.values).factor_covariance()[0].diagonal())
    assert_allclose(fit.factor_scores(rows) * spreads, LAVAAN[name]["scores"], atol=5e-4)


VISUAL = "visual =~ x1 + x2 + x3 + x9"


def test_partial_releases_a_marker_as_it_would_any_loading():
    def ladder(text):
        model = fa.FactorModel(text, partial=["visual =~ x1"])
        return fa.invariance(SCHOOLS, model, "school")[["chi_square", "df"]]

    assert_allclose(ladder(VISUAL), ladder("visual =~ x2 + x1 + x3 + x9"), atol=1e-5)


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "string", "category", "float"])
def test_a_row_with_no_group_has_no_score_whatever_the_columns_type(dtype):
    rows = SCHOOLS.assign(half=pd.Series(np.arange(301) % 2, SCHOOLS.index).astype(dtype))
    model = fa.FactorModel(VISUAL, group="half")
    gappy = rows.assign(half=rows["half"].mask(np.arange(301) == 0))
    scores = fa.fit(rows, model).factor_scores(gappy)
    assert np.flatnonzero(scores["visual"].isna()).tolist() == [0]


def test_a_code_for_missing_is_no_group():
    model = fa.FactorModel(VISUAL, group="site")
    coded = SCHOOLS.assign(site=np.resize([1, 2, -99], 301))
    with pytest.raises(ValueError, match="-99 in site"):
        fa.fit(coded, model)
    assert list(fa.fit(fa.declare_real(coded, -99), model).groups) == [1, 2, -99]
    for labels in ([-1, 1], [-1, 0, 1], [1, 2, 9], [97, 98, 99], [55, 66, 77]):
        assert list(fa.fit(SCHOOLS.assign(site=np.resize(labels, 301)), model).groups) == labels
