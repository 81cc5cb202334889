"""The search for the best optimum of any table, and its starting values.

Those come from principal components, at random, and from an exploratory fit.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product, repeat

import numpy as np

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import (
    FINAL_SCORE,
    LEAST_VARIANCE,
    NEGLIGIBLE_LOADING,
    SEARCH_SCORE,
    SINGULAR,
)
from fa_pymc.optimize import newton, quasi_newton
from fa_pymc.optimize.blocks import stacked
from fa_pymc.optimize.boundary import Boundary
from fa_pymc.optimize.derivatives import mean_design
from fa_pymc.optimize.problem import Objective, Problem, Solution
from fa_pymc.optimize.search import (
    SAME_HEIGHT,
    Climb,
    Search,
    continued,
    one_by_one,
    search,
    with_best_finished,
    with_one_more,
)
from fa_pymc.optimize.stationary import FULL_HESSIAN
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.scales import Scaling, bottom_up, linked_factors, unit_of
from fa_pymc.spec.signs import Polarity, mirror_signs, with_polarities
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable

type RotatedStart = Callable[[Problem, np.random.Generator], Array]

CHEAP_HESSIAN = 3e5  # entries, over all missing-data patterns, up to which every step has one
CLEAR_LOADING = 0.3  # standardised; a factor with three such indicators is unlikely to have a rival
# In simulations, further starts improved on a clear solution only if it missed a correlation by
# over 0.4. See the benchmarks.
CLOSE_RESIDUAL = 0.3
FEW_STARTS, SOME_STARTS, MANY_STARTS = 3, 16, 40  # if clear, if all agree, and if not
LEAST_CONTESTED = 8  # starts, whatever they cost, if they disagree
WORK = 1e6  # a search's budget in starts, times the cost of one
MOST_IMAGES = 64  # optima whose mirror images are followed: all the signs of six factors
HOPELESS = 100  # in log-likelihood: of images so much lower, only the best optimum's are climbed
FINALISTS = 4  # optima of the screening data that are climbed on the real data

SHRINKAGE = 0.8  # a principal component overstates loadings by about the inverse of this
LEAST_UNIQUE_SHARE = 0.2  # starts keep this far from the floor
MARGIN = 0.02  # and their covariance blocks this far from singular, if the fixed values allow
POWER_STEPS = 20
BRIEF_RETRIES = 2  # from instruments, which work only once the loadings are about right
EM_STEPS = 50  # toward the factors' unrestricted covariances


def find_optima(
    problem: Problem,
    n_starts: int | None,
    rng: np.random.Generator,
    rotated_start: RotatedStart,
    screen: Problem | None = None,
) -> Search:
    """The best optimum that can be found, with the others met on the way.

    `screen` stands in for the problem while starts are tried, if the data are dear to evaluate.
    """
    tried, finish = screen or problem, partial(climb, problem, tolerance=FINAL_SCORE)
    # NumPy and SciPy each bring a BLAS, whose idle threads spin against each other in these loops.
    with one_blas_thread():
        # The first start is usually the best, so it goes to full precision at once.
        scores = chain([FINAL_SCORE] if screen is None else [], repeat(SEARCH_SCORE))
        found = search_table(
            tried, lambda start: climb(tried, start, next(scores)), n_starts, rng, rotated_start
        )
        if screen is None:
            is_finished = found.optima[0].stationarity < FINAL_SCORE
            return found if is_finished else with_best_finished(found, finish)
        return continued(problem, found, finish, [end.theta for end in found.optima[:FINALISTS]])


def climb(problem: Problem, start: Array, tolerance: float) -> Solution:
    """The optimum that one start leads to.

    With feedback, a climb that stalls is tried again from `_by_instruments`. That is done after a
    brief climb first, since one on the wrong side of a loop converges very slowly.
    """
    if not problem.table.has_feedback:
        return _climb_once(problem, start, tolerance)

    def retried(end: Solution, is_brief: bool) -> Solution:
        if not end.converged:
            with suppress(ValueError):  # a singular matrix, or no proper point nearby
                restart = _by_instruments(problem, end.theta)
                again = _climb_once(problem, restart, tolerance, is_brief)
                return again if again.objective < end.objective else end
        return end

    end = _climb_once(problem, start, tolerance, is_brief=True)
    for _ in range(BRIEF_RETRIES):
        end = retried(end, is_brief=True)
    if end.converged:
        return end if end.stationarity < tolerance else _climb_once(problem, end.theta, tolerance)
    return retried(_climb_once(problem, start, tolerance), is_brief=False)


def _climb_once(
    problem: Problem, start: Array, tolerance: float, is_brief: bool = False
) -> Solution:
    """One climb: by Newton's method, and first by L-BFGS-B if the Hessian is costly."""
    if problem.table.term_priors:  # a start from another problem may lie outside their bounds
        start = project_to_feasible(problem.boundary, start)
    n_patterns = sum(len(stack.counts) for stack in problem.stacks)
    size = len(start) / len(problem.stacks)
    if max(n_patterns * size**2, problem.largest_block**2) > CHEAP_HESSIAN:
        end = quasi_newton.climb(problem, start, tolerance)
        is_too_large = problem.largest_block > FULL_HESSIAN
        if end.stationarity < max(tolerance, SEARCH_SCORE / 10) or is_too_large:
            return end
        start = end.theta
    return newton.climb(problem, start, tolerance, is_brief)


