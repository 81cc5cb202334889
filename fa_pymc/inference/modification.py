"""Score tests for freeing cells of a table: modification indices."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.inference.sampling_error import FLAT_EXPECTED
from fa_pymc.inference.score_sums import ScoreSums, covariance_of, in_parameters, of_new_cells
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.spec.scales import has_own_intercept
from fa_pymc.spec.syntax import COVARIANCE, DEGREES_OF_FREEDOM, INTERCEPT, LOADING
from fa_pymc.spec.table import Cells, ParameterTable

CANDIDATES_AT_ONCE = 200  # only the diagonal of their information is needed, so few go together
REDUNDANT = 1e-8  # the share of its information that a cell must add to the parameters'


def candidates(table: ParameterTable, equalities: bool, columns_predict: bool = False) -> Cells:
    """The cells without a parameter, listed or not; with `equalities`, those that share one too.

    As in lavaan, there are paths both ways between all the variables of the regressions; from
    columns that now predict nothing, only if `columns_predict`. Unlike lavaan's, none leads to a
    covariate, since the likelihood is conditional on those.
    """
    p, size = table.n_variables, table.n_variables + table.n_factors
    columns = [i for i in range(p) if i not in table.structural_columns]
    given = table.factors_of(table.covariates).tolist()
    modelled = [i for i in range(p, size) if i not in given]
    structural = [i for i in modelled if i >= p + table.n_latent]
    paths = [(i, factor) for factor in range(p, size) for i in columns]
    paths += [(i, factor) for factor in range(p, p + table.n_latent) for i in structural]
    if table.regressions:
        paths += [(i, factor) for factor in range(p, size) for i in modelled if i != factor]
        paths += [
            (i, j)
            for i, j in permutations(sorted(_in_regressions(table)), 2)
            if (j >= p or columns_predict) and i not in given
        ]
    places = [(LOADING, i, j) for i, j in dict.fromkeys(paths)]
    places += [(COVARIANCE, i, j) for i, j in combinations(columns, 2)]
    places += [(COVARIANCE, i, j) for i, j in combinations(modelled, 2)]
    places += [(COVARIANCE, i, j) for i in structural for j in columns]
    is_open = ~table.is_free | (equalities & table.is_tied)
    is_open &= ~table.is_implicit & ~table.is_given & (table.cells.op != DEGREES_OF_FREEDOM)
    if not table.restricts_means:
        is_open &= table.cells.op != INTERCEPT
    listed = set(zip(*(part.tolist() for part in table.cells)))
    unlisted = [
        (kind, group, i, j)
        for group in range(len(table.groups))
        for kind, i, j in places
        if (kind, group, i, j) not in listed
        and not (kind == COVARIANCE and (kind, group, j, i) in listed)
    ]
    found = table.cells.take(is_open)
    return found.join(Cells(*map(np.array, zip(*unlisted)))) if unlisted else found


def _in_regressions(table: ParameterTable) -> set[int]:
    return {variable for path in table.regressions for variable in path}


def naming(table: ParameterTable, cells: Cells) -> ParameterTable:
    """The table that writes these new cells as a text would: as regressions, or as loadings."""
    p, first_column = table.n_variables, table.n_variables + table.n_latent
    measured, related = table.cells.take(table.is_measurement), _in_regressions(table)
    paths = {
        (i, j)
        for i, j in zip(cells.row[cells.op == LOADING], cells.column[cells.op == LOADING])
        if p <= i < first_column or not p <= j < first_column or {i, j} <= related
    }
    return replace(
        table, regressions=table.regressions | paths - {*zip(measured.row, measured.column)}
    )


def single_score_tests(
    table: ParameterTable,
    theta: Array,
    derivatives: Callable[[int, CellDerivatives], tuple[Array, Array]],
    cells: Cells,
    zeros: Array,
    score_covariance: Callable[[int, CellDerivatives], ScoreSums] | None = None,
) -> tuple[Array, Array]:
    """Each cell's statistic g²/v and its expected change g/v; NaN if it adds no information.

    g is its score, and v its expected information less what the parameters account for.
    `derivatives` gives a group's score and expected information over some cells, and after them
    over any parameters of the family's own. Given the `score_covariance` over those too, the
    statistic has the variance of that same part of g in place of v: see `joint_score_tests`.
    `zeros` (p,) has where each column's own zero lies on the standardised scale.
    """
    from scipy.sparse import block_diag, csr_array

    matrices, parts = table.matrices(theta), []

    def moves_of(group: int, chosen: Cells) -> CellDerivatives:
        return CellDerivatives.at(matrices.take(group), table.correlated, chosen)

    # The information and B over the parameters come first, since a cluster may span the groups.
    jacobians, by_group = [], list[list[ScoreSums]]()
    for group, (free, jacobian) in enumerate(table.free_cells):
        moves = moves_of(group, free)
        information = derivatives(group, moves)[1]
        jacobians.append(
            block_diag([csr_array(jacobian), np.eye(len(information) - len(free.op))], "csr")
        )
        by_group.append(
            [information, *([score_covariance(group, moves)] if score_covariance else [])]
        )
    totals = [in_parameters(zip(own, jacobians)) for own in zip(*by_group)]

    for group, (free, _) in enumerate(table.free_cells):
        here = np.flatnonzero(cells.group == group)
        for some in batches(len(here), 1, CANDIDATES_AT_ONCE):
            joined = free.join(cells.take(here[some]))
            moves, new = moves_of(group, joined), slice(len(free.op), len(joined.op))
            moves.m[new] = _mean_shifts(table, joined.take(new), moves.m[new], moves.mean - zeros)
            score, information = derivatives(group, moves)
            both = [information, *([score_covariance(group, moves)] if score_covariance else [])]
            is_new = np.zeros(len(score), dtype=bool)
            is_new[new] = True
            found = [
                of_new_cells(one, is_new, jacobians[group], of_all)
                for one, of_all in zip(both, totals)
            ]
            parts.append((here[some], score[new], *(np.stack(own, axis=1) for own in zip(*found))))

    positions, scores, own, shared = map(np.concatenate, zip(*parts))
    root = _inverse_root(covariance_of(totals[0]))
    explained = shared[:, 0] @ root
    left = own[:, 0] - np.sum(explained**2, axis=1)
    variance = left = np.where(left > REDUNDANT * own[:, 0], left, np.nan)
    if score_covariance:
        slopes = explained @ root.T
        variance = own[:, 1] + np.vecdot(
            slopes @ covariance_of(totals[1]) - 2 * shared[:, 1], slopes
        )
        variance = np.where(np.isfinite(left) & (variance > 0), variance, np.nan)
    order = np.argsort(positions)
    return (scores**2 / variance)[order], (scores / left)[order]


def _mean_shifts(table: ParameterTable, cells: Cells, shifts: Array, means: Array) -> Array:
    """How far each new cell moves its outcome's mean, given the columns' uncentred `means` (p,).

    A path from a column acts from that column's own zero, unless a free intercept takes up the
    difference.
    """
    of_predictors = np.concatenate(
        [means, np.zeros(table.n_latent), means[list(table.structural_columns)]]
    )
    is_path, latent = cells.op == LOADING, table.n_variables + np.arange(table.n_latent)
    is_from_column = is_path & ~np.isin(cells.column, latent)
    shifts = np.where(is_from_column, of_predictors[cells.column], shifts)
    return np.where(is_path & has_own_intercept(table)[cells.group, cells.row], 0, shifts)


def joint_score_tests(
    table: ParameterTable, by_group: list[tuple[Array, Array, ScoreSums]], hypotheses: list[Array]
) -> list[tuple[float, float, int]]:
    """The normal-theory statistic, the robust one and their df, for each set of new parameters.

    A hypothesis (cells, m) says how m new parameters move the cells. `by_group` has, over each
    group's cells and then any parameters of the family's own, the score g, the expected information
    A and the score's covariance B. With E the part of those moves that θ cannot make, the
    statistics are gᵀE(EᵀAE)⁻Eᵀg and gᵀE(EᵀBE)⁻Eᵀg, the generalised score test (Boos, 1992).
    """
    from scipy.sparse import block_diag, csr_array

    scores, informations, covariances = zip(*by_group)
    n_cells, n_own = len(table.index), len(scores[0]) - np.sum(table.cells.group == 0)
    order = np.concatenate(
        [
            np.append(np.flatnonzero(table.cells.group == group), n_cells + np.arange(n_own))
            for group in range(len(table.groups))
        ]
    )
    score = np.concatenate(scores)
    information = block_diag([*map(csr_array, informations)], "csr")
    of_cells = csr_array(table.jacobian(np.arange(n_cells)))
    jacobian = block_diag([of_cells, csr_array(np.eye(n_own))], "csr")[order]
    root = _inverse_root((jacobian.T @ information @ jacobian).toarray())

    tests, starts = [], np.cumsum([len(own) for own in scores[:-1]], dtype=int)
    for hypothesis in hypotheses:
        moves = np.pad(hypothesis, [(0, n_own), (0, 0)])[order]
        moves = moves / np.sqrt(np.sum(moves * (information @ moves), axis=0))
        left = moves - jacobian @ (root @ (root.T @ (jacobian.T @ (information @ moves))))
        shares, vectors = np.linalg.eigh(left.T @ (information @ left))
        is_new = shares > REDUNDANT
        left = left @ vectors[:, is_new] / np.sqrt(shares[is_new])  # so that EᵀAE = I
        gain = score @ left
        covariance = covariance_of(in_parameters(zip(covariances, np.split(left, starts))))
        robust = gain @ np.linalg.pinv(covariance) @ gain
        tests.append((float(gain @ gain), float(robust), int(is_new.sum())))
    return tests


def _inverse_root(information: Array) -> Array:
    """R (q, ·) such that RRᵀ inverts the information, in the directions that have any."""
    units = np.maximum(information.diagonal(), np.finfo(float).tiny) ** -0.5
    values, vectors = np.linalg.eigh(information * np.outer(units, units))
    is_known = values > FLAT_EXPECTED
    return units[:, None] * vectors[:, is_known] / np.sqrt(values[is_known])
