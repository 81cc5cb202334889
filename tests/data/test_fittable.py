import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import BFI, HS, with_gaps

GAPPY = pd.DataFrame(with_gaps(HS, 0.1), columns=HS.columns)
TABLES = pytest.mark.parametrize("rows", [HS, GAPPY, HS.head(8)], ids=["tall", "gappy", "wide"])


@TABLES
@pytest.mark.parametrize(
    "column, message",
    [
        (lambda d: 0.1, "Constant.*extra"),
        (lambda d: (d.x1 + 0.1) * 1e-17 + 0.3, "Constant.*extra"),
        (lambda d: np.nan, "Empty.*extra"),
        (lambda d: d.x1.where(d.index != 2, -np.inf), "Infinite.*extra"),
        (lambda d: d.x3, "x3 and extra are copies"),
        (lambda d: 7 - 1e4 * d.x3, "x3 and extra are copies"),
        (lambda d: (3 * d.x3).astype("float32"), "x3 and extra are copies"),
        (lambda d: d.x3.where(d.index != 1), "x3 and extra are copies"),
        (lambda d: "a", "not numeric: extra"),
        (lambda d: pd.Timestamp(0), "not numeric: extra"),
    ],
)
def test_bad_columns_are_named(rows, column, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(rows.assign(extra=column), 1)


@pytest.mark.parametrize("rows", [HS, GAPPY])
def test_a_total_beside_its_items(rows):
    with pytest.raises(ValueError, match="x1, x2, x3 and total are linearly dependent"):
        fa.fit(rows.assign(total=rows.x1 + rows.x2 + rows.x3), 2)


@pytest.mark.parametrize("rows", [HS, GAPPY])
@pytest.mark.parametrize(
    "m, derive",
    [
        (3, lambda d: d.mean(axis=1, skipna=False).round(2)),
        (3, lambda d: d.mean(axis=1, skipna=False).round(1)),
        (9, lambda d: d.mean(axis=1, skipna=False).round(1)),
        (9, lambda d: d.sum(axis=1, skipna=False).round()),
    ],
)
def test_a_rounded_score_beside_its_items_is_refused(rows, m, derive):
    with pytest.raises(ValueError, match=f"Drop score .* of x1, .* and x{m}\\."):
        fa.fit(rows.assign(score=derive(rows.iloc[:, :m])), 1, n_starts=1)


@pytest.mark.parametrize(
    "data, options, message",
    [
        (HS.head(1), {}, "1 observation"),
        (HS.head(0), {}, "0 observations"),
        (HS.head(2), {}, "2 observations"),
        (HS.iloc[:4], {"n_factors": 3}, "unbounded"),
        (HS.x1, {}, "2-D"),
        ("scores.csv", {}, "read_table"),
        (HS.rename(columns={"x2": "x1"}), {}, "Duplicate column names: x1"),
        *[(HS, {"n_factors": k}, "n_factors") for k in (-1, 10, 2.5, "2", True, None)],
        (HS, {"engine": "r"}, "engine"),
        (HS, {"rotation": "varymax"}, "rotation"),
        (HS, {"priors": "weak"}, "priors"),
        (HS, {"min_uniqueness": 0}, "min_uniqueness"),
        (HS, {"n_starts": 0}, "n_starts"),
        (HS, {"random_seed": -1}, "random_seed"),
        (HS, {"pattern": np.ones((9, 2))}, "pattern"),
        (np.zeros((2, 200_001)), {}, "Too many variables"),
    ],
)
def test_bad_arguments_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(data, **{"n_factors": 1} | options)


def test_an_empty_row_is_reported_and_changes_nothing(hs_fit):
    with pytest.warns(UserWarning, match="1 observation with every value missing"):
        fit = fa.fit(HS.reindex(range(302)), 3)
    assert_allclose(fit.log_likelihood, hs_fit.log_likelihood)
    assert "1 empty observation" in str(fit)


@pytest.mark.parametrize("items", [BFI.dropna().head(400), BFI], ids=["complete", "gappy"])
@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_every_subscale_mean_is_named(items, decimals):
    keyed = items.assign(A1=7 - items.A1)
    means = {f"mean_{trait}": keyed.filter(like=trait).mean(axis=1) for trait in "ACENO"}
    with pytest.raises(ValueError, match="Drop mean_A, mean_C, mean_E, mean_N and mean_O "):
        fa.fit(items.assign(**means).round(decimals), 5)


def test_a_total_taken_before_its_items_were_rounded():
    rows = HS.assign(total=HS.sum(axis=1)).round(1)
    with pytest.raises(ValueError, match="Drop total "):
        fa.fit(fa.Moments.from_chunks([rows[:100], rows[100:]]), 1)
    with pytest.warns(UserWarning, match="total is the sum of x1"):
        fa.fit(fa.Moments.from_covariance(rows.cov(), 301), 1, n_starts=1)


@pytest.mark.parametrize("decimals", [3, 12])
def test_merely_collinear_columns_pass_in_silence(decimals):
    rows = fa.Parameters(np.ones((6, 1)), np.full(6, 2e-5)).simulate(200)
    assert fa.fit(rows.round(decimals), 1).converged
