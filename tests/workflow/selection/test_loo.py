"""Leave-one-out densities against ArviZ's."""

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fa_pymc.workflow.selection.loo import leave_one_out, relative_efficiency


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("chains, draws", [(4, 1000), (1, 300), (2, 60)])
def test_every_number_is_that_of_arviz(chains, draws):
    """The observations run from harmless to so influential that smoothing fails."""
    mean = np.random.default_rng(0).normal(size=(chains, draws))
    values = -((mean[..., None] * np.geomspace(0.01, 3, 40) - 1) ** 2) / 2
    tree = az.from_dict({"posterior": {"mean": mean}, "log_likelihood": {"y": values}})
    theirs = az.loo(tree, pointwise=True)
    ours = leave_one_out(values.reshape(-1, 40), relative_efficiency(tree.posterior.to_dataset()))
    assert_allclose(ours.elpd, theirs.elpd_i, rtol=1e-9)
    assert_allclose(ours.pareto_k, theirs.pareto_k, atol=1e-9)
    n_bad = int((theirs.pareto_k > theirs.good_k).sum())
    assert 0 < n_bad < 40
    assert_allclose(list(ours.columns.values()), [theirs.elpd, theirs.se, theirs.p, n_bad])


def test_too_few_draws_are_refused():
    with pytest.raises(ValueError, match="at least 25 draws"):
        leave_one_out(np.zeros((24, 3)), 1.0)
