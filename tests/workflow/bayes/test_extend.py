"""The log prior of ordinal posteriors, and the log-likelihood where a uniqueness is zero."""

import arviz as az
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from tests.helpers import HS, QUIET
from tests.workflow.ordinal.cases import TWO, two_factors

SHORT = {"draws": 60, "tune": 60, "chains": 2, **QUIET}
pytestmark = pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning")


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
def test_power_scaling_flags_a_tight_prior_on_ordinal_loadings():
    def sensitivity(scale):
        options = SHORT | {"draws": 300, "priors": fa.Priors(loading_scale=scale)}
        tree = fa.sample(two_factors(300, 0), TWO, **options)
        return float(az.psense(tree, var_names=["communalities"])["communalities"].mean())

    assert sensitivity(0.1) > 2 * sensitivity(2.0)


def test_the_log_likelihood_is_accurate_where_a_uniqueness_is_zero():
    rows = HS[["x1", "x2", "x3", "x4"]]
    tree = fa.sample(rows, "f =~ x1 + x2 + x3\ng =~ x4\nx4 ~~ 0*x4", **SHORT)
    mean = tree.posterior["mean"][0, 5].to_numpy()
    dense = stats.multivariate_normal(mean, fa.covariance_draws(tree)[0, 5]).logpdf(rows)
    assert_allclose(tree.log_likelihood["y"][0, 5], dense, atol=1e-7)
