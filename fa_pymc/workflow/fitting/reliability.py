"""The reliability of the sum of each factor's items, for fits and posteriors of every family."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.display import captioned, listing
from fa_pymc.families.family import AnswerCovariances
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.measurement import MAIN_LOADING, latent_loadings, without_regressions
from fa_pymc.spec.scales import with_scales
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.standard_errors import delta_method, wald_interval, why_no_errors
from fa_pymc.workflow.fitting.tables import GROUP_LOADING
from fa_pymc.workflow.inputs import as_probability
from fa_pymc.workflow.labels import Labels

COEFFICIENTS = ("omega", "alpha", "omega_hierarchical", "ave", "ecv")
ALPHA = COEFFICIENTS.index("alpha")
ORDINAL_DRAWS = 500  # each takes a bivariate normal integral for every pair of thresholds


@progress.shown("Estimating the reliability")
def reliability(result: Any, prob: float = 0.95, robust: bool = True) -> pd.DataFrame:
    """Omega and alpha for the sum of each factor's items, from a fit or a posterior.

    A factor's items are those that the model lets load on it; in an exploratory model, those
    whose main loading is on it and above 0.3. After a bifactor rotation, the general factor has
    every item, and a group factor those whose main group loading is on it and above 0.2.

    Negatively keyed items are reverse-scored. A sum of ordinal items is that of the
    responses (Green and Yang, 2009). The intercept and slopes of a growth model stand for no sum of
    items, so their rows are NaN. So is that of a factor with a single item whose residual variance
    is fixed, since its reliability is an assumption.

    Returns
    -------
    DataFrame
        By factor. `omega` is the reliability of the sum: the share of its variance, as the model
        has it, that is due to all the factors together. `omega_hierarchical` is the share that is
        due to this factor, (Σ loadings)² Var(factor) / Var(sum); it can exceed `omega` where
        loadings on correlated factors offset each other. `alpha` is Cronbach's, from the data.
        `ave`, the average variance extracted, is the mean squared standardised loading of the
        factor's items, or for a second-order factor of its first-order factors. `ecv`, the
        explained common variance, is the factor's share of the common variance of the general
        factor's items in a bifactor model, and NaN in any other. Each has a
        `_lower` and an `_upper` end: for a fit, by the delta method; for a posterior, quantiles,
        with alpha from each draw's Σ. `n_items` and `reversed` describe the sum.
    """
    prob = as_probability(prob)
    table = _of_fit(result, prob, robust) if isinstance(result, Fit) else _of_draws(result, prob)
    return captioned(table, f"Reliability of each factor's sum, with {100 * prob:g}% intervals")


def _answer_covariances(family: Any, matrices: Matrices, cuts: Array) -> Any:
    """How the answers covary, for each group's matrices and cuts on one scale."""
    means, spreads = matrices.mean()[..., None], np.sqrt(matrices.variances())[..., None]
    is_cut = family.coding.is_ordinal[:, None]
    return family.answer_covariances(np.where(is_cut, (cuts - means) / spreads, cuts))


def sums_of(fit: Fit) -> "Sums":
    """The sum of items that stands for each of a fit's factors."""
    table, answers = fit.stated, None
    if (cuts := fit.family.cuts(fit.estimate)) is not None:
        answers = _answer_covariances(fit.family, table.arrange(fit.values), cuts)
    listed = table.arrange(np.where(table.is_cross_loading, 0, fit.values))
    stated = None if fit.model.is_exploratory else table
    return Sums.of(listed, fit.correlated, stated, answers, fit.rotation)


def _of_fit(fit: Fit, prob: float, robust: bool) -> pd.DataFrame:
    table, sums = fit.stated, sums_of(fit)

    def coefficients(values: Array) -> Array:
        return sums.coefficients(table.arrange(with_scales(table, values)))

    estimate = coefficients(fit.values)
    observed = np.array([observed_covariance(fit, group) for group in range(len(table.groups))])
    for factor, items, keys in sums.each():
        estimate[:, factor, ALPHA] = cronbach_alpha(observed[:, items[:, None], items], keys)
    error = np.full_like(estimate, np.nan)
    if not why_no_errors(fit):
        error = delta_method(fit, robust).errors(coefficients)
    # Symmetric in log(1 − reliability), which keeps the interval under 1.
    shortfall = np.maximum(1 - estimate, np.finfo(float).eps)
    least, most = wald_interval(np.log(shortfall), error / shortfall, prob, fit.error_df)
    with np.errstate(over="ignore"):
        ends = 1 - np.exp(most), 1 - np.exp(least)
    return sums.table(fit.labels, *(part[fit.shown_groups] for part in (estimate, *ends)))


