"""Turning chunks of cells into variables and labels, and accounting for each column left out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.data.arrays import Array, as_names
from fa_pymc.data.items import ORDERED, answer_scores
from fa_pymc.data.missing_codes import REAL_VALUES
from fa_pymc.display import count, listing, visible
from fa_pymc.io.layout import (
    NONE,
    UNCALCULATED,
    Layout,
    ReadOptions,
    chosen,
    has_ordered_words,
    is_missing,
    is_number,
    locate,
    plain_number,
    split_lists,
    tidy,
    to_numbers,
)
from fa_pymc.io.survey import (
    BLANK,
    DATES,
    EMPTY,
    LAST_ROWS,
    LISTS,
    ROW_NUMBERS,
    TEXT,
    VARIABLE,
    check_last_rows,
    check_worded_answers,
    is_identifier_name,
    is_mostly_words,
    role_of,
)

_SUMMARY = re.compile(r"(?i)(grand )?totals?:?|sum|mean|average")
LONG_COLUMN = 10_000  # rows: such a column is quicker to copy by itself than by way of a table
STRAY_NUMBERS = 10  # a text column may have a few answers that happen to be numbers

NEVER_LABELS = ("", ".", "#N/A", "#NULL!", "<NA>")  # only programs write these, for a missing value
# A leading zero, or more digits than a float holds.
_CODE = re.compile(r"[-+]?(0\d.*|\d{16,})")
_SHORTEST_FORM = re.compile(r"-?(0|[1-9]\d*)([.,](0|\d*[1-9]))?")  # 2, 2.0 and 2.5, but not 2.50


class Rows(NamedTuple):
    """A chunk's rows that have values: the `variables`, and the cells `kept` beside them."""

    variables: pd.DataFrame
    kept: pd.DataFrame


