"""Find each forward scan, the backward scans that read its residuals, and what they cost."""

import dataclasses
from collections.abc import Container, Iterable, Iterator

from jaxopt_fuse._ir import Graph, Node, Scan, Value, bodies, walk
from jaxopt_fuse._ir.primitives import REPEATABLE
from jaxopt_fuse._ir.versions import count_transposes, is_recomputed, open_jaxpr
from jaxopt_fuse._passes.budget.estimate import count_bytes, loop_costs, working_bytes
from jaxopt_fuse._passes.budget.plan import Costs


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
    obstacle: str | None

    @property
    def scans(self) -> list[Scan]:
        return [self.forward, *(scan for scan, _ in self.backwards)]


def find_loops(graph: Graph, *, is_body: bool) -> list[Loop]:
    """Return the differentiated scans among the nodes of `graph`, which may be a node's body."""
    scans = {node: Scan.of(node) for node in graph.nodes if node.op == "scan"}
    unclaimed = dict(scans)
    loops = {}
    # From the last layer down: a backward scan may also read the outputs of the layer below.
    downwards = reversed(scans)
    for node in sorted(downwards, key=_stage):
        forward = unclaimed.pop(node, None)
        if forward is None:
            continue
        ys = _live_ys(graph, forward)
        residuals = [y for y in ys if _is_residual(graph, y, forward, unclaimed)]
        if residuals and forward.length > 0:
            readers = dict.fromkeys(reader for y in residuals for reader in graph.users(y))
            backwards = [unclaimed.pop(reader) for reader in readers]
            kept = [y for y in ys if y not in residuals]
            costs = _costs(graph, forward, backwards, residuals, is_body)
            used = [(scan, _live_ys(graph, scan)) for scan in backwards]
            loops[node] = Loop(forward, residuals, kept, used, costs, _obstacle(forward, backwards))
    return [loops[node] for node in scans if node in loops]


def find_unpaired(
    graph: Graph, paired: Container[Node], is_backward: bool = False
) -> Iterator[Scan]:
    """Yield the backward scans, at any depth, that belong to no loop that was found."""
    for node in graph.nodes:
        if node in paired:
            continue
        unwinds = (is_backward or node.is_backward) and not is_recomputed(node.origin.source)
        if unwinds and node.op == "scan":
            yield Scan.of(node)
        for inner in bodies(node):
            yield from find_unpaired(inner, paired, unwinds)


def _stage(node: Node) -> tuple[bool, int]:
    """A key that is greater for a backward scan than for the scan whose residuals it reads.

    Both may be part of a backward pass: that of a checkpoint, or a custom one that calls `vjp`.
    """
    source = node.origin.source
    return not is_recomputed(source), count_transposes(source)


def _live_ys(graph: Graph, scan: Scan) -> list[Value]:
    return [y for y in scan.split_outputs(scan.node.outputs)[1] if graph.use_count(y)]


def _is_residual(graph: Graph, y: Value, forward: Scan, backwards: dict[Node, Scan]) -> bool:
    def unwinds(scan: Scan) -> bool:
        consts, init, _ = scan.split_inputs(scan.node.inputs)
        is_later = _stage(scan.node) > _stage(forward.node)
        return is_later and scan.reverse != forward.reverse and y not in (*consts, *init)

    readers = graph.users(y)
    return y not in graph.returned and all(
        n in backwards and unwinds(backwards[n]) for n in readers
    )


def _obstacle(forward: Scan, backwards: list[Scan]) -> str | None:
    if any(scan.node.effects for scan in (forward, *backwards)):
        return "its step has side effects, which must happen once"
    for node in walk(forward.body):
        if node.op not in REPEATABLE or node.params.get("dropout_rate"):
            return f"its step calls {node.op}, which may not give the same result twice"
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
    written = {y for scan in scans for y in _live_ys(graph, scan)}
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
