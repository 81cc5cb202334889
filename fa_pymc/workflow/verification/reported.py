"""From the user's data to the user's result, without any step between."""

from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import Observations
from fa_pymc.workflow.verification.comparison import Findings, worst
from fa_pymc.workflow.verification.witness import Testimony, Witness


def witnesses_of(seen: Observations) -> list[Witness]:
    """One for each group: on its raw rows if there are any, and else on its moments as given."""
    groups = seen.moments.groups.values()
    if seen.rows is None:
        return [Witness(moments.rows, moments.blocks) for moments in groups]
    rows = seen.rows.to_numpy()
    if len(groups) == 1:
        return [Witness(rows)]
    return [Witness(rows[seen.row_groups == group]) for group in range(len(groups))]


def check_reported(fits: list[Fit], witnesses: list[Witness]) -> Findings:
    """Each fit's log-likelihood, against the witnesses' for the μ and Σ that it shows its user."""
    errors = []
    for fit in fits:
        views = list(fit.groups.values()) or [fit]
        parts = [
            witness.log_likelihood(view.mean.to_numpy(), view.covariance.to_numpy())
            for view, witness in zip(views, witnesses)
        ]
        errors.append(Testimony.total(parts).error_of(fit.log_likelihood))
    return Findings(values={"the reported fits": worst(errors)})
