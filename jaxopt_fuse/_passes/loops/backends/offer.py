"""What a back end is asked, and what it answers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxopt_fuse._passes.loops.analyse.room import Claim, Room
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.thin import Candidate


class Offer(NamedTuple):
    """One way to run a loop, which changes nothing until it is chosen.

    Attributes:
      seconds: Its price: an estimate of the time that the loop would take.
      code: The verdict's code.
      note: The verdict's message.
      function: Maps the loop's operands to its results.
      claims: The memory that it takes from what the loops of a graph share.
      listing: The source of the kernel that it runs, if it runs one.
    """

    seconds: float
    code: str
    note: str
    function: Callable[..., list[Any]]
    claims: Sequence[tuple[Room, Claim]] = ()
    listing: str = ""


class Backend(Protocol):
    PASS: str  # the name in `passes` that turns it on

    def offers(self, candidate: Candidate, site: Site) -> Iterable[Offer]:
        """The ways in which it can run the loop.

        It makes none for a kind of loop that it is not meant for, and raises a `Refusal` where the
        user would want to know why it has none.
        """
