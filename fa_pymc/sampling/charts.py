"""A posterior around one place, in coordinates that hold one copy of each solution.

Rotations and changes of sign make many copies, all of the same mass. To integrate the posterior,
or to say how far a draw is from a mode, each draw is taken to the copy nearest to the centre.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling import bridge
from fa_pymc.sampling.density import exploratory_density
from fa_pymc.sampling.table_density import constrained_density
from fa_pymc.spec.scales import linked_factors
from fa_pymc.spec.table import ParameterTable

SAME_Z = 1e-3  # a z that comes back within this, and not with a factor reversed, is its own copy


@dataclass(frozen=True, eq=False)
class Chart:
    """Draws are `Point`s or θ, as the problem has them, with one leading axis.

    Attributes
    ----------
    locate : function
        The z (s, size) of the chosen copy of each draw.
    log_copies : float
        The log of the number of copies that the density does not count by itself.
    """

    density: Any
    locate: Callable[[Any], Array]
    log_copies: float

    @classmethod
    def around(cls, problem: Problem, center: Any) -> "Chart":
        if problem.can_rotate:  # with every row pinned, the Jacobian counts all copies
            pinned = exploratory_density(problem, center)
            return cls(pinned, pinned.locate, log_copies=0.0)
        density, signs = constrained_density(problem, center), OpenSigns.of(problem.table)
        return cls(
            density=density,
            locate=lambda theta: density.locate(signs.facing(center, theta)),
            log_copies=len(signs.reversals) * np.log(2),
        )

    def rough_log_mass(self) -> float:
        """As if the posterior were standard normal in z."""
        size = self.density.size
        at_center = self.density.compiled.log_density(np.zeros(size))[0]
        return float(at_center + size / 2 * np.log(2 * np.pi) + self.log_copies)

    def log_mass(
        self,
        draws: Any,
        rng: np.random.Generator,
        wanted_error: float,
        most_gradients: float,
        belongs: Callable[[Any], Array] | None = None,
    ) -> bridge.Estimate:
        """The log integral of likelihood × prior, with LKJ's constant left out.

        `belongs` is True for the draws of a part of the posterior, if `draws` are of that part.
        """
        compiled = self.density.compiled

        def is_inside(z: Array) -> Array:
            proposed = self.density.read(compiled.outputs(z))
            is_chosen_copy = np.abs(self.locate(proposed) - z).max(axis=1) < SAME_Z
            return is_chosen_copy if belongs is None else is_chosen_copy & belongs(proposed)

        found = bridge.log_integral(
            compiled.log_densities, is_inside, self.locate(draws), rng, wanted_error, most_gradients
        )
        return found._replace(value=found.value + self.log_copies)


@dataclass(frozen=True, eq=False)
class OpenSigns:
    """The changes of sign that leave a table's posterior as it is; lower orders first.

    Each is a pair of masks (q,): the parameters that it reverses, and the loadings among them
    that show which way the factors face.
    """

    reversals: list[tuple[Array, Array]]

    @classmethod
    def of(cls, table: ParameterTable) -> "OpenSigns":
        reversals = []
        for linked in linked_factors(table):
            is_reversed = linked.powers[table.first_cells] % 2 == 1
            is_own = np.isin(table.first_cells, linked.own_loadings(table))
            if linked.can_change_sign(table) and is_own.any():
                reversals.append((is_reversed, is_own))
        return cls(reversals)

    def facing(self, center: Array, theta: Array) -> Array:
        """Each θ (..., q) with its factors facing as those of `center` do."""
        for is_reversed, is_own in self.reversals:
            faces_away = theta[..., is_own] @ center[is_own] < 0
            theta = np.where(faces_away[..., None] & is_reversed, -theta, theta)
        return theta

    def mean(self, theta: Array) -> Array:
        """Of the draws (s, q) of one mode, once they all face the same way."""
        return self.facing(self.facing(theta[0], theta).mean(axis=0), theta).mean(axis=0)


def nearest_chart(charts: list[Chart], draws: Any) -> Array:
    """For each draw, the number of the chart whose centre is the fewest standard errors away."""
    distances = []
    for chart in charts:
        distances.append(np.linalg.norm(chart.locate(draws), axis=-1))
        progress.tick()
    return np.argmin(distances, axis=0)


def take(draws: Any, index: Any) -> Any:
    """Some of a batch of draws, which is an array or a record of them."""
    if isinstance(draws, tuple):
        return type(draws)(*(take(part, index) for part in draws))
    return draws[index]
