"""Reading a model in lavaan's syntax. It is parsed, and never evaluated."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from fa_pymc.display import visible
from fa_pymc.spec.expressions import Expression, parse_expression

LOADING, COVARIANCE, INTERCEPT = "=~", "~~", "~1"
# The parameters that a family adds: an ordinal item's thresholds and scale factor, and a t's ν.
THRESHOLD, SCALE, DEGREES_OF_FREEDOM = "|", "~*~", "df"
REGRESSION = "~"  # in a table it is a loading, of the outcome on the predictor
STRUCTURAL = (LOADING, REGRESSION, COVARIANCE, INTERCEPT)  # the parameters that make μ and Σ
# Statements about labels. Their right side, and an equality's left, is an expression.
DEFINITION, EQUALITY = ":=", "=="
NU = "nu"

_NUMBER = r"[-+]?\s*(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Word processors curl quotation marks, in whichever way their language has it.
_SINGLE, _DOUBLE = "'‘’‚", '"“”„'
_STRAIGHTENED = str.maketrans(dict.fromkeys(_SINGLE, "'") | dict.fromkeys(_DOUBLE, '"'))
_QUOTED = r"""`[^`]*`|(?<!\w)"[^"]*"|(?<!\w)'[^']*'"""
# R's `model <- '`, after any comments.
_R_ASSIGNMENT = re.compile(r"""(?:\s|#.*)*+(?:(?P<name>[\w.]+)\s*(?:<-|=)\s*)?(?P<quote>['"])""")
_R_ENDING = re.compile(r"(?:[\s;]|#.*)*+")
_NUMBERED_LABEL = re.compile(r"\.p\d+\.")  # lavaan's own, such as .p2.
_OPERATOR = re.compile(r"=\s*~|~\*~|~~|<~|:=|==|~|<|>|\||%|:")
_HIDDEN = "\0"  # stands for each character of a quoted name while operators are looked for
_IN_PYMC = "Write the model in PyMC, with FactorNormal as its likelihood"
_INEQUALITY = (
    "inequality constraints are not supported. Variances are kept positive without them; for any "
    "other parameter, fit without the constraint, and fix it at its bound if it lies beyond."
)
_REFUSED_OPERATORS = {
    "<": _INEQUALITY,
    ">": _INEQUALITY,
    "<~": "composites (<~) are not supported. Add up the columns first, or regress on them with ~.",
    "%": f"lavaan's % operator is not supported. {_IN_PYMC}.",
}


@dataclass(frozen=True)
class Term:
    """One parameter as the syntax states it.

    `values` and `labels` have one entry for all groups, one for each, or none if the text gives
    none. A value of NaN is lavaan's NA, which frees the parameter; an empty label is no label.
    """

    lhs: str
    op: str
    rhs: str
    line: int
    values: tuple[float, ...] = ()
    labels: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, str, str]:
        """The same for `a ~~ b` as for `b ~~ a`."""
        if self.op == COVARIANCE:
            return min(self.lhs, self.rhs), self.op, max(self.lhs, self.rhs)
        return self.lhs, self.op, self.rhs

    @property
    def is_variance(self) -> bool:
        return self.op == COVARIANCE and self.lhs == self.rhs

    @property
    def is_restriction(self) -> bool:
        """Whether a family's term changes the model. A threshold that is only named does not."""
        return self.op == SCALE or bool(self.labels) or not all(map(math.isnan, self.values))

    def __str__(self) -> str:
        return describe(self.lhs, self.op, self.rhs)


@lru_cache(maxsize=8)  # a model is read again each time that one of its options is replaced
def parse(text: str) -> tuple[Term, ...]:
    """The text's terms in order, each parameter once, and each name as it is first spelled."""
    stated = statements(text)
    first_spellings: dict[str, str] = {}
    for term in stated:
        for name in (term.lhs, term.rhs, *term.labels):
            first_spellings.setdefault(plain_spelling(name), name)
    stated = respelled(stated, first_spellings.values())
    for term in stated:
        _check_modifier(term)
    _check_reversed_covariances(stated)
    return merged(stated)


def statements(text: str) -> tuple[Term, ...]:
    """A term for each time that the text names a parameter, and one for each of its modifiers."""
    return tuple(term for formula in _formulas(text) for term in _terms(formula))


