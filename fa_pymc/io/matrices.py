"""A covariance or correlation matrix from a file, with any means and standard deviations.

It is a table, square or triangular; or, as LISREL and Mplus have it, a run of numbers in which the
rows of the matrix need not be the lines of the file.
"""

import math
import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.data.moments import Moments, has_unit_diagonal, is_mirrored
from fa_pymc.display import count, visible
from fa_pymc.io.columns import MissingCodes
from fa_pymc.io.layout import Layout, ReadOptions, chosen, to_numbers

MEANS, DEVIATIONS = "means", "standard deviations"
_ROW_LABELS = {
    MEANS: re.compile(r"(?i)m|me|means?"),
    DEVIATIONS: re.compile(r"(?i)s\.?d\.?s?|st(an)?d(ard)?\.? ?dev(iation)?s?\.?"),
}


class Summary(NamedTuple):
    """The matrix (p, p), and under `MEANS` and `DEVIATIONS` those (p,) that the file gives."""

    names: list[str]
    matrix: Array
    vectors: dict[str, Array]


def read_matrix(
    cells: pd.DataFrame, layout: Layout, options: ReadOptions
) -> tuple[Moments, list[str]]:
    """The moments, and a note on any means and standard deviations that went into them."""
    assert options.n_obs is not None
    numbers, row_labels = _parse(cells, layout, options)
    summary = _as_table(numbers, row_labels, layout)
    if (summary is None or not is_mirrored(summary.matrix).all()) and row_labels.empty:
        summary = next(_as_run_of_numbers(numbers, layout), summary)
    if summary is None:
        raise ValueError(
            "With --n-obs (n_obs= in Python) the file must be a matrix with its diagonal, square "
            "or a lower triangle, after any means and standard deviations. Its "
            f"{count(int(numbers.count().sum()), 'number')} in {count(len(numbers), 'line')} are "
            "not: look for one that is missing or mistyped. For observations, leave --n-obs out."
        )
    names, matrix, vectors = summary
    if DEVIATIONS in vectors and has_unit_diagonal(matrix):
        matrix = matrix * np.outer(vectors[DEVIATIONS], vectors[DEVIATIONS])
    selected = chosen(names, options)
    frame = pd.DataFrame(matrix[np.ix_(selected, selected)], columns=[names[j] for j in selected])
    means = vectors[MEANS][selected] if MEANS in vectors else None
    notes = [
        f"Read the {count(len(vector), 'number')} that begin with {vector[0]:g} as the {kind}."
        for kind, vector in vectors.items()
    ]
    return Moments.from_covariance(frame, options.n_obs, options.ddof, means), notes


def _parse(
    cells: pd.DataFrame, layout: Layout, options: ReadOptions
) -> tuple[pd.DataFrame, pd.Series]:
    """The rows and columns that have numbers, and the labels in front of those rows."""
    positions = np.arange(len(layout.names))
    parsed = [to_numbers(cells[j], layout.decimal, answers={}) for j in positions]
    missing = MissingCodes(options.missing, layout)
    values = np.column_stack([column for column, _ in parsed])
    missing.blank_numbers(values, positions)
    words = [missing.without_words(found, j) for j, (_, found) in enumerate(parsed)]
    numbers = pd.DataFrame(values).dropna(how="all").dropna(axis=1, how="all")
    for j in numbers.columns:
        for row, word in words[j].items():
            raise ValueError(
                f"Column {visible(layout.names[j] or f'V{j + 1}')}, row {row + 1}: {word!r} is not "
                "a number. Correct it."
            )
    return numbers, words[0][words[0].index.isin(numbers.index)]


def _as_table(table: pd.DataFrame, row_labels: pd.Series, layout: Layout) -> Summary | None:
    """The matrix in a square table, beside any labelled means and standard deviations; or None."""
    vectors = {}
    for (kind, pattern), (row, label) in product(_ROW_LABELS.items(), row_labels.items()):
        if len(table) > table.shape[1] and pattern.fullmatch(label) and label not in layout.names:
            vectors[kind] = table.loc[row].to_numpy()
            table, row_labels = table.drop(index=row), row_labels.drop(index=row)
    if table.shape[1] == len(table) + 1 and (table.iloc[:, 0] % 1 == 0).all():  # numbered rows
        table = table.iloc[:, 1:]
    if table.empty or table.shape[1] != len(table):
        return None
    names, labels = [layout.names[j] or f"V{j + 1}" for j in table.columns], row_labels.tolist()
    if len(labels) == len(names):
        if not layout.skip or all(name.isdigit() for name in names):
            names = labels
        elif sorted(labels) == sorted(names) and len(set(names)) == len(names):
            table = table.iloc[[labels.index(name) for name in names]]
    matrix = table.to_numpy()
    return Summary(names, np.where(np.isnan(matrix), matrix.T, matrix), vectors)


def _as_run_of_numbers(lines: pd.DataFrame, layout: Layout) -> Iterator[Summary]:
    """Each way to read the numbers, in their order, as a matrix with up to two vectors.

    Mplus puts the vectors before the matrix, and LISREL after it. Each part begins a new line.
    """
    run = lines.to_numpy()[lines.notna().to_numpy()]
    line_ends = {0, *lines.count(axis=1).cumsum()}
    header = [name for name in layout.names if name] if layout.skip else []
    sizes = [len(header)] if header else range(2, math.isqrt(2 * len(run)) + 1)
    for p, n_vectors, are_first in product(sizes, (0, 1, 2), (True, False)):
        n_entries = len(run) - n_vectors * p
        if n_entries not in (p * p, p * (p + 1) // 2):
            continue
        split = n_vectors * p if are_first else n_entries
        first, last = np.split(run, [split])
        extra, entries = (first, last) if are_first else (last, first)
        if n_entries == p * p:
            matrix = entries.reshape(p, p)
        else:
            matrix, (i, j) = np.zeros((p, p)), np.tril_indices(p)
            matrix[i, j] = matrix[j, i] = entries
        variances = matrix.diagonal()
        is_possible = (variances > 0).all() and (matrix**2 <= np.outer(variances, variances)).all()
        if split in line_ends and is_possible and is_mirrored(matrix).all():
            vectors = _named_vectors(extra.reshape(n_vectors, p), matrix)
            if vectors is not None:
                yield Summary(header or [f"V{j + 1}" for j in range(p)], matrix, vectors)


def _named_vectors(vectors: Array, matrix: Array) -> dict[str, Array] | None:
    """The means come first. A single vector is the standard deviations, if it can be."""
    if not len(vectors):
        return {}
    if has_unit_diagonal(matrix):
        ends_in_deviations = (vectors[-1] > 0).all()
    else:
        ends_in_deviations = np.allclose(vectors[-1] ** 2, matrix.diagonal(), rtol=0.02, atol=0)
    if len(vectors) == 1:
        return {DEVIATIONS if ends_in_deviations else MEANS: vectors[0]}
    return {MEANS: vectors[0], DEVIATIONS: vectors[1]} if ends_in_deviations else None
