"""Standard errors and intervals, laid out as a fit's estimates are, and when to withhold them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array
from fa_pymc.identification.directions import find_directions
from fa_pymc.inference.sampling_error import FiniteDifferences, disagree
from fa_pymc.spec.measurement import Estimates, latent_loadings
from fa_pymc.spec.scales import standard_deviations, standardized_values, unit_of
from fa_pymc.spec.syntax import COVARIANCE, DEGREES_OF_FREEDOM, LOADING
from fa_pymc.workflow.fitting.fitted_model import FittedModel
from fa_pymc.workflow.fitting.rivals import rivals_of
from fa_pymc.workflow.inputs import as_probability
from fa_pymc.workflow.labels import Labels

USELESS = 0.5  # a standardised error above this gives an interval wider than the possible range


@dataclass(frozen=True, eq=False)
class Paths:
    """The regressions and defined parameters (..., 2, m): unstandardised, and standardised."""

    index: pd.MultiIndex
    estimates: Array
    errors: Array
    replicates: Array | None = None


@dataclass(frozen=True, eq=False, repr=False)
class StandardErrors(display.Printable):
    """Standard errors, laid out as the estimates are. Fixed entries have 0.

    Attributes
    ----------
    withheld : tuple of str
        Why any standard error is NaN: it is on a boundary, or the data do not determine it.
    method : str
    """

    labels: Labels
    estimates: Estimates
    errors: Estimates
    method: str
    withheld: tuple[str, ...] = ()
    replicates: Estimates | None = None
    is_standardized: bool = False
    units: str = display.IN_UNITS  # in words, for errors that are not standardised
    paths: Paths | None = None
    df: float = np.inf  # of the t distribution that Wald intervals take

    @property
    def loadings(self) -> pd.DataFrame:
        """The standard errors (p, k) of the loadings."""
        return self._on_its_scale(self.labels.loadings(self._shown(self.errors).loadings))

    @property
    def uniquenesses(self) -> pd.Series:
        """The standard errors (p,) of the uniquenesses."""
        return self._on_its_scale(self.labels.by_variable(self._shown(self.errors).uniquenesses))

    @property
    def mean(self) -> pd.Series:
        """The standard errors (p,) of the means."""
        return self._on_its_scale(self.labels.by_variable(self._shown(self.errors).mean))

    @property
    def factor_correlation(self) -> pd.DataFrame:
        """The standard errors (k, k) of the factor correlations."""
        return self.labels.between_factors(self.errors.factor_correlation)

    def standardized(self) -> "StandardErrors":
        """Those of the standardised estimates, allowing for the variances' sampling error."""
        return replace(self, is_standardized=True)

    def intervals(self, prob: float = 0.95) -> pd.DataFrame:
        """One row per free estimate, with Wald intervals or a bootstrap's percentile ones.

        Any regressions and defined parameters come last, on the model's own scale or standardised.
        """
        replicates = None if self.replicates is None else self._listed(self.replicates)
        estimate, error = self._listed(self.estimates), self._listed(self.errors)
        frame = _intervals(self._list_labels(), estimate, error, replicates, prob, self.df)
        if self.paths is not None:
            frame = pd.concat([frame, self._path_intervals(self.paths, prob)])
        return display.captioned(frame, f"Estimates and intervals, {self._scale}")

    def _path_intervals(self, paths: Paths, prob: float) -> pd.DataFrame:
        scale = int(self.is_standardized)
        replicates = None if paths.replicates is None else paths.replicates[:, scale]
        estimate, error = paths.estimates[scale], paths.errors[scale]
        return _intervals(paths.index, estimate, error, replicates, prob, self.df)

    def _listed(self, parts: Estimates) -> Array:
        """Each group's loadings, uniquenesses and factor correlations, in one last axis."""
        shown, (first, second) = self._shown(parts), np.triu_indices(len(self.labels.factors), 1)
        by_group = shown.uniquenesses.shape[:-1]
        pieces = [
            shown.loadings.reshape(*by_group, len(self.labels.names) * len(self.labels.factors)),
            shown.uniquenesses,
            shown.factor_correlation[..., first, second],
        ]
        return np.concatenate(pieces, axis=-1).reshape(*by_group[:-1], -1)

    def _list_labels(self) -> pd.MultiIndex:
        names, factors = self.labels.names, self.labels.factors
        pairs = zip(*np.triu_indices(len(factors), 1))
        rows = [("loadings", name, factor) for name in names for factor in factors]
        rows += [("uniquenesses", name, "") for name in names]
        rows += [("factor_correlation", factors[a], factors[b]) for a, b in pairs]
        levels = ["parameter", "row", "column"]
        if not self.labels.is_grouped:
            return pd.MultiIndex.from_tuples(rows, names=levels)
        grouped = [(group, *row) for group in self.labels.groups for row in rows]
        return pd.MultiIndex.from_tuples(grouped, names=["group", *levels])

    def _shown(self, parts: Estimates) -> Estimates:
        return parts.standardized() if self.is_standardized else parts

    def presentation(self) -> list[display.Part]:
        parts = [self.loading_table()] if self.labels.factors or not self.paths else []
        if self.errors.factor_correlation.any():
            caption = "Standard errors of the factor correlations"
            parts.append(display.Table.unitless(caption, self.factor_correlation))
        if self.paths is not None:
            scale = self._scale if self.is_standardized else "on the model's own scale"
            caption = (
                f"Estimates {scale}, with 95% intervals and standard errors from {self.method}"
            )
            parts.append(display.Table(caption, self._path_intervals(self.paths, 0.95)))
        return [*parts, *self.withheld]

    def loading_table(self) -> display.Table:
        return display.Table(
            f"Standard errors, {self._scale}, from {self.method}",
            self.loadings.assign(uniqueness=self.uniquenesses),
        )

    @property
    def _scale(self) -> str:
        return display.STANDARDISED if self.is_standardized else self.units

    def _on_its_scale[T: (pd.DataFrame, pd.Series)](self, values: T) -> T:
        return display.captioned(values, f"Standard errors, {self._scale}")


