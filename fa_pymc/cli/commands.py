"""fit, analyze, demo and compare."""

from typing import Any

import typer

import fa_pymc as fa
from fa_pymc.cli import options
from fa_pymc.cli.console import Announce, announcing
from fa_pymc.cli.outputs import Outputs
from fa_pymc.cli.reading import read, with_reading_options
from fa_pymc.core.rotation.criteria import Rotation
from fa_pymc.io.files import Source
from fa_pymc.io.options import ReadOptions
from fa_pymc.report.fits import comparison_document, fit_document
from fa_pymc.workflow.inputs import N_CHAINS, N_DRAWS, N_TUNE

ROW_CELLS = 5e6  # past this, `analyze` streams the file and skips the checks that need its rows
MIN_UNIQUENESS = 1e-6

app = typer.Typer(
    help="Gaussian factor analysis with PyMC. Exit status: 0 done, 1 a check failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_reading_options
def fit(
    file: options.File,
    reading: ReadOptions,
    factors: options.Factors,
    rotation: options.RotationName = "varimax",
    min_uniqueness: options.Floor = MIN_UNIQUENESS,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    export: options.Export = None,
    save: options.Save = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit by maximum likelihood, in about a second. Text files and Parquet are streamed."""
    outputs = Outputs(export=export, save=save)
    outputs.check(file, overwrite)
    criterion = options.parse_rotation(rotation)
    with announcing() as announce:
        source = read(file, reading, announce)
        result = fa.fit(
            source.data,
            fa.FactorModel(factors, ordinal=source.ordinal),
            rotation=criterion,
            min_uniqueness=min_uniqueness,
            random_seed=seed,
        )
        document = fit_document(source, result)
    outputs.finish(document, as_json, fit=result, result=result)


@app.command()
@with_reading_options
def analyze(
    file: options.File,
    reading: ReadOptions,
    factors: options.Factors,
    rotation: options.RotationName = "varimax",
    min_uniqueness: options.Floor = MIN_UNIQUENESS,
    draws: options.Draws = N_DRAWS,
    tune: options.Tune = N_TUNE,
    chains: options.Chains = N_CHAINS,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    export: options.Export = None,
    save: options.Save = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit with PyMC and SciPy, check the gradients, sample the posterior, study identification."""
    outputs = Outputs(export=export, save=save, report=report)
    outputs.check(file, overwrite)
    criterion = options.parse_rotation(rotation)
    sampling = {"draws": draws, "tune": tune, "chains": chains}
    with announcing() as announce:
        source = read(file, reading, announce, keep_cells=ROW_CELLS)
        document, fitted, posterior = _analyze(
            source, factors, criterion, min_uniqueness, seed, sampling, announce
        )
    outputs.finish(document, as_json, fit=fitted, result=posterior)


@app.command()
def demo(
    draws: options.Draws = N_DRAWS,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Run analyze on Holzinger and Swineford's nine tests, with three factors."""
    outputs = Outputs(report=report)
    outputs.check(None, overwrite)
    rows = fa.datasets.holzinger_swineford()
    source = Source(fa.Moments.from_data(rows), rows, left_out={})
    varimax = options.parse_rotation("varimax")
    with announcing() as announce:
        document, _, _ = _analyze(
            source, 3, varimax, MIN_UNIQUENESS, seed, {"draws": draws}, announce
        )
    outputs.finish(document, as_json)


@app.command()
@with_reading_options
def compare(
    file: options.File,
    reading: ReadOptions,
    factors: options.FactorCounts,
    fast: options.Fast = False,
    draws: options.Draws = N_DRAWS,
    tune: options.Tune = N_TUNE,
    chains: options.Chains = N_CHAINS,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Compare numbers of factors by LOO, AIC, BIC and parallel analysis."""
    counts = options.parse_factor_counts(factors)
    with announcing() as announce:
        source = read(file, reading, announce, keep_cells=0 if fast else ROW_CELLS)
        if source.rows is None and not fast:
            raise ValueError(
                "LOO needs the rows in memory: this is a matrix, or too large. Add --fast."
            )
        announce("Fitting" if fast else "Fitting and sampling each number of factors")
        table = fa.compare(
            source.data,
            counts,
            ordinal=source.ordinal,
            loo=not fast,
            draws=draws,
            tune=tune,
            chains=chains,
            random_seed=seed,
            progressbar=False,
        )
        parallel = fa.parallel_analysis(source.data, random_seed=seed, ordinal=source.ordinal)
    Outputs().finish(comparison_document(source, table, parallel), as_json)


def _analyze(
    source: Source,
    n_factors: int,
    rotation: Rotation | None,
    min_uniqueness: float,
    seed: int,
    sampling: dict[str, Any],
    announce: Announce,
) -> Any:
    announce("Loading PyMC")
    from fa_pymc.report import analysis

    return analysis.analyze(source, n_factors, rotation, min_uniqueness, seed, sampling, announce)
