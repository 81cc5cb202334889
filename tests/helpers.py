"""Slow, obvious versions of the mathematics, and the data that several tests share."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import linear_sum_assignment

import fa_pymc as fa

R = json.loads((Path(__file__).parent / "reference" / "r.json").read_text())
HS = fa.datasets.holzinger_swineford()
BFI = fa.datasets.bfi()
BIFACTOR = np.column_stack([np.ones(9), np.arange(9) // 3 == 1, np.arange(9) // 3 == 2]) == 1
BOUNDARY = np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
QUIET = {"progressbar": False}


def dense_rows(rows, mean, covariance):
    """Each row's log density over its observed cells."""
    residuals = np.asarray(rows, dtype=float) - np.asarray(mean)
    observed, densities = ~np.isnan(residuals), np.empty(len(residuals))
    for seen in np.unique(observed, axis=0):
        own = (observed == seen).all(axis=1)
        law = stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)])
        densities[own] = law.logpdf(residuals[np.ix_(own, seen)])
    return densities


def numeric_jacobian(function, x, step=1e-6):
    x = np.asarray(x, dtype=float)
    moves = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in moves])


def random_parameters(p, k, seed):
    rng = np.random.default_rng(seed)
    return fa.Parameters(rng.normal(size=(p, k)), rng.uniform(0.3, 1.5, p), rng.normal(size=p))


def standard(loadings):
    """Parameters with unit variances."""
    loadings = np.array(loadings, dtype=float)
    return fa.Parameters(loadings, 1 - np.sum(loadings**2, axis=1))


def second_factor_on(m, p=9):
    return standard(np.column_stack([np.full(p, 0.6), 0.6 * (np.arange(p) < m)]))


def with_gaps(rows, share, seed=0):
    rows = np.array(rows, dtype=float)
    gaps = np.random.default_rng(seed).random(rows.shape) < share
    gaps[gaps.all(axis=1), 0] = False
    return np.where(gaps, np.nan, rows)


def published(name):
    case = R["optima"][name]
    return fa.Moments.from_covariance(np.array(case["matrix"]), case["n_obs"])


def permutation_to(loadings, reference):
    agreement = np.asarray(loadings).T @ np.asarray(reference)
    chosen = np.zeros_like(agreement)
    chosen[linear_sum_assignment(-np.abs(agreement))] = 1
    return chosen * np.sign(agreement)


def invariants(loadings, uniquenesses):
    """The distinct entries of ΛΛᵀ, then ψ, along the last axis."""
    loadings = np.asarray(loadings)
    common = (loadings @ loadings.mT)[..., *np.tril_indices(loadings.shape[-2])]
    return np.concatenate([common, np.asarray(uniquenesses)], axis=-1)


SCHOOLS = fa.datasets.holzinger_swineford(covariates=True)
THREE = "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6\nspeed =~ x7 + x8 + x9\n"

# Six variables and three factors, whose Σ has a second exact solution.
TWO_ROOTS = standard(
    np.array([[-5, 7, -2], [3, -4, 6], [7, -2, 2], [-3, 6, -4], [-1, -2, 8], [-5, 2, 6]]) / 10
)


def pupils(n_schools, sizes, rng, intraclass=0.25):
    """Six items of variance 1 with loadings of 0.7, on two factors that correlate 0.4.

    The same share of every factor's and every residual's variance lies between the schools.
    """
    school = np.repeat(np.arange(n_schools), sizes)
    parts = np.sqrt(intraclass) * rng.standard_normal((n_schools, 8))[school]
    parts += np.sqrt(1 - intraclass) * rng.standard_normal((len(school), 8))
    factors = parts[:, :2] @ np.linalg.cholesky([[1, 0.4], [0.4, 1]]).T
    items = 0.7 * np.repeat(factors, 3, axis=1) + np.sqrt(0.51) * parts[:, 2:]
    return pd.DataFrame(items, columns=[f"y{j}" for j in range(1, 7)]).assign(school=school)
