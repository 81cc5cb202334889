"""Reading the draws of a user's own model, and refusing those that cannot be of the data given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array, Names, as_names, is_named, positions
from fa_pymc.data.items import MAX_CATEGORIES
from fa_pymc.data.standardized import Standardized
from fa_pymc.display import listing
from fa_pymc.families.distribution import Distribution, ParameterDraws
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.workflow.bayes.factor_axes import SYMMETRIC
from fa_pymc.workflow.bayes.layout import DRAWS
from fa_pymc.workflow.bayes.posterior import SAME_VALUE
from fa_pymc.workflow.observations import Observations

N_COMPARED = 20  # draws over which a gain in log-likelihood is averaged
WRONG_SCALE = 10  # a Σ is refused if it fits far better when multiplied or divided by this
# A prior whose log density has the slope g in log ψ costs a variable about g²/N in log-likelihood.
# This allows for a slope that is steep for a weakly informative prior.
PRIOR_SLOPE = 10
CHANCE_GAIN = 10  # in log-likelihood, beyond the one unit that is allowed for each parameter

type Changed = Callable[[Point], Point]


def posterior_group(tree: Any) -> xr.Dataset:
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
        raise ValueError("tree must be a DataTree with a posterior group, as pm.sample returns.")
    if not set(DRAWS) <= set(tree.posterior.dims):
        raise ValueError("The posterior lacks its chain or draw dim. Select with a list: [0].")
    return tree.posterior.to_dataset()


def family_of_draws(posterior: xr.Dataset, nu: Any) -> tuple[str, dict[str, Array]]:
    """The family's name as `FactorModel` has it, and its own variables (s,).

    Unless `nu` is given, only a scalar of that name counts: a vector is likelier to be intercepts.
    """
    if nu is None and ("nu" not in posterior or _own_dims(posterior["nu"])):
        return "normal", {}
    variable = _variable(posterior, "nu" if nu is None else nu, "nu")
    if _own_dims(variable) or not (variable > 0).all():
        raise ValueError("nu must be one positive value in each draw.")
    if np.isinf(variable).all():
        return "normal", {}
    draws = xr.DataArray(coords={dim: posterior[dim] for dim in DRAWS}, dims=DRAWS)
    values = variable.broadcast_like(draws).sel(draws.coords).transpose(*DRAWS).to_numpy()
    return "student", {"nu": values.ravel().astype(float)}


@dataclass(frozen=True, eq=False)
class OwnDraws:
    """A user's posterior, with the dims of its loadings told apart.

    Its methods take a variable's name, a DataArray or a constant, and give arrays with one leading
    axis for all the draws. `names` are the variables, in the order of the data's columns.
    """

    posterior: xr.Dataset
    variable_dim: str
    factor_dim: str
    names: Names
    factors: Names

    @classmethod
    def of(cls, posterior: xr.Dataset, loadings: Any, columns: Names) -> "OwnDraws":
        variable = _variable(posterior, loadings, "loadings")
        dims = _own_dims(variable)
        if len(dims) != 2:
            raise ValueError(
                f"loadings must have one dim of variables and one of factors; got {dims}. For one "
                "factor, add its dim with expand_dims. For groups, adopt each with its own rows: "
                "tree.sel(group=...)."
            )
        variable_dim = _dim_of_variables(variable, dims, columns)
        [factor_dim] = [dim for dim in dims if dim != variable_dim]
        labels, factors = _labels(variable, variable_dim), _labels(variable, factor_dim)
        has_names = is_named(columns) and set(labels) <= set(columns) and is_named(labels)
        return cls(
            posterior=posterior,
            variable_dim=variable_dim,
            factor_dim=factor_dim,
            names=tuple(name for name in columns if name in labels) if has_names else columns,
            factors=tuple(map(str, factors) if is_named(factors) else factor_names(len(factors))),
        )

    def loadings(self, given: Any) -> Array:
        """(s, p, k)."""
        variable = self._in_column_order(given, "loadings", self.variable_dim)
        return self._values(variable, self.variable_dim, self.factor_dim)

    def uniquenesses(self, given: Any) -> Array:
        """(s, p), also from one value for all the variables."""
        values = self._by_variable(_variable(self.posterior, given, "uniquenesses"), "uniquenesses")
        if (values < 0).any():
            raise ValueError("uniquenesses must be variances, but some draws are negative.")
        return values

    def factor_covariance(self, given: Any) -> Array:
        """(s, k, k)."""
        variable, k = _variable(self.posterior, given, "factor_correlation"), len(self.factors)
        dims = _own_dims(variable)
        if [variable.sizes[dim] for dim in dims] != [k, k]:
            raise ValueError(
                f"factor_correlation must be a {k} × {k} matrix in each draw; got the dims "
                f"{dict(variable.sizes)}. Record the matrix with pm.Deterministic."
            )
        for dim in dims:
            labels = [*map(str, _labels(variable, dim))]
            if set(labels) == set(self.factors):
                variable = variable.isel({dim: [labels.index(name) for name in self.factors]})
        values = self._values(variable, *dims)
        is_symmetric = np.abs(values - values.mT).max() <= SYMMETRIC * np.abs(values).max()
        if not (is_symmetric and np.linalg.eigvalsh(values).min() > 0):
            raise ValueError(
                "factor_correlation must be symmetric and positive definite. For a Cholesky "
                "factor C, record C @ C.T."
            )
        return (values + values.mT) / 2

    def means(self, given: Any, index: pd.Index | None) -> Array:
        """(s, p); or (s, n, p) if they differ by row, for the rows of `index`."""
        variable = _variable(self.posterior, given, "mean")
        dims = _own_dims(variable)
        if len(dims) < 2:
            return self._by_variable(variable, "mean")
        if index is None:
            raise ValueError("A mean that differs by row needs the rows as data, not Moments.")
        of_variables = _dim_of_variables(variable, dims[::-1], self.names, self.variable_dim)
        of_rows = [dim for dim in dims if dim != of_variables]
        if len(of_rows) > 1 or variable.sizes[of_rows[0]] != len(index):
            raise ValueError(
                f"mean must have a value for each variable, or for each variable in each of the "
                f"data's {len(index)} rows; got the dims {dict(variable.sizes)}."
            )
        labels = variable.get_index(of_rows[0])
        is_numbered = labels.equals(pd.RangeIndex(len(index)))  # as PyMC does, given no coords
        if not is_numbered and labels.is_unique and set(labels) == set(index):
            variable = variable.sel({of_rows[0]: index.to_numpy()})
        variable = self._in_column_order(variable, "mean", of_variables)
        return self._values(variable, of_rows[0], of_variables)

    def _by_variable(self, variable: xr.DataArray, what: str) -> Array:
        dims = [dim for dim in _own_dims(variable) if variable.sizes[dim] > 1]
        if len(dims) > 1:
            raise ValueError(f"{what} must have one value for each variable; got the dims {dims}.")
        variable = variable.squeeze([dim for dim in _own_dims(variable) if dim not in dims])
        if not dims:
            return np.repeat(self._values(variable)[:, None], len(self.names), axis=1)
        return self._values(self._in_column_order(variable, what, dims[0]), dims[0])

    def _in_column_order(self, given: Any, what: str, dim: str) -> xr.DataArray:
        """By name, if its labels are the data's; otherwise by position."""
        variable = _variable(self.posterior, given, what)
        labels = _labels(variable, dim)
        if set(labels).isdisjoint(self.names):
            labels = tuple(range(len(labels)))
        return variable.isel({dim: positions(labels, self.names, what)})

    def _values(self, variable: xr.DataArray, *dims: str) -> Array:
        draws = {dim: self.posterior[dim].to_numpy() for dim in DRAWS}
        variable = variable.expand_dims({d: x for d, x in draws.items() if d not in variable.dims})
        if not all(np.array_equal(variable[dim], labels) for dim, labels in draws.items()):
            variable = variable.sel(draws)
        values = variable.transpose(*DRAWS, *dims).to_numpy().astype(float)
        if not np.isfinite(values).all():
            raise ValueError(f"Some draws of {variable.name} are not finite.")
        return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def _variable(posterior: xr.Dataset, given: Any, what: str) -> xr.DataArray:
    if not isinstance(given, str):
        return xr.DataArray(given, name=what)
    if given not in posterior:
        raise ValueError(
            f"The posterior has no {given!r}; it has {listing(posterior)}. Give {what}= the name "
            "of a variable, or a DataArray computed from them."
        )
    return posterior[given]


