import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fa_pymc as fa
from fa_pymc.sklearn import FactorAnalysis
from tests.helpers import HS, standard, with_gaps


@pytest.mark.filterwarnings("ignore:Left out")
@parametrize_with_checks([FactorAnalysis()])
def test_conventions(estimator, check):
    check(estimator)


def test_it_is_the_same_fit(hs_fit):
    estimator = FactorAnalysis(3).set_output(transform="pandas").fit(HS)
    assert_allclose(estimator.score(HS) * 301, hs_fit.log_likelihood)
    assert_allclose(estimator.transform(HS), hs_fit.factor_scores(HS))
    assert list(estimator.transform(HS)) == [f"factoranalysis{i}" for i in range(3)]


def test_a_grid_search_finds_the_number_of_factors():
    rows = standard(np.kron(np.eye(2), np.full((6, 1), 0.7))).simulate(300)
    pipeline = make_pipeline(StandardScaler(), FactorAnalysis())
    search = GridSearchCV(pipeline, {"factoranalysis__n_factors": [1, 2, 4]}, cv=KFold(3)).fit(rows)
    assert search.best_params_ == {"factoranalysis__n_factors": 2}


def test_masked_cells_are_missing():
    gappy = with_gaps(HS, 0.05)
    masked = np.ma.array(np.nan_to_num(gappy, nan=50), mask=np.isnan(gappy))
    estimator, expected = FactorAnalysis(2).fit(masked), FactorAnalysis(2).fit(gappy)
    assert_allclose(estimator.components_, expected.components_)
    assert_allclose(estimator.transform(masked), expected.transform(gappy))
    assert_allclose(estimator.score(masked), expected.score(gappy))


@pytest.mark.parametrize("rotation", ["varimax", "oblimin", "promax"])
def test_the_components_give_the_covariance(hs_fit, rotation):
    estimator = FactorAnalysis(3, rotation=rotation).fit(HS)
    common = estimator.components_.T @ estimator.components_
    assert_allclose(common + np.diag(estimator.noise_variance_), hs_fit.covariance, atol=1e-8)
    assert_allclose(estimator.get_covariance(), hs_fit.covariance, atol=1e-8)


def test_a_code_stops_it_unless_it_is_real():
    coded = HS.mask(np.eye(301, 9, dtype=bool), 99)
    with pytest.raises(ValueError, match="99 in x1"):
        FactorAnalysis().fit(coded)
    assert_allclose(FactorAnalysis(real=[99]).fit(coded).mean_, coded.mean())


@pytest.mark.parametrize("n_rows", [1, 301])
def test_new_rows_are_screened_for_codes(n_rows):
    coded = HS.assign(x1=HS.x1.mask(HS.index % 50 == 0, -99))
    estimator, new = FactorAnalysis(2).fit(HS), coded.head(n_rows)
    for score in (estimator.transform, estimator.fit_.factor_scores):
        with pytest.raises(ValueError, match="-99 in x1"):
            score(new)
        assert len(score(fa.declare_real(new, [-99]))) == n_rows
    assert np.isfinite(FactorAnalysis(2, real=[-99]).fit(coded).score(new))
