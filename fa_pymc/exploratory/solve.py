"""The search for an exploratory model's best optimum: its solvers, its starts and their screening.

Where values are missing, complete data with about the same moments may stand in for them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.saturated import stand_in
from fa_pymc.data.standardized import Block, Standardized, standardize
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import (
    FINAL_SCORE,
    LOWEST_FLOOR,
    SAME_ESTIMATE,
    SEARCH_SCORE,
    SUFFICIENT_DECREASE,
)
from fa_pymc.exploratory import newton, subspace
from fa_pymc.exploratory.preconditioned import climb, starting_point
from fa_pymc.gaussian.likelihood import evaluate_by_normal_equations
from fa_pymc.gaussian.objective import ExploratoryLikelihood, exploratory_problem
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search, search, tally, with_best_finished
from fa_pymc.optimize.solve import rotated_theta
from fa_pymc.optimize.stationary import Kind, examine
from fa_pymc.optimize.ties import distance
from fa_pymc.spec.point import Point

# The most starts that a search may take. A budget of work is divided by the cost of one start.
NEWTON_STARTS = 600
SUBSPACE_STARTS, SUBSPACE_WORK = 300, 5e5  # a start costs p²
CLIMBING_STARTS, CLIMBING_WORK = 200, 1e6  # a start costs the operations in one likelihood
SCREENING_GAIN = 4  # a screened start is at least this much cheaper
VERY_MANY_VARIABLES, VERY_FEW_STARTS = 1000, 5  # where rival optima are rarest and dearest

# Subspace iteration converges in about ten steps if the factors are clear, and otherwise crawls.
QUICK_ITERATIONS, QUICK_SPARE_VECTORS = 30, 2
ITERATIONS_BEFORE_NEWTON, ITERATIONS_BEFORE_CLIMBING = 40, 200

SADDLE_CHECK_WORK = 5e5  # patterns × p², up to which the curvature costs less than the search
SADDLE_EXITS = (0.2, -0.2, 0.02, -0.02)  # steps along the negative curvature, in natural units
SADDLE_EXIT_SCORE = 1e-8  # the slope beside a saddle can be under `SEARCH_SCORE`
LEAST_DESCENT = 1e-12  # a smaller fall in the objective is rounding

FEW_VARIABLES = 30  # up to this many, the usual start is never trusted alone

# A solution is clear if its last factor stands out, and no variable is nearly a factor itself.
CLEAR_GAP = 2  # the least ratio of the k-th eigenvalue to the next, and to 1
CLEAR_UNIQUENESS = 0.25  # the least share that ψ is of the variance given the other variables

# How many starts are enough. These were tuned on published matrices with known optima.
SOME_STARTS, MANY_STARTS = 9, 33  # while all agree: the usual start, and 8 or 32 random ones
CONTESTED_STARTS, STARTS_PER_OPTIMUM = 40, 5  # once they disagree
CONFIRMATIONS = 6  # the times that a contested best optimum must be met
SMALLEST_BATCH, LARGEST_BATCH = 8, 32  # starts between looks at the best so far

LOWEST_START = 0.005  # random uniquenesses are log-uniform from here to 1
TOWARD_FLOOR = 0.01  # multiplies a uniqueness, to make its variable a factor
MOST_TOWARD_FLOOR = 3  # variables so treated in one start

ROWS_PER_VARIABLE = 100  # with fewer, missing values and any prior can make optima of their own
ROWS_PER_PAIR = 10  # a few rows can lie on a line by chance, and make a peak of the likelihood

# A screen takes starting uniquenesses (s, p) near to optima, by something cheaper than the density.
type Screen = Callable[[Array], list[Point]]

# Where the solution is not clear, rival optima depend on sampling error. The stand-in has the same
# error only if every pair of variables is observed together in this share of the rows.
MOST_ROWS = 0.7

LOCKSTEP_CELLS = 8000  # in the stack. Beyond, NumPy's arithmetic costs more than its calls.
LOCKSTEP_PARAMETERS = 150  # beyond, so does BFGS's square matrix

# BFGS in lockstep.
LEAST_GAIN = 1e-10  # a climb ends when its next step promises no more than this, per row
MAX_ITERATIONS = 400
LONGEST_STEP = 0.5  # in any one coordinate: half a standard deviation
BACKTRACKING = 0.3  # a step that fails is shortened to this share


def find_optima(problem: Problem, n_starts: int | None, rng: np.random.Generator) -> Search:
    """The best optimum that can be found, with the others met on the way."""
    data = problem.data
    if problem.priors is not None or problem.density is not None or not data.is_complete:
        return _search_all_parameters(problem, n_starts, rng)
    if data.n_variables <= FEW_VARIABLES:
        climb_all = partial(newton.minimize, problem)
        return _search_from_uniquenesses(problem, climb_all, n_starts, rng, NEWTON_STARTS)
    return _search_many_variables(problem, n_starts, rng)


def rotated_start(problem: Problem, rng: np.random.Generator) -> Array:
    """A θ for a table that cannot rotate: the exploratory solution, rotated toward its zeros."""
    unrestricted = exploratory_problem(problem.data, problem.n_factors, problem.floor)
    return rotated_theta(problem, find_optima(unrestricted, None, rng).optima[0].point)


def _search_many_variables(
    problem: Problem, n_starts: int | None, rng: np.random.Generator
) -> Search:
    """Maximum likelihood for complete rows: one quick try, and a search if that leaves doubt."""
    p = problem.data.n_variables
    if n_starts in (None, 1):
        quick, values = subspace.iterate(problem, np.ones(p), QUICK_SPARE_VECTORS, QUICK_ITERATIONS)
        if quick.stationarity < subspace.TARGET_SCORE and is_clear(quick.point, values):
            return tally([quick])

    def from_starts(starts: Array) -> list[Solution]:
        return [_climb_by_subspace(problem, start) for start in starts]

    fewest = SOME_STARTS if p < VERY_MANY_VARIABLES else VERY_FEW_STARTS
    budget = int(np.clip(SUBSPACE_WORK / p**2, fewest, SUBSPACE_STARTS))
    return _search_from_uniquenesses(problem, from_starts, n_starts, rng, budget)


def _climb_by_subspace(problem: Problem, start: Array) -> Solution:
    """A solution by subspace iteration. Where that is slow, near a bound, another takes over."""
    can_use_newton = problem.data.n_variables <= subspace.FULL_EIGENPROBLEM
    n_iterations = ITERATIONS_BEFORE_NEWTON if can_use_newton else ITERATIONS_BEFORE_CLIMBING
    n_spare = problem.n_factors + subspace.SPARE_VECTORS
    end, _ = subspace.iterate(problem, start, n_spare, n_iterations)
    if end.stationarity < subspace.TARGET_SCORE:
        return end
    if can_use_newton:
        return newton.minimize(problem, end.point.uniquenesses[None])[0]
    restart = starting_point(problem, end.point.uniquenesses)
    with one_blas_thread():
        return climb(problem, restart.ravel(), FINAL_SCORE)


def _search_all_parameters(
    problem: Problem, n_starts: int | None, rng: np.random.Generator
) -> Search:
    """The search by L-BFGS-B, where the loadings cannot be profiled out.

    Starts that a screen takes to the same point share one climb of the problem's own density,
    which alone decides heights and convergence.
    """
    screen = choose_screen(problem)
    known: list[tuple[Point, Solution]] = []

    def climb_once(end: Point) -> Solution:
        for earlier, solution in known:
            # Comparing ψ first spares most pairs the rotation that `distance` needs.
            alike = np.abs(earlier.uniquenesses - end.uniquenesses).max() < SAME_ESTIMATE
            if alike and distance(earlier, end) < SAME_ESTIMATE:
                return solution
        known.append((end, climb(problem, end.ravel(), SEARCH_SCORE)))
        return known[-1][1]

    def climb_all(starts: Array) -> list[Solution]:
        ends = screen(starts) if screen else [starting_point(problem, start) for start in starts]
        return [climb_once(end) for end in ends]

    budget = _climbing_budget(problem, is_screened=screen is not None)
    # NumPy and SciPy each bring a BLAS, whose idle threads spin against each other in this loop.
    with one_blas_thread():
        found = _search_from_uniquenesses(problem, climb_all, n_starts, rng, budget)
        return with_best_finished(found, partial(_finish, problem))


def _climbing_budget(problem: Problem, is_screened: bool) -> int:
    stack = problem.data.stack
    # A pattern's factorisation costs about ten times as much per loading as a row does per cell.
    cost = stack.values.size + 10 * stack.observed.size * problem.n_factors
    work = CLIMBING_WORK * SCREENING_GAIN if is_screened else CLIMBING_WORK
    return int(np.clip(work / cost, SOME_STARTS, CLIMBING_STARTS))


def _may_be_saddle(problem: Problem) -> bool:
    """Whether a climb can end at a saddle, which takes a symmetry of the data and the start.

    Many variables start from random vectors, and many missing-data patterns leave no symmetry.
    """
    p, n_patterns = problem.data.n_variables, len(problem.data.stack.counts)
    return p <= subspace.FULL_EIGENPROBLEM and n_patterns * p**2 <= SADDLE_CHECK_WORK


def _finish(problem: Problem, theta: Array) -> Solution:
    """The optimum to full precision. A saddle is left along its negative curvature."""
    end = climb(problem, theta, FINAL_SCORE)
    while end.converged and _may_be_saddle(problem):
        examined = examine(problem, end.theta)
        if examined.kind != Kind.SADDLE:
            break
        exits = [end.theta + length * examined.direction for length in SADDLE_EXITS]
        ends = [climb(problem, theta, SADDLE_EXIT_SCORE) for theta in exits]
        lower = min(ends, key=lambda solution: solution.objective)
        if lower.objective > end.objective - LEAST_DESCENT:
            break
        end = climb(problem, lower.theta, FINAL_SCORE)
    return end


# The starts, and how many are enough.


def _search_from_uniquenesses(
    problem: Problem,
    climb_all: Callable[[Array], list[Solution]],
    n_starts: int | None,
    rng: np.random.Generator,
    budget: int,
) -> Search:
    """Climb from batches of starting uniquenesses (s, p): `n_starts`, or up to `budget`."""
    usual = [usual_start(problem)]

    def next_starts(found: Search | None) -> Array:
        if found is None:  # the usual start, or random ones if it has broken down
            return usual.pop()[None] if usual else _random_starts(problem, 1, rng)
        size = min(max(found.n_starts // 2, SMALLEST_BATCH), LARGEST_BATCH)
        left = (n_starts or budget) - found.n_starts
        if left < size + SMALLEST_BATCH:  # a last few starts are not worth their own batch
            size = left
        return _starts_around(problem, found.optima[0].point, size, rng)

    def is_enough(found: Search) -> bool:
        return found.n_starts >= budget or _has_enough_starts(problem, found)

    return search(problem, next_starts, climb_all, is_enough, n_starts if problem.n_factors else 1)


def is_clear(point: Point, values: Array) -> bool:
    """Whether no uniqueness is near zero, and a wide gap follows the k-th of the eigenvalues."""
    p, k = point.loadings.shape
    if k == 0:
        return True
    if (p - k) ** 2 <= p + k:  # without degrees of freedom, several exact solutions are usual
        return False
    if values[k - 1] <= CLEAR_GAP * np.maximum(values[k], 1):
        return False
    return bool((point.uniquenesses * point.precisions()).min() > CLEAR_UNIQUENESS)


def is_clear_for(problem: Problem, point: Point) -> bool:
    """`is_clear`, with the eigenvalues of Ψ^(-1/2) R Ψ^(-1/2) at this point."""
    data = problem.data
    if not data.is_complete and stand_in_is_reliable(data):
        data = as_complete(data)  # mean imputation would weaken the factors
    values, _ = subspace.leading(data, point.uniquenesses, problem.n_factors + 1)
    return is_clear(point, values)


def usual_start(problem: Problem) -> Array:
    """Jöreskog's ψ = (1 − k/2p) / diag R⁻¹, or a half where R⁻¹ is costly or does not exist."""
    data = problem.data
    p = data.n_variables
    if p > subspace.FULL_EIGENPROBLEM or data.n_obs <= p:
        return np.full(p, max(0.5, problem.floor))
    share = 1 - problem.n_factors / (2 * p)
    return (share * newton.partial_variances(data.dense())).clip(problem.floor, 1)


