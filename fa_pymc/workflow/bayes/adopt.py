"""`adopt`: the draws of a user's own model, checked and put in the layout of `sample`."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import progress
from fa_pymc.data.arrays import Array, Names, as_dataframe, as_names, is_named, positions
from fa_pymc.data.groups import GroupedMoments
from fa_pymc.data.items import MAX_CATEGORIES
from fa_pymc.data.moments import Moments, summarize_rows
from fa_pymc.data.standardized import Standardized
from fa_pymc.data.tolerances import SINGLE_PRECISION
from fa_pymc.display import listing
from fa_pymc.families.choose import choose_family, family_of
from fa_pymc.families.distribution import Distribution, ParameterDraws
from fa_pymc.model.build import CELLS, THETA
from fa_pymc.optimize.problem import Problem
from fa_pymc.rotation.criteria import Rotation
from fa_pymc.rotation.orientation import orient_draws
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.point import Point, factor_names
from fa_pymc.spec.priors import DEFAULT_PRIORS, Priors
from fa_pymc.spec.syntax import COVARIANCE, LOADING
from fa_pymc.spec.table import ParameterTable
from fa_pymc.workflow.bayes.align import symmetry_of
from fa_pymc.workflow.bayes.extend import add_small_groups
from fa_pymc.workflow.draws.tree import posterior_tree
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.inputs import as_priors
from fa_pymc.workflow.observations import Observations, observe, only_variables
from fa_pymc.workflow.posterior.layout import (
    DRAWS,
    MATRIX,
    merge_chains,
    posterior_group,
    rotation_to_json,
)
from fa_pymc.workflow.posterior.reader import ADOPTED, SAME_VALUE, Posterior
from fa_pymc.workflow.problems import as_model, pose

MISMATCH = "Give the same data, model and priors as you gave to build_model."
N_COMPARED = 20  # draws over which a gain in log-likelihood is averaged
WRONG_SCALE = 10  # a Σ is refused if it fits far better when multiplied or divided by this
# A prior whose log density has the slope g in log ψ costs a variable about g²/N in log-likelihood.
# This allows for a slope that is steep for a weakly informative prior.
PRIOR_SLOPE = 10
CHANCE_GAIN = 10  # in log-likelihood, beyond the one unit that is allowed for each parameter


@progress.shown("Reading the draws")
def adopt(
    tree: xr.DataTree,
    data: Any,
    *,
    loadings: Any = "loadings",
    uniquenesses: Any = "uniquenesses",
    mean: Any = None,
    factor_correlation: Any = None,
    nu: Any = None,
    rotation: str | Rotation | None = "varimax",
    symmetry: str | None = None,
    model: Any = None,
    priors: Priors = DEFAULT_PRIORS,
) -> xr.DataTree:
    """The draws of your own model in the layout of `sample`, for every tool that takes one.

    Each part of the model is the name of a posterior variable, a DataArray computed from them, or
    a constant. Its dims may have any names and order. Loadings that are zero in every draw make
    the model confirmatory; it then keeps your factors, and any values that are fixed or equal in
    every draw. The priors stay unknown, so what needs them is refused.

    A probit model's draws are refused, and so are draws whose covariance matrix is nothing like
    the data's, as when standard deviations are given for the uniquenesses.

    Parameters
    ----------
    tree : DataTree
        From `pm.sample` or elsewhere. It is not modified, and its other variables are not copied.
    data : DataFrame, array (n, p) or Moments
        What the model observed, in the same units.
    loadings : (p, k)
    uniquenesses : (p,) or one value
        Variances.
    mean : (p,), or (n, p) if it differs between observations, optional
        By default a variable named "mean", or else the sample means.
    factor_correlation : (k, k), optional
        The factors' correlations or covariances. By default a variable of this name, if any.
    nu : one value, optional
        The degrees of freedom of `FactorStudentT`, or `np.inf` for normal data. By default a
        variable of this name, if it has one value in each draw.
    rotation, symmetry
        As in `align`, except that for correlated factors the default symmetry is "signs".
    model, priors : optional
        Those given to `build_model`, if the draws are its own. They keep everything in the model
        syntax, such as groups and residual covariances. Only such draws can be of ordinal items.
    """
    posterior, model = posterior_group(tree), None if model is None else as_model(model)
    # Unless nu is given, only a scalar of that name counts: a vector is likelier to be intercepts.
    scalars = [name for name in posterior if not _own_dims(posterior[name])]
    own = _nu_draws(posterior, _given_or_recorded(nu, "nu", scalars, np.inf))
    if (
        model is not None
        and own.keys() != choose_family(model, None).distribution.own_dims().keys()
    ):
        has = "a nu" if own else "no nu"
        raise ValueError(f"The model's family is {model.family!r}, but the draws have {has}.")
    if "thresholds" in posterior:
        model = _model_with_thresholds(posterior, model)
        return _from_build_model(tree, data, model, priors, {}, rotation=rotation)
    if model is not None and not model.is_exploratory:
        if THETA not in posterior:
            raise ValueError(
                f"model= is for the draws of build_model, which have {THETA}. For others, leave it "
                "out."
            )
        return _from_build_model(tree, data, model, priors, own)
    if {"residual_correlation", "residual_covariance"} & set(posterior):
        raise ValueError("These draws have correlated residuals: pass the model= of build_model.")
    if THETA in posterior and "group" in posterior.dims:
        raise ValueError("These draws are of a model in groups: pass the model= of build_model.")

    if not isinstance(data, Moments):
        data = as_dataframe(data)
        data = data.set_axis(list(as_names(data.columns)), axis=1)
    columns = data.names if isinstance(data, Moments) else tuple(data.columns)
    given = OwnDraws(posterior, loadings, columns)
    all_free = pd.DataFrame(True, list(given.names), list(given.factors))
    family_name = "student" if own else "normal"
    model = FactorModel(all_free, family=family_name, ordinal=False)
    seen = observe(only_variables(data, given.names, None), model)
    mean = _given_or_recorded(mean, "mean", posterior, seen.moments.pooled.standardized.center)
    draws = Point(
        given.loadings(loadings), given.uniquenesses(uniquenesses), given.means(mean, seen)
    )
    factor_correlation = _given_or_recorded(
        factor_correlation, "factor_correlation", posterior, None
    )
    covariance = given.factor_covariance(
        np.eye(len(given.factors)) if factor_correlation is None else factor_correlation
    )
    row_means, rows, moments = None, seen.rows, seen.moments
    if draws.mean.ndim == 3:
        row_means, draws = draws.mean, draws._replace(mean=draws.mean.mean(axis=1))
        assert seen.rows is not None
        rows = seen.rows - (row_means.mean(axis=0) - draws.mean.mean(axis=0))
        moments = GroupedMoments.single(summarize_rows(np.asarray(rows), moments.pooled.names))
    uncorrelated = draws._replace(loadings=draws.loadings @ np.linalg.cholesky(covariance))
    _check_rows(tree, seen, uncorrelated)
    family, shared = family_of(moments, model), moments.pooled.standardized
    family.objective(moments, False)  # refuses moments if it needs the rows
    _check_covariance(ParameterDraws(uncorrelated, own), family.distribution, shared, rows)

    if factor_correlation is not None and symmetry is None and rotation in ("varimax", None):
        symmetry = "signs"
    symmetry = symmetry_of(draws.loadings, symmetry, rotation)
    if not draws.loadings.any(axis=0).all():
        implied = _implied_model(given.names, given.factors, draws, covariance)
        model = replace(implied, family=family_name)
        problem = pose(moments, model, DEFAULT_PRIORS)
        scaling = problem.scaling.structure
        theta = scaling.theta_of(_cell_values(scaling.stated, draws, covariance))
        result = _adopted_tree(tree, seen, fit_model(moments, model), problem, theta, own)
    else:
        problem = pose(moments, model, DEFAULT_PRIORS)
        standardized = uncorrelated.standardize(problem.data.center, problem.data.scale)
        theta = np.hstack([part.reshape(len(part), -1) for part in standardized])
        reference = fit_model(moments, model, rotation=rotation)
        result = _adopted_tree(tree, seen, reference, problem, theta, own)
        if symmetry != "rotations":
            _keep_factors(result, draws.loadings, covariance, symmetry)
    if row_means is not None:
        read = Posterior.read(result)
        result["posterior/row_mean"] = read.labelled(row_means, "row", "indicator")
    return add_small_groups(result, seen.moments)


def _given_or_recorded(given: Any, name: str, recorded: Container[Any], default: Any) -> Any:
    """An optional part of the model: as given, or else the variable of that name if it exists."""
    if given is not None:
        return given
    return name if name in recorded else default


def _model_with_thresholds(posterior: xr.Dataset, model: FactorModel | None) -> FactorModel:
    """The model of `build_model`'s draws with thresholds. An exploratory one need not be given."""
    if CELLS not in posterior:
        raise ValueError(
            "These draws have thresholds, and of ordinal models only those of build_model can be "
            "adopted. If the indicators are continuous, give that variable another name."
        )
    if model is not None:
        return model
    if not posterior["loadings"].any(DRAWS).all():
        raise ValueError("These draws have fixed zeros: pass the model= of build_model.")
    items = posterior["thresholds"].dropna("indicator", how="all").indexes["indicator"]
    return FactorModel(posterior.sizes["factor"], ordinal=list(items))


