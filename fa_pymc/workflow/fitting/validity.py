"""Whether a fit's factors are distinct, and what each item adds to its factor's sum."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.display import captioned, decimals
from fa_pymc.workflow.fitting.reliability import (
    Sums,
    cronbach_alpha,
    observed_covariance,
    sums_of,
)
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.tables import correlation_intervals

OF_PAIRS = ("correlation", "correlation_lower", "correlation_upper", "htmt", "htmt2")
OF_ITEMS = ("item_total", "corrected_item_total", "alpha_if_deleted", "reversed")


@progress.shown("Comparing the factors")
def discriminant_validity(fit: Fit, prob: float = 0.95, robust: bool = True) -> pd.DataFrame:
    """The correlation and the heterotrait–monotrait ratio (HTMT) of each pair of factors.

    Values above 0.85 suggest that the two measure one construct. A factor's items are those of
    `reliability`. Growth factors, the group factors of a bifactor model, and a factor beside one
    that has all of its items are not meant to be distinct, and have no rows.

    Returns
    -------
    DataFrame
        By `factor` and `other`. `correlation` is the model's, with the `_lower` and `_upper` ends
        of its interval, by Fisher's z. `htmt` is the mean absolute correlation between their
        items, relative to that among each factor's own (Henseler, Ringle and Sarstedt, 2015).
        `htmt2` takes geometric means, which allow for unequal loadings, and is semTools' default.
        Both are from `fit.correlations`, and leave out any item that the two factors share.
    """
    _require_fit(fit, "discriminant_validity")
    sums, p = sums_of(fit), len(fit.names)
    pairs, has_item = _distinct_pairs(sums, fit.n_factors), sums.keys != 0
    of_items = np.full((len(fit.shown_groups), p, p), np.nan)
    if not fit.family.why_unsaturated(fit.estimate):
        of_items = np.abs(fit.correlations.to_numpy()).reshape(of_items.shape)
    errors = fit.standard_errors(robust)
    of_factors = errors.estimates.factor_correlation
    ends = np.reshape(correlation_intervals(fit, errors, prob), (2, *of_factors.shape))

    rows = {}
    for group, label in enumerate(fit.labels.groups):
        for a, b in pairs:
            first, second = has_item[:, a] & ~has_item[:, b], has_item[:, b] & ~has_item[:, a]
            rows[label, fit.factors[a], fit.factors[b]] = (
                of_factors[group, a, b],
                *ends[:, group, a, b],
                *_htmt(of_items[group], first, second),
            )
    caption = (
        f"Factor correlations, with {100 * prob:g}% intervals, and heterotrait–monotrait ratios"
    )
    return captioned(_frame(fit, rows, ("factor", "other"), OF_PAIRS), caption, decimals)


def item_statistics(fit: Fit) -> pd.DataFrame:
    """Item–total correlations and alpha if deleted, for the sums that `reliability` describes.

    They come from the same covariances as its alpha: those of the responses, for ordinal items.

    Returns
    -------
    DataFrame
        By `factor` and `item`. `item_total` is the item's correlation with the sum, and
        `corrected_item_total` with the sum of the other items: psych's `raw.r` and `r.drop`.
        `alpha_if_deleted` is the other items' alpha. A `reversed` item is reversed in all three.
    """
    _require_fit(fit, "item_statistics")
    sums, rows = sums_of(fit), {}
    for group, label in zip(fit.shown_groups, fit.labels.groups):
        observed = observed_covariance(fit, group)
        for factor, items, keys in sums.each():
            if factor >= fit.n_factors or len(items) < 2:
                continue
            covariance = observed[np.ix_(items, items)] * np.outer(keys, keys)
            for j, variance in enumerate(covariance.diagonal()):
                rest = np.delete(np.delete(covariance, j, axis=0), j, axis=1)
                with_sum = covariance[j].sum()
                rows[label, fit.factors[factor], fit.names[items[j]]] = (
                    with_sum / np.sqrt(variance * covariance.sum()),
                    (with_sum - variance) / np.sqrt(variance * rest.sum()),
                    cronbach_alpha(rest, np.ones(len(rest))),
                    keys[j] < 0,
                )
    caption = "Item–total correlations, and alpha if the item is deleted"
    return captioned(_frame(fit, rows, ("factor", "item"), OF_ITEMS), caption, decimals)


def _require_fit(fit: Any, function: str) -> None:
    if not isinstance(fit, Fit):
        raise ValueError(
            f"{function} describes the sample, so it takes the result of fit; "
            f"got a {type(fit).__name__}."
        )


def _distinct_pairs(sums: Sums, n_factors: int) -> list[tuple[int, int]]:
    """The pairs of factors that each have items which the other lacks, but for group factors."""
    has_item = sums.keys != 0
    factors = [factor for factor in range(n_factors) if sums.general[factor] in (-1, factor)]
    return [
        (a, b)
        for a, b in combinations(factors, 2)
        if (has_item[:, a] & ~has_item[:, b]).any() and (has_item[:, b] & ~has_item[:, a]).any()
    ]


def _htmt(correlations: Array, first: Array, second: Array) -> tuple[float, float]:
    """HTMT and HTMT2, from absolute correlations (p, p) and a mask (p,) of each factor's items."""
    if min(first.sum(), second.sum()) < 2:
        return np.nan, np.nan
    between = correlations[np.outer(first, second)]
    a, b = (correlations[np.triu(np.outer(own, own), 1)] for own in (first, second))
    with np.errstate(divide="ignore", invalid="ignore"):  # a correlation can be exactly zero
        log_ratio = np.log(between).mean() - (np.log(a).mean() + np.log(b).mean()) / 2
        return between.mean() / np.sqrt(a.mean() * b.mean()), np.exp(log_ratio)


def _frame(
    fit: Fit, rows: dict[Any, Any], levels: tuple[str, str], columns: tuple[str, ...]
) -> pd.DataFrame:
    """From rows that are keyed by their group and two more labels."""
    index = pd.MultiIndex.from_tuples(list(rows), names=["group", *levels])
    frame = pd.DataFrame(list(rows.values()), index, list(columns))
    return frame if fit.labels.is_grouped else frame.droplevel("group")
