"""Horn's parallel analysis."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.autocorrelation import dependent_rows
from fa_pymc.data.fittable import check_fittable
from fa_pymc.data.moments import Moments
from fa_pymc.families.choose import family_of
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.inputs import Seed, as_probability, as_rng
from fa_pymc.workflow.observations import observe


@dataclass(frozen=True, eq=False, repr=False)
class ParallelAnalysis(display.Printable):
    """The correlation matrix's leading eigenvalues, beside those that noise would give.

    Attributes
    ----------
    eigenvalues, thresholds : array
    ordinal : list
        The columns that were treated as ordinal.
    doubt : str
        Why the result is no guide, if the rows are autocorrelated or some variables are never
        observed together; otherwise empty.
    n_factors : int
        How many in a row exceed their thresholds.
    """

    eigenvalues: Array
    thresholds: Array
    ordinal: list[Any] = field(default_factory=list)
    doubt: str = ""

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
        if self.doubt:
            lines = [self.doubt, f"Parallel analysis finds {found}, but is no guide here."]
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
    cluster: Any = None,
) -> ParallelAnalysis:
    """Horn's parallel analysis: eigenvalues against the `prob` quantile for independent columns.

    It counts principal components, as psych's `fa.parallel(fa="pc")` does.
    With missing cells, each correlation and its noise come from the rows that have both columns.
    In a table with more columns than rows they are filled with the columns' means.

    With `ordinal` columns (see `FactorModel`) the correlations are polychoric, and the noise is the
    data themselves with each column shuffled, which keeps every item's own distribution. With
    sampling `weights`, as in `fit`, the noise is that of as many rows as they are worth. With
    `cluster`, it is that of unrelated columns which have the data's intraclass correlations.
    """
    model = FactorModel(0, ordinal=ordinal)
    seen, rng = observe(data, model, weights, cluster).moments, as_rng(random_seed)
    size, prob = as_integer(n_replicates, "n_replicates", 1), as_probability(prob)
    moments, family = seen.pooled, family_of(seen, model)
    check_fittable(moments)
    doubt = str(dependent_rows(seen) or "")
    if (spectra := family.spectra(seen, size, rng)) is not None:
        observed, simulated = spectra
        thresholds = _widened(np.quantile(simulated, prob, axis=0), moments)
        return ParallelAnalysis(observed, thresholds, list(family.categories), doubt)
    data = moments.standardized
    if data.is_complete or data.n_variables >= moments.effective_rows:
        observed, simulated = _spectra(moments, size, rng)
    else:
        observed, simulated = _pairwise_spectra(moments, size, rng)
    if data.n_unpaired and not doubt:
        doubt = (
            f"No row has both of {display.count(data.n_unpaired, 'pair')} of variables. Their "
            "correlations are unknown, and count as zero, which adds components. Use compare."
        )
    return ParallelAnalysis(observed, np.quantile(simulated, prob, axis=0), doubt=doubt)


def _widened(eigenvalues: Array, moments: Moments) -> Array:
    """Those of shuffled columns, with every correlation as much larger as clusters make it."""
    if moments.clustering is None:
        return eigenvalues
    return np.maximum(1 + (eigenvalues - 1) * np.sqrt(moments.clustering.design_effect), 0)


def _spectra(moments: Moments, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The eigenvalues of the data and (size, ·) of noise, with no p × p matrix for wide data."""
    n, p = round(moments.effective_rows), len(moments.names)

    def spectrum(root: Array) -> Array:
        smaller_product = root @ root.T if len(root) < p else root.T @ root
        return np.linalg.eigvalsh(smaller_product)[::-1][: min(n - 1, p)]

    values = moments.standardized.stack.values
    noise = [spectrum(_noise_root(n, p, rng)) for _ in range(size)]
    return spectrum(values / np.linalg.norm(values, axis=0)), np.array(noise)


def _pairwise_spectra(moments: Moments, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The same where pairs have different numbers of rows, m: noise falls as 1/√m."""
    stack, p = moments.standardized.stack, len(moments.names)
    n = round(moments.effective_rows)
    paired = (stack.observed.T * stack.counts) @ stack.observed
    per_row = np.divide(1, paired, out=np.zeros((p, p)), where=paired > 0)
    widening = np.sqrt(moments.n_obs * per_row)
    np.fill_diagonal(widening, 1)
    roots = (_noise_root(n, p, rng) for _ in range(size))
    noise = [np.linalg.eigvalsh(root.T @ root * widening)[::-1] for root in roots]
    return np.linalg.eigvalsh(stack.values.T @ stack.values * per_row)[::-1], np.array(noise)


def _noise_root(n: int, p: int, rng: np.random.Generator) -> Array:
    """A, where AᵀA is the correlation matrix of n rows of noise.

    It is Bartlett's factor of a Wishart matrix, so the cost does not grow with n.
    """
    rank = min(n - 1, p)
    root = np.triu(rng.standard_normal((rank, p)), 1)
    np.fill_diagonal(root, np.sqrt(rng.chisquare(n - 1 - np.arange(rank))))
    return root / np.linalg.norm(root, axis=0)
