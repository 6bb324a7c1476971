"""What a back end is asked, and what it answers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.analyse.room import Claim, Room
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._scan.loop import Loop


class Offer(NamedTuple):
    """One way to run some loops, which changes nothing until it is chosen.

    Attributes:
      seconds: Its price: an estimate of the time that all of `loops` would take.
      code: The verdict's code.
      notes: For each of `loops`, the verdict's message.
      function: Maps the arrays of `operands` to the results of all of `loops`.
      claims: The memory that it takes from what the loops of a graph share.
      listing: The source of the kernel that it runs, if it runs one.
    """

    loops: Sequence[Loop]
    seconds: float
    code: str
    notes: Sequence[str]
    function: Callable[..., list[Any]]
    operands: Sequence[ir.Value]
    claims: Sequence[tuple[Room, Claim]] = ()
    listing: str = ""


class Backend(Protocol):
    PASS: str  # the name in `passes` that turns it on

    def offers(self, pending: Sequence[Candidate], site: Site) -> Iterable[Offer]:
        """Offers for the first of `pending`, which may take in later ones too.

        It makes none for a kind of loop that it is not meant for, and raises a `Refusal` where the
        user would want to know why it has none.
        """
