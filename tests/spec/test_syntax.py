import json
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS, SCHOOLS, THREE

LABELLED = "f =~ x1 + a*x2 + b*x3 + c*x4\n"


def cells(text, **options):
    model = fa.FactorModel(text, **options)
    table = model.table(model.variables())
    return table.terms(table.cells), table.index.tolist(), table.offset.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "f =~ x1 + x2 + x3 # a comment =~ x9\n! another\ng =~ x4 + 1.5*x5",
        "f=~x1+x2+x3;g=~x4+1.5*x5;",
        "\ufeff\r\n  f =~ x1 +\r\n x2\r\n  + x3\r\n\r\n g = ~ x4 + 0.15e+1 * x5",
        "f =~ x1\nf =~ `x2` + NA*x3\ng =˜ 1*x4 + (+1.5)*x5",
        "model <- '\n  f =~ x1 + x2 + x3 # the parents’ view\n  g =~ x4 + 1.5*x5\n'",
        '# Tom\'s\nHS.model = "f =~ x1 + \\"x2\\" + x3 \\n g =~ x4 + 1.5*x5"; # it\'s done',
        "model <- ‘f =~ x1 + “x2” + x3\ng =~ x4 + 1.5*x5’",
        "m <- '\n# the 'first' factor\nf =~ x1 + x2 + x3\ng =~ x4 + 1.5*x5’",
        "' f =~ x1 + x2 + x3\ng =~ x4 + 1.5*x5 '",
        "'f' =~ ‘x1’ + „x2“ + x3\ng =~ x4 + 1.5*'x5'",
    ],
)
def test_ways_of_writing_one_model(text):
    assert cells(text) == cells("f =~ x1 + x2 + x3\ng =~ x4 + 1.5*x5")


def test_a_marker_can_be_freed_and_labelled():
    assert cells("f =~ NA*x1 + a*x1 + a*x2 + -1*x3")[1:] == (
        [0, 0, -1, 1, 2, 3, 4, 5, 6, 7, -1],
        [0, 0, -1, 0, 0, 0, 0, 0, 0, 0, 0],
    )


TWO = "f =~ x1 + x2 + x3\ng =~ x4 + x5 + x6\n"
METRIC = {"unit_variance": True, "group": "school", "equal": ["loadings"]}


@pytest.mark.parametrize(
    "lines, options, expected",  # g ~~ g in each group, from lavaan's parTable; NaN if free
    [
        ("g ~~ g", {"unit_variance": True}, [1]),
        ("g ~~ v*g", {"unit_variance": True}, [1]),
        ("g ~~ NA*g", {"unit_variance": True}, [np.nan]),
        ("g ~~ g", {}, [np.nan]),
        ("", METRIC, [1, np.nan]),
        ("g ~~ c(v, w)*g", METRIC, [1, 1]),
        ("g ~~ c(1, NA)*g", METRIC, [1, np.nan]),
        ("h =~ g", {}, [0]),
        ("h =~ g", {"unit_variance": True}, [0]),
        ("h =~ g", METRIC, [0, np.nan]),
        ("h =~ g; g ~~ g", {}, [np.nan]),
        ("h =~ g; k =~ g + f", {}, [np.nan]),
    ],
)
def test_a_factors_variance_is_lavaans(lines, options, expected):
    model = fa.FactorModel(TWO + lines, **options)
    table = model.table(model.variables(), tuple(range(len(expected))))
    is_own = [term == ("g", "~~", "g") for term in table.terms(table.cells)]
    assert_allclose(np.where(table.is_free, np.nan, table.offset)[is_own], expected)


@pytest.mark.parametrize("lines", ["h =~ g", "x9 =~ g"])
def test_a_factor_over_one_factor_is_that_factor(lines):
    indices = fa.fit(HS, TWO + lines).indices
    assert (indices.chi_square, indices.df) == (pytest.approx(24.3613, abs=1e-4), 8)  # lavaan's


def test_a_covariance_may_be_repeated_if_that_adds_nothing():
    assert cells(TWO + "x1 ~~ a*x4; x4 ~~ x1; x4 ~~ a*x1") == cells(TWO + "x1 ~~ a*x4")


@pytest.mark.parametrize("ordinal", ["auto", True])
def test_stated_variances_of_ordinal_items_are_ignored(ordinal, caplog, tmp_path):
    answers = HS.median() < HS
    plain = fa.fit(answers, TWO)
    assert not caplog.text
    lines = "x1 ~~ 1*x1; x2 ~~ a*x2; x4 ~~ a*x4"
    fit = fa.fit(answers, fa.FactorModel(TWO + lines, ordinal=ordinal))
    assert "variances of x1, x2 and x4 are ignored" in caplog.text
    fa.save(fit, tmp_path / "fit.nc")
    for found in (fit, fa.load(tmp_path / "fit.nc")):
        assert found.indices.df == 8
        assert_allclose(found.indices.chi_square_scaled, plain.indices.chi_square_scaled, 1e-5)


