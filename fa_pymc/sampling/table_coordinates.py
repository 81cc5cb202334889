"""Coordinates z for a constrained model's θ: unbounded, and close to N(0, I).

There are two steps, and each is an exact change of variables.

1. **θ becomes an unbounded y.** Most loadings, and intercepts, stay as they are. Variances go
   through softplus (`transforms.py`). Covariances become the inverse tanh of partial correlations,
   which keeps each block positive definite (`kernels/constrained.py`). A factor that loads on
   others has the variance 1 + Σγ², so the loadings on it are multiplied by its standard
   deviation: the data determine that product, and would leave λ and γ on a hyperbola.
   Whatever a term's own prior bounds goes through softplus instead, as a variance does.
   Two ridges are known from the table alone. If nothing sets a factor's scale, its loadings and
   paths are taken for a variance of 1. And an intercept is taken together with what free factor
   means add to it, since the data determine that sum.
2. **y is centred and whitened** by the peak of the posterior in y, and the curvature there.
   `density.py` finds that peak, starting from `rough_coordinates`. If chains have trouble there,
   `ridges.py` also straightens any other ridge.

No sign is restricted. The prior is a density of u (`optimize/exchangeable.py`) and of
*correlations*, so the Jacobian runs from z to those.
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.optimize import exchangeable
from fa_pymc.optimize.boundary import BOUND_MARGIN, CovarianceBlock
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.optimize.problem import Problem
from fa_pymc.sampling.kernels.constrained import (
    Block,
    Coordinates,
    Dependent,
    Entries,
    FreeScale,
    Polynomial,
    Whitened,
)
from fa_pymc.sampling.ridges import no_bends, straighten
from fa_pymc.sampling.transforms import (
    cap_for,
    from_variance,
    log_det,
    no_whitening,
    unwhiten,
    variance_slope,
)
from fa_pymc.spec.scales import bottom_up, linked_factors
from fa_pymc.spec.syntax import INTERCEPT, LOADING
from fa_pymc.spec.table import ParameterTable

ABSENT = -1  # in place of a cell's number, for an entry that the table does not list
# The likelihood divides by a variance, so one that is fixed at 0 is computed as this. On the
# standardised scale that moves ℓ by about as much per row, as rounding would at a smaller value.
VARIANCE_FOR_ZERO = 1e-8


def rough_coordinates(
    prior: TablePrior, theta: Array, errors: Array, transition: float, has_ridges: bool = False
) -> Coordinates:
    """Coordinates that are centred on θ and not whitened, from rough standard `errors`.

    `has_ridges` allows for the scales and origins that the likelihood does not identify. A prior
    alone has no such ridges.
    """
    table, (lower, upper) = prior.table, _bounds(prior)
    is_bounded, is_reversed = np.isfinite([lower, upper]).any(axis=0), np.isinf(lower)
    blocks, transitions = filling_order(prior, is_bounded), transition * errors
    free_scales = _free_scales(table, lower, upper) if has_ridges else []
    for variance, _, _ in free_scales:  # only the prior holds it, so its error is far larger
        transitions[variance] = max(transitions[variance], transition * theta[variance])
    origin = _origin(table, is_bounded) if has_ridges else []
    has_term_prior = table.has_term_prior[table.first_cells]
    transitions = np.where(has_term_prior, np.minimum(transitions, upper - lower), transitions)
    coordinates = Coordinates(
        center=np.zeros(len(theta)),
        scale=np.ones(len(theta)),
        whitening=[Whitened(np.arange(1), no_whitening(1))],
        bends=no_bends(len(theta)),
        transition=is_bounded * np.where(is_reversed, -transitions, transitions),
        lower=np.where(is_bounded, np.where(is_reversed, upper, lower), 0),
        cap=cap_for(transitions, lower, upper),
        blocks=blocks,
        largest_block=max(len(block.variance_powers) for block in blocks),
        dependents=_dependents(table, is_bounded),
        free_scales=[FreeScale(0, np.arange(0), np.zeros(0)), *free_scales],  # no list may be empty
        origin=Polynomial(*exchangeable.Polynomial.of(origin)),
        jacobian_powers=prior.exchangeable.jacobian_powers,
        log_jacobian_constant=0.0,
    )
    center = _unbounded(coordinates, theta)
    # dy/dθ is 1/(transition × softplus′) for a variance. A y that is so near a boundary that its
    # error comes out above 1 is held in by the Jacobian, at a scale of about 1.
    scale = errors.copy()
    scale[is_bounded] /= variance_slope(
        center[is_bounded], transitions[is_bounded], coordinates.cap[is_bounded]
    )
    return recentred(prior, coordinates, center, np.minimum(scale, 1), coordinates.whitening)


def _bounds(prior: TablePrior) -> tuple[Array, Array]:
    """The priors' `support`, as far as fixed variances leave it to the covariances.

    A prior that allows all that they leave bounds nothing.
    """
    table, (lower, upper) = prior.table, prior.support
    first = table.first_cells
    largest = table.largest_covariances[first] / np.abs(table.coefficient[first])
    binds = np.minimum(-lower, upper) < largest * (1 - BOUND_MARGIN)
    ends = np.where(binds, np.clip([lower, upper], -largest, largest), [[-np.inf], [np.inf]])
    return ends[0], ends[1]


def rough_errors(problem: Problem, theta: Array) -> Array:
    """Each parameter's standard error, roughly, if all the others were known."""
    return problem.natural_units(theta) * np.sqrt(len(problem.stacks) / problem.data.n_obs)


