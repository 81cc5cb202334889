"""Plain-text forms shared by results and error messages."""

import html
import re
import textwrap
from collections.abc import Iterable

import pandas as pd

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Printable:
    """Shows `str(self)` in a terminal and a notebook. Dataclasses need `repr=False`."""

    def __str__(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(str(self))}</pre>'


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


def figure(value: float) -> str:
    """Three decimals, or an exponent where those would hide or swamp the value."""
    return f"{value:.3f}" if value == 0 or 1e-4 <= abs(value) < 1e7 else f"{value:.1e}"


def table(frame: pd.DataFrame, most: int = 60) -> str:
    """A frame as aligned text, without its middle rows if it has more than `most`."""
    frame = frame.rename(index=visible, columns=visible)
    return str(frame.to_string(float_format=figure, na_rep="-", max_rows=most, index_names=False))


def paragraphs(sentences: Iterable[str]) -> str:
    """Each sentence on lines of its own, wrapped for a terminal."""
    return "\n".join(
        textwrap.fill(sentence, 96, subsequent_indent="  ", break_on_hyphens=False)
        for sentence in sentences
    )