def search_table(
    problem: Problem,
    climb: Climb,
    n_starts: int | None,
    rng: np.random.Generator,
    rotated_start: RotatedStart,
) -> Search:
    """Run `climb` from `n_starts` starts; by default, until the best is beyond much doubt.

    If some climbs do not converge, one more start is an exploratory solution, rotated to the table.
    Terms' own priors may have a mode far from the likelihood's, so their medians are a start too.
    """
    ordinary = starts(problem, rng)
    found = search(
        problem,
        next_starts=lambda found: [next(ordinary)],
        climb_all=one_by_one(climb),
        is_enough=lambda found: found.n_starts >= _starts_wanted(problem, found),
        n_starts=n_starts,
    )
    is_unsettled = n_starts is None and sum(found.counts) < found.n_starts
    if is_unsettled and can_be_rotated_to(problem.table):
        with suppress(np.linalg.LinAlgError):  # the zeros may give two factors the same direction
            found = with_one_more(problem, found, climb, rotated_start(problem, rng))
    if problem.prior is not None and problem.prior.terms:
        centered = found.optima[0].theta.copy()
        for position, prior in problem.prior.terms.items():
            centered[position] = prior.quantiles([0.5])[0]
        with suppress(ValueError):  # a singular matrix, or no proper point nearby
            found = with_one_more(
                problem, found, climb, project_to_feasible(problem.boundary, centered)
            )
    return with_mirror_images(problem, found, climb, reach=0)


def _climb_with_polarities(
    problem: Problem, wanted: list[Polarity], climb: Climb, start: Array
) -> Solution:
    """An end whose factors face the wrong way is turned round, and climbed from again."""
    end = climb(start)
    if np.array_equal(turned := with_polarities(end.theta, wanted), end.theta):
        return end
    return climb(project_to_feasible(problem.boundary, turned))


def with_mirror_images(problem: Problem, found: Search, climb: Climb, reach: float) -> Search:
    """The search with the optima that have factors reversed, where a term's prior tells them apart.

    Each optimum within `reach` of the best, in log density, is climbed from each of its images.
    Only the ends within that reach are kept.
    """
    signs = mirror_signs(problem.table)
    if problem.prior is not None and (wanted := problem.prior.polarities):
        climb = partial(_climb_with_polarities, problem, wanted, climb)
        found = continued(problem, found, climb, [one.theta for one in found.optima])
        # A tight prior holds its loading as a marker would, and the others may oppose it.
        signs += [1 - 2 * one.changes_sign for one in wanted if one.priors]
    margin, followed = 2 * reach / problem.data.n_obs + SAME_HEIGHT, list[float]()
    while signs and len(followed) < MOST_IMAGES:
        near = [one for one in found.optima if one.objective <= found.optima[0].objective + margin]
        new = [one for one in near if not np.isclose(one.objective, followed, 0, SAME_HEIGHT).any()]
        if not new:
            break
        followed.append(new[0].objective)
        for sign in signs:
            with suppress(np.linalg.LinAlgError):
                # The prior is no guide here: a tight one soon draws its term back.
                image = project_to_feasible(problem.boundary, sign * new[0].theta)
                before, after = (problem.value_and_gradient(x)[0] for x in (new[0].theta, image))
                # An image that opposes a marker fits badly only until the factor's variance adapts.
                if after < before - HOPELESS and new[0].objective > min(followed) + SAME_HEIGHT:
                    continue
                end = climb(image)
                known = [one.objective for one in found.optima]
                is_known = np.isclose(end.objective, known, 0, SAME_HEIGHT).any()
                if end.objective <= known[0] + margin and not is_known:
                    found = with_one_more(problem, found, climb, end.theta)
    return found


