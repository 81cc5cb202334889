"""The PyMC model of ordinal items, against its density written out."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from tests.workflow.ordinal.cases import rated_in_groups

ROWS = rated_in_groups(60, 0.7, np.linspace(-0.3, 0.3, 4), 0, 0.5, points=4)
ROWS["x"] = 3 + 2 * np.random.default_rng(0).standard_normal(len(ROWS))
ONE, ITEMS = "f =~ q1 + q2 + q3 + q4", ["q1", "q2", "q3", "q4"]
SCALAR = ["thresholds", "loadings", "intercepts"]
SHOWN = ["loadings", "factor_correlation", "uniquenesses", "mean", "thresholds"]


def evaluated(model, seed=0):
    """A point near the start, the model's variables there, and each term of its log density."""
    rng = np.random.default_rng(seed)
    point = {name: x + rng.normal(0, 0.05, x.shape) for name, x in model.initial_point().items()}
    point["factors_std"] = rng.standard_normal(point["factors_std"].shape)
    outputs = model.replace_rvs_by_values([model[name] for name in SHOWN])
    compiled = model.compile_fn(
        [*outputs, model.observedlogp, model.logp()],
        inputs=model.value_vars,
        mode="FAST_COMPILE",
        on_unused_input="ignore",
    )
    return point, dict(zip([*SHOWN, "likelihood", "total"], compiled(point)))


def log_likelihood(rows, means, uniquenesses, thresholds):
    cuts = np.pad(thresholds, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
    given, answers, item = stats.norm(means, uniquenesses**0.5), rows[ITEMS].to_numpy(), range(4)
    return np.log(given.cdf(cuts[item, answers]) - given.cdf(cuts[item, answers - 1])).sum()


@pytest.mark.parametrize(
    "options",
    [
        {"equal": SCALAR, "partial": ["q2 | t1"]},
        {"equal": [*SCALAR, "residuals"], "parameterization": "theta"},
        {"equal": ["loadings"]},
    ],
)
def test_in_groups_it_has_this_likelihood_on_the_models_own_scale(options):
    point, at = evaluated(fa.build_model(ROWS, fa.FactorModel(ONE, group="g", **options)))
    expected = 0
    for g, rows in ROWS.groupby("g"):
        means = at["mean"][g] + point["factors_std"][rows.index] @ at["loadings"][g].T
        expected += log_likelihood(rows, means, at["uniquenesses"][g], at["thresholds"][g])
    assert at["likelihood"] == pytest.approx(expected)
    assert np.isfinite(at["total"])
    variances = at["loadings"][..., 0] ** 2 + at["uniquenesses"]
    if "parameterization" in options:
        assert_allclose(at["uniquenesses"], 1)
    else:
        assert_allclose(variances[: 1 if "partial" in options else 2], 1, atol=1e-6)
    is_equal = np.isclose(*at["thresholds"])
    assert is_equal.sum() == ("thresholds" in options["equal"]) * 12 - ("partial" in options)


def test_it_is_conditional_on_covariates():
    point, at = evaluated(fa.build_model(ROWS, ONE + "\nf ~ x\nq2 ~ x"))
    covariance = at["loadings"] @ at["factor_correlation"] @ at["loadings"].T
    slopes = covariance[:4, 4] / covariance[4, 4]
    common = np.diag(covariance)[:4] - slopes * covariance[:4, 4]
    loadings = np.sign(at["loadings"][:4, 0]) * np.sqrt(common)
    means = np.outer(ROWS["x"], slopes) + point["factors_std"] * loadings
    expected = log_likelihood(ROWS, means, at["uniquenesses"][:4], at["thresholds"][:4])
    assert at["likelihood"] == pytest.approx(expected)
    assert_allclose(common + at["uniquenesses"][:4], 1, atol=1e-6)
    assert_allclose(at["mean"][:4], slopes * ROWS["x"].mean(), atol=1e-6)


def test_prior_draws_keep_the_equalities_and_adopted_draws_keep_their_values():
    model = fa.FactorModel(ONE, group="g", equal=SCALAR)
    prior = fa.sample_prior(ROWS, model, draws=300).prior.to_dataset()
    assert_allclose(prior["thresholds"].diff("group"), 0, atol=1e-9)
    first = prior.isel(group=0)
    assert_allclose(first["communalities"] + first["uniquenesses"], 1)

    built = fa.build_model(ROWS, model)
    names = [*SHOWN, "cells_std"]
    values = pm.draw([built[name] for name in names], 300, random_seed=0, mode="FAST_COMPILE")
    theirs = dict(zip(names, values))
    for name, entry in [("thresholds", (1, 2, 0)), ("uniquenesses", (1, 2)), ("mean", (1, 0))]:
        ours, other = prior[name].to_numpy()[0, :, *entry], theirs[name][:, *entry]
        assert stats.ks_2samp(np.abs(ours), np.abs(other)).pvalue > 0.001

    draws = {
        name: (("chain", "draw", *built.named_vars_to_dims.get(name, ["cell"])), value[None, :20])
        for name, value in theirs.items()
    }
    coords = {dim: list(labels) for dim, labels in built.coords.items()}
    tree = xr.DataTree.from_dict(
        {"posterior": xr.Dataset(draws, coords | {"chain": [0], "draw": range(20)})}
    )
    adopted = fa.adopt(tree, ROWS, model=model).posterior
    assert_allclose(adopted["uniquenesses"][0], theirs["uniquenesses"][:20], rtol=1e-5)
