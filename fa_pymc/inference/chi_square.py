"""A chi-square test of fit, and the indices that follow from it."""

from dataclasses import dataclass
from math import nan, sqrt


@dataclass(frozen=True)
class ChiSquareTest:
    """`baseline`, below, is the independence model's statistic."""

    statistic: float
    df: float
    n_per_group: float

    @property
    def p_value(self) -> float:
        from scipy.special import chdtrc

        return float(chdtrc(self.df, self.statistic))

    @property
    def noncentrality(self) -> float:
        return max(self.statistic - self.df, 0)

    @property
    def rmsea(self) -> float:
        """√(noncentrality / (n df))."""
        return sqrt(self.noncentrality / (self.n_per_group * self.df))

    def rmsea_bound(self, percentile: float) -> float:
        """The RMSEA under which the statistic would be at this percentile; 0 if there is none."""
        from scipy.special import chndtrinc

        if 1 - self.p_value <= percentile:
            return 0.0
        return sqrt(chndtrinc(self.statistic, self.df, percentile) / (self.n_per_group * self.df))

    def cfi(self, baseline: float, baseline_df: int) -> float:
        """The share of the baseline's noncentrality that the model removes."""
        if self.noncentrality == 0:
            return 1.0
        return 1 - self.noncentrality / max(baseline - baseline_df, self.noncentrality)

    def tli(self, baseline: float, baseline_df: int) -> float:
        """Where χ²/df lies between the baseline's (0) and a true model's (1)."""
        baseline_ratio = baseline / baseline_df if baseline_df else nan
        return (baseline_ratio - self.statistic / self.df) / (baseline_ratio - 1)
