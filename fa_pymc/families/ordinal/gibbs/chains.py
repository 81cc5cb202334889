"""Starting, tuning and running the Gibbs sampler's chains."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fa_pymc import progress
from fa_pymc.data.arrays import Array
from fa_pymc.data.tolerances import HESSIAN_STEP
from fa_pymc.families.ordinal.gibbs import density
from fa_pymc.families.ordinal.gibbs.model import Responses, response_of
from fa_pymc.families.ordinal.gibbs.sweep import Chain, Layout, run_sweeps
from fa_pymc.families.ordinal.kernel_inputs import CUT_SCALE, Rows
from fa_pymc.families.ordinal.kernels import CONTINUOUS, MISSING
from fa_pymc.families.ordinal.thresholds_and_scales import cuts_of
from fa_pymc.optimize.prior import TablePrior
from fa_pymc.optimize.problem import Problem
from fa_pymc.optimize.solve import starts
from fa_pymc.sampling.density import table_groups, table_inputs
from fa_pymc.sampling.kernels.compiler import CompiledDensity, compile_density
from fa_pymc.sampling.table_coordinates import entries_of, locate, rough_coordinates, rough_errors
from fa_pymc.sampling.transforms import TRANSITION, cap_for, from_variance
from fa_pymc.spec.syntax import LOADING

TARGET_ACCEPTANCE, FIRST_STEP = 0.9, 0.3
SETTLING_SWEEPS = 10  # for the responses, before any parameter is drawn given them
BATCH = 25  # draws, between looks at the progress
LEAST_CURVATURE = 0.02  # of 1 on the diagonal: a ridge that is any longer is seldom straight
MOST_GRADIENTS, MOST_POINTS = 3000, 12  # for the curvature that becomes the mass matrix
# A start is this share of the way from a plain model to an estimate, which may be on a boundary.
TOWARD_ESTIMATE = (0.9, 0.8, 0.6, 0.4, 0.2, 0.0)
PLAIN_LOADINGS = 0.3  # the share of their rough values that the plain model has
LEAST_WIDTH, MOST_PUSHES = 0.01, 1000  # for a start's categories

_DENSITY = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)


class Draws(NamedTuple):
    """Draws (chain, draw, ·) in the working units. The cuts are less their responses' means."""

    z: Array  # the coordinates and τ
    theta: Array
    cuts: Array
    acceptance: Array