def starts(problem: Problem, rng: np.random.Generator) -> Iterator[Array]:
    """The principal components' start, then without end random ones, near and far by turns."""
    table, stacks = problem.table, problem.stacks
    yield _start_near(problem, Composites.of(table, stacks), None)
    while True:
        for spread in (0.05, 0.05, 0.3, 0.6):
            yield _start_near(problem, Composites.of(table, stacks, rng).jittered(rng, spread), rng)


def _starts_wanted(problem: Problem, found: Search) -> int:
    cost = sum(stack.values.size for stack in problem.stacks) + problem.table.n_parameters**2 / 4
    affordable = max(int(WORK / cost), 2)
    if not any(found.counts) and can_be_rotated_to(problem.table):
        return LEAST_CONTESTED  # the rotated exploratory solution is then the likelier way
    if problem.table.has_feedback and len(found.optima) == 1:  # a stalled climb shows no rival
        return LEAST_CONTESTED if found.counts[0] > LEAST_CONTESTED / 2 else SOME_STARTS
    if found.counts != (found.n_starts,):
        return min(MANY_STARTS, max(affordable, LEAST_CONTESTED))
    if not _is_clear(problem, found.optima[0]):
        return min(SOME_STARTS, max(affordable, FEW_STARTS))
    if problem.priors is None and _fits_closely(problem, found.optima[0].theta):
        return 1
    return min(FEW_STARTS, affordable)


def _fits_closely(problem: Problem, theta: Array) -> bool:
    """Whether no correlation, taken about the model's means, is missed by CLOSE_RESIDUAL.

    A clear factor has a rival only if its indicators fall into clusters. It then follows one of
    them, and misses the correlations within another.
    """
    table = problem.table
    if table.n_variables > limits.DENSE_VARIABLES:
        return False
    matrices = table.matrices(theta)
    for stack, mean, fitted in zip(
        problem.stacks, matrices.mean(), matrices.covariance(table.correlated)
    ):
        rows = stack.residuals(mean) * stack.observed[stack.missingness]
        n_pairs = stack.observed.T * stack.counts @ stack.observed
        if not n_pairs.all():
            return False
        residuals = _as_correlations(rows.T @ rows / n_pairs) - _as_correlations(fitted)
        if not (np.abs(residuals) < CLOSE_RESIDUAL).all():
            return False
    return True


def _as_correlations(covariance: Array) -> Array:
    spread = np.sqrt(np.maximum(covariance.diagonal(), LEAST_VARIANCE))
    return covariance / np.outer(spread, spread)


def _is_clear(problem: Problem, solution: Solution) -> bool:
    """Whether a solution is off the boundary, with simple structure and well-measured factors.

    Regressions do not count against it, unless they have feedback.
    """
    table, theta = problem.table, solution.theta
    _, group, row, column = table.cells
    is_listed = table.is_measurement & ~table.is_implicit & table.is_nonzero
    loadings = np.flatnonzero(is_listed & (group == 0))
    if table.has_feedback:
        return False
    if len(problem.boundary.normals(theta)) or len(set(row[loadings])) < len(loadings):
        return False
    matrices = table.matrices(theta).take(0)
    variances = np.concatenate([matrices.variances(), matrices.factor_covariance().diagonal()])
    ratios = variances[column[loadings]] / variances[row[loadings]]
    strong = loadings[np.abs(table.values(theta)[loadings]) * np.sqrt(ratios) > CLEAR_LOADING]
    n_strong, n_listed = (
        np.bincount(column[cells] - table.n_variables, minlength=table.n_latent)
        for cells in (strong, loadings)
    )
    # Two indicators that a factor leaves out could be a rival factor by themselves.
    return bool(((n_strong >= 3) & (n_listed - n_strong < 2)).all())


