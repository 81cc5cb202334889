"""Criteria for the number of factors: Horn's parallel analysis and Velicer's MAP."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, as_integer
from fa_pymc.data.autocorrelation import dependent_rows
from fa_pymc.data.fittable import check_fittable
from fa_pymc.data.moments import Moments
from fa_pymc.data.tolerances import SINGULAR
from fa_pymc.families.choose import family_of
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.inputs import Seed, as_probability, as_rng
from fa_pymc.workflow.observations import observe

MOST_PARTIALLED = 50  # components, for MAP: each costs p², and no scale has more factors
COMPONENTS, FACTORS = "parallel analysis of components", "parallel analysis of factors"
MAP = "Velicer's MAP"


@dataclass(frozen=True, eq=False, repr=False)
class ParallelAnalysis(display.Printable):
    """Three criteria for the number of factors, from the correlation matrix.

    Attributes
    ----------
    eigenvalues, thresholds : array
        Those of the principal components, and their `prob` quantiles for unrelated variables.
    factor_eigenvalues, factor_thresholds : array
        The same with squared multiple correlations on the diagonal. They are NaN unless the
        correlation matrix is positive definite.
    average_partials : array
        Velicer's mean squared partial correlation, after removing 0, 1, 2, … components.
    ordinal : list
        The columns that were treated as ordinal.
    doubt : str
        Why the result is no guide, if the observations are autocorrelated or some variables are
        never observed together; otherwise empty.
    n_factors : int
        How many principal components in a row exceed their thresholds.
    criteria : Series
        The number of factors by each criterion that can be computed.
    """

    eigenvalues: Array
    thresholds: Array
    factor_eigenvalues: Array
    factor_thresholds: Array
    average_partials: Array
    prob: float
    ordinal: list[Any] = field(default_factory=list)
    doubt: str = ""

    @property
    def n_factors(self) -> int:
        return int(np.cumprod(self.eigenvalues > self.thresholds).sum())

    @property
    def criteria(self) -> pd.Series:
        found = {COMPONENTS: self.n_factors}
        if np.isfinite(self.factor_eigenvalues + self.factor_thresholds).all():
            exceeds = self.factor_eigenvalues > np.maximum(self.factor_thresholds, 0)
            found[FACTORS] = int(np.cumprod(exceeds).sum())
        if len(self.average_partials) > 1:
            found[MAP] = int(self.average_partials.argmin())
        return pd.Series(found, name="factors").rename_axis("criterion")

    @property
    def conclusion(self) -> str:
        """What the criteria suggest, and whether they disagree."""
        found = self.criteria
        each = "; ".join(f"{name}, {k}" for name, k in found.items())
        if self.doubt:
            return f"{self.doubt} The criteria for the number of factors are no guide here."
        if found.nunique() > 1:
            return (
                f"The criteria for the number of factors disagree: {each}. Examine the solutions "
                f"with {found.min()} to {found.max()} factors, and keep one that makes sense."
            )
        factors = display.count(self.n_factors, "factor")
        if len(found) == 1:
            return f"Parallel analysis of components suggests {factors}."
        return f"The criteria agree on {factors}: {display.listing(found.index)}."

    def table(self) -> pd.DataFrame:
        """What each criterion rests on, for each number of factors."""
        columns = {
            "component eigenvalue": self.eigenvalues,
            "component threshold": self.thresholds,
            "factor eigenvalue": self.factor_eigenvalues,
            "factor threshold": self.factor_thresholds,
        }
        frame = pd.DataFrame(columns, index=pd.RangeIndex(1, len(self.eigenvalues) + 1))
        frame["MAP"] = pd.Series(self.average_partials)
        return frame.dropna(axis=1, how="all").rename_axis("factors")

    def tables(self) -> tuple[display.Table, display.Table]:
        """The criteria side by side, and the leading rows of `table`."""
        caption = (
            f"Eigenvalues, with the simulated {100 * self.prob:g}% quantile as their threshold. "
            "Those of factors have squared multiple correlations on the diagonal. MAP is the "
            "average squared partial correlation, whose minimum counts."
        )
        return (
            display.Table("The number of factors by each criterion", self.criteria.to_frame()),
            display.Table.unitless(caption, self.table().head(self.criteria.max() + 3)),
        )

    def presentation(self) -> list[display.Part]:
        lines = [self.conclusion]
        if FACTORS not in self.criteria:
            lines.append(
                "Parallel analysis of factors needs positive definite correlation matrices, which "
                "these data do not give."
            )
        if self.ordinal:
            lines.append(f"The correlations are polychoric for {display.listing(self.ordinal)}.")
        return [*lines, *self.tables()]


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
    """Horn's parallel analysis of components and of factors, and Velicer's MAP.

    Eigenvalues are compared with their `prob` quantile for independent variables, as in psych's
    `fa.parallel(SMC=TRUE)`. MAP, the minimum average partial correlation, is that of psych's `vss`.
    With missing values, each correlation comes from the observations that have both variables.
    With more variables than observations, missing values are filled with the means, and only
    components are counted.

    With `ordinal` columns (see `FactorModel`) the correlations are polychoric, and the simulated
    data are the data with each column shuffled, which keeps every item's own distribution. With
    sampling `weights`, as in `fit`, they have the effective sample size. With `cluster`, they are
    unrelated variables that have the data's intraclass correlations.
    """
    model = FactorModel(0, ordinal=ordinal)
    seen, rng = observe(data, model, weights, cluster).moments, as_rng(random_seed)
    size, prob = as_integer(n_replicates, "n_replicates", 1), as_probability(prob)
    moments, family = seen.pooled, family_of(seen, model)
    check_fittable(moments)
    doubt = str(dependent_rows(seen) or "")
    if (latent := family.shuffled_correlations(seen, size, rng)) is not None:
        observed, shuffled = latent
        simulated: Iterator[Array] = (_widened(one, moments) for one in shuffled)
    else:
        observed, simulated = _correlations(moments, size, rng)
        if (n_unpaired := moments.standardized.n_unpaired) and not doubt:
            doubt = (
                "Some variables are never observed together "
                f"({display.count(n_unpaired, 'pair')}). "
                "Their correlations are unknown, and count as zero, which adds components. "
                "Compare the models by their fit instead."
            )
    p = len(moments.names)
    components, factors = _eigenvalues(observed, p)
    replicates = np.array([_eigenvalues(one, p) for one in simulated])
    n = min(len(components), replicates.shape[-1])
    thresholds = np.quantile(replicates[..., :n], prob, axis=0)
    return ParallelAnalysis(
        eigenvalues=components[:n],
        thresholds=np.maximum(thresholds[0], 0),
        factor_eigenvalues=factors[:n],
        factor_thresholds=thresholds[1],
        average_partials=np.empty(0) if len(observed) < p else _average_partials(observed),
        prob=prob,
        ordinal=list(family.categories) if latent else [],
        doubt=doubt,
    )


def _eigenvalues(correlation: Array, p: int) -> tuple[Array, Array]:
    """Those of the components and of the factors, largest first."""
    components = np.linalg.eigvalsh(correlation)[::-1]
    if len(correlation) < p or components[-1] < SINGULAR:
        return components, np.full(len(components), np.nan)
    unexplained = 1 / np.linalg.inv(correlation).diagonal()
    return components, np.linalg.eigvalsh(correlation - np.diag(unexplained))[::-1]


def _average_partials(correlation: Array) -> Array:
    """The mean squared partial correlation, given 0, 1, 2, … components (Velicer 1976)."""
    values, vectors = np.linalg.eigh(correlation)
    pairs, residual, averages = np.triu_indices(len(values), 1), correlation, []
    for value, vector in zip(values[:0:-1][:MOST_PARTIALLED], vectors.T[::-1]):
        variances = residual.diagonal()
        if variances.min() < SINGULAR:
            break
        averages.append(np.mean((residual**2 / np.outer(variances, variances))[pairs]))
        residual = residual - value * np.outer(vector, vector)
    return np.array(averages)


def _widened(correlation: Array, moments: Moments) -> Array:
    """That of shuffled columns, with every correlation as much larger as clusters make it."""
    if moments.clustering is None:
        return correlation
    identity = np.eye(len(correlation))
    return identity + (correlation - identity) * np.sqrt(moments.clustering.design_effect)


def _correlations(
    moments: Moments, size: int, rng: np.random.Generator
) -> tuple[Array, Iterator[Array]]:
    """Pearson's correlations in the data, and in `size` samples of unrelated variables.

    Wide data get a smaller matrix with the same non-zero eigenvalues.
    """
    n, p, data = round(moments.effective_rows), len(moments.names), moments.standardized
    stack, roots = data.stack, (_simulated_root(n, p, rng) for _ in range(size))
    if data.is_complete or p >= moments.effective_rows:

        def smaller_product(root: Array) -> Array:
            return root @ root.T if len(root) < p else root.T @ root

        unit = stack.values / np.linalg.norm(stack.values, axis=0)
        return smaller_product(unit), map(smaller_product, roots)
    # A correlation from m observations has a sampling error that falls as 1/√m.
    paired = (stack.observed.T * stack.counts) @ stack.observed
    per_row = np.divide(1, paired, out=np.zeros((p, p)), where=paired > 0)
    widening = np.sqrt(moments.n_obs * per_row)
    np.fill_diagonal(widening, 1)
    return stack.values.T @ stack.values * per_row, (root.T @ root * widening for root in roots)


def _simulated_root(n: int, p: int, rng: np.random.Generator) -> Array:
    """A, where AᵀA is the correlation matrix of n observations of independent normal variables.

    It is Bartlett's factor of a Wishart matrix, so the cost does not grow with n.
    """
    rank = min(n - 1, p)
    root = np.triu(rng.standard_normal((rank, p)), 1)
    np.fill_diagonal(root, np.sqrt(rng.chisquare(n - 1 - np.arange(rank))))
    return root / np.linalg.norm(root, axis=0)
