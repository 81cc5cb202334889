"""An ordinal posterior's separate modes, with the responses integrated out by quadrature.

A draw here is a `Kept` one, raveled. A peak is a θ of the stated table.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs.chains import Augmented
from fa_pymc.families.ordinal.gibbs.model import response_of
from fa_pymc.families.ordinal.gibbs.prior import log_prior
from fa_pymc.families.ordinal.quadrature import row_log_likelihoods
from fa_pymc.families.ordinal.thresholds_and_scales import scaled_cuts, shifted_cuts
from fa_pymc.model.sampler.modes import Integrand, Target
from fa_pymc.spec.point import Point
from fa_pymc.spec.signs import OpenSigns

LEAST_UNIQUENESS = 0.02  # of a peak whose likelihood is taken: the quadrature needs some


class Kept(NamedTuple):
    """Draws (..., ·) of the stated θ, every threshold, and each hidden unit's residual variance."""

    theta: Array
    thresholds: Array
    hidden: Array

    @classmethod
    def split(cls, augmented: Augmented, draws: Array) -> "Kept":
        sizes = augmented.problem.n_structural, len(augmented.responses.thresholds.index)
        return cls(*np.split(draws, np.cumsum(sizes), axis=-1))


@dataclass(frozen=True, eq=False)
class OrdinalTarget(Target):
    """An ordinal posterior. If its peaks `are_mirrored`, every mode has the same mass."""

    augmented: Augmented
    is_exploratory: bool
    are_mirrored: bool

    def heights(self, thetas: list[Array]) -> list[float]:
        """Log-likelihoods, with the thresholds that give each answer its share.

        Any terms' own priors are added, as they may tell a factor from its reverse.
        """
        found, prior = [], self.problem.for_center().prior
        terms = {} if prior is None else prior.terms
        for theta in thetas:
            points = self.problem.table.points(theta[None])
            points = points._replace(uniquenesses=points.uniquenesses.clip(LEAST_UNIQUENESS))
            cuts = scaled_cuts(self.augmented.margins, np.sqrt(points.variances())[..., None])
            found.append(self._log_likelihoods(points, shifted_cuts(cuts, points.mean))[0])
            found[-1] += sum(term.log_density(theta[[at]]) for at, term in terms.items())
        return found

    def rough_log_mass(self) -> float:
        return self._height

    def locate(self, theta: Array) -> Array:
        """The distance (s, 1) from the peak in ΛΦΛᵀ and ψ; and if Λ cannot rotate, in |Λ| too."""
        table, both = self.problem.table, (theta[:, : self.problem.n_structural], self.peaks[0])
        first, second = (table.points(one).unit_variance().loadings for one in both)
        # |AAᵀ − BBᵀ|² = |AᵀA|² − 2|AᵀB|² + |BᵀB|², which takes no p × p matrix.
        squares = (
            (first.mT @ first) ** 2 - 2 * (first.mT @ second) ** 2 + (second.mT @ second) ** 2
        ).sum(axis=(1, 2, 3))
        if not self.is_exploratory:
            first, second = (
                np.abs(table.matrices(one).with_unit_factors().standardized(table.correlated)[0])
                for one in both
            )
            squares += np.sum((first - second) ** 2, axis=(1, 2, 3))
        if table.term_priors:  # and in the signs that those tell apart
            aligned = self._signs.align_to(*both)
            is_loading = table.is_measurement[table.first_cells]
            squares += np.sum(np.abs(aligned * both[1]) * (aligned * both[1] < 0) * is_loading, 1)
        return np.sqrt(squares.clip(0))[:, None]

    def integrand(self, theta: Array) -> Integrand | None:
        """The density about a mode, up to a constant that all the modes share."""
        if self.are_mirrored:
            return None
        coordinates, draws = _ModeCoordinates.of(self.augmented, Kept.split(self.augmented, theta))
        responses = self.augmented.responses

        def read(w: Array) -> tuple[Array, Array]:
            proposed, _, tau = coordinates.parameters(w)
            stated = responses.as_stated(proposed, responses.cuts(tau))[0]
            return stated, coordinates.is_chosen_copy(proposed)

        return Integrand(partial(self._log_densities, coordinates), draws, read)

    @cached_property
    def _height(self) -> float:
        return self.heights(self.peaks[:1])[0]

    def _log_densities(self, coordinates: "_ModeCoordinates", w: Array) -> tuple[Array, Array]:
        """The log posterior (s,) at the coordinates w, and zeros in place of its gradient."""
        responses, prior = self.augmented.responses, self.augmented.prior
        table, values = responses.table, np.full(len(w), -np.inf)
        theta, _, tau = coordinates.parameters(w)
        is_proper = (np.diff(responses.cuts(tau)) >= 0).all(axis=(1, 2, 3))
        is_proper &= (table.values(theta)[:, table.cells.is_variance & table.is_free] > 0).all(1)
        for block in prior.blocks:
            is_proper &= np.linalg.eigvalsh(block.matrix(table.values(theta)))[:, 0] > 0
        if is_proper.any():
            theta, hidden, tau = coordinates.parameters(w[is_proper])
            in_hidden, units, log_jacobian = self.augmented.in_hidden_units(theta, hidden)
            of_tau = units[:, response_of(responses.thresholds)[responses.thresholds.first_cells]]
            values[is_proper] = (
                self._log_likelihoods(table.points(theta), responses.cuts(tau))
                + log_prior(responses, prior, in_hidden, tau * of_tau)
                + (log_jacobian + np.log(of_tau).sum(axis=1) + coordinates.log_jacobian(theta))
            )
        return values, np.zeros(w.shape)

    def _log_likelihoods(self, points: Point, cuts: Array) -> Array:
        """The log-likelihood (s,) of all the data, given each group's points and cuts."""
        covariates = self.problem.table.covariates
        by_group = [
            row_log_likelihoods(rows, points.take(np.s_[:, g]), cuts[:, g], covariates)[0].sum(1)
            for g, rows in enumerate(self.augmented.rows)
        ]
        return np.sum(by_group, axis=0)


