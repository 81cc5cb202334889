import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import fa_pymc as fa
from fa_pymc.model.priors import lkj_correlations
from fa_pymc.spec.point import Point
from tests.helpers import BIFACTOR, HS, QUIET, dense_rows, numeric_jacobian, with_gaps
from tests.posteriors import target_of

FAST = {"mode": "FAST_COMPILE"}
TABLE = fa.datasets.holzinger_swineford(covariates=True)
TEXT = "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6\nspeed =~ x7 + x8 + x9"
BY_SCHOOL = fa.FactorModel(TEXT + "\nx1 ~~ x9", group="school", equal=["loadings", "intercepts"])


def at_start(model, names):
    """The values of these variables at the model's initial point."""
    outputs = model.replace_rvs_by_values([model[name] for name in names])
    function = model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore", **FAST)
    return dict(zip(names, function(model.initial_point())))


@pytest.mark.parametrize("description", [3, TEXT])
def test_pymcs_model_transforms_work_and_keep_the_start(description):
    rows = with_gaps(HS, 0.02)
    model = fa.build_model(HS.mask(np.isnan(rows)), description)
    start = at_start(model, ["loadings"])["loadings"]
    assert np.linalg.svdvals(start).min() > 0.3
    doubled = pm.do(model, {"uniquenesses": np.full(9, 2.0)})
    for changed in (model.copy(), doubled, pm.observe(model, {"y": rows[::-1] + 1})):
        assert_allclose(at_start(changed, ["loadings"])["loadings"], start)

    drawn = at_start(doubled, [variable.name for variable in doubled.free_RVs] + ["mean"])
    tree = az.from_dict({"posterior": {name: x[None, None] for name, x in drawn.items()}})
    pm.compute_log_likelihood(tree, model=doubled, compile_kwargs=FAST, **QUIET)
    expected = dense_rows(rows, drawn["mean"], start @ start.T + 2 * np.eye(9))
    assert_allclose(tree.log_likelihood["y"][0, 0], expected)


@pytest.mark.parametrize(
    "data, description, priors",
    [
        (TABLE, BY_SCHOOL, fa.Priors(loading_scale=0.8, lkj_eta=5)),
        (fa.Moments.from_data(HS * 10), fa.FactorModel(BIFACTOR), None),
    ],
)
def test_a_constrained_model_has_the_mode_of_fit(data, description, priors):
    options = {"jitter": False, "return_inferencedata": True, "compile_kwargs": FAST, "tol": 1e-13}
    mode = pm.find_MAP(model=fa.build_model(data, description, priors), **options, **QUIET)
    mode, fit = mode.posterior.isel(chain=0, draw=0), fa.fit(data, description, priors=priors)
    if description.group:
        mode, fit = mode.sel(group="Grant-White"), fit.groups["Grant-White"]
    assert_allclose(mode["uniquenesses"], fit.uniquenesses, 1e-3)
    assert_allclose(mode["mean"], fit.mean, 1e-4)
    assert_allclose(abs(mode["loadings"]), abs(fit.loadings), 1e-3, 1e-3)
    assert_allclose(abs(mode["factor_correlation"]), abs(fit.factor_correlation), atol=1e-3)


def log_posterior(logp, point):
    """With any learned scale of the loadings integrated out, as `sample` has it."""
    if "loading_variance_log__" not in point:
        return logp(point)
    grid = np.linspace(-5, 3, 65)
    return logsumexp([logp(point | {"loading_variance_log__": x}) + x for x in grid])


@pytest.mark.parametrize(
    "data, description, priors",
    [
        (with_gaps(HS, 0.02), 2, fa.Priors()),
        (HS, fa.FactorModel(BIFACTOR), fa.Priors(0.7, uniquenesses=pm.InverseGamma.dist(3, 1))),
        (HS, TEXT + "\ng =~ visual + verbal + speed", fa.Priors(cross_loading_scale=0.1)),
        (TABLE, BY_SCHOOL, fa.Priors(0.8, lkj_eta=5)),
    ],
)
def test_sample_has_the_density_of_build_model(data, description, priors):
    model, rng = fa.build_model(data, description, priors), np.random.default_rng(0)
    density = target_of(fa.fit(data, description), priors).density()
    names = ["parameters_std"] if "parameters_std" in model else [f"{x}_std" for x in Point._fields]
    outputs = model.replace_rvs_by_values([model[name] for name in names])
    values = model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore", **FAST)
    logp, start, gaps = model.compile_logp(jacobian=False, **FAST), model.initial_point(), []
    for _ in range(3):
        point = {name: x + 0.1 * rng.normal(size=x.shape) for name, x in start.items()}
        if isinstance(description, fa.FactorModel) and not description.is_text:
            point["loadings_std"] *= BIFACTOR  # the unused entries have a prior of their own
        found = values(point)
        z = density.locate(np.concatenate([part.ravel() for part in found]))
        of_sample = density.compiled.log_density(z)[0] - density.evaluate(z).log_jacobian
        gaps.append(of_sample - log_posterior(logp, point))
    assert np.ptp(gaps) < 1e-6


def test_a_pattern_keeps_the_released_variables():
    model = fa.build_model(HS, n_factors=3, pattern=BIFACTOR)
    names = {"loading_variance", "loadings_std", "uniquenesses_std", "mean_std"}
    assert {variable.name for variable in model.free_RVs} == names
    assert model.named_vars_to_dims["loadings_std"] == ("indicator", "factor")
    assert model.named_vars_to_dims["uniquenesses_std"] == ("indicator",)
    assert not at_start(model, ["loadings"])["loadings"][~BIFACTOR].any()


@pytest.mark.filterwarnings("ignore:PyTensor could not link to a BLAS")
def test_prior_draws_of_a_text_are_proper():
    model = fa.build_model(HS, TEXT)
    assert model.coords["loadings_term"][1] == "visual =~ x2"
    prior = pm.sample_prior_predictive(20, model, random_seed=0, compile_kwargs=FAST)
    assert np.linalg.eigvalsh(prior.prior["factor_correlation"]).min() > 0
    assert np.isfinite(prior.prior_predictive["y"]).all()


def test_the_correlations_have_the_lkj_density_and_its_jacobian():
    with pm.Model(coords={"pair": range(6)}) as model:
        correlations = lkj_correlations("r", 4, 2.5, "pair")
    z, r = pt.dvector(), pt.dvector()
    transform = model.rvs_to_transforms[correlations]
    backward = pytensor.function([z], transform.backward(z), **FAST)
    at = np.random.default_rng(0).normal(size=6)
    assert_allclose(transform.forward(r).eval({r: backward(at)}, **FAST), at)
    matrix = np.eye(4)
    matrix[np.tril_indices(4, -1)] = backward(at)
    expected = 1.5 * np.log(np.linalg.eigvalsh(matrix, "L")).sum()
    expected += np.linalg.slogdet(numeric_jacobian(backward, at)).logabsdet
    logp = model.compile_logp(**FAST)
    assert_allclose(logp({"r_unitrows__": at}) - logp({"r_unitrows__": 0 * at}), expected)
