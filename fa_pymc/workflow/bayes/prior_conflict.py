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
from scipy.special import chdtri

from fa_pymc import display, progress
from fa_pymc.data.arrays import Array
from fa_pymc.families.distribution import ParameterDraws
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.table_variables import parameter_labels
from fa_pymc.workflow.fitting.fit import fit_model
from fa_pymc.workflow.fitting.result import Fit

LEVEL = 0.005  # strict, since every posterior is checked
N_DRAWS = 400  # the mean deviance then has a Monte Carlo error of about √(q / 200)


def prior_conflict(read: Posterior) -> str:
    """Sentences on a conflict; empty if there is none, or if the priors or the data are unknown."""
    if read.is_adopted or (fit := _fit_without_priors(read)) is None:
        return ""
    read = read.thinned(-(-N_DRAWS // read.shape[0]))
    at_mean = {name: values.mean(axis=0, keepdims=True) for name, values in read.own.items()}
    centers = [_center(points).as_batch() for points in read.points]
    estimates = [fit.points.take(group).as_batch() for group in range(len(read.groups))]
    own_estimates = read.distribution.own_estimates(fit.estimate)
    of_draws = _mean_log_likelihood(read, fit, read.points, read.own)
    at_center = _mean_log_likelihood(read, fit, centers, at_mean)
    at_fit = _mean_log_likelihood(read, fit, estimates, own_estimates)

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
    model = read.fitted_model
    if read.priors.cross_loading_scale and not (read.group_dims or len(read.correlated)):
        model = replace(model, definition=model.n_factors)  # every loading is free
    with warnings.catch_warnings(), progress.silenced():
        warnings.simplefilter("ignore")  # sampling has said all that there is to say of the data
        return None if read.data is None else fit_model(read.data, model, rotation=None)


def _center(draws: Point) -> Point:
    """A point with as many factors whose μ and Σ are near the draws' means, in any orientation."""
    size, p, k = draws.loadings.shape
    side_by_side = draws.loadings.transpose(1, 0, 2).reshape(p, size * k) / np.sqrt(size)
    axes, lengths, _ = np.linalg.svd(side_by_side, full_matrices=False)
    loadings = (axes * lengths)[:, :k]
    uniquenesses = draws.variances().mean(axis=0) - np.vecdot(loadings, loadings)
    return Point(loadings, uniquenesses, draws.mean.mean(axis=0))


def _mean_log_likelihood(
    read: Posterior, fit: Fit, points: list[Point], own: dict[str, Array]
) -> float:
    """The standardised data's log-likelihood, averaged over a batch of each group's points."""
    distribution, total = read.distribution, 0.0
    for group, stack in enumerate(fit.data.stacks):
        rows = None
        if read.rows is not None:
            in_units = read.rows[read.row_groups == group]
            rows = distribution.standardize(in_units, read.center, read.scale)
        total += distribution.log_likelihood(stack, rows, ParameterDraws(points[group], own)).mean()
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
