"""Whether the data give each item's latent response an origin and a unit, in each group."""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing
from fa_pymc.families.ordinal.least_squares import LeastSquares
from fa_pymc.inference.modification import REDUNDANT
from fa_pymc.inference.sampling_error import FLAT_EXPECTED
from fa_pymc.optimize.blocks import as_dense, diagonalize, owners_of, sum_of_blocks
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.scales import fix_parameter
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, SCALE, THRESHOLD
from fa_pymc.spec.table import ParameterTable


def without_unknown(
    table: ParameterTable, objective: LeastSquares, is_theta: bool
) -> ParameterTable:
    """The table without the parameters that a group's empty categories leave unidentified.

    Such a threshold is left out, unless it equals one that is known. If its item's origin or unit
    is then unidentified in a group, it is fixed as in a first group.
    """
    (op, group, row, number), samples = table.cells, objective.samples
    is_known = np.array([sample.by_threshold(sample.weights) > 0 for sample in samples])
    is_unknown = op == THRESHOLD
    is_unknown[is_unknown] = ~is_known[group[is_unknown], row[is_unknown], number[is_unknown]]
    if not is_unknown.any():
        return table
    items = np.unique(row[is_unknown])
    table = table.take(
        ~is_unknown | ~table.is_free | np.isin(table.index, table.index[~is_unknown])
    )
    op, _, row, column = table.cells
    for kind in (COVARIANCE, SCALE, INTERCEPT) if is_theta else (SCALE, COVARIANCE, INTERCEPT):
        for cell in np.flatnonzero((op == kind) & np.isin(row, items) & (row == column)):
            if table.is_free[cell] and cell in _unidentified_cells(
                objective, table, row == row[cell]
            ):
                table = fix_parameter(table, int(cell), float(kind != INTERCEPT))
    return table


def check_origins_and_units(problem: Problem[LeastSquares], is_theta: bool) -> None:
    """Refuse a model that frees a mean or a scale factor which its statistics do not identify."""
    objective, table, op = problem.objective, problem.table, problem.table.cells.op
    if not table.restricts_means:
        return
    cells = _unidentified_cells(objective, table, (op == INTERCEPT) | (op == THRESHOLD))
    is_cut = np.isin(table.cells.row[cells], table.cells.row[op == THRESHOLD])
    if is_cut.any() and len(cells := cells[op[cells] == INTERCEPT]):
        raise ValueError(
            f"The model does not identify {listing(map(table.describe, cells), most=6)}. The "
            "latent means of ordinal items need thresholds that are fixed or equal. For groups, "
            "put both 'thresholds' and 'intercepts' in equal. For occasions, share labels, as in "
            "x1 | a*t1."
        )
    if is_theta or not (table.is_free & (op == SCALE)).any():
        return  # under theta, only a loading leaves a scale unidentified, which `identify` shows
    cells = _unidentified_cells(objective, table, table.is_free)
    if len(cells := cells[op[cells] == SCALE]):
        if unasked := [
            j for j in table.cells.row[cells] if not objective.samples[0].is_used[j].any()
        ]:
            names = listing(dict.fromkeys(table.names[j] for j in unasked))
            raise ValueError(
                f"The first group was not asked {names}, so its scale is not identified in the "
                "other groups. If it is a factor's marker, list first an item that every group was "
                "asked. Otherwise put first a group that was asked it."
            )
        raise ValueError(
            f"The model does not identify {listing(map(table.describe, cells), most=6)}. A free "
            "scale factor needs its item's loading or thresholds to be fixed at a value other than "
            "0, or to equal those of an item whose scale is identified."
        )
    if len(cells := _negative_scales(objective, table)):
        raise ValueError(
            f"{listing(map(table.describe, cells))} would have to be negative: the item's "
            "thresholds lie on the other side of 0 from those that the model gives them. Free "
            "those thresholds, or check the item's coding."
        )


def _unidentified_cells(
    objective: LeastSquares, table: ParameterTable, moving: Array, by_thresholds: bool = True
) -> Array:
    """Those of the `moving` cells that can change together without changing any statistic.

    The thresholds count among the statistics only if `by_thresholds`.
    """
    cells = np.flatnonzero(moving & table.is_free)
    parameters, places = np.unique(table.index[cells], return_inverse=True)
    generic = np.random.default_rng(0).uniform(0.5, 1, table.n_parameters)
    blocks, jacobians = [], []
    for one in objective.implied(table, generic):
        is_counted = (one.sample.weights > 0) | one.sample.is_unit
        one.sample.layout.split(is_counted)[2][:] = by_thresholds
        jacobian = one.free_jacobian[is_counted]
        blocks.append(as_dense(jacobian.T @ jacobian))
        jacobians.append(one.in_theta[:, parameters])
    axes = diagonalize(sum_of_blocks(blocks, jacobians), owners_of(table)[parameters])
    flat = axes.take(axes.values < FLAT_EXPECTED).vectors
    return cells[(flat**2).sum(axis=1)[places] > REDUNDANT]


def _negative_scales(objective: LeastSquares, table: ParameterTable) -> Array:
    """The cells of the scale factors that only thresholds determine, and those as negative.

    Such a threshold is fixed at, or equal to, one on the other side of zero from the sample's.
    That shows only where no latent response can have a mean.
    """
    op, group, row, _ = table.cells
    is_latent = (row >= table.n_variables) | np.isin(row, row[op == THRESHOLD])
    if (table.is_nonzero & (op == INTERCEPT) & is_latent).any():
        return np.arange(0)
    cells = _unidentified_cells(objective, table, table.is_free, by_thresholds=False)
    cells, own = cells[op[cells] == SCALE], table.take(op == THRESHOLD)
    observed = np.array([one.by_threshold(one.observed) for one in objective.samples])[
        own.cells[1:]
    ]
    item = group * table.n_variables + row
    is_equal = (own.index[:, None] == own.index) & ~np.isin(item[op == THRESHOLD], item[cells])
    wanted = np.where(own.is_free, is_equal @ observed, own.offset)
    agreement = np.bincount(item[op == THRESHOLD], observed * wanted, item.max() + 1)
    return cells[agreement[item[cells]] < 0]
