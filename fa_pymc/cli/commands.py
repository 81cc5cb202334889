"""fit, analyze, demo and compare."""

import math
import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

import fa_pymc as fa
from fa_pymc.cli import options
from fa_pymc.cli.console import Announce, announcing
from fa_pymc.cli.identify import identify
from fa_pymc.cli.models import ModelOptions, with_model_options
from fa_pymc.cli.outputs import Outputs
from fa_pymc.cli.reading import read, with_reading_options
from fa_pymc.io.files import Source
from fa_pymc.io.options import ReadOptions
from fa_pymc.report.fits import comparison_document, fit_document
from fa_pymc.report.study import Request, Study
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.inputs import N_CHAINS, N_DRAWS, N_TUNE

ROW_CELLS = 5e6  # past this, `analyze` streams the file and skips the checks that need its rows
MIN_UNIQUENESS = 1e-6

app = typer.Typer(
    help="Factor analysis with PyMC. Exit status: 0 done, 1 a check failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_reading_options
@with_model_options
def fit(
    file: options.File,
    reading: ReadOptions,
    modelling: ModelOptions,
    factors: options.Factors = None,
    rotation: options.RotationName = "varimax",
    min_uniqueness: options.Floor = MIN_UNIQUENESS,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    export: options.Export = None,
    scores: options.Scores = None,
    save: options.Save = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a model and judge it, without sampling. Text files and Parquet are streamed."""
    model, criterion = modelling.one(factors), options.parse_rotation(rotation)
    outputs = Outputs(export=export, scores=scores, save=save, report=report, overwrite=overwrite)
    outputs.check([file, *modelling.files])
    with announcing() as announce:
        source = _read(file, reading, modelling, [model], announce, is_scored=scores is not None)
        request = Request(file.name, source, _call(), seed, min_uniqueness, modelling.weights)
        study = Study(request, request.fitted(model, criterion))
        document = fit_document(study)
    outputs.finish(document, as_json, study, result=study.fit)


@app.command()
@with_reading_options
@with_model_options
def analyze(
    file: options.File,
    reading: ReadOptions,
    modelling: ModelOptions,
    factors: options.Factors = None,
    rotation: options.RotationName = "varimax",
    min_uniqueness: options.Floor = MIN_UNIQUENESS,
    draws: options.Draws = N_DRAWS,
    tune: options.Tune = N_TUNE,
    chains: options.Chains = N_CHAINS,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    export: options.Export = None,
    scores: options.Scores = None,
    save: options.Save = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit with PyMC and SciPy, check the gradients, sample the posterior, study identification."""
    model, criterion = modelling.one(factors), options.parse_rotation(rotation)
    if modelling.weights is not None:
        raise ValueError("A posterior cannot take sampling weights. Use fa-pymc fit for --weights.")
    outputs = Outputs(export=export, scores=scores, save=save, report=report, overwrite=overwrite)
    outputs.check([file, *modelling.files])
    sampling = {"draws": draws, "tune": tune, "chains": chains}
    with announcing() as announce:
        source = _read(file, reading, modelling, [model], announce, ROW_CELLS, scores is not None)
        request = Request(file.name, source, _call(), seed, min_uniqueness)
        document, study, posterior = _analyze(request, model, criterion, sampling, announce)
    outputs.finish(document, as_json, study, result=posterior)


@app.command()
def demo(
    draws: options.Draws = N_DRAWS,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Run analyze on Holzinger and Swineford's nine tests, with three factors."""
    outputs = Outputs(report=report, overwrite=overwrite)
    outputs.check([])
    rows = fa.datasets.holzinger_swineford()
    source = Source(fa.Moments.from_data(rows), rows, left_out={})
    request = Request("Holzinger and Swineford's tests", source, _call(), seed, MIN_UNIQUENESS)
    with announcing() as announce:
        document, _, _ = _analyze(request, FactorModel(3), "varimax", {"draws": draws}, announce)
    outputs.finish(document, as_json)


@app.command()
@with_reading_options
@with_model_options
def compare(
    file: options.File,
    reading: ReadOptions,
    modelling: ModelOptions,
    factors: options.FactorCounts = None,
    fast: options.Fast = False,
    evidence: options.Evidence = False,
    draws: options.Draws = N_DRAWS,
    tune: options.Tune = N_TUNE,
    chains: options.Chains = N_CHAINS,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare numbers of factors, or models, by LOO, AIC, BIC and parallel analysis."""
    models = modelling.several(options.parse_factor_counts(factors))
    if modelling.weights is not None and not fast:
        raise ValueError("LOO needs a posterior, which cannot take sampling weights. Add --fast.")
    outputs = Outputs(report=report, overwrite=overwrite)
    outputs.check([file, *modelling.files])
    with announcing() as announce:
        source = _read(
            file, reading, modelling, models.values(), announce, 0 if fast else ROW_CELLS
        )
        if source.rows is None and not fast:
            raise ValueError(
                "LOO needs the rows in memory: this is a matrix, or too large. Add --fast."
            )
        request = Request(file.name, source, _call(), seed, MIN_UNIQUENESS, modelling.weights)
        announce("Fitting" if fast and not evidence else "Fitting and sampling each model")
        table = fa.compare(
            request.data,
            n_factors=None if modelling.files else list(models),
            models=models if modelling.files else None,
            ordinal=source.ordinal,
            family=modelling.settings["family"],
            weights=modelling.weights,
            loo=not fast,
            evidence=evidence,
            draws=draws,
            tune=tune,
            chains=chains,
            random_seed=seed,
            progressbar=False,
        )
        chosen = models[table["recommended"].idxmax()]
        study = Study(request, request.fitted(chosen, "varimax"))
        document = comparison_document(study, table, models)
    outputs.finish(document, as_json)


app.command()(identify)


def _read(
    file: Path,
    reading: ReadOptions,
    modelling: ModelOptions,
    models: Iterable[FactorModel],
    announce: Announce,
    keep_cells: float = 0,
    is_scored: bool = False,
) -> Source:
    if is_scored and reading.n_obs is not None:
        raise ValueError("--scores needs the rows, and a matrix has none.")
    group, weights = modelling.settings["group"], modelling.weights
    keep = [name for name in (group, weights) if name is not None]
    reading = replace(reading, keep=keep, group=group, weights=weights, ids_as_text=is_scored)
    return read(file, reading, announce, math.inf if is_scored else keep_cells, models)


def _call() -> str:
    return shlex.join(["fa-pymc", *sys.argv[1:]])


def _analyze(
    request: Request,
    model: FactorModel,
    rotation: str | None,
    sampling: dict[str, Any],
    announce: Announce,
) -> Any:
    announce("Loading PyMC")
    from fa_pymc.report import analysis

    model = replace(model, ordinal=request.source.ordinal)
    return analysis.analyze(request, model, rotation, sampling, announce)
