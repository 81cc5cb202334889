"""The sampling distributions of least squares: of its score, its test of fit and its score tests.

The weights W are only the diagonal of the right ones. With Γ the statistics' covariance, the score
has the covariance n²ΔᵀWΓWΔ. Under the model, nF is a weighted sum of χ²₁ variables, whose weights
are the eigenvalues of nUΓ, where U = W − WΔ(ΔᵀWΔ)⁻¹ΔᵀW. Each group has its own block of W and Γ,
and its own rows of Δ. Statistics are *whitened* when they are multiplied by √(nW).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import nan, sqrt
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from fa_pymc import progress
from fa_pymc.data.arrays import Array, batches
from fa_pymc.families.ordinal.implied import Implied
from fa_pymc.families.ordinal.least_squares import LeastSquares, held_normals, is_held
from fa_pymc.families.ordinal.statistics import covariance_places
from fa_pymc.inference.indices import Correction, normal_discrepancy
from fa_pymc.inference.modification import REDUNDANT
from fa_pymc.inference.sampling_error import FLAT_EXPECTED
from fa_pymc.optimize.blocks import (
    CANCELLED,
    SHARED,
    Axes,
    Matrix,
    as_dense,
    assembled,
    diagonalize,
    owners_of,
    rescaled,
    stacked,
    sum_of_blocks,
    used_columns,
)
from fa_pymc.spec.table import Cells, ParameterTable


class Mixture(NamedTuple):
    """A weighted sum of χ²₁ variables, by the sums of its weights and of their squares."""

    total: float
    squares: float

    @classmethod
    def of(cls, covariance: Matrix) -> "Mixture":
        """The weights are the eigenvalues of this matrix."""
        return cls(float(covariance.trace()), float((covariance**2).sum()))

    def scaling_factor(self, df: int) -> float:
        return sqrt(self.squares / df) if df > 0 and self.squares > 0 else nan

    def correction(self, df: int) -> Correction:
        """The scale and shift to the mean and variance of χ² (Asparouhov and Muthén, 2010)."""
        factor = self.scaling_factor(df)
        return Correction(factor, shift=df - self.total / factor)


LEAST_EIGENVALUE = 1e-8  # a correlation matrix with a smaller one has no usable log determinant
BATCH_VALUES = 2**18  # of p × p matrices at a time, which then stay in the processor's cache
CLEARLY_OWN = 0.01  # of a narrow model's squared move, the least that counts as one group's own


@dataclass(frozen=True, eq=False)
class Linearized:
    """A model about its estimate θ. Each list has an entry for each group."""

    objective: LeastSquares
    table: ParameterTable
    theta: Array

    def row_sums(self) -> tuple[Matrix, list[Mixture]]:
        """The score's covariance, and the mixtures of the model's test and the baseline's."""
        sizes = self.objective.sizes / [one.statistics.n_obs for one in self.objective.samples]
        # For a root R, the weights are also the eigenvalues of RRᵀ, which is the smaller matrix.
        whole, baseline, crossed = np.zeros(2), np.zeros(2), 0.0
        blocks = self._with_roots([sample.is_pair for sample in self.objective.samples])
        for (root, is_pair), scores, moves in zip(
            blocks, self._scores, self._by_block(self._of_basis)
        ):
            products, along = root @ root.T, scores @ used_columns(moves)[1]
            of_others = root[:, ~is_pair]
            whole += Mixture.of(products)
            baseline += Mixture.of(products - of_others @ of_others.T)
            crossed += np.vdot(along, products @ along)
        explained = Mixture.of(self._in_basis)
        model = whole + np.array([-explained.total, explained.squares - 2 * crossed])
        in_theta = [size * one.in_theta for size, one in zip(sizes, self._implied)]
        return self._score_covariance(in_theta), [
            Mixture(*one.tolist()) for one in (model, baseline)
        ]

    def normal_misfit(self) -> Array:
        """The normal-theory statistic at these estimates, and its mean under a true model.

        The second row has the baseline's (Savalei, 2021). The mean is tr(VΩ), for the normal-theory
        weights V and the residuals' covariance Ω. As in lavaan, Ω leaves out what the thresholds'
        errors do to the estimates. All are NaN unless every matrix is positive definite.
        """
        found, scores, weighted, bendings = np.zeros((2, 2)), [], [], []
        for one, weights, whitened, root in zip(
            self._implied, self._weights, self._whitened, self._roots_by_group
        ):
            n, observed = one.sample.statistics.n_obs, one.sample.statistics.correlations
            fitted = observed - one.residuals[covariance_places(len(observed))]
            if (
                not min(np.linalg.eigvalsh(each)[0] for each in (observed, fitted))
                > LEAST_EIGENVALUE
            ):
                return np.full((2, 2), nan)
            is_used = (np.arange(len(weights)) < len(one.sample.layout.first)) & (weights > 0)
            units = np.sqrt(n) * is_used / np.where(is_used, weights, 1)
            precision, moves = np.linalg.inv(fitted), rescaled(whitened, 1.0 * is_used)
            squares, crossed = _normal_products(root, moves, units, precision)
            scores.append(root @ moves)
            weighted.append(crossed)
            bendings.append(_normal_products(moves.T, moves, units, precision)[1])
            found[0, 0] += n * normal_discrepancy(observed, fitted)
            found[1, 0] += n * normal_discrepancy(observed, np.diag(observed.diagonal()))
            found[0, 1] += squares
            found[1, 1] += np.einsum("ij,ij->j", root, root) @ (units * one.sample.is_pair) ** 2
        scores, of_basis = self._side_by_side(scores), self._by_block(self._of_basis)
        for own, crossed, basis in zip(scores, self._side_by_side(weighted), of_basis):
            used = used_columns(basis)[1]
            found[0, 1] -= 2 * np.vdot(own @ used, crossed @ used)
        covariance = sum_of_blocks([own.T @ own for own in scores], of_basis)
        found[0, 1] += (covariance * sum_of_blocks(bendings, self._of_basis)).sum()
        return found

    def difference_from(self, narrow: "Linearized") -> Mixture:
        """The distribution of the rise in nF, along the moves that only this model can make.

        The two models' moves are taken at different points, so those of the narrow one are not
        quite among these. As in lavaan, the nearest by unweighted least squares stand for them.
        """
        own, crossed = [], []
        for group, (moves, of_narrow) in enumerate(zip(self._jacobians, narrow._jacobians)):
            sample, other = self.objective.samples[group], narrow.objective.samples[group]
            order, is_real = sample.places_in(other), sample.weights > 0
            rows, first = used_columns(self._of_basis[group])
            columns, second = used_columns(narrow._of_basis[group])
            own.append(as_dense(moves[is_real].T @ moves[is_real]))
            products = as_dense(moves[is_real].T @ of_narrow[order[is_real]])
            crossed.append((rows, columns, first.T @ products @ second))
        unweighted = diagonalize(
            sum_of_blocks(own, self._of_basis), self.basis.owners
        ).inverse_root(0)
        shape = len(self.basis.values), len(narrow.basis.values)
        coefficients = unweighted.vectors.T @ assembled(crossed, shape)
        local, others, signs = _projection(unweighted, coefficients, narrow.basis.owners)

        # With D = I − SSᵀ, these are the traces of (D − U diag(signs) Uᵀ) M and of its square.
        covariance = self._in_basis
        left, images = covariance - local @ (local.T @ covariance), covariance @ others
        among = signs[:, None] * (others.T @ images)
        mixed = np.sum(images**2, axis=0) - np.sum((local.T @ images) ** 2, axis=0)
        squares = (left * left.T).sum() - 2 * signs @ mixed + np.vdot(among, among.T)
        return Mixture(float(left.trace() - among.trace()), float(squares))

    def score_tests(self, cells: Cells, robust: bool) -> tuple[Array, Array]:
        """The expected fall in nF on freeing each cell, and its change; NaN if it adds nothing.

        If `robust`, the statistic is instead the squared score over its sampling variance.
        """
        scores, left, variances = np.zeros((3, len(cells.op)))
        slopes, basis = self._pulled_back(self._residuals), self.basis.vectors
        for group, one in enumerate(self._implied):
            here, held = np.flatnonzero(cells.group == group), self._are_held[group]
            # A new cell may break the constraints. θ restores them, and then takes up what it can.
            restoring = self._restoring(as_dense(self._normals[group]).T)
            images = self._information @ restoring
            for some in batches(len(here), len(held)) if len(here) else ():
                moves = one.jacobian(cells.take(here[some]))
                added, broken = moves * self._weights[group][:, None], moves[held]
                shared, own = self._whitened[group].T @ added, np.sum(added**2, axis=0)
                taken = self._of_basis[group].T @ shared + basis.T @ images @ broken
                of_restoring = (
                    2 * (one.in_theta @ restoring).T @ shared + restoring.T @ images @ broken
                )
                unexplained = own + np.sum(broken * of_restoring, axis=0) - np.sum(taken**2, axis=0)
                size = own + self.objective.sizes[group] * np.sum(broken**2, axis=0)
                steps = restoring @ broken - basis @ taken
                scores[here[some]] = self._residuals[group] @ added + slopes @ steps
                if robust:
                    variances[here[some]] = self._score_variances(group, added, steps)
                left[here[some]] = np.where(unexplained > REDUNDANT * size, unexplained, np.nan)
                progress.tick()
        changes = scores / left
        return scores**2 / np.where(robust & ~np.isnan(left), variances, left), changes

    def _score_variances(self, group: int, added: Array, steps: Array) -> Array:
        """Along moves that add to one group's whitened statistics, while θ takes these steps."""
        in_theta = self._by_block([one.in_theta for one in self._implied])
        by_block = [scores @ (moves @ steps) for scores, moves in zip(self._scores, in_theta)]
        by_block[group if len(by_block) > 1 else 0] += self._roots_by_group[group] @ added
        return np.sum(np.vstack(by_block) ** 2, axis=0)

    def joint_score_tests(self, hypotheses: list[Array]) -> list[tuple[float, float, int]]:
        """As `inference.modification.joint_score_tests`. Only the robust statistic is a χ²."""
        cells, tests = self.table.cells, []
        are_own = [cells.group == group for group in range(len(self._implied))]
        of_cells = [one.jacobian(cells.take(own)) for one, own in zip(self._implied, are_own)]
        for hypothesis in hypotheses:
            hypothesis = np.pad(hypothesis, [(0, len(cells.op) - len(hypothesis)), (0, 0)])
            hypothesis = hypothesis / np.linalg.norm(hypothesis, axis=0)
            moves = [of @ hypothesis[own] for of, own in zip(of_cells, are_own)]
            added = [one * weights[:, None] for one, weights in zip(moves, self._weights)]
            broken = [one[held] for one, held in zip(moves, self._are_held)]
            steps = self._restoring(stacked(self._normals).T @ np.vstack(broken))
            shared = self._pulled_back(added) + self._information @ steps
            steps -= self.basis.vectors @ (self.basis.vectors.T @ shared)
            left = [
                own + whitened @ (one.in_theta @ steps)
                for own, whitened, one in zip(added, self._whitened, self._implied)
            ]
            sizes, vectors = np.linalg.eigh(_product(left, left))
            is_new = sizes > REDUNDANT * self.objective.data.n_obs
            left = [one @ vectors[:, is_new] / np.sqrt(sizes[is_new]) for one in left]
            gain = _product(self._residuals, left)
            scores = [root @ own for root, own in self._with_roots(left)]
            robust = gain @ np.linalg.pinv(_product(scores, scores)) @ gain
            tests.append((float(gain @ gain), float(robust), int(is_new.sum())))
        return tests

    @cached_property
    def basis(self) -> Axes:
        """Moves (q, ·) of θ that keep the constraints, with orthonormal whitened effects."""
        axes = diagonalize(self._information, owners_of(self.table), stacked(self._normals))
        return axes.inverse_root(FLAT_EXPECTED * self.objective.data.n_obs)

    @cached_property
    def _of_basis(self) -> list[Matrix]:
        """How the `basis` moves the free cells."""
        return [one.in_theta @ self.basis.vectors for one in self._implied]

    @cached_property
    def _in_basis(self) -> Matrix:
        """The covariance M of the scores along the `basis`."""
        return self._score_covariance(self._of_basis)

    def _score_covariance(self, jacobians: list[Matrix]) -> Matrix:
        """The covariance of some parameters' scores, given the free cells' Jacobians in them."""
        return sum_of_blocks(self._of_cells, self._by_block(jacobians))

    @cached_property
    def _of_cells(self) -> list[Array]:
        """For each of the `_roots`, the covariance of its free cells' scores."""
        return [own.T @ own for own in self._scores]

    @cached_property
    def _scores(self) -> list[Array]:
        """For each of the `_roots`, a root of the covariance of its free cells' scores."""
        pairs = zip(self._roots_by_group, self._whitened)
        return self._side_by_side([root @ moves for root, moves in pairs])

    def _side_by_side(self, by_group: list[Array]) -> list[Array]:
        """The groups' columns, for each independent block of statistics."""
        return by_group if len(self._roots) == len(by_group) else [np.hstack(by_group)]

    @cached_property
    def _roots_by_group(self) -> list[Array]:
        """Each group's columns of the `_roots`."""
        if len(self._roots) == len(self._weights):
            return self._roots
        return np.split(self._roots[0], np.cumsum([*map(len, self._weights)])[:-1], axis=1)

    def _by_block(self, by_group: list[Matrix]) -> list[Matrix]:
        """The groups' rows, for each independent block of statistics."""
        return by_group if len(self._roots) == len(by_group) else [stacked(by_group)]

    def _pulled_back(self, by_statistic: Sequence[Array]) -> Array:
        """The products (q, ·) of the whitened Δ with these whitened vectors."""
        parts = [moves.T @ own for moves, own in zip(self._whitened, by_statistic)]
        return stacked([one.in_theta for one in self._implied]).T @ np.concatenate(parts)

    def _with_roots(self, by_statistic: Sequence[Array]) -> list[tuple[Array, Array]]:
        """Each independent block of statistics' root, with its rows of the groups' arrays."""
        by_block = [np.concatenate(by_statistic)] if len(self._roots) == 1 else by_statistic
        return list(zip(self._roots, by_block))

    @cached_property
    def _roots(self) -> list[Array]:
        """A root of the covariance of each independent block of the whitened statistics.

        It has no more rows than columns. Groups may share clusters, and so are then one block.
        """
        roots, has_clusters = [], False
        for sample, weights in zip(self.objective.samples, self._weights):
            if (influence := sample.statistics.influence) is None:
                raise ValueError(
                    "This needs the raw data, which a saved fit does not keep. Fit the model again."
                )
            roots.append(influence.root * weights)
            has_clusters = influence.clusters is not None
        if not has_clusters:
            return roots
        clusters = [np.flatnonzero(root.any(axis=1)) for root in roots]
        if np.bincount(np.concatenate(clusters)).max(initial=0) > 1:
            n_clusters = max(map(len, roots))
            roots = [np.hstack([np.pad(R, [(0, n_clusters - len(R)), (0, 0)]) for R in roots])]
        else:
            roots = [root[own] for root, own in zip(roots, clusters)]
        return [np.linalg.qr(R, mode="r") if len(R) > R.shape[1] else R for R in roots]

    @cached_property
    def _implied(self) -> list[Implied]:
        return self.objective.implied(self.table, self.theta)

    @cached_property
    def _weights(self) -> list[Array]:
        return [np.sqrt(one.statistics.n_obs * one.weights) for one in self.objective.samples]

    @cached_property
    def _residuals(self) -> list[Array]:
        return [one.residuals * weights for one, weights in zip(self._implied, self._weights)]

    @cached_property
    def _jacobians(self) -> list[Matrix]:
        """Δ, in each group's free cells."""
        return [one.free_jacobian for one in self._implied]

    @cached_property
    def _whitened(self) -> list[Matrix]:
        return [rescaled(moves, weights) for moves, weights in zip(self._jacobians, self._weights)]

    @cached_property
    def _information(self) -> Matrix:
        blocks = [as_dense(moves.T @ moves) for moves in self._whitened]
        return sum_of_blocks(blocks, [one.in_theta for one in self._implied])

    @cached_property
    def _are_held(self) -> list[Array]:
        return [is_held(sample, self.table) for sample in self.objective.samples]

    @cached_property
    def _normals(self) -> list[Matrix]:
        """N: the gradients (constraints, q) of the constraints."""
        return [held_normals(one) for one in self._implied]

    @cached_property
    def _root_of_normals(self) -> Matrix:
        """R, such that RRᵀ is a generalised inverse of NᵀN."""
        normals = stacked(self._normals)
        axes = diagonalize(normals.T @ normals, owners_of(self.table))
        return axes.inverse_root(CANCELLED * axes.values.max(initial=0)).vectors

    def _restoring(self, pulled_back: Array) -> Array:
        """The moves (q, ·) of θ that undo changes d in the constraints, given Nᵀd."""
        return -(self._root_of_normals @ (self._root_of_normals.T @ pulled_back))