class ColumnReader:
    """Reads one file's chunks. The first settles each column's role; the others must agree."""

    def __init__(self, layout: Layout, options: ReadOptions) -> None:
        self.layout, self.options = layout, options
        self.missing = MissingCodes(options.missing, layout)
        self.real = real_values(options.real, layout)
        self.named = set(split_lists(options.columns or (), layout.names))
        candidates = chosen(layout.names, options)
        self.roles = {
            j: layout.unusable[j]
            for j in candidates
            if j in layout.unusable and layout.names[j] not in self.named
        }
        self.positions = np.array([j for j in candidates if j not in self.roles], dtype=int)
        self.kept_positions = locate(options.keep, layout.names)
        limits.check_variables(len(self.positions))
        self._check_types([*self.positions.tolist(), *self.kept_positions])
        self.has_values = np.zeros(len(self.positions), dtype=bool)
        self.id_position: int | None = None
        self.ordered: list[str] = []  # the variables that are ordinal by their type or their words
        self.ranks: dict[int, dict[Any, float]] = {}  # of ordered categories, by position

    def parts(self, chunks: Iterable[pd.DataFrame]) -> Iterator[Rows]:
        for number, chunk in enumerate(chunks):
            values, words = self._parse(chunk, self.positions)
            if number == 0:
                self._settle_roles(chunk, values, words)
            is_value = ~np.isnan(values)
            self._check(chunk.index, is_value, words)
            self._check_labels(values)
            self.has_values |= is_value.any(axis=0)
            names = as_names(map(self.layout.label, self.positions[self.is_variable]))
            is_filled = is_value[:, self.is_variable].any(axis=1)
            filled = values if self.is_variable.all() else values[:, self.is_variable]
            filled = filled if is_filled.all() else filled[is_filled]
            variables = pd.DataFrame(filled, columns=names, copy=False)
            if self.real:
                variables.attrs[REAL_VALUES] = self.real
            if self.ordered:
                variables.attrs[ORDERED] = self.ordered
            yield Rows(variables, self._kept(chunk)[is_filled])
        if not self.has_values.any():
            raise ValueError("The file has no rows of values.")

    @property
    def empty(self) -> list[str]:
        """The variables that have had no value so far, unless they were asked for by name."""
        unfilled = self.positions[self.is_variable & ~self.has_values]
        return [name for name in map(self.layout.label, unfilled) if name not in self.named]

    @property
    def left_out(self) -> dict[str, str]:
        reasons = {
            self.layout.label(j): role
            for j, role in sorted(self.roles.items())
            if role not in (VARIABLE, BLANK)
        }
        return reasons | dict.fromkeys(self.empty, EMPTY)

    def joined(self, parts: list[Rows]) -> Rows:
        """The whole file's rows, with the kept cells as numbers or as labels."""
        rows = pd.concat([part.variables for part in parts], ignore_index=True)
        rows = rows.drop(columns=self.empty)
        check_last_rows(rows.to_numpy())
        kept = self.kept_columns(pd.concat([part.kept for part in parts]))
        self.missing.warn_of_unmatched()
        return Rows(rows, kept)

    def kept_columns(self, cells: pd.DataFrame) -> pd.DataFrame:
        """The whole file's kept cells, as numbers or as labels."""
        ids, cells = cells.index, cells.reset_index(drop=True)
        kept = {}
        for j in self.kept_positions:
            # A column of groups or clusters has few distinct cells, and each is read only once.
            index, distinct = pd.factorize(cells[j], use_na_sentinel=False)
            column = self._kept_column(pd.Series(distinct), j)
            kept[self.layout.label(j)] = column.take(index).reset_index(drop=True)
        return pd.DataFrame(kept, cells.index).set_axis(ids)

    def notes(self, kept: pd.DataFrame | None = None) -> list[str]:
        """Sentences on what was skipped, and on labels, such as NA, that may have meant missing."""
        n_rows, notes = self.layout.n_wording_rows, []
        if n_rows:
            notes.append(f"Skipped {count(n_rows, 'row')} of question wording below the header.")
        for name, column in () if kept is None else kept.select_dtypes(exclude="number").items():
            if doubtful := listing(map(repr, filter(is_missing, column.dropna().unique()))):
                notes.append(
                    f"Column {visible(name)} keeps {doubtful} among its labels. To read a label "
                    "as a missing value, declare it as a missing code (--missing)."
                )
        if columns := [f"{name} ({why})" for name, why in self.left_out.items()]:
            notes.append(f"Left out: {listing(columns, 50)}.")
        return notes

    def _kept_column(self, cells: pd.Series, position: int) -> pd.Series:
        """The column as numbers if that loses nothing, and otherwise as the labels written."""
        layout, name = self.layout, self.layout.names[position]
        numbers, words = to_numbers(cells, layout.decimal, answers={})
        was_number = ~np.isnan(numbers)
        self.missing.blank_numbers(numbers[:, None], np.array([position]))
        if name == self.options.weights and words.empty:
            return pd.Series(numbers, cells.index)

        texts = cells.astype(object).map(as_written).astype("str")
        blanks = [*NEVER_LABELS, "NA"] if layout.has_bare_na else NEVER_LABELS
        texts, is_group = texts.mask(texts.isin(blanks)), name == self.options.group
        if labels := _labels_in_use(cells, layout.value_labels.get(position, {}), is_group):
            texts = cells.map(labels).astype("str").fillna(texts)
        texts = self.missing.without_words(texts, position).reindex(cells.index)
        texts = texts.mask(was_number & np.isnan(numbers)).astype("str")

        values = pd.Series(numbers, cells.index).where(texts.notna())
        # N/A and its like are missing values only among numbers.
        written = texts[words.index] if was_number.any() else texts
        if labels or written.notna().any():
            return texts
        return texts if _are_codes(cells[values.notna()], values, layout, is_group) else values

    def _check_types(self, positions: list[int]) -> None:
        for j in positions:
            name, kind = visible(self.layout.label(j)), self.layout.unusable.get(j)
            if kind == LISTS:
                raise ValueError(
                    f"Column {name} holds lists. Give each of their entries a column of its own, "
                    "or leave it out."
                )
            if kind == DATES and j not in self.kept_positions:
                raise ValueError(f"Column {name} holds dates or times, not numbers. Leave it out.")

    def _parse(self, chunk: pd.DataFrame, positions: Array) -> tuple[Array, dict[int, pd.Series]]:
        """These columns' numbers (n, p), and their cells in words, by position in the file."""
        is_numeric = np.array([dtype.kind in "biuf" for dtype in chunk.dtypes])[positions]
        values, words = np.empty((len(chunk), len(positions)), order="F"), {}
        if len(chunk) > LONG_COLUMN:
            for i in np.flatnonzero(is_numeric):
                values[:, i] = chunk[positions[i]].to_numpy(float)
        elif is_numeric.any():
            values[:, is_numeric] = chunk.take(positions[is_numeric], axis=1).to_numpy(float)
        answers = self.options.answer_values
        for i in np.flatnonzero(~is_numeric):
            j = int(positions[i])
            cells = self._ranked(chunk[j], j) if j in self.layout.ordered else chunk[j]
            values[:, i], found = to_numbers(cells, self.layout.decimal, answers)
            if len(found := self.missing.without_words(found, j)):
                words[j] = found
        self.missing.blank_numbers(values, positions)
        return values, words

    def _ranked(self, cells: pd.Series, position: int) -> pd.Series:
        """Ordered categories as numbers, unless the user's own list of answers covers them."""
        if not isinstance(cells.dtype, pd.CategoricalDtype):
            return cells
        if not self.ranks.get(position):  # a later chunk may have fewer categories
            declared = {text.lower() for text, columns in self.missing.codes if columns[position]}
            words = {category: tidy(category).lower() for category in cells.cat.categories}
            steps = [
                category
                for category, word in words.items()
                if word not in declared and (word == NONE or not is_missing(word))
            ]
            if any(words[step] in self.options.answer_values for step in steps):
                return cells
            numbers = [plain_number(words[step]) for step in steps]
            scores = answer_scores(tuple(steps if None in numbers else numbers))
            self.ranks[position] = dict(zip(steps, scores.tolist()))
        return cells.astype(object).replace(self.ranks[position])

    def _settle_roles(
        self, chunk: pd.DataFrame, values: Array, words: dict[int, pd.Series]
    ) -> None:
        names = self.layout.names
        for j, column in zip(self.positions.tolist(), values.T):
            is_named = names[j] in self.named
            self.roles[j] = VARIABLE if is_named else role_of(names[j], column, words.get(j))
        self.is_variable = np.array([self.roles[j] == VARIABLE for j in self.positions], dtype=bool)
        is_text = {j: is_mostly_words(values[:, self.positions == j], words[j]) for j in words}
        variables = [j for j in self.positions[self.is_variable] if not is_text.get(j)]
        if not self.options.answers:
            texts = {self.layout.label(j): words[j] for j in words if is_text[j]}
            check_worded_answers(texts, [names[j] for j in variables] if len(texts) > 1 else [])
        if not self.is_variable.any():
            raise ValueError(
                "The file has no numeric columns to analyse. Check --delimiter and --columns."
            )
        self.id_position = self._find_id(chunk)
        worded = chunk.select_dtypes(exclude="number").columns
        self.ordered = [
            self.layout.label(j)
            for j in variables
            if j in self.layout.ordered
            or (j in worded and has_ordered_words(chunk[j], self.options.answer_values))
        ]

    def _find_id(self, chunk: pd.DataFrame) -> int | None:
        """A column that is no variable and tells the rows apart: by choice, one with a name."""
        if self.options.id_column is not None:
            return locate([self.options.id_column], self.layout.names)[0]
        found = [
            j
            for j, name in enumerate(self.layout.names)
            if self.roles.get(j) not in (VARIABLE, BLANK, LISTS, DATES)
            and (self.roles.get(j) == ROW_NUMBERS or is_identifier_name(name))
            and chunk[j].nunique() > len(chunk) / 2
        ]
        return min(found, key=lambda j: not self.layout.names[j], default=None)

    def _kept(self, chunk: pd.DataFrame) -> pd.DataFrame:
        """The cells asked for, by position. The index has the cells of any ids."""
        kept = chunk[self.kept_positions]
        if self.id_position is not None:
            ids = chunk[self.id_position].to_numpy(dtype=object)
            kept.index = pd.Index(ids, dtype=object, name=self.layout.label(self.id_position))
        return kept

    def _check(self, index: pd.Index, is_value: Array, words: dict[int, pd.Series]) -> None:
        for i, j in enumerate(self.positions.tolist()):
            role, found = self.roles[j], words.get(j)
            if found is not None:
                if role == VARIABLE:
                    raise ValueError(self._not_a_number(j, found))
                self._check_for_summary(j, found, index[-1])
            n_words = 0 if found is None else len(found)
            was_text = role == TEXT and is_value[:, i].sum() > max(STRAY_NUMBERS, n_words)
            was_blank = role == BLANK and is_value[:, i].any()
            if was_text or was_blank:
                row = index[is_value[:, i].argmax()]
                raise ValueError(
                    f"{self._place(j, row)}: numbers follow where there were none. "
                    "Choose with --columns or --exclude."
                )

    def _check_labels(self, values: Array) -> None:
        """Raise if a variable holds a value that the file itself labels as no answer."""
        found: dict[tuple[float, str], list[str]] = {}
        for i, j in enumerate(self.positions.tolist()):
            for code, label in self.layout.non_answers.get(j, {}).items():
                is_met = self.roles[j] == VARIABLE and code in values[:, i]
                if is_met and code not in self.real:
                    found.setdefault((code, label), []).append(self.layout.label(j))
        if not found:
            return
        places = [
            f"{code:.10g} is {label!r} in {listing(names)}"
            for (code, label), names in found.items()
        ]
        codes = ",".join(dict.fromkeys(f"{code:.10g}" for code, _ in found))
        raise ValueError(
            "The file labels values as nonresponse, without declaring them missing: "
            f"{'; '.join(places)}. Pass --missing {codes} for every column or --missing "
            f"COLUMNS={codes} for some, or --real {codes} if they are categories of the scale "
            "(missing= and real= in Python)."
        )

    def _not_a_number(self, position: int, words: pd.Series) -> str:
        place, word = self._place(position, words.index[0]), words.iloc[0]
        if word == UNCALCULATED:
            return (
                f"{place}: the formula has never been calculated. Open the workbook in a "
                "spreadsheet program and save it, or leave the column out with --exclude."
            )
        if self.options.answers:
            return (
                f"{place}: {word!r} is not among the responses "
                f"{listing(self.options.answer_values)}. Add it to --answers, or declare it with "
                "--missing."
            )
        is_named_text = self.layout.names[position] in self.named and len(words) > STRAY_NUMBERS
        dummies = " For a covariate, code its categories as columns of 0 and 1." * is_named_text
        return (
            f"{place}: {word!r} is not a number. Correct it, declare it with --missing, or leave "
            "the column out with --exclude; if the table was misread, see --decimal and "
            f"--header-row.{dummies}"
        )

    def _check_for_summary(self, position: int, words: pd.Series, last_row: int) -> None:
        for row, word in words[words.index > last_row - LAST_ROWS].items():
            if _SUMMARY.fullmatch(word) and (words == word).sum() == 1:
                raise ValueError(
                    f"{self._place(position, row)}: {word!r} marks a summary, not an observation. "
                    "Delete that row."
                )

    def _place(self, position: int, row: int) -> str:
        place = f"Column {visible(self.layout.label(position))}, row {row + 1}"
        line = row + 1 + self.layout.skip
        if self.layout.letters is not None:
            return f"{place} (cell {self.layout.letters[position]}{line})"
        return f"{place} (line {line} of the file)" if self.layout.skip else place


