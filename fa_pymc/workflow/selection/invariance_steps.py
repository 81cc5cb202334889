"""The model at each step of invariance, written out in lavaan's syntax.

Groups and occasions are treated alike. A parameter has a counterpart in every group and at every
occasion. A step gives them all one label, and then frees, everywhere but in the first group and at
the first occasion, each value that was fixed only for want of that equality.

In `fit`, as in lavaan, a label or a fixed value holds in all the groups at once, which would tie
them before any step asked for it. Here a label holds within a group and an occasion.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from math import isnan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.display import listing, visible
from fa_pymc.optimize.blocks import used_columns
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.syntax import (
    COVARIANCE,
    DEGREES_OF_FREEDOM,
    INTERCEPT,
    LOADING,
    NU,
    SCALE,
    THRESHOLD,
    Term,
    inside_r_string,
)
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.terms import DELTA, FREE, THETA, UNSTATED, Text, equalities_of, text_table
from fa_pymc.workflow.selection.occasions import Occasions

type Key = tuple[str, str, str]

# Equal thresholds set the origin of an item's latent response, and two of them its unit too. So it
# takes three to leave anything to test (Wu and Estabrook, 2016).
SET_THE_UNIT = 2


class Parameter(NamedTuple):
    """A term of the configural model, with a value and a label for each group.

    `first` is the key of its counterpart at the first occasion, and `kind` what `equal=` calls it.
    """

    term: Term
    occasion: int
    first: Key
    kind: str

    @property
    def item(self) -> str:
        """The indicator that it belongs to, as named at the first occasion."""
        return self.first[2] if self.term.op == LOADING else self.first[0]

    @property
    def is_fixed(self) -> bool:
        return not isnan(self.term.values[0])

    def __str__(self) -> str:
        return _written(*self.first)


class Constraint(NamedTuple):
    """A line with `==`, in one group and at one occasion."""

    weights: dict[Key, float]
    total: float
    group: int
    occasion: int


@dataclass(frozen=True, eq=False)
class StepModel:
    """The configural model, with the kinds of parameters in `equal` held equal.

    Attributes
    ----------
    ordinal : frozenset
        The ordinal items.
    asked : dict
        For each column, whether each group has any value of it.
    partial : frozenset
        The `first` keys of the parameters that are never held equal.
    codings : tuple
        Those `constraints` that only set a factor's unit or origin, as effects coding does.
    tied : frozenset
        The binary items whose residual variances are equal as soon as their intercepts are.
    """

    base: FactorModel
    parameters: tuple[Parameter, ...]
    constraints: tuple[Constraint, ...]
    ordinal: frozenset[str]
    asked: dict[str, Array]
    partial: frozenset[Key]
    has_mean: bool
    codings: tuple[Constraint, ...] = ()
    equal: tuple[str, ...] = ()
    tied: frozenset[str] = frozenset()

    @classmethod
    def configural(cls, data: GroupedMoments, model: FactorModel, waves: Any) -> "StepModel":
        names = data.pooled.names
        text = model.as_text(names).spelled_like(names)
        occasions = Occasions.of(waves, text)
        text = replace(text, terms=(*text.terms, *occasions.covariances(text)), equal=())
        thresholds, ordinal = _thresholds(data, occasions)
        parameters = (*_structural(data, text, occasions, ordinal), *thresholds)
        columns = [str(name).strip() for name in names]
        asked = dict(zip(columns, data.is_asked.T))
        parameters = _with_markers_that_all_were_asked(parameters, asked)
        constraints = _constraints(text, parameters, len(data.groups))
        named = {term.key for term in text.partial}
        partial = frozenset(
            one.first
            for one in parameters
            if one.term.key in named or len(set(one.term.labels)) > 1
        )
        step = cls(model, parameters, constraints, ordinal, asked, partial, data.pooled.has_mean)
        if not constraints:
            return step
        table = step.model().table(names, data.labels)
        coded = [{*step.cells(table, coding.cells)} for coding in table.codings]
        codings = [one for one in constraints if {(k, one.group) for k in one.weights} in coded]
        return replace(step, codings=tuple(codings))

    @property
    def across(self) -> str:
        """What is compared, in the plural."""
        has_occasions = any(one.occasion for one in self.parameters)
        return " and ".join(["groups"] * (self.n_groups > 1) + ["occasions"] * has_occasions)

    @property
    def n_groups(self) -> int:
        return len(self.parameters[0].term.values)

    def cells(self, table: ParameterTable, chosen: Any = slice(None)) -> list[tuple[Key, int]]:
        """The key and the group of these cells of the model's table."""
        cells = table.cells.take(chosen)
        return [(_term(*named).key, int(g)) for named, g in zip(table.terms(cells), cells.group)]

    def estimates(self, table: pd.DataFrame) -> pd.DataFrame:
        """A fit's rows for the `parameters`, with their `first`, `item` and `occasion`."""
        of_key, rows = {one.term.key: one for one in self.parameters}, []
        for row in table.to_dict("records"):
            if one := of_key.get(_term(row["lhs"], row["op"], row["rhs"]).key):
                own = {"first": one.first, "item": one.item, "occasion": one.occasion}
                rows.append({"group": "", **row, **own})
        return pd.DataFrame(rows)

    # What is held equal.

    @cached_property
    def compared(self) -> dict[Key, list[Parameter]]:
        """Each parameter that exists in several groups or at several occasions, by `first`."""
        found: dict[Key, list[Parameter]] = {}
        for one in self.parameters:
            found.setdefault(one.first, []).append(one)
        return {
            key: own for key, own in found.items() if own[0].kind and len(self._places(own)) > 1
        }

    def _places(self, counterparts: list[Parameter]) -> list[tuple[int, int]]:
        """The groups and occasions in which there are data on a parameter, in order."""
        return [
            (group, one.occasion)
            for group, one in product(range(self.n_groups), counterparts)
            if self._is_asked(one.term, group)
        ]

    def _is_asked(self, term: Term, group: int) -> bool:
        return all(self.asked[name][group] for name in (term.lhs, term.rhs) if name in self.asked)

    @cached_property
    def joined(self) -> dict[Key, Key]:
        """One key for all the parameters that a label or `==` joins: they are freed together."""
        first = {one.term.key: one.first for one in self.parameters}
        sets = [[first[key] for key, _ in own] for own in self._by_label]
        sets += [
            [first[key] for key in one.weights]
            for one in self.constraints
            if one not in self.codings
        ]
        return _representatives(first.values(), sets)

    @cached_property
    def _by_label(self) -> list[list[tuple[Key, int]]]:
        found: dict[Any, list[tuple[Key, int]]] = {}
        for one in self.parameters:
            for group, label in enumerate(one.term.labels):
                if label:
                    found.setdefault((label, group, one.occasion), []).append((one.term.key, group))
        return list(found.values())

    @cached_property
    def freed(self) -> list[Parameter]:
        """Those that the steps so far would hold equal, but for `partial`."""
        freed = {self.joined[key] for key in self.partial}
        firsts = (own[0] for own in self.compared.values() if self._is_due(own[0]))
        return [one for one in firsts if self.joined[one.first] in freed]

    def _is_due(self, one: Parameter) -> bool:
        return one.kind in self.equal or (one.kind == "residuals" and one.item in self.tied)

    @cached_property
    def n_thresholds(self) -> dict[str, int]:
        """How many of its thresholds each ordinal item that is compared has equal."""
        firsts = [own[0] for own in self.compared.values() if own[0].item in self.ordinal]
        found = dict.fromkeys((one.item for one in firsts), 0)
        for one in firsts:
            if one.kind == "thresholds" and one.kind in self.equal and one not in self.freed:
                found[one.item] += 1
        return found

    @cached_property
    def held(self) -> dict[Key, Parameter]:
        """The parameters that are equal, by `first`.

        Fewer than two equal thresholds do not set an item's unit. Equal loadings would then say
        that its residual variances are equal, so they wait for the step of the intercepts.
        """
        freed, found = {one.first for one in self.freed}, {}
        for key, (one, *_) in self.compared.items():
            waits = one.kind == "loadings" and self.n_thresholds.get(one.item) in (0, 1)
            waits &= "intercepts" not in self.equal
            if self._is_due(one) and key not in freed and not waits:
                found[key] = one
        return found

    def waiting(self, kind: str) -> list[str]:
        """The ordinal items with too few equal thresholds for a test of this kind by itself."""
        most = {"thresholds": SET_THE_UNIT, "loadings": 1}.get(kind, 0)
        return [item for item, n_equal in self.n_thresholds.items() if 0 < n_equal <= most]

    @property
    def distinct(self) -> list[Parameter]:
        """Those that are held equal. An item's one equal threshold stands for its intercept."""
        binary = self.waiting("loadings")
        return [p for p in self.held.values() if p.kind != "intercepts" or p.item not in binary]

    def tested(self) -> list[Parameter]:
        """The parameters that can make this step fail: its own, and those that were waiting."""
        newest = self.equal[-1]
        return [
            one
            for one in self.distinct
            if one.item not in self.waiting(newest)
            and (one.kind == newest or one.item in (*self.waiting(one.kind), *self.tied))
        ]

    def untested_factors(self, kind: str) -> list[str]:
        """The factors with only one loading, or intercept, left equal once the others are freed.

        That one only carries the factor's unit, or origin, to the other groups.
        """
        found = []
        for factor in self._loadings if kind in ("loadings", "intercepts") else ():
            own = self._loadings[factor] if kind == "loadings" else self._intercepts(factor)
            is_waiting = any(one.item in self.waiting(kind) for one in own)
            if any(one in self.freed for one in own) and self._n_held(own) < 2 and not is_waiting:
                found += [one.term.lhs for one in self.compared[factor, COVARIANCE, factor]]
        return found

    # What that frees.

    @cached_property
    def _loadings(self) -> dict[str, list[Parameter]]:
        found: dict[str, list[Parameter]] = {}
        for one in self.parameters:
            if one.term.op == LOADING and one.term.key == one.first:
                found.setdefault(one.term.lhs, []).append(one)
        return found

    def _intercepts(self, factor: str) -> list[Parameter]:
        keys = [(one.item, INTERCEPT, "") for one in self._loadings[factor]]
        own = [self.compared[key][0] for key in keys if key in self.compared]
        return [one for one in own if one.kind == "intercepts"]

    def _n_held(self, parameters: list[Parameter]) -> int:
        """An ordinal item's intercept says nothing unless some threshold is equal."""
        return sum(
            one.first in self.held
            and (one.kind != "intercepts" or self.n_thresholds.get(one.item, 1) > 0)
            for one in parameters
        )

    def is_released(self, one: Parameter) -> bool:
        """Whether a fixed value only sets a unit or an origin, which equalities now carry over.

        Otherwise `f ~~ 1*f` would make the metric step a test of equal factor variances as well.
        """
        if not one.is_fixed or one.first in self.held or one.first not in self.compared:
            return False
        name, op, value = one.first[0], one.term.op, one.term.values[0]
        if name in self.ordinal:
            if op == INTERCEPT:
                return self.n_thresholds[name] > 0
            return value == 1 and any(map(self._has_unit, [name, *self._loading_beside(name)]))
        if op == INTERCEPT:
            return any(self._sets_origin(one, factor) for factor in self._loadings)
        if name not in self._loadings or not (value and self._n_held(self._loadings[name])):
            return False
        markers = [m.first for m in self._loadings[name] if m.is_fixed and m.term.values[0]]
        return markers == ([one.first] if op == LOADING else [])

    def _has_unit(self, item: str) -> bool:
        n_equal = self.n_thresholds.get(item, SET_THE_UNIT)
        return n_equal + ((item, INTERCEPT, "") in self.held) >= SET_THE_UNIT

    def _loading_beside(self, item: str) -> list[str]:
        """The items that can hand a unit on to this one, by equal loadings on the same factor."""
        held = ([p.item for p in own if p.first in self.held] for own in self._loadings.values())
        return [other for items in held if item in items for other in items]

    @property
    def binary_factors(self) -> dict[str, list[str]]:
        """The factors whose items are all ordinal, with under two equal thresholds; and those."""
        found = {}
        for factor, loadings in self._loadings.items():
            items = [one.item for one in loadings if one.first in self.compared]
            if items and all(self.n_thresholds.get(item) in (0, 1) for item in items):
                found[factor] = items
        return found

    def _sets_origin(self, one: Parameter, factor: str) -> bool:
        intercepts = self._intercepts(factor)
        means = self.compared.get((factor, INTERCEPT, ""), [])[:1]
        fixed = [
            m.first for m in (*means, *intercepts) if m.is_fixed and m.item not in self.ordinal
        ]
        return fixed == [one.first] and self._n_held(intercepts) > 0

    # The model itself.

    def model(self, only_group: int | None = None) -> FactorModel:
        """An ordinary model; with `only_group`, that of one group, to be fitted by itself.

        Only the theta parameterisation can hold ordinal items' residual variances equal.
        """
        groups = range(self.n_groups) if only_group is None else [only_group]
        is_theta = bool(self.tied) or (bool(self.ordinal) and "residuals" in self.equal)
        labels, lines, factors = self._labels(), [], set[str]()
        for one in self.parameters:
            term, values = one.term, list(one.term.values)
            if term.op == INTERCEPT and not self.has_mean:
                continue
            if only_group is not None and not self._is_asked(term, only_group):
                continue
            if self.is_released(one):
                for group, occasion in self._places(self.compared[one.first])[1:]:
                    values[group] = FREE if occasion == one.occasion else values[group]
            if term.is_variance and term.lhs in self.ordinal and term.values[0] == 1:
                term = term if is_theta else replace(term, op=SCALE)
            numbers = [
                "NA" if isnan(values[g]) else repr(values[g]).removesuffix(".0") for g in groups
            ]
            own = [labels.get((one.term.key, group), '""') for group in groups]
            is_first = term.op == LOADING and term.lhs not in factors  # which is fixed by default
            is_own_scale = term.lhs in self.ordinal and term.op != THRESHOLD
            modifiers = [numbers] if is_first or is_own_scale or set(numbers) != {"NA"} else []
            modifiers += [own] if set(own) != {'""'} else []
            factors |= {term.lhs} if is_first else set()
            if modifiers or term.op != THRESHOLD:
                lines.append(_written(term.lhs, term.op, term.rhs, modifiers))
        for constraint in self._constraints_in_force():
            if constraint.group in groups:
                summands = (
                    f"{w!r}*{labels[k, constraint.group]}" for k, w in constraint.weights.items()
                )
                lines.append(f"{' + '.join(summands)} == {constraint.total!r}")
        of_family = self.base.family_terms
        lines += [f"{NU} == {t.values[0]!r}" for t in of_family if t.op == DEGREES_OF_FREEDOM]
        items = [name for name in self.ordinal if self.asked[name][groups].any()]
        return FactorModel(
            "\n".join(lines),
            group=self.base.group if only_group is None else None,
            ordinal=items or False,
            family=self.base.family,
            parameterization=THETA if is_theta else DELTA,
        )

    def _constraints_in_force(self) -> list[Constraint]:
        """Once any of a coding's parameters is equal, the first coding serves for all."""
        first = {one.term.key: one.first for one in self.parameters}
        return [
            one
            for one in self.constraints
            if not (one.group or one.occasion)
            or one not in self.codings
            or not any(first[key] in self.held for key in one.weights)
        ]

    def _labels(self) -> dict[tuple[Key, int], str]:
        """By key and group, for the parameters that are equal to others or in a constraint."""
        sets = self._by_label + [
            [(one.term.key, group) for one in self.compared[key] for group in range(self.n_groups)]
            for key, held in self.held.items()
            if not all(not isnan(value) for value in held.term.values)
        ]
        shared = _representatives((cell for own in sets for cell in own), sets)
        numbers = {cell: n for n, cell in enumerate(dict.fromkeys(shared.values()), start=1)}
        return {cell: f"p{numbers[representative]}" for cell, representative in shared.items()}

    def releases(self, table: ParameterTable, among: Iterable[Parameter]) -> dict[Parameter, Array]:
        """For each that `partial` could free, how the new parameters (cells, m) move the cells."""
        of_key = {one.term.key: one for one in self.parameters}
        cells_of: dict[Key, dict[tuple[int, int], list[int]]] = {}
        for cell, (key, group) in enumerate(self.cells(table)):
            if (one := of_key.get(key)) and self._is_asked(one.term, group):
                places = cells_of.setdefault(self.joined[one.first], {})
                places.setdefault((group, one.occasion), []).append(cell)
        found = {}
        for one in among:
            moves = []
            for _, cells in sorted(cells_of.pop(self.joined[one.first], {}).items())[1:]:
                slopes = used_columns(table.jacobian(np.array(cells)))[1]
                own, is_fixed = [*slopes.T[slopes.any(axis=0)]], ~table.is_free[cells]
                own += [is_fixed] if is_fixed.any() and self._can_free(one) else []
                moves += [np.bincount(cells, move, len(table.index)) for move in own]
            if moves:
                found[one] = np.column_stack(moves)
        return found

    def _can_free(self, one: Parameter) -> bool:
        if not one.is_fixed or (one.item in self.ordinal and one.kind != "loadings"):
            return True
        return replace(self, partial=self.partial | {one.first}).is_released(one)


