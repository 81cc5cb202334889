"""How results read: as sentences and tables, which become plain text or HTML."""

from fa_pymc.display.frames import captioned
from fa_pymc.display.markup import as_html
from fa_pymc.display.numbers import decimals, figure, magnitude, p_cell, p_value, percent, whole
from fa_pymc.display.printable import Printable
from fa_pymc.display.tables import IN_UNITS, STANDARDISED, Part, Table, Verbatim
from fa_pymc.display.text import SENTENCE_WIDTH, as_text, paragraphs, table
from fa_pymc.display.words import count, listing, shortened, visible

__all__ = [
    "IN_UNITS",
    "SENTENCE_WIDTH",
    "STANDARDISED",
    "Part",
    "Printable",
    "Table",
    "Verbatim",
    "as_html",
    "as_text",
    "captioned",
    "count",
    "decimals",
    "figure",
    "listing",
    "magnitude",
    "p_cell",
    "p_value",
    "paragraphs",
    "percent",
    "shortened",
    "table",
    "visible",
    "whole",
]
