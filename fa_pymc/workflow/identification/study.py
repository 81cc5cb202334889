"""The study of one point or fit: its flat directions, equivalent solutions and factors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.tolerances import DIFFERENCE_STEP, LOWEST_FLOOR, SAME_ESTIMATE
from fa_pymc.exploratory.solve import FEW_VARIABLES, find_optima
from fa_pymc.gaussian.objective import GaussianLikelihood, exploratory_problem
from fa_pymc.gaussian.rows import terms_at
from fa_pymc.identification.directions import (
    MOVED,
    UNMOVED,
    Directions,
    Move,
    find_directions,
    find_table_directions,
    largest,
    standardized_change,
    stated_change,
)
from fa_pymc.identification.equivalents import (
    THOROUGH,
    Equivalents,
    Status,
    can_take_rank,
    find_equivalents,
)
from fa_pymc.identification.model_point import Forms, ModelPoint
from fa_pymc.identification.proofs import row_deletion_holds
from fa_pymc.identification.support import Support, find_support, find_table_support, gain_needed
from fa_pymc.optimize.blocks import largest_block, owners_of
from fa_pymc.optimize.problem import Problem, Solution, from_objective
from fa_pymc.rotation.orientation import canonical
from fa_pymc.spec.freedom import degrees_of_freedom
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import Scaling, standardized_values
from fa_pymc.spec.syntax import INTERCEPT
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import model_point
from fa_pymc.workflow.identification.points import exact_data, log_likelihood_at
from fa_pymc.workflow.identification.result import LARGE_SAMPLE, Direction, Identification

FAR_APART = 0.15  # standardised uniquenesses that differ by this would be read differently
SELDOM = 0.25  # missing values matter if some pair is observed in under this share of the sample
NEARLY_ALL = 0.75  # of a factor's squared loadings; sampling error gives the others some
NEARLY_NONE = 1e-12  # the information of a flat direction that leads to no other solution

MOST_COVARIANCES = 1e5  # over all patterns of missing values, each of which takes a matrix
HEAVY_TAILS = 1.2  # covariances that vary this many times too much may owe a factor to outliers
N_OUTLIERS = 2  # with such tails, a factor must be shown without its best so many observations
STARTS_IF_MANY_VARIABLES = 2  # for fits of which only the height matters


def check_size(p: int) -> None:
    limits.require(p, limits.DENSE_VARIABLES, "variables for identify", "Study a subset.")


def study(
    model: FactorModel,
    point: ModelPoint,
    n_obs: int | None,
    has_mean: bool,
    equivalents: Equivalents | None = None,
    efficiency: float = 1.0,
) -> Identification:
    """Study the identification of a model at a point. `equivalents` are sought unless given.

    `efficiency` is the information in an observation, over that in an unweighted normal one.
    """
    found = _find_directions(point, None if n_obs is None else max(round(efficiency * n_obs), 1))
    equivalents = equivalents or find_equivalents(point)
    # A flat direction is taken for a ridge where the model is too large to follow it.
    is_flat = any(move.kind in ("structural", "singular") for move in found.moves)
    is_unchecked = equivalents.status != Status.GLOBAL and not can_take_rank(point, THOROUGH)
    if found.n_empty or (is_flat and is_unchecked):
        equivalents = replace(equivalents, status=Status.UNIDENTIFIED, proof=None)
    moves, kinds = list(found.moves), found.kinds
    if equivalents.status != Status.UNIDENTIFIED:  # then a flat direction is no ridge
        as_weak = partial(Move._replace, kind="weak", information=NEARLY_NONE)
        moves = [as_weak(move) if move.kind == "structural" else move for move in moves]
        kinds = np.where(kinds == "structural", "weak", kinds)
    is_diagonal = not len(point.table.correlated)
    sizes = np.array([forms.counts.sum() for forms in point.forms])  # the groups' N, or shares
    is_large = bool(efficiency * (n_obs or 0) * sizes.min() / sizes.sum() >= LARGE_SAMPLE)
    return Identification(
        model=model,
        point=point,
        equivalents=equivalents,
        directions=tuple(replace(_labelled(point, m), is_large_sample=is_large) for m in moves),
        n_singular=found.n_singular,
        spectrum=pd.Series(found.spectrum, kinds),
        degrees_of_freedom=_degrees_of_freedom(point),
        anderson_rubin=is_diagonal and _row_deletion_proves(point),
        n_supported=point.table.n_latent - found.n_empty,
        n_surplus=found.n_empty,
        n_obs=n_obs,
        efficiency=efficiency,
        has_mean=has_mean,
        is_large_sample=is_large,
    )


def with_support(found: Identification, support: Support) -> Identification:
    """Each surplus factor of an exploratory model gets the direction that hands it to ψ."""
    if found.has_pattern:
        return replace(
            found,
            n_supported=min(support.n_supported, found.n_supported),
            n_surplus=max(support.n_surplus, found.n_surplus),
            unsupported=[found.factors[i] for i in support.unsupported],
            surplus=[found.factors[i] for i in support.surplus],
            merged=[(found.factors[i], found.factors[j]) for i, j in support.merged],
            absent=[(found.factors[i], found.point.table.groups[g]) for i, g in support.absent],
        )
    point = found.point.scaling.stated.points(found.point.values[: len(found.point.theta)]).take(0)
    n_surplus = max(support.n_surplus, found.n_surplus)
    axes = canonical(point.loadings, point.uniquenesses).T
    surplus = []
    for axis in axes[found.n_factors - n_surplus : found.n_supported]:  # empty ones have theirs
        column = point.loadings @ axis
        variables = largest(column**2 / point.variances(), MOVED)
        direction = Direction(
            kind="singular",
            variables=tuple(found.names[j] for j in variables),
            loadings=-np.outer(column, axis),
            uniquenesses=2 * column**2,
            information=np.nan,
        )
        surplus.append(direction)
    return replace(
        found,
        directions=(*found.directions, *surplus),
        n_supported=min(support.n_supported, found.n_supported),
        n_surplus=n_surplus,
    )


def _find_directions(point: ModelPoint, n_obs: int | None) -> Directions:
    p, q = point.table.n_variables, len(point.theta)
    if not point.is_exploratory:
        size = largest_block(owners_of(point.table))
        limits.require(size, limits.DENSE_PARAMETERS, "parameters", "Study a subset.")
        forms = [
            own if _is_uneven(own) else Forms.complete(p, own.counts.sum()) for own in point.forms
        ]
        return find_table_directions(point, n_obs, tuple(forms))
    unit = point.table.points(point.theta).take(0)
    if q <= limits.DENSE_PARAMETERS and _is_uneven(point.forms[0]):
        return find_directions(unit, n_obs, point.forms[0])
    return find_directions(unit, n_obs)


def _is_uneven(forms: Forms) -> bool:
    return bool(forms.rows_per_pair().min() < SELDOM * forms.counts.sum())


def _labelled(point: ModelPoint, move: Move) -> Direction:
    """A move as a `Direction`: with names, and in the user's units."""
    stated = point.scaling.stated
    direction = Direction(
        kind=move.kind,
        variables=tuple(stated.names[j] for j in move.variables),
        loadings=np.empty(0),
        uniquenesses=np.empty(0),
        information=move.information,
    )
    if point.is_exploratory:
        p, k = stated.n_variables, stated.n_factors
        scale, psi = point.scaling.units[0, :p], move.change[p * k : p * k + p]
        loadings = move.change[: p * k].reshape(p, k) * scale[:, None]
        return replace(
            direction,
            loadings=loadings,
            uniquenesses=psi * scale**2,
            defines_factor=_define_a_factor(point, move.variables),
            lacks_pairs=not point.paired[0][move.variables].all(),
        )

    change = move.change / np.linalg.norm(move.change)
    cells, sizes = stated_change(point, change), np.abs(standardized_change(point, change))
    if not stated.restricts_means:  # intercepts only follow the slopes, by the covariates' means
        sizes[stated.cells.op == INTERCEPT] = 0
    least = MOVED * sizes.max() if move.kind == "weak" else UNMOVED
    moved = point.values + np.outer([DIFFERENCE_STEP, -DIFFERENCE_STEP], cells)
    moved = np.where(stated.cells.is_variance, np.maximum(moved, 0), moved)  # one may be at zero
    ahead, behind = stated.arrange(moved).with_unit_factors().loadings
    group = stated.cells.group[sizes.argmax()]
    return replace(
        direction,
        loadings=(ahead - behind)[group] / (2 * DIFFERENCE_STEP),
        uniquenesses=stated.arrange(cells).uniquenesses[group],
        parameters=tuple(stated.describe(cell) for cell in np.flatnonzero(sizes > least).tolist()),
        cells=cells,
        moves_paths=_are_paths_alone(stated, sizes > least),
    )


