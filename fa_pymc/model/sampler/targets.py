"""The two kinds of posterior, behind the few things that NUTS and Laplace's method ask of one."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.threads import one_blas_thread
from fa_pymc.exploratory.quasi_newton import climb, starting_point
from fa_pymc.exploratory.search import usual_start
from fa_pymc.gaussian.likelihood import log_density
from fa_pymc.identification.directions import find_directions
from fa_pymc.optimize import solve as constrained
from fa_pymc.optimize import ties
from fa_pymc.optimize import ties as constrained_ties
from fa_pymc.optimize.problem import Problem, Solution
from fa_pymc.optimize.search import Search, tally
from fa_pymc.rotation.alignment import procrustes
from fa_pymc.sampling.charts import Chart, OpenSigns
from fa_pymc.sampling.density import ExploratoryDensity, exploratory_density, rotating_density
from fa_pymc.sampling.positive import TRANSITION
from fa_pymc.sampling.table_density import ConstrainedDensity, constrained_density
from fa_pymc.spec.point import Point

RIVAL = 15  # in log density below the best: no peak that is lower can be wide enough to matter
ON_THE_WAY = np.linspace(0, 1, 9)  # where the dip between two peaks is sought
LIFT = 0.05  # added to such an optimum's ψ, as a share of the variance given the other variables
TOWARD_MODE = 0.02  # the share of the way to a mode that takes a θ off the boundary
MODE_TOLERANCE = 1e-6
# Pinning a factor with less than this λᵀΨ⁻¹λ would put a zero of the density inside its bulk.
STRONG_FACTOR = 1.5
# So would pinning one that can move to other variables, as a factor of noise does up to here.
STEADY_FACTOR = 4.0
MOST_EXAMINED = 1000  # variables; with more, looking for ridges costs more than a first run


@dataclass(frozen=True, eq=False)
class ExploratoryTarget:
    """A problem with priors, and its rival modes, best first. Its draws are `Point`s."""

    problem: Problem
    modes: list[Point]

    @classmethod
    def near(cls, problem: Problem, optima: list[Point]) -> "ExploratoryTarget":
        """With the modes that are uphill of the usual start and of the likelihood's `optima`."""
        held = problem.for_center()
        starts = [starting_point(held, usual_start(held))]
        for point in optima:
            starts.append(
                point._replace(uniquenesses=point.uniquenesses + LIFT / point.precisions())
            )
        with one_blas_thread():
            ends = [climb(held, partial(log_density, held), s, MODE_TOLERANCE) for s in starts]
        found = tally(ends, partial(ties.separate, held))
        return cls(problem, [peak.point for peak in _rivals(found, problem.data.n_obs)])

    def with_modes(self, modes: list[Point]) -> "ExploratoryTarget":
        return replace(self, modes=modes)

    def chart(self) -> Chart:
        return Chart.around(self.problem, self.modes[0])

    def heights_between(self, first: Point, second: Point) -> list[float]:
        """The log density along the line to the nearest rotation of `second`."""
        rotated = second.loadings @ procrustes(second.loadings, first.loadings)
        start, end = first.ravel(), second._replace(loadings=rotated).ravel()
        way = [first.unravel(start + share * (end - start)) for share in ON_THE_WAY]
        return [log_density(self.problem.for_center(), point)[0] for point in way]

    @property
    def n_values(self) -> int:
        return self.modes[0].ravel().size

    @property
    def gradient_cost(self) -> float:
        return gradient_cost(self.problem.data.stack.values.size, self.problem.n_factors)

    @property
    def is_regular(self) -> bool:
        """One mode, whose curvature shows no ridge and no surplus factor."""
        if len(self.modes) > 1:
            return False
        if self.problem.data.n_variables > MOST_EXAMINED:
            return True
        moves = find_directions(self.modes[0], self.problem.data.n_obs).moves
        return all(move.kind == "rotational" for move in moves)

    def density(
        self, careful: bool, whiten: bool, transition: float = TRANSITION
    ) -> ExploratoryDensity:
        """To be `careful` is to pin only the strong factors; unwhitened, only the steady ones."""
        mode, n_pinned = self.modes[0], self.problem.n_factors
        if careful:
            whitened = mode.loadings / np.sqrt(mode.uniquenesses)[:, None]
            least = STRONG_FACTOR if whiten else STEADY_FACTOR
            n_pinned = int(np.sum(np.linalg.svdvals(whitened) ** 2 > least))
        return exploratory_density(self.problem, mode, n_pinned, whiten, transition)

    def rotating_density(self) -> ExploratoryDensity:
        return rotating_density(self.problem, self.modes[0])

    def by_group(self, draws: Point) -> list[Point]:
        return [draws]


@dataclass(frozen=True, eq=False)
class ConstrainedTarget:
    """A problem with priors, and its rival modes, best first. Its draws are θ."""

    problem: Problem
    modes: list[Array]

    @classmethod
    def near(cls, problem: Problem, found: Search, optima: list[Array]) -> "ConstrainedTarget":
        held = problem.for_center()
        return cls(
            problem, peaks_near(held, found, optima, partial(constrained_ties.separate, held))
        )

    def with_modes(self, modes: list[Array]) -> "ConstrainedTarget":
        return replace(self, modes=modes)

    def chart(self) -> Chart:
        return Chart.around(self.problem, self.modes[0])

    def heights_between(self, first: Array, second: Array) -> list[float]:
        """The log density along the line to `second`, with its factors facing the same way."""
        held, end = (
            self.problem.for_center(),
            OpenSigns.of(self.problem.table).facing(first, second),
        )
        return [held.log_density(first + share * (end - first))[0] for share in ON_THE_WAY]

    @property
    def n_values(self) -> int:
        return len(self.modes[0])

    @property
    def gradient_cost(self) -> float:
        n_columns = self.problem.n_factors + len(self.problem.table.correlated)
        return sum(gradient_cost(stack.values.size, n_columns) for stack in self.problem.stacks)

    @property
    def is_regular(self) -> bool:
        return len(self.modes) == 1

    def density(
        self, careful: bool, whiten: bool, transition: float = TRANSITION
    ) -> ConstrainedDensity:
        return constrained_density(self.problem, self.modes[0], whiten, transition)

    def by_group(self, draws: Array) -> list[Point]:
        """Each group's points, for θ (chain, draw, q)."""
        points = self.problem.table.points(draws)
        return [points.take(np.s_[:, :, g]) for g in range(len(self.problem.stacks))]


type Target = ExploratoryTarget | ConstrainedTarget


def peaks_near(
    problem: Problem, found: Search, optima: list[Array], separate_ties: Any
) -> list[Array]:
    """The peaks that a search `found`, and those uphill of the likelihood's `optima`."""
    if optima:
        best = found.optima[0].theta
        starts = [theta + TOWARD_MODE * (best - theta) for theta in optima]
        with one_blas_thread():
            ends = [constrained.climb(problem, start, MODE_TOLERANCE) for start in starts]
        found = tally([*found.optima, *ends], separate_ties)
    return [peak.theta for peak in _rivals(found, problem.data.n_obs)]


def _rivals(modes: Search, n_obs: int) -> list[Solution]:
    # The objective is −2/n times the log density.
    reach = modes.optima[0].objective + 2 * RIVAL / n_obs
    return [mode for mode in modes.optima if mode.objective <= reach]


def gradient_cost(n_cells: int, n_factors: int) -> float:
    """In multiplications, roughly, with an allowance for the fixed costs of small problems."""
    return (n_cells + 2000) * (n_factors + 8)
