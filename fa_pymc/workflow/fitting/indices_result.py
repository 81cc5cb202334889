"""The record of a fit's tests and indices, and how it reads."""

from dataclasses import dataclass
from math import isnan, nan
from typing import NamedTuple

import pandas as pd

from fa_pymc import display
from fa_pymc.display import Part, Table, p_value

REJECTED = 0.05  # the p-value under which a test rejects its hypothesis


class FitTest(NamedTuple):
    """A chi-square test, with the indices that are built on it."""

    name: str
    chi_square: float
    p_value: float
    rmsea: float
    rmsea_lower: float
    rmsea_upper: float
    cfi: float
    tli: float


@dataclass(frozen=True, repr=False)
class Indices(display.Printable):
    """Tests and indices of fit. Those that do not exist are NaN, and `unavailable` says why.

    Attributes
    ----------
    chi_square, df, p_value
        The likelihood-ratio test against the saturated model: nD.
    chi_square_bartlett, p_value_bartlett
        With n − 1 − (2p + 5)/6 − 2k/3 in place of n, as R's factanal reports it. Not for a text.
    rmsea, rmsea_lower, rmsea_upper
        With its 90% interval.
    cfi, tli
        Against the independence model.
    chi_square_scaled, scaling_factor, p_value_scaled
        The test for rows that need not be Gaussian: `chi_square` over `scaling_factor`, as in
        lavaan's MLR. It needs the rows; where it is NaN, `scaling_unavailable` says why.
    rmsea_scaled, rmsea_scaled_lower, rmsea_scaled_upper, cfi_scaled, tli_scaled
        The indices built on it, which lavaan calls `rmsea.scaled` and so on.
    srmr
        Including the diagonal and any means that count.
    aic, bic, n_parameters
        The means count as parameters only with missing cells, in groups, or if a text has `~ 1`.
    kmo
        The Kaiser–Meyer–Olkin measure of sampling adequacy.
    sphericity_chi_square, sphericity_df, sphericity_p_value
        Bartlett's test that the variables are uncorrelated.
    """

    df: int
    n_parameters: int
    aic: float = nan
    bic: float = nan
    chi_square: float = nan
    p_value: float = nan
    chi_square_bartlett: float = nan
    p_value_bartlett: float = nan
    rmsea: float = nan
    rmsea_lower: float = nan
    rmsea_upper: float = nan
    cfi: float = nan
    tli: float = nan
    srmr: float = nan
    kmo: float = nan
    sphericity_chi_square: float = nan
    sphericity_df: float = nan
    sphericity_p_value: float = nan
    unavailable: str = ""
    chi_square_scaled: float = nan
    scaling_factor: float = nan
    p_value_scaled: float = nan
    rmsea_scaled: float = nan
    rmsea_scaled_lower: float = nan
    rmsea_scaled_upper: float = nan
    cfi_scaled: float = nan
    tli_scaled: float = nan
    scaling_unavailable: str = ""
    theory: str = "normal theory"  # what `chi_square` assumes

    @property
    def tests(self) -> list[FitTest]:
        """Those that exist. The scaled one comes first, since it assumes less."""
        return [test for test in (self._scaled, self._unscaled) if not isnan(test.p_value)]

    def presentation(self) -> list[Part]:
        parts: list[Part] = [*self._about_tests()]
        if self.tests:
            parts.append(self._table())
        elif not isnan(self.srmr):
            parts.append(f"SRMR {self.srmr:.3f}.")
        if not isnan(self.aic):
            parts.append(f"AIC {self.aic:.2f}, BIC {self.bic:.2f}, {self.n_parameters} parameters.")
        if not isnan(self.kmo):
            parts.append(
                f"KMO {self.kmo:.3f}. Sphericity: chi-square {self.sphericity_chi_square:.1f} on "
                f"{self.sphericity_df:.0f} df, {p_value(self.sphericity_p_value)}."
            )
        if self.unavailable:
            parts.append(f"No test of fit: {self.unavailable}.")
        return parts

    @property
    def _scaled(self) -> FitTest:
        return FitTest(
            name="scaled",
            chi_square=self.chi_square_scaled,
            p_value=self.p_value_scaled,
            rmsea=self.rmsea_scaled,
            rmsea_lower=self.rmsea_scaled_lower,
            rmsea_upper=self.rmsea_scaled_upper,
            cfi=self.cfi_scaled,
            tli=self.tli_scaled,
        )

    @property
    def _unscaled(self) -> FitTest:
        return FitTest(self.theory, *(getattr(self, name) for name in FitTest._fields[1:]))

    def _table(self) -> Table:
        tests = pd.DataFrame(self.tests).set_index("name").rename_axis(None)
        frame = tests[["rmsea", "cfi", "tli"]].assign(srmr=self.srmr).rename(columns=str.upper)
        return Table.unitless(
            "Indices of fit, with RMSEA's 90% interval",
            frame,
            lower=tests["rmsea_lower"].to_frame("RMSEA"),
            upper=tests["rmsea_upper"].to_frame("RMSEA"),
            interval_decimals=3,
        )

    def _about_tests(self) -> list[str]:
        lines = []
        if not isnan(self.p_value_scaled):
            lines.append(
                f"Scaled chi-square {self.chi_square_scaled:.2f} on {self.df} df, "
                f"{p_value(self.p_value_scaled)} (robust; scaling factor "
                f"{self.scaling_factor:.3f})."
            )
        if not isnan(self.p_value):
            test = f"Chi-square {self.chi_square:.2f} on {self.df} df, {p_value(self.p_value)}"
            if not isnan(self.chi_square_bartlett):
                test += (
                    f" (Bartlett-corrected {self.chi_square_bartlett:.2f}, "
                    f"{p_value(self.p_value_bartlett)})"
                )
            lines.append(f"{test}, by {self.theory}.")
            if self.scaling_unavailable:
                lines.append(f"No scaled test: {self.scaling_unavailable}.")
        return lines


class Limits(NamedTuple):
    rmsea: float
    cfi: float
    srmr: float

    def are_met_by(self, indices: Indices) -> bool:
        test = indices.tests[0]
        return not (test.rmsea > self.rmsea or test.cfi < self.cfi or indices.srmr > self.srmr)

    def __str__(self) -> str:
        return f"RMSEA ≤ {self.rmsea:.2f}, CFI ≥ {self.cfi:.2f} and SRMR ≤ {self.srmr:.2f}"


GOOD = Limits(rmsea=0.06, cfi=0.95, srmr=0.08)  # Hu and Bentler (1999)
ACCEPTABLE = Limits(rmsea=0.08, cfi=0.90, srmr=0.10)  # the customary looser ones
