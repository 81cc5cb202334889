"""Factor models as plain PyMC: what `build_model` returns, and what the PyMC engine maximises.

The models here have the priors, and the parameters in the data's units. A family adds the
observations. A table's free variables are the quantities that have the priors: the u of
`TablePrior` and, in place of each covariance, its correlation. A term with a prior of its own is a
variable by itself, under its name and in its own units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Standardized
from fa_pymc.graph.likelihood import Structure, cholesky, structure_of, with_uncorrelated_factors
from fa_pymc.model.priors import StartedRV, lkj_correlations, rotation_free_loadings
from fa_pymc.optimize.boundary import CovarianceBlock
from fa_pymc.optimize.prior import TablePrior, as_stated, as_variable_name
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import starts
from fa_pymc.spec.matrices import Matrices
from fa_pymc.spec.priors import Normal, Priors
from fa_pymc.spec.table import ParameterTable
from fa_pymc.spec.tabulated import Rescaled

THETA = "parameters_std"  # a constrained model's free parameters as one vector, for `adopt`
CELLS = "cells_std"  # an ordinal model's cells, with the latent responses on the model's own scale
DIMS = {
    "mean": ("indicator",),
    "loadings": ("indicator", "factor"),
    "factor_correlation": ("factor", "factor_bis"),
    "uniquenesses": ("indicator",),
    "residual_correlation": ("correlated", "correlated_bis"),
}
# The parts of `TablePrior` that must not start at zero, and those that are positive.
LOADINGS = ("loadings", "higher_order", "regressions")
VARIANCES = ("uniquenesses", "factor_variances")


class GroupParameters(NamedTuple):
    """A group's μ, Λ and ψ for uncorrelated factors. `suffix` ends the names of its variables."""

    mean: Tensor
    loadings: Tensor
    uniquenesses: Tensor
    suffix: str = ""


type Observe = Callable[[list[GroupParameters]], None]


def exploratory_model(problem: Problem, observe: Observe, rotation_free: bool = False) -> Any:
    """A `pm.Model` with free loadings, to which `observe` adds the observations.

    The free variables are standardised; `loadings`, `uniquenesses` and `mean` are in the data's
    units. With no priors they are flat, so that the mode is the maximum-likelihood point.
    `rotation_free` gives the loadings the sampler's coordinates and a start off the saddle.
    """
    priors = problem.priors
    coords = {"indicator": list(problem.table.names), "factor": list(problem.table.factors)}
    with pm.Model(coords=coords, model=None) as model:
        loadings = _loadings(problem, rotation_free)
        uniquenesses = _vector("uniquenesses", priors and priors.of_uniquenesses, "indicator")
        mean = _vector("mean", priors and priors.of_means, "indicator")
        center, scale = _units(problem.data)
        mean = pm.Deterministic("mean", center + scale * mean, dims="indicator")
        loadings = pm.Deterministic("loadings", scale[:, None] * loadings, dims=DIMS["loadings"])
        uniquenesses = pm.Deterministic("uniquenesses", scale**2 * uniquenesses, dims="indicator")
        observe([GroupParameters(mean, loadings, uniquenesses)])
    return model


def _units(data: Standardized) -> tuple[Tensor, Tensor]:
    """The columns' centres and scales, as data of the current model."""
    options = {"dims": "indicator", "shape": data.scale.shape}
    return pm.Data("center", data.center, **options), pm.Data("scale", data.scale, **options)


def _loadings(problem: Problem, rotation_free: bool) -> Any:
    prior = None if problem.priors is None else problem.priors.of_loadings
    if rotation_free:
        return rotation_free_loadings(
            "loadings_std",
            problem,
            units=np.ones(problem.data.n_variables),
            scale=None if prior is None else prior.scale_to_pymc(),
            dims=DIMS["loadings"],
        )
    if prior is None:
        return pm.Flat("loadings_std", dims=DIMS["loadings"])
    return prior.to_pymc("loadings_std", dims=DIMS["loadings"])


