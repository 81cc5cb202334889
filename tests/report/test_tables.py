"""The tables that a reviewer asks for, and the words around them."""

import json
import re
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.report.analysis import PosteriorReport
from tests.helpers import HS

LAVAAN = json.loads((Path(__file__).parents[1] / "reference/latent_means.json").read_text())
SCHOOLS = fa.datasets.holzinger_swineford(covariates=True)
VERBAL, SCALAR = "verbal =~ x4 + x5 + x6", ["loadings", "intercepts"]
CODED = "verbal =~ NA*x4 + a*x4 + b*x5 + c*x6; a + b + c == 3; x4 ~ 0*1; verbal ~ NA*1"


def second_mean(text, rows=SCHOOLS, **options):
    model = fa.FactorModel(text, group="school", equal=SCALAR, **options)
    return fa.fit(rows, model).latent_means().iloc[1]


def test_latent_means_and_effect_sizes_are_lavaans():
    of_ladder = fa.invariance(SCHOOLS, VERBAL, "school").attrs["means"][1]
    for found in (second_mean(VERBAL), pd.Series(of_ladder)):
        numbers = found[["estimate", "se", "z", "p_value", "lower", "upper"]].astype(float)
        assert_allclose(numbers, list(LAVAAN["mean"].values()), rtol=2e-3)
        expected = [LAVAAN["d"][name] for name in ("est", "ci.lower", "ci.upper")]
        assert_allclose(found[["d", "d_lower", "d_upper"]].astype(float), expected, rtol=1e-3)


def test_the_difference_is_tested_wherever_the_origin_is():
    plain, coded = second_mean(VERBAL), second_mean(CODED)
    assert coded["estimate"] > plain["estimate"] + 2
    assert_allclose(coded[["d", "d_lower"]].astype(float), [plain.d, plain.d_lower], rtol=1e-4)
    assert coded["z"] == pytest.approx(plain["z"], rel=0.15)  # Wald tests depend on the unit
    assert fa.fit(HS, VERBAL).latent_means().empty
    assert "Latent means" not in fa.fit(HS, VERBAL).summary()
    in_groups = fa.fit(SCHOOLS, fa.FactorModel(VERBAL, group="school", equal=SCALAR))
    assert f"{plain.d:.3f}" in in_groups.summary()


def test_with_heavy_tails_d_is_in_standard_deviations():
    rng, n, nu = np.random.default_rng(0), 4000, 5
    normal = rng.standard_normal((n, 1)) + 0.5 * rng.standard_normal((n, 3))
    school = np.arange(n) % 2
    values = normal / np.sqrt(rng.chisquare(nu, (n, 1)) / nu) + 2 * school[:, None]
    rows = pd.DataFrame(values, columns=["x4", "x5", "x6"]).assign(school=school)
    found = second_mean(VERBAL, rows, family="student")
    assert found["d"] == pytest.approx(2 / np.sqrt(nu / (nu - 2)), abs=0.12)


def test_a_report_has_one_level_and_python_has_lavaans(run, schools, three, tmp_path):
    out = run("fit", schools, "--model", three, "--export", tmp_path / "out.xlsx")[1]
    assert set(re.findall(r"(\d+)% (?:\w+ )?interval", out)) == {"95"}
    book = pd.read_excel(tmp_path / "out.xlsx", sheet_name=None, index_col=0)
    ends = ["rmsea_lower", "rmsea_upper", "rmsea_scaled_lower", "rmsea_scaled_upper"]
    assert_allclose(book["fit"].loc[ends, "value"], LAVAAN["rmsea_95"], atol=1e-4)
    fit = fa.fit(HS, three.read_text())
    assert_allclose([fit.indices.rmsea_lower, fit.indices.rmsea_upper], [0.071, 0.114], atol=5e-4)
    assert_allclose(book["parameters"][["z", "p"]], fit.table()[["z", "p_value"]], rtol=1e-3)


def test_means_are_reported_only_with_their_warrant(run, saved, schools, three, tmp_path):
    options = "--group", "school", "--export", tmp_path / "out.xlsx"
    out = run("fit", schools, "--model", saved(VERBAL), *options)[1]
    assert "Latent means under scalar invariance" in out and "cannot be compared" not in out
    sheet = pd.read_excel(tmp_path / "out.xlsx", "latent means")
    assert sheet["d"][1] == pytest.approx(LAVAAN["d"]["est"], rel=1e-3)
    out = run("fit", schools, "--model", three, "--equal", "loadings,intercepts", *options)[1]
    assert "cannot be compared. These estimates assume it." in out


def test_the_posteriors_sheet_is_arvizs_summary(hs_posterior):
    sheet = PosteriorReport(hs_posterior, None, None).sheets()["posterior"].frame
    options = {"ci_prob": 0.95, "ci_kind": "eti", "round_to": "none"}
    expected = az.summary(hs_posterior, var_names="standardized", **options)
    ours = ["mean", "sd", "lower", "upper", "r_hat", "ess_bulk", "ess_tail"]
    theirs = ["mean", "sd", "eti95_lb", "eti95_ub", *ours[4:]]
    assert_allclose(sheet[ours], expected[theirs].astype(float), rtol=1e-3)
