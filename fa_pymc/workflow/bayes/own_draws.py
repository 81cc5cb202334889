"""Reading the draws of a user's own model, whatever its variables and dims are called."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc.data.arrays import Array, Names, as_names, is_named, positions
from fa_pymc.display import listing
from fa_pymc.spec.point import factor_names
from fa_pymc.workflow.bayes.factor_axes import SYMMETRIC
from fa_pymc.workflow.bayes.layout import DRAWS


def posterior_group(tree: Any) -> xr.Dataset:
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
        raise ValueError("tree must be a DataTree with a posterior group, as pm.sample returns.")
    if not set(DRAWS) <= set(tree.posterior.dims):
        raise ValueError("The posterior lacks its chain or draw dim. Select with a list: [0].")
    return tree.posterior.to_dataset()


def degrees_of_freedom(posterior: xr.Dataset, given: Any) -> Array | None:
    """(chain, draw), or None for normal rows. A vector named nu is likelier to be intercepts."""
    if given is None and ("nu" not in posterior or _own_dims(posterior["nu"])):
        return None
    variable = _variable(posterior, "nu" if given is None else given, "nu")
    if _own_dims(variable) or not (variable > 0).all():
        raise ValueError("nu must be one positive value in each draw.")
    if np.isinf(variable).all():
        return None
    draws = xr.DataArray(coords={dim: posterior[dim] for dim in DRAWS}, dims=DRAWS)
    return variable.broadcast_like(draws).sel(draws.coords).transpose(*DRAWS).to_numpy() * 1.0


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
