"""Horn's parallel analysis."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.screening.autocorrelation import dependent_rows
from fa_pymc.data.screening.fittable import check_fittable
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.inputs import Seed, as_probability, as_rng
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.ordinal.selection import polychoric_spectra


@dataclass(frozen=True, eq=False, repr=False)
class ParallelAnalysis(display.Printable):
    """The correlation matrix's leading eigenvalues, beside those that noise would give.

    Attributes
    ----------
    eigenvalues, thresholds : array
    ordinal : list
        The columns that were treated as ordinal.
    dependence : str
        Why the result cannot be trusted, if the rows are autocorrelated; otherwise empty.
    n_factors : int
        How many in a row exceed their thresholds.
    """

    eigenvalues: Array
    thresholds: Array
    ordinal: list[Any] = field(default_factory=list)
    dependence: str = ""

    @property
    def n_factors(self) -> int:
        return int(np.cumprod(self.eigenvalues > self.thresholds).sum())

    def presentation(self) -> list[display.Part]:
        frame = pd.DataFrame({"eigenvalue": self.eigenvalues, "noise": self.thresholds})
        shown = (
            frame.rename(index=lambda i: i + 1).rename_axis("component").head(self.n_factors + 3)
        )
        found = display.count(self.n_factors, "principal component")
        lines = [
            f"Parallel analysis finds {found} above noise, as a guide to the number of factors."
        ]
        if self.dependence:
            lines = [self.dependence, f"Parallel analysis finds {found}, but is no guide here."]
        if self.ordinal:
            lines.append(f"The correlations are polychoric for {display.listing(self.ordinal)}.")
        return [*lines, display.Table.unitless("Eigenvalues of the correlation matrix", shown)]


def parallel_analysis(
    data: Any,
    *,
    n_replicates: int = 200,
    prob: float = 0.95,
    random_seed: Seed = 0,
    ordinal: Any = "auto",
    weights: Any = None,
) -> ParallelAnalysis:
    """Horn's parallel analysis: eigenvalues against the `prob` quantile for independent columns.

    It counts principal components, as psych's `fa.parallel(fa="pc")` does.
    Missing cells are filled with their columns' means, which errs toward fewer factors.

    With `ordinal` columns (see `FactorModel`) the correlations are polychoric, and the noise is the
    data themselves with each column shuffled, which keeps every item's own distribution. With
    sampling `weights`, as in `fit`, the noise is that of as many rows as they are worth.
    """
    seen, rng = observe(data, FactorModel(0, ordinal=ordinal), weights).moments, as_rng(random_seed)
    size, prob = as_integer(n_replicates, "n_replicates", 1), as_probability(prob)
    moments, items = seen.pooled, seen.items
    check_fittable(moments)
    dependence = str(dependent_rows(seen) or "")
    if items is not None:
        observed, simulated = polychoric_spectra(items, size, rng)
        return ParallelAnalysis(
            observed, np.quantile(simulated, prob, axis=0), items.coding.ordinal, dependence
        )
    n, p = round(moments.effective_rows), len(moments.names)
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

    thresholds = np.quantile([noise() for _ in range(size)], prob, axis=0)
    return ParallelAnalysis(
        spectrum(moments.standardized.stack.values), thresholds, dependence=dependence
    )
