"""What the samplers of the t and ordinal families add to the one route to a posterior."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fa_pymc as fa
from fa_pymc.families.ordinal import sampler as ordinal_sampler
from tests import dense_evidence as dense
from tests.workflow.ordinal.cases import latent_responses
from tests.workflow.student.cases import MODELS, ROWS, TEXT, student

SHORT = {"draws": 500, "tune": 300, "chains": 2, "cores": 1, "progressbar": False}
HEAVY = ROWS.head(120).apply(lambda column: (column - column.mean()) / column.std(ddof=0))

pytestmark = pytest.mark.usefixtures("few_extras")


@pytest.mark.parametrize(
    ("p", "model", "normal", "nu"),
    [
        (3, 1, dense.exploratory(3, 1), None),
        (6, TEXT, dense.correlated(2), None),
        (6, TEXT + "\nnu == 30", dense.correlated(2), 30),
    ],
)
def test_the_t_evidence_against_importance_sampling(p, model, normal, nu):
    rows = HEAVY.iloc[:, :p]
    found = fa.evidence(fa.sample(rows, student(model), **SHORT))
    expected, error = dense.log_evidence(
        dense.with_tails(normal, p, nu), [rows], 6000, dense.t_log_likelihood
    )
    assert found.error < 0.05 and error < 0.05
    assert found.log_evidence == pytest.approx(expected, abs=0.15)
    assert ("nu" in found.sensitivity.index) == (nu is None)


@pytest.mark.filterwarnings("ignore:The Laplace approximation is unreliable")
def test_a_fixed_nu_has_its_value_in_every_kind_of_draw():
    model = student(TEXT + "\nnu == 4")
    tree = fa.sample(HEAVY, model, **SHORT)
    others = fa.laplace(HEAVY, model).posterior, fa.sample_prior(HEAVY, model, draws=5).prior
    for draws in (tree.posterior, tree.prior, *others):
        assert_allclose(draws["nu"], 4)
    assert fa.diagnose(tree).ok


@pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning")
@pytest.mark.parametrize(("gap", "n_sweeps"), [(0, 1), (0.2, 2)])
def test_gibbs_goes_on_if_only_the_thresholds_disagree(gap, n_sweeps, monkeypatch):
    as_kept = ordinal_sampler._as_kept

    def with_one_chain_apart(augmented, draws):
        kept = as_kept(augmented, draws)
        kept[0, :, augmented.problem.n_structural] -= gap
        return kept

    monkeypatch.setattr(ordinal_sampler, "_as_kept", with_one_chain_apart)
    monkeypatch.setattr(ordinal_sampler, "MOST_SWEEPS", 2)
    answers = latent_responses(150, np.full((5, 1), 0.6), 0).map(np.round).clip(-1, 1)
    tree = fa.sample(answers, fa.FactorModel(1, ordinal=True), **SHORT | {"draws": 300, "tune": 50})
    assert tree.attrs["sampler_plan"] == f"sweeps to a draw: {n_sweeps}"
    assert fa.diagnose(tree).ok == (gap == 0)


def test_groups_share_one_prior_draw_of_nu():
    prior = fa.sample_prior(*MODELS["groups"], draws=5).prior
    assert prior["nu"].dims == ("chain", "draw")
