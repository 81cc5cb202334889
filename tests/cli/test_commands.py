import csv
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import sync_playwright

import fa_pymc as fa
from fa_pymc.cli.outputs import Outputs
from fa_pymc.workflow import verification
from tests.helpers import BFI, HS
from tests.report.test_wording import check_words

COMMAND = str(Path(sys.executable).with_name("fa-pymc"))
NAMES = ["<b>", "[red]", "$x$", "=1+1", "<script>alert(1)</script>", ":smile:", r"$\oops$"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "scores.csv"
    HS.rename(columns=dict(zip(HS, NAMES))).assign(school="Pasteur").to_csv(path)
    return path


@pytest.fixture(scope="module")
def analysis(table):
    outputs = ["--report", table.with_suffix(".html"), "--save", table.with_suffix(".nc")]
    command = [COMMAND, "analyze", table, "-k", "3", *outputs]
    as_users_have_it = os.environ | {"PYTENSOR_FLAGS": ""}
    return subprocess.run(command, capture_output=True, text=True, env=as_users_have_it)


def test_analyze_reports_everything_and_nothing_else(analysis, table):
    assert analysis.returncode == 0, analysis.stderr
    for expected in [
        *NAMES,
        "All checks passed: two optimisers reach the same solution",
        "-3706.5405",
        "301 observations",
        "school (text)",
        "R-hat",
    ]:
        assert expected in analysis.stdout
    assert "Sampling" in analysis.stderr
    assert "warning" not in analysis.stderr.lower()
    assert fa.diagnose(fa.load(table.with_suffix(".nc"))).ok


def test_the_verdict_comes_in_order_and_the_rest_reads_plainly(analysis):
    headline, *lines = analysis.stdout.split("\n\n")[1].splitlines()[1:]
    assert headline == "The model fits well, and it is identified."
    topics = "Analysed Fit Identification Next Computation"
    assert [line.split(":")[0] for line in lines] == topics.split()
    assert not re.search(r"\de-\d|p = 0(\.0+)?\b(?!\.)|score is zero|spread_to", analysis.stdout)
    assert re.search(r"fa-pymc analyze \S+ -k 3 .*\n\nSeed 0; fa-pymc .* pymc ", analysis.stdout)


def test_the_words_on_the_posteriors_page(analysis, table):
    check_words(table.with_suffix(".html").read_text("utf-8"))


def test_the_raw_loadings_shown_come_from_chains_that_wander(analysis):
    """Loadings that were turned at random after the run would be nearly independent draws."""

    def row(name):
        draws, _, spread, _, ess = re.search(rf"^{name}  (.*)", analysis.stdout, re.M)[1].split()
        return float(spread), int(ess) / int(draws)

    raw_spread, raw_efficiency = row("raw loadings")
    assert raw_spread > 5 * row("aligned loadings")[0]
    assert raw_efficiency < 0.1 < row("Σ, in the short run")[1]


@pytest.mark.browser
def test_the_page_in_a_browser(analysis, table):
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(table.with_suffix(".html").as_uri())
        assert page.locator("h2").first.inner_text() == "Verdict"
        assert page.locator("tbody th").all_inner_texts()[: len(NAMES)] == NAMES
        assert page.locator("b, script").count() == 0
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
        )
        assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_a_failed_cross_check_exits_1(run, saved, monkeypatch):
    monkeypatch.setattr(verification, "GRADIENT_TOLERANCE", 0)
    code, out, _ = run("analyze", saved(HS.iloc[:, 2:6]), "-k", 1, "--json", "--draws", 200)
    facts = json.loads(out)
    assert (code, facts["ok"]) == (1, False)
    assert facts["verdict"][0].startswith("A check of the computation failed")
    assert facts["verdict"][1].startswith("Gradients: CROSS-CHECK FAILED")
    assert facts["verdict"][2].startswith("Analysed")


@pytest.mark.parametrize("k, columns", [(0, "x8,x9"), (1, "x9")])
def test_the_smallest_models_are_reported(run, table, tmp_path, k, columns):
    options = (
        "--columns",
        columns,
        "--draws",
        200,
        "--chains",
        1,
        "--report",
        tmp_path / "page.html",
    )
    code, out, _ = run("analyze", table, "-k", k, *options)
    assert code == 0
    assert ("The model is not identified" in out) == (k == 1)