def _of_draws(posterior: Any, prob: float) -> pd.DataFrame:
    """Medians and equal-tailed intervals. The items, and which are reversed, are held fixed."""
    from fa_pymc.workflow.posterior.layout import rotation_from_json
    from fa_pymc.workflow.posterior.reader import Posterior

    read, answers = Posterior.read(posterior), None
    if read.table is None:
        draws = listed = read.matrices.rescaled(read.scale, read.center, read.correlated)
    else:
        working, nu = read.scaling.working, read.own.get("nu", np.empty(0))
        values = with_scales(working, working.values(read.theta), nu[:, None])
        draws, listed = (
            working.arrange(cells).rescaled(read.scale, read.center, read.correlated)
            for cells in (values, np.where(working.is_cross_loading, 0, values))
        )
    cost = len(read.groups) * len(read.names) ** 2
    if "thresholds" in read.own:
        distribution: Any = read.distribution
        cuts = distribution.cuts(read.own["thresholds"]).reshape(*draws.uniquenesses.shape, -1)
        answers = _answer_covariances(
            read.family, Matrices(*(x.mean(axis=0) for x in draws)), cuts.mean(axis=0)
        )
        cost *= cuts.shape[-1] ** 2
        draws = draws.take(read.spacing(ORDINAL_DRAWS))
    table = None if read.model.is_exploratory else read.model.table(read.names, read.groups)
    center = Matrices(*(part.mean(axis=0) for part in listed))
    rotation = rotation_from_json(read.tree.posterior.attrs.get("rotation", "null"))
    sums = Sums.of(center, read.correlated, table, answers, rotation)

    found = [sums.coefficients(draws.take(some)) for some in batches(len(draws.loadings), cost)]
    summary = np.quantile(np.concatenate(found), [0.5, (1 - prob) / 2, (1 + prob) / 2], axis=0)
    return sums.table(read.shown, *summary)


