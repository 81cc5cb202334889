"""The t posterior as a target for NUTS.

Its coordinates are those of the Gaussian posterior for the rows as the mode weighs them.
"""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.families.student.density import StudentDensity, StudentDraws, student_density
from fa_pymc.families.student.likelihood import StudentTerms
from fa_pymc.gaussian.objective import ExploratoryLikelihood, with_stacks
from fa_pymc.model.sampler.targets import ConstrainedTarget, ExploratoryTarget, peaks_near
from fa_pymc.optimize import ties
from fa_pymc.optimize.problem import Solution
from fa_pymc.sampling.charts import Chart
from fa_pymc.sampling.positive import TRANSITION
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.bayes.modes import known_thetas
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.problems import pose


@dataclass(frozen=True, eq=False)
class StudentTarget:
    """Its draws are `StudentDraws`. Its `modes` leave out ν, which starts at the best mode's."""

    normal: ExploratoryTarget | ConstrainedTarget
    at_mode: StudentTerms

    @classmethod
    def of(cls, reference: Fit, priors: Priors) -> "StudentTarget":
        data, model = reference.data, reference.model
        normal = pose(data, replace(model, family="normal"), priors)
        held = pose(data, model, priors).for_center()
        found = reference.family.search(data, model, held, None, np.random.default_rng(0))
        # Rotations put every exploratory peak on a ridge. `heights_between` tells those apart.
        separate_ties = _one_by_one if normal.can_rotate else partial(ties.separate, held)
        modes = peaks_near(
            held,
            found,
            [held.completed(theta) for theta in known_thetas(reference, normal)],
            separate_ties,
        )
        terms = held.objective.terms(held.table, modes[0])
        if normal.can_rotate:
            weighted = replace(
                normal,
                objective=ExploratoryLikelihood(
                    _Weighted.of(normal.data, terms.weighted_stacks[0])
                ),
            )
            points = [held.table.points(theta).take(0) for theta in modes]
            return cls(ExploratoryTarget(weighted, points), terms)
        reweighted = with_stacks(normal, terms.weighted_stacks)
        return cls(
            ConstrainedTarget(reweighted, [theta[: held.n_structural] for theta in modes]), terms
        )

    @property
    def problem(self) -> Any:
        return self.normal.problem

    @property
    def modes(self) -> list[Any]:
        return self.normal.modes

    @property
    def n_values(self) -> int:
        return self.normal.n_values + 1

    @property
    def gradient_cost(self) -> float:
        """The rows are gone over twice."""
        return 2 * self.normal.gradient_cost

    @property
    def is_regular(self) -> bool:
        return self.normal.is_regular

    def density(
        self, careful: bool, whiten: bool, transition: float = TRANSITION
    ) -> StudentDensity:
        return student_density(self.normal.density(careful, whiten, transition), self.at_mode)

    def with_modes(self, modes: list[Any]) -> "StudentTarget":
        return replace(self, normal=self.normal.with_modes(modes))

    def heights_between(self, first: Any, second: Any) -> list[float]:
        return self.normal.heights_between(first, second)

    def chart(self) -> Chart:
        normal = self.normal.chart()
        density = student_density(normal.density, self.at_mode)

        def locate(draws: StudentDraws) -> Array:
            return np.column_stack([normal.locate(draws.normal), density.locate_nu(draws.nu)])

        return Chart(density, locate, normal.log_copies)

    def rotating_density(self) -> StudentDensity:
        assert isinstance(self.normal, ExploratoryTarget)
        return student_density(self.normal.rotating_density(), self.at_mode)

    def by_group(self, draws: StudentDraws) -> list[Point]:
        return self.normal.by_group(draws.normal)


def _one_by_one(tied: list[Solution]) -> list[list[Solution]]:
    return [[solution] for solution in tied]


@dataclass(frozen=True, eq=False)
class _Weighted(Standardized):
    """On the data's own scale, with weighted rows in place of its stand-in rows."""

    weighted: Stack

    @classmethod
    def of(cls, data: Standardized, weighted: Stack) -> "_Weighted":
        parts = {field.name: getattr(data, field.name) for field in fields(Standardized)}
        return replace(cls(**parts, weighted=weighted), blocks=(), rows=weighted.values)

    @property
    def stack(self) -> Stack:
        return self.weighted
