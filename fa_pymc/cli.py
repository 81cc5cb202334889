"""The `fa-pymc` command. Results go to stdout, and progress and errors to stderr."""

import json
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text
from typer import Argument, Option

import fa_pymc as fa
from fa_pymc.core.rotation.criteria import DEFAULTS, as_rotation
from fa_pymc.display import visible
from fa_pymc.io.files import Source, read_source
from fa_pymc.io.options import ReadOptions
from fa_pymc.io.writing import check_writable
from fa_pymc.report import export as exports
from fa_pymc.report.document import Document, plain
from fa_pymc.report.fits import comparison_document, fit_document
from fa_pymc.report.terminal import show
from fa_pymc.workflow.inputs import N_CHAINS, N_DRAWS, N_TUNE

ROW_CELLS = 5e6  # past this, `analyze` streams the file and skips the checks that need its rows

app = typer.Typer(
    help="Gaussian factor analysis with PyMC. Exit status: 0 done, 1 a check failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _reading(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Reading the file", show_default=False)


File = Annotated[Path, Argument(help="A CSV, TSV, Excel or Parquet file, one row per observation.")]
Factors = Annotated[int, Option("--factors", "-k", help="The number of factors.")]
Turn = Annotated[
    str, Option(help=f"none, {', '.join(name for name in DEFAULTS if name != 'target')}.")
]
Floor = Annotated[float, Option(help="The floor on uniquenesses, as a share of variance.")]
Seed = Annotated[int, Option(help="The random seed.")]
Draws = Annotated[int, Option(help="Posterior draws per chain.")]
Tune = Annotated[int, Option(help="Tuning steps per chain.")]
Chains = Annotated[int, Option(help="The number of chains.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Report = Annotated[Path | None, Option(help="Also write a self-contained HTML page.")]
Export = Annotated[
    Path | None, Option(help="Also write the standardised loadings, as .csv or .xlsx.")
]
Save = Annotated[Path | None, Option(help="Also save the result as netCDF, for fa_pymc.load.")]
Columns = Annotated[list[str] | None, _reading("Use only these columns: a,b,c.")]
Exclude = Annotated[list[str] | None, _reading("Leave out these columns: a,b,c.")]
NObs = Annotated[
    int | None, _reading("The file is a covariance or correlation matrix of this many rows.")
]
Ddof = Annotated[int, _reading("1 if that matrix has divisor n - 1, as R's cov gives.")]
Encoding = Annotated[str, _reading("The text encoding, if not UTF-8: cp1252, utf-16, ...")]
Delimiter = Annotated[str | None, _reading("The character between fields, or 'tab'.")]
Decimal = Annotated[str | None, _reading("The decimal mark: '.' or ','.")]
HeaderRow = Annotated[int | None, _reading("The header's row, from 1; 0 if there is none.")]
Sheet = Annotated[str | None, _reading("The workbook's sheet.")]
Missing = Annotated[list[str] | None, _reading("Another spelling of a missing value, such as -99.")]


@app.command()
def fit(
    context: typer.Context, file: File, factors: Factors, rotation: Turn = "varimax",
    min_uniqueness: Floor = 1e-6, seed: Seed = 0, as_json: Json = False, export: Export = None,
    save: Save = None, columns: Columns = None, exclude: Exclude = None, n_obs: NObs = None,
    ddof: Ddof = 0, encoding: Encoding = "utf-8-sig", delimiter: Delimiter = None,
    decimal: Decimal = None, header_row: HeaderRow = None, sheet: Sheet = None,
    missing: Missing = None,
) -> None:  # fmt: skip
    """Fit by maximum likelihood, in about a second. Text files and Parquet are streamed."""
    _check_outputs(file, export, save)
    with _progress() as announce:
        source = _read(context, announce, 0)
        options = {"rotation": _rotation(rotation), "min_uniqueness": min_uniqueness}
        result = fa.fit(source.moments, factors, random_seed=seed, **options)
        document = fit_document(source, result)
    _finish(document, as_json, result, export, result, save)


@app.command()
def analyze(
    context: typer.Context, file: File, factors: Factors, rotation: Turn = "varimax",
    min_uniqueness: Floor = 1e-6, draws: Draws = N_DRAWS, tune: Tune = N_TUNE,
    chains: Chains = N_CHAINS, seed: Seed = 0, as_json: Json = False, report: Report = None,
    export: Export = None, save: Save = None, columns: Columns = None, exclude: Exclude = None,
    n_obs: NObs = None, ddof: Ddof = 0,
    encoding: Encoding = "utf-8-sig", delimiter: Delimiter = None,
    decimal: Decimal = None, header_row: HeaderRow = None, sheet: Sheet = None,
    missing: Missing = None,
) -> None:  # fmt: skip
    """Fit with PyMC and SciPy, check the gradients, sample the posterior, study identification."""
    _check_outputs(file, export, save, report)
    turn, sampling = _rotation(rotation), {"draws": draws, "tune": tune, "chains": chains}
    with _progress() as announce:
        source = _read(context, announce, ROW_CELLS)
        found = _analysis(announce, report, source, factors, turn, min_uniqueness, seed, sampling)
    _finish(found[0], as_json, found[1], export, found[2], save)


@app.command()
def demo(
    draws: Draws = N_DRAWS, seed: Seed = 0, as_json: Json = False, report: Report = None
) -> None:
    """Run analyze on Holzinger and Swineford's nine tests, with three factors."""
    _check_outputs(None, None, report)
    rows = fa.datasets.holzinger_swineford()
    source, sampling = Source(fa.Moments.from_data(rows), rows, {}), {"draws": draws}
    with _progress() as announce:
        found = _analysis(announce, report, source, 3, "varimax", 1e-6, seed, sampling)
    _finish(found[0], as_json)


@app.command()
def compare(
    context: typer.Context, file: File,
    factors: Annotated[str, Option("--factors", "-k", help="A list or a range: 1,2,3 or 1-5.")],
    fast: Annotated[bool, Option("--fast", help="Skip sampling and LOO; rank by BIC.")] = False,
    draws: Draws = N_DRAWS, tune: Tune = N_TUNE, chains: Chains = N_CHAINS, seed: Seed = 0,
    as_json: Json = False, columns: Columns = None, exclude: Exclude = None, n_obs: NObs = None,
    ddof: Ddof = 0, encoding: Encoding = "utf-8-sig", delimiter: Delimiter = None,
    decimal: Decimal = None, header_row: HeaderRow = None, sheet: Sheet = None,
    missing: Missing = None,
) -> None:  # fmt: skip
    """Compare numbers of factors by LOO, AIC, BIC and parallel analysis."""
    spans = [re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part) for part in factors.split(",")]
    if not all(spans):
        raise ValueError(
            f"--factors must be a list or a range, such as 1,2,3 or 1-5; got {factors!r}."
        )
    ks = [k for span in spans if span for k in range(int(span[1]), int(span[2] or span[1]) + 1)]
    with _progress() as announce:
        source = _read(context, announce, 0 if fast else ROW_CELLS)
        if source.rows is None and not fast:
            raise ValueError(
                "LOO needs the rows in memory: this is a matrix, or too large. Add --fast."
            )
        announce("Fitting" if fast else "Fitting and sampling each number of factors")
        sampling = {"draws": draws, "tune": tune, "chains": chains, "random_seed": seed}
        table = fa.compare(source.data, ks, loo=not fast, progressbar=False, **sampling)  # type: ignore[arg-type]
        parallel = fa.parallel_analysis(source.moments, random_seed=seed)
    _finish(comparison_document(source, table, parallel), as_json)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {visible(message)}\n"
    sys.unraisablehook = _repeat_interrupt
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        app()
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError) as error:
        print(f"Error: {visible(error)}", file=sys.stderr)
        sys.exit(2)


