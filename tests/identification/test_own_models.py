"""`identify` on PyMC models that are written by hand, and on those of `build_model`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr

import fa_pymc as fa
from tests.designs import exact_nullities, random_design

RNG = np.random.default_rng(0)
ROWS = RNG.standard_normal((40, 6)) + RNG.standard_normal((40, 1))
AGE = RNG.standard_normal(40)
CLUSTERS = np.repeat(np.eye(2), 3, axis=0)


def psi(p=6, **options):
    return pm.HalfNormal("psi", shape=p, **options)


def one_factor(p=6):
    return pm.Normal("L", shape=p)[:, None]


def marker_model(has_marker=True):
    with pm.Model() as model:
        free = pm.Normal("free", shape=6)
        loadings = free[[0, 3]].set(1.0) if has_marker else free
        root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        common = loadings[:, None] * CLUSTERS @ root
        covariance = common @ common.T + pt.diag(psi())
        pm.MvNormal("y", pm.Normal("mu", shape=6), cov=covariance, observed=ROWS)
    return model


def test_markers_set_the_scales():
    found = fa.identify(marker_model())
    assert (found.status, found.open_parameters) == ("local", [])
    assert found.prior_only == ["free[0]", "free[3]"]
    assert found.open_signs == []
    found = fa.identify(marker_model(has_marker=False))
    assert (found.status, found.n_structural, found.n_rotational) == ("unidentified", 2, 0)
    assert {name.partition("[")[0] for name in found.open_parameters} == {"free", "root"}


@pytest.mark.parametrize("is_correlated", [False, True])
def test_a_factor_with_two_indicators_needs_a_correlation(is_correlated):
    with pm.Model(coords={"item": list("abcde")}) as model:
        loadings = pm.Normal("L", dims="item")[:, None] * CLUSTERS[:5]
        root = pm.LKJCorr("root", n=2, eta=2) if is_correlated else np.eye(2)
        fa.FactorNormal("y", 0, loadings @ root, psi(5, dims="item"), observed=ROWS[:, :5])
    found = fa.identify(model)
    if is_correlated:
        assert found.status == "local"
        assert found.open_signs == [*(f"L[{item}]" for item in "abcde"), "root[1, 0]"]
    else:
        assert found.status == "unidentified"
        assert found.open_parameters == ["L[d]", "L[e]", "psi[d]", "psi[e]"]


def second_order(k):
    with pm.Model() as model:
        loadings = pm.Normal("L", shape=2 * k)[:, None] * np.repeat(np.eye(k), 2, axis=0)
        g = pm.Uniform("g", -1, 1, shape=k)
        phi = pt.outer(g, g) + pt.diag(1 - g**2)
        precision = pt.linalg.inv(loadings @ phi @ loadings.T + pt.diag(psi(2 * k)))
        pm.MvNormal("y", np.zeros(2 * k), tau=precision, observed=ROWS[:, : 2 * k])
    return model


def test_a_second_order_factor_needs_three_below_it():
    assert fa.identify(second_order(2)).open_parameters == ["g[0]", "g[1]"]
    assert fa.identify(second_order(3)).status == "local"


def test_given_values_are_judged_and_not_generic_ones():
    model, values = second_order(3), {"L": np.full(6, 0.7), "psi": np.full(6, 0.5)}
    assert fa.identify(values | {"g": [0.5, 0.6, 0.7]}, model).status == "local"
    found = fa.identify(values | {"g": [0.5, 0.6, 0.0]}, model)
    assert found.status == "unidentified"
    assert {"g[0]", "g[1]", "L[4]", "psi[5]"} <= set(found.open_parameters)
    with pytest.raises(ValueError, match="lack the model's free variable 'g'"):
        fa.identify(values, model)
    with pytest.raises(ValueError, match="outside the model"):
        fa.identify(values | {"g": [0.5, 0.6, 1.1]}, model)


def test_a_second_solution_is_found():
    with pm.Model() as model:
        fa.FactorNormal("y", 0, pm.Normal("L", shape=(6, 3)), psi(), observed=ROWS)
    first = np.array([[-5, 3, 7, -3, -1, -5], [7, -4, -2, 6, -2, 2], [-2, 6, 2, -4, 8, 6]]).T / 10
    found = fa.identify({"L": first, "psi": 1 - np.sum(first**2, axis=1)}, model)
    assert (found.status, found.n_rotational) == ("ambiguous", 3)
    one, other = (at["L"] @ at["L"].T + np.diag(at["psi"]) for at in found.solutions)
    np.testing.assert_allclose(one, other, atol=1e-7)
    assert np.ptp(found.differences().loc["psi[0]"]) > 0.001


def test_a_posterior_is_judged_at_a_draw_and_not_at_the_mean_of_its_signs():
    with pm.Model() as model:
        fa.FactorStudentT("y", pm.Gamma("nu", 2, 0.1), 0, one_factor(), psi(), observed=ROWS)
    loadings = np.multiply.outer([1, -1], np.full((5, 6), 0.7))
    draws = {"nu": (("chain", "draw"), np.full((2, 5), 8.0))}
    draws |= {"L": (("chain", "draw", "j"), loadings), "psi": (("chain", "draw", "j"), loadings**2)}
    found = fa.identify(xr.DataTree.from_dict({"posterior": xr.Dataset(draws)}), model)
    assert found.status == "local"
    np.testing.assert_allclose(np.abs(found.solutions[0]["L"]), 0.7)


@pytest.mark.parametrize("is_centred", [False, True])
def test_a_factor_mean_needs_constrained_intercepts(is_centred):
    with pm.Model() as model:
        loadings = one_factor()
        intercepts = (pm.ZeroSumNormal if is_centred else pm.Normal)("nu", shape=6)
        mean = intercepts + loadings[:, 0] * pm.Normal("alpha")
        fa.FactorNormal("y", mean, loadings, psi(), observed=ROWS)
    expected = [] if is_centred else [*(f"nu[{j}]" for j in range(6)), "alpha"]
    assert fa.identify(model).open_parameters == expected


@pytest.mark.parametrize("has_instruments", [False, True])
def test_a_feedback_loop_needs_instruments(has_instruments):
    causes = ROWS[:, 2:4] if has_instruments else ROWS[:, [2, 2]]
    with pm.Model() as model:
        effects = pt.linalg.inv(np.eye(2) - pm.Normal("b", shape=2) * (1 - np.eye(2)))
        root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        mean = causes * pm.Normal("gamma", shape=2) @ effects.T
        pm.MvNormal("y", mean, cov=effects @ root @ root.T @ effects.T, observed=ROWS[:, :2])
    found = fa.identify(model)
    assert found.status == ("local" if has_instruments else "unidentified")
    assert ("b[0]" in found.open_parameters) != has_instruments


def test_rotations_are_told_from_the_rest():
    with pm.Model() as model:
        loadings = fa.Loadings("L", ROWS, 2, scale=pm.HalfNormal("tau"))
        mean = AGE[:, None] * (loadings @ pm.Normal("beta", shape=2))
        fa.FactorNormal("y", mean, loadings, psi(), observed=ROWS)
    found = fa.identify(model)
    assert (found.status, found.n_rotational, found.prior_only) == ("local", 1, ["tau"])
    assert found.directions[0].variables == ("L", "beta")


def test_a_non_centred_scale_is_open_unless_a_constraint_sets_it():
    with pm.Model() as model:
        fa.FactorNormal("y", 0, pm.HalfNormal("tau") * one_factor(), psi(), observed=ROWS)
    assert fa.identify(model).open_parameters == ["tau", *(f"L[{j}]" for j in range(6))]
    with pm.Model() as model:
        loadings = pm.HalfNormal("tau") * pm.Dirichlet("shares", np.ones(6))[:, None]
        order = pm.distributions.transforms.ordered
        mean = pm.Normal("mu", np.arange(6), transform=order)
        fa.FactorNormal("y", mean, loadings, psi(), observed=ROWS)
    assert fa.identify(model).status == "local"


def test_a_sign_is_no_second_solution_when_the_loadings_are_shifted():
    with pm.Model() as model:
        fa.FactorNormal(
            "y", 0, (0.2 + 0.5 * pm.Normal("z", shape=6))[:, None], psi(), observed=ROWS
        )
    found = fa.identify(model)
    assert (found.status, found.open_signs) == ("local", [f"z[{j}]" for j in range(6)])


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("is_imputed", [False, True])
def test_only_pairs_that_are_observed_count(is_imputed):
    rows = ROWS.copy()
    rows[:20, :3] = rows[20:, 3:] = np.nan
    with pm.Model() as model:
        loadings, unique = one_factor(), psi()
        if is_imputed:
            pm.MvNormal("y", np.zeros(6), loadings @ loadings.T + pt.diag(unique), observed=rows)
        else:
            fa.FactorNormal("y", 0, loadings, unique, observed=rows)
    found = fa.identify(model)
    assert (found.status, len(found.solutions), found.prior_only) == ("ambiguous", 2, [])


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_neither_units_nor_priors_matter(unit):
    with pm.Model() as model:
        loadings = pt.concatenate([[unit], pm.Normal("L", 0, 1e3, shape=5)])[:, None]
        unique = pm.Uniform("psi", 0, 1e10, shape=6)
        mean = pm.Flat("mu", shape=6) + (unit * (100 + AGE))[:, None] * pm.Flat("b", shape=6)
        fa.FactorNormal("y", mean, loadings, unique, observed=ROWS)
    assert fa.identify(model).status == "local"


def test_single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        assert fa.identify(second_order(2)).open_parameters == ["g[0]", "g[1]"]


def test_no_verdict_rests_on_a_part_that_is_ignored():
    with second_order(2) as model:
        pm.Normal("other", model["L"][0], observed=AGE)
        assert fa.identify(model).status == "unidentified"  # it cannot tell anything of g
        pm.Potential("a_prior", -(model["g"][0] ** 2))
        assert fa.identify(model).status == "unidentified"
        pm.Potential("more", -(model["g"][0] ** 2))
    found = fa.identify(model)
    assert found.status == "undecided"
    assert "more is not judged: it is a Potential" in str(found)
    with pm.Model() as model:
        fa.FactorNormal("y", 0, one_factor(), psi(), observed=ROWS)
        pm.Normal("other", pm.Normal("a") + pm.Normal("b"), observed=AGE)
    found = fa.identify(model)
    assert (found.status, found.not_judged) == ("undecided", ["a", "b"])


@pytest.mark.parametrize("cause", ["Normal", "its own scores", "discrete", "Mixture"])
def test_a_model_with_nothing_to_judge_is_refused(cause):
    with pm.Model() as model:
        loadings, unique = one_factor(), psi()
        if cause == "discrete":
            fa.FactorNormal("y", pm.Bernoulli("z", 0.5), loadings, unique, observed=ROWS)
        elif cause == "Mixture":
            parts = [fa.FactorNormal.dist(mean, loadings, unique) for mean in (0, 1)]
            pm.Mixture("y", [0.5, 0.5], parts, observed=ROWS)
        else:
            mean = pm.Normal("scores", shape=(40, 1)) @ loadings.T
            if cause == "Normal":
                pm.Normal("y", mean, unique, observed=ROWS)
            else:
                pm.MvNormal("y", mean, pt.diag(unique), observed=ROWS)
    with pytest.raises(ValueError, match=f"cannot judge.*y is not judged: [^.]*{cause}"):
        fa.identify(model)


@pytest.mark.parametrize("seed", [1, 9, 11, 12, 14, 16])
def test_built_models_agree_with_the_exact_rank(seed):
    design = random_design(seed)
    found = fa.identify(fa.build_model(design.rows(), design.model))
    n_rotational, n_open = exact_nullities(design)
    assert (found.n_rotational, found.n_structural) == (n_rotational, n_open)
    assert (found.status == "unidentified") == (n_open > 0)


def one_factor_about(mean):
    loadings, psi = pm.Normal("l", shape=(3, 1)), pm.Gamma("psi", 2, 2, shape=3)
    fa.FactorNormal("y", mean, loadings, psi, observed=np.zeros((30, 3)))


@pytest.mark.parametrize("is_random", [True, False])
def test_only_effects_with_a_free_spread_are_called_random(is_random):
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd") if is_random else 1, shape=(3, 1))
        one_factor_about(pm.Normal("mu", shape=3) + u[np.arange(30) % 3])
    text = " ".join(fa.identify(model).explanation)
    assert ("random effects" in text) == is_random
    assert ("Fix one" in text) != is_random


@pytest.mark.parametrize(("n_years", "status"), [(3, "local"), (2, "unidentified")])
def test_a_quadratic_in_calendar_years_needs_three_of_them(n_years, status):
    year = 2020.0 + np.arange(30)[:, None] % n_years
    with pm.Model() as model:
        a, b, c = (pm.Normal(name, shape=3) for name in "abc")
        one_factor_about(a + b * year + c * year**2)
    assert fa.identify(model).status == status


def test_six_variables_and_three_factors_have_a_second_solution():
    with pm.Model() as model:
        loadings, psi = pm.Normal("l", shape=(6, 3)), pm.Gamma("psi", 2, 2, shape=6)
        fa.FactorNormal("y", 0, loadings, psi, observed=np.zeros((30, 6)))
    assert fa.identify(model).status == "ambiguous"


@pytest.mark.parametrize("theta", [0.1, 3.0])
def test_a_second_solution_of_another_size_is_found(theta):
    """A moving average has the same covariances with 1/θ and θ² times the variance."""
    with pm.Model() as model:
        weight, variance = pm.Normal("theta"), pm.HalfNormal("variance")
        lags = (1 + weight**2) * np.eye(4) + weight * (np.eye(4, k=1) + np.eye(4, k=-1))
        pm.MvNormal("y", np.zeros(4), cov=variance * lags, observed=ROWS[:, :4])
    found = fa.identify({"theta": theta, "variance": 1.0}, model)
    assert found.status == "ambiguous"
    assert found.differences()["solution 2"].to_numpy() == pytest.approx([1 / theta, theta**2])
