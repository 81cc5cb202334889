"""What a report says of the scales: whether the factors are distinct, and their items strong."""

from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.display import Table, listing
from fa_pymc.identification.support import are_occasions
from fa_pymc.report.document import Finding, Gravity
from fa_pymc.spec.syntax import plain_spelling
from fa_pymc.workflow.fitting.reliability import cronbach_alpha, observed_covariance, sums_of
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.tables import PROB
from fa_pymc.workflow.fitting.validity import discriminant_validity, item_statistics
from fa_pymc.workflow.identification.result import LARGE_SAMPLE

VALIDITY = "Validity"
MOST_CORRELATION = 0.85  # of two distinct factors, by convention (Brown, 2015)
LEAST_INTER_ITEM = 0.15  # the mean correlation among a scale's items (Clark and Watson, 1995)
LEAST_ALPHA = 0.7  # which enough weak items can still reach
FEWEST_ITEMS = 3  # that can make a factor of their own
ONE_SIDED_Z = 1.645  # at 5%
BETTER_ITEMS = "Revise or replace the weak items: a larger sample would not make them reliable."


def pairs_table(fit: Fit) -> Table | None:
    """Each pair of factors, with what the Fornell–Larcker criterion compares with their AVE."""
    found = discriminant_validity(fit, PROB)
    if found.empty:
        return None
    frame = found[["correlation", "htmt", "htmt2"]].copy()
    frame.insert(1, "shared_variance", found["correlation"] ** 2)
    caption = f"Factor correlations, with {PROB:.0%} intervals, and heterotrait–monotrait ratios"
    headings = {"shared_variance": "shared variance", "htmt": "HTMT", "htmt2": "HTMT2"}
    return Table.unitless(caption, frame, headings=headings).with_intervals(found)


def items_table(fit: Fit) -> Table | None:
    found = item_statistics(fit)
    if found.empty:
        return None
    frame = found.drop(columns="reversed")
    if found["reversed"].any():
        frame["reversed"] = np.where(found["reversed"], "yes", "")
    caption = "Item–total correlations, and alpha if the item is deleted"
    headings = {
        "item_total": "item–total",
        "corrected_item_total": "corrected item–total",
        "alpha_if_deleted": "alpha if deleted",
    }
    return Table.unitless(caption, frame, headings=headings, most=None)


def indistinct_factors(
    fit: Fit, pairs: Table | None, waves: list[list[str]] | None
) -> dict[tuple[Any, Any], pd.Series]:
    """The pairs that may be one factor, each with its row for the group where it correlates most.

    Among many groups one would pass the cutoff by chance, so it must be passed on average, or in
    some group by the whole interval.
    """
    if pairs is None:
        return {}
    found = {}
    for (a, b), rows in pairs.with_ends().groupby(level=["factor", "other"], sort=False):
        sizes = rows["correlation"].abs()
        least = np.maximum(rows["correlation_lower"], -rows["correlation_upper"])
        is_high = sizes.mean() > MOST_CORRELATION or (least > MOST_CORRELATION).any()
        if is_high and not _are_occasions(fit, a, b, waves):
            found[a, b] = rows.iloc[sizes.argmax()]
    return found


def _are_occasions(fit: Fit, a: Any, b: Any, waves: list[list[str]] | None) -> bool:
    """Whether two factors are one construct measured twice, which may well be stable.

    Either `waves` says so, or each item's residual correlates with that of its counterpart.
    """
    names = {plain_spelling(a), plain_spelling(b)}
    if any(names <= set(map(plain_spelling, series)) for series in zip(*waves or ())):
        return True
    return bool(are_occasions(fit.stated)[fit.factors.index(a), fit.factors.index(b)])


