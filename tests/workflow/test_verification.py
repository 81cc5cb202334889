from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy.linalg import toeplitz

import fa_pymc as fa
from fa_pymc.data.standardized import Standardized
from fa_pymc.families.normal import pymc_form as build
from fa_pymc.graph.likelihood import held_constant
from fa_pymc.model import distributions as normal
from fa_pymc.sampling.kernels.compiler import CompiledDensity
from tests.helpers import BIFACTOR, HS, published, with_gaps


@pytest.mark.parametrize(
    "data, k, options",
    [
        (HS, 3, {}),
        (HS, 3, {"priors": fa.Priors()}),
        (with_gaps(HS, 0.05), 2, {"priors": fa.Priors(0.5, 3, 1)}),
        (HS, 3, {"priors": fa.Priors(), "pattern": BIFACTOR}),
        (HS.iloc[:7], 1, {}),
        (published("longley"), 3, {}),
    ],
)
def test_the_engines_and_gradients_agree(data, k, options):
    check = fa.verify(data, k, **options)
    assert check.ok, str(check)
    assert check.gradient_error < 1e-9
    assert check.uniqueness_gap < 1e-4
    assert check.log_likelihood_gap < 1e-4
    assert check.pymc.heywood == check.scipy.heywood


@pytest.mark.parametrize("position, name", [(0, "mean"), (1, "loadings"), (2, "uniquenesses")])
def test_a_planted_gradient_is_caught(monkeypatch, position, name):
    """The value stays right, and so does the optimum: only a point away from it can tell."""
    true = build.log_likelihood_in_units

    def planted(stack, center, scale, parameters, as_data):
        parameters = list(parameters)
        x = parameters[position]
        parameters[position] = x + 1e-6 * (x - held_constant(x))
        return true(stack, center, scale, parameters, as_data)

    monkeypatch.setattr(build, "log_likelihood_in_units", planted)
    check = fa.verify(HS.iloc[:, :4], 1)
    assert check.failures == [f"the gradients differ for {name}"]
    assert "DISAGREE" in str(check)


def test_mirror_image_optima_are_a_tie_and_a_worse_optimum_is_a_failure():
    data = fa.Moments.from_covariance(toeplitz(0.4 ** np.arange(4)), 100)
    check = fa.verify(data, 1)
    theta = check.scipy.points.take(np.s_[0, ::-1]).ravel()
    mirrored = replace(check.scipy, estimate=replace(check.scipy.estimate, theta=theta))
    assert check.ok
    assert replace(check, pymc=mirrored).tied
    worse = fa.fit(data, 1, min_uniqueness=0.7)
    assert len(replace(check, pymc=worse).failures) == 2


def test_the_pymc_engine_uses_pymcs_optimiser_and_no_analytic_score(monkeypatch):
    calls, find = [], pm.find_MAP
    monkeypatch.setattr(pm, "find_MAP", lambda **options: calls.append(1) or find(**options))
    monkeypatch.setattr("fa_pymc.gaussian.objective.evaluate", None)
    monkeypatch.setattr("fa_pymc.exploratory.solve.evaluate_by_normal_equations", None)
    monkeypatch.setattr("fa_pymc.exploratory.newton.minimize", None)
    assert fa.fit(HS, 2, engine="pymc", n_starts=1).converged
    assert calls


SMALL = HS.iloc[:, :4]


def test_pymcs_optimiser_must_itself_climb(monkeypatch):
    find = pm.find_MAP

    def stay_put(**options):
        result = find(**options | {"maxiter": 1})
        result["posterior"] = result.posterior.to_dataset() * 0
        return result

    monkeypatch.setattr(pm, "find_MAP", stay_put)
    assert "the PyMC engine did not converge" in fa.verify(SMALL, 1).failures


@pytest.fixture
def corrupted_stack(monkeypatch):
    true = Standardized.stack.func
    corrupted = property(lambda data: (stack := true(data))._replace(values=1.1 * stack.values))
    monkeypatch.setattr(Standardized, "stack", corrupted)


@pytest.mark.parametrize(
    "data, priors",
    [
        (with_gaps(SMALL, 0.05), None),
        (SMALL, fa.Priors()),
        (fa.Moments.from_covariance(SMALL.cov(), 301), fa.Priors()),
    ],
)
def test_a_corrupted_stack_fools_both_engines_but_not_the_dense_density(
    corrupted_stack, data, priors
):
    check = fa.verify(data, 1, priors)
    assert check.covariance_gap < 1e-4
    assert check.value_errors[["the reported fits", "the SciPy engine"]].min() > 1e-3
    assert "the dense density contradicts" in check.failures[-1]


