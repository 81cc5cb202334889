"""Whether the priors hold a posterior away from the parameters that the data prefer.

The deviance of a draw is twice its shortfall in log-likelihood from the maximum. Its posterior mean
is the deviance at the posterior's centre, plus the effective number of parameters (Spiegelhalter et
al., 2002). Of the model's q parameters, the priors determine the other m. If the priors agree with
the data, the deviance at the centre is at most about chi-square on m degrees of freedom, however
tight they are. So the mean deviance exceeds q by no more than that chi-square exceeds m.
"""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import chdtri

from fa_pymc import display, progress
from fa_pymc.data.arrays import Array
from fa_pymc.families.ordinal.gibbs.likelihood import row_log_likelihoods
from fa_pymc.gaussian.likelihood import evaluate
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.rows import GroupRows
from fa_pymc.workflow.bayes.sampled_data import sampled_data
from fa_pymc.workflow.bayes.table_variables import parameter_labels
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit
from fa_pymc.workflow.observations import observe
from fa_pymc.workflow.ordinal.posterior import OrdinalPosterior

LEVEL = 0.005  # strict, since every posterior is checked
N_DRAWS = 400  # the mean deviance then has a Monte Carlo error of about √(q / 200)


def prior_conflict(read: Posterior) -> str:
    """Sentences on a conflict; empty if there is none, or if the priors or the data are unknown."""
    if read.is_adopted or (fit := _fit_without_priors(read)) is None:
        return ""
    read = read.thinned(-(-N_DRAWS // read.shape[0]))
    nu, cuts = read.nu, None if read.coding is None else OrdinalPosterior(read).cuts
    of_draws = _log_likelihoods(read, fit, read.points, nu, cuts).mean()
    at_center = _log_likelihoods(
        read,
        fit,
        [_center(points).as_batch() for points in read.points],
        None if nu is None else nu.mean(keepdims=True),
        None if cuts is None else cuts.mean(axis=0, keepdims=True),
    ).item()
    at_fit = _log_likelihoods(
        read,
        fit,
        [fit.points.take(group).as_batch() for group in range(len(read.groups))],
        None if nu is None else np.array([fit.nu]),
        fit.problem.objective.statistics.margins.cuts[None] if fit.ordinal else None,
    ).item()

    n_parameters = fit.family.count_parameters(fit.estimate)
    deviance = 2 * (at_fit - of_draws)
    n_determined = np.clip(n_parameters - 2 * (at_center - of_draws), 1, n_parameters)
    # As in Bartlett's correction: each variable is a regression with k + 2 parameters in a group.
    size = read.n_obs / len(read.groups)
    expected = n_parameters * size / max(size - read.model.n_factors - 2, 1)
    if deviance - expected <= chdtri(n_determined, LEVEL) - n_determined:
        return ""
    return (
        f"A prior is in conflict with the data: the draws' deviance from the fit without priors "
        f"averages {deviance:.0f}, where about {expected:.0f} is expected. "
        f"{_largest_shift(read, fit)} Widen the priors, or report that the result depends on them."
    )


def _fit_without_priors(read: Posterior) -> Fit | None:
    """The model's fit to the data that were sampled; None if the tree no longer has those."""
    model = replace(read.model, ordinal=False if read.coding is None else read.coding.ordinal)
    if read.priors.cross_loading_scale and not (read.group_dims or len(read.correlated)):
        model = replace(model, definition=model.n_factors)  # every loading is free
    with warnings.catch_warnings(), progress.silenced():
        warnings.simplefilter("ignore")  # sampling has said all that there is to say of the data
        data = sampled_data(read)
        if data is not None and (model.is_student or read.coding is not None):  # they need rows
            rows = pd.DataFrame(read.rows, columns=list(read.names))
            if read.group_dims:
                rows[model.group] = [read.groups[group] for group in read.row_groups]
            data = observe(rows, model).moments
        if data is None or (data.pooled.names, data.labels) != (read.names, read.groups):
            return None
        return fit_model(data, model, rotation=None)


def _center(draws: Point) -> Point:
    """A point with as many factors whose μ and Σ are near the draws' means, in any orientation."""
    size, p, k = draws.loadings.shape
    side_by_side = draws.loadings.transpose(1, 0, 2).reshape(p, size * k) / np.sqrt(size)
    axes, lengths, _ = np.linalg.svd(side_by_side, full_matrices=False)
    loadings = (axes * lengths)[:, :k]
    uniquenesses = draws.variances().mean(axis=0) - np.vecdot(loadings, loadings)
    return Point(loadings, uniquenesses, draws.mean.mean(axis=0))


def _log_likelihoods(
    read: Posterior, fit: Fit, points: list[Point], nu: Array | None, cuts: Array | None
) -> Array:
    """Of all the data (s,) on the standardised scale, for a batch of points in each group."""
    if cuts is not None:
        return row_log_likelihoods(OrdinalPosterior(read).rows, points[0], cuts)[0].sum(axis=1)
    total = np.zeros(len(points[0].mean))
    for group, own in enumerate(points):
        if nu is None:
            total += [evaluate(fit.data.stacks[group], own.take(i))[0] for i in range(len(total))]
        else:
            rows = read.require_rows("The t likelihood")[read.row_groups == group]
            for terms in GroupRows(group, slice(None), rows, None, nu).terms(own):
                total[terms.positions] += terms.log_density.sum(axis=1)
    return total


def _largest_shift(read: Posterior, fit: Fit) -> str:
    """A sentence on the quantity that is the most posterior standard deviations from the fit's."""
    if read.model.is_text and read.table is not None and not read.table.is_cross_loading.any():
        names, estimates = parameter_labels(read.table), fit.values[fit.stated.first_cells]
        draws = read.variable("parameters", "parameter")
    else:  # what no rotation changes
        places = [f" in {group}" if read.group_dims else "" for group in read.groups]
        names = [
            f"the {quantity} of {name}{place}"
            for quantity in ("communality", "uniqueness")
            for place in places
            for name in read.names
        ]
        estimates = np.concatenate([fit.communalities, fit.uniquenesses])
        parts = [read.by_group(name, "indicator") for name in ("communalities", "uniquenesses")]
        draws = np.hstack(parts).reshape(read.size, -1)
    medians, spreads = np.median(draws, axis=0), draws.std(axis=0)
    worst = np.argmax(np.abs(medians - estimates) / np.where(spreads > 0, spreads, np.inf))
    return (
        f"The largest shift is in {display.visible(names[worst])}, from {estimates[worst]:.3g} "
        f"without priors to {medians[worst]:.3g}."
    )
