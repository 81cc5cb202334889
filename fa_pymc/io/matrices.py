"""A covariance or correlation matrix from a file: square, or one triangle."""

import numpy as np
import pandas as pd

from fa_pymc.data.moments import Moments
from fa_pymc.display import visible
from fa_pymc.io.cells import to_numbers
from fa_pymc.io.layout import Layout
from fa_pymc.io.missing import missing_codes
from fa_pymc.io.options import ReadOptions
from fa_pymc.io.selection import chosen


def read_matrix(cells: pd.DataFrame, layout: Layout, options: ReadOptions) -> Moments:
    assert options.n_obs is not None
    numbers, words = _parse(cells, layout, options)
    table = _square_part(numbers)
    names = [layout.names[j] or f"V{j + 1}" for j in table.columns]
    for j, name in zip(table.columns, names):
        for row, word in words[j].items():
            raise ValueError(
                f"Column {visible(name)}, row {row + 1}: {word!r} is not a number. Correct it."
            )
    row_labels = words[0].tolist()
    if len(row_labels) == len(names):
        if not layout.skip or all(name.isdigit() for name in names):
            names = row_labels
        elif sorted(row_labels) == sorted(names) and len(set(names)) == len(names):
            table = table.iloc[[row_labels.index(name) for name in names]]
    matrix, selected = table.to_numpy(), chosen(names, options)
    matrix = np.where(np.isnan(matrix), matrix.T, matrix)[np.ix_(selected, selected)]
    frame = pd.DataFrame(matrix, columns=[names[j] for j in selected])
    return Moments.from_covariance(frame, options.n_obs, options.ddof)


def _parse(
    cells: pd.DataFrame, layout: Layout, options: ReadOptions
) -> tuple[pd.DataFrame, list[pd.Series]]:
    """The numbers, and each column's cells in words."""
    positions = np.arange(len(layout.names))
    parsed = [to_numbers(cells[j], layout.decimal, answers={}) for j in positions]
    values, words = np.column_stack([pair[0] for pair in parsed]), [pair[1] for pair in parsed]
    for code in missing_codes(options.missing, layout):
        code.blank_numbers(values, positions)
        words = [code.without_words(found, j) for j, found in enumerate(words)]
    return pd.DataFrame(values), words


def _square_part(numbers: pd.DataFrame) -> pd.DataFrame:
    table = numbers.dropna(how="all").dropna(axis=1, how="all")
    if table.shape[1] == len(table) + 1:  # numbered rows
        table = table.iloc[:, 1:]
    if table.empty or table.shape[1] != len(table):
        raise ValueError(
            f"With --n-obs (n_obs= in Python) the file must be a matrix with its diagonal; it has "
            f"{len(table)} rows and {table.shape[1]} columns of numbers. For rows, leave it out."
        )
    return table
