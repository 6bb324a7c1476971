"""The step of one of a plan's small loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import frontier
from jaxopt_fuse._passes.loops.backends.staged.barriers import emit_fenced
from jaxopt_fuse._passes.loops.thin.stages import Plan, Stage
from jaxopt_fuse._scan.loop import Loop


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """`graph` maps `consts`, the stage's carries and `xs` to the next carries and `ys`.

    The order of `consts` and `xs` follows from the dataflow, so it is the same for equal cells.
    """

    stage: Stage
    graph: ir.Graph
    consts: Sequence[ir.Value]
    xs: Sequence[ir.Value]
    ys: Sequence[ir.Value]

    @classmethod
    def of(cls, plan: Plan, stage: Stage) -> Recurrence:
        loop, fixed = plan.loop, set(plan.fixed)
        before = [loop.carry_in[index] for index in stage.carries]
        after = [loop.carry_out[index] for index in stage.carries]
        ys = _fewest_stacks(loop, stage)
        is_input = {*fixed, *before, *stage.xs}.__contains__
        read = dict.fromkeys([*frontier(after, is_input), *frontier(ys, is_input)])
        consts = [value for value in read if value in fixed]
        xs = [value for value in read if value in stage.xs]
        graph = ir.subgraph(loop.body, [*consts, *before, *xs], [*after, *ys])
        return cls(stage, graph, consts, xs, ys)

    def as_scan(self, original: ir.Scan, length: int) -> ir.Scan:
        counts = {"num_consts": len(self.consts), "num_carry": len(self.stage.carries)}
        return dataclasses.replace(original, body=self.graph, length=length, **counts)  # type: ignore[arg-type]


def take_step(
    graph: ir.Graph, fenced: bool, consts: Sequence[Any], carry: Sequence[Any], x: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Run the graph of a recurrence."""
    if fenced:
        outputs = emit_fenced(graph, len(consts), len(carry), *consts, *carry, *x)
    else:
        outputs = ir.emit(graph, *consts, *carry, *x)
    return outputs[: len(carry)], outputs[len(carry) :]


def is_join_of(node: ir.Node, values: Sequence[ir.Value]) -> bool:
    return node.op == "concatenate" and all(value in values for value in node.inputs)


def _fewest_stacks(loop: Loop, stage: Stage) -> list[ir.Value]:
    """What a stage's loop must write for all of `stage.ys` to be known."""
    state = [loop.carry_out[index] for index in stage.carries]
    recurrence = ir.ancestors(state)
    joins = [node for node in loop.body.nodes if node in recurrence and is_join_of(node, stage.ys)]
    implied = {piece for node in joins for piece in node.inputs}
    for index, after in zip(stage.carries, state, strict=True):
        if after in stage.ys and after not in loop.carry_in:
            implied.add(loop.carry_in[index])
    ys = [value for value in stage.ys if value not in implied]
    return list(dict.fromkeys([*ys, *(node.outputs[0] for node in joins)]))