def pose_table[O: Objective](
    objective: O, table: ParameterTable, floor: float, priors: Priors | None, can_rotate: bool
) -> Problem[O]:
    """The problem for a `table` in the data's units, in the form that is best to compute with."""
    center, scale = objective.data.center, objective.data.scale
    if can_rotate:
        scaling = Scaling.of_free_loadings(table, center, scale)
        return Problem(objective, scaling, floor, priors, can_rotate)
    strengths = Composites.of(table, objective.stacks).values if priors is None else None
    by_means = priors is not None and priors.exchangeable
    scaling = Scaling.standardize(table, center, scale).with_free_markers(strengths, by_means)
    return Problem(objective, scaling, floor, priors)


# Starting values.


@dataclass(frozen=True, eq=False)
class Composites:
    """Rough values for a table's cells, from a weighted sum of each factor's indicators.

    `values` (cells,) has the loadings and factor correlations for factors of variance 1.
    """

    table: ParameterTable
    values: Array

    @classmethod
    def of(
        cls,
        table: ParameterTable,
        stacks: tuple[Stack, ...],
        rng: np.random.Generator | None = None,
    ) -> "Composites":
        """The values from principal components; or with `rng`, from sums near one indicator."""
        op, _, row, column = table.cells
        p, size = table.n_variables, table.n_variables + table.n_factors
        is_listed = table.is_nonzero & ~table.is_cross_loading
        scores = np.pad(_within_groups(stacks), [(0, 0), (0, table.n_factors)])
        loadings = np.zeros((size, size - p))
        indicators = {
            factor: np.unique(row[table.is_measurement & (column == factor) & is_listed])
            for factor in bottom_up(table)
        }
        covaries = {(a, b) for a, b in zip(row, column, strict=True) if min(a, b) >= p}
        covaries &= {*zip(row[is_listed], column[is_listed])}
        if table.regressions:  # paths make factors covary in many ways
            covaries = {*product(range(p, size), repeat=2)}
        done: list[int] = []
        for factor in _broad_factors_first(indicators, p):
            own = scores[:, indicators[factor]]
            for other in done:  # what an uncorrelated factor has explained is not this one's
                if not {(factor, other), (other, factor)} & covaries:
                    own = own - np.outer(scores[:, other], loadings[indicators[factor], other - p])
            if np.linalg.norm(own) < NEGLIGIBLE_LOADING:
                # A twin's score loads on three factors. A loading of zero would be a saddle point.
                own = scores[:, indicators[factor]] / 2
            if factor >= p + table.n_latent:  # a structural column's factor is that column
                scores[:, factor] = scores[:, indicators[factor][0]]
            elif own.size:
                scores[:, factor] = _leading_component(own, rng)
                loadings[indicators[factor], factor - p] = scores[:, factor] @ own
            done.append(factor)
        correlations = scores[:, p:].T @ scores[:, p:]
        values = np.zeros(len(op))
        is_loading, between = op == LOADING, (op == COVARIANCE) & (row >= p) & (row != column)
        values[is_loading] = loadings[row[is_loading], column[is_loading] - p]
        values[between] = correlations[row[between] - p, column[between] - p]
        outcomes = row[table.is_regression]
        values[between & (np.isin(row, outcomes) | np.isin(column, outcomes))] = 0
        for outcome in np.unique(outcomes):
            cells = np.flatnonzero(table.is_regression & (row == outcome))
            predictors, places = np.unique(column[cells], return_inverse=True)
            values[cells] = np.linalg.lstsq(scores[:, predictors], scores[:, outcome])[0][places]
        return cls(table, np.where(table.is_implicit, table.offset, SHRINKAGE * values))

    def jittered(self, rng: np.random.Generator, spread: float) -> "Composites":
        is_loading = (self.table.cells.op == LOADING) & ~self.table.is_cross_loading
        is_loading &= ~self.table.is_implicit
        noise = spread * rng.standard_normal(len(self.values)) * is_loading
        return replace(self, values=(self.values + noise).clip(-0.95, 0.95))


