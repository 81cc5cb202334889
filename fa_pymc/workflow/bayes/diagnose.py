"""Checking a posterior: its chains, its priors against the data, and its predictions."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtri

from fa_pymc import display, progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.families.distribution import CHECK_LEVEL, DATA, REPLICATE, Discrepancies, Kurtosis
from fa_pymc.model.sampler.mixing import SEPARATE_MODES, Mixing, assess_mixing
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.rows import MatchedRows, total_log_likelihood
from fa_pymc.workflow.draws.modes import judge_modes, mode_labels, mode_table
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.markers import misleading_markers
from fa_pymc.workflow.posterior.layout import DRAWS
from fa_pymc.workflow.posterior.reader import Posterior
from fa_pymc.workflow.posterior.table_variables import parameter_labels
from fa_pymc.workflow.prior_bounds import pressed_bounds

SHORT_RUN, SHORT_TUNING = 400, 100  # draws in all, and tuning steps, too few to judge a model by
ROUGHLY_AGREED = 1.1  # with a larger R-hat, draws may be far from the fit for want of mixing
CONFLICT_LEVEL = 0.005  # strict, since every posterior is checked
N_DRAWS = 400  # the mean deviance then has a Monte Carlo error of about √(q / 200)
N_PAIRS = 5
MOST_PARAMETERS = 1500  # with more, standard errors would take longer than the check itself


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics(display.Printable):
    """Convergence, judged on ΛΛᵀ and on every parameter that no rotation or alignment changes.

    Attributes
    ----------
    ok : bool
        Whether the chains mixed well. One chain does not pass, since there is none to compare it
        with. A `prior_conflict` is no fault of the chains.
    divergences : int
    ess, rhat : float
        The least bulk ESS and the largest R-hat among the 24 entries that mix most slowly. With
        separate modes, they are those within the mode that mixes worst. A single chain's R-hat
        compares its halves.
    verdict : str
        Sentences, with the likely cause of any trouble.
    prior_conflict : str
        The verdict's sentences on priors that hold the posterior further from the fit without
        priors than chance explains; otherwise empty. It is not checked for adopted draws, for
        chains that disagree, or if the posterior does not hold its data.
    modes : DataFrame
        A row for each separate mode, heaviest first: its posterior `weight`, the Monte Carlo
        `error` of that, and its `share` of the draws.
    term_priors : str
        A sentence on any priors that single terms were given.
    markers : str
        Sentences on any factor whose marker is weak, or runs against most of its other indicators.
    """

    ok: bool
    divergences: int
    ess: float
    rhat: float
    verdict: str
    prior_conflict: str
    modes: pd.DataFrame
    term_priors: str = ""
    markers: str = ""

    def presentation(self) -> list[display.Part]:
        return [self.verdict, *filter(None, [self.markers, self.term_priors])]


@progress.shown("Diagnosing the chains")
def diagnose(posterior: xr.DataTree) -> Diagnostics:
    """Check the chains of a posterior from `sample`, and its priors against the data."""
    read, labels = Posterior.read(posterior), mode_labels(posterior)
    mixing = mixing_of(read)
    figures = (
        f"{display.count(mixing.divergences, 'divergence')}, least ESS {mixing.ess:.0f} of "
        f"{mixing.n_draws:,} draws, largest R-hat {mixing.rhat:.3f}, over the implied common "
        "covariances, the residual variances and the other parameters"
    )
    if labels is not None:
        figures += ", within the mode that mixes worst"
    is_compared = read.shape[0] > 1
    if posterior.posterior.attrs.get("sampler") == "Laplace":
        verdict = (
            "Laplace's approximation has no chains to check. Judge it by its Pareto k, "
            f"{posterior.posterior.attrs['pareto_k']:.2f}, or sample the exact posterior."
        )
    elif not mixing.ok:
        verdict = f"The chains did not mix well: {figures}. {_cause(read, mixing.rhat)}"
    elif is_compared:
        verdict = f"The chains mixed well: {figures}."
    else:
        verdict = (
            f"One chain cannot show convergence, though its halves agree: {figures}. Run at least "
            "two chains."
        )
    conflict = prior_conflict(read) if mixing.rhat <= ROUGHLY_AGREED else ""
    has_all_modes, of_modes = judge_modes(posterior)
    sentences = [verdict, of_modes] if has_all_modes else [of_modes, verdict]
    if read.table is not None and read.table.term_priors:
        sentences += pressed_bounds(read.table, read.recorded_priors, read.values)
    markers = []
    if read.table is not None:
        markers = misleading_markers(read.table, read.values[read.spacing(N_DRAWS)])
    return Diagnostics(
        markers=" ".join(markers),
        ok=mixing.ok and is_compared and has_all_modes,
        term_priors="".join(read.recorded_priors.describe_terms()),
        divergences=mixing.divergences,
        ess=mixing.ess,
        rhat=mixing.rhat,
        verdict=" ".join(filter(None, [*sentences, conflict])),
        prior_conflict=conflict,
        modes=mode_table(posterior),
    )


def mixing_of(read: Posterior) -> Mixing:
    """The mixing of all the variables that do not depend on the factors' orientation."""
    draws, stats = read.tree.posterior.to_dataset(), read.tree.sample_stats
    # The points stand for the first five. In an exploratory model the others are not identified.
    left_out = ["loadings", "loadings_raw", "communalities", "uniquenesses", "mean"]
    left_out += ["standardized", "r_squared"]  # which follow from the others
    if read.model.is_exploratory:
        left_out += ["factor_correlation", "factor_mean", "factor_sd", "parameters"]
    elif defined := list(read.model.definitions):  # which may be constant, or undefined in places
        draws = draws.drop_sel(parameter=defined, errors="ignore")
    others = [np.empty((*read.shape, 0))]
    for variable in draws.drop_vars(left_out, errors="ignore").values():
        if set(DRAWS) <= set(variable.dims) and variable.size:
            values = variable.transpose(*DRAWS, ...).to_numpy().reshape(*read.shape, -1)
            is_padding = np.isnan(values).all(axis=(0, 1))  # where an item has fewer thresholds
            others.append(values[..., ~is_padding])
    return assess_mixing(
        [Point(*map(read.by_chain, points)) for points in read.points],
        others=np.dstack(others),
        divergences=int(stats["diverging"].sum()) if "diverging" in stats else 0,
        modes=mode_labels(read.tree),
    )