def with_covariances_over_time(model: FactorModel, waves: Any) -> FactorModel:
    """The model with the covariances that `waves` adds to every step."""
    added = Occasions.of(waves, model.text).covariances(model.text)
    lines = [inside_r_string(model.definition), *(_written(t.lhs, t.op, t.rhs) for t in added)]
    return replace(model, definition="\n".join(lines)) if added else model


def why_untestable(model: FactorModel) -> str:
    """Why the steps do not apply to this model; empty if they do."""
    if not model.is_text:
        return "" if model.group is not None else "Invariance over time needs model syntax."
    text = model.text
    n_groups = max(len(term.labels) or 1 for term in text.terms)
    labelled = [term.labels for term in text.terms if term.labels]
    by_group = [{own[group % len(own)] for own in labelled} for group in range(n_groups)]
    for equality in equalities_of(text):
        if not any(equality.weights.keys() <= own for own in by_group):
            return (
                f"invariance decides itself what is equal across the groups, but the == on line "
                f"{equality.line} joins labels of different groups. Drop it, or fit each step "
                "with equal=."
            )
    if stated := [t for t in text.family_terms if t.is_restriction and t.op != DEGREES_OF_FREEDOM]:
        return f"invariance sets the thresholds and scale factors itself. Drop {listing(stated)}."
    # The steps would take these columns' intercepts and variances for indicators'.
    outcomes = {term.lhs for term in text.regressions} - text.all_indicators - {*text.indicators}
    others = (outcomes | {*text.structural_columns}) - {*text.covariates}
    if not others:
        return ""
    return (
        "Invariance is tested for factors, their indicators and exogenous covariates, but the "
        f"model has more in {listing(sorted(others))}. Test its measurement part alone, or "
        "compare models with different equal=."
    )


