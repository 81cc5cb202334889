"""The t likelihood as a function of a table's θ, with ν at its best value for each θ."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.standardized import Stack
from fa_pymc.families.student.likelihood import StudentTerms, stack_of_rows
from fa_pymc.families.student.tails import LEAST_NU, MOST_NU, NU_PRIOR, Distances
from fa_pymc.inference.row_scores import cell_scores, solve_rows
from fa_pymc.optimize.problem import ConstrainedProblem


class Curvatures(NamedTuple):
    """Over θ and then log ν (q + 1, q + 1): minus the Hessian of ℓ, and Σᵢ sᵢsᵢᵀ for scores s."""

    information: Array
    score_covariance: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class StudentProblem(ConstrainedProblem):
    """`rows` are each group's, in the data's units. Exploratory models take this route too."""

    rows: tuple[Array, ...]

    @classmethod
    def of(cls, normal: ConstrainedProblem, rows: tuple[Array, ...]) -> "StudentProblem":
        return cls(**_fields_of(normal), rows=rows)

    def for_mode(self) -> "StudentProblem":
        return self.of(super().for_mode(), self.rows)

    def for_center(self) -> "StudentProblem":
        return self.of(super().for_center(), self.rows)

    @cached_property
    def row_stacks(self) -> tuple[Stack, ...]:
        return tuple(stack_of_rows(rows, self.data) for rows in self.rows)

    def terms(self, theta: Array, nu: float | None = None) -> StudentTerms:
        points = self.table.points(theta)
        by_group = [points.take(group) for group in range(len(self.rows))]
        return StudentTerms.at(self.row_stacks, by_group, nu, has_prior=self.priors is not None)

    def reweighted(self, terms: StudentTerms) -> ConstrainedProblem:
        """The Gaussian problem that has this one's gradient at the θ of `terms`."""
        return replace(ConstrainedProblem(**_fields_of(self)), stacks=terms.weighted_stacks)

    def log_likelihood(self, theta: Array) -> tuple[float, Array]:
        """With priors, ν's is part of it. Since ν is at a maximum, it adds no gradient."""
        terms = self.terms(theta)
        return self.height(terms), self.reweighted(terms).log_likelihood(theta)[1]

    def height(self, terms: StudentTerms) -> float:
        of_prior = 0.0 if self.priors is None else NU_PRIOR.log_density(np.array([terms.nu]))
        return float(terms.log_likelihoods.sum() + of_prior)

    def information(self, theta: Array, expected: bool = False) -> Array:
        """With ν following θ. The `expected` one is the Gaussian's, fit only for sizing steps."""
        if expected:
            return super().information(theta, expected=True)
        terms = self.terms(theta)
        joint = self.curvatures(theta, terms).information
        of_theta, mixed, of_nu = joint[:-1, :-1], joint[-1, :-1], joint[-1, -1]
        if self.priors is not None:
            of_nu += NU_PRIOR.rate * terms.nu
        if terms.nu in (LEAST_NU, MOST_NU) or of_nu <= 0:
            return of_theta
        return of_theta - np.outer(mixed, mixed) / of_nu

    def curvatures(self, theta: Array, terms: StudentTerms) -> Curvatures:
        """With e = −½ ∂d/∂θ, a row with the weight w has the score we − ½ ∂log|Σ|/∂θ.

        Holding w still gives the Gaussian information. As w moves, it takes 2w eeᵀ/(ν + d) from
        that, and ν (d − q) e/(ν + d)² from the entries between θ and log ν.
        """
        from scipy.linalg import block_diag

        nu = terms.nu
        information = np.pad(self.reweighted(terms).information(theta), (0, 1))
        score_covariance = np.zeros_like(information)
        for rows, (moves, jacobian) in zip(self.rows, self.derivatives(theta)):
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
            joint = block_diag(jacobian, 1)
            information -= joint.T @ taken @ joint
            score_covariance += joint.T @ products @ joint
        return Curvatures(information, score_covariance)


def _fields_of(problem: ConstrainedProblem) -> dict:
    return {field.name: getattr(problem, field.name) for field in fields(ConstrainedProblem)}
