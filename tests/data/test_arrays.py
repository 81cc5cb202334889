import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS

KINDS = {
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "data array": xr.DataArray,
    "dataset": xr.Dataset.from_dataframe,
    "records": lambda frame: frame.to_records(index=False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_tables_keep_their_names(hs_fit, kind):
    fit = fa.fit(KINDS[kind](HS), 3)
    assert list(fit.loadings.index) == list(HS)
    assert_allclose(fit.loadings, hs_fit.loadings, atol=1e-8)
    gappy = HS.mask(HS > 8)
    backward = KINDS[kind](gappy.iloc[:, ::-1])
    assert_allclose(hs_fit.factor_scores(backward), hs_fit.factor_scores(gappy))