@dataclass(frozen=True, eq=False)
class _ModeCoordinates:
    """Coordinates w for one copy of a mode: the `free` θ, the log hidden variances, and τ.

    Each hidden unit's first response has the variance 1. Signs are those of the `center`, and an
    exploratory Λ is lower triangular in the `pinned` rows, as in `sampling/coordinates.py`.
    """

    augmented: Augmented
    center: Array
    free: Array
    pinned: Array

    @classmethod
    def of(cls, augmented: Augmented, draws: Kept) -> tuple["_ModeCoordinates", Array]:
        responses, table, units = augmented.responses, augmented.responses.table, augmented.units
        (p, k), values = table.free_loadings.shape, responses.stated.values(draws.theta)
        theta, own = table.nearest_theta(values), response_of(responses.thresholds)
        means = responses.stated.arrange(values).mean().reshape(len(theta), -1)
        theta, scales = responses.rescaled(
            theta, responses.variances(theta)[:, units.firsts] ** -0.5
        )
        tau = responses.tau_at(theta, scales, draws.thresholds - means[:, own])

        free, pinned = np.ones(table.n_parameters, dtype=bool), np.arange(0)
        free[units.positions] = free[responses.derived.positions] = False
        if augmented.problem.can_rotate:
            loadings = theta[:, : p * k].reshape(-1, p, k)
            pinned = qr(loadings[0].T, pivoting=True)[2][:k]
            rotations, upper = np.linalg.qr(loadings[:, pinned].mT)
            rotations *= np.sign(np.linalg.diagonal(upper))[:, None]
            theta[:, : p * k] = (loadings @ rotations).reshape(-1, p * k)
            free[: p * k].reshape(p, k)[pinned] = np.tri(k, dtype=bool)
        else:
            theta = OpenSigns.of(table).align_to(theta, OpenSigns.of(table).mean(theta))
        coordinates = cls(augmented, theta.mean(axis=0), free, pinned)
        return coordinates, np.hstack([theta[:, free], np.log(draws.hidden), tau])

    def parameters(self, w: Array) -> tuple[Array, Array, Array]:
        """θ, the hidden variances and τ."""
        responses, units = self.augmented.responses, self.augmented.units
        theta = np.zeros((len(w), len(self.free)))
        theta[:, self.free], logs, tau = np.split(
            w, np.cumsum([self.free.sum(), len(units.firsts)]), axis=1
        )
        for _ in range(1 + len(responses.table.structural_columns)):  # which pass their variance on
            theta[:, units.positions] += 1 - responses.variances(theta)[:, units.firsts]
        return responses.with_derived(theta), np.exp(logs), tau

    def is_chosen_copy(self, theta: Array) -> Array:
        if self.augmented.problem.can_rotate:
            return (self._diagonal(theta) > 0).all(axis=1)
        aligned = OpenSigns.of(self.augmented.responses.table).align_to(theta, self.center)
        return (aligned == theta).all(axis=1)

    def log_jacobian(self, theta: Array) -> Array:
        """The log Jacobian of the rotations that are left out."""
        return np.log(np.abs(self._diagonal(theta))) @ np.arange(len(self.pinned))[::-1]

    def _diagonal(self, theta: Array) -> Array:
        k = len(self.pinned)
        return theta[:, self.pinned * k + np.arange(k)]