def _are_paths_alone(table: ParameterTable, is_moved: Array) -> bool:
    """Whether these cells include regressions and no loading, so that indicators are no remedy."""
    return bool(table.is_regression[is_moved].any() and not table.is_measurement[is_moved].any())


def _define_a_factor(point: ModelPoint, variables: Array) -> bool:
    """Whether, in some rotation, these variables have nearly all of one factor's loadings."""
    axes = np.linalg.svd(point.matrices.loadings[0], full_matrices=False)[0]
    shares = np.linalg.svd(axes[variables], compute_uv=False) ** 2
    return bool(shares.max(initial=0) > NEARLY_ALL)


def _degrees_of_freedom(point: ModelPoint) -> int:
    if not point.is_pattern:
        n_given = int(np.sum(point.table.is_given & ~point.table.is_free))
        return point.n_moments - n_given - len(point.theta)
    n_unpaired = int(np.sum(~point.paired[0])) // 2
    return degrees_of_freedom(point.table.free_loadings) - n_unpaired


def _row_deletion_proves(point: ModelPoint) -> bool:
    loadings = point.table.points(point.theta).loadings
    return all(paired.all() for paired in point.paired) and all(map(row_deletion_holds, loadings))


def identify_fit(fit: Fit, log_likelihoods: Mapping[int, float] | None = None) -> Identification:
    """Study a fit. `log_likelihoods` has the maxima already known for other numbers of factors."""
    fit = fit.whole
    check_size(len(fit.names))
    found = _study_fit(fit)
    can_refit = fit.family.can_fit(fit.data)  # a saved fit may lack the raw data that it needs
    if fit.priors is not None and can_refit:
        return by_the_data_alone(found, fit_without_priors(fit.data, fit.model))
    support = support_of_fit(fit, found.point, log_likelihoods or {})
    return replace(with_support(found, support), fit=fit if fit.priors is None else None)


