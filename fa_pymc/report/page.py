"""A document as one self-contained HTML page."""

import base64
import io
import math
import warnings
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.pyplot as plt
from markupsafe import Markup
from rich.cells import cell_len

from fa_pymc import plots, progress
from fa_pymc.display import LONGEST_WORD, Column, Part, Table, as_html, visible
from fa_pymc.io.writing import CHECKSUM_COMMENT, PAGE, write_with_checksum
from fa_pymc.report.document import Document, Figure

# A table's least width, in units of its type size. These err on the wide side for any usual font.
CHARACTER, SMALL_CHARACTER, PADDING = 0.66, 0.5, 1.2
WRAPPED_NAMES = 20  # characters that a column of names needs, however long they are
MOST_INLINE = 2  # columns whose intervals go beside their values, and not under them
MANY_POINTS = 200  # a scatter of more is drawn as pixels, which keeps the page small


@progress.shown("Drawing the report")
def write_page(document: Document, path: Path) -> None:
    source = (files("fa_pymc.report") / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    parts = [part for section in document.sections for part in section.parts]
    page = environment.from_string(source).render(
        document=document,
        html=lambda part: Markup(as_html([part])),
        image=_image,
        least_width=_least_width,
        is_crowded=_is_crowded,
        widths=sorted({_least_width(part) for part in parts} - {0}),
        visible=visible,
        version=version("fa-pymc"),
    )
    page += f"\n<!-- {CHECKSUM_COMMENT} -->\n"
    write_with_checksum(path, page.encode(), PAGE)


def _least_width(part: Part) -> int:
    """The width below which the page lays each of a table's rows out as a block."""
    if not isinstance(part, Table):
        return 0
    return math.ceil(sum(_column_width(column) + PADDING for column in part.columns()))


def _column_width(column: Column) -> float:
    """Headings break between words, intervals go under their values, and long names wrap."""
    heading = max(map(cell_len, column.heading.split()), default=0)
    text = max((cell_len(cell.text) for cell in column.cells), default=0)
    if column.is_words:
        text = min(text, WRAPPED_NAMES)
    characters = max(min(heading, LONGEST_WORD), text)
    return max(CHARACTER * characters, SMALL_CHARACTER * column.interval_width)


def _image(figure: Figure) -> str:
    """A figure as SVG whose labels stay text, so that the browser draws them, in any script."""
    buffer = io.BytesIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "fa_pymc", "text.usetex": False}
    with plt.rc_context(settings), warnings.catch_warnings():
        # Matplotlib only measures the labels here, and a missing glyph has a width too.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        drawn = figure.draw(plots).viz["figure"].item()
        for collection in (each for ax in drawn.axes for each in ax.collections):
            collection.set_rasterized(len(collection.get_offsets()) > MANY_POINTS)
        drawn.savefig(buffer, format="svg", dpi=160, metadata={"Date": None})
    plt.close(drawn)
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _is_crowded(table: Table) -> bool:
    return table.lower is not None and table.lower.shape[1] > MOST_INLINE
