import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import expm

import fa_pymc as fa
from tests.helpers import HS, numeric_jacobian

FAST = {"mode": "FAST_COMPILE"}
ROWS = HS * np.linspace(1, 5, 9)


def coordinates(**options):
    """The map z → Λ, the model's log density of z, the inverse map, and the size of z."""
    with pm.Model() as model:
        loadings = fa.Loadings("L", ROWS, 3, **options)
    transform, z, matrix = model.rvs_to_transforms[loadings], pt.dvector(), pt.dmatrix()
    [(name, start)], logp = model.initial_point().items(), model.compile_logp(**FAST)
    backward = pytensor.function([z], transform.backward(z), **FAST)
    forward = pytensor.function([matrix], transform.forward(matrix), **FAST)
    return backward, lambda at: logp({name: at}), forward, start


def test_the_density_of_the_coordinates_is_that_of_normal_loadings():
    """With G near the rotations and the sign held, it is an ordinary change of variables."""
    scale = np.linspace(1, 2, 27).reshape(9, 3)
    backward, logp, _, _ = coordinates(scale=scale)
    rng, constants = np.random.default_rng(0), []
    for triangle, square in zip(rng.normal(size=(3, 24)), stats.ortho_group.rvs(3, 3, rng)):

        def z_at(x, square=square):
            skew = np.zeros((3, 3))
            skew[np.triu_indices(3, 1)] = x[-3:]
            return np.r_[x[:-3], (square @ expm(skew - skew.T)).ravel(), 1]

        x = np.pad(triangle, (0, 3))
        jacobian = numeric_jacobian(lambda x: backward(z_at(x)).ravel(), x, 1e-4)
        expected = stats.norm(0, scale).logpdf(backward(z_at(x))).sum()
        constants.append(logp(z_at(x)) - expected - np.linalg.slogdet(jacobian).logabsdet)
    assert np.ptp(constants) < 1e-6


def test_rotations_and_reflections_are_uniform_and_independent_of_the_rest():
    backward, logp, forward, _ = coordinates()
    rng, rotation = np.random.default_rng(0), stats.special_ortho_group.rvs(3, random_state=0)
    (first, second), square = rng.normal(size=(2, 24)), rng.normal(size=(3, 3))
    at, turned = np.r_[first, square.ravel(), 1], np.r_[first, (square @ rotation).ravel(), 1]
    reflected = np.r_[first, square.ravel(), -1]
    assert_allclose(backward(turned), backward(at) @ rotation)
    assert_allclose(backward(reflected), backward(at) * [1, 1, -1])
    assert_allclose([logp(turned), logp(reflected)], logp(at))
    other = np.r_[rng.normal(size=9), 2]
    assert_allclose(
        logp(at) - logp(np.r_[second, at[24:]]),
        logp(np.r_[first, other]) - logp(np.r_[second, other]),
    )
    for z in (at, reflected):
        assert_allclose(backward(forward(backward(z))), backward(z))
    singular = np.array([square[0], square[1], square[0] + square[1]])
    before, after = (np.r_[first, (singular + e * np.eye(3)).ravel(), 1] for e in (-1e-4, 1e-4))
    assert_allclose(backward(before), backward(after), atol=0.01)


def covariate_model(loadings, k, effect):
    """A covariate acts on the last factor alone, with a coefficient that is positive."""
    rng, truth = np.random.default_rng(0), np.array([[0.8, 0.7, 0.7, 0.1, 0], [0, 0.1, 0.3, 1, 1]])
    x, factors = rng.normal(size=200), rng.normal(size=(200, k))
    factors[:, -1] += effect * x
    rows = factors @ truth[:k] + 0.6 * rng.normal(size=(200, 5))
    with pm.Model() as model:
        L = pm.Normal("L", shape=(5, k)) if loadings is None else loadings("L", rows, k)
        slope = pm.Gamma("slope", 2, 2, initval=0.5)
        fa.FactorNormal("y", slope * x[:, None] * L[:, -1], L, 0.36, observed=rows)
    return model


@pytest.mark.parametrize("k, effect", [(1, 0.5), (1, -0.5), (2, 0.5)])
def test_a_covariate_on_one_factor_has_the_mode_of_normal_loadings(k, effect):
    ours, plain = (
        fa.find_map(covariate_model(loadings, k, effect), n_starts=2, compile_kwargs=FAST)
        for loadings in (fa.Loadings, None)
    )
    assert_allclose([ours.logp, ours["slope"]], [plain.logp, plain["slope"]], rtol=1e-5)
    assert_allclose(ours["L"][:, -1], plain["L"][:, -1], atol=1e-4)
    assert not ours.flat_directions


def test_a_mode_is_flat_along_the_rotations_alone():
    with pm.Model():
        fa.FactorNormal("y", HS.mean().to_numpy(), fa.Loadings("L", HS, 3), 0.5, observed=HS)
        mode = fa.find_map(n_starts=1, compile_kwargs=FAST)
    assert len(mode.flat_directions) == 3


def test_only_a_shallow_valley_keeps_a_chain_from_the_sign_that_the_model_favours():
    with pm.Model() as model:
        loadings = fa.Loadings("L", HS, 1)
        pm.Potential("sign", pt.switch(loadings[0, 0] > 0, 0, -50))
    [(name, start)], logp = model.initial_point().items(), model.compile_logp(**FAST)
    heights = [logp({name: np.r_[start[:-1], sign]}) for sign in np.linspace(-3, 3, 13)]
    assert_allclose(abs(heights[0] - heights[-1]), 50)
    assert min(heights[0], heights[-1]) - min(heights) < 4


@pytest.mark.parametrize(
    "options, message",
    [
        ({"scale": [1, 2]}, "scale must be one value"),
        ({"scale": np.ones((3, 9))}, "scale must be one value"),
        ({"scale": 0}, "positive"),
        ({"dims": ("factor", "test")}, "has length 3"),
    ],
)
def test_bad_arguments(options, message):
    with pm.Model(coords={"factor": range(3)}), pytest.raises(ValueError, match=message):
        fa.Loadings("L", ROWS, 3, **options)
