"""`fa-pymc identify`: a model's design, judged before there are any data."""

import json
import sys
from typing import Annotated, Any

from rich.console import Console
from rich.text import Text
from typer import Option

import fa_pymc as fa
from fa_pymc.cli import options
from fa_pymc.cli.console import PIPED_WIDTH
from fa_pymc.cli.models import ModelOptions, with_model_options
from fa_pymc.display import as_text
from fa_pymc.report.document import plain

FOR_SCRIPTS = (
    *("status", "proof", "degrees_of_freedom", "n_rotational", "n_structural"),
    *("open_parameters", "closing_constraints", "leans_on", "explanation"),
)

Variables = Annotated[int | None, Option(min=1, help="With -k: the number of variables, x1 on.")]
Groups = Annotated[int | None, Option(min=1, help="With --group: how many groups, if not two.")]
Form = Annotated[
    list[str] | None,
    Option(help="One form of a planned-missing design, such as x1,x2,x3. Repeat it for each."),
]


@with_model_options
def identify(
    modelling: ModelOptions,
    factors: options.Factors = None,
    variables: Variables = None,
    groups: Groups = None,
    form: Form = None,
    as_json: options.Json = False,
) -> None:
    """Say whether any data could determine a model's parameters. It reads no data."""
    model = modelling.one(factors)
    if modelling.weights is not None:
        raise ValueError("--weights names a column of data, and identify reads none.")
    if (factors is None) != (variables is None):
        raise ValueError("-k and --variables go together, as in -k 3 --variables 9.")
    if groups is not None and model.group is None:
        raise ValueError("--groups needs --group, with any name for the grouping.")
    forms = [[name.strip() for name in one.split(",")] for one in form or ()]
    _print(fa.identify(model, observed=forms or None, variables=variables, groups=groups), as_json)


def _print(found: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(plain({key: getattr(found, key) for key in FOR_SCRIPTS}), indent=2))
        return
    console = Console(width=None if sys.stdout.isatty() else PIPED_WIDTH)
    text = as_text(found.presentation(), console.width, wrap=console.is_terminal)
    console.print(Text(text), soft_wrap=True)
