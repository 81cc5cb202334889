"""The fit of a text or a zero pattern."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.inference.delta_method import Neighbours
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.optimize.problem import ConstrainedProblem
from fa_pymc.rotation.freedom import rotation_directions
from fa_pymc.rotation.orientation import signs
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import standardized_values
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.gaussian import GaussianFit


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ConstrainedFit(GaussianFit):
    problem: ConstrainedProblem
    theta: Array  # of the problem's working table

    @cached_property
    def matrices(self) -> Matrices:
        shared = self.problem.data
        in_units = self.stated.arrange(self.values).with_unit_factors()
        return in_units.rescaled(1 / shared.scale, -shared.center / shared.scale, self.correlated)

    @cached_property
    def points(self) -> Point:
        return self.problem.table.points(self.theta)

    @property
    def oriented(self) -> Point:
        """This group's, in the orientation of `parameters`."""
        return Reduction.of(self.matrices.take(self.group), self.correlated).point

    @property
    def correlated(self) -> Array:
        return self.stated.correlated

    @property
    def is_oblique(self) -> bool:
        table = self.stated
        _, _, row, column = table.cells
        joins_factors = (row >= table.n_variables) & (row != column)
        return bool((joins_factors & (table.is_free | (table.offset != 0))).any())

    @cached_property
    def on_floor(self) -> Array:
        return self.problem.variances_on_floor(self.theta)

    @property
    def singular(self) -> list[Names]:
        variables = (*self.names, *self.model.factors)
        sets = [
            tuple(variables[j] for j in edge.variables)
            for edge in self.problem.boundary.edges(self.theta)
            if len(edge.variables) > 1 and edge.block.group in self.shown_groups
        ]
        return list(dict.fromkeys(sets))

    @property
    def n_effective_parameters(self) -> int:
        generic = np.random.default_rng(0).standard_normal(len(self.theta))
        return len(self.theta) - len(rotations_left(self.model, self.problem.table, generic))

    @property
    def stated(self) -> ParameterTable:
        return self.problem.scaling.stated

    @cached_property
    def values(self) -> Array:
        return self.values_at(self.theta)

    def values_at(self, theta: Array) -> Array:
        """The cells (..., cells) at θ near this fit's, with the same choice of signs."""
        return self.problem.scaling.stated_values(theta) * self._signs

    def inverse_information(self, expected: bool) -> SamplingError:
        problem = self.problem
        return SamplingError.from_information(
            problem.information(self.theta, expected=expected),
            units=problem.natural_units(self.theta),
            held=problem.boundary.normals(self.theta),
            n_obs=problem.data.n_obs,
            is_expected=expected,
        )

    def derivatives(self) -> list[tuple[CellDerivatives, Array]]:
        return self.problem.derivatives(self.theta)

    def neighbours_along(self, error: SamplingError) -> Neighbours:
        return Neighbours.of(self.values_at, self.theta, error)

    @cached_property
    def _signs(self) -> Array:
        """±1 (cells,), to give a positive sum of loadings to each factor whose sign is open."""
        scaling, chosen = self.problem.scaling, np.ones(len(self.stated.index))
        if scaling.open_signs:
            unit = standardized_values(self.stated, scaling.stated_values(self.theta))
            for linked in scaling.open_signs:
                loadings = (unit * chosen)[linked.own_loadings(self.stated)]
                chosen = chosen * signs(loadings[:, None])[0] ** linked.powers
        return chosen


def rotations_left(model: FactorModel, table: ParameterTable, theta: Array) -> Array:
    """The directions (r, q) in which a zero pattern still lets the factors rotate."""
    if model.is_text or len(table.groups) > 1:
        return np.empty((0, len(theta)))
    free = table.free_loadings
    basis = rotation_directions(table.matrices(theta).loadings[0], free)[free.ravel()]
    return np.pad(basis.T, [(0, 0), (0, len(theta) - len(basis))])
