"""The t log-likelihood of rows in groups, which share one ν.

Its gradient in μ and Σ is the Gaussian one, once each row's residual is multiplied by the root of
its weight. So the Gaussian code does the work, on such a weighted `Stack`.

Given any covariates, the other variables are t, and the covariates count as normal at their fixed
moments (see `inference.covariates`). A row's distance is then the whole one less that of its
covariates, which no parameter moves. So only d and q change, and none of the derivatives of d.

Last come the t models that a fit is tested against: with any scale matrix, or a diagonal one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import eye_array
from scipy.special import polygamma

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.standardized import Stack, Standardized
from fa_pymc.data.tolerances import SINGULAR
from fa_pymc.families.student.tails import LEAST_NU, MOST_NU, Distances, best_nu, nu_prior
from fa_pymc.gaussian.likelihood import condition, evaluate, score_matrix, split_rows
from fa_pymc.gaussian.objective import GaussianLikelihood, gaussian_derivatives, observed_precisions
from fa_pymc.gaussian.rows import stack_of_rows
from fa_pymc.inference.row_scores import SolvedRows, cell_scores, score_products, solve_rows
from fa_pymc.inference.score_sums import ScoreSums, covariance_of
from fa_pymc.optimize.blocks import SHARED, Matrix, as_dense, diagonalize, stacked, sum_of_blocks
from fa_pymc.optimize.boundary import BOUND_MARGIN
from fa_pymc.optimize.derivatives import CellDerivatives, derivatives_by_group
from fa_pymc.optimize.problem import Objective
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.point import Point
from fa_pymc.spec.priors import Gamma, Priors
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT
from fa_pymc.spec.table import Cells, ParameterTable
from fa_pymc.spec.tabulated import Rescaled

MOST_STEPS = 1000
EM_TOLERANCE = 1e-10  # a step that gains less than this in ℓ per row is the last


def weighted(stack: Stack, weights: Array) -> Stack:
    roots = np.sqrt(weights)
    return stack._replace(
        values=stack.values * roots[:, None], mean_weights=stack.mean_weights * roots
    )


@dataclass(frozen=True, eq=False)
class StudentTerms:
    """Each group's rows at its own μ and Σ. `log_dets` are the sums over them of log|Σ|.

    A row counts as often as the square of its `mean_weights` says: that is its sampling weight.
    The `distances` are given the `covariates`, whose own are the `covariate_distances`.
    """

    stacks: Sequence[Stack]
    distances: list[Distances]
    log_dets: list[float]
    nu: float
    covariates: tuple[int, ...]
    covariate_distances: list[Array]

    @classmethod
    def at(
        cls,
        stacks: Sequence[Stack],
        points: Sequence[Point],
        covariates: tuple[int, ...],
        nu: float | None = None,
        has_prior: bool = False,
    ) -> "StudentTerms":
        """The terms at these points, and by default at the ν that is best for them."""
        distances, log_dets, of_covariates = [], [], []
        for stack, point in zip(stacks, points):
            parts = condition(point.loadings, point.uniquenesses, stack.observed)
            residuals = stack.residuals(point.mean)
            squared = split_rows(residuals, point.loadings, parts, stack.missingness)[2]
            given = point.take(np.array(covariates, dtype=int))
            covariance = given.loadings @ given.loadings.T + np.diag(given.uniquenesses)
            own = _squared_distances(residuals[:, covariates], covariance)
            n_outcomes = stack.observed.sum(axis=1)[stack.missingness] - len(covariates)
            distances.append(Distances((squared - own) / stack.mean_weights**2, n_outcomes))
            of_covariates.append(own / stack.mean_weights**2)
            log_dets.append(float(stack.counts @ parts.log_det))
        if nu is None:
            counts = np.concatenate([stack.mean_weights**2 for stack in stacks])
            nu = best_nu(Distances(*map(np.concatenate, zip(*distances))), has_prior, counts)
        return cls(stacks, distances, log_dets, nu, covariates, of_covariates)

    @property
    def log_likelihoods(self) -> Array:
        """Each group's log-likelihood (groups,)."""
        constant = len(self.covariates) * np.log(2 * np.pi)
        of_rows = [
            stack.mean_weights**2 @ (own.log_density(self.nu) - (given + constant) / 2)
            for stack, own, given in zip(self.stacks, self.distances, self.covariate_distances)
        ]
        return np.array(of_rows) - np.array(self.log_dets) / 2

    @property
    def slope(self) -> float:
        """The derivative of ℓ in log ν."""
        groups = zip(self.stacks, self.distances)
        return float(sum(stack.mean_weights**2 @ own.slopes(self.nu) for stack, own in groups))

    @cached_property
    def weights(self) -> list[Array]:
        return [own.weights(self.nu) for own in self.distances]

    @property
    def weighted_stacks(self) -> tuple[Stack, ...]:
        return tuple(map(weighted, self.stacks, self.weights))


