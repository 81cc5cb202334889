"""Score tests for freeing cells of a table: modification indices."""

from itertools import combinations

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.standardized import Stack
from fa_pymc.gaussian.objective import gaussian_derivatives
from fa_pymc.inference.sampling_error import FLAT_EXPECTED
from fa_pymc.optimize.derivatives import CellDerivatives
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
        here, n_free = np.flatnonzero(cells.group == group), len(free.op)
        for some in batches(len(here), 1, CANDIDATES_AT_ONCE):
            joined = free.join(cells.take(here[some]))
            moves = CellDerivatives.at(matrices.take(group), table.correlated, joined)
            gradient, joint = gaussian_derivatives(stack, moves, expected=True)
            scores[here[some]], own[here[some]] = gradient[n_free:], joint.diagonal()[n_free:]
            shared[here[some]] = joint[n_free:, :n_free] @ jacobian
        information += jacobian.T @ joint[:n_free, :n_free] @ jacobian

    left = own - np.sum((shared @ _inverse_root(information)) ** 2, axis=1)
    left = np.where(left > REDUNDANT * own, left, np.nan)
    return scores**2 / left, scores / left


def joint_score_tests(
    table: ParameterTable, by_group: list[tuple[Array, Array, Array]], hypotheses: list[Array]
) -> list[tuple[float, float, int]]:
    """The normal-theory statistic, the robust one and their df, for each set of new parameters.

    A hypothesis (cells, m) says how m new parameters move the cells. `by_group` has, over each
    group's cells, the score g, the expected information A and the score's covariance B. With E the
    part of those moves that θ cannot make, the statistics are gᵀE(EᵀAE)⁻Eᵀg and gᵀE(EᵀBE)⁻Eᵀg, the
    generalised score test (Boos, 1992).
    """
    from scipy.sparse import block_diag, csr_array

    scores, informations, covariances = zip(*by_group)
    order = np.argsort(table.cells.group, kind="stable")
    score = np.concatenate(scores)
    information = block_diag([*map(csr_array, informations)], "csr")
    covariance = block_diag([*map(csr_array, covariances)], "csr")
    free = np.flatnonzero(table.is_free)
    jacobian = csr_array(
        (table.coefficient[free], (free, table.index[free])), (len(order), table.n_parameters)
    )[order]
    root = _inverse_root((jacobian.T @ information @ jacobian).toarray())

    tests = []
    for hypothesis in hypotheses:
        moves = hypothesis[order]
        moves = moves / np.sqrt(np.sum(moves * (information @ moves), axis=0))
        left = moves - jacobian @ (root @ (root.T @ (jacobian.T @ (information @ moves))))
        shares, vectors = np.linalg.eigh(left.T @ (information @ left))
        is_new = shares > REDUNDANT
        left = left @ vectors[:, is_new] / np.sqrt(shares[is_new])  # so that EᵀAE = I
        gain = score @ left
        robust = gain @ np.linalg.pinv(left.T @ (covariance @ left)) @ gain
        tests.append((float(gain @ gain), float(robust), int(is_new.sum())))
    return tests


def _inverse_root(information: Array) -> Array:
    """R (q, ·) such that RRᵀ inverts the information, in the directions that have any."""
    units = np.maximum(information.diagonal(), np.finfo(float).tiny) ** -0.5
    values, vectors = np.linalg.eigh(information * np.outer(units, units))
    is_known = values > FLAT_EXPECTED
    return units[:, None] * vectors[:, is_known] / np.sqrt(values[is_known])
