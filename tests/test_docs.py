"""The code in the README, the manual and the examples runs, without warnings."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import fa_pymc as fa

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
    for page in PAGES
} | {script.name: script.read_text("utf-8") for script in sorted(ROOT.glob("examples/*.py"))}


@pytest.mark.docs
@pytest.mark.parametrize("name", [name for name, code in PROGRAMS.items() if code])
def test_it_runs(name, tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAMS[name], "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in fa.__all__:
        assert getattr(fa, name).__doc__
        assert f"::: fa_pymc.{name}\n" in reference
