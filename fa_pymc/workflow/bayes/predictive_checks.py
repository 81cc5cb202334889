"""Posterior predictive checks of the two things that a factor model assumes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.families.distribution import (
    CHECK_LEVEL,
    DATA,
    REPLICATE,
    Discrepancies,
    Distribution,
    Kurtosis,
)
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.rows import MatchedRows
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.inputs import Seed, as_rng

N_PAIRS = 5
MOST_PARAMETERS = 1500  # with more, standard errors would take longer than the check itself


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveChecks(display.Printable):
    """The data against replicates from the posterior. A check fires at a p-value under 0.01.

    Attributes
    ----------
    residual_p_value : float
        For the residual correlations, each given the other variables: the smaller of the p-values
        of the largest and of their sum of squares. For ordinal items they are the answers'
        correlations, less the replicates' mean.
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
    distribution: Distribution
    too_narrow: float = np.nan
    too_narrow_at_most: float = np.nan

    @property
    def residuals_ok(self) -> bool:
        return self.residual_p_value >= CHECK_LEVEL

    @property
    def kurtosis_ok(self) -> bool:
        return self.kurtosis_p_value >= CHECK_LEVEL

    @property
    def explanation(self) -> list[str]:
        residuals = f"Residual correlations are as expected (p = {self.residual_p_value:.2f})."
        if not self.residuals_ok:
            worst = display.listing(self.worst_pairs[["first", "second"]].iloc[0])
            residuals = (
                f"The factors leave correlations unexplained (p < {CHECK_LEVEL}), most of all "
                f"between {worst}. Add a factor or a residual covariance, or drop one of a "
                "redundant pair."
            )
        kurtosis = f"Multivariate kurtosis is as expected (p = {self.kurtosis_p_value:.2f})."
        if not self.kurtosis_ok:
            kurtosis = self.distribution.advise_on_kurtosis(self._kurtosis, self.model)
        return [residuals, kurtosis]

    @property
    def plain_explanation(self) -> list[str]:
        """The `explanation` without calls in Python, for a report."""
        residuals, kurtosis = self.explanation
        if not self.kurtosis_ok:
            kurtosis = self.distribution.describe_kurtosis(self._kurtosis)
        return [residuals, kurtosis]

    @property
    def _kurtosis(self) -> Kurtosis:
        return Kurtosis(self.kurtosis_ratio, self.too_narrow, self.too_narrow_at_most)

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
    spacing = read.spacing(as_integer(draws, "draws", 1))
    matched = MatchedRows.of(read, None, "A predictive check")
    limits.require(
        len(read.names), limits.DENSE_VARIABLES, "variables to check in pairs", "Study a subset."
    )
    groups = {
        group: read.distribution.discrepancies(rows, of_group.take(spacing), rng)
        for group, _, rows, of_group in matched.by_group()
    }

    largest = np.max([own.largest_z for own in groups.values()], axis=0)
    total = np.sum([own.sum_of_squared_z for own in groups.values()], axis=0)
    squares = np.sum([own.squared_distances for own in groups.values()], axis=0)
    sums = np.sum([own.distances for own in groups.values()], axis=0)
    kurtosis = len(matched.labels) * squares / sums**2
    heavier = _p_value(kurtosis)
    checks = PredictiveChecks(
        residual_p_value=min(_p_value(largest), _p_value(total)),
        worst_pairs=_worst_pairs(read, groups),
        kurtosis_p_value=2 * min(heavier, 1 - heavier),
        kurtosis_ratio=float(np.median(kurtosis[:, DATA]) / np.median(kurtosis[:, REPLICATE])),
        model=read.model,
        distribution=read.distribution,
    )
    if checks.kurtosis_ok:
        return checks
    ratios = read.distribution.width_ratios(checks.kurtosis_ratio, lambda: _ratios_of_errors(read))
    return replace(
        checks, too_narrow=float(np.median(ratios)), too_narrow_at_most=float(ratios.max())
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
    """Robust over normal-theory errors, for each loading and uniqueness that has them."""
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
