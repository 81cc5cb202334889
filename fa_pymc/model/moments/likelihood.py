"""A user's model, sorted into the observed variables that moments describe, and all the rest."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.multivariate import MvStudentTRV
from pytensor.graph import ancestors
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.random.basic import MvNormalRV

from fa_pymc import display
from fa_pymc.data.arrays import Array
from fa_pymc.model.distributions import FactorRV

JUDGED = "FactorNormal, FactorStudentT, MvNormal or MvStudentT"
PRIOR_WORDS = ("prior", "lkj")  # a Potential with one of these in its name is no part of the data's
FEWEST_ROWS = 25  # with fewer, a variable's axis may have as many entries by coincidence


class Observed(NamedTuple):
    """An observed variable's mean (..., p), covariance or scale matrix (..., p, p), and any ν."""

    name: str
    is_seen: Array  # (..., p), with the data's shape
    mean: Tensor
    covariance: Tensor
    nu: Tensor | None
    uniquenesses: Tensor  # or, if the distribution has none, the variances


class Ignored(NamedTuple):
    """A part of the model that may hold information, with the free variables that it involves."""

    name: str
    reason: str
    variables: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """`variables` are the free ones that enter `observed`, in the model's order."""

    observed: tuple[Observed, ...]
    variables: tuple[str, ...]
    ignored: tuple[Ignored, ...]
    priors: tuple[str, ...]  # the Potentials that are taken for priors


def is_prior(potential: Tensor) -> bool:
    return any(word in str(potential.name).lower() for word in PRIOR_WORDS)


def read_likelihood(model: Any, shapes: dict[str, tuple[int, ...]]) -> Likelihood:
    """`shapes` are those of the free variables."""
    observed, ignored = [], []
    entering: set[str] = set()
    for variable in model.observed_RVs:
        own = _as_observed(model, variable)
        if own is None:
            kind = getattr(variable.owner.op, "_print_name", ["of another kind"])[0]
            reason = f"it is {kind}, and not {JUDGED}"
            names = _free_ancestors(model, variable.owner.inputs)
        else:
            parts = [own.mean, own.covariance, own.nu]
            names = _free_ancestors(model, [part for part in parts if part is not None])
            reason = _why_not_judged(model, own, {name: shapes[name] for name in names})
        if own is None or reason:
            ignored.append(Ignored(variable.name, reason, names))
        else:
            observed.append(own)
            entering.update(names)
    priors = []
    for potential in model.potentials:
        if is_prior(potential):
            priors.append(potential.name)
        else:
            reason = "it is a Potential, which may be a prior or a likelihood"
            ignored.append(Ignored(potential.name, reason, _free_ancestors(model, [potential])))
    if not observed:
        reasons = "".join(f" {part.name} is not judged: {part.reason}." for part in ignored[:3])
        raise ValueError(
            f"identify cannot judge this model: it needs an observed {JUDGED}.{reasons} If factor "
            "scores are parameters of the model, integrate them out, as FactorNormal does. For a "
            "model of ordinal items or of a covariance matrix, pass its model syntax to identify."
        )
    variables = tuple(variable.name for variable in model.free_RVs if variable.name in entering)
    return Likelihood(tuple(observed), variables, tuple(ignored), tuple(priors))


def _as_observed(model: Any, variable: Tensor) -> Observed | None:
    node, is_missing = variable.owner, None
    if isinstance(node.op, PartialObservedRV):  # PyMC imputes the other values
        node, is_missing = node.inputs[0].owner, _evaluated(node.inputs[1])
    if isinstance(node.op, FactorRV):
        *nu, mean, loadings, uniquenesses = node.op.dist_params(node)
        covariance = loadings @ loadings.mT + uniquenesses[..., None] * pt.eye(loadings.shape[-2])
    elif isinstance(node.op, MvNormalRV | MvStudentTRV):
        *nu, mean, covariance = node.op.dist_params(node)
        uniquenesses = pt.diagonal(covariance, axis1=-2, axis2=-1)
    else:
        return None
    if is_missing is None:
        rows = _evaluated(model.rvs_to_values[variable])
        is_missing = np.ma.getmaskarray(rows) | np.isnan(np.ma.getdata(rows))
    return Observed(
        variable.name, ~is_missing, mean, covariance, next(iter(nu), None), uniquenesses
    )


def _evaluated(data: Any) -> Array:
    return data.data if hasattr(data, "data") else data.eval(mode="FAST_COMPILE")


def _why_not_judged(model: Any, observed: Observed, shapes: dict[str, tuple[int, ...]]) -> str:
    if discrete := [name for name in shapes if model[name].dtype.startswith(("int", "bool"))]:
        return f"it depends on the discrete {display.listing(discrete)}"
    *rows, p = observed.is_seen.shape
    n_rows = int(np.prod(rows))
    by_row = [name for name, shape in shapes.items() if n_rows in shape]
    if by_row and n_rows >= FEWEST_ROWS and n_rows != p and _differs_by_row(observed):
        return (
            f"each observation has its own {display.listing(by_row)}, whose prior is then a part "
            "of the model of the data"
        )
    return ""


def _differs_by_row(observed: Observed) -> bool:
    nu = () if observed.nu is None else observed.nu.broadcastable
    return not all(observed.mean.broadcastable[:-1] + observed.covariance.broadcastable[:-2] + nu)


def _free_ancestors(model: Any, outputs: list[Any]) -> tuple[str, ...]:
    """The free variables that these expressions use themselves, and not only through priors."""
    found = set(ancestors(outputs, blockers=model.basic_RVs))
    return tuple(variable.name for variable in model.free_RVs if variable in found)
