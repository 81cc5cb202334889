import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.data import saturated
from fa_pymc.data.saturated import expect, split_into_batches
from tests.helpers import dense_rows, numeric_jacobian, random_parameters, with_gaps


def standardized(rows):
    data = fa.Moments.from_data(rows).standardized
    return data, (rows - data.center) / data.scale


def objective(rows, mean, covariance):
    constant = np.sum(~np.isnan(rows)) * np.log(2 * np.pi)
    return (-2 * dense_rows(rows, mean, covariance).sum() - constant) / len(rows)


@given(st.sampled_from([0.05, 0.5, 0.75]), st.integers(0, 99))
def test_the_e_step_is_the_textbook_regression(share, seed):
    data, rows = standardized(with_gaps(random_parameters(5, 2, seed).simulate(60), share, seed))
    at = random_parameters(5, 3, seed + 1)
    total, scatter = np.zeros(5), np.zeros((5, 5))
    for row in rows:
        seen = ~np.isnan(row)
        slopes = np.linalg.solve(at.covariance[np.ix_(seen, seen)], at.covariance[seen]).T
        filled = slopes @ (row - at.mean)[seen]
        total += filled
        scatter += np.outer(filled, filled) + at.covariance - slopes @ at.covariance[seen]
    found = expect(split_into_batches(data.stack), at.mean, at.covariance)
    assert_allclose(found.residual, total / 60, atol=1e-11)
    assert_allclose(found.scatter, scatter / 60, atol=1e-11)
    assert_allclose(found.objective, objective(rows, at.mean, at.covariance), rtol=1e-11)


def test_sparse_data_reach_the_limit_of_em():
    data, _ = standardized(with_gaps(random_parameters(6, 1, 0).simulate(600), 0.6))
    found = saturated.saturate(data)
    for _, limit in zip(range(400), saturated.em_steps(data)):
        assert limit.objective > found.objective - 1e-12
    assert_allclose(found.covariance, limit.covariance, atol=1e-5)
    assert_allclose(found.mean, limit.mean, atol=1e-5)


def test_a_planned_design_with_unpaired_variables_has_a_maximum():
    rows = random_parameters(4, 1, 0).simulate(40)
    rows[:20, 0] = rows[20:, 3] = np.nan
    data, rows = standardized(rows)
    found = saturated.saturate(data)
    slopes = numeric_jacobian(
        lambda change: objective(rows, found.mean, found.covariance + change + change.T),
        np.zeros((4, 4)),
    )
    assert_allclose(slopes, 0, atol=1e-4)
    assert_allclose(found.objective, objective(rows, found.mean, found.covariance))


@pytest.mark.parametrize("n, p", [(28, 12), (400, 24)])
def test_that_there_is_no_maximum_is_found_in_few_steps(n, p, monkeypatch):
    calls = []
    monkeypatch.setattr(saturated, "expect", lambda *args: calls.append(1) or expect(*args))
    data, _ = standardized(with_gaps(random_parameters(p, 2, 0).simulate(n), 0.75))
    assert "singular" in saturated.saturate(data)
    assert len(calls) < 150
    assert np.linalg.eigvalsh(saturated.stand_in(data).covariance)[0] > 0
