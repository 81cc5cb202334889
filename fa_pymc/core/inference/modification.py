"""Score tests for freeing one cell of a table: modification indices."""

from itertools import combinations

import numpy as np

from fa_pymc.core.constrained.derivatives import CellDerivatives, gaussian_derivatives
from fa_pymc.core.inference.sampling_error import FLAT_EXPECTED
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Stack
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import Cells, ParameterTable

CANDIDATES_AT_ONCE = 200  # only the diagonal of their information is needed, so few go together
REDUNDANT = 1e-8  # the share of its information that a cell must add to the parameters'


def candidates(table: ParameterTable, equalities: bool) -> Cells:
    """The cells without a parameter, listed or not; with `equalities`, those that share one too."""
    p, size = table.n_variables, table.n_variables + table.n_factors
    places = [(LOADING, i, factor) for factor in range(p, size) for i in range(p)]
    places += [(COVARIANCE, i, j) for i, j in combinations(range(p), 2)]
    places += [(COVARIANCE, i, j) for i, j in combinations(range(p, size), 2)]
    uses = np.bincount(table.index[table.is_free], minlength=table.n_parameters + 1)
    is_open = ~table.is_free | (equalities & (uses[table.index] > 1))
    if not table.restricts_means:
        is_open &= table.cells.op != INTERCEPT
    listed = set(zip(*(part.tolist() for part in table.cells)))
    unlisted = [
        (kind, group, i, j)
        for group in range(len(table.groups))
        for kind, i, j in places
        if not {(kind, group, i, j), (kind, group, j, i)} & listed
    ]
    found = table.cells.take(is_open)
    return found.join(Cells(*map(np.array, zip(*unlisted)))) if unlisted else found


def score_tests(
    table: ParameterTable, theta: Array, stacks: tuple[Stack, ...], cells: Cells
) -> tuple[Array, Array]:
    """Each cell's statistic g²/v and its expected change g/v; NaN if it adds no information.

    g is its score, and v its expected information less what the parameters account for.
    """
    size, matrices = len(cells.op), table.matrices(theta)
    scores, own, shared = np.zeros(size), np.zeros(size), np.zeros((size, len(theta)))
    information = np.zeros((len(theta), len(theta)))
    for group, (stack, (free, jacobian)) in enumerate(zip(stacks, table.free_cells)):
        here, n_free = np.flatnonzero(cells.group == group), len(jacobian)
        for some in batches(len(here), 1, CANDIDATES_AT_ONCE):
            joined = free.join(cells.take(here[some]))
            moves = CellDerivatives.at(matrices.take(group), table.correlated, joined)
            gradient, joint = gaussian_derivatives(stack, moves, expected=True)
            scores[here[some]], own[here[some]] = gradient[n_free:], joint.diagonal()[n_free:]
            shared[here[some]] = joint[n_free:, :n_free] @ jacobian
        information += jacobian.T @ joint[:n_free, :n_free] @ jacobian

    units = np.maximum(information.diagonal(), np.finfo(float).tiny) ** -0.5
    values, vectors = np.linalg.eigh(information * np.outer(units, units))
    root = vectors[:, values > FLAT_EXPECTED] / np.sqrt(values[values > FLAT_EXPECTED])
    left = own - np.sum((shared * units @ root) ** 2, axis=1)
    left = np.where(left > REDUNDANT * own, left, np.nan)
    return scores**2 / left, scores / left
