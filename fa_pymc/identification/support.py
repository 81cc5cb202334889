"""Which factors the data show, and whether the rest are surplus or only unproven.

Each factor is tested by fitting the model without it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, chndtr

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import LEAST_VARIANCE, SEARCH_SCORE
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.gaussian.objective import with_stacks
from fa_pymc.gaussian.rows import stack_of_moments
from fa_pymc.identification.model_point import Forms
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import climb
from fa_pymc.spec.scales import fix_parameter, linked_factors
from fa_pymc.spec.syntax import LOADING
from fa_pymc.spec.table import FIXED, ParameterTable

LEVEL = 0.001  # of the test for a factor
MODEST_LOADING = 0.5  # standardised: a factor that is worth keeping has some of at least this size
RULED_OUT = 0.05  # the level at which a modest factor is rejected

BEYOND_DOUBT = 3  # times the gain that is needed: a factor that clears this needs no second fit

HIGHLY_CORRELATED = 0.6  # two factors that correlate so much are tested for being one

type Factors = tuple[int, ...]  # numbered after the p variables


class Support(NamedTuple):
    """Of k factors, `n_supported` are shown by the data and `n_surplus` are ruled out. Of any
    others, there are too few observations to tell.

    A confirmatory model's factors can be told apart, so it also has the numbers of those that are
    `unsupported`, and among them of the `surplus` ones.
    """

    n_supported: int
    n_surplus: int
    unsupported: tuple[int, ...] = ()
    surplus: tuple[int, ...] = ()
    absent: tuple[tuple[int, int], ...] = ()  # a factor that is shown, and a group where it is not
    merged: tuple[tuple[int, int], ...] = ()  # an unsupported factor, and one that does its work


def find_support(gain_of: Callable[[int], float], p: int, k: int, n_obs: float) -> Support:
    """Test an exploratory model's factors from the k-th downward, by what each adds to 2ℓ."""
    n_surplus = 0
    for m in range(k, 0, -1):
        gain, df = gain_of(m), p - m + 1
        if gain > gain_needed(df):
            return Support(m, n_surplus)
        if n_surplus == k - m and is_ruled_out(gain, df, _gain_of_modest_factor(p, m, n_obs)):
            n_surplus += 1
    return Support(0, n_surplus)


def gain_needed(df: int) -> float:
    """The rise in 2ℓ that shows a factor with df parameters.

    A surplus factor takes the largest chance eigenvalue, which is worth up to twice its df
    parameters and not once, so the χ² quantile alone would raise false alarms.
    """
    return float(chdtri(df, LEVEL)) + df


def is_ruled_out(gain: float, df: int, noncentrality: float) -> bool:
    """Whether a factor with this noncentrality would usually have been shown, and gained more."""
    would_show = noncentrality + df > gain_needed(df)
    return bool(would_show and chndtr(max(gain, 0), df, noncentrality) < RULED_OUT)


def _gain_of_modest_factor(p: int, m: int, n_obs: float) -> float:
    """The noncentrality for a modest m-th factor of an exploratory model.

    It has half an even share of the variables, or three. Their correlation matrix R, with r off
    its diagonal, gives −n log|R|.
    """
    size, r = max(3, p / m / 2), MODEST_LOADING**2
    return float(-n_obs * (np.log(1 + (size - 1) * r) + (size - 1) * np.log(1 - r)))


class _Test(NamedTuple):
    """A likelihood-ratio test of a model against the `reduced` one, which lacks some `factors`."""

    factors: Factors
    heir: int | None  # the factor that takes over their indicators, if one does
    gain: float  # in 2ℓ
    df: int
    reduced: Problem
    estimate: Array


