from fractions import Fraction
from math import log, pi

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.graph.likelihood import low_rank, row_log_likelihood, total_log_likelihood
from tests.helpers import dense_rows, numeric_jacobian, random_parameters, with_gaps

FAST = {"mode": "FAST_COMPILE"}


def test_total_and_its_gradient_for_any_shape():
    stack = pt.dmatrix(), pt.dvector(), pt.lvector(), pt.dmatrix(), pt.dvector()
    inputs = loadings, psi, mean = pt.dmatrix(), pt.dvector(), pt.dvector()
    total = total_log_likelihood(stack, mean, loadings, psi)
    function = pytensor.function([*inputs, *stack], [total, *pt.grad(total, inputs)], **FAST)
    for n, p, k, share in [(30, 5, 2, 0), (3, 6, 1, 0), (40, 4, 3, 0.3), (9, 1, 1, 0)]:
        point = random_parameters(p, k, n)
        rows = with_gaps(point.simulate(n), share)
        rows = (rows - np.nanmean(rows, axis=0)) / np.nanstd(rows, axis=0)
        value, *gradient = function(*point.point, *fa.Moments.from_data(rows).standardized.stack)
        score = fa.score(point, rows)
        assert_allclose(value, dense_rows(rows, point.mean, point.covariance).sum())
        for got, expected in zip(gradient, (score.loadings, score.uniquenesses, score.mean)):
            assert_allclose(got, expected, 1e-9, 1e-10)


def test_second_derivatives_are_exact():
    point, x = random_parameters(3, 2, 0), pt.dvector()
    rows = pt.constant(point.simulate(5))
    total = row_log_likelihood(rows, x[9:], x[:6].reshape((3, 2)), x[6:9]).sum()
    direction = np.random.default_rng(0).normal(size=12)
    gradient = pt.grad(total, x)
    function = pytensor.function([x], [gradient, pt.grad(gradient @ direction, x)], **FAST)
    at = point.point.ravel()
    assert_allclose(
        function(at)[1], numeric_jacobian(lambda v: function(v)[0], at) @ direction, atol=1e-6
    )


def test_a_tiny_uniqueness_against_exact_arithmetic():
    point = random_parameters(5, 2, 1)
    point = fa.Parameters(point.loadings, [1e-12, 0.5, 0.7, 1, 0.3], np.zeros(5))
    row, exact = point.simulate(1)[0], np.vectorize(Fraction)
    loadings = exact(point.loadings)
    system = np.column_stack(
        [loadings @ loadings.T + np.diag(exact(point.uniquenesses)), exact(row)]
    )
    expected = -2.5 * log(2 * pi)
    for i in range(5):
        expected -= (log(system[i, i]) + float(system[i, 5] ** 2 / system[i, i])) / 2
        system[i + 1 :] -= np.outer(system[i + 1 :, i] / system[i, i], system[i])
    tensors = map(pt.constant, (row, point.mean, point.loadings, point.uniquenesses))
    assert_allclose(row_log_likelihood(*tensors).eval(**FAST), expected, atol=1e-8)
    assert_allclose(fa.log_likelihood(point, row[None]), expected, atol=1e-8)


def test_the_gradient_stays_accurate_when_a_uniqueness_is_fixed_at_zero():
    point, loadings = random_parameters(5, 3, 1), pt.dmatrix()
    psi, residuals = np.array([0.5, 0.7, 1, 0.3, 1e-12]), point.simulate(6) - point.mean
    terms = low_rank(pt.constant(residuals), loadings, pt.constant(psi))
    gradient = pt.grad(terms.distance.sum() + 6 * terms.log_det, loadings)
    precision = np.linalg.inv(point.loadings @ point.loadings.T + np.diag(psi))
    expected = (
        2 * (6 * precision - precision @ residuals.T @ residuals @ precision) @ point.loadings
    )
    assert_allclose(gradient.eval({loadings: point.loadings}, **FAST), expected, atol=1e-8)
