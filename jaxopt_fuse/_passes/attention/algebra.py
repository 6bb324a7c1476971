"""Sums of products of symbols, in which the spellings of a softmax's derivative become equal."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping


@dataclasses.dataclass(frozen=True)
class Symbol:
    """An array that varies along the `axes` of these names. An indicator is its own square."""

    identity: Hashable
    axes: frozenset[Hashable]
    is_indicator: bool = False


Term = frozenset[tuple[Symbol, int]]  # each with its power


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """The coefficient of each term. Powers may be negative."""

    terms: Mapping[Term, float]

    @classmethod
    def of(cls, item: Symbol | float) -> Polynomial:
        if isinstance(item, Symbol):
            return cls({frozenset([(item, 1)]): 1.0})
        return _collected([(frozenset(), float(item))])

    def __add__(self, other: Polynomial) -> Polynomial:
        return _collected([*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Polynomial:
        return self * Polynomial.of(-1)

    def __mul__(self, other: Polynomial) -> Polynomial:
        return _collected(
            (_product([*first, *second]), a * b)
            for first, a in self.terms.items()
            for second, b in other.terms.items()
        )

    def power(self, exponent: int) -> Polynomial | None:
        """None unless it is one term, of which no factor is an indicator."""
        if len(self.terms) != 1 or any(symbol.is_indicator for symbol in self.symbols):
            return None
        ((term, factor),) = self.terms.items()
        return Polynomial({_product((x, n * exponent) for x, n in term): factor**exponent})

    @property
    def symbols(self) -> set[Symbol]:
        return {symbol for term in self.terms for symbol, _ in term}

    def summed(self, axis: Hashable) -> Polynomial:
        """Factors that are constant along `axis` stay outside the sum, which is a new symbol."""
        terms = []
        for term, factor in self.terms.items():
            inside = frozenset((x, n) for x, n in term if axis in x.axes)
            axes = frozenset().union(*(x.axes for x, _ in inside)) - {axis}
            terms.append((_product([*(term - inside), (Symbol((axis, inside), axes), 1)]), factor))
        return _collected(terms)

    def without(self, symbol: Symbol, beside: Symbol) -> Polynomial:
        """With one for `symbol` in each term that has a positive power of `beside`."""
        return _collected(
            (term - {(symbol, 1)} if dict(term).get(beside, 0) > 0 else term, factor)
            for term, factor in self.terms.items()
        )

    def is_close(self, other: Polynomial) -> bool:
        return self.terms.keys() == other.terms.keys() and all(
            math.isclose(factor, other.terms[term], rel_tol=1e-9)
            for term, factor in self.terms.items()
        )


def _product(factors: Iterable[tuple[Symbol, int]]) -> Term:
    powers: dict[Symbol, int] = collections.defaultdict(int)
    for symbol, power in factors:
        powers[symbol] = 1 if symbol.is_indicator else powers[symbol] + power
    return frozenset((symbol, power) for symbol, power in powers.items() if power)


def _collected(terms: Iterable[tuple[Term, float]]) -> Polynomial:
    totals: dict[Term, float] = collections.defaultdict(float)
    for term, factor in terms:
        totals[term] += factor
    return Polynomial({term: factor for term, factor in totals.items() if factor})
