"""The code in the README, the manual and the examples runs, without warnings."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import fa_pymc as fa

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STUDY = ROOT / "docs" / "study.md"
PROGRAMS = {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
    for page in PAGES
} | {script.name: script.read_text("utf-8") for script in sorted(ROOT.glob("examples/*.py"))}


def run(command, folder):
    as_a_user = os.environ | {"PYTENSOR_FLAGS": ""}  # the tests' flags leave graphs uncompiled
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=as_a_user)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return done.stdout


@pytest.mark.docs
@pytest.mark.parametrize(
    "name", [name for name in PROGRAMS if PROGRAMS[name] and name != STUDY.name]
)
def test_it_runs(name, tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAMS[name], "utf-8")
    run([sys.executable, script], tmp_path)


@pytest.mark.docs
def test_the_study_ends_in_its_report(tmp_path):
    """Its command reads the files that its Python wrote."""
    (command,) = re.findall(r"^```sh\n(.*?)^```", STUDY.read_text("utf-8"), re.M | re.S)
    name, *arguments = shlex.split(command.replace("\\\n", " "))
    run([sys.executable, "-c", PROGRAMS[STUDY.name]], tmp_path)
    printed = run([Path(sys.executable).with_name(name), *arguments], tmp_path)
    assert "The configural model does not fit" in printed
    assert "Path diagram for group women" in (tmp_path / "study.html").read_text("utf-8")


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in fa.__all__:
        assert getattr(fa, name).__doc__
        assert f"::: fa_pymc.{name}\n" in reference
