"""Arithmetic in a model: defined parameters, constraints, and values before a `*`.

An expression is parsed into a tree of NumPy functions. It is never evaluated as Python.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from fa_pymc.display import listing

LONGEST = 2000  # characters; a sum of a hundred products of labels is shorter
DEEPEST = 30  # brackets, signs and powers inside each other

type Linear = tuple[dict[str, float], float]  # each label's coefficient, and the constant

# Under R's names.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "atanh": np.arctanh,
    "pnorm": ndtr,
    "qnorm": ndtri,
    "plogis": expit,
    "qlogis": logit,
}
_TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[\w.]+|\*\*|\S")


@dataclass(frozen=True)
class Expression:
    """A node of the tree: an `operation` on `parts`, or a "number" or "label" with its `leaf`.

    A "sum" and a "product" have any number of parts, so a long sum makes no deep tree.
    """

    operation: str
    parts: tuple["Expression", ...] = ()
    leaf: Any = None

    @property
    def labels(self) -> list[str]:
        if self.operation == "label":
            return [self.leaf]
        return [label for part in self.parts for label in part.labels]

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value, given each label's. Arrays broadcast, and what is undefined is NaN."""
        if self.operation == "number":
            return np.float64(self.leaf)
        if self.operation == "label":
            return values[self.leaf]
        first, *others = (part.evaluate(values) for part in self.parts)
        with np.errstate(all="ignore"):
            if self.operation in _OF_ONE:
                return _OF_ONE[self.operation](first)
            return reduce(_OF_SEVERAL[self.operation], others, first)

    def as_linear(self, defined: Mapping[str, "Linear | None"] | None = None) -> "Linear | None":
        """The linear form in labels alone, given that of each `defined` parameter; or None."""
        if self.operation == "label":
            return (defined or {}).get(self.leaf, ({self.leaf: 1.0}, 0.0))
        if not (varying := [part for part in self.parts if part.labels]):
            return {}, float(self.evaluate({}))
        constants = [float(part.evaluate({})) for part in self.parts if not part.labels]
        if self.operation in ("sum", "negative"):
            slope, constant = 1.0 if self.operation == "sum" else -1.0, float(sum(constants))
        elif self.operation == "product" and len(varying) == 1:
            slope, constant = math.prod(constants), 0.0
        else:
            return None
        weights: dict[str, float] = {}
        for part in varying:
            if (form := part.as_linear(defined)) is None:
                return None
            weights |= {name: weights.get(name, 0.0) + slope * w for name, w in form[0].items()}
            constant += slope * form[1]
        return weights, constant


_OF_ONE = FUNCTIONS | {"negative": np.negative, "reciprocal": np.reciprocal}
_OF_SEVERAL = {"sum": np.add, "product": np.multiply, "power": np.power}


def parse_expression(text: str) -> Expression:
    """The expression's tree, with R's precedence; or a ValueError that says what is wrong."""
    if len(text) > LONGEST:
        raise ValueError(f"an expression may have up to {LONGEST:,} characters.")
    tokens = [*reversed(_TOKEN.findall(text))]  # so that the next one is popped from the end
    found = _sum(tokens, depth=0)
    if tokens:
        raise ValueError(f"cannot read {text!r}: {tokens[-1]!r} is out of place.")
    return found


def _sum(tokens: list[str], depth: int) -> Expression:
    parts = [_product(tokens, depth)]
    while sign := _take(tokens, "+", "-"):
        part = _product(tokens, depth)
        parts.append(part if sign == "+" else Expression("negative", (part,)))
    return parts[0] if len(parts) == 1 else Expression("sum", tuple(parts))


def _product(tokens: list[str], depth: int) -> Expression:
    parts = [_signed_power(tokens, depth)]
    while sign := _take(tokens, "*", "/"):
        part = _signed_power(tokens, depth)
        parts.append(part if sign == "*" else Expression("reciprocal", (part,)))
    return parts[0] if len(parts) == 1 else Expression("product", tuple(parts))


def _signed_power(tokens: list[str], depth: int) -> Expression:
    """As in R, -a^2 is -(a^2), and a^b^c is a^(b^c)."""
    if depth > DEEPEST:
        raise ValueError(f"an expression may be nested up to {DEEPEST} deep.")
    if sign := _take(tokens, "+", "-"):
        part = _signed_power(tokens, depth + 1)
        return part if sign == "+" else Expression("negative", (part,))
    base = _operand(tokens, depth)
    if _take(tokens, "^", "**"):
        return Expression("power", (base, _signed_power(tokens, depth + 1)))
    return base


def _operand(tokens: list[str], depth: int) -> Expression:
    if not tokens:
        raise ValueError("an expression ends where a number or a label should follow.")
    token = tokens.pop()
    if token == "(":
        return _inside_brackets(tokens, depth)
    if re.fullmatch(r"\.?\d.*", token):
        return Expression("number", leaf=float(token))
    if not re.fullmatch(r"[\w.]+", token):
        raise ValueError(
            f"{token!r} is not allowed in an expression, which may have + - * / ^ and brackets."
        )
    if not _take(tokens, "("):
        return (
            Expression("number", leaf=np.pi) if token == "pi" else Expression("label", leaf=token)
        )
    if token not in FUNCTIONS:
        raise ValueError(
            f"{token}() is not among the functions, which are {listing(FUNCTIONS, most=20)}."
        )
    return Expression(token, (_inside_brackets(tokens, depth),))


def _inside_brackets(tokens: list[str], depth: int) -> Expression:
    inside = _sum(tokens, depth + 1)
    if not _take(tokens, ")"):
        raise ValueError("a bracket is not closed, or a function is given more than one argument.")
    return inside


def _take(tokens: list[str], *wanted: str) -> str:
    """The next token, which is removed, if it is one of these; otherwise an empty string."""
    return tokens.pop() if tokens and tokens[-1] in wanted else ""