@dataclass(frozen=True)
class ReciprocalPrior:
    """The prior density of ν as a function of 1/ν, with no Jacobian: the mode is that of ν."""

    of_nu: Gamma | Rescaled

    @property
    def support(self) -> tuple[float, float]:
        """Where a mode may lie."""
        lower, upper = self.of_nu.support
        least, most = lower * (1 + BOUND_MARGIN), upper * (1 - BOUND_MARGIN)
        return 1 / min(most, MOST_NU), 1 / max(least, LEAST_NU)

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

    `row_weights` are their sampling weights, or ones, and `row_clusters` any clusters' codes.
    The table's last cell is 1/ν. A saved fit has no rows, but only the moments in `gaussian`.
    """

    data: Standardized
    gaussian: GaussianLikelihood
    rows: tuple[Array, ...]
    row_weights: tuple[Array, ...] = ()
    row_clusters: tuple[Array | None, ...] = ()

    bounds = (1 / MOST_NU, 1 / LEAST_NU)

    def prior(self, priors: Priors) -> ReciprocalPrior:
        return ReciprocalPrior(nu_prior(priors))

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.gaussian.stacks

    @cached_property
    def row_stacks(self) -> tuple[Stack, ...]:
        """Each group's standardised rows, each of which counts as its sampling weight says."""
        if not self.rows:
            raise ValueError(
                "This needs the raw data, which a saved Student t fit does not keep. Fit the model "
                "again."
            )
        stacks = []
        for rows, weights in zip(self.rows, self.row_weights):
            stack = stack_of_rows((rows - self.data.center) / self.data.scale)
            counts = np.bincount(stack.missingness, weights)
            stacks.append(weighted(stack._replace(counts=counts), weights))
        return tuple(stacks)

    def terms(self, table: ParameterTable, theta: Array) -> StudentTerms:
        points = _by_group(table, theta)
        return StudentTerms.at(self.row_stacks, points, table.covariates, nu_at(table, theta))

    def family_start(self, table: ParameterTable, structural: Array, has_prior: bool) -> Array:
        """The ν that is best for these values, if it is free."""
        points = _by_group(table.structure, structural)
        best = StudentTerms.at(self.row_stacks, points, table.covariates, has_prior=has_prior).nu
        return np.full(table.n_parameters - len(structural), 1 / best)

    def value_and_gradient(self, table: ParameterTable, theta: Array) -> tuple[float, Array]:
        terms = self.terms(table, theta)
        reweighted = GaussianLikelihood(self.data, terms.weighted_stacks)
        gradient = reweighted.value_and_gradient(table, theta)[1]
        gradient += terms.slope * _gradient_of_log_nu(table, theta)
        return float(terms.log_likelihoods.sum()), gradient

    def information(self, table: ParameterTable, theta: Array, expected: bool = False) -> Matrix:
        """The `expected` information is the Gaussian one, which serves only to size steps."""
        if not expected:
            terms = self.terms(table, theta)
            by_group, jacobians = zip(*_moves_by_group(table, theta))
            blocks = [self.cell_information(terms, *own) for own in enumerate(by_group)]
            blocks[0][-1, -1] -= terms.slope  # since log ν is not linear in 1/ν
            return sum_of_blocks(blocks, jacobians)
        information = as_dense(self.gaussian.information(table, theta, True))
        size = table.structure.n_parameters
        information[size:, size:] = self.data.n_obs / self.natural_units(table, theta)[size:] ** 2
        return information

    def natural_units(self, table: ParameterTable, theta: Array) -> Array:
        """The information about 1/ν is about p² per row for light tails, and ν² for heavy ones."""
        units, size = self.gaussian.natural_units(table, theta), table.structure.n_parameters
        units[size:] = theta[size:] + 1 / self.data.n_variables
        return units

    def score_covariance(self, table: ParameterTable, theta: Array) -> Matrix:
        """The covariance (q, q) of the score, as the rows show it."""
        terms = self.terms(table, theta)
        by_group = (
            (self.cell_score_covariance(terms, group, moves), jacobian)
            for group, (moves, jacobian) in enumerate(_moves_by_group(table, theta))
        )
        return covariance_of(by_group)

    # The next three are for one group, over some cells and then log ν.

    def cell_score_covariance(
        self, terms: StudentTerms, group: int, moves: CellDerivatives
    ) -> ScoreSums:
        scores = partial(row_scores, terms.nu, terms.covariates)
        return score_products(self._chunk(group), self.data, moves, scores)

    def cell_information(self, terms: StudentTerms, group: int, moves: CellDerivatives) -> Array:
        """The observed information, in the terms of `row_scores`.

        Holding w fixed gives the Gaussian information. As w moves, it takes 2w eeᵀ/(ν + d) from
        that, and ν (d − q) e/(ν + d)² from the entries between the cells and log ν.
        """
        nu, size, of_mean = terms.nu, len(moves.a), moves.of_mean()
        information = np.pad(gaussian_derivatives(terms.weighted_stacks[group], moves)[1], (0, 1))
        for rows in solve_rows(self._chunk(group), self.data, moves.mean, moves.covariance, size):
            distances = _distances(rows, moves, terms.covariates)
            e = _distance_gradients(rows, moves)
            (d, q), w = distances, distances.weights(nu)
            information[:-1, :-1] -= (e.T * (2 * rows.weights * w / (nu + d))) @ e
            # The Gaussian information about μ counts the rows, and here must weigh them.
            excess = np.bincount(rows.pattern, rows.weights * (w - 1), len(rows.precisions))
            information[:-1, :-1] += of_mean.T @ np.tensordot(excess, rows.precisions, 1) @ of_mean
            information[-1, :-1] -= (rows.weights * nu * (d - q) / (nu + d) ** 2) @ e
            information[-1, -1] -= rows.weights @ distances.second_derivatives(nu)
        information[:-1, -1] = information[-1, :-1]
        return information

    def expected_derivatives(
        self, terms: StudentTerms, group: int, moves: CellDerivatives
    ) -> tuple[Array, Array]:
        """The score, and the expected information of Lange, Little and Taylor (1989).

        With t = tr(K ∂Σ), a row that has q values gives (ν + q)/(ν + q + 2) of the Gaussian
        information less ttᵀ/2(ν + q + 2), and −νt/(ν + q)(ν + q + 2) between the cells and log ν.
        """
        nu, stack = terms.nu, terms.stacks[group]
        of_cells = gaussian_derivatives(terms.weighted_stacks[group], moves, expected=True)[0]
        of_nu = stack.mean_weights**2 @ terms.distances[group].slopes(nu)

        q, no_mean = stack.observed.sum(axis=1) - len(terms.covariates), np.zeros(len(moves.mean))
        shares = stack.counts / (nu + q + 2)
        shrunk = stack._replace(counts=shares * (nu + q))
        information = np.pad(gaussian_derivatives(shrunk, moves, expected=True)[1], (0, 1))
        precisions = observed_precisions(moves.covariance, stack.observed)
        traces = np.array([moves.gradient(precision, no_mean) for precision in precisions])
        information[:-1, :-1] -= (traces.T * shares / 2) @ traces
        information[-1, :-1] = information[:-1, -1] = -(shares * nu / (nu + q)) @ traces
        of_constant = (polygamma(1, nu / 2) - polygamma(1, (nu + q) / 2)) / 4
        of_distance = q * (nu + q + 4) / (2 * nu * (nu + q) * (nu + q + 2))
        information[-1, -1] = nu**2 * stack.counts @ (of_constant - of_distance)
        return np.append(of_cells, of_nu), information

    def _chunk(self, group: int) -> Chunk:
        return Chunk(self.rows[group], self.row_weights[group], self.row_clusters[group])