@dataclass(frozen=True, eq=False)
class Sums:
    """Which items each factor's sum has, and how they are scored.

    `keys` (p, k) is 1 for each factor's items, −1 for its reversed ones, and 0 otherwise.
    `indicators` (p + k, k) is True for the items, and then the factors, that load on it directly.
    `general` (k,) has, for each factor of a bifactor model, the number of its general factor, and
    −1 for any other.
    `stated` is the table of a confirmatory model, which tells its regressions from its loadings.
    """

    keys: Array
    indicators: Array
    general: Array
    correlated: Array
    answers: AnswerCovariances | None
    stated: ParameterTable | None

    @classmethod
    def of(
        cls,
        matrices: Matrices,
        correlated: Array,
        table: ParameterTable | None,
        answers: AnswerCovariances | None,
        rotation: Rotation | None,
    ) -> "Sums":
        """From estimates (groups, ·) in which loadings that are no items' are exactly zero.

        `table` is that of a confirmatory model, and None for an exploratory one.
        """
        spreads = np.sqrt(matrices.variances())[..., None]
        matrices = matrices if table is None else without_regressions(table, matrices)
        loadings = np.mean(matrices.loadings @ matrices.total_effects() / spreads, axis=0)
        indicators = (_direct_loadings(matrices) != 0).any(axis=0)
        general = np.full(loadings.shape[1], -1)
        if table is None:
            keys = _main_loadings(loadings, MAIN_LOADING)
            if rotation is not None and rotation.has_general_factor:
                of_groups = _main_loadings(loadings[:, 1:], GROUP_LOADING)
                keys = np.column_stack([np.sign(loadings[:, 0]), of_groups])
                keys, general = _keyed_together(keys, matrices), np.zeros_like(general)
            indicators[: len(keys)] = keys != 0
        else:
            is_growth = _growth_factors(table.take(~table.is_regression))
            keys = _keyed_together(np.sign(loadings) * ~is_growth, matrices)
            # What a single indicator shares with its factor is assumed, and not estimated.
            keys[:, _has_assumed_reliability(table, keys)] = 0
            general = _general_factors(indicators[: len(keys)] & (keys != 0), matrices)
        # The sum is the same whichever way round its factor is: reverse the fewer items.
        keys = np.where(keys.sum(axis=0) < 0, -keys, keys)
        return cls(keys, indicators, general, correlated, answers, table)

    def each(self) -> Iterator[tuple[int, Array, Array]]:
        """Each factor that has a sum, with the numbers of its items and their keys."""
        for factor, keys in enumerate(self.keys.T):
            if keys.any():
                yield factor, np.flatnonzero(keys), keys[keys != 0]

    def coefficients(self, matrices: Matrices) -> Array:
        """The COEFFICIENTS that the model implies, as (..., k, 5)."""
        covariance, of_factors = matrices.covariance(self.correlated), matrices.factor_covariance()
        factor_variances = np.linalg.diagonal(of_factors)
        variances = np.concatenate([np.linalg.diagonal(covariance), factor_variances], axis=-1)
        explained = _direct_loadings(matrices) ** 2 * factor_variances[..., None, :]
        measurement, of_items = matrices, matrices.loadings
        if self.stated is not None:
            measurement = without_regressions(self.stated, matrices)
            of_items = latent_loadings(self.stated, matrices)
        effects, k = measurement.loadings @ measurement.total_effects(), of_items.shape[-1]
        # Each factor's part of each item's standardised communality.
        parts = of_items * (of_items @ of_factors[..., :k, :k])
        parts /= np.linalg.diagonal(covariance)[..., None]

        found = np.full((*factor_variances.shape, len(COEFFICIENTS)), np.nan)
        for factor, items, keys in self.each():
            loadings, effect = of_items[..., items, :], effects[..., items, factor, None]
            total = covariance[..., items[:, None], items]
            common = loadings @ of_factors[..., :k, :k] @ loadings.mT
            of_factor = effect * effect.mT * factor_variances[..., factor, None, None]
            if self.answers is not None:
                total, common, of_factor = self.answers(np.stack([total, common, of_factor]), items)
            of_sum, direct = total @ keys @ keys, self.indicators[:, factor]
            named = {
                "omega": common @ keys @ keys / of_sum,
                "alpha": cronbach_alpha(total, keys),
                "omega_hierarchical": of_factor @ keys @ keys / of_sum,
                "ave": np.mean(explained[..., direct, factor] / variances[..., direct], axis=-1),
                "ecv": np.full_like(of_sum, np.nan),
            }
            if self.general[factor] >= 0:
                by_factor = parts[..., self.keys[:, self.general[factor]] != 0, :].sum(axis=-2)
                named["ecv"] = by_factor[..., factor] / by_factor.sum(axis=-1)
            found[..., factor, :] = np.stack([named[name] for name in COEFFICIENTS], axis=-1)
        return found

    def table(self, labels: Labels, estimate: Array, lower: Array, upper: Array) -> pd.DataFrame:
        """From arrays (groups, k, 5). Values are held within [0, 1], but for a negative alpha."""
        values = np.stack([estimate, lower, upper], axis=-1)
        values = values.clip(np.where(estimate < 0, -np.inf, 0)[..., None], 1)
        values, of_latent = labels.latent(values, axis=1), labels.latent(self.keys)
        names = tuple(f"{name}{end}" for name in COEFFICIENTS for end in ("", "_lower", "_upper"))
        frame = labels.frame(values.reshape(*values.shape[:2], len(names)), labels.factors, names)
        reversed_items = [
            listing(labels.names[j] for j in np.flatnonzero(keys < 0)) for keys in of_latent.T
        ]
        n_items, n_groups = np.count_nonzero(of_latent, axis=0), len(labels.groups)
        return frame.assign(n_items=np.tile(n_items, n_groups), reversed=reversed_items * n_groups)


def cronbach_alpha(covariance: Array, keys: Array) -> Array:
    """m/(m − 1) · (1 − Σ item variances / Var(sum)), from the covariance (..., m, m) of m items."""
    m = len(keys) if len(keys) > 1 else np.nan
    return m / (m - 1) * (1 - np.linalg.trace(covariance) / (covariance @ keys @ keys))


def _direct_loadings(matrices: Matrices) -> Array:
    """The loadings (..., p + k, k) of the variables, and then of the factors."""
    return np.concatenate([matrices.loadings, matrices.higher_order], axis=-2)


