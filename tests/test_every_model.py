"""Every public function, crossed with every family and every kind of model.

Each cell agrees with something independent, or is refused as the table of refusals says. The
independent things are the truth that the data were drawn from, SciPy's dense densities, and
quadrature over the two factors.
"""

import re
import warnings
from dataclasses import dataclass, replace
from functools import cache, cached_property

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fa_pymc as fa
from fa_pymc.families.refusals import WITH_WEIGHTS, Feature
from tests.helpers import QUIET

N, NU, NAMES = 600, 5, [*"abcdei"]
LOADINGS = np.kron(np.eye(2), [[0.85], [0.8], [0.75]])
PHI = np.array([[1, 0.3], [0.3, 1]])
SIGMA = LOADINGS @ PHI @ LOADINGS.T + np.diag(1 - np.sum(LOADINGS**2, axis=1))
TEXT = "f =~ a + b + c\nh =~ d + e + i"
KINDS = {
    "exploratory": {"definition": 2},
    "confirmatory": {"definition": TEXT},
    "groups": {"definition": TEXT, "group": "g", "equal": ["loadings", "intercepts"]},
    "regression": {"definition": TEXT + "\nf ~ p*x\nh ~ q*f + x\nindirect := p*q"},
}
THRESHOLDS = [-0.5, 0.5]
SLOPES = LOADINGS @ [0.4, 0.3]  # on the covariate x, a dummy of variance 1
FAMILIES = ["normal", "weighted", "student", "weighted student", "ordinal"]
SAMPLING_ERROR = 0.15  # about three standard errors of a correlation, in a group of binary items
RUN = {"draws": 300, "chains": 2, **QUIET}

# Short runs may fall short of the ESS that `sample` asks for.
pytestmark = pytest.mark.filterwarnings("ignore::fa_pymc.ConvergenceWarning")


@dataclass(frozen=True)
class Case:
    family: str
    kind: str

    @cached_property
    def data(self):
        rng = np.random.default_rng(3)
        slopes, x = SLOPES * (self.kind == "regression"), np.arange(N) % 2 * 2.0
        rows = rng.multivariate_normal(np.zeros(6), SIGMA - np.outer(slopes, slopes), N)
        if "student" in self.family:
            rows /= np.sqrt(rng.chisquare(NU, (N, 1)) / NU)
        rows += np.outer(x, slopes)
        if self.family == "ordinal":
            rows = np.digitize(rows, THRESHOLDS)
        frame = pd.DataFrame(rows, columns=NAMES)
        if self.kind == "regression":
            return frame.assign(x=x)
        return frame.assign(g=np.arange(N) % 2) if self.kind == "groups" else frame

    @cached_property
    def model(self):
        family = "student" if "student" in self.family else "normal"
        options = KINDS[self.kind]
        if (self.family, self.kind) == ("ordinal", "groups"):
            options = options | {"equal": ["thresholds", *options["equal"]]}
        return fa.FactorModel(**options, family=family)

    @cached_property
    def weights(self):
        return 1.0 + np.arange(N) // 2 % 3 if "weighted" in self.family else None

    @cached_property
    def fit(self):
        return fa.fit(self.data, self.model, weights=self.weights)

    @cached_property
    def posterior(self):
        return fa.sample(self.data, self.model, **RUN)

    @property
    def first(self):
        """The fit's view of the first group."""
        return self.fit.groups.get(0, self.fit)

    @property
    def first_rows(self):
        return self.data[self.data["g"] == 0] if self.kind == "groups" else self.data

    def of_first(self, variable):
        return variable.isel(group=0) if "group" in variable.dims else variable

    def refuses(self, feature):
        return feature in self.fit.family.remedies or (
            self.weights is not None and feature in WITH_WEIGHTS
        )

    def dense(self, view, rows):
        """Each row's log density under a fit of one group."""
        return dense(rows[view.mean.index], view.mean, view.covariance, view.nu)

    def dense_by_row(self):
        densities = np.zeros(N)
        for label, view in (self.fit.groups or {None: self.fit}).items():
            own = np.ones(N, dtype=bool) if label is None else self.data["g"] == label
            densities[own] = self.dense(view, self.data[own])
        return densities


case_of = cache(Case)
CHECKS = {}


def check(*functions, refused_as=None, has_weights=True):
    """Register a check of these public functions. Without `has_weights` they take none."""

    def register(function):
        CHECKS[function.__name__] = function, functions, refused_as, has_weights
        return function

    return register


