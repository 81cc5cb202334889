"""The result of `fit`. Whatever costs time is computed when it is first asked for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display, progress
from fa_pymc.gaussian.rows import SCORE_METHODS
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.measurement import has_plain_indicators
from fa_pymc.spec.scales import spread_ratios, with_scales
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM
from fa_pymc.workflow.fitting import printing, standard_errors, tables
from fa_pymc.workflow.fitting.fitted_model import FittedModel, standardized_rows
from fa_pymc.workflow.fitting.latent_means import latent_means
from fa_pymc.workflow.fitting.rivals import Rivals, rivals_of
from fa_pymc.workflow.parameters import Parameters


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(FittedModel, display.Printable):
    """A fitted model, in the data's units and for factors of variance 1: Σ = ΛΦΛᵀ + Θ.

    Θ is Ψ, with any residual covariances. In groups, each table has one block of rows per group.
    With regressions, Λ and Φ are the measurement part alone, and `table` has the paths.

    Attributes
    ----------
    engine : str
    n_starts : int
    """

    @property
    def nu(self) -> float:
        """ν, the degrees of freedom of a t distribution, whose Σ is its scale; else infinite."""
        is_nu = self.stated.cells.op == DEGREES_OF_FREEDOM
        return float(self.values[is_nu][0]) if is_nu.any() else np.inf

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """Each ordinal variable's categories, lowest first: t1 lies between the first two."""
        return self.family.categories

    @property
    def correlations(self) -> pd.DataFrame:
        """The correlations (p, p) that were fitted: polychoric or polyserial for ordinal items."""
        by_group = []
        for group in self.shown_groups:
            covariance = self.family.observed_moments(self.estimate, group)[1]
            spreads = np.sqrt(covariance.diagonal())
            by_group.append(covariance / np.outer(spreads, spreads))
        return self.labels.between_variables(np.array(by_group))

    @property
    def parameters(self) -> Parameters:
        """The same μ and Σ with Φ = I: these loadings times Φ's Cholesky factor.

        Each variable that has a residual covariance adds a column to carry it. They describe
        normal data: thresholds and ν are not among them.
        """
        if self.labels.is_grouped:
            raise ValueError("Each group has its own parameters: use fit.groups[label].parameters.")
        point = Reduction.of(self.on_one_scale.take(self.group), self.correlated).point
        shared = self.data.pooled.standardized
        if self.is_standardized:
            point = point.unit_variance()
        else:
            point = point.rescaled(shared.scale, shared.center)
        columns = [*self.model.factors, *(f"residual {self.names[j]}" for j in self.correlated)]
        loadings = pd.DataFrame(point.loadings, list(self.names), columns)
        return Parameters(
            loadings,
            point.uniquenesses,
            point.mean if self.moments.has_mean else None,
            covariates=tuple(self.names[j] for j in self.stated.covariates),
            is_restricted=self.has_paths,
        )

    @property
    def optima(self) -> pd.DataFrame:
        """The distinct optima found, best first, and how many starts led to each.

        Different solutions of equal height have a row each, even if no start led there.
        """
        return printing.optima(self)

    @property
    def determinacy(self) -> pd.Series:
        """Each factor's correlation with its regression scores, when no value is missing."""
        by_group = [
            self.family.determinacy(self.estimate, g, self.on_one_scale.take(g))
            for g in self.shown_groups
        ]
        latent = self.labels.latent(np.array(by_group))
        values = pd.Series(latent.ravel(), self.labels.index(self.factors), name="determinacy")
        return display.captioned(values, "Each factor's correlation with its scores")

    @property
    def notes(self) -> list[str]:
        """What a reader must know about this fit, the most serious first."""
        return printing.notes(self)

    @progress.shown("Computing the standard errors")
    def standard_errors(self, robust: bool = True) -> "standard_errors.StandardErrors":
        """Robust (Huber–White) standard errors, as with lavaan's MLR.

        `robust=False` gives the normal-theory ones, which are also all that a matrix or `Moments`
        allow. The result's `method` says which they are.
        """
        return standard_errors.from_information(self, robust)

    @progress.shown("Computing the standard errors")
    def table(self, robust: bool = True, prob: float = 0.95) -> pd.DataFrame:
        """One row per parameter, on the model's own scale, as in lavaan's `parameterEstimates`.

        The columns are `lhs`, `op`, `rhs`, `group`, `estimate`, `se`, `lower`, `upper`,
        `standardized`, which is lavaan's `std.all`, `label`, and Wald's `z` and `p_value`. A fixed
        parameter has a standard error of 0, and one that is withheld is NaN: `standard_errors` says
        why. Intercepts (`~1`) are listed with missing values, in groups, or if the model has any.
        Defined parameters (`:=`) come last, in the group 0.
        """
        frame = tables.estimates_table(self, robust, prob)
        return display.captioned(frame, "Estimates on the model's own scale, and standardised")

    @progress.shown("Computing the standard errors")
    def latent_means(self, prob: float = 0.95) -> pd.DataFrame:
        """Each `factor`'s mean in each `group`, as in `table`; empty if the model estimates none.

        `z` and `p_value` test its difference from the first group's. `d`, with `d_lower` and
        `d_upper`, is that difference over the factor's standard deviation, pooled over the groups.
        """
        for note in printing.dropout_notes(self):
            display.warn(note)
        return display.captioned(latent_means(self, prob), "Latent means, with effect sizes")

    @property
    def r_squared(self) -> pd.Series:
        """The share of each indicator's and each outcome's variance that the model explains."""
        return tables.r_squared(self)

    @progress.shown("Computing the modification indices")
    def modification_indices(self, equalities: bool = False) -> pd.DataFrame:
        """What freeing each fixed parameter would gain, largest first.

        `mi` is the expected fall in chi-square, and `epc` the expected change in the parameter,
        on the model's scale. `equalities=True` adds what releasing each parameter from its
        equality would gain, which shows where invariance fails.
        """
        frame = tables.modification_table(self, equalities)
        return display.captioned(frame, "Modification indices, with epc on the model's own scale")

    @progress.shown("Scoring the observations")
    def factor_scores(self, rows: Any, method: str = "regression") -> pd.DataFrame:
        """Scores (n, k) for observations in the data's units, by "regression" or "bartlett".

        Columns are matched by name, the index is kept, and missing values are integrated out. A
        Bartlett score is NaN for a factor that none of the observed values measures. In groups,
        the data need the group's column, and scores are in the units of the first group's factors.
        Regression scores use any predictors and outcomes too.
        """
        if method not in SCORE_METHODS:
            raise ValueError(f"method must be 'regression' or 'bartlett'; got {method!r}.")
        if method == "bartlett" and not has_plain_indicators(self.stated):
            raise ValueError(
                "Bartlett scores are not available when a column is an outcome, or an indicator "
                'is also a predictor. Use method="regression".'
            )
        values, index, membership = standardized_rows(self, rows, "Scoring")
        scores = np.full((len(values), self.model.n_factors), np.nan)
        cells = np.array([self.values, with_scales(self.stated, self.values)])
        variances, as_shown = np.linalg.diagonal(self.stated.arrange(cells).factor_covariance())
        units = spread_ratios(variances, as_shown[0])
        for group in np.intersect1d(self.shown_groups, membership):
            own = self.family.factor_scores(
                self.estimate, group, self.matrices.take(group), values[membership == group], method
            )
            scores[membership == group] = own * units[group]
        return pd.DataFrame(self.labels.latent(scores), index, list(self.factors))

    @progress.shown("Summarising the fit")
    def summary(self) -> str:
        """Standardised loadings, any regressions, and the fit: text, or in a notebook HTML."""
        return printing.summary(self)

    @property
    def rivals(self) -> Rivals:
        return rivals_of(self)

    @progress.shown("Summarising the fit")
    def presentation(self) -> list[display.Part]:
        return printing.brief(self)