def _projection(axes: Axes, coefficients: Matrix, owners: Array) -> tuple[Matrix, Array, Array]:
    """S, U and signs: SSᵀ + U diag(signs) Uᵀ projects on the moves `axes` @ `coefficients`.

    The moves have these `owners`. S is an orthonormal basis of what a group's own moves do to its
    own axes. What they do to the shared axes has a low rank. So all but a few combinations A of
    S are moves already, at right angles to the rest, and U only has to replace those few.
    """
    is_own_axis, is_own_move = axes.owners != SHARED, owners != SHARED
    of_own, own_axes = coefficients[:, is_own_move], axes.vectors[:, is_own_axis]
    local = own_axes @ of_own[is_own_axis]
    found = diagonalize(local.T @ local, owners[is_own_move])
    unit = found.inverse_root(CLEARLY_OWN).vectors
    unclear = of_own @ found.take(found.values <= CLEARLY_OWN).vectors
    rest = axes.vectors @ np.hstack([as_dense(coefficients[:, ~is_own_move]), as_dense(unclear)])
    local, of_own = local @ unit, of_own @ unit
    touched = local.T @ np.hstack([as_dense(axes.vectors[:, ~is_own_axis]), rest])
    few = np.linalg.qr(np.hstack([as_dense(of_own[~is_own_axis]).T, touched]))[0]
    added = orth(np.hstack([axes.vectors @ (of_own @ few), rest]))
    signs = np.repeat([1.0, -1.0], [added.shape[1], few.shape[1]])
    return local, np.hstack([added, local @ few]), signs


def _normal_products(
    errors: Matrix, moves: Matrix, units: Array, precision: Array
) -> tuple[float, Array]:
    """Σ eᵀVe over the rows e of `errors`, and each one's eᵀV `moves`.

    V is the normal-theory weight matrix: eᵀVe = ½ tr(KEKE), where E holds `units` × e.
    """
    p, squares, crossed = len(precision), 0.0, np.zeros((errors.shape[0], moves.shape[1]))
    first, second = np.triu_indices(p)
    place, entries = covariance_places(p), first * p + second
    halved = units[: len(first)] / np.where(first == second, 2, 1)
    moves = moves[: len(first)]
    for some in batches(errors.shape[0], p * p, BATCH_VALUES):
        own = as_dense(errors[some])[:, : len(first)]
        images = precision @ (own * units[: len(first)]).take(place, axis=1) @ precision
        images = images.reshape(-1, p * p).take(entries, axis=1) * halved
        squares += np.vdot(own, images)
        crossed[some] = images @ moves
        progress.tick()
    return squares, crossed


def _product(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """AᵀB, for matrices that are given as blocks of rows."""
    return np.asarray(sum(a.T @ b for a, b in zip(first, second)))
