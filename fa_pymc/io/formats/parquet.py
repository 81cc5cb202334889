"""A Parquet file, or a folder of them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
from pyarrow import dataset, parquet

from fa_pymc.display import visible
from fa_pymc.io.layout import Layout, OpenFile
from fa_pymc.io.options import ReadOptions, label_positions
from fa_pymc.io.survey import DATE_OUT_OF_RANGE, DATES, LISTS, ROW_NUMBERS

MISSING_KEY = "__HIVE_DEFAULT_PARTITION__"


def open_parquet(path: Path, options: ReadOptions, chunk_cells: int) -> OpenFile:
    try:
        parts = list(dataset.dataset(path, format="parquet").get_fragments())
        schemas = [part.physical_schema for part in parts]
    except pa.ArrowException as error:
        raise ValueError(
            f"{visible(path)} is damaged, or is not a Parquet file or a folder of them only."
        ) from error
    if not parts:
        raise ValueError(f"{visible(path)} is a folder with no Parquet files. Name a file.")
    metadata = schemas[0].pandas_metadata or {}
    index = metadata.get("index_columns", [])
    types = {field.name: field.type for schema in schemas for field in schema}
    stored = [name for name in types if not name.startswith("__index_level_")]
    keys = list(_folder_names(path, parts[0]))
    names = stored + [key for key in keys if key not in types]
    unusable = {}
    for j, name in enumerate(names):
        if name not in types:
            unusable[j] = "folder names"
        elif name in index:
            unusable[j] = ROW_NUMBERS
        elif pa.types.is_nested(types[name]):
            unusable[j] = LISTS
        elif pa.types.is_temporal(types[name]):
            unusable[j] = DATES
    # Arrow keeps the order of words in their type. That numbers are ordered, only pandas records.
    ordered = {name for name in stored if getattr(types[name], "ordered", False)}
    for column in metadata.get("columns", []):
        if (column.get("metadata") or {}).get("ordered"):
            ordered.add(column["name"])
    layout = Layout(
        names,
        decimal=options.decimal or ".",
        unusable=unusable,
        ordered={j for j, name in enumerate(names) if name in ordered},
        has_types=True,
    )
    labels = {names[j] for j in label_positions(names, options)}
    if options.ids_as_text:
        labels.update(name for name in stored if name in index)
    # One date that Python cannot hold would stop the reading, so only those in use are converted.
    unread = {
        name
        for name, kind in types.items()
        if pa.types.is_nested(kind) or (pa.types.is_temporal(kind) and name not in labels)
    }
    n_rows = max(chunk_cells // max(len(names), 1), 100)
    return OpenFile(layout, _chunks(path, parts, names, labels - unread, unread, n_rows))


def _chunks(
    path: Path, parts: list[Any], names: list[str], labels: set[str], unread: set[str], n_rows: int
) -> Iterator[pd.DataFrame]:
    start = 0
    for part in parts:
        keys = _folder_names(path, part)
        for batch in _batches(part.path, n_rows):
            present = set(batch.schema.names)
            plain = batch.drop_columns(list(present & (labels | unread)))
            as_stored = {name: _as_stored(batch, name) for name in present & labels}
            chunk = plain.to_pandas(ignore_metadata=True).assign(**as_stored | keys)
            chunk = chunk.reindex(columns=names)
            chunk.index, chunk.columns = range(start, start + len(chunk)), range(len(names))
            start += len(chunk)
            yield chunk
    if not start:
        raise ValueError("The file has no rows of values.")


def _folder_names(path: Path, part: Any) -> dict[str, Any]:
    """The values in folder names such as wave=2. Arrow would read 01 and 1 as the same number."""
    values: dict[str, Any] = {}
    for folder in Path(part.path).relative_to(path).parent.parts:
        name, is_key, text = map(unquote, folder.partition("="))
        if is_key and re.fullmatch(r"0|-?[1-9]\d*", text):
            values[name] = int(text)
        elif is_key:
            values[name] = None if text == MISSING_KEY else text
    return values


def _as_stored(batch: pa.RecordBatch, name: str) -> pd.Series:
    """A column as Python's objects, since a long id would lose digits as a float."""
    try:
        return pd.Series(batch[name].to_pylist(), dtype=object)
    except OverflowError:
        raise ValueError(DATE_OUT_OF_RANGE.format(visible(name))) from None


def _batches(path: str, n_rows: int) -> Iterator[pa.RecordBatch]:
    try:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            yield from file.iter_batches(n_rows)
    except (OSError, pa.ArrowInvalid) as error:
        raise ValueError(f"{visible(path)} is damaged; use another copy.") from error
