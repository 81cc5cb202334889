"""The data on the scale where all the work is done: mean 0 and variance 1 in each column."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fa_pymc.data.arrays import Array, batches
from fa_pymc.data.blocks import Block, find_patterns

SINGULAR = 1e-10  # a share of variance below this counts as none


class Stack(NamedTuple):
    """A few stand-in rows with the same likelihood as the data.

    Row i has the residual `values[i] - mean_weights[i] * mean` in the columns
    `observed[missingness[i]]`. A block becomes its mean (with mean weight √count) and a square
    root of its scatter (0); any other row stands for itself (1). The log-determinant of each
    set of observed columns is weighted by `counts`.
    """

    values: Array  # (m, p), 0 where missing
    mean_weights: Array  # (m,)
    missingness: Array  # (m,)
    observed: Array  # (g, p), 0.0 or 1.0
    counts: Array  # (g,)

    def residuals(self, mean: Array) -> Array:
        """Each stand-in row's residual (m, p) about μ. Missing cells hold nothing of use."""
        return self.values - self.mean_weights[:, None] * mean

    def rows_by_pattern(self) -> list[Array]:
        """For each of the g patterns, the positions of the stand-in rows that have it."""
        ends = np.cumsum(np.bincount(self.missingness))
        return np.split(np.argsort(self.missingness, kind="stable"), ends[:-1])


@dataclass(frozen=True, eq=False)
class Standardized:
    """Blocks and rows after subtracting `center` and dividing by `scale`.

    Each column is standardised by its own `counts` observed values.
    """

    n_obs: int
    counts: Array
    center: Array
    variance: Array
    scale: Array
    blocks: tuple[Block, ...]
    rows: Array

    @property
    def n_variables(self) -> int:
        return len(self.scale)

    @cached_property
    def is_complete(self) -> bool:
        return bool((self.counts == self.n_obs).all())

    @property
    def log_jacobian(self) -> float:
        """What a log-likelihood on this scale gains on returning to the data's units."""
        return -float(self.counts @ np.log(self.scale))

    @cached_property
    def stack(self) -> Stack:
        p = self.n_variables
        values, mean_weights, missingness = [], [], []
        for g, block in enumerate(self.blocks):
            spectrum, vectors = np.linalg.eigh(block.covariance)
            root = np.vstack([block.mean, (vectors * np.sqrt(spectrum.clip(0))).T])
            values.append(np.zeros((len(root), p)))
            values[-1][:, block.observed] = np.sqrt(block.count) * root
            mean_weights.append(np.sqrt(block.count) * (np.arange(len(root)) == 0))
            missingness.append(np.full(len(root), g))
        patterns, index, counts = find_patterns(~np.isnan(self.rows))
        return Stack(
            np.vstack([*values, np.nan_to_num(self.rows)]),
            np.concatenate([*mean_weights, np.ones(len(self.rows))]),
            np.concatenate([*missingness, index + len(self.blocks)]),
            np.vstack([*(block.observed for block in self.blocks), patterns]).astype(float),
            np.array([*(block.count for block in self.blocks), *counts], dtype=float),
        )

    def unpaired(self, columns: Array | slice = slice(None)) -> Array:
        """True (·, p) for the pairs that no row observes together: nothing is known of them."""
        return self.stack.observed[:, columns].T @ self.stack.observed == 0

    @cached_property
    def n_unpaired(self) -> int:
        p = self.n_variables
        if self.is_complete or self.stack.observed.all(axis=1).any():
            return 0
        return sum(int(self.unpaired(some).sum()) for some in batches(p, p)) // 2

    def multiply(self, vectors: Array) -> Array:
        """R @ vectors (p, m), without forming R if the data are wide.

        R is the correlation matrix. With missing cells it is that of the mean-filled rows,
        which is biased and serves only to start solvers.
        """
        if self.is_complete and self.blocks:
            return (vectors.T @ self.blocks[0].covariance).T
        rows = self.rows if self.is_complete else self.stack.values
        weight = 1 / np.sqrt(self.counts)[:, None]
        return weight * (((weight * vectors).T @ rows.T) @ rows).T

    def dense(self) -> Array:
        """R of `multiply`, as a (p, p) matrix."""
        if self.is_complete and self.blocks:
            return self.blocks[0].covariance
        rows = self.stack.values / np.sqrt(self.counts)
        return rows.T @ rows

    @cached_property
    def pivots(self) -> Array:
        """Each column's variance in R given the columns before it (p,); zeros if R is singular."""
        if len(self.rows) > self.n_variables or self.blocks:
            try:
                return np.linalg.cholesky(self.dense()).diagonal() ** 2
            except np.linalg.LinAlgError:
                pass
        return np.zeros(self.n_variables)


def standardize(blocks: tuple[Block, ...], rows: Array) -> Standardized:
    n_obs = len(rows) + sum(block.count for block in blocks)
    if n_obs == 0:
        raise ValueError("data has no rows with values; give at least two.")
    missing = np.isnan(rows)
    gaps = bool(missing.any())
    counts = np.full(rows.shape[1], len(rows)) - (missing.sum(axis=0) if gaps else 0)
    # Sums are taken about one of the column's own values: exact for constants, and stable.
    shift = np.nan_to_num(
        np.fmax.reduce(rows, initial=np.nan) if gaps or not len(rows) else rows[0]
    )
    for block in blocks:
        counts[block.observed] += block.count
        shift[block.observed] = block.mean
    divisor = np.maximum(counts, 1)

    centred = rows - shift
    if gaps:
        centred[missing] = 0
    offset = np.ones(len(rows)) @ centred
    for block in blocks:
        offset[block.observed] += block.count * (block.mean - shift[block.observed])
    offset /= divisor
    centred -= offset
    if gaps:
        centred[missing] = 0
    means = [block.mean - shift[block.observed] - offset[block.observed] for block in blocks]
    variance = np.einsum("ij,ij->j", centred, centred)
    for block, mean in zip(blocks, means):
        variance[block.observed] += block.count * (block.covariance.diagonal() + mean**2)
    variance = (variance / divisor).clip(0)

    scale = np.where((variance > 0) & np.isfinite(variance), np.sqrt(variance), 1.0)
    centred *= 1 / scale
    if gaps:
        centred[missing] = np.nan
    scaled = []
    for block, mean in zip(blocks, means):
        inverse = 1 / scale[block.observed]
        covariance = block.covariance * inverse
        covariance *= inverse[:, None]
        scaled.append(Block(block.observed, block.count, mean * inverse, covariance))
    return Standardized(n_obs, counts, shift + offset, variance, scale, tuple(scaled), centred)
