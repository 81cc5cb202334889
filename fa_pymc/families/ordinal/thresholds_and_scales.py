"""The ordinal family's rows of a parameter table: thresholds τ and scale factors s.

In a group, item j is answered in one of its first c + 1 categories with the probability
Φ(sⱼ(τ − μⱼ)), where τ is its threshold c. The scale factor is one over the standard deviation of
its latent response.
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.items import Coding
from fa_pymc.families.ordinal.normal_integrals import FAR
from fa_pymc.spec.syntax import SCALE, THRESHOLD
from fa_pymc.spec.table import Cells, ParameterTable


def family_cells(table: ParameterTable, coding: Coding) -> Cells:
    """Each group's thresholds and, unless the latent responses are standard, its scale factors."""
    n_thresholds = coding.n_categories[:, None] - 1
    variable, number = np.nonzero(np.arange(n_thresholds.max()) < n_thresholds)
    scaled = np.flatnonzero(coding.is_ordinal & table.restricts_means)
    op, n_groups = np.repeat([THRESHOLD, SCALE], [len(number), len(scaled)]), len(table.groups)
    return Cells(
        op=np.tile(op, n_groups),
        group=np.arange(n_groups).repeat(len(op)),
        row=np.tile(np.append(variable, scaled), n_groups),
        column=np.tile(np.append(number, scaled), n_groups),
    )


def scales_of(table: ParameterTable, values: Array) -> Array:
    """The scale factors (..., groups, p) among the cells (..., cells); 1 where there is none."""
    op, group, row, _ = table.cells
    scales, own = np.ones((*values.shape[:-1], len(table.groups), table.n_variables)), op == SCALE
    scales[..., group[own], row[own]] = values[..., own]
    return scales


def cuts_of(table: ParameterTable, values: Array, coding: Coding) -> Array:
    """The thresholds (..., groups, p, C + 1) among the cells, between −FAR and FAR.

    Where the table leaves one out, since a group never gave an answer, that answer gets no room.
    """
    is_threshold = table.cells.op == THRESHOLD
    _, group, row, number = table.cells.take(is_threshold)
    listed = np.zeros((len(table.groups), table.n_variables, coding.n_categories.max() + 1), int)
    listed[group, row, number + 1] = number + 1
    cuts = np.full((*values.shape[:-1], *listed.shape), -FAR)
    cuts[..., group, row, number + 1] = values[..., is_threshold]
    nearest = np.broadcast_to(np.maximum.accumulate(listed, axis=-1), cuts.shape)
    is_beyond = np.arange(listed.shape[-1]) > listed.max(axis=-1, keepdims=True)
    return np.where(is_beyond, FAR, np.take_along_axis(cuts, nearest, axis=-1))


def scaled_cuts(cuts: Array, multiplier: Array) -> Array:
    """The cuts times a multiplier. The ends, which stand for infinity, stay as they are."""
    return np.where(np.abs(cuts) < FAR, cuts * multiplier, cuts)


def shifted_cuts(cuts: Array, shifts: Array) -> Array:
    """The cuts plus each item's shift. The ends, which stand for infinity, stay as they are."""
    return np.where(np.abs(cuts) < FAR, cuts + shifts[..., None], cuts)
