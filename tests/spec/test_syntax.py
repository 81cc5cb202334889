import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS, SCHOOLS, THREE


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
    ],
)
def test_ways_of_writing_one_model(text):
    assert cells(text) == cells("f =~ x1 + x2 + x3\ng =~ x4 + 1.5*x5")


def test_a_marker_can_be_freed_and_labelled():
    assert cells("f =~ NA*x1 + a*x1 + a*x2 + -1*x3")[1:] == (
        [0, 0, -1, 1, 2, 3, 4, 5, 6, 7, -1],
        [0, 0, -1, 0, 0, 0, 0, 0, 0, 0, 0],
    )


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
        (THREE + "speed ~ visual", "Line 4.*regression.*FactorNormal"),
        (THREE + "d := 1", "Line 4.*:= is not supported.*FactorNormal"),
        (THREE + "a == b", "one label"),
        ("f <~ x1 + x2", "<~ is not supported"),
        ("f =~ x1 + x2 +\n  x33", "Line 2.*'x33'.*nearest name is 'x3'"),
        ("f =~ X1 + x2 + x3", "nearest name is 'x1'"),
        ("f =~ x1 x2 + x3", r"\+ missing"),
        ("f =~ x1 + x2\n x3", "Line 2.*no operator"),
        ("f =~ x1 + x2 +", "name is missing"),
        ("f =~ x1 + x2 g =~ x3", "own line"),
        ("f =~ x1 + __import__('os').getpid()*x2", "cannot read"),
        ("f =~ x1 + 1*x2 + 2*x2", "stated twice"),
        ("f =~ x1 + c(1, 2)*x2 + x3", "2 entries.*1 group"),
        ("f =~ a*x1 + a*2*x2 + x3", "fixed at 2"),
        ("x1 =~ x1 + x2 + x3", "its own indicator"),
        (THREE + "visual ~~ verbel", "Line 4.*no factor.*verbal"),
        (THREE + "x1 ~~ -1*x1", "negative"),
        (THREE + "speed ~~ 0*speed", "leaves nothing of speed"),
        ("x1 ~~ x2", "no factor"),
        ("# nothing", "empty"),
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
        (THREE, {"group": "school", "partial": ["visual =~ x9"]}, "no parameter"),
        (3, {"group": "school"}, "text or a pattern"),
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