def _from_build_model(
    tree: xr.DataTree,
    data: Any,
    model: FactorModel,
    priors: Priors,
    own: dict[str, Array],
    **fit_options: Any,
) -> xr.DataTree:
    """A tree worked out from the free parameters, which must give what the model recorded."""
    posterior = tree.posterior.to_dataset()
    gaussian_for = "" if "thresholds" in posterior else "A model without thresholds"
    seen = observe(data, model, gaussian_for=gaussian_for)
    reference = fit_model(seen.moments, model, **fit_options)
    sampler, expected = reference.family.sampler, set(reference.family.distribution.own_dims())
    if "thresholds" in set(posterior) - expected:
        raise ValueError(f"These draws are of ordinal items, and this model has none. {MISMATCH}")
    if expected - {*posterior, *own}:
        raise ValueError(f"These draws have other parameters than this model. {MISMATCH}")
    problem = sampler.pose(reference.data, reference.model, as_priors(priors))
    theta = merge_chains(sampler.read_pymc_draws(problem, posterior))
    own = own or sampler.own_variables(problem, theta)
    result = _adopted_tree(tree, seen, reference, problem, theta, own)
    shown = _as_built(Posterior.read(result))
    for name in ("uniquenesses", "thresholds" if "thresholds" in own else "loadings", "mean"):
        ours, theirs = abs(shown[name]), abs(posterior[name])
        gaps = abs(ours - theirs)  # where their labels agree
        if gaps.size != theirs.size or not gaps.max() <= SAME_VALUE * ours.max():
            raise ValueError(f"The {name} of these draws do not follow from this model. {MISMATCH}")
    return add_small_groups(result, seen.moments)


