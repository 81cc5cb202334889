"""From a model's terms to a parameter table, with the defaults of lavaan's `cfa()`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import combinations

import numpy as np

from fa_pymc.data.arrays import Array, Names
from fa_pymc.display import count, listing, visible
from fa_pymc.spec.constraints import Equality, constrained
from fa_pymc.spec.expressions import Expression, Linear
from fa_pymc.spec.syntax import (
    COVARIANCE,
    DEFINITION,
    DEGREES_OF_FREEDOM,
    EQUALITY,
    INTERCEPT,
    LOADING,
    REGRESSION,
    SCALE,
    THRESHOLD,
    Term,
    describe,
    expression_in,
    mistake,
    plain_spelling,
    respelled,
)
from fa_pymc.spec.table import FIXED, Cells, ParameterTable

# What `equal=` can hold equal across groups, under lavaan's names.
KINDS = (
    "loadings",
    "thresholds",
    "intercepts",
    "residuals",
    "residual.covariances",
    "lv.variances",
    "lv.covariances",
    "means",
    "regressions",
)
# An ordinal item's latent response gets its unit from its variance, or from its residual variance.
DELTA, THETA = PARAMETERIZATIONS = "delta", "theta"
FREE = math.nan
UNSTATED = 0  # the line of a term that the defaults supply


@dataclass(frozen=True)
class Text:
    """A model's terms, with the options that decide what it leaves unsaid.

    `terms` make μ and Σ. `family_terms` are those for thresholds, scale factors and ν.
    `label_terms` are the defined parameters and the equalities between labels.
    `n_categories` has those of the ordinal items, by the plain spelling of their names, if their
    latent responses can have other means than 0 or other variances than 1.
    """

    terms: tuple[Term, ...]
    unit_variance: bool = False
    equal: tuple[str, ...] = ()
    partial: tuple[Term, ...] = ()
    family_terms: tuple[Term, ...] = ()
    label_terms: tuple[Term, ...] = ()
    orthogonal: bool = False
    parameterization: str = DELTA
    n_categories: Mapping[str, int] = field(default_factory=dict)

    has_automatic_labels = True  # whether the label "f=~x2" stands for that parameter

    @cached_property
    def indicators(self) -> dict[str, list[str]]:
        """Each factor's indicators, in the text's order."""
        found: dict[str, list[str]] = {}
        for term in self.terms:
            if term.op == LOADING:
                found.setdefault(term.lhs, []).append(term.rhs)
        return found

    @property
    def observed(self) -> dict[str, int]:
        """The observed variables in the text's order, each with the line that first names it."""
        factors, found = self.indicators, dict[str, int]()
        named = [(term.rhs, term) for term in self.terms if term.op == LOADING]
        named += [(term.lhs, term) for term in self.regressions]
        named += [(name, term) for term in self.terms for name in (term.lhs, term.rhs)]
        for name, term in named:
            if name and name not in factors:
                found.setdefault(name, term.line)
        return found

    @cached_property
    def regressions(self) -> list[Term]:
        return [term for term in self.terms if term.op == REGRESSION]

    @property
    def all_indicators(self) -> set[str]:
        """The columns and the factors that measure some factor."""
        return {name for names in self.indicators.values() for name in names}

    @property
    def exogenous_factors(self) -> list[str]:
        """The factors that nothing predicts, and that measure no other. They covary by default."""
        explained = self.all_indicators | {term.lhs for term in self.regressions}
        return [factor for factor in self.indicators if factor not in explained]

    @cached_property
    def covariates(self) -> list[str]:
        """The exogenous columns, which are taken as given: those that only predict."""
        modelled = {term.lhs for term in self.terms}
        modelled |= {term.rhs for term in self.terms if term.op != REGRESSION}
        predictors = dict.fromkeys(term.rhs for term in self.regressions)
        return [name for name in predictors if name not in modelled]

    @cached_property
    def unexplained_predictors(self) -> list[str]:
        """The covariates, and the columns that would be if their moments were not stated."""
        explained = {term.lhs for term in self.terms if term.op in (LOADING, REGRESSION)}
        explained |= {term.rhs for term in self.terms if term.op == LOADING}
        predictors = dict.fromkeys(term.rhs for term in self.regressions)
        return [name for name in predictors if name not in explained]

    @cached_property
    def covarying_outcomes(self) -> list[str]:
        """The outcomes that predict and measure nothing. Their residuals covary by default."""
        used = {term.rhs for term in self.terms if term.op in (LOADING, REGRESSION)}
        outcomes = {term.lhs for term in self.regressions} - used
        return [name for name in (*self.indicators, *self.observed) if name in outcomes]

    @cached_property
    def structural_columns(self) -> list[str]:
        """The columns that predict something, or that covary with a factor or with such a column.

        As in lavaan, each is represented among the factors by one that it measures without error.
        """
        found = {term.rhs for term in self.regressions} | {*self.indicators}
        pairs = [{term.lhs, term.rhs} for term in self.terms if term.op == COVARIANCE]
        pairs.append({*self.covarying_outcomes})
        while joining := [pair for pair in pairs if pair & found and pair - found]:
            found = found.union(*joining)
        return [name for name in self.observed if name in found]

    @cached_property
    def definitions(self) -> dict[str, Expression]:
        """The defined parameters by name, each after those that it uses."""
        terms = [term for term in self.label_terms if term.op == DEFINITION]
        found = {term.lhs: expression_in(term.rhs, term.line) for term in terms}
        order = TopologicalSorter({name: own.labels for name, own in found.items()}).static_order()
        return {name: found[name] for name in order if name in found}

    def is_partial(self, term: Term) -> bool:
        return any(term.key == other.key for other in self.partial)

    def kind(self, term: Term) -> str:
        """The name under which `equal` would hold this parameter equal across groups."""
        of_factor = term.lhs in self.indicators
        if term.op == LOADING:
            return "loadings"
        if term.op == REGRESSION:
            return "regressions"
        if term.op == THRESHOLD:
            return "thresholds"
        is_item = plain_spelling(term.lhs) in self.n_categories
        if term.op == SCALE or (term.is_variance and is_item and self.parameterization == DELTA):
            return "scales"  # which `equal` cannot name
        if term.lhs in self.covariates:
            return "covariates"  # which `equal` cannot name
        if term.op == INTERCEPT:
            return "means" if of_factor else "intercepts"
        if term.lhs == term.rhs:
            return "lv.variances" if of_factor else "residuals"
        is_between_factors = of_factor and term.rhs in self.indicators
        return "lv.covariances" if is_between_factors else "residual.covariances"

    def is_held_equal(self, term: Term) -> bool:
        return bool(self.equal) and self.kind(term) in self.equal and not self.is_partial(term)

    def is_only_indicator(self, name: str) -> bool:
        """Whether this variable or factor measures just one factor, which has no other."""
        return [names for names in self.indicators.values() if name in names] == [[name]]

    def spelled_like(self, columns: Names) -> "Text":
        """With the variables' names typed as these columns have them."""
        return replace(
            self, terms=respelled(self.terms, columns), partial=respelled(self.partial, columns)
        )

    def ignored_variances(self, ordinal: Names) -> list[Term]:
        """The variances of these ordinal items to which the text gives a value or a label.

        Under the delta parameterisation, an item's loadings and scale factor decide its residual
        variance. Only a factor's single indicator needs a value, which must then be below 1.
        """
        if self.parameterization == THETA:
            return []
        items = {plain_spelling(name) for name in ordinal}
        return [
            term
            for term in self.terms
            if term.is_variance
            and plain_spelling(term.lhs) in items
            and (term.values or term.labels)
            and not (self.is_only_indicator(term.lhs) and any(v < 1 for v in term.values))
        ]


