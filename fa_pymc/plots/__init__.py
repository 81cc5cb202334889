"""Figures. Each returns an ArviZ `PlotCollection`, in the current Matplotlib style.

Pass `ax=` to draw into a figure of your own, or into a panel of one of ArviZ's.
"""

from fa_pymc.plots.estimates import comparison, intervals, loadings, prior, scree
from fa_pymc.plots.identification import directions, orbit, profile, ridge, solutions, spectrum
from fa_pymc.plots.paths import path_diagram

__all__ = [
    "comparison",
    "directions",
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