def merged(stated: Iterable[Term]) -> tuple[Term, ...]:
    """Each parameter once, with all that the statements say of it."""
    terms: dict[tuple[str, str, str], Term] = {}
    for term in stated:
        terms[term.key] = _combined(terms[term.key], term) if term.key in terms else term
    return tuple(terms.values())


def plain_spelling(name: object) -> str:
    """The form in which names are matched: accents composed, and quotation marks straight."""
    return unicodedata.normalize("NFC", str(name).strip()).translate(_STRAIGHTENED)


def respelled(terms: Iterable[Term], names: Iterable[object]) -> tuple[Term, ...]:
    """The terms, with any name that is another spelling of one of `names` replaced by that."""
    exact = [str(name).strip() for name in names]
    same, by_spelling = {*exact}, {plain_spelling(name): name for name in exact}

    def spelled(name: str) -> str:
        return name if name in same else by_spelling.get(plain_spelling(name), name)

    return tuple(
        Term(spelled(t.lhs), t.op, spelled(t.rhs), t.line, t.values, (*map(spelled, t.labels),))
        for t in terms
    )


def mistake(line: int, message: str) -> ValueError:
    return ValueError(f"Line {line} of the model: {message}")


def describe(lhs: object, op: str, rhs: object) -> str:
    """A parameter as the syntax writes it: `f =~ x1`, or `x1 ~ 1`."""
    if op == DEGREES_OF_FREEDOM:
        return NU
    return visible(f"{lhs} ~ 1" if op == INTERCEPT else f"{lhs} {op} {rhs}")


@dataclass(frozen=True)
class _Span:
    """Some text, the same text with its quoted names hidden, and the line where it begins."""

    text: str
    bare: str
    line: int

    def cut(self, start: int, end: int | None = None) -> "_Span":
        part = self.bare[start:end]
        first = start + len(part) - len(part.lstrip())
        last = first + len(part.strip())
        line = self.line + self.bare.count("\n", 0, first)
        return _Span(self.text[first:last], self.bare[first:last], line)

    def split(self, separator: str) -> list["_Span"]:
        """At each match of the regular expression `separator` outside quotes and brackets."""
        parts, start = [], 0
        for match in re.finditer(separator, self.bare):
            if self.bare.count("(", 0, match.start()) == self.bare.count(")", 0, match.start()):
                parts.append(self.cut(start, match.start()))
                start = match.end()
        return [*parts, self.cut(start)]


def _formulas(text: str) -> list[_Span]:
    """Each formula without its comments. A line with no operator continues the one before."""
    formulas: list[_Span] = []
    # Text copied from a PDF has a small tilde and a true minus sign.
    plain = text.replace("˜", "~").replace("∼", "~").replace("−", "-").lstrip("\ufeff")
    for number, line in enumerate(inside_r_string(plain).splitlines(), start=1):
        straight = line.translate(_STRAIGHTENED)
        bare = re.sub(_QUOTED, lambda match: _HIDDEN * len(match[0]), straight)
        bare = re.split("[#!]", bare)[0]
        for part in _Span(line, bare, number).split(";"):
            if _OPERATOR.search(part.bare):
                formulas.append(part)
            elif part.text and formulas:
                before = formulas.pop()
                gap = "\n" * (number - before.line - before.bare.count("\n")) + " "
                joined = before.text + gap + part.text, before.bare + gap + part.bare
                formulas.append(_Span(*joined, before.line))
            elif part.text:
                raise mistake(number, f"{part.text!r} has no operator: write f =~ x1 + x2 + x3.")
    if not formulas:
        raise ValueError(
            "The model syntax is empty. Write one line for each factor: f =~ x1 + x2 + x3."
        )
    return formulas


def inside_r_string(text: str) -> str:
    """The model in R's `model <- '…'` or `'…'`, on the same lines. Any other text is unchanged."""
    straight = text.translate(_STRAIGHTENED)
    opening = _R_ASSIGNMENT.match(straight)
    if opening is None:
        return text
    start, quote = opening.end(), opening["quote"]
    # An apostrophe inside a word does not close the string, and nor does an escaped mark.
    marks = re.compile(rf"(?<!\\){quote}(?!\w)").finditer(straight, start)
    ends = [mark.start() for mark in marks]
    if not opening["name"] and (not ends or re.match(r"\s*(=?\s*~|[+|])", text[ends[0] + 1 :])):
        return text  # the mark belongs to the first name
    if not ends:
        raise ValueError(f"The model's opening {quote} is never closed. Add one at its end.")
    end = next((end for end in ends if _R_ENDING.fullmatch(text, end + 1)), None)
    if end is None:
        raise ValueError(
            "Something other than a comment follows the model's closing quotation mark. Give only "
            "the model here, and cfa()'s options to FactorModel."
        )
    model = re.sub(r"""\\(['"])""", r"\1", text[start:end])
    return "\n" * text.count("\n", 0, start) + model.replace(r"\n", "\n").replace(r"\t", " ")