def _own_dims(variable: xr.DataArray) -> list[str]:
    return [str(dim) for dim in variable.dims if dim not in DRAWS]


def _labels(variable: xr.DataArray, dim: str) -> Names:
    return as_names(variable.get_index(dim))


def _dim_of_variables(
    variable: xr.DataArray, dims: list[str], columns: Names, known: str = "indicator"
) -> str:
    """By its labels, or else its length. Of several that fit, `known` or else the first."""
    labels = {dim: _labels(variable, dim) for dim in dims}
    fitting = [d for d in dims if is_named(labels[d]) and set(labels[d]) <= set(columns)]
    fitting = fitting or [dim for dim in dims if len(labels[dim]) == len(columns)]
    if not fitting:
        raise ValueError(
            f"No dim of {variable.name} matches the data's {len(columns)} columns, by name or in "
            f"number: it has {dict(variable.sizes)}. Give the columns that the model observed."
        )
    return known if known in fitting else fitting[0]


def check_same_data(tree: xr.DataTree, seen: Observations) -> None:
    """The usual slip is to model standardised columns, and then give the raw ones."""
    if seen.rows is None:
        return
    alike, ours = _observed_tables(tree, seen), _sorted_values(seen.rows)
    for theirs in map(_sorted_values, alike):
        if (
            len(theirs) == len(ours)
            and np.abs(theirs - ours).max() <= SAME_VALUE * np.abs(ours).max()
        ):
            return
    if alike:
        raise ValueError(
            f"data differ from the observed {alike[0].name} in the tree. Give the rows as the "
            "model saw them: standardised, if they were."
        )