def check_text(text: Text) -> None:
    """Raise a ValueError for a text that describes no factor model, whatever the data."""
    indicators = text.indicators
    if not (indicators or text.regressions):
        raise ValueError("The model defines no factor. Write one: f =~ x1 + x2 + x3.")
    try:
        TopologicalSorter(indicators).prepare()
    except CycleError as error:
        factor = error.args[1][0]
        line = next(term.line for term in text.terms if (term.lhs, term.op) == (factor, LOADING))
        raise mistake(
            line, f"{visible(factor)} is its own indicator. Give each factor a name of its own."
        ) from None
    for term in text.terms:
        if term.op == REGRESSION and term.lhs == term.rhs:
            raise mistake(term.line, f"{term} regresses {visible(term.lhs)} on itself.")
        if term.op == REGRESSION and term.lhs in indicators.get(term.rhs, ()):
            raise mistake(term.line, f"{term} is already a loading. Keep one of the two.")
        if term.is_variance and any(v < 0 for v in term.values):
            raise mistake(term.line, f"the variance of {visible(term.lhs)} cannot be negative.")
        if not (term.is_variance and 0 in term.values and term.lhs in text.exogenous_factors):
            continue
        # A constant still has a part in the means, as the slope of a growth curve may.
        if all(other.key != (term.lhs, INTERCEPT, "") for other in text.terms):
            raise mistake(
                term.line,
                f"{visible(term.lhs)} has a variance of 0 and no mean, so it has no effect. "
                f"Remove it, or free its mean: {describe(term.lhs, INTERCEPT, '')}.",
            )
    _check_family_terms(text)
    if text.partial:
        _check_partial(text)
    _check_label_terms(text)