def test_fit_as_json_and_exports(run, table, tmp_path, hs_fit):
    for name in ("out.csv", "out.xlsx"):
        code, out, _ = run("fit", table, "--factors", 3, "--json", "--export", tmp_path / name)
    facts = json.loads(out)
    assert code == 0
    assert_allclose(list(facts["uniquenesses"].values()), hs_fit.uniquenesses)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as stream:
        assert [row[0] for row in csv.reader(stream)][1:5] == ["<b>", "[red]", "$x$", "'=1+1"]
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A5"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_a_matrix_and_a_comparison(run, tmp_path):
    HS.corr().to_csv(path := tmp_path / "r.csv")
    assert "--n-obs" in run("fit", path, "-k", 3)[2]
    assert (
        "Recommended: 3 factors" in run("compare", path, "-k", "1-3,4", "--n-obs", 301, "--fast")[1]
    )


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["fit", "absent.csv", "-k", 1], "no file"),
        (["fit", "FILE", "-k", 12], "at most"),
        (["analyze", "FILE", "-k", 1, "--rotation", "spin"], "rotation"),
        (["analyze", "FILE", "-k", 1, "--report", "absent/page.html"], "folder that exists"),
        (["fit", "FILE", "-k", 1, "--export", "FILE"], "overwrite"),
        (["compare", "FILE", "-k", "many"], "--factors"),
        (["fit", "FILE"], "-k 3, or --model"),
        (["fit", "FILE", "--model", "absent.txt"], "no file absent.txt"),
        (["fit", "FILE", "-k", 1, "--group", "school"], "--group needs --model"),
        (["fit", "FILE", "-k", 1, "--equal", "loadings"], "--group"),
        (["analyze", "FILE", "-k", 1, "--weights", "x9"], "fa-pymc fit"),
    ],
)
def test_bad_input_is_one_line(run, table, arguments, message):
    code, out, err = run(*(table if argument == "FILE" else argument for argument in arguments))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_warning_is_printed_once(saved, three):
    rows = saved(HS.assign(school=["a", "b"] * 150 + [None]))
    command = [COMMAND, "fit", rows, "--model", three, "--group", "school"]
    assert subprocess.run(command, capture_output=True, text=True).stderr.count("Warning") == 1


def test_fit_loads_neither_pymc_nor_arviz(table):
    script = (
        "import atexit, sys; from fa_pymc.cli import main;"
        "heavy = {'pymc', 'pytensor', 'arviz', 'matplotlib'};"
        "atexit.register(lambda: print(heavy & set(sys.modules)));"
        "main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "fit", table, "-k", "3"], capture_output=True, text=True
    )
    assert done.stdout.endswith("set()\n")
    assert done.returncode == 0


