"""Each row's likelihood under each draw, with its factors integrated out; and draws of the factors.

The quadrature's nodes are placed once, about each row's posterior mode under the draws' mean. A
fine rule is too slow for every draw, so a coarse one is corrected by its mean error on a few draws.
"""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, roots_hermitenorm

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.threads import sharing_cores
from fa_pymc.families.ordinal.kernel_inputs import Rows
from fa_pymc.families.ordinal.kernels import add_log_probabilities, redraw_factors
from fa_pymc.families.ordinal.normal_integrals import LOG_ROOT_TWO_PI
from fa_pymc.families.ordinal.scores import Answers, posterior_modes
from fa_pymc.rotation.orientation import consensus, procrustes
from fa_pymc.spec.point import Point

FINE_NODES, MOST_COARSE_NODES = 1024, 128
MOST_PER_FACTOR = 41
WORK = 5e4  # cells times nodes, for each draw: no more than a sweep of the sampler costs
N_CHECKED = 8  # draws
PREDICTORS_AT_ONCE, DRAWS_AT_ONCE = 2**20, 200
WIDENING = 1.1  # of quasi-random nodes, since a row's posterior has longer tails than a normal
N_STREAMS = 8  # runs of consecutive draws, which are worked through side by side
FIRST_STEPS, STEPS = 100, 4  # for the factors of a stream's first draw, and of each later one
OVERRELAXATION = -0.5  # the correlation of successive draws of the factors (Adler, 1981)


class Rule(NamedTuple):
    """∫ g(u) du is about (2π)^(k/2) Σ exp(`log_weights`) g(`nodes`)."""

    nodes: Array
    log_weights: Array

    @classmethod
    def for_normal(cls, nodes: Array, weights: Array) -> "Rule":
        """Convert a rule for expectations under the standard normal."""
        log_weights = np.log(weights / weights.sum()) + np.vecdot(nodes, nodes) / 2
        return cls(np.ascontiguousarray(nodes, dtype=float), log_weights)


class _Nodes(NamedTuple):
    """A rule's m nodes for each of n `rows`, with the factors' density among their weights."""

    rows: Rows
    regressors: Array  # (k + q, n × m): the factors at each node, and then any covariates
    log_weights: Array  # (n, m)

    @classmethod
    def placed(cls, rows: Rows, rule: Rule, modes: Array, roots: Array, given: Array) -> "_Nodes":
        """The node u is at the factors mode + root u."""
        factors = modes[:, None] + rule.nodes @ roots.mT
        log_volumes = np.log(np.linalg.diagonal(roots)).sum(axis=-1, keepdims=True)
        log_weights = rule.log_weights - np.vecdot(factors, factors) / 2 + log_volumes
        regressors = np.dstack([factors, np.repeat(given[:, None], len(rule.nodes), axis=1)])
        regressors = regressors.reshape(log_weights.size, regressors.shape[-1])
        return cls(rows, np.ascontiguousarray(regressors.T), log_weights)

    def integrate(self, points: Point, cuts: Array) -> Array:
        """The rows' log-likelihoods (s, n). The `points` have loadings on all the regressors."""
        rows, spreads = self.rows, np.sqrt(points.uniquenesses)

        def for_draw(draw: int) -> Array:
            logs, spread = self.log_weights.copy(), spreads[draw]
            predictors = points.loadings[draw] / spread[:, None] @ self.regressors
            add_log_probabilities(
                rows.answers,
                rows.residuals(points.mean[draw], spread),
                predictors.reshape(len(spread), *logs.shape),
                _in_residual_units(cuts[draw], points.take(draw)),
                logs,
            )
            highest = np.asfortranarray(logs).max(axis=1)
            return highest + np.log(np.exp(logs - highest[:, None]) @ np.ones(logs.shape[1]))

        with sharing_cores(
            len(cuts), None, rows.values.shape[1] * self.log_weights.size
        ) as for_each:
            found = np.array(for_each(for_draw))
        is_continuous = ~np.isnan(rows.values) & ~rows.is_ordinal
        return found - (np.log(spreads) + LOG_ROOT_TWO_PI) @ is_continuous.T


def row_log_likelihoods(
    rows: Rows, points: Point, cuts: Array, covariates: tuple[int, ...] = ()
) -> tuple[Array, float]:
    """The log-likelihoods (s, n) given any `covariates`, and their root mean square error."""
    values, inverse = np.unique(np.nan_to_num(rows.values, nan=np.inf), axis=0, return_inverse=True)
    values, columns = np.where(np.isinf(values), np.nan, values), list(covariates)
    given = values[:, columns] - points.mean[0, columns]  # whose means are the same in every draw
    values[:, columns] = np.nan
    rows, (loadings, slopes) = Rows(values, rows.is_ordinal), _given(points.loadings, columns)
    size, p, k = loadings.shape
    center = consensus(loadings)
    loadings = np.concatenate([loadings @ procrustes(loadings, center), slopes], axis=-1)
    typical = Point(center, points.uniquenesses.mean(axis=0), points.mean.mean(axis=0))
    answers = Answers.of(rows.values, cuts.mean(axis=0), rows.is_ordinal)
    shifts = np.nan_to_num(given) @ slopes.mean(axis=0).T
    shifted = Answers(answers.lower - shifts, answers.upper - shifts)
    modes, curvatures = posterior_modes(shifted, typical)
    roots = np.linalg.cholesky(np.linalg.inv(curvatures))
    points = points._replace(loadings=loadings)

    def integrate(draws: Array, rule: Rule) -> Array:
        found = np.empty((len(draws), len(values)))
        with progress.task("Integrating out the factors", "integrals", total=found.size) as task:
            for some in batches(len(values), p * len(rule.nodes), PREDICTORS_AT_ONCE):
                own = Rows(values[some], rows.is_ordinal)
                nodes = _Nodes.placed(
                    own, rule, modes[some], roots[some], np.nan_to_num(given[some])
                )
                for batch in batches(len(draws), 1, DRAWS_AT_ONCE):
                    at = draws[batch]
                    found[np.ix_(batch, some)] = nodes.integrate(points.take(at), cuts[at])
                    task.advance(len(batch) * len(some))
        return found

    found = integrate(np.arange(size), coarse_rule(k, min(WORK / values.size, MOST_COARSE_NODES)))
    checked = np.unique(np.linspace(0, size - 1, N_CHECKED).astype(int))
    errors = integrate(checked, fine_rule(k)) - found[checked]
    found += errors.mean(axis=0)
    found[:, np.isnan(given).any(axis=1)] = np.nan
    return found[:, inverse], float(np.sqrt(np.nan_to_num(errors.var(axis=0))[inverse].mean()))


