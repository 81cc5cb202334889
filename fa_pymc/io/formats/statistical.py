"""SPSS and Stata files: the numbers behind the labels, with the declared missing values as NaN."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyreadstat

from fa_pymc.display import visible
from fa_pymc.io.layout import Cells, Layout
from fa_pymc.io.options import ReadOptions

# A label that is only such phrases, perhaps after its number: "8. Don't know / refused".
_NO_ANSWER = re.compile(
    r"(?i)[\W\d]*(("
    r"(i )?(do not|don.?t) know|dk|can.?t (choose|say)|refus(ed|al)|prefer not to (say|answer)|"
    r"no (answer|response)|not (answered|asked|applicable)|does not apply|inapplicable|n/?a|"
    r"missing|skipped|wei(ß|ss) nicht|keine angabe|verweigert|ne sait pas|no sabe|no contesta"
    r")\W*)+"
)


def open_statistical(path: Path, options: ReadOptions) -> Cells:
    is_stata = path.suffix.lower() == ".dta"
    read = pyreadstat.read_dta if is_stata else pyreadstat.read_sav
    # These files state their encoding, so only one that the user names is passed on.
    encoding = None if options.encoding == ReadOptions.encoding else options.encoding
    try:
        frame, metadata = read(str(path), encoding=encoding, user_missing=False)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        program = "Stata" if is_stata else "SPSS"
        raise ValueError(
            f"Cannot read {visible(path)} as a file of {program}: {error}. Save it again."
        ) from None
    labels = metadata.variable_value_labels
    layout = Layout(
        [str(name) for name in frame.columns],
        decimal=options.decimal or ".",
        non_answers={j: _non_answers(labels.get(name, {})) for j, name in enumerate(frame.columns)},
    )
    frame.columns = range(frame.shape[1])
    return Cells(layout, iter([frame]))


def _non_answers(labels: Mapping[Any, str]) -> dict[float, str]:
    return {
        float(value): label
        for value, label in labels.items()
        if not isinstance(value, str) and _NO_ANSWER.fullmatch(label)
    }
