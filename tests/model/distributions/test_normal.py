import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.distributions.distribution import support_point
from pymc.logprob.utils import ParameterValueError

import fa_pymc as fa
from tests.helpers import HS, QUIET, dense_rows, random_parameters, with_gaps

FAST = {"mode": "FAST_COMPILE"}
POINT = random_parameters(4, 2, 0)
ARGUMENTS = POINT.mean, POINT.loadings, POINT.uniquenesses
ROWS = POINT.simulate(12)


@pytest.mark.parametrize("share", [0, 0.3])
def test_logp_with_a_mean_per_row(share):
    rows, means = with_gaps(ROWS, share), np.arange(48.0).reshape(12, 4) / 20
    logp = pm.logp(fa.FactorNormal.dist(means, *ARGUMENTS[1:]), rows).eval(**FAST)
    assert_allclose(logp, dense_rows(rows, means, POINT.covariance))


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("batched", ["loadings", "uniquenesses", "both"])
def test_batches_broadcast(share, batched):
    sizes = np.linspace(0.5, 2, 12)
    loadings = POINT.loadings * (1 if batched == "uniquenesses" else sizes[:, None, None])
    psi = POINT.uniquenesses * (1 if batched == "loadings" else sizes[:, None])
    rows, variable = with_gaps(ROWS, share), fa.FactorNormal.dist(0.5, loadings, psi)
    covariances = loadings @ loadings.mT + psi[..., None] * np.eye(4)
    expected = [dense_rows(row[None], 0.5, one)[0] for row, one in zip(rows, covariances)]
    assert_allclose(pm.logp(variable, rows).eval(**FAST), expected)
    assert pm.draw(variable, **FAST).shape == (12, 4)


def test_draws_and_support_point():
    draws = pm.draw(fa.FactorNormal.dist(*ARGUMENTS, size=(2, 20_000)), random_seed=1, **FAST)
    assert draws.shape == (2, 20_000, 4)
    assert_allclose(draws.mean(axis=(0, 1)), POINT.mean, atol=0.04)
    assert_allclose(np.cov(draws.reshape(-1, 4).T), POINT.covariance, atol=0.07)
    for size, shape in [(None, (4,)), ((3,), (3, 4))]:
        point = support_point(fa.FactorNormal.dist(*ARGUMENTS, size=size)).eval(**FAST)
        assert_allclose(point, np.broadcast_to(POINT.mean, shape), strict=True)


def test_bad_parameters():
    with pytest.raises(ValueError, match="loadings must have shape"):
        fa.FactorNormal.dist(0, np.ones(4), 1)
    with pytest.raises(ValueError, match="uniquenesses must have 4"):
        fa.FactorNormal.dist(0, POINT.loadings, np.ones(3))
    with pm.Model(), pytest.raises(ValueError, match="observed has 3 columns"):
        fa.FactorNormal("y", *ARGUMENTS, observed=ROWS[:, :3])
    with pytest.raises(ParameterValueError):
        pm.logp(fa.FactorNormal.dist(0, POINT.loadings, -np.ones(4)), ROWS).eval(**FAST)


def test_data_containers_can_change_size():
    with pm.Model() as model:
        rows = pm.Data("rows", ROWS)
        fa.FactorNormal("y", *ARGUMENTS, observed=rows)
        logp = model.compile_logp(**FAST)
        pm.set_data({"rows": ROWS[:5]})
    assert_allclose(logp({}), dense_rows(ROWS[:5], POINT.mean, POINT.covariance).sum())
    pm.set_data({"rows": (gappy := with_gaps(ROWS, 0.2))}, model)
    assert_allclose(
        model.compile_logp(**FAST)({}), dense_rows(gappy, POINT.mean, POINT.covariance).sum()
    )


