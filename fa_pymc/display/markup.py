"""Sentences and tables as HTML, for a notebook and for the report's page."""

from collections.abc import Iterable
from html import escape

from fa_pymc.display.tables import Cell, Column, Part, Table, Verbatim
from fa_pymc.display.words import visible

NO_MATHJAX = "tex2jax_ignore mathjax_ignore"  # so that a name such as $x$ stays as it is
LONGEST_WORD = 12  # characters: a page may break a longer one anywhere


def as_html(parts: Iterable[Part]) -> str:
    """Every text is escaped. Empty sentences are skipped."""
    body = "\n".join(map(_part, filter(None, parts)))
    return f'<div class="{NO_MATHJAX}">\n{body}\n</div>'


def _part(part: Part) -> str:
    if isinstance(part, Verbatim):
        return f"<pre>{escape('\n'.join(part.lines))}</pre>"
    if isinstance(part, Table):
        return _table(part.caption, part.columns())
    return f"<p>{escape(visible(part))}</p>"


def _table(caption: str, columns: list[Column]) -> str:
    header = "".join(
        f'<th scope="col"{_style(column.heading, column)}>{escape(column.heading)}</th>'
        for column in columns
    )
    rows = zip(*map(_cells, columns))
    return "\n".join(
        [
            '<table class="dataframe">',
            f'<caption style="caption-side: top">{escape(visible(caption))}</caption>',
            f"<thead><tr>{header}</tr></thead><tbody>",
            *(f"<tr>{''.join(row)}</tr>" for row in rows),
            "</tbody></table>",
        ]
    )


def _cells(column: Column) -> list[str]:
    interval_width = max((len(cell.interval) for cell in column.cells), default=0)
    return [_cell(cell, column, interval_width) for cell in column.cells]


def _cell(cell: Cell, column: Column, interval_width: int) -> str:
    content = escape(cell.text)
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
