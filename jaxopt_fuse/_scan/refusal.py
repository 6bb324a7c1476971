"""How a rewrite says no."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


class Refusal(Exception):
    """Some steps are left as they are. `code` is a stable name for the `reason`."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code

    def detached(self) -> "Refusal":
        """A copy to keep. A traceback would make a cycle that holds the caller's arguments."""
        return Refusal(self.code, str(self))


def all_that_succeed(ways: Iterable[Callable[[], T]]) -> list[T]:
    """What each of `ways` returns, unless it is refused. If all are, raises the first refusal."""
    found, refusals = [], []
    for way in ways:
        try:
            found.append(way())
        except Refusal as refusal:
            refusals.append(refusal.detached())
    if not found:
        raise refusals[0].detached()
    return found