def test_missing_cells_through_the_whole_of_pymc():
    rows = pd.DataFrame(with_gaps(HS.iloc[:150, 3:6], 0.15)).astype("Float64")
    with pm.Model(coords={"row": range(150), "indicator": list("abc")}) as model:
        mean = pm.Normal("mean", 3, 10, dims="indicator")
        loadings = pm.HalfNormal("loadings", 2, dims="indicator")
        psi = pm.Gamma("psi", 2, 2, dims="indicator")
        fa.FactorNormal(
            "y", mean, pt.expand_dims(loadings, 1), psi, observed=rows, dims=("row", "indicator")
        )
        with pytensor.config.change_flags(mode="FAST_RUN"):  # as users have it
            tree = pm.sample(
                200, tune=300, chains=2, random_seed=0, compute_convergence_checks=False, **QUIET
            )
        pm.compute_log_likelihood(tree, compile_kwargs=FAST, **QUIET)
        predictive = pm.sample_posterior_predictive(
            tree, random_seed=0, compile_kwargs=FAST, **QUIET
        )
        prior = pm.sample_prior_predictive(5, random_seed=0, compile_kwargs=FAST)
    assert [variable.name for variable in model.free_RVs] == ["mean", "loadings", "psi"]
    assert_allclose(
        tree.posterior["psi"].mean(("chain", "draw")), fa.fit(rows, 1).uniquenesses, atol=0.08
    )
    draw = tree.posterior.isel(chain=0, draw=0)
    point = fa.Parameters(*(draw[name].to_numpy() for name in ("loadings", "psi", "mean")))
    expected = dense_rows(rows.to_numpy(float, na_value=np.nan), point.mean, point.covariance)
    assert_allclose(tree.log_likelihood["y"][0, 0], expected)
    assert np.isfinite(predictive.posterior_predictive["y"]).sum() == 2 * 200 * 150 * 3
    assert prior.prior_predictive["y"].shape == (1, 5, 150, 3)


@pytest.mark.parametrize("data", [HS * 100, fa.Moments.from_data(HS), with_gaps(HS, 0.05)])
def test_the_plain_model_has_the_same_mode_under_pymcs_own_optimiser(data):
    priors = fa.Priors(loading_scale=0.8)
    options = {"jitter": False, "return_inferencedata": True, "compile_kwargs": FAST, "tol": 1e-13}
    mode = pm.find_MAP(model=fa.build_model(data, 3, priors), **options, **QUIET).posterior
    assert_allclose(mode["uniquenesses"][0, 0], fa.fit(data, 3, priors=priors).uniquenesses, 1e-3)


@pytest.mark.parametrize("p, share", [(4, 0), (4, 0.02), (22, 0)])
def test_rows_that_share_a_mean_cost_only_their_moments(p, share):
    point, n = random_parameters(p, 2, 1), 1013
    rows = with_gaps(point.simulate(n) + 1e3, share)
    with pm.Model(coords={"row": range(n), "indicator": range(p)}) as model:
        mean, psi = pm.Flat("mean", dims="indicator"), pm.Flat("psi", dims="indicator")
        fa.FactorNormal("y", mean, point.loadings, psi, observed=rows, dims=("row", "indicator"))
    at = {"mean": point.mean + 1e3, "psi": point.uniquenesses}
    shifted = fa.Parameters(point.loadings, point.uniquenesses, at["mean"])
    logp, gradient = model.compile_logp(**FAST), model.compile_dlogp(**FAST)
    by_row = model.compile_logp(model.observed_RVs, sum=False, **FAST)(at)[0]
    assert_allclose(by_row[:20], dense_rows(rows[:20], shifted.mean, point.covariance))
    assert_allclose(logp(at), by_row.sum(), 1e-12)
    score = fa.score(shifted, rows)
    assert_allclose(gradient(at), np.concatenate([score.mean, score.uniquenesses]), 1e-8)
    for function in (logp, gradient):
        shapes = [getattr(v.type, "shape", ()) for v in function.f.maker.fgraph.variables]
        assert not any(n in shape for shape in shapes)
