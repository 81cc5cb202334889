"""The commands' options. Those that belong together are the fields of a dataclass."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fa_pymc.data.tolerances import LOWEST_FLOOR
from fa_pymc.display import count, visible
from fa_pymc.io.options import ReadOptions
from fa_pymc.rotation.criteria import DEFAULTS, Rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.inputs import N_CHAINS, N_DRAWS, N_TUNE

MIN_UNIQUENESS = LOWEST_FLOOR
LONGEST_TEXT = 1e7  # bytes: a larger file is data, and not a model's syntax
ROTATIONS = ", ".join(["none", *(name for name in DEFAULTS if name != "target")])

File = Annotated[
    Path,
    Argument(help="A CSV, TSV, Excel, Parquet, SPSS or Stata file, one row per observation."),
]
Factors = Annotated[int | None, Option("--factors", "-k", help="The number of factors.")]
Seed = Annotated[int, Option(help="The random seed.")]
Draws = Annotated[int, Option(help="Posterior draws per chain.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Entries = list[str] | None  # of an option that may be repeated


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass among a command's parameters, in its place."""
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            shown += inspect.signature(groups[name]).parameters.values()
        else:
            shown.append(parameter)

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{key: given.pop(key) for key in group.__dataclass_fields__})
        command(**given)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in shown]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return run


@dataclass(frozen=True)
class FitOptions:
    factors: Factors = None
    rotation: Annotated[str, Option(help=f"{ROTATIONS}.")] = "varimax"
    min_uniqueness: Annotated[
        float, Option(help="The floor on uniquenesses, as a share of variance.")
    ] = MIN_UNIQUENESS
    seed: Seed = 0

    @property
    def criterion(self) -> str | None:
        name = self.rotation.lower()
        if name == "target":
            raise ValueError("A target rotation needs a matrix: use fa_pymc.rotate in Python.")
        return None if name == "none" else Rotation(name).method


@dataclass(frozen=True)
class SamplingOptions:
    draws: Draws = N_DRAWS
    tune: Annotated[int, Option(help="Tuning steps per chain.")] = N_TUNE
    chains: Annotated[int, Option(help="The number of chains.")] = N_CHAINS


def _model(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="The model", show_default=False)


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        list[Path] | None,
        _model("A file with a model in lavaan's syntax, in place of -k. compare takes several."),
    ] = None
    unit_variance: Annotated[
        bool, _model("Fix each factor's variance at 1, not its first loading.", "--unit-variance")
    ] = False
    group: Annotated[str | None, _model("The column that holds each row's group.")] = None
    equal: Annotated[
        Entries, _model("What is equal across groups: loadings,intercepts,residuals.")
    ] = None
    partial: Annotated[
        Entries, _model("A parameter that --equal leaves free, such as 'x3 ~ 1'.")
    ] = None
    family: Annotated[str, _model("normal, or student for rows with heavy tails.")] = "normal"
    weights: Annotated[str | None, _model("The column that holds sampling weights.")] = None

    def __post_init__(self) -> None:
        if (self.equal or self.partial) and self.group is None:
            raise ValueError(
                "--equal and --partial are about groups: name their column with --group."
            )

    @property
    def files(self) -> list[Path]:
        return self.model or []

    def one(self, n_factors: int | None) -> FactorModel:
        if len(self.files) > 1:
            raise ValueError("Give one --model here. To weigh several, use fa-pymc compare.")
        if (n_factors is None) == (not self.files):
            raise ValueError("Give either a number of factors, as in -k 3, or --model FILE.")
        return self._of_count(n_factors) if n_factors is not None else self._of_file(self.files[0])

    def several(self, counts: Sequence[int]) -> dict[Any, FactorModel]:
        """The models by number of factors or, if there are files, by a name that is unique."""
        if not (counts or self.files):
            raise ValueError("Give numbers of factors, as in -k 1-5, or --model for each model.")
        if not self.files:
            return {k: self._of_count(k) for k in counts}
        names = [path.stem for path in self.files]
        if len(set(names)) < len(names):
            names = list(map(str, self.files))
        models = {name: self._of_file(path) for name, path in zip(names, self.files)}
        return models | {count(k, "factor"): self._of_count(k) for k in counts}

    def _of_count(self, n_factors: int) -> FactorModel:
        if self.group is not None:
            raise ValueError("--group needs --model, whose text says what the groups share.")
        return FactorModel(n_factors, **self._settings)

    def _of_file(self, path: Path) -> FactorModel:
        text = read_model_text(path)
        try:
            return FactorModel(text, **self._settings)
        except ValueError as error:
            raise ValueError(f"{visible(path)}: {error}") from None

    @property
    def _settings(self) -> dict[str, Any]:
        return {
            "unit_variance": self.unit_variance,
            "group": self.group,
            "equal": [kind.strip() for entry in self.equal or () for kind in entry.split(",")],
            "partial": self.partial or (),
            "family": self.family.lower(),
        }


