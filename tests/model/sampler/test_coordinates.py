"""The compiled likelihood in chunks, and coordinates that follow a posterior along its ridges."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.sampling import density
from fa_pymc.sampling.density import Parameterization, constrained_density, prior_density
from tests.helpers import BFI, HS, QUIET, numeric_jacobian

TWO = "v =~ x1 + x2 + x3\nt =~ x4 + x5 + x6\n"
OPEN_SCALE = TWO.replace("x1", "NA*x1")
IN_GROUPS = HS.assign(half=np.arange(len(HS)) % 2)
RIDGES = {
    "origin": TWO + "v ~ NA*1",
    "origin, above paths": TWO + "v ~ NA*1\nt ~ v\nx7 ~ t\nx8 ~ x7",
    "scale and origin": OPEN_SCALE + "v ~ NA*1\nv ~ t",
    "scale, in groups": fa.FactorModel(OPEN_SCALE, group="half", equal=["loadings"]),
    "two bends": TWO + "x1 ~~ x2\nx4 ~~ x5\nv ~~ 0*t",
}


def beyond_volume(posterior, z):
    """The log-Jacobian from θ to the quantities that have the priors."""
    volume = np.linalg.slogdet(numeric_jacobian(posterior.thetas, z))[1]
    return posterior.evaluate(z).log_jacobian - volume


@pytest.mark.parametrize("case", RIDGES)
def test_following_a_ridge_is_an_exact_change_of_variables(case):
    """The prior's own coordinates follow no ridge, and so give the Jacobian independently."""
    fit = fa.fit(IN_GROUPS, RIDGES[case], priors=fa.Priors(1.0), n_starts=1)
    problem = fit.problem
    posterior = constrained_density(problem, fit.theta, Parameterization(careful=True))
    plain = prior_density(problem.table, problem.priors, fit.theta)
    own = posterior.compiled.inputs.coordinates
    assert bool(len(own.origin.targets)) == ("origin" in case)
    assert (len(own.free_scales) > 1) == ("scale" in case)
    assert len(own.bends.directions) == 2 or "bends" not in case
    for z in np.random.default_rng(0).normal(size=(3, posterior.size)):
        value, gradient, theta, log_jacobian = posterior.evaluate(z)
        assert_allclose(value - log_jacobian, problem.log_density(theta)[0])
        expected = beyond_volume(plain, plain.locate(theta))
        assert_allclose(beyond_volume(posterior, z), expected, atol=1e-5)
        # A structural column leaves the value a rounding error near 1e-7, so the step is long.
        numeric = numeric_jacobian(lambda v: posterior.evaluate(v).value, z, step=2e-3)
        assert_allclose(gradient, numeric, atol=1e-4)
        assert_allclose(posterior.locate(theta), z, atol=1e-7)


@pytest.mark.parametrize(
    "text, most_runs, most_steps",
    [(TWO + "v ~ NA*1", 1, 10), (OPEN_SCALE, 1, 10), ("v =~ x1 + x2 + x3\nx1 ~~ x2", 2, 20)],
)
def test_a_ridge_takes_few_steps(text, most_runs, most_steps):
    tree = fa.sample(HS, text, draws=400, **QUIET)
    assert tree.attrs["mixed_well"]
    assert tree.attrs["sampler_runs"] <= most_runs
    assert tree.sample_stats["n_steps"].mean() < most_steps


@pytest.mark.parametrize("family", ["normal", "student"])
@pytest.mark.parametrize("cells", [1, 2500, 10**6])
def test_the_density_is_the_same_in_any_chunks(family, cells, monkeypatch):
    """Here both the chunks and the sets of columns are padded."""
    monkeypatch.setattr(density, "CHUNK_CELLS", cells)
    model = fa.FactorModel(2, family=family, ordinal=False)
    fit = fa.fit(BFI.iloc[:1500], model, priors=fa.Priors(), n_starts=1)
    posterior, rng = fit.family.sampler.density_at(fit.problem, fit.theta), np.random.default_rng(0)
    z, along = rng.normal(size=(2, posterior.size))
    value, gradient, theta, log_jacobian = posterior.evaluate(z)
    assert_allclose(value - log_jacobian, fit.problem.log_density(theta)[0], rtol=1e-12)
    ahead, behind = (posterior.evaluate(z + step * along).value for step in (1e-4, -1e-4))
    assert_allclose(gradient @ along, (ahead - behind) / 2e-4, rtol=1e-6)
