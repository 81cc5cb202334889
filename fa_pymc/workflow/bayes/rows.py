"""Single observations under a posterior: their density, factors, replicates and missing values.

`impute` also fills in missing values from a fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display, progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_frame, as_names, batches, positions
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.tolerances import SAME_ESTIMATE
from fa_pymc.families.distribution import ParameterDraws
from fa_pymc.families.refusals import Feature
from fa_pymc.gaussian.rows import terms_at
from fa_pymc.spec.point import Point
from fa_pymc.spec.scales import spread_ratios
from fa_pymc.workflow.fitting.fitted_model import standardized_rows
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import model_point
from fa_pymc.workflow.inputs import Seed, as_rng
from fa_pymc.workflow.observations import group_numbers
from fa_pymc.workflow.posterior.layout import draws_group, row_labels
from fa_pymc.workflow.posterior.reader import SAME_VALUE, Posterior

PREDICTIVE = ("posterior_predictive", "prior_predictive")


@dataclass(frozen=True, eq=False)
class MatchedRows:
    """Observations, sampled or new, with their columns in the order of `read.names`."""

    read: Posterior
    in_units: Array  # (n, p)
    labels: Array
    membership: Array  # the number of each row's group; −1 if it has none

    @classmethod
    def of(cls, read: Posterior, rows: Any, purpose: str) -> "MatchedRows":
        """The user's `rows`; or for None, those that were sampled."""
        if rows is None:
            if read.rows is None:
                raise ValueError(
                    f"{purpose} needs the raw data, and this posterior came from moments alone, "
                    "or has lost its observed_data. Sample from the raw data, and pass the whole "
                    "posterior."
                )
            return cls(read, read.rows, read.labels["row"], read.row_groups)
        if not read.tree.posterior.attrs["has_mean"]:
            raise ValueError(f"{purpose} needs the means: pass mean= to Moments.from_covariance.")
        # Rows without names are in the order of the data, which sorting a tree does not change.
        order = [read.names.index(name) for name in read.data_names]
        center, scale = read.center[order], read.scale[order]
        values, index = read.distribution.encode(rows, read.data_names, center, scale)
        membership = np.zeros(len(values), dtype=int)
        if read.group_dims:
            membership = group_numbers(rows, read.model, read.groups)
        return cls(read, values[:, np.argsort(order)], row_labels(index), membership)

    def by_group(self) -> Iterator[tuple[int, Array | slice, Array, ParameterDraws]]:
        """Each group's number, its rows' positions, those rows standardised, and its draws."""
        read = self.read
        standardized = read.distribution.standardize(self.in_units, read.center, read.scale)
        offsets = self._offsets()
        for group in np.intersect1d(self.membership, range(len(read.groups))):
            # A slice is much quicker to index with.
            own = np.flatnonzero(self.membership == group) if read.group_dims else slice(None)
            own_offsets = None if offsets is None else offsets[:, own]
            of_family = read.distribution.own_in_group(read.own, group)
            draws = ParameterDraws(read.points[group], of_family, own_offsets, read.covariates)
            yield group, own, standardized[own], draws

    def _offsets(self) -> Array | None:
        """The `row_offsets` of these rows, which must then be among the sampled ones."""
        read = self.read
        if read.row_offsets is None or read.rows is None:
            return None
        found = pd.Index(read.labels["row"]).get_indexer(self.labels)
        differ = np.abs(self.in_units - read.rows[found]) > SAME_VALUE * read.scale
        if (found < 0).any() or differ.any():
            raise ValueError(
                "This model's mean differs between observations, and is known only for those that "
                "were sampled. Give those, under their own index."
            )
        return read.row_offsets[:, found]


def pointwise_log_likelihood(read: Posterior, rows: Any = None) -> xr.DataArray:
    """Each observation's log density (chain, draw, row), with missing values integrated out.

    It is in the data's units, and conditional on any covariates. `attrs["error"]` is the root mean
    square error of any quadrature.
    """
    matched = MatchedRows.of(read, rows, "The pointwise log-likelihood, and so LOO,")
    limits.check_draws(read.size * len(matched.labels), "Select fewer draws with posterior.sel.")
    values, largest_error = np.empty((read.size, len(matched.labels))), 0.0
    values[:, matched.membership < 0] = np.nan
    for _, own, standardized, draws in matched.by_group():
        found, error = read.distribution.log_density(standardized, draws)
        found += read.distribution.log_jacobian(standardized, read.scale)
        if read.covariates:  # their moments are the same in every draw
            given = draws.only_covariates(standardized)
            found -= read.distribution.log_density(given, draws.take(slice(1)))[0]
            found -= read.distribution.log_jacobian(given, read.scale)
        if read.group_dims:
            values[:, own] = found
        else:  # a copy would double the memory
            values = found
        largest_error = max(largest_error, error)
    return read.labelled(values, "row", row=matched.labels).assign_attrs(error=largest_error)


