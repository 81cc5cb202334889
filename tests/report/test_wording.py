"""A page is for a co-author: it names nothing of Python's, and has one level for its intervals."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import fa_pymc as fa
from fa_pymc.report.document import Finding, Gravity, Verdict
from tests.helpers import HS

PUBLIC = "|".join(name for name in fa.__all__ if name.islower())
COMPOUNDS = "|".join(
    name for name in {*fa.__all__, *dir(fa.Fit), "min_uniqueness"} if "_" in name.strip("_")
)
PYTHON = re.compile(
    rf"\w\(\)|\bfa(_pymc)?\.\w|\b[a-z_]+=(?![~=])|\b({COMPOUNDS})\b|\b({PUBLIC}|Priors|FactorModel)\("
    rf"|\b([Ss]ee|[Uu]se|[Cc]all) ({PUBLIC})\b|\bin Python\b"
)
SCHOOLS = fa.datasets.holzinger_swineford(covariates=True)
ANSWERS = HS.apply(lambda scores: pd.qcut(scores, 3, labels=False)).assign(school=SCHOOLS.school)
GAPS = np.random.default_rng(0).random(ANSWERS.shape) < 0.03 * (ANSWERS.columns != "school")
VERBAL, TWO = "f =~ x4 + x5 + x6", "a =~ x1 + x2 + x3; b =~ x4 + x5 + x6"
KINDS = {
    "exploratory": (HS, None, "fit -k 2 --rotation oblimin"),
    "improper": (HS, None, "fit -k 4"),
    "unidentified": (HS, "f =~ x1 + x2", "fit"),
    "on a ridge": (HS, "f =~ x1 + x2; g =~ x4 + x5 + x6 + x7; f ~~ 0*g", "fit"),
    "groups": (SCHOOLS, VERBAL, "fit --group school"),
    "waves": (HS, TWO, "fit --waves a,b"),
    "ordinal groups": (ANSWERS.mask(GAPS), VERBAL, "fit --group school"),
    "heavy tails": (HS, VERBAL, "fit --family student"),
    "paths": (HS, "x2 ~ a*x1; x3 ~ b*x2; ab := a*b", "fit"),
    "clusters": (
        HS.assign(c=HS.index % 12, w=1 + HS.index % 3),
        TWO,
        "fit --cluster c --weights w",
    ),
    "comparison": (HS, None, "compare -k 1-3 --fast"),
    "never observed together": (
        HS.assign(x1=HS.x1.where(HS.index % 2 == 0), x2=HS.x2.where(HS.index % 2 == 1)),
        None,
        "compare -k 1-2 --fast",
    ),
}  # The page of `analyze`, which is slow to make, is checked with the commands.


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_the_words_on_a_page(run, saved, tmp_path, monkeypatch, kind):
    rows, model, command = KINDS[kind]
    monkeypatch.setattr("fa_pymc.report.page._image", lambda figure: "")  # they take seconds
    command, *options = command.split() + (["--model", saved(model)] if model else [])
    code, _, err = run(command, saved(rows), *options, "--report", tmp_path / "page.html")
    assert code == 0, err
    check_words((tmp_path / "page.html").read_text("utf-8"))


def check_words(page):
    sentences = re.findall(r"<(p|dd|caption|figcaption)\b[^>]*>(.*?)</\1>", page, re.S)
    sentences = [html.unescape(text) for _, text in sentences]
    assert len(sentences) > 10
    assert [text for text in sentences if PYTHON.search(text)] == []
    assert set(re.findall(r"(\d+)% (?:\w+ )?interval", page)) <= {"95"}


@pytest.mark.parametrize(
    "text", ["See identify().", "Use compare.", "Pass cluster=.", "Raise min_uniqueness."]
)
def test_a_python_name_would_be_noticed(text):
    assert PYTHON.search(text)


def test_the_checks_take_one_line_unless_one_fails():
    well = Finding("", "", headline="All is well.", advice="Report it.")
    first, second = Finding("Engines", "they agree"), Finding("Chains", "they converged")
    lines = Verdict.of([], [first, second], well).sentences[1:]
    assert lines[1:] == ["Computation: All checks passed: they agree and they converged."]
    failed = Finding("Engines", "They differ.", Gravity.FAILED_CHECK, "A check failed.")
    lines = Verdict.of([], [failed, second], well).sentences[1:]
    assert lines[0] == "Engines: They differ."
    assert lines[-1] == "Computation: The other checks passed: they converged."
