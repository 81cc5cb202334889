"""Ranking models, recommending one, and testing those that are nested in others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from fa_pymc import display
from fa_pymc.data.autocorrelation import Autocorrelation
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.moments import Moments
from fa_pymc.data.tolerances import PERFECT_FIT
from fa_pymc.inference.indices import ACCEPTABLE, REJECTED, Indices
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.orientation import orient
from fa_pymc.workflow.fitting.result import Fit

# A model is not clearly worse than the best within these.
ELPD_MARGIN, ELPD_ERRORS = 4, 2  # LOO: in elpd, or in standard errors of the difference
BIC_MARGIN = 6  # where Kass and Raftery's "strong" evidence begins
SCALED_CRITERION = "the scaled BIC"
# Multivariate t rows with 8 degrees of freedom inflate chi-square about this much. Up to there
# BIC's penalty has a margin to spare; beyond, it takes the tails for more factors.
INFLATED = 1.5
SAME_SATURATED = 0.1  # log-likelihoods this close cannot change a ranking by much
CLOSE_FIT = 0.05  # the RMSEA up to which Browne and Cudeck (1993) call a fit close
CLEARLY_REJECTED = 0.001  # the test of fit rejects too often in small samples and with heavy tails
POOR_RMSEA = 0.10  # Browne and Cudeck (1993); the whole of the 90% interval must lie above it
IMPROPER = ("not converged", "Heywood", "singular")


class Comparison(pd.DataFrame):
    """A DataFrame that shows whole, and then its `attrs["verdict"]`."""

    def presentation(self) -> list[display.Part]:
        table = comparison_table("Tests and criteria for each model", self)
        return [table, *self.attrs.get("verdict", [])]

    def __repr__(self) -> str:
        return display.as_text(self.presentation())

    def _repr_html_(self) -> str:
        return display.as_html(self.presentation())


def comparison_table(
    caption: str, comparison: pd.DataFrame, headings: Mapping[str, str] | None = None
) -> display.Table:
    """All the columns; or those of `headings` that hold something, under their headings."""
    frame = pd.DataFrame(comparison)
    p_values = [name for name in frame if str(name).startswith(("p_value", "p_diff"))]
    formats: dict[Any, Any] = dict.fromkeys(p_values, display.p_cell) | {"df_diff": display.whole}
    if headings is not None:
        is_filled = (frame.notna() & (frame != "")).any()
        frame = frame[[name for name in headings if is_filled.get(name, False)]]
        frame = frame.rename(columns=headings)
        formats = {headings.get(name, name): own for name, own in formats.items()}
    return display.Table.unitless(caption, frame, formats=formats, most=None)


def column_beside(name: str, suffix: str, comparison: pd.DataFrame) -> str:
    """The column to show among the tests with this suffix, which takes the place of "{}" in `name`.

    Scaled tests come with robust indices, unless some model has none.
    """
    if suffix and name.startswith(("rmsea", "cfi", "tli")):
        is_lacking = comparison["p_value_scaled"].notna() & comparison["cfi_robust"].isna()
        suffix = suffix if is_lacking.any() else "_robust"
    return name.format(suffix)


def fit_flags(fit: Fit) -> list[str]:
    """Those of IMPROPER that apply."""
    applies = (not fit.converged, bool(fit.heywood), bool(fit.singular))
    return [flag for flag, is_on in zip(IMPROPER, applies) if is_on]


def fits_poorly(indices: Indices, least_cfi: float = ACCEPTABLE.cfi, correction: float = 1) -> bool:
    """Whether a model clearly does not fit.

    The test of exact fit must reject it, since chance alone gives poor indices in small samples.
    Its χ² is first multiplied by `correction`.
    """
    if not indices.tests:
        return False
    test = indices.tests[0]
    is_rejected = chdtrc(indices.df, correction * test.chi_square) < CLEARLY_REJECTED
    return is_rejected and (test.cfi < least_cfi or test.rmsea_lower > POOR_RMSEA)


def describe_fit(indices: Indices) -> str:
    if not indices.tests:
        return f"no test of fit, since {indices.unavailable}"
    test = indices.tests[0]
    statistic = f"chi-square {indices.chi_square:.1f} on {indices.df} df"
    if not np.isnan(indices.chi_square_scaled):
        statistic += f"; scaled, {test.chi_square:.1f}"
    return f"{statistic}, {display.p_value(test.p_value)}, {test.describe_indices()}"


def misfit(indices: Indices, name: str) -> list[str]:
    """A warning if the recommended model, which has this `name`, clearly does not fit."""
    if not fits_poorly(indices):
        return []
    return [
        f"But {name} does not fit the data: {describe_fit(indices)}. It is only the best of those "
        "tried, so look for a better model before relying on it."
    ]


def with_scaled_criterion(table: pd.DataFrame, n_obs: int, is_clustered: bool) -> pd.DataFrame:
    """With `criterion`, if the models have no BIC or if tails, weights or clusters make it mislead.

    It is T − df log n for the scaled χ² T, and lower is better. For an unscaled T that would be BIC
    less the saturated model's. So the models must share their saturated model.
    """
    statistics = table["chi_square_scaled"].where(table["df"] > 0, table["chi_square"])
    if "bic" in table:
        inflation = (table["chi_square"] / table["chi_square_scaled"]).dropna()
        is_inflated = is_clustered or (not inflation.empty and inflation.median() > INFLATED)
        if statistics.isna().any() or not is_inflated:
            return table
        saturated = (table["log_likelihood"] + table["chi_square"] / 2)[table["df"] > 0]
        if saturated.max() - saturated.min() > SAME_SATURATED:  # as where they fix ν differently
            return table
    table = table.copy()
    criterion = statistics - table["df"].clip(lower=0) * np.log(n_obs)
    table.insert(list(table.columns).index("n_parameters"), "criterion", criterion)
    return table


def rank(
    table: pd.DataFrame,
    name_of: Callable[[Any], str],
    dependence: Autocorrelation | None = None,
    exploratory: Mapping[Any, Fit] | None = None,
) -> Comparison:
    """`table` best first, with `recommended` and a verdict. `name_of` words an index label.

    The recommendation is the model with the fewest parameters among those not clearly worse than
    the best, and a proper solution if any of them is. There is none if the rows show `dependence`.
    Where the choice is of a number of factors, `exploratory` has the fits. The largest number is
    then recommended only if it passes its test of fit, since a larger one may be better still.
    """
    if "elpd_diff" in table:
        criterion, shortfall = "LOO", table["elpd_diff"]
        is_close = shortfall <= np.maximum(ELPD_ERRORS * table["dse"], ELPD_MARGIN)
    else:
        column = "criterion" if "criterion" in table else "bic"
        criterion = SCALED_CRITERION if column == "criterion" else "BIC"
        shortfall = table[column] - table[column].min()
        is_close = shortfall <= BIC_MARGIN
    is_proper = ~table["flags"].str.contains("|".join(IMPROPER))
    ranked = table.loc[shortfall.sort_values(kind="stable").index]

    def simplest(among: pd.Series) -> Any:
        return ranked.loc[among[ranked.index], "n_parameters"].idxmin()

    chosen = simplest(is_close & is_proper if (is_close & is_proper).any() else is_close)
    verdict = [
        f"Recommended: {name_of(chosen)}, the simplest that {criterion} does not find clearly "
        "worse than the best."
    ]
    if chosen != (passed_over := simplest(is_close)):
        flags = table.loc[passed_over, "flags"]
        verdict.append(f"That passes over {name_of(passed_over)}, which is flagged: {flags}.")
    elif not is_proper[chosen]:
        verdict.append(_improper_choice(ranked, is_proper, chosen, criterion, name_of))
    objection = _too_few_tried(exploratory, chosen, criterion, name_of) if exploratory else []
    verdict = objection or verdict
    if criterion == SCALED_CRITERION:
        verdict.append("The scaled BIC is the scaled chi-square less df × log n. Lower is better.")
        if "bic" in table:
            verdict.append(
                "The ordinary BIC is not used, because heavy tails, weights or clusters make it "
                "favour larger models."
            )
    verdict += _other_choices(table, chosen, name_of)

    result = Comparison(ranked)
    result.insert(0, "recommended", (result.index == chosen) & (not objection))
    if dependence is not None:
        result["recommended"] = False
        verdict = [
            str(dependence),
            "Every criterion assumes independent observations, so nothing is recommended.",
        ]
    result.attrs["verdict"] = verdict
    return result


def _too_few_tried(
    fits: Mapping[Any, Fit], chosen: Any, criterion: str, name_of: Callable[[Any], str]
) -> list[str]:
    """Why not to recommend `chosen`, if it has the most factors and passes no test of fit."""
    fit = fits[chosen]
    if fit.n_factors < max(other.n_factors for other in fits.values()) or fit.df <= 0:
        return []
    failure = f"has no test of fit: {fit.indices.unavailable}"
    if fit.indices.tests:
        test = fit.indices.tests[0]
        if test.p_value >= REJECTED:
            return []
        failure = (
            f"fails its test of fit: {'scaled ' if test.name == 'scaled' else ''}chi-square "
            f"{test.chi_square:.1f} on {fit.df} df, {display.p_value(test.p_value)}"
        )
    sentences = [
        f"No number of factors is recommended. The choice by {criterion} is {name_of(chosen)}, "
        f"but no more factors were tried, and that model {failure}."
    ]
    if fit.df > len(fit.names) - fit.n_factors:  # the degrees of freedom that one more would take
        sentences.append("Try more factors.")
    else:
        sentences.append("These variables are too few to test more factors.")
    rmsea = {label: one.indices.tests[0].rmsea for label, one in fits.items() if one.indices.tests}
    if close := [label for label in rmsea if rmsea[label] <= CLOSE_FIT]:
        fewest = min(close, key=lambda label: fits[label].n_factors)
        sentences.append(
            "With many observations, tests and criteria also find factors that are too small to "
            f"interpret. The smallest model with an RMSEA of at most {CLOSE_FIT} is "
            f"{name_of(fewest)} ({rmsea[fewest]:.3f}). See also parallel analysis."
        )
    return sentences


def _improper_choice(
    ranked: pd.DataFrame,
    is_proper: pd.Series,
    chosen: Any,
    criterion: str,
    name_of: Callable[[Any], str],
) -> str:
    doubt = f"But its fitted solution is improper ({ranked.loc[chosen, 'flags']})"
    proper = ranked.index[is_proper[ranked.index]]
    if proper.empty:
        return f"{doubt}, as is every other: check the variables before relying on any."
    return (
        f"{doubt}: check the variables before relying on it. The best proper solution is "
        f"{name_of(proper[0])}, which {criterion} finds clearly worse."
    )


def _other_choices(table: pd.DataFrame, chosen: Any, name_of: Callable[[Any], str]) -> list[str]:
    """Each criterion's best model, unless they are all the `chosen` one."""
    columns = {"LOO": "elpd_diff", "BIC": "bic", "AIC": "aic", SCALED_CRITERION: "criterion"}
    if "criterion" in table:  # AIC and BIC are then absent, or known to mislead
        del columns["BIC"], columns["AIC"]
    best = {name: table[column].idxmin() for name, column in columns.items() if column in table}
    if set(best.values()) == {chosen}:
        return []
    return [
        f"By {display.listing(name for name in best if best[name] == label)} the best is "
        f"{name_of(label)}."
        for label in dict.fromkeys(best.values())
    ]


