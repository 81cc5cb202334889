"""The codes that the user declares to be missing, or to be real."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.display import listing
from fa_pymc.io.cells import is_missing, plain_number
from fa_pymc.io.layout import Layout
from fa_pymc.io.selection import locate


@dataclass(eq=False)
class MissingCode:
    """A number or a word that means missing in the `columns` that are True, and if it was met."""

    text: str
    columns: Array
    is_matched: bool = False

    def blank_numbers(self, values: Array, positions: Array) -> None:
        """Set to NaN the cells of `values` (n, p), which has the file's columns at `positions`."""
        number = plain_number(self.text)
        if number is None:
            return
        matches = values == number
        if number % 1:  # a file in single precision holds -99.9 as -99.900002
            with np.errstate(over="ignore"):
                matches = values.astype(np.float32) == np.float32(number)
        matches &= self.columns[positions]
        values[matches] = np.nan
        self.is_matched |= bool(matches.any())

    def without_words(self, words: pd.Series, position: int) -> pd.Series:
        matches = (words.str.lower() == self.text.lower()) & self.columns[position]
        self.is_matched |= bool(matches.any())
        return words[~matches]


def missing_codes(entries: Sequence[str], layout: Layout) -> list[MissingCode]:
    """From entries such as "-99", "-99,999" or, for some columns only, "A1:O5=9"."""
    codes = []
    for entry in entries:
        columns = np.ones(len(layout.names), dtype=bool)
        where, _, listed = entry.rpartition("=")
        if where:
            columns = np.isin(np.arange(len(columns)), locate([where], layout.names))
        codes += [MissingCode(text, columns) for text in _split(listed if where else entry, layout)]
    return codes


def real_values(entries: Sequence[str], layout: Layout) -> list[float]:
    values = []
    for text in (text for entry in entries for text in _split(entry, layout)):
        if (number := plain_number(text)) is None:
            raise ValueError(f"--real (real= in Python) takes numbers; got {text!r}.")
        values.append(number)
    return values


def warn_of_unmatched(codes: Sequence[MissingCode]) -> None:
    unused = [code.text for code in codes if not code.is_matched]
    if unmatched := [repr(text) for text in unused if not is_missing(text)]:
        warnings.warn(
            f"No cell matches the missing-value code {listing(unmatched)}. Check its spelling.",
            stacklevel=4,
        )


def _split(entry: str, layout: Layout) -> list[str]:
    """At commas, except in a phrase ("No, sorry") or where the file too has decimal commas."""
    parts = [part.strip() for part in entry.split(",")]
    if layout.has_decimal_commas and re.fullmatch(r"\s*[-−]?\d+,\d\d?\s*", entry):
        return [entry.strip()]
    if all(plain_number(part) is not None for part in parts):
        return parts
    return [part.strip() for part in re.split(r",(?! )", entry)]
