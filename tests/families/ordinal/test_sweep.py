"""The Gibbs sampler's steps for responses and thresholds, and the variates that they use."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import special, stats

import fa_pymc as fa
from fa_pymc.families.choose import family_of
from fa_pymc.families.ordinal.gibbs.chains import Chains
from fa_pymc.families.ordinal.kernels import add_log_probabilities
from fa_pymc.sampling.kernels import variates
from fa_pymc.sampling.kernels.compiler import compiled
from fa_pymc.workflow.observations import observe

# Two items share their thresholds, and are correlated with a continuous column.
SHARED = """
f =~ a + b + y
a | low*t1 + high*t2
b | low*t1 + high*t2
"""


@compiled
def both_variates(size, first, second):
    return variates.uniforms(size, first), variates.exponentials(size, second)


def test_the_quick_variates_are_independent_uniforms_and_their_logarithms():
    uniform, exponential = both_variates(50_000, np.random.default_rng(1), np.random.default_rng(1))
    assert_allclose(exponential, -np.log(uniform), rtol=1e-14)
    assert stats.kstest(uniform, "uniform").pvalue > 0.01
    pairs = np.histogram2d(uniform[::2], uniform[1::2], bins=20)[0]
    assert stats.chisquare(pairs.ravel()).pvalue > 0.01


def test_log_probabilities_are_right_within_the_grid_and_beyond_it():
    cuts, predictors = np.array([-1e3, -2, -1.99, 3, 1e3]), np.linspace(-12, 12, 501)
    found, answers = np.zeros((4, 501)), np.arange(4, dtype=np.int8)[:, None]
    add_log_probabilities(
        answers, np.empty((0, 0)), np.tile(predictors, (1, 4, 1)), cuts[None], found
    )
    gaps = cuts[:, None] - predictors
    from_below, from_above = (sign * np.diff(special.ndtr(sign * gaps), axis=0) for sign in (1, -1))
    exact = np.where(gaps[:-1] > 0, from_above, from_below)  # whichever keeps its digits
    assert_allclose(found, np.log(exact), atol=1e-6, rtol=1e-6)


def test_shared_thresholds_have_their_posterior_given_the_other_parameters():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(30, 1)) + 0.4 * rng.normal(size=(30, 3))
    rows = pd.DataFrame(np.digitize(latent[:, :2], [-0.6, 0.5]), columns=["a", "b"])
    rows = rows.assign(y=latent[:, 2]).mask(np.arange(30)[:, None] % 7 == np.arange(3))
    model = fa.FactorModel(SHARED, ordinal=["a", "b"])
    data = observe(rows, model).moments
    sampler = family_of(data, model).sampler
    target = sampler.augmented(sampler.pose(data, model, fa.Priors()), data, model)
    chains = Chains.at(target, target.start(target.plain), [rng], lambda run: [run(0)])

    # With a step of 0 the outputs are never changed, so any normal distribution can be put there.
    q, loading, chains.step = target.responses.table.n_parameters, 0.9, 0.0
    precision = np.linalg.inv(loading**2 + (1 - loading**2) * np.eye(3))
    chains.states[0].outputs[q:] = [0, 0, 0, *precision.ravel(), 0.3, -0.2, 1, 1]
    drawn = chains.run(10_000, 1).cuts[0, 100:, 0, 0, 1:3]

    axis, (factor, weights) = np.linspace(-2, 2, 61), special.roots_hermitenorm(60)
    tau = np.array([(low, high) for low in axis for high in axis if low < high])
    spread, logs = np.sqrt(1 - loading**2), stats.norm.logpdf(tau, [0.3, -0.2]).sum(axis=1)
    cuts = np.pad(tau, [(0, 0), (1, 1)], constant_values=(-99, 99))
    chances = np.diff(special.ndtr((cuts[..., None] - loading * factor) / spread), axis=1)
    for *answers, y in target.rows[0].values:
        given = np.prod([chances[:, int(one)] for one in answers if not np.isnan(one)], axis=0)
        logs += np.log(
            given @ (weights * np.nan_to_num(stats.norm.pdf(y, loading * factor, spread), nan=1))
        )
    shares = special.softmax(logs)
    mean = shares @ tau
    assert_allclose(drawn.mean(axis=0), mean, atol=0.008)
    assert_allclose(drawn.std(axis=0), np.sqrt(shares @ (tau - mean) ** 2), rtol=0.04)
