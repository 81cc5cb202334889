"""The parameters of an item in a group that was not asked it."""

from dataclasses import replace

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing, visible
from fa_pymc.spec.scales import fix_parameter, linked_factors
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import FIXED, ParameterTable


def for_items_asked(table: ParameterTable, is_asked: Array) -> ParameterTable:
    """The table without the parameters that no data bear on, given `is_asked` (groups, p).

    Their cells repeat those of the first group that was asked, which restricts nothing. A residual
    covariance is 0 instead. Where a marker was not asked, the next indicator takes its place.
    """
    if is_asked.all():
        return table
    op, group, row, column = table.cells
    is_observed = np.pad(is_asked, [(0, 0), (0, table.n_factors)], constant_values=True)
    is_unobserved = ~(is_observed[group, row] & is_observed[group, column])
    _check_factors(table, is_unobserved)
    for linked in linked_factors(table):
        anchors, loadings = linked.anchors(table), linked.own_loadings(table)
        others = loadings[~is_unobserved[loadings] & table.is_free[loadings]]
        if len(anchors) and is_unobserved[anchors].all() and len(others):
            table = fix_parameter(table, others[0], 1.0)

    is_known = np.isin(table.index, table.index[~is_unobserved]) | ~table.is_free | table.is_in_sum
    index, offset, coefficient = table.index.copy(), table.offset.copy(), table.coefficient.copy()
    for cell in np.flatnonzero(~is_known):
        same = np.flatnonzero((op == op[cell]) & (row == row[cell]) & (column == column[cell]))
        sources = same[~is_unobserved[same] & ~table.is_dependent[same]]
        if not len(sources) or (op[cell] == COVARIANCE and row[cell] != column[cell]):
            index[cell], offset[cell], coefficient[cell] = FIXED, 0.0, 0.0
        else:
            for part in (index, offset, coefficient):
                part[cell] = part[sources[0]]
    table = replace(table, index=index, offset=offset, coefficient=coefficient)
    return replace(table, restricts_means=True).renumbered()


def _check_factors(table: ParameterTable, is_unobserved: Array) -> None:
    _, group, row, column = table.cells
    is_listed = table.is_measurement & table.is_nonzero & ~table.is_cross_loading
    shown = {*zip(group[is_listed & ~is_unobserved], column[is_listed & ~is_unobserved])}
    for cell in np.flatnonzero(is_listed & is_unobserved):
        if (group[cell], column[cell]) not in shown:
            own = np.unique(row[is_listed & (column == column[cell])])
            raise ValueError(
                f"Group {visible(table.groups[group[cell]])} has no value of "
                f"{listing(table.names[j] for j in own)}, so it has no indicator of "
                f"{visible(table.factors[column[cell] - table.n_variables])}. Drop that factor, or "
                "that group."
            )
