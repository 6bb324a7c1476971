"""What is known of the program around a loop, and how much memory a rewrite may add to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import nbytes, versions
from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._passes.loops.analyse.room import Room
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._target import Target

_PROMISED_SHARE = 0.1  # of memory that is in use anyway
_SPARE_SHARE = 0.08  # the part of that which stacked arrays may take
_NEGLIGIBLE_BYTES = 32 << 10


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What is known about the memory of the program around a loop.

    Attributes:
      resident: Bytes that the program holds at some point in any case.
      has_backward_loop: Whether the program holds the gradient of some loop.
      nested: Whether we are in the body of another operation.
      repeated: Whether one of those is a loop.
      freed: Bytes of residuals that the loops of this graph no longer store.
      headroom: Bytes that one of those loops may take beyond that, scratch memory included.
      forward, backward: What those loops have left between them in each pass.
    """

    resident: int
    has_backward_loop: bool
    nested: bool = False
    repeated: bool = False
    freed: int = 0
    headroom: int = 0
    forward: Room = dataclasses.field(default_factory=Room)
    backward: Room = dataclasses.field(default_factory=Room)

    @classmethod
    def of(cls, program: ir.Graph) -> Surroundings:
        scans = [node for node in ir.walk(program) if node.op == "scan"]
        bodies = [program, *(body for node in ir.walk(program) for body in ir.bodies(node))]
        read = {value for body in bodies for value in body.outputs}  # XLA drops all others
        read.update(value for node in ir.walk(program) for value in node.inputs)
        held = [nbytes({*node.inputs, *_stacked_results(node)} & read) for node in scans]
        return cls(
            max([nbytes(read.intersection(program.inputs)), *held]),
            any(node.is_backward for node in scans),
        )

    def with_gradient(self, graph: ir.Graph, loops: Sequence[Loop]) -> Surroundings:
        """A backward pass starts with the residuals of all `loops`, so it gains what each freed."""
        backward = [loop for loop in loops if loop.is_backward]
        freed = sum(loop.freed for loop in backward)
        arrays = (value for loop in backward for value in (*loop.consts, *loop.xs, *loop.finals))
        held = freed + nbytes({*graph.inputs, *arrays})
        headroom = max(int(_PROMISED_SHARE * held), self.spare)
        # The forward pass does not hold the cotangents yet.
        later = [nbytes({x for x in loop.xs if x.node and x.node.is_backward}) for loop in backward]
        limit = max((self.spare_for(loop) - loop.freed for loop in loops), default=0) + freed
        before = Room(limit + max(later, default=0))
        return dataclasses.replace(
            self, freed=freed, headroom=headroom, forward=before, backward=Room(limit)
        )

    @property
    def spare(self) -> int:
        """Bytes that a rewrite may add."""
        return max(int(_SPARE_SHARE * self.resident), _NEGLIGIBLE_BYTES)

    @property
    def negligible(self) -> int:
        """The part of `spare` that a small gradient may not spend on blocks."""
        return self.spare - int(_SPARE_SHARE * self.resident) if self.has_backward_loop else 0

    def spare_for(self, loop: Loop) -> int:
        if loop.freed or not (self.nested and self.has_backward_loop):
            return self.spare + loop.freed
        # One block of a longer loop. Its backward pass stores more than this for the same steps.
        products = [node.outputs[0] for node in loop.body.nodes if node.op in MATMULS]
        return self.spare + loop.length * nbytes(v for v in products if v.size <= loop.width)


class Site(NamedTuple):
    """The graph that holds some loops, and all else that a back end may know."""

    graph: ir.Graph
    context: Context
    around: Surroundings

    @property
    def target(self) -> Target:
        return self.context.target


def _stacked_results(scan: ir.Node) -> tuple[ir.Value, ...]:
    return scan.outputs[versions.scan_counts(scan.params)[1] :]