# The codes that the user declares to be missing, or to be real


class MissingCodes:
    """The numbers and words that mean missing: "-99", "-99,999" or, for some columns, "A1:O5=9"."""

    def __init__(self, entries: Sequence[str], layout: Layout) -> None:
        self.codes: list[tuple[str, Array]] = []  # each text, and True for its columns
        self.matched: set[int] = set()  # the places in `codes` of those that a cell has had
        for entry in entries:
            columns = np.ones(len(layout.names), dtype=bool)
            where, _, listed = entry.rpartition("=")
            if where:
                columns = np.isin(np.arange(len(columns)), locate([where], layout.names))
            self.codes += [(text, columns) for text in _split(listed if where else entry, layout)]

    def blank_numbers(self, values: Array, positions: Array) -> None:
        """Set to NaN the cells of `values` (n, p), which has the file's columns at `positions`."""
        for i, (text, columns) in enumerate(self.codes):
            if (number := plain_number(text)) is None:
                continue
            matches = values == number
            if number % 1:  # a file in single precision holds -99.9 as -99.900002
                with np.errstate(over="ignore"):
                    matches = values.astype(np.float32) == np.float32(number)
            matches &= columns[positions]
            if matches.any():
                values[matches] = np.nan
                self.matched.add(i)

    def without_words(self, words: pd.Series, position: int) -> pd.Series:
        for i, (text, columns) in enumerate(self.codes):
            if columns[position] and (matches := words.str.lower() == text.lower()).any():
                words = words[~matches]
                self.matched.add(i)
        return words

    def warn_of_unmatched(self) -> None:
        unused = [text for i, (text, _) in enumerate(self.codes) if i not in self.matched]
        if unmatched := listing(repr(text) for text in unused if not is_missing(text)):
            message = f"No value matches the missing-value code {unmatched}. Check its spelling."
            display.warn(message)


