"""Makes the gradient of a large embedding table after the other gradients of a global norm.

All of them are alive when the norm is known. The table's is made from a few rows, with no
workspace, so the peak is lowest if it comes last. XLA's scheduler does not find that order.
"""

import functools
from typing import Any

from jax import lax

from jaxopt_fuse._ir import Editor, Graph, Node, Value, bind, conform, descendants, literal, nbytes
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._passes.buckets.totals import find_sums
from jaxopt_fuse._passes.record import Context

_SHARE = 8  # a table is large if it is one part in so many of the arguments


def delay_tables(graph: Graph, context: Context) -> Graph:
    if not context.target.launches_loops or context.auto_sharded:
        return graph
    least = max(context.target.launch_bytes, nbytes(graph.inputs) // _SHARE)
    tables = [node for node in graph.nodes if _fills_table(node, least)]
    if not tables:
        return graph
    later = descendants(graph, [node.outputs[0] for node in tables])
    sums = (terms for terms in find_sums(graph) if not later.isdisjoint(terms))
    earlier = max(([x for x in terms if x not in later] for terms in sums), key=len, default=[])
    earlier = [x for x in earlier if x.node is not None and views.is_total(x.node)]
    editor = Editor(graph)
    for node in tables if earlier else ():
        fill = functools.partial(_fill_after, node)
        editor.replace(node.outputs, editor.call(fill, *node.inputs[1:], *earlier, like=node))
        context.applied(node, "delayed-table", "made an embedding's gradient after the others")
    return editor.finish()


def _fills_table(node: Node, least: int) -> bool:
    if node.op != "scatter-add" or not node.is_backward:
        return False
    table, _, rows = node.inputs
    is_large = table.nbytes >= max(least, 2 * rows.nbytes)
    return is_large and _is_on_one_device(table) and literal(views.unwrap(table)) == 0


def _is_on_one_device(value: Value) -> bool:
    return bool(value.aval.sharding.mesh.empty)


def _fill_after(scatter: Node, indices: Any, rows: Any, *earlier: Any) -> Any:
    table = scatter.inputs[0]
    zero, rows, _ = lax.optimization_barrier((lax.full((), 0, table.dtype), rows, earlier))
    (filled,) = bind(scatter, lax.broadcast(zero, table.shape), indices, rows)
    return conform(filled, scatter.outputs[0])