def _has_enough_starts(problem: Problem, found: Search) -> bool:
    all_agree = found.counts == (found.n_starts,)
    if not all_agree:
        # Each optimum met suggests others not yet met, and a best one that is rarely met, a better.
        wanted = CONTESTED_STARTS + STARTS_PER_OPTIMUM * len(found.optima)
        return found.n_starts >= wanted and found.counts[0] >= CONFIRMATIONS
    if problem.data.n_variables <= FEW_VARIABLES:
        if_clear, otherwise = SOME_STARTS, MANY_STARTS
    else:
        if_clear, otherwise = 1, SOME_STARTS
    if found.n_starts >= otherwise:
        return True
    return found.n_starts >= if_clear and is_clear_for(problem, found.optima[0].point)


def _random_starts(problem: Problem, size: int, rng: np.random.Generator) -> Array:
    starts = np.exp(rng.uniform(np.log(LOWEST_START), 0, (size, problem.data.n_variables)))
    return starts.clip(problem.floor)


def _starts_around(problem: Problem, best: Point, size: int, rng: np.random.Generator) -> Array:
    """Starts that are by turns anywhere, and near the best so far with a few ψ near zero.

    Rival optima mostly differ in which uniquenesses lie on the floor.
    """
    p, k = best.loadings.shape
    starts = _random_starts(problem, size, rng)
    lifted = np.maximum(best.uniquenesses, np.median(best.uniquenesses))
    for start in starts[1::2]:
        start[:] = np.where(rng.random(p) < 0.5, best.uniquenesses, lifted)
        number = rng.integers(1, min(k, MOST_TOWARD_FLOOR) + 1)
        start[rng.choice(p, number, replace=False)] *= TOWARD_FLOOR
    return starts.clip(problem.floor, 1)