def recentred(
    prior: TablePrior,
    coordinates: Coordinates,
    center: Array,
    scale: Array,
    decorrelation: list[Whitened],
) -> Coordinates:
    """The same y, as another linear function of z."""
    constant = np.log(scale).sum() + sum(log_det(part.matrix) for part in decorrelation)
    constant += np.log(np.abs(coordinates.transition[coordinates.transition != 0])).sum()
    constant += (
        log_correlation_units(prior, coordinates.blocks) + prior.exchangeable.log_determinant
    )
    return coordinates._replace(
        center=center, scale=scale, whitening=decorrelation, log_jacobian_constant=float(constant)
    )


def log_correlation_units(prior: TablePrior, blocks: list[Block]) -> float:
    """The Jacobian from the cells that bring in the covariances to those that have their prior."""
    cells = np.flatnonzero(prior.correlation_shares)
    total = prior.correlation_shares[cells] @ np.log(np.abs(prior.table.coefficient[cells]))
    for block in blocks:
        total -= np.log(np.abs(block.entries.coefficient[block.is_new])).sum()
    return float(total)


def locate(coordinates: Coordinates, theta: Array) -> Array:
    """The z of each θ (..., q): the map's inverse."""
    scaled = (_unbounded(coordinates, theta) - coordinates.center) / coordinates.scale
    z = straighten(coordinates.bends, scaled)
    for positions, matrix in coordinates.whitening:
        z[..., positions] = unwhiten(matrix, z[..., positions])
    return z


def entries_of(table: ParameterTable, cells: Array) -> Entries:
    """A matrix of cells' numbers, as the compiled code's functions of θ."""
    offset = np.where(
        table.cells.is_variance & ~table.is_free, table.offset.clip(VARIANCE_FOR_ZERO), table.offset
    )
    listed = cells != ABSENT
    return Entries(
        offset=np.where(listed, offset[cells], 0.0),
        coefficient=np.where(listed, table.coefficient[cells], 0.0),
        position=np.where(listed & table.is_free[cells], table.index[cells], 0),
    )


def _unbounded(coordinates: Coordinates, theta: Array) -> Array:
    """The unbounded y (..., q) of each θ."""
    targets, coefficients, positions = coordinates.origin
    y = exchangeable.Polynomial(targets, -coefficients, positions).apply(theta).copy()
    for variance, moved, powers in coordinates.free_scales:
        y[..., moved] /= theta[..., [variance]] ** powers
    unscaled, is_bounded = y.copy(), coordinates.transition != 0
    y[..., is_bounded] = from_variance(
        y[..., is_bounded],
        transition=coordinates.transition[is_bounded],
        lower=coordinates.lower[is_bounded],
        cap=coordinates.cap[is_bounded],
    )
    for on_others, on_it in coordinates.dependents:
        y[..., on_it] *= np.sqrt(1 + np.sum(unscaled[..., on_others] ** 2, axis=-1, keepdims=True))
    for entries, is_new, _ in coordinates.blocks:
        root = np.linalg.cholesky(
            entries.offset + entries.coefficient * theta[..., entries.position]
        )
        # Of variable i's variance, what the variables before j leave unexplained. The partial
        # correlation of i and j, given those, is root[i, j] over its square root.
        unexplained = np.cumsum(root[..., ::-1] ** 2, axis=-1)[..., ::-1]
        y[..., entries.position[is_new]] = np.arctanh(
            root[..., is_new] / np.sqrt(unexplained[..., is_new])
        )
    return y


