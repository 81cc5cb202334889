"""The verdict on regressions speaks where a fault is planted, and not without it."""

import numpy as np
import pandas as pd
import pytest

import fa_pymc as fa
from fa_pymc.io.files import Source
from fa_pymc.report.analysis import PosteriorReport
from fa_pymc.report.study import Request, Study, verdict_on
from tests.helpers import QUIET

MEDIATION = "M =~ m1 + m2 + m3 + m4 + m5 + m6; Y =~ y1 + y2 + y3 + y4 + y5 + y6; Y ~ M; M ~ x"


def study_of(rows, text):
    fit = fa.fit(rows, text, random_seed=0)
    return Study(Request("rows", Source(fit.moments, rows, {}), "", 0, 0.005), fit)


def said(rows, text):
    return " ".join(verdict_on(study_of(rows, text), [], []).sentences)


def mediated(direct, seed=7, n=400):
    rng = np.random.default_rng(seed)
    x, z, u, v = rng.normal(size=(4, n))
    m = 0.5 * x + 0.87 * u
    factors = {"m": m, "y": 0.2 * m + direct * x + 0.9 * v}
    items = {
        f"{name}{i}": 0.8 * factor + 0.6 * rng.normal(size=n)
        for name, factor in factors.items()
        for i in range(1, 7)
    }
    return pd.DataFrame(items | {"x": x, "z": z})


def test_an_omitted_direct_path_is_named():
    assert "such as Y ~ x" in said(mediated(0.3), MEDIATION)
    assert "Report the regressions" in said(mediated(0.0), MEDIATION)


def test_a_dominant_value_is_named():
    rows = mediated(0.0)
    rows.loc[0, "x"] = 15
    assert "One value of x, 15," in said(rows, MEDIATION)


def test_collinear_covariates_are_named():
    rows = mediated(0.0).eval("w = x + 0.003 * z")
    assert "Drop one of x and w" in said(rows, MEDIATION + " + w")


@pytest.mark.parametrize("path", [0.5, 1.4])
def test_only_an_explosive_loop_is_called_unstable(path):
    x, z, u, v = np.random.default_rng(0).normal(size=(4, 500))
    a, b = np.linalg.solve([[1, -path], [path, 1]], [x + u, z + v])
    rows = pd.DataFrame({"a": a, "b": b, "x": x, "z": z})
    assert ("no stable equilibrium" in said(rows, "a ~ b + x; b ~ a + z")) == (path > 1)


def test_the_advice_on_missing_covariates_keeps_the_rows_and_the_fit():
    rows = mediated(0.0).eval("z = z + x").eval("w = z + x ** 2")
    rows.loc[:20, "x"] = rows.loc[30:40, "w"] = np.nan
    text = MEDIATION + " + z + w"
    with pytest.warns(UserWarning, match="To keep them") as caught:
        conditional = fa.fit(rows, text)
    advised = str(caught[0].message).split("add ")[1].rstrip(".")
    kept = fa.fit(rows, f"{text}; {advised}")
    assert (kept.n_obs, kept.df) == (len(rows), conditional.df)


@pytest.mark.parametrize(
    ("flipped", "marker", "is_named"),
    [(["m1"], "m1", True), (["m1"], "-1*m1", False), (["m2", "m3"], "m1", False)],
)
def test_a_marker_that_reverses_its_factor_is_named(flipped, marker, is_named):
    rows, text = mediated(0.0), MEDIATION.replace("m1", marker)
    rows[flipped] *= -10
    assert ("M rises with its marker m1" in said(rows, text)) == is_named


@pytest.mark.parametrize(("noisy", "is_named"), [("m1", True), ("m2", False)])
def test_a_marker_that_hides_a_path_is_named(noisy, is_named):
    rows = mediated(0.0)
    rows[noisy] += 30 * np.random.default_rng(5).standard_normal(len(rows))
    path = fa.fit(rows, MEDIATION).table().query("lhs == 'Y' and rhs == 'M'").iloc[0]
    assert (path.p_value > 0.05) == is_named
    assert ("M takes its unit from m1" in said(rows, MEDIATION)) == is_named


def test_the_posterior_of_a_path_in_small_units_keeps_its_digits():
    rows = mediated(0.0).eval("x = 10000 * x").eval("m1 = -m1")
    posterior = fa.sample(rows, MEDIATION, **QUIET)
    assert "list m2 first" in fa.diagnose(posterior).markers
    paths = PosteriorReport(posterior, None, None)._paths(slice(None))[0]
    cell = paths.columns()[1].cells[list(paths.frame.index).index("M ~ x")]
    lower, upper = map(float, cell.interval.strip("[]").split(","))
    assert lower < -0.5 * 0.8 / 10000 < upper < 0  # the true path, times the marker's loading
    assert lower < float(cell.text) < upper
