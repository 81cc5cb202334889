"""Where posterior and prior draws lie along the directions that are weakly or not identified.

A ridge is curved, so a straight projection on its tangent would mix the place along it with the
distance from it. But among solutions with the same moments, one term that moves along the ridge
tells the place exactly. So each direction is measured by such a term.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fa_pymc import display
from fa_pymc.data.arrays import Array

PRIOR_DRAWS = 4000
QUANTILES = (0.05, 0.5, 0.95)  # not moments, which a prior may lack
N_BINS = 12  # for the overlap; with many more, Monte Carlo error alone would lower it
SAME_DISTRIBUTION = 0.8  # the overlap of two normals whose means are half an sd apart
MOVES = 1e-4  # of the largest change along a direction: less is rounding
SAME_ORDER = 1 - 1e-9  # the rank correlation of a term with a function of itself
MOST_FINDINGS = 5
VARIANCE_WEIGHT = 0.5  # a variance changes up to twice as fast as a loading, and may turn back
AS_STATED = " (unstandardised)"
NOTHING_OPEN = (
    "No direction is unidentified or weakly identified. Name the parameter or variable to follow."
)

type Draws = Any  # a DataArray (chain, draw, term), whose class would load xarray


@dataclass(frozen=True, eq=False)
class Projection:
    """The draws of terms that no choice of signs or rotation changes, and how directions move them.

    Attributes
    ----------
    draw_posterior, draw_prior : callable
        They give the draws, which are costly. The second gives None if the prior is unknown.
    changes : DataFrame (terms, directions)
        In units that make the terms comparable.
    preference : Series
        What each term's changes are multiplied by, when one is chosen to measure a direction.
    is_exact : tuple of bool
        For each direction, whether the likelihood is constant along it.
    """

    draw_posterior: Callable[[], Draws]
    draw_prior: Callable[[], Draws | None]
    changes: pd.DataFrame
    preference: pd.Series
    is_exact: tuple[bool, ...]
    standardizes: bool = False  # whether the terms are standardised, unless they say otherwise
    why_no_prior: str = ""  # if the prior is known and proper, and yet has no draws

    @cached_property
    def posterior(self) -> Draws:
        return self.draw_posterior()

    @cached_property
    def prior(self) -> Draws | None:
        return self.draw_prior()

    @cached_property
    def leads(self) -> list[str]:
        """The term that measures each direction. Together they tell any two places apart."""
        weighted = self._relative_changes.mul(self.preference, axis=0)
        return list(weighted.index[leading_rows(weighted.to_numpy())])

    def places(self, group: str = "posterior") -> Draws:
        """The positions (chain, draw, direction) of the "posterior" or the "prior" draws."""
        if group not in ("posterior", "prior"):
            raise ValueError(f"group must be 'posterior' or 'prior'; got {group!r}.")
        draws = getattr(self, group)
        if draws is None:
            reason = self.why_no_prior or "it is unknown or flat"
            raise ValueError(f"Draws from the prior are not available: {reason}.")
        return draws.sel(term=self.leads).rename(term="direction").rename("place")

    def moves(self, term: str) -> list[int]:
        """The directions that move a term."""
        changes = self._relative_changes.reindex([term]).abs()
        return np.flatnonzero(changes.to_numpy() > MOVES).tolist()

    def is_standardized(self, term: str) -> bool:
        return self.standardizes and not term.endswith(AS_STATED)

    def partner(self, term: str, draws: Draws) -> str:
        """What trades off against a term: of those that move with it, the most correlated."""
        terms = self.posterior["term"]
        ranks = pd.DataFrame(
            self.posterior.to_numpy().reshape(-1, len(terms)), columns=terms
        ).rank()
        ranks = ranks.loc[:, (ranks.std() > 0) & (ranks.columns != term)]
        strength = ranks.corrwith(pd.Series(np.ravel(draws)).rank()).abs()
        strength = strength.where(strength < SAME_ORDER, MOVES) * self.preference.clip(MOVES**2)
        strength += (self._relative_changes.iloc[:, self.moves(term)].abs() > MOVES).any(axis=1)
        if strength.isna().all():
            raise ValueError(f"No other term varies, so there is nothing to plot {term} against.")
        return str(strength.idxmax())

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """For each direction, both distributions' medians and 90% intervals, and their overlap."""
        ends = [f"{{}}{end}" for end in ("_lower", "", "_upper")]
        columns = [end.format(group) for group in ("prior", "posterior") for end in ends]
        frame = pd.DataFrame(np.nan, self.leads, [*columns, "overlap"]).rename_axis("direction")
        for term in self.leads:
            posterior = np.ravel(self.posterior.sel(term=term))
            frame.loc[term, columns[3:]] = np.quantile(posterior, QUANTILES)
            if self.prior is not None:
                prior = np.ravel(self.prior.sel(term=term))
                frame.loc[term, columns[:3]] = np.quantile(prior, QUANTILES)
                frame.loc[term, "overlap"] = overlap(prior, posterior)
        widths = frame[columns[2::3]].to_numpy() - frame[columns[::3]].to_numpy()
        return frame.assign(spread_to_prior=widths[:, 1] / widths[:, 0])

    @property
    def findings(self) -> list[str]:
        """What the data added along each direction, as sentences."""
        found = []
        for (term, row), is_exact in zip(self.comparison.iterrows(), self.is_exact):
            along = f"Along {display.visible(term)},"
            if row["overlap"] >= SAME_DISTRIBUTION:
                found.append(
                    f"{along} the posterior is nearly the prior (overlap {row['overlap']:.2f}). "
                    "The data add little information."
                )
            elif is_exact:
                found.append(
                    f"{along} the data determine only where the ridge lies and ends. Within that "
                    "range the result depends on the prior, however large N is."
                )
            elif row["overlap"] < SAME_DISTRIBUTION:  # it is NaN if the prior is unknown
                found.append(
                    f"{along} the data add some information (overlap {row['overlap']:.2f} with "
                    "the prior), but identification is weak. Check the result under other priors."
                )
        return found[:MOST_FINDINGS]

    def presentation(self) -> list[display.Part]:
        if not self.leads:
            return []
        known = self.comparison.dropna(axis=1, how="all")
        frame = known.filter(["prior", "posterior", "overlap", "spread_to_prior"])
        frame = frame.rename(columns={"spread_to_prior": "width / the prior's"})
        scale = ", standardised" if all(map(self.is_standardized, self.leads)) else ""
        caption = f"Parameters that are weakly or not identified{scale}: medians and 90% intervals"
        return [
            display.Table.unitless(caption, frame, most=12).with_intervals(known),
            *self.findings,
        ]

    @property
    def _relative_changes(self) -> pd.DataFrame:
        return self.changes / self.changes.abs().max().clip(lower=np.finfo(float).tiny)


def first_open(found: Any) -> Any:
    """The direction to follow by default, of any result of `identify`."""
    if not found.open_directions:
        raise ValueError(NOTHING_OPEN)
    return found.open_directions[0]


def leading_rows(changes: Array) -> Array:
    """For each column, the row that it moves most once the other columns' rows are held.

    These are the pivots of Gaussian elimination with complete pivoting.
    """
    rest, leads = changes.copy(), np.full(changes.shape[1], -1)
    for _ in leads:
        sizes = np.abs(rest)
        sizes[leads[leads >= 0]] = sizes[:, leads >= 0] = -1
        row, column = np.unravel_index(sizes.argmax(), sizes.shape)
        leads[column] = row
        if rest[row, column]:
            rest -= np.outer(rest[:, column], rest[row] / rest[row, column])
    return leads


def overlap(first: Array, second: Array) -> float:
    """The area that two samples' densities share, on bins that hold equal shares of both."""
    inner = np.linspace(0, 1, N_BINS + 1)[1:-1]
    edges = np.union1d(np.quantile(first, inner), np.quantile(second, inner))
    shares = [
        np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1) / len(draws)
        for draws in (first, second)
    ]
    return float(np.minimum(*shares).sum())