def nu_at(table: ParameterTable, theta: Array) -> float:
    return float(1 / table.values(theta)[-1])


def row_scores(
    nu: float, covariates: tuple[int, ...], rows: SolvedRows, moves: CellDerivatives
) -> Array:
    """The scores (m, cells + 1), with that of log ν last.

    With e = −½ ∂d/∂c, a row with the weight w has the score we − ½ ∂log|Σ|/∂c.
    """
    distances = _distances(rows, moves, covariates)
    excess = (distances.weights(nu) - 1)[:, None] * _distance_gradients(rows, moves)
    return np.column_stack([cell_scores(rows, moves) + excess, distances.slopes(nu)])


def _distances(rows: SolvedRows, moves: CellDerivatives, covariates: tuple[int, ...]) -> Distances:
    n_outcomes = np.count_nonzero(np.linalg.diagonal(rows.precisions), axis=1) - len(covariates)
    covariance = moves.covariance[np.ix_(covariates, covariates)]
    given = _squared_distances(rows.residuals[:, covariates], covariance)
    return Distances(np.vecdot(rows.residuals, rows.solved) - given, n_outcomes[rows.pattern])


def _squared_distances(residuals: Array, covariance: Array) -> Array:
    return np.vecdot(residuals @ np.linalg.inv(covariance), residuals)


