"""Questions about dataflow. None recurses over nodes: real graphs have 100,000 of them."""

from collections.abc import Callable, Container, Iterable

from jaxopt_fuse._ir.graph import Graph, Node, Value


def ancestors(values: Iterable[Value], stop: Container[Value] = ()) -> set[Node]:
    """The nodes needed to compute `values`, given those in `stop`."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.node
        if node is not None and node not in found and value not in stop:
            found.add(node)
            pending.extend(node.inputs)
    return found


def descendants(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """`values`, and every value of `graph` that depends on one of them."""
    found = set(values)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def frontier(wanted: Iterable[Value], stops: Callable[[Value], bool]) -> list[Value]:
    """The first values at which `stops` holds, on the ways from `wanted` back to the inputs."""
    pending = list(dict.fromkeys(wanted))
    seen, found = set(pending), []
    for value in pending:  # grows as we go
        if value.node is None or stops(value):
            found.append(value)
            continue
        for operand in value.node.inputs:
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return found


def rounds(graph: Graph, nodes: Container[Node]) -> dict[Node, int]:
    """Numbers `nodes` so that two with the same number cannot depend on each other."""
    numbers = {}
    above: dict[Value, int] = {}  # the most of `nodes` on any path to a value
    for node in graph.nodes if nodes else ():
        count = max((above.get(value, 0) for value in node.inputs), default=0)
        if node in nodes:
            count = numbers[node] = count + 1
        if count:
            above.update(dict.fromkeys(node.outputs, count))
    return numbers


def subgraph(graph: Graph, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
    """The part of `graph` that computes `outputs` from `inputs`, which may be any of its values."""
    inputs, outputs = tuple(inputs), tuple(outputs)
    needed = ancestors(outputs, stop=set(inputs))
    return Graph(inputs, (node for node in graph.nodes if node in needed), outputs)


def is_split(aval: object) -> bool:
    """Whether a type says that its array is split over devices, or is reduced or unreduced."""
    if (sharding := getattr(aval, "sharding", None)) is None:
        return False
    spec = sharding.spec
    return bool(spec.unreduced or spec.reduced) or any(axis is not None for axis in spec)


def is_partitioned(value: Value) -> bool:
    return is_split(value.aval)


def may_be_partitioned(aval: object) -> bool:
    """Whether an array lives on an Auto mesh, where its type does not say how it is laid out."""
    mesh = getattr(getattr(aval, "sharding", None), "mesh", None)
    return mesh is not None and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def is_per_device(graph: Graph) -> bool:
    """Whether `graph` is inside a `shard_map` over a whole mesh, where nothing is partitioned."""
    meshes = (getattr(getattr(x.aval, "sharding", None), "mesh", None) for x in graph.inputs)
    return any(mesh is not None and not mesh.empty and mesh.are_all_axes_manual for mesh in meshes)
