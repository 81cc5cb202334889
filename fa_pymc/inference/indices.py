"""Tests and indices of fit, defined as in lavaan, and the record that holds them."""

from dataclasses import dataclass, field, fields, replace
from math import isnan, nan, sqrt
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc, chndtrinc

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.display import Part, Table, p_value

REJECTED = 0.05  # the p-value under which a test rejects its hypothesis


@dataclass(frozen=True)
class ChiSquareTest:
    """`baseline`, below, is the independence model's statistic."""

    statistic: float
    df: float
    n_per_group: float

    @property
    def p_value(self) -> float:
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


class Correction(NamedTuple):
    """What makes a statistic χ²: it is divided by `factor`, and then has any `shift` added."""

    factor: float
    shift: float | None = None

    def apply(self, statistic: float) -> float:
        return max(statistic / self.factor + (self.shift or 0.0), 0.0)


def bartlett_size(n_obs: float, n_variables: int, n_factors: int = 0) -> float:
    """What Bartlett puts in place of n, with which χ² is too large in small samples."""
    return n_obs - 1 - (2 * n_variables + 5) / 6 - 2 * n_factors / 3


class Misfit(NamedTuple):
    """A normal-theory statistic and the baseline's, each with its mean if its model were true.

    It `is_partial` if it leaves out restrictions of the model: those on thresholds and means.
    """

    df: int
    statistic: float
    expected: float
    baseline: float
    baseline_expected: float
    is_partial: bool = False


def normal_discrepancy(observed: Array, fitted: Array, shift: Array | None = None) -> float:
    """The maximum-likelihood fit function of two covariance matrices, whose means `shift` apart."""
    moments = observed if shift is None else observed + np.outer(shift, shift)
    log_ratio = np.linalg.slogdet(fitted).logabsdet - np.linalg.slogdet(observed).logabsdet
    return float(log_ratio + np.trace(np.linalg.solve(fitted, moments)) - len(fitted))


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
    kind: str = ""  # of the indices: "robust", "scaled", or nothing for the plain ones

    def describe_indices(self) -> str:
        kind = f"{self.kind} " if self.kind else ""
        return f"{kind}RMSEA {self.rmsea:.3f}, {kind}CFI {self.cfi:.3f}"


