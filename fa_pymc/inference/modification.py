"""Score tests for freeing cells of a table: modification indices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from typing import Any

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.clusters import ClusterSums
from fa_pymc.inference.sampling_error import FLAT_EXPECTED
from fa_pymc.inference.score_sums import ScoreSums, cluster_scores, covariance_of, of_new_cells
from fa_pymc.optimize.blocks import (
    SHARED,
    Matrix,
    as_dense,
    diagonalize,
    owners_of,
    rescaled,
    submatrix,
    sum_of_blocks,
    used_columns,
)
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.spec.scales import has_own_intercept
from fa_pymc.spec.syntax import COVARIANCE, DEGREES_OF_FREEDOM, INTERCEPT, LOADING
from fa_pymc.spec.table import Cells, ParameterTable

CANDIDATES_AT_ONCE = 500  # at least; more would waste work on the information between them
REDUNDANT = 1e-8  # the share of its information that a cell must add to the parameters'


def candidates(table: ParameterTable, equalities: bool) -> Cells:
    """The cells without a parameter, listed or not; with `equalities`, those that share one too.

    As in lavaan, there are paths both ways between all the variables of the regressions. Unlike
    lavaan's, none leads to a covariate, since the likelihood is conditional on those.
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
        pairs = permutations(sorted(_in_regressions(table)), 2)
        paths += [(i, j) for i, j in pairs if i not in given]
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
    """The table that writes these new cells as the syntax would: as regressions, or as loadings."""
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
    of_new: Callable[[int, CellDerivatives, Array], tuple[Array, Array, Array]],
    cells: Cells,
    zeros: Array,
    score_covariance: Callable[[int, CellDerivatives], ScoreSums] | None = None,
) -> tuple[Array, Array]:
    """Each cell's statistic g²/v and its expected change g/v; NaN if it adds no information.

    g is its score, and v its expected information less what the parameters account for.
    `derivatives` gives a group's score and expected information over some cells, and after them
    over any parameters of the family's own; `of_new` gives only what some new cells need of them.
    Given the `score_covariance` over the same, the statistic has the variance of that same part of
    g in place of v: see `joint_score_tests`.
    `zeros` (p,) has where each column's own zero lies on the standardised scale.
    """
    from scipy.sparse import block_diag, csr_array

    matrices, is_absorbed = table.matrices(theta), has_own_intercept(table)

    def moves_of(group: int, chosen: Cells) -> CellDerivatives:
        return CellDerivatives.at(matrices.take(group), table.correlated, chosen)

    # The information and B over the parameters come first, since a cluster may span the groups.
    informations, covariances, jacobians = [], list[Any](), []
    for group, (free, jacobian) in enumerate(table.free_cells):
        moves = moves_of(group, free)
        informations.append(derivatives(group, moves)[1])
        covariances += [score_covariance(group, moves)] if score_covariance else []
        of_family = np.eye(len(informations[-1]) - len(free.op))
        jacobians.append(block_diag([csr_array(jacobian), csr_array(of_family)], "csr"))
    # From here on, the parameters are combinations of θ whose information is the identity.
    root = _inverse_root(table, informations, jacobians)
    jacobians = [jacobian @ root for jacobian in jacobians]
    of_clusters = np.empty((0, root.shape[1]))
    if covariances:
        covariance = covariance_of(zip(covariances, jacobians))
        if isinstance(covariances[0], ClusterSums):
            of_clusters = cluster_scores(zip(covariances, jacobians))

    scores, left, variances = np.zeros((3, len(cells.op)))
    with progress.task("Modification indices", "candidates", total=len(cells.op)) as task:
        for group, (free, _) in enumerate(table.free_cells):
            here, (used, jacobian) = (
                np.flatnonzero(cells.group == group),
                used_columns(jacobians[group]),
            )
            if covariances:
                of_used = as_dense(submatrix(covariance, used))
            for batch in batches(len(here), 1, max(CANDIDATES_AT_ONCE, len(free.op))):
                some = here[batch]
                new = cells.take(some)
                moves = moves_of(group, free.join(new))
                is_new = np.arange(len(moves.a)) >= len(free.op)
                shifts = _mean_shifts(table, new, moves.m[is_new], moves.mean - zeros)
                # A free intercept takes up what a path does to its outcome's mean.
                moves.m[is_new] = np.where(
                    (new.op == LOADING) & is_absorbed[group, new.row], 0, shifts
                )
                scores[some], own, shared = of_new(group, moves, is_new)
                explained = shared @ jacobian
                rest = own - np.vecdot(explained, explained)
                left[some] = variances[some] = np.where(rest > REDUNDANT * own, rest, np.nan)
                if score_covariance:
                    is_new = np.pad(is_new, (0, len(jacobian) - len(free.op)))
                    sums = score_covariance(group, moves)
                    own, shared = of_new_cells(sums, is_new, jacobian, of_clusters[:, used])
                    variances[some] = own + np.vecdot(explained @ of_used - 2 * shared, explained)
                task.advance(len(some))
    return scores**2 / np.where(
        np.isfinite(left) & (variances > 0), variances, np.nan
    ), scores / left


def _mean_shifts(table: ParameterTable, cells: Cells, shifts: Array, means: Array) -> Array:
    """How far each new cell moves its outcome's mean, given the columns' uncentred `means` (p,).

    A path from a column acts from that column's own zero.
    """
    of_predictors = np.concatenate(
        [means, np.zeros(table.n_latent), means[list(table.structural_columns)]]
    )
    is_path, latent = cells.op == LOADING, table.n_variables + np.arange(table.n_latent)
    is_from_column = is_path & ~np.isin(cells.column, latent)
    return np.where(is_from_column, of_predictors[cells.column], shifts)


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
    starts = np.cumsum([len(own) for own in scores[:-1]], dtype=int)
    jacobians = [jacobian[own] for own in np.split(np.arange(len(order)), starts)]
    root, tests = _inverse_root(table, informations, jacobians), []
    for hypothesis in hypotheses:
        moves = np.pad(hypothesis, [(0, n_own), (0, 0)])[order]
        moves = moves / np.sqrt(np.sum(moves * (information @ moves), axis=0))
        left = moves - jacobian @ (root @ (root.T @ (jacobian.T @ (information @ moves))))
        shares, vectors = np.linalg.eigh(left.T @ (information @ left))
        is_new = shares > REDUNDANT
        left = left @ vectors[:, is_new] / np.sqrt(shares[is_new])  # so that EᵀAE = I
        gain = score @ left
        covariance = as_dense(covariance_of(zip(covariances, np.split(left, starts))))
        robust = gain @ np.linalg.pinv(covariance) @ gain
        tests.append((float(gain @ gain), float(robust), int(is_new.sum())))
    return tests


def _inverse_root(
    table: ParameterTable, by_group: Sequence[Array], jacobians: Sequence[Matrix]
) -> Matrix:
    """R (q, ·) such that RRᵀ inverts the groups' information, in the directions that have any."""
    information = sum_of_blocks(by_group, jacobians)
    units = np.maximum(information.diagonal(), np.finfo(float).tiny) ** -0.5
    owners = np.pad(owners_of(table), (0, len(units) - table.n_parameters), constant_values=SHARED)
    axes = diagonalize(rescaled(information, units, units), owners)
    return rescaled(axes.inverse_root(FLAT_EXPECTED).vectors, units)
