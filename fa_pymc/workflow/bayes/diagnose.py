"""Whether a posterior's chains can be trusted, and if not, the likely cause."""

from dataclasses import dataclass

import xarray as xr

from fa_pymc import display
from fa_pymc.data import limits
from fa_pymc.model.sampler.mixing import SEPARATE_MODES, assess_mixing
from fa_pymc.spec.point import Point
from fa_pymc.workflow.bayes.posterior import Posterior
from fa_pymc.workflow.identification.identify import identify

SHORT_RUN, SHORT_TUNING = 400, 100  # draws in all, and tuning steps, too few to judge a model by


@dataclass(frozen=True, repr=False)
class Diagnostics(display.Printable):
    """Convergence, judged on ΛΛᵀ and ψ, which no rotation or alignment changes.

    Attributes
    ----------
    ok : bool
    divergences : int
    ess, rhat : float
        The least bulk ESS and the largest R-hat among the 24 entries that mix most slowly.
    verdict : str
        A sentence, with the likely cause of any trouble.
    """

    ok: bool
    divergences: int
    ess: float
    rhat: float
    verdict: str

    def __str__(self) -> str:
        return display.paragraphs([self.verdict])


def diagnose(posterior: xr.DataTree) -> Diagnostics:
    """Check the chains of a posterior from `sample`."""
    read, stats = Posterior.read(posterior), posterior.sample_stats
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    by_chain = [Point(*map(read.by_chain, points)) for points in read.points]
    mixing = assess_mixing(by_chain, divergences)
    common = "ΛΦΛᵀ" if read.model.is_text else "ΛΛᵀ"
    figures = (
        f"{display.count(divergences, 'divergence')}, least ESS {mixing.ess:.0f} of "
        f"{mixing.n_draws:,} draws, largest R-hat {mixing.rhat:.3f}, over {common} and ψ"
    )
    if mixing.ok:
        verdict = f"The chains mixed well: {figures}."
    else:
        verdict = f"The chains did not mix well: {figures}. {_cause(posterior, read, mixing.rhat)}"
    return Diagnostics(mixing.ok, divergences, mixing.ess, mixing.rhat, verdict)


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
        return "They sit in different modes, as when there are too few factors: see fit().optima."
    if len(read.names) <= limits.DENSE_VARIABLES:
        found = identify(tree)
        if found.overfactored:
            return f"A surplus factor is the likely cause: the draws support {found.n_supported}."
        if loose := display.listing(found.unidentified + found.weak):
            return f"The likely cause is a ridge that involves {loose}: see identify."
    return "The posterior is far from Gaussian, as with few rows: raise draws, or firm the priors."
