"""A problem at its optimum: all that standard errors and tests of fit are computed from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.tolerances import STATIONARY
from fa_pymc.inference.covariates import covariate_log_likelihoods
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.optimize.blocks import Matrix, stacked
from fa_pymc.optimize.problem import Objective, Problem
from fa_pymc.optimize.stationary import free_rotations
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.table import ParameterTable


@dataclass(frozen=True, eq=False)
class Estimate[O: Objective]:
    """The estimate θ of a model, with the problem that it solves.

    Attributes
    ----------
    data : GroupedMoments
        For ordinal items, the moments of their latent responses.
    value : float
        The objective in the data's units, without any prior. It is that of all the columns,
        covariates too.
    stationarity : float
        The largest scaled score.
    row_sums : dict
        What has been computed from the rows so far. A saved fit keeps it in place of the rows.
    """

    model: FactorModel
    data: GroupedMoments
    problem: Problem[O]
    theta: Array
    value: float
    stationarity: float
    row_sums: dict[str, Array] = field(default_factory=dict)

    @property
    def n_obs(self) -> int:
        return self.data.pooled.n_obs

    @property
    def converged(self) -> bool:
        return bool(self.stationarity < STATIONARY)

    @cached_property
    def covariate_values(self) -> Array:
        """The part (groups,) of `value` that is the covariates' own, and that we do not report."""
        columns = () if self.problem.objective.is_conditional else self.problem.table.covariates
        return covariate_log_likelihoods(self.data, columns)

    @cached_property
    def points(self) -> Point:
        """Each group's `Point` (groups, ·), on their shared scale and in any orientation."""
        if self.problem.can_rotate:
            return self.problem.point_at(self.theta).as_batch()
        return self.problem.table.points(self.theta)

    @cached_property
    def n_effective_parameters(self) -> int:
        """The number of parameters, with the intercepts and without the rotations."""
        k = self.problem.n_factors
        if self.problem.can_rotate:
            return len(self.theta) - k * (k - 1) // 2
        generic = np.random.default_rng(0).standard_normal(len(self.theta))
        return len(self.theta) - len(rotations_left(self.model, self.problem.table, generic))

    @cached_property
    def on_floor(self) -> Array:
        """True (groups, p + k) for the variances that lie at their lower bound."""
        return self.problem.variances_on_floor(self.theta)

    def inverse(self, information: Matrix, is_expected: bool) -> SamplingError:
        """The inverse of an information matrix, with whatever lies on a boundary held there.

        The edge of the positive-definite matrices is curved, and the score presses on it. So the
        observed information along it is that of the Lagrangian; without that it can be indefinite.
        """
        problem, theta, units = self.problem, self.theta, self.problem.natural_units(self.theta)
        if not is_expected and problem.boundary.edges(theta):
            gradient = problem.log_density(theta)[1]
            information = information + problem.boundary.edge_curvature(theta, gradient, units)
        constraints = problem.objective.constraint_normals(problem.table, theta)
        return SamplingError.from_information(
            information,
            units=units,
            held=stacked([constraints, problem.boundary.normals(theta)]),
            n_obs=self.n_obs,
            is_expected=is_expected,
            owners=problem.owners,
        )

    @cached_property
    def inverse_observed(self) -> SamplingError:
        return self._inverse_information(expected=False)

    @cached_property
    def inverse_expected(self) -> SamplingError:
        return self._inverse_information(expected=True)

    def _inverse_information(self, expected: bool) -> SamplingError:
        objective, table = self.problem.objective, self.problem.table
        return self.inverse(objective.information(table, self.theta, expected), expected)

    def kept(self, names: Sequence[str], compute: Callable[[], Iterable[Any]]) -> list[Array]:
        """These entries of `row_sums`, which `compute` gives in order if they are not there yet."""
        if not all(name in self.row_sums for name in names):
            for name, found in zip(names, compute()):
                self.row_sums[name] = found if hasattr(found, "shape") else np.asarray(found)
        return [self.row_sums[name] for name in names]


def rotations_left(model: FactorModel, table: ParameterTable, theta: Array) -> Array:
    """The directions (r, q) in which a zero pattern still lets the factors rotate."""
    return free_rotations(table, theta, is_pattern=not model.is_text and len(table.groups) == 1)