def by_the_data_alone(found: Identification, fit: Fit) -> Identification:
    """Add to the study of an estimate under priors what the `fit` without them shows.

    A prior can shrink a real factor away, or prop up an empty one. If it has emptied one, or
    the data reject the estimate, its directions say nothing of them, and the fit is studied.
    """
    point = model_point(fit)
    support = support_of_fit(fit, point, {})
    if found.n_supported < support.n_supported or _is_rejected(found.point, point, fit):
        found = replace(_study_fit(fit), is_prior_in_conflict=True)
    return replace(with_support(found, support), fit=fit, is_refit=True)


def _is_rejected(estimate: ModelPoint, best: ModelPoint, fit: Fit) -> bool:
    """Whether the estimate differs from the fit's `best` one both clearly and by a lot."""
    if estimate.table.is_cross_loading.any():  # the fit lacks these, and so is of another model
        return False
    own, fitted = (at.matrices.uniquenesses / at.matrices.variances() for at in (estimate, best))
    if np.abs(own - fitted).max() < FAR_APART:
        return False
    data = fit.family.normal_data(fit.estimate) or data_like(best)
    lower, upper = (
        log_likelihood_at(data, at.scaling.stated, at.values) for at in (estimate, best)
    )
    return 2 * fit.family.efficiency(fit.estimate) * (upper - lower) > gain_needed(
        len(estimate.theta)
    )


def _study_fit(fit: Fit) -> Identification:
    point, equivalents = model_point(fit), fit.rivals.equivalents
    rivals = fit.rivals.points[1:]
    if equivalents.status != Status.GLOBAL:
        equivalents = find_equivalents(point, leads=[rival.theta for rival in rivals])
    found = study(
        model=replace(fit.model, ordinal=list(fit.family.categories) or False),
        point=point,
        n_obs=fit.n_obs,
        has_mean=fit.moments.has_mean,
        equivalents=equivalents,
        efficiency=fit.family.efficiency(fit.estimate),
    )
    tied = [r for r in rivals if all(at.distance(r.theta) > SAME_ESTIMATE for at in found.points)]
    df = found.degrees_of_freedom if point.is_pattern else fit.df  # which counts any thresholds
    return replace(found, tied_optima=tuple(tied), degrees_of_freedom=df)


