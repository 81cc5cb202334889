"""A covariance or correlation matrix from a file: square, or one triangle."""

import numpy as np
import pandas as pd

from fa_pymc.data.moments import Moments
from fa_pymc.io.cells import to_numbers
from fa_pymc.io.columns import chosen
from fa_pymc.io.layout import Layout, ReadOptions


def read_matrix(cells: pd.DataFrame, layout: Layout, options: ReadOptions) -> Moments:
    assert options.n_obs is not None
    parsed = [
        to_numbers(cells[j], layout.decimal, options.missing) for j in range(len(layout.names))
    ]
    table = pd.concat([numbers for numbers, _ in parsed], axis=1, ignore_index=True)
    table = table.dropna(how="all").dropna(axis=1, how="all")
    names = [layout.names[j] or f"V{j + 1}" for j in range(len(parsed))]
    if table.shape[1] == len(table) + 1:  # numbered rows
        table = table.iloc[:, 1:]
    if table.empty or table.shape[1] != len(table):
        raise ValueError(
            f"With --n-obs (n_obs= in Python) the file must be a matrix with its diagonal; it has "
            f"{len(table)} rows and {table.shape[1]} columns of numbers. For rows, leave it out."
        )
    for j in table:
        for row, word in parsed[j][1].items():
            raise ValueError(
                f"Column {names[j]}, row {row + 1}: {word!r} is not a number. Correct it."
            )
    names, labels = [names[j] for j in table], [word.strip() for word in parsed[0][1]]
    if len(labels) == len(names):
        if not layout.skip or all(name.isdigit() for name in names):
            names = labels
        elif sorted(labels) == sorted(names) and len(set(names)) == len(names):
            table = table.iloc[[labels.index(name) for name in names]]
    matrix, keep = table.to_numpy(), chosen(names, options)
    matrix = np.where(np.isnan(matrix), matrix.T, matrix)[np.ix_(keep, keep)]
    frame = pd.DataFrame(matrix, columns=[names[j] for j in keep])
    return Moments.from_covariance(frame, options.n_obs, options.ddof)
