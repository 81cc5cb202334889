"""The `fa-pymc` command. Results go to stdout, and progress and errors to stderr."""

import io
import signal
import sys
import threading
import warnings
from typing import Any

from fa_pymc.cli.commands import app
from fa_pymc.cli.outputs import BAD_INPUT, INTERRUPTED, print_error
from fa_pymc.display import visible
from fa_pymc.progress import Interruptible


def main() -> None:
    said: set[str] = set()

    def once(message: object, *_: Any, **__: Any) -> str:
        """A command fits the same rows several times, and each fit warns alike."""
        line = f"Warning: {visible(message)}\n"
        if line in said:
            return ""
        said.add(line)
        return line

    warnings.formatwarning = once
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a code page may lack χ², or a user's own names
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.unraisablehook = _repeat_interrupt
    try:
        with Interruptible():
            app()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (ValueError, OSError) as error:
        print_error(error)
        sys.exit(BAD_INPUT)
    except MemoryError as error:
        print_error(f"The memory ran out. Select fewer columns or rows. {error}")
        sys.exit(BAD_INPUT)


def _repeat_interrupt(lost: Any) -> None:
    """Python discards a Ctrl-C that lands in one of the compiler's callbacks. Send it again."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(lost)
