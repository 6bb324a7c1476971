"""Finds where the last bit of a float decides a result, because a tie is there by construction.

A maximum equals one of its operands, so `a - a.max()` holds an exact 0 and `a / a.max()` an exact
1. A comparison, `sign` or `floor` of these comes out otherwise on a second copy of `a`. Storing `a`
is not enough: XLA computes it anew for the store, and may fuse a multiply and an add in one only.
"""

from collections.abc import Callable, Iterable

import jax.numpy as jnp

from jaxopt_fuse._ir.analysis import descendants, frontier
from jaxopt_fuse._ir.bodies import bodies, walk
from jaxopt_fuse._ir.graph import Graph, Node, Value, is_float
from jaxopt_fuse._ir.primitives import COMPARISONS, MATMULS, VIEWS

_COPYING = VIEWS | {"broadcast_in_dim", "dynamic_slice", "gather", "rev", "slice", "stop_gradient"}
_LONGEST_SEARCH = 200  # nodes, for each comparison, so that the whole stays linear
_BLENDS = MATMULS | {"reduce_sum"}  # no tie survives these
_STAIRS = frozenset({"ceil", "floor", "rem", "round", "sign"})
_PICKS = frozenset(
    """
    argmax argmin cummax cummin reduce_max reduce_min reduce_window_max reduce_window_min
    scatter-max scatter-min sort top_k
    """.split()  # noqa: SIM905
)


def contenders(graph: Graph) -> set[Value]:
    """The floats that are compared with something made from them, such as their maximum.

    Each has to be computed once. A second copy may be rounded otherwise, and then no element wins.
    """
    pairs = (node.inputs for node in graph.nodes if node.op in COMPARISONS)
    return {
        source
        for x, y in pairs
        if is_float(x) and x is not y
        for value, other in ((x, y), (y, x))
        for source in frontier([value], lambda x: x.op not in _COPYING or not is_float(x))
        if is_float(source) and source.node in graph.order and _may_lead_to(source, other, graph)
    }


def _may_lead_to(source: Value, result: Value, graph: Graph) -> bool:
    assert source.node is not None
    start, pending = graph.order[source.node], [result]
    seen: set[Node] = set()
    while pending and len(seen) < _LONGEST_SEARCH:
        if (value := pending.pop()) is source:
            return True
        if (node := value.node) and node not in seen and graph.order.get(node, -1) > start:
            seen.add(node)
            pending += node.inputs
    return bool(pending)


def jumps(node: Node) -> bool:
    """Whether `node`, or anything inside it, is a discontinuous function of a float."""
    return _holds(node, _is_jump)


def close_calls(graph: Graph, tied: set[Value]) -> set[Value]:
    """The results of jumps that may sit on a tie. Each has to be computed where it was written.

    `tied` is the `contenders` of `graph`.
    """
    found: set[Value] = set()
    picked: set[Value] = set()
    for node in graph.nodes:
        follows = node.op not in _BLENDS and not picked.isdisjoint(node.inputs)
        if follows or _holds(node, lambda inner: inner.op in _PICKS):
            picked.update(node.outputs)
        if (picked.intersection(node.outputs) or tied.intersection(node.inputs)) and jumps(node):
            found.update(node.outputs)
    return found


def picks_among(graph: Graph, values: Iterable[Value]) -> bool:
    """Whether a maximum or a rank is taken along an axis of anything made from `values`."""
    return any(value.op in _PICKS for value in descendants(graph, values))


def _holds(node: Node, test: Callable[[Node], bool]) -> bool:
    return test(node) or any(test(x) for body in bodies(node) for x in walk(body))


def _is_jump(node: Node) -> bool:
    if not node.inputs or not is_float(node.inputs[0]):
        return False
    if node.op == "convert_element_type":
        return not jnp.issubdtype(node.outputs[0].dtype, jnp.inexact)
    return node.op in _STAIRS or (node.op in COMPARISONS and node.inputs[0] is not node.inputs[1])