def _as_built(read: Posterior) -> dict[Any, xr.DataArray]:
    """The posterior's variables as `build_model` has them, with paths among the loadings."""
    variables = dict(read.tree.posterior.to_dataset())
    if read.has_paths:
        loadings = read.on_one_scale.with_unit_factors().loadings
        uniquenesses = read.matrices.uniquenesses * read.scale**2
        groups, dims = np.s_[:] if read.group_dims else 0, (*read.group_dims, "indicator")
        factors = list(read.model.factors)
        variables["loadings"] = read.labelled(loadings[:, groups], *dims, "factor", factor=factors)
        variables["uniquenesses"] = read.labelled(uniquenesses[:, groups], *dims)
    return variables


def _adopted_tree(
    tree: xr.DataTree,
    seen: Observations,
    reference: Fit,
    problem: Problem,
    theta: Array,
    own: dict[str, Array],
) -> xr.DataTree:
    """A tree of θ (s, q) and `own`, with the user's chains, draws, statistics and log prior."""
    labels = {dim: tree.posterior[dim].to_numpy() for dim in DRAWS}
    shape = tuple(map(len, labels.values()))
    attrs = {"sampler": ADOPTED, "random_seed": 0}
    if "tuning_steps" in tree.posterior.attrs:
        attrs["tuning_steps"] = tree.posterior.attrs["tuning_steps"]
    own = {name: values.reshape(shape + values.shape[1:]) for name, values in own.items()}
    result = posterior_tree(seen, reference, problem, theta.reshape(*shape, -1), {}, attrs, own=own)
    result["posterior"] = result.posterior.to_dataset().assign_coords(labels)
    for group in {"sample_stats", "log_prior"} & set(tree.children):
        result[group] = tree[group].to_dataset()
    return result