def filling_order(prior: TablePrior, is_bounded: Array | bool = False) -> list[Block]:
    """The covariance blocks in the order in which they are filled; one of size 0 if none."""
    table = prior.table
    # A parameter that is also something other than a covariance is known before any block,
    # and so is one that has coordinates for its bounds.
    is_known = np.zeros(table.n_parameters, dtype=bool) | is_bounded
    is_known[table.index[table.is_free & ~table.cells.is_covariance]] = True
    blocks, matrices = [], [_ordered_cells(block) for block in prior.blocks]
    for cells in matrices or [np.zeros((0, 0), dtype=int)]:
        is_new = np.zeros(cells.shape, dtype=bool)
        for i, j in zip(*np.tril_indices(len(cells), -1)):
            cell = cells[i, j]
            if cell != ABSENT and table.is_free[cell] and not is_known[table.index[cell]]:
                is_new[i, j] = is_known[table.index[cell]] = True
        variance_powers = np.sum((cells != ABSENT) * prior.correlation_shares[cells], axis=1) / 2
        blocks.append(Block(entries_of(table, cells), is_new, variance_powers))
    return blocks


def _dependents(table: ParameterTable, is_bounded: Array) -> list[Dependent]:
    """The factors that load on others, with the higher orders first.

    The list begins with one that has no loadings, since compiled code takes no empty list. A
    parameter is rescaled at most once, and before anything is rescaled by it.
    """
    op, group, row, column = table.cells
    is_loading = (op == LOADING) & table.is_free
    is_taken = np.isin(np.arange(table.n_parameters), table.index[op != LOADING]) | is_bounded
    dependents = [Dependent(np.arange(0), np.arange(0))]
    for factor in reversed(bottom_up(table)):
        if factor >= table.n_variables + table.n_latent:
            continue  # a structural column has its own scale
        for g in range(len(table.groups)):
            on_others = np.unique(table.index[is_loading & (group == g) & (row == factor)])
            is_plain = ~np.isin(on_others, table.index[op != LOADING])
            if len(on_others) and is_plain.all():
                is_taken[on_others] = True
                on_it = np.unique(table.index[is_loading & (group == g) & (column == factor)])
                dependents.append(Dependent(on_others, on_it[~is_taken[on_it]]))
                is_taken[on_it] = True
    return dependents


def _free_scales(table: ParameterTable, lower: Array, upper: Array) -> list[FreeScale]:
    """The sets of linked factors that no fixed cell scales."""
    first, found = table.first_cells, []
    is_variance, is_covariance = table.cells.is_variance[first], table.cells.is_covariance[first]
    has_own_bounds = np.isfinite(upper) | (lower != np.where(is_variance, 0, -np.inf))
    for linked in linked_factors(table):
        powers = linked.powers[first] * ~is_covariance  # correlations have no scale
        variances = np.flatnonzero(is_variance & (powers == 2))
        if len(variances) and not len(linked.anchors(table)) and linked.keeps_equalities(table):
            powers[variances[0]] = 0
            if not has_own_bounds[moved := np.flatnonzero(powers)].any():
                found.append(FreeScale(int(variances[0]), moved, powers[moved] / 2))
    return found


def _origin(table: ParameterTable, is_bounded: Array) -> list[exchangeable.Monomial]:
    """What the latent factors' free means add to each column's mean, with the sign reversed."""
    op, group, row, _ = table.cells
    is_latent = (row >= table.n_variables) & (row < table.n_variables + table.n_latent)
    is_free_intercept = (op == INTERCEPT) & table.is_free
    means = {
        (group[cell], row[cell]): cell for cell in np.flatnonzero(is_free_intercept & is_latent)
    }
    can_move = exchangeable.fills_only(table, (op == INTERCEPT) & ~is_latent) & ~is_bounded
    monomials: list[exchangeable.Monomial] = []
    for target in np.flatnonzero(can_move) if means else ():
        cell = table.first_cells[target]
        # A structural column whose own intercept moves passes nothing on.
        ends = row[is_free_intercept & (group == group[cell]) & ~is_latent]
        for factor, product, loadings in exchangeable.paths(table, group[cell], row[cell], *ends):
            if (mean := means.get((group[cell], factor))) is not None:
                share = product * table.coefficient[mean] / table.coefficient[cell]
                monomials.append((int(target), -share, (*loadings, table.index[mean])))
    return monomials


def _ordered_cells(block: CovarianceBlock) -> Array:
    """The block's cells (b, b), with the variables that have the fewest covariances first.

    For chains and stars of covariances the Cholesky factor is then zero wherever the block is,
    and every y gives a valid matrix.
    """
    size = len(block.variables)
    cells = np.full((size, size), ABSENT)
    cells[block.rows, block.columns] = cells[block.columns, block.rows] = block.cells
    order, waiting = [], list(range(size))
    while waiting:
        n_covariances = (cells[np.ix_(waiting, waiting)] != ABSENT).sum(axis=1)
        order.append(waiting.pop(int(n_covariances.argmin())))
    return cells[np.ix_(order, order)]
