"""The kernels, against the graphs that they replace. Most run here as Python, which is quicker."""

import pickle

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import get_mode

import fa_pymc as fa
from fa_pymc.graph.kernel_call import KernelCall
from fa_pymc.graph.likelihood import residuals_as_factors, times_cholesky
from tests.helpers import HS, THREE, numeric_jacobian, random_parameters, with_gaps

GRAPH = get_mode("FAST_COMPILE")
KERNELS = GRAPH.including("use_factor_kernels")


def kernels_of(function):
    ops = [node.op for node in function.maker.fgraph.apply_nodes]
    return sorted(op.name for op in ops if isinstance(op, KernelCall))


def compare(logp, at, tolerance=1e-9):
    """The kernels that are called for the value and gradient, once those are found right."""
    logp = rewrite_pregrad(logp)
    outputs = [logp, *pt.grad(logp, list(at))]
    ours, graph = (pm.compile(list(at), outputs, mode=mode) for mode in (KERNELS, GRAPH))
    assert not kernels_of(graph)
    for got, expected in zip(ours(*at.values()), graph(*at.values())):
        assert_allclose(got, expected, tolerance, tolerance * np.abs(expected).max())
    return kernels_of(ours)


@pytest.mark.parametrize("least", [0.4, 1e-12])
@pytest.mark.parametrize(
    "route, share, kernels",
    [
        ("few cells", 0, ["small_total"]),
        ("many cells", 0.15, ["total"]),
        ("by row", 0.15, 2 * ["mahalanobis"] + 2 * ["mahalanobis_pullback"]),
    ],
)
def test_likelihoods_keep_their_digits(monkeypatch, route, share, kernels, least):
    if route == "many cells":
        monkeypatch.setattr("fa_pymc.graph.likelihood.FEW_CELLS", 0)
    point = random_parameters(6, 3, 1)
    rows = with_gaps(point.simulate(30), share)
    mean, loadings, log_psi = pt.dvector(), pt.dmatrix(), pt.dvector()
    block = mean, loadings, pt.exp(log_psi)
    dist = fa.FactorStudentT.dist(5, *block) if route == "by row" else fa.FactorNormal.dist(*block)
    psi = np.concatenate([point.uniquenesses[2:], [least, least]])
    at = {mean: point.mean, loadings: point.loadings, log_psi: np.log(psi)}
    assert compare(pm.logp(dist, pt.constant(rows)).sum(), at, 1e-8) == kernels


def test_a_built_model_calls_each_kernel_once():
    model = fa.build_model(HS, THREE + "\nfourth =~ x1 + x4 + x7")
    rng, start = np.random.default_rng(0), model.initial_point()
    at = {v: start[v.name] + rng.normal(0, 0.3, start[v.name].shape) for v in model.value_vars}
    assert compare(model.logp(), at) == [
        "log_determinant",
        "small_total",
        "times_cholesky",
        "times_cholesky_pullback",
        "unit_rows",
        "unit_rows_pullback",
    ]


@pytest.mark.parametrize("k", [1, 4])
def test_loadings_with_either_sign_of_each_determinant(k):
    with pm.Model() as model:
        loadings = fa.Loadings("L", HS.iloc[:, :9], k)
    [z], rng = model.value_vars, np.random.default_rng(0)
    transform, size = model.rvs_to_transforms[loadings], len(model.initial_point()[z.name])
    total = pt.sum(rng.normal(size=(9, k)) * transform.backward(z)) + 2 * transform.log_jac_det(z)
    outputs = [total, pt.grad(total, z)]
    ours, graph = (pytensor.function([z], outputs, mode=mode) for mode in (KERNELS, GRAPH))
    assert "rotation_free_pullback" in kernels_of(ours)
    for at in rng.normal(size=(16, size)):
        assert_allclose(np.hstack(ours(at)), np.hstack(graph(at)), 1e-7, 1e-9)


def test_residuals_as_factors():
    correlation, weights = pt.dmatrix(), np.random.default_rng(0).normal(size=(4, 4))
    root, left = residuals_as_factors(pt.constant(weights[0] ** 2), correlation)
    at = {correlation: HS.iloc[:, :4].corr().to_numpy()}
    assert "trace_of_inverse" in compare(pt.sum(weights * root) + left.sum(), at)


def test_second_derivatives_come_from_the_graph():
    point, x = random_parameters(3, 1, 0), pt.dvector()
    dist = fa.FactorNormal.dist(x[6:], x[:3, None], x[3:6])
    gradient = pt.grad(rewrite_pregrad(pm.logp(dist, point.simulate(9)).sum()), x)
    direction, at = np.random.default_rng(0).normal(size=9), point.point.ravel()
    function = pytensor.function([x], [gradient, pt.grad(gradient @ direction, x)], mode=KERNELS)
    expected = numeric_jacobian(lambda v: function(v)[0], at) @ direction
    assert_allclose(function(at)[1], expected, atol=1e-6)


def test_under_numba_any_layout_serves_and_wrong_shapes_are_refused():
    matrix, covariance = pt.dmatrix(), pt.dmatrix()
    function = pytensor.function([matrix, covariance], times_cholesky(matrix, covariance), "NUMBA")
    assert kernels_of(function) == ["times_cholesky"]
    values, proper = np.arange(12.0).reshape(2, 6).T[::2], np.array([[2.0, 1], [1, 3]])
    copy = pickle.loads(pickle.dumps(function))
    assert_allclose(copy(values, proper), values @ np.linalg.cholesky(proper))
    assert np.isnan(function(values, np.ones((2, 2)))).all()
    with pytest.raises(ValueError, match="do not match"):
        function(values, np.eye(3))