def _main_loadings(loadings: Array, least: float) -> Array:
    """The sign (p, k) of each item's largest loading, if that reaches `least`, and 0 elsewhere."""
    largest = np.abs(loadings).max(axis=1, keepdims=True, initial=least)
    return np.sign(loadings) * (np.abs(loadings) == largest)


def _general_factors(has_item: Array, matrices: Matrices) -> Array:
    """Each factor's general factor (k,), or −1, given which items (p, k) load on which factors.

    A general factor has all the items of a group factor and more, and is uncorrelated with it.
    """
    sizes, general = has_item.sum(axis=0), np.full(has_item.shape[1], -1)
    is_uncorrelated = (matrices.factor_covariance() == 0).all(axis=0)
    for factor in np.argsort(sizes):  # the broadest comes last, and so prevails
        is_within = ~has_item[~has_item[:, factor]].any(axis=0)
        is_group = is_within & is_uncorrelated[factor] & (sizes > 0) & (sizes < sizes[factor])
        if is_group.any():
            general[is_group] = general[factor] = factor
    return general


def _growth_factors(table: ParameterTable) -> Array:
    """True (k,) for the intercept and the slopes of a growth model.

    An intercept's loadings are fixed and equal. A slope loads on none but the intercept's
    indicators, and has time scores, which are fixed loadings of different sizes, or a free mean.
    """
    free, fixed = (table.arrange(1.0 * is_so) for is_so in (table.is_free, ~table.is_free))
    is_free, is_fixed = _direct_loadings(free)[0] != 0, _direct_loadings(fixed)[0] != 0
    sizes = np.abs(_direct_loadings(table.arrange(table.offset))[0])
    loads = is_free | (sizes != 0)
    is_growth = np.zeros(table.n_factors, dtype=bool)
    for intercept, waves in enumerate(loads.T):
        if is_free[:, intercept].any() or len(set(sizes[waves, intercept])) != 1:
            continue
        for slope in np.flatnonzero(~loads[~waves].any(axis=0)):
            has_time_scores = len(set(sizes[waves & is_fixed[:, slope], slope])) > 1
            if slope != intercept and (has_time_scores or free.factor_intercepts[0, slope]):
                is_growth[intercept] = is_growth[slope] = True
    return is_growth


def _has_assumed_reliability(table: ParameterTable, keys: Array) -> Array:
    """True (k,) for the factors of a single item whose residual variance is fixed."""
    is_fixed = (table.arrange(1.0 * table.is_free).uniquenesses == 0).all(axis=0)
    return (np.count_nonzero(keys, axis=0) == 1) & keys[is_fixed].any(axis=0)


def _keyed_together(keys: Array, matrices: Matrices) -> Array:
    """The signs with which each factor's items agree, by all that they have in common.

    A loading's own sign will not do: beside a general factor, a small negative loading on a group
    factor does not make an item a reversed one. So the signs are those of the first principal
    component of the items' standardised ΛΦΛᵀ.
    """
    loadings = matrices.loadings / np.sqrt(matrices.variances())[..., None]
    together = np.zeros_like(keys)
    for factor in np.flatnonzero(keys.any(axis=0)):
        items = np.flatnonzero(keys[:, factor])
        own = loadings[:, items]
        common = np.mean(own @ matrices.factor_covariance() @ own.mT, axis=0)
        component = np.linalg.eigh(common).eigenvectors[:, -1]
        signs = np.where(component < 0, -1, 1)
        together[items, factor] = signs if signs @ keys[items, factor] >= 0 else -signs
    return together


def observed_covariance(fit: Fit, group: int) -> Array:
    """The sample covariance, with the model's wherever missing values leave it undetermined."""
    if (of_answers := fit.family.sample_answer_covariance(fit.estimate, group)) is not None:
        return of_answers
    values = with_scales(fit.stated, fit.values)
    implied = fit.stated.arrange(values).take(group).covariance(fit.correlated)
    if fit.family.normal_data(fit.estimate) is None:
        return implied  # heavy tails leave the data's covariance erratic
    moments = fit.data.groups[fit.data.labels[group]]
    if not moments.standardized.is_complete and isinstance(moments.saturated, str):
        return implied
    return np.where(np.isnan(moments.covariance), implied, moments.covariance)
