"""Rows of responses, as the compiled loops take them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import find_patterns
from fa_pymc.families.ordinal.kernels import CONTINUOUS, MISSING

CUT_SCALE = 5.0  # with a loading of 0.95, an answer that 1% give has its cut at 7.5


@dataclass(frozen=True, eq=False)
class Rows:
    """Standardised `values` (n, p), with category numbers in the ordinal columns."""

    values: Array
    is_ordinal: Array

    @cached_property
    def answers(self) -> Array:
        """Each value's category (n, p), or MISSING, or CONTINUOUS."""
        answers = np.where(self.is_ordinal, self.values, CONTINUOUS)
        return np.ascontiguousarray(np.where(np.isnan(self.values), MISSING, answers), np.int8)

    @cached_property
    def patterns(self) -> tuple[Array, Array]:
        """The distinct sets of observed variables (g, p), and each row's (n,)."""
        return find_patterns(~np.isnan(self.values))[:2]

    def residuals(self, mean: Array, spread: Array) -> Array:
        """(x − μ)/√ψ (n, p), which the kernels read only for continuous variables."""
        if self.is_ordinal.all():
            return np.empty((0, 0))
        return np.ascontiguousarray((self.values - mean) / spread)
