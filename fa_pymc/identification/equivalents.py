"""Is a solution the only one with its observable moments?

Without a proof, that is a search: for the parameters that have given moments, from many starts.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Block, standardize
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.data.tolerances import NEGLIGIBLE_LOADING, SAME_ESTIMATE
from fa_pymc.exploratory import newton
from fa_pymc.gaussian.objective import exploratory_problem
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.identification.moment_point import MomentPoint
from fa_pymc.identification.proofs import prove_unique
from fa_pymc.rotation.gradient_projection import cayley
from fa_pymc.rotation.orientation import haar
from fa_pymc.spec.scales import linked_factors, unit_of
from fa_pymc.spec.syntax import COVARIANCE, LOADING
from fa_pymc.spec.table import ParameterTable

MOST_IMAGES = 64  # all the solutions of seven unlinked forms
JACOBIAN_VALUES, BATCH_VALUES = 2e7, 2_000_000  # the most in one Jacobian, and in several at a time

# Lengths of the vector of differences in the standardised moments.
SOLVED = 1e-12  # where iteration stops
SAME_MOMENTS = 1e-7  # what counts as none; a fit is not more exact than this on a ridge

MAX_STEPS = 80
FIRST_DAMPING, LEAST_DAMPING, HOPELESS_DAMPING = 0.3, 1e-3, 1e7  # times the misfit
RIDGE_DAMPING = 1e-13  # keeps a step finite where the Jacobian has a null space
STALLED = 1e-4  # a step that lowers the misfit by a smaller share has met a local minimum
SETTLED = 0.02  # the same, where the moments are only to be approached
RUNAWAY = 50  # standardised parameters this large are on their way to infinity

FLAT = 1e-5  # a singular value of the Jacobian below this may belong to a ridge
RIDGE_STEPS = (0.05, -0.05, 0.01, -0.01)  # the short ones are for a ridge that soon ends

MOST_FORMS = 12  # whose overlaps are tried as mirrors
MOST_REFLECTIONS = 16
ROTATION_STARTS, ROTATION_STEPS = 64, 20
EXACT_FIT = 1e-9  # a discrepancy below this is worth polishing


class Status(StrEnum):
    """How many solutions have the same observable moments. Signs and rotations do not count."""

    GLOBAL = "global"  # one, by a proof
    LOCAL = "local"  # none nearby, and a search found no other
    AMBIGUOUS = "ambiguous"  # several, each isolated
    UNIDENTIFIED = "unidentified"  # a continuum
    UNDECIDED = "undecided"  # it depends on a part of a user's model that cannot be judged


class Effort(NamedTuple):
    """Budgets in multiplications. One step from one start takes moments × parameters²."""

    for_rank: float
    for_search: float
    most_starts: int


QUICK = Effort(for_rank=2e9, for_search=3e7, most_starts=40)  # for every fit that is shown
THOROUGH = Effort(for_rank=1e11, for_search=6e8, most_starts=160)


@dataclass(frozen=True, eq=False)
class Equivalents[Point: MomentPoint]:
    """A verdict, with its grounds.

    Attributes
    ----------
    others : tuple of MomentPoint
        The other solutions found; of a continuum, a sample.
    n_starts : int
        The search's starts: 0 if no search was needed, or the model is too large for one.
    ends : tuple of array
        Each θ with the same moments at which the search ended, copies of the point included.
    """

    status: Status
    others: tuple[Point, ...] = ()
    proof: str | None = None
    n_starts: int = 0
    ends: tuple[Array, ...] = ()


def find_equivalents(
    point: ModelPoint, effort: Effort = THOROUGH, leads: Sequence[Array] = ()
) -> Equivalents[ModelPoint]:
    """Try a proof, then look for a ridge through the point, then for solutions elsewhere.

    `leads` are values of θ that are already suspected of being solutions.
    """
    if proof := prove_unique(point):
        return Equivalents(Status.GLOBAL, proof=proof)
    with one_blas_thread():
        leads = [*leads, *rotations_keeping_zeros(point, np.random.default_rng(0))]

        def starts(n_starts: int, rng: np.random.Generator) -> Array:
            return np.vstack([*leads, reflections(point), random_starts(point, n_starts, rng)])

        if can_take_rank(point, effort):
            found = search_equivalents(point, effort, starts)
        else:
            found = Equivalents(Status.LOCAL, _distinct(point, _already_exact(point, leads)))
        if found.status == Status.UNIDENTIFIED:
            return found
        others = _with_mirror_images(point, found.others)
    return replace(found, status=Status.AMBIGUOUS if others else Status.LOCAL, others=others)


def search_equivalents[Point: MomentPoint](
    point: Point, effort: Effort, draw_starts: Callable[[int, np.random.Generator], Array]
) -> Equivalents[Point]:
    """Look for a ridge through the point of any model, and then for solutions elsewhere."""
    if (neighbour := ridge_neighbour(point, flat_directions(point))) is not None:
        return Equivalents(Status.UNIDENTIFIED, _distinct(point, [neighbour]))
    n_starts = min(int(effort.for_search / point.step_cost), effort.most_starts)
    starts = draw_starts(n_starts, np.random.default_rng(0))
    chunks = batches(len(starts), point.n_moments * max(len(point.theta), 1), BATCH_VALUES)
    ends = [end for some in chunks if len(some) for end in match_moments(point, starts[some])]
    others = _distinct(point, ends)
    # The point is isolated, but a ridge may lie elsewhere.
    if any(ridge_neighbour(other, flat_directions(other)) is not None for other in others):
        return Equivalents(Status.UNIDENTIFIED, others, n_starts=n_starts)
    status = Status.AMBIGUOUS if others else Status.LOCAL
    return Equivalents(status, others, n_starts=n_starts, ends=tuple(ends))


def can_take_rank(point: MomentPoint, effort: Effort) -> bool:
    n_values = point.n_moments * len(point.theta)
    return point.step_cost <= effort.for_rank and n_values <= JACOBIAN_VALUES


def _already_exact(point: MomentPoint, starts: Iterable[Array]) -> list[Array]:
    """Those that need no polishing, and so no Jacobian."""
    target = point.moments(point.theta)
    return [one for one in starts if np.abs(point.moments(one) - target).max() < SAME_MOMENTS]


def _with_mirror_images(
    point: ModelPoint, others: tuple[ModelPoint, ...]
) -> tuple[ModelPoint, ...]:
    """With every reflection of each solution, and of those in turn: m forms have 2^(m − 1)."""
    known = [point, *others]
    for solution in known:  # which grows meanwhile
        for image in _already_exact(solution, reflections(solution)):
            if len(known) >= MOST_IMAGES:
                return tuple(known[1:])
            if all(other.distance(image) > SAME_ESTIMATE for other in known):
                known.append(point.at(point.aligned(image)))
    return tuple(known[1:])


def _distinct[Point: MomentPoint](point: Point, ends: list[Array]) -> tuple[Point, ...]:
    """Each end that differs from the point and from the ends before it."""
    known = [point]
    for end in ends:
        if all(other.distance(end) > SAME_ESTIMATE for other in known):
            known.append(point.at(point.aligned(end)))
    return tuple(known[1:])


def match_moments(point: MomentPoint, starts: Array, held: Array | None = None) -> list[Array]:
    """The admissible θ with the moments of `point` that `starts` (s, q) lead to.

    No step has a component along the unit vector `held`.
    """
    ends, misfit = _levenberg_marquardt(point, starts, point.moments(point.theta), held)
    return [end for end in ends[misfit < SAME_MOMENTS] if point.is_admissible(end)]


def nearest_to_moments(point: MomentPoint, target: Array) -> Array:
    """An admissible θ near the point's, whose moments are about as near `target` as any are.

    The steps are damped, so that θ does not drift along a ridge.
    """
    return _levenberg_marquardt(point, point.theta[None], target, only_approach=True)[0][0]


def _levenberg_marquardt(
    point: MomentPoint,
    starts: Array,
    target: Array,
    held: Array | None = None,
    only_approach: bool = False,
) -> tuple[Array, Array]:
    """The ends (s, q) from all the `starts` at once, and their moments' distances from `target`.

    To `only_approach` the target, every step is admissible, and they end sooner.
    """
    solved, stalled = (SAME_MOMENTS, SETTLED) if only_approach else (SOLVED, STALLED)
    theta = starts.copy()
    residuals = point.moments(theta) - target
    misfit, damping = np.linalg.norm(residuals, axis=1), np.full(len(theta), FIRST_DAMPING)
    going = np.flatnonzero(misfit > solved)
    for _ in range(MAX_STEPS):
        if not len(going):
            break
        progress.tick()
        penalty = damping[going] * misfit[going] + RIDGE_DAMPING
        trial = theta[going] - _damped_steps(point, theta[going], residuals[going], penalty, held)
        trial_residuals = point.moments(trial) - target
        gain = 1 - np.linalg.norm(trial_residuals, axis=1) / misfit[going]
        is_better = gain > 0
        if only_approach:
            is_better[is_better] = [*map(point.is_admissible, trial[is_better])]
        better = going[is_better]
        theta[better], residuals[better] = trial[is_better], trial_residuals[is_better]
        misfit[going] = np.linalg.norm(residuals[going], axis=1)
        damping[going] *= np.where(is_better, 1 / 4, 8)
        damping = np.maximum(damping, LEAST_DAMPING)

        is_over = (misfit[going] < solved) | (is_better & (gain < stalled))
        is_over |= damping[going] > HOPELESS_DAMPING
        is_over |= np.abs(theta[going]).max(axis=1) > RUNAWAY
        going = going[~is_over]
    return theta, misfit


def _damped_steps(
    point: MomentPoint, theta: Array, residuals: Array, penalty: Array, held: Array | None
) -> Array:
    """(JᵀJ + penalty I)⁻¹ Jᵀr for each θ."""
    jacobian = point.jacobian(theta)
    if held is not None:
        jacobian = jacobian - (jacobian @ held)[..., None] * held
    gram = jacobian.mT @ jacobian
    sizes = np.maximum(np.linalg.diagonal(gram).max(axis=1), 1)
    gram += np.maximum(penalty, RIDGE_DAMPING * sizes)[:, None, None] * np.eye(theta.shape[1])
    steps = np.linalg.solve(gram, jacobian.mT @ residuals[..., None])[..., 0]
    return steps if held is None else steps - np.outer(steps @ held, held)


def flat_directions(point: MomentPoint, tolerance: float = FLAT) -> Array:
    """An orthonormal basis (q, d) of the Jacobian's null space, without the rotations."""
    rows = np.vstack([point.jacobian(point.theta[None])[0], point.rotations.T])
    _, sizes, vectors = np.linalg.svd(np.linalg.qr(rows, mode="r"))
    return vectors[np.sum(sizes > tolerance) :].T


