"""The base of every result."""

from fa_pymc.display.markup import as_html
from fa_pymc.display.tables import Part, Verbatim
from fa_pymc.display.text import as_text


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
