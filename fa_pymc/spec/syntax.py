"""Reading a model's text, in lavaan's syntax. The text is parsed, and never evaluated."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from fa_pymc.display import visible

LOADING, COVARIANCE, INTERCEPT = "=~", "~~", "~1"

_NUMBER = r"[-+]?\s*(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_QUOTED = r"""`[^`]*`|(?<!\w)"[^"]*"|(?<!\w)'[^']*'"""
_OPERATOR = re.compile(r"=\s*~|~\*~|~~|<~|:=|==|~|<|>|\||%|:")
_HIDDEN = "\0"  # stands for each character of a quoted name while operators are looked for
_OUT_OF_SCOPE = (
    "A factor model has only =~, ~~ and ~ 1. For regressions and other structure, put "
    "FactorNormal in a PyMC model of your own."
)


@dataclass(frozen=True)
class Term:
    """One parameter as the text states it.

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


def parse(text: str) -> tuple[Term, ...]:
    """The text's terms in order, each parameter once."""
    terms: dict[tuple[str, str, str], Term] = {}
    for formula in _formulas(text):
        for term in _terms(formula):
            terms[term.key] = _merged(terms[term.key], term) if term.key in terms else term
    return tuple(terms.values())


def mistake(line: int, message: str) -> ValueError:
    return ValueError(f"Line {line} of the model: {message}")


def describe(lhs: object, op: str, rhs: object) -> str:
    """A parameter as the text would write it: `f =~ x1`, or `x1 ~ 1`."""
    return visible(f"{lhs} ~ 1" if op == INTERCEPT else f"{lhs} {op} {rhs}")


@dataclass(frozen=True)
class _Stretch:
    """Some text, the same text with its quoted names hidden, and the line where it begins."""

    text: str
    bare: str
    line: int

    def cut(self, start: int, end: int | None = None) -> "_Stretch":
        part = self.bare[start:end]
        first = start + len(part) - len(part.lstrip())
        last = first + len(part.strip())
        line = self.line + self.bare.count("\n", 0, first)
        return _Stretch(self.text[first:last], self.bare[first:last], line)

    def split(self, separator: str) -> list["_Stretch"]:
        """At each match of the regular expression `separator` outside quotes and brackets."""
        parts, start = [], 0
        for match in re.finditer(separator, self.bare):
            if self.bare.count("(", 0, match.start()) == self.bare.count(")", 0, match.start()):
                parts.append(self.cut(start, match.start()))
                start = match.end()
        return [*parts, self.cut(start)]


def _formulas(text: str) -> list[_Stretch]:
    """Each formula without its comments. A line with no operator continues the one before."""
    formulas: list[_Stretch] = []
    # Text copied from a PDF has a small tilde and a true minus sign.
    plain = text.replace("˜", "~").replace("∼", "~").replace("−", "-").lstrip("\ufeff")
    for number, line in enumerate(plain.splitlines(), start=1):
        bare = re.sub(_QUOTED, lambda match: _HIDDEN * len(match[0]), line)
        bare = re.split("[#!]", bare)[0]
        for part in _Stretch(line, bare, number).split(";"):
            if _OPERATOR.search(part.bare):
                formulas.append(part)
            elif part.text and formulas:
                before = formulas.pop()
                gap = "\n" * (number - before.line - before.bare.count("\n")) + " "
                joined = before.text + gap + part.text, before.bare + gap + part.bare
                formulas.append(_Stretch(*joined, before.line))
            elif part.text:
                raise mistake(number, f"{part.text!r} has no operator: write f =~ x1 + x2 + x3.")
    if not formulas:
        raise ValueError("The model's text is empty. Write one line a factor: f =~ x1 + x2 + x3.")
    return formulas


def _terms(formula: _Stretch) -> Iterator[Term]:
    first, *others = _OPERATOR.finditer(formula.bare)
    op = re.sub(r"\s", "", first[0])
    if op not in (LOADING, COVARIANCE, "~"):
        hint = " To make parameters equal, give them one label: a*x2 + a*x3." if op == "==" else ""
        raise mistake(formula.line, f"{op} is not supported.{hint} {_OUT_OF_SCOPE}")
    if others:
        raise mistake(
            formula.cut(others[0].start()).line,
            f"{others[0][0]} follows {op}. Give each formula its own line, and put a name that "
            "has such a sign in `backticks`.",
        )
    # A plus sign separates terms, unless it is the sign of an exponent: 1e+3*x.
    plus = r"(?<![\d.][eE])\+|\+(?!\d+\s*\*)"
    for left in formula.cut(0, first.start()).split(plus):
        for right in formula.cut(first.end()).split(plus):
            *modifiers, name = right.split(r"\*")
            if op == "~" and name.text != "1":
                raise mistake(name.line, f"{formula.text!r} is a regression. {_OUT_OF_SCOPE}")
            term = Term(
                lhs=_name(left),
                op=INTERCEPT if op == "~" else op,
                rhs="" if op == "~" else _name(name),
                line=name.line,
            )
            bare = term
            for modifier in modifiers:
                term = _merged(term, _modified(bare, modifier))
            yield term


def _name(part: _Stretch) -> str:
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


def _unquoted(part: _Stretch) -> str:
    return part.text[1:-1] if set(part.bare) == {_HIDDEN} else part.text


def _modified(term: Term, modifier: _Stretch) -> Term:
    """The term with what stands before one `*`: a number, NA, a label, or c(…) of them."""
    entries = [modifier]
    if call := re.fullmatch(r"(?:c|label|)\s*\((.*)\)", modifier.bare, re.DOTALL):
        entries = modifier.cut(call.start(1), call.end(1)).split(",")
    values, labels = [], []
    for entry in entries:
        if re.fullmatch(_NUMBER, entry.bare) and math.isfinite(_number(entry.text)):
            values.append(_number(entry.text))
            labels.append("")
        elif entry.bare == "NA":
            values.append(math.nan)
            labels.append("")
        elif re.fullmatch(rf"(?!\d)[\w.]+|{_HIDDEN}+", entry.bare):
            values.append(math.nan)
            labels.append(_unquoted(entry))
        else:
            raise mistake(
                modifier.line,
                f"cannot read {modifier.text!r}. Before a * goes a number, NA, a label, or c(…) "
                "with one of these for each group. Starting values are not needed.",
            )
    # Labels alone say nothing of whether a parameter is free, so a labelled marker stays fixed.
    only_labels = any(labels) and all(map(math.isnan, values))
    return Term(
        lhs=term.lhs,
        op=term.op,
        rhs=term.rhs,
        line=term.line,
        values=() if only_labels else tuple(values),
        labels=tuple(labels) if any(labels) else (),
    )


def _number(text: str) -> float:
    return float(re.sub(r"\s", "", text))


def _merged(first: Term, second: Term) -> Term:
    """A parameter stated twice, as in `NA*x1 + a*x1`, which both frees and labels it."""
    for earlier, later in [(first.values, second.values), (first.labels, second.labels)]:
        if earlier and later and repr(earlier) != repr(later):  # repr, since NaN ≠ NaN
            raise mistake(
                second.line,
                f"{describe(first.lhs, first.op, first.rhs)} is stated twice, in different ways "
                f"(first on line {first.line}). Keep one.",
            )
    return Term(
        lhs=first.lhs,
        op=first.op,
        rhs=first.rhs,
        line=first.line,
        values=first.values or second.values,
        labels=first.labels or second.labels,
    )
