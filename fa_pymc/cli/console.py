"""What the commands print, and their exit statuses."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from fa_pymc.display import visible
from fa_pymc.report.document import Document, plain, show

type Announce = Callable[[str], None]

DONE, CHECK_FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
PIPED_WIDTH = 120


@contextmanager
def announcing() -> Iterator[Announce]:
    """A way to name the current step: a spinner in a terminal, and one line each elsewhere."""
    console = Console(stderr=True)
    with console.status("") as status:

        def announce(step: str) -> None:
            if console.is_terminal:
                status.update(Text(step))
            else:
                print(step, file=sys.stderr, flush=True)

        yield announce


def print_document(document: Document, as_json: bool) -> None:
    if as_json:
        print(json.dumps(plain(document.facts), indent=2))
    else:
        show(document, Console(width=None if sys.stdout.isatty() else PIPED_WIDTH))


def print_error(error: object) -> None:
    print(f"Error: {visible(error)}", file=sys.stderr)
