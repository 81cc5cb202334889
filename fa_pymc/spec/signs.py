"""Choosing each factor's sign. Reversing a factor changes neither μ nor Σ."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.scales import bottom_up, linked_factors, reversible_factors, unit_of
from fa_pymc.spec.table import ParameterTable

ZERO_SUM = 1e-7  # a smaller sum of standardised loadings would get its sign from rounding


def signs(loadings: Array, reference: Array | None = None) -> Array:
    """±1 (..., k) that turns each column of `loadings` (..., p, k) toward that of `reference`.

    Where there is no reference, or it does not decide the sign, the column's sum becomes positive;
    or its sum of cubes, if the sum is zero.
    """
    agreement = np.zeros(()) if reference is None else np.sum(loadings * reference, axis=-2)
    if reference is None or not agreement.all():
        sums = loadings.sum(axis=-2)
        if (is_tied := np.abs(sums) < ZERO_SUM).any():
            sums = np.where(is_tied, (loadings**3).sum(axis=-2), sums)
        agreement = np.where(agreement == 0, sums, agreement)
    return np.where(agreement < 0, -1.0, 1.0)


def cell_signs(
    table: ParameterTable,
    values: Array,
    reference: Array | None = None,
    reversible: Iterable[Array] | None = None,
) -> Array:
    """±1 (..., cells) that gives the factors of `values` (..., cells) their `signs`.

    `values` and `reference` (cells,) should be standardised. By default each factor of each group
    is reversed by itself, whatever the table fixes. Otherwise only the `reversible` sets of
    factors are: each is True (groups, p + k) for its members, and lower orders come first.
    """
    _, group, row, column = table.cells
    shape = len(table.groups), table.n_variables + table.n_factors
    if reversible is None:
        places = np.arange(shape[0] * shape[1]).reshape(shape)
        reversible = (places == place for place in places[:, bottom_up(table)].T.ravel())
    chosen, loadings = np.ones((*values.shape[:-1], *shape)), np.flatnonzero(table.is_measurement)
    for members in reversible:
        own = loadings[members[group[loadings], column[loadings]]]
        own = own[~members[group[own], row[own]]]
        current = values[..., own] * chosen[..., group[own], row[own]]
        target = None if reference is None else reference[own, None]
        chosen[..., members] = signs(current[..., None], target)
    return unit_of(table.cells, chosen)


def mirror_signs(table: ParameterTable) -> list[Array]:
    """±1 (q,) for each reversal of factors that terms' own priors tell from no reversal.

    The factors are reversed one by one, in the pairs that a term joins, and all at once. A fixed
    marker stays as it is, so that in the image the other indicators oppose it.
    """
    cells = [cell for cell, prior in table.term_priors_by_cell.items() if not prior.is_symmetric]
    sets = [one for one in linked_factors(table) if one.own_loadings(table).size] if cells else []
    sets = [one for one in sets if (one.powers[cells] % 2).any()]
    chosen = [[one] for one in sets] + [sets]
    chosen += [[one for one in sets if one.powers[cell] % 2] for cell in cells]
    changes = {
        tuple(np.sum([one.powers for one in own], axis=0)[table.first_cells] % 2)
        for own in chosen
        if own
    }
    return [1 - 2 * np.array(change) for change in sorted(changes) if any(change)]


@dataclass(frozen=True, eq=False)
class OpenSigns:
    """The changes of sign that leave a table's μ, Σ and prior as they are; lower orders first.

    Each reversal is a pair: the cells of the free loadings on its factors, and a mask (q,) of the
    parameters that change sign with them.
    """

    table: ParameterTable
    reversals: list[tuple[Array, Array]]

    @classmethod
    def of(cls, table: ParameterTable) -> "OpenSigns":
        reversals = []
        for linked in reversible_factors(table):
            loadings = linked.own_loadings(table)
            loadings = loadings[table.is_free[loadings]]
            if len(loadings):
                reversals.append((loadings, linked.powers[table.first_cells] % 2 == 1))
        return cls(table, reversals)

    def align(self, theta: Array, reference: Array) -> Array:
        """Each θ (..., q), with its factors facing as they do in the `reference` cells.

        A factor is reversed if its loadings, as a vector, point away from the reference's. So no
        single loading is cut off at zero.
        """
        index, coefficient = self.table.index, self.table.coefficient
        for loadings, changes_sign in self.reversals:
            agreement = theta[..., index[loadings]] @ (coefficient * reference)[loadings]
            theta = np.where((agreement < 0)[..., None] & changes_sign, -theta, theta)
        return theta

    def align_to(self, theta: Array, other: Array) -> Array:
        """`align`, with another θ as the reference."""
        return self.align(theta, self.table.values(other))

    def mean(self, theta: Array) -> Array:
        """The mean of the draws (s, q) of one mode, once they all face the same way."""
        rough = self.align_to(theta, theta[0]).mean(axis=0)
        return self.align_to(theta, rough).mean(axis=0)
