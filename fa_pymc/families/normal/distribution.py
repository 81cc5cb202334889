"""Single observations from the multivariate normal distribution."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.data.standardized import Stack
from fa_pymc.families.distribution import (
    CHECK_LEVEL,
    DATA,
    REPLICATE,
    Discrepancies,
    Distribution,
    Kurtosis,
    ParameterDraws,
)
from fa_pymc.gaussian.likelihood import score_matrix
from fa_pymc.gaussian.rows import RowTerms, log_likelihood_parts, row_terms, stack_of_rows, terms_at
from fa_pymc.spec.model import FactorModel

NOTICEABLE_RATIO = 1.05  # of widths; under this, a 95% interval still covers about 94%
ROBUST_CALL = "fa.fit(data, model).standard_errors()"


class ScaleMixture(Distribution):
    """Rows μ + σ(Λf + √ψ ε), with normal f and ε, and a scale σ for each row.

    Given its σ a row is normal, so a mixture adds only functions of the rows' squared Mahalanobis
    `distances`. Those are the three methods below, which as they stand say that σ = 1. Covariates
    have no σ: the distances are those of the other variables, given them.
    """

    def log_ratio_to_normal(self, rows: Array, distances: Array, draws: ParameterDraws) -> Array:
        """What the log density (s, n) has beyond the normal one."""
        return np.zeros(distances.shape)

    def draw_scales(
        self, rows: Array, distances: Array, draws: ParameterDraws, rng: np.random.Generator
    ) -> Array:
        """σ (s, n), given each row."""
        return np.ones(distances.shape)

    def weighted(self, stack: Stack, rows: Array, distances: Array, draw: ParameterDraws) -> Stack:
        """The `stack` of these rows, each weighted by its expected 1/σ² under a single draw."""
        return stack

    def log_density(self, rows: Array, draws: ParameterDraws) -> tuple[Array, float]:
        values, is_incomplete = np.empty((draws.size, len(rows))), np.isnan(rows).any(axis=1)
        # The complete rows are far quicker by themselves, since they share one factorisation.
        for own in filter(len, [np.flatnonzero(~is_incomplete), np.flatnonzero(is_incomplete)]):
            part, offsets = rows[own], None if draws.offsets is None else draws.offsets[:, own]
            for some, terms in _chunks(part, draws._replace(offsets=offsets)):
                ratio = self.log_ratio_to_normal(part, terms.distance, some)
                for position, found in zip(terms.positions, terms.log_density + ratio):
                    values[position][own] = found
        return values, 0.0

    def simulate(self, n_rows: int, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        rows = draws.points.simulate(n_rows, rng)
        return rows if draws.offsets is None else rows + draws.offsets

    def draw_factors(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        factors = np.empty((draws.size, len(rows), draws.points.loadings.shape[-1]))
        for some, terms in _chunks(rows, draws):
            factors[terms.positions] = self._draw_factors_and_scales(rows, terms, some, rng)[0]
        return factors

    def draw_missing(self, rows: Array, draws: ParameterDraws, rng: np.random.Generator) -> Array:
        filled, (i, j) = np.tile(rows, (draws.size, 1, 1)), np.nonzero(np.isnan(rows))
        for some, terms in _chunks(rows, draws):
            loadings, uniquenesses, mean = some.points
            factors, scales = self._draw_factors_and_scales(rows, terms, some, rng)
            errors = rng.standard_normal((some.size, len(i))) * np.sqrt(uniquenesses[:, j])
            values = mean[:, j] + np.vecdot(loadings[:, j], factors[:, i]) + scales[:, i] * errors
            if some.offsets is not None:
                values += some.offsets[:, i, j]
            filled[terms.positions[:, None], i, j] = values
        return filled

    def _draw_factors_and_scales(
        self, rows: Array, terms: RowTerms, draws: ParameterDraws, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        normal = rng.standard_normal(terms.location.shape)
        scales = self.draw_scales(rows, terms.distance, draws, rng)
        return np.matvec(terms.root, terms.location + scales[..., None] * normal), scales

    def discrepancies(
        self, rows: Array, draws: ParameterDraws, rng: np.random.Generator
    ) -> Discrepancies:
        """A pair's residual is its entry of Σ⁻¹(S − Σ)Σ⁻¹, scaled as a partial correlation."""
        (n, p), seen, of_data = rows.shape, ~np.isnan(rows), stack_of_rows(rows)
        pairs = np.triu_indices(p, 1)
        n_together = np.maximum((of_data.observed.T * of_data.counts @ of_data.observed)[pairs], 1)
        is_modelled = ~np.isin(pairs, draws.covariates).all(axis=0)  # two covariates are given
        largest, sums = np.empty((draws.size, 2)), np.empty((3, draws.size, 2))
        total, of_covariates = np.zeros(len(n_together)), _covariate_distances(rows, draws)
        for i in range(draws.size):
            draw, point = draws.take(slice(i, i + 1))._replace(offsets=None), draws.points.take(i)
            spread = point.precisions() ** -0.5
            replicate = np.where(seen, self.replicate(rows, draw, rng)[0], np.nan)
            about_one_mean = rows if draws.offsets is None else rows - draws.offsets[i]
            for j, values in [(DATA, about_one_mean), (REPLICATE, replicate)]:
                stack = of_data._replace(values=np.nan_to_num(values))
                distances = terms_at(values, point).distance - of_covariates
                score = score_matrix(self.weighted(stack, values, distances, draw), point)
                residuals = (score * np.outer(spread, spread))[pairs] * is_modelled * n / n_together
                z = residuals * np.sqrt(n_together)
                largest[i, j] = np.abs(z).max(initial=0)
                sums[:, i, j] = z @ z, distances.sum(), distances @ distances
                if j == DATA:
                    total += residuals
        mean = total / draws.size
        return Discrepancies(largest, sums, mean, mean * np.sqrt(n_together))


