import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fa_pymc as fa
from tests.helpers import (
    BIFACTOR,
    BOUNDARY,
    HS,
    QUIET,
    numeric_jacobian,
    random_parameters,
    second_factor_on,
)

TABLE = [
    ([[1]], 1, [0]),
    ([[1]] * 2, 1, [0, 1]),
    ([[1]] * 3, 0, []),
    ([[1], [1], [0]], 1, [0, 1]),
    ([[1, 1]] * 4, 1, [0, 1, 2, 3]),
    ([[1, 1]] + [[1, 0]] * 6, 1, [0]),
    ([[1, 1]] * 2 + [[1, 0]] * 5, 1, [0, 1]),
    ([[1, 1]] * 3 + [[1, 0]] * 4, 0, []),
]


def jacobian(point):
    def covariance(x):
        return fa.Parameters(
            *point.point.unravel(np.append(x, point.point.mean))[:2]
        ).covariance.ravel()

    return numeric_jacobian(covariance, np.append(point.loadings, point.uniquenesses)).T


@pytest.mark.parametrize("mask, n_structural, unidentified", TABLE)
@given(seed=st.integers(0, 10_000))
@example(seed=809)  # at p = 4, k = 2, one uniqueness moves by under 1e-4 of the others
def test_the_identification_table_in_any_rotation_and_units(mask, n_structural, unidentified, seed):
    rng, (p, k) = np.random.default_rng(seed), np.shape(mask)
    loadings = rng.uniform(0.4, 0.9, (p, k)) * mask @ np.linalg.qr(rng.normal(size=(k, k)))[0]
    units = 10 ** rng.uniform(-2, 2, p)
    found = fa.identify(
        fa.Parameters(loadings * units[:, None], rng.uniform(0.3, 0.8, p) * units**2)
    )
    assert (found.n_rotational, found.n_structural) == (k * (k - 1) // 2, n_structural)
    assert found.unidentified == unidentified
    assert found.anderson_rubin == (not unidentified)


@pytest.mark.parametrize(
    "mask, as_pattern",
    [(mask, False) for mask, _, _ in TABLE]
    + [([[1, 0]] * 6, False), ([[1, 0, 0]] * 6, False), ([[1, 1, 1]] * 5, False)]
    + [(BIFACTOR, True), (np.tri(7, 3), True), ([[1, 1, 0]] * 5 + [[0, 0, 1]] * 2, True)],
)
def test_directions_span_the_null_space_of_the_dense_jacobian(mask, as_pattern):
    base = random_parameters(*np.shape(mask), 0)
    point = fa.Parameters(base.loadings * mask, base.uniquenesses)
    found, dense = fa.identify(point, pattern=mask if as_pattern else None), jacobian(point)
    free = np.append(
        np.ravel(mask) == 1 if as_pattern else np.ones(np.size(mask), bool), [True] * len(mask)
    )
    nullity = free.sum() - np.linalg.matrix_rank(dense[:, free], 1e-7)
    assert found.n_rotational + found.n_structural + found.n_singular == nullity
    vectors = np.array([np.append(d.loadings, d.uniquenesses) for d in found.directions]).reshape(
        -1, len(free)
    )
    assert_allclose(vectors @ dense.T, 0, atol=1e-7)
    assert_allclose(vectors[:, ~free], 0, atol=1e-9)
    assert np.linalg.matrix_rank(vectors) == len(vectors)


@pytest.mark.parametrize("m, flagged", [(2, [0, 1]), (4, [])])
def test_a_two_variable_factor_is_flagged_and_a_four_variable_one_is_not(m, flagged, few_extras):
    for seed in range(10):
        assert fa.identify(fa.fit(second_factor_on(m).simulate(800, seed), 2)).weak == flagged
    found = fa.identify(fa.sample(second_factor_on(m).simulate(800), 2, **QUIET))
    assert (found.weak, found.unidentified, found.overfactored) == (flagged, [], False)
    for direction in found.of_kind("weak"):
        assert direction.spread_to_pinned > 3
        assert 0.1 < direction.spread_to_prior < 1
        assert "One factor loads mainly on 0 and 1." in str(found)


def test_holzinger_swineford_supports_three_factors(hs_fit, hs_posterior, few_extras):
    for result in (hs_fit, hs_posterior):
        found = fa.identify(result)
        assert (found.n_supported, found.weak, found.unidentified) == (3, [], [])
    for result in (fa.fit(HS, 5), fa.sample(HS, 5, draws=500, **QUIET)):
        found = fa.identify(result)
        assert (found.n_supported, found.overfactored) == (3, True)
        assert len(found.of_kind("singular")) == 2
    surplus = found.project().sel(direction=[f"variance due to factor {i}" for i in (4, 5)])
    assert surplus.mean() < 0.3  # the third factor has about 1


def test_variables_never_observed_together_leave_a_direction_open():
    rows = random_parameters(4, 1, 0).simulate(400)
    rows[:200, :2] = rows[200:, 2:] = np.nan
    assert fa.identify(fa.fit(rows, 1, n_starts=2)).n_structural == 2


def test_two_hundred_variables():
    loadings = random_parameters(200, 10, 0).loadings.copy()
    loadings[2:, 9] = 0
    found = fa.identify(fa.Parameters(loadings, np.ones(200)))
    assert (found.n_rotational, found.unidentified) == (45, [0, 1])


def test_walks_keep_the_covariance():
    point = second_factor_on(2, p=7)
    rotation, ridge = (
        fa.walk(point, direction, steps=9) for direction in fa.identify(point).directions
    )
    for path in (rotation, ridge):
        assert_allclose(
            [step.covariance for step in path.parameters], [point.covariance] * 9, atol=1e-6
        )
        assert_allclose(
            path.log_likelihood, -stats.multivariate_normal(cov=point.covariance).entropy()
        )
    assert_allclose(rotation.parameters[4].loadings, -point.loadings, atol=1e-12)
    psi = np.array([step.uniquenesses[:2] for step in ridge.parameters])
    assert_allclose((0.64 - psi).prod(axis=1), 0.36**2, atol=1e-6)
    assert np.ptp(psi[:, 0]) > 0.3


def test_a_weak_direction_is_walked_within_its_interval():
    fit = fa.fit(second_factor_on(2).simulate(800), 2)
    path = fa.walk(fit, fa.identify(fit).of_kind("weak")[0], steps=7)
    assert np.ptp(path.positions) > 0.2
    assert (fit.log_likelihood - path.log_likelihood < 1.93).all()


def test_profile_intervals_against_a_dense_optimiser():
    rows = HS[["x1", "x2", "x3", "x9"]] * 10
    fit = fa.fit(rows, 1)
    found, centred = fa.profile(fit, "x3", steps=8), rows - rows.mean()

    def height(psi):
        def loss(x):
            covariance = np.outer(x[:4], x[:4]) + np.diag(np.insert(x[4:] ** 2, 2, psi))
            return -stats.multivariate_normal(cov=covariance).logpdf(centred).sum()

        return -optimize.minimize(loss, np.full(7, 7.0)).fun

    assert_allclose(
        [2 * (fit.log_likelihood - height(end)) for end in found.interval], 3.8415, atol=1e-3
    )
    assert_allclose(found.positions[0], 1e-6 * rows.x3.var(ddof=0))
    assert_allclose(found.log_likelihood[0], height(found.positions[0]), atol=1e-4)
    assert fa.profile(
        fa.fit(fa.Moments.from_covariance(BOUNDARY, 100), 1), 0, steps=6
    ).reaches_floor


def test_a_variable_seen_twice_is_weak():
    rows = HS.assign(x4=HS.x4.where(HS.index < 2))
    assert "x4" in fa.identify(fa.fit(rows, 3, n_starts=3)).weak