def _repeat_interrupt(lost: Any) -> None:
    """Python discards a Ctrl-C that lands in one of the compiler's callbacks. Send it again."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(lost)


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner in a terminal, and one line per step elsewhere."""
    console = Console(stderr=True)
    with console.status("") as status:

        def announce(step: str) -> None:
            if console.is_terminal:
                status.update(Text(step))
            else:
                print(step, file=sys.stderr, flush=True)

        yield announce


def _read(context: typer.Context, announce: Callable[[str], None], keep_cells: float) -> Source:
    given = {
        key: context.params[key]
        for key in ReadOptions.__dataclass_fields__
        if key in context.params
    }
    given |= {"columns": given["columns"] or None, "exclude": given["exclude"] or ()}
    given["missing"] = given["missing"] or ()
    if given["delimiter"] in ("tab", r"\t"):
        given["delimiter"] = "\t"
    path = Path(context.params["file"])
    if path.is_file() and path.stat().st_size > 2e7:
        announce(f"Reading {visible(path.name)}")
    return read_source(path, ReadOptions(**given), keep_cells)


def _rotation(name: str) -> Any:
    if name.lower() == "target":
        raise ValueError("A target rotation needs a matrix: use fa_pymc.rotate in Python.")
    return None if name.lower() == "none" else as_rotation(name.lower())


def _check_outputs(source: Path | None, export: Path | None, *others: Path | None) -> None:
    """Before the work, so that none of it is lost to a bad path."""
    targets = [check_writable(path) for path in (export, *others) if path is not None]
    if len(set(targets)) < len(targets) or (source is not None and source.resolve() in targets):
        raise ValueError(
            "An output would overwrite the data or another output. Choose another name."
        )
    if export is not None and export.suffix.lower() not in exports.SUFFIXES:
        raise ValueError(f"--export must end in .csv or .xlsx; got {export.name}.")


def _analysis(announce: Callable[[str], None], report: Path | None, *arguments: Any) -> Any:
    announce("Loading PyMC")
    from fa_pymc.report import analysis, page

    found = analysis.analyze(*arguments, announce=announce)  # type: ignore[misc]
    if report is not None:
        announce("Drawing the figures")
        page.write_page(found[0], report)
    return found


def _finish(
    document: Document,
    as_json: bool,
    fitted: Any = None,
    export: Path | None = None,
    result: Any = None,
    save: Path | None = None,
) -> None:
    if export is not None:
        exports.export(fitted, export)
    if save is not None:
        fa.save(result, save)
    if as_json:
        print(json.dumps(plain(document.facts), indent=2))
    else:
        show(document, Console(width=None if sys.stdout.isatty() else 120))
    raise typer.Exit(0 if document.ok else 1)
