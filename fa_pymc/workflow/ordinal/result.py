"""The fit of ordinal items. Its `data` are the moments of the latent responses."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal import inference
from fa_pymc.families.ordinal.least_squares import LeastSquaresProblem
from fa_pymc.families.ordinal.scores import Answers, answers_to, posterior_modes
from fa_pymc.families.ordinal.statistics import Statistics
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.spec.matrices import Reduction
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import INTERCEPT
from fa_pymc.spec.table import Cells
from fa_pymc.workflow.fitting import tables
from fa_pymc.workflow.fitting.constrained import ConstrainedFit
from fa_pymc.workflow.fitting.exploratory import ExploratoryFit
from fa_pymc.workflow.fitting.indices_result import Indices
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.rivals import with_unmet_rivals
from fa_pymc.workflow.ordinal import printing, thresholds
from fa_pymc.workflow.ordinal.detection import not_offered
from fa_pymc.workflow.ordinal.indices import ordinal_indices

# With fewer rows outside an item's commonest answer, its correlations come mostly from the half
# counts put into empty cells: a loading of 0.75 comes out as 0.42 ± 0.06 from two rows.
FEWEST_OTHERS = 5
SIMULATED_ROWS = 20_000  # a determinacy of 0.85 then has a standard error of 0.002


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OrdinalFit(Fit):
    """An ordinal variable's estimates are for its latent response, of mean 0 and variance 1.

    There is no likelihood, so `log_likelihood`, AIC and BIC are NaN.
    """

    least_squares: LeastSquaresProblem
    saved_sandwich: inference.Sandwich | None = None  # in a loaded fit, which has no rows

    @property
    def ordinal(self) -> list[Any]:
        return self.statistics.coding.ordinal

    @property
    def one_sided(self) -> list[Any]:
        margins = self.statistics.margins
        commonest = np.diff(ndtr(margins.cuts), axis=1).max(axis=1)
        n_others = np.round(margins.counts * (1 - commonest))
        return [
            self.names[j] for j in np.flatnonzero(margins.is_ordinal & (n_others < FEWEST_OTHERS))
        ]

    @property
    def thresholds(self) -> pd.DataFrame:
        frame = thresholds.by_variable(self.statistics.coding, self.statistics.margins.thresholds)
        return display.captioned(frame, tables.THRESHOLDS, display.decimals)

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """Each ordinal variable's answers, lowest first: t1 lies between the first two."""
        coding = self.statistics.coding
        return {name: list(own) for name, own in zip(coding.names, coding.categories) if own}

    @property
    def correlations(self) -> pd.DataFrame:
        """The polychoric, polyserial and Pearson correlations (p, p) that were fitted."""
        return self.labels.between_variables(self.statistics.correlations[None])

    @property
    def optima(self) -> pd.DataFrame:
        found = with_unmet_rivals(self)
        return pd.DataFrame({"discrepancy": found[:, 0], "n_starts": found[:, 1].astype(int)})

    @property
    def discrepancy(self) -> float:
        """F, the weighted sum of squared residuals."""
        return float(self.found[0, 0])

    @cached_property
    def df(self) -> int:
        return self.statistics.n_pairs + 2 * len(self.names) - self.n_effective_parameters

    @cached_property
    def indices(self) -> Indices:
        return ordinal_indices(self)

    @property
    def residuals(self) -> pd.DataFrame:
        residuals = self.least_squares.residuals(self.solution)
        unknown = np.isnan(self.statistics.correlations)
        frame = self.labels.between_variables(np.where(unknown, np.nan, residuals)[None])
        return tables.captioned_residuals(frame)

    @property
    def notes(self) -> list[str]:
        return printing.notes(self)

    def table(self, robust: bool = True, prob: float = 0.95) -> pd.DataFrame:
        table = super().table(robust, prob)
        is_latent_mean = (table["op"] == INTERCEPT) & table["lhs"].isin(self.ordinal)
        table.loc[is_latent_mean, ["estimate", "se", "lower", "upper", "standardized"]] = 0.0
        table = thresholds.with_threshold_rows(table, self.statistics, prob)
        return tables.captioned_parameters(table)

    def factor_scores(self, rows: Any, method: str = "regression") -> pd.DataFrame:
        """The mode of each row's factors (n, k), given its answers: lavaan's `EBM`."""
        if method != "regression":
            raise not_offered(f"method={method!r}", self.ordinal, "Use method='regression'")
        values, index = self.statistics.coding.encode(rows)
        modes = self._modes(self.statistics.margins.standardize(values))
        scores = modes @ self._reduction.disturbance_root.T
        return pd.DataFrame(scores, index, list(self.model.factors))

    @cached_property
    def determinacy(self) -> pd.Series:
        """By simulation from the fit, since answers tell less than their latent responses would."""
        reduction, margins, k = self._reduction, self.statistics.margins, self.n_factors
        loadings, uniquenesses, mean = reduction.point
        rng = np.random.default_rng(0)
        factors = rng.standard_normal((SIMULATED_ROWS, loadings.shape[1]))
        noise = np.sqrt(uniquenesses) * rng.standard_normal((SIMULATED_ROWS, len(mean)))
        responses = mean + factors @ loadings.T + noise
        rows = np.where(margins.is_ordinal, answers_to(responses, margins.cuts), responses)
        root = reduction.effects @ reduction.disturbance_root
        true, scores = factors[:, :k] @ root.T, self._modes(rows) @ root.T
        scores -= scores.mean(axis=0)
        sizes = np.linalg.norm(true, axis=0) * np.linalg.norm(scores, axis=0)
        correlations = np.sum(true * scores, axis=0) / np.where(sizes > 0, sizes, 1)
        return pd.Series(correlations, self.labels.index(self.model.factors), name="determinacy")

    @property
    def _reduction(self) -> Reduction:
        return Reduction.of(self.matrices.take(0), self.correlated)

    def _modes(self, standardized: Array) -> Array:
        """(n, k), for the reduction's uncorrelated factors."""
        margins = self.statistics.margins
        answers = Answers.of(standardized, margins.cuts, margins.is_ordinal)
        return posterior_modes(answers, self._reduction.point)[0][:, : self.n_factors]

    @property
    def estimator(self) -> str:
        return "Weighted least squares for ordinal items (WLSMV)"

    def describe_data(self) -> str:
        return printing.describe_data(self.statistics)

    def describe_objective(self) -> str:
        return f"Weighted sum of squares F = {self.discrepancy:.6f}, {self.df} degrees of freedom."

    def describe_variables(self) -> str:
        return self.statistics.coding.describe()

    def sampling_error(self, robust: bool) -> SamplingError:
        """Always the sandwich: the weights are not the inverse of the statistics' covariance."""
        return inference.sampling_error(self.least_squares, self.solution, self.sandwich)

    def error_method(self, robust: bool) -> str:
        return "the sandwich, with the sampling covariance of the polychoric correlations"

    def score_tests(self, scaling: Scaling, cells: Cells) -> tuple[Array, Array]:
        problem = replace(self.least_squares, scaling=scaling)
        return inference.score_tests(problem, scaling.theta_of(self.values), cells)

    def without_rows(self) -> Self:
        """As it is saved or pickled."""
        problem = replace(self.least_squares, statistics=replace(self.statistics, influence=None))
        bare = replace(self, least_squares=problem, saved_sandwich=self.sandwich, search=None)
        if isinstance(self, ConstrainedFit):
            bare = replace(bare, problem=problem)
        oriented = {"matrix", "values"} & vars(self).keys()
        vars(bare).update({name: vars(self)[name] for name in oriented})
        return bare

    @property
    def statistics(self) -> Statistics:
        return self.least_squares.statistics

    @property
    def solution(self) -> Array:
        """The θ of `least_squares`."""
        raise NotImplementedError

    @cached_property
    def sandwich(self) -> inference.Sandwich:
        return self.saved_sandwich or inference.Sandwich.at(self.least_squares, self.solution)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OrdinalExploratoryFit(OrdinalFit, ExploratoryFit):
    @property
    def solution(self) -> Array:
        return self.point.ravel()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OrdinalConstrainedFit(OrdinalFit, ConstrainedFit):
    @property
    def solution(self) -> Array:
        return self.theta