def given_covariates(rows, mean, sigma):
    """The six indicators' means in each row and their covariance, given any further columns."""
    rows, mean, sigma = map(np.asarray, (rows, mean, sigma))
    slopes = np.linalg.solve(sigma[6:, 6:], sigma[6:, :6])
    return mean[:6] + (rows - mean)[:, 6:] @ slopes, sigma[:6, :6] - sigma[:6, 6:] @ slopes


def dense(rows, mean, sigma, nu):
    """The log density of each row's six indicators, given any further columns."""
    means, sigma = given_covariates(rows, mean, sigma)
    residuals = np.asarray(rows)[:, :6] - means
    if np.isinf(nu):
        return stats.multivariate_normal(cov=sigma).logpdf(residuals)
    return stats.multivariate_t(shape=sigma, df=nu).logpdf(residuals)


def correlations(sigma):
    spreads = np.sqrt(np.diag(sigma))
    return np.asarray(sigma) / np.outer(spreads, spreads)


def assert_near_truth(sigma):
    assert_allclose(correlations(np.asarray(sigma))[:6, :6], SIGMA, atol=SAMPLING_ERROR)


def probit_thresholds(answers, x):
    """The thresholds at x = 0 of an ordered probit regression, by maximum likelihood."""

    def deviance(theta):
        cuts, means = np.r_[-np.inf, theta[:2], np.inf], theta[2] * x
        upper, lower = (stats.norm.cdf(cuts[answers + step] - means) for step in (1, 0))
        return -np.log(upper - lower).mean()

    return optimize.minimize(deviance, [*THRESHOLDS, 0], jac="3-point", tol=1e-8).x[:2]


@check("fit")
def estimates(case):
    fit = case.fit
    assert fit.converged and fit.is_proper and fit.indices.tests[0].p_value > 0.001
    assert (
        fit.df == {"exploratory": 4, "confirmatory": 8, "groups": 24, "regression": 12}[case.kind]
    )
    assert_near_truth(case.first.covariance)
    if (case.family, case.kind) == ("ordinal", "groups"):
        first, second = (view.thresholds for view in fit.groups.values())
        assert_allclose(first, second, atol=1e-6)
        assert_allclose(first, [THRESHOLDS] * 6, atol=SAMPLING_ERROR)
    elif case.family == "ordinal":
        x = np.asarray(case.data.get("x", 0))
        expected = [probit_thresholds(case.data[name].to_numpy(), x) for name in NAMES]
        assert_allclose(fit.thresholds, expected, atol=1e-6)
    else:
        weights = np.ones(N) if case.weights is None else case.weights / case.weights.mean()
        assert_allclose(fit.log_likelihood, weights @ case.dense_by_row(), rtol=1e-8)


@check("fit", refused_as=Feature.MAP)
def map_fit(case):
    mode = fa.fit(case.data, case.model, priors=fa.Priors(), weights=case.weights)
    assert mode.converged
    assert_allclose(mode.covariance, case.fit.covariance, atol=0.05)


@check("bootstrap")
def errors(case):
    resampled = fa.bootstrap(case.data, case.model, weights=case.weights, n_replicates=40)
    ratios = resampled.uniquenesses / case.fit.standard_errors().uniquenesses
    assert 0.8 < ratios.median() < 1.25


@check("fit")
def modification_indices(case):
    if case.kind == "exploratory":
        return  # whose freed residual covariance has no syntax to refit it with
    found = case.fit.modification_indices().query("op == '~~'")
    if case.kind == "groups":
        found = found[found["group"] == 0]
    best = found.iloc[0]
    freeing = "c(NA, 0)*" if case.kind == "groups" else ""
    text = f"{case.model.definition}\n{best.lhs} ~~ {freeing}{best.rhs}"
    wider = replace(case.model, definition=text)
    refit = fa.fit(case.data, wider, weights=case.weights)
    assert_allclose(best.mi, case.fit.indices.chi_square - refit.indices.chi_square, rtol=0.25)


@check("fit")
def regression_scores(case):
    scores = case.first.factor_scores(case.first_rows)
    for items in (NAMES[:3], NAMES[3:]):
        assert scores.corrwith(case.first_rows[items].sum(axis=1)).max() > 0.95


