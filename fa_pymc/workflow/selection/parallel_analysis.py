"""Horn's parallel analysis."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.moments import as_moments
from fa_pymc.data.screening.fittable import check_fittable
from fa_pymc.workflow.inputs import Seed, as_probability, as_rng


@dataclass(frozen=True, eq=False, repr=False)
class ParallelAnalysis(display.Printable):
    """The correlation matrix's leading eigenvalues, beside those that noise would give.

    Attributes
    ----------
    eigenvalues, thresholds : array
    n_factors : int
        How many in a row exceed their thresholds.
    """

    eigenvalues: Array
    thresholds: Array

    @property
    def n_factors(self) -> int:
        return int(np.cumprod(self.eigenvalues > self.thresholds).sum())

    def __str__(self) -> str:
        frame = pd.DataFrame({"eigenvalue": self.eigenvalues, "noise": self.thresholds})
        table = display.table(frame.rename(index=lambda i: i + 1).head(self.n_factors + 3))
        found = display.count(self.n_factors, "principal component")
        return f"Parallel analysis finds {found} above noise.\n{table}"


def parallel_analysis(
    data: Any, *, n_replicates: int = 200, prob: float = 0.95, random_seed: Seed = 0
) -> ParallelAnalysis:
    """Horn's parallel analysis: eigenvalues against the `prob` quantile for independent columns.

    It counts principal components, as psych's `fa.parallel(fa="pc")` does.
    Missing cells are filled with their columns' means, which errs toward fewer factors.
    """
    moments, rng = as_moments(data), as_rng(random_seed)
    check_fittable(moments)
    n, p = moments.n_obs, len(moments.names)
    rank = min(n - 1, p)

    def spectrum(root: Array) -> Array:
        root = root / np.linalg.norm(root, axis=0)
        smaller_product = root @ root.T if len(root) < p else root.T @ root
        return np.linalg.eigvalsh(smaller_product)[::-1][:rank]

    def noise() -> Array:
        # Bartlett's factor of a Wishart matrix, so the cost does not grow with n.
        root = np.triu(rng.standard_normal((rank, p)), 1)
        np.fill_diagonal(root, np.sqrt(rng.chisquare(n - 1 - np.arange(rank))))
        return spectrum(root)

    simulated = [noise() for _ in range(as_integer(n_replicates, "n_replicates", 1))]
    thresholds = np.quantile(simulated, as_probability(prob), axis=0)
    return ParallelAnalysis(spectrum(moments.standardized.stack.values), thresholds)