def test_data_too_large_for_a_dense_density_are_checked_in_part(monkeypatch, request):
    monkeypatch.setattr("fa_pymc.families.reference.MOST_OPERATIONS", 0)
    monkeypatch.setattr("fa_pymc.families.normal.pymc_form.EXPLORATORY_COLUMNS", 3)
    rows = with_gaps(SMALL, 0.05)
    assert fa.verify(rows, 1).ok
    request.getfixturevalue("corrupted_stack")
    assert fa.verify(rows, 1).value_errors["the PyMC engine"] > 1e-3


@pytest.mark.parametrize(
    "function, name",
    [("log_likelihood_in_units", "FactorNormal"), ("row_log_likelihood", "FactorNormal by row")],
)
def test_faults_in_factor_normal_are_caught(monkeypatch, function, name):
    true = getattr(normal, function)

    def planted(*arguments, **keywords):
        right = true(*arguments, **keywords)
        return right + 1e-6 * (right - held_constant(right)) + 1e-3

    monkeypatch.setattr(normal, function, planted)
    check = fa.verify(SMALL, 1)
    assert check.failures[-1] == f"the dense density contradicts {name}"
    assert list(check.gradient_errors.columns[check.gradient_errors.max() > 1e-9]) == [name]


@pytest.mark.parametrize(
    "fault, failure",
    [
        ("value", "the dense density contradicts the sampler"),
        ("gradient", "finite differences contradict the sampler's gradient"),
        ("Jacobian", "finite differences contradict the sampler's Jacobian"),
    ],
)
@pytest.mark.parametrize("model", [1, "f =~ x1 + x2 + x3"])
def test_faults_in_the_density_that_nuts_uses_are_caught(monkeypatch, model, fault, failure):
    true_density, true_outputs = CompiledDensity.log_density, CompiledDensity.outputs

    def log_density(compiled, z):
        value, gradient = true_density(compiled, z)
        if fault == "gradient":
            return value, gradient * (1 + 1e-3)
        return value + 0.01 * z[0], gradient + 0.01 * (np.arange(len(z)) == 0)

    def outputs(compiled, z):
        """The last output is the log Jacobian: this makes it agree with the faulty value."""
        found = true_outputs(compiled, z)
        found[..., -1] += 0.01 * z[..., 0]
        return found

    monkeypatch.setattr(CompiledDensity, "log_density", log_density)
    if fault == "Jacobian":
        monkeypatch.setattr(CompiledDensity, "outputs", outputs)
    assert fa.verify(SMALL, model).failures == [failure]


TABLE = fa.datasets.holzinger_swineford(covariates=True)
TEXT = "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6"
BY_SCHOOL = fa.FactorModel(TEXT + "\nx2 ~~ x4", group="school", equal=["loadings", "intercepts"])


@pytest.mark.parametrize(
    "data, model, priors",
    [
        (TABLE.assign(x1=TABLE["x1"].mask(TABLE["x9"] > 7)), BY_SCHOOL, fa.Priors()),
        (
            fa.Moments.from_covariance(HS.cov(), 301),
            TEXT + "\nc =~ x9\ng =~ visual + verbal + c",
            None,
        ),
    ],
)
def test_constrained_models_agree(data, model, priors):
    check = fa.verify(data, model, priors)
    assert check.ok, str(check)
    assert check.uniqueness_gap < 1e-4
    assert "covariances" in check.gradient_errors.index


def test_pymcs_optimiser_reaches_a_singular_factor_correlation():
    text = "a =~ x4 + x1\nb =~ x5 + x2"
    ours, pymcs = fa.fit(HS, text), fa.fit(HS, text, engine="pymc", n_starts=1)
    assert pymcs.converged
    assert pymcs.singular == ours.singular == [("a", "b")]
    assert abs(pymcs.log_likelihood - ours.log_likelihood) < 1e-4


def test_groups_put_on_the_wrong_scale_are_caught(monkeypatch):
    monkeypatch.setattr("fa_pymc.data.groups.on_scale_of", lambda shared, own, stack: stack)
    check = fa.verify(TABLE, fa.FactorModel("verbal =~ x4 + x5 + x6", group="school"))
    assert check.covariance_gap < 1e-4
    assert check.value_errors["the reported fits"] > 1e-3
