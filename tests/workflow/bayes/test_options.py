"""What PyMC's users expect of a sampler's options and statistics."""

import inspect

import arviz as az
import numpy as np
import pytest
from scipy import stats

import fa_pymc as fa
from fa_pymc import progress
from fa_pymc.model.sampler import nuts
from tests.helpers import HS, QUIET

SHORT = {"draws": 400, "chains": 2, "progressbar": False}
OPTIONS = "draws", "tune", "chains", "cores", "target_accept", "random_seed", "progressbar"


@pytest.mark.parametrize("name", ["compare", "compare_methods"])
def test_functions_that_sample_take_the_same_options(name, monkeypatch):
    ours, theirs = (inspect.signature(f).parameters for f in (fa.sample, getattr(fa, name)))
    assert [theirs[key].default for key in OPTIONS] == [ours[key].default for key in OPTIONS]

    def spy(density, centers, plan, settings, rng):
        raise InterruptedError(plan.target_accept, settings)

    monkeypatch.setattr(nuts, "run_chains", spy)
    options = {"draws": 70, "tune": 60, "chains": 3, "cores": 1, "target_accept": 0.83}
    with pytest.raises(InterruptedError) as caught:
        getattr(fa, name)(HS, [1] if name == "compare" else 1, **options, **QUIET)
    assert caught.value.args == (0.83, nuts.Settings(progressbar=False, **options))


def test_target_accept_sets_the_acceptance_rate():
    tree = fa.sample(HS, 1, target_accept=0.99, **SHORT)
    assert "target_accept=0.99" in tree.attrs["sampler_plan"]
    assert tree.sample_stats["acceptance_rate"].mean() > 0.98
    with pytest.raises(ValueError, match="target_accept must lie between 0 and 1"):
        fa.sample(HS, 1, target_accept=95)


@pytest.mark.parametrize("thin", [1, 3])
def test_lp_is_the_joint_density_and_energy_is_of_successive_transitions(thin, monkeypatch):
    plan = nuts.Plan(careful=False, whiten=True, target_accept=0.8, adaptation="diag", thin=thin)
    monkeypatch.setattr(nuts, "FAST", plan)
    tree = fa.sample(HS[["x4", "x5", "x6", "x1"]], 1, **SHORT)
    joint = tree.log_likelihood["y"].sum("row")
    for term in tree.log_prior.data_vars.values():
        joint = joint + term.sum(set(term.dims) - {"chain", "draw"})
    assert np.ptp((tree.sample_stats["lp"] - joint).to_numpy()) < 1e-8
    # In a Gaussian of any dimension, the BFMI is 1.
    if thin == 1:
        bfmi = az.bfmi(tree)["energy"].mean()
    else:
        assert "energy" not in tree.sample_stats
        change, energy = (tree.sample_stats[key] for key in ("energy_change", "thinned_energy"))
        bfmi = (change**2).mean() / energy.var()
    assert 0.85 < bfmi < 1.35


def test_long_runs_show_progress_unless_told_not_to(monkeypatch, capfd):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0)
    monkeypatch.setattr(nuts, "POLL_SECONDS", 1e-3)
    fa.sample(HS, 1, **SHORT)
    fa.compare(HS, [1], evidence=True, **SHORT)
    fa.compare_methods(HS, 1, **SHORT)
    assert capfd.readouterr().err == ""
    fa.sample(HS, 1, draws=400, chains=2)
    assert "of 1,400 iterations" in capfd.readouterr().err


def test_chains_that_explore_the_rotations_travel_and_agree():
    rows = HS.iloc[:, :6]
    usual = fa.sample(rows, 2, **SHORT).posterior
    tree = fa.sample(rows, 2, explore_rotations=True, draws=1500, chains=2, **QUIET)
    assert tree.posterior.attrs["raw_loadings"] == "as sampled" != usual.attrs["raw_loadings"]

    def turns(group):
        """The angles through which x4's loadings turn from one draw to the next."""
        row = group["loadings_raw"].sel(indicator="x4").to_numpy() @ [1, 1j]
        return np.angle(row[:, 1:] / row[:, :-1])

    uniform = stats.uniform(-np.pi, 2 * np.pi).cdf
    assert stats.kstest(turns(usual).ravel(), uniform).pvalue > 0.001
    assert np.abs(turns(tree.posterior)).mean() < 1  # at random it is π/2
    assert np.ptp(turns(tree.posterior).cumsum(axis=1), axis=1).min() > 2 * np.pi
    for name in ("loadings", "uniquenesses"):
        gaps = tree.posterior[name].mean(("chain", "draw")) - usual[name].mean(("chain", "draw"))
        assert np.abs(gaps / usual[name].std(("chain", "draw"))).max() < 0.2
    with pytest.raises(ValueError, match="fixes the rotation"):
        fa.sample(rows, "f =~ x1 + x2 + x3", explore_rotations=True)
