"""What a table holds beside its variables: text, row numbers, background and rows of totals."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fa_pymc.data.arrays import Array
from fa_pymc.data.missing_codes import MOST_CODES, MOST_LEVELS, find_codes, tally
from fa_pymc.display import listing

VARIABLE, TEXT, ROW_NUMBERS = "variable", "text", "row numbers"
BLANK = "blank"  # no name and no values, as after a trailing delimiter
LISTS, DATES = "lists", "dates"
EMPTY = "empty"  # a name, but no values in the whole file
DATE_OUT_OF_RANGE = "A date in {} lies outside the years 1 to 9999. Correct it."

_ALWAYS_IDENTIFIER = re.compile(r"(?i)id|.*[\s_.]id|unnamed: ?\d+|\.\.\.\d+|")
_IDENTIFIER_IF_UNIQUE = re.compile(
    r"(?i:index|row|row.?(names?|numbers?|no|id)|no\.?|nr\.?|#|case|obs|subject|participant|"
    r"respondent)|.*[a-z]I[dD]"
)
_PERHAPS_IDENTIFIER = re.compile(
    r"(?i)(case|resp|respondent|response|subj|subject|participant|person|record|student|user|"
    r"p|s|u|r)[\s_.]?(id|no|nr|num|number|code)|id[\s_.]?(no|nr|num|number|code)|lfdn|seqn|serial"
)
# Meant as a number, though not one that can be read safely: 12%, $5, (3), <0.1, 1,5 among 1.5,
# or a spreadsheet's error, such as #DIV/0!.
_NUMBER_LIKE = re.compile(
    r"[-+(<>~$€£\s]*\d[\d\s]*(?:[.,]\d+)?(?:[.,]\d{1,3})?[\s%$€£)*]*|#[A-Z/0]+[!?]"
)
LONG_COUNT = 10  # so many rows that count up by one are no measurement

FEWEST_ITEMS = 3  # of a battery
FAR_BEYOND_SCALE = 3  # times its highest answer
LAST_ROWS = 5  # where a row of totals would be
ROUNDED_MEAN = 0.051  # how far off a mean is at one decimal

_BACKGROUND_WORDS = re.compile(
    r"age(yr|mo|years?|months?|group|grp|cat)?s?|alter|edad|leeftijd|yob|birth(year)?|byear|"
    r"sex[eo]?|gender|geschlecht|g[eé]nero|geslacht|(fe)?male|"
    r"grade|class|klasse|school|edu|educ|education|bildung|income|race|ethnicity|marital|country|"
    r"duration|dauer|elapsed|(total|test|completion)?time|timestamp|seconds|minutes|"
    r"progress|status|finished|consent|latitude|longitude|(post|zip)code|zip|"
    r"[dfps]?(weight|wgt|wght|wt)s?|gewicht"
)


# The role of a column


def role_of(name: str, values: Array, words: pd.Series | None) -> str:
    """A column's role, from its first chunk: its numbers (n,), NaN elsewhere, and its words."""
    if _is_row_numbers(name, values):
        return ROW_NUMBERS
    if words is not None and is_mostly_words(values, words):
        return TEXT
    return VARIABLE if name or not np.isnan(values).all() else BLANK


def is_identifier_name(name: str) -> bool:
    patterns = _ALWAYS_IDENTIFIER, _IDENTIFIER_IF_UNIQUE, _PERHAPS_IDENTIFIER
    return any(pattern.fullmatch(name) for pattern in patterns)


def _is_row_numbers(name: str, values: Array) -> bool:
    is_always, if_unique = _ALWAYS_IDENTIFIER.fullmatch(name), _IDENTIFIER_IF_UNIQUE.fullmatch(name)
    start = values[:3].tolist()  # a quick test, which spares most columns of a wide table the rest
    may_count = start in ([0, 1, 2], [1, 2, 3]) or any(map(math.isnan, start))
    if not (is_always or if_unique or may_count):
        return False
    numbers = values[~np.isnan(values)]
    if len(numbers) < 3 or not np.isfinite(numbers).all() or (numbers % 1).any():
        return False
    if is_always:  # stacked tables repeat their numbers
        return True
    if if_unique:
        return len(np.unique(numbers)) == len(numbers)
    return len(numbers) >= LONG_COUNT and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()


def is_mostly_words(values: Array, words: pd.Series) -> bool:
    """Whether the distinct words outnumber the cells that are, or are meant as, numbers."""
    counts = words.value_counts()
    is_meant = np.array([bool(_NUMBER_LIKE.fullmatch(word)) for word in counts.index], dtype=bool)
    return bool(np.count_nonzero(~np.isnan(values)) + counts[is_meant].sum() < np.sum(~is_meant))


# Background columns, answers in words and rows of totals


def find_background(table: pd.DataFrame) -> list[str]:
    """The columns that look like age, sex, duration or an id, if most others form a battery.

    A battery's items have numbered names, or share one response scale.
    """
    names, values = list(table.columns), table.to_numpy()
    if not len(values):
        return []
    is_numbered = _is_numbered(names)
    is_on_scale, is_off_scale = _against_response_scale(values)
    is_background = np.zeros(len(names), dtype=bool)
    for j, name in enumerate(names):
        if is_numbered[j]:
            continue
        if is_on_scale[j]:  # it may be an item, such as "class_enjoyable"
            is_background[j] = bool(_BACKGROUND_WORDS.fullmatch(name.lower()))
        else:
            is_background[j] = (
                is_off_scale[j] or is_background_name(name) or _is_running_number(values[:, j])
            )
    n_items = np.sum((is_numbered | is_on_scale) & ~is_background)
    # Numbered questions include those about age, which then stand out by their values alone.
    if 3 * is_on_scale.sum() >= 2 * len(names):
        is_background |= is_off_scale & (np.fmax.reduce(values) > MOST_LEVELS)
    if n_items < FEWEST_ITEMS or 2 * n_items <= np.sum(~is_background):
        return []
    return [name for name, is_flagged in zip(names, is_background) if is_flagged]