def _cause(read: Posterior, rhat: float) -> str:
    """A sentence on why the chains did not mix, and on what to do."""
    tuning = read.tree.posterior.attrs.get("tuning_steps", SHORT_TUNING)
    if read.size < SHORT_RUN or tuning < SHORT_TUNING:
        return "The run is short: raise the draws and the tuning steps."
    if np.isnan(rhat):
        return "Some draws are not finite, or do not vary, so there is no R-hat."
    if read.model.is_exploratory and not read.can_rotate:
        return (
            "The loadings' prior scales identify the rotation only weakly. Make them differ more, "
            "or use a single scale."
        )
    if read.model.is_exploratory and rhat > SEPARATE_MODES:
        return (
            "The chains are in modes that the fit did not find, as when there are too few factors."
        )
    if len(read.names) <= limits.DENSE_VARIABLES:
        found = identify(read.tree)
        if found.overfactored:
            return f"A surplus factor is the likely cause: the data support {found.n_supported}."
        if not read.model.is_exploratory and found.open_parameters:
            unidentified = display.listing(found.open_parameters, most=6)
            return f"The model is not identified in {unidentified}."
        if loose := display.listing(found.unidentified + found.weak):
            return f"The likely cause is weak identification of {loose}."
    if rhat > SEPARATE_MODES:
        return (
            "The chains disagree. Raise the draws and the tuning steps, and check for local optima."
        )
    return (
        "The chains move slowly, as they can in small samples. Raise the draws, or narrow the "
        "priors."
    )


