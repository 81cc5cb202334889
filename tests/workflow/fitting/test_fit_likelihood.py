import numpy as np
import pytest
from scipy import stats

import fa_pymc as fa
from tests.helpers import HS, SCHOOLS, THREE

GAPPY = SCHOOLS.assign(x1=SCHOOLS["x1"].where(np.arange(len(SCHOOLS)) % 7 > 0))


@pytest.mark.parametrize("family", ["normal", "student"])
def test_held_out_rows_have_the_density_of_the_fits_family(family):
    fit = fa.fit(HS[:250], fa.FactorModel(3, family=family), rotation="oblimin")
    dense = stats.multivariate_t(fit.mean, fit.covariance, df=fit.nu)
    for rows in (HS[250:], HS[-1:]):
        found = fa.log_likelihood(fit.standardized(), rows.iloc[:, ::-1])
        assert found == pytest.approx(dense.logpdf(rows).sum(), abs=1e-8)


@pytest.mark.parametrize("family", ["normal", "student"])
@pytest.mark.parametrize("extra", ["x2 ~~ x7", "age =~ x10\nx10 ~~ 0*x10"])
def test_the_fitted_rows_give_the_fits_own_value(family, extra):
    rows = GAPPY.assign(x10=np.random.default_rng(0).normal(size=len(GAPPY)))
    fit = fa.fit(rows, fa.FactorModel(f"{THREE}\n{extra}", group="school", family=family))
    assert fa.log_likelihood(fit, rows) == pytest.approx(fit.log_likelihood, abs=1e-6)
    parts = dict(list(rows.groupby("school")))
    assert fa.log_likelihood(fit, parts) == pytest.approx(fit.log_likelihood, abs=1e-6)


def test_moments_serve_a_gaussian_fit_only():
    moments = fa.Moments.from_covariance(HS.cov(), len(HS))
    fit = fa.fit(moments, "verbal =~ x4 + x5 + x6")
    assert fa.log_likelihood(fit.standardized(), moments) == pytest.approx(fit.log_likelihood)
    student = fa.fit(HS, fa.FactorModel(1, family="student"))
    with pytest.raises(ValueError, match="needs the raw data"):
        fa.log_likelihood(student, moments)
    with pytest.raises(ValueError, match="another family"):
        fa.score(student, HS)


def test_a_least_squares_fit_has_no_likelihood():
    answers = HS.gt(HS.median()).astype(int)
    with pytest.raises(ValueError, match="Give a posterior"):
        fa.log_likelihood(fa.fit(answers, 1), answers)
