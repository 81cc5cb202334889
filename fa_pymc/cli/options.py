"""The commands' options, other than those for reading the file."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fa_pymc.rotation.criteria import DEFAULTS, Rotation

File = Annotated[
    Path,
    Argument(help="A CSV, TSV, Excel, Parquet, SPSS or Stata file, one row per observation."),
]
Factors = Annotated[int | None, Option("--factors", "-k", help="The number of factors.")]
FactorCounts = Annotated[
    str | None, Option("--factors", "-k", help="A list or a range: 1,2,3 or 1-5.")
]
RotationName = Annotated[
    str, Option(help=f"none, {', '.join(name for name in DEFAULTS if name != 'target')}.")
]
Floor = Annotated[float, Option(help="The floor on uniquenesses, as a share of variance.")]
Fast = Annotated[bool, Option("--fast", help="Skip LOO, which samples; rank by BIC.")]
Evidence = Annotated[
    bool, Option("--evidence", help="Also sample for each model's evidence and probability.")
]
Seed = Annotated[int, Option(help="The random seed.")]
Draws = Annotated[int, Option(help="Posterior draws per chain.")]
Tune = Annotated[int, Option(help="Tuning steps per chain.")]
Chains = Annotated[int, Option(help="The number of chains.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Report = Annotated[Path | None, Option(help="Also write a self-contained HTML page.")]
Export = Annotated[
    Path | None, Option(help="Also write every table as .xlsx, or the loadings as .csv.")
]
Scores = Annotated[
    Path | None, Option(help="Also write each row's id and factor scores, as .csv or .xlsx.")
]
Save = Annotated[Path | None, Option(help="Also save the result as netCDF, for fa_pymc.load.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Let an output replace a file that fa-pymc did not write.")
]


def parse_rotation(name: str) -> str | None:
    if name.lower() == "target":
        raise ValueError("A target rotation needs a matrix: use fa_pymc.rotate in Python.")
    return None if name.lower() == "none" else Rotation(name.lower()).method


def parse_factor_counts(text: str | None) -> list[int]:
    """From "1,2,3", "1-5" or a mixture."""
    counts: list[int] = []
    for part in () if text is None else text.split(","):
        span = re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part)
        if span is None:
            raise ValueError(
                f"--factors must be a list or a range, such as 1,2,3 or 1-5; got {text!r}."
            )
        counts += range(int(span[1]), int(span[2] or span[1]) + 1)
    return counts