def _intervals(
    index: pd.Index, estimate: Array, error: Array, replicates: Array | None, prob: float, df: float
) -> pd.DataFrame:
    if replicates is None:
        lower, upper = wald_interval(estimate, error, prob, df)
    else:
        tail = (1 - as_probability(prob)) / 2
        ends = np.quantile(replicates, [tail, 1 - tail], axis=0)
        lower, upper = np.where(np.isnan(error), np.nan, ends)
    columns = {"estimate": estimate, "se": error, "lower": lower, "upper": upper}
    return pd.DataFrame(columns, index)[error != 0]


def wald_interval[Values: (Array, pd.DataFrame)](
    estimate: Values, error: Values, prob: float, df: float
) -> tuple[Values, Values]:
    from scipy.special import stdtrit

    reach = stdtrit(df, (1 + as_probability(prob)) / 2) * error
    return estimate - reach, estimate + reach


def wald_test(estimate: Array, error: Array, df: float) -> dict[str, Array]:
    """`z` and the two-sided `p_value`. They are NaN unless the error is positive."""
    from scipy.special import stdtr

    z = estimate / np.where(error > 0, error, np.nan)
    return {"z": z, "p_value": 2 * stdtr(df, -np.abs(z))}


def from_information(fit: FittedModel, robust: bool) -> StandardErrors:
    """By the delta method, from the distribution of θ̂ that the fit's family gives."""
    estimates = Estimates.of(fit.stated, fit.values)
    if reason := why_no_errors(fit):
        errors = estimates.unflatten(np.full_like(estimates.flatten(), np.nan))
        withheld = [f"Withheld: {reason}."]
    else:
        flat = delta_method(fit, robust).errors(
            lambda values: Estimates.of(fit.stated, values).flatten(), estimates.units().flatten()
        )
        errors, withheld = withhold(fit, estimates.unflatten(flat))
    method = fit.family.error_method(fit.estimate, robust)
    if (clustering := fit.data.pooled.clustering) is not None:
        is_robust = robust or not fit.family.has_likelihood
        method += (
            f", {'allowing for' if is_robust else 'ignoring'} the {clustering.n_clusters} clusters"
        )
    return StandardErrors(
        labels=fit.labels,
        estimates=estimates.take(fit.shown_groups),
        errors=errors.take(fit.shown_groups),
        method=method,
        withheld=tuple(withheld),
        is_standardized=fit.is_standardized,
        units=fit.scale,
        paths=paths_of(fit, robust),
        df=fit.error_df,
    )


def paths_of(fit: FittedModel, robust: bool, replicates: Array | None = None) -> Paths | None:
    """With errors by the delta method, or from a bootstrap's `replicates` (s, cells)."""
    table = fit.stated
    cells = np.flatnonzero(table.is_regression & np.isin(table.cells.group, fit.shown_groups))
    if not (len(cells) or fit.model.definitions):
        return None

    def listed(values: Array) -> Array:
        return np.concatenate([values[..., cells], fit.model.defined(table, values)], axis=-1)

    def standardized(values: Array) -> Array:
        return listed(standardized_values(table, values))

    errors = np.append(cell_errors(fit, robust)[cells], defined_errors(fit, robust))
    if replicates is not None:
        replicates = np.stack([listed(replicates), standardized(replicates)], axis=1)
        both = replicates.std(axis=0, ddof=1)
        both[0, errors == 0] = 0
    elif why_no_errors(fit):
        both = np.array([errors, np.full_like(errors, np.nan)])
    else:
        both = np.array([errors, delta_method(fit, robust).errors(standardized)])
    terms = zip(table.cells.group[cells], table.terms(table.cells.take(cells)))
    rows = [(table.groups[group], "regressions", lhs, rhs) for group, (lhs, _, rhs) in terms]
    rows += [("", "defined", name, "") for name in fit.model.definitions]
    index = pd.MultiIndex.from_tuples(rows, names=["group", "parameter", "row", "column"])
    return Paths(
        index=index if fit.labels.is_grouped else index.droplevel("group"),
        estimates=np.array([listed(fit.values), standardized(fit.values)]),
        errors=np.where(np.isnan(errors), np.nan, both),
        replicates=replicates,
    )


