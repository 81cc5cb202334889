"""The result of `fit`. Whatever costs time is computed when it is first asked for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.core.gaussian.rows import factor_scores
from fa_pymc.core.problem import STATIONARY, Problem
from fa_pymc.core.rotation import orientation as rotations
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.core.rotation.freedom import degrees_of_freedom
from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.moments import Moments
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.fitting import printing
from fa_pymc.workflow.fitting.indices import (
    Indices,
    correlation_residuals,
    discrepancy,
    fit_indices,
)
from fa_pymc.workflow.fitting.standard_errors import StandardErrors, from_information
from fa_pymc.workflow.inputs import rows_for
from fa_pymc.workflow.parameters import Parameters, labelled_point, loadings_frame


@dataclass(frozen=True, eq=False, repr=False)
class Fit(display.Printable):
    """A fitted model, in the data's units: Σ = ΛΦΛᵀ + Ψ holds as written.

    Attributes
    ----------
    moments : Moments
        The data.
    rotation : Rotation or None
    engine : str
    log_likelihood : float
        With its constant and without any prior. `standardized` leaves it unchanged.
    stationarity : float
        The largest scaled score; see `classify`.
    n_starts : int
    """

    moments: Moments
    problem: Problem
    point: Point  # unrotated, on the problem's standardised scale
    rotation: Rotation | None
    engine: str
    log_likelihood: float
    stationarity: float
    n_starts: int
    found: Array  # one row per optimum: its log density, and the starts that led there
    is_standardized: bool = False

    @property
    def loadings(self) -> pd.DataFrame:
        """Λ (p, k); for an oblique rotation, the pattern coefficients."""
        return loadings_frame(self._shown.loadings @ self.matrix, self.names)

    @property
    def uniquenesses(self) -> pd.Series:
        """ψ (p,)."""
        return self._series(self._shown.uniquenesses, "uniqueness")

    @property
    def communalities(self) -> pd.Series:
        """diag ΛΦΛᵀ (p,): the variance that the factors account for."""
        return self._series(np.sum(self._shown.loadings**2, axis=1), "communality")

    @property
    def mean(self) -> pd.Series:
        """μ (p,); zero for a covariance matrix given without means."""
        return self._series(self._shown.mean, "mean")

    @property
    def factor_correlation(self) -> pd.DataFrame:
        """Φ (k, k); the identity unless the rotation is oblique."""
        k = self.n_factors
        matrix = rotations.factor_correlation(self.matrix) if self.is_oblique else np.eye(k)
        np.fill_diagonal(matrix, 1)
        return pd.DataFrame(matrix, factor_names(k), factor_names(k))

    @property
    def covariance(self) -> pd.DataFrame:
        """Σ (p, p)."""
        return pd.DataFrame(Parameters(*self._shown).covariance, list(self.names), list(self.names))

    @property
    def parameters(self) -> Parameters:
        """The same Σ with Φ = I: these loadings, times Φ's Cholesky factor if they are oblique."""
        return labelled_point(self._in_units(self.oriented), self.names, self.moments.has_mean)

    @property
    def converged(self) -> bool:
        """Whether the score equations hold."""
        return bool(self.stationarity < STATIONARY)

    @property
    def heywood(self) -> list[Any]:
        """The variables whose uniquenesses lie on the floor."""
        return [self.names[j] for j in np.flatnonzero(self.problem.on_floor(self.point))]

    @property
    def optima(self) -> pd.DataFrame:
        """The distinct optima met, best first, and how many starts led to each."""
        height = "log_likelihood" if self.priors is None else "log_posterior"
        return pd.DataFrame({height: self.found[:, 0], "n_starts": self.found[:, 1].astype(int)})

    @property
    def discrepancy(self) -> float:
        """D, the distance from the saturated bound. NaN if there is none: `notes` says why."""
        return discrepancy(self.moments, self.log_likelihood)

    @cached_property
    def indices(self) -> Indices:
        """Tests and indices of fit."""
        is_mode = self.priors is not None
        return fit_indices(self.moments, self.point, self.log_likelihood, self.df, is_mode)

    @property
    def residuals(self) -> pd.DataFrame:
        """Observed minus fitted covariances (p, p), over the observed standard deviations."""
        names = list(self.names)
        return pd.DataFrame(correlation_residuals(self.moments, self.point), names, names)

    @property
    def variance_explained(self) -> pd.DataFrame:
        """Each factor's share of the standardised variance, diag(ΦΛᵀΛ), as R's psych gives it."""
        loadings = self.point.unit_variance().loadings @ self.matrix
        amount = rotations.explained(loadings, self.factor_correlation.to_numpy())
        share = amount / len(self.names)
        columns = {"variance": amount, "proportion": share, "cumulative": share.cumsum()}
        return pd.DataFrame(columns, factor_names(self.n_factors))

    @property
    def notes(self) -> list[str]:
        """What a reader must know about this fit, gravest first."""
        return printing.notes(self)

    def standardized(self) -> "Fit":
        """The same fit on the correlation scale of its own Σ."""
        return replace(self, is_standardized=True)

    def standard_errors(self) -> StandardErrors:
        """From the information matrix under the rotation's constraints; see `StandardErrors`."""
        errors = from_information(
            self.moments, self.problem, self.point, self.rotation, self.matrix, self.converged
        )
        return errors.standardized() if self.is_standardized else errors

    def factor_scores(self, rows: Any, method: str = "regression") -> pd.DataFrame:
        """Scores (n, k) for rows in the data's units, by "regression" or "bartlett".

        Columns are matched by name, the index is kept, and missing cells are integrated out.
        Bartlett scores are NaN for a row whose observed cells do not span the factors.
        """
        if method not in ("regression", "bartlett"):
            raise ValueError(f"method must be 'regression' or 'bartlett'; got {method!r}.")
        if not self.moments.has_mean:
            raise ValueError("Factor scores need the means: pass mean= to Moments.from_covariance.")
        values, index = rows_for(rows, self.names)
        data = self.problem.data
        scores = factor_scores(
            (values - data.center) / data.scale, self.point, method == "bartlett"
        )
        return pd.DataFrame(
            scores @ np.linalg.inv(self.matrix).T, index, factor_names(self.n_factors)
        )

    def summary(self) -> str:
        """Standardised loadings, variance explained and tests of fit, as text."""
        return printing.summary(self)

    @property
    def names(self) -> Names:
        return self.moments.names

    @property
    def n_obs(self) -> int:
        return self.moments.n_obs

    @property
    def n_factors(self) -> int:
        return self.problem.n_factors

    @property
    def priors(self) -> Priors | None:
        return self.problem.priors

    @property
    def is_oblique(self) -> bool:
        return self.rotation is not None and bool(self.rotation.oblique)

    @cached_property
    def df(self) -> int:
        """The variances and covariances observed, less the parameters other than rotations."""
        return degrees_of_freedom(self.problem.free) - self.problem.data.n_unpaired

    @cached_property
    def matrix(self) -> Array:
        """M (k, k), which takes the unrotated loadings to the rotated ones."""
        unit = self.point.unit_variance()
        if self.problem.pattern is not None:
            return np.diag(rotations.signs(unit.loadings))
        return rotations.find_rotation(unit.loadings, unit.uniquenesses, self.rotation)

    @property
    def oriented(self) -> Point:
        """`point` in the orientation of `parameters`."""
        root = np.linalg.cholesky(self.factor_correlation.to_numpy())
        return self.point._replace(loadings=self.point.loadings @ self.matrix @ root)

    @cached_property
    def _shown(self) -> Point:
        return self._in_units(self.point)

    def _in_units(self, point: Point) -> Point:
        data = self.problem.data
        return (
            point.unit_variance()
            if self.is_standardized
            else point.rescaled(data.scale, data.center)
        )

    def _series(self, values: Array, name: str) -> pd.Series:
        return pd.Series(values, list(self.names), name=name, copy=True)

    def __str__(self) -> str:
        return printing.brief(self)
