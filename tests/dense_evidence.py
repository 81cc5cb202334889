"""Marginal likelihoods by importance sampling, on dense formulas of their own.

A model is a function that takes its parameters from a `Source`, and gives each group's μ and Σ.
The priors are the documented defaults, so the rows must have mean 0 and variance 1 (divisor n).
"""

import numpy as np
from scipy import special, stats
from scipy.optimize import minimize

from fa_pymc import FactorModel
from tests.helpers import HS, SCHOOLS, THREE

MOST_PARAMETERS = 200


class Source:
    """Turns standard normal columns, one after another, into draws (s, size) from priors."""

    def __init__(self, normals):
        self.normals, self.used = normals, 0

    def normal(self, size=1):
        self.used += size
        return self.normals[:, self.used - size : self.used]

    def uniform(self, size=1):
        return special.ndtr(self.normal(size))

    def gamma(self, shape, rate, size=1):
        return special.gammaincinv(shape, self.uniform(size)) / rate

    def correlation(self, shape):
        return 2 * special.betaincinv(shape, shape, self.uniform()[:, 0]) - 1

    def loadings(self, pattern, degrees=None):
        """Each column's first is positive, which changes no Σ: a chi, by default with 1 df."""
        values = np.zeros((len(self.normals), *pattern.shape))
        for j, column in enumerate(pattern.T):
            first, *others = np.flatnonzero(column)
            df = 1 if degrees is None else degrees[j]
            values[:, first, j] = np.sqrt(self.gamma(df / 2, 1 / 2)[:, 0])
            values[:, others, j] = self.normal(len(others))
        # Under the shared scale, their sum of squares is beta prime in place of chi-square.
        half = (pattern.sum() if degrees is None else pattern.size) / 2
        squares = np.sum(values**2, axis=(1, 2))
        share = special.betaincinv(half, 2, special.gammainc(half, squares / 2))
        return values * np.sqrt(share / (1 - share) / squares)[:, None, None]

    def lkj(self, k):
        """LKJ(1), from its independent partial correlations."""
        root = np.zeros((len(self.normals), k, k))
        for i in range(k):
            for j in range(i):
                left = 1 - np.sum(root[:, i] ** 2, axis=1)
                root[:, i, j] = self.correlation(1 + (k - 2 - j) / 2) * np.sqrt(left)
            root[:, i, i] = np.sqrt(1 - np.sum(root[:, i] ** 2, axis=1))
        return root @ root.mT

    def residuals(self, p):
        return self.gamma(2, 2, p)[..., None] * np.eye(p)


def exploratory(p, k):
    """By Bartlett's decomposition, normal loadings have the ΛΛᵀ of this triangle."""

    def model(source):
        loadings = source.loadings(np.tri(p, k, dtype=bool), degrees=k - np.arange(k))
        return [(None, loadings @ loadings.mT + source.residuals(p))]

    return model


def clusters(k, size=3):
    return np.repeat(np.eye(k, dtype=bool), size, axis=0)


def correlated(k, residual_pair=None):
    def model(source):
        loadings, residuals = source.loadings(clusters(k)), source.residuals(3 * k)
        if residual_pair is not None:
            i, j = residual_pair
            covariance = source.correlation(1) * np.sqrt(residuals[:, i, i] * residuals[:, j, j])
            residuals[:, i, j] = residuals[:, j, i] = covariance
        return [(None, loadings @ source.lkj(k) @ loadings.mT + residuals)]

    return model


def last_two_uncorrelated(source):
    """Given r₂₃ = 0, LKJ(1) is uniform on the disc r₁₂² + r₁₃² < 1."""
    loadings = source.loadings(clusters(3))
    radius = np.sqrt(source.uniform())
    angle = 2 * np.pi * (source.uniform() - 3 / 8)
    phi = np.tile(np.eye(3), (len(loadings), 1, 1))
    phi[:, 0, 1:] = phi[:, 1:, 0] = radius * np.hstack([np.cos(angle), np.sin(angle)])
    return [(None, loadings @ phi @ loadings.mT + source.residuals(9))]


def second_order(source):
    loadings, higher = source.loadings(clusters(3)), 2 * source.normal(3)
    higher[:, 0] = special.ndtri((1 + special.ndtr(higher[:, 0] / 2)) / 2) * 2
    phi = higher[:, :, None] * higher[:, None] + np.eye(3)
    return [(None, loadings @ phi @ loadings.mT + source.residuals(9))]


def scalar_invariance(source):
    """One factor on three variables. Each group's mean and log variance is normal about 0."""
    loadings, intercepts = source.loadings(clusters(1)), 10 * source.normal(3)
    # Half the difference of two such values is how far each lies from their average.
    shift = source.normal() / np.sqrt(2) * loadings[..., 0]
    variance, common = np.exp(1.5 * source.normal() / np.sqrt(2))[..., None], loadings @ loadings.mT
    return [
        (intercepts - shift, common / variance + source.residuals(3)),
        (intercepts + shift, common * variance + source.residuals(3)),
    ]