def _distance_gradients(rows: SolvedRows, moves: CellDerivatives) -> Array:
    """e (m, cells): the Gaussian scores without their term in log|Σ|."""
    return cell_scores(rows._replace(precisions=0 * rows.precisions[:1]), moves)


def _moves_by_group(table: ParameterTable, theta: Array) -> list[tuple[CellDerivatives, Matrix]]:
    """Each group's free cells, with the Jacobian in θ of those and then of log ν."""
    return [
        (moves, stacked([jacobian, _gradient_of_log_nu(table, theta)[None]]))
        for moves, jacobian in derivatives_by_group(table, theta)
    ]


def _gradient_of_log_nu(table: ParameterTable, theta: Array) -> Array:
    is_own = np.arange(table.n_parameters) == table.index[-1]
    return -nu_at(table, theta) * table.coefficient[-1] * is_own


def _by_group(table: ParameterTable, theta: Array) -> list[Point]:
    points = table.points(theta)
    return [points.take(group) for group in range(len(table.groups))]


class Unrestricted(NamedTuple):
    """A saturated or diagonal fit on the standardised scale. ℓ is NaN without a maximum."""

    log_likelihood: float
    means: Array  # (groups, p)
    scales: Array  # (groups, p, p)


def fit_unrestricted(
    stacks: Sequence[Stack],
    starts: Point,
    covariates: tuple[int, ...],
    diagonal: bool,
    nu: float | None,
) -> Unrestricted:
    """The maximum by EM from each group's point in `starts`; without `nu`, at the best ν.

    Dividing Σ by the mean weight, which is 1 at the maximum, makes it several times faster (Kent,
    Tyler and Vardi, 1994). The covariates keep the moments that they have in `starts`.
    """
    means, p = starts.mean.copy(), starts.mean.shape[1]
    kept = np.eye(p) if diagonal else np.ones((p, p))
    among_covariates = np.ix_(covariates, covariates)
    kept[among_covariates] = 1
    scales = kept * (
        starts.loadings @ starts.loadings.mT + starts.uniquenesses[:, None] * np.eye(p)
    )
    n_obs, value = sum(len(stack.values) for stack in stacks), -np.inf
    for _ in range(MOST_STEPS):
        points = [_as_point(mean, scale) for mean, scale in zip(means, scales)]
        if min((point.uniquenesses / point.variances()).min() for point in points) < SINGULAR:
            break
        terms = StudentTerms.at(stacks, points, covariates, nu)
        before, value = value, float(terms.log_likelihoods.sum())
        if value - before < EM_TOLERANCE * n_obs:
            return Unrestricted(value, means, scales)
        for group, (stack, point) in enumerate(zip(terms.weighted_stacks, points)):
            scale, weights = scales[group], stack.mean_weights**2
            step = scale @ evaluate(stack, point)[1].mean / weights.sum()
            updated = scale + kept * (scale @ score_matrix(stack, point) @ scale)
            updated *= stack.counts.sum() / weights.sum()
            # That has moved the covariates' moments too. They go back, along the new regressions.
            slopes = np.linalg.solve(updated[among_covariates], updated[covariates, :])
            updated += slopes.T @ (scale - updated)[among_covariates] @ slopes
            means[group] += step - step[list(covariates)] @ slopes
            scales[group] = (updated + updated.T) / 2
        progress.tick()
    return Unrestricted(np.nan, means, scales)


