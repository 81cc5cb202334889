"""Choosing each factor's sign. Reversing a factor changes neither μ nor Σ."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.scales import bottom_up, linked_factors, reversible_factors, unit_of
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.tabulated import Rescaled

ZERO_SUM = 1e-7  # a smaller sum of standardised loadings would get its sign from rounding
CONVENTION = 1.0  # the log odds by which loadings' priors must favour a negative sum, to get one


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
    """±1 (q,) for each reversal of factors with markers that terms' own priors tell from none.

    The factors are reversed one by one, in the pairs that a term joins, and all at once. The
    marker stays as it is, so that in the image the other indicators oppose it.
    """
    cells = table.cells_with_signed_priors
    sets = [one for one in linked_factors(table) if one.own_loadings(table).size] if cells else []
    sets = [one for one in sets if one.has_signed_priors(table) and not one.can_change_sign(table)]
    chosen = [[one] for one in sets] + [sets]
    chosen += [[one for one in sets if one.powers[cell] % 2] for cell in cells]
    changes = {
        tuple(np.sum([one.powers for one in own], axis=0)[table.first_cells] % 2)
        for own in chosen
        if own
    }
    return [1 - 2 * np.array(change) for change in sorted(changes) if any(change)]


class Polarity(NamedTuple):
    """Which way a set of factors without a marker must face.

    A signed prior is a belief about a factor that faces one way. If the factor could turn round, a
    prior on a path would be met whatever the data said, and the draws would mix the path with its
    negative. So the prior is conditioned on every factor's polarity. As in a fit, the loadings have
    a positive sum, unless their own priors clearly favour the reverse.
    """

    loadings: Array  # their positions in θ
    weights: Array  # of those, in the sum of the loadings
    priors: dict[int, Rescaled]  # the asymmetric ones among theirs
    changes_sign: Array  # True (q,) for the parameters that turn with the factors
    is_signed: bool  # if not, the prior is the same either way

    def is_reversed(self, theta: Array) -> Array:
        """True (...) for each θ (..., q) in which the factors face the other way."""
        log_odds = CONVENTION * np.sign(theta[..., self.loadings] @ self.weights)
        with np.errstate(invalid="ignore"):  # a bounded prior may allow neither sign
            for position, prior in self.priors.items():
                own = theta[..., [position]]
                log_odds = log_odds + prior.log_density(own) - prior.log_density(-own)
        return np.asarray(log_odds < 0)


def polarities(table: ParameterTable, terms: Mapping[int, Rescaled]) -> list[Polarity]:
    """Lower orders first; none, unless a prior among `terms` tells some factor from its reverse."""
    sets = linked_factors(table) if terms else []
    signed = table.index[table.cells_with_signed_priors]
    found = []
    for linked in [one for one in sets if one.can_change_sign(table)]:
        cells = linked.own_loadings(table)
        if len(cells := cells[table.is_free[cells]]):
            loadings, changes_sign = table.index[cells], linked.powers[table.first_cells] % 2 == 1
            priors = {int(at): terms[at] for at in np.intersect1d(loadings, signed)}
            is_signed = linked.has_signed_priors(table)
            found.append(
                Polarity(loadings, table.coefficient[cells], priors, changes_sign, is_signed)
            )
    return found if any(one.is_signed for one in found) else []


def with_polarities(theta: Array, wanted: list[Polarity]) -> Array:
    """The θ (..., q) with the same μ and Σ whose factors face as they should."""
    for one in wanted:
        theta = np.where(one.is_reversed(theta)[..., None] & one.changes_sign, -theta, theta)
    return theta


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
