"""The delta method: the standard error of any smooth function of the estimates.

If θ̂ varies independently along some directions, with the spreads sᵢ, then f(θ̂) has the variance
Σᵢ (sᵢ f′ᵢ)², where f′ᵢ is its derivative along the i-th. Central differences give those.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.inference.sampling_error import SamplingError

STEP = 1e-5  # in natural units: it balances rounding against curvature in a central difference
UNMOVED = 1e-4  # a standardised quantity that a flat direction moves by less is identified
CONSTANT = 1e-9  # and one whose standardised error is less is fixed; the rest is rounding
AGREEING = 1e-3  # solutions agree on a standardised quantity if they differ by less
CHUNK_VALUES = 2**16  # of the values that a function is given at a time


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The reported values (m, cells) one STEP `ahead` and `behind` along each direction.

    `rivals` (solutions, cells) has the values of all that fit equally well, if several do.
    """

    ahead: Array
    behind: Array
    spreads: Array
    rivals: Array | None = None

    @classmethod
    def of(
        cls, values_at: Callable[[Array], Array], theta: Array, error: SamplingError
    ) -> "Neighbours":
        steps = STEP * error.directions
        return cls(values_at(theta + steps), values_at(theta - steps), error.spreads)

    def errors(self, function: Callable[[Array], Array], scale: Array | float = 1.0) -> Array:
        """The standard errors of `function`, which maps values (m, cells) to quantities (m, ...).

        An error is NaN if a direction of which the data say nothing moves its quantity, or if
        rivals disagree on it. `scale` has the quantities' units, by which that is judged.
        """
        variances, drifts = np.zeros(()), np.zeros(())
        for some in batches(len(self.spreads), self.ahead.shape[1], CHUNK_VALUES):
            slopes = (function(self.ahead[some]) - function(self.behind[some])) / (2 * STEP * scale)
            spreads, is_flat = self.spreads[some], np.isinf(self.spreads[some])
            variances = variances + np.tensordot(spreads[~is_flat] ** 2, slopes[~is_flat] ** 2, 1)
            drifts = drifts + np.sum(slopes[is_flat] ** 2, axis=0)
        errors = np.where(variances < CONSTANT**2, 0, np.sqrt(variances))
        if self.rivals is not None:
            errors = np.where(disagree(function(self.rivals) / scale), np.nan, errors)
        return np.where(drifts > UNMOVED**2, np.nan, errors) * scale


def disagree(standardized: Array) -> Array:
    """True for the quantities (solutions, ...) that are not the same in all solutions."""
    return np.ptp(standardized, axis=0) > AGREEING
