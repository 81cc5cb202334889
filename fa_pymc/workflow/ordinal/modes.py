"""The separate modes of a posterior with ordinal items.

Mirror images, as of unlinked forms, have equal masses by symmetry. Each gets a run, and the same
share of the draws. No other mode can be weighed, so a run is only checked for having reached it.
"""

from dataclasses import replace

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.choose import family_of
from fa_pymc.families.ordinal.gibbs.likelihood import row_log_likelihoods
from fa_pymc.families.ordinal.gibbs.model import Rows
from fa_pymc.identification.equivalents import DIFFERENT, Status
from fa_pymc.model.sampler.chains import Settings
from fa_pymc.model.sampler.mixing import Modes, assess_mixing
from fa_pymc.model.sampler.mixture import NEGLIGIBLE, interleave, pooled
from fa_pymc.model.sampler.ordinal import OrdinalRun
from fa_pymc.sampling.bridge import Estimate
from fa_pymc.spec.matrices import Matrices, Reduction
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.problems import pose

LEAST_UNIQUENESS = 0.02  # of an optimum whose likelihood is taken: the quadrature needs some


def known_solutions(fit: Fit) -> list[Matrices]:
    """The estimate, its rivals, and the optima of a normal likelihood for the latent correlations.

    Least squares can have one optimum where the likelihood has several.
    """
    found = [_estimate(fit), *(_with_unit_factors(one.matrices) for one in fit.rivals.points[1:])]
    correlations = fit.problem.objective.statistics.correlations
    if np.isnan(correlations).any() or np.linalg.eigvalsh(correlations)[0] < LEAST_UNIQUENESS:
        return found
    latent = GroupedMoments.single(fit.problem.objective.statistics.latent_moments)
    problem = pose(latent, fit.model, None, LEAST_UNIQUENESS)
    rng = np.random.default_rng(0)
    optima = family_of(latent, fit.model).search(latent, fit.model, problem, None, rng).optima
    table, thetas = problem.table, [one.theta for one in optima]
    if len(thetas) > 1:
        others = [_with_unit_factors(table.matrices(theta)) for theta in thetas]
        # One that rests on the floor owes its height to a uniqueness that the prior rules out.
        found += [one for one in others if one.uniquenesses.min() > 2 * LEAST_UNIQUENESS]
    return found


def _estimate(fit: Fit) -> Matrices:
    return _with_unit_factors(fit.problem.table.matrices(fit.theta))


def _with_unit_factors(of_groups: Matrices) -> Matrices:
    return of_groups.take(0).with_unit_factors()


def mirror_images(fit: Fit) -> list[Matrices]:
    """The estimate, and the equivalent solutions that differ from it by reflections alone."""
    own = _estimate(fit)
    if fit.rivals.equivalents.status != Status.AMBIGUOUS:
        return [own]

    def sizes(one: Matrices) -> Array:
        """All that the prior depends on."""
        one = one.standardized(fit.correlated)
        if fit.model.is_exploratory:
            return one.uniquenesses
        return np.append(np.abs(one.loadings), np.linalg.det(one.disturbance_covariance))

    others = [_with_unit_factors(one.matrices) for one in fit.rivals.equivalents.others]
    return [own, *(one for one in others if np.abs(sizes(one) - sizes(own)).max() < DIFFERENT)]


def in_equal_shares(
    fit: Fit,
    table: ParameterTable,
    runs: list[OrdinalRun],
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[OrdinalRun, Modes]:
    """One run from those of the `mirror_images`."""
    theta, cuts = pooled([run.theta for run in runs]), pooled([run.cuts for run in runs])
    labels = _nearest(fit, table, theta, mirror_images(fit))
    weights = np.full(len(runs), 1 / len(runs))
    chosen, _ = interleave(labels, weights, np.zeros(len(labels), dtype=bool), settings, rng)
    stats = {name: pooled([run.stats[name] for run in runs])[chosen] for name in runs[0].stats}
    points = table.points(theta[chosen]).take(np.s_[:, :, 0])
    run = replace(
        runs[0],
        theta=theta[chosen],
        cuts=cuts[chosen],
        stats=stats | {"mode": labels[chosen]},
        mixing=assess_mixing([points], divergences=0, modes=labels[chosen]),
    )
    return run, Modes(weights, errors=0 * weights, log_mass=Estimate(np.nan, np.nan))


def count_unvisited(fit: Fit, table: ParameterTable, rows: Rows, run: OrdinalRun) -> int:
    """How many known solutions are nearest to no draw, though about as likely as one that is."""
    solutions = known_solutions(fit)
    if len(solutions) == 1:
        return 0
    nearest = _nearest(fit, table, pooled([run.theta]), solutions)
    is_visited = np.isin(np.arange(len(solutions)), nearest)
    if is_visited.all():
        return 0
    heights = np.array([_log_likelihood(fit, rows, one) for one in solutions])
    return int(np.sum(heights[~is_visited] > heights[is_visited].max() - NEGLIGIBLE))


def _nearest(fit: Fit, table: ParameterTable, theta: Array, solutions: list[Matrices]) -> Array:
    """For each θ (s, q), the solution with the nearest ΛΦΛᵀ; and if Λ cannot rotate, |Λ| too."""
    draws = table.matrices(theta).take(np.s_[:, 0]).with_unit_factors()
    roots = table.points(theta).loadings[:, 0]
    distances = []
    for one in solutions:
        # |AAᵀ − BBᵀ|² = |AᵀA|² − 2|AᵀB|² + |BᵀB|², and the first is the same for every solution.
        root = Reduction.of(one, fit.correlated).point.loadings
        distance = np.sum((root.T @ root) ** 2) - 2 * np.sum((roots.mT @ root) ** 2, axis=(1, 2))
        if not fit.model.is_exploratory:
            distance += np.sum((np.abs(draws.loadings) - np.abs(one.loadings)) ** 2, axis=(1, 2))
        distances.append(distance)
    return np.argmin(distances, axis=0)


def _log_likelihood(fit: Fit, rows: Rows, solution: Matrices) -> float:
    point = Reduction.of(solution, fit.correlated).point
    point = point._replace(
        uniquenesses=np.maximum(point.uniquenesses, LEAST_UNIQUENESS), mean=0 * point.mean
    )
    cuts = fit.problem.objective.statistics.margins.cuts
    return float(row_log_likelihoods(rows, point.as_batch(), cuts[None])[0].sum())
