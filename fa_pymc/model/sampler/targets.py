"""The distribution that NUTS targets: a problem's posterior, with the peaks that are known.

Rotations and changes of sign make many copies of each peak, all of the same mass. To integrate the
posterior, or to say how far a draw is from a peak, each draw is taken to the nearest copy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.identification.directions import find_directions
from fa_pymc.optimize.problem import Problem
from fa_pymc.rotation.orientation import procrustes
from fa_pymc.sampling import bridge
from fa_pymc.sampling.density import USUAL, Density, Parameterization
from fa_pymc.spec.signs import OpenSigns

ON_THE_WAY = np.linspace(0, 1, 9)  # where the dip between two peaks is sought
MOST_EXAMINED = 1000  # variables; with more, looking for ridges costs more than a first run
SAME_Z = 1e-3  # a z that comes back within this, and not with a factor reversed, is its own copy


@dataclass(frozen=True, eq=False)
class Target:
    """A problem with priors, the θ of its `peaks`, best first, and its family's `density_at`."""

    problem: Problem
    peaks: list[Array]
    density_at: Callable[[Problem, Array, Parameterization], Density]

    def density(self, how: Parameterization = USUAL) -> Density:
        """The posterior in coordinates that are centred on the best peak."""
        return self.density_at(self.problem, self.peaks[0], how)

    @property
    def is_regular(self) -> bool:
        """Whether there is one peak, whose curvature shows no ridge and no surplus factor."""
        problem = self.problem
        if len(self.peaks) > 1:
            return False
        if not problem.can_rotate or problem.data.n_variables > MOST_EXAMINED:
            return True
        moves = find_directions(problem.point_at(self.peaks[0]), problem.data.n_obs).moves
        return all(move.kind == "rotational" for move in moves)

    def rotated(self, theta: Array, rotation: Array) -> Array:
        """The θ of a problem that can rotate, with Λ multiplied by `rotation`."""
        loadings = self.problem.point_at(theta).loadings @ rotation
        return np.append(loadings, theta[loadings.size :])

    def heights_between(self, first: Array, second: Array) -> list[float]:
        """The log density along the line from `first` to the nearest copy of `second`."""
        held = self.problem.for_center()
        if held.can_rotate:
            loadings = (held.point_at(theta).loadings for theta in (second, first))
            end = self.rotated(second, procrustes(*loadings))
        else:
            end = self._signs.align_to(second, first)
        return [held.log_density(first + share * (end - first))[0] for share in ON_THE_WAY]

    def locate(self, theta: Array) -> Array:
        """The z (s, size) of each draw's nearest copy: its standard errors from the best peak."""
        return self._usual.locate(self._signs.align_to(theta, self.peaks[0]))

    def rough_log_mass(self) -> float:
        """`log_mass`, as if the posterior were standard normal in z."""
        size = self._usual.size
        at_center = self._usual.compiled.log_density(np.zeros(size))[0]
        return float(at_center + size / 2 * np.log(2 * np.pi) + self._log_copies)

    def log_mass(
        self,
        theta: Array,
        rng: np.random.Generator,
        wanted_error: float,
        most_gradients: float,
        belongs: Callable[[Array], Array] | None = None,
    ) -> bridge.LogIntegral:
        """The log integral of likelihood × prior, from draws (s, q). LKJ's constant is left out.

        `belongs` is True for the θ in a part of the posterior, if the draws are of that part.
        """
        density = self._usual

        def is_inside(z: Array) -> Array:
            proposed = density.thetas(z)
            is_chosen_copy = np.abs(self.locate(proposed) - z).max(axis=1) < SAME_Z
            return is_chosen_copy if belongs is None else is_chosen_copy & belongs(proposed)

        log_densities, z = density.compiled.log_densities, self.locate(theta)
        found = bridge.log_integral(log_densities, is_inside, z, rng, wanted_error, most_gradients)
        return found._replace(value=found.value + self._log_copies)

    @cached_property
    def _usual(self) -> Density:
        return self.density()

    @cached_property
    def _signs(self) -> OpenSigns:
        """The changes of sign that the coordinates keep. Those without the rotation keep none."""
        table = self.problem.table
        return OpenSigns(table, []) if self.problem.can_rotate else OpenSigns.of(table)

    @property
    def _log_copies(self) -> float:
        return len(self._signs.reversals) * np.log(2)
