"""The differentiated scans that keep residuals, and what they cost."""

import dataclasses
from collections.abc import Iterable

from jaxopt_fuse._ir import Graph, Scan, Value
from jaxopt_fuse._ir.mobility import first_outside
from jaxopt_fuse._ir.primitives import REPEATABLE
from jaxopt_fuse._ir.versions import open_jaxpr
from jaxopt_fuse._passes.budget.estimate import count_bytes, loop_costs, working_bytes
from jaxopt_fuse._passes.budget.plan import Costs
from jaxopt_fuse._scan.pairing import find_pairs, live_ys
from jaxopt_fuse._scan.refusal import Refusal


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A differentiated scan.

    Attributes:
      residuals: The stacked outputs of `forward` that only `backwards` read.
      kept: Its other stacked outputs that are read at all.
      backwards: Each backward scan, with those of its stacked outputs that are read.
      obstacle: Why the loop cannot be run again, or None.
    """

    forward: Scan
    residuals: list[Value]
    kept: list[Value]
    backwards: list[tuple[Scan, list[Value]]]
    costs: Costs
    obstacle: Refusal | None

    @property
    def scans(self) -> list[Scan]:
        return [self.forward, *(scan for scan, _ in self.backwards)]


def find_loops(graph: Graph, *, is_body: bool) -> list[Loop]:
    """Return the differentiated scans among the nodes of `graph`, which may be a node's body."""
    loops = []
    for pair in find_pairs(graph):
        forward, backwards, residuals = pair.forward, pair.backwards, pair.residuals
        if residuals:
            kept = [y for y in live_ys(graph, forward) if y not in residuals]
            used = [(scan, live_ys(graph, scan)) for scan in backwards]
            costs = _costs(graph, forward, backwards, residuals, is_body)
            loops.append(Loop(forward, residuals, kept, used, costs, _obstacle(forward, backwards)))
    return loops


def _obstacle(forward: Scan, backwards: list[Scan]) -> Refusal | None:
    if any(scan.node.effects for scan in (forward, *backwards)):
        return Refusal("has-effects", "its step has side effects, which must happen once")
    if (node := first_outside(forward.body.nodes, REPEATABLE)) is not None:
        reason = f"its step calls {node.op}, which may not give the same result twice"
        return Refusal("unknown-operation", reason)
    return None


def _costs(
    graph: Graph, forward: Scan, backwards: list[Scan], residuals: list[Value], is_body: bool
) -> Costs:
    def per_step(values: Iterable[Value]) -> int:
        return count_bytes(values) // forward.length

    def carry_bytes(scan: Scan) -> int:
        return count_bytes(scan.split_outputs(scan.node.outputs)[0])

    scans = [forward, *backwards]
    read = {x for scan in scans for x in scan.split_inputs(scan.node.inputs)[2]}
    written = {y for scan in scans for y in live_ys(graph, scan)}
    others = (read | written).difference(residuals)
    temporary = (v for v in others if is_body or (v.node is not None and v not in graph.returned))
    return loop_costs(
        forward.length,
        residuals=per_step(residuals),
        carry=carry_bytes(forward),
        gradients=sum(map(carry_bytes, backwards)),
        slices=per_step(others),
        stacked=per_step(temporary),
        working=sum(working_bytes(open_jaxpr(scan.node.params["jaxpr"])[0]) for scan in scans),
    )
