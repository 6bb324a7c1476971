"""Shares spare memory among the loops of a graph.

XLA's CPU backend runs each operation as soon as its operands exist. So the arrays that a loop will
stack are there from the start of the program, a backward loop's during the forward pass too, and
what two loops add is held at the same time. Only what a block holds is gone when its loop ends.
"""

import dataclasses
from typing import NamedTuple


class Claim(NamedTuple):
    """Bytes that a loop adds in one pass: throughout it, and only while the loop runs."""

    lasting: int = 0
    passing: int = 0


@dataclasses.dataclass
class Room:
    """The bytes that loops may add to the forward or the backward pass, and what they have."""

    limit: int = 0
    taken: Claim = dataclasses.field(default_factory=Claim)

    def fits(self, claim: Claim) -> bool:
        return sum(self._with(claim)) <= self.limit

    def take(self, claim: Claim) -> None:
        self.taken = self._with(claim)

    def _with(self, claim: Claim) -> Claim:
        return Claim(self.taken.lasting + claim.lasting, max(self.taken.passing, claim.passing))
