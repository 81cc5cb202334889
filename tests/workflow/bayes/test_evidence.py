"""The marginal likelihood, against estimates that share no code with it."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import fa_pymc as fa
from fa_pymc.sampling import bridge
from fa_pymc.workflow.bayes import evidence as module
from tests import dense_evidence
from tests.helpers import HS, QUIET, THREE, with_gaps
from tests.workflow.ordinal.cases import two_factors

SHORT = {"draws": 500, "chains": 2, **QUIET}
FOUR = HS[["x4", "x5", "x1", "x3"]]

pytestmark = pytest.mark.usefixtures("few_extras")


@pytest.mark.parametrize("case", dense_evidence.CASES)
def test_against_importance_sampling_on_dense_formulas(case):
    data, model, dense, groups = dense_evidence.CASES[case]
    found = fa.evidence(fa.sample(data, model, **QUIET))
    expected, error = dense_evidence.log_evidence(dense, groups)
    assert found.error < 0.05 and error < 0.05
    assert found.log_evidence == pytest.approx(expected, abs=0.15)


def test_probabilities_of_k_with_a_surplus_factor():
    """The values are by annealed importance sampling, ± 0.05."""
    expected = np.array([-3873.21, -3834.89, -3834.67])
    table = fa.compare(HS, [2, 3, 4], evidence=True, loo=False, **QUIET).loc[[2, 3, 4]]
    assert_allclose(table["log_evidence"], expected, rtol=0, atol=0.2)
    assert_allclose(table["probability"], special.softmax(expected), atol=0.05)
    assert "Halving or doubling" in " ".join(table.attrs["verdict"])


@pytest.mark.parametrize("case", ["saturated", "twin columns", "scales", "bounded"])
def test_against_the_mean_likelihood_of_prior_draws(case):
    """With few rows that is exact enough, and it needs no count of rotations, signs or modes."""
    rng, size = np.random.default_rng(0), 100_000
    rows = FOUR.head(12).to_numpy()
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    model, priors, scales = 3, fa.Priors(loading_scale=0.5), np.full((4, 3), 0.5)
    uniquenesses = rng.gamma(2, 0.5, (size, 4))
    if case == "twin columns":
        model = np.array([[1, 1, 0], [1, 1, 0], [1, 1, 1], [0, 0, 1]]) == 1
        scales = scales * model
    elif case == "scales":
        scales = np.repeat([[1, 0.3], [0.3, 1]], 2, axis=0)
        model, priors = 2, fa.Priors(loading_scale=scales)
    elif case == "bounded":
        priors = fa.Priors(loading_scale=0.5, uniquenesses=pm.Uniform.dist(0.2, 0.9))
        uniquenesses = rng.uniform(0.2, 0.9, (size, 4))
    loadings = scales * rng.standard_normal((size, *scales.shape))
    covariances = loadings @ loadings.mT + uniquenesses[..., None] * np.eye(4)
    heights = dense_evidence.log_likelihood(rows, None, covariances)
    found = fa.evidence(fa.sample(rows, model, priors=priors, **SHORT))
    assert found.log_evidence == pytest.approx(special.logsumexp(heights) - np.log(size), abs=0.15)


@settings(max_examples=3)
@given(st.permutations(range(9)), st.floats(0.01, 100))
def test_units_add_their_jacobian_and_order_nothing(hs_posterior, order, unit):
    found = fa.evidence(fa.sample(unit * HS.iloc[:, order] + 7, 3, **SHORT))
    expected = fa.evidence(hs_posterior).log_evidence - HS.size * np.log(unit)
    assert found.log_evidence == pytest.approx(expected, abs=0.1)


def test_forms_that_share_no_variable_have_the_product_of_their_evidences():
    """Each form's sign is open, so the whole has two separate modes."""
    first, second = HS.iloc[:150, :3], HS.iloc[150:, 3:6]
    whole, *parts = (
        fa.evidence(fa.sample(rows, 1, priors=fa.Priors(loading_scale=1), **SHORT)).log_evidence
        for rows in (first.join(second, how="outer"), first, second)
    )
    assert whole == pytest.approx(sum(parts), abs=0.1)


