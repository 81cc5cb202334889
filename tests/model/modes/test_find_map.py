import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS

FAST = {"compile_kwargs": {"mode": "FAST_COMPILE"}}


@pytest.mark.parametrize("order, scale", [(1, 1.0), (-1, 10.0 ** np.linspace(-2, 3, 9))])
def test_a_users_factor_model_in_any_order_and_units(order, scale, hs_fit):
    makers = {
        "mean": lambda: pm.Flat("mean", shape=9),
        "L": lambda: pm.Flat("L", shape=(9, 3)),
        "psi": lambda: pm.Uniform("psi", 0, 5 * scale**2, shape=9),
    }
    with pm.Model():
        made = {name: makers[name]() for name in list(makers)[::order]}
        pm.Deterministic("common", made["L"] @ made["L"].T)
        fa.FactorNormal("y", made["mean"], made["L"], made["psi"], observed=HS * scale)
        mode = fa.find_map(n_starts=3, **FAST)
    assert_allclose(mode["psi"] / scale**2, hs_fit.uniquenesses, 1e-4)
    assert_allclose(mode["common"].diagonal() / scale**2, hs_fit.communalities, 1e-4)
    assert (len(mode.flat_directions), mode.flat_variables) == (3, ["L"])
    assert "flat along L" in str(mode)


def test_other_modes_are_returned():
    with pm.Model() as model:
        pm.NormalMixture("x", w=[0.3, 0.7], mu=[-1, 1], sigma=0.1, initval=0)
    mode = fa.find_map(model, **FAST)
    assert_allclose([mode["x"], mode.others[0]["x"]], [1, -1], atol=1e-6)
    assert_allclose(mode.logp - mode.others[0].logp, np.log(0.7 / 0.3))
    assert mode.n_starts + mode.others[0].n_starts == 8


def test_a_mode_on_a_bound_and_one_that_only_starts_there():
    with pm.Model() as model:
        pm.Normal("y", pm.Uniform("held", 0, 1), 1, observed=3.0)
        pm.Normal("wide", 3e4, 1e4)
        pm.Normal("z", pm.Uniform("free", 0, 1, initval=1e-14), 1, observed=0.25)
    mode = fa.find_map(model, **FAST)
    assert_allclose([mode["held"], mode["free"]], [1, 0.25], atol=1e-5)
    assert (mode.at_bound, mode.flat_variables) == (("held",), [])


@pytest.mark.parametrize(
    "term, options, message",
    [
        (lambda x: pt.sqrt(pt.abs(x[0] - x[0] * pt.sign(x[1]) ** 2)), {}, "not finite"),
        (
            lambda x: -100 * (x[1] - x[0] ** 2) ** 2 - (1 - x[0]) ** 2,
            {"max_iterations": 2},
            "iteration limit",
        ),
        (lambda x: x.sum(), {"max_iterations": 50}, "No start converged"),
    ],
)
def test_failures_are_never_returned_as_modes(term, options, message):
    with pm.Model() as model:
        pm.Potential("term", term(pm.Flat("x", shape=2)))
    with pytest.raises(RuntimeError, match=message):
        fa.find_map(model, n_starts=2, **options, **FAST)


def test_discrete_variables_are_refused():
    with pm.Model(), pytest.raises(ValueError, match="count"):
        pm.Poisson("count", 2)
        fa.find_map()


def test_a_model_without_free_variables_is_not_called_discrete():
    with pm.Model(), pytest.raises(ValueError, match="no free variables"):
        fa.find_map()


def test_a_sign_flip_is_a_tie():
    with pm.Model():
        pm.Normal("y", pm.Normal("b") ** 2, 0.1, observed=1.0)
        mode = fa.find_map(**FAST)
    assert_allclose(
        sorted([mode["b"], *(m["b"] for m in mode.ties)]), np.sqrt(0.995) * np.array([-1, 1])
    )
    assert (mode.others, mode.n_starts) == ((), 8)


def test_the_edge_of_a_simplex_is_a_bound():
    with pm.Model():
        pm.Multinomial("y", 10, pm.Dirichlet("w", np.ones(3)), observed=[7, 3, 0])
        mode = fa.find_map(n_starts=3, **FAST)
    assert_allclose(mode["w"], [0.7, 0.3, 0], atol=1e-5)
    assert (mode.at_bound, mode.flat_variables, mode.others) == (("w",), [], ())


@pytest.mark.parametrize(
    "build, message",
    [
        (
            lambda: pm.Bernoulli("y", logit_p=pm.Flat("b") * np.array([-1, 1]), observed=[0, 1]),
            "b goes to inf",
        ),
        (lambda: pm.Gamma("s", 0.5, 1), "unbounded at a bound of s"),
        (lambda: pm.Beta("s", 0.5, 0.5), "unbounded at a bound of s"),
    ],
)
def test_a_density_without_a_mode_names_the_variable(build, message):
    with pm.Model(), pytest.raises(RuntimeError, match=message):
        build()
        fa.find_map(n_starts=2, **FAST)


def test_a_label_swap_is_a_tie():
    values = np.repeat([-1.0, 1.5], [4, 8]) + np.linspace(-0.1, 0.1, 12)
    with pm.Model():
        share, means = pm.Beta("share", 2, 2), pm.Normal("means", shape=2)
        pm.NormalMixture("y", pt.stack([share, 1 - share]), means, sigma=0.5, observed=values)
        mode = fa.find_map(**FAST)
    assert_allclose(mode.ties[0]["means"], mode["means"][::-1], 1e-4)
    assert all(other.logp < mode.logp - 1 for other in mode.others)
    assert "2 equivalent forms" in str(mode)


@pytest.mark.parametrize("observed, location", [([-2.0, 2.0], 0), ([0.0, 4.0], 2)])
def test_equal_heights_that_fit_differently_are_rivals(observed, location):
    with pm.Model():
        pm.Cauchy("y", pm.Flat("b", initval=location), 0.5, observed=observed)
        mode = fa.find_map(**FAST)
    assert_allclose(mode.others[0].logp, mode.logp)
    assert mode.ties == ()


def test_flat_directions_are_named_by_coordinate():
    with pm.Model(coords={"part": list("abcde")}):
        x = pm.HalfFlat("x", dims="part")
        pm.Normal("y", pt.stack([x[0] + 2 * x[3], x[1], x[2], x[4]]), 0.1, observed=[3, 1, 2, 1])
        mode = fa.find_map(n_starts=2, **FAST)
    changes = mode.flat_changes[0]
    assert list(changes.index) == [("x", "a"), ("x", "d")]
    assert_allclose(changes["x", "a"], -2 * changes["x", "d"], 1e-4)
    assert "flat along x[a] and x[d]" in str(mode)


def test_a_form_that_changes_sign_by_itself_is_a_rival_and_no_tie():
    forms = ((HS - HS.mean()) / HS.std()).iloc[:, :6].copy()
    forms.iloc[::2, :3] = forms.iloc[1::2, 3:] = np.nan
    with pm.Model():
        fa.FactorNormal("y", 0, pm.Normal("L", shape=(6, 1)), 0.5, observed=forms)
        mode = fa.find_map(**FAST)
    found = fa.identify(mode)
    assert (found.status, len(found.solutions)) == ("ambiguous", 2)
    assert mode.ties or mode.others[0].ties
    for one in (mode, *mode.others):
        for tie in one.ties:
            assert_allclose(tie["L"], -one["L"], 1e-3)
