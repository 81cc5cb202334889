"""The starts of an exploratory search: where they lie, how they are screened, how many are enough.

Where values are missing, complete data with about the same moments may stand in for them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.saturated import stand_in
from fa_pymc.data.standardized import Block, Standardized, standardize
from fa_pymc.data.tolerances import LOWEST_FLOOR, SUFFICIENT_DECREASE
from fa_pymc.exploratory import newton, subspace
from fa_pymc.exploratory.quasi_newton import starting_point
from fa_pymc.gaussian.likelihood import evaluate_by_normal_equations
from fa_pymc.gaussian.objective import ExploratoryLikelihood
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search, search
from fa_pymc.spec.point import Point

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

ROWS_PER_VARIABLE = 100  # with fewer, the gaps and any prior can make optima of their own
ROWS_PER_PAIR = 10  # a few rows can lie on a line by chance, and make a peak of the likelihood

# A screen takes starting uniquenesses (s, p) near to optima, by something cheaper than the density.
type Screen = Callable[[Array], list[Point]]

# Where the solution is not clear, rival optima hang on sampling noise. The stand-in has the same
# noise only if every pair of variables is observed together in this share of the rows.
MOST_ROWS = 0.7

LOCKSTEP_CELLS = 8000  # in the stack. Beyond, NumPy's arithmetic costs more than its calls.
LOCKSTEP_PARAMETERS = 150  # beyond, so does BFGS's square matrix

LEAST_GAIN = 1e-10  # a climb ends when its next step promises no more than this, per row
MAX_ITERATIONS = 400
LONGEST_STEP = 0.5  # in any one coordinate: half a standard deviation
BACKTRACKING = 0.3  # a step that fails is shortened to this share


def search_uniquenesses(
    problem: Problem,
    solve: Callable[[Array], list[Solution]],
    n_starts: int | None,
    rng: np.random.Generator,
    budget: int,
) -> Search:
    """Run `solve` on batches of starting uniquenesses (s, p): `n_starts`, or up to `budget`."""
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

    return search(problem, next_starts, solve, is_enough, n_starts if problem.n_factors else 1)


def is_clear(point: Point, values: Array) -> bool:
    """No uniqueness near the floor, and a wide gap after the k-th of the eigenvalues `values`."""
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
        data = as_complete(data)  # filling gaps with means would blur the factors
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
    """Alternately anywhere, and near the best so far with a few variables made factors.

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
    """The cheapest screen that can be trusted with this problem, if there is one."""
    if problem.n_factors == 0:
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
            for end in newton.solve(complete, starts)
        ]
        return [at._replace(uniquenesses=at.uniquenesses.clip(problem.floor)) for at in points]

    if problem.priors is None and data.fewest_paired_rows >= MOST_ROWS * data.n_obs:
        return screen
    first = newton.solve(complete, usual_start(complete)[None])[0]
    return screen if is_clear_for(complete, first.point) else None


@dataclass(eq=False)
class _Climbs:
    """The state of s unfinished climbs in d coordinates."""

    starts: Array  # (s,): which of the starts these are
    position: Array  # (s, d)
    loss: Array  # (s,): −ℓ/n
    gradient: Array  # (s, d)
    inverse_hessian: Array  # (s, d, d)
    length: Array  # (s,): the share of the full step to try next

    def select(self, chosen: Array) -> "_Climbs":
        return _Climbs(**{name: values[chosen] for name, values in vars(self).items()})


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
    n_starts, size = ends.shape
    loss, gradient = loss_and_gradient(ends)
    climbs = _Climbs(
        starts=np.arange(n_starts),
        position=ends.copy(),
        loss=loss,
        gradient=gradient,
        inverse_hessian=np.tile(np.eye(size), (n_starts, 1, 1)),
        length=np.ones(n_starts),
    )
    for _ in range(MAX_ITERATIONS):
        step = -np.matvec(climbs.inverse_hessian, climbs.gradient) * climbs.length[:, None]
        going = -np.vecdot(step, climbs.gradient) > LEAST_GAIN
        if not going.any():
            break
        if not going.all():
            climbs, step = climbs.select(going), step[going]
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True) / LONGEST_STEP, 1)
        loss, gradient = loss_and_gradient(climbs.position + step)
        _update(climbs, step, loss, gradient)
        ends[climbs.starts] = climbs.position
        progress.tick()
    return [to_points(end) for end in ends]


def _update(climbs: _Climbs, step: Array, loss: Array, gradient: Array) -> None:
    """Take the steps that lowered the loss enough, and shorten the others."""
    taken = loss <= climbs.loss + SUFFICIENT_DECREASE * np.vecdot(step, climbs.gradient)
    change = gradient - climbs.gradient
    climbs.inverse_hessian += _bfgs_correction(climbs.inverse_hessian, step, change, taken)
    climbs.position[taken] += step[taken]
    climbs.loss[taken] = loss[taken]
    climbs.gradient[taken] = gradient[taken]
    climbs.length = np.where(taken, 1.0, BACKTRACKING * climbs.length)


def _bfgs_correction(inverse_hessian: Array, step: Array, change: Array, taken: Array) -> Array:
    """svᵀ + vsᵀ with v = (ρ + ρ² yᵀHy) s/2 − ρHy, for the step s and the gradient's change y.

    ρ = 1/sᵀy. The correction is zero unless the step was taken and met positive curvature.
    """
    curvature = np.vecdot(step, change)
    rho = 1 / np.where(taken & (curvature > 0), curvature, np.inf)[:, None]
    image = np.matvec(inverse_hessian, change)
    partner = (rho + rho**2 * np.vecdot(change, image)[:, None]) * step / 2 - rho * image
    return np.stack([step, partner], axis=2) @ np.stack([partner, step], axis=1)