def _structural(
    data: GroupedMoments, text: Text, occasions: Occasions, ordinal: frozenset[str]
) -> list[Parameter]:
    """Every parameter of μ and Σ. An ordinal item has the intercept 0 and the unit 1."""
    table = text_table(replace(text, family_terms=()), data.pooled.names, data.labels, False, [])
    table = table.take(table.cells.is_structural & ~table.is_implicit & ~table.is_given)
    values = np.where(table.is_free, FREE, table.offset).reshape(len(data.groups), -1).T.tolist()
    labels = np.reshape(table.cell_labels, (len(data.groups), -1)).T.tolist()
    found: dict[Key, Parameter] = {}
    for named, own_values, own_labels in zip(table.terms(table.cells), values, labels):
        term = _term(*named)
        if term.lhs in ordinal and (term.op == INTERCEPT or term.is_variance):
            is_error_free = term.is_variance and text.is_only_indicator(term.lhs)
            if not (is_error_free and own_values[0] < 1):
                own_values, own_labels = [float(term.is_variance)] * len(own_values), [""]
        if "~" in own_labels[0]:  # lavaan's own label, such as f=~x2, is for the first group
            own_labels = own_labels[:1]
        own_labels = own_labels * (len(own_values) // len(own_labels))
        term = replace(term, values=tuple(own_values), labels=tuple(own_labels))
        is_compared = term.op in (LOADING, INTERCEPT) or term.is_variance
        occasion, first = occasions.locate(term)
        kind = text.kind(term) if is_compared else ""
        found[term.key] = Parameter(term, occasion, first if kind else term.key, kind)
    for one in found.values():
        if repr(one.term.values) != repr(found[one.first].term.values):  # repr, since NaN ≠ NaN
            raise ValueError(
                f"Each occasion needs the same model, but {one.term} is not fixed or freed as "
                f"{found[one.first].term} is. State both alike, or neither: the steps free what "
                "equal parameters identify."
            )
    return list(found.values())


def _thresholds(
    data: GroupedMoments, occasions: Occasions
) -> tuple[list[Parameter], frozenset[str]]:
    """The thresholds between two categories that are observed in every group and at every occasion.

    Next to an empty category, a threshold has no counterpart, and stays free.
    """
    if data.items is None:
        return [], frozenset()
    items, n_groups = data.items, len(data.groups)
    categories, shared = {}, dict[str, set[Any]]()
    for column, (name, own) in enumerate(zip(items.coding.names, items.coding.categories)):
        name = str(name).strip()
        categories[name] = own
        for group in range(n_groups if own else 0):
            answers = items.of_group(group).values[:, column]
            if used := [own[int(code)] for code in np.unique(answers[answers >= 0])]:
                pairs = {*pairwise(used)} & {*pairwise(own)}
                shared[occasions.first(name)] = shared.get(occasions.first(name), pairs) & pairs
    found = []
    for name, own in categories.items():
        first = occasions.first(name)
        if bool(own) != bool(categories[first]):
            raise ValueError(
                f"{visible(first)} and {visible(name)} are one item, but only one of them is taken "
                "as ordinal. Give ordinal= both, or neither."
            )
        for number, pair in enumerate(pairwise(own), start=1):
            if pair in shared[first]:
                term = Term(name, THRESHOLD, f"t{number}", 1, (FREE,) * n_groups, ("",) * n_groups)
                key = first, THRESHOLD, f"t{list(categories[first]).index(pair[0]) + 1}"
                found.append(Parameter(term, occasions.number(name), key, "thresholds"))
    return found, frozenset(name for name, own in categories.items() if own)


def _with_markers_that_all_were_asked(
    parameters: tuple[Parameter, ...], asked: dict[str, Array]
) -> tuple[Parameter, ...]:
    """A marker that some group was not asked hands its value on to an indicator that all were."""
    loadings = [one for one in parameters if one.term.op == LOADING]
    lacking = {one.first for one in loadings if not asked.get(one.term.rhs, np.True_).all()}
    values: dict[Key, tuple[float, ...]] = {}
    for marker in loadings:
        own = [one for one in loadings if one.term.lhs == marker.term.lhs]
        others = [one for one in own if one.first not in lacking]
        if marker.first in lacking and others and [m for m in own if m.is_fixed] == [marker]:
            values |= {marker.first: others[0].term.values, others[0].first: marker.term.values}
    return tuple(
        one._replace(term=replace(one.term, values=values.get(one.first, one.term.values)))
        for one in parameters
    )


def _constraints(
    text: Text, parameters: tuple[Parameter, ...], n_groups: int
) -> tuple[Constraint, ...]:
    found = []
    for equality in equalities_of(text):
        own = []
        for group, occasion in product(range(n_groups), {one.occasion for one in parameters}):
            keys = {p.term.labels[group]: p.term.key for p in parameters if p.occasion == occasion}
            if equality.weights.keys() <= keys.keys():
                weights = {keys[label]: float(w) for label, w in equality.weights.items()}
                own.append(Constraint(weights, float(equality.total), group, occasion))
        if not own:
            raise ValueError(
                f"invariance decides itself what is equal over time, but the == on line "
                f"{equality.line} joins labels of different occasions. Drop it."
            )
        found += own
    return tuple(found)


def _representatives[T: Hashable](members: Iterable[T], sets: Iterable[list[T]]) -> dict[T, T]:
    """One for all the members that are connected by overlapping sets."""
    from scipy.cluster.hierarchy import DisjointSet

    connected = DisjointSet(members)
    for own in sets:
        for other in own[1:]:
            connected.merge(own[0], other)
    return {member: connected[member] for member in connected}


def _term(lhs: Any, op: str, rhs: Any) -> Term:
    return Term(str(lhs).strip(), op, str(rhs).strip(), UNSTATED)


def _written(lhs: str, op: str, rhs: str, modifiers: Iterable[list[str]] = ()) -> str:
    """A line that parses. Each modifier has an entry for each group."""
    op, right = ("~", "1") if op == INTERCEPT else (op, _quoted(rhs))
    entries = [own[0] if len(set(own)) == 1 else f"c({', '.join(own)})" for own in modifiers]
    return f"{_quoted(lhs)} {op} {' + '.join(f'{one}*{right}' for one in entries) or right}"


def _quoted(name: str) -> str:
    if not name.isdigit() and all(letter.isalnum() or letter in "._ " for letter in name):
        return name
    return f'"{name}"' if "`" in name else f"`{name}`"
