"""Detecting estimates or draws that lie at a bound of their term's own prior."""

import numpy as np

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.spec.priors import Priors
from fa_pymc.spec.table import ParameterTable

# A mean's distance from a bound, in sds: 1 for an exponential, and 1.32 for a half-normal.
PRESSING = 1.25
TOUCHING = 1e-4  # of the prior's interquartile range, for a single estimate


def pressed_bounds(table: ParameterTable, priors: Priors, values: Array) -> list[str]:
    """Sentences on the terms whose `values` (s, cells), estimates or draws, pile up at a bound."""
    found = []
    for cell, term in table.term_priors_by_cell.items():
        if term.key is None:
            continue
        prior, own = priors.terms[term.key], term.origin + term.unit * values[:, cell]
        first, third = prior.quantiles([0.25, 0.75])
        middle, is_variance = np.median(own), table.cells.is_variance[cell]
        bound = prior.support[int(middle > third)]
        if first <= middle <= third or (is_variance and bound <= 0):
            continue
        if abs(own.mean() - bound) > PRESSING * own.std() + TOUCHING * (third - first):
            continue
        kind = "a covariance in the data's units, not a correlation"
        found.append(
            f"{display.visible(table.describe(cell))} is at its prior's bound, {bound:g}, and the "
            "data favour a value beyond it. The prior is on "
            f"{kind if table.cells.is_covariance[cell] else 'the unstandardised value'}."
        )
    return found
