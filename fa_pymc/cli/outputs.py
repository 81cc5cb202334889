"""What the commands print, and their files: checked before the work, and never at its cost."""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.text import Text
from typer import Option

import fa_pymc as fa
from fa_pymc import progress
from fa_pymc.display import Part, as_text, visible
from fa_pymc.io.writing import PAGE, check_writable, is_as_written
from fa_pymc.report.document import Document, plain
from fa_pymc.report.export import CORRELATIONS, LOADINGS, SCORES, SUFFIXES, export
from fa_pymc.report.study import Announce, Study

DONE, CHECK_FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
PATIENCE = 1.0  # seconds that the work has to stop by itself after Ctrl-C
PIPED_WIDTH = 120
COLORS = {"good": "green", "caution": "yellow", "bad": "red"}
SAVED = "saved result"
NOT_PAGES = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".xlsx", ".csv")  # HTML opens as none of them

Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


@dataclass(frozen=True)
class Outputs:
    """The options for what every report can become."""

    as_json: Json = False
    report: Annotated[Path | None, Option(help="Also write a self-contained HTML page.")] = None
    overwrite: Annotated[
        bool, Option("--overwrite", help="Let an output replace a file that fa-pymc did not write.")
    ] = False

    @property
    def files(self) -> dict[str, Path]:
        """Each file that may be written, by what it is to hold."""
        return {} if self.report is None else {PAGE: self.report}

    def check(self, sources: Sequence[Path]) -> None:
        """Refuse a bad path before the work, so that none is lost. `sources` are the inputs."""
        targets = [check_writable(path) for path in self.files.values()]
        hits_data = any(t.is_relative_to(source.resolve()) for t in targets for source in sources)
        if hits_data or len(set(targets)) < len(targets):
            raise ValueError(
                "An output would overwrite the data, a model or another output. Choose another "
                "name."
            )
        for option, kind in {"--export": LOADINGS, "--scores": SCORES}.items():
            if (path := self.files.get(kind)) and path.suffix.lower() not in SUFFIXES:
                raise ValueError(f"{option} must end in .csv or .xlsx; got {path.name}.")
        for kind, path in self.files.items():
            self._check_replaceable(path, kind)
        if self.report is not None and self.report.suffix.lower() in NOT_PAGES:
            raise ValueError(
                f"--report writes a web page, so name it {self.report.stem}.html. For a PDF, print "
                "that page from a browser."
            )

    def finish(self, document: Document, study: Study, result: Any = None) -> NoReturn:
        """Write the files, print the results whether or not that worked, and exit."""
        failures = []
        for kind, path in self.files.items():
            try:
                self._check_replaceable(path, kind)  # it may have been edited meanwhile
                if kind == PAGE:
                    from fa_pymc.report.page import write_page  # it loads Matplotlib

                    write_page(document, path)
                elif kind == SAVED:
                    fa.save(result, path)
                else:
                    export(study, kind, path, document)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                failures.append(f"{path} was not written: {cause}")
        if self.as_json:
            print_json(document.facts)
        else:
            print_document(document)
        for failure in failures:
            print_error(failure)
        if failures:
            raise typer.Exit(BAD_INPUT)
        raise typer.Exit(DONE if document.ok else CHECK_FAILED)

    def _check_replaceable(self, path: Path, kind: str) -> None:
        if path.exists() and path.stat().st_size and not (self.overwrite or _is_ours(path, kind)):
            raise ValueError(
                f"{path} exists, and is not as fa-pymc wrote it. Choose another name, or add "
                "--overwrite to replace the whole file."
            )
        try:  # permissions do not tell everything
            TemporaryDirectory(dir=path.resolve().parent, prefix=".writing-").cleanup()
        except OSError as error:
            message = f"Cannot write {path}: {error.strerror}. Choose another folder."
            raise ValueError(message) from None


@dataclass(frozen=True)
class FitOutputs(Outputs):
    """The outputs of a command that has one fit."""

    export: Annotated[
        Path | None, Option(help="Also write every table as .xlsx, or the loadings as .csv.")
    ] = None
    scores: Annotated[
        Path | None, Option(help="Also write each case's id and factor scores, as .csv or .xlsx.")
    ] = None
    save: Annotated[
        Path | None, Option(help="Also save the result as netCDF, for fa_pymc.load.")
    ] = None

    @property
    def files(self) -> dict[str, Path]:
        paths = {LOADINGS: self.export, SCORES: self.scores, SAVED: self.save, PAGE: self.report}
        if self.export is not None and self.export.suffix.lower() == ".csv":
            paths[CORRELATIONS] = self.export.with_stem(f"{self.export.stem}_factor_correlations")
        return {kind: path for kind, path in paths.items() if path is not None}


def _is_ours(path: Path, kind: str) -> bool:
    if kind != SAVED:
        return is_as_written(path, kind)
    from fa_pymc.io.netcdf import is_as_saved  # it loads xarray

    return is_as_saved(path)


@contextmanager
def announcing() -> Iterator[Announce]:
    """A way to name the current step of a command's work, which Ctrl-C ends at any moment."""
    with progress.task(""), _ending_on_ctrl_c():
        yield progress.announce


@contextmanager
def _ending_on_ctrl_c() -> Iterator[None]:
    """Exit if Ctrl-C goes unanswered. Python itself acts on it only between calls into libraries.

    No file is being written within this block, so none is left half done.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    (reader, writer), ended = socket.socketpair(), threading.Event()

    def watch() -> None:
        with reader:
            while signals := reader.recv(1):
                if signal.SIGINT in signals and not ended.wait(PATIENCE):
                    os._exit(INTERRUPTED)

    with writer:
        writer.setblocking(False)
        threading.Thread(target=watch, daemon=True).start()
        previous = signal.set_wakeup_fd(writer.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            ended.set()


def print_document(document: Document) -> None:
    headline, *lines = document.verdict.sentences
    print_parts([document.title], "bold")
    print()
    print_parts(["Verdict"], "bold underline")
    print_parts([headline], f"bold {COLORS[document.verdict.tone]}")
    print_parts(lines)
    for section in document.sections:
        if section.parts:
            print()
            print_parts([section.title], "bold underline")
            print_parts(section.parts)


def print_parts(parts: Sequence[Part], style: str = "") -> None:
    """Names are never read as markup. In a pipe a sentence stays on one line, for grep to find."""
    console = Console(width=None if sys.stdout.isatty() else PIPED_WIDTH)
    text = as_text(parts, console.width, wrap=console.is_terminal)
    console.print(Text(text, style), soft_wrap=True)


def print_json(facts: dict[str, Any]) -> None:
    print(json.dumps(plain(facts), indent=2))


def print_error(error: object) -> None:
    print(f"Error: {visible(error)}", file=sys.stderr)
