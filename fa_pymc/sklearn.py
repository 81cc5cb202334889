"""A scikit-learn estimator. It needs the `sklearn` extra."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from fa_pymc.core.gaussian.rows import terms_at
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.data.arrays import Array
from fa_pymc.spec.priors import Priors
from fa_pymc.workflow.fitting.fit import fit


class FactorAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """`fa_pymc.fit` as a transformer. NaN is integrated out.

    Parameters
    ----------
    n_factors, rotation, priors, min_uniqueness, random_seed
        As in `fit`.
    scores : {"regression", "bartlett"}
        What `transform` returns.

    Attributes
    ----------
    fit_ : Fit
    components_ : array (k, p)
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
    ) -> None:
        self.n_factors = n_factors
        self.rotation = rotation
        self.priors = priors
        self.min_uniqueness = min_uniqueness
        self.scores = scores
        self.random_seed = random_seed

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to rows (n, p)."""
        rows = validate_data(self, X, ensure_all_finite="allow-nan", ensure_min_samples=2)
        frame = pd.DataFrame(rows, columns=getattr(self, "feature_names_in_", None), copy=False)
        options = {key: value for key, value in self.get_params().items() if key != "scores"}
        self.fit_ = fit(frame, **options)
        self.components_ = self.fit_.loadings.to_numpy().T
        self.noise_variance_ = self.fit_.uniquenesses.to_numpy()
        self.mean_ = self.fit_.mean.to_numpy()
        self._n_features_out = self.n_factors
        return self

    def transform(self, X: Any) -> Array:
        """Factor scores (n, k)."""
        rows = self._rows(X)
        return self.fit_.factor_scores(rows, self.scores).to_numpy(copy=True)

    def score_samples(self, X: Any) -> Array:
        """Each row's log-likelihood (n,)."""
        return terms_at(self._rows(X), self.fit_.parameters.point).log_density

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood per row."""
        return float(np.mean(self.score_samples(X)))

    def _rows(self, X: Any) -> Array:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=float, ensure_all_finite="allow-nan")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
