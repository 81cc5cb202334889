"""Standard errors and intervals, with the invalid ones withheld."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.core.identification.directions import find_directions
from fa_pymc.core.inference.delta_method import USELESS, Estimates, standard_errors
from fa_pymc.core.problem import Problem
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.moments import Moments
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.workflow.inputs import as_probability
from fa_pymc.workflow.parameters import loadings_frame


@dataclass(frozen=True, eq=False, repr=False)
class StandardErrors(display.Printable):
    """Standard errors, laid out as the estimates are. Fixed entries have 0.

    Attributes
    ----------
    withheld : tuple of str
        Why any error is NaN: its variable is on the floor, or the data do not determine it.
    method : str
    """

    names: Names
    estimates: Estimates
    errors: Estimates
    method: str
    withheld: tuple[str, ...] = ()
    replicates: Estimates | None = None
    is_standardized: bool = False

    @property
    def loadings(self) -> pd.DataFrame:
        """(p, k)."""
        return loadings_frame(self._shown(self.errors).loadings, self.names)

    @property
    def uniquenesses(self) -> pd.Series:
        """(p,)."""
        return pd.Series(self._shown(self.errors).uniquenesses, list(self.names), copy=True)

    @property
    def mean(self) -> pd.Series:
        """(p,)."""
        return pd.Series(self._shown(self.errors).mean, list(self.names), copy=True)

    @property
    def factor_correlation(self) -> pd.DataFrame:
        """(k, k)."""
        factors = factor_names(len(self.errors.factor_correlation))
        return pd.DataFrame(self.errors.factor_correlation, factors, factors, copy=True)

    def standardized(self) -> "StandardErrors":
        """Errors of the standardised estimates, allowing for the error in the variances."""
        return replace(self, is_standardized=True)

    def intervals(self, prob: float = 0.95) -> pd.DataFrame:
        """One row per free estimate, with Wald intervals or a bootstrap's percentile ones."""
        from scipy.special import ndtri

        def flat(parts: Estimates) -> Array:
            shown = self._shown(parts)
            batch = shown.uniquenesses.shape[:-1]
            pieces = shown.loadings, shown.uniquenesses, shown.factor_correlation[..., *pairs]
            return np.concatenate([piece.reshape(*batch, -1) for piece in pieces], axis=-1)

        factors = factor_names(len(self.errors.factor_correlation))
        pairs, tail = np.triu_indices(len(factors), 1), (1 - as_probability(prob)) / 2
        labels = [("loadings", name, factor) for name in self.names for factor in factors]
        labels += [("uniquenesses", name, "") for name in self.names]
        labels += [("factor_correlation", factors[a], factors[b]) for a, b in zip(*pairs)]
        estimate, error = flat(self.estimates), flat(self.errors)
        if self.replicates is None:
            lower, upper = estimate + ndtri(tail) * error, estimate - ndtri(tail) * error
        else:
            lower, upper = np.quantile(flat(self.replicates), [tail, 1 - tail], axis=0) + 0 * error
        index = pd.MultiIndex.from_tuples(labels, names=["parameter", "row", "column"])
        columns = {"estimate": estimate, "se": error, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, index)[error != 0]

    def _shown(self, parts: Estimates) -> Estimates:
        if not self.is_standardized:
            return parts
        return parts._replace(
            loadings=parts.standardized_loadings,
            uniquenesses=parts.standardized_uniquenesses,
            mean=np.zeros_like(parts.mean),
        )

    def __str__(self) -> str:
        scale = "standardised" if self.is_standardized else "in the data's units"
        parts = [f"Standard errors, {scale}, from {self.method}"]
        parts.append(display.table(self.loadings.assign(uniqueness=self.uniquenesses)))
        if self.errors.factor_correlation.any():
            parts.append(display.table(self.factor_correlation))
        return "\n".join([*parts, display.paragraphs(self.withheld)]).rstrip()


def from_information(
    moments: Moments,
    problem: Problem,
    point: Point,
    rotation: Rotation | None,
    matrix: Array,
    converged: bool,
) -> StandardErrors:
    data = problem.data
    limits.require(
        point.ravel().size, limits.DENSE_PARAMETERS, "parameters to invert", "Use bootstrap."
    )
    estimates = Estimates.of(point.rescaled(data.scale, data.center), matrix)
    method = f"the {'expected' if data.is_complete else 'observed'} information"
    if problem.priors is not None or not converged:
        reason = "a MAP has no standard errors; use sample" if converged else "not converged"
        nothing = Estimates(*(np.full_like(part, np.nan) for part in estimates))
        return StandardErrors(moments.names, estimates, nothing, method, (f"Withheld: {reason}.",))
    errors = standard_errors(problem, point, rotation, matrix)
    raw = Point(*errors[:3]).rescaled(data.scale)
    errors = errors._replace(**raw._asdict())
    if rotation is None or not rotation.oblique:
        errors.factor_correlation[:] = 0
    np.fill_diagonal(errors.factor_correlation, 0)
    return StandardErrors(
        moments.names, estimates, errors, method, withhold(moments, problem, point, errors)
    )


def withhold(
    moments: Moments, problem: Problem, point: Point, errors: Estimates
) -> tuple[str, ...]:
    """Set the invalid entries of `errors` to NaN, and give the reasons."""
    doubtful = np.zeros(len(moments.names), dtype=bool)
    if len(doubtful) <= limits.DENSE_VARIABLES:
        for move in find_directions(point, problem.data.n_obs, problem.pattern).moves:
            doubtful[move.variables] |= move.kind != "rotational"
    on_floor = problem.on_floor(point)
    loose = ~(errors.standardized_loadings <= USELESS) & ~(doubtful | on_floor)[:, None]
    doubtful |= ~(errors.standardized_uniquenesses <= USELESS)
    for part in (errors.loadings, errors.standardized_loadings):
        part[((doubtful | on_floor)[:, None] | loose) & problem.free] = np.nan
    for part in (errors.uniquenesses, errors.standardized_uniquenesses):
        part[doubtful | on_floor] = np.nan
    errors.factor_correlation[errors.factor_correlation > USELESS] = np.nan
    reasons = [
        (on_floor, "Withheld for {}: on the floor, where estimates are not normal."),
        (doubtful & ~on_floor, "Withheld for {}: unidentified or nearly so; see identify."),
        (
            loose.any(axis=1) & ~doubtful,
            "Withheld for loadings of {}: the orientation is unidentified.",
        ),
    ]
    found = [
        reason.format(display.listing(moments.names[j] for j in np.flatnonzero(which)))
        for which, reason in reasons
        if which.any()
    ]
    if np.isnan(errors.factor_correlation).any():
        found.append("Withheld for factor correlations that are unidentified or nearly so.")
    return tuple(found)