def _start_near(problem: Problem, composites: Composites, rng: np.random.Generator | None) -> Array:
    """A proper θ near these rough values. With `rng`, the factors' open signs are random."""
    table, boundary, values = problem.table, problem.boundary, composites.values
    op, group, row, _ = table.cells
    explained = np.zeros((len(table.groups), table.n_variables + table.n_factors))
    np.add.at(explained, (group, row), np.where(op == LOADING, values**2, 0))
    unique = np.maximum(1 - explained, LEAST_UNIQUE_SHARE)
    values = np.where(table.cells.is_variance, unique[group, row], values)
    theta = with_positive_definite_blocks(boundary, _theta_near(boundary, values, rng))
    return _completed(problem, theta)


def _completed(problem: Problem, theta: Array) -> Array:
    """θ with the best intercepts, and starting values for the family's own parameters."""
    theta = problem.boundary.brought_inside(_with_best_means(problem.table, theta, problem.stacks))
    return problem.completed(theta[: problem.n_structural])


def _by_instruments(problem: Problem, theta: Array) -> Array:
    """θ with its measurement part kept, and the factors' paths by two-stage least squares.

    The best paths of a feedback loop may lie beyond a singular I − B, or have the other sign at
    the far side of infinity. No climb crosses either, but the factors' covariances do so smoothly.
    """
    table, p = problem.table, problem.table.n_variables
    (op, group, row, column), values = table.cells, table.values(theta)
    listed, identity = table.arrange(1.0 * table.is_nonzero), np.eye(table.n_factors)
    reach = np.linalg.matrix_power(identity + listed.higher_order, table.n_factors)
    is_instrument = reach @ (identity + listed.disturbance_covariance) == 0  # of each column
    for g, stack in enumerate(problem.stacks):
        matrices = table.matrices(theta).take(g)
        covariance = _unrestricted_covariance(matrices, table.correlated, stack)
        equations = identity - matrices.higher_order
        is_own = (group == g) & (row >= p) & table.is_free
        for outcome in np.unique(row[is_own & table.is_regression]):
            cells = np.flatnonzero(is_own & table.is_regression & (row == outcome))
            chosen, predictors = is_instrument[g, :, outcome - p], column[cells] - p
            root = np.linalg.cholesky(covariance[np.ix_(chosen, chosen)])
            projected = np.linalg.solve(root, covariance[chosen])
            misfit = projected @ equations[outcome - p]
            change = np.linalg.lstsq(projected[:, predictors], misfit)[0]
            values[cells] += change
            equations[outcome - p, predictors] -= change
        cells = np.flatnonzero(is_own & (op == COVARIANCE))
        values[cells] = (equations @ covariance @ equations.T)[row[cells] - p, column[cells] - p]
    theta = project_to_feasible(problem.boundary, table.nearest_theta(values))
    return _with_best_means(table, theta, problem.stacks)


def project_to_feasible(boundary: Boundary, theta: Array) -> Array:
    """θ itself if it is within the boundary, and otherwise a point nearby that is."""
    theta = boundary.brought_inside(theta)
    return theta if boundary.contains(theta) else with_positive_definite_blocks(boundary, theta)


def _unrestricted_covariance(matrices: Matrices, correlated: Array, stack: Stack) -> Array:
    """The Φ that suits a group's observations best, given Λ and Θ; by the EM algorithm."""
    rows = _about_means(stack) / np.sqrt(np.maximum(stack.counts @ stack.observed, 1))
    observed, loadings, covariance = rows.T @ rows, matrices.loadings, matrices.factor_covariance()
    residual = matrices._replace(loadings=0 * loadings).covariance(correlated)
    for _ in range(EM_STEPS):
        fitted = loadings @ covariance @ loadings.T + residual
        weights = np.linalg.solve(fitted, loadings @ covariance)
        covariance = covariance + weights.T @ (observed - fitted) @ weights
    return covariance


