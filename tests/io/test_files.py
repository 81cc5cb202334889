import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.io import files, formats
from fa_pymc.io.layout import ReadOptions
from tests.helpers import HS

CLEAN = (HS.iloc[:40, :4] - 3).round(3).rename(columns={"x1": "âge ü"})
CLEAN.iloc[2, 1] = np.nan
TEXT = CLEAN.to_csv(index=False)


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, saved_as="utf-8", **options):
        (tmp_path / "data.csv").write_bytes(text.encode(saved_as))
        return fa.read_table(tmp_path / "data.csv", **options)

    return write_and_read


FORMS = {
    "clean": TEXT,
    "decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "bom and crlf": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "padded": TEXT.replace(",", " ,  "),
    "empty rows": TEXT.replace("\n", "\n\n,,,\n", 5),
    "title": "Scores, wave 2, 2020\n\n" + TEXT,
    "title in a cell": "Scores,,,\n" + TEXT,
    "excel hint": "sep=;\n" + CLEAN.to_csv(index=False, sep=";"),
    "trailing delimiter": TEXT.replace("\n", ",\n"),
    "pandas index": CLEAN.to_csv(),
    "shuffled index": CLEAN.set_axis(np.arange(40)[::-1] * 3).to_csv(),
    "single spaces": CLEAN.to_csv(index=False, sep=" "),
    "stacked index": CLEAN.set_axis(np.arange(40) % 20).to_csv(),
    "r table": CLEAN.to_csv(sep=" ", na_rep="NA", index_label=False),
    "text and id": CLEAN.assign(school="Pasteur", id=np.arange(40) * 2 + 7).to_csv(index=False),
    "minus sign": TEXT.replace("-", "−"),
    **{word: CLEAN.to_csv(index=False, na_rep=word) for word in ("NA", " n/a ", ".", "#N/A", "?")},
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(read, form):
    pd.testing.assert_frame_equal(read(FORMS[form]), CLEAN)


def test_excel_and_parquet(tmp_path):
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame([["About these data"]]).to_excel(
            book, sheet_name="notes", header=False, index=False
        )
        CLEAN.to_excel(book, sheet_name="scores", startrow=2, na_rep="NA")
    CLEAN.assign(name="a").set_axis(np.arange(40) ** 2).to_parquet(tmp_path / "data.parquet")
    for name in ("data.xlsx", "data.parquet"):
        pd.testing.assert_frame_equal(fa.read_table(tmp_path / name), CLEAN)


def test_two_sheets_of_numbers_need_a_choice(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "data.xlsx") as book:
        (CLEAN * 2).to_excel(book, sheet_name="a")
        CLEAN.to_excel(book, sheet_name="b")
    with pytest.raises(ValueError, match="--sheet"):
        fa.read_table(path)
    pd.testing.assert_frame_equal(fa.read_table(path, sheet="b"), CLEAN)


def test_left_out_columns_are_listed(read, caplog):
    assert read(FORMS["text and id"]).attrs["left_out"] == {"school": "text", "id": "row numbers"}
    assert "school (text) and id (row numbers)" in caplog.text


def test_a_run_of_years_is_a_variable(read):
    assert "year" in read(CLEAN.assign(year=range(1947, 1987)).to_csv(index=False))


def test_options(read):
    assert list(read(TEXT, columns=["x4", "x2"])) == ["x4", "x2"]
    assert list(read(TEXT, exclude="x2,x3")) == ["âge ü", "x4"]
    pd.testing.assert_frame_equal(read(TEXT, "cp1252", encoding="cp1252"), CLEAN)
    pd.testing.assert_frame_equal(read(CLEAN.fillna(-99).to_csv(index=False), missing=[-99]), CLEAN)
    assert_allclose(read(CLEAN.to_csv(index=False, header=False), header_row=0), CLEAN)
    assert_allclose(read('a,b\n"1,234.5",2\n"12,000",3\n'), [[1234.5, 2], [12000, 3]])


@pytest.mark.parametrize(
    "text, options, message",
    [
        (TEXT + "1,2,oops,4\n", {}, r"Column x3, row 41 \(line 42.*'oops'"),
        (TEXT + "1,2,12%,4\n", {}, "Column x3, row 41"),
        ("a,b\n1,10%\n2,20%\n", {}, "Column b, row 1"),
        (TEXT + "1,2,3,4,5\n", {}, "line 42"),
        (TEXT + "1,2,3,4,5,6,7\n", {}, "line 42"),
        (CLEAN.assign(who="a").to_csv(index=False) + "1,2,3,4,Total\n", {}, "summary"),
        (TEXT, {"saved_as": "cp1252"}, "--encoding"),
        (TEXT, {"encoding": "klingon"}, "encoding"),
        (TEXT, {"columns": ["x9"]}, "no column x9"),
        (TEXT.replace("x3", "x2"), {}, "Duplicate column names: x2"),
        (CLEAN.to_csv(index=False, header=False), {}, "--header-row"),
        ("a;b\n1.234;2\n5.678;3\n", {}, "--decimal"),
        ('a,b\n"1,234",2\n"5,678",3\n', {}, "--decimal"),
        ("x\n1,5\n2,5\n", {}, "decimal marks"),
        ("", {}, "empty"),
        (
            CLEAN.set_axis(list("abcd"), axis=1).to_string(index=False, na_rep=""),
            {},
            "line 4 has too few",
        ),
        (TEXT, {"n_obs": 40}, "must be a matrix"),
    ],
)
def test_errors_name_the_cause(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


CORRELATION = HS.iloc[:, :5].corr().round(4)
LOWER = "\n".join(" ".join(map(str, row[: i + 1])) for i, row in enumerate(CORRELATION.to_numpy()))


@pytest.mark.parametrize(
    "text, names",
    [
        (CORRELATION.to_csv(), "x"),
        (CORRELATION.to_csv(index=False, sep=";", decimal=","), "x"),
        (CORRELATION.reset_index(drop=True).to_csv(), "x"),
        (CORRELATION.iloc[::-1].to_csv(), "x"),
        (CORRELATION.to_csv(header=False), "x"),
        ("Table 1\n" + CORRELATION.where(np.tri(5, dtype=bool)).to_csv(), "x"),
        (CORRELATION.where(np.tri(5, dtype=bool).T).to_csv(), "x"),
        ("x1,x2,x3,x4,x5\n" + LOWER.replace(" ", ","), "x"),
        (LOWER, "V"),
        (CORRELATION.set_axis(range(1, 6), axis=1).where(np.tri(5, dtype=bool)).to_csv(), "x"),
    ],
)
def test_matrices(read, text, names):
    moments = read(text, n_obs=301)
    assert moments.names == tuple(f"{names}{j}" for j in range(1, 6))
    assert_allclose(moments.covariance, CORRELATION)


def in_lines(numbers, per_line, form="{:.6f}", gap=" "):
    texts = [form.format(number).replace("E", "D") for number in numbers]
    return "".join(gap.join(texts[i : i + per_line]) + "\n" for i in range(0, len(texts), per_line))


@pytest.mark.parametrize("p", [3, 6, 8])  # six to a line, the 36 numbers of p = 8 make a square
@pytest.mark.parametrize(
    "given", ["R", "S", "mean S", "sd R", "mean sd R", "R mean sd", "mean full"]
)
@pytest.mark.parametrize("style", [(6, "{:13.6E}", ""), (5, "{:.6f}", " "), (1, "{:.6f}", " ")])
def test_matrices_as_lisrel_and_mplus_have_them(read, p, given, style):
    rows = HS.iloc[:, :p] * (-1) ** np.arange(p)
    S, R, lower = rows.cov().to_numpy(), rows.corr().to_numpy(), np.tril_indices(p)
    parts = {"mean": rows.mean(), "sd": rows.std(), "S": S[lower], "R": R[lower], "full": S.flat}
    text = "".join(in_lines(parts[part], *style) for part in given.split())
    moments = read(("(6D13.6)\n" if "D" in text else "") + text, n_obs=301)
    assert_allclose(moments.covariance, R if given == "R" else S, atol=1e-5)
    assert moments.has_mean == ("mean" in given)
    if moments.has_mean:
        assert_allclose(moments.mean, rows.mean(), atol=1e-5)


def test_named_means_and_standard_deviations(read, caplog):
    rows = HS.iloc[:, :5]
    table = pd.concat([CORRELATION, pd.DataFrame({"SD": rows.std(), "M": rows.mean()}).T])
    above = " ".join(rows) + "\n" + in_lines([*rows.mean(), *rows.std()], 5) + LOWER
    for text in (table.to_csv(), above):
        moments = read(text, n_obs=301, columns="x4,x2")
        assert_allclose(moments.covariance, rows[["x4", "x2"]].cov(), atol=1e-4)
        assert_allclose(moments.mean, rows[["x4", "x2"]].mean(), atol=1e-5)
    assert "as the standard deviations" in caplog.text


def test_a_triangle_that_lacks_any_one_number_is_refused(read):
    entries = HS.iloc[:, :7].cov().to_numpy()[np.tril_indices(7)]
    for gap in range(len(entries)):  # 27 numbers could be six means and their matrix
        with pytest.raises(ValueError, match="27 numbers"):
            read(in_lines(np.delete(entries, gap), 6), n_obs=301)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_streaming_gives_the_same_moments(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(files, "CHUNK_CELLS", 100)
    getattr(HS, f"to_{suffix}")(path := tmp_path / f"data.{suffix}")
    source = files.read_source(path, ReadOptions())
    assert source.rows is None
    assert_allclose(source.moments.covariance, HS.cov(ddof=0))


@pytest.mark.parametrize("row", [199, 200, 201])
@pytest.mark.parametrize("bad", ["1,2,3,4,5,6,7,8,oops", "1,2,3,4,5,6,7,8,9,10,11"])
def test_a_fault_in_a_later_chunk_is_found(read, monkeypatch, row, bad):
    monkeypatch.setattr(files, "CHUNK_CELLS", 100)
    monkeypatch.setattr(formats, "SAMPLE_LINES", 50)
    lines = HS.to_csv(index=False).splitlines()
    lines[row] = bad
    with pytest.raises(ValueError, match=f"line {row + 1}"):
        read("\n".join(lines))
