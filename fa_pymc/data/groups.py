"""Moments in groups, on one shared scale."""

from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.data.items import Items
from fa_pymc.data.moments import Moments
from fa_pymc.data.row_sources import Chunk
from fa_pymc.data.standardized import Block, Stack, Standardized, regroup
from fa_pymc.display import count, listing, visible


@dataclass(frozen=True, eq=False)
class GroupedMoments:
    """Each group's moments by label; one group without a label is `{None: moments}`.

    `n_ungrouped` counts the rows that were left out for having no label, and
    `n_without_covariates` those for a missing covariate. With ordinal columns, `items` has the
    rows, and the moments serve only to screen them.
    """

    groups: dict[Any, Moments]
    n_ungrouped: int = 0
    items: Items | None = None
    n_without_covariates: int = 0

    @classmethod
    def single(cls, moments: Moments) -> "GroupedMoments":
        return cls({None: moments})

    @property
    def labels(self) -> Names:
        return tuple(self.groups)

    @property
    def is_grouped(self) -> bool:
        return self.labels != (None,)

    @property
    def is_asked(self) -> Array:
        """True (groups, p) where a group has any value of a variable."""
        none, parts = np.zeros(len(self.pooled.names)), self.groups.values()
        return np.array([part.standardized.counts if part.n_obs else none for part in parts]) > 0

    @property
    def has_rows_that_can_change(self) -> bool:
        """Whether some rows are read again and not kept, as those of a file or of Dask are."""
        return any(part.source and part.source.can_change for part in self.groups.values())

    def without_rows(self) -> "GroupedMoments":
        """The moments alone, with no way back to their rows."""
        groups = {
            label: replace(part, source=None, excerpt=None) for label, part in self.groups.items()
        }
        return replace(self, groups=groups, items=None)

    def moments_of(self, columns: tuple[int, ...]) -> tuple[Array, Array]:
        """Each group's means (groups, q) and covariances (groups, q, q) of complete columns."""
        means, covariances = [], []
        for part in self.groups.values():
            own = part.standardized
            scaled = own.stack.values[:, columns] * own.scale[list(columns)]
            means.append(own.center[list(columns)])
            covariances.append(scaled.T @ scaled / own.n_obs)
        return np.array(means), np.array(covariances)

    @property
    def log_jacobians(self) -> Array:
        """What each group's log-likelihood on the shared scale gains in the data's units."""
        counts = np.array([part.standardized.counts for part in self.groups.values()])
        return -counts @ np.log(self.pooled.standardized.scale)

    @property
    def why_unsaturated(self) -> str:
        """Why some group has no saturated Gaussian model; empty if all have one."""
        for label, moments in self.groups.items():
            if isinstance(moments.saturated, str):
                where = f"in group {visible(label)}, " if self.is_grouped else ""
                return where + moments.saturated
        return ""

    @cached_property
    def pooled(self) -> Moments:
        """All the rows together. Their means and spreads are the shared scale."""
        parts = list(self.groups.values())
        if len(parts) == 1:
            return parts[0]
        merged = reduce(Moments.merge, (replace(part, has_mean=True) for part in parts))
        return replace(merged, has_mean=all(part.has_mean for part in parts))

    @cached_property
    def stacks(self) -> tuple[Stack, ...]:
        """Each group's stand-in rows, on the shared scale."""
        shared = self.pooled.standardized
        return tuple(
            on_scale_of(shared, part.standardized, part.standardized.stack)
            for part in self.groups.values()
        )

    def describe_unasked(self) -> list[str]:
        """A sentence for each group that has no value of some variables."""
        names = np.array(self.pooled.names, dtype=object)
        return [
            f"Group {visible(label)} has no value of {listing(names[~asked])}. What it lacks adds "
            "nothing to the fit or to the degrees of freedom, and the estimates shown for it are "
            "those of the first group that has values."
            for label, asked in zip(self.labels, self.is_asked)
            if not asked.all()
        ]

    def describe(self) -> str:
        return self.pooled.describe() + self.describe_groups()

    def describe_groups(self) -> str:
        """What follows a description of the pooled rows: their groups, and those left out."""
        text = ""
        if self.is_grouped:
            sizes = (f"{label} ({part.n_obs:,})" for label, part in self.groups.items())
            text += f", in {count(len(self.groups), 'group')}: {listing(sizes)}"
        if self.n_ungrouped:
            text += f"; {count(self.n_ungrouped, 'observation')} with no group left out"
        if self.n_without_covariates:
            left_out = count(self.n_without_covariates, "observation")
            text += f"; {left_out} with a missing covariate left out"
        return text


def on_scale_of(shared: Standardized, own: Standardized, stack: Stack) -> Stack:
    """Stand-in rows that are standardised as `own` is, standardised as `shared` is instead."""
    if own is shared:
        return stack
    shift = np.outer(stack.mean_weights, own.center - shared.center)
    values = (stack.values * own.scale + shift) / shared.scale
    return stack._replace(values=values * stack.observed[stack.missingness])


def asked_variables(moments: Moments) -> Moments:
    """The moments without the columns that have no value."""
    columns, weighting = np.flatnonzero(moments.standardized.counts), moments.weighting
    if len(columns) == len(moments.names):
        return moments
    if weighting is not None:
        n_dropped = moments.n_obs * (len(moments.names) - len(columns))
        weighting = weighting._replace(n_missing=weighting.n_missing - n_dropped)
    return replace(select_variables(replace(moments, weighting=None), columns), weighting=weighting)


def select_variables(moments: Moments, columns: Array) -> Moments:
    """The moments of these columns alone, in this order."""
    if np.array_equal(columns, np.arange(len(moments.names))):
        return moments
    if moments.weighting is not None and moments.n_missing and len(columns) < len(moments.names):
        raise ValueError("Weighted moments with missing values cannot be subset. Fit the raw data.")
    blocks, rows = [], moments.rows[:, columns]
    for block in moments.blocks:
        observed = block.observed[columns]
        kept = (np.cumsum(block.observed) - 1)[columns][observed]
        if observed.any():
            covariance = block.covariance[np.ix_(kept, kept)]
            blocks.append(Block(observed, block.count, block.mean[kept], covariance))
    regrouped, rows = regroup(blocks, rows[~np.isnan(rows).all(axis=1)])
    n_emptied = moments.n_obs - len(rows) - round(sum(block.count for block in regrouped))
    return replace(
        moments,
        names=tuple(moments.names[j] for j in columns),
        blocks=regrouped,
        rows=rows,
        n_empty_rows=moments.n_empty_rows + n_emptied,
        excerpt=moments.excerpt and moments.excerpt.select(columns),
        clustering=moments.clustering
        and moments.clustering._replace(intraclass=moments.clustering.intraclass[columns]),
        source=moments.source and moments.source.then(partial(_select, columns)),
    )


def _select(columns: Array, chunk: Chunk) -> Chunk:
    return chunk._replace(values=chunk.values[:, columns])