def _check_label_terms(text: Text) -> None:
    labels = {label for term in (*text.terms, *text.family_terms) for label in term.labels}
    defined: list[str] = []
    for term in text.label_terms:
        if term.op == DEFINITION:
            if (
                term.lhs in (*labels, *defined)
                or expression_in(term.lhs, term.line).operation != "label"
            ):
                raise mistake(
                    term.line, f"{visible(term.lhs)} must be a new name to be defined with :=."
                )
            defined.append(term.lhs)
    for term in text.label_terms:
        used = [
            name for side in (term.lhs, term.rhs) for name in expression_in(side, term.line).labels
        ]
        if unknown := [name for name in used if name not in (*labels, *defined)]:
            raise mistake(
                term.line,
                f"no parameter has the label {listing(unknown)}. A label goes before a *: a*x2.",
            )
    try:
        _ = text.definitions
    except CycleError as error:
        raise ValueError(f"{visible(error.args[1][0])} is defined in terms of itself.") from None
    equalities_of(text)


def equalities_of(text: Text) -> list[Equality]:
    """What the `==` lines say."""
    found, of_family = [], {label for term in text.family_terms for label in term.labels}
    defined: dict[str, Linear | None] = {}
    for name, expression in text.definitions.items():
        defined[name] = expression.as_linear(defined)
    for term in text.label_terms:
        if term.op != EQUALITY:
            continue
        linear = expression_in(f"{term.lhs} - ({term.rhs})", term.line).as_linear(defined)
        if linear is None:
            raise mistake(
                term.line,
                "nonlinear constraints are not supported. To test one, define its difference with "
                ":= and read that row of the table.",
            )
        weights, constant = linear
        if not np.isfinite([*weights.values(), constant]).all():
            raise mistake(term.line, "this constraint has a number that is not finite.")
        if weights.keys() & of_family:
            raise mistake(
                term.line,
                "== is not supported for thresholds and scale factors. Give them one label to "
                "make them equal, or a number to fix them: x1 | 0.5*t1.",
            )
        found.append(Equality(weights, -constant, term.line))
    return found


def defined_values(text: Text, table: ParameterTable, values: Array) -> Array:
    """The defined parameters (..., definitions), from the values (..., cells) of the table.

    Cells that share a label differ once standardised. As in lavaan, the first group's counts.
    """
    known: dict[str, Array] = {}
    for cell in np.argsort(table.cells.group, kind="stable"):
        if label := table.cell_labels[cell]:
            known.setdefault(label, values[..., cell])
    for name, expression in text.definitions.items():
        known[name] = np.broadcast_to(expression.evaluate(known), values.shape[:-1])
    found = np.stack([known[name] for name in text.definitions], axis=-1)
    return np.where(np.isfinite(found), found, np.nan)  # as after a division by zero


def _check_family_terms(text: Text) -> None:
    labels = {label for term in text.terms for label in term.labels if label}
    for term in text.family_terms:
        if term.op != DEGREES_OF_FREEDOM and term.lhs not in text.observed:
            raise mistake(term.line, f"{term} does not refer to an observed variable of the model.")
        if term.op == SCALE and term.lhs != term.rhs:
            raise mistake(term.line, f"{term} names two variables. A scale factor is x ~*~ x.")
        if term.op == SCALE and text.parameterization == THETA:
            raise mistake(
                term.line,
                f"{term} is not a parameter under the theta parameterisation. State the residual "
                f"variance instead: {describe(term.lhs, COVARIANCE, term.lhs)}.",
            )
        if term.op == SCALE and any(value <= 0 for value in term.values):
            raise mistake(term.line, f"the scale factor {term} must be positive.")
        if labels.intersection(term.labels):
            raise mistake(
                term.line,
                f"{term} shares a label with a loading, a covariance or an intercept. It can be "
                "equal only to thresholds and scale factors.",
            )


