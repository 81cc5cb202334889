import warnings

import numpy as np
import pytest

import fa_pymc as fa
from tests.helpers import HS, QUIET, THREE, random_parameters, standard

SHORT = {"draws": 400, "tune": 300, "chains": 2, **QUIET}
TRUTH = standard(np.full((5, 1), 0.7))
ROWS = TRUTH.simulate(300)
ANSWERS = np.digitize(ROWS, [-0.8, 0, 0.8])
ANSWERS[:, 0] = ANSWERS[:, 0] > 1  # an item with fewer thresholds than the rest
FAMILIES = {
    "normal": (ROWS, 1),
    "student": (ROWS, fa.FactorModel(1, family="student")),
    "ordinal": (ANSWERS, 1),
    "text": (HS, THREE),
}


@pytest.fixture(scope="module")
def posteriors():
    return {name: fa.sample(*given, **SHORT) for name, given in FAMILIES.items()}


@pytest.mark.parametrize(
    ("family", "variable"),
    [("normal", "mean"), ("student", "nu"), ("ordinal", "thresholds"), ("text", "parameters")],
)
@pytest.mark.parametrize("fault", ["apart", "not finite"])
def test_a_fault_in_any_parameter_is_seen(posteriors, family, variable, fault):
    tree = posteriors[family].copy(deep=True)
    values = tree.posterior[variable].to_numpy()
    first = (0,) * (values.ndim - 2)
    if fault == "apart":
        values[0, :, *first] += 50
    else:
        values[0, 7, *first] = np.nan
    found = fa.diagnose(tree)
    assert not found.ok
    assert "did not mix well" in found.verdict
    assert not found.prior_conflict


def test_one_chain_does_not_pass(posteriors):
    found = fa.diagnose(posteriors["normal"].isel(chain=[0], missing_dims="ignore"))
    assert not found.ok
    assert "mixed well" not in found.verdict
    assert found.rhat < 1.05


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conflict_is_found_under_a_wrong_prior_only(posteriors, family):
    usual = fa.diagnose(posteriors[family])
    assert usual.ok
    assert "prior" not in usual.verdict
    wrong = fa.Priors(loading_scale=0.05, uniqueness_shape=100, uniqueness_rate=100)
    tight = fa.sample(*FAMILIES[family], priors=wrong, **SHORT)
    assert "A prior is in conflict with the data" in fa.diagnose(tight).verdict


@pytest.mark.parametrize(("center", "conflicts"), [(0.51, False), (0.25, True)])
def test_a_tight_prior_is_in_conflict_only_if_it_is_wrong(center, conflicts):
    priors = fa.Priors(uniqueness_shape=1000 * center, uniqueness_rate=1000)
    found = fa.diagnose(fa.sample(fa.Moments.from_data(ROWS), 1, priors=priors, **SHORT))
    assert found.ok
    assert ("shift is in the uniqueness of" in found.prior_conflict) == conflicts
    assert bool(found.prior_conflict) == conflicts


def test_few_observations_of_many_variables_are_no_conflict():
    found = fa.diagnose(fa.sample(random_parameters(120, 2, 0).simulate(40), 2, **SHORT))
    assert found.rhat < 1.1
    assert not found.prior_conflict


def slowed(tree):
    """With each draw repeated, as from chains that seldom move."""
    draws = tree.posterior["draw"].to_numpy()
    slow = tree.posterior.to_dataset().isel(draw=draws // 20 * 20).assign_coords(draw=draws)
    tree = tree.copy()
    tree["posterior"] = slow
    return tree


def test_slow_chains_are_blamed_on_identification_only_if_a_direction_is_open(posteriors):
    verdict = fa.diagnose(slowed(posteriors["text"])).verdict
    assert "Raise the draws" in verdict
    assert "identif" not in verdict
    with warnings.catch_warnings(action="ignore"):
        tree = fa.sample(HS, "f =~ x1 + x3\ng =~ x4 + x5 + x6\nf ~~ 0*g", **SHORT)
    assert "The model is not identified in" in fa.diagnose(slowed(tree)).verdict
