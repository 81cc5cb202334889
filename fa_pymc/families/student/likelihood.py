"""The t log-likelihood of rows in groups, which share one ν.

Its gradient in μ and Σ is the Gaussian one, once each row's residual is multiplied by the root of
its weight. So the Gaussian code does the work, on such a weighted `Stack`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.standardized import Stack, Standardized, find_patterns
from fa_pymc.families.student.tails import LEAST_NU, MOST_NU, NU_PRIOR, Distances, best_nu
from fa_pymc.gaussian.likelihood import condition, split_rows
from fa_pymc.gaussian.objective import GaussianLikelihood
from fa_pymc.inference.row_scores import cell_scores, solve_rows
from fa_pymc.optimize.derivatives import derivatives_by_group
from fa_pymc.optimize.problem import Objective
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Gamma
from fa_pymc.spec.table import ParameterTable


def stack_of_rows(rows: Array, units: Standardized) -> Stack:
    """Rows (n, p) with NaN on the scale of `units`, each standing for itself."""
    observed, missingness, counts = find_patterns(~np.isnan(rows))
    values = np.nan_to_num((rows - units.center) / units.scale)
    return Stack(values, np.ones(len(rows)), missingness, 1.0 * observed, 1.0 * counts)


def weighted(stack: Stack, weights: Array) -> Stack:
    roots = np.sqrt(weights)
    return stack._replace(values=stack.values * roots[:, None], mean_weights=roots)


@dataclass(frozen=True, eq=False)
class StudentTerms:
    """Each group's rows at its own μ and Σ. `log_dets` are the sums over them of log|Σ|."""

    stacks: Sequence[Stack]
    distances: list[Distances]
    log_dets: list[float]
    nu: float

    @classmethod
    def at(
        cls,
        stacks: Sequence[Stack],
        points: Sequence[Point],
        nu: float | None = None,
        has_prior: bool = False,
    ) -> "StudentTerms":
        """By default at the ν that is best for these points."""
        distances, log_dets = [], []
        for stack, point in zip(stacks, points):
            parts = condition(point.loadings, point.uniquenesses, stack.observed)
            residuals = stack.residuals(point.mean)
            squared = split_rows(residuals, point.loadings, parts, stack.missingness)[2]
            distances.append(Distances(squared, stack.observed.sum(axis=1)[stack.missingness]))
            log_dets.append(float(stack.counts @ parts.log_det))
        if nu is None:
            nu = best_nu(Distances(*map(np.concatenate, zip(*distances))), has_prior)
        return cls(stacks, distances, log_dets, nu)

    @property
    def log_likelihoods(self) -> Array:
        """(groups,)."""
        of_rows = [own.log_density(self.nu).sum() for own in self.distances]
        return np.array(of_rows) - np.array(self.log_dets) / 2

    @property
    def slope(self) -> float:
        """The derivative of ℓ in log ν."""
        return float(sum(own.slopes(self.nu).sum() for own in self.distances))

    @cached_property
    def weights(self) -> list[Array]:
        return [own.weights(self.nu) for own in self.distances]

    @property
    def weighted_stacks(self) -> tuple[Stack, ...]:
        return tuple(map(weighted, self.stacks, self.weights))


class Curvatures(NamedTuple):
    """Minus the Hessian (q, q) of ℓ, and Σᵢ sᵢsᵢᵀ over the rows' scores s."""

    information: Array
    score_covariance: Array


@dataclass(frozen=True)
class ReciprocalPrior:
    """The prior density of ν as a function of 1/ν, with no Jacobian: the mode is that of ν."""

    of_nu: Gamma

    def log_density(self, reciprocals: Array) -> Array:
        return self.of_nu.log_density(1 / reciprocals)

    def gradient(self, reciprocals: Array) -> Array:
        nu = 1 / reciprocals
        return -(nu**2) * self.of_nu.gradient(nu)

    def curvature(self, reciprocals: Array) -> Array:
        nu = 1 / reciprocals
        return nu**4 * self.of_nu.curvature(nu) - np.diag(2 * nu**3 * self.of_nu.gradient(nu))


