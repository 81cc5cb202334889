"""Everything that a report says about one fit, each part computed once and without PyMC."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from fa_pymc.data.autocorrelation import Autocorrelation, dependent_rows
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.display import Table
from fa_pymc.io.files import Source
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.fitting import tables
from fa_pymc.workflow.fitting.fit import fit
from fa_pymc.workflow.fitting.reliability import reliability
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.fitting.standard_errors import StandardErrors
from fa_pymc.workflow.identification.identify import identify
from fa_pymc.workflow.identification.result import Identification
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.selection.invariance import Ladder, fit_ladder
from fa_pymc.workflow.selection.parallel_analysis import ParallelAnalysis, parallel_analysis

type Announce = Callable[[str], None]  # names the step that a command has reached

# Past these sizes a part would take far longer than the fit, so the report says how to get it.
MOST_VARIABLES = 200
MOST_PARAMETERS = 1500


@dataclass(frozen=True, eq=False)
class Request:
    """What a command was given. `name` is the file's, and `call` the command as it was typed."""

    name: str
    source: Source
    call: str
    seed: int
    min_uniqueness: float
    weights: str | None = None

    def fitted(self, model: FactorModel, rotation: str | None = None) -> Fit:
        return fit(
            self.source.data,
            replace(model, ordinal=self.source.ordinal),
            weights=self.weights,
            rotation=rotation,
            min_uniqueness=self.min_uniqueness,
            random_seed=self.seed,
        )


@dataclass(frozen=True, eq=False)
class Study:
    request: Request
    fit: Fit
    known_identification: Identification | None = None

    @property
    def is_small(self) -> bool:
        return len(self.fit.names) <= MOST_VARIABLES

    @cached_property
    def observed(self) -> GroupedMoments:
        """The moments with their rows, which the fit may have let go or turned into others."""
        with warnings.catch_warnings(action="ignore"):  # the fit has given them
            return observe(self.request.source.data, self.fit.model, self.request.weights).moments

    @cached_property
    def dependence(self) -> Autocorrelation | None:
        return dependent_rows(self.fit.data if self.request.source.rows is None else self.observed)

    @cached_property
    def errors(self) -> StandardErrors | None:
        if self.fit.n_effective_parameters > MOST_PARAMETERS:
            return None
        return self.fit.standard_errors()

    @cached_property
    def identification(self) -> Identification | None:
        if self.known_identification is None and self.is_small:
            return identify(self.fit)
        return self.known_identification

    @cached_property
    def parallel(self) -> ParallelAnalysis | None:
        if not self.is_small:
            return None
        source, weights = self.request.source, self.request.weights
        return parallel_analysis(
            self.fit.moments if source.rows is None else source.rows[list(self.fit.names)],
            weights=None if source.rows is None or weights is None else source.data[weights],
            ordinal=self.fit.ordinal,
            random_seed=self.request.seed,
        )

    @cached_property
    def ladder(self) -> Ladder | None:
        """The tests of invariance, for a fit in groups."""
        if not self.fit.data.is_grouped:
            return None
        request = self.request
        return fit_ladder(self.observed, self.fit.model, request.min_uniqueness, request.seed)

    @property
    def has_parameter_table(self) -> bool:
        return self.errors is not None and not self.fit.model.is_exploratory

    @cached_property
    def reliability(self) -> Table | None:
        if self.errors is None or not self.fit.n_factors:
            return None
        return tables.reliability(reliability(self.fit), self.fit.determinacy)

    @cached_property
    def residuals(self) -> Table | None:
        if not self.is_small or len(self.fit.names) < 2:
            return None
        if self.fit.family.why_unsaturated(self.fit.estimate):
            return None
        table = tables.largest_residuals(self.fit)
        return table if len(table.frame) else None

    @cached_property
    def modifications(self) -> pd.DataFrame | None:
        """The modification indices, if the model is confirmatory and can be tested."""
        is_testable = self.fit.converged and self.fit.df > 0
        if not (is_testable and self.is_small and self.has_parameter_table):
            return None
        found = self.fit.modification_indices()
        return found if len(found) else None