def _keep_factors(result: xr.DataTree, loadings: Array, covariance: Array, symmetry: str) -> None:
    """Put the user's own factors, with variance 1, in the place of rotated ones."""
    read, spread = Posterior.read(result), np.sqrt(np.linalg.diagonal(covariance))[:, None]
    loadings, correlation = loadings * spread, covariance / (spread * spread.mT)
    among = "signs" if symmetry == "signs" else "permutations"
    matrices = orient_draws(loadings / read.scale[:, None], among)
    variables = {"loadings": read.labelled(loadings @ matrices, *MATRIX)}
    if not np.allclose(correlation, np.eye(correlation.shape[-1])):
        correlation = matrices.mT @ correlation @ matrices
        variables["factor_correlation"] = read.labelled(correlation, "factor", "factor_bis")
    attrs = {"rotation": rotation_to_json(None)}
    result["posterior"] = result.posterior.to_dataset().assign(variables).assign_attrs(attrs)
    result.attrs |= attrs


# The model that draws with fixed zeros imply.


def _implied_model(names: Names, factors: Names, draws: Point, covariance: Array) -> FactorModel:
    """The constraints that draws with zeros in Λ obey, where the factors have this `covariance`.

    An entry that is the same in every draw is fixed, and entries that always agree are equal.
    """
    loadings, uniquenesses, _ = draws
    pattern = loadings.any(axis=0)
    terms = [
        (factor, LOADING, names[j], loadings[:, j, m])
        for m, factor in enumerate(factors)
        for j in np.flatnonzero(pattern[:, m])
    ]
    terms += [(name, COVARIANCE, name, values) for name, values in zip(names, uniquenesses.T)]
    has_only_zeros = set(_modifiers([term[-1] for term in terms])) == {"NA*"}
    if has_only_zeros and (covariance == np.eye(len(factors))).all():
        return FactorModel(pd.DataFrame(pattern, list(names), list(factors)), ordinal=False)

    pairs = zip(*np.triu_indices(len(factors)))
    terms += [(factors[a], COVARIANCE, factors[b], covariance[:, a, b]) for a, b in pairs]
    lines = [
        f"`{lhs}` {op} {modifier}`{rhs}`"
        for (lhs, op, rhs, _), modifier in zip(terms, _modifiers([term[-1] for term in terms]))
    ]
    return FactorModel("\n".join(lines), unit_variance=True, ordinal=False)


def _cell_values(table: ParameterTable, draws: Point, covariance: Array) -> Array:
    """The draws (s, cells) of the table of an `_implied_model`."""
    loadings, uniquenesses, mean = draws
    (op, _, row, column), p = table.cells, table.n_variables
    values = np.zeros((len(loadings), len(op)))  # the factors' means stay zero
    for cell in range(len(op)):
        i, j = row[cell], column[cell]
        if op[cell] == LOADING:
            values[:, cell] = loadings[:, i, j - p]
        elif op[cell] == COVARIANCE:
            values[:, cell] = uniquenesses[:, i] if i < p else covariance[:, i - p, j - p]
        elif i < p:
            values[:, cell] = mean[:, i]
    return values


