"""The factors that a fit's data show, for any model and family."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.exploratory.search import FEW_VARIABLES
from fa_pymc.exploratory.solve import solve
from fa_pymc.gaussian.objective import GaussianLikelihood, exploratory_problem
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.identification.support import Support, find_support
from fa_pymc.identification.table_support import find_table_support
from fa_pymc.optimize.problem import Problem, from_objective
from fa_pymc.spec.scales import Scaling, standardized_values
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.points import FLOOR, exact_data

MOST_COVARIANCES = 1e5  # over all patterns of missing values, each of which takes a matrix
STARTS_IF_MANY_VARIABLES = 2  # for fits of which only the height matters


def starts_for(p: int) -> int | None:
    return None if p <= FEW_VARIABLES else STARTS_IF_MANY_VARIABLES


def efficiency(fit: Fit) -> float:
    """The information in one observation, as a share of that in an unweighted normal one."""
    if fit.ordinal:
        return float(np.median(_reliability(fit)) ** 2)
    share, p = fit.data.pooled.effective_rows / fit.n_obs, len(fit.names)
    return share * (1 - 2 / (fit.nu + p + 2))


def _reliability(fit: Any) -> Array:
    """Each ordinal item tells about as much as its latent response would with this reliability.

    A normal correlation's variance, over that of a pair of items, is the product of theirs.
    """
    if not fit.ordinal or not fit.problem.objective.statistics.n_pairs:
        return np.ones(len(fit.names))
    ratios = (
        fit.problem.objective.statistics.weights
        * (1 - fit.problem.objective.statistics.correlations**2) ** 2
    )
    np.fill_diagonal(ratios, np.nan)
    pairs = np.ma.masked_invalid(ratios)
    typical = np.ma.median(pairs)
    return np.minimum(np.ma.median(pairs, axis=1).filled(typical) / np.sqrt(typical), 1)


def support_of_fit(fit: Fit, point: ModelPoint, log_likelihoods: Mapping[int, float]) -> Support:
    """`log_likelihoods` has the Gaussian maxima that are known for other numbers of factors."""
    if fit.ordinal:
        reliability = _reliability(fit)
        return support_in(normal_data(fit, point, reliability), point, reliability=reliability)
    known = {}
    if not fit.model.is_student:
        known = {**log_likelihoods, fit.n_factors: fit.log_likelihood}
    data, floor = normal_data(fit, point), fit.problem.floor
    return support_in(data, point, efficiency(fit), floor=floor, known=known)


def normal_data(fit: Fit, point: ModelPoint, reliability: Array | None = None) -> GroupedMoments:
    """The fit's data; for another family, normal data with the moments that it has estimated."""
    if not (fit.ordinal or fit.model.is_student):
        return fit.data
    return data_like(point, reliability)


def data_like(point: ModelPoint, reliability: Array | None = None) -> GroupedMoments:
    """`exact_data` of the point's own size. Very many patterns are merged into a few."""
    forms = []
    for own, paired in zip(point.forms, point.paired):
        if len(own.counts) * paired.size > MOST_COVARIANCES:
            few = Forms.covering(paired, 1.0)
            n_obs = own.rows_per_pair().sum() / few.rows_per_pair().sum()
            forms.append(few._replace(counts=n_obs * few.counts))
        else:
            forms.append(own)
    total = round(sum(own.counts.sum() for own in forms))
    return exact_data(replace(point, forms=tuple(forms)), total, reliability)


def support_in(
    data: GroupedMoments,
    point: ModelPoint,
    share: float = 1.0,
    reliability: Array | None = None,
    floor: float = FLOOR,
    known: Mapping[int, float] | None = None,
) -> Support:
    """Which of the point's factors these normal data show. See `find_table_support`."""
    shared, stated = data.pooled.standardized, point.scaling.stated
    p, known = stated.n_variables, known or {}
    reliability = np.ones(p) if reliability is None else reliability
    if not point.is_exploratory:
        scaling = Scaling.standardize(stated, shared.center, shared.scale)
        scaling = scaling.with_free_markers(standardized_values(stated, point.values))
        problem = Problem(GaussianLikelihood.of(data), scaling, floor)
        start = problem.boundary.clip(scaling.theta_of(point.values))
        return find_table_support(problem, start, share, reliability)

    def log_likelihood(m: int) -> float:
        if m in known:
            return share * known[m]
        found = solve(
            exploratory_problem(shared, m, floor), starts_for(p), np.random.default_rng(0)
        )
        return share * (from_objective(found.optima[0].objective, shared) + shared.log_jacobian)

    per_pair = point.forms[0].rows_per_pair().mean()
    worth = share * per_pair * np.median(reliability) ** 2
    return find_support(log_likelihood, p, stated.n_factors, worth)
