"""How a team of blocks divides some weights, and the memory that this takes."""

import dataclasses
import math
from collections.abc import Mapping

from jaxopt_fuse._kernels.kernel import Kernel
from jaxopt_fuse._kernels.teams.products import Products, Weights
from jaxopt_fuse._target import WARP

TILE = 16  # columns
VECTOR = 16  # bytes
CHUNK = 4 * VECTOR  # bytes of the depth
WORDS_PER_PIECE = TILE * CHUNK // (4 * WARP)  # that a thread has of one chunk of one tile
_TICKET_WORDS = 16


def itemsize(format: str) -> int:
    return 2 if format.endswith("16") else 4


@dataclasses.dataclass(frozen=True)
class Members:
    """As in `team.cuh`. A block has `size` threads."""

    blocks: int
    owners: int
    groups: int
    size: int
    is_cluster: bool = False

    @property
    def rows(self) -> int:
        return self.owners * self.groups

    @property
    def is_scattered(self) -> bool:
        return self.blocks > 1 and not self.is_cluster


@dataclasses.dataclass(frozen=True)
class Tiling:
    """As in `weights.cuh`."""

    members: Members
    heads: int
    format: str
    blocks_down: int
    warps_down: int
    tiles: int
    chunks: int
    held: int

    @classmethod
    def of(
        cls, weights: Weights, format: str, members: Members, blocks_down: int, warps_down: int
    ) -> "Tiling | None":
        """The smallest that covers `weights`, all in registers. None if heads outnumber warps."""
        heads, depth, columns = weights.shape
        across = members.blocks // blocks_down * (members.size // WARP // warps_down)
        if across < heads:
            return None
        tiles = math.ceil(columns / (across // heads * TILE))
        chunks = math.ceil(depth * itemsize(format) / (CHUNK * blocks_down * warps_down))
        return cls(members, heads, format, blocks_down, warps_down, tiles, chunks, chunks)

    @property
    def width(self) -> int:
        return TILE * self.tiles * (self.members.size // WARP // self.warps_down)

    @property
    def span(self) -> int:
        return self.heads * 4 * self.chunks * self.warps_down

    @property
    def registers(self) -> int:
        return WORDS_PER_PIECE * self.tiles * self.held

    @property
    def overflow_bytes(self) -> int:
        """Of the weights that a block has in shared memory."""
        return 4 * WORDS_PER_PIECE * self.tiles * (self.chunks - self.held) * self.members.size

    @property
    def shared_bytes(self) -> int:
        team, is_shared = self.members, self.members.blocks > 1
        operands = VECTOR * team.rows * (self.span | 4)
        sums = 4 * self.warps_down * team.rows * (self.width + 4)
        outbox = VECTOR * team.groups * self.blocks_down * self.span
        inbox = 4 * team.groups * team.blocks * self.width
        rest = [is_shared * outbox, is_shared * inbox, self.overflow_bytes, VECTOR]
        return operands + sums + sum(max(size, VECTOR) for size in rest)

    @property
    def mail_words(self) -> int:
        team = self.members
        return team.rows * (4 * self.blocks_down * self.span + team.blocks * self.width)


@dataclasses.dataclass(frozen=True)
class Team:
    members: Members
    products: Products
    tilings: Mapping[Weights, Tiling]

    @property
    def count(self) -> int:
        """How many such teams it takes for all rows."""
        return self.products.copies * math.ceil(self.products.rows_alike / self.members.rows)

    @property
    def shared_bytes(self) -> int:
        return VECTOR + sum(tiling.shared_bytes for tiling in self.tilings.values())  # a ticket

    @property
    def mail_words(self) -> int:
        return sum(tiling.mail_words for tiling in self.tilings.values())

    def launching(self, kernel: Kernel) -> Kernel:
        """`kernel`, with what the teams need."""
        members = self.members
        return dataclasses.replace(
            kernel,
            blocks=self.count * members.blocks,
            shared_bytes=kernel.shared_bytes + self.shared_bytes,
            team=members.blocks,
            is_cluster=members.is_cluster,
            needs_mma=any(tiling.format != "Exact" for tiling in self.tilings.values()),
            mailbox_bytes=8 * (_TICKET_WORDS + self.count * self.mail_words) * members.is_scattered,
        )

    @property
    def type_name(self) -> str:
        blocks, owners, groups, size, is_cluster = dataclasses.astuple(self.members)
        if blocks == 1:
            return f"OneBlock<{groups}, {size}>"
        sizes = f"{blocks}, {owners}, {groups}, {size}"
        return f"Cluster<{sizes}>" if is_cluster else f"Scattered<{sizes}, {self.mail_words}>"

    def type_of(self, weights: Weights) -> str:
        x = self.tilings[weights]
        sizes = *weights.shape, x.blocks_down, x.warps_down, x.tiles, x.chunks, x.held
        return f"Weights<Team, {x.format}, {', '.join(map(str, sizes))}>"
