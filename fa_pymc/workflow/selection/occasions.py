"""Which factors and indicators of a model are the same ones, measured again."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from fa_pymc.display import count, listing, visible
from fa_pymc.spec.syntax import COVARIANCE, LOADING, Term, plain_spelling
from fa_pymc.spec.terms import Text


@dataclass(frozen=True)
class Occasions:
    """`series` has, for each repeated factor or indicator, its name at each occasion."""

    series: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, waves: Any, text: Text) -> "Occasions":
        """From `invariance`'s `waves`. Indicators correspond in the order of the syntax."""
        if waves is None:
            return cls()
        if isinstance(waves, str) or not np.iterable(waves) or len(waves := list(waves)) < 2:
            raise ValueError(
                "waves needs a factor's name, or a list of names, for each of two or more "
                f"occasions, as in ['before', 'after']; got {waves!r}."
            )
        indicators = text.indicators
        spelled = {plain_spelling(factor): factor for factor in indicators}
        named = [[one] if np.ndim(one) == 0 else list(one) for one in waves]
        if unknown := [
            name for own in named for name in own if plain_spelling(name) not in spelled
        ]:
            raise ValueError(
                f"waves names {listing(unknown)}, but the factors are {listing(indicators)}."
            )
        if len({len(own) for own in named}) > 1 or not named[0]:
            raise ValueError(f"waves needs as many factors at each occasion; got {waves!r}.")
        series = [tuple(spelled[plain_spelling(name)] for name in own) for own in zip(*named)]
        for names in series:  # which grows, down to the columns
            below = [indicators.get(name, []) for name in names]
            if len({len(own) for own in below}) > 1:
                sizes = (
                    f"{name} has {count(len(own), 'indicator')}" for name, own in zip(names, below)
                )
                raise ValueError(
                    f"The occasions' indicators must correspond in order, but {listing(sizes)}. "
                    "Keep the items that were asked at every occasion."
                )
            series += [own for own in zip(*below) if own not in series]
        every = [name for names in series for name in names]
        if repeated := [name for name in every if every.count(name) > 1]:
            raise ValueError(
                f"{visible(repeated[0])} stands for several occasions or items. Each occasion "
                "needs factors and indicators of its own, in the same order."
            )
        return cls(tuple(series))

    def items(self, text: Text) -> list[tuple[str, ...]]:
        """The repeated columns of each occasion, in corresponding order."""
        return list(zip(*(names for names in self.series if names[0] not in text.indicators)))

    def first(self, name: str) -> str:
        return next((names[0] for names in self.series if name in names), name)

    def number(self, name: str) -> int:
        """The occasion, from 0. What is not repeated counts with the first."""
        return next((names.index(name) for names in self.series if name in names), 0)

    def locate(self, term: Term) -> tuple[int, tuple[str, str, str]]:
        """A term's occasion, and its counterpart's key. One that spans occasions has none."""
        occasion = self.number(term.lhs)
        if occasion != self.number(term.rhs or term.lhs):
            return 0, term.key
        return occasion, Term(self.first(term.lhs), term.op, self.first(term.rhs), term.line).key

    def covariances(self, text: Text) -> list[Term]:
        """Those over time that the model lacks: of indicators' residuals, and of factors."""
        repeated = {name for names in self.series for name in names}
        loadings = [term for term in text.terms if term.op == LOADING and term.lhs in repeated]
        free = {term.rhs for term in loadings if not text.is_only_indicator(term.rhs)}
        free |= {*text.exogenous_factors}
        stated = {frozenset((term.lhs, term.rhs)) for term in text.terms}
        line = text.terms[-1].line
        pairs = (pair for names in self.series for pair in combinations(names, 2))
        return [
            Term(a, COVARIANCE, b, line)
            for a, b in pairs
            if {a, b} <= free and frozenset((a, b)) not in stated
        ]
