"""The cross-check of an ordinal fit: both engines, the gradients, and the correlations."""

from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import combinations, combinations_with_replacement

import numpy as np
import pandas as pd
from scipy import optimize, stats

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Items
from fa_pymc.families.ordinal.correlations import LARGEST
from fa_pymc.families.ordinal.least_squares import LeastSquares
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.verification.constrained import check_gradients, check_values, theta_reference
from fa_pymc.workflow.verification.result import Verification
from fa_pymc.workflow.verification.witness import Testimony

N_PAIRS = 8  # whose correlations are estimated again
CORRELATION_TOLERANCE = 1e-5  # a maximum found from values alone has about half their digits
NO_LIMIT = 9.0  # in standard deviations: as good as infinite


@dataclass(frozen=True, eq=False, repr=False)
class OrdinalVerification(Verification):
    """The objective is −nF/2, and `value_errors` are against its sum written out term by term.

    `correlation_error` is the largest gap, over some pairs, from a correlation found afresh from
    the rows with `scipy.stats` and a general optimiser.
    """

    correlation_error: float

    @property
    def log_likelihood_gap(self) -> float:
        """The absolute difference between the engines in −nF/2."""
        return self.scipy.n_obs * abs(self.scipy.discrepancy - self.pymc.discrepancy) / 2

    @property
    def engine_failures(self) -> list[str]:
        return [_reworded(failure) for failure in super().engine_failures]

    @property
    def formula_failures(self) -> list[str]:
        found = [_reworded(failure) for failure in super().formula_failures]
        if not self.correlation_error <= CORRELATION_TOLERANCE:
            found.append("scipy.stats contradicts the correlations")
        return found

    def presentation(self) -> list[display.Part]:
        sentences = [
            self.scipy.describe_variables(),
            f"Their correlations are within {display.magnitude(self.correlation_error)} of "
            "scipy.stats' own.",
        ]
        parts = super().presentation()
        return [*(_reworded(one) if isinstance(one, str) else one for one in parts), *sentences]


def verify_ordinal(
    data: GroupedMoments,
    model: FactorModel,
    priors: Priors | None,
    floor: float,
    rng: np.random.Generator,
) -> Verification:
    fit_by = partial(fit_model, data, model, priors=priors, floor=floor, rotation=None)
    for_scipy, for_pymc = rng.spawn(2)
    scipy = fit_by(n_starts=None, rng=for_scipy, engine="scipy")
    pymc = fit_by(n_starts=None, rng=for_pymc, engine="pymc")
    # Multipliers that are not zero put their part of the objective to the test too.
    multipliers = (
        rng.standard_normal(len(scipy.names))
        * scipy.problem.objective.statistics.margins.is_ordinal
    )
    objective = replace(scipy.problem.objective, multipliers=multipliers)
    problem = replace(scipy.problem, objective=objective, scaling=scipy.problem.scaling.structure)
    graph, reference = scipy.family.graph(problem), theta_reference(problem, partial(_sum, problem))
    findings = check_gradients(graph, reference, scipy.theta[: problem.n_structural], rng)
    findings |= check_values(graph, reference, rng)

    assert data.items is not None
    shared = Verification.of(scipy, pymc, findings)
    return OrdinalVerification(
        **{field.name: getattr(shared, field.name) for field in fields(shared)},
        correlation_error=_correlation_error(data.items, scipy.problem.objective.statistics, rng),
    )


def _reworded(text: str) -> str:
    return text.replace("log-likelihood", "objective").replace("dense density", "plain sum")


def _sum(problem: Problem[LeastSquares], theta: Array) -> Testimony:
    statistics, matrices = problem.objective.statistics, problem.table.matrices(theta).take(0)
    fitted, terms = matrices.covariance(problem.table.correlated), list(matrices.mean() ** 2)
    for i, j in combinations_with_replacement(range(len(fitted)), 2):
        residual = statistics.correlations[i, j] - fitted[i, j]
        if i == j and statistics.margins.is_ordinal[j]:
            multiplier = np.broadcast_to(problem.objective.multipliers, len(fitted))[j]
            terms += [problem.objective.stiffness * residual**2, 2 * multiplier * residual]
        elif not np.isnan(residual):
            terms.append(statistics.weights[i, j] * residual**2)
    half = statistics.n_obs / 2
    return Testimony(-half * float(np.sum(terms)), half * float(np.sum(np.abs(terms))))


def _correlation_error(items: Items, statistics: Statistics, rng: np.random.Generator) -> float:
    """Over pairs whose estimate is a plain maximum: without a filled cell, and off the limit."""
    special = [*statistics.corrected.tolist(), *statistics.at_limit.tolist()]
    special += statistics.unpaired.tolist()
    pairs = [
        pair for pair in combinations(range(items.values.shape[1]), 2) if [*pair] not in special
    ]
    gaps = [0.0]
    for i, j in rng.permutation(np.reshape(pairs, (-1, 2)))[:N_PAIRS]:
        found = optimize.minimize_scalar(
            partial(_pair_deviance, _pair_cases(items, i, j)),
            bounds=(-LARGEST, LARGEST),
            options={"xatol": 1e-9},
        )
        gaps.append(abs(found.x - statistics.correlations[i, j]))
    return float(np.max(gaps))


def _pair_cases(items: Items, first: int, second: int) -> tuple[Array, Array, Array]:
    """The distinct rows' lower and upper ends (cases, 2), any continuous one first; and counts."""
    ends = []
    for j in sorted([first, second], key=lambda j: items.coding.is_ordinal[j]):
        column = pd.Series(items.values[:, j])
        if items.coding.is_ordinal[j]:
            shares = [(column.rank(method="min") - 1), column.rank(method="max")]
            ends += [stats.norm.ppf(s / column.count()).clip(-NO_LIMIT, NO_LIMIT) for s in shares]
        else:
            ends += [((column - column.mean()) / column.std(ddof=0)).to_numpy()] * 2
    rows = np.column_stack(ends)
    cases, counts = np.unique(rows[~np.isnan(rows).any(axis=1)], axis=0, return_counts=True)
    return cases[:, ::2], cases[:, 1::2], counts


def _pair_deviance(cases: tuple[Array, Array, Array], rho: float) -> float:
    lower, upper, counts = cases
    joint, is_point = stats.multivariate_normal(cov=[[1, rho], [rho, 1]]), lower[0] == upper[0]
    if is_point.all():
        likelihoods = joint.pdf(lower)
    elif is_point[0]:
        given = stats.norm(rho * lower[:, 0], np.sqrt(1 - rho**2))
        from_below = given.cdf(upper[:, 1]) - given.cdf(lower[:, 1])
        likelihoods = np.maximum(from_below, given.sf(lower[:, 1]) - given.sf(upper[:, 1]))
    else:
        likelihoods = joint.cdf(upper, lower_limit=lower)
    return -float(counts @ np.log(np.maximum(likelihoods, np.finfo(float).tiny)))
