"""The commands, fit, analyze, demo, compare and identify, and their options."""

import functools
import inspect
import math
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fa_pymc as fa
from fa_pymc.cli.outputs import FitOutputs, Json, Outputs, announcing, print_json, print_parts
from fa_pymc.data.tolerances import LOWEST_FLOOR
from fa_pymc.display import count, visible
from fa_pymc.families.refusals import Feature, check_design
from fa_pymc.io.files import Source, read_source
from fa_pymc.io.layout import ReadOptions
from fa_pymc.report.document import Document
from fa_pymc.report.fits import comparison_document, fit_document
from fa_pymc.report.study import Announce, Request, Study
from fa_pymc.rotation.criteria import DEFAULTS, Rotation
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.design import Design
from fa_pymc.workflow.inputs import N_CHAINS, N_DRAWS, N_TUNE
from fa_pymc.workflow.selection.invariance_steps import with_covariances_over_time

ROW_CELLS = 5e6  # past this, `analyze` streams the file and skips the checks that need its rows
OF_DESIGN = (  # what `identify --json` prints
    *("status", "proof", "degrees_of_freedom", "n_rotational", "n_structural"),
    *("open_parameters", "closing_constraints", "leans_on", "explanation"),
)
LONGEST_TEXT = 1e7  # bytes: a larger file is data, and not a model's syntax
ROTATIONS = ", ".join(["none", *(name for name in DEFAULTS if name != "target")])

File = Annotated[
    Path,
    Argument(help="A CSV, TSV, Excel, Parquet, SPSS or Stata file, one row per observation."),
]
Factors = Annotated[int | None, Option("--factors", "-k", help="The number of factors.")]
Seed = Annotated[int, Option(help="The random seed.")]
Draws = Annotated[int, Option(help="Posterior draws per chain.")]
Entries = list[str] | None  # of an option that may be repeated


