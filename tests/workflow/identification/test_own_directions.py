"""Draws, profiles and walks along the open directions of a user's model."""

import pickle

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from tests.helpers import HS

ROWS = (HS[["x4", "x5"]] - HS[["x4", "x5"]].mean()).to_numpy()
S = ROWS.T @ ROWS / len(ROWS)
ENDS = S[0, 1] / np.sqrt(S[1, 1]), np.sqrt(S[0, 0])  # of g[x4]: one uniqueness or the other is zero
RNG, SHAPE = np.random.default_rng(0), (2, 300)


@pytest.fixture(autouse=True)
def uncompiled():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield
    plt.close("all")


def pair_model(is_flat=False):
    """One factor with two indicators: only the product of their loadings is determined."""
    with pm.Model(coords={"item": ["x4", "x5"]}) as model:
        if is_flat:
            g = pm.Flat("g", dims="item", initval=[1.0, 1.0])
            psi = pm.HalfFlat("psi", dims="item")
        else:
            g, psi = pm.Normal("g", 0, 2, dims="item"), pm.HalfNormal("psi", 1, dims="item")
        pm.Deterministic("product", g[0] * g[1])
        fa.FactorNormal("y", mean=pt.zeros(2), loadings=g[:, None], uniquenesses=psi, observed=ROWS)
    return model


def on_the_ridge(places, signs):
    g = np.stack([places, S[0, 1] / places], axis=-1)
    draws = {"g": g * signs[..., None], "psi": S.diagonal() - g**2, "product": g.prod(axis=-1)}
    dims = {"g": ["item"], "psi": ["item"]}
    return az.from_dict({"posterior": draws}, coords={"item": ["x4", "x5"]}, dims=dims)


def axes_of(collection):
    return list(collection.viz["plot"].values.ravel())


@pytest.fixture(scope="module")
def mode():
    return fa.find_map(pair_model(True), n_starts=2, compile_kwargs={"mode": "FAST_COMPILE"})


def test_the_place_is_an_open_entry_without_its_sign():
    places, model = RNG.uniform(*ENDS, SHAPE), pair_model()
    tree = on_the_ridge(places, RNG.choice([-1, 1], SHAPE))
    found = fa.identify(tree, model)
    [term] = found.project()["direction"].values
    expected = {"g[x4]": places, "g[x5]": S[0, 1] / places}[term]
    assert_allclose(found.project()[..., 0], expected)
    assert found.prior_and_posterior()["overlap"][term] < 0.2
    assert "where the ridge lies and ends" in " ".join(str(found).split())
    [ax] = axes_of(fa.plots.ridge(tree, "g[x4]", model=model))
    assert ax.get_title() == "Draws along a poorly identified direction"
    assert ax.get_xlabel() == "g[x4]"
    assert len(axes_of(fa.plots.directions(found))[0].patches) == 2
    assert "prior" not in fa.identify(tree, pair_model(True)).prior_and_posterior().dropna(axis=1)


def test_each_factor_of_a_second_order_model_may_have_either_sign():
    with pm.Model() as model:
        loadings = pm.Normal("lam", shape=4)[:, None] * np.repeat(np.eye(2), 2, axis=0)
        between = pm.Uniform("g", -1, 1, shape=2).prod()
        common = loadings @ (np.eye(2) + between * (1 - np.eye(2))) @ loadings.T
        pm.MvNormal("y", np.zeros(4), common + np.eye(4), observed=HS.iloc[:30, :4].to_numpy())
    first, signs = RNG.uniform(0.55, 0.9, SHAPE), RNG.choice([-1.0, 1.0], (*SHAPE, 3))
    g = np.stack([first, 0.5 / first], axis=-1)
    draws = {"lam": np.repeat(signs[..., :2], 2, axis=-1), "g": g * signs[..., :2] * signs[..., 2:]}
    places = fa.identify(az.from_dict({"posterior": draws}), model).project()
    assert_allclose(places[..., 0], g[..., ["g[0]", "g[1]"].index(places["direction"].item())])


def test_a_rotation_does_not_move_a_draw():
    """The second factor has two indicators, whose loadings trade off."""
    with pm.Model() as model:
        loadings, psi = pm.Normal("L", shape=(5, 2)), pm.HalfNormal("psi", shape=5)
        rows = HS.iloc[:30, :5].to_numpy()
        fa.FactorNormal("y", mean=pt.zeros(5), loadings=loadings, uniquenesses=psi, observed=rows)
    first, angles = RNG.uniform(0.4, 0.7, SHAPE), RNG.uniform(0, 2 * np.pi, SHAPE)
    drawn = np.zeros((*SHAPE, 5, 2)) + np.array([0.6, 0])
    drawn[..., 0, 1], drawn[..., 1, 1] = first, 0.3 / first
    psi = 1 - (drawn**2).sum(axis=-1)
    turns = np.stack([np.cos(angles), np.sin(angles), -np.sin(angles), np.cos(angles)], axis=-1)
    tree = az.from_dict({"posterior": {"L": drawn @ turns.reshape(*SHAPE, 2, 2), "psi": psi}})
    places = fa.identify(tree, model).project()
    assert places.sizes["direction"] == 1
    assert abs(np.corrcoef(places.values.ravel(), first.ravel())[0, 1]) > 0.95


def test_a_mode_is_walked_from_end_to_end_of_its_ridge(mode):
    path = fa.walk(mode, "g[x4]", steps=3)
    assert_allclose(np.sort(np.abs(path.positions)), np.linspace(*ENDS, 5)[1:-1], atol=0.01)
    assert_allclose(path.log_likelihood, mode.logp, atol=1e-3)
    assert_allclose([point["product"] for point in path.parameters], S[0, 1], atol=1e-3)
    along = fa.walk(mode, fa.identify(mode).directions[0], steps=2)
    assert along.coordinate in fa.identify(mode).open_parameters
    with pytest.raises(ValueError, match="no entry 'g'"):
        fa.walk(mode, "g")
    with pytest.raises(ValueError, match="pickled"):
        fa.walk(pickle.loads(pickle.dumps(mode)), "g[x4]")


def test_a_model_is_profiled_by_its_likelihood_alone():
    """The product is the covariance, whose profile a text has too. The priors would shift it."""
    expected = fa.profile(fa.fit(HS, "f =~ x4 + 1*x5"), "f ~~ f", steps=6)
    assert_allclose(fa.profile(pair_model(), "product", steps=6).interval, expected.interval, 1e-3)


def test_the_plots_take_a_mode(mode):
    [ax] = axes_of(fa.plots.spectrum(mode))
    assert [line.get_label() for line in ax.lines[:2]] == ["structural (1)", "identified (3)"]
    [ax] = axes_of(fa.plots.solutions(mode))
    assert {ax.get_xlabel(), ax.get_ylabel()} <= set(fa.identify(mode).open_parameters)
    assert "continuum" in ax.get_title()
    for plot in (fa.plots.spectrum, fa.plots.solutions):
        assert axes_of(plot(pair_model()))[0].lines
