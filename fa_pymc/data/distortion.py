"""Whether a long rating scale can be treated as continuous, judged by the bias that results.

An item is a step function of a standard normal variable z. Its best quadratic approximation is
proportional to z + c(z² − 1)/2, where the curvature c follows from the item's margin alone, and is
about a third of its skewness. Curvature misleads a linear model in two ways:

- it adds cᵢcⱼr²/2 to a correlation r, which looks like one more factor if the items' c differ;
- it multiplies a loading by 1 + cδ in a group whose mean is δ standard deviations higher.

Each is measured by what it is expected to add to a model's χ², so that a distortion counts only
if the sample is large enough to show it. The limits are set by simulation: see the benchmarks.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import LEAST_VARIANCE

FACTOR_LIMIT = 0.25  # for each item; the formula gives too little once it is far above this
LOADINGS_LIMIT = 0.4  # times √df; just under it, a 5% test rejects about one time in ten
# So many rows are counted, and as many more are not. That keeps mild skews continuous in a survey
# of the usual size. In a larger one they too would mislead, so the count then rises again.
MOST_ROWS = 1500
FACTOR_SHARE = 1 / 20  # of a large sample, so that the limit is half the log n that BIC asks
VARIANCES_LIMIT = 1.0  # times √df; it only qualifies a verdict, since most skewed scales exceed it
LEAST_ROWS = 30  # with fewer, the margins are mostly sampling error
LEAST_EIGENVALUE = 0.1  # correlations from pairs, or of near copies, can have no usable inverse
SHARE_AT_ONE_END = 0.5  # of an item's responses: no quadratic approximates such a floor or ceiling
SHARE_OF_ITEMS = 1 / 3  # that have one, for the scale as a whole to be ordinal
NEARNESS = 8  # a power of cosines, which gives items on other factors almost no weight

FLOOR = "many items have over half of their responses at one end of the scale"
FALSE_FACTOR = "their unequal skews could produce a spurious factor"
FALSE_DIFFERENCE = "their skews could make equal loadings seem to differ between {}"


def harm_of_scoring(
    rows: Array, is_scored: Array, comparisons: dict[str, list[Array]] | None = None
) -> str:
    """What is wrong with taking the `is_scored` columns of `rows` as numbers; empty if nothing.

    The other columns are ordinal anyway. Each of the `comparisons`, such as "groups", has the
    parts (·, q) whose loadings are compared, with corresponding columns.
    """
    if len(rows) < LEAST_ROWS or not is_scored.any():
        return ""
    for name, parts in (comparisons or {}).items():
        if loadings_distortion(parts) > LOADINGS_LIMIT:
            return FALSE_DIFFERENCE.format(name)
    if _have_floors(rows)[is_scored].mean() >= SHARE_OF_ITEMS:
        return FLOOR
    return FALSE_FACTOR if factor_distortion(rows, is_scored) > FACTOR_LIMIT else ""


def curvatures(rows: Array) -> Array:
    """Each item's curvature c (p,), from the steps between its categories and its thresholds."""
    ascending = np.sort(rows.T)  # NaN comes last, and is greater than nothing
    item, last = np.divmod(np.flatnonzero(ascending[:, 1:] > ascending[:, :-1]), len(rows) - 1)
    low, high = (ascending[item, at] - ascending[item, 0].astype(float) for at in (last, last + 1))
    above = 1 - (last + 1) / np.count_nonzero(~np.isnan(rows), axis=0)[item]
    thresholds = -ndtri(above)
    slopes = (high - low) * np.exp(-(thresholds**2) / 2) / np.sqrt(2 * np.pi)
    by_step = [(high - low) * above, (high**2 - low**2) * above, slopes, slopes * thresholds]
    mean, mean_square, slope, bend = (np.bincount(item, own, rows.shape[1]) for own in by_step)
    return np.sqrt(mean_square - mean**2) * bend / np.where(slope > 0, slope, 1) ** 2


def factor_distortion(rows: Array, is_scored: Array) -> float:
    """The χ², for each item, of the part of D = cᵢcⱼr²/2 that no factor model takes up.

    That is n tr(R⁻¹DR⁻¹D)/2, less its regression on changes of each item's scale and uniqueness.
    """
    p, c = rows.shape[1], curvatures(rows) * is_scored
    correlations, inverse, _ = _correlations([rows])
    relative = inverse @ (np.outer(c, c) * correlations**2 / 2)
    crossed = np.diag(np.diag(inverse))
    information = np.block(
        [[np.eye(p) + correlations * inverse, crossed], [crossed, inverse**2 / 2]]
    )
    score = np.append(np.diag(relative), np.diag(relative @ inverse) / 2)
    taken_up = score @ np.linalg.lstsq(information, score)[0]
    n = _counted_rows([rows], FACTOR_SHARE).sum()
    return float(n * (np.sum(relative * relative.T) / 2 - taken_up) / p)