def constrained_model(
    problem: Problem,
    observe: Observe,
    as_matrix: bool = False,
    covariate_share: Callable[[], Tensor | None] = lambda: None,
) -> tuple[Any, "FreeVariables"]:
    """A `pm.Model` of the working table's θ, to which `observe` adds the observations.

    The fields of `Structure` are Deterministics, in the data's units and for factors of variance
    1, with a leading dim if there are groups. `covariate_share` is called within the model, for the
    `share` of `structures_of`.
    """
    table = problem.table
    with pm.Model(coords=coords_of(table), model=None) as model:
        usual_start = next(starts(problem, np.random.default_rng(0)))
        free = free_variables(problem, usual_start, as_matrix)
        structures = structures_of(table, free.theta, covariate_share())
        structures = _in_units(structures, *_units(problem.data))
        groups = []
        for number, structure in enumerate(_recorded(structures), start=1):
            loadings, uniquenesses = with_uncorrelated_factors(structure, table.correlated)
            # Groups are numbered, since a label may not be fit for a variable's name.
            suffix = f"_{number}" if len(structures) > 1 else ""
            groups.append(GroupParameters(structure.mean, loadings, uniquenesses, suffix))
        observe(groups)
    return model, free


def observed_as(rows: Array, suffix: str, columns: str = "indicator") -> dict[str, Any]:
    """The `name`, `observed` and `dims` of the variable for a group's rows."""
    pm.modelcontext(None).add_coord(f"row{suffix}", range(len(rows)))
    return {"name": f"y{suffix}", "observed": rows, "dims": (f"row{suffix}", columns)}


def coords_of(table: ParameterTable) -> dict[str, list[Any]]:
    factors = list(table.factors)
    coords = {"indicator": list(table.names), "factor": factors, "factor_bis": factors}
    if len(table.correlated):
        coords["correlated"] = coords["correlated_bis"] = [table.names[j] for j in table.correlated]
    if len(table.groups) > 1:
        coords["group"] = list(table.groups)
    return coords


def structures_of(
    table: ParameterTable, theta: Tensor, share: Tensor | None = None
) -> list[Structure]:
    """Each group's. Any `share` multiplies the covariates' variances, as in `with_scales`."""
    has_paths = bool(table.arrange(table.is_nonzero).higher_order.any())
    structures = []
    for group in range(len(table.groups)):
        cells = table.cell_numbers.take(group)
        matrices = Matrices(*(_entries(table, theta, own) for own in cells))
        of_variances = cells.disturbance_covariance.diagonal()
        is_fixed = (of_variances >= 0).all() and not table.is_free[of_variances].any()
        variances = table.offset[of_variances] if is_fixed else None
        if share is not None:
            shares = pt.where(table.is_given[cells.disturbance_covariance], share, 1.0)
            scales, variances = shares * matrices.disturbance_covariance, None
            matrices = matrices._replace(disturbance_covariance=scales)
        structures.append(structure_of(matrices, table.correlated, has_paths, variances))
    return structures


def _entries(table: ParameterTable, theta: Tensor, cells: Array) -> Tensor:
    """An array with the values of these cells, and 0 for each −1.

    Only its free entries are read from θ. PyTensor can then trace them to their own variables, and
    drop all that is constant, which it cannot do for `table.matrices`.
    """
    fixed = np.where(cells >= 0, table.offset[cells], 0.0)
    is_free = (cells >= 0) & table.is_free[cells]
    if not is_free.any():
        return pt.constant(fixed)
    free = cells[is_free]
    if table.is_dependent[free].any() or np.isin(free, table.summands.cell).any():
        values = table.values(theta)[free]
    else:
        values = table.offset[free] + table.coefficient[free] * theta[table.index[free]]
    if is_free.all():
        return values.reshape(cells.shape)
    return pt.constant(fixed)[np.nonzero(is_free)].set(values)


def _in_units(structures: list[Structure], center: Tensor, scale: Tensor) -> list[Structure]:
    return [
        structure._replace(
            mean=center + scale * structure.mean,
            loadings=scale[:, None] * structure.loadings,
            uniquenesses=scale**2 * structure.uniquenesses,
        )
        for structure in structures
    ]


def _recorded(structures: list[Structure]) -> list[Structure]:
    """The structures as Deterministics, so that `pm.do` on one reaches the likelihood."""
    by_field: list[list[Tensor | None]] = []
    for name, by_group in zip(Structure._fields, zip(*structures)):
        if by_group[0] is None:
            by_field.append(list(by_group))
        elif len(by_group) == 1:
            by_field.append([pm.Deterministic(name, by_group[0], dims=DIMS[name])])
        else:
            stacked = pm.Deterministic(name, pt.stack(by_group), dims=("group", *DIMS[name]))
            by_field.append([stacked[group] for group in range(len(by_group))])
    return [Structure(*fields) for fields in zip(*by_field)]


