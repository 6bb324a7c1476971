"""Finds the backward scans that reverse mode made of each forward scan."""

import dataclasses
from collections.abc import Container, Iterator

from jaxopt_fuse._ir import Graph, Node, Scan, Value, bodies
from jaxopt_fuse._ir.versions import count_transposes, is_recomputed


@dataclasses.dataclass(frozen=True, eq=False)
class Pair:
    """A differentiated scan.

    Attributes:
      residuals: The stacked results of `forward` that only `backwards` read, a step at a time.
        There are none if the backward pass needs only what the program reads anyway.
    """

    forward: Scan
    backwards: list[Scan]
    residuals: list[Value]


def find_pairs(graph: Graph) -> list[Pair]:
    """The differentiated scans among the nodes of `graph`, in order."""
    scans = {node: Scan.of(node) for node in graph.nodes if node.op == "scan"}
    unclaimed = dict(scans)
    pairs = {}
    # From the last layer down: a backward scan may also read the outputs of the layer below.
    for node in sorted(scans, key=_stage):
        forward = unclaimed.pop(node, None)
        if forward is None or forward.length == 0:
            continue
        readers = {
            y: [x for x in graph.users(y) if x in unclaimed and _unwinds(scans[x], forward, y)]
            for y in live_ys(graph, forward)
        }
        residuals = [y for y, found in readers.items() if len(found) == graph.use_count(y)]
        backwards = dict.fromkeys(x for y in residuals or readers for x in readers[y])
        if backwards:
            claimed = list(backwards) if residuals else list(backwards)[-1:]
            pairs[node] = Pair(forward, list(map(unclaimed.pop, claimed)), residuals)
    return [pairs[node] for node in scans if node in pairs]


def find_unpaired(
    graph: Graph, paired: Container[Node], is_backward: bool = False
) -> Iterator[Scan]:
    """The backward scans, at any depth, that are not `paired`."""
    for node in graph.nodes:
        if node in paired:
            continue
        unwinds = (is_backward or node.is_backward) and not is_recomputed(node.origin.source)
        if unwinds and node.op == "scan":
            yield Scan.of(node)
        for inner in bodies(node):
            yield from find_unpaired(inner, paired, unwinds)


def live_ys(graph: Graph, scan: Scan) -> list[Value]:
    """The stacked results of `scan` that something in `graph` reads."""
    return [y for y in scan.split_outputs(scan.node.outputs)[1] if graph.use_count(y)]


def _stage(node: Node) -> tuple[bool, int]:
    """A key that is greater for a backward scan than for the scan whose residuals it reads.

    Both may be part of a backward pass: that of a checkpoint, or a custom one that calls `vjp`.
    """
    source = node.origin.source
    return not is_recomputed(source), count_transposes(source)


def _unwinds(scan: Scan, forward: Scan, y: Value) -> bool:
    """Whether `scan` goes back over the steps of `forward`, and reads `y` one at a time."""
    consts, init, _ = scan.split_inputs(scan.node.inputs)
    is_later = _stage(scan.node) > _stage(forward.node)
    return is_later and scan.reverse != forward.reverse and y not in (*consts, *init)