def find_table_support(problem: Problem, start: Array, share: float, reliability: Array) -> Support:
    """Remove the factor that gains least, until each that is left gains more than chance.

    One goes at a time, since two factors may each stand in for the other. An observation is worth
    `share` of an unweighted normal one, and `reliability` (p,) is the part of each variable's
    variance that is not due to categorised responses.
    """
    p, k = problem.table.n_variables, problem.table.n_latent
    doubted = [
        one for one in _separable(problem.table) if not _is_clearly_supported(problem, one, share)
    ]
    unsupported, surplus, merged, whole = [], [], [], problem
    with one_blas_thread():
        theta = start
        if doubted or _mergers(problem.table, start):
            theta = climb(problem, start, SEARCH_SCORE).theta
        while options := [*((one, None) for one in doubted), *_mergers(problem.table, theta)]:
            tests = [_test(problem, theta, factors, heir, share) for factors, heir in options]
            failed = [test for test in tests if test.gain <= gain_needed(test.df)]
            if not failed:
                break
            # A spurious factor has no meaningful correlations, so removals come before mergers.
            weakest = min(failed, key=lambda t: (t.heir is not None, t.gain / gain_needed(t.df)))
            indicators = [_indicators(problem.table, factor) for factor in weakest.factors]
            problem, theta = weakest.reduced, weakest.estimate
            for factor, own in zip(weakest.factors, indicators):
                unsupported.append(factor - p)
                if weakest.heir is not None:
                    merged.append((factor - p, weakest.heir - p))
                expected = share * _gain_of_modest_indicators(problem, theta, own, reliability)
                if is_ruled_out(weakest.gain, weakest.df, expected):
                    surplus.append(factor - p)
            doubted = [one for one in doubted if one != weakest.factors]
    return Support(
        n_supported=k - len(unsupported),
        n_surplus=len(surplus),
        unsupported=tuple(sorted(unsupported)),
        surplus=tuple(sorted(surplus)),
        absent=_absent_in_groups(whole, [i for i in unsupported if i not in dict(merged)], share),
        merged=tuple(merged),
    )


def _mergers(table: ParameterTable, theta: Array) -> list[tuple[Factors, int]]:
    """Each factor that might be the same as a stronger one, with that one.

    Their correlation, or a path between them, must be free, and the correlation high in every
    group. The weaker one's loadings must be free and its own, which those of growth factors are
    not. Two occasions stay apart, however stable their construct is.
    """
    p, (op, _, row, column) = table.n_variables, table.cells
    matrices = table.matrices(theta)
    covariance = matrices.factor_covariance()
    variances = np.linalg.diagonal(covariance)
    squares = covariance**2 / (variances[:, :, None] * variances[:, None]).clip(LEAST_VARIANCE)
    is_free = table.arrange(1.0 * table.is_free).disturbance_covariance != 0
    paths = table.arrange(1.0 * (table.is_free & table.is_regression)).higher_order != 0
    is_free |= paths | paths.mT
    correlations = np.sqrt(squares * is_free).min(axis=0)
    explained = (matrices.loadings**2 / matrices.variances()[..., None]).sum(axis=1) * variances
    ranks = explained.sum(axis=0).argsort(kind="stable").argsort()
    ranks[table.n_latent :] = -1  # a column takes over no indicators
    is_listed = _is_listed(table)
    is_repeated = are_occasions(table)
    found: list[tuple[Factors, int]] = []
    for factor in range(table.n_latent):
        own = is_listed & (column == p + factor)
        is_shared = np.isin(table.index[own & table.is_free], table.index[(op == LOADING) & ~own])
        is_shared |= table.is_in_sum[own & table.is_free]
        is_indicator = (is_listed & table.is_measurement & (row == p + factor)).any()
        n_markers = int((table.is_regression & (row == p + factor)).any())  # an outcome keeps one
        if is_indicator or is_shared.any() or len({*row[own & ~table.is_free]}) > n_markers:
            continue
        is_other = (ranks > ranks[factor]) & ~is_repeated[factor]
        with_stronger = np.where(is_other, correlations[:, factor], 0)
        if with_stronger.max() > HIGHLY_CORRELATED:
            found.append(((p + factor,), p + int(with_stronger.argmax())))
    return found


