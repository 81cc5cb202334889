"""A fit in words, around its tables."""

import re
from itertools import product
from typing import Self

import pandas as pd

from fa_pymc import display
from fa_pymc.data.dropout import describe_dropout
from fa_pymc.display import Part
from fa_pymc.inference.few_clusters import fewer_than_parameters, too_few_clusters
from fa_pymc.spec.priors import can_rotate
from fa_pymc.workflow.fitting import rivals, tables
from fa_pymc.workflow.fitting.fitted_model import INTRACLASS, FittedModel
from fa_pymc.workflow.fitting.latent_means import explained, latent_means, means_table
from fa_pymc.workflow.markers import misleading_markers
from fa_pymc.workflow.prior_bounds import pressed_bounds


class Summary(str):
    """A string that shows itself unquoted, and in a notebook with its tables as HTML."""

    parts: list[Part]

    @classmethod
    def of(cls, parts: list[Part]) -> Self:
        summary = cls(display.as_text(parts))
        summary.parts = parts
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return display.as_html(self.parts)


def orientation(fit: FittedModel) -> str:
    if fit.stated.regressions:
        return "with regressions" if fit.n_factors else "a path model"
    if fit.model.is_text:
        return "confirmatory"
    if not fit.model.is_exploratory:
        return "with a zero pattern"
    if not can_rotate(fit.model, fit.priors):
        return "oriented by its priors"
    if fit.n_factors < 2:  # which have no rotations
        return "exploratory"
    return "unrotated" if fit.rotation is None else f"{fit.rotation.method} rotation"


def method(fit: FittedModel) -> str:
    estimator = fit.family.estimator(fit.estimate)
    return f"{estimator}, {display.count(fit.n_factors, 'factor')}, {orientation(fit)}"


def heading(fit: FittedModel) -> str:
    return f"{method(fit)}: {fit.describe_data()}"


def _heading_lines(fit: FittedModel) -> list[str]:
    """A long heading is broken between its clauses."""
    if len(heading(fit)) <= display.SENTENCE_WIDTH:
        return [heading(fit)]
    return [f"{method(fit)}:", *re.split("(?<=;) ", fit.describe_data())]


def solution_notes(fit: FittedModel) -> list[str]:
    """Notes on the solution, for any objective. Failure to converge always comes first."""
    found = []
    if not fit.converged:
        remedy = "Try fewer factors, a higher lower bound on the uniquenesses, or priors."
        if fit.stated.has_feedback:
            remedy = (
                "A feedback loop may have no maximum at finite paths if its instruments are weak. "
                "Give each variable in it a strong predictor of its own, or drop one of its paths."
            )
        found.append(
            f"NOT CONVERGED: the score equations do not hold (largest scaled score "
            f"{display.magnitude(fit.stationarity)}), so these are not estimates. {remedy}"
        )
    if fit.df < 0 and not fit.stated.is_cross_loading.any():
        found.append(
            f"Too few degrees of freedom ({fit.df}): the model is not identified, and other "
            "estimates fit equally well."
        )
    found += rivals.notes(fit)
    if fit.priors is not None:
        found += pressed_bounds(fit.stated, fit.priors, fit.values[None])
    if fit.heywood:
        groups = [fit.data.labels[g] for g in fit.shown_groups if fit.on_floor[g].any()]
        where = f" See {'group' if len(groups) == 1 else 'groups'} {display.listing(groups)}."
        found.append(
            f"Heywood case: the uniqueness of {display.listing(fit.heywood)} is at its lower "
            f"bound, {display.figure(fit.problem.floor)} of the variance."
            + (where if len(groups) < len(fit.shown_groups) else "")
        )
    for names in fit.singular:
        found.append(
            f"Boundary solution: the covariance matrix of {display.listing(names)} is singular, as "
            "when a correlation is 1. The data do not tell them apart: merge them, or drop one."
        )
    return found


def marker_notes(fit: FittedModel) -> list[str]:
    return misleading_markers(fit.stated, fit.values[None])


def dropout_notes(fit: FittedModel) -> list[str]:
    names = fit.family.biasing_means(fit.estimate)
    return [describe_dropout(names)] if names else []


