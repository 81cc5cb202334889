"""Priors on single terms, against densities that are written out by hand with SciPy."""

import json
import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp, softmax

import fa_pymc as fa
from fa_pymc.families.ordinal.kernel_inputs import CUT_SCALE
from fa_pymc.sampling.kernels.common import as_positive, positive_log_density
from fa_pymc.sampling.prior_mass import log_prior_mass
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.problems import pose

ONE = "f =~ x1 + x2 + x3"
TWO = "f =~ x1 + x2 + x3\ng =~ x4 + x5 + x6"
QUICK = {"draws": 1000, "chains": 2, "cores": 1, "progressbar": False}


def rows(n=120, seed=0):
    rng = np.random.default_rng(seed)
    factors = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], n)
    values = np.repeat(factors, 3, axis=1) * [1, 0.8, 1.2, 1, 0.7, 0.9]
    values = 3 + 2 * (values + 0.7 * rng.standard_normal((n, 6)))
    return pd.DataFrame(values, columns=[f"x{j}" for j in range(1, 7)])


DATA = rows()
THREE = DATA[["x1", "x2", "x3"]]
NORMAL = fa.Priors(terms={"any": pm.Normal.dist(1, 0.5)}).terms["any"]

PAIRS = {
    "normal": (lambda: pm.Normal.dist(1990, 0.01), stats.norm(1990, 0.01)),
    "cauchy": (lambda: pm.Cauchy.dist(-1, 2), stats.cauchy(-1, 2)),
    "laplace": (lambda: pm.Laplace.dist(0.3, 2), stats.laplace(0.3, 2)),
    "gumbel": (lambda: pm.Gumbel.dist(1, 2), stats.gumbel_r(1, 2)),
    "logistic": (lambda: pm.Logistic.dist(0, 3), stats.logistic(0, 3)),
    "uniform": (lambda: pm.Uniform.dist(-3, 0), stats.uniform(-3, 3)),
    "gamma": (lambda: pm.Gamma.dist(3, 0.01), stats.gamma(3, scale=100)),
    "beta": (lambda: 2 * pm.Beta.dist(3, 2) - 1, stats.beta(3, 2, -1, 2)),
    "below": (
        lambda: pm.TruncatedNormal.dist(1, 2, upper=0.5),
        stats.truncnorm(-np.inf, -0.25, 1, 2),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_any_distribution_keeps_its_density(name):
    make, truth = PAIRS[name]
    priors = fa.Priors(terms={"a": make()})
    for copy in (fa.Priors.from_dict(json.loads(json.dumps(priors.to_dict()))), priors):
        assert pickle.loads(pickle.dumps(copy)) == priors
    prior, at = priors.terms["a"], truth.ppf([0.001, 0.2, 0.6, 0.999])
    assert prior.support == pytest.approx(truth.support(), abs=1e-12)
    assert prior.log_density(at[:, None]) == pytest.approx(truth.logpdf(at), abs=1e-8)
    step = 1e-5 * (at[2] - at[1])
    for x in at:
        slope = (truth.logpdf(x + step) - truth.logpdf(x - step)) / (2 * step)
        assert prior.gradient(np.array([x]))[0] == pytest.approx(slope, rel=1e-3, abs=1e-6)
        compiled = positive_log_density(as_positive(prior), 0, x)
        assert compiled == pytest.approx((truth.logpdf(x), slope), rel=1e-3, abs=1e-6)
    assert stats.kstest(prior.draw(np.random.default_rng(0), (2000, 1))[:, 0], truth.cdf)[1] > 0.01


# Each term of ONE with its prior, and the same from SciPy.
EVERY = {
    "f =~ x2": (lambda: pm.Normal.dist(1, 0.2), stats.norm(1, 0.2)),
    "f =~ x3": (lambda: pm.Uniform.dist(0.2, 1.3), stats.uniform(0.2, 1.1)),
    "f ~~ f": (lambda: pm.Gamma.dist(6, 2), stats.gamma(6, scale=0.5)),
    "x1 ~~ x1": (lambda: pm.InverseGamma.dist(5, 8), stats.invgamma(5, scale=8)),
    "x2 ~~ x2": (lambda: pm.LogNormal.dist(0.5, 0.4), stats.lognorm(0.4, scale=np.exp(0.5))),
    "x3 ~~ x3": (lambda: pm.Gamma.dist(4, 2), stats.gamma(4, scale=0.5)),
    "x1 ~ 1": (lambda: pm.StudentT.dist(4, mu=2, sigma=0.5), stats.t(4, 2, 0.5)),
    "x2 ~ 1": (lambda: pm.Normal.dist(0, 5), stats.norm(0, 5)),
    "x3 ~ 1": (
        lambda: pm.TruncatedNormal.dist(3, 1, upper=3.2),
        stats.truncnorm(-np.inf, 0.2, 3, 1),
    ),
}


@pytest.fixture(scope="module")
def every():
    return fa.Priors(terms={term: make() for term, (make, _) in EVERY.items()})


def normal_log_likelihood(values, mean, covariance):
    """(s,), for batches of μ and Σ."""
    gaps, scatter = mean - values.mean(axis=0), np.cov(values.T, ddof=0)
    scatter = scatter + gaps[:, :, None] * gaps[:, None]
    trace = np.linalg.trace(np.linalg.solve(covariance, scatter))
    return -len(values) / 2 * (np.linalg.slogdet(2 * np.pi * covariance)[1] + trace)


def log_joint(x, priors=None, has_marker=True):
    """Of THREE, for rows x (s, 9) in the order of EVERY; with no marker, λ₁ takes φ's place."""
    priors = priors or [truth for _, truth in EVERY.values()]
    total = sum(prior.logpdf(own) for prior, own in zip(priors, x.T))
    x = np.where(np.isfinite(total)[:, None], x, 1)
    loadings = x[:, [2, 0, 1]]
    if has_marker:
        loadings = np.column_stack([np.ones(len(x)), x[:, :2]]) * np.sqrt(x[:, [2]])
    covariance = loadings[:, :, None] * loadings[:, None] + x[:, 3:6, None] * np.eye(3)
    return total + normal_log_likelihood(THREE.to_numpy(), x[:, 6:], covariance)


def importance_sample(log_density, center, covariance, size=200_000):
    """The log integral, with draws and their weights."""
    proposal = stats.multivariate_t(center, 1.5 * covariance, df=6, seed=0)
    x = proposal.rvs(size)
    ratios = log_density(x) - proposal.logpdf(x)
    return logsumexp(ratios) - np.log(size), x, softmax(ratios)


def estimates(fit):
    table = fit.table()
    rows = pd.Series(table.estimate.to_numpy(), table.lhs + " " + table.op + " " + table.rhs)
    return pd.concat([rows, fit.mean.add_suffix(" ~ 1")])


def draws_of(posterior, terms):
    chosen = posterior.posterior["parameters"].sel(parameter=list(terms))
    return chosen.to_numpy().reshape(-1, len(terms))


def test_the_map_is_the_mode_of_the_density_written_by_hand(every, tmp_path):
    fit = fa.fit(THREE, ONE, priors=every)
    start = np.array([1, 1, 3, 2, 2, 2, 3, 3, 3.0])
    bounds = [(0.21, 1.29)] * 2 + [(0.1, 9)] * 6 + [(0, 3.2 - 1e-6)]
    best = optimize.minimize(lambda x: -log_joint(x[None])[0], start, bounds=bounds, tol=1e-14)
    assert estimates(fit)[list(EVERY)].to_numpy() == pytest.approx(best.x, abs=1e-4)
    assert "f =~ x2 has Normal (median 1, 90% from 0.671 to 1.33)" in " ".join(str(fit).split())
    fa.save(fit, tmp_path / "fit.nc")
    loaded = fa.load(tmp_path / "fit.nc")
    assert loaded.priors == every.for_mode()
    assert loaded.problem.log_density(fit.theta)[0] == fit.problem.log_density(fit.theta)[0]


def test_the_posterior_and_evidence_match_importance_sampling(every, tmp_path):
    fa.save(fa.sample(THREE, ONE, priors=every, **QUICK), tmp_path / "posterior.nc")
    posterior = fa.load(tmp_path / "posterior.nc")
    draws = draws_of(posterior, EVERY)
    log_evidence, x, weights = importance_sample(log_joint, draws.mean(axis=0), np.cov(draws.T))
    mean = weights @ x
    spread = np.sqrt(weights @ (x - mean) ** 2)
    assert np.abs((draws.mean(axis=0) - mean) / spread).max() < 0.12
    assert draws.std(axis=0) == pytest.approx(spread, rel=0.1)
    assert fa.evidence(posterior).log_evidence == pytest.approx(log_evidence, abs=0.08)

    for j, (term, (_, truth)) in enumerate(EVERY.items()):
        gaps = posterior.log_prior[term].to_numpy().ravel() - truth.logpdf(draws[:, j])
        assert np.ptp(gaps) < 1e-7
        prior = posterior.prior["parameters"].sel(parameter=term).to_numpy().ravel()
        assert stats.kstest(prior, truth.cdf)[1] > 0.001


def test_with_a_prior_on_every_term_the_sample_s_scale_has_no_part(every):
    """The prior's density, in the table's units, is the same whatever the data."""
    x = np.array([0.9, 1.1, 3, 2, 1.5, 2.5, 2, 3, 3])
    expected = sum(truth.logpdf(own) for (_, truth), own in zip(EVERY.values(), x))
    for data in (THREE, THREE * [0.5, 3, 1.5] - 1):
        model = fa.build_model(data, ONE, every)
        assert {variable.name for variable in model.free_RVs} == set(EVERY)
        found = sum(pm.logp(model[t], v).eval(mode="FAST_COMPILE") for t, v in zip(EVERY, x))
        assert found == pytest.approx(expected)
        problem = pose(observe(data, fa.FactorModel(ONE)).moments, fa.FactorModel(ONE), every)
        stated = problem.scaling.stated
        by_term = dict(zip(EVERY, x))
        values = [by_term.get(stated.describe(c), v) for c, v in enumerate(stated.offset)]
        theta = problem.scaling.theta_of(np.array(values))
        steps = problem.scaling.stated_values(theta + np.eye(9)) - values
        log_jacobian = np.linalg.slogdet(steps[:, stated.first_cells])[1]
        assert problem.log_prior(theta)[0] - log_jacobian == pytest.approx(expected)


@pytest.mark.parametrize(("center", "sign"), [(0.1, 1), (-0.5, -1)])
def test_a_prior_that_leans_to_one_sign_leaves_one_mirror_image(every, center, sign):
    leaning, loadings = stats.norm(center, 1), ["f =~ x2", "f =~ x3", "f =~ x1"]
    others = {term: every.terms[term] for term in list(EVERY)[3:]}
    terms = dict.fromkeys(loadings, NORMAL.moved(center - 2, 2)) | others
    model, priors = fa.FactorModel(ONE, unit_variance=True), fa.Priors(terms=terms)
    assert (sign * fa.fit(THREE, model, priors=priors).loadings.to_numpy() > 0).all()

    posterior = fa.sample(THREE, model, priors=priors, **QUICK)
    draws, truths = draws_of(posterior, terms), [truth for _, truth in EVERY.values()]
    assert (sign * draws[:, :3] > 0).all()
    truths[:3] = [leaning] * 3
    mass, _, _ = importance_sample(
        lambda x: log_joint(x, truths, False), draws.mean(axis=0), np.cov(draws.T), 50_000
    )
    # The log odds of loadings against their negatives are 2 × center × their sum.
    least_sum = 1 / (2 * abs(center)) if sign < 0 else 0
    of_sum = stats.norm(3 * center, np.sqrt(3))
    share = (
        of_sum.sf(0) if sign > 0 else of_sum.cdf(-least_sum) + of_sum.cdf(least_sum) - of_sum.cdf(0)
    )
    assert fa.evidence(posterior).log_evidence == pytest.approx(mass - np.log(share), abs=0.08)
    prior = fa.sample_prior(THREE, model, priors=priors).prior["parameters"]
    sums = prior.sel(parameter=loadings).sum("parameter")
    expected = 1 if sign > 0 else (of_sum.cdf(least_sum) - of_sum.cdf(0)) / share
    assert (sums > 0).mean() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("options", [{}, {"family": "student"}, {"ordinal": True}])
def test_a_factor_does_not_turn_round_to_meet_a_prior_on_its_path(options):
    data = 1 * (DATA > 3) if "ordinal" in options else DATA
    model = fa.FactorModel(f"{TWO}\ng ~ f", unit_variance=True, **options)
    priors = fa.Priors(terms={"g ~ f": NORMAL.moved(-0.9, 0.6)})  # Normal(-0.3, 0.3)
    draws = fa.sample(data, model, priors=priors, **QUICK | {"draws": 300}).posterior
    assert (draws["loadings"].sum("indicator") > 0).all()
    assert draws["parameters"].sel(parameter="g ~ f").mean() > 0.05
    if "ordinal" not in options:
        assert fa.fit(data, model, priors=priors).factor_correlation.iloc[0, 1] > 0.2


def test_a_bounded_prior_on_a_correlation_holds_for_factors_that_face_as_in_the_fit():
    model = fa.FactorModel(TWO, unit_variance=True)
    opposed = fa.Priors(terms={"g ~~ f": pm.Uniform.dist(-0.9, -0.1)})
    fit = fa.fit(DATA, model, priors=opposed)
    assert (fit.loadings.sum() > 0).all()
    assert fit.factor_correlation.iloc[0, 1] == pytest.approx(-0.1, abs=1e-3)
    # The correlation has the density 1/0.8 in place of 1/2.
    agreeing = fa.Priors(terms={"g ~~ f": pm.Uniform.dist(0.1, 0.9)}, loading_scale=1)
    informed, default = (
        fa.evidence(fa.sample(DATA, model, priors=priors, **QUICK)).log_evidence
        for priors in (agreeing, fa.Priors(loading_scale=1))
    )
    assert informed - default == pytest.approx(np.log(2 / 0.8), abs=0.1)


@pytest.mark.parametrize("spread", [0.02, 0.5, 3])
def test_the_constant_of_a_prior_cut_off_by_positive_definiteness(spread):
    text = "f =~ x1 + x2\ng =~ x3 + x4\nh =~ x5 + x6"
    terms = {"f ~~ g": pm.Normal.dist(0.8, spread), "f ~~ h": pm.Normal.dist(0.6, spread)}
    model = fa.FactorModel(text, unit_variance=True)
    problem = pose(observe(DATA, model).moments, model, fa.Priors(terms=terms))
    # Given the first two correlations, the third has an interval of this length.
    a, b = np.random.default_rng(0).normal([0.8, 0.6], spread, (1_000_000, 2)).T
    expected = np.mean(2 * np.sqrt((1 - a**2).clip(0) * (1 - b**2).clip(0)))
    expected /= 8  # each factor faces one way
    found = log_prior_mass(problem.prior, np.random.default_rng(0))
    assert found.error < 0.04
    assert found.value == pytest.approx(np.log(expected), abs=4 * found.error)


def test_rows_of_groups_labels_and_paths_take_their_priors():
    data = DATA.assign(school=np.repeat(["a", "b"], 60), age=np.arange(120) % 7 + 1990.0)
    text = "f =~ x1 + l*x2 + x3\ng =~ x4 + x5 + x6\ng ~ f + age\nx1 ~~ x4"
    wanted = {"l": 0.7, "g ~ f in b": 0.2, "g~age": 0.0, "f ~ 1 in b": 0.4, "x4 ~~ x1 in a": 0.3}
    wanted |= {"x2 ~ 1": 2.5, "g ~~ g in b": 2}
    terms = {term: NORMAL.moved(value - 2e-4, 2e-4) for term, value in wanted.items()}
    terms["g ~~ g in b"] = pm.Uniform.dist(1.999, 2.001)
    model = fa.FactorModel(text, group="school", equal=["loadings", "intercepts"])
    table = fa.fit(data, model, priors=fa.Priors(terms=terms), n_starts=1).table()
    found = table.set_index(["lhs", "op", "rhs", "group"]).estimate
    rows = [("f", "=~", "x2", "b"), ("g", "~", "f", "b"), ("g", "~", "age", "a")]
    rows += [("f", "~1", "", "b"), ("x1", "~~", "x4", "a"), ("x2", "~1", "", "b")]
    rows += [("g", "~~", "g", "b")]
    assert found[rows].to_numpy() == pytest.approx(list(wanted.values()), abs=2e-3)
    assert abs(found["g", "~", "f", "a"] - 0.2) > 0.05


@pytest.mark.parametrize("family", ["normal", "student"])
def test_verify_agrees_with_bounded_and_unbounded_priors(family):
    terms = {
        "f =~ x2": NORMAL,
        "g =~ x5": pm.TruncatedNormal.dist(1, 0.5, upper=2),
        "f ~~ g": pm.Gamma.dist(3, 2),
        "x1 ~~ x4": NORMAL.moved(-1, 1),
        "x1 ~ 1": pm.Uniform.dist(-5, 8),
    }
    model = fa.FactorModel(f"{TWO}\nx1 ~~ x4")
    if family == "student":  # with a free and a bounded term, beside its own
        terms = {term: terms[term] for term in ("f =~ x2", "x1 ~ 1")}
        terms["nu"] = 3 + 20 * pm.Beta.dist(2, 3)
        model = fa.FactorModel(ONE, family=family)
    assert fa.verify(DATA, model, priors=fa.Priors(terms=terms)).failures == []


def test_nu_takes_its_prior_even_in_an_exploratory_model():
    model, priors = (
        fa.FactorModel(1, family="student"),
        fa.Priors(terms={"nu": pm.Uniform.dist(3, 4)}),
    )
    assert fa.fit(THREE, model, priors=priors).nu == pytest.approx(4, abs=1e-4)
    posterior = fa.sample(THREE, model, priors=priors, **QUICK)
    for group in (posterior.posterior, posterior.prior):
        assert 3 < group["nu"].min() < 3.5 < group["nu"].max() < 4
    assert np.abs(posterior.log_prior["nu"]).max() < 1e-8


def test_loaded_priors_serve_every_function_of_a_pattern_or_a_text():
    terms = {"f =~ x2": NORMAL, "f ~~ g": pm.Beta.dist(2, 2)}
    priors = pickle.loads(pickle.dumps(fa.Priors(terms=terms)))  # which drops the distributions
    model = fa.build_model(DATA, TWO, priors)
    assert pm.logp(model["f ~~ g"], 0.25).eval(mode="FAST_COMPILE") == pytest.approx(np.log(1.125))
    start = pm.initial_point.make_initial_point_expression(
        free_rvs=model.free_RVs, rvs_to_transforms=model.rvs_to_transforms, initval_strategies={}
    )
    assert all(np.isfinite(value.eval(mode="FAST_COMPILE")).all() for value in start)

    prior = fa.sample_prior(DATA, fa.FactorModel(TWO, unit_variance=True), priors=priors).prior
    for term, truth in [("f =~ x2", stats.norm(1, 0.5)), ("f ~~ g", stats.beta(2, 2))]:
        assert stats.kstest(prior["parameters"].sel(parameter=term)[0], truth.cdf)[1] > 0.001

    pattern = pd.DataFrame(np.kron(np.eye(2), np.ones((3, 1))) > 0, DATA.columns, ["f", "g"])
    priors = fa.Priors(terms={"f =~ x2": NORMAL.moved(-1.6, 0.1)})
    loadings = fa.laplace(DATA, pattern, priors=priors).posterior["loadings"].sel(factor="f")
    assert loadings.sel(indicator="x2").mean() == pytest.approx(-1.5, abs=0.05)
    assert loadings.sel(indicator=["x1", "x3"]).max() < 0


def test_ordinal_loadings_take_their_priors():
    answers, lean = 1 * (THREE > 3.5), stats.norm(0.05, 0.5)
    patterns, counts = np.unique(answers, axis=0, return_counts=True)
    nodes, masses = np.polynomial.hermite_e.hermegauss(31)

    def log_density(x):
        is_proper, cuts = (np.abs(x[:, :3]) < 1).all(axis=1), x[:, 3:]
        loadings = np.where(is_proper[:, None], x[:, :3], 0)
        spreads = np.sqrt(1 - loadings**2)
        above = stats.norm.cdf((loadings * nodes[:, None, None] - cuts) / spreads)
        shares = [masses @ np.where(own, above, 1 - above).prod(axis=-1) for own in patterns]
        prior = lean.logpdf(loadings) + stats.norm.logpdf(cuts, 0, CUT_SCALE * spreads)
        total = counts @ np.log(np.maximum(shares, 1e-300)) + prior.sum(axis=1)
        return np.where(is_proper, total, -np.inf)

    terms = dict.fromkeys(["f =~ x1", "f =~ x2", "f =~ x3"], NORMAL.moved(-0.95, 1))
    model = fa.FactorModel(ONE, unit_variance=True, ordinal=True)
    posterior = fa.sample(answers, model, priors=fa.Priors(terms=terms), **QUICK)
    cuts = posterior.posterior["thresholds"].to_numpy().reshape(-1, 3)
    draws = np.hstack([draws_of(posterior, terms), cuts])
    assert (draws[:, :3] > 0).all()
    _, x, weights = importance_sample(log_density, draws.mean(axis=0), np.cov(draws.T), 10_000)
    assert np.abs((draws.mean(axis=0) - weights @ x) / draws.std(axis=0)).max() < 0.25
    for term, message in [("x1 ~~ x1", "follows from the other"), ("x1 | t1", "in order")]:
        with pytest.raises(ValueError, match=message):
            priors = fa.Priors(terms=terms | {term: pm.Gamma.dist(2, 2)})
            fa.sample(answers, model, priors=priors)


@pytest.mark.parametrize(
    ("model", "terms", "message"),
    [
        (ONE, ["f =~ x9"], "not a parameter or label"),
        (ONE, ["f =~ x1"], "is fixed at 1"),
        ("f =~ x1 + a*x2 + x3\nb := 2*a", ["b"], "is defined with :="),
        ("f =~ x1 + a*x2 + x3", ["a", "f=~x2"], "two priors"),
        ("f =~ x1 + a*x2 + a*x3", ["f =~ x2", "f =~ x3"], "two priors"),
        ("f =~ NA*x1 + a*x1 + b*x2 + c*x3\na + b + c == 3", ["b"], "an == constraint"),
        (1, ["F1 =~ x1"], "exploratory"),
        (ONE, ["x1 ~~ x1"], "must be positive"),
        (ONE, ["nu"], "only a t distribution has"),
        (fa.FactorModel(ONE, family="student"), ["nu"], "must be positive"),
        (fa.FactorModel(f"{ONE}\nnu == 4", family="student"), ["nu"], "fixes nu"),
    ],
)
def test_a_term_that_takes_no_such_prior_is_refused(model, terms, message):
    priors = fa.Priors(terms=dict.fromkeys(terms, NORMAL))
    for function in (fa.fit, fa.sample_prior):
        with pytest.raises(ValueError, match=message):
            function(THREE, model, priors=priors)


def test_a_distribution_that_is_no_prior_for_its_term_is_refused():
    for prior, message in [
        (0.5, "must be a PyMC distribution"),
        (pm.Poisson.dist(2), "continuous distribution of one value"),
        (pm.Normal.dist([0, 1], 1), "of one value"),
        (pm.Flat.dist(), "must integrate to 1"),
        (pm.Normal.dist(pm.Normal.dist(), 1), "must be numbers"),
    ]:
        with pytest.raises(ValueError, match=f"f =~ x2.*{message}"):
            fa.Priors(terms={"f =~ x2": prior})
    priors = fa.Priors(terms={"f ~~ g": pm.Uniform.dist(2, 3)})
    with pytest.raises(ValueError, match="between -1 and 1"):
        fa.fit(DATA, fa.FactorModel(TWO, unit_variance=True), priors=priors)


def test_the_mode_that_opposes_a_weak_reversed_marker_is_found():
    rng = np.random.default_rng(1)
    values = rng.normal(size=(200, 1)) * [-0.25, 0.8, 0.8, 0.8] + 0.6 * rng.normal(size=(200, 4))
    data = pd.DataFrame(values, columns=["x1", "x2", "x3", "x4"])
    found = []
    for prior in (pm.Normal.dist(1, 0.3), pm.TruncatedNormal.dist(1, 0.3, lower=0)):
        priors = fa.Priors(terms={f"f =~ x{j}": prior for j in (2, 3, 4)})
        found.append(fa.fit(data, "f =~ x1 + x2 + x3 + x4", priors=priors).table().estimate)
    np.testing.assert_allclose(*found, atol=1e-3)


def test_a_conflict_is_named_for_student_rows():
    priors = fa.Priors(terms={"f =~ x3": pm.Normal.dist(3, 0.02)})
    posterior = fa.sample(THREE, fa.FactorModel(ONE, family="student"), priors=priors, **QUICK)
    assert "largest shift is in f =~ x3" in fa.diagnose(posterior).prior_conflict


@pytest.mark.parametrize(("bound", "presses"), [(0.5, True), (10, False)])
def test_a_covariance_that_presses_on_its_bound_is_named(bound, presses):
    priors = fa.Priors(terms={"f ~~ g": pm.Uniform.dist(-bound, bound)})
    posterior = fa.sample(DATA, TWO, priors=priors, **QUICK)
    for result in (fa.fit(DATA, TWO, priors=priors), fa.diagnose(posterior)):
        assert ("not a correlation" in " ".join(str(result).split())) == presses
