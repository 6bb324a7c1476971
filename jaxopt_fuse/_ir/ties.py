"""Finds where the last bit of a float decides a result, because a tie is there by construction.

A maximum equals one of its operands, so `a - a.max()` holds an exact 0 and `a / a.max()` an exact
1. A comparison, `sign` or `floor` of these comes out otherwise on a second copy of `a`. Storing `a`
is not enough: XLA computes it anew for the store, and may fuse a multiply and an add in one only.
"""

from collections.abc import Callable, Iterable

import jax.numpy as jnp

from jaxopt_fuse._ir.analysis import contenders, descendants
from jaxopt_fuse._ir.bodies import bodies
from jaxopt_fuse._ir.graph import Graph, Node, Value, is_float
from jaxopt_fuse._ir.primitives import COMPARISONS, MATMULS

_BLENDS = MATMULS | {"reduce_sum"}  # no tie survives these
_STAIRS = frozenset({"ceil", "floor", "rem", "round", "sign"})
_PICKS = frozenset(
    """
    argmax argmin cummax cummin reduce_max reduce_min reduce_window_max reduce_window_min
    scatter-max scatter-min sort top_k
    """.split()  # noqa: SIM905
)


def jumps(node: Node) -> bool:
    """Whether `node`, or anything inside it, is a discontinuous function of a float."""
    return _holds(node, _is_jump)


def close_calls(graph: Graph) -> set[Value]:
    """The results of jumps that may sit on a tie. Each has to be computed where it was written."""
    tied, found = contenders(graph), set[Value]()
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
    return test(node) or any(_holds(x, test) for body in bodies(node) for x in body.nodes)


def _is_jump(node: Node) -> bool:
    if not node.inputs or not is_float(node.inputs[0]):
        return False
    if node.op == "convert_element_type":
        return not jnp.issubdtype(node.outputs[0].dtype, jnp.inexact)
    return node.op in _STAIRS or (node.op in COMPARISONS and node.inputs[0] is not node.inputs[1])
