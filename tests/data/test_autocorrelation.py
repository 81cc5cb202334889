import dask.array as da
import numpy as np
import pytest

import fa_pymc as fa
from fa_pymc.data.autocorrelation import find_autocorrelation
from tests.benchmarks.dependent_rows import KINDS, share_flagged
from tests.helpers import BFI, HS, with_gaps

WALKS = np.random.default_rng(0).standard_normal((300, 10)).cumsum(axis=0)


@pytest.mark.parametrize("kind", KINDS)
def test_series_are_told_from_sorted_rows(kind):
    is_strong = kind in ("autoregressive, 0.7", "autoregressive, 0.9", "random walks")
    assert share_flagged(KINDS[kind], 300, 8, samples=30) == is_strong


def test_real_tables_pass():
    for table in (HS, BFI, BFI.sort_values(list(BFI)), HS.sort_values("x4")):
        assert find_autocorrelation(table.to_numpy()) is None


@pytest.mark.parametrize("rows", [WALKS, with_gaps(WALKS, 0.1), da.from_array(WALKS, chunks=150)])
def test_compare_says_so_first_and_recommends_nothing(rows):
    table = fa.compare(rows, [1, 2], loo=False)
    assert table.attrs["verdict"][0].startswith("The observations are not independent: 10 of 10")
    assert not table["recommended"].any()
    assert "Recommended" not in repr(table)


def test_the_remedy_works():
    table = fa.compare(np.diff(WALKS, axis=0), [0, 1], loo=False)
    assert table.index[table["recommended"]].tolist() == [0]
