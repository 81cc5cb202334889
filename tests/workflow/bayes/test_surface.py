import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fa_pymc as fa
from fa_pymc.workflow.bayes.surface import surface_around
from fa_pymc.workflow.posterior.reader import Posterior
from tests.helpers import QUIET, standard


def test_the_surface_of_a_t_posterior_is_the_profile_t_likelihood():
    scales = np.sqrt(np.random.default_rng(0).chisquare(4, (200, 1)) / 4)
    rows = np.asarray(standard(np.full((4, 1), 0.7)).simulate(200)) / scales
    model = fa.FactorModel(1, family="student")
    read = Posterior.read(fa.sample(rows, model, draws=400, tune=300, chains=2, **QUIET))
    draws = read.draws.take(np.s_[:, 0])
    surface = surface_around(read, 0, 0, draws.uniquenesses, draws.variances())
    uniqueness, communality, found = (part[8, 1] for part in surface)

    def loss(free):
        loadings = np.append(np.sqrt(communality), free[:3])
        shape = np.outer(loadings, loadings) + np.diag(np.append(uniqueness, np.exp(free[3:6])))
        t = stats.multivariate_t(free[6:10], shape * np.outer(read.scale, read.scale), free[10])
        return -t.logpdf(rows).sum()

    best = optimize.minimize(loss, [0.5] * 3 + [-1] * 3 + [0] * 4 + [4], method="BFGS")
    assert found < -1
    assert_allclose(found, -best.fun - fa.fit(rows, model).log_likelihood, atol=1e-3)