def unrestricted_trace(
    objective: StudentLikelihood,
    terms: StudentTerms,
    found: Unrestricted,
    diagonal: bool,
    has_nu: bool,
) -> float:
    """tr(A⁻¹B), for the observed information A and the score's covariance B, where `terms` are."""
    parts = []
    for group, (mean, scale) in enumerate(zip(found.means, found.scales)):
        observed = terms.stacks[group].observed
        outcomes = np.setdiff1d(np.flatnonzero(observed.any(axis=0)), terms.covariates)
        is_free = np.diag(observed.any(axis=0)) if diagonal else np.triu(observed.T @ observed)
        is_free[np.ix_(terms.covariates, terms.covariates)] = 0
        moves = _moments_as_cells(mean, scale, outcomes, *np.nonzero(is_free))
        information = objective.cell_information(terms, group, moves)
        parts.append((information, objective.cell_score_covariance(terms, group, moves)))

    # Each group has its own cells, and all share log ν, which comes last.
    ends = np.cumsum([len(information) - 1 for information, _ in parts])
    places = eye_array(ends[-1] + 1, ends[-1] + has_nu, format="csr")
    jacobians = [
        places[np.append(own, ends[-1])] for own in np.split(np.arange(ends[-1]), ends[:-1])
    ]
    information, covariance = (covariance_of(zip(own, jacobians)) for own in zip(*parts))
    owners = np.searchsorted(ends, np.arange(places.shape[1]), "right")
    values, axes, _ = diagonalize(information, np.where(owners < len(ends), owners, SHARED))
    return float(((covariance @ axes) * axes).sum(axis=0) @ (1 / values))


def terms_at(
    stacks: Sequence[Stack], found: Unrestricted, covariates: tuple[int, ...], nu: float | None
) -> StudentTerms:
    return StudentTerms.at(stacks, list(map(_as_point, found.means, found.scales)), covariates, nu)


def _moments_as_cells(
    mean: Array, scale: Array, outcomes: Array, first: Array, second: Array
) -> CellDerivatives:
    """The derivatives of a model without factors, in Σ[first, second] and μ[outcomes]."""
    p = len(mean)
    row, column = np.append(first, outcomes), np.append(second, outcomes)
    op = np.repeat([COVARIANCE, INTERCEPT], [len(first), len(outcomes)])
    matrices = Matrices(
        loadings=np.empty((p, 0)),
        higher_order=np.empty((0, 0)),
        disturbance_covariance=np.empty((0, 0)),
        uniquenesses=scale.diagonal(),
        residual_covariance=scale - np.diag(scale.diagonal()),
        intercepts=mean,
        factor_intercepts=np.empty(0),
    )
    return CellDerivatives.at(matrices, np.arange(p), Cells(op, np.zeros_like(row), row, column))


def _as_point(mean: Array, scale: Array) -> Point:
    """Any Σ as p factors, with half of the least eigenvalue of its correlations left for ψ."""
    spread = np.sqrt(scale.diagonal())
    values, vectors = np.linalg.eigh(scale / np.outer(spread, spread))
    share = max(values[0] / 2, 0)
    loadings = spread[:, None] * vectors * np.sqrt(np.maximum(values - share, 0))
    return Point(loadings, share * spread**2, mean.copy())
