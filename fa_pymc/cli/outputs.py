"""The files that a command writes: checked before the work, and never at its results' cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import typer

import fa_pymc as fa
from fa_pymc.cli.console import BAD_INPUT, CHECK_FAILED, DONE, print_document, print_error
from fa_pymc.io.writing import PAGE, check_writable, is_as_written
from fa_pymc.report import export as exports
from fa_pymc.report.document import Document

SAVED = "saved result"
NOT_PAGES = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".xlsx", ".csv")  # HTML opens as none of them


@dataclass(frozen=True)
class Outputs:
    """Where the tables, the scores, the saved result and the page go, if they are wanted."""

    export: Path | None = None
    scores: Path | None = None
    save: Path | None = None
    report: Path | None = None
    overwrite: bool = False

    @property
    def _kinds(self) -> list[tuple[Path, str]]:
        """Each file that may be written, and what it is to hold."""
        files = [
            (self.export, exports.LOADINGS),
            (self.scores, exports.SCORES),
            (self.save, SAVED),
            (self.report, PAGE),
        ]
        if self.export is not None and self.export.suffix.lower() == ".csv":
            files.append((exports.correlations_path(self.export), exports.CORRELATIONS))
        return [(path, kind) for path, kind in files if path is not None]

    def check(self, sources: Sequence[Path]) -> None:
        """Before the work, so that none of it is lost to a bad path. `sources` are the inputs."""
        check_distinct([path for path, _ in self._kinds], sources)
        for option, path in {"--export": self.export, "--scores": self.scores}.items():
            if path is not None and path.suffix.lower() not in exports.SUFFIXES:
                raise ValueError(f"{option} must end in .csv or .xlsx; got {path.name}.")
        for path, kind in self._kinds:
            check_replaceable(path, kind, self.overwrite)
        if self.report is not None and self.report.suffix.lower() in NOT_PAGES:
            raise ValueError(
                f"--report writes a web page, so name it {self.report.stem}.html. For a PDF, print "
                "that page from a browser."
            )

    def finish(
        self, document: Document, as_json: bool, study: Any = None, result: Any = None
    ) -> NoReturn:
        """Write the files, print the results whether or not that worked, and exit."""
        writers: dict[str, Callable[[Path], None]] = {
            exports.LOADINGS: partial(exports.export, study),
            exports.CORRELATIONS: partial(exports.export_correlations, study),
            exports.SCORES: partial(exports.export_scores, study),
            SAVED: lambda path: fa.save(result, path),
            PAGE: partial(_write_page, document),
        }
        failures = []
        for path, kind in self._kinds:
            try:
                check_replaceable(path, kind, self.overwrite)  # it may have been edited meanwhile
                writers[kind](path)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                failures.append(f"{path} was not written: {cause}")
        print_document(document, as_json)
        for failure in failures:
            print_error(failure)
        if failures:
            raise typer.Exit(BAD_INPUT)
        raise typer.Exit(DONE if document.ok else CHECK_FAILED)


def check_distinct(paths: Sequence[Path], sources: Sequence[Path]) -> None:
    """No output may be another, or an input, or lie in a folder of data."""
    targets = [check_writable(path) for path in paths]
    hits_data = any(t.is_relative_to(source.resolve()) for t in targets for source in sources)
    if hits_data or len(set(targets)) < len(targets):
        raise ValueError(
            "An output would overwrite the data, a model or another output. Choose another name."
        )


def check_replaceable(path: Path, kind: str, overwrite: bool) -> None:
    if path.exists() and path.stat().st_size and not (overwrite or _is_ours(path, kind)):
        raise ValueError(
            f"{path} exists, and is not as fa-pymc wrote it. Choose another name, or add "
            "--overwrite to replace the whole file."
        )
    try:  # permissions do not tell everything
        TemporaryDirectory(dir=path.resolve().parent, prefix=".writing-").cleanup()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another folder.") from None


def _is_ours(path: Path, kind: str) -> bool:
    if kind != SAVED:
        return is_as_written(path, kind)
    from fa_pymc.io.netcdf import is_as_saved  # it loads xarray

    return is_as_saved(path)


def _write_page(document: Document, path: Path) -> None:
    from fa_pymc.report.page import write_page  # it loads Matplotlib

    write_page(document, path)