@check("fit", refused_as=Feature.BARTLETT_SCORES)
def bartlett_scores(case):
    scores, view = case.first.factor_scores(case.first_rows, "bartlett"), case.first
    loadings = view.loadings.loc[NAMES].to_numpy()
    weighted = loadings / view.uniquenesses[NAMES].to_numpy()[:, None]
    centred = (case.first_rows[NAMES] - view.mean[NAMES]).to_numpy()
    expected = np.linalg.solve(loadings.T @ weighted, weighted.T @ centred.T).T
    assert_allclose(scores, expected, atol=1e-8)


@check("log_likelihood", refused_as=Feature.LIKELIHOOD_OF_FIT)
def likelihood_of_fit(case):
    assert_allclose(fa.log_likelihood(case.fit, case.data), case.dense_by_row().sum(), rtol=1e-9)


@check("impute", refused_as=Feature.IMPUTE_FROM_FIT)
def imputation_from_fit(case):
    rows, view = case.first_rows.head(5), case.first
    filled = fa.impute(case.fit, rows.assign(a=np.nan))
    sigma, rest = view.covariance, view.mean.index[1:]
    slopes = np.linalg.solve(sigma.loc[rest, rest], sigma.loc[rest, "a"])
    assert_allclose(filled["a"], view.mean["a"] + (rows[rest] - view.mean[rest]) @ slopes)


@check("classify", "identify")
def identification(case):
    found = fa.identify(case.fit)
    assert fa.classify(case.fit).kind == "maximum"
    assert (found.n_structural, found.n_supported) == (0, 2)


@check("profile", refused_as=Feature.PROFILE)
def profile(case):
    lower, upper = fa.profile(case.fit, "b", steps=6).interval
    error = case.first.standard_errors(robust=False).uniquenesses["b"]
    assert_allclose(upper - lower, 2 * 1.96 * error, rtol=0.15)


@check("walk", refused_as=Feature.WALK)
def walk(case):
    open_model = replace(case.model, definition=TEXT + "\nall =~ f + h")
    if case.kind == "exploratory":
        open_model = case.model
    if case.kind == "regression":
        open_model = replace(case.model, definition=case.model.definition + "\nf ~~ h")
    fit = fa.fit(case.data, open_model, weights=case.weights)
    path = fa.walk(fit, fa.identify(fit).directions[0], steps=4)
    assert_allclose(path.log_likelihood, fit.log_likelihood, atol=1e-3)


@check("item_statistics", "discriminant_validity")
def validity(case):
    items = fa.item_statistics(case.fit)
    assert (items["corrected_item_total"] > 0.2).all() and len(items) >= len(NAMES[:3])
    assert (items["item_total"] > items["corrected_item_total"]).all()
    pairs = fa.discriminant_validity(case.fit)
    assert (pairs["htmt"] < 0.85).all()


@check("reliability")
def reliability(case):
    omega = fa.reliability(case.fit)["omega"]
    sums = case.first_rows[NAMES[:3]]
    alpha = 1.5 * (1 - sums.var().sum() / sums.sum(axis=1).var())  # the loadings are nearly equal
    assert_allclose(omega, alpha, atol=0.06)


@check("rotate")
def rotation(case):
    if case.kind != "exploratory":
        with pytest.raises(ValueError, match="would undo the zero loadings"):
            fa.rotate(case.fit, "oblimin")
        return
    oblique = fa.rotate(case.fit, "oblimin")
    assert_allclose(oblique.covariance, case.fit.covariance, atol=1e-10)
    assert_allclose(oblique.factor_correlation, PHI, atol=SAMPLING_ERROR)


@check("save", "load")
def saving(case, folder):
    fa.save(case.fit, folder / "fit.nc")
    loaded = fa.load(folder / "fit.nc")
    pd.testing.assert_frame_equal(loaded.table(), case.fit.table())
    assert loaded.summary() == case.fit.summary()


@check("compare")
def comparison(case):
    narrow = 1 if case.kind == "exploratory" else TEXT + "\nf ~~ 0*h"
    if case.kind == "regression":
        narrow += "\nf ~ x"
    models = {"narrow": replace(case.model, definition=narrow), "true": case.model}
    table = fa.compare(case.data, models=models, loo=False, weights=case.weights)
    assert table["recommended"].to_dict() == {"narrow": False, "true": True}