def _file(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Reading the file", show_default=False)


@dataclass(frozen=True)
class FileOptions:
    columns: Annotated[Entries, _file("Use only these columns: a,b,c or A1:O5.")] = None
    exclude: Annotated[Entries, _file("Leave out these columns: a,b,c or a:c.")] = None
    missing: Annotated[
        Entries, _file("Codes for missing: -99,999; or for some columns, A1:O5=9.")
    ] = None
    real: Annotated[Entries, _file("Values that look like such codes but are real: 99,999.")] = None
    answers: Annotated[Entries, _file("Answers in words, lowest first: Never,Sometimes,Often.")] = (
        None
    )
    ordinal: Annotated[
        Entries,
        _file("Ordinal columns: all, none, or a,b,c. By default, items with up to four values."),
    ] = None
    id_column: Annotated[
        str | None, _file("The column of ids for --scores, if its name does not say so.", "--id")
    ] = None
    n_obs: Annotated[
        int | None, _file("The file is a covariance or correlation matrix of this many rows.")
    ] = None
    ddof: Annotated[int, _file("1 if that matrix has divisor n - 1, as R's cov gives.")] = 0
    encoding: Annotated[str, _file("The text encoding, if not UTF-8: cp1252, utf-16, ...")] = (
        ReadOptions.encoding
    )
    delimiter: Annotated[str | None, _file("The character between fields, or 'tab'.")] = None
    decimal: Annotated[str | None, _file("The decimal mark: '.' or ','.")] = None
    header_row: Annotated[int | None, _file("The header's row, from 1; 0 if there is none.")] = None
    sheet: Annotated[str | None, _file("The workbook's sheet.")] = None

    def for_reader(self, **settings: Any) -> ReadOptions:
        given = {name: value for name, value in asdict(self).items() if value not in (None, [])}
        if self.delimiter in ("tab", r"\t"):
            given["delimiter"] = "\t"
        return ReadOptions(**given, **settings)


def read_model_text(path: Path) -> str:
    """A model's syntax from a file in UTF-8, or in the UTF-16 that Windows' shell writes."""
    if not path.exists() or path.is_dir():
        raise ValueError(f"There is no file {visible(path)}. Put the model's text in a file.")
    if path.stat().st_size > LONGEST_TEXT:
        raise ValueError(f"{visible(path)} is too large to be a model's text.")
    content = path.read_bytes()
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{visible(path)} is not UTF-8 text. Save the model as UTF-8.") from None


def parse_factor_counts(text: str | None) -> list[int]:
    """The numbers of factors in "1,2,3", "1-5" or a mixture."""
    counts: list[int] = []
    for part in () if text is None else text.split(","):
        span = re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part)
        if span is None:
            raise ValueError(
                f"--factors must be a list or a range, such as 1,2,3 or 1-5; got {text!r}."
            )
        counts += range(int(span[1]), int(span[2] or span[1]) + 1)
    return counts
