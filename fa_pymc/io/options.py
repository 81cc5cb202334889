"""What the user says about a file: the options, and lists of columns such as a,b,c or a:c."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from fa_pymc.display import listing, visible
from fa_pymc.io.survey import is_identifier_name


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read_table`."""

    columns: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    keep: Sequence[str] = ()
    n_obs: int | None = None
    ddof: int = 0
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()
    real: Sequence[str] = ()
    answers: Sequence[str] = ()
    ordinal: Sequence[str] = ()  # for commands: "all", "none", "auto" or columns
    group: str | None = None  # for commands: the column of `keep` that is known to hold labels,
    weights: str | None = None  # and the one that is known to hold numbers
    id_column: str | None = None  # by default, one that looks like it
    ids_as_text: bool = False  # so that 007 stays 007, which slows the reading of a large file

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ','; got {self.decimal!r}.")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"delimiter must be one character; got {self.delimiter!r}.")
        if self.keep and self.n_obs is not None:
            raise ValueError("A matrix has no rows to keep a column beside. Give the rows instead.")
        if len(self.answer_values) != len(self._answer_words) or len(self._answer_words) == 1:
            raise ValueError(
                "answers must list two answers or more, each once, from the lowest to the highest."
            )

    @property
    def answer_values(self) -> dict[str, float]:
        """Each answer in words, in lower case, and its number: 1, 2, 3, ..."""
        return {word: float(rank) for rank, word in enumerate(self._answer_words, start=1)}

    @property
    def _answer_words(self) -> list[str]:
        words = self.answers[0].split(",") if len(self.answers) == 1 else self.answers
        return [word.strip().lower() for word in words]


def chosen(names: list[str], options: ReadOptions) -> list[int]:
    """The positions of the candidate variables, in the order asked for."""
    wanted = range(len(names)) if options.columns is None else locate(options.columns, names)
    unwanted = {*locate(options.exclude, names), *locate(options.keep, names)}
    if options.id_column is not None:
        unwanted.update(locate([options.id_column], names))
    return [j for j in wanted if j not in unwanted]


def label_positions(names: list[str], options: ReadOptions) -> list[int]:
    """The columns that are kept or may hold the ids, whose cells a reader must leave as written."""
    positions = [j for j in locate(options.keep, names) if names[j] != options.weights]
    if options.id_column is not None:
        positions += locate([options.id_column], names)
    elif options.ids_as_text:
        positions += [j for j, name in enumerate(names) if is_identifier_name(name)]
    return positions


def locate(entries: Iterable[str], names: list[str]) -> list[int]:
    """The positions of these columns. A column's own name is never taken for a list or a range."""
    places = defaultdict(list)
    for j, name in enumerate(names):
        places[name].append(j)
    positions, unknown = [], []
    for part in split_lists(entries, names):
        if part in places:
            positions += places[part]
        elif ends := _ends_of_range(part, places):
            positions += range(ends[0], ends[1] + 1)
        else:
            unknown.append(part)
    if unknown:
        raise ValueError(
            f"The file has no column {listing(unknown)}; it has {listing(filter(None, names))}."
        )
    return list(dict.fromkeys(positions))


def split_lists(entries: Iterable[str], names: list[str]) -> list[str]:
    known, parts = set(names), []
    for entry in entries:
        parts += [entry] if entry in known else [part.strip() for part in entry.split(",")]
    return parts


def _ends_of_range(text: str, places: dict[str, list[int]]) -> tuple[int, int] | None:
    for colon in (i for i, character in enumerate(text) if character == ":"):
        first, last = text[:colon].strip(), text[colon + 1 :].strip()
        if first and last and first in places and last in places:
            if places[first][0] > places[last][-1]:
                raise ValueError(
                    f"The range {visible(text)} runs backward. Write {visible(f'{last}:{first}')}."
                )
            return places[first][0], places[last][-1]
    return None


def columns_option(positions: Sequence[int], names: list[str]) -> str:
    """The --columns option that selects these columns, ready to paste into a shell."""
    parts = []
    for _, pairs in groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0]):
        run = [names[j] for _, j in pairs]
        is_range = len(run) > 2 and "," not in run[0] + run[-1]
        parts += [f"{run[0]}:{run[-1]}"] if is_range else run
    entries = parts if any("," in part for part in parts) else [",".join(parts)]
    return " ".join(f"--columns {visible(shlex.quote(entry))}" for entry in entries)
