"""Figures. Each returns an ArviZ `PlotCollection`, in the current Matplotlib style.

Pass `ax=` to draw into a figure of your own, or into a panel of one of ArviZ's.
"""

from fa_pymc.plots.choice import comparison, scree
from fa_pymc.plots.draws import orbit, ridge
from fa_pymc.plots.equivalents import solutions
from fa_pymc.plots.estimates import intervals, loadings
from fa_pymc.plots.identification import profile, spectrum
from fa_pymc.plots.paths import path_diagram
from fa_pymc.plots.priors import prior

__all__ = [
    "comparison",
    "intervals",
    "loadings",
    "orbit",
    "path_diagram",
    "prior",
    "profile",
    "ridge",
    "scree",
    "solutions",
    "spectrum",
]
