"""The `buckets` pass: per-leaf updates and reductions run once per flat buffer.

A bucket is any one-dimensional array that the graph splits into leaves or joins from them, so the
pass needs no word from `pack`, and works the same in a loop's body.
"""

from jaxopt_fuse._ir import Graph, rewrite_bodies
from jaxopt_fuse._ir.derivatives import differentiated_as
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._passes.buckets.analysis import Analysis
from jaxopt_fuse._passes.buckets.branches import thread_buckets
from jaxopt_fuse._passes.buckets.collectives import merge_sums
from jaxopt_fuse._passes.buckets.columns import split_column_sums
from jaxopt_fuse._passes.buckets.fuse import Fuser
from jaxopt_fuse._passes.buckets.layers import batch_gradients
from jaxopt_fuse._passes.buckets.shards import thread_shard_maps
from jaxopt_fuse._passes.buckets.tables import delay_tables
from jaxopt_fuse._passes.record import Context


def run(graph: Graph, context: Context) -> Graph:
    original, repeats_work = graph, False
    graph = merge_sums(thread_shard_maps(graph, context), context)
    if any(views.is_flat(node, "split") or views.is_total(node) for node in graph.nodes):
        analysis = Analysis(graph)
        threaded = thread_buckets(analysis, context)
        fuser = Fuser(analysis if threaded is graph else Analysis(threaded), context)
        graph, repeats_work = fuser.run(), fuser.repeats_work()
    graph = delay_tables(split_column_sums(graph, context), context)
    # With a buffer for each leaf, the host takes longer over a call than these kernels do.
    if any(views.is_flat(node, "split") for node in original.nodes):
        graph = batch_gradients(graph, context)
    graph = rewrite_bodies(graph, lambda body: run(body, context))
    # Two copies of a value would share out its cotangent, and 0 * Inf + 1 * Inf is not 1 * Inf.
    if repeats_work and context.may_be_differentiated:
        return differentiated_as(original, graph)
    return graph
