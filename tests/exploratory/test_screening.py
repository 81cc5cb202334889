import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.exploratory import solve
from fa_pymc.gaussian.likelihood import evaluate_by_normal_equations
from fa_pymc.spec.point import Point
from tests.helpers import HS, dense_rows, numeric_jacobian, random_parameters, with_gaps


def test_the_normal_equations_match_dense_formulas_for_a_batch_of_points():
    rows = with_gaps(random_parameters(5, 2, 0).simulate(25), 0.3)
    data = fa.Moments.from_data(rows).standardized
    rows = (rows - data.center) / data.scale
    points = [random_parameters(5, 2, seed).point for seed in (1, 2)]
    values, gradients = evaluate_by_normal_equations(
        data.stack, Point(*map(np.array, zip(*points)))
    )

    def dense(vector):
        at = fa.Parameters(*points[0].unravel(vector))
        return dense_rows(rows, at.mean, at.covariance).sum()

    assert_allclose(values, [dense(point.ravel()) for point in points])
    expected = numeric_jacobian(dense, points[1].ravel())
    assert_allclose(gradients.take(1).ravel(), expected, atol=1e-6)


@pytest.mark.parametrize(
    "n, share, k, priors",
    [(301, 0.05, 3, None), (301, 0.05, 4, None), (60, 0.3, 2, None), (301, 0.1, 1, fa.Priors())],
)
def test_screening_finds_what_climbing_every_start_finds(n, share, k, priors, monkeypatch):
    rows = with_gaps(HS.head(n) if priors is None else HS.iloc[:, 2:7], share)
    climbs, climb = [], solve.climb
    monkeypatch.setattr(solve, "climb", lambda *a, **kw: climbs.append(1) or climb(*a, **kw))
    screened = fa.fit(rows, k, priors=priors, n_starts=17)
    assert len(climbs) <= len(screened.optima) + 2
    assert screened.optima["n_starts"].sum() == 17

    monkeypatch.setattr(solve, "choose_screen", lambda problem: None)
    direct = fa.fit(rows, k, priors=priors, n_starts=17)
    assert_allclose(screened.log_likelihood, direct.log_likelihood, atol=1e-5)
    assert_allclose(screened.covariance, direct.covariance, atol=1e-5)