@dataclass(frozen=True, eq=False)
class FreeVariables:
    """θ, its prior, and by name the positions in u of each free variable's entries."""

    theta: Tensor
    prior: TablePrior
    direct: dict[str, Array]
    correlations: dict[str, Array]
    terms: dict[str, int]  # the cell of each term that has its own prior


def free_variables(
    problem: Problem,
    start: Array,
    as_matrix: bool,
    derived: tuple[Array, Callable[[Tensor], Tensor]] | None = None,
) -> FreeVariables:
    """Add the free variables to the current model. Without priors they are flat.

    `as_matrix` lays a zero pattern's loadings out as (p, k), with unused entries at its zeros.
    `derived` has the positions in θ of any uniquenesses that the other parameters give, and the
    function that gives them. Their prior is a Potential.
    """
    table, u, direct = problem.table, pt.constant(np.ones(len(start))), {}
    not_free = np.arange(0) if derived is None else derived[0]
    # Flat priors are flat in θ itself, whichever group comes first.
    joint = problem.prior or TablePrior.of(table, Priors(exchangeable=False))
    start = joint.exchangeable.from_theta(start)
    terms = {}
    for cell, term in table.term_priors_by_cell.items():
        if problem.priors is not None and term.key is not None:
            name, position = as_variable_name(table.describe(cell)), table.index[cell]
            shift, multiplier = as_stated(table, cell)
            value = _term(
                name, problem.priors.terms[term.key], shift + multiplier * start[position]
            )
            u, terms[name] = u[position].set((value - shift) / multiplier), cell
    for kind, (part, positions) in joint.parts.items():
        if isinstance(part, Rescaled):
            continue
        order = np.argsort(table.first_cells[positions])  # as in the model syntax
        if not len(order := order[~np.isin(positions[order], not_free)]):
            continue
        name, positions = f"{kind}_std", positions[order]
        prior = None if problem.priors is None else part.take(order)
        if kind == "loadings" and as_matrix:
            values = _loading_matrix(name, prior, table, positions, start)
        elif kind in LOADINGS:
            values = _started(name, prior, start[positions], (_dim(name, table, positions),))
        else:
            values = _vector(kind, prior, _dim(name, table, positions))
        u, direct[name] = u[positions].set(values), positions
    theta = joint.exchangeable.to_theta(u, pt)

    eta = 1.0 if problem.priors is None else problem.priors.lkj_eta
    correlations = _correlations(table, problem.boundary.blocks, eta)

    def with_covariances(theta: Tensor) -> Tensor:
        """θ with each covariance set from its correlation. The variances stay as they are."""
        cell_values = table.values(theta)
        for variable, at in correlations:
            units = joint.correlation_units(np.where(table.is_free, np.nan, table.offset), at)
            if np.isnan(units).any():  # some of the variances are free
                units = joint.correlation_units(cell_values, at, pt)
            theta = theta[at].set(variable * units)
        return theta

    if derived is not None and len(not_free):
        theta = theta[not_free].set(derived[1](with_covariances(theta)))
    if len(not_free) and table.term_priors:  # they then have no prior, but must be positive
        pm.Potential("prior_of_derived", pt.switch(pt.all(theta[not_free] > 0), 0.0, -np.inf))
    elif len(not_free):
        part, positions = joint.parts["uniquenesses"]
        places = np.flatnonzero(np.isin(positions, not_free))
        with pm.Model(coords={"derived": places}, model=None):
            unregistered = part.take(places).to_pymc("uniquenesses", dims="derived")
        pm.Potential("derived_uniquenesses", pm.logp(unregistered, theta[positions[places]]))
    theta = with_covariances(theta)
    _condition_on_constraints(table, problem.boundary.blocks, table.values(theta), eta)
    by_name = {variable.name: at for variable, at in correlations}
    return FreeVariables(theta, joint, direct, by_name, terms)


def _term(name: str, prior: Rescaled, start: float) -> Tensor:
    """The variable of a term with its own prior. If that has no bound, it starts at `start`."""
    if np.isfinite(prior.support).any():
        return prior.to_pymc(name)
    started = StartedRV.rv_op(prior.distribution(), np.array(start))
    return pm.modelcontext(None).register_rv(started, name)


