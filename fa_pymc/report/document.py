"""A report's content, apart from how it is shown."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.display import figure, visible


@dataclass(frozen=True, eq=False)
class Section:
    """Sentences and tables in reading order, and figures by caption, drawn only if wanted."""

    title: str
    parts: list[str | pd.DataFrame]
    figures: dict[str, Callable[[], Any]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Document:
    """`facts` is the same content for scripts. `ok` is False if a cross-check failed."""

    title: str
    sections: list[Section]
    facts: dict[str, Any]
    ok: bool = True


def cells(frame: pd.DataFrame) -> list[list[str]]:
    """A table as text, with its header first and each row's label in front."""

    def text(value: Any) -> str:
        if isinstance(value, float):
            return "-" if math.isnan(value) else figure(value)
        return visible(value)

    header = [visible(label) for label in (frame.index.name or "", *frame.columns)]
    return [header, *([visible(label), *map(text, row)] for label, *row in frame.itertuples())]


def plain(value: Any) -> Any:
    """`value` in JSON's types. Tables are keyed by row, and what is not finite is null."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("index")
    if isinstance(value, dict | pd.Series):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
