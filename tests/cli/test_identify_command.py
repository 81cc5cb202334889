import json

import pytest
from typer.testing import CliRunner

from fa_pymc.cli.commands import app

PAIRS = "f =~ a + b\ng =~ c + d\n"


@pytest.fixture
def identify(tmp_path):
    def call(text, *options):
        (path := tmp_path / "model.txt").write_text(text or "")
        arguments = ["identify", *(["--model", str(path)] if text else []), *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return call


def test_a_design_is_judged_in_its_own_terms(identify):
    assert "these covariances are not zero: f ~~ g" in identify(PAIRS)
    assert "Not identified: f =~ b, g =~ d" in identify(PAIRS + "f ~~ 0*g")


@pytest.mark.parametrize(
    "text, options, status, df",
    [
        (PAIRS, [], "global", 1),
        (PAIRS, ["--form", "a, b", "--form", "c,d"], "unidentified", -3),
        (PAIRS, ["--group", "school", "--groups", "3", "--equal", "loadings"], "global", 7),
        (None, ["-k", "3", "--variables", "6"], "ambiguous", 0),
    ],
)
def test_json(identify, text, options, status, df):
    facts = json.loads(identify(text, *options, "--json"))
    assert (facts["status"], facts["degrees_of_freedom"]) == (status, df)


@pytest.mark.parametrize(
    "text, options, message",
    [
        (None, ["-k", "3"], "go together"),
        (PAIRS, ["--groups", "3"], "needs --group"),
        (PAIRS, ["--weights", "w"], "reads none"),
        (PAIRS, ["--form", "a,z"], "'z', which is none of the model's variables"),
    ],
)
def test_bad_options(identify, text, options, message):
    with pytest.raises(ValueError, match=message):
        identify(text, *options)