def loadings_distortion(parts: Sequence[Array]) -> float:
    """The χ², over √df, that the parts' means add to a test of equal loadings.

    Invariant items differ in their means only along the factors, for which the leading principal
    components stand. A change that an item shares with those near it is one of a factor's variance.
    """
    parts = [part for part in parts if not np.isnan(part).all()] or parts[:1]
    pooled, p = np.vstack(parts), parts[0].shape[1]
    if p < 2 or len(parts) < 2:
        return 0.0
    correlations, inverse, shifts = _correlations(parts)
    variances, axes = np.linalg.eigh(correlations)
    leading = axes[:, variances > 1]
    changes = shifts @ leading @ leading.T * curvatures(pooled)
    information = np.maximum(np.diag(inverse) - 1, 0)  # a row's, on each loading's logarithm
    directions = leading / np.linalg.norm(leading, axis=1, keepdims=True).clip(LEAST_VARIANCE)
    nearness = information[:, None] * (directions @ directions.T) ** NEARNESS
    changes -= changes @ nearness / nearness.sum(axis=0).clip(LEAST_VARIANCE)
    chi_square = _counted_rows(parts) @ changes**2 @ information
    return float(chi_square / np.sqrt((p - 1) * (len(parts) - 1)))


def could_cause_difference(parts: Sequence[Array], kind: str) -> bool:
    """Whether the skews could be why the parts' "loadings" or "residuals" differ.

    A residual variance is multiplied by (1 + cδ)², and each row has the information ½ on its log.
    """
    if kind != "residuals":
        return loadings_distortion(parts) > LOADINGS_LIMIT / 2
    changes = 2 * _correlations(parts)[2] * curvatures(np.vstack(parts))
    chi_square = np.sum([*map(len, parts)] @ changes**2) / 2
    return bool(chi_square > VARIANCES_LIMIT * np.sqrt(changes[1:].size))


def _have_floors(rows: Array) -> Array:
    """True (p,) for a floor or ceiling effect. Binary items do not count, since all have one."""
    low, high = (np.sum(rows == end.reduce(rows), axis=0) for end in (np.fmin, np.fmax))
    counts = np.sum(~np.isnan(rows), axis=0)
    return (low + high < counts) & (np.maximum(low, high) > SHARE_AT_ONE_END * counts)


def _counted_rows(parts: Sequence[Array], share: float = 1) -> Array:
    """Each part's number of values per variable, scaled to MOST_ROWS or a `share` of the rest."""
    sizes = np.array([np.count_nonzero(~np.isnan(part)) / part.shape[1] for part in parts])
    most = max(MOST_ROWS, share * (sizes.sum() - MOST_ROWS))
    return sizes * min(most / sizes.sum(), 1)


def _correlations(parts: Sequence[Array]) -> tuple[Array, Array, Array]:
    """The within-part correlations, their inverse, and the standardised means (parts, p)."""
    observed = [~np.isnan(part) for part in parts]
    counts = np.array([seen.sum(axis=0) for seen in observed])
    centred = [np.where(seen, part, 0.0) for part, seen in zip(parts, observed)]
    totals = np.array([part.sum(axis=0) for part in centred])
    means = totals / counts.clip(1)
    shifts = (means - totals.sum(axis=0) / counts.sum(axis=0).clip(1)) * (counts > 0)
    for part, mean, seen in zip(centred, means, observed):
        np.subtract(part, mean, out=part, where=seen)
    products = sum(part.T @ part for part in centred)
    n_pairs = sum(len(seen) if seen.all() else seen.T @ (1.0 * seen) for seen in observed)
    covariances = products / np.maximum(n_pairs, 1)
    spreads = np.sqrt(np.diag(covariances)).clip(LEAST_VARIANCE)
    variances, axes = np.linalg.eigh(covariances / np.outer(spreads, spreads))
    variances = variances.clip(LEAST_EIGENVALUE)
    return axes * variances @ axes.T, axes / variances @ axes.T, shifts / spreads