def of_indistinct(fit: Fit, indistinct: dict[tuple[Any, Any], pd.Series]) -> list[Finding]:
    found = []
    for (a, b), row in sorted(indistinct.items(), key=lambda pair: -abs(pair[1]["correlation"])):
        names, figures = listing([a, b]), []
        if row["correlation_lower"] < row["correlation_upper"]:
            ends = f"{row['correlation_lower']:.2f} to {row['correlation_upper']:.2f}"
            figures.append(f"{PROB:.0%} interval {ends}")
        if np.isfinite(row["htmt"]):
            figures.append(f"HTMT {row['htmt']:.2f}")
        where = f" in group {listing([row.name[0]])}" if fit.labels.is_grouped else ""
        details = f" ({'; '.join(figures)})" if figures else ""
        text = (
            f"The factors {names} correlate {row['correlation']:.2f}{where}{details}, beyond the "
            f"conventional cutoff of {MOST_CORRELATION} for discriminant validity."
        )
        headline = f"The factors {names} may be one: their discriminant validity is in doubt."
        advice = (
            f"Compare this model with one that merges {names}, and keep both only if theory and "
            "their relations to other variables tell them apart."
        )
        if any({a, b} <= set(singular) for singular in fit.singular):
            advice = ""  # the improper solution has its own
        found.append(Finding(VALIDITY, text, Gravity.INDISTINCT_FACTORS, headline, advice))
    return found


def weak_items(fit: Fit) -> list[Finding]:
    """The factors whose items are too weakly related, in every group and beyond sampling error.

    This rests on the items' own correlations, since weak items' loadings are erratic.
    """
    sums, weak = sums_of(fit), {}
    covariances = [observed_covariance(fit, group) for group in fit.shown_groups]
    for factor, items, keys in sums.each():
        m = len(items)
        if factor >= fit.n_factors or m < 2 or not sums.indicators[items, factor].all():
            continue
        by_group = []
        for covariance in covariances:
            own = covariance[np.ix_(items, items)]
            scaled = keys / np.sqrt(own.diagonal())
            by_group.append(
                [(own @ scaled @ scaled - m) / (m * (m - 1)), cronbach_alpha(own, keys)]
            )
        r, alpha = np.max(by_group, axis=0)
        # Fisher's standard error of an intraclass correlation.
        error = (
            (1 - r) * (1 + (m - 1) * r) * np.sqrt(2 / (m * (m - 1) * fit.moments.effective_rows))
        )
        if r + ONE_SIDED_Z * error < LEAST_INTER_ITEM and alpha < LEAST_ALPHA:
            weak[fit.factors[factor]] = f"{r:z.2f} on average (alpha {alpha:z.2f})"
    if not weak:
        return []
    text = " ".join(f"The items of {listing([name])} correlate {weak[name]}." for name in weak)
    text += f" A scale's items should correlate at least {LEAST_INTER_ITEM}."
    headline = f"The items of {listing(weak)} are too weakly related to form a reliable scale."
    return [Finding(VALIDITY, text, Gravity.WEAK_ITEMS, headline, BETTER_ITEMS)]


def lost_group_factor(fit: Fit) -> list[Finding]:
    """The sign that a bifactor rotation has one group factor fewer than there are subscales.

    Either one subscale defines the general factor, or a group factor contrasts two subscales.
    """
    if not has_bifactor_rotation(fit):
        return []
    loadings, has_item = fit.standardized().loadings.to_numpy(), sums_of(fit).keys[:, 1:] != 0
    keyed = np.sign(loadings[:, :1]) * loadings[:, 1:] * has_item
    is_along = (keyed * keyed.sum(axis=0) > 0).any(axis=1)
    if len(alone := [name for name, own in zip(fit.names, is_along) if not own]) < FEWEST_ITEMS:
        return []
    text = (
        f"The items {listing(alone)} have no group factor of their own: their group loadings are "
        "small, or oppose those of other items. If they form a subscale, omega hierarchical and "
        "ECV are biased."
    )
    headline = "This bifactor solution may misrepresent factors that are merely correlated."
    advice = bifactor_advice(fit.n_factors)
    return [Finding(VALIDITY, text, Gravity.INDISTINCT_FACTORS, headline, advice)]


def has_bifactor_rotation(fit: Fit) -> bool:
    return fit.rotation is not None and fit.rotation.has_general_factor


def bifactor_advice(k: int) -> str:
    return (
        f"Find the subscales with -k {k} --rotation oblimin, and then test a general factor with "
        "a confirmatory bifactor or second-order model."
    )


def is_large_sample(fit: Fit) -> bool:
    return fit.moments.effective_rows >= LARGE_SAMPLE * len(fit.shown_groups)