# Tests between nested models.


@dataclass(frozen=True)
class DifferenceTest:
    """`chi_square_scaled` allows for non-normality, and is NaN without the raw data.

    With clusters `chi_square` has no χ² distribution, and `p_value` is the scaled test's.
    """

    chi_square: float
    df: int
    chi_square_scaled: float = np.nan
    needs_scaling: bool = False

    @property
    def p_value(self) -> float:
        statistic = self.chi_square_scaled if self.needs_scaling else self.chi_square
        return float(chdtrc(self.df, statistic)) if self.df > 0 else np.nan

    @property
    def columns(self) -> dict[str, float]:
        """As tables of comparisons show it."""
        return {
            "chi_square_diff": self.chi_square,
            "df_diff": self.df,
            "p_diff": self.p_value,
            "chi_square_diff_scaled": self.chi_square_scaled,
            "p_diff_scaled": float(chdtrc(self.df, self.chi_square_scaled)),
        }


def difference_test(narrow: Fit, wide: Fit) -> DifferenceTest:
    """The family's test of a model against a wider one that contains it."""
    found = wide.family.difference_test(
        narrow.estimate, wide.estimate, narrow.indices, wide.indices
    )
    test = DifferenceTest(*found)
    if wide.indices.only_scaled_for != "clusters":
        return test
    scaled = test.chi_square_scaled
    if np.isnan(scaled) and test.df > 0:  # its own factor is not positive, as can happen by chance
        scaled = test.chi_square / narrow.indices.scaling_factor
    return replace(test, chi_square_scaled=scaled, needs_scaling=True)


