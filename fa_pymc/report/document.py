"""A report's content, apart from how it is shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fa_pymc.display import Part
from fa_pymc.report.verdict import Verdict


@dataclass(frozen=True, eq=False)
class Figure:
    """`draw` takes the `plots` module, which is loaded only if a page is wanted."""

    caption: str
    draw: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Section:
    """Sentences and tables in reading order, and then figures. Without any, it is not shown."""

    title: str
    parts: Sequence[Part]
    figures: Sequence[Figure] = ()


@dataclass(frozen=True, eq=False)
class Document:
    """`facts` is the same content for scripts.

    `ok` is False if a cross-check failed or the fit did not converge.
    """

    title: str
    verdict: Verdict
    sections: list[Section]
    facts: dict[str, Any]
    ok: bool = True

    @property
    def filled_sections(self) -> list[Section]:
        return [section for section in self.sections if section.parts or section.figures]
