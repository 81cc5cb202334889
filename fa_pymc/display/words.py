"""Users' labels, lists and counts, for results and error messages."""

import re
from collections.abc import Iterable
from itertools import zip_longest

# Terminal controls, marks that reverse the text after them, and what XML cannot hold.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(label: object) -> str:
    """A label as typed, with control characters spelled out so a terminal won't obey them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(label))


def listing(labels: Iterable[object], most: int = 12) -> str:
    """`a, b and c`, cut short after `most` labels."""
    words = [visible(label) for label in labels]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def count(number: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(labels: Iterable[object], most: int) -> list[str]:
    """The labels in at most `most` characters each. Those that differed still differ."""
    texts = [visible(label) for label in labels]
    sharing: dict[str, list[str]] = {}
    for text in dict.fromkeys(texts):
        sharing.setdefault(_without_middle(text, most), []).append(text)
    short: dict[str, str] = {}
    for cut, originals in sharing.items():
        short |= {originals[0]: cut} if len(originals) == 1 else _told_apart(originals, most)
    if len(set(short.values())) < len(short):
        for number, (text, cut) in enumerate(short.items(), start=1):
            if cut != text:
                short[text] = f"{cut[: most - len(str(number)) - 3]} ({number})"
    return [short[text] for text in texts]


def _without_middle(text: str, most: int) -> str:
    n_last = most // 4
    return text if len(text) <= most else f"{text[: most - n_last - 1]}…{text[-n_last:]}"


def _told_apart(texts: list[str], most: int) -> dict[str, str]:
    """Each from the word where they begin to differ, as with questions that share a stem."""
    differs = (i for i, letters in enumerate(zip_longest(*texts)) if len(set(letters)) > 1)
    n_shared = next(differs)
    start = max(texts[0].rfind(" ", 0, n_shared) + 1, n_shared - most // 4)
    return {text: _without_middle(f"…{text[start:]}", most) for text in texts}
