"""Λ, ψ and μ of a model with uncorrelated factors: what every likelihood takes."""

from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array


class Point(NamedTuple):
    """Λ (p, k), ψ (p,) and μ (p,); or a gradient, a direction or a batch in the same layout."""

    loadings: Array
    uniquenesses: Array
    mean: Array

    def ravel(self) -> Array:
        return np.concatenate([part.ravel() for part in self])

    def unravel(self, vector: Array) -> "Point":
        """`vector` (..., pk + 2p) in this point's layout."""
        return Point.of_vector(vector, *self.loadings.shape)

    @classmethod
    def of_vector(cls, vector: Array, p: int, k: int) -> "Point":
        """The inverse of `ravel`, for the first pk + 2p entries of `vector` (..., ·)."""
        loadings = vector[..., : p * k].reshape(*vector.shape[:-1], p, k)
        return cls(
            loadings, vector[..., p * k : p * (k + 1)], vector[..., p * (k + 1) : p * (k + 2)]
        )

    def variances(self) -> Array:
        """diag Σ."""
        return np.vecdot(self.loadings, self.loadings) + self.uniquenesses

    def precisions(self) -> Array:
        """diag Σ⁻¹: one over each variable's variance given all the others."""
        whitened = self.loadings / np.sqrt(self.uniquenesses)[:, None]
        basis = np.linalg.qr(np.vstack([whitened, np.eye(whitened.shape[1])]))[0][: len(whitened)]
        return np.maximum((1 - np.vecdot(basis, basis)) / self.uniquenesses, 1 / self.variances())

    def simulate(self, n: int, rng: np.random.Generator) -> Array:
        """Rows (..., n, p)."""
        *batch, p, k = self.loadings.shape
        rows = rng.standard_normal((*batch, n, k)) @ self.loadings.mT + self.mean[..., None, :]
        rows += rng.standard_normal((*batch, n, p)) * np.sqrt(self.uniquenesses)[..., None, :]
        return rows

    def take(self, index: int | slice | tuple | Array) -> "Point":
        """Part of a batch, or some variables of a single point."""
        return Point(*(part[index] for part in self))

    def as_batch(self) -> "Point":
        return Point(*(part[None] for part in self))

    def unit_variance(self) -> "Point":
        """On the correlation scale of the model's own Σ, with mean zero."""
        return self.rescaled(self.variances() ** -0.5)._replace(mean=np.zeros_like(self.mean))

    def standardize(self, center: Array, scale: Array) -> "Point":
        """The same model for the variables `(x - center) / scale`."""
        return self._replace(mean=self.mean - center).rescaled(1 / scale)

    def rescaled(self, scale: Array, shift: Array | float = 0.0) -> "Point":
        """The same model for the variables `scale * x + shift`."""
        return Point(
            self.loadings * scale[..., None],
            self.uniquenesses * scale**2,
            self.mean * scale + shift,
        )


def factor_names(k: int) -> list[str]:
    return [f"F{i + 1}" for i in range(k)]
