"""A kernel's source, and what it takes to launch it."""

import dataclasses

from jaxopt_fuse._target import Target

NAME = "loop"  # of the function in the source


@dataclasses.dataclass(frozen=True, repr=False)
class Kernel:
    """It takes a pointer for each input of its step, and then for each result of its loop.

    Attributes:
      instructions, waits: As a `Writer` counts them, for one step.
      aliases: The positions of each input and result that are one buffer.
      team: How many blocks wait for one another.
      mailbox_bytes: Zeros that it takes as one more input, which is also one more result.
    """

    source: str
    blocks: int
    block_size: int
    shared_bytes: int = 0
    instructions: int = 0
    waits: int = 0
    aliases: tuple[tuple[int, int], ...] = ()
    team: int = 1
    is_cluster: bool = False
    needs_mma: bool = False
    mailbox_bytes: int = 0

    def runs_on(self, card: Target) -> bool:
        return (
            self.shared_bytes <= card.shared_bytes
            and self.team <= largest_team(card, self.is_cluster)
            and (card.has_mma or not self.needs_mma)
        )

    def __repr__(self) -> str:
        return f"<{self.blocks} blocks of {self.block_size}>"


def largest_team(card: Target, is_cluster: bool) -> int:
    """A scattered team takes half of the processors at most, so one fits beside part of another."""
    return card.largest_cluster if is_cluster else max(card.processors // 2, 1)
