"""The identification of a design, a point, a fit, a posterior or a user's own model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display, progress
from fa_pymc.data import limits
from fa_pymc.data.arrays import Names, as_integer, as_names
from fa_pymc.identification.design import judge_design
from fa_pymc.identification.equivalents import Status
from fa_pymc.spec.model import FactorModel
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.identification.points import as_forms, first_group, model_for, point_of
from fa_pymc.workflow.identification.result import Identification
from fa_pymc.workflow.identification.study import check_size, identify_fit, study
from fa_pymc.workflow.parameters import Parameters

SAME_HEIGHT = 1e-6  # modes whose log densities differ by less are tied


@progress.shown("Studying identification")
def identify(
    result: Any,
    model: Any = None,
    *,
    pattern: Any = None,
    n_obs: int | None = None,
    observed: Any = None,
    variables: Any = None,
    groups: Any = None,
) -> Any:
    """Say whether a model is identified, and name the parameters that are not.

    The answer does not depend on units or on the rotation.

    Parameters
    ----------
    result : FactorModel or str, Parameters, Fit, DataTree from `sample`, Mode or pm.Model
        A model is judged before any data, at generic values. In groups, `Parameters` come as a
        dict by label.
    model : str, FactorModel or pm.Model, optional
        For `Parameters`: the model that is to be fitted. By default, the exploratory one.
        A `pm.Model` has its likelihood judged at `result`, which is then a posterior of it, its
        `Mode`, or a dict with the values of its free variables.
    pattern : boolean array (p, k), optional
        Short for `model=FactorModel(pattern)`.
    n_obs : int, optional
        For `Parameters`: the sample size, for weak directions and expected standard errors.
    observed : list of lists of names, or boolean table (forms, p), optional
        For a model or `Parameters`: the forms of a planned-missing design. Each gets an equal
        share of the sample; list a form twice to double its share.
    variables : int or list of names, optional
        For a model that is only a number of factors.
    groups : int or list of labels, optional
        For a model in groups. By default, as many as its syntax implies, or two.

    Returns
    -------
    Identification; with a `pm.Model`, a ModelIdentification; for a `Mode` alone, a
    ModeIdentification
    """
    given = {"model": model, "pattern": pattern, "n_obs": n_obs, "observed": observed}
    given |= {"variables": variables, "groups": groups}
    if _is_pymc_model(result) or _is_pymc_model(model):
        from fa_pymc.workflow.identification.own_models import identify_model  # loads PyMC

        is_alone = _is_pymc_model(result)
        _refuse(given, allowed=() if is_alone else ("model",), what="a PyMC model")
        return identify_model(result) if is_alone else identify_model(model, result)
    if isinstance(result, str | FactorModel):
        _refuse(given, allowed=("observed", "variables", "groups"), what="a design")
        design = result if isinstance(result, FactorModel) else FactorModel(result)
        return _of_design(design, observed, variables, groups)
    by_group = result.values() if isinstance(result, dict) and result else [result]
    if all(isinstance(one, Parameters) for one in by_group):
        _refuse(given, allowed=("model", "pattern", "n_obs", "observed"), what="Parameters")
        n = None if n_obs is None else as_integer(n_obs, "n_obs", 2)
        model, first = model_for(result, model, pattern), first_group(result)
        check_size(len(first.names))
        point = point_of(result, model)
        forms = (as_forms(observed, point.table.names),) * len(point.forms)
        return study(model, replace(point, forms=forms), n, has_mean=first.mean is not None)
    _refuse(given, allowed=(), what="a fit or posterior, which has its own")
    if isinstance(result, Fit):
        return identify_fit(result)
    if hasattr(result, "flat_directions"):  # a Mode, whose class would load PyMC
        return identify_mode(result)
    from fa_pymc.workflow.identification.posteriors import identify_posterior  # loads xarray

    return identify_posterior(result)


def identification_flags(fit: Fit, log_likelihoods: Mapping[int, float]) -> list[str]:
    """The findings of `identify_fit` in a word or two each, for a table of models."""
    if len(fit.names) > limits.DENSE_VARIABLES:
        return []
    found = identify_fit(fit, log_likelihoods)
    inconclusive = "weak indicators" if found.is_large_sample else "N too small"
    applies = {
        "overfactored": found.overfactored,
        inconclusive: found.too_few_rows and not found.overfactored,
        "unidentified": found.status == Status.UNIDENTIFIED,
        "ambiguous": found.status == Status.AMBIGUOUS or bool(found.tied_optima),
        "weak": bool(found.of_kind("weak")),
    }
    return [flag for flag, is_on in applies.items() if is_on]


def _of_design(model: FactorModel, observed: Any, variables: Any, groups: Any) -> Identification:
    if isinstance(model.definition, int) and variables is None:
        raise ValueError("A number of factors names no variables: pass variables=, such as 9.")
    if isinstance(model.definition, int):
        names = _labels(variables, "variables", prefix="x")
    else:
        _refuse({"variables": variables}, allowed=(), what="a model that names its own")
        names = model.variables()
    check_size(len(names))
    if model.group is None:
        _refuse({"groups": groups}, allowed=(), what="a model that has no group=")
    elif groups is None:
        terms = model.text.terms if model.is_text else ()
        groups = max([2, *(len(entries) for t in terms for entries in (t.values, t.labels))])
    table = model.table(names, (None,) if groups is None else _labels(groups, "groups", "group "))
    forms = (as_forms(observed, names),) * len(table.groups)
    if not forms[0].observed[:, table.covariates].all():
        raise ValueError(
            "Every form of observed needs the covariates, since observations without them are "
            "left out. To model a covariate x, and so let it be missing, add x ~~ x."
        )
    is_pattern = not model.is_text and model.group is None
    point, equivalents = judge_design(table, forms, is_pattern)
    found = study(model, point, None, has_mean=table.restricts_means, equivalents=equivalents)
    return replace(found, is_design=True)


def _labels(given: Any, name: str, prefix: str) -> Names:
    """Names, from a list of them or from their number."""
    if np.ndim(given) == 0:
        return tuple(f"{prefix}{i + 1}" for i in range(as_integer(given, name, 1)))
    return as_names(given)


def _is_pymc_model(value: Any) -> bool:
    return hasattr(type(value), "register_rv")  # asking for its class would load PyMC


def _refuse(options: dict[str, Any], allowed: tuple[str, ...], what: str) -> None:
    for name, value in options.items():
        if value is not None and name not in allowed:
            raise ValueError(
                f"{name} does not go with {what}. model, pattern and n_obs go with Parameters; "
                "variables and groups with a design; observed with either. To judge a model at "
                "stated values, use identify(parameters, model, n_obs=n)."
            )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModeIdentification(display.Printable):
    """Whether the log density of a user's model, with its priors, has a single highest point.

    Attributes
    ----------
    status : Status
        "unidentified" if the mode is flat, "ambiguous" if a different mode is as high, and
        otherwise "local". Sign flips and label swaps do not count. Nothing here is a proof.
    solutions : tuple of dict
        The points of the mode and of those different ones.
    directions : tuple of Series
        A basis of the flat directions: each entry's change, by `variable` and `coordinate`.
    """

    status: Status
    solutions: tuple[dict, ...]
    directions: tuple[pd.Series, ...]
    mode: Any

    @property
    def open_directions(self) -> list[pd.Series]:
        return list(self.directions)

    @property
    def spectrum(self) -> pd.Series:
        """The mode's `curvatures`, by kind."""
        values = self.mode.curvatures()
        return pd.Series(values, np.where(values > 0, "identified", "structural"))

    def entries(self, point: dict) -> dict[str, float]:
        """A point's values, by names such as "psi[x1]"."""
        return self.mode.compiled.flat.entries(point)

    @property
    def open_parameters(self) -> list[str]:
        """The entries that some flat direction moves, as in "psi[x1]"."""
        return list(dict.fromkeys(name for moves in self.directions for name in _entries(moves)))

    def table(self) -> pd.DataFrame:
        """The directions side by side, with one row for each entry that moves."""
        return pd.DataFrame(dict(enumerate(self.directions, 1))).fillna(0)

    @property
    def explanation(self) -> list[str]:
        """The findings as sentences."""
        if self.status == Status.LOCAL:
            return [
                "With its priors, the model is locally identified. The log density is not flat "
                "in any direction, and no start led to a different mode of the same height.",
                "A prior can determine a parameter that the data do not identify. Use flat priors "
                "to judge the data alone.",
            ]
        if self.status == Status.AMBIGUOUS:
            return [f"The model is ambiguous: {len(self.solutions)} modes are equally high."]
        flat = display.count(len(self.directions), "direction")
        return [
            f"The model is not identified: the log density is flat in {flat}.",
            *(f"One involves {display.listing(_entries(moves))}." for moves in self.directions),
        ]

    def presentation(self) -> list[display.Part]:
        return [*self.explanation]


def identify_mode(mode: Any) -> ModeIdentification:
    """Judge a `Mode`. It is not annotated as one, since its class would load PyMC."""
    tied = [other for other in mode.others if mode.logp - other.logp < SAME_HEIGHT]
    status = Status.AMBIGUOUS if tied else Status.LOCAL
    changes = [mode.flat_changes[column] for column in mode.flat_changes]
    return ModeIdentification(
        status=Status.UNIDENTIFIED if mode.flat_directions else status,
        solutions=tuple(one.point for one in (mode, *tied)),
        directions=tuple(moves[np.abs(moves) > 0] for moves in changes),
        mode=mode,
    )


def _entries(moves: pd.Series) -> list[str]:
    return [name if label == "" else f"{name}[{label}]" for name, label in moves.index]