def test_variances_that_an_ordinal_model_needs_are_kept():
    rows = (HS.median() < HS).assign(x3=HS["x3"])
    text = "f =~ x1 + x2 + x3; g =~ x4; x1 ~~ 1*x1; x3 ~~ 0.9*x3; x4 ~~ 0.3*x4"
    assert_allclose(fa.fit(rows, text).uniquenesses[["x3", "x4"]], [0.9, 0.3])


@pytest.mark.parametrize("in_data, in_text", [("NFC", "NFD"), ("NFD", "NFC")])
def test_names_match_however_they_are_typed(in_data, in_text):
    names = [unicodedata.normalize(in_data, name) for name in ("größe", "été", "don't", "x4")]
    rows = SCHOOLS.rename(columns=dict(zip(HS.columns, names)))
    text = unicodedata.normalize(in_text, "é =~ größe + été + don’t") + f"; é =~ x4 + {names[1]}"
    options = {"group": "school", "equal": ["loadings"]}
    fit = fa.fit(rows, fa.FactorModel(text, partial=[f"é =~ {names[0]}"], **options))
    plain = fa.FactorModel("f =~ x1 + x2 + x3 + x4", partial=["f =~ x1"], **options)
    assert list(fit.names) == names
    assert fit.model.pattern(fit.names).all()
    assert_allclose(fit.table()["estimate"], fa.fit(SCHOOLS, plain).table()["estimate"], atol=1e-6)


def test_names_as_surveys_have_them():
    names = ["item one", "Q2.a", "don't worry", "a + b (#4)", "größe", "1e"]
    rows = HS.iloc[:, :6].set_axis(names, axis=1).assign(note="text")
    text = "my factor =~ item one + Q2.a + don't worry\ng =~ `a + b (#4)` + 1e + größe"
    fit = fa.fit(rows, text)
    assert list(fit.loadings.columns) == ["my factor", "g"]
    plain = fa.fit(HS, "f =~ x1 + x2 + x3\ng =~ x4 + x6 + x5")
    assert_allclose(fit.loadings, plain.loadings, atol=1e-7)
    numbered = fa.fit(HS.to_numpy(), "f =~ 0 + 1 + 2\ng =~ 3 + 5 + 4")
    assert_allclose(numbered.loadings, plain.loadings, atol=1e-7)


