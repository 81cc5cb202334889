import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.report.fits import fit_document
from tests.helpers import HS

TEXTS = ["=1+1", "+a", "-b", "@c", "007", "1e3", "TRUE", "#REF!", "視覚"]


def csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream, quoting=csv.QUOTE_NONNUMERIC))


def test_an_oblique_export_gives_the_correlations_back(run, saved, tmp_path, hs_fit):
    for name in ("out.xlsx", "out.csv"):
        run("fit", saved(HS), "-k", 3, "--rotation", "oblimin", "--export", tmp_path / name)
    book = pd.read_excel(tmp_path / "out.xlsx", sheet_name=None, index_col=0)
    assert list(book)[:5] == ["loadings", "errors", "factor correlations", "fit", "reliability"]
    files = [pd.read_csv(path, index_col=0) for path in sorted(tmp_path.glob("out*.csv"))]
    for table, phi in [(book["loadings"], book["factor correlations"]), files]:
        loadings = table[phi.columns].to_numpy()
        implied = loadings @ phi.to_numpy() @ loadings.T + np.diag(table["uniqueness"])
        assert_allclose(implied, hs_fit.standardized().covariance, atol=1e-6)
    errors = fa.fit(HS, 3, rotation="oblimin").standard_errors().standardized()
    assert_allclose(book["errors"][["F1", "F2", "F3"]], errors.loadings, atol=1e-5)
    assert "Standardised" in book["about"].loc["loadings", "holds"]
    assert "identified" in book["about"].loc["Identification", "holds"]


def test_scores_and_determinacy_are_lavaans(facts, saved, three, tmp_path):
    ids = [f"{number:04d}" for number in range(len(HS))]
    rows = saved(HS.assign(id=ids))
    found = facts("fit", rows, "--model", three, "--scores", tmp_path / "scores.csv")
    header, *body = csv_rows(tmp_path / "scores.csv")
    assert header == ["id", "visual", "verbal", "speed"]
    assert [row[0] for row in body] == ids
    # lavPredict of cfa(std.lv = TRUE), and the determinacy from its matrix of weights
    assert_allclose(body[0][1:], [-0.908911, -0.138977, 0.099289], atol=1e-4)
    assert_allclose(list(found["determinacy"].values()), [0.849426, 0.942186, 0.848658], atol=1e-4)


def test_scores_stay_beside_their_ids_past_rows_that_are_left_out(run, saved, three, tmp_path):
    rows = fa.datasets.holzinger_swineford(covariates=True)[[*HS, "school"]]
    rows.loc[3, list(HS)] = rows.loc[5, "school"] = np.nan
    rows.index = [f"R_{number}" for number in rows.index]
    path, scores = saved(rows.assign(person=rows.index)), tmp_path / "scores.csv"
    options = "--group", "school", "--id", "person", "--scores", scores
    with pytest.warns(UserWarning, match="no value of school"):
        code, out, err = run("fit", path, "--model", three, *options)
    assert code == 0, err
    assert "1 observation with no group left out" in out
    whole = rows.dropna()
    expected = fa.fit(whole, fa.FactorModel(three.read_text(), group="school")).factor_scores(whole)
    assert_allclose(pd.read_csv(scores, index_col="person").loc[whole.index], expected, atol=1e-5)


def test_without_ids_a_row_keeps_its_number(run, saved, tmp_path):
    rows = HS.assign(note="text")
    rows.loc[1, list(HS)] = np.nan
    run("fit", saved(rows), "-k", 1, "--scores", tmp_path / "scores.csv")
    assert [row[0] for row in csv_rows(tmp_path / "scores.csv")[:4]] == ["row", 1, 3, 4]


@pytest.mark.parametrize("option", ["--export", "--scores"])
def test_names_and_ids_stay_text(run, saved, tmp_path, option):
    rows = HS.set_axis(TEXTS, axis=1).assign(id=[*TEXTS, *(f"R{i}" for i in range(292))])
    for name in ("out.xlsx", "out.csv"):
        command = "fit", saved(rows), "-k", 2, "--header-row", 1, "--id", "id"
        assert run(*command, option, tmp_path / name)[0] == 0
    book = openpyxl.load_workbook(tmp_path / "out.xlsx")
    labels = [(cell.value, cell.data_type) for cell in book.worksheets[0]["A"][1:10]]
    assert labels == [(text, "s") for text in TEXTS]
    assert {cell.data_type for sheet in book for row in sheet for cell in row} <= {"s", "n"}
    guarded = [f"'{text}" for text in TEXTS[:4]] + TEXTS[4:]
    assert [row[0] for row in csv_rows(tmp_path / "out.csv")[1:10]] == guarded


def test_scores_of_values_that_are_declared_real(facts, saved, tmp_path):
    rows = saved(HS.assign(x1=HS.x1.mask(HS.index < 5, -99)))
    facts("fit", rows, "-k", 2, "--real", -99, "--scores", tmp_path / "scores.csv")
    assert len(csv_rows(tmp_path / "scores.csv")) == 1 + len(HS)


def test_a_page_is_not_written_under_another_formats_name(run, saved, tmp_path):
    code, _, err = run("fit", saved(HS), "-k", 2, "--report", tmp_path / "paper.pdf")
    assert code == 2 and "paper.html" in err


def edit(path):
    """Change one number, as a script would, and leave the file's style alone."""
    if path.suffix == ".csv":
        path.write_bytes(path.read_bytes().replace(b"0.", b"1.", 1))
    else:
        book = openpyxl.load_workbook(path)
        book.worksheets[0]["B2"] = 0.5
        book.save(path)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("option, other", [("--export", "--scores"), ("--scores", "--export")])
def test_only_unedited_output_is_replaced(run, saved, tmp_path, option, other, suffix):
    def fit(factor, option):
        return run("fit", saved(HS), "--model", saved(f"{factor} =~ x1 + x2 + x3"), option, path)

    path = tmp_path / f"out{suffix}"
    assert fit("old", option)[0] == fit("new", option)[0] == 0
    assert "new" in (pd.read_csv if suffix == ".csv" else pd.read_excel)(path)
    assert "--overwrite" in fit("new", other)[2]
    edit(path)
    edited = path.read_bytes()
    assert "--overwrite" in fit("new", option)[2]
    assert path.read_bytes() == edited


def test_a_file_that_appears_during_the_work_is_kept(run, saved, tmp_path, monkeypatch):
    def slow_document(study):
        path.write_text("mine")
        return fit_document(study)

    path = tmp_path / "out.csv"
    monkeypatch.setattr("fa_pymc.cli.commands.fit_document", slow_document)
    code, out, err = run("fit", saved(HS), "-k", 1, "--export", path)
    assert (code, path.read_text()) == (2, "mine")
    assert "Verdict" in out and "--overwrite" in err


def test_groups_and_ids_are_as_written(run, saved, tmp_path):
    ids = ["NA", "1.10", "1.1", *(f"{number:03d}" for number in range(len(HS) - 3))]
    rows = saved(HS.assign(id=ids, g=["1.10", "1.20"] * 150 + ["1.10"], w=["1", "1.0"] * 150 + [2]))
    options = "--group", "g", "--weights", "w", "--scores", tmp_path / "scores.csv"
    code, out, err = run("fit", rows, "--model", saved("f =~ x1 + x2 + x3"), *options)
    assert code == 0, err
    assert "1.10 (151) and 1.20 (150)" in out
    assert [row[0] for row in csv_rows(tmp_path / "scores.csv")[1:]] == ids
