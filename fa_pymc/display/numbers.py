"""Numbers as a reader expects them in a paper."""

import math

LEAST_SHOWN = 0.001  # by three decimals
LEAST_WRITTEN_OUT, MOST_WRITTEN_OUT = 1e-6, 1e9  # beyond these, zeros are too many to count
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def decimals(value: float) -> str:
    """Three decimals: for a scale on which anything smaller is as good as zero."""
    return f"{value:z.3f}" if abs(value) < MOST_WRITTEN_OUT else magnitude(value)


def figure(value: float) -> str:
    """For any units: three decimals, or two significant digits where those would hide the value."""
    if value == 0 or not abs(value) < LEAST_SHOWN:
        return decimals(value)
    if abs(value) < LEAST_WRITTEN_OUT:
        return magnitude(value)
    return f"{value:.{1 - math.floor(math.log10(abs(value)))}f}"


def magnitude(value: float) -> str:
    """`3.1×10⁻¹⁵`, for a number whose size is all that matters."""
    if value == 0 or not math.isfinite(value):
        return f"{value:z.0f}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits}×10{str(int(exponent)).translate(_SUPERSCRIPTS)}"


def whole(value: float) -> str:
    return f"{value:z,.0f}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < LEAST_SHOWN else f"{share:.1%}"


def p_cell(p: float) -> str:
    """A p-value in a table."""
    return f"<{LEAST_SHOWN}" if p < LEAST_SHOWN else decimals(p)


def p_value(p: float) -> str:
    """`p = 0.029` or `p < 0.001`, for a sentence."""
    return f"p < {LEAST_SHOWN}" if p < LEAST_SHOWN else f"p = {decimals(p)}"
