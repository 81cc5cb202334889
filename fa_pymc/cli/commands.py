"""The commands: fit, analyze, demo, compare and identify."""

import math
import shlex
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import fa_pymc as fa
from fa_pymc.cli.options import (
    Draws,
    Entries,
    Factors,
    File,
    FileOptions,
    FitOptions,
    Json,
    ModelOptions,
    SamplingOptions,
    Seed,
    parse_factor_counts,
    with_option_groups,
)
from fa_pymc.cli.outputs import FitOutputs, Outputs, announcing, print_json, print_parts
from fa_pymc.display import visible
from fa_pymc.families.refusals import Feature, check_weights
from fa_pymc.io.files import Source, read_source
from fa_pymc.report.document import Document
from fa_pymc.report.fits import comparison_document, fit_document
from fa_pymc.report.study import Announce, Request, Study
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.inputs import N_DRAWS

ROW_CELLS = 5e6  # past this, `analyze` streams the file and skips the checks that need its rows
LARGE_FILE_BYTES = 2e7  # reading one takes long enough to be announced
OF_DESIGN = (  # what `identify --json` prints
    *("status", "proof", "degrees_of_freedom", "n_rotational", "n_structural"),
    *("open_parameters", "closing_constraints", "leans_on", "explanation"),
)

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
    with announcing() as announce:
        source = _read(file, reading, models, [model], announce, 0, outputs.scores is not None)
        request = _request(file.name, source, fitting, models.weights)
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
    check_weights(Feature.POSTERIOR, models.weights)
    outputs.check([file, *models.files])
    with announcing() as announce:
        is_scored = outputs.scores is not None
        source = _read(file, reading, models, [model], announce, ROW_CELLS, is_scored)
        request = _request(file.name, source, fitting)
        results = _analyze(request, model, criterion, sampling, announce)
    outputs.finish(*results)


@app.command()
@with_option_groups
def demo(*, draws: Draws = N_DRAWS, seed: Seed = 0, outputs: Outputs) -> None:
    """Run analyze on Holzinger and Swineford's nine tests, with three factors."""
    outputs.check([])
    rows = fa.datasets.holzinger_swineford()
    source = Source(fa.Moments.from_data(rows), rows, left_out={})
    request = _request("Holzinger and Swineford's tests", source, FitOptions(seed=seed))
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
        check_weights(Feature.LOO, models.weights)
    outputs.check([file, *models.files])
    with announcing() as announce:
        source = _read(file, reading, models, compared.values(), announce, 0 if fast else ROW_CELLS)
        if source.rows is None and not fast:
            raise ValueError(
                "LOO needs the rows in memory: this is a matrix, or too large. Add --fast."
            )
        request = _request(file.name, source, FitOptions(seed=seed), models.weights)
        announce("Fitting" if fast and not evidence else "Fitting and sampling each model")
        table = fa.compare(
            request.data,
            n_factors=None if models.files else list(compared),
            models=compared if models.files else None,
            ordinal=source.ordinal,
            family=models.family.lower(),
            weights=models.weights,
            loo=not fast,
            evidence=evidence,
            random_seed=seed,
            progressbar=False,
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
    if models.weights is not None:
        raise ValueError("--weights names a column of data, and identify reads none.")
    if (factors is None) != (variables is None):
        raise ValueError("-k and --variables go together, as in -k 3 --variables 9.")
    if groups is not None and model.group is None:
        raise ValueError("--groups needs --group, with any name for the grouping.")
    forms = [[name.strip() for name in one.split(",")] for one in form or ()]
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
    announce: Announce,
    keep_cells: float,
    is_scored: bool = False,
) -> Source:
    """Any syntax among the `models` picks the columns, so that no other column stops the work."""
    if is_scored and reading.n_obs is not None:
        raise ValueError("--scores needs the rows, and a matrix has none.")
    group, weights = options.group, options.weights
    keep = [name for name in (group, weights) if name is not None]
    settings = reading.for_reader(keep=keep, group=group, weights=weights, ids_as_text=is_scored)
    if file.is_file() and file.stat().st_size > LARGE_FILE_BYTES:
        announce(f"Reading {visible(file.name)}")
    written = [model for model in models if model.is_text]

    def indicators(header: list[str]) -> list[str]:
        named = {name for model in written for name in model.variables(tuple(header))}
        return [name for name in header if name in named]

    keep_cells = math.inf if is_scored else keep_cells
    return read_source(file, settings, keep_cells, indicators if written else None)


def _request(name: str, source: Source, fitting: FitOptions, weights: str | None = None) -> Request:
    call = shlex.join(["fa-pymc", *sys.argv[1:]])
    return Request(name, source, call, fitting.seed, fitting.min_uniqueness, weights)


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
