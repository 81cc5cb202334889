"""Options that several commands share, declared once as the keywords of a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

type Command = Callable[..., None]


def with_options(parameter: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """Show Typer the options of `build` in place of a command's `parameter`, which it builds."""
    shared = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.name != parameter]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            given[parameter] = build(**{name: given.pop(name) for name in shared})
            command(**given)

        parameters = [*own, *shared.values()]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate
