"""Posterior predictive checks of the two things that a factor model assumes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.standardized import Stack, find_patterns
from fa_pymc.families.student.likelihood import weighted
from fa_pymc.families.student.tails import Distances, with_tails
from fa_pymc.gaussian.likelihood import score_matrix
from fa_pymc.gaussian.rows import terms_at
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.narrowness import student_call, width_ratios
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.inputs import Seed, as_rng

LEVEL = 0.01
N_PAIRS = 5
NOTICEABLE = 1.05  # a ratio of widths under this leaves a 95% interval covering about 94%
DATA, REPLICATE = 0, 1


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveChecks(display.Printable):
    """The data against replicates from the posterior. A check fires at a p-value under 0.01.

    Attributes
    ----------
    residual_p_value : float
        For the residual correlations, each given the other variables: the smaller of the p-values
        of the largest and of their sum of squares. For ordinal items, that of the largest.
    worst_pairs : DataFrame
        The five pairs with the largest such residuals, and each one's z-score and group.
    kurtosis_p_value : float
        Two-sided, for Mardia's multivariate kurtosis.
    kurtosis_ratio : float
        Its observed value over the replicates'. Above 1, the tails are heavier than the model's.
    too_narrow : float
        If the kurtosis check fires for the normal family: how many times wider its intervals should
        be, as robust over normal-theory standard errors. It is the median over the loadings and
        uniquenesses, and `too_narrow_at_most` is the largest. Otherwise NaN.
    """

    residual_p_value: float
    worst_pairs: pd.DataFrame
    kurtosis_p_value: float
    kurtosis_ratio: float
    model: FactorModel
    too_narrow: float = np.nan
    too_narrow_at_most: float = np.nan

    @property
    def residuals_ok(self) -> bool:
        return self.residual_p_value >= LEVEL

    @property
    def kurtosis_ok(self) -> bool:
        return self.kurtosis_p_value >= LEVEL

    @property
    def explanation(self) -> list[str]:
        residuals = f"Residual correlations are as expected (p = {self.residual_p_value:.2f})."
        if not self.residuals_ok:
            worst = display.listing(self.worst_pairs[["first", "second"]].iloc[0])
            residuals = (
                f"The factors leave correlations unexplained (p < {LEVEL}), most of all between "
                f"{worst}. Add a factor or a residual covariance, or drop one of a redundant pair."
            )
        kurtosis = f"Multivariate kurtosis is as expected (p = {self.kurtosis_p_value:.2f})."
        if not self.kurtosis_ok:
            family = "Student t" if self.model.is_student else "Gaussian"
            kurtosis = (
                f"The rows are not {family}: kurtosis is {self.kurtosis_ratio:.2f} times the "
                f"expected (p < {LEVEL}). {self._consequence}"
            )
        return [residuals, kurtosis]

    @property
    def _consequence(self) -> str:
        robust = "fa.fit(data, model).standard_errors()"
        if self.model.is_student:
            return f"Compare the intervals with the robust ones of {robust}."
        width = "These intervals are about right"
        if self.too_narrow_at_most >= NOTICEABLE:
            width = (
                f"These intervals are too narrow: they should be {self.too_narrow:.2f} times as "
                f"wide, and some {self.too_narrow_at_most:.2f} times"
            )
        elif self.too_narrow <= 1 / NOTICEABLE:
            width = f"These intervals are too wide: {self.too_narrow:.2f} of their width would do"
        if self.kurtosis_ratio < 1:
            return f"{width}. {robust} allows for light tails."
        return f"{width}. To allow for heavy tails: fa.sample(data, {student_call(self.model)})."

    @property
    def concerns(self) -> list[str]:
        """The explanations of the checks that fired."""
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


def predictive_checks(
    posterior: xr.DataTree, *, draws: int = 400, random_seed: Seed = 0
) -> PredictiveChecks:
    """Check residual correlations and kurtosis. Replicates have the data's own missing cells."""
    read, rng = Posterior.read(posterior), as_rng(random_seed)
    most = as_integer(draws, "draws", 1)
    if read.coding is not None:
        from fa_pymc.workflow.ordinal.predictive_checks import check_ordinal_posterior

        return check_ordinal_posterior(read, most, rng)
    rows = read.require_rows("A predictive check")
    limits.require(
        rows.shape[1], limits.DENSE_VARIABLES, "variables to check in pairs", "Study a subset."
    )
    present = np.unique(read.row_groups)
    offsets = None if read.row_offsets is None else read.row_offsets[read.spacing(most)]
    nu = None if read.nu is None else read.nu[read.spacing(most)]
    groups = [
        _measure(rows[read.row_groups == g], read.spaced(most, g), nu, offsets, rng)
        for g in present
    ]

    largest = np.max([group.largest for group in groups], axis=0)
    total = np.sum([group.squared_z for group in groups], axis=0)
    mean_square = np.sum([group.squared_distances for group in groups], axis=0) / len(rows)
    mean = np.sum([group.distances for group in groups], axis=0) / len(rows)
    kurtosis = mean_square / mean**2
    heavier = _p_value(kurtosis)
    checks = PredictiveChecks(
        residual_p_value=min(_p_value(largest), _p_value(total)),
        worst_pairs=_worst_pairs(read, dict(zip(present, groups))),
        kurtosis_p_value=2 * min(heavier, 1 - heavier),
        kurtosis_ratio=float(np.median(kurtosis[:, DATA]) / np.median(kurtosis[:, REPLICATE])),
        model=read.model,
    )
    if checks.kurtosis_ok or read.model.is_student:
        return checks
    ratios = width_ratios(read, checks.kurtosis_ratio)
    return replace(
        checks, too_narrow=float(np.median(ratios)), too_narrow_at_most=float(ratios.max())
    )


def _p_value(measures: Array) -> float:
    return float(np.mean(measures[:, REPLICATE] >= measures[:, DATA]))


class _Measures(NamedTuple):
    """Of one group. The first four are (draws, 2), for the data and for a replicate."""

    largest: Array  # |z| among the residual correlations
    squared_z: Array  # their sum, which shows misfit that is spread over many pairs
    distances: Array  # Σ rᵀΣ⁻¹r
    squared_distances: Array
    residuals: Array  # (pairs,): the data's, averaged over the draws
    z: Array  # (pairs,)


def _measure(
    rows: Array, points: Point, nu: Array | None, offsets: Array | None, rng: np.random.Generator
) -> _Measures:
    """A pair's residual is its entry of B = Σ⁻¹(S − Σ)Σ⁻¹, scaled as a partial correlation."""
    (n, p), size, seen = rows.shape, len(points.mean), ~np.isnan(rows)
    observed, missingness, counts = find_patterns(seen)
    pairs = np.triu_indices(p, 1)
    n_together = np.maximum((observed.T * counts @ observed)[pairs], 1)
    largest, squared_z, distances, squares = np.empty((4, size, 2))
    total = np.zeros(len(n_together))
    for i in range(size):
        point = points.take(i)
        spread = point.precisions() ** -0.5
        replicate = np.where(seen, point.simulate(n, rng), np.nan)
        if nu is not None:
            replicate = with_tails(replicate, point.mean, nu[i], rng)
        about_one_mean = rows if offsets is None else rows - offsets[i]
        for j, values in [(DATA, about_one_mean), (REPLICATE, replicate)]:
            stack = Stack(
                np.nan_to_num(values), np.ones(n), missingness, 1.0 * observed, 1.0 * counts
            )
            of_rows = terms_at(values, point).distance
            if nu is not None:
                stack = weighted(stack, Distances.of(of_rows, values).weights(nu[i]))
            scaled = score_matrix(stack, point) * np.outer(spread, spread)
            residuals = scaled[pairs] * n / n_together
            z = residuals * np.sqrt(n_together)
            largest[i, j], squared_z[i, j] = np.abs(z).max(initial=0), z @ z
            distances[i, j], squares[i, j] = of_rows.sum(), of_rows @ of_rows
            if j == DATA:
                total += residuals
    mean = total / size
    return _Measures(largest, squared_z, distances, squares, mean, mean * np.sqrt(n_together))


def _worst_pairs(read: Posterior, groups: dict[int, _Measures]) -> pd.DataFrame:
    first, second = np.triu_indices(len(read.names), 1)
    records = [
        (read.names[first[i]], read.names[second[i]], own.residuals[i], own.z[i], read.groups[g])
        for g, own in groups.items()
        for i in np.argsort(-np.abs(own.z))[:N_PAIRS]
    ]
    records.sort(key=lambda record: -abs(record[3]))
    table = pd.DataFrame(records[:N_PAIRS], columns=["first", "second", "residual", "z", "group"])
    return table if read.group_dims else table.drop(columns="group")
