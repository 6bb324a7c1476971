"""The facts that `explain` gathers, as plain data."""

import dataclasses
import os
from collections.abc import Sequence

from jaxopt_fuse._passes.record import Decision

BY_HAND = "donated by hand"  # the reason for a donation that `jax.jit` makes too


@dataclasses.dataclass(frozen=True)
class Costs:
    """What one compiled program needs, on each device.

    Attributes:
        kernels: Its instructions that do work. A loop's body counts once.
        kernels_per_loop_step: Kernels run inside loops, over the steps of the loops as they were
            written. `None` if there are none.
        buffers: The arrays passed on each call.
        temp_bytes: Scratch memory.
        peak_bytes: Arguments, results and scratch memory, counting a reused buffer once.
        collectives: Exchanges between devices in a call, counting each trip of a loop.
    """

    kernels: int
    kernels_per_loop_step: float | None
    buffers: int
    temp_bytes: int
    peak_bytes: int
    collectives: int


@dataclasses.dataclass(frozen=True)
class Donation:
    """One argument's bytes on each device: all, those offered to XLA, and those that it reused."""

    argument: str
    bytes: int
    offered_bytes: int
    reused_bytes: int
    reason: str


@dataclasses.dataclass(frozen=True)
class Stall:
    """A place where the device may wait for the host: a "callback", "while" or "cond"."""

    kind: str
    message: str
    source: str


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest absolute difference in one output, beside that output's largest magnitude."""

    output: str
    largest: float
    magnitude: float


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Wall time per call of both programs, and how far their results are apart."""

    before_seconds: float
    after_seconds: float
    differences: list[Difference]


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """Everything that is known about one function on one set of arguments."""

    function: str
    device: str
    rewrites: list[Decision]
    before: Costs
    after: Costs
    donation: list[Donation]
    stalls: list[Stall]
    advice: list[str]
    measurement: Measurement | None


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.2f} GiB"


def short(source: str) -> str:
    """`file:line`, relative to the working directory if it is below it, else by its name."""
    relative = source.removeprefix(os.getcwd() + os.sep)
    return os.path.basename(relative) if os.path.isabs(relative) else relative


def listed(names: Sequence[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last
