import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, HS, R, random_parameters, with_gaps


@pytest.mark.parametrize("n", [3, 9, 10, 301])
def test_moments_have_divisor_n(n):
    moments = fa.Moments.from_data(HS.head(n))
    assert moments.n_obs == n
    assert_allclose(moments.mean, HS.head(n).mean())
    assert_allclose(moments.covariance, HS.head(n).cov(ddof=0), atol=1e-14)


def test_ddof_converts_the_divisor():
    assert_allclose(fa.Moments.from_covariance(HS.cov(), 301, ddof=1).covariance, HS.cov(ddof=0))
    assert_allclose(fa.Moments.from_covariance(HS.cov(), 301).covariance, HS.cov())


def test_a_labelled_matrix_is_matched_by_name():
    assert_allclose(fa.Moments.from_covariance(HS.cov().iloc[::-1], 301).covariance, HS.cov())


def test_monotone_missing_cells_have_andersons_closed_form():
    rows = HS[["x1", "x4"]].to_numpy(copy=True)
    rows[200:, 1] = np.nan
    slope, intercept = np.polyfit(*rows[:200].T, 1)
    moments = fa.Moments.from_data(rows)
    assert_allclose(moments.mean, [rows[:, 0].mean(), intercept + slope * rows[:, 0].mean()], 1e-6)
    assert_allclose(moments.covariance[0, 1], slope * rows[:, 0].var(), 1e-5)


@given(st.lists(st.integers(0, 120), max_size=5), st.sampled_from([0, 0.1]), st.integers(0, 99))
def test_merging_any_split_gives_the_whole(cuts, share, seed):
    truth = random_parameters(4, 2, seed)
    truth = fa.Parameters(truth.loadings, truth.uniquenesses, truth.mean + 1e6)
    rows = with_gaps(truth.simulate(120, seed), share, seed)
    merged = fa.Moments.from_chunks(np.split(rows, sorted(cuts)))
    assert (merged.n_obs, merged.n_missing) == (120, np.isnan(rows).sum())
    assert_allclose(fa.log_likelihood(truth, merged), fa.log_likelihood(truth, rows), atol=1e-6)


@pytest.mark.parametrize(
    "lazy", [dd.from_pandas(BFI, npartitions=7), da.from_array(BFI.to_numpy(), (500, 10))]
)
def test_dask_collections(lazy):
    moments = fa.Moments.from_data(lazy)
    assert moments.n_missing == 508
    assert_allclose(moments.covariance, fa.Moments.from_data(BFI).covariance, atol=1e-8)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float32", "Int64", "Float64", object])
def test_dtypes_agree_and_the_data_are_untouched(dtype):
    rows = BFI.dropna().iloc[:200, :6]
    typed = rows.astype(dtype)
    before = typed.copy()
    assert_allclose(fa.fit(typed, 1).covariance, fa.fit(rows, 1).covariance, atol=1e-10)
    pd.testing.assert_frame_equal(typed, before)


def test_nullable_and_masked_cells_are_missing():
    rows = BFI.iloc[:300, :5]
    expected = fa.Moments.from_data(rows).covariance
    masked = np.ma.MaskedArray(rows.fillna(99).to_numpy(), rows.isna().to_numpy())
    assert_allclose(fa.Moments.from_data(rows.astype("Int64")).covariance, expected)
    assert_allclose(fa.Moments.from_data(masked).covariance, expected)


def test_moments_do_not_follow_later_changes_to_the_rows():
    rows = HS.to_numpy(copy=True)[:5]
    moments, expected = fa.Moments.from_data(rows), rows.mean(axis=0)
    rows[:] = 0
    assert_allclose(moments.mean, expected)


@pytest.mark.parametrize(
    "matrix", [HS.corr(), HS.cov().round(2), HS.corr().where(np.tri(9, dtype=bool))]
)
def test_a_matrix_is_not_taken_for_rows(matrix):
    with pytest.raises(ValueError, match="from_covariance"):
        fa.fit(matrix, 2)


def test_bad_matrices_are_refused_with_the_smallest_eigenvalue():
    matrix = np.array(R["indefinite"])
    with pytest.raises(ValueError, match=f"{np.linalg.eigvalsh(matrix)[0]:.4g}"):
        fa.Moments.from_covariance(matrix, 172)
    lopsided = HS.corr()
    lopsided.loc["x2", "x5"] += 0.1
    with pytest.raises(ValueError, match=r"not symmetric: x2 and x5.*smallest eigenvalue"):
        fa.Moments.from_covariance(lopsided, 301)
