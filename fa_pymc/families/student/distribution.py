"""Single observations from the multivariate t distribution, whose own variable is `nu`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.families.distribution import CHECK_LEVEL, Kurtosis, ParameterDraws
from fa_pymc.families.normal.distribution import ROBUST_CALL, ScaleMixture, describe_tails
from fa_pymc.families.student.likelihood import nu_at, weighted
from fa_pymc.families.student.tails import Distances, nu_prior, with_tails
from fa_pymc.inference.estimate import Estimate
from fa_pymc.spec.model import FactorModel
from fa_pymc.spec.priors import Prior, Priors
from fa_pymc.spec.syntax import DEGREES_OF_FREEDOM
from fa_pymc.spec.table import Cells, ParameterTable


@dataclass(frozen=True)
class StudentDistribution(ScaleMixture):
    """Normal rows, each with a scale σ for which 1/σ² is Gamma(ν/2, rate ν/2)."""

    def own_dims(self, groups: Sequence[Any] = ()) -> dict[str, dict[str, list[Any]]]:
        return {"nu": {}}

    def own_estimates(self, estimate: Estimate[Any]) -> dict[str, Array]:
        return {"nu": np.array([nu_at(estimate.problem.table, estimate.theta)])}

    def with_own_cells(
        self, table: ParameterTable, values: Array, own: dict[str, Array]
    ) -> tuple[ParameterTable, Array]:
        first = np.zeros(1, dtype=int)
        nu = Cells(np.array([DEGREES_OF_FREEDOM]), first, first, first)
        return table.with_free_cells(nu), np.column_stack([values, own["nu"]])

    def draw_own_prior(
        self, uniquenesses: Array, model: FactorModel, priors: Priors, rng: np.random.Generator
    ) -> dict[str, Array]:
        nu = nu_prior(priors).draw(rng, (*uniquenesses.shape[:-1], 1))[..., 0]
        return {"nu": np.full_like(nu, fixed[0]) if (fixed := _fixed_nu(model)) else nu}

    def own_priors(self, model: FactorModel, priors: Priors) -> dict[str, Prior]:
        return {} if _fixed_nu(model) else {"nu": nu_prior(priors)}

    def describe_own(self, own: dict[str, Array], tails: tuple[float, float]) -> list[str]:
        lower, middle, upper = np.quantile(own["nu"], [tails[0], 0.5, tails[1]])
        return [
            f"The t distribution's degrees of freedom, ν, have a median of {middle:.1f}, and a "
            f"{tails[1] - tails[0]:.0%} interval from {lower:.1f} to {upper:.1f}. A lower ν means "
            "heavier tails."
        ]

    def log_ratio_to_normal(self, rows: Array, distances: Array, draws: ParameterDraws) -> Array:
        return _distances(rows, distances, draws).log_ratio_to_normal(draws.own["nu"][:, None])

    def draw_scales(
        self, rows: Array, distances: Array, draws: ParameterDraws, rng: np.random.Generator
    ) -> Array:
        return _distances(rows, distances, draws).draw_spreads(draws.own["nu"][:, None], rng)

    def weighted(self, stack: Stack, rows: Array, distances: Array, draw: ParameterDraws) -> Stack:
        return weighted(stack, _distances(rows, distances, draw).weights(draw.own["nu"]))

    def simulate(self, n_rows: int, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        points = draws.points
        rows = with_tails(points.simulate(n_rows, rng), points.mean, draws.own["nu"], rng)
        return rows if draws.offsets is None else rows + draws.offsets

    def explain_kurtosis(
        self, ratio: float, model: FactorModel, from_refit: Callable[[], Array]
    ) -> Kurtosis:
        return Kurtosis(
            describe_tails(ratio),
            f"The data are not Student t: their kurtosis is {ratio:.2f} times the expected value "
            f"(p < {CHECK_LEVEL}). Compare the intervals with the robust ones of {ROBUST_CALL}.",
        )


def _fixed_nu(model: FactorModel) -> list[Any]:
    return [term.values[0] for term in model.family_terms if term.op == DEGREES_OF_FREEDOM]


def _distances(rows: Array, distances: Array, draws: ParameterDraws) -> Distances:
    return Distances.of(distances, np.delete(rows, draws.covariates, axis=1))
