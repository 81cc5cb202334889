"""Groups, ids, dates and ordered categories, in every format."""

import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal
from pyarrow import parquet

import fa_pymc as fa
from fa_pymc.io import files
from tests.helpers import BFI, HS

ROWS = HS.iloc[:120, :4].round(3)
WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "quoted.csv": lambda table, path: table.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC),
    "txt": lambda table, path: path.write_text(table.to_string(index=False)),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "parquet": lambda table, path: table.to_parquet(path),
    "sav": pyreadstat.write_sav,
    "dta": pyreadstat.write_dta,
}


@pytest.fixture
def kept(tmp_path):
    """The column `g` as it is read back, from a file in which it runs through these cells."""

    def read(cells, suffix="csv", written=None, **options):
        table = ROWS.assign(g=pd.Series(cells).repeat(len(ROWS) // len(cells)).array)
        WRITERS[suffix](table, path := tmp_path / f"data.{suffix}", **written or {})
        found = fa.read_table(path, keep="g", **options)
        assert_frame_equal(found[list(ROWS)], ROWS)
        return [None if pd.isna(cell) else cell for cell in found["g"][:: len(ROWS) // len(cells)]]

    return read


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    "labels",
    [
        ["1", "1.1", "NA", "01", "1.10"],
        ["EU", "NA", "None", "null"],
        ["N/A", "-", "null"],
        ["001", "002"],
        ["12345678901234567891", "12345678901234567892"],
    ],
)
def test_labels_stay_as_written(kept, labels, suffix):
    assert kept(labels, suffix) == labels


def test_the_last_chunk_can_show_that_numbers_are_labels(kept, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_CELLS", 100)
    labels = ["1.1"] * 11 + ["1.10"]
    assert kept(labels) == labels


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "sav"])
def test_numbers_stay_numbers(kept, suffix):
    assert kept([0.5, 2, np.nan, -99], suffix, missing=[-99]) == [0.5, 2, None, None]


def test_what_is_missing_among_labels(kept, caplog, tmp_path):
    assert kept(["1.50", "2.00", "NA"]) == [1.5, 2, None]
    assert kept(["a", "", "NA", "-99"], missing=["NA", -99]) == ["a", None, None, None]
    assert "--missing" not in caplog.text
    assert kept(["a", "", "NA"]) == ["a", None, "NA"]
    assert "keeps 'NA' among its labels" in caplog.text
    WRITERS["quoted.csv"](ROWS.assign(g=["a", "NA"] * 60), path := tmp_path / "from_r.csv")
    path.write_text(path.read_text().replace('"NA"', "NA"))
    assert fa.read_table(path, keep="g")["g"].isna().tolist() == [False, True] * 60


def test_long_ids_beside_a_missing_one_keep_their_digits(kept):
    ids = pd.array([2**60 + 1, 2**60 + 2, None], dtype="Int64")
    assert kept(ids, "parquet") == [str(2**60 + 1), str(2**60 + 2), None]


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_value_labels(kept, suffix):
    labels = {"variable_value_labels": {"g": {1: "North", 2: "Other", 3: "Other", 9: "Refused"}}}
    found = kept([1, 2, 3, 4, 9], suffix, labels, missing="g=9")
    assert found == ["North", "Other (2)", "Other (3)", "4", None]
    assert kept([9, 20, 30, 40], suffix, labels) == [9, 20, 30, 40]


@pytest.mark.parametrize("suffix, form", [("sav", "DATE11"), ("sav", "DATETIME20"), ("dta", "%td")])
def test_a_date_out_of_range_in_spss_and_stata(tmp_path, kept, suffix, form):
    written = {"variable_format": {"g": form}}
    WRITERS[suffix](ROWS.assign(g=[9e13, *range(119)]), path := tmp_path / f"a.{suffix}", **written)
    assert_frame_equal(table := fa.read_table(path), ROWS)
    assert table.attrs["left_out"] == {"g": "dates"}
    with pytest.raises(ValueError, match="A date in g"):
        fa.read_table(path, keep="g")
    with pytest.raises(ValueError, match="g holds dates"):
        fa.read_table(path, columns="x1,g")
    assert (
        kept([0.0], suffix, written)[0][:10] == {"sav": "1582-10-14", "dta": "1960-01-01"}[suffix]
    )


def test_a_date_out_of_range_in_parquet(tmp_path):
    days = pa.array([2**30, *range(119)], pa.date32())
    table = pa.table(
        dict(ROWS.items()) | {"day": days, "days": pa.ListArray.from_arrays(range(121), days)}
    )
    parquet.write_table(table, path := tmp_path / "data.parquet")
    assert_frame_equal(fa.read_table(path), ROWS)
    with pytest.raises(ValueError, match="A date in day"):
        fa.read_table(path, keep="day")


@pytest.mark.parametrize(
    "steps", [["None", "A little", "Some", "Quite", "Much", "All"], range(1, 7), list("654321")]
)
def test_ordered_categories_in_parquet_are_ordinal(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(files, "CHUNK_CELLS", 100)
    items = BFI.iloc[:250, :4].astype(float).sort_values("A1", ignore_index=True)
    codes = items.fillna(0).astype(int) - 1
    table = codes.apply(lambda column: pd.Categorical.from_codes(column, steps, ordered=True))
    table.to_parquet(path := tmp_path / "data.parquet", row_group_size=70)
    assert_frame_equal(found := fa.read_table(path), items)
    assert list(fa.fit(found, 1).ordinal) == list(items)


def test_an_ordered_category_can_be_declared_missing(tmp_path):
    answers = pd.Categorical(["Low", "Unsure", "High"] * 40, ["Low", "Unsure", "High"], True)
    ROWS.assign(q=answers).to_parquet(path := tmp_path / "data.parquet")
    assert fa.read_table(path, missing="Unsure")["q"].fillna(0).tolist() == [1, 0, 2] * 40
    assert fa.read_table(path, answers="High,Unsure,Low")["q"].tolist() == [3, 2, 1] * 40


def test_labels_in_the_folder_names_of_parquet(tmp_path):
    labels = ["01", "1", "2"]
    ROWS.assign(g=labels * 40).to_parquet(tmp_path / "data", partition_cols=["g"])
    found = fa.read_table(tmp_path / "data", keep="g")
    assert found["g"].value_counts().to_dict() == dict.fromkeys(labels, 40)


@pytest.mark.filterwarnings("ignore:Cell E3 is marked as a date")
def test_a_date_out_of_range_in_a_workbook(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "data.xlsx") as writer:
        ROWS.assign(day=pd.Timestamp("2020-01-01")).to_excel(writer, index=False)
        writer.book.active["E3"] = 9e9
    assert_frame_equal(fa.read_table(path), ROWS)


def test_a_label_is_the_same_as_text_and_as_a_number():
    rows = ROWS.assign(g=["01", "1"] * 60)
    fit = fa.fit(rows, fa.FactorModel("f =~ x1 + x2 + x3", group="g"))
    ones = rows[rows["g"] == "1"]
    assert_frame_equal(fit.factor_scores(ones.assign(g=1.0)), fit.factor_scores(ones))
