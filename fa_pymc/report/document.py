"""A report's content, apart from how it is shown."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc.display import Part, Table, listing

MOST_ADVICE = 2  # sentences: the gravest troubles must be mended first anyway


# The verdict: findings in a fixed order, under the worst of them as the headline


class Gravity(IntEnum):
    """Gravest first. Those before `POOR_MIXING` leave the estimates unfit to report."""

    DEPENDENT_ROWS = auto()
    FAILED_CHECK = auto()
    UNIDENTIFIED = auto()
    IMPROPER = auto()
    SURPLUS_FACTOR = auto()
    POOR_FIT = auto()
    POOR_MIXING = auto()
    SEVERAL_MODES = auto()
    NOT_INVARIANT = auto()
    WEAK_ITEMS = auto()
    INDISTINCT_FACTORS = auto()
    WEAK = auto()
    UNTESTED = auto()
    UNEXAMINED = auto()
    ROUGH_FIT = auto()
    NARROW_POSTERIOR = auto()
    NONE = auto()


COMPUTATION = "Computation"
LEADING = (Gravity.DEPENDENT_ROWS, Gravity.FAILED_CHECK, Gravity.POOR_MIXING)


@dataclass(frozen=True)
class Finding:
    """`text` goes on its `topic`'s line. A trouble has a `headline`, and `advice` on what to do."""

    topic: str
    text: str
    gravity: Gravity = Gravity.NONE
    headline: str = ""
    advice: str = ""


@dataclass(frozen=True)
class Verdict:
    """`lines` has the text for each topic, in reading order."""

    headline: str
    gravity: Gravity
    lines: dict[str, str]

    @classmethod
    def of(cls, findings: list[Finding], checks: list[Finding], if_well: Finding) -> "Verdict":
        """The findings, what to do next, and the checks; but a failed check comes first.

        The checks that passed share one line, and the `text` of each is a clause of it.
        `if_well` has the headline and the advice for when nothing is amiss.
        """
        by_gravity = sorted([if_well, *findings, *checks], key=lambda finding: finding.gravity)
        troubles = [finding for finding in by_gravity if finding.gravity != Gravity.NONE]
        advice = list(dict.fromkeys(finding.advice for finding in troubles if finding.advice))
        most = 1 if by_gravity[0].gravity < Gravity.IMPROPER else MOST_ADVICE
        following = Finding("Next", " ".join(advice[:most]) or if_well.advice)
        leading = [finding for finding in troubles if finding.gravity in LEADING]
        if passed := [check.text for check in checks if check.gravity == Gravity.NONE]:
            failed = [check for check in checks if check.gravity != Gravity.NONE]
            which = "The other checks" if failed else "All checks"
            checks = [*failed, Finding(COMPUTATION, f"{which} passed: {listing(passed)}.")]
        lines: dict[str, list[str]] = {}
        for finding in dict.fromkeys([*leading, *findings, following, *checks]):
            lines.setdefault(finding.topic, []).append(finding.text)
        joined = {topic: " ".join(filter(None, texts)) for topic, texts in lines.items()}
        return cls(by_gravity[0].headline, by_gravity[0].gravity, joined)

    @property
    def tone(self) -> str:
        if self.gravity == Gravity.NONE:
            return "good"
        return "bad" if self.gravity < Gravity.POOR_MIXING else "caution"

    @property
    def sentences(self) -> list[str]:
        return [self.headline, *(f"{topic}: {text}" for topic, text in self.lines.items())]


# The whole report


@dataclass(frozen=True, eq=False)
class Figure:
    """`draw` takes the `plots` module, which is loaded only if a page is wanted."""

    caption: str
    draw: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Section:
    """Sentences and tables in reading order, and then figures. Without any, it is not shown."""

    title: str
    parts: Sequence[Part]
    figures: Sequence[Figure] = ()


@dataclass(frozen=True, eq=False)
class Document:
    """`facts` is the same content for scripts.

    `ok` is False if a cross-check failed or the fit did not converge. `sheets` makes the
    tables that a workbook has beyond those of the fit.
    """

    title: str
    verdict: Verdict
    sections: list[Section]
    facts: dict[str, Any]
    ok: bool = True
    sheets: Callable[[], dict[str, Table]] = dict


def plain(value: Any) -> Any:
    """`value` in JSON's types. Tables are keyed by any group and then by row; NaN is null."""
    if isinstance(value, pd.DataFrame | pd.Series) and value.index.nlevels > 1:
        value = {label: value.xs(label) for label in value.index.unique(0)}
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("index")
    if isinstance(value, dict | pd.Series):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
