"""How results read: as sentences, numbers and tables, which become plain text or HTML."""

import math
import os
import re
import textwrap
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from html import escape
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from rich.cells import cell_len

# Terminal controls, marks that reverse the text after them, and what XML cannot hold.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

LEAST_SHOWN = 0.001  # by three decimals
LEVELS = (0.05, 0.01)  # at which tests decide
LEAST_WRITTEN_OUT, MOST_WRITTEN_OUT = 1e-6, 1e9  # beyond these, zeros are too many to count
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

type Format = Callable[[float], str]

STANDARDISED, IN_UNITS = "standardised", "in the data's units"  # the two scales, for captions
NO_VALUE, OMITTED = "-", "…"
NARROW = 0.02  # an interval in the data's units that two decimals would hide

MOST_COLUMNS = 40  # pandas abridges a wider table
FIT_TO_TERMINAL = 0  # pandas' default `max_cols` there, which drops the middle columns

WIDTH = 100
MARGIN = 4  # that sentences leave, and tables may use
SENTENCE_WIDTH = WIDTH - MARGIN
GAP = "  "
MARK = "*"
LABEL_LENGTHS = (48, 32, 24, 16)  # tried in turn, until the table fits
WORDS_LENGTH = 80  # of a cell that is no label

NO_MATHJAX = "tex2jax_ignore mathjax_ignore"  # so that a name such as $x$ stays as it is
LONGEST_WORD = 12  # characters: a page may break a longer one anywhere


# Labels, lists and counts


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep in the package the cause was met."""
    warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


def visible(label: object) -> str:
    """A label as typed, with control characters spelled out so a terminal won't obey them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(label))


