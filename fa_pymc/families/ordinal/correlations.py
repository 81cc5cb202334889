"""The correlations of the latent responses, each from its own pair of columns.

Thresholds, means and variances come first, from each column's observed cells. Each correlation
then maximises its pair's likelihood over the rows that observe both (Olsson, 1979).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.items import Items
from fa_pymc.families.ordinal.margins import Margins
from fa_pymc.families.ordinal.polychoric import Polychoric
from fa_pymc.families.ordinal.polyserial import Pearson, Polyserial

type Pairs = Polychoric | Polyserial | Pearson

LARGEST = 0.999  # a table with empty corners can be likeliest at ±1, where nothing is defined
FEWEST_ROWS = 5  # a pair that is seen together less often has no usable estimate or weight
PRECISION = 1e-9  # the last step in a correlation
MAX_STEPS = 60  # enough for bisection alone
CELLS_AT_ONCE = 2**21  # rows times pairs


@dataclass(frozen=True, eq=False)
class Correlations:
    """`estimates` has the correlations of each batch of `pairs`. `rows` are standardised."""

    margins: Margins
    rows: Array
    pairs: list[Pairs]
    estimates: list[Array]

    @classmethod
    def of(cls, items: Items) -> "Correlations":
        margins = Margins.of(items)
        rows = margins.standardize(items.values)
        pairs, rough = _pairs_by_kind(margins, rows), _rough_correlations(rows)
        estimates = [_maximize(some, rough[some.first, some.second]) for some in pairs]
        return cls(margins, rows, pairs, estimates)

    @cached_property
    def matrix(self) -> Array:
        """(p, p), with NaN for pairs that are too rarely observed together."""
        matrix = np.where(np.eye(self.rows.shape[1]), 1.0, np.nan)
        for some, rho in zip(self.pairs, self.estimates):
            matrix[some.first, some.second] = matrix[some.second, some.first] = rho
        return matrix

    @property
    def corrected(self) -> Array:
        """The pairs (·, 2) whose table had an empty cell filled."""
        found = [
            np.column_stack([some.first, some.second])[some.corrections.any(axis=(1, 2))]
            for some in self.pairs
            if isinstance(some, Polychoric)
        ]
        return np.vstack([np.empty((0, 2), dtype=int), *found])


def _pairs_by_kind(margins: Margins, rows: Array) -> list[Pairs]:
    observed = (~np.isnan(rows)).astype(float)
    is_paired = (observed.T @ observed >= FEWEST_ROWS) & ~np.eye(rows.shape[1], dtype=bool)
    ordinal, continuous = margins.is_ordinal, ~margins.is_ordinal
    kinds: list[tuple[type[Pairs], Array]] = [
        (Polychoric, np.triu(np.outer(ordinal, ordinal))),
        (Polyserial, np.outer(continuous, ordinal)),
        (Pearson, np.triu(np.outer(continuous, continuous))),
    ]
    found = []
    for kind, is_of_kind in kinds:
        first, second = np.nonzero(is_of_kind & is_paired)
        for some in batches(len(first), len(rows), CELLS_AT_ONCE) if len(first) else []:
            found.append(kind(margins, rows, first[some], second[some]))
    return found


def _rough_correlations(rows: Array) -> Array:
    """Of the category numbers, with missing cells at their means: a start."""
    centred = np.nan_to_num(rows - np.nanmean(rows, axis=0))
    centred /= np.linalg.norm(centred, axis=0)
    return (centred.T @ centred).clip(-0.9, 0.9)


def _maximize(pairs: Pairs, start: Array) -> Array:
    """Where each score vanishes: by the secant method, with bisection if it leaves its bracket."""
    low, high = np.full_like(start, -LARGEST), np.full_like(start, LARGEST)
    rho, (score, curvature) = start, pairs.score(start)
    is_moving = np.ones(len(rho), dtype=bool)
    for _ in range(MAX_STEPS):
        progress.tick()
        low, high = np.where(score > 0, rho, low), np.where(score < 0, rho, high)
        proposal = rho + score / np.maximum(curvature, np.finfo(float).eps)
        proposal = np.where((low <= proposal) & (proposal <= high), proposal, (low + high) / 2)
        is_moving &= np.abs(proposal - rho) > PRECISION
        if not is_moving.any():
            break
        step = np.where(is_moving, proposal - rho, 0.0)
        before, rho = score, rho + step
        score, outer_product = pairs.score(rho)
        secant = (before - score) / np.where(is_moving, step, 1.0)
        curvature = np.where(secant > 0, secant, outer_product)
    return rho
