"""A document in a terminal. Everything is passed as `Text`, so names are never read as markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fa_pymc.report.document import Document, cells


def show(document: Document, console: Console) -> None:
    console.print(Text(document.title, "bold"))
    for section in document.sections:
        console.print(Text(f"\n{section.title}", "bold underline"))
        for i, part in enumerate(section.parts):
            if i and not isinstance(section.parts[i - 1], str):
                console.print()
            if isinstance(part, str):
                console.print(Text(part), soft_wrap=not console.is_terminal)
            else:
                _show_table(cells(part), console)


def _show_table(rows: list[list[str]], console: Console) -> None:
    """In several blocks if it is too wide, since cutting a cell short would misreport it."""
    widths = [max(Text(cell).cell_len for cell in column) + 2 for column in zip(*rows)]
    blocks: list[list[int]] = []
    for j in range(1, len(widths)):
        if not blocks or sum(widths[i] for i in blocks[-1]) + widths[j] > console.width:
            blocks.append([0])
        blocks[-1].append(j)
    for block in blocks:
        width = sum(widths[j] for j in block)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), width=width - 1)
        for j in block:
            table.add_column(Text(rows[0][j]), justify="right" if j else "left", no_wrap=True)
        for row in rows[1:]:
            table.add_row(*(Text(row[j]) for j in block))
        console.print(table, crop=False)
