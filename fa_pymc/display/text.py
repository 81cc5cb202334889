"""Sentences and tables as plain text, for a terminal."""

import textwrap
from collections.abc import Iterable
from itertools import groupby

import pandas as pd
from rich.cells import cell_len

from fa_pymc.display.tables import Cell, Column, Part, Table, Verbatim
from fa_pymc.display.words import shortened, visible

WIDTH = 100
MARGIN = 4  # that sentences leave, and tables may use
SENTENCE_WIDTH = WIDTH - MARGIN
GAP = "  "
MARK = "*"
LABEL_LENGTHS = (48, 32, 24, 16)  # tried in turn, until the table fits
WORDS_LENGTH = 80  # of a cell that is no label


def as_text(parts: Iterable[Part], width: int = WIDTH, wrap: bool = True) -> str:
    """Empty sentences are skipped. Without `wrap`, each of the others stays on one line."""
    blocks = []
    for are_sentences, run in groupby(filter(None, parts), key=lambda part: isinstance(part, str)):
        texts = [_part(part, width, wrap) for part in run]
        blocks += ["\n".join(texts)] if are_sentences else texts
    return "\n\n".join(blocks)


def paragraphs(sentences: Iterable[str]) -> str:
    """Each sentence on lines of its own, wrapped for a terminal."""
    return as_text(sentences)


def table(frame: pd.DataFrame, most: int = 60) -> str:
    """A frame as aligned text, without its middle rows if it has more than `most`."""
    return as_text([Table("", frame, most=most)])


def _part(part: Part, width: int, wrap: bool) -> str:
    if isinstance(part, Verbatim):
        return "\n".join(GAP + line for line in part.lines)
    if isinstance(part, Table):
        caption = _part(part.caption, width, wrap)
        return "\n".join(filter(None, [caption, _table(part.columns(), width)]))
    if not wrap:
        return visible(part)
    return textwrap.fill(
        visible(part), width - MARGIN, subsequent_indent=GAP, break_on_hyphens=False
    )


def _table(columns: list[Column], width: int) -> str:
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
    has_marks = any(cell.is_marked for cell in column.cells)
    interval_width = max((len(cell.interval) for cell in column.cells), default=0)

    def lines_of(cell: Cell, text: str) -> list[str]:
        if has_marks:
            text += MARK if cell.is_marked else " "
        if is_stacked:
            return [text, cell.interval]
        return [f"{text} {cell.interval:>{interval_width}}" if interval_width else text]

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