def ridge_neighbour(point: MomentPoint, flat: Array) -> Array | None:
    """A nearby θ with the same moments, if the `flat` directions (q, d) lead to any.

    A null direction alone shows no ridge. Where two solutions merge into one, or a ridge leads
    only to negative variances, the point is isolated all the same.
    """
    for direction in flat.T:
        starts = point.theta + np.outer(RIDGE_STEPS, direction)
        for end in match_moments(point, starts, held=direction):
            if point.distance(end) > abs(RIDGE_STEPS[-1] * direction).max() / 2:
                return end
    return None


def follow_ridge(
    point: MomentPoint, direction: Array, step: float, n_steps: int
) -> dict[int, Array]:
    """Values of θ with the same moments, up to `n_steps` to either side of the point.

    They are in order, and each is listed under its signed number of steps.
    """
    path = {0: point.theta}
    for side in (-1, 1):
        last, heading = point.theta, side * direction
        for number in range(1, n_steps + 1):
            heading = heading / np.linalg.norm(heading)
            ends = match_moments(point, (last + step * heading)[None], held=heading)
            if not ends:
                break
            last, heading = ends[0], ends[0] - last
            path[side * number] = last
    return dict(sorted(path.items()))


def generic_theta(table: ParameterTable, rng: np.random.Generator, reversed_share: float) -> Array:
    """Values of a usual size and in no special relation, for a working table.

    `reversed_share` is the chance that a loading or a covariance is negative.
    """
    op, group, row, _ = table.cells
    size, shape = len(op), (len(table.groups), table.n_variables + table.n_factors)
    is_joining = (op == COVARIANCE) & ~table.cells.is_variance
    n_loadings = np.zeros(shape)
    np.add.at(n_loadings, (group, row), (op == LOADING) & table.is_nonzero)
    loadings = rng.uniform(0.35, 0.95, size) / np.sqrt(np.maximum(n_loadings[group, row], 1))
    variances = np.where(n_loadings[group, row] > 0, 0.5, 1) * rng.uniform(0.6, 1.4, size)
    covariances = np.where(row < table.n_variables, 0.3, 1) * rng.uniform(0.15, 0.5, size)
    signs = np.where(rng.random(size) < reversed_share, -1, 1)
    values = np.select(
        [op == LOADING, table.cells.is_variance, is_joining],
        [signs * loadings, variances, signs * covariances],
        default=rng.uniform(-0.5, 0.5, size),
    )
    return table.nearest_theta(values)