def test_ctrl_c_leaves_no_traceback_and_no_file(tmp_path):
    command = [COMMAND, "demo", "--report", tmp_path / "page.html"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Fitting the model" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("disguise", [SystemError, ValueError])  # as Numba and pandas make of it
def test_ctrl_c_that_a_library_turns_into_another_error(run, table, monkeypatch, disguise):
    def interrupted(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise disguise("returned a result with an exception set") from None

    monkeypatch.setattr("fa_pymc.cli.commands.fit_document", interrupted)
    assert run("fit", table, "-k", 1) == (130, "", "")


def test_output_is_utf8_under_a_windows_code_page(run, saved, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert run("fit", saved(HS.rename(columns={"x1": "âge", "x2": "視"})), "-k", 3)[0] == 0
    printed = stream.detach().getvalue().decode("utf-8")
    assert "âge" in printed and "視" in printed


def test_a_raw_survey_export(run, tmp_path):
    n = len(BFI)
    export = pd.DataFrame(
        {
            "StartDate": "2020-01-01 10:00:00",
            "Duration (in seconds)": np.arange(n) ** 2 % 900 + 60,
            "Finished": True,
            "ResponseId": [f"R_{i:x}q" for i in range(n)],
            "RecipientEmail": np.nan,
            "caseid": np.arange(n) * 3 + 61617,
            **fa.datasets.bfi(covariates=True).fillna(-99).astype(int),
        }
    )
    wording = [[f"How well does\n{name}, fit you?" for name in export]]
    wording.append([f'{{"ImportId":"QID{j}"}}' for j in range(export.shape[1])])
    path = tmp_path / "export.csv"
    pd.concat([pd.DataFrame(wording, columns=export.columns), export]).to_csv(path, index=False)

    code, _, err = run("analyze", path, "-k", 5)
    assert code == 2
    assert "Duration (in seconds), Finished, caseid, gender, education and age." in err
    remedy = (
        re.search(r"--columns \S+", err)[0].split() + re.search(r"--missing \S+", err)[0].split()
    )
    assert remedy == ["--columns", "A1:O5", "--missing", "-99"]
    assert "Skipped 2 rows of question wording" in run("fit", path, "-k", 5, *remedy)[1]

    code, out, _ = run("fit", path, "-k", 5, *remedy, "--json")
    facts = json.loads(out)
    assert (code, facts["n_obs"], facts["n_missing_cells"]) == (0, 2800, 508)
    # lavaan's efa(psych::bfi[, 1:25], nfactors = 5, missing = "ml")
    assert_allclose(facts["log_likelihood"], -112815.3001, rtol=0, atol=1e-3)
    assert_allclose(facts["indices"]["chi_square"], 1748.1062, rtol=0, atol=1e-3)
    assert round(facts["indices"]["rmsea"], 3) == 0.055
    loadings = pd.DataFrame(facts["standardized_loadings"]).T
    assert (loadings**2).groupby(lambda item: item[0]).sum().idxmax(axis=1).nunique() == 5

    two_scales = "-k", 2, "--columns", "A1:C5", *remedy[2:]
    code, out, _ = run("analyze", path, *two_scales, "--json", "--draws", 200, "--chains", 2)
    facts = json.loads(out)
    assert (code, facts["n_obs"]) == (0, 2800)
    drawn = pd.DataFrame(facts["posterior"]["standardized"]["mean"])
    assert_allclose(drawn[:2], pd.DataFrame(facts["standardized_loadings"]), atol=0.03)


@pytest.mark.parametrize("option", ["--report", "--export", "--scores", "--save"])
def test_outputs_are_checked_before_the_file_is_read(run, tmp_path, option):
    (taken := tmp_path / "taken.csv").write_text("mine")
    code, _, err = run("analyze", tmp_path / "absent.csv", "-k", 1, option, taken)
    assert (code, taken.read_text()) == (2, "mine")
    assert "--overwrite" in err


@pytest.mark.parametrize(
    "option, name",
    [("--export", "a.csv"), ("--export", "a.xlsx"), ("--scores", "a.csv"), ("--save", "a.nc")],
)
def test_only_our_own_files_are_replaced_unasked(run, table, tmp_path, option, name):
    (path := tmp_path / name).write_text("a,b\n1,2\n")
    command = "fit", table, "-k", 1, option, path
    code, out, err = run(*command)
    assert (code, out, path.read_text()) == (2, "", "a,b\n1,2\n")
    assert "--overwrite" in err
    assert run(*command, "--overwrite")[0] == 0
    assert run(*command)[0] == 0
    path.chmod(0o444)
    assert "read-only" in run(*command, "--overwrite")[2]


def test_an_export_with_a_sheet_added_is_no_longer_ours(run, table, tmp_path):
    command = "fit", table, "-k", 1, "--export", tmp_path / "book.xlsx"
    run(*command)
    with pd.ExcelWriter(tmp_path / "book.xlsx", mode="a") as writer:
        HS.to_excel(writer, sheet_name="data")
    assert "--overwrite" in run(*command)[2]


def test_a_page_is_known_as_ours(analysis, table):
    Outputs(report=table.with_suffix(".html")).check([])
    edited = table.with_name("edited.html")
    edited.write_bytes(table.with_suffix(".html").read_bytes().replace(b"Verdict", b"My verdict"))
    with pytest.raises(ValueError, match="--overwrite"):
        Outputs(report=edited).check([])


def test_a_failed_write_loses_neither_the_results_nor_the_old_file(table, tmp_path, hs_fit):
    fa.save(hs_fit, path := tmp_path / "fit.nc")
    old = path.read_bytes()
    script = (
        "from resource import RLIMIT_FSIZE, setrlimit; from fa_pymc.cli import main;"
        "setrlimit(RLIMIT_FSIZE, (4096, 4096)); main()"
    )
    command = [sys.executable, "-B", "-c", script, "fit", table, "-k", "3", "--save", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "fit.nc was not written" in done.stderr
    assert "-3706.5405" in done.stdout
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_ctrl_c_ends_a_call_that_does_not_return_to_python():
    program = (
        "import hashlib; from fa_pymc.cli.outputs import announcing\n"
        "from fa_pymc import progress; progress.SILENT_SECONDS = 0.5\n"
        "with announcing() as announce:\n"
        "    announce('Begun'); hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            assert process.stderr.readline() == b"Begun\n"
            assert process.stderr.readline().startswith(b"Begun (")  # so it is within the call
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