def total_log_likelihood(
    read: Posterior, data: GroupedMoments, points: list[Point], own: dict[str, Array]
) -> Array:
    """The standardised data's log-likelihood (s,), covariates included, at each group's points."""
    distribution, by_group = read.distribution, []
    for group, stack in enumerate(data.stacks):
        rows = None
        if read.rows is not None:
            in_units = read.rows[read.row_groups == group]
            rows = distribution.standardize(in_units, read.center, read.scale)
        of_family = distribution.own_in_group(own, group)
        draws = ParameterDraws(points[group], of_family, covariates=read.covariates)
        by_group.append(distribution.log_likelihood(stack, rows, draws))
    return np.sum(by_group, axis=0)


@progress.shown("Scoring the observations")
def factor_scores(
    posterior: xr.DataTree, rows: Any = None, *, random_seed: Seed = 0
) -> xr.DataArray:
    """One draw of each observation's factors for each posterior draw, in the aligned orientation.

    `rows` defaults to the observations that were sampled. New ones are matched by column name and
    may have missing values; for a model in groups, they need its group column. The factors have
    variance 1 in the first group. The result has dims (chain, draw, row, factor).
    """
    read, rng = Posterior.read(posterior), as_rng(random_seed)
    matched, k = MatchedRows.of(read, rows, "Scoring"), read.model.n_factors
    if not read.shown.factors:
        raise ValueError(
            "This model has only regressions among observed variables, so it has no factors to "
            "score."
        )
    size = read.size * len(matched.labels) * (k + len(read.correlated))
    limits.check_draws(size, "Score fewer observations, or select fewer draws.")
    scores = np.full((read.size, len(matched.labels), len(read.shown.factors)), np.nan)
    for group, own, standardized, draws in matched.by_group():
        # With Φ = CCᵀ, the reduced point's first k factors are uncorrelated, and C takes them back.
        reduction = read.reduction(group)
        aligned = draws._replace(points=reduction.point)
        uncorrelated = read.distribution.draw_factors(standardized, aligned, rng)[..., :k]
        factors = read.shown.latent(uncorrelated @ reduction.disturbance_root.mT)
        if read.table is not None and read.table.covariates:  # to the unit of `loadings`
            of_matrices, shown = (
                np.linalg.diagonal(own.factor_covariance())[:, group, None]
                for own in (read.table.arrange(read.values), read.on_one_scale)
            )
            factors *= read.shown.latent(spread_ratios(of_matrices, shown))
        if "factor_mean" in read.tree.posterior:
            factors *= read.by_group("factor_sd", "factor")[:, group, None]
            factors += read.by_group("factor_mean", "factor")[:, group, None]
        scores[:, own] = factors
    return read.labelled(scores, "row", "factor", row=matched.labels).rename("scores")


def replicates(read: Posterior, rng: np.random.Generator) -> xr.Dataset:
    """A predictive group: for each draw a new sample, with the same groups and covariates."""
    matched = MatchedRows.of(read, None, "A predictive draw")
    limits.check_draws(read.size * matched.in_units.size, "Lower draws.")
    rows = np.empty((read.size, *matched.in_units.shape))
    for _, own, standardized, draws in matched.by_group():
        for some in batches(read.size, matched.in_units.size):
            drawn = read.distribution.replicate(standardized, draws.take(some), rng)
            in_units = read.distribution.in_units(drawn, read.center, read.scale)
            rows[some[0] : some[-1] + 1, own] = in_units
    if read.tree.observed_data["y"].dtype.kind == "i":
        rows = rows.astype(int)
    return draws_group({"y": read.labelled(rows, "row", "indicator")})


@progress.shown("Drawing responses")
def answers(posterior: xr.DataTree) -> xr.DataTree:
    """The ordinal items' observed and predictive responses, as ArviZ's discrete plots take them.

    Each item is a variable of integers, which count its categories from 0. It has only the
    observations with a response, so its dim is its own. Pass the result to `az.plot_ppc_rootogram`,
    or with groups or covariates to `az.plot_ppc_pava` with `data_type="ordinal"`.
    """
    read = Posterior.read(posterior)
    if (coding := read.family.coding) is None:
        raise ValueError(
            "This posterior has no ordinal items. Give it to az.plot_ppc_dist as it is."
        )
    if read.rows is None or not (predictive := set(PREDICTIVE) & set(posterior.children)):
        raise ValueError(
            "This posterior lacks its observed or predictive responses. Pass the whole of it, "
            "after extend(posterior, 'posterior_predictive', draws=25)."
        )
    groups = {}
    for group in ("observed_data", *sorted(predictive)):
        y, items = posterior[group]["y"], {}
        for j in np.flatnonzero(coding.is_ordinal):
            name, scores = coding.names[j], coding.scores[j]
            answered = read.labels["row"][~np.isnan(read.rows[:, j])]
            own = y.sel(indicator=name, drop=True).sel(row=answered)
            numbers = np.interp(own, scores, np.arange(len(scores))).round().astype(int)
            label = str(name).replace("/", "∕")  # in a DataTree, a slash separates groups
            items[label] = own.copy(data=numbers).rename(row=f"{label} row")
        groups[group] = xr.Dataset(items, attrs=posterior[group].attrs)
    return xr.DataTree.from_dict(groups)


