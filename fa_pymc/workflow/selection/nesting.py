"""Likelihood-ratio tests between models, for the pairs in which one is nested in the other."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from fa_pymc.data.groups import GroupedMoments, select_variables
from fa_pymc.data.moments import Moments
from fa_pymc.data.standardized import Block
from fa_pymc.data.tolerances import PERFECT_FIT
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit


@dataclass(frozen=True)
class DifferenceTest:
    """`chi_square_scaled` is for rows that need not be Gaussian; NaN without the rows."""

    chi_square: float
    df: int
    chi_square_scaled: float = np.nan

    @property
    def p_value(self) -> float:
        return float(chdtrc(self.df, self.chi_square)) if self.df > 0 else np.nan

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
    return DifferenceTest(*found)


def refit_to_implied(narrow: Fit, wide: Fit) -> Fit | None:
    """The wider model fitted to the narrower one's own μ and Σ, if it reproduces them.

    It does so when the narrower is nested in it, however the two are written (Bentler and
    Satorra, 2010). If that fit is on the boundary, so is the hypothesis.
    """
    if wide.n_effective_parameters <= narrow.n_effective_parameters:
        return None
    if narrow.model.family != wide.model.family:  # the normal is a t only in the limit
        return None
    if not wide.family.has_nested_own_parameters(narrow.estimate, wide.estimate):
        return None
    if narrow.data.is_grouped and narrow.model.group != wide.model.group:
        return None
    implied = {}
    order = np.array([narrow.names.index(name) for name in wide.names])
    for label, moments in wide.data.groups.items():
        view = narrow.groups[label] if narrow.data.is_grouped else narrow
        block = Block(
            observed=np.ones(len(order), dtype=bool),
            count=max(moments.n_obs, len(order) + 1),
            mean=view.mean.to_numpy(),
            covariance=view.covariance.to_numpy(),
        )
        whole = Moments(narrow.names, (block,), np.empty((0, len(order))))
        implied[label] = select_variables(whole, order)
    refit = fit_model(
        GroupedMoments(implied), replace(wide.model, family="normal"), floor=wide.problem.floor
    )
    return refit if refit.discrepancy < PERFECT_FIT else None