def metric_invariance(source):
    """The same, with intercepts that differ in place of the factor's mean."""
    loadings, intercepts = source.loadings(clusters(1)), 10 * source.normal(3)
    shift = 0.5 * source.normal(3) / np.sqrt(2)
    variance, common = np.exp(1.5 * source.normal() / np.sqrt(2))[..., None], loadings @ loadings.mT
    return [
        (intercepts - shift, common / variance + source.residuals(3)),
        (intercepts + shift, common * variance + source.residuals(3)),
    ]


ROWS = (HS - HS.mean()) / HS.std(ddof=0)
MARKERS_FIRST = ROWS.iloc[:, [3, 0, 1, 2, 4, 5, 6, 7, 8]]  # or the triangle has a second mode
WITH_SCHOOL = ROWS.assign(school=SCHOOLS["school"])
BY_SCHOOL = [own for _, own in ROWS[["x1", "x2", "x3"]].groupby(SCHOOLS["school"], sort=False)]
SCALAR = FactorModel("visual =~ x1 + x2 + x3", group="school", equal=["loadings", "intercepts"])
METRIC = FactorModel("visual =~ x1 + x2 + x3", group="school", equal=["loadings"])
# The data and model for `sample`, and the same as `log_evidence` takes them.
CASES = {
    "No factor": (ROWS, 0, lambda source: [(None, source.residuals(9))], [ROWS]),
    "Two factors, exploratory": (ROWS, 2, exploratory(9, 2), [MARKERS_FIRST]),
    "Three correlated factors": (ROWS, THREE, correlated(3), [ROWS]),
    "With a residual covariance": (ROWS, THREE + "x7 ~~ x8", correlated(3, (6, 7)), [ROWS]),
    "With a correlation of 0": (ROWS, THREE + "verbal ~~ 0*speed", last_two_uncorrelated, [ROWS]),
    "Second order": (ROWS, THREE + "g =~ visual + verbal + speed", second_order, [ROWS]),
    "Scalar invariance over schools": (WITH_SCHOOL, SCALAR, scalar_invariance, BY_SCHOOL),
    "Metric invariance over schools": (WITH_SCHOOL, METRIC, metric_invariance, BY_SCHOOL),
}


def log_likelihood(rows, mean, covariance):
    """A mean of None is Normal(0, 10), and is integrated out."""
    (n, p), average = rows.shape, rows.mean(axis=0)
    scatter = (rows - average).T @ (rows - average)
    within = (n - 1) * (np.linalg.slogdet(covariance)[1] + p * np.log(2 * np.pi)) + p * np.log(n)
    within += np.sum(np.linalg.inv(covariance) * scatter, axis=(1, 2))
    spread = covariance / n + (100 * np.eye(p) if mean is None else 0)
    gap = average if mean is None else average - mean
    between = np.vecdot(gap, np.matvec(np.linalg.inv(spread), gap))
    return -(within + between + np.linalg.slogdet(2 * np.pi * spread)[1]) / 2


def t_log_likelihood(rows, mean, scale, nu):
    p, gaps, nu = rows.shape[1], rows - mean[:, None], np.reshape(nu, (-1, 1))
    distances = np.vecdot(gaps @ np.linalg.inv(scale), gaps)
    heights = special.gammaln((nu + p) / 2) - special.gammaln(nu / 2) - p / 2 * np.log(nu * np.pi)
    heights = heights - (nu + p) / 2 * np.log1p(distances / nu)
    return heights.sum(axis=1) - len(rows) / 2 * np.linalg.slogdet(scale)[1]


def with_tails(model, p, nu=None):
    """The t model with the Σ of a normal `model`. By default ν has its Gamma(2, 0.1) prior."""

    def t_model(source):
        [(_, scale)] = model(source)
        return [(10 * source.normal(p), scale, source.gamma(2, 0.1) if nu is None else nu)]

    return t_model


def log_evidence(model, groups, n_draws=20_000, log_likelihood=log_likelihood):
    """With its standard error. The proposal is a t around the mode, fitted anew to its draws."""
    rng, counted = np.random.default_rng(0), Source(np.zeros((1, MOST_PARAMETERS)))
    model(counted)
    size, groups = counted.used, [np.asarray(rows) for rows in groups]

    def log_joint(u):
        moments = model(Source(np.clip(u, -5, 5)))
        heights = sum(log_likelihood(rows, *own) for rows, own in zip(groups, moments))
        return heights + stats.norm.logpdf(u).sum(axis=1)

    def slope(u, step=1e-5):
        return (log_joint(u + step * np.eye(size)) - log_joint(u - step * np.eye(size))) / step / 2

    center = minimize(
        lambda u: -log_joint(u[None])[0], np.full(size, 0.1), jac=lambda u: -slope(u)
    ).x
    curvature = np.array([slope(center - h) - slope(center + h) for h in np.eye(size) / 1e3]) * 500
    spread = np.linalg.inv((curvature + curvature.T) / 2)
    for count in (n_draws // 4, n_draws // 4, n_draws):
        proposal = stats.multivariate_t(center, spread, df=15)
        u = proposal.rvs(count, random_state=rng)
        log_weights = log_joint(u) - proposal.logpdf(u)
        softened = special.softmax(0.7 * log_weights)
        center, spread = softened @ u, np.cov(u.T, aweights=softened)
    error = np.sqrt(np.sum(special.softmax(log_weights) ** 2) - 1 / n_draws)
    return special.logsumexp(log_weights) - np.log(n_draws), error
