"""Choosing the signs of a table's factors, where the model leaves them open."""

from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.spec.scales import linked_factors
from fa_pymc.spec.table import ParameterTable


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
        for linked in linked_factors(table):
            loadings = linked.own_loadings(table)
            loadings = loadings[table.is_free[loadings]]
            if len(loadings) and linked.can_change_sign(table):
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