def _in_residual_units(cuts: Array, point: Point) -> Array:
    """The cuts about each response's mean, in units of √ψ, as the kernels take them."""
    return np.ascontiguousarray((cuts - point.mean[:, None]) / np.sqrt(point.uniquenesses)[:, None])


def _given(loadings: Array, covariates: list[int]) -> tuple[Array, Array]:
    """The loadings (s, p, k − q) on what q covariates leave of the factors, and the slopes on them.

    A covariate has no residual, so it fixes one direction of the factors.
    """
    if not covariates:
        return loadings, loadings[..., :0]
    theirs = loadings[:, covariates]
    others = np.linalg.svd(theirs).Vh[:, len(covariates) :].mT
    return loadings @ others, loadings @ np.linalg.pinv(theirs)


def coarse_rule(k: int, n_nodes: float) -> Rule:
    """Gauss–Hermite; or if three nodes a factor are too many, the 2k nodes that suit cubics."""
    if k <= 3 or 3**k <= n_nodes:
        least = {1: 11, 2: 5}.get(k, 3)
        return _gauss_hermite(k, max(int(n_nodes ** (1 / max(k, 1))), least))
    return Rule.for_normal(np.sqrt(k) * np.vstack([np.eye(k), -np.eye(k)]), np.ones(2 * k))


def fine_rule(k: int) -> Rule:
    """Gauss–Hermite for up to four factors, and beyond that Sobol's points in mirrored pairs."""
    if k <= 4:
        return _gauss_hermite(k, round(FINE_NODES ** (1 / max(k, 1))))
    from scipy.stats import qmc

    half = ndtri(qmc.Sobol(k, rng=0).random(FINE_NODES // 2))
    rule = Rule.for_normal(np.vstack([half, -half]), np.ones(FINE_NODES))
    return Rule(WIDENING * rule.nodes, rule.log_weights + k * np.log(WIDENING))


def _gauss_hermite(k: int, per_factor: int) -> Rule:
    nodes, weights = roots_hermitenorm(min(per_factor, MOST_PER_FACTOR))
    grid = np.array(list(product(range(len(nodes)), repeat=k)), dtype=int)
    return Rule.for_normal(nodes[grid], weights[grid].prod(axis=1))


def draw_row_factors(rows: Rows, points: Point, cuts: Array, rng: np.random.Generator) -> Array:
    """Draw each row's factors (s, n, k), given each of the `points`.

    They have no direct draw, so a few Gibbs steps are taken from those for the draw before. Once
    the draws are rotated alike that start is nearly a draw already, since the parameters are much
    more precise than any row's factors.
    """
    (size, _, k), n = points.loadings.shape, len(rows.values)
    found, (observed, missingness) = np.zeros((size, n, k)), rows.patterns
    if not k:
        return found
    rotations = procrustes(points.loadings, consensus(points.loadings))
    streams = np.array_split(np.arange(size), min(N_STREAMS, size))
    rngs = rng.spawn(len(streams))

    def advance(stream: int, step: int) -> None:
        if step >= len(streams[stream]):
            return
        draw = streams[stream][step]
        spread = np.sqrt(points.uniquenesses[draw])
        slopes = np.ascontiguousarray(points.loadings[draw] @ rotations[draw] / spread[:, None])
        information = np.eye(k) + (slopes.T * observed[:, None, :]) @ slopes
        given = (
            rows.answers,
            rows.residuals(points.mean[draw], spread),
            slopes,
            _in_residual_units(cuts[draw], points.take(draw)),
            np.ascontiguousarray(np.linalg.inv(np.linalg.cholesky(information)).mT),
            missingness,
        )
        if step:
            found[draw] = found[draw - 1]
        # The first step keeps nothing of the start, which may contradict a covariate.
        for persistence in [0.0] + [OVERRELAXATION] * ((STEPS if step else FIRST_STEPS) - 1):
            redraw_factors(*given, persistence, found[draw], rngs[stream])

    with (
        sharing_cores(len(streams), None, rows.values.size) as for_streams,
        progress.task("Drawing factors", "steps", total=len(streams[0])) as task,
    ):
        for step in range(len(streams[0])):
            for_streams(partial(advance, step=step))
            task.advance()
    return found @ rotations.mT