def is_background_name(name: str) -> bool:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return is_identifier_name(name) or any(map(_BACKGROUND_WORDS.fullmatch, words))


def _is_running_number(column: Array) -> bool:
    return len(column) >= LONG_COUNT and bool(
        (column == np.round(column)).all() and (column[1:] > column[:-1]).all()
    )


def _stem(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _is_numbered(names: Sequence[str]) -> Array:
    """Whether each name is one of several that differ only in their numbers, as x1, x2, x3."""
    stems = [_stem(name) for name in names]
    sizes = Counter(stems)
    return np.array(["#" in stem and sizes[stem] >= FEWEST_ITEMS for stem in stems])


def _against_response_scale(values: Array) -> tuple[Array, Array]:
    """Which columns are on the response scale that most share, and which are plainly not (p,)."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    is_whole = ((values == np.round(values)) | np.isnan(values)).all(axis=0) & np.isfinite(low)
    is_scale = is_whole & (low < high) & (high < low + MOST_LEVELS)
    nothing = np.zeros(len(low), dtype=bool)
    if not is_scale.any():
        return nothing, nothing
    (bottom, top), n_spanning = Counter(zip(low[is_scale], high[is_scale])).most_common(1)[0]
    is_on_scale = is_scale & (low >= bottom) & (high <= top)
    if n_spanning < FEWEST_ITEMS or 2 * n_spanning <= len(low):
        return is_on_scale & (n_spanning >= FEWEST_ITEMS), nothing
    is_binary = is_scale & (high == low + 1) & (top > bottom + 2)
    is_far = is_whole & (high > FAR_BEYOND_SCALE * top) & (high > MOST_LEVELS)
    if items := [j for j in np.flatnonzero(is_far) if _has_few_strays(values[:, j], bottom, top)]:
        # The screen for codes has the better advice for those that it will stop.
        for columns in find_codes([tally(column) for column in values.T]).values():
            is_far[np.intersect1d(items, columns)] = False
    return is_on_scale & ~is_binary, is_binary | is_far


def _has_few_strays(column: Array, bottom: float, top: float) -> bool:
    """Whether it is on the scale but for a few codes or typing slips."""
    strays = column[(column < bottom) | (column > top)]
    n_observed = int(np.count_nonzero(~np.isnan(column)))
    return 2 * len(strays) < n_observed and len(np.unique(strays)) <= MOST_CODES


def check_worded_answers(words: Mapping[str, pd.Series], variables: Sequence[str]) -> None:
    """Raise if text columns share a few words, and seem to be items.

    They do if they outnumber the `variables` that are in numbers, or are numbered as those are.
    """
    vocabularies = {name: set(cells) for name, cells in words.items()}
    few = {name: used for name, used in vocabularies.items() if 2 <= len(used) <= MOST_LEVELS + 2}
    usage = Counter(word for used in few.values() for word in used)
    items = [name for name, used in few.items() if 2 * sum(usage[w] > 1 for w in used) > len(used)]
    n_numeric = sum(not is_background_name(name) for name in variables)
    is_in_battery = bool(set(map(_stem, items)) & set(map(_stem, variables)))
    if len(items) < 2 or (len(items) < n_numeric and not is_in_battery):
        return
    answers = sorted({word for name in items for word in few[name]})
    raise ValueError(
        f"Columns {listing(items)} hold responses in words: {listing(map(repr, answers), 30)}. "
        "List them from the lowest to the highest with --answers 'lowest,...,highest' (answers= in "
        "Python), and declare any that means nonresponse with --missing. If these columns are not "
        "items, leave them out with --exclude."
    )


def check_last_rows(values: Array) -> None:
    """Raise if one of the last rows (n, p) holds the sums or the means of the answers above it."""
    n, p = values.shape
    if p < FEWEST_ITEMS:
        return
    for row in range(max(n - LAST_ROWS, LONG_COUNT), n):
        above, cells = values[:row], values[row]
        if kind := _kind_of_summary(above, cells):
            place = "The last row" if row == n - 1 else f"Row {n - row} from the end"
            raise ValueError(
                f"{place} holds each column's {kind}, so it is a summary and not an observation. "
                "Delete it, and any others like it."
            )


def _kind_of_summary(above: Array, cells: Array) -> str | None:
    """The row's kind, "sum" or "mean", if it lies beneath whole numbers and is no one's answers."""
    if not np.isfinite(cells).all() or (above[:LONG_COUNT] % 1 > 0).any():
        return None
    sums, counts = np.nansum(above, axis=0), np.count_nonzero(~np.isnan(above), axis=0)
    if np.array_equal(cells, sums) and (cells > np.fmax.reduce(above)).any():
        return "sum"
    is_mean = (np.abs(cells * counts - sums) <= ROUNDED_MEAN * counts).all()
    return "mean" if is_mean and (cells % 1).any() and not (above % 1 > 0).any() else None
