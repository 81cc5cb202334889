import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import fa_pymc as fa
from fa_pymc.data import limits
from fa_pymc.io import files
from fa_pymc.io.files import read_source
from fa_pymc.io.layout import ReadOptions
from tests.helpers import BFI, HS

ITEMS = BFI.iloc[:150, :8].astype(float)
ITEMS.iloc[0, 0] = np.nan
WORDS = ["None", "A little", "Some", "Quite a lot", "Much", "Very much"]
IN_WORDS = ITEMS.map(lambda answer: WORDS[int(answer) - 1], na_action="ignore")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        text = content if isinstance(content, str) else content.to_csv(index=False)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def test_codes_stop_the_reader_until_they_are_declared(saved):
    path = saved(ITEMS.fillna({"A1": -99}).fillna(999))
    with pytest.raises(ValueError, match=r"-99 in A1; 999 in .*--missing -99,999"):
        fa.read_table(path)
    assert_frame_equal(fa.read_table(path, missing="-99,999"), ITEMS)
    assert fa.fit(fa.read_table(path, missing=-99, real=[999]), 1).moments.n_missing == 2
    with pytest.warns(UserWarning, match="code '-77' and 'refused'"):
        fa.read_table(path, missing=["-99, 999", "-77,refused"])


def test_a_code_for_some_columns_only(saved):
    table = fa.read_table(
        saved(ITEMS.fillna(9).assign(n=np.arange(150) % 9 + 5)), missing="A1:C3=9"
    )
    assert_frame_equal(table[ITEMS.columns], ITEMS)
    assert table["n"].notna().all()


def test_fractional_codes(saved, tmp_path):
    coded = (ITEMS / 4).fillna(-99.9)
    coded.astype("float32").to_parquet(tmp_path / "data.parquet")
    assert_frame_equal(fa.read_table(tmp_path / "data.parquet", missing=[-99.9]), ITEMS / 4)
    path = saved(coded.to_csv(index=False, sep=";", decimal=","))
    assert_frame_equal(fa.read_table(path, missing="-99,9"), ITEMS / 4)


