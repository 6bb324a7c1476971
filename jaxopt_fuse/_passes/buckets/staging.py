"""Copies biases, scales and the operands of loops out of their bucket before the model reads them.

Left alone, XLA fuses each slice into the kernels that read it. Every layer's kernels then differ in
an offset, so none can be shared, and a deep model takes several times as long to compile. Behind a
barrier the slices become a few kernels with many results, and the layers are alike again.
"""

import functools
import itertools
from typing import Any

import numpy as np
from jax import lax

from jaxopt_fuse._ir import Editor, Graph, Value
from jaxopt_fuse._ir.primitives import ELEMENTWISE, VIEWS
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._target import Target

_LARGEST = 2**14
_FEWEST = 16
_FOLLOWED = ELEMENTWISE | {"broadcast_in_dim", "reshape", "squeeze"}


def stage_vectors(graph: Graph, target: Target) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        if not views.is_flat(node, "split"):
            continue
        # A piece cannot be replaced by a function of itself, so it is cut out anew.
        ends = itertools.accumulate(x.size for x in node.outputs)
        small = {x: (end - x.size, end) for x, end in zip(node.outputs, ends, strict=True)}
        small = {x: bounds for x, bounds in small.items() if x.size <= _LARGEST}
        vectors = [x for x in small if x.size > 1 and _is_broadcast(graph, x)]
        operands = [x for x in small if x not in vectors and _enters_loop(graph, x)]
        groups = [(_stage, vectors), (_stage, operands)]
        if not target.keeps_barriers:
            groups = [(_stage_in_branch, vectors), (_stage_by_offset, operands)]
        for stage, pieces in groups:
            if len(pieces) >= _FEWEST:
                cut = functools.partial(stage, [small[piece] for piece in pieces])
                editor.replace(pieces, editor.call(cut, node.inputs[0], like=node))
    return editor.finish()


def _stage(ranges: list[tuple[int, int]], bucket: Any) -> list[Any]:
    # XLA merges fusions that read all of one array, but leaves bare slices of it a kernel each. A
    # choice that it cannot see through makes the one look like the other.
    whole = lax.select(lax.optimization_barrier(np.True_), bucket, lax.full_like(bucket, 0))
    return lax.optimization_barrier(_pieces(ranges, whole))


def _stage_in_branch(ranges: list[tuple[int, int]], bucket: Any) -> list[Any]:
    # JAX 0.10.2 fuses across a barrier on a CPU, and then copies the whole bucket to update it.
    pieces = functools.partial(_pieces, ranges)

    def never(bucket: Any) -> list[Any]:
        return [lax.full_like(piece, 0) for piece in pieces(bucket)]

    return lax.cond(lax.optimization_barrier(np.True_), pieces, never, bucket)


def _stage_by_offset(ranges: list[tuple[int, int]], bucket: Any) -> list[Any]:
    """With offsets that come out of a branch, all pieces of one size share their kernel."""
    offsets = [np.int32(start) for start, _ in ranges]
    hidden = lax.cond(lax.optimization_barrier(np.True_), lambda: offsets, lambda: offsets[::-1])
    return [
        lax.dynamic_slice_in_dim(bucket, offset, stop - start, allow_negative_indices=False)
        for offset, (start, stop) in zip(hidden, ranges, strict=True)
    ]


def _pieces(ranges: list[tuple[int, int]], bucket: Any) -> list[Any]:
    return [lax.slice(bucket, (start,), (stop,)) for start, stop in ranges]


def _enters_loop(graph: Graph, piece: Value) -> bool:
    """Whether a loop takes `piece`, for which it needs a buffer and so a kernel of its own."""
    return any(
        user.op in ("scan", "while") or (user.op in VIEWS and _enters_loop(graph, user.outputs[0]))
        for user in graph.users(piece)
    )


def _is_broadcast(graph: Graph, piece: Value) -> bool:
    """Whether `piece` is spread over something larger, as a bias is over a batch."""
    pending, seen = [piece], {piece}
    while pending:
        for user in graph.users(pending.pop()):
            if user.op in _FOLLOWED and (result := user.outputs[0]) not in seen:
                if result.size > piece.size:
                    return True
                seen.add(result)
                pending.append(result)
    return False
