"""What a result has to show, apart from where it is shown."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.display.numbers import decimals, figure
from fa_pymc.display.words import visible

type Format = Callable[[float], str]

STANDARDISED, IN_UNITS = "standardised", "in the data's units"  # the two scales, for captions
NO_VALUE, OMITTED = "-", "…"
NARROW = 0.02  # an interval in the data's units that two decimals would hide


class Cell(NamedTuple):
    text: str
    interval: str = ""
    is_marked: bool = False


class Column(NamedTuple):
    """A column as text. A label names its row, and words are aligned left, as labels are."""

    heading: str
    cells: list[Cell]
    is_label: bool = False
    is_words: bool = False


@dataclass(frozen=True, eq=False)
class Table:
    """Numbers, under a `caption` that says their scale.

    `number` writes them, but for the columns in `formats`. `lower`, `upper`, `marked` and `blank`
    have the frame's rows and some of its columns: the ends of intervals, the cells to stress, and
    those to leave empty. Past `most` rows, the middle ones are left out.
    """

    caption: str
    frame: pd.DataFrame
    _: KW_ONLY
    number: Format = figure
    formats: Mapping[Any, Format] = field(default_factory=dict)
    lower: pd.DataFrame | None = None
    upper: pd.DataFrame | None = None
    marked: pd.DataFrame | None = None
    blank: pd.DataFrame | None = None
    interval_decimals: int = 2
    has_labels: bool = True  # False leaves out the frame's index
    most: int | None = 60

    @classmethod
    def unitless(cls, caption: str, frame: pd.DataFrame, **options: Any) -> "Table":
        """For standardised values, correlations and statistics, which three decimals suit."""
        return cls(caption, frame, number=decimals, **options)

    def with_ends(self) -> pd.DataFrame:
        """The frame, with the ends of each column's intervals in columns beside it."""
        columns = {}
        for name, values in self.frame.items():
            columns[name] = values
            if self.lower is not None and self.upper is not None and name in self.lower:
                columns |= {f"{name}_lower": self.lower[name], f"{name}_upper": self.upper[name]}
        return pd.DataFrame(columns)

    def columns(self) -> list[Column]:
        n = len(self.frame)
        if self.most is None or n <= self.most:
            return self._columns(np.arange(n))
        half = self.most // 2
        columns = self._columns(np.r_[:half, n - half : n])
        for column in columns:
            column.cells.insert(half, Cell(OMITTED))
        return columns

    def _columns(self, rows: np.ndarray) -> list[Column]:
        index, labels = self.frame.index[rows], []
        for level, name in enumerate(index.names if self.has_labels else ()):
            cells = [Cell(visible(label)) for label in index.get_level_values(level)]
            labels.append(Column(visible(name or ""), cells, is_label=True, is_words=True))
        return labels + [self._column(j, rows) for j in range(self.frame.shape[1])]

    def _column(self, position: int, rows: np.ndarray) -> Column:
        name, values = self.frame.columns[position], self.frame.iloc[rows, position]
        number = self.formats.get(name, self.number)

        def beside(other: pd.DataFrame | None, default: Any) -> list[Any]:
            if other is None or name not in other:
                return [default] * len(rows)
            return list(other[name].iloc[rows])

        intervals = map(self._interval, beside(self.lower, np.nan), beside(self.upper, np.nan))
        cells = [
            Cell("") if is_blank else Cell(_written(value, number), interval, bool(is_marked))
            for value, interval, is_marked, is_blank in zip(
                values, intervals, beside(self.marked, False), beside(self.blank, False)
            )
        ]
        is_words = name not in self.formats and all(isinstance(value, str) for value in values)
        return Column(visible(name), cells, is_words=is_words)

    def _interval(self, lower: float, upper: float) -> str:
        """Nothing for a value that is fixed, or whose error is withheld."""
        if not lower < upper:
            return ""
        if self.number is not decimals and upper - lower < NARROW:
            return f"[{figure(lower)}, {figure(upper)}]"
        return f"[{lower:z.{self.interval_decimals}f}, {upper:z.{self.interval_decimals}f}]"


@dataclass(frozen=True)
class Verbatim:
    """Lines to be shown as they are, such as a model's text or a command."""

    text: str

    @property
    def lines(self) -> list[str]:
        return [visible(line.expandtabs(4)) for line in self.text.splitlines()]


type Part = str | Table | Verbatim  # a string is a paragraph


def _written(value: Any, number: Format) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        return NO_VALUE if np.isnan(value) else number(float(value))
    return NO_VALUE if value is None else visible(value)