def _modifiers(entries: list[Array]) -> list[str]:
    """The modifier of each entry in the model syntax: its value, a label that it shares, or NA."""
    are_constant = [np.ptp(draws) <= SINGLE_PRECISION * np.abs(draws).max() for draws in entries]
    if all(are_constant):  # a single point shows only the zeros and ones that were fixed
        return [f"{draws[0]:g}*" if draws[0] in (0, 1) else "NA*" for draws in entries]
    uses = Counter(draws.tobytes() for draws in entries)
    shared = [key for key, n_uses in uses.items() if n_uses > 1]
    modifiers = []
    for draws, is_constant in zip(entries, are_constant):
        if is_constant:
            modifiers.append(f"{draws.mean():.12g}*")
        elif draws.tobytes() in shared:
            modifiers.append(f"NA*equal{shared.index(draws.tobytes()) + 1}*")
        else:
            modifiers.append("NA*")
    return modifiers


class OwnDraws:
    """A user's posterior, with the dims of its loadings told apart.

    Its methods take a variable's name, a DataArray or a constant, and give arrays with one leading
    axis for all the draws. `names` are the variables, in the order of the data's columns.
    """

    def __init__(self, posterior: xr.Dataset, loadings: Any, columns: Names) -> None:
        variable = _variable(posterior, loadings, "loadings")
        dims = _own_dims(variable)
        if len(dims) != 2:
            raise ValueError(
                f"loadings must have one dim of variables and one of factors; got {dims}. For one "
                "factor, add its dim with expand_dims. For groups, adopt each with its own "
                "observations: tree.sel(group=...)."
            )
        variable_dim = _dim_of_variables(variable, dims, columns)
        [factor_dim] = [dim for dim in dims if dim != variable_dim]
        labels, factors = _labels(variable, variable_dim), _labels(variable, factor_dim)
        has_names = is_named(columns) and set(labels) <= set(columns) and is_named(labels)
        self.posterior, self.variable_dim, self.factor_dim = posterior, variable_dim, factor_dim
        self.names = tuple(name for name in columns if name in labels) if has_names else columns
        self.factors = tuple(map(str, factors) if is_named(factors) else factor_names(len(factors)))

    def loadings(self, given: Any) -> Array:
        """The loadings (s, p, k)."""
        variable = _variable(self.posterior, given, "loadings")
        return self._in_column_order(variable, "loadings", self.variable_dim, self.factor_dim)

    def uniquenesses(self, given: Any) -> Array:
        """The uniquenesses (s, p), also from one value for all the variables."""
        values = self._by_variable(_variable(self.posterior, given, "uniquenesses"), "uniquenesses")
        if (values < 0).any():
            raise ValueError("uniquenesses must be variances, but some draws are negative.")
        return values

    def factor_covariance(self, given: Any) -> Array:
        """The factors' covariance matrices (s, k, k)."""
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
        values = _values(self.posterior, variable, *dims)
        is_symmetric = np.abs(values - values.mT).max() <= SINGLE_PRECISION * np.abs(values).max()
        if not (is_symmetric and np.linalg.eigvalsh(values).min() > 0):
            raise ValueError(
                "factor_correlation must be symmetric and positive definite. For a Cholesky "
                "factor C, record C @ C.T."
            )
        return (values + values.mT) / 2

    def means(self, given: Any, seen: Observations) -> Array:
        """The means (s, p), or (s, n, p) if each observation with values has its own."""
        variable = _variable(self.posterior, given, "mean")
        dims = _own_dims(variable)
        if len(dims) < 2:
            return self._by_variable(variable, "mean")
        if seen.table is None:
            raise ValueError(
                "A mean that differs between observations needs the raw data, not Moments."
            )
        index = seen.table.index
        of_variables = _dim_of_variables(variable, dims[::-1], self.names, self.variable_dim)
        of_rows = [dim for dim in dims if dim != of_variables]
        if len(of_rows) > 1 or variable.sizes[of_rows[0]] != len(index):
            raise ValueError(
                "mean must have a value for each variable, or for each variable in each of the "
                f"{len(index)} observations; got the dims {dict(variable.sizes)}."
            )
        labels = variable.get_index(of_rows[0])
        is_numbered = labels.equals(pd.RangeIndex(len(index)))  # as PyMC does, given no coords
        if not is_numbered and labels.is_unique and set(labels) == set(index):
            variable = variable.sel({of_rows[0]: index.to_numpy()})
        return self._in_column_order(variable, "mean", of_variables, of_rows[0]).mT[
            :, seen.has_values
        ]

    def _by_variable(self, variable: xr.DataArray, what: str) -> Array:
        dims = [dim for dim in _own_dims(variable) if variable.sizes[dim] > 1]
        if len(dims) > 1:
            raise ValueError(f"{what} must have one value for each variable; got the dims {dims}.")
        variable = variable.squeeze([dim for dim in _own_dims(variable) if dim not in dims])
        if not dims:
            return np.repeat(_values(self.posterior, variable)[:, None], len(self.names), axis=1)
        return self._in_column_order(variable, what, dims[0])

    def _in_column_order(self, variable: xr.DataArray, what: str, dim: str, *others: str) -> Array:
        """The draws (s, p, *others), matched to the columns by name or else by position."""
        labels = _labels(variable, dim)
        if set(labels).isdisjoint(self.names):
            labels = tuple(range(len(labels)))
        variable = variable.isel({dim: positions(labels, self.names, what)})
        return _values(self.posterior, variable, dim, *others)