@dataclass(frozen=True, repr=False)
class Indices(display.Printable):
    """Tests and indices of fit. Those that do not exist are NaN, and `unavailable` says why.

    Attributes
    ----------
    chi_square, df, p_value
        The likelihood-ratio test against the saturated model: nD.
    chi_square_bartlett, p_value_bartlett
        With n − 1 − (2p + 5)/6 − 2k/3 in place of n, as R's factanal reports it. It is not
        given for a model in lavaan's syntax.
    rmsea, rmsea_lower, rmsea_upper
        With its interval, whose `rmsea_ci_level` is 0.90, as in lavaan. `at_level` gives another.
    cfi, tli
        Against the independence model.
    chi_square_scaled, scaling_factor, p_value_scaled
        The test that allows for non-normality: `chi_square` over `scaling_factor`, as in
        lavaan's MLR. It needs the raw data; where it is NaN, `scaling_unavailable` says why.
    rmsea_scaled, rmsea_scaled_lower, rmsea_scaled_upper, cfi_scaled, tli_scaled
        The indices built on it, which lavaan calls `rmsea.scaled` and so on.
    rmsea_robust, rmsea_robust_lower, rmsea_robust_upper, cfi_robust, tli_robust
        lavaan's `rmsea.robust` and so on, on which verdicts rest. They estimate what maximum
        likelihood would give for complete, continuous data, for which the usual limits were made.
        Where there is a scaled test but they are NaN, `robust_unavailable` says why.
    robust_is_partial
        Whether they leave out the model's restrictions on the thresholds of ordinal items.
    only_scaled_for
        Why `chi_square` has no χ² distribution, if it has none: "least squares" or "clusters".
        `p_value` is then the scaled test's.
    srmr
        Including the diagonal and any means that count.
    aic, bic, n_parameters
        The means count as parameters only with missing values, in groups, or with `~ 1` terms.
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
    rmsea_robust: float = nan
    rmsea_robust_lower: float = nan
    rmsea_robust_upper: float = nan
    cfi_robust: float = nan
    tli_robust: float = nan
    robust_unavailable: str = ""
    robust_is_partial: bool = False
    theory: str = "normal theory"  # what `chi_square` comes from
    only_scaled_for: Literal["", "least squares", "clusters"] = ""
    rmsea_ci_level: float = 0.9
    # The test that each RMSEA's interval inverts, by the name of that RMSEA.
    _inverted: dict[str, ChiSquareTest] = field(default_factory=dict, compare=False)

    def at_level(self, prob: float) -> "Indices":
        """The same indices, with each RMSEA's interval at the confidence level `prob`."""
        if not 0 < prob < 1:
            raise ValueError(f"prob must be between 0 and 1, such as 0.95; got {prob}.")
        found = replace(self, rmsea_ci_level=prob)
        for name, test in self._inverted.items():
            found = _with_interval(found, name, test)
        return found

    def to_dict(self) -> dict[str, Any]:
        """Each attribute by its name."""
        return {one.name: getattr(self, one.name) for one in fields(self) if one.compare}

    @property
    def tests(self) -> list[FitTest]:
        """Those that exist. Verdicts rest on the first: the scaled test with the robust indices.

        Where those leave out the thresholds, it has the scaled indices if they are worse.
        """
        unscaled = FitTest(self.theory, *(getattr(self, name) for name in FitTest._fields[1:-1]))
        sees_more = self.robust_is_partial and self.cfi_scaled < self.cfi_robust
        scaled = self.scaled_test("scaled" if sees_more or isnan(self.rmsea_robust) else "robust")
        tests = [scaled] if self.only_scaled_for else [scaled, unscaled]
        return [test for test in tests if not isnan(test.p_value)]

    def presentation(self) -> list[Part]:
        parts: list[Part] = [*self._about_tests()]
        if self.tests:
            parts.append(self._table())
        elif not isnan(self.srmr):
            parts.append(f"SRMR {self.srmr:.3f}.")
        if self.robust_unavailable:
            parts.append(f"There are no robust indices, because {self.robust_unavailable}.")
        if not isnan(self.aic):
            last = f"{self.n_parameters} parameters"
            if self.only_scaled_for == "clusters":
                last = "which ignore the clusters"
            parts.append(f"AIC {self.aic:.2f}, BIC {self.bic:.2f}, {last}.")
        if not isnan(self.kmo):
            parts.append(
                f"KMO {self.kmo:.3f}. Sphericity: chi-square {self.sphericity_chi_square:.1f} on "
                f"{self.sphericity_df:.0f} df, {p_value(self.sphericity_p_value)}."
            )
        if self.unavailable:
            parts.append(f"No test of fit: {self.unavailable}.")
        return parts

    def scaled_test(self, kind: Literal["robust", "scaled"]) -> FitTest:
        """The scaled test, with the indices of this kind."""
        names = ("rmsea_{}", "rmsea_{}_lower", "rmsea_{}_upper", "cfi_{}", "tli_{}")
        rmsea, lower, upper, cfi, tli = (getattr(self, name.format(kind)) for name in names)
        test = self.chi_square_scaled, self.p_value_scaled
        return FitTest("scaled", *test, rmsea, lower, upper, cfi, tli, kind)

    def _table(self) -> Table:
        shown = [self.scaled_test("robust"), self.scaled_test("scaled")]
        shown = [test for test in shown if not isnan(test.rmsea)]
        shown += [test for test in self.tests if not test.kind]
        tests = pd.DataFrame(shown, index=[test.kind or test.name for test in shown])
        frame = tests[["rmsea", "cfi", "tli"]].assign(srmr=self.srmr).rename(columns=str.upper)
        return Table.unitless(
            f"Indices of fit, with RMSEA's {self.rmsea_ci_level:.0%} interval",
            frame,
            lower=tests["rmsea_lower"].to_frame("RMSEA"),
            upper=tests["rmsea_upper"].to_frame("RMSEA"),
            interval_decimals=3,
        )

    def _about_tests(self) -> list[str]:
        if self.tests and self.only_scaled_for:
            return [
                f"Scaled chi-square {self.chi_square_scaled:.2f} on {self.df} df, "
                f"{p_value(self.p_value)} (unscaled {self.chi_square:.2f}), with "
                f"{self.n_parameters} parameters."
            ]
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