def test_sensitivity_is_what_other_priors_give():
    rows, text = HS.iloc[:60, :6], THREE.rsplit("speed")[0]

    def under(**changed):
        priors = fa.Priors(**{"loading_scale": 1} | changed)
        return fa.evidence(fa.sample(rows, text, priors=priors, **QUIET))

    own = under()
    for prior, changed in [
        ("loadings", {"loading_scale": 0.5}),
        ("uniquenesses", {"uniqueness_rate": 4}),
        ("correlations", {"lkj_eta": 2}),
    ]:
        change = under(**changed).log_evidence - own.log_evidence
        assert own.sensitivity.loc[prior, "halved"] == pytest.approx(change, abs=0.1)


@pytest.mark.parametrize("size, most_gradients", [(3, 0), (60, 1e6)])
def test_the_bridge_covers_a_skewed_density_with_its_error(size, most_gradients):
    """Logs of exponential variables. In many dims the bridge alone is too noisy, and it anneals."""
    rng = np.random.default_rng(0)

    def log_densities(z):
        return np.sum(z - np.exp(z), axis=1) + 5, 1 - np.exp(z)

    def estimate(most):
        draws = np.log(rng.exponential(size=(1000, size)))
        return bridge.log_integral(log_densities, lambda z: z[:, 0] < 99, draws, rng, 0.08, most)

    values, errors = np.transpose([estimate(most_gradients) for _ in range(8)])
    assert errors.max() <= 0.08
    assert (
        stats.chi2(8).ppf(0.001) < np.sum(((values - 5) / errors) ** 2) < stats.chi2(8).ppf(0.999)
    )
    assert (estimate(0).error > 0.08) == (size == 60)


def test_untrustworthy_draws_give_a_reason_and_no_number(hs_posterior):
    diverged, apart = hs_posterior.copy(deep=True), hs_posterior.copy(deep=True)
    diverged.sample_stats["diverging"][:, ::20] = True
    apart.posterior["uniquenesses"][0] *= 1.5
    for tree, reason in [
        (diverged, "diverged"),
        (apart, "disagree"),
        (hs_posterior.isel(chain=[0], draw=slice(0, None, 40)), "Raise draws|disagree"),
    ]:
        found = fa.evidence(tree)
        assert np.isnan(found.log_evidence) and found.withheld in " ".join(str(found).split())
        assert any(words in found.withheld for words in reason.split("|"))


def test_one_withheld_estimate_withholds_every_probability(monkeypatch):
    monkeypatch.setattr(module, "LARGEST_ERROR", 0.006)
    table = fa.compare(FOUR, [0, 2], evidence=True, loo=False, **QUIET).sort_index()
    assert table["log_evidence"].isna().tolist() == [False, True]
    assert table["probability"].isna().all()
    assert "2 factors is withheld. The posterior is too far" in " ".join(table.attrs["verdict"])


def test_moments_with_gaps_need_their_data_again():
    rows = with_gaps(FOUR, 0.1)
    posterior = fa.sample(fa.Moments.from_data(rows), 1, **SHORT)
    with pytest.raises(ValueError, match="does not hold all its data"):
        fa.evidence(posterior)
    expected = fa.evidence(fa.sample(rows, 1, **SHORT)).log_evidence
    assert fa.evidence(posterior, rows).log_evidence == pytest.approx(expected, abs=0.1)


def test_a_saved_posterior_has_the_same_evidence(hs_posterior, tmp_path):
    fa.save(hs_posterior, tmp_path / "posterior.nc")
    loaded = fa.evidence(fa.load(tmp_path / "posterior.nc"))
    assert loaded.log_evidence == pytest.approx(fa.evidence(hs_posterior).log_evidence, abs=1e-6)


def test_what_is_not_the_sampled_posterior_is_refused(hs_posterior):
    same_margins = HS.assign(x1=np.roll(HS["x1"], 1))
    for arguments, message in [
        ((hs_posterior, same_margins), "These data differ"),
        ((hs_posterior.isel(indicator=slice(7)),), "all the variables"),
        ((hs_posterior.isel(row=slice(100)),), "does not hold all its data"),
        ((hs_posterior.drop_nodes("sample_stats"),), "variables and groups"),
        ((fa.laplace(HS, 1),), "not laplace"),
        ((fa.adopt(hs_posterior, HS),), "adopted"),
    ]:
        with pytest.raises(ValueError, match=message):
            fa.evidence(*arguments)
    with pytest.raises(ValueError, match="not offered for ordinal"):
        fa.compare(two_factors(100, 0), [1], ordinal=True, evidence=True)
