"""Whether a posterior's chains can be trusted, and if not, the likely cause."""

from dataclasses import dataclass

import pandas as pd
import xarray as xr

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.model.sampler.mixing import SEPARATE_MODES, assess_mixing
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.modes import judge_modes, mode_labels, mode_table
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.identification.identify import identify

SHORT_RUN, SHORT_TUNING = 400, 100  # draws in all, and tuning steps, too few to judge a model by


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics(display.Printable):
    """Convergence, judged on ΛΛᵀ and ψ, which no rotation or alignment changes.

    Attributes
    ----------
    ok : bool
    divergences : int
    ess, rhat : float
        The least bulk ESS and the largest R-hat among the 24 entries that mix most slowly. With
        separate modes, they are those within the mode that mixes worst.
    verdict : str
        A sentence, with the likely cause of any trouble.
    modes : DataFrame
        A row for each separate mode, heaviest first: its posterior `weight`, the Monte Carlo
        `error` of that, and its `share` of the draws.
    """

    ok: bool
    divergences: int
    ess: float
    rhat: float
    verdict: str
    modes: pd.DataFrame

    def presentation(self) -> list[display.Part]:
        return [self.verdict]


def diagnose(posterior: xr.DataTree) -> Diagnostics:
    """Check the chains of a posterior from `sample`."""
    read, stats = Posterior.read(posterior), posterior.sample_stats
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    by_chain = [Point(*map(read.by_chain, points)) for points in read.points]
    labels = mode_labels(posterior)
    mixing = assess_mixing(by_chain, divergences, labels)
    common = "ΛΦΛᵀ" if read.model.is_text else "ΛΛᵀ"
    figures = (
        f"{display.count(divergences, 'divergence')}, least ESS {mixing.ess:.0f} of "
        f"{mixing.n_draws:,} draws, largest R-hat {mixing.rhat:.3f}, over {common} and ψ"
    )
    if labels is not None:
        figures += ", within the mode that mixes worst"
    if mixing.ok:
        verdict = f"The chains mixed well: {figures}."
    else:
        verdict = f"The chains did not mix well: {figures}. {_cause(posterior, read, mixing.rhat)}"
    has_all_modes, of_modes = judge_modes(posterior)
    sentences = [verdict, of_modes] if has_all_modes else [of_modes, verdict]
    return Diagnostics(
        ok=mixing.ok and has_all_modes,
        divergences=divergences,
        ess=mixing.ess,
        rhat=mixing.rhat,
        verdict=" ".join(sentences).strip(),
        modes=mode_table(posterior),
    )


def _cause(tree: xr.DataTree, read: Posterior, rhat: float) -> str:
    tuning = tree.posterior.attrs.get("tuning_steps", SHORT_TUNING)
    if read.size < SHORT_RUN or tuning < SHORT_TUNING:
        return "The run is short: raise draws and tune."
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
            return f"A surplus factor is the likely cause: the draws support {found.n_supported}."
        if loose := display.listing(found.unidentified + found.weak):
            return f"The likely cause is a ridge that involves {loose}: see identify."
    return "The posterior is far from Gaussian, as with few rows: raise draws, or firm the priors."
