import numpy as np
import pytest

import fa_pymc as fa
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.standardized import find_patterns
from fa_pymc.inference import missing_information
from fa_pymc.inference.score_sums import total_trace


def heavy_rows(n, p, share, noise=1.0):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n, 1)) + noise * rng.standard_t(6, (n, p))
    return np.where(rng.random((n, p)) < share, np.nan, rows)


def trace_of(chunk):
    moments = fa.Moments.from_data(chunk.values)
    return total_trace(
        missing_information.saturated_trace(moments.standardized, moments.saturated)(chunk)
    )


@pytest.mark.parametrize(("n", "is_planned"), [(50, False), (300, False), (120, True)])
def test_the_trace_is_that_of_dense_scores_in_the_means_and_covariances(n, is_planned):
    rows, weights = heavy_rows(n, 4, 0.15), np.linspace(0.5, 1.5, n)
    if is_planned:
        rows[::2, 0] = rows[1::2, 1] = np.nan
    moments = fa.Moments.from_data(rows)
    known = np.nonzero(np.tril(~moments.standardized.unpaired()))

    def scores(theta):
        covariance = np.zeros((4, 4))
        covariance[known] = covariance.T[known] = theta[4:]
        found = np.zeros((n, len(theta)))
        for row, own in zip(rows, found):
            seen, precision = ~np.isnan(row), np.zeros((4, 4))
            precision[np.ix_(seen, seen)] = np.linalg.inv(covariance[np.ix_(seen, seen)])
            solved = precision @ np.nan_to_num(row - theta[:4])
            of_covariance = (np.outer(solved, solved) - precision) * (1 - np.eye(4) / 2)
            own[:] = np.concatenate([solved, of_covariance[known]])
        return found

    theta = np.concatenate([moments.mean, moments.covariance[known]])
    steps = 1e-5 * np.eye(len(theta))
    information = [(scores(theta - h) - scores(theta + h)).sum(axis=0) / 2e-5 for h in steps]
    weighted = scores(theta) * weights[:, None]
    expected = np.trace(np.linalg.solve(information, weighted.T @ weighted))
    assert trace_of(Chunk(rows, weights)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("noise", [1.0, 0.3, 0.03])
def test_single_precision_is_used_only_where_it_keeps_six_digits(noise, monkeypatch):
    chunk = Chunk(heavy_rows(300, 20, 0.05, noise))
    in_double = trace_of(chunk)
    monkeypatch.setattr(missing_information, "MANY_ENTRIES", 0)
    assert trace_of(chunk) == pytest.approx(in_double, rel=1e-6)
    assert (trace_of(chunk) == in_double) == (noise < 1)


@pytest.mark.parametrize("p", [3, 52, 53])
def test_the_patterns_of_a_long_table_are_its_distinct_rows_in_order(p):
    observed = np.random.default_rng(0).random((1500, p)) > 0.03
    expected = np.unique(observed, axis=0, return_inverse=True, return_counts=True)
    for found, wanted in zip(find_patterns(observed), expected):
        np.testing.assert_array_equal(found, wanted)