def random_starts(point: ModelPoint, n_starts: int, rng: np.random.Generator) -> Array:
    """(s, q): by turns anywhere, a rotation of the point, and the point with some signs changed."""
    if point.is_exploratory and point.paired[0].all():
        return _exact_exploratory_fits(point, n_starts, rng)
    table, starts = point.table, []
    for i in range(n_starts):
        if i % 4 < 2:
            theta = generic_theta(table, rng, 0.5 * (i % 4))
            starts.append(np.where(point.theta < 0, -theta, theta))  # reversed items stay reversed
        elif i % 4 == 2:
            rotation = haar(rng, (len(table.groups),), table.n_factors)
            jitter = 0.1 * rng.standard_normal(len(point.theta))
            starts.append(_with_loadings(point, point.matrices.loadings @ rotation) + jitter)
        else:
            scales = np.ones((len(table.groups), table.n_variables + table.n_factors))
            for linked in linked_factors(table):
                scales[linked.members] = rng.choice([-1, 1]) * rng.lognormal(0, 0.5)
            values = table.values(point.theta) * unit_of(table.cells, scales)
            jitter = 0.3 * rng.standard_normal(len(point.theta))
            starts.append(table.nearest_theta(values) + jitter)
    return np.reshape(starts, (n_starts, len(point.theta)))


