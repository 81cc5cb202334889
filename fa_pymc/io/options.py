"""What the user says about a file."""

from collections.abc import Sequence
from dataclasses import dataclass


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
