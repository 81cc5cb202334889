"""A scikit-learn estimator. It needs the `sklearn` extra."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from fa_pymc.data.arrays import Array, as_frame, as_integer
from fa_pymc.data.missing_codes import declared_real, rows_for
from fa_pymc.gaussian.rows import terms_at
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.fitting.fit import fit
from fa_pymc.workflow.observations import declare_real


class FactorAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """`fa_pymc.fit` as a transformer. NaN and masked entries are missing values (FIML).

    Parameters
    ----------
    n_factors, rotation, priors, min_uniqueness, random_seed
        As in `fit`.
    scores : {"regression", "bartlett"}
        What `transform` returns.
    real : sequence of numbers
        Values that look like missing-value codes, but are not.

    Attributes
    ----------
    fit_ : Fit
    components_ : array (k, p)
        Loadings W on uncorrelated factors, so that Σ = WᵀW + diag(`noise_variance_`), as in
        scikit-learn. W is Λᵀ, except after an oblique rotation, where it is (ΛΦ^½)ᵀ.
    loadings_, factor_correlation_ : arrays (p, k) and (k, k)
        Λ and Φ: those of the factors that `transform` scores.
    noise_variance_, mean_ : array (p,)
    """

    def __init__(
        self,
        n_factors: int = 1,
        *,
        rotation: str | Rotation | None = "varimax",
        priors: Priors | None = None,
        min_uniqueness: float = 1e-6,
        scores: str = "regression",
        random_seed: int = 0,
        real: Sequence[float] = (),
    ) -> None:
        self.n_factors = n_factors
        self.rotation = rotation
        self.priors = priors
        self.min_uniqueness = min_uniqueness
        self.scores = scores
        self.random_seed = random_seed
        self.real = real

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to observations (n, p)."""
        rows = validate_data(
            self, _unmasked(X), ensure_all_finite="allow-nan", ensure_min_samples=2
        )
        self._real = [*self.real, *declared_real(X)]
        self.fit_ = fit(
            self._as_table(rows, X),
            FactorModel(as_integer(self.n_factors, "n_factors", 0), ordinal=False),
            rotation=self.rotation,
            priors=self.priors,
            min_uniqueness=self.min_uniqueness,
            random_seed=self.random_seed,
        )
        self.loadings_ = self.fit_.loadings.to_numpy()
        self.factor_correlation_ = self.fit_.factor_correlation.to_numpy()
        self.components_ = (self.loadings_ @ _square_root(self.factor_correlation_)).T
        self.noise_variance_ = self.fit_.uniquenesses.to_numpy()
        self.mean_ = self.fit_.mean.to_numpy()
        self._n_features_out = self.n_factors
        return self

    def transform(self, X: Any) -> Array:
        """Factor scores (n, k)."""
        rows = self._as_table(self._rows(X), X)
        return self.fit_.factor_scores(rows, self.scores).to_numpy(copy=True)

    def score_samples(self, X: Any) -> Array:
        """Each observation's log-likelihood (n,)."""
        rows, _ = rows_for(self._as_table(self._rows(X), X), self.fit_.names)
        return terms_at(rows, self.fit_.parameters.point).log_density

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood per observation."""
        return float(np.mean(self.score_samples(X)))

    def get_covariance(self) -> Array:
        """The model-implied covariance matrix Σ (p, p)."""
        check_is_fitted(self)
        return self.components_.T @ self.components_ + np.diag(self.noise_variance_)

    def _rows(self, X: Any) -> Array:
        check_is_fitted(self)
        return validate_data(
            self, _unmasked(X), reset=False, dtype=float, ensure_all_finite="allow-nan"
        )

    def _as_table(self, rows: Array, X: Any) -> pd.DataFrame:
        """The validated `rows` of X, under their names and with the values that are real."""
        frame = pd.DataFrame(rows, columns=getattr(self, "feature_names_in_", None), copy=False)
        real = [*self._real, *declared_real(X)]
        return declare_real(frame, real) if real else frame

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _unmasked(X: Any) -> Any:
    """X with NaN in its masked entries, whose hidden values scikit-learn would take for data."""
    return np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else as_frame(X)


def _square_root(correlation: Array) -> Array:
    """The symmetric root, which keeps each uncorrelated factor nearest to its correlated one."""
    spectrum, vectors = np.linalg.eigh(correlation)
    return (vectors * np.sqrt(spectrum.clip(0))) @ vectors.T
