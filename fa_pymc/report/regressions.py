"""What can be wrong with a model's regressions though its overall fit is good."""

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import shortest_path

from fa_pymc.report.document import Finding, Gravity
from fa_pymc.spec.syntax import COVARIANCE, REGRESSION
from fa_pymc.workflow.fitting.result import Fit

PATHS = "Paths"
TIED = 0.95  # an index with this share of the largest is as good a guess at what is missing
# One value dominates a predictor if it has this share of the sum of squares, and lies this many
# times as far from the median as any other. The largest value of a skewed variable seldom does.
DOMINANT_SHARE, DOMINANT_DISTANCE = 0.1, 3.0
COLLINEAR = 1e4  # a variance inflation factor, which makes a standard error 100 times as large


def _regressions(fit: Fit) -> list[tuple]:
    """Each outcome with its predictor."""
    terms = fit.stated.terms(fit.stated.cells.take(fit.stated.is_regression))
    return list(dict.fromkeys((lhs, rhs) for lhs, _, rhs in terms))


def structural(fit: Fit, modifications: pd.DataFrame) -> pd.DataFrame:
    """The omitted paths and covariances among the factors and the variables of the regressions."""
    names = [*fit.factors, *(name for path in _regressions(fit) for name in path)]
    is_between = modifications[["lhs", "rhs"]].isin(names).all(axis=1)
    is_between &= modifications["lhs"] != modifications["rhs"]
    return modifications[is_between & modifications["op"].isin([REGRESSION, COVARIANCE])]


def best_addition(fit: Fit, modifications: pd.DataFrame) -> pd.Series:
    """The row with the largest index; of those about as large, one that makes no feedback loop."""
    paths = _regressions(fit)
    names = pd.Index(list(dict.fromkeys(name for path in paths for name in path)))
    arrows = np.zeros((len(names), len(names)))
    for outcome, predictor in paths:
        arrows[names.get_loc(predictor), names.get_loc(outcome)] = 1
    leads = {(names[i], names[j]) for i, j in np.argwhere(np.isfinite(shortest_path(arrows)))}

    def rank(row: pd.Series) -> tuple[bool, bool]:
        is_linked = (row["lhs"], row["rhs"]) in leads or (row["rhs"], row["lhs"]) in leads
        is_loop = row["op"] == REGRESSION and (row["lhs"], row["rhs"]) in leads
        return is_loop, is_linked and row["op"] == COVARIANCE

    tied = modifications[modifications["mi"] >= TIED * modifications["mi"].iloc[0]]
    return min((row for _, row in tied.iterrows()), key=rank)


def dominant_values(fit: Fit, rows: pd.DataFrame | None) -> list[Finding]:
    """Single values of a predictor that decide its slopes, and that no test of fit can see."""
    found: list[Finding] = []
    for name in dict.fromkeys(predictor for _, predictor in _regressions(fit)):
        if rows is None or name not in rows or name in fit.ordinal or rows[name].nunique() < 3:
            continue
        values = rows[name].dropna().to_numpy(float)
        distances, squares = np.abs(values - np.median(values)), (values - values.mean()) ** 2
        second, first = np.argsort(distances)[-2:]
        share = squares[first] / squares.sum()
        if share >= DOMINANT_SHARE and distances[first] > DOMINANT_DISTANCE * distances[second]:
            value, others = f"{values[first]:g}", np.delete(values, first)
            text = (
                f"One value of {name}, {value}, makes up {share:.0%} of its variance; the others "
                f"run from {others.min():g} to {others.max():g}."
            )
            headline = f"The regressions on {name} rest heavily on one extreme value."
            advice = f"Check the case in which {name} is {value}, and run this again without it."
            found.append(Finding(PATHS, text, Gravity.WEAK, headline, advice))
    return found


def collinear_covariates(fit: Fit) -> list:
    """The covariates that the others all but determine, in some group."""
    if len(columns := fit.stated.covariates) < 2:
        return []
    covariances = np.asarray(fit.data.moments_of(columns)[1])
    inflation = np.diagonal(np.linalg.inv(covariances) * covariances, axis1=1, axis2=2)
    return [fit.names[j] for j, most in zip(columns, inflation.max(axis=0)) if most > COLLINEAR]


def unstable_loops(fit: Fit) -> list[Finding]:
    """A loop settles only if the powers of its matrix of paths die away."""
    if not fit.stated.has_feedback:
        return []
    paths = fit.stated.arrange(fit.values).higher_order
    if (radius := np.abs(np.linalg.eigvals(paths)).max()) < 1:
        return []
    text = (
        "Effects grow each time they go round the feedback loop: the stability index (the paths' "
        f"spectral radius) is {radius:.2f}, and must be below 1."
    )
    headline = (
        "The feedback loop has no stable equilibrium, so its paths cannot be read as effects."
    )
    advice = "Reconsider the loop's paths, and the predictors that identify them."
    return [Finding(PATHS, text, Gravity.IMPROPER, headline, advice)]
