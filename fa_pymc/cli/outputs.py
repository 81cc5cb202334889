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
from fa_pymc.io.writing import check_writable
from fa_pymc.report import export as exports
from fa_pymc.report.document import Document
from fa_pymc.report.study import Study

PAGE_FOOTER = b"<footer>Made with fa_pymc "
NOT_PAGES = (
    ".pdf",
    ".doc",
    ".docx",
    ".odt",
    ".rtf",
    ".xlsx",
    ".csv",
)  # HTML would not open as these


@dataclass(frozen=True)
class Outputs:
    """Where the tables, the scores, the saved result and the page go, if they are wanted."""

    export: Path | None = None
    scores: Path | None = None
    save: Path | None = None
    report: Path | None = None

    def check(self, sources: Sequence[Path], overwrite: bool, factors: Sequence[Any] = ()) -> None:
        """Before the work, so that none of it is lost to a bad path. `sources` are the inputs."""
        wanted: list[tuple[Path | None, Callable[[Path], bool]]] = [
            (self.export, exports.is_export),
            (self.scores, partial(exports.is_scores, factors=factors)),
            (self.save, _is_saved),
            (self.report, _is_page),
        ]
        if self.export is not None and self.export.suffix.lower() == ".csv":
            wanted.append((exports.correlations_path(self.export), exports.is_correlations))
        check_distinct([path for path, _ in wanted if path is not None], sources)
        for option, path in {"--export": self.export, "--scores": self.scores}.items():
            if path is not None and path.suffix.lower() not in exports.SUFFIXES:
                raise ValueError(f"{option} must end in .csv or .xlsx; got {path.name}.")
        for path, is_ours in wanted:
            if path is not None:
                check_replaceable(path, is_ours, overwrite)
        if self.report is not None and self.report.suffix.lower() in NOT_PAGES:
            raise ValueError(
                f"--report writes a web page, so name it {self.report.stem}.html. For a PDF, print "
                "that page from a browser."
            )

    def finish(
        self, document: Document, as_json: bool, study: Study | None = None, result: Any = None
    ) -> NoReturn:
        """Write the files, print the results whether or not that worked, and exit."""
        files: list[tuple[Callable[[Any, Path], None], Any, Path | None]] = [
            (fa.save, result, self.save),
            (exports.export, study, self.export),
            (exports.export_scores, study, self.scores),
            (_write_page, document, self.report),
        ]
        failures = []
        for write, content, path in files:
            if path is None:
                continue
            try:
                write(content, path)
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


def check_replaceable(path: Path, is_ours: Callable[[Path], bool], overwrite: bool) -> None:
    if path.exists() and path.stat().st_size and not (overwrite or is_ours(path)):
        raise ValueError(
            f"{path} exists, and is not as fa-pymc wrote it. Choose another name, or add "
            "--overwrite to replace the whole file."
        )
    try:  # permissions do not tell everything
        TemporaryDirectory(dir=path.resolve().parent, prefix=".writing-").cleanup()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another folder.") from None


def _is_saved(path: Path) -> bool:
    from fa_pymc.io.netcdf import is_as_saved

    return is_as_saved(path)


def _is_page(path: Path) -> bool:
    return PAGE_FOOTER in path.read_bytes()


def _write_page(document: Document, path: Path) -> None:
    from fa_pymc.report.page import write_page  # it loads Matplotlib

    write_page(document, path)
