"""A model's text as it was read when format 2 was saved, which was not always as lavaan reads it.

A saved result holds its model's text, and its parameter table is rebuilt from that. The estimates
belong to the table of the time, so the text must give that table again.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

from fa_pymc import display
from fa_pymc.data.arrays import Names
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import Term, merged, statements
from fa_pymc.spec.terms import FREE, Text


def model_of_format_2(options: dict[str, Any]) -> FactorModel:
    """An ordinary `FactorModel`, unless the text's meaning may have changed."""
    try:
        model = FactorModel(**options)
    except ValueError:
        return Format2Model(**options)
    if not model.is_text:
        return model
    states_variances = any(term.is_variance for term in model.text.terms)
    if states_variances or any(map(model.text.is_only_indicator, model.factors)):
        return Format2Model(**options)
    return model


class Format2Text(Text):
    """A factor kept its disturbance, even as another factor's only indicator."""

    def is_only_indicator(self, name: str) -> bool:
        return name not in self.indicators and super().is_only_indicator(name)

    def ignored_variances(self, ordinal: Names) -> list[Term]:
        return []


class Format2Model(FactorModel):
    """Naming a variance freed it, and an ordinal item's stated variance was enforced.

    The text passed the checks of its time, so today's are not made.
    """

    _syntax_version = 1

    @cached_property
    def text(self) -> Text:
        terms = tuple(
            replace(term, values=(FREE,)) if term.is_variance and not term.values else term
            for term in merged(statements(self.definition))
        )
        partial = merged(statements("\n".join(self.partial))) if self.partial else ()
        return Format2Text(terms, self.unit_variance, tuple(self.equal), partial)

    def _check_text(self) -> None:
        pass

    def _check_factor_names(self, columns: Names) -> None:
        pass

    def presentation(self) -> list[display.Part]:
        return [*super().presentation(), "The text is read as by the release that saved it."]
