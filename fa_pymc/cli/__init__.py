"""The `fa-pymc` command. Results go to stdout, and progress and errors to stderr."""

import signal
import sys
import threading
import warnings
from typing import Any

from fa_pymc.cli.commands import app
from fa_pymc.cli.console import BAD_INPUT, INTERRUPTED, print_error
from fa_pymc.display import visible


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
    sys.unraisablehook = _repeat_interrupt
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        app()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (ValueError, OSError) as error:
        print_error(error)
        sys.exit(BAD_INPUT)


def _repeat_interrupt(lost: Any) -> None:
    """Python discards a Ctrl-C that lands in one of the compiler's callbacks. Send it again."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(lost)
