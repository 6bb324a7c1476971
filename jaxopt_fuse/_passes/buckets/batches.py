"""Per-leaf reductions, such as the norms behind a trust ratio, that can run as one."""

from collections.abc import Container

from jaxopt_fuse._ir import Node, rounds
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._passes.buckets.analysis import Analysis, rows_by_slot


def find_batches(analysis: Analysis, taken: Container[Node]) -> list[list[Node]]:
    """Groups of reductions, one per leaf of a bucket and in its order, leaving out `taken`."""
    leaves = {
        node: leaf
        for node in analysis.graph.nodes
        if views.is_total(node) and node not in taken
        if (leaf := views.unwrap(node.inputs[0])) in analysis.slots
    }
    entries = []
    for node, number in rounds(analysis.graph, leaves).items():
        leaf = leaves[node]
        kind = node.op, leaf.dtype, leaf.aval.manual_axis_type, analysis.form.get(leaf), number
        entries.append((node, analysis.slots[leaf], kind))
    return rows_by_slot(entries)
