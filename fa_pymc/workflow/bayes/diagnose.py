"""Whether a posterior's chains can be trusted, and whether its priors conflict with the data."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.model.sampler.mixing import SEPARATE_MODES, Mixing, assess_mixing
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.layout import DRAWS
from fa_pymc.workflow.bayes.modes import judge_modes, mode_labels, mode_table
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.bayes.prior_conflict import prior_conflict
from fa_pymc.workflow.identification.identify import identify

SHORT_RUN, SHORT_TUNING = 400, 100  # draws in all, and tuning steps, too few to judge a model by
ROUGHLY_AGREED = 1.1  # with a larger R-hat, draws may be far from the fit for want of mixing


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics(display.Printable):
    """Convergence, judged on ΛΛᵀ and on every parameter that no rotation or alignment changes.

    Attributes
    ----------
    ok : bool
        Whether the chains mixed well. One chain does not pass, since there is none to compare it
        with. A `prior_conflict` is no fault of the chains.
    divergences : int
    ess, rhat : float
        The least bulk ESS and the largest R-hat among the 24 entries that mix most slowly. With
        separate modes, they are those within the mode that mixes worst. A single chain's R-hat
        compares its halves.
    verdict : str
        Sentences, with the likely cause of any trouble.
    prior_conflict : str
        The verdict's sentences on priors that hold the posterior further from the fit without
        priors than chance explains; otherwise empty. It is not checked for adopted draws, for
        chains that disagree, or if the posterior does not hold its data.
    modes : DataFrame
        A row for each separate mode, heaviest first: its posterior `weight`, the Monte Carlo
        `error` of that, and its `share` of the draws.
    """

    ok: bool
    divergences: int
    ess: float
    rhat: float
    verdict: str
    prior_conflict: str
    modes: pd.DataFrame

    def presentation(self) -> list[display.Part]:
        return [self.verdict]


def diagnose(posterior: xr.DataTree) -> Diagnostics:
    """Check the chains of a posterior from `sample`, and its priors against the data."""
    read, labels = Posterior.read(posterior), mode_labels(posterior)
    mixing = mixing_of(read)
    figures = (
        f"{display.count(mixing.divergences, 'divergence')}, least ESS {mixing.ess:.0f} of "
        f"{mixing.n_draws:,} draws, largest R-hat {mixing.rhat:.3f}, over "
        f"{'ΛΦΛᵀ' if read.model.is_text else 'ΛΛᵀ'}, ψ and the other parameters"
    )
    if labels is not None:
        figures += ", within the mode that mixes worst"
    is_compared = read.shape[0] > 1
    if posterior.posterior.attrs.get("sampler") == "Laplace":
        verdict = (
            "Laplace's approximation has no chains to check. Judge it by its Pareto k, "
            f"{posterior.posterior.attrs['pareto_k']:.2f}, or use sample."
        )
    elif not mixing.ok:
        verdict = f"The chains did not mix well: {figures}. {_cause(posterior, read, mixing.rhat)}"
    elif is_compared:
        verdict = f"The chains mixed well: {figures}."
    else:
        verdict = (
            f"One chain cannot show convergence, though its halves agree: {figures}. Run at least "
            "two chains."
        )
    conflict = prior_conflict(read) if mixing.rhat <= ROUGHLY_AGREED else ""
    has_all_modes, of_modes = judge_modes(posterior)
    sentences = [verdict, of_modes] if has_all_modes else [of_modes, verdict]
    return Diagnostics(
        ok=mixing.ok and is_compared and has_all_modes,
        divergences=mixing.divergences,
        ess=mixing.ess,
        rhat=mixing.rhat,
        verdict=" ".join(filter(None, [*sentences, conflict])),
        prior_conflict=conflict,
        modes=mode_table(posterior),
    )


def mixing_of(read: Posterior) -> Mixing:
    """Of all the posterior's variables, but for those that depend on the factors' orientation."""
    draws, stats = read.tree.posterior.to_dataset(), read.tree.sample_stats
    # The points stand for the first five. In an exploratory model the others are not identified.
    left_out = ["loadings", "loadings_raw", "communalities", "uniquenesses", "mean"]
    if read.model.is_exploratory:
        left_out += ["factor_correlation", "factor_mean", "factor_sd", "parameters"]
    others = [np.empty((*read.shape, 0))]
    for variable in draws.drop_vars(left_out, errors="ignore").values():
        if set(DRAWS) <= set(variable.dims):
            values = variable.transpose(*DRAWS, ...).to_numpy().reshape(*read.shape, -1)
            is_padding = np.isnan(values).all(axis=(0, 1))  # where an item has fewer thresholds
            others.append(values[..., ~is_padding])
    return assess_mixing(
        [Point(*map(read.by_chain, points)) for points in read.points],
        divergences=int(stats["diverging"].sum()) if "diverging" in stats else 0,
        modes=mode_labels(read.tree),
        others=np.dstack(others),
    )


def _cause(tree: xr.DataTree, read: Posterior, rhat: float) -> str:
    tuning = tree.posterior.attrs.get("tuning_steps", SHORT_TUNING)
    if read.size < SHORT_RUN or tuning < SHORT_TUNING:
        return "The run is short: raise draws and tune."
    if np.isnan(rhat):
        return "Some draws are not finite, or do not vary, so there is no R-hat."
    if read.model.is_text:
        return (
            "The model is probably not identified, or has rival solutions: see identify and "
            "fit().optima."
        )
    if read.pattern is not None and read.model.is_exploratory:
        return (
            "The loadings' scales hold the rotation only weakly: widen their contrast, or use one."
        )
    if read.pattern is not None:
        return "The zero pattern probably splits or bends the posterior: compare without it."
    if rhat > SEPARATE_MODES:
        return "They sit in modes that the fit did not find, as when there are too few factors."
    if len(read.names) <= limits.DENSE_VARIABLES:
        found = identify(tree)
        if found.overfactored:
            return f"A surplus factor is the likely cause: the data support {found.n_supported}."
        if loose := display.listing(found.unidentified + found.weak):
            return f"The likely cause is a ridge that involves {loose}: see identify."
    return "The posterior is far from Gaussian, as with few rows: raise draws, or firm the priors."