def reflections(point: ModelPoint) -> Array:
    """(s, q): the point with one form's loadings reflected about those that it shares.

    If the shared loadings have rank below k, that changes only covariances never observed.
    """
    starts = []
    for group, paired in enumerate(point.paired):
        if paired.all():
            continue
        for shared, part in _separations(paired):
            loadings = point.matrices.loadings[group]
            for normal in _mirror_normals(loadings[shared]):
                reflected = point.matrices.loadings.copy()
                reflected[:, part] -= 2 * (reflected[:, part] @ normal)[..., None] * normal
                starts.append(_with_loadings(point, reflected))
    starts = starts[:MOST_REFLECTIONS]
    return np.reshape(starts, (len(starts), len(point.theta)))


def rotations_keeping_zeros(point: ModelPoint, rng: np.random.Generator) -> Array:
    """(s, q): the point under each rotation that is found to keep a pattern's zeros.

    Gauss–Newton steps on the rotation alone cost little however many variables there are. More
    zeros than twice the rotation's dimensions seldom allow any.
    """
    k, (rows, columns) = point.table.n_factors, np.nonzero(~point.table.free_loadings)
    if not point.is_pattern or point.rotates or not 0 < len(rows) <= k * (k - 1):
        return np.empty((0, len(point.theta)))
    loadings, identity = point.matrices.loadings[0], np.eye(k)
    planes = np.array([np.outer(a, b) - np.outer(b, a) for a, b in combinations(identity, 2)])
    rotations = haar(rng, (ROTATION_STARTS,), k)
    for _ in range(ROTATION_STEPS):
        rotated = loadings[rows] @ rotations
        at_zeros = np.vecdot(rotated, identity[columns])
        slopes = np.einsum("szi,aiz->sza", rotated, planes[:, :, columns])
        angles = -np.matvec(np.linalg.pinv(slopes), at_zeros)
        rotations = rotations @ cayley(np.tensordot(angles, planes, axes=1))
    ends = loadings @ rotations
    ends = ends[np.abs(ends[:, rows, columns]).max(axis=1) < EXACT_FIT]
    _, distinct = np.unique(np.abs(ends).sum(axis=1).round(6), axis=0, return_index=True)
    starts = [_with_loadings(point, end[None]) for end in ends[distinct]]
    return np.reshape(starts, (len(starts), len(point.theta)))


