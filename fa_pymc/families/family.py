"""What a family of observations must supply, and what it gets by default.

Everything outside this folder works through `Family`. A family brings its objective, its own rows
of the parameter table, its starting values, and what its standard errors and tests need.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import Coding
from fa_pymc.data.missing_codes import check_against_fit, declared_real, rows_for
from fa_pymc.display import warn
from fa_pymc.families.refusals import Feature
from fa_pymc.gaussian.objective import gaussian_derivatives
from fa_pymc.gaussian.rows import SCORE_METHODS, determinacy
from fa_pymc.identification.model_point import Forms
from fa_pymc.inference.covariates import check_covariates
from fa_pymc.inference.estimate import Estimate
from fa_pymc.inference.indices import Correction, Indices, Misfit, scaled_difference
from fa_pymc.inference.modification import joint_score_tests, single_score_tests
from fa_pymc.inference.row_scores import (
    SolvedRows,
    can_read_rows,
    cell_scores,
    score_products,
    sum_over_rows,
)
from fa_pymc.inference.sampling_error import SamplingError
from fa_pymc.inference.score_sums import ScoreSums
from fa_pymc.optimize import solve
from fa_pymc.optimize.derivatives import CellDerivatives
from fa_pymc.optimize.problem import Objective, Problem, Solution, from_objective
from fa_pymc.optimize.search import Search
from fa_pymc.optimize.solve import pose_table
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.not_asked import for_items_asked
from fa_pymc.spec.priors import Priors, can_rotate
from fa_pymc.spec.scales import Scaling
from fa_pymc.spec.syntax import INTERCEPT, NU, Term, mistake
from fa_pymc.spec.table import Cells, ParameterTable
from fa_pymc.spec.term_priors import with_term_priors
from fa_pymc.spec.terms import with_family_cells

# Given the covariances of some items' latent responses and the items' numbers, those of answers.
type AnswerCovariances = Callable[[Array, Array], Array]


class Family[O: Objective](ABC):
    """How observations arise from μ and Σ, and how a model for them is estimated.

    Attributes
    ----------
    has_likelihood : bool
        Whether the objective is a log-likelihood, so that there are an AIC and a BIC.
    theory : str
        What the unscaled statistic of fit comes from.
    remedies : dict
        The features that are not offered for this family, each with what to do instead.
    comparison_columns : tuple of str
        The `Indices` that `compare` shows.
    coding : Coding or None
        The variables' categories, if some are ordinal.
    """

    has_likelihood: ClassVar[bool] = True
    theory: ClassVar[str]
    remedies: ClassVar[dict[Feature, str]] = {}
    comparison_columns: ClassVar[tuple[str, ...]] = (
        *("aic", "bic", "n_parameters", "chi_square", "df", "p_value", "rmsea", "cfi", "tli"),
        *("chi_square_scaled", "p_value_scaled", "rmsea_robust", "cfi_robust", "tli_robust"),
    )
    coding: Coding | None = None

    @property
    def n_categories(self) -> Iterable[int]:
        """Each variable's number of categories; empty if every variable is continuous."""
        return () if self.coding is None else self.coding.n_categories

    def offers(self, feature: Feature) -> bool:
        return feature not in self.remedies

    def require(self, feature: Feature, detail: str = "") -> None:
        """Refuse a feature that is not offered. Any `detail` says what in the call asks for it."""
        if not self.offers(feature):
            subject = f"{feature} ({detail})" if detail else str(feature)
            raise ValueError(self.refusal(subject, feature))

    def refusal(self, subject: str, feature: Feature) -> str:
        return f"{subject} is not offered for this family. {self.remedies[feature]}."

    # Its parts beyond estimation. They are imported on first use, since some load PyMC or Numba.

    @property
    @abstractmethod
    def distribution(self) -> Any:
        """Its `Distribution`: the distribution of single observations, given the parameters."""

    @property
    @abstractmethod
    def sampler(self) -> Any:
        """Its `Sampler`: how the posterior is drawn."""

    @property
    @abstractmethod
    def pymc(self) -> Any:
        """Its `PyMCForm`: the model in PyMC and PyTensor."""

    # The problem, and its solution.

    def as_fitted(self, model: FactorModel) -> FactorModel:
        """The model without what this family ignores in it."""
        if "thresholds" in model.equal:
            logging.getLogger("fa_pymc").warning(
                "equal='thresholds' does nothing, since every column is taken as continuous. For "
                "thresholds, pass FactorModel(..., ordinal=True), or --ordinal all."
            )
        return model

    @abstractmethod
    def objective(self, data: GroupedMoments, can_rotate: bool) -> O:
        """The objective for these data, or a ValueError that says why there is none."""

    def own_cells(self, table: ParameterTable) -> Cells | None:
        """The parameters that this family adds to a model's table."""
        return None

    def table(
        self, data: GroupedMoments, model: FactorModel, priors: Priors | None, objective: O | None
    ) -> ParameterTable:
        """The whole table, in which the family's cells are free unless the model restricts them."""
        table = model_table(data, model, priors, self.n_categories)
        if (cells := self.own_cells(table)) is None:
            return table
        return with_family_cells(table, cells, model.as_text(table.names, self.n_categories))

    def lowest_variance(self, floor: float, objective: O) -> float:
        """The lower bound of a standardised variance, given the user's `min_uniqueness`."""
        return floor

    def check(self, data: GroupedMoments, model: FactorModel, priors: Priors | None) -> None:
        """Refuse what this family cannot estimate."""
        return None

    def check_nu(self, term: Term) -> None:
        """Refuse a stated ν that this family cannot take."""
        raise mistake(term.line, "only a t distribution has nu. Pass family='student'.")

    def check_terms(self, model: FactorModel, priors: Priors | None) -> None:
        """Refuse a prior on ν that this family cannot take."""
        if priors is not None and NU in priors.terms:
            raise ValueError(
                "terms names nu, which only a t distribution has. Pass family='student'."
            )

    def pose(
        self,
        data: GroupedMoments,
        model: FactorModel,
        priors: Priors | None = None,
        floor: float = 1e-6,
    ) -> Problem[O]:
        """The problem of a model and its priors, for data that have passed the checks."""
        rotates = can_rotate(model, priors)
        objective = self.objective(data, rotates)
        table = self.table(data, model, priors, objective)
        return pose_table(objective, table, self.lowest_variance(floor, objective), priors, rotates)

    @abstractmethod
    def search(
        self,
        data: GroupedMoments,
        model: FactorModel,
        problem: Problem[O],
        n_starts: int | None,
        rng: np.random.Generator,
    ) -> Search:
        """The best optimum that can be found, with the others met on the way."""

    def has_quick_search(self, problem: Problem[O]) -> bool:
        """Whether a whole search costs little more than one climb."""
        return False

    def climb(self, problem: Problem[O], start: Array, tolerance: float) -> Solution:
        """The optimum that one start leads to."""
        return solve.climb(problem, start, tolerance)

    def estimate(
        self, data: GroupedMoments, model: FactorModel, problem: Problem[O], best: Solution
    ) -> Estimate[O]:
        """The estimate at the end of a search."""
        value = from_objective(best.objective, problem.data)
        if problem.priors is not None:
            value = problem.value_and_gradient(best.theta)[0]
        value += problem.objective.log_jacobian
        return Estimate(model, data, problem, best.theta, value, best.stationarity)

    # Standard errors.

    @abstractmethod
    def sampling_error(self, estimate: Estimate[O], robust: bool) -> SamplingError:
        """The sampling distribution of θ̂."""

    @abstractmethod
    def error_method(self, estimate: Estimate[O], robust: bool) -> str:
        """The source of the standard errors, in words that follow "Standard errors from"."""

    def unestimable(self, estimate: Estimate[O]) -> list[Any]:
        """The variables that vary too little for their loadings to have standard errors."""
        return []

    def biasing_means(self, estimate: Estimate[O]) -> list[Any]:
        """The variables whose missing values bias the estimated latent means."""
        return []

    # Score tests. `scaling` and θ leave out the family's own parameters.

    def score_tests(
        self, estimate: Estimate[O], scaling: Scaling, theta: Array, cells: Cells, robust: bool
    ) -> tuple[Array, Array]:
        """The statistic for freeing each cell, and its expected change.

        With `robust`, sampling weights or clusters the statistic is the robust one. Without the
        observations, the effective sample size allows for weights. It is too rough for clusters.
        """
        shared, pooled = estimate.problem.data, estimate.data.pooled
        derivatives, zeros = partial(self.cell_derivatives, estimate), -shared.center / shared.scale
        of_new = partial(self.new_cell_derivatives, estimate)
        tests = partial(
            single_score_tests, scaling.working, theta, derivatives, of_new, cells, zeros
        )
        if pooled.is_simple_sample and not robust:
            return tests()
        if not can_read_rows(estimate.data):
            if pooled.clustering is not None:
                raise ValueError(
                    "With clusters, modification indices need the observations, which this "
                    "fit no longer holds. Fit the model to the data again."
                )
            warn(
                "This fit no longer holds its observations, so its modification indices allow for "
                "the weights only by the effective sample size. Fit again for robust score tests."
            )
            statistics, changes = tests()
            return statistics * pooled.effective_rows / estimate.n_obs, changes
        return tests(partial(self.score_covariance, estimate))

    def tested_table(self, stated: ParameterTable) -> ParameterTable:
        """The part of a table that the hypotheses of `joint_score_tests` are about."""
        return stated.structure

    def joint_score_tests(
        self, estimate: Estimate[O], scaling: Scaling, theta: Array, hypotheses: list[Array]
    ) -> list[tuple[float, float, int]]:
        """Each hypothesis's statistic, its robust form if the rows are at hand, and their df."""
        table, by_group = scaling.working, []
        matrices = table.matrices(theta)
        for group in range(len(table.groups)):
            cells = table.cells.take(table.cells.group == group)
            moves = CellDerivatives.at(matrices.take(group), table.correlated, cells)
            score, information = self.cell_derivatives(estimate, group, moves)
            covariance: ScoreSums = information
            if can_read_rows(estimate.data):
                covariance = self.score_covariance(estimate, group, moves)
            by_group.append((score, information, covariance))
        return joint_score_tests(table, by_group, hypotheses)

    def score_covariance(
        self, estimate: Estimate[O], group: int, moves: CellDerivatives
    ) -> ScoreSums:
        """The covariance of the score in `cell_derivatives`, from the group's rows."""
        products = partial(
            score_products,
            units=estimate.problem.data,
            moves=moves,
            row_scores=partial(self.row_scores, estimate),
        )
        return sum_over_rows(estimate.data.groups[estimate.data.labels[group]], [products])[0]

    def cell_derivatives(
        self, estimate: Estimate[O], group: int, moves: CellDerivatives
    ) -> tuple[Array, Array]:
        """A group's score and expected information, over some cells and then its own parameters.

        These are the Gaussian ones, which any other likelihood must replace, with `row_scores`.
        """
        return gaussian_derivatives(estimate.problem.stacks[group], moves, expected=True)

    def new_cell_derivatives(
        self, estimate: Estimate[O], group: int, moves: CellDerivatives, is_new: Array
    ) -> tuple[Array, Array, Array]:
        """Some cells' scores, their own expected information, and that with the rest."""
        score, information = self.cell_derivatives(estimate, group, moves)
        is_new = np.pad(is_new, (0, len(score) - len(is_new)))
        return score[is_new], information.diagonal()[is_new], information[np.ix_(is_new, ~is_new)]

    def row_scores(self, estimate: Estimate[O], rows: SolvedRows, moves: CellDerivatives) -> Array:
        """Each row's part of the score in `cell_derivatives`, before any sampling weights."""
        return cell_scores(rows, moves)

    # Tests of fit.

    def df(self, estimate: Estimate[O]) -> int:
        """The number of statistics that are fitted, less that of the parameters."""
        return self.count_statistics(estimate) - self.count_parameters(estimate)

    def count_statistics(self, estimate: Estimate[O]) -> int:
        """The number of parameters in the saturated model, with the means."""
        n_means = int(estimate.data.is_asked.sum())
        n_own = len(estimate.theta) - estimate.problem.n_structural
        n_given = len(estimate.data.groups) * len(estimate.problem.table.covariates)
        return 2 * (n_means - n_given) + self.count_pairs(estimate) + n_own

    def count_parameters(self, estimate: Estimate[O]) -> int:
        return estimate.n_effective_parameters

    def count_pairs(self, estimate: Estimate[O]) -> int:
        """The number of covariances observed: the independence model's degrees of freedom."""
        n_given = math.comb(len(estimate.problem.table.covariates), 2)
        return sum(moments.n_pairs - n_given for moments in estimate.data.groups.values())

    def has_mean_structure(self, estimate: Estimate[O]) -> bool:
        """Whether lavaan would count the means: with missing data, in groups, or if restricted."""
        moments = estimate.data.pooled
        if estimate.data.is_grouped or not moments.standardized.is_complete:
            return moments.has_mean
        return estimate.problem.table.restricts_means

    def test_size(self, estimate: Estimate[O]) -> int:
        """What the discrepancy is multiplied by, to give the test statistic."""
        return estimate.n_obs

    @abstractmethod
    def why_unsaturated(self, estimate: Estimate[O]) -> str:
        """Why there is no saturated model to test against; empty if there is one."""

    @abstractmethod
    def saturated_value(self, estimate: Estimate[O]) -> float:
        """The objective of the saturated model, in the data's units."""

    @abstractmethod
    def independence_value(self, estimate: Estimate[O]) -> float:
        """The objective of the model of uncorrelated variables, in the data's units."""

    @abstractmethod
    def observed_moments(self, estimate: Estimate[O], group: int) -> tuple[Array, Array]:
        """A group's saturated μ and Σ on the shared scale, with NaN for what is not fitted."""

    def fitted_covariance(self, estimate: Estimate[O], group: int) -> Array:
        """The fitted counterpart of the Σ in `observed_moments`."""
        point = estimate.points.take(group)
        return point.loadings @ point.loadings.T + np.diag(point.uniquenesses)

    def corrections(self, estimate: Estimate[O]) -> tuple[Correction, Correction] | str:
        """The corrections of the model's test and the baseline's; or why there are none.

        By default they are Yuan and Bentler's; see `inference.row_scores`.
        """
        if isinstance(traces := self.traces(estimate), str):
            return traces
        saturated, independence, fitted = map(float, traces)
        return (
            Correction((saturated - fitted) / self.df(estimate)),
            Correction((saturated - independence) / max(self.count_pairs(estimate), 1)),
        )

    def traces(self, estimate: Estimate[O]) -> Iterable[float] | str:
        """tr(A⁻¹B) of the saturated, independence and fitted models; or why there are none."""
        return ""

    def misfit(self, estimate: Estimate[O], tested: Misfit) -> Misfit | str:
        """What the robust indices rest on, by default the tests' own; or why there are none."""
        return tested

    def with_own_indices(self, estimate: Estimate[O], found: Indices) -> Indices:
        """The indices, with any that only this family has."""
        return found

    def forms(self, estimate: Estimate[O]) -> tuple[Forms, ...]:
        """For each group, the sets of variables that are observed together."""
        return tuple(Forms(stack.observed, stack.counts) for stack in estimate.problem.stacks)

    def has_every_pair(self, estimate: Estimate[O]) -> bool:
        """Whether the data say something of every covariance."""
        return not estimate.data.pooled.standardized.n_unpaired

    # Comparing models.

    def difference_test(
        self, narrow: Estimate[O], wide: Estimate[O], of_narrow: Indices, of_wide: Indices
    ) -> tuple[float, int, float]:
        """The statistic for a model nested in another, its df, and its scaled form.

        That is NaN unless both have one saturated model.
        """
        is_same = narrow.data.labels == wide.data.labels
        is_same &= self.count_statistics(narrow) == self.count_statistics(wide)
        return (
            max(2 * (wide.value - narrow.value), 0.0),
            wide.n_effective_parameters - narrow.n_effective_parameters,
            scaled_difference(of_narrow, of_wide) if is_same else np.nan,
        )

    def has_nested_own_parameters(self, narrow: Estimate[O], wide: Estimate[O]) -> bool:
        """Whether the family's own parameters can do in `wide` all that they can in `narrow`."""
        return True

    def implied_problem(self, narrow: Estimate[O], wide: Estimate[O]) -> Problem[O] | None:
        """The wide model's problem for data that `narrow` fits exactly; None if μ and Σ are all."""
        return None

    def with_rows(self, estimate: Estimate[O], data: GroupedMoments) -> Estimate[O]:
        """The estimate with what `difference_test` needs of the rows, if it has let that go."""
        return estimate

    def shuffled_correlations(
        self, data: GroupedMoments, size: int, rng: np.random.Generator
    ) -> tuple[Array, Iterable[Array]] | None:
        """For parallel analysis, the correlations of the data and of `size` shuffled copies.

        None if they are Pearson's correlations.
        """
        return None

    # What `identify` needs. It judges every family's data as normal data that tell as much.

    def normal_data(self, estimate: Estimate[O]) -> GroupedMoments | None:
        """The data, if they are taken for normal; otherwise the fitted moments stand for them."""
        return estimate.data

    def efficiency(self, estimate: Estimate[O]) -> float:
        """The information in one observation, as a share of that in an unweighted normal one."""
        return estimate.data.pooled.effective_rows / estimate.n_obs

    def reliability(self, estimate: Estimate[O]) -> Array:
        """The share (p,) of each variable's variance that is not due to coarse answers."""
        return np.ones(estimate.problem.data.n_variables)

    def can_fit(self, data: GroupedMoments) -> bool:
        """Whether these data, which may have lost their rows, still suffice for a fit."""
        return True

    # What a fit shows.

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """Each ordinal variable's categories, lowest first."""
        return {}

    def cuts(self, estimate: Estimate[O]) -> Array | None:
        """The fitted thresholds (groups, p, C + 1) of any ordinal variables, as `Margins.cuts`."""
        return None

    def answer_covariances(self, cuts: Array) -> AnswerCovariances | None:
        """How answers covary, given `cuts` for standard responses; None if none is cut."""
        return None

    def sample_answer_covariance(self, estimate: Estimate[O], group: int) -> Array | None:
        """The covariance of a group's answers as they are scored; None if none is cut."""
        return None

    @abstractmethod
    def values_by_group(self, estimate: Estimate[O]) -> Array:
        """Each group's part (groups,) of the objective, in the data's units."""

    def factor_scores(
        self, estimate: Estimate[O], group: int, matrices: Matrices, values: Array, method: str
    ) -> Array:
        """The scores (n, k) of standardised rows, under one group's `matrices`."""
        return SCORE_METHODS[method](values, matrices, estimate.problem.table.correlated)

    def standardized_rows(self, estimate: Estimate[O], rows: Any) -> tuple[Array, Any]:
        """New rows (n, p) on the fit's scale, matched by name; and their index."""
        shared, names = estimate.problem.data, estimate.data.pooled.names
        values, index = rows_for(rows, names)
        standardized = (values - shared.center) / shared.scale
        check_against_fit(values, standardized, names, declared_real(rows))
        return standardized, index

    def determinacy(self, estimate: Estimate[O], group: int, matrices: Matrices) -> Array:
        """Each factor's correlation (k,) with its regression scores, under a group's `matrices`."""
        return determinacy(matrices, estimate.problem.table.correlated)

    def estimator(self, estimate: Estimate[O]) -> str:
        return "Maximum likelihood" if estimate.problem.priors is None else "MAP"

    def describe_data(self, estimate: Estimate[O], group: int | None = None) -> str:
        """The size of the data, for all the groups or for one."""
        data = estimate.data
        return (data if group is None else data.groups[data.labels[group]]).describe()

    def describe_scale(self, table: ParameterTable) -> str:
        """The scale of the unstandardised estimates."""
        return display.IN_UNITS

    def describe_variables(self) -> str:
        return "Every variable is treated as continuous."

    @abstractmethod
    def describe_objective(self, estimate: Estimate[O], value: float, discrepancy: float) -> str:
        """A sentence on the objective's `value`, which may be that of one group."""

    def notes(self, estimate: Estimate[O]) -> list[str]:
        """What a reader must know about how these data were fitted."""
        if not (n_unpaired := estimate.problem.data.n_unpaired):
            return []
        return [
            f"Some variables are never observed together ({display.count(n_unpaired, 'pair')}). "
            "The degrees of freedom and the residuals leave out such pairs."
        ]

    # Saving.

    @abstractmethod
    def without_rows(self, estimate: Estimate[O]) -> Estimate[O]:
        """The same estimate, having computed all that it will need of the rows and let them go."""

    @property
    def attrs(self) -> dict[str, str]:
        """What a file needs, beside the model, to choose this family again."""
        return {}

    def saved(self, estimate: Estimate[O]) -> dict[str, Array]:
        """What a file needs, beside the moments and `row_sums`, to restore the objective."""
        return {}

    def restored(self, data: GroupedMoments, saved: dict[str, Array], can_rotate: bool) -> O:
        """The objective of a saved fit, which has no rows."""
        return self.objective(data, can_rotate)


def model_table(
    data: GroupedMoments,
    model: FactorModel,
    priors: Priors | None,
    n_categories: Iterable[int] = (),
) -> ParameterTable:
    """The table of the parameters that make μ and Σ, in the data's units."""
    frees_cross_loadings = priors is not None and priors.cross_loading_scale is not None
    table = model.table(data.pooled.names, data.labels, frees_cross_loadings, n_categories)
    table = for_items_asked(table, data.is_asked)
    if table.restricts_means and not data.pooled.has_mean:
        raise ValueError(
            "The model restricts the intercepts, so it needs the means: pass mean= to "
            "Moments.from_covariance."
        )
    if table.covariates:
        check_covariates(data, table.covariates)
        table = table.given(*data.moments_of(table.covariates))
    table = table if priors is None else with_term_priors(table, model, priors.terms)
    if table.has_term_prior[table.cells.op == INTERCEPT].any() and not data.pooled.has_mean:
        raise ValueError(
            "A prior on an intercept needs the means: pass mean= to Moments.from_covariance."
        )
    return table