@check("parallel_analysis", "invariance")
def procedures(case):
    if case.kind == "groups":
        steps = fa.invariance(case.data, case.model, weights=case.weights)
        # With three categories, equal thresholds only set the responses' origins and units.
        of_thresholds = [16] if case.family == "ordinal" else []
        assert steps["df"].tolist() == [16, *of_thresholds, 20, 24, 30]
        assert_allclose(steps.loc["scalar", "chi_square"], case.fit.indices.chi_square, rtol=1e-6)
    else:
        found = fa.parallel_analysis(case.data[NAMES], weights=case.weights, n_replicates=20)
        assert found.n_factors == 2


@check("verify", has_weights=False)
def verification(case):
    assert fa.verify(case.data, case.model).failures == []


@check("sample", "diagnose", "covariance_draws", "predictive_checks", has_weights=False)
def posterior(case):
    draws = case.of_first(fa.covariance_draws(case.posterior))
    assert_allclose(draws.mean(["chain", "draw"]), case.first.covariance, atol=0.06)
    assert fa.diagnose(case.posterior).rhat < 1.1
    assert fa.predictive_checks(case.posterior, draws=100).residual_p_value > 0.01
    assert fa.identify(case.posterior).n_supported == 2
    omega = fa.reliability(case.posterior)["omega"]
    assert_allclose(omega, fa.reliability(case.fit)["omega"], atol=0.02)


@check("extend", "log_likelihood", has_weights=False)
def likelihood_of_draws(case):
    tree = case.posterior.isel(chain=[0], draw=[0], missing_dims="ignore")
    draw, rows = tree.posterior.isel(chain=0, draw=0), case.first_rows.head(4)
    found = fa.log_likelihood(tree, rows).to_numpy().ravel()
    sigma = case.of_first(fa.covariance_draws(tree)).to_numpy()[0, 0]
    draw, rows = case.of_first(draw), rows[case.first.mean.index]
    if case.family == "ordinal":
        own, responses = draw.sel(indicator=NAMES), given_covariates(rows, draw["mean"], sigma)
        answers = rows[NAMES].to_numpy()
        expected = by_quadrature(answers, *responses, own["uniquenesses"], own["thresholds"])
    else:
        expected = dense(rows, draw["mean"], sigma, float(draw.get("nu", np.inf)))
    assert_allclose(found, expected, atol=0.01)
    assert np.isfinite(fa.extend(tree, "log_prior").log_prior.to_dataset().to_dataarray()).all()


@check(has_weights=False)
def in_arviz(case):
    """A standardised term has the mean that the fit's table has, and ArviZ takes it in silence."""
    draws = case.posterior.posterior["standardized"]
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "DataTree.ds is deprecated")
        some = {"var_names": "standardized", "coords": {"term": draws["term"][:2].to_numpy()}}
        assert az.summary(case.posterior, **some).notna().all(axis=None)
        assert az.psense_summary(case.posterior, **some).notna().all(axis=None)
    assert (draws.std(["chain", "draw"]) > 1e-4).all()
    loadings = draws.sel(term=draws["term"].str.contains("=~")).mean(["chain", "draw"])
    assert_allclose(loadings, case.fit.table().query("op == '=~'")["standardized"], atol=0.05)


@check("fit_indices", refused_as=Feature.FIT_INDICES, has_weights=False)
def bayesian_indices(case):
    found = fa.fit_indices(case.posterior, replicates=5)
    assert found.attrs["chi_square"] == pytest.approx(case.fit.indices.chi_square, abs=4)
    assert found.attrs["p_value"] > 0.01


def by_quadrature(answers, means, sigma, uniquenesses, thresholds):
    """Each row's log probability, on a Gauss–Hermite grid over two uncorrelated factors."""
    values, vectors = np.linalg.eigh(sigma - np.diag(uniquenesses))
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    grid = np.reshape(np.meshgrid(nodes, nodes), (2, -1)).T
    common = grid @ (vectors[:, -2:] * np.sqrt(values[-2:])).T
    cuts = np.pad(thresholds, [(0, 0), (1, 1)], constant_values=[(0, 0), (-np.inf, np.inf)])
    given = stats.norm(means + common[:, None], np.sqrt(uniquenesses.to_numpy()))
    chances = given.cdf(cuts[range(6), answers + 1]) - given.cdf(cuts[range(6), answers])
    return np.log(np.outer(weights, weights).ravel() @ chances.prod(axis=2) / (2 * np.pi))