def _separations(paired: Array) -> list[tuple[Array, Array]]:
    """Masks of some shared variables, and of a part that only those link to the rest."""
    from scipy.sparse.csgraph import connected_components

    forms = np.unique(paired, axis=0)
    forms = forms[np.argsort(forms.sum(axis=1), kind="stable")[:MOST_FORMS]]
    overlaps = [np.zeros(len(paired), dtype=bool), *(a & b for a, b in combinations(forms, 2))]
    found = []
    for shared in np.unique(overlaps, axis=0):
        _, labels = connected_components(paired & np.outer(~shared, ~shared), directed=False)
        found += [(shared, labels == label) for label in np.unique(labels[~shared])[1:]]
    return found


def _mirror_normals(shared_loadings: Array) -> Array:
    """Unit vectors at right angles to these rows: the factors' own axes, if any are."""
    k = shared_loadings.shape[1]
    is_unused = (np.abs(shared_loadings) < NEGLIGIBLE_LOADING).all(axis=0)
    if is_unused.any():
        return np.eye(k)[is_unused]
    _, sizes, vectors = np.linalg.svd(shared_loadings)
    return vectors[np.sum(sizes > NEGLIGIBLE_LOADING) :]


def _with_loadings(point: ModelPoint, loadings: Array) -> Array:
    """The θ nearest to the point's with these loadings (groups, p, k)."""
    table, values = point.table, point.table.values(point.theta)
    op, group, row, column = table.cells
    cells = np.flatnonzero((op == LOADING) & (row < table.n_variables))
    values[cells] = loadings[group[cells], row[cells], column[cells] - table.n_variables]
    return table.nearest_theta(values)


def _exact_exploratory_fits(point: ModelPoint, n_starts: int, rng: np.random.Generator) -> Array:
    """The ends of the exploratory solver that reproduce Σ. It tries only admissible ψ."""
    p, k = point.table.free_loadings.shape
    covariance = point.matrices.covariance(np.arange(0))[0]
    block = Block(np.ones(p, dtype=bool), p + 1, np.zeros(p), covariance)
    problem = exploratory_problem(standardize((block,), np.empty((0, p))), k, floor=1e-9)
    upper = newton.partial_variances(covariance)  # no exact solution has a larger ψ
    ends = newton.minimize(problem, upper * rng.uniform(0.02, 1, (n_starts, p))) if n_starts else []
    bound = np.linalg.slogdet(covariance)[1] + p
    exact = [end.point.ravel() for end in ends if end.objective - bound < EXACT_FIT]
    return np.reshape(exact, (len(exact), len(point.theta)))
