import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import fa_pymc as fa
from fa_pymc.data import limits
from fa_pymc.data.missing_codes import tally
from fa_pymc.io import files, formats, spool
from fa_pymc.io.layout import ReadOptions


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_CELLS", 400)
    monkeypatch.setattr(formats, "PIECE_ROWS", 25)
    rows = np.random.default_rng(0).normal(size=(430, 4)).round(3)
    rows[::7, 2] = np.nan
    return pd.DataFrame(rows, columns=list("abcd"))


@pytest.mark.parametrize("has_room", [True, False])
def test_streamed_rows_come_back_from_the_spool_or_else_the_file(
    table, tmp_path, monkeypatch, has_room
):
    if not has_room:  # for more than two chunks
        monkeypatch.setattr(spool, "MOST_SHARE", 7000 / limits.memory())
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    moments = files.read_source(path, ReadOptions()).moments
    if has_room:
        path.unlink()
    for _ in range(2):
        np.testing.assert_array_equal(moments.rows_in_memory().values, table)


@pytest.mark.parametrize("n_rows", [99, 100, 101, 200, 430])
def test_pieces_are_joined_whatever_their_types(table, tmp_path, n_rows):
    table = table.head(n_rows)
    written = table.astype(object)
    table.iloc[-1, 1], written.iloc[-1, 1] = np.nan, "Missing"
    written.to_csv(path := tmp_path / "rows.csv", index=False)
    assert_frame_equal(fa.read_table(path), table)


def test_spaces_that_begin_far_down_a_file_are_skipped(table, tmp_path):
    lines = table.to_csv(index=False).splitlines()
    lines[-1] = ", ".join(f'"{cell}"' for cell in lines[-1].split(","))
    (path := tmp_path / "rows.csv").write_text("\n".join(lines))
    assert_frame_equal(fa.read_table(path), table)


def test_a_fault_in_a_later_piece_is_placed(table, tmp_path):
    lines = table.to_csv(index=False).splitlines()
    lines[259] += ",1"
    (path := tmp_path / "rows.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match="line 260 has more"):
        fa.read_table(path)


def test_a_long_columns_tally_has_its_exact_ends():
    column = np.random.default_rng(0).normal(size=20_000).round(1)
    column[[5, 77]] = np.nan, -99
    values, counts = np.unique(np.delete(column, 5), return_counts=True)
    found, ends = tally(column), np.r_[:16, -16:0]
    np.testing.assert_array_equal([found.values, found.counts], [values[ends], counts[ends]])
    assert found.n_observed == 19_999


def test_what_a_small_machine_cannot_hold_is_refused(table, tmp_path, monkeypatch):
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(limits, "memory", lambda: 20_000)
    with pytest.raises(ValueError, match="memory for the file's rows"):
        fa.read_table(path)
    assert files.read_source(path, ReadOptions()).moments.n_obs == 430
    with pytest.raises(ValueError, match="memory for the covariances of 30 variables"):
        fa.fit(np.random.default_rng(0).normal(size=(40, 30)), 1)


def test_results_that_a_small_machine_cannot_hold_are_refused(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(20, 200)) + np.arange(20)[:, None] / 4
    fit = fa.fit(rows, 1)
    ordinal = fa.fit(fa.datasets.bfi().iloc[:300, :10], fa.FactorModel(1, ordinal=True))
    monkeypatch.setattr(limits, "memory", lambda: 500_000)
    with pytest.raises(ValueError, match="memory for ordinal standard errors and tests"):
        ordinal.standard_errors()
    monkeypatch.setattr(limits, "memory", lambda: 200_000)
    for ask in [
        lambda: fit.covariance,
        lambda: fit.residuals,
        lambda: fit.parameters.covariance,
        lambda: fit.parameters.simulate(1000),
        fit.standard_errors,
        lambda: fa.bootstrap(rows, 1),
    ]:
        with pytest.raises(ValueError, match=r"Not enough memory .* and 0\.16 MB is available"):
            ask()
