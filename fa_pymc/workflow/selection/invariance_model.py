"""What a model means at one step of the tests of invariance.

In `fit`, as in lavaan, a label or a fixed value holds in all the groups at once. That would tie
the groups together before any step had asked for it. Here only `equal` does so.
"""

from dataclasses import dataclass, replace
from math import isnan

from fa_pymc.data.arrays import Names
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import COVARIANCE, INTERCEPT, LOADING, Term
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.terms import FREE, Text, text_table


@dataclass(frozen=True, eq=False, repr=False)
class StepModel(FactorModel):
    """A model whose labels hold within each group, and across groups only as `equal` says.

    With `only_group`, it is the model of the group with that number, to be fitted by itself.
    """

    only_group: int | None = None

    def table(
        self, names: Names, groups: Names = (None,), cross_loadings: bool = False
    ) -> ParameterTable:
        if not self.is_text:
            return super().table(names, groups, cross_loadings)
        if self.only_group is not None:
            text = _of_one_group(self.text, self.only_group)
        else:
            text = _with_labels_within_groups(self.text, len(groups))
            text = _with_origin_and_unit_from_first_group(text, len(groups))
        return text_table(text, names, groups, cross_loadings)


def _of_one_group(text: Text, group: int) -> Text:
    def own[T](entries: tuple[T, ...]) -> tuple[T, ...]:
        return (entries[group],) if len(entries) > 1 else entries

    terms = [replace(term, values=own(term.values), labels=own(term.labels)) for term in text.terms]
    return replace(text, terms=tuple(terms))


def _with_labels_within_groups(text: Text, n_groups: int) -> Text:
    """Each group gets its own copy of a label, unless `equal` holds its parameters equal.

    Parameters that share a label are one parameter, so `partial` frees them all by naming one.
    """
    named = [term for term in text.terms if text.is_partial(term)]
    freed = {label for term in named for label in term.labels if label}
    held = {
        label
        for term in text.terms
        if text.kind(term) in text.equal
        for label in term.labels
        if label not in freed
    }
    terms = []
    for term in text.terms:
        labels = term.labels * n_groups if len(term.labels) == 1 else term.labels
        own = [
            f"{label} in group {group}" if label and label not in held else label
            for group, label in enumerate(labels)
        ]
        terms.append(replace(term, labels=tuple(own)))
    also_partial = [term for term in text.terms if freed.intersection(term.labels)]
    return replace(text, terms=tuple(terms), partial=(*text.partial, *also_partial))


def _with_origin_and_unit_from_first_group(text: Text, n_groups: int) -> Text:
    """A value that only sets a factor's unit or origin is freed in the later groups, if it can be.

    Equal loadings carry the unit to those groups, and equal intercepts the origin. Otherwise
    `f ~~ 1*f` would make the metric step a test of equal factor variances as well.
    """
    terms = []
    for term in text.terms:
        values = term.values
        if not values and text.unit_variance and term.op == COVARIANCE:
            values = (1.0,)  # as it is if this is a factor's variance, the only kind carried over
        fixed = replace(term, values=values)
        if len(values) == 1 and _is_fixed(fixed) and _is_carried_over(fixed, text):
            terms.append(replace(term, values=(*values, *[FREE] * (n_groups - 1))))
        else:
            terms.append(term)
    return replace(text, terms=tuple(terms))


def _is_carried_over(term: Term, text: Text) -> bool:
    indicators = text.indicators.get(term.lhs)
    if indicators is None:
        return False
    if term.op == INTERCEPT:
        intercepts = [one for one in text.terms if one.op == INTERCEPT and one.lhs in indicators]
        is_measured = any(name not in text.indicators for name in indicators)
        return "intercepts" in text.equal and is_measured and not any(map(_is_fixed, intercepts))
    if "loadings" not in text.equal:
        return False
    loadings = [one for one in text.terms if (one.lhs, one.op) == (term.lhs, LOADING)]
    markers = [one for one in loadings if _is_fixed(one) and any(one.values)]
    if not (loadings[0].values or text.unit_variance):
        markers.append(loadings[0])
    if term.op == LOADING:
        return markers == [term] and text.is_partial(term)
    return term.op == COVARIANCE and term.lhs == term.rhs and any(term.values) and not markers


def _is_fixed(term: Term) -> bool:
    return any(not isnan(value) for value in term.values)
