"""`verify` for t and ordinal models: their samplers, and all that their objectives can hold."""

import numpy as np
import pandas as pd
import pytest

import fa_pymc as fa
from fa_pymc.families.choose import family_of
from fa_pymc.families.ordinal.gibbs import chains
from fa_pymc.families.pymc_form import Case
from fa_pymc.families.student import sampler as student_sampler
from fa_pymc.spec.priors import Gamma
from fa_pymc.workflow.bayes.build_model import pose_posterior, rows_by_group
from fa_pymc.workflow.observations import observe
from tests.helpers import HS

ROWS = HS.iloc[:150, :6]
ANSWERS = ROWS.apply(pd.qcut, q=3, labels=False)
TEXT = "a =~ x1 + x2 + x3\nb =~ x4 + x5 + x6"
STUDENT, ORDINAL = fa.FactorModel(0, family="student"), fa.FactorModel(1, ordinal=True)


def sampler_errors(data, model):
    """The part of `verify` that checks the sampler, without its two fits."""
    seen = observe(data, model)
    form, problem = (
        family_of(seen.moments, model).pymc,
        pose_posterior(seen.moments, model, fa.Priors()),
    )
    raw = form.raw_data(seen.moments, rows_by_group(seen))
    return form.check_sampler(Case(seen.moments, model, raw), problem, np.random.default_rng(0))


@pytest.mark.parametrize(
    "owner, method, data, model",
    [
        (student_sampler.StudentSampler, "density_at", ROWS, STUDENT),
        (chains.Chains, "run", ANSWERS.iloc[:, 3:], ORDINAL),
    ],
)
def test_a_sampler_that_raises_fails(monkeypatch, owner, method, data, model):
    monkeypatch.setattr(owner, method, lambda *_: 1 / 0)
    assert fa.verify(data, model).failures == ["the sampler raised ZeroDivisionError"]


def test_a_wrong_prior_in_the_t_sampler_fails(monkeypatch):
    monkeypatch.setattr(student_sampler, "nu_prior", lambda priors: Gamma(2.0, 0.11))
    assert fa.verify(ROWS, STUDENT).failures == ["the dense density contradicts the sampler"]


def test_wrong_rows_in_the_t_sampler_are_caught(monkeypatch):
    true, model = student_sampler.as_rows, fa.FactorModel(1, family="student")
    assert sampler_errors(ROWS, model).values["the sampler"] < 1e-12
    monkeypatch.setattr(
        student_sampler, "as_rows", lambda stack: true(stack._replace(values=1.001 * stack.values))
    )
    assert sampler_errors(ROWS, model).values["the sampler"] > 1e-6


def with_too_low_a_power(true):
    def planted(augmented):
        units = true.func(augmented)
        return units._replace(jacobian_powers=units.jacobian_powers - 1)

    return property(planted)


def without_the_widths_jacobian(true):
    return lambda *given: true(*given)._replace(counts=true(*given).counts * 2)


def with_narrow_loadings(true):
    def planted(*given):
        inputs = true(*given)
        priors = [
            one._replace(precisions=3 * one.precisions, degrees_of_freedom=np.inf)
            for one in inputs.student_priors
        ]
        return inputs._replace(student_priors=priors)

    return planted


@pytest.mark.parametrize(
    "owner, name, plant, wrong",
    [
        (chains, "CUT_SCALE", lambda true: true, ""),
        (chains, "CUT_SCALE", lambda true: true / 10, "thresholds"),
        (chains, "table_inputs", with_narrow_loadings, "hidden units"),
        (chains.Augmented, "units", with_too_low_a_power, "hidden units"),
        (chains.Augmented, "layout", without_the_widths_jacobian, "thresholds"),
    ],
)
def test_faults_in_the_steps_of_a_sweep_are_caught(monkeypatch, owner, name, plant, wrong):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    (check,) = sampler_errors(ANSWERS, fa.FactorModel(TEXT + "\nx1 ~~ x4", ordinal=True)).checks
    assert wrong in check.failure and bool(check.failure) == bool(wrong)


@pytest.mark.parametrize(
    "text, options",
    [
        (TEXT, {"group": "half", "equal": ["loadings"]}),
        (TEXT + "\na ~ half\nb ~ a\nx2 ~ half", {}),
        ("a =~ x1 + c*x2 + c*x3\nb =~ NA*x4 + 0.7*x5 + x6\nb ~~ 1*b\nx3 ~~ x6", {}),
    ],
)
def test_the_gibbs_sampler_passes_under_constraints(text, options):
    model = fa.FactorModel(text, ordinal=list(ANSWERS), **options)
    (check,) = sampler_errors(ANSWERS.assign(half=ANSWERS.index % 2), model).checks
    assert not check.failure


def test_the_pymc_engine_starts_a_t_model_from_its_own_optima(monkeypatch):
    expected = fa.fit(ROWS, fa.FactorModel(1, family="student")).log_likelihood
    monkeypatch.setattr("fa_pymc.gaussian.objective.ExploratoryLikelihood.value_and_gradient", None)
    monkeypatch.setattr("fa_pymc.exploratory.newton.minimize", None)
    found = fa.fit(ROWS, fa.FactorModel(1, family="student"), engine="pymc", n_starts=1)
    assert found.log_likelihood == pytest.approx(expected, abs=1e-6)


def test_the_pymc_engine_takes_weights_and_a_fixed_nu():
    model = fa.FactorModel("b =~ x4 + x5 + x6\nnu == 4", family="student")
    weights = np.random.default_rng(0).uniform(0.2, 3, len(ROWS))
    ours = fa.fit(ROWS, model, weights=weights)
    pymcs = fa.fit(ROWS, model, weights=weights, engine="pymc", n_starts=1)
    assert pymcs.converged and pymcs.nu == 4
    assert pymcs.log_likelihood == pytest.approx(ours.log_likelihood, abs=1e-6)


def test_stated_thresholds_and_scale_factors_are_verified():
    text = "b =~ x4 + l*x5 + l*x6 + x1\nx5 | u*t1\nx6 | u*t1\nx4 | 0.5*t2\nx6 ~*~ NA*x6"
    check = fa.verify(ANSWERS, fa.FactorModel(text, ordinal=True))
    assert check.ok, str(check)
    assert {"thresholds", "scale factors"} <= set(check.gradient_errors.index)
    assert "log-likelihood" not in str(check)
    assert "standard errors of the posterior" in str(check)
