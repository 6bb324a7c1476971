"""Array indices as sums of integer expressions of C, simplified enough to tell when two are one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Atom:
    """An expression with a value in `range(size)`. A digit is `base / stride % size`."""

    text: str
    size: int
    base: Index | None = None
    stride: int = 1


@dataclasses.dataclass(frozen=True)
class Index:
    """`constant`, plus each atom times its factor."""

    constant: int = 0
    terms: tuple[tuple[Atom, int], ...] = ()

    @classmethod
    def of(cls, text: str, size: int) -> Index:
        return cls(0, ((Atom(text, size), 1),)) if size > 1 else cls()

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = factors.get(atom, 0) + factor
        terms = tuple((atom, factor) for atom, factor in factors.items() if factor)
        return _merged(Index(self.constant + other.constant, terms))

    def __mul__(self, scale: int) -> Index:
        terms = tuple((atom, factor * scale) for atom, factor in self.terms if scale)
        return Index(self.constant * scale, terms)

    def __str__(self) -> str:
        parts = [atom.text if n == 1 else f"{n} * {atom.text}" for atom, n in self.terms]
        parts += [str(self.constant)] if self.constant or not parts else []
        return " + ".join(parts).replace("+ -", "- ")

    @property
    def operand(self) -> str:
        """As text that any operator can be applied to."""
        return str(self) if str(self).isidentifier() or str(self).isdigit() else f"({self})"

    @property
    def bounds(self) -> tuple[int, int]:
        """Its least and its greatest value."""
        ends = [factor * (atom.size - 1) for atom, factor in self.terms]
        return tuple(self.constant + sum(pick(end, 0) for end in ends) for pick in (min, max))  # type: ignore[return-value]

    def clamped(self, size: int) -> Index:
        low, high = self.bounds
        if low >= 0 and high < size:
            return self
        return Index.of(f"clamp_index({self}, {size - 1})", size)

    def is_within(self, size: int) -> list[str]:
        """The conditions for it to be in `range(size)` that don't always hold."""
        low, high = self.bounds
        return [f"{self} >= 0"] * (low < 0) + [f"{self} < {size}"] * (high >= size)

    def is_outside(self, size: int) -> bool:
        """Whether it is never in `range(size)`."""
        low, high = self.bounds
        return high < 0 or low >= size

    def digit(self, stride: int, size: int) -> Index:
        """`self / stride % size`, of an index that is not negative."""
        low, high = self.bounds
        if size == 1 or low // stride == high // stride:
            return Index(high // stride % size)
        if stride == 1 and low // size == high // size:
            return self + -(high // size * size)
        text = self.operand + f" / {stride}" * (stride > 1) + f" % {size}" * (high >= stride * size)
        return Index(0, ((Atom(f"({text})", size, self, stride), 1),))


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    """The position of an element in row-major order."""
    return sum((i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index)), Index())


def unflatten(position: Index, shape: Sequence[int]) -> list[Index]:
    return [position.digit(math.prod(shape[axis + 1 :]), size) for axis, size in enumerate(shape)]


def _merged(index: Index) -> Index:
    """Neighbouring digits of one number become one, so that flattening undoes unflattening."""
    for low, factor in index.terms:
        for high, other in index.terms if low.base is not None else ():
            if (high.base, high.stride, other) == (
                low.base,
                low.stride * low.size,
                factor * low.size,
            ):
                assert low.base is not None
                rest = tuple(term for term in index.terms if term[0] not in (low, high))
                both = low.base.digit(low.stride, low.size * high.size)
                return Index(index.constant, rest) + both * factor
    return index
