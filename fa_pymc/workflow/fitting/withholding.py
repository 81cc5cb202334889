"""Which standard errors would mislead, and why."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.identification.directions import find_directions

if TYPE_CHECKING:
    from fa_pymc.workflow.fitting.result import Fit

USELESS = 0.5  # a standardised error above this gives an interval wider than the possible range


@dataclass(frozen=True, eq=False)
class Doubts:
    """True (groups, p + k) for the variables whose errors are withheld, by reason."""

    on_floor: Array
    singular: Array
    unidentified: Array
    one_sided: Array

    @property
    def any(self) -> Array:
        return self.on_floor | self.unidentified | self.one_sided


def reason_for_none(fit: "Fit") -> str:
    """Why a fit has no standard errors at all; empty if it has."""
    if not fit.converged:
        return "not converged"
    if fit.priors is not None:
        return "a MAP has no standard errors; use sample"
    n_parameters = fit.stated.n_parameters
    limits.require(n_parameters, limits.DENSE_PARAMETERS, "parameters to invert", "Use bootstrap.")
    return ""


def find_doubts(fit: "Fit", uniqueness_errors: Array) -> Doubts:
    """`uniqueness_errors` (groups, p) are on the standardised scale."""
    p, variables = len(fit.names), (*fit.names, *fit.model.factors)
    unidentified = np.zeros_like(fit.on_floor)
    unidentified[:, :p] = is_useless(uniqueness_errors)
    if fit.model.is_exploratory and p <= limits.DENSE_VARIABLES:
        n_obs = round(fit.data.pooled.effective_rows)
        for move in find_directions(fit.points.take(0), n_obs).moves:
            if move.kind != "rotational":
                unidentified[0, move.variables] = True
    in_singular = {name for names in fit.whole.singular for name in names}
    singular = np.array([name in in_singular for name in variables])
    one_sided = fit.one_sided
    return Doubts(
        on_floor=fit.on_floor,
        singular=np.broadcast_to(singular, unidentified.shape),
        unidentified=unidentified & ~fit.on_floor,
        one_sided=np.broadcast_to([name in one_sided for name in variables], unidentified.shape),
    )


def is_useless(standardized_errors: Array) -> Array:
    return np.isnan(standardized_errors) | (standardized_errors > USELESS)


def reasons(
    fit: "Fit", doubts: Doubts, loose_loadings: Array, loose_correlations: bool
) -> list[str]:
    """`loose_loadings` (groups, p) marks the variables with a loading whose error is useless."""
    variables = (*fit.names, *fit.model.factors)
    loose = np.pad(loose_loadings, [(0, 0), (0, fit.n_factors)]) & ~doubts.any
    causes = [
        (doubts.on_floor, "Withheld for {}: on the floor, where estimates are not normal."),
        (doubts.singular, "Withheld for the correlations of {}: on the boundary."),
        (doubts.unidentified, "Withheld for {}: unidentified or nearly so; see identify."),
        (doubts.one_sided, "Withheld for {}: nearly every row has the same answer."),
        (loose, "Withheld for loadings of {}: the orientation is unidentified."),
    ]
    found = []
    for marked, sentence in causes:
        if (which := np.flatnonzero(marked[fit.shown_groups].any(axis=0))).size:
            found.append(sentence.format(display.listing(variables[j] for j in which)))
    if fit.rivals.points:
        found.insert(0, "Withheld wherever solutions that fit equally well disagree; see identify.")
    if loose_correlations:
        found.append("Withheld for factor correlations that are unidentified or nearly so.")
    return found