def are_occasions(table: ParameterTable) -> Array:
    """True (k, k) for the pairs of factors that are one construct, measured twice.

    They have equally many items, and each item's residual correlates with one of the other's.
    """
    measured = table.arrange(1.0 * (table.is_nonzero & table.is_measurement))
    has_item = (measured.loadings @ measured.total_effects()).any(axis=0)
    is_linked = table.arrange(1.0 * table.is_nonzero).residual_covariance.any(axis=0)
    of_linked, sizes = has_item[table.correlated], has_item.sum(axis=0)
    are_all_linked = of_linked.T.astype(int) @ (is_linked @ of_linked) == sizes[:, None]
    return are_all_linked & are_all_linked.T & (sizes == sizes[:, None])


def _absent_in_groups(
    problem: Problem, unsupported: list[int], share: float
) -> tuple[tuple[int, int], ...]:
    """Each other factor with each group in which its indicators may well be independent."""
    if len(problem.stacks) == 1:
        return ()
    p, found = problem.table.n_variables, []
    for factor in np.setdiff1d(np.arange(problem.table.n_latent), unsupported).tolist():
        own = _indicators(problem.table, p + factor)
        if len(own) < 2 or own.max() >= p:
            continue
        for group, stack in enumerate(problem.stacks):
            statistic, df = _test_of_independence(stack, own)
            if df and share * statistic < chdtri(df, LEVEL):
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
    return [tuple(sorted(one)) for one in sets if max(one) < table.n_variables + table.n_latent]


def _is_listed(table: ParameterTable) -> Array:
    """True for the cells that are loadings, and not fixed at zero."""
    return (table.cells.op == LOADING) & table.is_nonzero


def _indicators(table: ParameterTable, factor: int) -> Array:
    """The variables and factors that load on it in any group."""
    is_own = _is_listed(table) & table.is_measurement & (table.cells.column == factor)
    return np.unique(table.cells.row[is_own])


def _is_clearly_supported(problem: Problem, factors: Factors, share: float) -> bool:
    """Whether the variables that measure these alone are so correlated that they must be shown.

    Without the factors those would be independent.
    """
    table = problem.table
    is_listed, is_own = _is_listed(table), np.isin(table.cells.column, factors)
    elsewhere = np.union1d(table.cells.row[is_listed & ~is_own], table.correlated)
    own = np.setdiff1d(table.cells.row[is_listed & is_own], elsewhere)
    own = own[own < table.n_variables]
    if len(own) < 2:
        return False
    tests = [_test_of_independence(stack, own) for stack in problem.stacks]
    gain = sum(statistic - n_pairs for statistic, n_pairs in tests)
    df = table.n_parameters - _without(table, factors).n_parameters
    return bool(share * gain > BEYOND_DOUBT * gain_needed(max(df, 1)))


def _test_of_independence(stack: Stack, variables: Array) -> tuple[float, int]:
    """The sum of Bartlett's statistics for each pair of these variables, and its df.

    Each pair has all the observations that have both, since few may have every variable.
    """
    values, seen = stack.values[:, variables], stack.observed[:, variables][stack.missingness]
    counts = Forms(stack.observed[:, variables], stack.counts).rows_per_pair()
    sums = values.T * stack.mean_weights @ seen  # of one variable, where the other is observed
    squares = (values**2).T @ seen - sums**2 / counts.clip(1)
    products = values.T @ values - sums * sums.T / counts.clip(1)
    varies = np.minimum(squares, squares.T) > LEAST_VARIANCE * counts
    pairs = np.triu(varies & (counts > 3), 1)
    unexplained = 1 - products[pairs] ** 2 / (squares * squares.T)[pairs]
    statistics = -(counts[pairs] - 2.5) * np.log(unexplained.clip(LEAST_VARIANCE))
    return float(statistics.sum()), len(statistics)