def _check_partial(text: Text) -> None:
    known = {term.key: term for term in _all_terms(text, cross_loadings=False)}
    order = [*text.observed, *text.indicators]
    for term in text.partial:
        stated = describe(term.lhs, term.op, term.rhs)
        if term.op == THRESHOLD and term.lhs in text.observed:
            continue  # how many it has depends on the data
        if term.key not in known:
            raise ValueError(f"partial names {stated}, which is not a parameter of the model.")
        if term.lhs != known[term.key].lhs and order.index(term.lhs) > order.index(term.rhs):
            raise ValueError(
                f"partial names {stated}, which lavaan would ignore, since the model has it in "
                f"the other order. Write {describe(term.rhs, term.op, term.lhs)}."
            )


def for_ordinal_items(text: Text, ordinal: Names) -> Text:
    """The text without what it says of these items' variances, which lavaan ignores too."""
    ignored = {term.key for term in text.ignored_variances(ordinal)}
    labels = {label for term in text.terms if term.key in ignored for label in term.labels}
    terms = []
    for term in text.terms:
        if term.key in ignored:
            term = replace(term, values=(), labels=())
        elif any(labels.intersection(term.labels)):
            raise mistake(
                term.line,
                f"{term} shares a label with the variance of an ordinal item, which is not a "
                "parameter: the loadings determine it. Drop the label.",
            )
        terms.append(term)
    return replace(text, terms=tuple(terms))


def text_table(
    text: Text,
    names: Names,
    groups: Names,
    cross_loadings: bool,
    equalities: Sequence[Equality] | None = None,
) -> ParameterTable:
    """The table in the data's units, with its variables in the order of the columns `names`.

    The covariates' moments are free here; `ParameterTable.given` fixes them at those of some data.
    Any `equalities` take the place of the text's own.
    """
    text = text.spelled_like(names)
    indicators, columns = text.indicators, [str(name).strip() for name in names]
    factors = (*indicators, *text.structural_columns)
    number = {name: i for i, name in enumerate([*columns, *factors])}  # a factor's, if it has both
    terms = _all_terms(text, cross_loadings)
    defaults = [_default_values(text, term) for term in terms]
    referable = {label for term in terms for label in term.labels if text.has_automatic_labels}

    places, values, stated, labels = [], [], [], {}
    keys: list[object] = []
    for group in range(len(groups)):
        for term, default in zip(terms, defaults):
            value = _for_group(term, term.values or (default[group > 0],), group, len(groups))
            row, column = number[term.lhs], number[term.rhs or term.lhs]
            if term.op == LOADING:
                row, column = column, row
            places.append((LOADING if term.op == REGRESSION else term.op, group, row, column))
            if label := _label(term, group, len(groups), referable):
                labels[places[-1]] = label
            # Cells with one key are equal. A label of the text's own overrides `equal`.
            key = label or (term.key, 0 if text.is_held_equal(term) else group)
            values.append(value)
            keys.append(key)
            stated.append(term)
        for name in text.structural_columns:  # each is its factor, and nothing more
            own = columns.index(name)
            for op, column, value in [
                (LOADING, number[name], 1),
                (COVARIANCE, own, 0),
                (INTERCEPT, own, 0),
            ]:
                places.append((op, group, own, column))
                values.append(float(value))
                keys.append(places[-1])
                stated.append(Term(name, op, name, text.observed[name]))
    if referable:
        _check_automatic_labels(terms)

    index, offset = _share_parameters(keys, values, stated)
    says_means = any(term.op == INTERCEPT for term in text.terms)
    table = ParameterTable(
        names=names,
        factors=factors,
        groups=groups,
        cells=Cells(*map(np.array, zip(*places))),
        index=np.array(index),
        offset=np.array(offset),
        coefficient=np.where(np.array(index) == FIXED, 0.0, 1.0),
        is_cross_loading=np.array([t.op == LOADING and t.line == UNSTATED for t in stated]),
        restricts_means=says_means or "intercepts" in text.equal or bool(text.n_categories),
        regressions=frozenset((number[term.lhs], number[term.rhs]) for term in text.regressions),
        structural_columns=tuple(map(columns.index, text.structural_columns)),
        covariates=tuple(map(columns.index, text.covariates)),
        labels=labels,
    )
    table = constrained(table, equalities_of(text) if equalities is None else equalities)
    _check_constant_factors(table)
    return table


