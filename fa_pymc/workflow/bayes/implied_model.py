"""The constraints that a user's draws obey, as a `FactorModel`.

An entry that is the same in every draw is fixed, and entries that agree in every draw are equal.
"""

from collections import Counter

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array, Names
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import COVARIANCE, LOADING
from fa_pymc.spec.table import ParameterTable

CONSTANT = 1e-6  # relative: rounding, even to single precision, moves a fixed entry by less


def implied_model(
    names: Names, factors: Names, loadings: Array, uniquenesses: Array, covariance: Array
) -> FactorModel:
    """For draws of Λ (s, p, k) that have zeros, of ψ (s, p), and of Φ (s, k, k)."""
    pattern = loadings.any(axis=0)
    terms = [
        (factor, LOADING, names[j], loadings[:, j, m])
        for m, factor in enumerate(factors)
        for j in np.flatnonzero(pattern[:, m])
    ]
    terms += [(name, COVARIANCE, name, draws) for name, draws in zip(names, uniquenesses.T)]
    has_only_zeros = set(_modifiers([draws for *_, draws in terms])) == {"NA*"}
    if has_only_zeros and (covariance == np.eye(len(factors))).all():
        return FactorModel(pd.DataFrame(pattern, list(names), list(factors)), ordinal=False)

    pairs = zip(*np.triu_indices(len(factors)))
    terms += [(factors[a], COVARIANCE, factors[b], covariance[:, a, b]) for a, b in pairs]
    lines = [
        f"`{lhs}` {op} {modifier}`{rhs}`"
        for (lhs, op, rhs, _), modifier in zip(terms, _modifiers([draws for *_, draws in terms]))
    ]
    return FactorModel("\n".join(lines), unit_variance=True, ordinal=False)


def cell_values(
    table: ParameterTable, loadings: Array, uniquenesses: Array, covariance: Array, mean: Array
) -> Array:
    """The draws (s, cells) of the table of an `implied_model`."""
    (op, _, row, column), p = table.cells, table.n_variables
    values = np.zeros((len(loadings), len(op)))  # the factors' means stay zero
    for cell in range(len(op)):
        i, j = row[cell], column[cell]
        if op[cell] == LOADING:
            values[:, cell] = loadings[:, i, j - p]
        elif op[cell] == COVARIANCE:
            values[:, cell] = uniquenesses[:, i] if i < p else covariance[:, i - p, j - p]
        elif i < p:
            values[:, cell] = mean[:, i]
    return values


def _modifiers(entries: list[Array]) -> list[str]:
    """What the text puts before each entry: its value, a label that it shares, or NA."""
    are_constant = [np.ptp(draws) <= CONSTANT * np.abs(draws).max() for draws in entries]
    if all(are_constant):  # a single point shows only the zeros and ones that were fixed
        return [f"{draws[0]:g}*" if draws[0] in (0, 1) else "NA*" for draws in entries]
    uses = Counter(draws.tobytes() for draws in entries)
    shared = [key for key, n_uses in uses.items() if n_uses > 1]
    modifiers = []
    for draws, is_constant in zip(entries, are_constant):
        if is_constant:
            modifiers.append(f"{draws.mean():.12g}*")
        elif draws.tobytes() in shared:
            modifiers.append(f"NA*equal{shared.index(draws.tobytes()) + 1}*")
        else:
            modifiers.append("NA*")
    return modifiers