def check_not_probit(tree: xr.DataTree, seen: Observations, draws: Point) -> None:
    """A probit model is known by its latent responses, whose ψ or variance is 1 in every draw.

    PyMC records what a continuous distribution observed as floats, which shows that a normal
    model with such a constraint is no probit model.
    """
    if seen.rows is None or any(table.dtype.kind == "f" for table in _observed_tables(tree, seen)):
        return
    is_categorical = (seen.rows.nunique() <= MAX_CATEGORIES) & ~(seen.rows % 1 > 0).any()
    has_unit_scale = (np.abs(draws.uniquenesses - 1) <= SAME_VALUE).all(axis=0)
    has_unit_scale |= (np.abs(draws.variances() - 1) <= SAME_VALUE).all(axis=0)
    if len(items := seen.rows.columns[is_categorical & has_unit_scale]):
        raise ValueError(
            f"These look like the draws of a probit model: the data of {listing(items, most=6)} "
            "are categories, and the uniqueness or variance is 1 in every draw. adopt would give "
            "them a normal likelihood. Of ordinal models it takes only those of build_model, with "
            "all their variables; sample fits such a model too."
        )


def check_covariance(
    draws: Point,
    own: dict[str, Array],
    distribution: Distribution,
    data: Standardized,
    rows: pd.DataFrame | None,
) -> None:
    """Raise if the Σ of `draws`, which are in the data's units, is nothing like the data's.

    A model that misfits is no reason to refuse. Its posterior still lies where its own likelihood
    is high, so draws are refused only if a simple change that their model allows fits far better.
    """
    n_draws, p, k = draws.loadings.shape
    chosen = np.unique(np.linspace(0, n_draws - 1, N_COMPARED).astype(int))
    compared = ParameterDraws(draws.standardize(data.center, data.scale), own).take(chosen)
    values = None if rows is None else (rows.to_numpy() - data.center) / data.scale

    def log_likelihood(change: Changed) -> float:
        changed = compared._replace(points=change(compared.points))
        return float(distribution.log_likelihood(data.stack, values, changed).mean())

    to_beat = log_likelihood(lambda point: point) + CHANCE_GAIN + p * PRIOR_SLOPE**2 / data.n_obs
    is_free = _varies(draws.uniquenesses)

    def with_power(power: float) -> Changed:
        def change(point: Point) -> Point:
            psi = point.uniquenesses * data.scale**2
            return point._replace(uniquenesses=np.where(is_free, psi**power, psi) / data.scale**2)

        return change

    def uncorrelated(point: Point) -> Point:
        return Point(np.zeros_like(point.loadings), 1 + point.mean**2, point.mean)

    alternatives: list[tuple[str, Changed, int]] = [
        ("if the uniquenesses are squared, as if they were standard deviations", with_power(2), p),
        ("if the uniquenesses are inverted, as if they were precisions", with_power(-1), p),
        (f"if Σ is multiplied by {WRONG_SCALE}", _scaled(WRONG_SCALE), 1),
        (f"if Σ is divided by {WRONG_SCALE}", _scaled(1 / WRONG_SCALE), 1),
    ]
    if _allows_independence(draws):
        alternatives.append(("as uncorrelated variables", uncorrelated, p * (k + 1)))
    heights = {
        description: log_likelihood(change) - n_parameters
        for description, change, n_parameters in alternatives
    }
    best = max(heights, key=heights.__getitem__)
    if heights[best] > to_beat:
        raise ValueError(
            "The covariance matrix of these draws is unlike the data's: the data are far likelier "
            f"{best}. The uniquenesses must be variances, the data must have the units and the "
            "order of columns that the model saw, and any mean, factor_correlation and nu must be "
            "given. If all that holds, the model is not one of normal or t variables, or its "
            "priors overrule the data."
        )


def _scaled(factor: float) -> Changed:
    return lambda point: Point(
        np.sqrt(factor) * point.loadings, factor * point.uniquenesses, point.mean
    )


def _varies(draws: Array) -> Array:
    return np.ptp(draws, axis=0) > SAME_VALUE * np.abs(draws).max(axis=0)


def _allows_independence(draws: Point) -> bool:
    """Whether no common or total variance is fixed, and no uniqueness is fixed or tied."""
    common = np.vecdot(draws.loadings, draws.loadings)
    if not (_varies(draws.variances()) & (_varies(common) | ~common.any(axis=0))).all():
        return False
    logs = np.log(draws.uniquenesses)
    rank = np.linalg.matrix_rank(logs - logs.mean(axis=0), tol=SAME_VALUE * np.sqrt(len(logs)))
    return bool(rank == logs.shape[1])


def _observed_tables(tree: xr.DataTree, seen: Observations) -> list[xr.DataArray]:
    """The tree's observed variables that have the shape of the data."""
    if "observed_data" not in tree.children:
        return []
    shape = np.shape(seen.table)
    return [x for x in tree.observed_data.data_vars.values() if x.shape in (shape, shape[::-1])]


def _sorted_values(table: xr.DataArray | Array) -> Array:
    values = np.asarray(table, dtype=float)
    return np.sort(values[~np.isnan(values)])