@progress.shown("Imputing")
def impute(
    result: Any, rows: Any = None, *, draws: int | None = None, random_seed: Seed = 0
) -> Any:
    """Fill in each observation's missing values from its observed ones, which are kept as they are.

    Parameters
    ----------
    result : Fit, or DataTree from `sample`
    rows : DataFrame or array (n, p)
        Matched by column name. For a model in groups they need its group column, and an observation
        with no group is left as it is. For a posterior, they default to the data that were sampled.
    draws : int, optional
        For a posterior: draws per chain, evenly spaced. By default, one for each posterior draw.

    Returns
    -------
    DataFrame or DataArray
        From a fit, a copy of `rows`, other columns included, with conditional means for the missing
        values. Those vary less than the true values do. A value stays missing, with a warning,
        where solutions that fit equally well disagree on it. From a posterior, completed tables
        with dims (chain, draw, row, indicator), which carry all the uncertainty: use them for
        multiple imputation.
    """
    if isinstance(result, Fit):
        if rows is None or draws is not None:
            raise ValueError(
                "From a fit, impute takes the data to complete and no draws: impute(fit, rows). "
                "For draws, give a posterior from sample."
            )
        return _from_fit(result, as_frame(rows))
    return _from_posterior(Posterior.read(result).thinned(draws), rows, as_rng(random_seed))


def _from_posterior(read: Posterior, rows: Any, rng: np.random.Generator) -> xr.DataArray:
    """The rows (chain, draw, row, indicator), with each missing value drawn given its row."""
    matched = MatchedRows.of(read, rows, "Imputation")
    limits.check_draws(
        read.size * matched.in_units.size, "Lower draws, or impute fewer observations."
    )
    filled = np.tile(matched.in_units, (read.size, 1, 1))
    incomplete = np.flatnonzero(np.isnan(matched.in_units).any(axis=1))
    parts = (part[incomplete] for part in (matched.in_units, matched.labels, matched.membership))
    for _, own, standardized, draws in MatchedRows(read, *parts).by_group():
        drawn = read.distribution.draw_missing(standardized, draws, rng)
        i, j = np.nonzero(np.isnan(standardized))
        in_units = read.distribution.in_units(drawn, read.center, read.scale)
        filled[:, incomplete[own][i], j] = in_units[:, i, j]
    return read.labelled(filled, "row", "indicator", row=matched.labels).rename("imputed")


def _from_fit(fit: Fit, rows: Any) -> pd.DataFrame:
    fit.family.require(Feature.IMPUTE_FROM_FIT)
    values, _, membership = standardized_rows(fit, rows, "Imputation")
    means, shared = np.full(values.shape, np.nan), fit.data.pooled.standardized
    is_left, pairs = np.zeros(values.shape, dtype=bool), _unidentified_covariances(fit)
    for group in np.intersect1d(fit.shown_groups, membership):
        # The conditional mean is μ + Λ E(factors | row), for a t row as for a normal one.
        own, point = membership == group, fit.points.take(group)
        terms = terms_at(values[own], point)
        means[own] = point.mean + np.matvec(terms.root, terms.location) @ point.loadings.T
        if pairs is not None:
            is_left[own] = _unidentified_values(~np.isnan(values[own]), pairs[group])
    if is_left.any():
        names = display.listing(np.compress(is_left.any(axis=0), fit.names))
        display.warn(
            f"Missing values are left in {names}, because solutions that fit equally well "
            "disagree on them (see identify). Impute from a posterior, whose draws cover all the "
            "solutions.",
        )
    means = np.where(is_left, np.nan, shared.center + shared.scale * means)

    is_frame = isinstance(rows, pd.DataFrame)
    filled = rows.copy() if is_frame else pd.DataFrame(np.array(rows), columns=list(fit.names))
    for j, column in enumerate(positions(as_names(filled.columns), fit.names, "rows")):
        if (gaps := np.isnan(values[:, j])).any():
            given = filled.iloc[:, column].to_numpy(dtype=float, na_value=np.nan)
            filled.isetitem(column, np.where(gaps, means[:, j], given))
    return filled


def _unidentified_covariances(fit: Fit) -> Array | None:
    """True (groups, p, p) where equivalent solutions disagree on Σ; None if they cannot.

    They share the observable moments, so they can differ only in pairs that no row observes.
    """
    has_unpaired = any(group.standardized.n_unpaired for group in fit.data.groups.values())
    if not has_unpaired or not fit.rivals.equivalents.others:
        return None
    solutions = [model_point(fit), *fit.rivals.equivalents.others]
    covariances = [one.matrices.covariance(one.table.correlated) for one in solutions]
    return np.ptp(covariances, axis=0) > SAME_ESTIMATE


def _unidentified_values(is_observed: Array, pairs: Array) -> Array:
    """A missing value's regression needs its covariances with, and among, the observed values."""
    meets_observed = is_observed @ pairs
    among_observed = (meets_observed & is_observed).any(axis=1, keepdims=True)
    return ~is_observed & (meets_observed | among_observed)
