"""Factor analysis for PyMC: checked optima, exact posteriors and identification."""

import os
import signal
import sys
from typing import Any

import lazy_loader

if os.path.basename("".join(sys.argv[:1])) == "fa-pymc":
    # The command's imports run before `cli.main` can; until then, Ctrl-C just ends it.
    signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))

# PyMC, ArviZ and Matplotlib take seconds to import, so each public name is loaded on first use.
# `__init__.pyi` is the one list of them.
_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("fa-pymc")
    return _public_name(name)