def _with_interval(found: Indices, name: str, test: ChiSquareTest) -> Indices:
    """With the interval of the RMSEA called `name`, which comes from inverting `test`."""
    tail = (1 - found.rmsea_ci_level) / 2
    ends: dict[str, Any] = {
        f"{name}_lower": test.rmsea_bound(1 - tail),
        f"{name}_upper": test.rmsea_bound(tail),
    }
    return replace(found, **ends, _inverted=found._inverted | {name: test})


def with_tests(found: Indices, baseline: float, baseline_df: int, n_per_group: float) -> Indices:
    """With what follows from `chi_square`, beside the independence model's."""
    test = ChiSquareTest(found.chi_square, found.df, n_per_group)
    return replace(
        _with_interval(found, "rmsea", test),
        p_value=test.p_value,
        p_value_bartlett=float(chdtrc(found.df, found.chi_square_bartlett)),
        rmsea=test.rmsea,
        cfi=test.cfi(baseline, baseline_df),
        tli=test.tli(baseline, baseline_df),
    )


def with_scaled_tests(
    found: Indices, correction: Correction, baseline: float, baseline_df: int, n_per_group: float
) -> Indices:
    """The indices with the corrected test. The independence model's `baseline` is corrected too."""
    test = ChiSquareTest(correction.apply(found.chi_square), found.df, n_per_group)
    for_interval = test
    if correction.shift is None:  # as in lavaan: the unscaled test, on c·df degrees of freedom
        for_interval = ChiSquareTest(found.chi_square, correction.factor * found.df, n_per_group)
    return replace(
        _with_interval(found, "rmsea_scaled", for_interval),
        chi_square_scaled=test.statistic,
        scaling_factor=correction.factor,
        p_value=test.p_value if found.only_scaled_for else found.p_value,
        p_value_scaled=test.p_value,
        rmsea_scaled=test.rmsea,
        cfi_scaled=test.cfi(baseline, baseline_df),
        tli_scaled=test.tli(baseline, baseline_df),
    )


def with_robust_indices(
    found: Indices, misfit: Misfit | str, baseline_df: int, n_per_group: float
) -> Indices:
    """With the indices of Brosseau-Liard and Savalei (2012, 2014), or the reason for none.

    They take each statistic's excess over its expectation as the noncentrality.
    """
    if isinstance(misfit, str):
        return replace(found, robust_unavailable=misfit)
    if not misfit.expected > 0:
        return replace(found, robust_unavailable="their scaling factor is not positive")
    factor = misfit.expected / misfit.df
    test = ChiSquareTest(max(misfit.statistic, 0) / factor, misfit.df, n_per_group / factor)
    baseline = baseline_df + (misfit.baseline - misfit.baseline_expected) / factor
    return replace(
        _with_interval(found, "rmsea_robust", test),
        rmsea_robust=test.rmsea,
        cfi_robust=test.cfi(baseline, baseline_df),
        tli_robust=test.tli(baseline, baseline_df),
        robust_is_partial=misfit.is_partial,
    )


def scaled_difference(restricted: Indices, general: Indices) -> float:
    """Satorra and Bentler's (2001) test of a model against one that it is nested in.

    The difference of the unscaled statistics is divided by (d₀c₀ − d₁c₁)/(d₀ − d₁), for scaling
    factors c on d degrees of freedom. NaN if either is unscaled, or that is not positive.
    """
    of_general = general.df * general.scaling_factor if general.df else 0.0
    difference = restricted.df * restricted.scaling_factor - of_general
    if not (restricted.df > general.df and difference > 0):
        return nan
    factor = difference / (restricted.df - general.df)
    return max(restricted.chi_square - general.chi_square, 0.0) / factor


class Limits(NamedTuple):
    rmsea: float
    cfi: float
    srmr: float

    def are_met_by(self, indices: Indices, test: FitTest | None = None) -> bool:
        """By the indices of this `test`, which by default is the one that verdicts rest on."""
        test = test or indices.tests[0]
        return not (test.rmsea > self.rmsea or test.cfi < self.cfi or indices.srmr > self.srmr)

    def __str__(self) -> str:
        return f"RMSEA ≤ {self.rmsea:.2f}, CFI ≥ {self.cfi:.2f} and SRMR ≤ {self.srmr:.2f}"


GOOD = Limits(rmsea=0.06, cfi=0.95, srmr=0.08)  # Hu and Bentler (1999)
ACCEPTABLE = Limits(rmsea=0.08, cfi=0.90, srmr=0.10)  # the customary looser ones