def stand_in_is_reliable(data: Standardized) -> bool:
    """Whether a p × p stand-in is affordable, and every part of it rests on enough rows."""
    p = data.n_variables
    if p > subspace.FULL_EIGENPROBLEM or data.n_obs <= p or data.counts.min() < ROWS_PER_VARIABLE:
        return False
    return data.fewest_paired_rows >= ROWS_PER_PAIR


def as_complete(data: Standardized) -> Standardized:
    """Complete rows with the moments of `stand_in`. Their "units" are the scale of `data`."""
    p, estimate = data.n_variables, stand_in(data)
    block = Block(np.ones(p, dtype=bool), data.n_obs, estimate.mean, estimate.covariance)
    return standardize((block,), np.empty((0, p)))


# Screening.


def choose_screen(problem: Problem) -> Screen | None:
    """The cheapest screen that can be trusted with this problem, if there is one.

    Another implementation of the density gets none, so that it owes nothing to this one.
    """
    if problem.n_factors == 0 or problem.density is not None:
        return None
    if (screen := _complete_data_screen(problem)) is not None:
        return screen
    n_parameters = problem.data.n_variables * (problem.n_factors + 2)
    is_small = (
        problem.data.stack.values.size <= LOCKSTEP_CELLS and n_parameters <= LOCKSTEP_PARAMETERS
    )
    if is_small and problem.priors is None:
        return partial(_climb_in_lockstep, problem)
    return None


