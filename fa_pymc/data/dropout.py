"""Detecting values that are not missing completely at random, such as selective dropout."""

from itertools import compress

import numpy as np
from scipy.special import ndtri

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Items
from fa_pymc.data.tolerances import LEAST_VARIANCE
from fa_pymc.display import listing

LEVEL = 0.01  # of all the tests together
NOTABLE_BIAS = 0.05  # of a variable's mean, in its standard deviations
FEWEST_MISSING = 10  # below this, the test's normal approximation is poor
BIASED_MEANS = "The latent means may be biased, because values are missing selectively."
IF_BIASED = (
    "Do not report these latent means. Estimate them by a method that needs only missing at "
    "random: Bayesian estimation of {model}, or full-information maximum likelihood with the items "
    "treated as continuous."
)


def describe_dropout(names: list) -> str:
    """Without a likelihood, each item's thresholds describe only those who responded to it."""
    return (
        f"The values of {listing(names)} are not missing completely at random: those who lack them "
        "differ in their other responses. Pairwise deletion then biases the thresholds and the "
        "latent means, and can make the tests reject."
    )


def selectively_missing(items: Items) -> list:
    """The variables whose observed values misrepresent some group, to judge by its other responses.

    Those who lack such a variable differ significantly in the responses that predict it, and by
    enough to bias its mean. Missingness may depend on covariates, since the model is given them.
    """
    if np.isnan(items.values).sum(axis=0).max() < FEWEST_MISSING:
        return []
    is_covariate = np.array([name in items.covariates for name in items.coding.names])
    z, bias = np.hstack([_tests(own, is_covariate) for own in items.by_group])
    n_tests = max(int(np.count_nonzero(z)), 1)
    is_biased = (np.abs(z) > -ndtri(LEVEL / 2 / n_tests)) & (np.abs(bias) > NOTABLE_BIAS)
    return list(compress(items.coding.names, is_biased.reshape(-1, len(is_covariate)).any(axis=0)))


def _tests(items: Items, is_covariate: Array) -> Array:
    """Each variable's z statistic and the bias of its mean, as (2, p); 0 where there is no test.

    Its prediction is the regression on the others, with their missing values at their means. The
    variables that nearly everyone who lacks it lacks too, as at a later occasion, are left out.
    """
    is_seen, weights = ~np.isnan(items.values), items.relative_weights
    given = np.column_stack([np.ones(len(weights)), items.values[:, is_covariate]])
    residuals, found = np.zeros(is_seen.shape), np.zeros((2, len(is_covariate)))
    for j in np.flatnonzero(~is_covariate):
        x, y, own = (part[is_seen[:, j]] for part in (given, items.values[:, j], weights))
        residuals[is_seen[:, j], j] = y - x @ np.linalg.lstsq(x.T * own @ x, x.T * own @ y)[0]
    products = residuals.T * weights @ residuals
    for j in np.flatnonzero(np.minimum(is_seen.sum(0), (~is_seen).sum(0)) >= FEWEST_MISSING):
        has, lacks = is_seen[:, j], ~is_seen[:, j]
        others = np.flatnonzero(is_seen[lacks].sum(axis=0) >= max(lacks.sum() / 4, 1))
        x, variance = residuals[:, others], products[j, j] / weights[has].sum()
        of_rest = products[np.ix_(others, others)] - x[lacks].T * weights[lacks] @ x[lacks]
        predicted = x @ np.linalg.lstsq(of_rest, products[others, j])[0]
        # The difference between the two weighted means is a sum with a term for each observation.
        shares = weights / np.where(has, weights[has].sum(), -weights[lacks].sum())
        terms = shares * (predicted - np.average(predicted, weights=weights))
        if min(terms @ terms * len(terms), variance) > LEAST_VARIANCE:
            share = weights[lacks].sum() / weights.sum()
            found[:, j] = terms.sum() / np.sqrt([terms @ terms, variance / share**2])
    return found