def _chunks(rows: Array, draws: ParameterDraws) -> Iterator[tuple[ParameterDraws, RowTerms]]:
    """A run of the draws at a time, with the normal distribution's terms for the rows."""
    of_covariates = _covariate_distances(rows, draws)
    for terms in row_terms(rows, draws.points, draws.offsets):
        yield draws.take(terms.positions), terms._replace(distance=terms.distance - of_covariates)


def _covariate_distances(rows: Array, draws: ParameterDraws) -> Array | float:
    """The covariates' part (n,) of the distances. Their moments are the same in every draw."""
    if not draws.covariates:
        return 0.0
    return terms_at(draws.only_covariates(rows), draws.points.take(0)).distance


@dataclass(frozen=True)
class NormalDistribution(ScaleMixture):
    """Rows from N(μ, Σ)."""

    def log_likelihood(self, stack: Stack, rows: Array | None, draws: ParameterDraws) -> Array:
        return log_likelihood_parts(stack, draws.points).sum(axis=0)

    def explain_kurtosis(
        self, ratio: float, model: FactorModel, from_refit: Callable[[], Array]
    ) -> Kurtosis:
        widths = from_refit()
        if not widths.size:  # elliptical theory gives the ratios for a correlation and a variance
            widths = np.sqrt([ratio, max(3 * ratio - 1, 0) / 2])
        typical, most = float(np.median(widths)), float(widths.max())
        width = "These intervals are about right"
        if most >= NOTICEABLE_RATIO:
            width = (
                f"These intervals are too narrow: they should typically be {typical:.2f} times as "
                f"wide, and at most {most:.2f} times"
            )
        elif typical <= 1 / NOTICEABLE_RATIO:
            width = f"These intervals are too wide: they need be only {typical:.2f} times as wide"
        remedy = f"{ROBUST_CALL} allows for light tails"
        if ratio >= 1:
            remedy = f"To allow for heavy tails, use fa.sample(data, {_student_call(model)})"
        return Kurtosis(
            f"{describe_tails(ratio)} Robust intervals are typically {typical:.2f} times as wide.",
            f"The data are not multivariate normal: their kurtosis is {ratio:.2f} times the "
            f"expected value (p < {CHECK_LEVEL}). {width}. {remedy}.",
            typical,
            most,
        )


def describe_tails(ratio: float) -> str:
    return (
        f"The data have {'heavier' if ratio > 1 else 'lighter'} tails than the model implies: "
        f"their kurtosis is {ratio:.2f} times the expected value."
    )


def _student_call(model: FactorModel) -> str:
    """The same model in the t family, as a user would write it."""
    definition = "text" if model.is_text else "pattern"
    if isinstance(model.definition, int):
        definition = str(model.definition)
    student = replace(model, family="student")
    options = [
        f"{field.name}={getattr(student, field.name)!r}"
        for field in fields(student)[1:]
        if getattr(student, field.name) != field.default
    ]
    return f"fa.FactorModel({', '.join([definition, *options])})"
