"""The options that describe a model, declared once for every command that fits one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fa_pymc.cli.grouping import with_options
from fa_pymc.display import count, visible
from fa_pymc.spec.model import FactorModel

LONGEST_TEXT = 1e7  # bytes: a larger file is data


@dataclass(frozen=True)
class ModelOptions:
    """`settings` are the keywords of `FactorModel`, and `weights` names a column."""

    files: Sequence[Path]
    settings: dict[str, Any]
    weights: str | None

    def one(self, n_factors: int | None) -> FactorModel:
        if len(self.files) > 1:
            raise ValueError("Give one --model here. To weigh several, use fa-pymc compare.")
        if (n_factors is None) == (not self.files):
            raise ValueError("Give either a number of factors, as in -k 3, or --model FILE.")
        return self._of_count(n_factors) if n_factors is not None else self._of_file(self.files[0])

    def several(self, counts: Sequence[int]) -> dict[Any, FactorModel]:
        """By number of factors; or, with any files, by name: a file's stem, if that is its own."""
        if not (counts or self.files):
            raise ValueError("Give numbers of factors, as in -k 1-5, or --model for each model.")
        if not self.files:
            return {k: self._of_count(k) for k in counts}
        names = [path.stem for path in self.files]
        if len(set(names)) < len(names):
            names = list(map(str, self.files))
        models = {name: self._of_file(path) for name, path in zip(names, self.files)}
        return models | {count(k, "factor"): self._of_count(k) for k in counts}

    def _of_count(self, n_factors: int) -> FactorModel:
        if self.settings["group"] is not None:
            raise ValueError("--group needs --model, whose text says what the groups share.")
        return FactorModel(n_factors, **self.settings)

    def _of_file(self, path: Path) -> FactorModel:
        text = read_model_text(path)
        try:
            return FactorModel(text, **self.settings)
        except ValueError as error:
            raise ValueError(f"{visible(path)}: {error}") from None


def read_model_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Windows' shell writes."""
    if not path.exists() or path.is_dir():
        raise ValueError(f"There is no file {visible(path)}. Put the model's text in a file.")
    if path.stat().st_size > LONGEST_TEXT:
        raise ValueError(f"{visible(path)} is too large to be a model's text.")
    content = path.read_bytes()
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{visible(path)} is not UTF-8 text. Save the model as UTF-8.") from None


def _option(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="The model", show_default=False)


def _model_options(
    *,
    model: Annotated[
        list[Path] | None,
        _option("A file with a model in lavaan's syntax, in place of -k. compare takes several."),
    ] = None,
    unit_variance: Annotated[
        bool, _option("Fix each factor's variance at 1, not its first loading.", "--unit-variance")
    ] = False,
    group: Annotated[str | None, _option("The column that holds each row's group.")] = None,
    equal: Annotated[
        list[str] | None, _option("What is equal across groups: loadings,intercepts,residuals.")
    ] = None,
    partial: Annotated[
        list[str] | None, _option("A parameter that --equal leaves free, such as 'x3 ~ 1'.")
    ] = None,
    family: Annotated[str, _option("normal, or student for rows with heavy tails.")] = "normal",
    weights: Annotated[str | None, _option("The column that holds sampling weights.")] = None,
) -> ModelOptions:
    if (equal or partial) and group is None:
        raise ValueError("--equal and --partial are about groups: name their column with --group.")
    settings = {
        "unit_variance": unit_variance,
        "group": group,
        "equal": [kind.strip() for entry in equal or () for kind in entry.split(",")],
        "partial": partial or (),
        "family": family.lower(),
    }
    return ModelOptions(model or (), settings, weights)


with_model_options = with_options("modelling", _model_options)
