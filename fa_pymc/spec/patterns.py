"""The table of uncorrelated factors of variance 1, with all loadings free or some fixed at zero."""

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING
from fa_pymc.spec.table import FIXED, Cells, ParameterTable


def pattern_table(
    pattern: Array, names: Names, factors: Names, cross_loadings: bool = False
) -> ParameterTable:
    """θ is Λ's free entries row by row, then ψ, then μ. `pattern` (p, k) is True where free."""
    p, k = pattern.shape
    rows, columns = np.nonzero(pattern | cross_loadings)
    variables = np.concatenate([np.arange(p), np.arange(p), p + np.arange(k)])
    n_parameters = len(rows) + 2 * p
    cells = Cells(
        op=np.repeat([LOADING, COVARIANCE, INTERCEPT, COVARIANCE], [len(rows), p, p, k]),
        group=np.zeros(n_parameters + k, dtype=int),
        row=np.concatenate([rows, variables]),
        column=np.concatenate([p + columns, variables]),
    )
    return ParameterTable(
        names=names,
        factors=factors,
        groups=(None,),
        cells=cells,
        index=np.concatenate([np.arange(n_parameters), np.full(k, FIXED)]),
        offset=np.repeat([0.0, 1.0], [n_parameters, k]),
        coefficient=np.repeat([1.0, 0.0], [n_parameters, k]),
        is_cross_loading=np.pad(~pattern[rows, columns], (0, 2 * p + k)),
    )