@pytest.mark.parametrize(
    "text, message",
    [
        (THREE + "speed ~ speed", "Line 4.*on itself"),
        (THREE + "x1 ~ visual", "Line 4.*already a loading"),
        (THREE + "speed ~ x1:x2", "Line 4.*interactions"),
        (THREE + "a == b", "Line 4.*no parameter has the label a and b"),
        (LABELLED + "a := b", "new name"),
        (LABELLED + "d := a\nd := b", "new name"),
        (LABELLED + "d := e\ne := d + a", "in terms of itself"),
        (LABELLED + "d := a +", "ends where"),
        (LABELLED + "a == b^2", "nonlinear"),
        (LABELLED + "d := a*b\nd == 0", "nonlinear"),
        (LABELLED + "a > 0", "inequality"),
        ("f =~ x1 + lower(0)*x2 + x3", "inequality"),
        ("level: 1\n" + THREE, "multilevel"),
        ("group: 1\n" + THREE, "group: blocks"),
        ('efa("e")*f + efa("e")*g =~ x1 + x2 + x3', "number of factors"),
        ("f =~ x1 + (1/0)*x2 + x3", "cannot read"),
        ("f <~ x1 + x2", "composites"),
        ("f =~ x1 + x2 +\n  x33", "Line 2.*'x33'.*nearest name is 'x3'"),
        ("f =~ X1 + x2 + x3", "nearest name is 'x1'"),
        ("f =~ x1 x2 + x3", r"\+ missing"),
        ("f =~ x1 + x2\n x3", "Line 2.*no operator"),
        ("f =~ x1 + x2 +", "name is missing"),
        ("f =~ x1 + x2 g =~ x3", "own line"),
        ("f =~ x1 + __import__('os').getpid()*x2", "cannot read"),
        ("f =~ x1 + 1*x2 + 2*x2", "stated twice"),
        (THREE + "x4 ~~ (1 - 0.8)*1.35*x4", "product in brackets"),
        (THREE + "phantom =~ 0", "without indicators"),
        (THREE + ".p2. == .p3.", "numbered labels"),
        ("f =~ x1 + c(1, 2)*x2 + x3", "2 entries.*1 group"),
        ("f =~ a*x1 + a*2*x2 + x3", "fixed at 2"),
        ("x1 =~ x1 + x2 + x3", "its own indicator"),
        (THREE + "visual ~~ verbel", "Line 4.*no column.*nearest name is 'verbal'"),
        (THREE + "x1 ~~ -1*x1", "negative"),
        (THREE + "speed ~~ 0*speed", "speed has a variance of 0 and no mean"),
        ("x1 ~~ x2", "no factor"),
        ("# nothing", "empty"),
        ("m <-\n'f =~ x1 + x2\ng =~ x33'", "Line 3.*'x33'"),
        ("m <- 'f =~ x1 + x2 + x3'\nfit <- cfa(m, std.lv = TRUE)", "follows the model's closing"),
        ("m <- 'f =~ x1 + x2 + x3", "never closed"),
        ('f =~ x1 + x2 + equal("f=~x9")*x3', "names no parameter"),
        ("f =~ x1 + x2 + .p2.*x3", "numbered labels"),
        ("f =~ x1 + pi*x2 + x3", "3.14159"),
        ("f =~ x1 + c(a, 1)*x2 + x3", "mixes labels and numbers"),
        (THREE + "x4 ~~ x1\nx1 ~~ 0*x4", "Line 5.*both orders"),
        (THREE + "x1 ~~ x4\nx4 ~~ a*x1", "Line 5.*both orders"),
        ("x4 =~ x1 + x2 + x3\ng =~ x4 + x5 + x6", "Line 2.*x4.*both a factor and a column"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(SCHOOLS, text)


@pytest.mark.parametrize(
    "definition, options, message",
    [
        (THREE, {"equal": ["loadings"]}, "group="),
        (THREE, {"group": "school", "equal": ["slopes"]}, "got slopes"),
        (THREE, {"group": "school", "partial": ["visual =~ x9"]}, "not a parameter"),
        (THREE + "x1 ~~ x4", {"group": "school", "partial": ["x4 ~~ x1"]}, "Write x1 ~~ x4"),
        ("f =~ a*x1 + x2 + x3\nx2 ~~ a*x2", {"ordinal": ["x2"]}, "shares a label"),
        (3, {"group": "school"}, "syntax or a loading pattern"),
        (np.full((3, 2), 0.5), {}, "pattern must"),
        (2.5, {}, "integer"),
    ],
)
def test_bad_options(definition, options, message):
    with pytest.raises(ValueError, match=message):
        fa.FactorModel(definition, **options)


@pytest.mark.parametrize("definition", [2, THREE, np.tri(4, 2)])
def test_a_model_is_a_value(definition):
    model = fa.FactorModel(definition)
    assert {model: 1}[fa.FactorModel.from_json(model.to_json())] == 1
    assert model != fa.FactorModel(1)
    with pytest.raises(AttributeError):
        model.group = "school"


@pytest.mark.parametrize(
    "text, plain",
    [
        (LABELLED + "a == b", "f =~ x1 + a*x2 + a*x3 + x4"),
        (LABELLED + "c == b\n0 == a - c", "f =~ x1 + a*x2 + a*x3 + a*x4"),
        (LABELLED + "2*a == 1\nb == a", "f =~ x1 + 0.5*x2 + 0.5*x3 + x4"),
        ('f =~ x1 + x2 + equal("f =~ x2")*x3', "f =~ x1 + a*x2 + a*x3"),
        ("f =~ x1 + start(0.8)*x2 + 0.5?x3", "f =~ x1 + x2 + x3"),
        ("f =~ x1 + ((1 - 0.5)*3)*x2 + sqrt(4)*x3", "f =~ x1 + 1.5*x2 + 2*x3"),
        ("f =~ x1 + x2 +\n + x3", "f =~ x1 + x2 + x3"),
        (LABELLED + "d := a*b", LABELLED),
        (THREE + "speed + verbal ~ visual", THREE + "speed ~ visual\nverbal ~ visual"),
    ],
)
def test_two_texts_of_one_model(text, plain):
    assert cells(text) == cells(plain)


def test_orthogonal_fixes_only_the_covariances_that_are_not_stated():
    terms, index, offset = cells(THREE + "visual ~~ speed", orthogonal=True)
    fixed = {term: value for term, i, value in zip(terms, index, offset) if i < 0 and "~~" in term}
    assert fixed == {("visual", "~~", "verbal"): 0, ("verbal", "~~", "speed"): 0}


def test_orthogonal_is_part_of_the_model(tmp_path):
    model = fa.FactorModel(THREE, orthogonal=True)
    assert model != fa.FactorModel(THREE)
    assert "orthogonal=True" in repr(model)
    fa.save(fa.fit(HS, model), tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    assert loaded.model == model
    assert_allclose(loaded.factor_correlation, np.eye(3), atol=1e-12)


def test_a_text_of_format_2_keeps_its_meaning():
    saved = {"definition": "f =~ x1 + a*x2 + a*x3\nf ~~ f\nx1 ~ 0*1", "unit_variance": True}
    model = fa.FactorModel.from_json(json.dumps(saved))
    table = model.table(model.variables())
    then = cells("f =~ x1 + a*x2 + a*x3\nf ~~ NA*f\nx1 ~ 0*1", unit_variance=True)
    assert (table.terms(table.cells), table.index.tolist(), table.offset.tolist()) == then
    assert fa.FactorModel.from_json(model.to_json()) == model
