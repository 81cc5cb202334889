"""`FactorModel`: the one description of a model, without data."""

import difflib
import json
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array, Names, as_integer, as_names, positions
from fa_pymc.spec.point import factor_names
from fa_pymc.spec.syntax import (
    COVARIANCE,
    DEFINITION,
    DEGREES_OF_FREEDOM,
    EQUALITY,
    INTERCEPT,
    LOADING,
    SCALE,
    STRUCTURAL,
    THRESHOLD,
    Term,
    merged,
    mistake,
    parse,
    plain_spelling,
    respelled,
    statements,
)
from fa_pymc.spec.table import ParameterTable, pattern_table
from fa_pymc.spec.terms import (
    DELTA,
    FREE,
    KINDS,
    PARAMETERIZATIONS,
    THETA,
    Text,
    check_text,
    defined_values,
    for_ordinal_items,
    text_table,
)

FAMILIES = ("normal", "student")
SYNTAX_VERSION = 2  # saved with a model, so that its syntax keeps the meaning that it had


@dataclass(frozen=True, eq=False, repr=False)
class FactorModel(display.Printable):
    """A factor model, described without data. Every function that takes `model` takes one.

    Parameters
    ----------
    definition : int, str, or boolean array or DataFrame (p, k)
        A number of factors, for the exploratory model. Or a model in lavaan's syntax, which means
        what it means in `cfa()`. Or a pattern, False where a loading is zero, for uncorrelated
        factors of variance 1; a DataFrame's labels name the variables and the factors.
    unit_variance : bool
        With syntax: fix each factor's variance at 1, and not its first loading. This is `std.lv`.
    orthogonal : bool
        With syntax: fix at 0 the factor covariances that the model does not state.
    group : str, optional
        The column that holds each observation's group. Groups are taken in order of appearance.
    equal : sequence of str
        What is equal across the groups: "loadings", "thresholds", "intercepts", "residuals", or
        lavaan's "residual.covariances", "lv.variances", "lv.covariances", "means" and
        "regressions".
    partial : sequence of str
        Parameters that `equal` leaves free, such as "visual =~ x2", "x3 ~ 1" or "x4 | t1".
    ordinal : "auto", bool or list of columns
        Which variables are ordered categories of a normal latent response. "auto" takes booleans
        and ordered Categoricals. It takes columns with at most four values, if at least half are
        such. It takes scales of up to eleven points too, if floor effects, ceiling effects or
        skewness would bias the results of treating them as continuous.
    parameterization : {"delta", "theta"}
        What gives an ordinal item's latent response its unit, as in lavaan: a variance of 1, or a
        residual variance of 1. Only "theta" can hold such residual variances equal.
    family : {"normal", "student"}
        "student" takes the observations to be multivariate t, for heavy tails. Σ is then their
        scale matrix. Their degrees of freedom ν are estimated, one value for all groups, unless a
        line such as `nu == 4` fixes it.
    """

    definition: Any
    _: KW_ONLY
    unit_variance: bool = False
    orthogonal: bool = False
    group: Any = None
    equal: Sequence[str] = ()
    partial: Sequence[str] = ()
    ordinal: Any = "auto"
    parameterization: str = DELTA
    family: str = "normal"

    _syntax_version = SYNTAX_VERSION

    def __post_init__(self) -> None:
        object.__setattr__(self, "definition", _as_definition(self.definition))
        object.__setattr__(self, "unit_variance", bool(self.unit_variance))
        object.__setattr__(self, "orthogonal", bool(self.orthogonal))
        object.__setattr__(self, "equal", _as_words(self.equal, "equal"))
        object.__setattr__(self, "partial", _as_words(self.partial, "partial"))
        object.__setattr__(self, "ordinal", _as_ordinal(self.ordinal))
        if unknown := [kind for kind in self.equal if kind not in KINDS]:
            raise ValueError(
                f"equal takes {display.listing(KINDS)}; got {display.listing(unknown)}."
            )
        if self.equal and self.group is None:
            raise ValueError("equal holds parameters equal across groups: name them with group=.")
        if self.group is not None and self.is_exploratory:
            raise ValueError(
                "Groups need model syntax or a loading pattern, since an exploratory model does "
                "not match factors across groups. To explore, fit each group by itself."
            )
        if self.parameterization not in PARAMETERIZATIONS:
            raise ValueError(
                f"parameterization must be 'delta' or 'theta'; got {self.parameterization!r}."
            )
        if self.parameterization == THETA and not self.is_text and self.group is None:
            raise ValueError(
                "The theta parameterisation needs model syntax, or groups. The loadings of any "
                "other model are for latent responses of variance 1."
            )
        if self.family not in FAMILIES:
            raise ValueError(f"family must be one of {display.listing(FAMILIES)}.")
        if self.is_text:
            self._check_text()

    def _check_text(self) -> None:
        check_text(self.text)

    @property
    def is_text(self) -> bool:
        return isinstance(self.definition, str)

    @property
    def is_exploratory(self) -> bool:
        """Whether every loading is free, so that the factors can be rotated."""
        if isinstance(self.definition, pd.DataFrame):
            return bool(self.definition.to_numpy().all())
        return not self.is_text

    @property
    def factors(self) -> Names:
        """The factors' names: the user's, or F1, F2, … Any `structural_columns` follow them."""
        if isinstance(self.definition, pd.DataFrame):
            return tuple(self.definition.columns)
        if self.is_text:
            return (*self.text.indicators, *self.text.structural_columns)
        return tuple(factor_names(self.definition))

    @property
    def latent_factors(self) -> Names:
        """`factors` without the structural columns: those that results list."""
        return tuple(self.text.indicators) if self.is_text else self.factors

    @property
    def structural_columns(self) -> Names:
        """The columns that predict or covary with a factor. Each is represented by a factor."""
        return tuple(self.text.structural_columns) if self.is_text else ()

    @property
    def covariates(self) -> Names:
        """The exogenous columns, which are taken as given."""
        return tuple(self.text.covariates) if self.is_text else ()

    @property
    def definitions(self) -> Names:
        """The names of the defined parameters."""
        return tuple(self.text.definitions) if self.is_text else ()

    def defined(self, table: ParameterTable, values: Array) -> Array:
        """The defined parameters (..., definitions), from the values (..., cells) of the table."""
        return defined_values(self.text, table, values) if self.definitions else values[..., :0]

    @property
    def n_factors(self) -> int:
        return self.definition if isinstance(self.definition, int) else len(self.factors)

    @cached_property
    def text(self) -> Text:
        text = self._with_options(parse(self.definition), self.unit_variance)
        if self.ordinal is True:
            return for_ordinal_items(text, tuple(text.observed))
        if isinstance(self.ordinal, tuple):
            return for_ordinal_items(text, self.ordinal)
        return text

    @property
    def family_terms(self) -> tuple[Term, ...]:
        """What the model states of thresholds, scale factors and ν."""
        return self.text.family_terms if self.is_text else ()

    def variables(self, columns: Names | None = None) -> Names:
        """The model's variables among a table's `columns`; without them, its own names."""
        if not self.is_text:
            if columns is not None:
                return tuple(name for name in columns if name != self.group)
            if isinstance(self.definition, int):
                raise ValueError("A number of factors names no variables: give a pattern or data.")
            return tuple(self.definition.index)
        if columns is None:
            return tuple(self.text.observed)
        self._check_factor_names(columns)
        by_text = {str(name).strip(): name for name in columns}
        observed = self.text.spelled_like(columns).observed
        for name, line in observed.items():
            if name not in by_text:
                raise mistake(line, no_such_column(name, [*by_text], (*self.text.indicators,)))
        return tuple(by_text[name] for name in observed)

    def _check_factor_names(self, columns: Names) -> None:
        """Refuse an indicator that could be either a column or a factor."""
        spellings = {plain_spelling(name) for name in columns}
        for term in self.text.terms:
            is_factor = term.op == LOADING and term.rhs in self.text.indicators
            if is_factor and plain_spelling(term.rhs) in spellings:
                raise mistake(
                    term.line,
                    f"{display.visible(term.rhs)} is the name of both a factor and a column, so "
                    "either could be the indicator. Give the factor another name.",
                )

    def pattern(self, names: Names) -> Array:
        """True (p, k) where the model has a loading, for these variables."""
        if self.is_text:
            text = self.text.spelled_like(names)
            indicators = [*text.indicators.values(), *([name] for name in text.structural_columns)]
            return np.array([[str(name).strip() in own for own in indicators] for name in names])
        if isinstance(self.definition, int):
            return np.ones((len(names), self.definition), dtype=bool)
        order = positions(as_names(self.definition.index), names, "pattern")
        return self.definition.to_numpy()[order]

    def table(
        self,
        names: Names,
        groups: Names = (None,),
        cross_loadings: bool = False,
        n_categories: Iterable[int] = (),
    ) -> ParameterTable:
        """The parameter table for these `variables` and groups, in the data's units.

        `n_categories` has each variable's number of categories, or 0 if it is continuous.
        """
        if not self.is_text and self.group is None:
            return pattern_table(self.pattern(names), names, self.factors, cross_loadings)
        return text_table(self.as_text(names, n_categories), names, groups, cross_loadings)

    @property
    def has_standard_responses(self) -> bool:
        """Whether any ordinal items' latent responses are standard, with their thresholds free."""
        if self.group is not None or self.parameterization == THETA:
            return False
        if len(self.structural_columns) > len(self.covariates):
            return False  # such a column may pass its intercept on to them
        states_means = self.is_text and any(term.op == INTERCEPT for term in self.text.terms)
        return not (states_means or any(term.is_restriction for term in self.family_terms))

    def as_text(self, names: Names, n_categories: Iterable[int] = ()) -> Text:
        """The model's terms for these variables. Without groups, a pattern needs none."""
        if not self.is_text and self.group is None:
            return Text(())
        items = {plain_spelling(name): int(n) for name, n in zip(names, n_categories) if n}
        text = self.text if self.is_text else self._pattern_as_text(names, items)
        return (
            text if self.has_standard_responses or not items else replace(text, n_categories=items)
        )

    def to_json(self) -> str:
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        if isinstance(self.definition, pd.DataFrame):
            options["definition"] = self.definition.to_dict("split")
        return json.dumps(options | {"syntax_version": self._syntax_version})

    @classmethod
    def from_json(cls, text: str) -> "FactorModel":
        options = json.loads(text)
        if isinstance(options["definition"], dict):
            options["definition"] = pd.DataFrame(**options["definition"])
        if options.pop("syntax_version", 1) < SYNTAX_VERSION:
            return model_of_format_2(options)
        return cls(**options)

    def _with_options(self, terms: tuple[Term, ...], unit_variance: bool) -> Text:
        partial = parse("\n".join(self.partial)) if self.partial else ()
        names = {name for term in terms for name in (term.lhs, term.rhs)}
        return Text(
            terms=tuple(term for term in terms if term.op in STRUCTURAL),
            unit_variance=unit_variance,
            equal=tuple(self.equal),
            partial=respelled(partial, sorted(names)),
            family_terms=tuple(
                term for term in terms if term.op in (THRESHOLD, SCALE, DEGREES_OF_FREEDOM)
            ),
            label_terms=tuple(term for term in terms if term.op in (DEFINITION, EQUALITY)),
            orthogonal=self.orthogonal,
            parameterization=self.parameterization,
        )

    def _pattern_as_text(self, names: Names, items: dict[str, int]) -> Text:
        """The same model as terms, to which the defaults for groups then apply."""
        pattern, factors, line = self.pattern(names), self.factors, 1
        if not pattern.any(axis=0).all():
            raise ValueError("In groups, each factor of a pattern needs a free loading.")
        terms = [
            Term(factor, LOADING, str(name).strip(), line)
            for factor, column in zip(factors, pattern.T)
            for name, is_free in zip(names, column)
            if is_free
        ]
        terms += [
            Term(str(name).strip(), COVARIANCE, str(name).strip(), line)
            for name in names
            if self.parameterization == DELTA or plain_spelling(name) not in items
        ]
        terms += [Term(a, COVARIANCE, b, line, values=(0.0,)) for a, b in combinations(factors, 2)]
        return self._with_options(tuple(terms), unit_variance=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FactorModel) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())

    def presentation(self) -> list[display.Part]:
        options = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        heading = ", ".join([f"FactorModel of {display.count(self.n_factors, 'factor')}", *options])
        if self.is_text:
            lines = [line.strip() for line in self.definition.splitlines()]
            return [heading, display.Verbatim("\n".join(filter(None, lines)))]
        if self.is_exploratory:
            return [heading]
        return [heading, display.Table("Free loadings", self.definition)]