def _complete_data_screen(problem: Problem) -> Screen | None:
    """Maximum likelihood on a stand-in covariance, where its optima are the problem's own."""
    data = problem.data
    if not stand_in_is_reliable(data):
        return None
    complete = replace(problem, objective=ExploratoryLikelihood(as_complete(data)), priors=None)

    def screen(starts: Array) -> list[Point]:
        points = [
            end.point.rescaled(complete.data.scale, complete.data.center)
            for end in newton.minimize(complete, starts)
        ]
        return [at._replace(uniquenesses=at.uniquenesses.clip(problem.floor)) for at in points]

    if problem.priors is None and data.fewest_paired_rows >= MOST_ROWS * data.n_obs:
        return screen
    first = newton.minimize(complete, usual_start(complete)[None])[0]
    return screen if is_clear_for(complete, first.point) else None


def _climb_in_lockstep(problem: Problem, uniquenesses: Array) -> list[Point]:
    """A point near a local maximum of the likelihood from each start, by BFGS on all at once.

    On a small table one likelihood costs little more than the calls to NumPy, so thirty starts take
    hardly longer than one. The coordinates are Λ, μ and t with ψ = floor + t², and need no bounds.
    """
    starts = [starting_point(problem, start) for start in uniquenesses]
    if len(starts) == 1:
        return starts
    floor, layout = max(problem.floor, LOWEST_FLOOR), starts[0]

    def to_points(positions: Array) -> Point:
        points = layout.unravel(positions)
        return points._replace(uniquenesses=floor + points.uniquenesses**2)

    def loss_and_gradient(positions: Array) -> tuple[Array, Array]:
        values, gradient = evaluate_by_normal_equations(problem.data.stack, to_points(positions))
        of_roots = 2 * layout.unravel(positions).uniquenesses * gradient.uniquenesses
        flat = np.hstack([gradient.loadings.reshape(len(values), -1), of_roots, gradient.mean])
        return -values / problem.data.n_obs, -flat / problem.data.n_obs

    # Each start has t = √ψ, not √(ψ − floor): t = 0 is stationary, and would never be left.
    ends = np.array([s._replace(uniquenesses=np.sqrt(s.uniquenesses)).ravel() for s in starts])
    unfinished, position, (loss, gradient) = np.arange(len(ends)), ends, loss_and_gradient(ends)
    inverse_hessian = np.tile(np.eye(ends.shape[1]), (len(ends), 1, 1))
    length = np.ones(len(ends))  # the share of the full step to try next
    for _ in range(MAX_ITERATIONS):
        step = -np.matvec(inverse_hessian, gradient) * length[:, None]
        going = -np.vecdot(step, gradient) > LEAST_GAIN
        if not going.any():
            break
        if not going.all():
            state = unfinished, position, loss, gradient, inverse_hessian, length, step
            unfinished, position, loss, gradient, inverse_hessian, length, step = (
                part[going] for part in state
            )
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True) / LONGEST_STEP, 1)
        new_loss, new_gradient = loss_and_gradient(position + step)
        # The steps that lowered the loss enough are taken, and the others shortened.
        taken = new_loss <= loss + SUFFICIENT_DECREASE * np.vecdot(step, gradient)
        inverse_hessian += _bfgs_correction(inverse_hessian, step, new_gradient - gradient, taken)
        position[taken] += step[taken]
        loss[taken], gradient[taken] = new_loss[taken], new_gradient[taken]
        length, ends[unfinished] = np.where(taken, 1.0, BACKTRACKING * length), position
        progress.tick()
    return [to_points(end) for end in ends]


def _bfgs_correction(inverse_hessian: Array, step: Array, change: Array, taken: Array) -> Array:
    """svᵀ + vsᵀ with v = (ρ + ρ² yᵀHy) s/2 − ρHy, for the step s and the gradient's change y.

    ρ = 1/sᵀy. The correction is zero unless the step was taken and met positive curvature.
    """
    curvature = np.vecdot(step, change)
    rho = 1 / np.where(taken & (curvature > 0), curvature, np.inf)[:, None]
    image = np.matvec(inverse_hessian, change)
    partner = (rho + rho**2 * np.vecdot(change, image)[:, None]) * step / 2 - rho * image
    return np.stack([step, partner], axis=2) @ np.stack([partner, step], axis=1)
