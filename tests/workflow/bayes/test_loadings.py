import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import expm

import fa_pymc as fa
from tests.helpers import BIFACTOR, HS, numeric_jacobian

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
    """With the rotations as further coordinates, it is an ordinary change of variables."""
    scale = np.linspace(1, 2, 9)[:, None]
    backward, logp, forward, start = coordinates(scale=scale)
    assert len(start) == 27 - 3

    def rotated(x):
        skew = np.zeros((3, 3))
        skew[np.triu_indices(3, 1)] = x[-3:]
        return (backward(x[:-3]) @ expm(skew - skew.T)).ravel()

    constants = []
    for z in np.random.default_rng(0).normal(size=(3, 24)):
        jacobian = np.linalg.slogdet(numeric_jacobian(rotated, np.pad(z, (0, 3)), 1e-4)).logabsdet
        constants.append(logp(z) - stats.norm(0, scale).logpdf(backward(z)).sum() - jacobian)
        assert_allclose(forward(backward(z) @ stats.ortho_group.rvs(3, random_state=0)), z)
    assert np.ptp(constants) < 1e-6


def test_explored_rotations_are_uniform_and_independent_of_the_rest():
    backward, logp, forward, start = coordinates(explore_rotations=True)
    pinned_backward, pinned_logp, _, _ = coordinates()
    rng, rotation = np.random.default_rng(0), stats.ortho_group.rvs(3, random_state=0)
    (first, second), square = rng.normal(size=(2, 24)), rng.normal(size=(3, 3))
    at, turned = np.append(first, square), np.append(first, square @ rotation)
    assert_allclose(backward(turned), backward(at) @ rotation)
    assert_allclose(logp(turned), logp(at))
    assert_allclose(
        logp(at) - logp(np.append(second, square)), pinned_logp(first) - pinned_logp(second)
    )
    assert_allclose(backward(start), pinned_backward(np.zeros(24)))
    assert_allclose(backward(forward(backward(at))), backward(at))


@pytest.mark.parametrize(
    "use",
    [
        lambda L: L * BIFACTOR,
        lambda L: L * pm.HalfCauchy("local", 1, shape=(9, 3)),
        lambda L: L @ np.linalg.cholesky(0.5 + 0.5 * np.eye(3)),
        lambda L: L[:, :2],
    ],
)
def test_a_covariance_that_rotation_changes_is_refused(use):
    with pm.Model(), pytest.raises(ValueError, match="Rotating L changes"):
        fa.FactorNormal("y", 0, use(fa.Loadings("L", ROWS, 3)), 1, observed=ROWS)


def test_uniquenesses_may_follow_the_communalities_but_not_one_factor():
    with pm.Model():
        loadings = fa.Loadings("L", ROWS, 3)
        fa.FactorNormal("y", 0, loadings, 1 / (1 + (loadings**2).sum(axis=1)))
        with pytest.raises(ValueError, match="Rotating L changes"):
            fa.FactorNormal("z", 0, loadings, 1 + loadings[:, 0] ** 2)


def test_covariances_that_rotation_keeps_are_accepted():
    with pm.Model() as model:
        loadings = fa.Loadings("L", ROWS, 3, scale=pm.HalfNormal("s"), dims=("test", "factor"))
        fa.FactorNormal("scaled", 0, pm.HalfNormal("sd", shape=9)[:, None] * loadings, 1)
        with_outcome = pt.concatenate([loadings, pm.Normal("beta", shape=3)[None]])
        fa.FactorStudentT("joint", 5, 0, with_outcome, 1)
        exact = fa.Loadings("exact", ROWS, 3, explore_rotations=True)
        fa.FactorNormal("any", 0, exact * BIFACTOR, 1)
    assert np.isfinite(model.compile_logp(**FAST)(model.initial_point()))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"scale": [1, 2, 3]}, "a scale for each factor"),
        ({"scale": np.ones((9, 3)).cumsum(axis=1)}, "a scale for each factor"),
        ({"scale": 0}, "positive"),
        ({"dims": ("factor", "test")}, "has length 3"),
    ],
)
def test_bad_arguments(options, message):
    with pm.Model(coords={"factor": range(3)}), pytest.raises(ValueError, match=message):
        fa.Loadings("L", ROWS, 3, **options)
