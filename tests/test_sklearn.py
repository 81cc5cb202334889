import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fa_pymc.sklearn import FactorAnalysis
from tests.helpers import HS, standard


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
