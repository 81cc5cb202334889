import json
import sys
import warnings

import pytest

import fa_pymc as fa
from fa_pymc import cli


@pytest.fixture
def run(monkeypatch, capsys):
    # main() sets these for the whole process.
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fa-pymc", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def facts(run):
    """What a command that succeeds prints with --json."""

    def call(*arguments):
        code, out, err = run(*arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    return call


@pytest.fixture
def saved(tmp_path):
    """The path of a table, or of a model's text."""

    def save(content, name=None):
        if isinstance(content, str):
            (path := tmp_path / (name or "model.txt")).write_text(content, "utf-8")
        else:
            content.to_csv(path := tmp_path / (name or "rows.csv"), index=False)
        return path

    return save


@pytest.fixture
def schools(saved):
    return saved(fa.datasets.holzinger_swineford(covariates=True), "schools.csv")


@pytest.fixture
def three(saved):
    text = "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6\nspeed =~ x7 + x8 + x9"
    return saved(text, "three.txt")
