"""Looks through the nodes that only change how a leaf is shaped."""

from collections.abc import Hashable

import numpy as np

from jaxopt_fuse._ir import Graph, Node, Value, is_partitioned
from jaxopt_fuse._ir.primitives import ELEMENTWISE

# The elementwise operation that each reduction repeats. Maxima are left out: taken in stages, they
# would share a gradient differently among ties.
COMBINERS = {"reduce_sum": "add", "reduce_and": "and", "reduce_or": "or"}


def unwrap(value: Value) -> Value:
    """What `value` is a reshape of or, if all its elements are one scalar, that scalar."""
    while (node := value.node) is not None and _is_view(node):
        value = node.inputs[0]
    return value


def _is_view(node: Node) -> bool:
    if node.op == "broadcast_in_dim":
        axes = node.params["broadcast_dimensions"]
        in_order = node.inputs[0].size == node.outputs[0].size and list(axes) == sorted(axes)
        is_view = in_order or node.inputs[0].size == 1
    else:
        is_view = node.op == "squeeze" or (node.op == "reshape" and not node.params["dimensions"])
    return is_view and not is_partitioned(node.inputs[0])


def is_ordinary(value: Value) -> bool:
    """Whether `value` could be part of a bucket."""
    return isinstance(value.dtype, np.dtype) and value.size > 0 and not is_partitioned(value)


def operation(value: Value) -> Hashable | None:
    """The elementwise operation behind `value`, if it would work on flattened operands too."""
    node = value.node
    if node is None or not _is_elementwise(node):
        return None
    if node.params.get("sharding") is not None:
        return None
    if not all(is_ordinary(x) and x.size in (1, value.size) for x in node.inputs):
        return None
    dtypes = tuple(operand.dtype for operand in node.inputs)
    return node.op, dtypes, node.origin.context, *node.params.items()


def _is_elementwise(node: Node) -> bool:
    if node.op == "bitcast_convert_type":
        return node.inputs[0].shape == node.outputs[0].shape
    return node.op in ELEMENTWISE or node.op == "pvary"


def operands(value: Value) -> list[Value]:
    assert value.node is not None
    return [unwrap(operand) for operand in value.node.inputs]


def is_total(node: Node) -> bool:
    """Whether `node` reduces a whole array to one number, in a dtype that can be reordered."""
    if node.op not in COMBINERS or node.outputs[0].size != 1 or not is_ordinary(node.inputs[0]):
        return False
    dtype = node.outputs[0].dtype
    return dtype.itemsize >= 4 if node.op == "reduce_sum" else dtype.kind == "b"


def is_flat(node: Node, op: str) -> bool:
    """Whether `node` is a `split` or `concatenate` of one-dimensional arrays."""
    return node.op == op and node.inputs[0].ndim == 1 and all(map(is_ordinary, node.outputs))


def find_joins(graph: Graph) -> dict[Node, tuple[Value, ...]]:
    """The members of each flat concatenation, with nested ones taken as one."""
    joins: dict[Node, tuple[Value, ...]] = {}
    for node in graph.nodes:
        if is_flat(node, "concatenate") and all(map(is_ordinary, node.inputs)):
            members: list[Value] = []
            for operand in node.inputs:
                if operand.node in joins and graph.use_count(operand) == 1:
                    members += joins.pop(operand.node)
                else:
                    members.append(operand)
            joins[node] = tuple(members)
    return joins
