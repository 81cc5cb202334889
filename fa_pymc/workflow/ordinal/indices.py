"""Tests and indices of fit for ordinal items, as lavaan's WLSMV has them."""

from dataclasses import dataclass, replace
from math import isnan
from typing import TYPE_CHECKING

import numpy as np

from fa_pymc import display
from fa_pymc.workflow.fitting.indices import with_scaled_tests, with_tests
from fa_pymc.workflow.fitting.indices_result import FitTest, Indices

if TYPE_CHECKING:
    from fa_pymc.workflow.ordinal.result import OrdinalFit


@dataclass(frozen=True, repr=False)
class OrdinalIndices(Indices):
    """`chi_square` is (n − 1)F, which has no χ² distribution: `p_value` is the scaled test's."""

    @property
    def tests(self) -> list[FitTest]:
        return super().tests[:1]

    def _about_tests(self) -> list[str]:
        if isnan(self.p_value):
            return []
        return [
            f"Scaled chi-square {self.chi_square_scaled:.2f} on {self.df} df, "
            f"{display.p_value(self.p_value)} (unscaled {self.chi_square:.2f}), with "
            f"{self.n_parameters} parameters."
        ]


def ordinal_indices(fit: "OrdinalFit") -> Indices:
    statistics, df, size = fit.statistics, fit.df, fit.n_obs - 1
    categories = statistics.coding.n_categories
    n_statistics = statistics.n_pairs + int(np.where(categories, categories - 1, 2).sum())
    residuals = fit.residuals.to_numpy()[np.tril_indices(len(categories))]
    found: Indices = OrdinalIndices(
        df=df,
        n_parameters=n_statistics - max(df, 0),
        chi_square=size * fit.discrepancy,
        srmr=float(np.sqrt(np.nanmean(residuals**2))),
    )
    if df <= 0:
        return replace(found, unavailable="the model leaves no degrees of freedom")

    sandwich, baseline_df = fit.sandwich, statistics.n_pairs
    baseline = size * float(np.nansum(np.triu(statistics.weights * statistics.correlations**2, 1)))
    found = with_tests(found, baseline, baseline_df, size)
    found = with_scaled_tests(
        found,
        sandwich.model.scaled(found.chi_square, df),
        sandwich.baseline.scaled(baseline, baseline_df),
        baseline_df,
        size,
    )
    return replace(
        found, p_value=found.p_value_scaled, scaling_factor=sandwich.model.scaling_factor(df)
    )