@dataclass(frozen=True, eq=False)
class Augmented:
    """The posterior of a `problem`'s parameters and latent responses, for each group's `rows`."""

    problem: Problem
    responses: Responses
    rows: list[Rows]

    @cached_property
    def prior(self) -> TablePrior:
        assert self.problem.priors is not None
        return TablePrior.of(self.responses.table, self.problem.priors)

    @cached_property
    def plain(self) -> Array:
        """A proper θ of the stated table, with small loadings."""
        table = self.problem.table
        theta = next(starts(self.problem, np.random.default_rng(0)))
        op, _, row, _ = table.cells.take(table.first_cells)
        return np.where((op == LOADING) & (row < table.n_variables), PLAIN_LOADINGS * theta, theta)

    @cached_property
    def units(self) -> density.Units:
        responses, table, (lower, upper) = self.responses, self.responses.table, self.prior.support
        firsts = np.array([unit.first for unit in responses.units], dtype=int)
        positions = table.index[responses.variance_cells[firsts]]
        cells = table.cells.take(table.first_cells)
        transition = (self._typical_hidden[positions] - lower[positions]) / 2
        scaled, scaled_by = np.nonzero(responses.powers)
        return density.Units(
            firsts=firsts,
            positions=positions,
            scaled=scaled,
            scaled_by=scaled_by,
            powers=responses.powers[scaled, scaled_by],
            jacobian_powers=responses.powers[responses.is_free & ~cells.is_covariance].sum(axis=0),
            transition=transition,
            lower=lower[positions],
            cap=cap_for(transition, lower[positions], upper[positions]),
        )

    def hidden_variances(self, z: Array) -> Array:
        """The residual variance (..., units) of each unit's first response, in that unit."""
        units = self.units
        u = z[..., self.responses.table.n_parameters :][..., : len(units.firsts)]
        return units.lower + units.transition * np.logaddexp(0, u - np.logaddexp(0, u - units.cap))

    def in_hidden_units(self, theta: Array, hidden: Array) -> tuple[Array, Array, Array]:
        """θ, each response's multiplier, and the log-Jacobian; given the `hidden_variances`."""
        multipliers, responses = np.sqrt(hidden / theta[..., self.units.positions]), self.responses
        log_jacobian = np.log(multipliers) @ responses.powers[responses.is_free].sum(axis=0)
        return *responses.rescaled(theta, multipliers), log_jacobian

    def hidden_state(self, draws: Draws) -> tuple[Array, Array, Array]:
        """θ and τ (s, ·) in the hidden units, and each response's multiplier to those."""
        z, theta, cuts, _ = (part.reshape(-1, *part.shape[2:]) for part in draws)
        theta, units, _ = self.in_hidden_units(theta, self.hidden_variances(z))
        return theta, self.responses.tau_at(theta, units, self.responses.thresholds_in(cuts)), units

    @cached_property
    def inputs(self) -> density.Inputs:
        responses, table, prior = self.responses, self.responses.table, self.prior
        thresholds = responses.thresholds
        theta = table.nearest_theta(self.problem.table.values(self.plain))
        hidden = replace(self.problem, scaling=replace(self.problem.scaling, working=table))
        with np.errstate(invalid="ignore"):  # the centre is not used
            rough = rough_coordinates(prior, theta, rough_errors(hidden, theta), TRANSITION)
        is_scaled = responses.powers.any(axis=1)
        coordinates = rough._replace(
            center=np.zeros(len(theta)),
            scale=np.ones(len(theta)),
            transition=rough.transition * responses.is_free,
            lower=np.where(is_scaled, 0, rough.lower),
            cap=np.where(is_scaled, np.inf, rough.cap),
            log_jacobian_constant=0.0,
        )

        origin_of = np.full(len(responses.variance_cells), -1)
        fixed = response_of(thresholds)[~thresholds.is_free]
        free_sets = [own for own in responses.threshold_sets if not np.isin(own, fixed).any()]
        for number, own in enumerate(free_sets):
            origin_of[own] = number
        given, index = list(table.covariates), thresholds.index[thresholds.is_free]
        precisions = np.zeros((len(table.groups), table.n_variables, table.n_variables))
        for own, matrix in zip(precisions, table.matrices(theta).covariance(table.correlated)):
            own[np.ix_(given, given)] = np.linalg.inv(matrix[np.ix_(given, given)])
        return density.Inputs(
            table=table_inputs(prior, coordinates, table_groups(table, hidden.stacks), True),
            covariate_precisions=precisions,
            residual_variances=entries_of(table, responses.variance_cells[:, None]),
            units=self.units,
            derived=responses.derived,
            origin_of=origin_of,
            origin_firsts=np.array([own[0] for own in free_sets], dtype=int),
            thresholds=density.ThresholdPrior(
                positions=index,
                responses=response_of(thresholds)[thresholds.is_free],
                shares=1 / np.bincount(index)[index],
                size=thresholds.n_parameters,
                scale=CUT_SCALE,
            ),
        )

    @cached_property
    def _typical_hidden(self) -> Array:
        """The prior's medians."""
        return np.median(self.prior.draw(np.random.default_rng(0), 101), axis=0)

    @property
    def n_coordinates(self) -> int:
        return sum(self.responses.powers.shape) + len(self.inputs.origin_firsts)

    @cached_property
    def compiled(self) -> CompiledDensity:
        n_groups, p, n_thresholds = len(self.rows), *self.rows[0].is_ordinal.shape, self._n_tau
        n_outputs = self.responses.table.n_parameters + n_groups * p * (1 + p) + 2 * n_thresholds
        size = self.n_coordinates + n_outputs + n_groups
        return compile_density(density.density, None, self.inputs, size, n_outputs)

    def outputs(self, z: Array) -> Array:
        """The density's outputs at z."""
        return self.compiled.log_density(z)[1][self.n_coordinates :][: self.compiled.n_outputs]

    @property
    def _n_tau(self) -> int:
        return self.responses.thresholds.n_parameters

    @cached_property
    def counts(self) -> Array:
        """The number of observations (responses, C) in each response's categories."""
        numbers = np.arange(self.responses.coding.n_categories.max())
        return np.vstack([np.sum(own.answers[..., None] == numbers, axis=0) for own in self.rows])

    @cached_property
    def margins(self) -> Array:
        """Standard cuts (groups, p, C + 1) that give each answer its share, plus half a count."""
        table, coding = self.responses.thresholds, self.responses.coding
        own, (_, _, row, number) = response_of(table), table.cells
        below = self.counts.cumsum(axis=1)[own, number] + (number + 1) / 2
        n_answers = self.counts.sum(axis=1)[own] + coding.n_categories[row] / 2
        return cuts_of(table, ndtri(below / n_answers), coding)

    def start(self, estimate: Array) -> Array:
        """A z at which the density is finite, near a θ of the stated table."""
        responses, inputs, units = self.responses, self.inputs, self.inputs.units
        hidden = self._typical_hidden[units.positions]
        z, q = np.zeros(self.compiled.size), responses.table.n_parameters
        z[q : q + len(hidden)] = from_variance(hidden, units.transition, units.lower, units.cap)
        for share in TOWARD_ESTIMATE:
            values = responses.stated.values(share * estimate + (1 - share) * self.plain)
            theta = responses.table.nearest_theta(values)
            theta, _ = responses.rescaled(theta, responses.variances(theta)[units.firsts] ** -0.5)
            try:
                with np.errstate(invalid="ignore"):
                    z[:q] = locate(inputs.table.coordinates, responses.with_derived(theta))
            except np.linalg.LinAlgError:
                continue
            if np.isfinite(self.compiled.log_density(z)[0]):
                z[self.n_coordinates :][: self._n_tau] = self._first_thresholds(z)
                return z
        raise ValueError(
            "No starting values were found at which every residual variance is above 0 and "
            "possible under its prior. Check the fixed loadings and scale factors, or pass "
            "parameterization='theta'."
        )

    def _first_thresholds(self, z: Array) -> Array:
        """The thresholds nearest to the `margins`, moved apart where they are out of order."""
        table = self.responses.thresholds
        theta, means = np.split(self.outputs(z), [self.responses.table.n_parameters])
        spreads = np.sqrt(self.responses.table.matrices(theta).variances().ravel())
        own, margins = response_of(table), self.responses.thresholds_in(self.margins)
        tau = table.nearest_theta(means[own] + spreads[own] * margins)
        upper = np.flatnonzero(table.cells.column > 0)
        for _ in range(MOST_PUSHES):
            values = table.values(tau)
            narrow = upper[values[upper] - values[upper - 1] < LEAST_WIDTH]
            narrow = narrow[table.is_free[narrow] | table.is_free[narrow - 1]]
            if not len(narrow):
                return tau
            pushes = np.zeros(len(values))
            pushes[narrow] += LEAST_WIDTH
            pushes[narrow - 1] -= LEAST_WIDTH
            tau = tau + table.sum_by_parameter(pushes)
        raise ValueError(
            "Under the model's constraints, some item's thresholds cannot be in order."
        )

    def cuts_at(self, z: Array) -> Array:
        """The cuts (responses, C + 1) at z."""
        cuts = self.responses.cuts(z[self.n_coordinates :][: self._n_tau])
        return cuts.reshape(-1, cuts.shape[-1])

    def layout(self, z: Array) -> Layout:
        responses, counts = self.responses, self.counts
        # The rows that lack an answer come first. Those with a continuous value come last.
        places = [
            np.where(own.answers == CONTINUOUS, counts.shape[1], own.answers) for own in self.rows
        ]
        n_missing = np.concatenate([np.sum(own == MISSING, axis=0) for own in places])
        order = np.concatenate([np.argsort(own.T, kind="stable").ravel() for own in places])
        incomplete = np.setdiff1d(
            np.flatnonzero(n_missing), np.concatenate(responses.threshold_sets)
        )
        sets = [*responses.threshold_sets, *incomplete[:, None]]
        return Layout(
            answers=np.concatenate([own.answers.T.ravel() for own in self.rows]),
            order=order.astype(np.uint32),
            edges=np.column_stack([0 * n_missing, n_missing, counts]).cumsum(axis=1),
            starts=np.cumsum([0, *(len(own.values) for own in self.rows)]),
            n_categories=responses.coding.n_categories.astype(int),
            counts=self.counts,
            typical_widths=np.ascontiguousarray(np.diff(self.cuts_at(z))),
            positions=responses.threshold_positions.reshape(len(self.counts), -1),
            members=np.concatenate(sets),
            member_starts=np.cumsum([0, *map(len, sets)]),
            n_parameters=responses.table.n_parameters,
            record=self.compiled.record.ctypes.data,
        )

    def chain(self, z: Array) -> Chain:
        """A chain at z, whose latent responses have yet to be drawn."""
        values = [np.nan_to_num(np.where(own.is_ordinal, 0, own.values)) for own in self.rows]
        responses = np.concatenate([own.T.ravel() for own in values])
        cuts = np.ascontiguousarray(self.cuts_at(z))
        return Chain(z.copy(), responses, cuts, self.outputs(z))

    def root(self, points: Array) -> Array:
        """R (moved, coordinates), for which RᵀR is the inverse of the curvature at these z."""
        size, table = self.n_coordinates, self.responses.table
        moved = np.delete(np.arange(size), self.responses.derived.positions)
        curvature = np.zeros((size, size))
        for z in points:
            at_z = self.compiled.log_density(z)[1][:size]
            for i in moved:
                stepped = z.copy()
                stepped[i] += HESSIAN_STEP
                value, gradient = self.compiled.log_density(stepped)
                curvature[i] += (at_z - gradient[:size]) if np.isfinite(value) else 0
                progress.tick()
        curvature = (curvature + curvature.T) / (2 * HESSIAN_STEP * len(points))
        if self.problem.can_rotate and (k := table.n_factors):  # its average over all rotations
            n = table.n_variables * k
            by_rows = np.einsum("iaja->ij", curvature[:n, :n].reshape(-1, k, n // k, k)) / k
            curvature[:n], curvature[:, :n] = 0, 0
            curvature[:n, :n] = np.kron(by_rows, np.eye(k))
        curvature = curvature[np.ix_(moved, moved)]
        spreads = np.maximum(np.abs(curvature.diagonal()), LEAST_CURVATURE) ** -0.5
        values, vectors = np.linalg.eigh(curvature * np.outer(spreads, spreads))
        root = np.zeros((len(moved), size))
        root[:, moved] = (
            vectors.T * spreads / np.sqrt(np.abs(values).clip(LEAST_CURVATURE))[:, None]
        )
        return root


@dataclass(eq=False)
class Chains:
    """Chains that share a mass matrix, and that `for_chains` runs side by side."""

    target: Augmented
    layout: Layout
    states: list[Chain]
    rngs: list[np.random.Generator]
    for_chains: Callable[..., list]
    root: Array
    step: float = 0.0

    @classmethod
    def at(
        cls, target: Augmented, z: Array, rngs: list[np.random.Generator], for_chains: Callable
    ) -> "Chains":
        """Chains scattered about z, by as much as the parameters vary given the responses."""
        states, root = [target.chain(z) for _ in rngs], np.zeros((1, target.n_coordinates))
        chains = cls(target, target.layout(z), states, rngs, for_chains, root)
        chains.run(1, SETTLING_SWEEPS)
        chains.root, chains.step = target.root(states[0].z[None]), FIRST_STEP
        for state, rng in zip(states, rngs):
            moved = state.z.copy()
            moved[: target.n_coordinates] += rng.standard_normal(len(chains.root)) @ chains.root
            if np.isfinite(target.compiled.log_density(moved)[0]):
                state.z[:], state.outputs[:] = moved, target.outputs(moved)
        return chains

    def tune(self, n_sweeps: int, acceptance: float = TARGET_ACCEPTANCE) -> None:
        """Tune the step, and estimate the mass matrix again after half of the sweeps."""
        points: list[Array] = []
        with progress.task("Tuning", "sweeps", total=n_sweeps) as task:
            for start in range(0, n_sweeps, BATCH):
                if points and start >= n_sweeps / 2 > start - BATCH:
                    n_points = np.clip(MOST_GRADIENTS // len(self.root), 1, MOST_POINTS)
                    self.root = self.target.root(np.array(points[-n_points:]))
                self.run(1, length := min(BATCH, n_sweeps - start), acceptance)
                points += [state.z.copy() for state in self.states]
                task.advance(length)

    def draws(self, length: int, n_sweeps: int) -> Draws:
        """Draws that are `n_sweeps` apart."""
        found, batch = [], max(BATCH // n_sweeps, 1)
        with progress.task("Sampling", "draws", total=length) as task:
            for start in range(0, length, batch):
                found.append(self.run(size := min(batch, length - start), n_sweeps))
                task.advance(size)
        return Draws(*(np.concatenate(parts, axis=1) for parts in zip(*found)))

    def run(self, length: int, n_sweeps: int, acceptance: float = 0.0) -> Draws:
        """Advance every chain by `length` draws. Given an `acceptance`, tune the step toward it."""
        target, shape = self.target, (len(self.states), length)
        kept = Draws(
            z=np.empty((*shape, target.n_coordinates + target.inputs.thresholds.size)),
            theta=np.empty((*shape, self.layout.n_parameters)),
            cuts=np.empty((*shape, *self.states[0].cuts.shape)),
            acceptance=np.empty(shape),
        )
        function = _DENSITY(target.compiled.density.address)

        def advance(number: int) -> float:
            how = self.root, self.step, float(acceptance), n_sweeps, self.rngs[number]
            own = (part[number] for part in kept)
            return run_sweeps(function, self.layout, self.states[number], *how, *own)

        self.step = float(np.median(self.for_chains(advance)))
        return kept._replace(
            cuts=kept.cuts.reshape(*shape, len(target.rows), -1, kept.cuts.shape[-1])
        )