def _check_constant_factors(table: ParameterTable) -> None:
    """A factor, or a disturbance, whose variance is fixed at 0 can have no covariance."""
    op, group, row, column = table.cells
    is_zero = table.cells.is_variance & ~table.is_nonzero & (row >= table.n_variables)
    for cell in np.flatnonzero(is_zero):
        is_own = (group == group[cell]) & ((row == row[cell]) | (column == row[cell]))
        if (own := is_own & (op == COVARIANCE) & table.is_nonzero).any():
            zeros = "; ".join(f"{a} ~~ 0*{b}" for a, _, b in table.terms(table.cells.take(own)))
            raise ValueError(
                f"{table.describe(cell)} is fixed at 0, so any covariance of that factor would be "
                f"improper. Add {visible(zeros)}."
            )


def with_family_cells(table: ParameterTable, cells: Cells, text: Text) -> ParameterTable:
    """The table with a family's cells after its own, as the text and its defaults have them."""
    text, n_groups = text.spelled_like(table.names), len(table.groups)
    unstated = [
        Term(str(lhs).strip(), op, str(rhs).strip(), UNSTATED)
        for lhs, op, rhs in table.terms(cells)
    ]
    terms = {_plain_key(term): term for term in unstated}
    for term in (*text.family_terms, *(one for one in text.partial if one.op == THRESHOLD)):
        if (key := _plain_key(term)) not in terms:
            known = [own.rhs for name, own in terms.items() if name[:2] == key[:2]]
            problem = f"there is no {term}: that variable has {listing(known) or 'none'}."
            if term in text.family_terms:
                raise mistake(term.line, problem)
            raise ValueError(f"In partial, {problem}")
        if term in text.family_terms:
            terms[key] = replace(term, lhs=terms[key].lhs, rhs=terms[key].rhs)

    ordered, values, labels = [terms[_plain_key(term)] for term in unstated], [], {}
    keys: list[object] = []
    for term, place in zip(ordered, zip(*(part.tolist() for part in cells))):
        group = place[1]
        default = _default_values(text, term)[group > 0]
        values.append(_for_group(term, term.values or (default,), group, n_groups))
        if label := _for_group(term, term.labels or ("",), group, n_groups):
            labels[place] = label
        keys.append(label or (term.key, 0 if text.is_held_equal(term) else group))
    index, offset = map(np.array, _share_parameters(keys, values, ordered))
    return replace(table.with_cells(cells, index, offset), labels={**table.labels, **labels})


def _plain_key(term: Term) -> tuple[str, str, str]:
    return plain_spelling(term.lhs), term.op, plain_spelling(term.rhs)


def _all_terms(text: Text, cross_loadings: bool) -> list[Term]:
    """The stated terms, then those that the defaults add, in lavaan's order."""
    terms = {term.key: term for term in text.terms}
    for lhs, op, rhs in _unstated(text, cross_loadings):
        term = Term(lhs, op, rhs, UNSTATED)
        terms.setdefault(term.key, term)
    return list(terms.values())


def _unstated(text: Text, cross_loadings: bool) -> Iterator[tuple[str, str, str]]:
    indicators, observed = text.indicators, text.observed
    measures = text.all_indicators
    if cross_loadings:
        for factor, names in indicators.items():
            if any(name in observed for name in names):
                yield from ((factor, LOADING, name) for name in observed if name in measures)
    for name in [*observed, *indicators]:
        yield name, COVARIANCE, name
    for covarying in (text.exogenous_factors, text.covarying_outcomes, text.covariates):
        yield from ((first, COVARIANCE, second) for first, second in combinations(covarying, 2))
    for name in [*observed, *indicators]:
        yield name, INTERCEPT, ""