def cell_errors(fit: FittedModel, robust: bool) -> Array:
    """The error of each of `fit.values`: 0 if it is fixed, and NaN if it is withheld."""
    return fit.once(("cell errors", robust), partial(_cell_errors, fit, robust))


def delta_errors(fit: FittedModel, robust: bool) -> tuple[Array, Array]:
    """The errors of `fit.values`, and of the standardised values, before any is withheld."""
    table, delta = fit.stated, delta_method(fit, robust)
    units = unit_of(table.cells, standard_deviations(table, fit.values))
    units = np.where(table.cells.op == DEGREES_OF_FREEDOM, fit.values, units)
    return delta.errors(np.asarray, units), delta.errors(partial(standardized_values, table))


def _cell_errors(fit: FittedModel, robust: bool) -> Array:
    table, p = fit.stated, len(fit.names)
    if why_no_errors(fit):
        return np.where(table.is_estimated, np.nan, 0.0)
    op, group, row, column = table.cells
    errors, standardized = delta_errors(fit, robust)
    unreliable = find_unreliable(fit, table.arrange(standardized).uniquenesses)
    # A standardised regression has no bounds, so a large error still says something.
    invalid = np.where(table.is_regression, np.isnan(standardized), is_useless(standardized))
    invalid |= unreliable.any[group, row] & (row < p)
    invalid |= table.cells.is_variance & unreliable.on_floor[group, row]
    other = np.where(op == COVARIANCE, column, row)  # a threshold's column is only its number
    invalid |= (row != other) & (
        unreliable.singular[group, row] & unreliable.singular[group, other]
    )
    invalid &= (op == LOADING) | (op == COVARIANCE)
    invalid |= ~table.cells.is_structural & (errors == 0)  # which is held at a bound
    return np.where(table.is_estimated, np.where(invalid, np.nan, errors), 0.0)


def defined_errors(fit: FittedModel, robust: bool) -> Array:
    """The defined parameters' errors: NaN for one that uses a parameter whose error is withheld."""
    if not fit.model.definitions or why_no_errors(fit):
        return np.full(len(fit.model.definitions), np.nan)
    table = fit.stated
    defined = partial(fit.model.defined, table)
    # A parameter's unit is its value over its standardised value, and so is a product's.
    units = np.abs(defined(unit_of(table.cells, standard_deviations(table, fit.values))))
    units = np.fmax(np.where(np.isfinite(units), units, 0), np.abs(defined(fit.values)))
    errors = delta_method(fit, robust).errors(defined, np.where(units > 0, units, 1))
    withheld = np.isnan(cell_errors(fit, robust))
    return np.where(np.isnan(defined(np.where(withheld, np.nan, fit.values))), np.nan, errors)


def withhold(fit: FittedModel, errors: Estimates) -> tuple[Estimates, list[str]]:
    """`errors` with NaN for those that would mislead, and the reasons."""
    disputed = _disputed(fit, errors)
    undisputed = errors.unflatten(np.where(disputed.flatten(), 0, errors.flatten()))
    errors = errors.unflatten(np.where(disputed.flatten(), np.nan, errors.flatten()))
    p, unreliable = len(fit.names), find_unreliable(fit, undisputed.standardized_uniquenesses)
    table, latent = fit.stated, slice(p, p + fit.n_factors)
    of_variables = unreliable.any[:, :p]
    of_variables[:, list(table.structural_columns)] |= unreliable.any[:, latent.stop :]
    loose = is_useless(undisputed.standardized_loadings)
    of_loadings = loose | of_variables[..., None]
    loose_correlations = is_useless(undisputed.factor_correlation)
    at_edge = unreliable.singular[:, latent, None] & unreliable.singular[:, None, latent]

    is_free = latent_loadings(table, table.arrange(1.0 * table.is_free)) != 0

    def without(part: Array, invalid: Array) -> Array:
        return np.where(invalid & (is_free | (part != 0)), np.nan, part)

    at_edge &= ~np.eye(fit.n_factors, dtype=bool)
    kept = errors._replace(
        loadings=without(errors.loadings, of_loadings),
        standardized_loadings=without(errors.standardized_loadings, of_loadings),
        uniquenesses=np.where(of_variables, np.nan, errors.uniquenesses),
        standardized_uniquenesses=np.where(of_variables, np.nan, errors.standardized_uniquenesses),
        factor_correlation=np.where(
            loose_correlations | at_edge, np.nan, errors.factor_correlation
        ),
    )
    return kept, _reasons(fit, unreliable, loose.any(axis=-1), bool(loose_correlations.any()))


