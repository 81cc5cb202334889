import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, HS, random_parameters

FIVE_POINT = BFI.iloc[:300, :8].clip(upper=5)


def planted(table, codes, every=25):
    table = table.copy()
    for i, code in enumerate(codes):
        table.iloc[i + 1 :: every, 1] = code
    return table


@pytest.mark.parametrize(
    "table, codes",
    [
        *[(FIVE_POINT, [code]) for code in (-99, 999, -77, -1, 7, 9, 99, -9)],
        (FIVE_POINT, [8, 9]),
        (FIVE_POINT, [-99, -98, 999]),
        (FIVE_POINT - 3, [-9]),
        (FIVE_POINT // 4, [9]),
        (HS, [-1]),
        (HS, [99]),
        (HS - 5, [-9]),
        (HS * 1000, [-99]),
        (HS.astype("float32"), [np.float32(-99.9)]),
    ],
)
def test_codes_are_named_with_their_columns_and_the_remedy(table, codes):
    with pytest.raises(ValueError, match=r"--missing.*declare_real") as error:
        fa.fit(planted(table, codes), 1)
    places = "; ".join(f"{code:g} in {table.columns[1]}" for code in codes)
    assert f": {places}. " in str(error.value)


@pytest.mark.parametrize("code", [-1, 9, -99])
@pytest.mark.parametrize("order", "CF")
def test_one_code_in_a_long_array_is_found(code, order):
    rows = np.random.default_rng(0).integers(1, 6, (20_011, 8)).astype(float, order=order)
    rows[12_347, 5] = code
    with pytest.raises(ValueError, match=f"{code} in 5"):
        fa.Moments.from_data(rows)


def test_streams_are_judged_whole():
    coded = planted(HS, [-99], every=299)
    chunks = [coded.iloc[start : start + 7] for start in range(0, 301, 7)]
    for data in (fa.Moments.from_chunks(chunks), da.from_array(coded.to_numpy(), chunks=100)):
        with pytest.raises(ValueError, match="-99 in"):
            fa.fit(data, 1)
        assert fa.fit(fa.declare_real(data, -99), 1).moments.n_missing == 0


def test_a_real_value_stays_real(tmp_path):
    coded = planted(HS, [99])
    real = fa.declare_real(coded, [99])
    fit = fa.fit(real, 1)
    assert_allclose(fit.mean, coded.mean())
    assert not coded.attrs
    fa.bootstrap(real, 1, n_replicates=20)
    fa.save(fit, tmp_path / "fit.nc")
    assert_allclose(fa.fit(fa.load(tmp_path / "fit.nc").moments, 1).loadings, fit.loadings)
    with pytest.raises(ValueError, match=r": -99 in x2\."):
        fa.fit(fa.declare_real(planted(HS, [99, -99]).to_xarray(), 99), 1)


@pytest.mark.parametrize("n", [30, 300, 3000])
def test_ordinary_data_pass(n):
    rng = np.random.default_rng(n)
    normal = random_parameters(12, 2, n).simulate(n)
    present = rng.random((n, 12)) < 0.3
    for rows in [
        normal,
        normal.round(),
        (normal * 15 + 90).round(),
        np.exp(normal).round(),
        np.sign(normal),
        present * np.exp(normal + 3),
        present * rng.poisson(8, (n, 12)),
        rng.negative_binomial(0.5, 0.3, (n, 12)),
        rng.choice([-3, -2, -1, 1, 2, 3], (n, 12)),
        rng.choice([1, 2, 4, 5], (n, 12)),
        rng.choice([0, 25, 50, 75, 100], (n, 12)),
    ]:
        assert fa.Moments.from_data(pd.DataFrame(rows)).n_obs == n
