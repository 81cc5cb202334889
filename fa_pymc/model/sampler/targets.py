"""The two kinds of posterior, behind the few things that NUTS and Laplace's method ask of one."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from fa_pymc.core.constrained.problem import ConstrainedProblem
from fa_pymc.core.constrained.solve import theta_of
from fa_pymc.core.gaussian.likelihood import log_density
from fa_pymc.core.identification.directions import find_directions
from fa_pymc.core.problem import Problem, Solution
from fa_pymc.core.sampling.density import ExploratoryDensity, exploratory_density, rotating_density
from fa_pymc.core.sampling.positive import TRANSITION
from fa_pymc.core.sampling.table_density import ConstrainedDensity, constrained_density
from fa_pymc.core.solvers.quasi_newton import climb, starting_point
from fa_pymc.core.solvers.search import Search, tally, usual_start
from fa_pymc.data.arrays import Array
from fa_pymc.spec.point import Point

RIVAL = 8  # a mode within this much log density of the best gets chains of its own
N_OPTIMA = 4  # the likelihood's best optima, from which posterior modes are sought
LIFT = 0.05  # added to such an optimum's ψ, as a share of the variance given the other variables
MODE_TOLERANCE = 1e-6
# Pinning a factor with less than this λᵀΨ⁻¹λ would put a zero of the density inside its bulk.
STRONG_FACTOR = 1.5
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
        for point in optima[:N_OPTIMA]:
            starts.append(
                point._replace(uniquenesses=point.uniquenesses + LIFT / point.precisions())
            )
        with threadpool_limits(1):
            ends = [climb(held, partial(log_density, held), s, MODE_TOLERANCE) for s in starts]
        return cls(problem, [mode.point for mode in _rivals(tally(ends), problem.data.n_obs)])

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
        """To be `careful` is to pin only the strong factors."""
        mode, n_pinned = self.modes[0], self.problem.n_factors
        if careful:
            whitened = mode.loadings / np.sqrt(mode.uniquenesses)[:, None]
            n_pinned = int(np.sum(np.linalg.svdvals(whitened) ** 2 > STRONG_FACTOR))
        return exploratory_density(self.problem, mode, n_pinned, whiten, transition)

    def rotating_density(self) -> ExploratoryDensity:
        return rotating_density(self.problem, self.modes[0])

    def by_group(self, draws: Point) -> list[Point]:
        return [draws]


@dataclass(frozen=True, eq=False)
class ConstrainedTarget:
    """A problem with priors, and its rival modes, best first. Its draws are θ."""

    problem: ConstrainedProblem
    modes: list[Array]

    @classmethod
    def of(cls, problem: ConstrainedProblem, modes: Search) -> "ConstrainedTarget":
        return cls(problem, [theta_of(mode) for mode in _rivals(modes, problem.data.n_obs)])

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


def _rivals(modes: Search, n_obs: int) -> list[Solution]:
    # The objective is −2/n times the log density.
    reach = modes.optima[0].objective + 2 * RIVAL / n_obs
    return [mode for mode in modes.optima if mode.objective <= reach]


def gradient_cost(n_cells: int, n_factors: int) -> float:
    """In multiplications, roughly, with an allowance for the fixed costs of small problems."""
    return (n_cells + 2000) * (n_factors + 8)