@dataclass(frozen=True, eq=False)
class StudentLikelihood(Objective):
    """The t likelihood of each group's `rows`, which are in the data's units.

    The table's last cell is 1/ν. A saved fit has no rows, but only the moments in `gaussian`.
    """

    data: Standardized
    gaussian: GaussianLikelihood
    rows: tuple[Array, ...]

    bounds = (1 / MOST_NU, 1 / LEAST_NU)
    prior = ReciprocalPrior(NU_PRIOR)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.gaussian.stacks

    @cached_property
    def row_stacks(self) -> tuple[Stack, ...]:
        if not self.rows:
            raise ValueError("This needs a Student t fit's rows, which are not saved: fit again.")
        return tuple(stack_of_rows(rows, self.data) for rows in self.rows)

    def terms(self, table: ParameterTable, theta: Array) -> StudentTerms:
        return StudentTerms.at(self.row_stacks, _by_group(table, theta), nu_at(table, theta))

    def family_start(self, table: ParameterTable, structural: Array, has_prior: bool) -> Array:
        """The ν that is best for these values, if it is free."""
        points = _by_group(table.structure, structural)
        best = StudentTerms.at(self.row_stacks, points, has_prior=has_prior).nu
        return np.full(table.n_parameters - len(structural), 1 / best)

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        terms = self.terms(table, theta)
        gradient = self._reweighted(terms).value_and_gradient(table, theta)[1]
        gradient += terms.slope * _gradient_of_log_nu(table, terms.nu)
        return float(terms.log_likelihoods.sum()), gradient

    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Array:
        """The `expected` one is the Gaussian's, which is fit only for sizing steps."""
        if not expected:
            return self.curvatures(table, theta).information
        information, size = (
            self.gaussian.information(table, theta, True),
            table.structure.n_parameters,
        )
        information[size:, size:] = self.data.n_obs / self.natural_units(table, theta)[size:] ** 2
        return information

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        """The information about 1/ν is about p² per row for light tails, and ν² for heavy ones."""
        units, size = self.gaussian.natural_units(table, theta), table.structure.n_parameters
        units[size:] = theta[size:] + 1 / self.data.n_variables
        return units

    def curvatures(self, table: ParameterTable, theta: Array) -> Curvatures:
        """With e = −½ ∂d/∂θ, a row with the weight w has the score we − ½ ∂log|Σ|/∂θ.

        Holding w still gives the Gaussian information. As w moves, it takes 2w eeᵀ/(ν + d) from
        that, and ν (d − q) e/(ν + d)² from the entries between θ and log ν.
        """
        terms = self.terms(table, theta)
        nu, of_log_nu = terms.nu, _gradient_of_log_nu(table, terms.nu)
        information = self._reweighted(terms).information(table, theta)
        information -= terms.slope * np.outer(of_log_nu, of_log_nu)  # log ν is not linear in 1/ν
        score_covariance = np.zeros_like(information)
        for rows, (moves, jacobian) in zip(self.rows, derivatives_by_group(table, theta)):
            size, of_mean = len(moves.a), moves.of_mean()
            taken, products = np.zeros((2, size + 1, size + 1))
            for some in solve_rows(Chunk(rows), self.data, moves.mean, moves.covariance, size + 1):
                n_observed = np.count_nonzero(np.linalg.diagonal(some.precisions), axis=1)
                own = Distances(np.vecdot(some.residuals, some.solved), n_observed[some.pattern])
                (d, q), w = own, own.weights(nu)
                pulls = cell_scores(some._replace(precisions=0 * some.precisions[:1]), moves)  # e
                of_cells = cell_scores(some, moves) + (w - 1)[:, None] * pulls
                scores = np.column_stack([of_cells, own.slopes(nu)])
                products += scores.T @ scores
                taken[:-1, :-1] += (pulls.T * (2 * w / (nu + d))) @ pulls
                # The Gaussian information about μ counts the rows, and here must weigh them.
                excess = np.bincount(some.pattern, w - 1, len(some.precisions))
                taken[:-1, :-1] -= of_mean.T @ np.tensordot(excess, some.precisions, 1) @ of_mean
                taken[-1, :-1] += (nu * (d - q) / (nu + d) ** 2) @ pulls
                taken[-1, -1] += own.second_derivatives(nu).sum()
            taken[:-1, -1] = taken[-1, :-1]
            joint = np.vstack([np.eye(size) @ jacobian, of_log_nu])
            information -= joint.T @ taken @ joint
            score_covariance += joint.T @ products @ joint
        return Curvatures(information, score_covariance)

    def _reweighted(self, terms: StudentTerms) -> GaussianLikelihood:
        """The Gaussian likelihood that has this one's gradient in μ and Σ, where `terms` are."""
        return GaussianLikelihood(self.data, terms.weighted_stacks)


def nu_at(table: ParameterTable, theta: Array) -> float:
    return float(1 / table.values(theta)[-1])


def _gradient_of_log_nu(table: ParameterTable, nu: float) -> Array:
    is_own = np.arange(table.n_parameters) == table.index[-1]
    return -nu * table.coefficient[-1] * is_own


def _by_group(table: ParameterTable, theta: Array) -> list[Point]:
    points = table.points(theta)
    return [points.take(group) for group in range(len(table.groups))]
