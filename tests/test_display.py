import re
from html import unescape

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fa_pymc as fa
from fa_pymc import display
from tests.helpers import HS

RESULTS = {
    "fit": lambda fit: fit,
    "summary": lambda fit: fit.summary(),
    "indices": lambda fit: fit.indices,
    "errors": lambda fit: fit.standard_errors(),
    "uniquenesses": lambda fit: fit.uniquenesses,
    "table": lambda fit: fit.table(),
    "determinacy": lambda fit: fit.determinacy,
    "reliability": fa.reliability,
    "comparison": lambda _: fa.compare(HS, [1, 2], loo=False),
    "parallel analysis": lambda _: fa.parallel_analysis(HS),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_notebook_gets_captioned_tables(hs_fit, name):
    html = RESULTS[name](hs_fit)._repr_html_()
    assert html.count("<table") == html.count("<caption") > 0
    assert "<pre" not in html


def test_a_table_says_its_scale_and_what_is_computed_from_it_does_not(hs_fit):
    assert "in the data's units" in unescape(hs_fit.communalities._repr_html_())
    assert "standardised" in hs_fit.standardized().communalities._repr_html_()
    assert "caption" not in (hs_fit.standardized().loadings * 10)._repr_html_()


def test_parallel_analysis_says_that_it_counts_components():
    assert "parallel analysis of components, 3" in str(fa.parallel_analysis(HS))


def test_names_are_neither_markup_nor_terminal_controls():
    fit = fa.fit(HS.rename(columns={"x1": "<img src=x>", "x2": "\x1b[2J"}), 1)
    for result in (fit, fit.summary(), fit.loadings, fit.residuals, fit.table()):
        assert "&lt;img src=x&gt;" in result._repr_html_()
        assert "<img" not in result._repr_html_()
    assert "\x1b" not in fit.summary()


def test_long_names_do_not_split_a_table():
    fit = fa.fit(HS.add_prefix("How much do you agree with the following statement? " * 3), 3)
    summary = fit.summary()
    assert len(re.findall("F1 +F2 +F3 +communality +uniqueness", summary)) == 1
    assert all(re.search(rf"{name} .*\d", summary) for name in HS)
    assert max(map(len, summary.splitlines())) <= 100


@given(st.lists(st.text("ab ", max_size=60), unique=True, max_size=8), st.integers(16, 40))
def test_shortened_names_stay_distinct(names, most):
    short = display.shortened(names, most)
    assert len(set(short)) == len(names)
    assert all(len(name) <= most for name in short)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_no_number_is_written_as_a_program_would(value):
    for written in (display.decimals(value), display.figure(value), display.magnitude(value)):
        assert "e" not in written
        assert not re.fullmatch(r"-0\.?0*", written)


def test_small_numbers():
    assert [display.p_value(p) for p in (0, 3e-252, 0.0294)] == ["p < 0.001"] * 2 + ["p = 0.029"]
    near_a_level = (0.0496, 0.049996, 0.05, 0.0503, 0.0098, 0.051)
    assert [float(display.p_value(p)[4:]) for p in near_a_level] == list(near_a_level)
    assert display.p_cell(0.04962) == "0.0496" and display.p_cell(float("nan")) == "nan"
    assert (display.decimals(-2.8e-5), display.figure(-2.8e-5)) == ("0.000", "-0.000028")


@pytest.mark.parametrize("name", ["table", "reliability"])
def test_a_narrow_terminal_hides_no_column(hs_fit, name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    table = RESULTS[name](hs_fit)
    with pd.option_context("display.max_columns", 0):
        assert set(table.columns) <= set(str(table).split())
        assert not set(table.columns) <= set(str(table.copy()).split())
    assert table.to_string() == table.copy().to_string()
