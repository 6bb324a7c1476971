"""Sums the gradients of biases and scales over the batch in two stages, so that they fill a GPU.

XLA gives every 32 columns of such a sum one thread block, however many rows there are, and moves
the elementwise work around the sum into the same kernel. A layer norm's backward pass then runs on
a few of the GPU's hundred or more processors. The first stage here has many times the blocks, and
all layers share the second.
"""

import collections
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._ir import Editor, Graph, Node, is_partitioned, rounds
from jaxopt_fuse._packing.flat import MAX_OPERANDS, cut
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._target import COLUMNS_PER_BLOCK, LONGEST_UNSPLIT_SUM, Target

_FEWEST_ROWS = 1024
_MOST_PARTS = 32
_FEWEST_SUMS = 4  # to share the cost of the second stage


def split_column_sums(graph: Graph, context: Context) -> Graph:
    if not context.target.splits_sums or context.auto_sharded:
        return graph
    editor = Editor(graph)
    for batch in _find_batches(graph, context.target):
        results = [node.outputs[0] for node in batch]
        add_up = functools.partial(_add_up, _count_parts(batch[0]), [x.shape for x in results])
        operands = [node.inputs[0] for node in batch]
        editor.replace(results, editor.call(add_up, *operands, like=batch[0]))
        context.applied(
            batch[0], "split-sums", f"spread {len(batch)} sums over the batch across the GPU"
        )
    return editor.finish()


def _find_batches(graph: Graph, target: Target) -> list[list[Node]]:
    parts = {node: count for node in graph.nodes if (count := _count_parts(node))}
    # More columns give every processor a block anyway.
    most = COLUMNS_PER_BLOCK * target.processors
    parts = {node: count for node, count in parts.items() if node.outputs[0].size <= most}
    groups: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node, number in rounds(graph, parts).items():
        result = node.outputs[0]
        groups[number, parts[node], _wide(result.dtype), result.aval.manual_axis_type].append(node)
    return [
        group[start : start + MAX_OPERANDS]
        for group in groups.values()
        if len(group) >= _FEWEST_SUMS
        for start in range(0, len(group), MAX_OPERANDS)
    ]


def _count_parts(node: Node) -> int:
    """Into how many equal runs to cut the rows that `node` sums; 0 to leave it alone."""
    if node.op != "reduce_sum" or not node.is_backward:
        return 0
    (operand,), (result,) = node.inputs, node.outputs
    axes = sorted(node.params["axes"])
    rows = math.prod(operand.shape[: len(axes)])
    if (
        axes == list(range(len(axes)))
        and _FEWEST_ROWS <= rows <= LONGEST_UNSPLIT_SUM
        and result.size > 1
        and jnp.issubdtype(result.dtype, jnp.floating)
        and result.dtype.itemsize > 1
        and not result.aval.weak_type
        and not any(map(is_partitioned, (operand, result)))
    ):
        return next((n for n in range(_MOST_PARTS, _MOST_PARTS // 4, -1) if rows % n == 0), 0)
    return 0


def _wide(dtype: Any) -> Any:
    return jnp.dtype(jnp.float32) if dtype.itemsize < 4 else dtype


def _add_up(parts: int, shapes: Sequence[tuple[int, ...]], *arrays: Any) -> list[Any]:
    partial_sums = []
    for array, shape in zip(arrays, shapes, strict=True):
        columns = math.prod(shape)
        runs = lax.reshape(array, (parts, array.size // (parts * columns), columns))
        # Without the barrier XLA would make one sum of the two again.
        partial_sums.append(lax.optimization_barrier(jnp.sum(runs, 1, _wide(array.dtype))))
    totals = cut(lax.reduce_sum(lax.concatenate(partial_sums, 1), (0,)), shapes)
    return [total.astype(array.dtype) for total, array in zip(totals, arrays, strict=True)]
