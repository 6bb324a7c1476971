"""Turns the per-leaf `psum`s of a gradient into one for each bucket."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from jaxopt_fuse._ir import Editor, Graph, Node, Value, bind, may_be_partitioned
from jaxopt_fuse._ir.primitives import SHARD_SUMS
from jaxopt_fuse._packing.flat import cut, join
from jaxopt_fuse._packing.layout import fill_buckets
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._passes.buckets.analysis import Analysis, Slot
from jaxopt_fuse._passes.record import Context

# A larger array spends its time on the wire, so merging would only add a copy and stop its
# transfer from overlapping the rest of the backward pass.
_MAX_ELEMENTS = 2**18


def merge_sums(graph: Graph, context: Context) -> Graph:
    groups = [group for group in _independent_sums(graph) if len(group) > 1]
    if not groups:
        return graph
    analysis, editor = Analysis(graph), Editor(graph)
    edits = []
    for group in groups:
        for bucket in _into_buckets(group, analysis, context):
            merged = functools.partial(_sum_together, bucket[0])
            results = editor.call(merged, *(node.inputs[0] for node in bucket), like=bucket[0])
            edits.append((editor.replace([node.outputs[0] for node in bucket], results), bucket))
    merged_graph = editor.finish()
    for edit, bucket in edits:
        if editor.dropped(edit):
            context.declined(bucket[0], "has-effects", "an effect has to happen between two psums")
        else:
            context.applied(bucket[0], "merged-psums", f"merged {len(bucket)} psums into one")
    return merged_graph


def _independent_sums(graph: Graph) -> list[list[Node]]:
    """Sums of one kind, with equally many sums after them, so that none needs another's result."""
    if not any(node.op in SHARD_SUMS for node in graph.nodes):
        return []
    after: dict[Node, int] = {}
    groups: dict[Hashable, list[Node]] = {}
    for node in reversed(graph.nodes):
        height = after.get(node, 0)
        if _can_merge(node):
            kind = node.inputs[0].dtype, node.inputs[0].aval.manual_axis_type
            key = height, node.primitive, kind, node.origin.context, *node.params.items()
            groups.setdefault(key, []).append(node)
        for value in node.inputs:
            if value.node is not None:
                after[value.node] = max(after.get(value.node, 0), height + (node.op in SHARD_SUMS))
    return [group[::-1] for group in groups.values()]


def _can_merge(node: Node) -> bool:
    if node.op not in SHARD_SUMS or len(node.inputs) != 1 or node.effects:
        return False
    operand = node.inputs[0]
    return (
        views.is_ordinary(operand)
        and not (operand.aval.weak_type or may_be_partitioned(operand.aval))
        and not any(isinstance(axis, int) for axis in node.params["axes"])  # an axis of the array
    )


def _into_buckets(
    group: Sequence[Node], analysis: Analysis, context: Context
) -> Iterator[list[Node]]:
    """Gradients of packed leaves are laid out as those are, so that the update reads one buffer."""
    slotted: dict[Node, dict[Node, int]] = {}
    others = []
    for node in group:
        if (slot := _find_slot(node.outputs[0], analysis)) is not None:
            slotted.setdefault(slot.bucket, {})[node] = slot.position
        elif node.inputs[0].size <= _MAX_ELEMENTS:
            others.append(node)
        else:
            context.declined(
                node, "large-psum", f"a psum of {node.inputs[0].size} elements is best left alone"
            )
    for nodes in slotted.values():
        if len(nodes) > 1:
            yield sorted(nodes, key=nodes.__getitem__)
    for bucket in fill_buckets(range(len(others)), [node.inputs[0].shape for node in others]):
        yield [others[position] for position in bucket]


def _find_slot(value: Value, analysis: Analysis) -> Slot | None:
    """A sum may still be transposed, or lose an axis of length one, before it is a gradient."""
    while value not in analysis.slots:
        users = analysis.graph.users(value)
        if len(users) != 1 or [result.size for result in users[0].outputs] != [value.size]:
            return None
        value = users[0].outputs[0]
    return analysis.slots[value]


def _sum_together(node: Node, *arrays: Any) -> list[Any]:
    return cut(bind(node, join(arrays))[0], [array.shape for array in arrays])