def refit_to_implied(narrow: Fit, wide: Fit) -> Fit | None:
    """The wider model fitted to the narrower one's own moments, if it reproduces them.

    It does so when the narrower is nested in it, however the two are written (Bentler and
    Satorra, 2010). If that fit is on the boundary, so is the hypothesis.
    """
    family = wide.family
    if family.count_parameters(wide.estimate) <= narrow.family.count_parameters(narrow.estimate):
        return None
    if narrow.model.family != wide.model.family:  # the normal is a t only in the limit
        return None
    if not family.has_nested_own_parameters(narrow.estimate, wide.estimate):
        return None
    if narrow.data.is_grouped and narrow.model.group != wide.model.group:
        return None
    if (problem := family.implied_problem(narrow.estimate, wide.estimate)) is not None:
        rng = np.random.default_rng(0)
        best = family.search(wide.data, wide.model, problem, None, rng).optima[0]
        if -2 * problem.value_and_gradient(best.theta)[0] / wide.n_obs >= PERFECT_FIT:
            return None
        estimate = family.estimate(wide.data, wide.model, problem, best)
        orientation = orient(estimate.problem, estimate.theta, None)
        return replace(wide, estimate=estimate, orientation=orientation, computed={})
    implied, names, scale = {}, list(wide.names), narrow.data.pooled.standardized.scale
    for label, moments in wide.data.groups.items():
        view = narrow.groups[label] if narrow.data.is_grouped else narrow
        own = narrow.matrices.take(view.group).covariance(narrow.correlated)
        covariance = view.labels.between_variables(own * np.outer(scale, scale)).loc[names, names]
        n_obs = max(moments.n_obs, len(names) + 1)
        implied[label] = Moments.from_covariance(covariance, n_obs, mean=view.mean)
    refit = fit_model(
        GroupedMoments(implied), replace(wide.model, family="normal"), floor=wide.problem.floor
    )
    return refit if refit.discrepancy < PERFECT_FIT else None