# The options. Those that belong together are the fields of a dataclass.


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
        float, Option(help="The lower bound of a uniqueness, as a proportion of variance.")
    ] = LOWEST_FLOOR
    seed: Seed = 0

    @property
    def criterion(self) -> str | None:
        name = self.rotation.lower()
        if name == "target":
            raise ValueError("A target rotation needs a matrix: use fa_pymc.rotate in Python.")
        return None if name == "none" else Rotation(name).method

    def request(self, name: str, source: Source, design: Design | None = None) -> Request:
        call = shlex.join(["fa-pymc", *sys.argv[1:]])
        return Request(name, source, call, self.seed, self.min_uniqueness, design or Design())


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
    group: Annotated[str | None, _model("The column that holds each observation's group.")] = None
    waves: Annotated[
        Entries,
        _model(
            "A factor for each occasion, to test invariance over time: before,after. For several "
            "factors, repeat it for each occasion."
        ),
    ] = None
    equal: Annotated[
        Entries, _model("What is equal across groups: loadings,thresholds,intercepts,residuals.")
    ] = None
    partial: Annotated[
        Entries, _model("A parameter that --equal leaves free, such as 'x3 ~ 1'.")
    ] = None
    parameterization: Annotated[
        str, _model("For ordinal items: delta, or theta for residual variances of 1.")
    ] = "delta"
    family: Annotated[str, _model("normal, or student for data with heavy tails.")] = "normal"
    weights: Annotated[str | None, _model("The column that holds sampling weights.")] = None
    cluster: Annotated[
        str | None, _model("The column that identifies the clusters, such as schools.")
    ] = None

    def __post_init__(self) -> None:
        if (self.equal or (self.partial and not self.waves)) and self.group is None:
            raise ValueError(
                "--equal and --partial are about groups: name their column with --group."
            )

    @property
    def occasions(self) -> list[list[str]] | None:
        """`invariance`'s `waves`."""
        if not self.waves:
            return None
        named = [[name.strip() for name in entry.split(",")] for entry in self.waves]
        return named if len(named) > 1 else [[name] for name in named[0]]

    @property
    def files(self) -> list[Path]:
        return self.model or []

    def one(self, n_factors: int | None) -> FactorModel:
        if len(self.files) > 1:
            raise ValueError("Give one --model here. To compare several, use fa-pymc compare.")
        if (n_factors is None) == (not self.files):
            raise ValueError("Give either a number of factors, as in -k 3, or --model FILE.")
        return self._built(self.files[0] if n_factors is None else n_factors)

    def several(self, counts: Sequence[int]) -> dict[Any, FactorModel]:
        """The models by number of factors or, if there are files, by a name that is unique."""
        if not (counts or self.files):
            raise ValueError("Give numbers of factors, as in -k 1-5, or --model for each model.")
        if not self.files:
            return {k: self._built(k) for k in counts}
        names = [path.stem for path in self.files]
        if len(set(names)) < len(names):
            names = list(map(str, self.files))
        models = {name: self._built(path) for name, path in zip(names, self.files)}
        return models | {count(k, "factor"): self._built(k) for k in counts}

    def _built(self, given: int | Path) -> FactorModel:
        """The model with this many factors, or with the syntax in this file."""
        if isinstance(given, int) and self.group is not None:
            raise ValueError("--group needs --model, whose syntax says what the groups share.")
        if isinstance(given, int) and self.waves:
            raise ValueError("--waves needs --model, whose syntax has each occasion's factors.")
        definition = read_model_text(given) if isinstance(given, Path) else given
        try:
            model = FactorModel(
                definition,
                unit_variance=self.unit_variance,
                group=self.group,
                equal=[kind.strip() for entry in self.equal or () for kind in entry.split(",")],
                partial=self.partial or (),
                parameterization=self.parameterization.lower(),
                family=self.family.lower(),
            )
            return with_covariances_over_time(model, self.occasions) if self.waves else model
        except ValueError as error:
            where = f"{visible(given)}: " if isinstance(given, Path) else ""
            raise ValueError(f"{where}{error}") from None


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
        _file("Ordinal columns: all, none, or a,b,c. By default, short or much skewed scales."),
    ] = None
    id_column: Annotated[
        str | None, _file("The column of ids for --scores, if its name does not say so.", "--id")
    ] = None
    n_obs: Annotated[
        int | None, _file("The file is a covariance or correlation matrix, with this sample size.")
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
        raise ValueError(f"There is no file {visible(path)}. Put the model's syntax in a file.")
    if path.stat().st_size > LONGEST_TEXT:
        raise ValueError(f"{visible(path)} is too large to be a model's syntax.")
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


# The commands

app = typer.Typer(
    help="Factor analysis with PyMC. Exit status: 0 done, 1 a check failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_option_groups
def fit(
    file: File, fitting: FitOptions, outputs: FitOutputs, models: ModelOptions, reading: FileOptions
) -> None:
    """Fit a model and judge it, without sampling. Text files and Parquet are streamed."""
    model, criterion = models.one(fitting.factors), fitting.criterion
    outputs.check([file, *models.files])
    with announcing():
        request = _read(file, reading, models, [model], fitting, 0, bool(outputs.scores))
        study = Study(request, request.fitted(model, criterion))
        document = fit_document(study)
    outputs.finish(document, study, study.fit)


@app.command()
@with_option_groups
def analyze(
    file: File,
    fitting: FitOptions,
    sampling: SamplingOptions,
    outputs: FitOutputs,
    models: ModelOptions,
    reading: FileOptions,
) -> None:
    """Fit with PyMC and SciPy, check the gradients, sample the posterior, study identification."""
    model, criterion = models.one(fitting.factors), fitting.criterion
    check_design(Feature.POSTERIOR, models.weights, models.cluster)
    outputs.check([file, *models.files])
    with announcing() as announce:
        request = _read(file, reading, models, [model], fitting, ROW_CELLS, bool(outputs.scores))
        results = _analyze(request, model, criterion, sampling, announce)
    outputs.finish(*results)


@app.command()
@with_option_groups
def demo(*, draws: Draws = N_DRAWS, seed: Seed = 0, outputs: Outputs) -> None:
    """Run analyze on Holzinger and Swineford's nine tests, with three factors."""
    outputs.check([])
    rows = fa.datasets.holzinger_swineford()
    source = Source(fa.Moments.from_data(rows), rows, left_out={})
    request = FitOptions(seed=seed).request("Holzinger and Swineford's tests", source)
    with announcing() as announce:
        results = _analyze(request, FactorModel(3), "varimax", SamplingOptions(draws), announce)
    outputs.finish(*results)


@app.command()
@with_option_groups
def compare(
    file: File,
    *,
    factors: Annotated[
        str | None, Option("--factors", "-k", help="A list or a range: 1,2,3 or 1-5.")
    ] = None,
    fast: Annotated[bool, Option("--fast", help="Skip LOO, which samples; rank by BIC.")] = False,
    evidence: Annotated[
        bool, Option("--evidence", help="Also sample for each model's evidence and probability.")
    ] = False,
    sampling: SamplingOptions,
    seed: Seed = 0,
    outputs: Outputs,
    models: ModelOptions,
    reading: FileOptions,
) -> None:
    """Compare numbers of factors, or models, by LOO, AIC, BIC and parallel analysis."""
    compared = models.several(parse_factor_counts(factors))
    if not fast:
        check_design(Feature.LOO, models.weights, models.cluster)
    outputs.check([file, *models.files])
    with announcing() as announce:
        fitting, keep_cells = FitOptions(seed=seed), 0 if fast else ROW_CELLS
        request = _read(file, reading, models, compared.values(), fitting, keep_cells)
        if request.source.rows is None and not fast:
            raise ValueError(
                "LOO needs the raw data, but this file is a matrix, or is too large. Add --fast."
            )
        announce("Fitting" if fast and not evidence else "Fitting and sampling each model")
        table = fa.compare(
            request.source.data,
            n_factors=None if models.files else list(compared),
            models=compared if models.files else None,
            ordinal=request.source.ordinal,
            family=models.family.lower(),
            **request.design.given,
            loo=not fast,
            evidence=evidence,
            random_seed=seed,
            **asdict(sampling),
        )
        chosen = compared[table["recommended"].idxmax()]
        study = Study(request, request.fitted(chosen, "varimax"))
        document = comparison_document(study, table, compared)
    outputs.finish(document, study)


@app.command()
@with_option_groups
def identify(
    models: ModelOptions,
    factors: Factors = None,
    variables: Annotated[
        int | None, Option(min=1, help="With -k: the number of variables, x1 on.")
    ] = None,
    groups: Annotated[
        int | None, Option(min=1, help="With --group: how many groups, if not two.")
    ] = None,
    form: Annotated[
        Entries,
        Option(help="One form of a planned-missing design, such as x1,x2,x3. Repeat it for each."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say whether any data could determine a model's parameters. It reads no data."""
    model = models.one(factors)
    for option in Design(models.weights, models.cluster).given:
        raise ValueError(f"--{option} names a column of data, and identify reads none.")
    if (factors is None) != (variables is None):
        raise ValueError("-k and --variables go together, as in -k 3 --variables 9.")
    if groups is not None and model.group is None:
        raise ValueError("--groups needs --group, with any name for the grouping.")
    forms = [[name.strip() for name in one.split(",")] for one in form or ()]
    with announcing():
        found = fa.identify(model, observed=forms or None, variables=variables, groups=groups)
    if as_json:
        print_json({key: getattr(found, key) for key in OF_DESIGN})
    else:
        print_parts(found.presentation())


def _read(
    file: Path,
    reading: FileOptions,
    options: ModelOptions,
    models: Iterable[FactorModel],
    fitting: FitOptions,
    keep_cells: float,
    is_scored: bool = False,
) -> Request:
    """Any syntax among the `models` picks the columns, so that no other column stops the work."""
    if is_scored and reading.n_obs is not None:
        raise ValueError("--scores needs the raw data, but this file is a matrix.")
    group, design = options.group, Design(options.weights, options.cluster)
    keep = design.columns if group is None else [group, *design.columns]
    settings = reading.for_reader(keep=keep, group=group, ids_as_text=is_scored, **design.given)
    written = [model for model in models if model.is_text]

    def indicators(header: list[str]) -> list[str]:
        for model in written:
            design.check(model, tuple(header))
        named = {name for model in written for name in model.variables(tuple(header))}
        return [name for name in header if name in named]

    keep_cells = math.inf if is_scored else keep_cells
    source = read_source(file, settings, keep_cells, indicators if written else None)
    # Moments that were streamed know their clusters already.
    request = fitting.request(file.name, source, None if source.rows is None else design)
    request = replace(request, waves=options.occasions)
    return request.with_items_over_time(written[0]) if written else request


def _analyze(
    request: Request,
    model: FactorModel,
    rotation: str | None,
    sampling: SamplingOptions,
    announce: Announce,
) -> tuple[Document, Study, Any]:
    announce("Loading PyMC")
    from fa_pymc.report import analysis

    model = replace(model, ordinal=request.source.ordinal)
    return analysis.analyze(request, model, rotation, asdict(sampling), announce)
