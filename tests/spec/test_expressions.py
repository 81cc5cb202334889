import math

import pytest

from fa_pymc.spec.expressions import DEEPEST, LONGEST, parse_expression


@pytest.mark.parametrize(
    "text, expected",
    [
        ("a - b - 1", -2),
        ("a / b * 3", 2),
        ("-a^2", -4),
        ("a^b^2", 512),
        ("a**-1 + 1e-1", 0.6),
        ("sqrt(a*(b + 5)) + log(exp(.5))", 4.5),
        ("pnorm(0) * pi", math.pi / 2),
        ("+".join(["a"] * 900), 1800),
        ("9^9^9^9", math.inf),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arithmetic_is_rs(text, expected):
    assert parse_expression(text).evaluate({"a": 2.0, "b": 3.0}) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text, expected",
    [("2*(a - b/4) + 1", ({"a": 2, "b": -0.5}, 1)), ("a*b", None), ("1/a", None), ("exp(a)", None)],
)
def test_linear_expressions_are_recognised(text, expected):
    assert parse_expression(text).as_linear() == expected


@pytest.mark.parametrize(
    "text, message",
    [
        ("a+" * LONGEST + "a", "characters"),
        ("(" * (DEEPEST + 1) + "a" + ")" * (DEEPEST + 1), "nested"),
        ("-" * 1000 + "a", "nested"),
        ("(a + b", "not closed"),
        ("log(a, 2)", "more than one argument"),
        ("a b", "out of place"),
        ("a[0]", "out of place"),
        ("a if b else 1", "out of place"),
        ("print(1)", "not among the functions"),
        ("__import__('math').pi", "not among the functions"),
    ],
    ids=lambda value: value[:20],
)
def test_only_arithmetic_of_a_bounded_size_is_read(text, message):
    with pytest.raises(ValueError, match=message):
        parse_expression(text)
