"""One group's thresholds, slopes and correlations, and their covariance, against plain formulas."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import ndtr

from fa_pymc.data.items import Items
from fa_pymc.families.ordinal.normal_integrals import dependence
from fa_pymc.families.ordinal.statistics import Statistics

IS_ORDINAL = np.array([True, True, False, False, False, False])


def simulated(n, seed):
    """Two items and two continuous columns with missing cells, and two covariates."""
    rng = np.random.default_rng(seed)
    given = np.column_stack([rng.normal(3, 2, n), rng.random(n) < 0.4])
    common = (given - [3, 0]) @ [0.2, -0.5] + rng.standard_normal(n)
    values = common[:, None] + rng.standard_normal((n, 4))
    values[:, 0], values[:, 1] = np.digitize(values[:, 0], [-1, 0, 1]), values[:, 1] > 0
    values[rng.random((n, 4)) < 0.1] = np.nan
    return pd.DataFrame(np.hstack([values, given]), columns=[*"abcd", "age", "dummy"])


def statistics_of(rows, covariates=("age", "dummy"), **design):
    return Statistics.of(replace(Items.of(rows, IS_ORDINAL, **design), covariates=covariates))


def flattened(found):
    margins = found.margins
    return np.r_[
        found.correlations[np.triu_indices(6)],
        margins.intercepts / margins.scale,
        margins.thresholds[margins.threshold_places],
    ]


@pytest.mark.parametrize("rho", [-0.97, -0.92, -0.3, 0.0, 0.29, 0.75, 0.925])
def test_the_quadrature_gives_the_bivariate_normal(rho):
    points = 2 * np.random.default_rng(0).standard_normal((20, 2))
    normal = stats.multivariate_normal(cov=[[1, rho], [rho, 1]])
    excess, density = dependence(*points.T, rho)
    assert_allclose(excess + ndtr(points).prod(axis=1), normal.cdf(points), atol=1e-12)
    assert_allclose(density, normal.pdf(points), atol=1e-14)


@pytest.mark.parametrize("covariates", [(), ("age", "dummy")])
def test_a_whole_weight_counts_as_so_many_copies_in_one_cluster(covariates):
    rows, copies = simulated(200, 0), 1 + np.arange(200) % 3
    weighted = statistics_of(rows, covariates, weights=1.0 * copies)
    source = np.repeat(np.arange(200), copies)
    repeated = statistics_of(rows.iloc[source], covariates, clusters=source)
    assert_allclose(flattened(weighted), flattened(repeated), atol=1e-7)
    first, second = weighted.influence.root, repeated.influence.root
    assert_allclose(first.T @ first, second.T @ second * 199 / 200, atol=1e-8)


def test_an_items_slopes_and_thresholds_maximise_its_likelihood():
    rows = simulated(300, 1)
    margins, rows = statistics_of(rows).margins, rows.dropna(subset="a")
    answers, given = rows["a"].to_numpy(int), rows[["age", "dummy"]].to_numpy()

    def deviance(at):
        cuts, predicted = np.r_[-np.inf, at[:3], np.inf], given @ at[3:]
        return -np.log(ndtr(cuts[answers + 1] - predicted) - ndtr(cuts[answers] - predicted)).mean()

    best = optimize.minimize(deviance, [0, 0.6, 1.2, 0.1, -0.3], method="Nelder-Mead", tol=1e-8).x
    assert_allclose(margins.thresholds[0], best[:3], atol=1e-4)
    assert_allclose(margins.slopes[0] / margins.scale[4:], best[3:], atol=1e-4)


def test_the_influence_predicts_what_a_change_of_weights_does():
    """It rests on the information identity, and so holds only in large samples."""
    rows = simulated(20_000, 2)
    found = statistics_of(rows, clusters=np.arange(20_000) % 2)
    tilted = statistics_of(rows, weights=1 + 1e-3 * (np.arange(20_000) % 2))
    ratios = np.where(found.margins.is_covariate, 1, tilted.margins.scale / found.margins.scale)
    of_covariates = (found.margins.scale / tilted.margins.scale) ** found.margins.is_covariate
    units = ratios * of_covariates
    in_old_units = np.r_[np.outer(units, units)[np.triu_indices(6)], ratios, np.ones(4)]
    changes = (flattened(tilted) * in_old_units - flattened(found)) / 1e-3
    is_fitted = found.influence.variances > 0
    assert is_fitted.sum() == 6 + 2 + 8 + 2 + 4
    gaps = (changes - found.influence.root[1] / np.sqrt(2))[is_fitted]
    assert np.abs(gaps / np.sqrt(found.influence.variances[is_fitted])).max() < 0.03


def test_an_answer_that_a_dummy_rules_out_leaves_the_slopes_finite():
    rows = simulated(300, 3)
    assert not len(statistics_of(rows).margins.separated)
    rows.loc[rows["dummy"] == 1, "b"] = 0
    found = statistics_of(rows)
    assert found.margins.separated.tolist() == [1]
    assert -4 < found.margins.slopes[1, 1] / found.margins.scale[5] < -2


def test_a_covariate_that_is_constant_where_an_item_is_answered_is_named():
    rows = simulated(100, 4)
    rows.loc[rows["dummy"] == 1, "a"] = np.nan
    with pytest.raises(ValueError, match=r"slopes of a .* have it, dummy must vary"):
        statistics_of(rows)
