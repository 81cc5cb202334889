"""Where to look for a second solution."""

from itertools import combinations

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Block, standardize
from fa_pymc.exploratory import newton
from fa_pymc.gaussian.objective import exploratory_problem
from fa_pymc.identification.model_point import ModelPoint
from fa_pymc.rotation.orientation import haar
from fa_pymc.spec.scales import linked_factors, unit_of
from fa_pymc.spec.syntax import COVARIANCE, LOADING
from fa_pymc.spec.table import ParameterTable

MOST_FORMS = 12  # whose overlaps are tried as mirrors
MOST_REFLECTIONS = 16
ROTATION_STARTS, ROTATION_STEPS = 64, 20
IN_MIRROR = 1e-6  # loadings of this size or less, across a mirror, lie in it
EXACT_FIT = 1e-9  # a discrepancy below this is worth polishing


def generic_theta(table: ParameterTable, rng: np.random.Generator, reversed_share: float) -> Array:
    """Values of a usual size and in no special relation, for a working table.

    `reversed_share` is the chance that a loading or a covariance is negative.
    """
    op, group, row, _ = table.cells
    size, shape = len(op), (len(table.groups), table.n_variables + table.n_factors)
    is_joining = (op == COVARIANCE) & ~table.cells.is_variance
    n_loadings = np.zeros(shape)
    np.add.at(n_loadings, (group, row), (op == LOADING) & (table.is_free | (table.offset != 0)))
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
            starts.append(_with_signs_of(point, generic_theta(table, rng, 0.5 * (i % 4))))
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
        half = np.tensordot(angles, planes, axes=1) / 2
        rotations = rotations @ np.linalg.solve(identity - half, identity + half)  # Cayley's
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
    is_unused = (np.abs(shared_loadings) < IN_MIRROR).all(axis=0)
    if is_unused.any():
        return np.eye(k)[is_unused]
    _, sizes, vectors = np.linalg.svd(shared_loadings)
    return vectors[np.sum(sizes > IN_MIRROR) :]


def _with_loadings(point: ModelPoint, loadings: Array) -> Array:
    """The θ nearest to the point's with these loadings (groups, p, k)."""
    table, values = point.table, point.table.values(point.theta)
    op, group, row, column = table.cells
    cells = np.flatnonzero((op == LOADING) & (row < table.n_variables))
    values[cells] = loadings[group[cells], row[cells], column[cells] - table.n_variables]
    return table.nearest_theta(values)


def _with_signs_of(point: ModelPoint, theta: Array) -> Array:
    """θ with its signs taken as relative to the point's, so that reversed items stay reversed."""
    return np.where(point.theta < 0, -theta, theta)


def _exact_exploratory_fits(point: ModelPoint, n_starts: int, rng: np.random.Generator) -> Array:
    """The ends of the exploratory solver that reproduce Σ. It tries only admissible ψ."""
    p, k = point.table.free_loadings.shape
    covariance = point.matrices.covariance(np.arange(0))[0]
    block = Block(np.ones(p, dtype=bool), p + 1, np.zeros(p), covariance)
    problem = exploratory_problem(standardize((block,), np.empty((0, p))), k, floor=1e-9)
    upper = newton.partial_variances(covariance)  # no exact solution has a larger ψ
    ends = newton.solve(problem, upper * rng.uniform(0.02, 1, (n_starts, p))) if n_starts else []
    bound = np.linalg.slogdet(covariance)[1] + p
    exact = [end.point.ravel() for end in ends if end.objective - bound < EXACT_FIT]
    return np.reshape(exact, (len(exact), len(point.theta)))