def _nu_draws(posterior: xr.Dataset, nu: Any) -> dict[str, Array]:
    """The draws (s,) of ν under its name; nothing if the data are normal."""
    variable = _variable(posterior, nu, "nu")
    if _own_dims(variable) or not (variable > 0).all():
        raise ValueError("nu must be one positive value in each draw.")
    return {} if np.isinf(variable).all() else {"nu": _values(posterior, variable)}


def _variable(posterior: xr.Dataset, given: Any, what: str) -> xr.DataArray:
    if not isinstance(given, str):
        return xr.DataArray(given, name=what)
    if given not in posterior:
        raise ValueError(
            f"The posterior has no {given!r}; it has {listing(posterior)}. Give {what}= the name "
            "of a variable, or a DataArray computed from them."
        )
    return posterior[given]


def _values(posterior: xr.Dataset, variable: xr.DataArray, *dims: str) -> Array:
    """The values (s, *dims) at the posterior's chains and draws. A constant is repeated."""
    draws = {dim: posterior[dim].to_numpy() for dim in DRAWS}
    variable = variable.expand_dims({d: x for d, x in draws.items() if d not in variable.dims})
    if not all(np.array_equal(variable[dim], labels) for dim, labels in draws.items()):
        variable = variable.sel(draws)
    values = variable.transpose(*DRAWS, *dims).to_numpy().astype(float)
    if not np.isfinite(values).all():
        raise ValueError(f"Some draws of {variable.name} are not finite.")
    return merge_chains(values)


def _own_dims(variable: xr.DataArray) -> list[str]:
    return [str(dim) for dim in variable.dims if dim not in DRAWS]


def _labels(variable: xr.DataArray, dim: str) -> Names:
    return as_names(variable.get_index(dim))


def _dim_of_variables(
    variable: xr.DataArray, dims: list[str], columns: Names, known: str = "indicator"
) -> str:
    """The dim whose labels, or else length, match the columns; of several, `known` or the first."""
    labels = {dim: _labels(variable, dim) for dim in dims}
    fitting = [d for d in dims if is_named(labels[d]) and set(labels[d]) <= set(columns)]
    fitting = fitting or [dim for dim in dims if len(labels[dim]) == len(columns)]
    if not fitting:
        raise ValueError(
            f"No dim of {variable.name} matches the data's {len(columns)} columns, by name or in "
            f"number: it has {dict(variable.sizes)}. Give the columns that the model observed."
        )
    return known if known in fitting else fitting[0]


# Refusing draws that cannot be of the data given.


