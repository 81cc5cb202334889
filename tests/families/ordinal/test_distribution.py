"""Single ordinal observations, for responses with any means, covariances and covariates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fa_pymc.data.items import Coding
from fa_pymc.families.distribution import ParameterDraws
from fa_pymc.families.ordinal.distribution import OrdinalDistribution
from fa_pymc.spec.matrices import Matrices, Reduction

# Three items, a continuous indicator and a covariate, which is also the second factor.
CODING = Coding(("a", "b", "c", "y", "x"), ((1, 2, 3),) * 3 + ((), ()))
DISTRIBUTION, CORRELATED = OrdinalDistribution(CODING), np.array([0, 1])
THRESHOLDS = np.array([[-0.5, 0.8], [0.0, 1.5], [-1.0, 0.3]])
ROWS = np.array(
    [[0, 0, 1, -0.5, -1.0], [2, 1, 2, 1.5, 2.0], [0, 2, 0, np.nan, 0.3], [np.nan, 1, 1, 0.2, 1.2]]
)


def matrices(slope):
    """With a factor mean, a residual covariance, and a direct effect of the covariate."""
    return Matrices(
        loadings=np.array([[0.9, 0], [0.7, 0], [1.1, 0.4], [0.6, 0], [0, 1]]),
        higher_order=np.array([[0, slope], [0, 0]]),
        disturbance_covariance=np.diag([1.3, 0.8]),
        uniquenesses=np.array([0.6, 0.9, 0.5, 0.4, 1e-8]),
        residual_covariance=np.array([[0, 0.3], [0.3, 0]]),
        intercepts=np.array([0.2, 0, -0.3, 0.1, 0]),
        factor_intercepts=np.array([0.4, 0.2]),
    )


def draws_at(slopes):
    batch = Matrices(*map(np.array, zip(*map(matrices, slopes))))
    thresholds = np.pad(THRESHOLDS, [(0, 2), (0, 0)], constant_values=np.nan)
    own = {"thresholds": np.tile(thresholds, (len(slopes), 1, 1))}
    return ParameterDraws(Reduction.of(batch, CORRELATED).point, own, covariates=(4,))


def density(row, slope):
    """That of the continuous cells, times the chance of the answers' rectangle given them."""
    mean, covariance = matrices(slope).mean(), matrices(slope).covariance(CORRELATED)
    seen = np.flatnonzero(~np.isnan(row))
    items, others = seen[seen < 3], seen[seen >= 3]
    of_others, between = covariance[np.ix_(others, others)], covariance[np.ix_(items, others)]
    regression = between @ np.linalg.inv(of_others)
    given = stats.multivariate_normal(
        mean[items] + regression @ (row[others] - mean[others]),
        covariance[np.ix_(items, items)] - regression @ between.T,
        seed=0,
    )
    cuts = np.column_stack([np.full(3, -20), THRESHOLDS, np.full(3, 20)])
    answers = row[items].astype(int)
    chance = given.cdf(cuts[items, answers + 1], lower_limit=cuts[items, answers])
    return chance * stats.multivariate_normal(mean[others], of_others).pdf(row[others])


def chances_of_first_answer(row, slope):
    each = np.array([density(np.r_[answer, row[1:]], slope) for answer in range(3)])
    return each / each.sum()


def test_each_rows_density_is_that_of_its_rectangle():
    slopes = [0.4, 0.5, 0.6]
    expected = np.log([[density(row, slope) for row in ROWS] for slope in slopes])
    assert_allclose(DISTRIBUTION.log_density(ROWS, draws_at(slopes))[0], expected, atol=0.01)


def test_missing_answers_are_drawn_given_their_rows():
    rows, rng = np.tile(ROWS[3], (200, 1)), np.random.default_rng(0)
    filled = DISTRIBUTION.draw_missing(rows, draws_at([0.4, 0.6] * 30), rng)
    shares = np.bincount(filled[..., 0].astype(int).ravel()) / filled[..., 0].size
    expected = np.mean([chances_of_first_answer(ROWS[3], slope) for slope in (0.4, 0.6)], axis=0)
    assert_allclose(shares, expected, atol=0.015)


def test_replicates_keep_the_covariates_and_follow_them():
    rows = np.tile(ROWS[1], (20_000, 1))
    (new,) = DISTRIBUTION.replicate(rows, draws_at([0.5]), np.random.default_rng(0))
    assert new[:, 4] == pytest.approx(2.0)
    expected = chances_of_first_answer(np.r_[[np.nan] * 4, 2.0], 0.5)
    assert_allclose(np.bincount(new[:, 0].astype(int)) / len(new), expected, atol=0.012)
