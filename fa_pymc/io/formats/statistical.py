"""SPSS and Stata files: the numbers behind the labels, with the declared missing values as NaN."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyreadstat

from fa_pymc.display import listing, visible
from fa_pymc.io.layout import Layout, OpenFile
from fa_pymc.io.options import ReadOptions, label_positions
from fa_pymc.io.survey import DATE_OUT_OF_RANGE, DATES

# A label that is only such phrases, perhaps after its number: "8. Don't know / refused".
_NO_ANSWER = re.compile(
    r"(?i)[\W\d]*(("
    r"(i )?(do not|don.?t) know|dk|can.?t (choose|say)|refus(ed|al)|prefer not to (say|answer)|"
    r"no (answer|response)|not (answered|asked|applicable)|does not apply|inapplicable|n/?a|"
    r"missing|skipped|wei(ß|ss) nicht|keine angabe|verweigert|ne sait pas|no sabe|no contesta"
    r")\W*)+"
)
# The display formats of dates and times: SPSS's, and then Stata's.
_DATE_FORMAT = re.compile(r"[AEJS]?DATE|[DM]?TIME|YMDHMS|QYR|MOYR|WKYR|%-?(t[cCdwmqh]|d)")


def open_statistical(path: Path, options: ReadOptions) -> OpenFile:
    # One date that Python cannot hold would stop the reading, so only those in use are converted.
    frame, metadata = _read(path, options, disable_datetime_conversion=True)
    names, formats = list(frame.columns), metadata.original_variable_types
    dates = [j for j, name in enumerate(names) if _DATE_FORMAT.match(formats[name] or "")]
    if kept_dates := [names[j] for j in label_positions(names, options) if j in dates]:
        frame[kept_dates] = _read(path, options, usecols=kept_dates)[0][kept_dates]
    labels = {j: metadata.variable_value_labels.get(name, {}) for j, name in enumerate(names)}
    layout = Layout(
        names,
        decimal=options.decimal or ".",
        unusable=dict.fromkeys(dates, DATES),
        non_answers={j: _non_answers(own) for j, own in labels.items()},
        value_labels=labels,
        has_types=True,
    )
    frame.columns = range(frame.shape[1])
    return OpenFile(layout, iter([frame]))


def _read(path: Path, options: ReadOptions, **keywords: Any) -> tuple[Any, Any]:
    is_stata = path.suffix.lower() == ".dta"
    read = pyreadstat.read_dta if is_stata else pyreadstat.read_sav
    # These files state their encoding, so only one that the user names is passed on.
    encoding = None if options.encoding == ReadOptions.encoding else options.encoding
    try:
        return read(str(path), encoding=encoding, user_missing=False, **keywords)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        program = "Stata" if is_stata else "SPSS"
        raise ValueError(
            f"Cannot read {visible(path)} as a file of {program}: {error}. Save it again."
        ) from None
    except OverflowError:
        raise ValueError(DATE_OUT_OF_RANGE.format(listing(keywords["usecols"]))) from None


def _non_answers(labels: Mapping[Any, str]) -> dict[float, str]:
    return {
        float(value): label
        for value, label in labels.items()
        if not isinstance(value, str) and _NO_ANSWER.fullmatch(label)
    }
