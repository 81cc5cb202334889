"""A Parquet file, or a folder of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import dataset, parquet

from fa_pymc.display import visible
from fa_pymc.io import roles
from fa_pymc.io.layout import Cells, Layout
from fa_pymc.io.options import ReadOptions


def open_parquet(path: Path, options: ReadOptions, chunk_cells: int) -> Cells:
    try:
        parts = list(dataset.dataset(path, format="parquet", partitioning="hive").get_fragments())
        schemas = [part.physical_schema for part in parts]
    except pa.ArrowException as error:
        raise ValueError(
            f"{visible(path)} is damaged, or is not a Parquet file or a folder of them only."
        ) from error
    if not parts:
        raise ValueError(f"{visible(path)} is a folder with no Parquet files. Name a file.")
    index = (schemas[0].pandas_metadata or {}).get("index_columns", [])
    types = {field.name: field.type for schema in schemas for field in schema}
    stored = [name for name in types if not name.startswith("__index_level_")]
    keys = list(dataset.get_partition_keys(parts[0].partition_expression))
    names = stored + [key for key in keys if key not in types]
    unusable = {}
    for j, name in enumerate(names):
        if name not in types:
            unusable[j] = "folder names"
        elif name in index:
            unusable[j] = roles.ROW_NUMBERS
        elif pa.types.is_nested(types[name]):
            unusable[j] = roles.LISTS
    layout = Layout(names, decimal=options.decimal or ".", unusable=unusable)
    return Cells(layout, _chunks(parts, names, max(chunk_cells // max(len(names), 1), 100)))


def _chunks(parts: list[Any], names: list[str], n_rows: int) -> Iterator[pd.DataFrame]:
    start = 0
    for part in parts:
        keys = dataset.get_partition_keys(part.partition_expression)
        for batch in _batches(part.path, n_rows):
            chunk = batch.to_pandas(ignore_metadata=True).assign(**keys).reindex(columns=names)
            chunk.index, chunk.columns = range(start, start + len(chunk)), range(len(names))
            start += len(chunk)
            yield chunk
    if not start:
        raise ValueError("The file has no rows of values.")


def _batches(path: str, n_rows: int) -> Iterator[pa.RecordBatch]:
    try:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            yield from file.iter_batches(n_rows)
    except (OSError, pa.ArrowInvalid) as error:
        raise ValueError(f"{visible(path)} is damaged; use another copy.") from error