def _default_values(text: Text, term: Term) -> tuple[float, float]:
    """A term's value in the first group and in the others, if the text gives it none."""
    indicators = text.indicators
    if term.op == LOADING:
        if indicators[term.lhs][0] != term.rhs or text.unit_variance:
            return FREE, FREE
        # A marker that `partial` names leaves the later groups' scale to the equal loadings.
        is_released = "loadings" in text.equal and text.is_partial(term)
        return 1.0, FREE if is_released else 1.0
    has_unit_variance = term.is_variance and term.lhs in indicators and text.unit_variance
    if term.line != UNSTATED:
        # Naming or labelling a factor's variance does not free it, in any group; NA does.
        return (1.0, 1.0) if has_unit_variance else (FREE, FREE)
    if n_categories := text.n_categories.get(plain_spelling(term.lhs)):
        # One equal threshold carries the first group's origin to the others, and two its unit.
        n_equal = n_categories - 1 if "thresholds" in text.equal else 0
        if term.op == INTERCEPT:
            return 0.0, FREE if n_equal else 0.0
        if term.is_variance if text.parameterization == THETA else term.op == SCALE:
            return 1.0, FREE if n_equal > 1 else 1.0
    if text.orthogonal and text.kind(term) == "lv.covariances":
        return 0.0, 0.0
    if term.op == INTERCEPT and term.lhs in indicators:
        # Equal intercepts identify the means of the factors that have observed indicators.
        is_measured = any(name not in indicators for name in indicators[term.lhs])
        if is_measured and "intercepts" in text.equal and "means" not in text.equal:
            return 0.0, FREE
        return 0.0, 0.0
    # A factor's only indicator is the factor itself, and so has no variance of its own.
    is_only = term.is_variance and text.is_only_indicator(term.lhs)
    if has_unit_variance:
        # Equal loadings carry the first group's scale to the others.
        scaled = "loadings" in text.equal and "lv.variances" not in text.equal
        value = 0.0 if is_only else 1.0
        return value, FREE if scaled else value
    return (0.0, 0.0) if is_only else (FREE, FREE)


def _for_group[T](term: Term, entries: Sequence[T], group: int, n_groups: int) -> T:
    if len(entries) not in (1, n_groups):
        raise mistake(
            term.line,
            f"c(…) has {len(entries)} entries for {term}, but the "
            f"data have {count(n_groups, 'group')}. Give one for each, and name their column "
            "with group=.",
        )
    return entries[group if len(entries) > 1 else 0]


def _label(term: Term, group: int, n_groups: int, stated_labels: set[str]) -> str:
    """The term's own label; or lavaan's for it, such as f=~x2, if another term uses that."""
    if term.labels and (label := _for_group(term, term.labels, group, n_groups)):
        return label
    automatic = _automatic_label(term) + (f".g{group + 1}" if group else "")
    return automatic if automatic in stated_labels else ""


def _automatic_label(term: Term) -> str:
    return "".join((term.lhs + term.op + term.rhs).split())


def _check_automatic_labels(terms: list[Term]) -> None:
    """lavaan would take a mistyped one for a new label, and hold nothing equal."""
    automatic = {_automatic_label(term) for term in terms if not term.labels}
    for term in terms:
        for label in term.labels:
            if "~" in label and re.sub(r"\.g\d+$", "", label) not in automatic:
                raise mistake(
                    term.line,
                    f"{label!r} names no parameter, or one that already has a label of its own. "
                    "To make parameters equal, give them one label: a*x2 + a*x3.",
                )


def _share_parameters(
    keys: list[object], values: list[float], terms: list[Term]
) -> tuple[list[int], list[float]]:
    """Each cell's index and offset. A cell that is equal to a fixed one is fixed too."""
    fixed: dict[object, float] = {}
    for key, value, term in zip(keys, values, terms):
        if not math.isnan(value) and fixed.setdefault(key, value) != value:
            raise mistake(
                term.line,
                f"{term} is fixed at {value:g}, and also equal "
                f"to a parameter fixed at {fixed[key]:g}. Drop the equality or one of the values.",
            )
    numbers: dict[object, int] = {}
    index = [FIXED if key in fixed else numbers.setdefault(key, len(numbers)) for key in keys]
    return index, [fixed.get(key, 0.0) for key in keys]
