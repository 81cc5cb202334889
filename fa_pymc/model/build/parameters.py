"""A table's θ as the free variables of a PyMC model, each kind with its prior.

The free variables are the quantities that have the priors: the u of `TablePrior` and, in place of
each covariance, its correlation.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from fa_pymc.data.arrays import Array
from fa_pymc.model.priors import StartedRV, lkj_correlations
from fa_pymc.optimize.boundary import CovarianceBlock
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.optimize.problem import Problem
from fa_pymc.spec.priors import Normal, Priors
from fa_pymc.spec.syntax import COVARIANCE
from fa_pymc.spec.table import ParameterTable

# The parts of `TablePrior` that must not start at zero, and those that are positive.
LOADINGS = ("loadings", "higher_order")
VARIANCES = ("uniquenesses", "factor_variances")


@dataclass(frozen=True, eq=False)
class FreeVariables:
    """θ, its prior, and by name the positions in u of each free variable's entries."""

    theta: Tensor
    prior: TablePrior
    direct: dict[str, Array]
    correlations: dict[str, Array]


def free_variables(problem: Problem, start: Array, as_matrix: bool) -> FreeVariables:
    """Add them to the current model. Without priors they are flat.

    `as_matrix` lays a zero pattern's loadings out as (p, k), with unused entries at its zeros.
    """
    table, u, direct = problem.table, pt.zeros(len(start)), {}
    # Flat priors are flat in θ itself, whichever group comes first.
    joint = problem.prior or TablePrior.of(table, Priors(exchangeable=False))
    start = joint.exchangeable.from_theta(start)
    for kind, (part, positions) in joint.parts.items():
        order = np.argsort(table.first_cells[positions])  # the text's
        name, positions = f"{kind}_std", positions[order]
        prior = None if problem.priors is None else part.take(order)
        if kind == "loadings" and as_matrix:
            values = _loading_matrix(name, prior, table, positions, start)
        else:
            values = _vector(name, kind, prior, _dim(name, table, positions), start[positions])
        u, direct[name] = u[positions].set(values), positions
    theta = joint.exchangeable.to_theta(u, pt)

    eta = 1.0 if problem.priors is None else problem.priors.of_correlations.eta
    correlations = _correlations(table, problem.boundary.blocks, eta)
    # Variances are never covariances' parameters, so they are final by now.
    cell_values = table.values(theta)
    for variable, positions in correlations:
        theta = theta[positions].set(variable * joint.correlation_units(cell_values, positions, pt))
    _condition_on_constraints(table, problem.boundary.blocks, table.values(theta), eta)
    return FreeVariables(theta, joint, direct, {variable.name: at for variable, at in correlations})


def block_matrix(block: CovarianceBlock, values: Tensor) -> Tensor:
    """`CovarianceBlock.matrix` for a tensor of cell values."""
    matrix = pt.zeros((len(block.variables), len(block.variables)))
    matrix = matrix[block.rows, block.columns].set(values[block.cells])
    return matrix[block.columns, block.rows].set(values[block.cells])


def _vector(name: str, kind: str, prior: Any, dim: str, start: Array) -> Tensor:
    if kind in LOADINGS:
        return _started(name, prior, start, (dim,))
    if prior is not None:
        return prior.to_pymc(name, dims=dim)
    return pm.HalfFlat(name, dims=dim) if kind in VARIANCES else pm.Flat(name, dims=dim)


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
    """`indicator` for one parameter to each variable; else a new dim, labelled as a text is."""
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
    first = table.cells.take(table.first_cells)
    is_left = (first.op == COVARIANCE) & ~first.is_variance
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
    """Whether it is of factors, and each of their covariances has a parameter to itself."""
    size, cells = len(block.variables), block.cells[block.rows != block.columns]
    if block.variables[0] < table.n_variables or len(cells) < size * (size - 1) // 2:
        return False
    n_uses = np.bincount(table.index[table.is_free])
    return bool(table.is_free[cells].all() and (n_uses[table.index[cells]] == 1).all())


def _condition_on_constraints(
    table: ParameterTable, blocks: list[CovarianceBlock], values: Tensor, eta: float
) -> None:
    """The LKJ density |R|^(η − 1) of the blocks with uniform correlations, as a Potential."""
    terms = []
    for block in blocks:
        if not _is_unconstrained(table, block):
            matrix = block_matrix(block, values)
            pivots = pt.diagonal(pt.linalg.cholesky(matrix)) ** 2
            terms.append(pt.log(pivots / pt.diagonal(matrix)).sum())
    if terms:
        log_det = pt.add(*terms)  # NaN unless every block is positive definite
        pm.Potential("lkj", pt.switch(pt.isnan(log_det), -np.inf, (eta - 1) * log_det))
