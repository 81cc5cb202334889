"""A fit in words and tables."""

from typing import Any

from fa_pymc import display
from fa_pymc.spec.priors import can_rotate
from fa_pymc.workflow.fitting import rivals
from fa_pymc.workflow.fitting.indices import why_unsaturated


class Text(str, display.Printable):
    """A string that shows itself unquoted."""

    __repr__ = str.__str__


def orientation(fit: Any) -> str:
    if fit.model.is_text:
        return "confirmatory"
    if not fit.model.is_exploratory:
        return "with a zero pattern"
    if not can_rotate(fit.model, fit.priors):
        return "oriented by its priors"
    return "unrotated" if fit.rotation is None else f"{fit.rotation.method} rotation"


def method(fit: Any) -> str:
    return f"{fit.estimator}, {display.count(fit.n_factors, 'factor')}, {orientation(fit)}"


def heading(fit: Any) -> str:
    return f"{method(fit)}: {fit.describe_data()}"


def standardized_table(fit: Any) -> Any:
    unit = fit.standardized()
    return unit.loadings.assign(communality=unit.communalities, uniqueness=unit.uniquenesses)


def solution_notes(fit: Any) -> list[str]:
    """For any objective. Failure to converge always comes first."""
    found = []
    if not fit.converged:
        found.append(
            f"NOT CONVERGED: the score equations do not hold (largest scaled score "
            f"{fit.stationarity:.1e}), so these are not estimates. Try fewer factors, a higher "
            "min_uniqueness or priors."
        )
    if fit.df < 0 and not fit.stated.is_cross_loading.any():
        found.append(
            f"Too few degrees of freedom ({fit.df}): the model is not identified, and other "
            "estimates fit equally well. identify() says which."
        )
    found += rivals.notes(fit)
    if fit.heywood:
        found.append(
            f"Heywood case: the uniqueness of {display.listing(fit.heywood)} is on the floor, "
            f"{fit.problem.floor:g} of the variance."
        )
    for names in fit.singular:
        found.append(
            f"Boundary solution: the covariance matrix of {display.listing(names)} is singular, as "
            "when a correlation is 1. The data do not tell them apart: merge them, or drop one."
        )
    return found


def notes(fit: Any) -> list[str]:
    found = solution_notes(fit)
    heights, counts = fit.optima.to_numpy().T
    if (n_tied := rivals.count_tied(heights, fit)) < len(heights):
        found.append(
            f"{len(heights)} local optima met. {counts[0]:.0f} of {fit.n_starts} starts reached "
            f"this one; the next is {heights[0] - heights[n_tied]:.3g} lower in log density."
        )
    if unpaired := fit.problem.data.n_unpaired:
        found.append(
            f"{display.count(unpaired, 'pair')} of variables are never observed together. The "
            "degrees of freedom and the residuals leave them out."
        )
    if reason := why_unsaturated(fit.data):
        found.append(f"The discrepancy and the tests of fit are unavailable: {reason}.")
    if fit.priors is not None:
        found.append(
            f"Priors, standardised: loadings {fit.priors.of_loadings}, "
            f"uniquenesses {fit.priors.of_uniquenesses}."
        )
    return found


def brief(fit: Any) -> str:
    scale = "Standardised" if fit.is_standardized else "In the data's units"
    table = display.table(fit.loadings.assign(uniqueness=fit.uniquenesses))
    return _join(
        heading(fit),
        f"{scale}:\n{table}",
        _correlations(fit),
        display.paragraphs([fit.describe_objective(), fit.describe_variables(), *fit.notes]),
    )


def summary(fit: Any) -> Text:
    return Text(
        _join(
            display.paragraphs([heading(fit), fit.describe_variables(), *fit.notes]),
            f"Standardised loadings:\n{display.table(standardized_table(fit), most=500)}",
            f"Variance explained:\n{display.table(fit.variance_explained.T)}" * bool(fit.n_factors),
            _correlations(fit),
            _thresholds(fit),
            f"{fit.describe_objective()}\n{fit.indices}",
        )
    )


def height(fit: Any) -> str:
    bound = (
        ""
        if why_unsaturated(fit.data)
        else f", discrepancy D = {fit.discrepancy:.6f} from the saturated bound"
    )
    return f"Log-likelihood {fit.log_likelihood:.4f}{bound}, {fit.df} degrees of freedom."


def _correlations(fit: Any) -> str:
    return f"Factor correlations:\n{display.table(fit.factor_correlation)}" * fit.is_oblique


def _thresholds(fit: Any) -> str:
    return f"Thresholds:\n{display.table(fit.thresholds, most=500)}" if fit.ordinal else ""


def _join(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
