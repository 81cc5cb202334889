"""Holding the implementations of an objective to one reference, whatever the objective is.

Parameters are a flat vector here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.workflow.verification.witness import Testimony

type Density = Callable[[Array], tuple[float, Array]]


@dataclass(frozen=True, eq=False)
class Reference:
    """What every implementation must give.

    Attributes
    ----------
    witness : callable
        The objective's value by a slow and obvious route, from the data as given.
    score : callable
        Its analytic gradient.
    kinds : array
        What each parameter is, such as "loadings". Errors are reported by kind.
    units : callable
        For each parameter, the unit in which the terms of its score are of size `n_obs`.
    """

    witness: Callable[[Array], Testimony]
    score: Callable[[Array], Array]
    kinds: Array
    units: Callable[[Array], Array]
    n_obs: int
    _heard: dict[bytes, Testimony] = field(default_factory=dict, init=False)

    def value_error(self, density: Density, points: Sequence[Array]) -> float:
        """The largest relative difference from the witness."""
        for point in points:
            if point.tobytes() not in self._heard:
                self._heard[point.tobytes()] = self.witness(point)
        return worst([self._heard[x.tobytes()].error_of(density(x)[0]) for x in points])

    def gradient_errors(self, density: Density, points: Sequence[Array]) -> pd.Series:
        """The largest difference from the score, by kind of parameter.

        It is relative to the largest entry of that kind or, where those vanish, to the terms that
        cancel in them.
        """
        errors: dict[str, list[float]] = {kind: [] for kind in self.kinds.tolist()}
        for point in points:
            units = self.units(point)
            got, expected = density(point)[1] * units, self.score(point) * units
            for kind, found in errors.items():
                chosen = self.kinds == kind
                size = np.abs(expected[chosen]).max(initial=self.n_obs)
                found.append(np.abs(got - expected)[chosen].max() / size)
        return pd.Series({kind: worst(found) for kind, found in errors.items()})


@dataclass(frozen=True)
class Findings:
    """Relative errors, by what was checked. They become the tables of a `Verification`."""

    values: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, pd.Series] = field(default_factory=dict)
    derivatives: dict[str, float] = field(default_factory=dict)

    def __or__(self, other: "Findings") -> "Findings":
        return Findings(
            values=self.values | other.values,
            gradients=self.gradients | other.gradients,
            derivatives=self.derivatives | other.derivatives,
        )


def worst(errors: Sequence[float]) -> float:
    """The largest error, counting NaN as infinite."""
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))
