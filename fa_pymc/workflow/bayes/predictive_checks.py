"""Posterior predictive checks of the two things that a Gaussian factor model assumes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display
from fa_pymc.core.gaussian.likelihood import score_matrix
from fa_pymc.core.gaussian.rows import terms_at
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.blocks import find_patterns
from fa_pymc.data.standardized import Stack
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.inputs import Seed, as_rng

LEVEL = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveChecks(display.Printable):
    """The data against replicates from the posterior. A check fires at a p-value under 0.01.

    Attributes
    ----------
    residual_p_value : float
        For the largest residual correlation, given the other variables.
    worst_pairs : DataFrame
        The five pairs with the largest such residuals, and each one's z-score.
    kurtosis_p_value : float
        Two-sided, for Mardia's multivariate kurtosis.
    kurtosis_ratio : float
        Its observed value over the replicates'. Above 1, the tails are heavier than Gaussian.
    """

    residual_p_value: float
    worst_pairs: pd.DataFrame
    kurtosis_p_value: float
    kurtosis_ratio: float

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
                f"{worst}. Add a factor, or drop one of a redundant pair."
            )
        kurtosis = f"Multivariate kurtosis is as expected (p = {self.kurtosis_p_value:.2f})."
        if not self.kurtosis_ok:
            kurtosis = (
                f"The rows are not Gaussian: kurtosis is {self.kurtosis_ratio:.2f} times the "
                f"expected (p < {LEVEL}). Intervals may mislead; compare them with a bootstrap."
            )
        return [residuals, kurtosis]

    @property
    def concerns(self) -> list[str]:
        """The explanations of the checks that fired."""
        passed = self.residuals_ok, self.kurtosis_ok
        return [sentence for sentence, ok in zip(self.explanation, passed) if not ok]

    def __str__(self) -> str:
        pairs = self.worst_pairs.map(
            lambda cell: display.visible(cell) if isinstance(cell, str) else cell
        )
        return display.paragraphs(self.explanation) + f"\n{display.table(pairs)}" * bool(len(pairs))


def predictive_checks(
    posterior: xr.DataTree, *, draws: int = 400, random_seed: Seed = 0
) -> PredictiveChecks:
    """Check residual correlations and kurtosis. Replicates have the data's own missing cells."""
    read, rng = Posterior.read(posterior), as_rng(random_seed)
    rows, points = (
        read.require_rows("A predictive check"),
        read.spaced(as_integer(draws, "draws", 1)),
    )
    n, p = rows.shape
    limits.require(p, limits.DENSE_VARIABLES, "variables to check in pairs", "Study a subset.")
    seen = ~np.isnan(rows)
    observed, missingness, counts = find_patterns(seen)
    first, second = np.triu_indices(p, 1)
    together = np.maximum((observed.T * counts @ observed)[first, second], 1)

    def measure(values: Array, point: Point) -> tuple[Array, float]:
        """Each pair's residual partial correlation, and the kurtosis."""
        stack = Stack(np.nan_to_num(values), np.ones(n), missingness, observed * 1.0, counts * 1.0)
        spread = point.precisions() ** -0.5
        residuals = (score_matrix(stack, point) * np.outer(spread, spread))[first, second]
        distances = terms_at(values, point).distance
        return residuals * n / together, float(np.mean(distances**2) / np.mean(distances) ** 2)

    size = len(points.mean)
    total, largest, kurtosis = np.zeros(len(first)), np.empty((size, 2)), np.empty((size, 2))
    for i in range(size):
        point = points.take(i)
        for j, values in enumerate([rows, np.where(seen, point.simulate(n, rng), np.nan)]):
            residuals, kurtosis[i, j] = measure(values, point)
            largest[i, j] = np.abs(residuals * np.sqrt(together)).max(initial=0)
            total += residuals * (j == 0)

    z = total / size * np.sqrt(together)
    worst = np.argsort(-np.abs(z))[:5]
    pairs = [(read.names[first[i]], read.names[second[i]], total[i] / size, z[i]) for i in worst]
    heavier = np.mean(kurtosis[:, 1] >= kurtosis[:, 0])
    return PredictiveChecks(
        float(np.mean(largest[:, 1] >= largest[:, 0])),
        pd.DataFrame(pairs, columns=["first", "second", "residual", "z"]),
        float(2 * min(heavier, 1 - heavier)),
        float(kurtosis[:, 0].mean() / kurtosis[:, 1].mean()),
    )