def test_a_stream_finds_late_codes_and_late_values(saved, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_CELLS", 100)
    table = HS.assign(x1=HS.x1.where(HS.index > 150), unasked=np.nan)
    table.loc[290, "x5"] = -99
    with pytest.raises(ValueError, match="-99 in x5"):
        read_source(saved(table), ReadOptions())
    source = read_source(saved(table), ReadOptions(missing=["-99"]))
    assert (source.rows, source.left_out) == (None, {"unasked": "empty"})
    assert (source.moments.names, source.moments.n_missing) == (tuple(HS), 152)


@pytest.mark.parametrize(
    "name, values",
    [
        ("age", np.arange(150) % 47 + 18),
        ("Geschlecht", np.arange(150) % 2 + 1),
        ("education", np.arange(150) % 5 + 1),
        ("Duration (in seconds)", np.arange(150) ** 2 % 700 + 60.5),
        ("final_wt", np.arange(150) % 7 / 4 + 0.3),
        ("v_17", np.arange(150) % 47 + 18),
        *[(name, np.arange(150) * 3 + 40) for name in ("caseid", "PID", "lfdn", "Teilnehmer")],
    ],
)
def test_background_beside_a_battery_stops_a_command(saved, name, values):
    path = saved(ITEMS.assign(**{name: values}))
    with pytest.raises(ValueError, match="--columns A1:C3 ") as error:
        read_source(path, ReadOptions())
    assert f": {name}. " in str(error.value)
    assert_frame_equal(read_source(path, ReadOptions(columns=["A1:C3"])).rows, ITEMS)


def test_tables_without_background_pass(saved):
    no_battery = HS.set_axis(
        ["age", "height", "weight", "arm", "leg", "waist", "hip", "neck", "chest"], axis=1
    )
    named_items = ITEMS.set_axis([f"class_{letter}" for letter in "abcdefgh"], axis=1)
    for table in (no_battery, named_items, HS.add_prefix("grade_")):
        assert read_source(saved(table), ReadOptions()).moments.names == tuple(table)


def test_ranges(saved):
    path = saved(ITEMS.rename(columns={"C3": "a:b"}))
    assert list(fa.read_table(path, columns="C1:a:b,A1:A3", exclude="A2:A3")) == [
        "C1",
        "C2",
        "a:b",
        "A1",
    ]
    with pytest.raises(ValueError, match="backward"):
        fa.read_table(path, columns="A3:A1")


def test_kept_columns_and_ids_stay_with_their_rows(saved):
    table = ITEMS.assign(id=[f"p{i}" for i in range(150)], school=["a", "b", None] * 50, w=0.5)
    table.loc[4, ITEMS.columns] = np.nan
    expected = table.drop(index=4).reset_index(drop=True)
    source = read_source(saved(table), ReadOptions(keep=["school,w"]))
    assert source.ids.tolist() == expected["id"].tolist()
    assert source.moments.names == tuple(ITEMS)
    for read in (source.data, fa.read_table(saved(table), keep=["school", "w"])):
        assert_frame_equal(read, expected.drop(columns="id"))


def test_answers_in_words(saved):
    for table in (IN_WORDS, IN_WORDS.assign(id=range(150))):
        with pytest.raises(ValueError, match=r"'A little', 'Much', 'None', .*--answers"):
            fa.read_table(saved(table))
        assert_frame_equal(fa.read_table(saved(table), answers=",".join(WORDS)), ITEMS)
    with pytest.raises(ValueError, match="'None' is not among the responses"):
        fa.read_table(saved(IN_WORDS), answers=WORDS[1:])


def test_a_scale_with_words_at_its_ends_only(saved):
    path = saved(ITEMS.astype("Int64").astype(object).replace({1: "Never", 6: "Always"}))
    assert_frame_equal(fa.read_table(path, answers="Never,2,3,4,5,Always"), ITEMS)
    with pytest.raises(ValueError, match="not among the responses"):
        fa.read_table(path, answers="Never,Always")


def test_true_and_false(saved):
    truths = (ITEMS > 3).astype(object).mask(ITEMS.isna())
    for text in (truths.to_csv(index=False), truths.to_csv(index=False).upper()):
        assert_frame_equal(fa.read_table(saved(text)), truths.astype(float))


def test_a_first_row_of_refusals_is_not_taken_for_wording(saved):
    header, body = ITEMS.to_csv(index=False).split("\n", 1)
    with pytest.raises(ValueError, match=r"row 1.*'refused'"):
        fa.read_table(saved(f"{header}\n{','.join(['refused'] * 8)}\n{body}"))


def test_lone_carriage_returns_and_mixed_blanks(saved):
    assert_frame_equal(fa.read_table(saved(ITEMS.to_csv(index=False, lineterminator="\r"))), ITEMS)
    mixed = ITEMS.to_csv(index=False, sep="\t", na_rep="NA").replace("3.0\t", "3.0    ")
    assert_frame_equal(fa.read_table(saved(mixed)), ITEMS)


@pytest.mark.parametrize("closing", [6, 100, None])
def test_stray_quotes_name_their_line(saved, closing):
    notes = ["fine"] * 150
    notes[5] = "QUOTEgreat"
    if closing:
        notes[closing] = "a 12QUOTE"
    text = ITEMS.assign(note=notes).to_csv(index=False, sep="\t").replace("QUOTE", '"')
    with pytest.raises(ValueError, match="line 7 opens a quotation mark"):
        fa.read_table(saved(text))


def test_a_comment_may_have_several_lines(saved):
    assert_frame_equal(fa.read_table(saved(ITEMS.assign(note='one, 2,\n3, "four"'))), ITEMS)


@pytest.mark.parametrize(
    "cell, message", [("#DIV/0!", "'#DIV/0!' is not a number"), ("=A2+1", "never been calculated")]
)
@pytest.mark.parametrize("last_row", [5, 151])
def test_a_workbooks_faulty_cells_are_named(tmp_path, cell, message, last_row):
    ITEMS.to_excel(path := tmp_path / "data.xlsx", index=False)
    book = openpyxl.load_workbook(path)
    for row in range(5, last_row + 1):
        book.active[f"C{row}"] = cell
    book.save(path)
    with pytest.raises(ValueError, match=f"A3.*cell C5.*{message}"):
        fa.read_table(path)


def test_a_space_in_a_far_corner(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "data.xlsx") as writer:
        ITEMS.to_excel(writer, index=False)
        writer.book.active["XFD1000"] = " "
    assert_frame_equal(fa.read_table(path), ITEMS)


@pytest.mark.parametrize("name", ["data.xlsx", "data.csv", "data.sav", "data.dta", "data.parquet"])
def test_a_zip_that_is_no_table(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("readme.txt", "hello")
    with pytest.raises(ValueError, match=name):
        fa.read_table(tmp_path / name)


def test_a_parquet_folder_with_a_list_column(tmp_path):
    table = ITEMS.assign(tags=[["a", "b"]] * 150, wave=np.arange(150) // 75)
    table.to_parquet(tmp_path / "data", partition_cols=["wave"])
    (tmp_path / "data" / "_SUCCESS").touch()
    read = fa.read_table(tmp_path / "data")
    assert_frame_equal(read, ITEMS)
    assert read.attrs["left_out"] == {"tags": "lists", "wave": "folder names"}
    assert_allclose(fa.read_table(tmp_path / "data", keep="wave")["wave"], table["wave"])
    with pytest.raises(ValueError, match="Column tags"):
        fa.read_table(tmp_path / "data", columns="A1,tags")


def test_spss_and_stata_with_their_missing_values(tmp_path):
    labels = {name: dict(enumerate(WORDS, start=1)) for name in ITEMS}
    pyreadstat.write_sav(
        ITEMS.fillna(-99),
        tmp_path / "data.sav",
        missing_ranges={name: [-99] for name in ITEMS},
        variable_value_labels=labels,
    )
    pyreadstat.write_dta(
        ITEMS.astype(object).fillna("a"),
        tmp_path / "data.dta",
        missing_user_values={name: ["a"] for name in ITEMS},
    )
    ITEMS.to_stata(tmp_path / "labelled.dta", write_index=False, value_labels=labels)
    for name in ("data.sav", "data.dta", "labelled.dta"):
        assert_frame_equal(fa.read_table(tmp_path / name), ITEMS)


def test_too_many_columns_are_refused_from_the_header(saved, monkeypatch):
    monkeypatch.setattr(limits, "VARIABLES", 7)
    with pytest.raises(ValueError, match="Too many variables: 8"):
        fa.read_table(saved(ITEMS.head(0)))
    assert fa.read_table(saved(ITEMS), columns="A1:A5").shape == (150, 5)


@pytest.mark.parametrize("stray", [34, 55, 99])
def test_an_item_with_a_stray_value_is_not_taken_for_background(saved, stray):
    table = ITEMS.copy()
    table.loc[5, "A2"] = stray
    with pytest.raises(ValueError, match=f"^Likely missing-value codes.* {stray} in A2"):
        read_source(saved(table), ReadOptions())


def test_part_of_a_battery_in_words_is_not_left_out(saved):
    path = saved(ITEMS.assign(A4=IN_WORDS.A4, A5=IN_WORDS.A5))
    with pytest.raises(ValueError, match="A4 and A5 hold responses in words"):
        fa.read_table(path)
    assert_frame_equal(fa.read_table(path, answers=WORDS), ITEMS)


@pytest.mark.parametrize(
    "summaries, message",
    [
        (["sum"], "last row.* sum"),
        (["mean"], "last row.* mean"),
        (["mean", "std"], "Row 2 .* mean"),
    ],
)
def test_rows_of_totals_without_a_label(saved, summaries, message):
    with pytest.raises(ValueError, match=message):
        fa.read_table(saved(pd.concat([ITEMS, ITEMS.agg(summaries).round(1)])))


def test_a_last_row_at_the_centre_of_a_design_is_kept(saved):
    design = pd.DataFrame([[-1, 1, -1], [1, -1, 1]] * 8 + [[0, 0, 0]], columns=list("abc"))
    assert len(fa.read_table(saved(design))) == 17


@pytest.mark.parametrize("label", ["Don't know", "7. DK / refused", "Keine Angabe"])
def test_a_value_labelled_as_no_answer_next_to_the_scale(tmp_path, label):
    labels = {name: {1: "I refuse to give up", 6: "Always", 7: label} for name in ITEMS}
    pyreadstat.write_sav(ITEMS.fillna(7), path := tmp_path / "a.sav", variable_value_labels=labels)
    with pytest.raises(ValueError, match=r"missing: 7 is .* in A1.*--missing 7 "):
        fa.read_table(path)
    assert_frame_equal(fa.read_table(path, missing=[7]), ITEMS)
    assert_frame_equal(fa.read_table(path, real=[7]), ITEMS.fillna(7))


def test_a_stray_value_stops_a_command_in_few_rows_too(saved):
    table = ITEMS.head(20).copy()
    table.loc[5, "A2"] = 34
    with pytest.raises(ValueError, match="A2"):
        read_source(saved(table), ReadOptions())
