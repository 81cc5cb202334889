"""What a reader must be told about a fit of ordinal items."""

from typing import TYPE_CHECKING

from fa_pymc.data.arrays import Array
from fa_pymc.display import count, figure, listing
from fa_pymc.families.ordinal.correlations import FEWEST_ROWS, LARGEST
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.workflow.fitting.printing import solution_notes
from fa_pymc.workflow.fitting.rivals import count_tied

if TYPE_CHECKING:
    from fa_pymc.workflow.ordinal.result import OrdinalFit

PAIRS_NAMED = 4


def describe_data(statistics: Statistics) -> str:
    n, p = statistics.n_obs, len(statistics.coding.names)
    n_missing = int(n * p - statistics.margins.counts.sum())
    return f"{count(n, 'row')}, {count(p, 'variable')}, {count(n_missing, 'missing cell')}"


def notes(fit: "OrdinalFit") -> list[str]:
    found = solution_notes(fit)
    if fit.one_sided:
        found.append(
            f"Nearly every row has the same answer to {listing(fit.one_sided)}. The loadings of "
            "such an item come out too small, and get no errors: drop it, or use sample()."
        )
    if (n_tied := count_tied(fit.found[:, 0], fit)) < len(fit.found):
        (best, times), (following, _) = fit.found[[0, n_tied]]
        found.append(
            f"{len(fit.found)} local optima met. {times:.0f} of {fit.n_starts} starts reached this "
            f"one; the next is {figure(following - best)} higher in F."
        )
    return found + correlation_notes(fit.statistics)


def correlation_notes(statistics: Statistics) -> list[str]:
    def named(pairs: Array) -> str:
        names = statistics.coding.names
        return listing((f"{names[i]} with {names[j]}" for i, j in pairs), PAIRS_NAMED)

    found = []
    if len(pairs := statistics.at_limit):
        found.append(
            f"The correlation is at its limit, ±{LARGEST}, for {named(pairs)}: no row contradicts "
            "a perfect one. Drop or merge one of each pair."
        )
    if len(pairs := statistics.corrected):
        found.append(
            f"Empty cells would make the correlation ±1 for {named(pairs)}. Half a count was put "
            "into one, as lavaan does for 2 × 2 tables; such correlations are rough."
        )
    if (least := statistics.least_eigenvalue) < 0:
        found.append(
            f"The correlation matrix is indefinite (least eigenvalue {figure(least)}), as "
            "estimates made pair by pair can be. It is fitted as it is, since least squares needs "
            "no inverse."
        )
    if len(pairs := statistics.unpaired):
        found.append(
            f"Fewer than {FEWEST_ROWS} rows observe {named(pairs)}. The fit and its degrees of "
            "freedom leave out such pairs."
        )
    if (statistics.margins.counts < statistics.n_obs).any():
        found.append(
            "Each correlation uses the rows that have both its variables, which is unbiased if "
            "cells are missing completely at random. sample() needs only missing at random."
        )
    return found