@check("factor_scores", "impute", has_weights=False)
def conditional_draws(case):
    tree = case.posterior.isel(draw=slice(0, 25), missing_dims="ignore")
    rows = case.first_rows.head(100)
    scores = fa.factor_scores(tree, rows).mean(["chain", "draw"]).to_pandas()
    assert scores.corrwith(case.first.factor_scores(rows)).min() > 0.97
    filled = fa.impute(tree, rows.assign(a=np.nan)).sel(indicator="a").mean(["chain", "draw"])
    assert np.corrcoef(filled, rows["b"] + rows["c"])[0, 1] > 0.9


@check("sample_prior", has_weights=False)
def prior(case):
    draws = fa.sample_prior(case.data, case.model, draws=100).prior
    uniquenesses = case.of_first(draws["uniquenesses"]).sel(indicator=NAMES).to_numpy()[0]
    if case.family == "ordinal":  # whose responses have the variance 1, given any covariates
        first = case.of_first(draws.to_dataset()).isel(chain=0).sel(indicator=NAMES)
        variances = uniquenesses + first["communalities"].to_numpy()
        if case.kind == "regression":
            p, q, direct = first["standardized"].sel(term=["f ~ x", "h ~ f", "h ~ x"]).to_numpy().T
            with_x = np.column_stack([p, p * q + direct])  # the factors' correlations with it
            variances -= np.vecdot(first["loadings"].to_numpy(), with_x[:, None]) ** 2
        assert_allclose(variances, 1)
    else:
        shares = uniquenesses / case.data[NAMES].var(ddof=0).to_numpy()
        assert stats.kstest(shares.ravel(), stats.gamma(2, scale=0.5).cdf).pvalue > 0.001


@check("laplace", refused_as=Feature.LAPLACE, has_weights=False)
def laplace(case):
    draws = fa.laplace(case.data, case.model, draws=400).posterior["uniquenesses"]
    exact = case.posterior.posterior["uniquenesses"]
    assert_allclose(draws.mean(["chain", "draw"]), exact.mean(["chain", "draw"]), atol=0.03)


@check("evidence", refused_as=Feature.EVIDENCE, has_weights=False)
def evidence(case):
    """Schwarz's approximation is within a few units for each parameter that the prior spreads."""
    found, size = fa.evidence(case.posterior).log_evidence, case.fit.n_effective_parameters
    assert_allclose(found, case.fit.log_likelihood - size / 2 * np.log(N), atol=size)


@check("compare_methods", refused_as=Feature.COMPARE_METHODS, has_weights=False)
def methods(case):
    assert "NUTS" in str(fa.compare_methods(case.data, case.model, **RUN))


@check("build_model", has_weights=False)
def pymc_model(case):
    built = fa.build_model(case.data, case.model)
    observed = [built.rvs_to_values[variable].eval() for variable in built.observed_RVs]
    # Only the Gaussian likelihood takes the covariates into its observed rows.
    columns = case.first.covariance.columns if case.family == "normal" else NAMES
    assert_allclose(np.sort(np.concatenate(observed, axis=None)), np.sort(case.data[columns], None))


CELLS = [
    (family, kind, name)
    for family in FAMILIES
    for kind in KINDS
    for name, (_, _, _, has_weights) in CHECKS.items()
    if has_weights or "weighted" not in family
]


@pytest.mark.parametrize("family, kind, name", CELLS)
def test_cell(family, kind, name, tmp_path):
    case, (function, _, feature, _) = case_of(family, kind), CHECKS[name]
    arguments = (case, tmp_path)[: function.__code__.co_argcount]
    if case.refuses(feature):
        with pytest.raises(ValueError, match=f"{re.escape(feature)}.* is not offered"):
            function(*arguments)
    else:
        function(*arguments)


def test_no_public_function_is_left_out():
    """The others take no model or result of ours, but data, `Parameters` or a user's PyMC model."""
    others = {"read_table", "declare_real", "score", "simulation_study"}
    others |= {"answers"}  # which is for one family alone
    others |= {"Loadings", "find_map", "align", "adopt"}
    functions = {name for name in fa.__all__ if callable(getattr(fa, name))}
    functions -= {name for name in functions if isinstance(getattr(fa, name), type)}
    assert functions - others == {name for _, names, _, _ in CHECKS.values() for name in names}