def starts_for(p: int) -> int | None:
    return None if p <= FEW_VARIABLES else STARTS_IF_MANY_VARIABLES


def support_of_fit(fit: Fit, point: ModelPoint, log_likelihoods: Mapping[int, float]) -> Support:
    """The factors that a fit's data support. `log_likelihoods` is as in `identify_fit`."""
    family, estimate = fit.family, fit.estimate
    share, reliability = family.efficiency(estimate), family.reliability(estimate)
    if (data := family.normal_data(estimate)) is None:
        share /= float(np.median(reliability) ** 2)  # `data_like` already accounts for this
        return support_in(data_like(point, reliability), point, share, reliability)
    known, ratio = {**log_likelihoods, fit.n_factors: fit.log_likelihood}, _kurtosis_ratio(fit)
    has_outliers = ratio * share > HEAVY_TAILS and data.pooled.source is not None
    share = min(share, 1 / ratio)  # the ratio includes the effect of any weights
    return support_in(data, point, share, reliability, fit.problem.floor, known, has_outliers)


def _kurtosis_ratio(fit: Fit) -> float:
    """How many times more the covariances vary than those of as many normal observations.

    That is the scaling factor of the independence model's test, which is about Mardia's kurtosis
    over the normal one. The fitted model's would miss what a spurious factor has absorbed.
    """
    family, estimate = fit.family, fit.estimate
    if fit.df <= 0 or family.why_unsaturated(estimate):
        return 1.0
    corrections = family.corrections(estimate)
    return 1.0 if isinstance(corrections, str) else max(corrections[1].factor, 1.0)


def _gain_from_outliers(moments: Moments, larger: Point, smaller: Point) -> float:
    """What the few observations that most favour the `larger` model add to its gain in 2ℓ.

    One outlier can make a factor of its own, with a gain that no scaling of the test takes back.
    """
    assert moments.source is not None
    shared = moments.standardized

    def largest_gains(chunk: Chunk) -> Array:
        rows = (chunk.values - shared.center) / shared.scale
        gains = 2 * (terms_at(rows, larger).log_density - terms_at(rows, smaller).log_density)
        return np.sort(gains)[-N_OUTLIERS:]

    return float(np.sort(moments.source.reduce(largest_gains, np.append))[-N_OUTLIERS:].sum())


def unsupported_factors(fit: Fit) -> list[tuple[Any, Any]]:
    """Each group's label with each factor of a confirmatory fit that its data do not show.

    A factor that may be the same as another is shown: its indicators do have something in common.
    """
    support, factors = support_of_fit(fit.whole, model_point(fit.whole), {}), fit.model.factors
    labels = fit.data.labels
    empty = [i for i in support.unsupported if i not in dict(support.merged)]
    in_all = [(label, factors[i]) for i in empty for label in labels]
    return in_all + [(labels[group], factors[i]) for i, group in support.absent]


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
    floor: float = LOWEST_FLOOR,
    known: Mapping[int, float] | None = None,
    has_outliers: bool = False,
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

    @cache
    def best(m: int) -> Solution:
        problem = exploratory_problem(shared, m, floor)
        return find_optima(problem, starts_for(p), np.random.default_rng(0)).optima[0]

    def log_likelihood(m: int) -> float:
        if m in known:
            return known[m]
        return from_objective(best(m).objective, shared) + shared.log_jacobian

    def gain_of(m: int) -> float:
        gain = 2 * (log_likelihood(m) - log_likelihood(m - 1))
        if has_outliers:
            gain -= _gain_from_outliers(data.pooled, best(m).point, best(m - 1).point)
        return share * gain

    per_pair = point.forms[0].rows_per_pair().mean()
    worth = share * per_pair * np.median(reliability) ** 2
    return find_support(gain_of, p, stated.n_factors, worth)


def fit_without_priors(data: GroupedMoments, model: FactorModel) -> Fit:
    return fit_model(data, model, rotation=None, n_starts=starts_for(len(data.pooled.names)))
