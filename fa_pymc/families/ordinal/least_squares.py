"""Diagonally weighted least squares: F = Σ w (observed − implied)², over each group's statistics.

An ordinal item's scale factor s and its uniqueness both stay in θ, and s²Σⱼⱼ = 1 is a constraint.
The delta parameterisation fixes s, and the theta parameterisation the uniqueness. The constraint is
held by the method of multipliers, which has nothing to do while the uniqueness is free to follow.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.families.ordinal.conditional import given_covariates
from fa_pymc.families.ordinal.implied import Implied, own_scale
from fa_pymc.families.ordinal.observed import Sample
from fa_pymc.families.ordinal.thresholds_and_scales import scales_of
from fa_pymc.optimize.blocks import Matrix, as_dense, chained, rescaled, stacked, sum_of_blocks
from fa_pymc.optimize.problem import Objective, Problem
from fa_pymc.spec.syntax import SCALE, THRESHOLD
from fa_pymc.spec.table import ParameterTable

PENALTY_GROWTH = 10  # of the constraints' weight, each time that they are violated
MAX_PENALTY = 1e3  # beyond this, the valley along them is too narrow to climb


@dataclass(frozen=True, eq=False)
class LeastSquares(Objective):
    """−nF/2, in place of a log-likelihood. `latent` has the moments of the latent responses.

    With d = 1 − s²Σⱼⱼ, each constraint adds `penalty` · d² + 2 · `multipliers` · d to its group's
    F. A table that says nothing of the means has free intercepts, so an item's adds its square.
    """

    data: Standardized
    latent: GroupedMoments
    samples: tuple[Sample, ...]
    multipliers: Array  # (groups, p)
    penalty: float = 1.0

    name = "objective"
    is_conditional = True

    @classmethod
    def of(cls, labels: Names, samples: tuple[Sample, ...]) -> "LeastSquares":
        latent = GroupedMoments({label: one.latent_moments for label, one in zip(labels, samples)})
        multipliers = np.zeros((len(samples), len(latent.pooled.names)))
        return cls(latent.pooled.standardized, latent, samples, multipliers)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.latent.stacks

    @property
    def log_jacobian(self) -> float:
        return 0.0

    @cached_property
    def sizes(self) -> Array:
        """Each group's part of n: in proportion to one less than its rows, as in lavaan."""
        sizes = np.array([sample.statistics.n_obs - 1 for sample in self.samples])
        return self.data.n_obs * sizes / sizes.sum()

    def implied(self, table: ParameterTable, theta: Array) -> list[Implied]:
        return Implied.by_group(self.samples, self.data, table, theta)

    def values_by_group(self, table: ParameterTable, theta: Array) -> Array:
        """Each group's part of −nF/2, without the constraints."""
        squares = [one.sample.weights @ one.residuals**2 for one in self.implied(table, theta)]
        return -self.sizes * squares / 2

    def violations(self, table: ParameterTable, theta: Array) -> Array:
        """The violations d (groups, p) of the constraints, and 0 where there is no constraint."""
        found = np.zeros(self.multipliers.shape)
        for own, one in zip(found, self.implied(table, theta)):
            own[_items(one.sample)] = one.residuals[one.sample.is_unit]
        return found

    def updated(self, table: ParameterTable, theta: Array) -> "LeastSquares":
        """The next objective of the method of multipliers, once this one's maximum is θ."""
        return replace(
            self,
            multipliers=self.multipliers + self.penalty * self.violations(table, theta),
            penalty=min(PENALTY_GROWTH * self.penalty, MAX_PENALTY),
        )

    def family_start(self, table: ParameterTable, structural: Array, has_prior: bool) -> Array:
        """Scale factors that give the variance 1, and the thresholds that are best for those."""
        if len(structural) == table.n_parameters:
            return np.empty(0)
        (op, group, row, number), matrices = table.cells, table.structure.matrices(structural)
        origins = np.array([own_scale(sample, self.data)[1] for sample in self.samples])
        matrices = given_covariates(table, matrices, origins)
        values, weights = np.zeros(len(op)), np.ones(len(op))
        values[op == SCALE] = matrices.variances()[group[op == SCALE], row[op == SCALE]] ** -0.5
        scales = scales_of(table, table.values(table.nearest_theta(values)))[..., None]
        observed = np.array([one.by_threshold(one.observed) for one in self.samples])
        precisions = np.array(
            [one.by_threshold(one.weights) * one.statistics.n_obs for one in self.samples]
        )
        cuts = op == THRESHOLD
        places = group[cuts], row[cuts], number[cuts]
        values[cuts] = (observed / scales + table.restricts_means * matrices.mean()[..., None])[
            places
        ]
        weights[cuts] = (precisions * scales**2)[places]
        own = slice(len(structural), None)
        return table.sum_by_parameter(weights * values)[own] / table.sum_by_parameter(weights)[own]

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        value, gradient = 0.0, np.zeros(len(theta))
        for group, one in enumerate(self.implied(table, theta)):
            weights, pull = self._terms(table, group)
            value -= float((weights * one.residuals / 2 + pull) @ one.residuals)
            gradient += one.gradient(weights * one.residuals + pull) @ one.in_theta
        return value, gradient

    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Matrix:
        """nΔᵀWΔ, for the Jacobian Δ; unless `expected`, less the residuals' second-order term."""
        blocks, implied = [], self.implied(table, theta)
        for group, one in enumerate(implied):
            weights, pull = self._terms(table, group)
            weighted = rescaled(one.free_jacobian, rows=np.sqrt(weights))
            of_cells = as_dense(weighted.T @ weighted)
            if not expected:
                of_cells -= one.bending(weights * one.residuals + pull)
            blocks.append(of_cells)
        return sum_of_blocks(blocks, [one.in_theta for one in implied])

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        """F has about the same curvature in every standardised cell, whatever the uniquenesses."""
        shares = self.sizes[table.cells.group] / self.data.n_obs
        return table.sum_by_parameter(table.coefficient * shares) ** -0.5

    def constraint_normals(self, table: ParameterTable, theta: Array) -> Matrix:
        return stacked([held_normals(one) for one in self.implied(table, theta)])

    def _terms(self, table: ParameterTable, group: int) -> tuple[Array, Array]:
        """The weights of a group's squared residuals, and of the residuals themselves."""
        sample, size = self.samples[group], self.sizes[group]
        weights, pull = sample.weights + is_held(sample, table), np.zeros(len(sample.weights))
        weights[sample.is_unit] = self.penalty
        pull[sample.is_unit] = self.multipliers[group, _items(sample)]
        return size * weights, size * pull


def is_held(sample: Sample, table: ParameterTable) -> Array:
    """True for the entries that are constraints: items' variances, and any free means."""
    return sample.is_unit if table.restricts_means else sample.is_unit | sample.is_origin


def held_normals(one: Implied) -> Matrix:
    """The gradients (constraints, q) of a group's constraints."""
    return chained(as_dense(one.free_jacobian[is_held(one.sample, one.table)]), one.in_theta)


def _items(sample: Sample) -> Array:
    return sample.layout.variables[sample.statistics.margins.is_ordinal]


def searched(problem: Problem[LeastSquares]) -> Problem[LeastSquares]:
    """The problem to climb. For standard responses, the best thresholds are known beforehand."""
    if problem.table.restricts_means:
        return problem
    return replace(problem, scaling=problem.scaling.structure)
