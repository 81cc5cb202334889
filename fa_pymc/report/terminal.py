"""A document in a terminal. Everything is passed as `Text`, so names are never read as markup."""

from rich.console import Console
from rich.text import Text

from fa_pymc.display import Part, as_text, visible
from fa_pymc.report.document import Document

COLORS = {"good": "green", "caution": "yellow", "bad": "red"}


def show(document: Document, console: Console) -> None:
    def write(parts: list[Part], style: str = "") -> None:
        # In a pipe each sentence stays on one line, where grep can find it.
        text = as_text(parts, console.width, wrap=console.is_terminal)
        console.print(Text(text, style), soft_wrap=True)

    def begin(title: str) -> None:
        console.print()
        console.print(Text(visible(title), "bold underline"), soft_wrap=True)

    headline, *lines = document.verdict.sentences
    write([document.title], "bold")
    begin("Verdict")
    write([headline], f"bold {COLORS[document.verdict.tone]}")
    write([*lines])
    for section in document.sections:
        if section.parts:
            begin(section.title)
            write([*section.parts])
