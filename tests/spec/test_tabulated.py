import json
import pickle

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import fa_pymc as fa
from fa_pymc.sampling.kernels.common import as_positive, positive_log_density

VALUES = np.array([0.0101, 0.2, 0.31, 0.77, 0.999])
CASES = {
    "inverse gamma": (lambda: pm.InverseGamma.dist(1.1, 0.05), stats.invgamma(1.1, scale=0.05)),
    "narrow": (lambda: pm.Gamma.dist(1e3, 2e3), stats.gamma(1e3, scale=5e-4)),
    "half normal": (lambda: pm.HalfNormal.dist(0.7), stats.halfnorm(scale=0.7)),
    "uniform": (lambda: pm.Uniform.dist(0.01, 1.2), stats.uniform(0.01, 1.19)),
    "u-shaped": (lambda: pm.Beta.dist(0.6, 0.7), stats.beta(0.6, 0.7)),
    "kinked": (lambda: pm.Triangular.dist(0, 1, 0.3), stats.triang(0.3)),
    "truncated": (lambda: pm.Truncated.dist(pm.Cauchy.dist(0, 1), lower=0), stats.halfcauchy()),
    "squared": (lambda: pm.HalfNormal.dist(1) ** 2, stats.chi2(1)),
}


@pytest.mark.parametrize("case", CASES)
def test_density_derivatives_and_draws_are_scipys(case):
    make, truth = CASES[case]
    prior, step = fa.Priors(uniquenesses=make()).of_uniquenesses, 1e-7
    # PyMC keeps some constants in single precision.
    assert prior.log_densities(VALUES) == pytest.approx(truth.logpdf(VALUES), rel=1e-6, abs=1e-6)
    slopes = (truth.logpdf(VALUES + step) - truth.logpdf(VALUES - step)) / (2 * step)
    assert prior.gradient(VALUES) == pytest.approx(slopes, rel=1e-5, abs=1e-5)
    bends = (prior.gradient(VALUES - step) - prior.gradient(VALUES + step)) / (2 * step)
    assert prior.curvature(VALUES).diagonal() == pytest.approx(bends, rel=1e-4, abs=1e-4)
    assert np.ravel(prior.support) == pytest.approx(truth.support())
    draws = prior.draw(np.random.default_rng(0), (5000, 2))
    assert stats.kstest(draws.ravel(), truth.cdf).pvalue > 0.01

    compiled = [positive_log_density(as_positive(prior), 0, value) for value in VALUES]
    expected = np.column_stack([prior.log_densities(VALUES), prior.gradient(VALUES)])
    assert np.array(compiled) == pytest.approx(expected, rel=1e-12, abs=1e-12)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: pm.Normal.dist(1, 0.1), "must be positive"),
        (lambda: pm.Uniform.dist(-0.1, 1), "must be positive"),
        (lambda: pm.HalfFlat.dist(), "integrate to 1"),
        (lambda: pm.Poisson.dist(2), "continuous"),
        (lambda: pm.Dirichlet.dist([1.0, 1.0]), "independent"),
        (lambda: pm.Gamma.dist(2, pm.Gamma.dist(2, 2)), "must be numbers"),
        (lambda: pm.Gamma.dist(-1, 2), "Check its parameters"),
        (lambda: pm.Mixture.dist([0.5, 0.5], pm.Uniform.dist([0, 2], [1, 3])), "gap"),
        (
            lambda: pm.Mixture.dist([0.5, 0.5], pm.LogNormal.dist([-0.9, -0.5], 0.02)),
            "separate modes",
        ),
        (lambda: pm.Gamma, "must be a PyMC distribution"),
        (lambda: stats.gamma(2), "must be a PyMC distribution"),
    ],
)
def test_what_cannot_be_a_prior_is_refused(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        fa.Priors(uniquenesses=make())


def test_a_prior_survives_as_numbers_and_goes_back_into_pymc():
    priors = fa.Priors(uniquenesses=pm.Beta.dist(2, [1.0, 2, 3, 4, 5]))
    copy = fa.Priors(**json.loads(json.dumps(priors.to_dict())))
    assert copy == priors == pickle.loads(pickle.dumps(priors)) != fa.Priors()
    assert b"pytensor" not in pickle.dumps(priors)
    with pm.Model(coords={"indicator": range(5)}):
        variable = copy.of_uniquenesses.to_pymc("psi", dims="indicator")
    logp = pm.logp(variable, VALUES).eval(mode="FAST_COMPILE")
    assert logp == pytest.approx(stats.beta(2, [1, 2, 3, 4, 5]).logpdf(VALUES), abs=1e-9)


def test_peaks_that_overlap_are_accepted():
    mixture = pm.Mixture.dist([0.5, 0.5], pm.LogNormal.dist([-2, 0], 0.4))
    valley = fa.Priors(uniquenesses=mixture).of_uniquenesses.deepest_valley
    assert valley == pytest.approx(0.5 / 0.4**2 - np.log(2), abs=1e-3)


def test_a_vague_prior_prints_no_quantile_that_is_out_of_reach():
    assert "median" not in repr(fa.Priors(uniquenesses=pm.InverseGamma.dist(0.001, 0.001)))
