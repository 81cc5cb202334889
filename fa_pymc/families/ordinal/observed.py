"""Each group's statistics as one vector, and what each entry is about.

A group has statistics only for the items that it was asked, and between the answers that it gave.
Where it skipped an answer, the one threshold that it shows is that above the answer before.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding, Items
from fa_pymc.data.moments import Moments
from fa_pymc.families.ordinal.statistics import Statistics

# Models that are compared share their data, whose statistics cost more than most fits do.
_KEPT: WeakKeyDictionary[Items, "Sample"] = WeakKeyDictionary()


class Layout(NamedTuple):
    """The covariances [first, second], the `variables`' means, and the `number`s of `cut` items."""

    first: Array
    second: Array
    variables: Array
    cut: Array
    number: Array

    def split(self, vector: Array) -> list[Array]:
        """Its covariances, means and thresholds."""
        return np.split(vector, [len(self.first), len(self.first) + len(self.variables)])


@dataclass(frozen=True, eq=False)
class Sample:
    """One group's `statistics`, which know only the variables and answers that it has.

    `is_used` (p, C) marks those in the whole `coding`; a continuous variable has its first entry.
    """

    coding: Coding
    is_used: Array
    statistics: Statistics

    @classmethod
    def of(cls, items: Items) -> "Sample":
        coding, values = items.coding, items.values.copy()
        answers = np.where(coding.is_ordinal, values, 0 * values)
        numbers = range(coding.n_categories.max())
        is_used = np.column_stack([(answers == number).any(axis=0) for number in numbers])
        for j in np.flatnonzero(coding.is_ordinal & is_used.any(axis=1)):
            values[:, j] = np.interp(values[:, j], numbers, is_used[j].cumsum() - 1)
        own = replace(
            items, coding=coding_of(coding, is_used), values=values[:, is_used.any(axis=1)]
        )
        return cls(coding, is_used, Statistics.of(own))

    @cached_property
    def layout(self) -> Layout:
        variables = np.flatnonzero(self.is_used.any(axis=1))
        first, second = np.triu_indices(len(variables))
        is_cut = self.is_used & (self.is_used.cumsum(axis=1) < self.is_used.sum(axis=1)[:, None])
        return Layout(variables[first], variables[second], variables, *np.nonzero(is_cut))

    @cached_property
    def observed(self) -> Array:
        """The statistics on the group's own standardised scale; 0 where there is none."""
        found, margins = self.statistics, self.statistics.margins
        covariances = np.nan_to_num(found.correlations[np.triu_indices(len(margins.counts))])
        return np.concatenate(
            [covariances, 0 * margins.center, margins.thresholds[margins.threshold_places]]
        )

    @cached_property
    def weights(self) -> Array:
        """W's diagonal. It is 0 for an ordinal item's variance and mean."""
        found = self.statistics
        covariances = found.weights[np.triu_indices(len(found.weights))]
        return np.concatenate([covariances, found.mean_weights, found.threshold_weights])

    def by_threshold(self, vector: Array) -> Array:
        """A vector's thresholds (p, C), as the whole coding numbers them; 0 for the unknown."""
        found = np.zeros(self.is_used.shape)
        found[self.layout.cut, self.layout.number] = self.layout.split(vector)[2]
        return found

    @cached_property
    def is_pair(self) -> Array:
        """True for the covariances of two variables, neither of which is a covariate."""
        is_modelled = ~self.statistics.margins.is_covariate
        first, second = np.triu_indices(len(is_modelled))
        is_pair = (first != second) & is_modelled[first] & is_modelled[second]
        return np.pad(is_pair, (0, len(self.weights) - len(first)))

    @cached_property
    def is_unit(self) -> Array:
        """True for the variances of the ordinal items."""
        first, second, *_ = self.layout
        is_unit = (first == second) & self.coding.is_ordinal[first]
        return np.pad(is_unit, (0, len(self.weights) - len(first)))

    @cached_property
    def is_origin(self) -> Array:
        """True for the means of the ordinal items."""
        first, _, variables, cut, _ = self.layout
        return np.pad(self.coding.is_ordinal[variables], (len(first), len(cut)))

    @cached_property
    def latent_moments(self) -> Moments:
        """The moments of the latent responses, among all the variables."""
        own, names = self.statistics.latent_moments, self.coding.names
        block = replace(own.blocks[0], observed=self.is_used.any(axis=1))
        return replace(own, names=names, blocks=(block,), rows=np.empty((0, len(names))))

    @property
    def unused(self) -> list[tuple[int, int]]:
        """The (item, answer) that no row has, among the items that were asked."""
        is_answer = np.arange(self.is_used.shape[1]) < self.coding.n_categories[:, None]
        is_unused = is_answer & ~self.is_used & self.is_used.any(axis=1, keepdims=True)
        return [(j, answer) for j, answer in np.argwhere(is_unused).tolist()]

    def among_all(self, own: Array, fill: float = np.nan) -> Array:
        """A vector or square matrix over the group's variables, with `fill` for the others."""
        whole = np.full([len(self.coding.names)] * own.ndim, fill, dtype=float)
        whole[np.ix_(*[self.layout.variables] * own.ndim)] = own
        return whole

    def places_in(self, other: "Sample") -> Array:
        """Where each statistic is in the same sample with its variables in another order."""
        place = {key: i for i, key in enumerate(other._keys)}
        return np.array([place[key] for key in self._keys])

    @property
    def _keys(self) -> list[object]:
        (first, second, variables, cut, number), names = self.layout, self.coding.names
        return [
            *(frozenset([names[i], names[j]]) for i, j in zip(first, second)),
            *((names[j], None) for j in variables),
            *((names[j], c) for j, c in zip(cut, number)),
        ]


@dataclass(frozen=True, eq=False)
class ExactSample(Sample):
    """A sample with its weights, but with the statistics that some model implies."""

    implied: Array

    @cached_property
    def observed(self) -> Array:
        return np.where(self.weights > 0, self.implied, self.is_unit)


def coding_of(coding: Coding, is_used: Array) -> Coding:
    """The coding of the variables and the answers that are used."""
    asked = np.flatnonzero(is_used.any(axis=1))
    categories = (
        tuple(answer for answer, used in zip(coding.categories[j], is_used[j]) if used)
        for j in asked
    )
    return Coding(tuple(coding.names[j] for j in asked), tuple(categories))


def samples_of(items: Items) -> tuple[Sample, ...]:
    """Each group's sample. They are kept for as long as the items are."""
    for own in items.by_group:
        if own not in _KEPT:
            _KEPT[own] = Sample.of(own)
    return tuple(_KEPT[own] for own in items.by_group)
