"""Hands buckets whole through a `shard_map`, so that an update in its body can be fused too."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxopt_fuse._ir import Editor, Graph, Node, Value, body, emit
from jaxopt_fuse._ir.bodies import shard_map_operands, shard_map_settings
from jaxopt_fuse._packing.flat import cut, join
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._passes.record import Context


def thread_shard_maps(graph: Graph, context: Context) -> Graph:
    mapped = [node for node in graph.nodes if node.op == "shard_map" and not node.effects]
    if not mapped:
        return graph
    editor, joins = Editor(graph), views.find_joins(graph)
    for node in mapped:
        pieces = _replicated_pieces(node)
        groups = [found for members in joins.values() if (found := _results_among(members, node))]
        splits = list({piece.node: None for piece in pieces.values() if piece.node})
        if splits and groups:
            others = [value for index, value in enumerate(node.inputs) if index not in pieces]
            threaded = functools.partial(_shard_map, node, splits, pieces, groups)
            operands = [*(split.inputs[0] for split in splits), *others]
            editor.replace(node.outputs, editor.call(threaded, *operands, like=node))
            context.applied(
                node, "through-shard-map", f"passed {len(splits)} buckets whole through a shard_map"
            )
    return editor.finish()


def _replicated_pieces(node: Node) -> dict[int, Value]:
    """By position, the operands that are cut from a bucket and that every shard sees whole."""
    pieces = {}
    for index, (value, spec) in enumerate(shard_map_operands(node)):
        piece = views.unwrap(value)
        is_cut = piece.size == value.size and piece.node and views.is_flat(piece.node, "split")
        if is_cut and _is_replicated(spec):
            pieces[index] = piece
    return pieces


def _results_among(members: Sequence[Value], node: Node) -> list[Value]:
    """The members of a bucket that are replicated results of `node`, if there are several."""
    found = [
        value
        for value in map(views.unwrap, members)
        if value.node is node
        and _is_replicated(node.params["out_specs"][value.index])
        and not value.aval.weak_type
    ]
    return found if len(found) > 1 else []


def _is_replicated(spec: jax.P) -> bool:
    return not (any(spec.partitions) or spec.reduced or spec.unreduced)


def _shard_map(
    node: Node,
    splits: Sequence[Node],
    pieces: dict[int, Value],
    groups: Sequence[Sequence[Value]],
    *operands: Any,
) -> list[Any]:
    params = node.params
    grouped = {value for group in groups for value in group}
    others = [value for value in node.outputs if value not in grouped]

    def shard(buckets: list[Any], arguments: list[Any]) -> tuple[list[Any], list[Any]]:
        held: dict[Value, Any] = {}
        for split, bucket in zip(splits, buckets, strict=True):
            shapes = [value.shape for value in split.outputs]
            held.update(zip(split.outputs, cut(bucket, shapes), strict=True))
        remaining = iter(arguments)
        inputs = [
            lax.reshape(held[pieces[index]], value.shape) if index in pieces else next(remaining)
            for index, value in enumerate(node.inputs)
        ]
        results = emit(body(params["jaxpr"]), *inputs)
        flats = [join([results[value.index] for value in group]) for group in groups]
        return flats, [results[value.index] for value in others]

    in_specs = [spec for index, spec in enumerate(params["in_specs"]) if index not in pieces]
    flats, rest = jax.shard_map(
        shard,
        in_specs=(jax.P(), in_specs),
        out_specs=(jax.P(), [params["out_specs"][value.index] for value in others]),
        **shard_map_settings(node),
    )(list(operands[: len(splits)]), list(operands[len(splits) :]))
    results = dict(zip(others, rest, strict=True))
    for group, flat in zip(groups, flats, strict=True):
        results.update(zip(group, cut(flat, [value.shape for value in group]), strict=True))
    return [results[value] for value in node.outputs]
