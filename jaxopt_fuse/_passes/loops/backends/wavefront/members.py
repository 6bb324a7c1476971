"""Finds loops that can take their steps together: stacked layers, and the two directions of one.

A small step is bound by the latency of its kernels, so two of them cost little more than one if
they share those kernels. A layer that reads another follows it at the distance of one block.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._passes.loops.backends.staged.recurrence import Recurrence, SharedStep, share_step
from jaxopt_fuse._passes.loops.backends.wavefront.inputs import BlockInputs, find_inputs
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._scan.loop import Loop

# The search takes cubic time in this, and a wider wavefront has little left to gain.
_MOST_MEMBERS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """One loop of a wavefront, which starts `lag` blocks after the first."""

    plan: Plan
    recurrence: Recurrence
    inputs: BlockInputs
    lag: int

    @property
    def loop(self) -> Loop:
        return self.plan.loop


@dataclasses.dataclass(frozen=True)
class Wavefront:
    """Loops of one length whose recurrences are the same function."""

    members: Sequence[Member]
    step: SharedStep

    @property
    def length(self) -> int:
        return self.members[0].loop.length

    @property
    def depth(self) -> int:
        """How many more iterations it takes than it has blocks."""
        return max(member.lag for member in self.members)

    @property
    def operands(self) -> list[ir.Value]:
        values = []
        for member in self.members:
            values += [
                *member.loop.consts,
                *member.loop.init,
                *(x.value for x in member.inputs.outside),
            ]
        return list(dict.fromkeys(values))

    @property
    def results(self) -> list[ir.Value]:
        return [value for member in self.members for value in member.loop.results]


def growing_wavefronts(plans: Sequence[Plan], graph: ir.Graph) -> Iterator[Wavefront]:
    """The wavefronts that the first two of `plans` make, the first three, and so on while they can.

    Taking neighbours only keeps the order in which loops run and free their residuals.
    """
    members: list[Member] = []
    for plan in plans[:_MOST_MEMBERS] if len(plans) > 1 else ():
        if not _can_batch(plan) or (member := _follow(members, plan, graph)) is None:
            return
        members.append(member)
        if (step := share_step([member.recurrence for member in members])) is None:
            return
        if len(members) > 1:
            yield Wavefront(tuple(members), step)


def _can_batch(plan: Plan) -> bool:
    loop = plan.loop
    return (
        len(plan.stages) == 1
        and bool(plan.stages[0].carries)
        and loop.scan.unroll == 1  # any other is the user's choice
        and loop.is_differentiated
        and loop.is_on_one_device
        and all(kind(node) is not Kind.PINNED for node in loop.body.nodes)
    )


def _follow(members: Sequence[Member], plan: Plan, graph: ir.Graph) -> Member | None:
    """`plan` as the next of `members`, unless it has to wait for one of them to finish."""
    loop = plan.loop
    written = [x for member in members for x in (*member.loop.node.outputs, *member.loop.ys)]
    late = _waiting_for(graph, written) if members else set()
    starts_late = not late.isdisjoint([*loop.consts, *loop.init])
    if starts_late or any(member.loop.length != loop.length for member in members):
        return None
    alongside = (member for member in members if member.loop.scan.reverse == loop.scan.reverse)
    lags = {y: member.lag for member in alongside for y in member.loop.ys}
    if (inputs := find_inputs(graph, loop.xs, lags, late)) is None:
        return None
    lag = max((lags[y] + 1 for y in inputs.sources), default=0)
    return Member(plan, Recurrence.of(plan, plan.stages[0]), inputs, lag)


def _waiting_for(graph: ir.Graph, values: Sequence[ir.Value]) -> set[ir.Value]:
    """What cannot be computed before `values`, given that effects keep their order."""
    late = ir.descendants(graph, values)
    effects = (node for node in graph.nodes if node.effects)
    delayed = itertools.dropwhile(lambda node: late.isdisjoint(node.inputs), effects)
    results = [value for node in delayed for value in node.outputs]
    return late | ir.descendants(graph, results) if results else late