def no_such_column(name: str, columns: list[str], factors: Names = ()) -> str:
    """The message for an unknown name, with the nearest name that there is."""
    if name == "0" and factors:
        return (
            "the data have no column '0', and a factor without indicators (=~ 0) is not "
            "supported. For a function of other parameters, use := instead."
        )
    known = {str(other).casefold(): other for other in (*factors, *columns)}
    nearest = difflib.get_close_matches(name.casefold(), known, n=1, cutoff=0)
    words = name.split()
    if len(words) > 1 and all(word in columns for word in words):
        return f"the data have no column {name!r}. Is a + missing between these names?"
    hint = f" The nearest name is {known[nearest[0]]!r}." if nearest else ""
    return f"the data have no column {name!r}.{hint}"


def _as_definition(definition: Any) -> int | str | pd.DataFrame:
    if isinstance(definition, str):
        return definition
    if isinstance(definition, numbers.Number) or np.ndim(definition) == 0:
        return as_integer(definition, "n_factors", 0)
    values = np.array(definition)
    if values.ndim != 2 or not np.isin(values, (0, 1)).all():
        raise ValueError(
            "pattern must have shape (variables, factors), with True or 1 for a free loading and "
            f"False or 0 for one fixed at zero; got shape {values.shape}."
        )
    names, factors = list(range(len(values))), factor_names(values.shape[1])
    if isinstance(definition, pd.DataFrame):
        names = list(as_names(definition.index))
        if list(definition.columns) != list(range(values.shape[1])):
            factors = [str(factor) for factor in as_names(definition.columns)]
    mask = values.astype(bool)
    mask.flags.writeable = False
    return pd.DataFrame(mask, names, factors, copy=False)


def _as_ordinal(ordinal: Any) -> str | bool | Names:
    if isinstance(ordinal, bool | np.bool_):
        return bool(ordinal)
    if isinstance(ordinal, str) and ordinal == "auto":
        return ordinal
    if isinstance(ordinal, str) or not np.iterable(ordinal):
        raise ValueError(
            f"ordinal must be 'auto', True, False or a list of columns; got {ordinal!r}."
        )
    return as_names(sorted(set(ordinal), key=str))


def _as_words(words: Any, name: str) -> tuple[str, ...]:
    words = [words] if isinstance(words, str) else words
    if not np.iterable(words) or not all(isinstance(word, str) for word in words):
        raise ValueError(f"{name} must be a list of strings; got {words!r}.")
    return tuple(words)


def model_of_format_2(options: dict[str, Any]) -> FactorModel:
    """A model as format 2 read it: an ordinary `FactorModel`, unless its meaning may have changed.

    A saved result's estimates belong to the table of the time, so its model must give that again.
    """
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

    has_automatic_labels = False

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
        return [*super().presentation(), "The syntax is read as the release that saved it did."]