def _check_rows(tree: xr.DataTree, seen: Observations, draws: Point) -> None:
    """Refuse the draws of a probit model, and rows other than those that the tree has observed."""
    if seen.rows is None:
        return
    shape = np.shape(seen.table)
    observed = tree.observed_data.data_vars.values() if "observed_data" in tree.children else []
    alike = [table for table in observed if table.shape in (shape, shape[::-1])]

    # A probit model is known by its latent responses, whose ψ or variance is 1 in every draw. PyMC
    # records what a continuous distribution observed as floats, which shows that a normal model
    # with such a constraint is no probit model.
    is_categorical = (seen.rows.nunique() <= MAX_CATEGORIES) & ~(seen.rows % 1 > 0).any()
    has_unit_scale = (np.abs(draws.uniquenesses - 1) <= SAME_VALUE).all(axis=0)
    has_unit_scale |= (np.abs(draws.variances() - 1) <= SAME_VALUE).all(axis=0)
    items = seen.rows.columns[is_categorical & has_unit_scale]
    if len(items) and not any(table.dtype.kind == "f" for table in alike):
        raise ValueError(
            f"These look like the draws of a probit model: the data of {listing(items, most=6)} "
            "are categories, and the uniqueness or variance is 1 in every draw. adopt would give "
            "them a normal likelihood. Of ordinal models it takes only those of build_model, with "
            "all their variables; sample fits such a model too."
        )

    # The usual slip is to model standardised columns, and then give the raw ones.
    if alike and not any(_has_same_values(seen.rows, table) for table in alike):
        raise ValueError(
            f"data differ from the observed {alike[0].name} in the tree. Give the data as the "
            "model observed them: standardised, if they were."
        )


def _has_same_values(rows: pd.DataFrame, table: xr.DataArray) -> bool:
    """Whether both hold the same values, in any order and apart from missing values."""
    ours, theirs = (
        np.sort(x[~np.isnan(x)]) for x in (np.array(rows, float), np.array(table, float))
    )
    tolerance = SAME_VALUE * np.abs(ours).max()
    return len(ours) == len(theirs) and np.abs(theirs - ours).max() <= tolerance


def _check_covariance(
    draws: ParameterDraws, distribution: Distribution, data: Standardized, rows: pd.DataFrame | None
) -> None:
    """Raise if the Σ of `draws`, which are in the data's units, is nothing like the data's.

    A model that misfits is no reason to refuse. Its posterior still lies where its own likelihood
    is high, so draws are refused only if a simple change that their model allows fits far better.
    """
    _, p, k = draws.points.loadings.shape
    compared = draws.take(np.unique(np.linspace(0, draws.size - 1, N_COMPARED).astype(int)))
    values = None if rows is None else (rows.to_numpy() - data.center) / data.scale

    def log_likelihood(loadings: Array, uniquenesses: Array) -> float:
        points = Point(loadings, uniquenesses, mean).standardize(data.center, data.scale)
        changed = compared._replace(points=points)
        return float(distribution.log_likelihood(data.stack, values, changed).mean())

    # The log-likelihood under each change, less the number of parameters that it stands for.
    (loadings, psi, mean), is_free = compared.points, _varies(draws.points.uniquenesses)
    penalized = {}
    for power, change in [
        (2, "squared, as if they were standard deviations"),
        (-1, "inverted, as if they were precisions"),
    ]:
        value = log_likelihood(loadings, np.where(is_free, psi**power, psi))
        penalized[f"if the uniquenesses are {change}"] = value - p
    for factor, change in [(WRONG_SCALE, "multiplied"), (1 / WRONG_SCALE, "divided")]:
        value = log_likelihood(np.sqrt(factor) * loadings, factor * psi)
        penalized[f"if Σ is {change} by {WRONG_SCALE}"] = value - 1
    if _allows_independence(draws.points):
        value = log_likelihood(0 * loadings, data.scale**2 + (mean - data.center) ** 2)
        penalized["as uncorrelated variables"] = value - p * (k + 1)

    best = max(penalized, key=penalized.__getitem__)
    if (
        penalized[best]
        > log_likelihood(loadings, psi) + CHANCE_GAIN + p * PRIOR_SLOPE**2 / data.n_obs
    ):
        raise ValueError(
            "The covariance matrix of these draws is unlike the data's: the data are far likelier "
            f"{best}. The uniquenesses must be variances, the data must have the units and the "
            "order of columns that the model observed, and any mean, factor_correlation and nu "
            "must be given. If all that holds, the model is not one of normal or t variables, or "
            "its priors dominate the likelihood."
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