def real_values(entries: Sequence[str], layout: Layout) -> list[float]:
    values = []
    for text in (text for entry in entries for text in _split(entry, layout)):
        if (number := plain_number(text)) is None:
            raise ValueError(f"--real (real= in Python) takes numbers; got {text!r}.")
        values.append(number)
    return values


def _split(entry: str, layout: Layout) -> list[str]:
    """An entry split at its commas, but for those in a phrase ("No, sorry") and decimal commas."""
    parts = [part.strip() for part in entry.split(",")]
    if layout.has_decimal_commas and re.fullmatch(r"\s*[-−]?\d+,\d\d?\s*", entry):
        return [entry.strip()]
    if all(plain_number(part) is not None for part in parts):
        return parts
    return [part.strip() for part in re.split(r",(?! )", entry)]


# The columns that are kept beside the variables: groups, weights and ids. Whether one holds numbers
# or labels depends on all its cells, so that is settled after the last chunk.


def as_written(cell: Any) -> str:
    """A cell's text. A whole number that the file stores as a float has no decimal point."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.isna(cell) is True else str(cell).strip()


def _are_codes(cells: pd.Series, values: pd.Series, layout: Layout, is_group: bool) -> bool:
    """Whether the cells say more than their `values`, as 01 does, or 1.10 beside 1.1."""
    distinct = cells.unique()
    texts = set(map(as_written, distinct))
    if layout.has_types and any(isinstance(cell, str) and is_number(cell) for cell in distinct):
        return True
    if is_group and not all(map(_SHORTEST_FORM.fullmatch, texts)):
        return True
    return len(texts) > values.nunique() or any(map(_CODE.fullmatch, texts))


def _labels_in_use(cells: pd.Series, labels: Mapping[Any, str], is_group: bool) -> dict[Any, str]:
    """The file's value `labels` that are to stand for these cells' codes.

    A group shows any that it has, but an age with a label for 99 alone is still a number. A label
    that two codes share is followed by the code, so that no groups merge.
    """
    codes = cells.dropna().unique() if labels else ()
    used = {code: labels.get(code, "").strip() or as_written(code) for code in codes}
    uses = Counter(used.values())
    shown = {
        code: label if uses[label] == 1 else f"{label} ({as_written(code)})"
        for code, label in used.items()
        if code in labels
    }
    return shown if is_group or 2 * len(shown) >= len(used) else {}