def _disputed(fit: FittedModel, layout: Estimates) -> Estimates:
    """True for the estimates on which solutions that fit equally well disagree."""
    if (rivals := rivals_of(fit).values) is None:
        return Estimates(*(np.zeros(part.shape, dtype=bool) for part in layout))
    units = Estimates.of(fit.stated, fit.values).units().flatten()
    return layout.unflatten(disagree(Estimates.of(fit.stated, rivals).flatten() / units))


def delta_method(fit: FittedModel, robust: bool) -> FiniteDifferences:
    """`fit.values` a small step to each side of θ̂, which give any function of them its error."""

    def compute() -> FiniteDifferences:
        error = fit.family.sampling_error(fit.estimate, robust)
        return replace(fit.orientation.finite_differences(error), rivals=rivals_of(fit).values)

    return fit.once(("delta method", robust), compute)


@dataclass(frozen=True, eq=False)
class Unreliable:
    """True (groups, p + k) for the variables whose errors are withheld, by reason."""

    on_floor: Array
    singular: Array
    unidentified: Array
    one_sided: Array

    @property
    def any(self) -> Array:
        return self.on_floor | self.unidentified | self.one_sided


def why_no_errors(fit: FittedModel) -> str:
    """Why a fit has no standard errors at all; empty if it has."""
    if not fit.converged:
        return "not converged"
    if fit.priors is not None:
        return "a MAP has no standard errors; draw from the posterior instead"
    size = fit.problem.largest_block
    limits.check_parameters(size, "parameters to invert", "Use bootstrap.")
    return ""


def find_unreliable(fit: FittedModel, uniqueness_errors: Array) -> Unreliable:
    """`uniqueness_errors` (groups, p) are on the standardised scale."""
    p, variables = len(fit.names), (*fit.names, *fit.model.factors)
    unidentified = np.zeros_like(fit.on_floor)
    unidentified[:, :p] = is_useless(uniqueness_errors)
    if fit.model.is_exploratory and p <= limits.DENSE_VARIABLES:
        n_obs = round(fit.data.pooled.effective_rows)
        for move in find_directions(fit.points.take(0), n_obs).moves:
            if move.kind != "rotational":
                unidentified[0, move.variables] = True
    in_singular = {name for names in fit.whole.singular for name in names}
    singular = np.array([name in in_singular for name in variables])
    one_sided = fit.one_sided
    return Unreliable(
        on_floor=fit.on_floor,
        singular=np.broadcast_to(singular, unidentified.shape),
        unidentified=unidentified & ~fit.on_floor,
        one_sided=np.broadcast_to([name in one_sided for name in variables], unidentified.shape),
    )


def is_useless(standardized_errors: Array) -> Array:
    return np.isnan(standardized_errors) | (standardized_errors > USELESS)


def _reasons(
    fit: FittedModel, unreliable: Unreliable, loose_loadings: Array, loose_correlations: bool
) -> list[str]:
    """`loose_loadings` (groups, p) marks the variables with a loading whose error is useless."""
    variables = (*fit.names, *fit.model.factors)
    loose = np.pad(loose_loadings, [(0, 0), (0, fit.model.n_factors)]) & ~unreliable.any
    causes = [
        (unreliable.on_floor, "Withheld for {}: at its lower bound (a Heywood case)."),
        (unreliable.singular, "Withheld for the correlations of {}: on the boundary."),
        (unreliable.unidentified, "Withheld for {}: not identified, or only weakly."),
        (unreliable.one_sided, "Withheld for {}: nearly every response is the same."),
        (loose, "Withheld for loadings of {}: the orientation is unidentified."),
    ]
    found = []
    for marked, sentence in causes:
        if (which := np.flatnonzero(marked[fit.shown_groups].any(axis=0))).size:
            found.append(sentence.format(display.listing(variables[j] for j in which)))
    if rivals_of(fit).points:
        found.insert(0, "Withheld wherever solutions that fit equally well disagree.")
    if loose_correlations:
        found.append("Withheld for factor correlations that are unidentified or nearly so.")
    return found
