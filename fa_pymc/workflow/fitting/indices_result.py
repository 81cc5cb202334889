"""The record of a fit's tests and indices, and how it reads."""

from dataclasses import dataclass
from math import isnan, nan

from fa_pymc import display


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
    def sentences(self) -> list[str]:
        lines = [*self._scaled_test(), *self._unscaled_test()]
        if not isnan(self.aic):
            lines.append(f"AIC {self.aic:.2f}, BIC {self.bic:.2f}, {self.n_parameters} parameters.")
        if not isnan(self.srmr):
            lines.append(f"SRMR {self.srmr:.3f}.")
        if not isnan(self.kmo):
            lines.append(
                f"KMO {self.kmo:.3f}. Sphericity: chi-square {self.sphericity_chi_square:.1f} on "
                f"{self.sphericity_df:.0f} df, p = {self.sphericity_p_value:.3g}."
            )
        if self.unavailable:
            lines.append(f"No test of fit: {self.unavailable}.")
        return lines

    def _scaled_test(self) -> list[str]:
        if isnan(self.p_value_scaled):
            return []
        return [
            f"Scaled chi-square {self.chi_square_scaled:.2f} on {self.df} df, "
            f"p = {self.p_value_scaled:.3g} (robust; scaling factor {self.scaling_factor:.3f}).",
            f"Scaled RMSEA {self.rmsea_scaled:.3f} (90% interval {self.rmsea_scaled_lower:.3f} to "
            f"{self.rmsea_scaled_upper:.3f}), CFI {self.cfi_scaled:.3f}, "
            f"TLI {self.tli_scaled:.3f}.",
        ]

    def _unscaled_test(self) -> list[str]:
        if isnan(self.p_value):
            return []
        test = f"Chi-square {self.chi_square:.2f} on {self.df} df, p = {self.p_value:.3g}"
        if not isnan(self.chi_square_bartlett):
            test += (
                f" (Bartlett-corrected {self.chi_square_bartlett:.2f}, "
                f"p = {self.p_value_bartlett:.3g})"
            )
        lines = [
            f"{test}, by {self.theory}.",
            f"RMSEA {self.rmsea:.3f} (90% interval {self.rmsea_lower:.3f} to "
            f"{self.rmsea_upper:.3f}), CFI {self.cfi:.3f}, TLI {self.tli:.3f}.",
        ]
        if self.scaling_unavailable:
            lines.append(f"No scaled test: {self.scaling_unavailable}.")
        return lines

    def __str__(self) -> str:
        return display.paragraphs(self.sentences)