def _without(table: ParameterTable, factors: Factors) -> ParameterTable:
    """With the factors cut off from all else, in every group. Each keeps a variance of 1."""
    is_own = np.isin(table.cells.row, factors) | np.isin(table.cells.column, factors)
    while (cells := np.flatnonzero(is_own & table.is_in_sum)).size:
        table = fix_parameter(table, cells[0], 1.0 * table.cells.is_variance[cells[0]])
    return replace(
        table,
        index=np.where(is_own, FIXED, table.index),
        offset=np.where(is_own, 1.0 * table.cells.is_variance, table.offset),
        coefficient=np.where(is_own, 0.0, table.coefficient),
    ).renumbered()


def _handed_over(
    table: ParameterTable, values: Array, factor: int, heir: int
) -> tuple[ParameterTable, Array]:
    """The table and its cells, with the `heir` given the factor's indicators and paths."""
    p, (_, group, row, column) = table.n_variables, table.cells
    covariance = table.arrange(values).factor_covariance()
    slopes = covariance[:, factor - p, heir - p] / covariance[:, heir - p, heir - p]
    has_cell = np.isin(row, row[(table.cells.op == LOADING) & (column == heir)])
    moves = _is_listed(table) & (column == factor) & ~has_cell & (row != heir)
    has_path = np.isin(column, [heir, *column[(table.cells.op == LOADING) & (row == heir)]])
    is_cause = table.is_regression & (row == factor) & ~has_path
    cells = table.cells._replace(
        row=np.where(is_cause, heir, row), column=np.where(moves, heir, column)
    )
    paths = cells.take(table.is_regression)
    is_marker = moves & ~table.is_free  # the heir has a scale of its own
    handed = replace(
        table,
        cells=cells,
        regressions=frozenset(zip(paths.row.tolist(), paths.column.tolist())),
        index=np.where(is_marker, table.n_parameters + is_marker.cumsum() - 1, table.index),
        offset=np.where(is_marker, 0.0, table.offset),
        coefficient=np.where(is_marker, 1.0, table.coefficient),
    )
    return handed, np.where(moves, slopes[group] * values, values)


def _test(
    problem: Problem, theta: Array, factors: Factors, heir: int | None, share: float
) -> _Test:
    """The climb starts with the variance that the factors explained handed to the uniquenesses."""
    table, values = problem.table, problem.table.values(theta)
    if heir is not None:
        table, values = _handed_over(table, values, factors[0], heir)
    table = _without(table, factors)
    reduced = replace(problem, scaling=replace(problem.scaling, working=table))
    values = table.values(table.nearest_theta(values))
    lost = problem.table.matrices(theta).variances() - table.arrange(values).variances()
    cells = np.flatnonzero(table.cells.is_variance & (table.cells.row < table.n_variables))
    values[cells] += np.maximum(lost[table.cells.group[cells], table.cells.row[cells]], 0)
    estimate, gain = table.nearest_theta(values), np.inf
    covariances = table.matrices(estimate).covariance(table.correlated)
    if np.linalg.eigvalsh(covariances).min() > problem.floor:  # else Σ is singular without them
        estimate = climb(reduced, estimate, SEARCH_SCORE).theta
        fall = problem.value_and_gradient(theta)[0] - reduced.value_and_gradient(estimate)[0]
        gain = 2 * share * fall
    return _Test(factors, heir, gain, max(len(theta) - len(estimate), 1), reduced, estimate)


def _gain_of_modest_indicators(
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
        pairs = Forms(stack.observed[:, column != 0], stack.counts).rows_per_pair()
        n_obs = pairs[np.triu_indices(len(pairs), 1)].mean() if len(pairs) > 1 else 0.0
        root = np.vstack([truth.loadings.T, np.diag(np.sqrt(truth.uniquenesses))])
        stacks.append(stack_of_moments(truth.mean, root, max(n_obs, 1.0)))
        saturated += evaluate(stacks[-1], truth)[0]
    expected = with_stacks(reduced, tuple(stacks))
    best = climb(expected, theta, SEARCH_SCORE).theta
    return max(2 * (saturated - expected.value_and_gradient(best)[0]), 0.0)