def label_notes(fit: FittedModel) -> list[str]:
    """A note that labels tie the groups together, which is easily overlooked."""
    if not (fit.model.is_text and fit.data.is_grouped):
        return []
    labels = [term.labels[0] for term in fit.model.text.terms if len(term.labels) == 1]
    if not labels:
        return []
    return [
        "In this fit, as in lavaan, a label holds its parameters equal across the groups too: "
        f"{display.listing(dict.fromkeys(labels))}. Write c(…) with a label for each group to let "
        "them differ. In the tests of invariance, a label holds only within each group."
    ]


def predictor_notes(fit: FittedModel) -> list[str]:
    """A note that a covariate is taken as uncorrelated with a factor, which can bias both paths."""
    if not fit.model.covariates:
        return []
    text = fit.model.text
    exogenous = text.exogenous_factors
    pairs = dict.fromkeys(
        f"{factor.rhs} ~~ {column.rhs}"
        for factor, column in product(text.regressions, repeat=2)
        if factor.lhs == column.lhs and factor.rhs in exogenous and column.rhs in text.covariates
    )
    if not pairs:
        return []
    return [
        "As in lavaan, a covariate is taken to be uncorrelated with a factor that nothing "
        "predicts, so neither's path is adjusted for the other. Unless they are uncorrelated by "
        f"design, add {'; '.join(pairs)}."
    ]


def optima(fit: FittedModel) -> pd.DataFrame:
    """The height of each distinct optimum, and the number of starts that led to it."""
    heights, counts = rivals.with_unmet_rivals(fit).T
    heights = heights - fit.estimate.covariate_values.sum()
    name = "log_likelihood" if fit.priors is None else "log_posterior"
    if not fit.family.has_likelihood:
        name, heights = "discrepancy", -2 * heights / fit.estimate.n_obs
    return pd.DataFrame({name: heights, "n_starts": counts.astype(int)})


def notes(fit: FittedModel) -> list[str]:
    found = solution_notes(fit) + dropout_notes(fit) + marker_notes(fit)
    found += label_notes(fit) + predictor_notes(fit)
    heights, counts = optima(fit).to_numpy().T
    if (n_tied := rivals.count_tied(rivals.with_unmet_rivals(fit)[:, 0], fit)) < len(heights):
        gap = display.figure(abs(heights[0] - heights[n_tied]))
        worse = "lower in log density" if fit.family.has_likelihood else "higher in F"
        found.append(
            f"{len(heights)} local optima were found. {counts[0]:.0f} of {fit.n_starts} starts "
            f"reached this one; the next is {gap} {worse}."
        )
    found += fit.data.describe_unasked() + fit.family.notes(fit.estimate)
    found += too_few_clusters(fit.data) + fewer_than_parameters(
        fit.data, fit.n_effective_parameters
    )
    if reason := fit.family.why_unsaturated(fit.estimate):
        found.append(f"The discrepancy and the tests of fit are unavailable: {reason}.")
    if fit.priors is not None:
        found.append(
            f"Priors, standardised: loadings {fit.priors.of_loadings}, "
            f"uniquenesses {fit.priors.of_uniquenesses}."
        )
        found += fit.priors.describe_terms()
    return found


def brief(fit: FittedModel) -> list[Part]:
    return [
        *_heading_lines(fit),
        *([tables.estimates(fit)] if fit.measured else []),
        *_correlations(fit),
        *tables.paths(fit),
        fit.describe_objective(),
        fit.describe_variables(),
        *notes(fit),
    ]


def summary(fit: FittedModel) -> Summary:
    parts: list[Part] = [*_heading_lines(fit), fit.describe_variables(), *notes(fit)]
    if fit.measured:
        parts.append(tables.loadings(fit))
    if fit.n_factors:
        parts += [tables.variance_explained(fit), *_correlations(fit)]
    parts += [*tables.paths(fit), *explained(means_table(latent_means(fit)))]
    if fit.ordinal:
        parts.append(tables.thresholds(fit))
    if fit.moments.clustering is not None:
        frame = fit.intraclass_correlations.to_frame("ICC")
        parts.append(display.Table.unitless(INTRACLASS, frame))
    else:
        parts.append("The observations were taken as independent; for clusters, pass cluster=.")
    indices = fit.indices.at_level(tables.PROB)
    return Summary.of([*parts, fit.describe_objective(), *indices.presentation()])


def _correlations(fit: FittedModel) -> list[Part]:
    return [tables.factor_correlations(fit)] if fit.is_oblique else []