def rotated_theta(problem: Problem, exploratory: Point) -> Array:
    """An exploratory solution, rotated obliquely toward the table's zero loadings, as a θ.

    With few zeros the best solution may have factors that correlate almost perfectly. No climb
    reaches it from the far side of a singular correlation matrix, where the loadings are infinite.
    """
    table, boundary = problem.table, problem.boundary
    op, _, row, column = table.cells
    p, listed = table.n_variables, table.arrange(table.is_nonzero).loadings[0]
    # Each factor takes the direction in which its zero loadings have the least sum of squares.
    unlisted = [exploratory.loadings[~own] for own in listed.T]
    rotation = np.column_stack([np.linalg.eigh(rows.T @ rows)[1][:, 0] for rows in unlisted])
    covariance = np.linalg.inv(rotation.T @ rotation)
    spread = np.sqrt(covariance.diagonal())
    loadings = exploratory.loadings @ rotation * spread
    correlations = covariance / np.outer(spread, spread)

    values = np.zeros(len(op))
    is_loading, between = op == LOADING, (op == COVARIANCE) & (row >= p)
    is_unique = table.cells.is_variance & (row < p)
    values[is_loading] = loadings[row[is_loading], column[is_loading] - p]
    values[between] = correlations[row[between] - p, column[between] - p]
    values[is_unique] = exploratory.uniquenesses[row[is_unique]]
    return _completed(problem, project_to_feasible(boundary, _theta_near(boundary, values, None)))


def can_be_rotated_to(table: ParameterTable) -> bool:
    """Whether first-order factors share indicators, and each has zeros that set its direction."""
    listed = table.arrange(table.is_nonzero).take(0)
    (p, k), loadings = listed.loadings.shape, listed.loadings
    if listed.higher_order.any() or not listed.disturbance_covariance.all():
        return False
    has_enough_zeros = ((~loadings).sum(axis=0) >= k - 1).all()
    is_distinct = np.unique(loadings, axis=1).shape[1] == k
    return bool(k < p and has_enough_zeros and is_distinct and (loadings.sum(axis=1) > 1).any())


def _theta_near(boundary: Boundary, values: Array, rng: np.random.Generator | None) -> Array:
    """The θ within the bounds that is nearest to these cells, for factors of variance 1."""
    table = boundary.table
    values = values * unit_of(table.cells, _factor_scales(table, values, rng))
    # Equal loadings take the sign of the first, since opposite signs would average to zero.
    loadings = np.flatnonzero((table.cells.op == LOADING) & table.is_free & ~table.is_dependent)
    first = table.first_cells[table.index[loadings]]
    sign = values[first] * table.coefficient[first] * table.coefficient[loadings]
    values[loadings] = np.copysign(values[loadings], sign)
    return boundary.brought_inside(table.nearest_theta(values))


def _factor_scales(table: ParameterTable, values: Array, rng: np.random.Generator | None) -> Array:
    """Multipliers (groups, p + k) that make rough values agree with what the table fixes."""
    scales = np.ones((len(table.groups), table.n_variables + table.n_factors))
    for linked in linked_factors(table):
        if linked.members[:, table.n_variables + table.n_latent :].any():
            continue  # a structural column's factor has that column's scale
        current = values * unit_of(table.cells, scales)
        anchors = linked.anchors(table)
        markers = np.intersect1d(anchors, linked.own_loadings(table))
        variances = anchors[table.cells.is_variance[anchors]]
        if len(markers):
            ratio = current[markers] @ table.offset[markers] / np.sum(table.offset[markers] ** 2)
            scales[linked.members] = np.copysign(max(abs(ratio), 0.3), ratio)
        elif len(variances):
            scales[linked.members] = np.mean(table.offset[variances] / current[variances]) ** 0.5
    # Equal loadings on different factors make their relative signs matter.
    loadings = np.flatnonzero((table.cells.op == LOADING) & table.is_free & ~table.is_dependent)
    for factor in bottom_up(table) if table.is_tied[loadings].any() else ():
        current = (values * unit_of(table.cells, scales))[loadings] / table.coefficient[loadings]
        own, index = table.cells.column[loadings] == factor, table.index[loadings]
        earlier = table.cells.column[loadings] < factor
        agreed = np.bincount(index[earlier], current[earlier], table.n_parameters)
        agreement = current[own] @ agreed[index[own]]
        if agreement < 0 or (agreement > 0 and rng is not None and rng.random() < 0.25):
            scales[:, factor] *= -1
    return scales