def _terms(formula: _Span) -> Iterator[Term]:
    first, *others = _OPERATOR.finditer(formula.bare)
    op = re.sub(r"\s", "", first[0])
    left_side, right_side = formula.cut(0, first.start()), formula.cut(first.end())
    _refuse_unsupported(formula, op, left_side, others)
    if op == EQUALITY and left_side.text == NU:
        yield _fixed_nu(right_side)
        return
    if op in (DEFINITION, EQUALITY):
        for side in (left_side, right_side):
            for label in expression_in(side.text, side.line).labels:
                _refuse_numbered_label(label, side.line)
        yield Term(left_side.text, op, " ".join(right_side.text.split()), formula.line)
        return
    # Plus signs separate terms, unless one is the sign of an exponent: 1e+3*x.
    plus = r"(?:(?<![\d.][eE])\+|\+(?!\d+\s*\*))(?:\s*\+)*"
    for left in left_side.split(plus):
        for right in right_side.split(plus):
            # What stands before a ? is a starting value, which the search does not need.
            *modifiers, name = right.split(r"\?")[-1].split(r"\*")
            term = Term(_name(left), op, _name(name), name.line)
            if op == REGRESSION and name.text in ("0", "1"):
                term = Term(term.lhs, INTERCEPT, "", name.line, (0.0,) if name.text == "0" else ())
            modified = [_modified(term, modifier) for modifier in modifiers]
            if sum(not all(map(math.isnan, one.values)) for one in modified) > 1:
                raise mistake(
                    name.line,
                    f"{term} has several numbers before it, and lavaan would keep only the last. "
                    "Put their product in brackets, as in (0.2*1.35)*x.",
                )
            yield from (term, *modified)


def _refuse_unsupported(
    formula: _Span, op: str, left_side: _Span, later_operators: list[re.Match[str]]
) -> None:
    """Raise, with its own reason, for whatever lavaan has and we do not."""
    if op == ":" and left_side.text.casefold() == "level":
        reason = f"multilevel models (level:) are not supported. {_IN_PYMC}."
    elif op == ":" and left_side.text.casefold() in ("group", "block"):
        reason = "group: blocks are not supported. Write one model, with c(…) where groups differ."
    elif ":" in [op, *(later[0] for later in later_operators)]:
        reason = (
            "interactions (a:b) are not supported. For two columns, add their product to the data "
            "as a column; a product with a factor is not a linear model."
        )
    elif re.search(r"\befa\s*\(", formula.bare):
        reason = (
            "efa() blocks are not supported. To explore, give a number of factors as the model."
        )
    elif op in _REFUSED_OPERATORS:
        reason = _REFUSED_OPERATORS[op]
    elif later_operators:
        raise mistake(
            formula.cut(later_operators[0].start()).line,
            f"{later_operators[0][0]} follows {op}. Give each formula its own line, and put a name "
            "that has such a sign in `backticks`.",
        )
    else:
        return
    raise mistake(formula.line, reason)


def expression_in(text: str, line: int) -> Expression:
    try:
        return parse_expression(text)
    except ValueError as error:
        raise mistake(line, str(error)) from None


def _fixed_nu(value: _Span) -> Term:
    if not re.fullmatch(_NUMBER, value.bare):
        raise mistake(value.line, f"cannot read {value.text!r}. Give a number, as in nu == 4.")
    return Term(NU, DEGREES_OF_FREEDOM, "", value.line, values=(_value(value, value),))


def _name(part: _Span) -> str:
    if not part.text:
        raise mistake(part.line, "a name is missing beside an operator or a sign.")
    if "\n" in part.text:
        raise mistake(
            part.line + part.text.count("\n"),
            f"{part.text.splitlines()[-1].strip()!r} has no operator, and no + joins it to the "
            "line before.",
        )
    if "*" in part.bare:
        raise mistake(part.line, f"{part.text!r}: values and labels go right of the operator.")
    return _unquoted(part)


