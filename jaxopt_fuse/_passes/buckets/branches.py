"""Hands buckets whole through a `cond`, so that an update inside a branch can be fused too."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxopt_fuse._ir import Editor, Graph, Node, Value, bodies, emit
from jaxopt_fuse._packing.flat import cut, join
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._passes.buckets.analysis import Analysis, rows_by_slot
from jaxopt_fuse._passes.record import Context


def thread_buckets(analysis: Analysis, context: Context) -> Graph:
    editor = Editor(analysis.graph)
    for node in analysis.graph.nodes:
        if node.op != "cond" or node.effects or node.params.get("branches_platforms") is not None:
            continue
        # Cutting a leaf out inside the branch saves copying it out to pass it in.
        splits = {_split_behind(value): None for value in node.inputs[1:]}
        buckets = [split for split in splits if split is not None]
        groups = _group_results(node, analysis)
        if buckets and groups:
            operands = [*(split.inputs[0] for split in buckets), *node.inputs]
            branch = functools.partial(_cond, node, buckets, groups)
            editor.replace(node.outputs, editor.call(branch, *operands, like=node))
            context.applied(
                node, "through-cond", f"passed {len(buckets)} buckets whole through a cond"
            )
    return editor.finish()


def _split_behind(value: Value) -> Node | None:
    piece = views.unwrap(value)
    is_piece = piece.size == value.size and piece.node and views.is_flat(piece.node, "split")
    return piece.node if is_piece else None


def _group_results(node: Node, analysis: Analysis) -> list[list[Value]]:
    """The results of `node` that end up in one bucket, in its order."""
    return rows_by_slot(
        (value, analysis.slots[value], (value.dtype, value.aval.manual_axis_type))
        for value in node.outputs
        if value in analysis.slots and views.is_ordinary(value) and not value.aval.weak_type
    )


def _cond(
    node: Node, splits: Sequence[Node], groups: Sequence[Sequence[Value]], *operands: Any
) -> list[Any]:
    buckets, (index, *arguments) = operands[: len(splits)], operands[len(splits) :]
    grouped = {value for group in groups for value in group}
    others = [value for value in node.outputs if value not in grouped]

    def run(branch: Graph) -> tuple[list[Any], list[Any]]:
        pieces: dict[Value, Any] = {}
        for split, bucket in zip(splits, buckets, strict=True):
            shapes = [value.shape for value in split.outputs]
            pieces.update(zip(split.outputs, cut(bucket, shapes), strict=True))
        inputs = [
            lax.reshape(pieces[views.unwrap(value)], value.shape) if _split_behind(value) else array
            for value, array in zip(node.inputs[1:], arguments, strict=True)
        ]
        results = emit(branch, *inputs)
        flats = [join([results[value.index] for value in group]) for group in groups]
        return flats, [results[value.index] for value in others]

    flats, rest = lax.switch(index, [functools.partial(run, branch) for branch in bodies(node)])
    results = dict(zip(others, rest, strict=True))
    for group, flat in zip(groups, flats, strict=True):
        results.update(zip(group, cut(flat, [value.shape for value in group]), strict=True))
    return [results[value] for value in node.outputs]