def with_positive_definite_blocks(boundary: Boundary, theta: Array) -> Array:
    """θ with its covariance blocks lifted away from singular, as far as the fixed values let."""

    def shortfall(theta: Array, margin: float) -> tuple[float, Array]:
        total, gradient = 0.0, np.zeros(len(theta))
        for block, matrix in zip(boundary.blocks, boundary.slack(theta)):
            values, vectors = np.linalg.eigh(matrix)
            lacking = np.minimum(values - margin, 0)
            total += lacking @ lacking / margin**2
            gradient += block.pullback(boundary.table, vectors * lacking @ vectors.T)
        return total, 2 * gradient / margin**2

    if shortfall(theta, MARGIN)[0] == 0:
        return theta
    from scipy.optimize import Bounds, minimize

    for margin in (5 * MARGIN, MARGIN / 100):
        bounds = Bounds(boundary.lower, boundary.upper)
        theta = minimize(shortfall, theta, args=(margin,), jac=True, bounds=bounds).x
        if boundary.contains(theta):
            return theta
    table = boundary.table
    least = [np.linalg.eigvalsh(matrix)[0] for matrix in boundary.slack(theta)]
    singular = boundary.blocks[int(np.argmin(least))]
    if dependent := [table.describe(cell) for cell in singular.cells if table.is_dependent[cell]]:
        raise ValueError(
            f"The == constraint on {', '.join(dependent)} implies a negative variance, or a "
            "covariance matrix that is not positive definite. Drop or change that constraint."
        )
    fixed = [table.describe(cell) for cell in singular.cells if not table.is_free[cell]]
    raise ValueError(
        f"The values fixed for {', '.join(fixed)} leave no positive-definite covariance matrix. "
        "Free one of them. If two factors should correlate perfectly, merge them into one."
    )


def _with_best_means(table: ParameterTable, theta: Array, stacks: tuple[Stack, ...]) -> Array:
    """θ with the intercepts that bring μ nearest to the observed means. μ is linear in them."""
    observed = np.array([_observed_means(stack) for stack in stacks])
    op, group, row, _ = table.cells
    intercepts = np.flatnonzero((op == INTERCEPT) & table.is_free & ~table.is_dependent)
    theta = theta.copy()
    if not (table.restricts_means or table.structural_columns):
        theta[table.index[intercepts]] = observed[group[intercepts], row[intercepts]]
        return theta
    positions = np.unique(table.index[intercepts])
    designs, axes = mean_design(table, theta, positions)
    gaps, root = observed - table.matrices(theta).mean(), axes.inverse_root(SINGULAR).vectors
    theta[positions] += root @ (gaps.ravel() @ stacked(designs) @ root)
    return theta


def _observed_means(stack: Stack) -> Array:
    return stack.mean_weights @ stack.values / np.maximum(stack.counts @ stack.observed, 1)


def _about_means(stack: Stack) -> Array:
    means = np.outer(stack.mean_weights, _observed_means(stack))
    return stack.values - means * stack.observed[stack.missingness]


def _within_groups(stacks: tuple[Stack, ...]) -> Array:
    """Stand-in rows about their groups' means, in columns of length 1."""
    rows = np.vstack([_about_means(stack) for stack in stacks])
    return rows / np.linalg.norm(rows, axis=0)


def _broad_factors_first(indicators: dict[int, Array], p: int) -> list[int]:
    """First-order factors from the most indicators to the fewest, then the others in order."""
    first_order = [factor for factor, own in indicators.items() if (own < p).all()]
    first_order.sort(key=lambda factor: -len(indicators[factor]))
    return first_order + [factor for factor in indicators if factor not in first_order]


def _leading_component(columns: Array, rng: np.random.Generator | None) -> Array:
    """A combination of length 1: near the first principal component, or near a random column."""
    if rng is not None:
        component = columns @ (columns[:, rng.integers(columns.shape[1])] @ columns) ** 3
    else:
        # Any generic weights will do; equal ones can be orthogonal to it, with reversed items.
        weights = np.sqrt(np.arange(1, columns.shape[1] + 1))
        columns = columns / max(np.linalg.norm(columns), np.finfo(float).tiny)
        for _ in range(POWER_STEPS):
            weights = columns.dot(weights).dot(columns)  # half the overhead of @
        component = columns @ weights
    return component / max(np.linalg.norm(component), np.finfo(float).tiny)