def _unquoted(part: _Span) -> str:
    return part.text[1:-1] if set(part.bare) == {_HIDDEN} else part.text


def _modified(term: Term, modifier: _Span) -> Term:
    """The term with what stands before one `*`: a number, NA, a label, or c(…) of them."""
    if re.match(r"start\s*\(", modifier.bare):  # the search chooses its own starting values
        return term
    if re.match(r"(lower|upper)\s*\(", modifier.bare):
        raise mistake(modifier.line, _INEQUALITY)
    entries = [modifier]
    for function in ("label|equal", "c"):
        if call := re.fullmatch(rf"(?:{function})\s*\((.*)\)", entries[0].bare, re.DOTALL):
            entries = entries[0].cut(call.start(1), call.end(1)).split(",")
    values, labels = [], []
    for entry in entries:
        is_label = entry.bare != "NA" and re.fullmatch(rf"(?!\.?\d)[\w.]+|{_HIDDEN}+", entry.bare)
        label = _unquoted(entry) if is_label else ""
        labels.append(re.sub(r"\s", "", label) if "~" in label else label)
        values.append(math.nan if is_label or entry.bare == "NA" else _value(entry, modifier))
    # Labels alone say nothing of whether a parameter is free, so a labelled marker stays fixed.
    only_labels = any(labels) and all(map(math.isnan, values))
    return replace(
        term,
        values=() if only_labels else tuple(values),
        labels=tuple(labels) if any(labels) else (),
    )


def _value(entry: _Span, modifier: _Span) -> float:
    """A number, or arithmetic on numbers."""
    with suppress(ValueError):
        expression = parse_expression(entry.text)
        if not expression.labels and math.isfinite(value := float(expression.evaluate({}))):
            return value
    raise mistake(
        modifier.line,
        f"cannot read {modifier.text!r}. Before a * goes a number or arithmetic on numbers, NA, a "
        "label, equal(…), start(…), or c(…) with a number or a label for each group.",
    )


def _combined(first: Term, second: Term) -> Term:
    """A parameter stated twice, as in `NA*x1 + a*x1`, which both frees and labels it."""
    for earlier, later in [(first.values, second.values), (first.labels, second.labels)]:
        if earlier and later and repr(earlier) != repr(later):  # repr, since NaN ≠ NaN
            raise mistake(
                second.line,
                f"{first} is stated twice, in different ways "
                f"(first on line {first.line}). Keep one.",
            )
    return replace(
        first, values=first.values or second.values, labels=first.labels or second.labels
    )


def _check_modifier(term: Term) -> None:
    """Refuse a modifier that means something else in lavaan than it seems to."""
    stated = describe(term.lhs, term.op, term.rhs)
    if term.values and term.labels:
        raise mistake(
            term.line,
            f"c(…) mixes labels and numbers for {stated}, and lavaan would take the numbers for "
            'labels too. Give them separately, as in c(NA, 1)*x2 + c("a", "")*x2.',
        )
    for label in term.labels:
        if label == "pi":
            raise mistake(
                term.line,
                f"lavaan reads pi as the number 3.14159, and would fix {stated} there. Choose "
                "another label, or write the number.",
            )
        _refuse_numbered_label(label, term.line)


def _refuse_numbered_label(label: str, line: int) -> None:
    if _NUMBERED_LABEL.fullmatch(label):
        raise mistake(
            line,
            f"{label!r} is one of lavaan's numbered labels, which are not supported. To make "
            "parameters equal, give them one label of your own: a*x2 + a*x3.",
        )


def _check_reversed_covariances(stated: Iterable[Term]) -> None:
    """lavaan drops `b ~~ a` after `a ~~ b`, so the second must add nothing to the first."""
    by_parameter: dict[tuple[str, str, str], list[Term]] = {}
    for term in stated:
        by_parameter.setdefault(term.key, []).append(term)
    for first, *others in by_parameter.values():
        (kept,) = merged([first, *(term for term in others if term.lhs == first.lhs)])
        for term in others:
            is_fixed = not all(map(math.isnan, term.values))
            if (is_fixed and not kept.values) or (term.labels and not kept.labels):
                raise mistake(
                    term.line,
                    f"{term} is stated twice, in both orders "
                    f"(first on line {first.line}), and lavaan would ignore the second. Keep one.",
                )