def block_matrix(block: CovarianceBlock, values: Tensor) -> Tensor:
    """`CovarianceBlock.matrix` for a tensor of cell values."""
    matrix = pt.zeros((len(block.variables), len(block.variables)))
    matrix = matrix[block.rows, block.columns].set(values[block.cells])
    return matrix[block.columns, block.rows].set(values[block.cells])


def _vector(kind: str, prior: Any, dim: str) -> Tensor:
    """The standardised variable for one kind of parameter, which is flat if it has no prior."""
    flat = pm.HalfFlat if kind in VARIANCES else pm.Flat
    return (flat if prior is None else prior.to_pymc)(f"{kind}_std", dims=dim)


def _loading_matrix(
    name: str, prior: Any, table: ParameterTable, positions: Array, start: Array
) -> Tensor:
    _, _, row, column = table.cells.take(table.first_cells[positions])
    matrix = np.zeros((table.n_variables, table.n_factors))
    matrix[row, column - table.n_variables] = start[positions]
    if prior is not None and np.ndim(prior.scale):
        scales = np.ones_like(matrix)
        scales[row, column - table.n_variables] = prior.scale
        prior = Normal(scales)
    return _started(name, prior, matrix, ("indicator", "factor"))[row, column - table.n_variables]


def _started(name: str, prior: Any, start: Array, dims: Any) -> Tensor:
    if prior is None:
        distribution = pm.Flat.dist(shape=start.shape)
    else:
        distribution = pm.Normal.dist(0, prior.scale_to_pymc(), shape=start.shape)
    return pm.modelcontext(None).register_rv(StartedRV.rv_op(distribution, start), name, dims=dims)


def _dim(name: str, table: ParameterTable, positions: Array) -> str:
    """`indicator` for one parameter to each variable; else a new dim, labelled by the terms."""
    cells = table.first_cells[positions]
    first = table.cells.take(cells)
    if (
        np.array_equal(first.row, np.arange(table.n_variables))
        and (first.row == first.column).all()
    ):
        return "indicator"
    dim = f"{name.removesuffix('_std')}_term"
    pm.modelcontext(None).add_coord(dim, [table.describe(cell) for cell in cells])
    return dim


def _correlations(
    table: ParameterTable, blocks: list[CovarianceBlock], eta: float
) -> list[tuple[Tensor, Array]]:
    """An LKJ variable for each unconstrained block of factors, and uniform ones for the rest."""
    is_left = (table.cells.is_covariance & ~table.has_term_prior)[table.first_cells]
    found: list[tuple[Tensor, Array]] = []
    for block in blocks:
        if not _is_unconstrained(table, block):
            continue
        size = len(block.variables)
        positions = block.matrix(table.index).astype(int)[np.tril_indices(size, -1)]
        name = f"factor_correlations_{len(found) + 1}" if found else "factor_correlations"
        found.append((lkj_correlations(name, size, eta, _dim(name, table, positions)), positions))
        is_left[positions] = False
    if is_left.any():
        positions = np.flatnonzero(is_left)
        uniform = pm.Uniform("correlations", -1, 1, dims=_dim("correlations", table, positions))
        found.append((uniform, positions))
    return found


def _is_unconstrained(table: ParameterTable, block: CovarianceBlock) -> bool:
    """Whether a block is of factors, and each of their covariances has a parameter to itself."""
    size, cells = len(block.variables), block.cells[block.rows != block.columns]
    if block.variables[0] < table.n_variables or len(cells) < size * (size - 1) // 2:
        return False
    is_own = table.is_free & ~table.is_tied & ~table.has_term_prior
    return bool(is_own[cells].all() and not table.is_dependent[block.cells].any())


def _condition_on_constraints(
    table: ParameterTable, blocks: list[CovarianceBlock], values: Tensor, eta: float
) -> None:
    """The LKJ density |R|^(η − 1) of the blocks with uniform correlations, as a Potential."""
    terms = []
    for block in blocks:
        if not _is_unconstrained(table, block):
            matrix = block_matrix(block, values)
            pivots = pt.diagonal(cholesky(matrix)) ** 2
            terms.append(pt.log(pivots / pt.diagonal(matrix)).sum())
    if terms:
        log_det = pt.add(*terms)  # NaN unless every block is positive definite
        pm.Potential("lkj", pt.switch(pt.isnan(log_det), -np.inf, (eta - 1) * log_det))
