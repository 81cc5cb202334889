"""Which factors of a confirmatory model the data show: each is tested by fitting without it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.gaussian.objective import with_stacks
from fa_pymc.identification.support import (
    LEVEL,
    MODEST_LOADING,
    Support,
    gain_needed,
    is_ruled_out,
)
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.search import SCREENING
from fa_pymc.optimize.solve import climb
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import linked_factors
from fa_pymc.spec.syntax import LOADING
from fa_pymc.spec.table import FIXED, ParameterTable

BEYOND_DOUBT = 3  # times the gain that is needed: a factor that clears this needs no second fit

type Factors = tuple[int, ...]  # numbered after the p variables


class _Test(NamedTuple):
    """Of a model against the `reduced` one, which lacks some `factors`."""

    factors: Factors
    gain: float  # in 2ℓ
    df: int
    reduced: Problem
    estimate: Array


def find_table_support(problem: Problem, start: Array, share: float, reliability: Array) -> Support:
    """Remove the factor that gains least, until each that is left gains more than noise would.

    One at a time, since two factors may each stand in for the other. An observation is worth
    `share` of an unweighted one, and `reliability` (p,) is the part of each variable's variance
    that is not due to coarse answers.
    """
    p, k = problem.table.n_variables, problem.n_factors
    doubted = [one for one in _separable(problem.table) if not _is_plain(problem, one, share)]
    if not doubted:
        return Support(k, 0, absent=_absent_in_groups(problem, [], share))
    unsupported, surplus = [], []
    with one_blas_thread():
        theta = climb(problem, start, SCREENING).theta
        while doubted:
            tests = [_test(problem, theta, factors, share) for factors in doubted]
            weakest = min(tests, key=lambda test: test.gain / gain_needed(test.df))
            if weakest.gain > gain_needed(weakest.df):
                break
            indicators = [_indicators(problem.table, factor) for factor in weakest.factors]
            problem, theta = weakest.reduced, weakest.estimate
            for factor, own in zip(weakest.factors, indicators):
                unsupported.append(factor - p)
                expected = share * _gain_of_modest_factor(problem, theta, own, reliability)
                if is_ruled_out(weakest.gain, weakest.df, expected):
                    surplus.append(factor - p)
            doubted.remove(weakest.factors)
    return Support(
        n_supported=k - len(unsupported),
        n_surplus=len(surplus),
        unsupported=tuple(sorted(unsupported)),
        surplus=tuple(surplus),
        absent=_absent_in_groups(problem, unsupported, share),
    )


def _absent_in_groups(
    problem: Problem, unsupported: list[int], share: float
) -> tuple[tuple[int, int], ...]:
    """Each other factor with each group in which its indicators may well be independent."""
    if len(problem.stacks) == 1:
        return ()
    p, found = problem.table.n_variables, []
    for factor in np.setdiff1d(np.arange(problem.n_factors), unsupported).tolist():
        own = _indicators(problem.table, p + factor)
        if len(own) < 2 or own.max() >= p:
            continue
        critical = chdtri(len(own) * (len(own) - 1) / 2, LEVEL)
        for group, stack in enumerate(problem.stacks):
            if share * _gain_over_independence(stack, own) < critical:
                found.append((factor, group))
    return tuple(found)


def _separable(table: ParameterTable) -> list[Factors]:
    """Each factor alone, or with those that share its loadings and have fixed variances too."""
    _, group, row, _ = table.cells
    sets = [{factor} for factor in range(table.n_variables, table.n_variables + table.n_factors)]
    for linked in linked_factors(table):
        if not (table.is_free & table.cells.is_variance & linked.members[group, row]).any():
            members = set(np.flatnonzero(linked.members.any(axis=0)).tolist())
            joined = members.union(*(one for one in sets if one & members))
            sets = [*(one for one in sets if not one & members), joined]
    return [tuple(sorted(one)) for one in sets]


def _is_listed(table: ParameterTable) -> Array:
    """True for the cells that are loadings, and not fixed at zero."""
    return (table.cells.op == LOADING) & (table.is_free | (table.offset != 0))


def _indicators(table: ParameterTable, factor: int) -> Array:
    """The variables and factors that load on it in any group."""
    return np.unique(table.cells.row[_is_listed(table) & (table.cells.column == factor)])


def _rows_per_pair(stack: Stack, variables: Array) -> Array:
    observed = stack.observed[:, variables]
    return observed.T * stack.counts @ observed


def _is_plain(problem: Problem, factors: Factors, share: float) -> bool:
    """Whether the variables that measure these alone are so correlated that they must be shown.

    Without the factors those would be independent, which costs 2ℓ at least −n log|R|.
    """
    table = problem.table
    is_listed, is_own = _is_listed(table), np.isin(table.cells.column, factors)
    elsewhere = np.union1d(table.cells.row[is_listed & ~is_own], table.correlated)
    own = np.setdiff1d(table.cells.row[is_listed & is_own], elsewhere)
    own = own[own < table.n_variables]
    if len(own) < 2:
        return False
    gain = np.nansum([_gain_over_independence(stack, own) for stack in problem.stacks])
    df = table.n_parameters - _without(table, factors).n_parameters
    return bool(share * gain > BEYOND_DOUBT * gain_needed(max(df, 1)))


def _gain_over_independence(stack: Stack, variables: Array) -> float:
    """−n log|R|, among the n observations that have all these variables; NaN if too few do."""
    is_whole = stack.observed[:, variables].all(axis=1)
    n_obs, rows = stack.counts[is_whole].sum(), is_whole[stack.missingness]
    if n_obs <= 2 * len(variables):  # R would be nearly singular by chance
        return np.nan
    values, weights = stack.values[np.ix_(rows, variables)], stack.mean_weights[rows]
    centered = values - np.outer(weights, weights @ values / n_obs)
    scatter = centered.T @ centered
    if not scatter.diagonal().all():
        return np.nan
    return float(n_obs * (np.log(scatter.diagonal()).sum() - np.linalg.slogdet(scatter)[1]))


def _without(table: ParameterTable, factors: Factors) -> ParameterTable:
    """With the factors cut off from all else, in every group. Each keeps a variance of 1."""
    is_own = np.isin(table.cells.row, factors) | np.isin(table.cells.column, factors)
    return replace(
        table,
        index=np.where(is_own, FIXED, table.index),
        offset=np.where(is_own, 1.0 * table.cells.is_variance, table.offset),
        coefficient=np.where(is_own, 0.0, table.coefficient),
    ).renumbered()


def _test(problem: Problem, theta: Array, factors: Factors, share: float) -> _Test:
    """The climb starts with the variance that the factors explained handed to the uniquenesses."""
    table = _without(problem.table, factors)
    reduced = replace(problem, scaling=replace(problem.scaling, working=table))
    values = table.values(table.nearest_theta(problem.table.values(theta)))
    lost = problem.table.matrices(theta).variances() - table.arrange(values).variances()
    cells = np.flatnonzero(table.cells.is_variance & (table.cells.row < table.n_variables))
    values[cells] += np.maximum(lost[table.cells.group[cells], table.cells.row[cells]], 0)
    estimate = table.nearest_theta(values)
    covariances = table.matrices(estimate).covariance(table.correlated)
    if np.linalg.eigvalsh(covariances).min() > problem.floor:  # else Σ is singular without them
        estimate = climb(reduced, estimate, SCREENING).theta
    gain = (
        2 * share * (problem.value_and_gradient(theta)[0] - reduced.value_and_gradient(estimate)[0])
    )
    return _Test(factors, gain, max(len(theta) - len(estimate), 1), reduced, estimate)


def _gain_of_modest_factor(
    reduced: Problem, theta: Array, indicators: Array, reliability: Array
) -> float:
    """The noncentrality of the test, if a factor with modest loadings on `indicators` were real.

    The other factors can mimic part of it, so the reduced model is fitted to those moments.
    """
    if len(indicators) < 2:  # such a factor is only a variance, and has no loadings to judge by
        return 0.0
    table, p = reduced.table, reduced.table.n_variables
    stacks, saturated = [], 0.0
    for group, stack in enumerate(reduced.stacks):
        matrices, point = table.matrices(theta).take(group), table.points(theta).take(group)
        effects = np.hstack([np.eye(p), matrices.loadings @ matrices.total_effects()])
        variances = np.append(
            reliability * point.variances(), matrices.factor_covariance().diagonal()
        )
        size = MODEST_LOADING / np.sqrt(1 - MODEST_LOADING**2)
        column = size * effects[:, indicators] @ np.sqrt(variances[indicators])
        truth = point._replace(loadings=np.column_stack([point.loadings, column]))
        pairs = _rows_per_pair(stack, np.flatnonzero(column))
        n_obs = pairs[np.triu_indices(len(pairs), 1)].mean() if len(pairs) > 1 else 0.0
        stacks.append(_with_moments_of(truth, max(n_obs, 1.0)))
        saturated += evaluate(stacks[-1], truth)[0]
    expected = with_stacks(reduced, tuple(stacks))
    best = climb(expected, theta, SCREENING).theta
    return max(2 * (saturated - expected.value_and_gradient(best)[0]), 0.0)


def _with_moments_of(point: Point, n_obs: float) -> Stack:
    """Complete observations whose mean and covariance are exactly the point's."""
    rows = np.vstack([point.mean, point.loadings.T, np.diag(np.sqrt(point.uniquenesses))])
    return Stack(
        values=np.sqrt(n_obs) * rows,
        mean_weights=np.sqrt(n_obs) * np.eye(len(rows))[0],
        missingness=np.zeros(len(rows), dtype=int),
        observed=np.ones((1, rows.shape[1])),
        counts=np.array([n_obs]),
    )
