"""Detecting a marker that is weak, or that turns its factor against most of the indicators."""

import numpy as np

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.spec.measurement import MAIN_LOADING
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.table import ParameterTable

STRONG = 0.5  # the standardised loading of an indicator that would make a better marker


def misleading_markers(table: ParameterTable, values: Array) -> list[str]:
    """A sentence on each such factor, from estimates or draws `values` (s, cells).

    The data cannot tell which end of a factor its name stands for, so the sentence is conditional.
    """
    _, group, row, column = table.cells
    names, found = (*table.names, *table.factors), []
    is_loading = table.is_measurement & table.is_nonzero & ~table.is_implicit
    if not (is_marker := is_loading & ~table.is_estimated).any():
        return []
    standardized = standardized_values(table, values)
    unit, size = np.median(standardized, axis=0), np.median(np.abs(standardized), axis=0)
    for marker in np.flatnonzero(is_marker & (table.offset > 0)):
        own = is_loading & (group == group[marker]) & (column == column[marker])
        opposed, n_along = own & (unit <= -MAIN_LOADING), np.sum(own & (unit >= MAIN_LOADING))
        if np.sum(own & is_marker) > 1:
            continue
        best = np.argmax(size * own)
        factor, item = (display.visible(names[j[marker]]) for j in (column, row))
        if opposed.sum() > max(n_along, 1):
            others = [names[j] for j in row[opposed]]
            found.append(
                f"{factor} rises with its marker {item}, and falls with "
                f"{display.listing(others, 6)}. If {item} is reverse-keyed, {factor} measures the "
                "opposite of its name, which reverses the signs of its paths, correlations and "
                f"mean differences. In that case, list {display.visible(others[0])} first."
            )
        elif size[marker] < MAIN_LOADING and size[best] >= STRONG:
            found.append(
                f"{factor} takes its unit from {item}, whose standardised loading is under "
                f"{MAIN_LOADING}. Its unstandardised loadings, paths and covariances can then be "
                "far from significant where the standardised ones are clear. List "
                f"{display.visible(names[row[best]])} first."
            )
    return list(dict.fromkeys(found))