def listing(labels: Iterable[object], most: int = 12) -> str:
    """`a, b and c`, cut short after `most` labels."""
    words = [visible(label) for label in labels]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def count(number: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(labels: Iterable[object], most: int) -> list[str]:
    """The labels in at most `most` characters each. Those that differed still differ."""
    texts = [visible(label) for label in labels]
    sharing: dict[str, list[str]] = {}
    for text in dict.fromkeys(texts):
        sharing.setdefault(_without_middle(text, most), []).append(text)
    short: dict[str, str] = {}
    for cut, originals in sharing.items():
        short |= {originals[0]: cut} if len(originals) == 1 else _told_apart(originals, most)
    if len(set(short.values())) < len(short):
        for number, (text, cut) in enumerate(short.items(), start=1):
            if cut != text:
                short[text] = f"{cut[: most - len(str(number)) - 3]} ({number})"
    return [short[text] for text in texts]


def _without_middle(text: str, most: int) -> str:
    n_last = most // 4
    return text if len(text) <= most else f"{text[: most - n_last - 1]}…{text[-n_last:]}"


def _told_apart(texts: list[str], most: int) -> dict[str, str]:
    """Each text from the word where they begin to differ, as for questions with one stem."""
    differs = (i for i, letters in enumerate(zip_longest(*texts)) if len(set(letters)) > 1)
    n_shared = next(differs)
    start = max(texts[0].rfind(" ", 0, n_shared) + 1, n_shared - most // 4)
    return {text: _without_middle(f"…{text[start:]}", most) for text in texts}


# Numbers, as a reader expects them in a paper


def decimals(value: float) -> str:
    """Three decimals: for a scale on which anything smaller is as good as zero."""
    return f"{value:z.3f}" if abs(value) < MOST_WRITTEN_OUT else magnitude(value)


def figure(value: float) -> str:
    """A number in any units: three decimals, or two significant digits if those would hide it."""
    if value == 0 or not abs(value) < LEAST_SHOWN:
        return decimals(value)
    if abs(value) < LEAST_WRITTEN_OUT:
        return magnitude(value)
    return f"{value:.{1 - math.floor(math.log10(abs(value)))}f}"


def magnitude(value: float) -> str:
    """`3.1×10⁻¹⁵`, for a number whose size is all that matters."""
    if value == 0 or not math.isfinite(value):
        return f"{value:z.0f}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits}×10{str(int(exponent)).translate(_SUPERSCRIPTS)}"


def whole(value: float) -> str:
    return f"{value:z,.0f}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < LEAST_SHOWN else f"{share:.1%}"


def p_cell(p: float) -> str:
    """A p-value in a table, with the decimals that show on which side of a test's level it is."""
    if p < LEAST_SHOWN:
        return f"<{LEAST_SHOWN}"
    return next(
        f"{p:.{n}f}" for n in range(3, 20) if p in LEVELS or round(float(p), n) not in LEVELS
    )


def p_value(p: float) -> str:
    """`p = 0.029` or `p < 0.001`, for a sentence."""
    return f"p < {LEAST_SHOWN}" if p < LEAST_SHOWN else f"p = {p_cell(p)}"


# What a result has to show, apart from where it is shown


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
    interval_width: int = 0  # of the longest interval


@dataclass(frozen=True, eq=False)
class Table:
    """Numbers, under a `caption` that says their scale.

    `number` writes them, but for the columns in `formats`. `lower`, `upper`, `marked` and `blank`
    have the frame's rows and some of its columns: the ends of intervals, the cells to stress, and
    those to leave empty. Past `most` rows, the middle ones are left out. `headings` has what a
    reader sees in place of a column's name, which a workbook and JSON keep.
    """

    caption: str
    frame: pd.DataFrame
    _: KW_ONLY
    number: Format = figure
    formats: Mapping[Any, Format] = field(default_factory=dict)
    headings: Mapping[Any, str] = field(default_factory=dict)
    lower: pd.DataFrame | None = None
    upper: pd.DataFrame | None = None
    marked: pd.DataFrame | None = None
    blank: pd.DataFrame | None = None
    interval_decimals: int = 2
    has_labels: bool = True  # False leaves out the frame's index
    most: int | None = 60

    @classmethod
    def unitless(cls, caption: str, frame: pd.DataFrame, **options: Any) -> "Table":
        """A table of standardised values, correlations or statistics, with three decimals."""
        return cls(caption, frame, number=decimals, **options)

    def with_intervals(self, ends: pd.DataFrame) -> "Table":
        """The table with an interval for each column x, if `ends` has x_lower and x_upper."""
        names = [name for name in self.frame if f"{name}_lower" in ends]
        lower, upper = (
            ends[[f"{name}_{end}" for name in names]].set_axis(names, axis=1)
            for end in ("lower", "upper")
        )
        return replace(self, lower=lower, upper=upper)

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
        half = None if self.most is None or n <= self.most else self.most // 2
        rows = np.arange(n) if half is None else np.r_[:half, n - half : n]
        index, columns = self.frame.index[rows], []
        for level, name in enumerate(index.names if self.has_labels else ()):
            cells = [Cell(visible(label)) for label in index.get_level_values(level)]
            columns.append(Column(visible(name or ""), cells, is_label=True, is_words=True))
        columns += [self._column(j, rows) for j in range(self.frame.shape[1])]
        if half is not None:
            for column in columns:
                column.cells.insert(half, Cell(OMITTED))
        return columns

    def _column(self, position: int, rows: np.ndarray) -> Column:
        name, values = self.frame.columns[position], self.frame.iloc[rows, position]
        number = self.formats.get(name, self.number)

        def beside(other: pd.DataFrame | None, default: Any) -> list[Any]:
            if other is None or name not in other:
                return [default] * len(rows)
            return list(other[name].iloc[rows])

        ends = zip(beside(self.lower, np.nan), beside(self.upper, np.nan))
        intervals = [self._interval(lower, upper, number) for lower, upper in ends]
        cells = [
            Cell("") if is_blank else Cell(_written(value, number), interval, bool(is_marked))
            for value, interval, is_marked, is_blank in zip(
                values, intervals, beside(self.marked, False), beside(self.blank, False)
            )
        ]
        is_words = name not in self.formats and all(isinstance(value, str) for value in values)
        width = max((len(cell.interval) for cell in cells), default=0)
        heading = visible(self.headings.get(name, name))
        return Column(heading, cells, is_words=is_words, interval_width=width)

    def _interval(self, lower: float, upper: float, number: Format) -> str:
        """An interval's text; empty if the value is fixed, or if its standard error is withheld."""
        if not lower < upper:
            return ""
        if number is not decimals and upper - lower < NARROW:
            return f"[{figure(lower)}, {figure(upper)}]"
        return f"[{lower:z.{self.interval_decimals}f}, {upper:z.{self.interval_decimals}f}]"


@dataclass(frozen=True)
class Verbatim:
    """Lines to be shown as they are, such as a model's syntax or a command."""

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


class Printable:
    """Shows its `presentation` as text, or in a notebook as HTML. Dataclasses need `repr=False`."""

    def presentation(self) -> list[Part]:
        return [Verbatim(str(self))]

    def __str__(self) -> str:
        return as_text(self.presentation())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return as_html(self.presentation())


def captioned[T: (pd.DataFrame, pd.Series)](values: T, caption: str, number: Format = figure) -> T:
    """`values`, which a notebook now shows under `caption`, and `print` with every column.

    They stay of pandas' own type, and whatever is computed from them shows in pandas' way.
    """
    # A strong reference would be a cycle, which delays freeing a large table. The shallow copy
    # stands in when a temporary is already gone, as in `fit.loadings._repr_html_()`.
    reference, as_given = weakref.ref(values), values.copy(deep=False)

    def current() -> Any:
        shown = reference()
        return as_given if shown is None else shown

    def to_html() -> str:
        shown = current()
        frame = shown.to_frame(shown.name or "") if isinstance(shown, pd.Series) else shown
        if frame.shape[1] > MOST_COLUMNS:
            return as_html([caption]) + (frame._repr_html_() or "")
        most = pd.get_option("display.max_rows")
        return as_html([Table(caption, frame, number=number, most=most)])

    def to_string(*arguments: Any, **options: Any) -> Any:
        """pandas' `repr` calls this, with its display options."""
        frame = current()
        if options.get("max_cols") == FIT_TO_TERMINAL and frame.shape[1] <= MOST_COLUMNS:
            options |= {"max_cols": None, "line_width": max(options.get("line_width") or 0, WIDTH)}
        return pd.DataFrame.to_string(frame, *arguments, **options)

    object.__setattr__(values, "_repr_html_", to_html)
    if isinstance(values, pd.DataFrame):
        object.__setattr__(values, "to_string", to_string)
    return values


# As plain text, for a terminal


def as_text(parts: Iterable[Part], width: int = WIDTH, wrap: bool = True) -> str:
    """Empty sentences are skipped. Without `wrap`, each of the others stays on one line."""
    blocks = []
    for are_sentences, run in groupby(filter(None, parts), key=lambda part: isinstance(part, str)):
        texts = [_part_as_text(part, width, wrap) for part in run]
        blocks += ["\n".join(texts)] if are_sentences else texts
    return "\n\n".join(blocks)


def _part_as_text(part: Part, width: int, wrap: bool) -> str:
    if isinstance(part, Verbatim):
        return "\n".join(GAP + line for line in part.lines)
    if isinstance(part, Table):
        caption = _part_as_text(part.caption, width, wrap)
        return "\n".join(filter(None, [caption, _table_as_text(part.columns(), width)]))
    if not wrap:
        return visible(part)
    return textwrap.fill(
        visible(part), width - MARGIN, subsequent_indent=GAP, break_on_hyphens=False
    )


def _table_as_text(columns: list[Column], width: int) -> str:
    """Names are shortened and intervals go under their values before the table is split."""
    for length in LABEL_LENGTHS:
        for is_stacked in (False, True):
            laid_out = [_aligned(column, length, is_stacked) for column in columns]
            if _width(laid_out) <= width:
                return _joined(laid_out)
    n_labels = sum(column.is_label for column in columns)
    labels, blocks = laid_out[:n_labels], list[list[list[str]]]()
    for lines in laid_out[n_labels:]:
        if not blocks or _width([*blocks[-1], lines]) > width:
            blocks.append([*labels])
        blocks[-1].append(lines)
    return "\n\n".join(map(_joined, blocks))


def _aligned(column: Column, length: int, is_stacked: bool) -> list[str]:
    """The column's lines, all of one width. If `is_stacked`, each row takes two."""
    texts = [cell.text for cell in column.cells]
    if column.is_words:
        texts = shortened(texts, length if column.is_label else max(length, WORDS_LENGTH))
    has_marks, room = any(cell.is_marked for cell in column.cells), column.interval_width

    def lines_of(cell: Cell, text: str) -> list[str]:
        if has_marks:
            text += MARK if cell.is_marked else " "
        if is_stacked:
            return [text, cell.interval]
        return [f"{text} {cell.interval:>{room}}" if room else text]

    lines = [column.heading if column.is_words else shortened([column.heading], 2 * length)[0]]
    for cell, text in zip(column.cells, texts):
        lines += lines_of(cell, text)
    width = max(map(cell_len, lines))
    padding = [" " * (width - cell_len(line)) for line in lines]
    return [line + pad if column.is_words else pad + line for line, pad in zip(lines, padding)]


def _width(columns: list[list[str]]) -> int:
    return sum(cell_len(lines[0]) + len(GAP) for lines in columns) - len(GAP)


def _joined(columns: list[list[str]]) -> str:
    return "\n".join(filter(None, (GAP.join(row).rstrip() for row in zip(*columns))))


# As HTML, for a notebook and for the report's page


def as_html(parts: Iterable[Part]) -> str:
    """Every text is escaped. Empty sentences are skipped."""
    body = "\n".join(map(_part_as_html, filter(None, parts)))
    return f'<div class="{NO_MATHJAX}">\n{body}\n</div>'


def _part_as_html(part: Part) -> str:
    if isinstance(part, Verbatim):
        return f"<pre>{escape('\n'.join(part.lines))}</pre>"
    if isinstance(part, Table):
        return _table_as_html(part.caption, part.columns())
    return f"<p>{escape(visible(part))}</p>"


def _table_as_html(caption: str, columns: list[Column]) -> str:
    header = "".join(
        f'<th scope="col"{_style(column.heading, column)}>{escape(column.heading)}</th>'
        for column in columns
    )
    rows = zip(*([_cell(cell, column) for cell in column.cells] for column in columns))
    return "\n".join(
        [
            '<table class="dataframe">',
            f'<caption style="caption-side: top">{escape(visible(caption))}</caption>',
            f"<thead><tr>{header}</tr></thead><tbody>",
            *(f"<tr>{''.join(row)}</tr>" for row in rows),
            "</tbody></table>",
        ]
    )


def _cell(cell: Cell, column: Column) -> str:
    content, interval_width = escape(cell.text), column.interval_width
    if column.is_label:
        return f'<th scope="row"{_style(cell.text, column)}>{content}</th>'
    if cell.is_marked:
        content = f"<strong>{content}</strong>"
    if interval_width and cell.text:  # the same room in every row keeps the values in line
        room = f"display: inline-block; white-space: nowrap; width: {0.8 * interval_width:.1f}ch"
        content += f' <small style="{room}">{cell.interval}</small>'
    # On a narrow page, a cell carries its heading with it.
    return f'<td data-heading="{escape(column.heading)}"{_style(cell.text, column)}>{content}</td>'


def _style(text: str, column: Column) -> str:
    is_long = any(len(word) > LONGEST_WORD for word in text.split())
    alignment = ' style="text-align: left"' if column.is_words else ""
    return f'{alignment} class="long"' if is_long else alignment
