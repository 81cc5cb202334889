from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy.linalg import toeplitz

import fa_pymc as fa
from fa_pymc.graph.mahalanobis import held_constant
from fa_pymc.model import build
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
        (published("harman74"), 7, {}),
    ],
)
def test_the_engines_and_gradients_agree(data, k, options):
    check = fa.verify(data, k, **options)
    assert check.ok, str(check)
    assert check.gradient_error < 1e-9
    assert check.uniqueness_gap < 1e-4
    assert check.log_likelihood_gap < 1e-4
    assert check.pymc.heywood == check.scipy.heywood


@pytest.mark.parametrize("position, name", [(1, "mean"), (2, "loadings"), (3, "uniquenesses")])
def test_a_planted_gradient_is_caught(monkeypatch, position, name):
    """The value stays right, and so does the optimum: only a point away from it can tell."""
    true = build.total_log_likelihood

    def planted(*arguments):
        arguments = list(arguments)
        x = arguments[position]
        arguments[position] = x + 1e-6 * (x - held_constant(x))
        return true(*arguments)

    monkeypatch.setattr(build, "total_log_likelihood", planted)
    check = fa.verify(HS.iloc[:, :4], 1)
    assert check.failures == [f"the gradients differ for {name}"]
    assert "DISAGREE" in str(check)


def test_mirror_image_optima_are_a_tie_and_a_worse_optimum_is_a_failure():
    data = fa.Moments.from_covariance(toeplitz(0.4 ** np.arange(4)), 100)
    check = fa.verify(data, 1)
    mirrored = replace(check.scipy, point=check.scipy.point.take(slice(None, None, -1)))
    assert check.ok
    assert replace(check, pymc=mirrored).tied
    worse = fa.fit(data, 1, min_uniqueness=0.7)
    assert len(replace(check, pymc=worse).failures) == 2


def test_the_pymc_engine_uses_pymcs_optimiser_and_no_analytic_score(monkeypatch):
    calls, find = [], pm.find_MAP
    monkeypatch.setattr(pm, "find_MAP", lambda **options: calls.append(1) or find(**options))
    monkeypatch.setattr("fa_pymc.core.solvers.solve.log_density", None)
    monkeypatch.setattr("fa_pymc.core.solvers.newton.solve", None)
    assert fa.fit(HS, 2, engine="pymc", n_starts=1).converged
    assert calls
