"""The draws of `build_model` for heavy tails and for ordinal items, in every tool."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fa_pymc as fa
from tests.helpers import HS
from tests.workflow.ordinal.cases import TWO, two_factors

ROWS, ANSWERS = HS.iloc[:80, :6], two_factors(150, seed=0)
TEXT = "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6"


def draws_near_start(built):
    """Two chains of 20 points, with the variables that `pm.sample` would record."""
    rng, start = np.random.default_rng(0), built.initial_point()
    recorded = [x for x in built.unobserved_value_vars if not x.name.endswith("__")]
    options = {"inputs": built.value_vars, "mode": "FAST_COMPILE", "on_unused_input": "ignore"}
    values = built.compile_fn(recorded, **options)
    points = [{k: x + 0.05 * rng.normal(size=x.shape) for k, x in start.items()} for _ in range(40)]
    draws = {
        variable.name: np.reshape(x, (2, 20, *np.shape(x)[1:]))
        for variable, x in zip(recorded, zip(*map(values, points)))
    }
    coords, dims = pm.backends.arviz.coords_and_dims_for_inferencedata(built)
    return az.from_dict({"posterior": draws}, coords=coords, dims=dims)


def scale_matrices(tree):
    draws = tree.posterior
    loadings = draws["loadings"].to_numpy()
    phi = np.asarray(draws.get("factor_correlation", np.eye(loadings.shape[-1])))
    return loadings @ phi @ loadings.mT + draws["uniquenesses"].to_numpy()[..., None] * np.eye(6)


def use_every_tool(adopted, tmp_path):
    fa.save(adopted, tmp_path / "adopted.nc")
    adopted = fa.load(tmp_path / "adopted.nc")
    assert fa.diagnose(adopted).rhat < 1.5
    assert fa.factor_scores(adopted).notnull().all()
    assert str(fa.predictive_checks(adopted, draws=10)) and str(fa.identify(adopted))
    assert adopted.log_likelihood["y"].notnull().all() and "prior" not in adopted.children
    rows = adopted.observed_data["y"].to_pandas() if "nu" in adopted.posterior else ANSWERS
    assert_allclose(fa.log_likelihood(adopted, rows), adopted.log_likelihood["y"])
    assert fa.impute(adopted, rows.mask(np.eye(*rows.shape) == 1)).notnull().all()
    assert len(fa.reliability(adopted))
    fa.plots.loadings(adopted)
    plt.close("all")


@pytest.mark.parametrize("definition", [2, TEXT])
def test_student_draws_keep_their_tails(definition, tmp_path):
    model = fa.FactorModel(definition, family="student")
    tree = draws_near_start(fa.build_model(ROWS, model))
    last = tree.posterior.isel(chain=1, draw=-1)
    shape = scale_matrices(tree)[1, -1]
    expected = stats.multivariate_t(last["mean"], shape, float(last["nu"])).logpdf(ROWS)
    for adopted in (fa.adopt(tree, ROWS), fa.adopt(tree, ROWS, model=model)):
        assert_allclose(adopted.log_likelihood["y"][1, -1], expected)
        use_every_tool(adopted, tmp_path)

    for nu, law in [
        (4, stats.multivariate_t(last["mean"], shape, 4)),
        (np.inf, stats.multivariate_normal(last["mean"], shape)),
    ]:
        assert_allclose(fa.adopt(tree, ROWS, nu=nu).log_likelihood["y"][1, -1], law.logpdf(ROWS))
    with pytest.raises(ValueError, match="family is 'normal', but the draws have a nu"):
        fa.adopt(tree, ROWS, model=definition)
    with pytest.raises(ValueError, match="one positive value"):
        fa.adopt(tree, ROWS, nu="uniquenesses")


@pytest.mark.parametrize("definition", [2, TWO])
def test_ordinal_draws_keep_their_thresholds(definition, tmp_path):
    model = fa.FactorModel(definition, ordinal=True)
    tree = draws_near_start(fa.build_model(ANSWERS, model))
    adopted = fa.adopt(tree, ANSWERS, model=model if definition == TWO else None)
    assert_allclose(fa.covariance_draws(adopted), scale_matrices(tree), atol=1e-9)
    assert_allclose(adopted.posterior["thresholds"], tree.posterior["thresholds"])
    use_every_tool(adopted, tmp_path)

    with pytest.raises(ValueError, match="that build_model had"):
        fa.adopt(tree, ANSWERS, model=fa.FactorModel(1, ordinal=True))
    with pytest.raises(ValueError, match="this model has none"):
        fa.adopt(tree, ANSWERS, model=fa.FactorModel(definition, ordinal=False))
    if definition == TWO:
        with pytest.raises(ValueError, match="pass the model="):
            fa.adopt(tree, ANSWERS)
