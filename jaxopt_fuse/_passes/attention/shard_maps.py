"""Differentiation makes two `shard_map`s of one, and passes the scores from one to the other.

Here the second computes them again, so that each holds a whole attention.
"""

import functools
from typing import Any

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.bodies import call_shard_map, shard_map_operands, shard_map_settings
from jaxopt_fuse._passes.attention.layers import is_mask_of, scores_and_weights
from jaxopt_fuse._passes.attention.splitting import split_axes


def without_passed_scores(graph: ir.Graph) -> ir.Graph:
    editor = ir.Editor(graph)
    maps = [node for node in graph.nodes if node.op == "shard_map" and not node.effects]
    for backward in maps:
        makers = {x.node for x in backward.inputs}
        for forward in maps:
            is_pair = forward in makers and shard_map_settings(forward) == shard_map_settings(
                backward
            )
            if is_pair and (results := _recomputing(editor, forward, backward)):
                editor.replace(backward.outputs, results)
                break
    lean = editor.finish()
    return graph if lean is graph else _without_unread_results(lean)


def _recomputing(editor: ir.Editor, forward: ir.Node, backward: ir.Node) -> list[ir.Value]:
    """The results of `backward`, if it reads scores from `forward`, without doing so."""
    first, (second,) = split_axes(*ir.bodies(forward)), ir.bodies(backward)
    followed, read = scores_and_weights(first), shard_map_operands(backward)
    results = zip(forward.outputs, forward.params["out_specs"], strict=True)
    passed = {y: x for y, x in zip(results, first.outputs, strict=True) if y in read}
    if followed.isdisjoint(passed.values()):
        return []
    given = set(first.inputs)
    dropped = {y: x for y, x in passed.items() if x in followed or is_mask_of(x, given)}
    held = {x: y for y, x in passed.items() if y not in dropped}
    held |= dict(zip(first.inputs, shard_map_operands(forward), strict=True))
    needed = [x for x in ir.frontier(dropped.values(), held.__contains__) if x in held]
    recipe = ir.subgraph(first, needed, dropped.values())
    operands = list(
        dict.fromkeys([*(y for y in read if y not in dropped), *(held[x] for x in needed)])
    )

    def shard(*arrays: Any) -> list[Any]:
        local = dict(zip(operands, arrays, strict=True))
        local.update(zip(dropped, ir.emit(recipe, *(local[held[x]] for x in needed)), strict=True))
        return ir.emit(second, *map(local.__getitem__, read))

    return call_shard_map(editor, backward, shard, operands, backward.params["out_specs"])


def _without_unread_results(graph: ir.Graph) -> ir.Graph:
    editor = ir.Editor(graph)
    for node in graph.nodes:
        live = [y for y in node.outputs if graph.use_count(y)]
        if node.op == "shard_map" and not node.effects and len(live) < len(node.outputs):
            (body,) = ir.bodies(node)
            lean = ir.subgraph(body, body.inputs, [body.outputs[y.index] for y in live])
            specs = [node.params["out_specs"][y.index] for y in live]
            shard, operands = functools.partial(ir.emit, lean), shard_map_operands(node)
            editor.replace(live, call_shard_map(editor, node, shard, operands, specs))
    return editor.finish()