def prior_conflict(read: Posterior) -> str:
    """Sentences on a conflict; empty if there is none, or if the priors or the data are unknown.

    The deviance of a draw is twice its shortfall in log-likelihood from the maximum. Its posterior
    mean is the deviance at the posterior's centre, plus the effective number of parameters
    (Spiegelhalter et al., 2002). Of the model's q parameters, the priors determine the other m. If
    the priors agree with the data, the deviance at the centre is at most about chi-square on m
    degrees of freedom, however tight they are. So the mean deviance exceeds q by no more than that
    chi-square exceeds m.
    """
    if read.is_adopted or (fit := _fit_without_priors(read)) is None:
        return ""
    read = read.thinned(-(-N_DRAWS // read.shape[0]))
    estimates = [fit.points.take(group).as_batch() for group in range(len(read.groups))]
    own_estimates = read.distribution.own_estimates(fit.estimate)
    of_draws, n_effective = dic_terms(read, fit.data)
    (at_fit,) = total_log_likelihood(read, fit.data, estimates, own_estimates)

    n_parameters = fit.family.count_parameters(fit.estimate)
    deviance = 2 * (at_fit - of_draws.mean())
    n_determined = np.clip(n_parameters - n_effective, 1, n_parameters)
    # As in Bartlett's correction: each variable is a regression with k + 2 parameters in a group.
    size = read.n_obs / len(read.groups)
    expected = n_parameters * size / max(size - read.model.n_factors - 2, 1)
    if deviance - expected <= chdtri(n_determined, CONFLICT_LEVEL) - n_determined:
        return ""
    return (
        f"A prior is in conflict with the data: the draws' deviance from the fit without priors "
        f"averages {deviance:.0f}, where about {expected:.0f} is expected. "
        f"{_largest_shift(read, fit)} Widen the priors, or report that the result depends on them."
    )


def _fit_without_priors(read: Posterior) -> Fit | None:
    """The model's fit to the data that were sampled; None if the tree no longer has those."""
    model = read.fitted_model
    has_more = read.group_dims or len(read.correlated) or model.structural_columns
    if read.priors.cross_loading_scale and not has_more:
        model = replace(model, definition=model.n_factors)  # every loading is free
    return None if read.data is None else quiet_fit(read.data, model)


def quiet_fit(data: GroupedMoments, model: FactorModel) -> Fit:
    with warnings.catch_warnings(), progress.silenced():
        warnings.simplefilter("ignore")  # sampling has said all that there is to say of the data
        return fit_model(data, model, rotation=None)


def dic_terms(read: Posterior, data: GroupedMoments) -> tuple[Array, float]:
    """Each draw's `total_log_likelihood`, and the effective number of parameters, pD."""
    of_draws = total_log_likelihood(read, data, read.points, read.own)
    own = {name: values.mean(axis=0, keepdims=True) for name, values in read.own.items()}
    (at_center,) = total_log_likelihood(read, data, list(map(center_of, read.points)), own)
    return of_draws, float(2 * (at_center - of_draws.mean()))


def center_of(draws: Point) -> Point:
    """A batch of one point, with as many factors, whose μ and Σ are near the draws' means."""
    size, p, k = draws.loadings.shape
    side_by_side = draws.loadings.transpose(1, 0, 2).reshape(p, size * k) / np.sqrt(size)
    axes, lengths, _ = np.linalg.svd(side_by_side, full_matrices=False)
    loadings = (axes * lengths)[:, :k]
    uniquenesses = draws.variances().mean(axis=0) - np.vecdot(loadings, loadings)
    return Point(loadings, uniquenesses, draws.mean.mean(axis=0)).as_batch()


def _largest_shift(read: Posterior, fit: Fit) -> str:
    """A sentence on the quantity that is the most posterior standard deviations from the fit's."""
    if read.model.is_text and read.table is not None and not read.table.is_cross_loading.any():
        # The fit's table also has the family's own parameters.
        fitted = dict(zip(parameter_labels(fit.stated), fit.values[fit.stated.reported_cells]))
        labels = parameter_labels(read.table)
        names = [label for label in labels if label in fitted]
        estimates = np.array([fitted[name] for name in names])
        draws = read.parameters[:, np.isin(labels, names)]
    else:  # what no rotation changes
        places = [f" in {group}" if read.group_dims else "" for group in read.groups]
        names = [
            f"the {quantity} of {name}{place}"
            for quantity in ("communality", "uniqueness")
            for place in places
            for name in read.names
        ]
        estimates = np.concatenate([fit.communalities, fit.uniquenesses])
        parts = [read.by_group(name, "indicator") for name in ("communalities", "uniquenesses")]
        draws = np.hstack(parts).reshape(read.size, -1)
    medians, spreads = np.median(draws, axis=0), draws.std(axis=0)
    worst = np.argmax(np.abs(medians - estimates) / np.where(spreads > 0, spreads, np.inf))
    return (
        f"The largest shift is in {display.visible(names[worst])}, from {estimates[worst]:.3g} "
        f"without priors to {medians[worst]:.3g}."
    )


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveChecks(display.Printable):
    """The data against replicates from the posterior. A check fails at a p-value under 0.01.

    Attributes
    ----------
    residual_p_value : float
        For the residual correlations, each given the other variables: the smaller of the p-values
        of the largest and of their sum of squares. For ordinal items they are the responses'
        correlations, less those that the model implies. Tails that are too heavy for the model
        enlarge all residuals, and this is allowed for.
    worst_pairs : DataFrame
        The five pairs with the largest such residuals, and each one's z-score and group.
    kurtosis_p_value : float
        Two-sided, for Mardia's multivariate kurtosis.
    kurtosis_ratio : float
        Its observed value over the replicates'. Above 1, the tails are heavier than the model's.
    too_narrow : float
        If the kurtosis check fails for the normal family: how many times wider its intervals should
        be, as robust over normal-theory standard errors. It is the median over the loadings and
        uniquenesses, and `too_narrow_at_most` is the largest. Otherwise NaN.
    """

    residual_p_value: float
    worst_pairs: pd.DataFrame
    kurtosis_p_value: float
    kurtosis_ratio: float
    too_narrow: float
    too_narrow_at_most: float
    _kurtosis: Kurtosis

    @property
    def residuals_ok(self) -> bool:
        return self.residual_p_value >= CHECK_LEVEL

    @property
    def kurtosis_ok(self) -> bool:
        return self.kurtosis_p_value >= CHECK_LEVEL

    @property
    def explanation(self) -> list[str]:
        chance = display.p_value(self.residual_p_value)
        residuals = f"Residual correlations are as expected ({chance})."
        if not self.residuals_ok:
            worst = display.listing(self.worst_pairs[["first", "second"]].iloc[0])
            residuals = (
                f"The factors leave correlations unexplained (p < {CHECK_LEVEL}), most of all "
                f"between {worst}. Add a factor or a residual covariance, or drop one of a "
                "redundant pair."
            )
        return [residuals, self._kurtosis.advice or self._kurtosis.description]

    @property
    def plain_explanation(self) -> list[str]:
        """The `explanation` without calls in Python, for a report."""
        return [self.explanation[0], self._kurtosis.description]

    @property
    def concerns(self) -> list[str]:
        """The explanations of the checks that failed."""
        passed = self.residuals_ok, self.kurtosis_ok
        return [sentence for sentence, ok in zip(self.explanation, passed) if not ok]

    def presentation(self) -> list[display.Part]:
        if self.worst_pairs.empty:
            return [*self.explanation]
        pairs = self.worst_pairs.set_index(["first", "second"])
        return [
            *self.explanation,
            display.Table.unitless("The largest residual correlations", pairs),
        ]


@progress.shown("Checking the predictions")
def predictive_checks(
    posterior: xr.DataTree, *, draws: int = 400, random_seed: Seed = 0
) -> PredictiveChecks:
    """Check residual correlations and kurtosis. Replicates have the data's own missing values."""
    read, rng = Posterior.read(posterior), as_rng(random_seed)
    spacing = read.spacing(as_integer(draws, "draws", 1))
    matched = MatchedRows.of(read, None, "A predictive check")
    limits.require(
        len(read.names), limits.DENSE_VARIABLES, "variables to check in pairs", "Study a subset."
    )
    groups = {
        group: read.distribution.discrepancies(rows, of_group.take(spacing), rng)
        for group, _, rows, of_group in matched.by_group()
    }

    largest: Array = np.max([own.largest_z for own in groups.values()], axis=0)
    total, distances, squares = np.sum([own.sums for own in groups.values()], axis=0)
    kurtosis = len(matched.labels) * squares / distances**2
    heavier = _p_value(kurtosis)
    p_value = 2 * min(heavier, 1 - heavier)
    ratio = float(np.median(kurtosis[:, DATA]) / np.median(kurtosis[:, REPLICATE]))
    meaning = Kurtosis(f"Multivariate kurtosis is as expected ({display.p_value(p_value)}).")
    if p_value < CHECK_LEVEL:
        refit = partial(_ratios_of_errors, read)
        meaning = read.distribution.explain_kurtosis(ratio, read.model, refit)
        # Heavy tails multiply a correlation's sampling variance by this ratio (Browne, 1984).
        total[:, DATA] /= max(ratio, 1)
        largest[:, DATA] /= np.sqrt(max(ratio, 1))
    return PredictiveChecks(
        residual_p_value=min(_p_value(largest), _p_value(total)),
        worst_pairs=_worst_pairs(read, groups),
        kurtosis_p_value=p_value,
        kurtosis_ratio=ratio,
        too_narrow=meaning.too_narrow,
        too_narrow_at_most=meaning.too_narrow_at_most,
        _kurtosis=meaning,
    )


def _p_value(measures: Array) -> float:
    return float(np.mean(measures[:, REPLICATE] >= measures[:, DATA]))


def _worst_pairs(read: Posterior, groups: dict[int, Discrepancies]) -> pd.DataFrame:
    first, second = np.triu_indices(len(read.names), 1)
    records = [
        (read.names[first[i]], read.names[second[i]], own.residuals[i], own.z[i], read.groups[g])
        for g, own in groups.items()
        for i in np.argsort(-np.abs(own.z))[:N_PAIRS]
    ]
    records.sort(key=lambda record: -abs(record[3]))
    table = pd.DataFrame(records[:N_PAIRS], columns=["first", "second", "residual", "z", "group"])
    return table if read.group_dims else table.drop(columns="group")


def _ratios_of_errors(read: Posterior) -> Array:
    """Robust over normal-theory standard errors, for each loading and uniqueness with both."""
    size = len(read.groups) * len(read.names) * (read.model.n_factors + 2)
    if size > MOST_PARAMETERS or read.row_offsets is not None or read.data is None:
        return np.empty(0)
    fit = fit_model(read.data, read.fitted_model)
    robust, normal = (
        np.append(found.errors.loadings, found.errors.uniquenesses)
        for found in (fit.standard_errors(True), fit.standard_errors(False))
    )
    has_both = (robust > 0) & (normal > 0)
    return robust[has_both] / normal[has_both]
