"""Reaches the loops inside `jax.checkpoint`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import versions


def rewrite_checkpoints(graph: ir.Graph, rewrite: Callable[[ir.Graph], ir.Graph]) -> ir.Graph:
    """Apply `rewrite` to the body of each checkpoint, keeping its barrier and its policy."""
    editor = ir.Editor(graph)
    for node in graph.nodes:
        if node.op != "remat2" or node.effects:
            continue
        body = ir.body(node.params["jaxpr"])
        if any(map(_holds_arrays, ir.walk(body))):
            continue
        rewritten = rewrite(body)
        if rewritten is not body:
            editor.replace(node.outputs, _with_body(editor, node, rewritten))
    return editor.finish()


def _holds_arrays(node: ir.Node) -> bool:
    """A checkpoint's body cannot have constants of its own, but one of a `jit` inside it can."""
    return any(isinstance(v, ir.Constant) and ir.literal(v) is None for v in node.inputs)


def _with_body(editor: ir.Editor, node: ir.Node, body: ir.Graph) -> list[ir.Value]:
    def call(*operands: Any) -> Any:
        traced = jax.make_jaxpr(lambda *arrays: ir.emit(body, *arrays))(*operands)
        params = {**node.params, "jaxpr": versions.open_jaxpr(traced)[0]}
        return node.primitive.bind(*operands, **params)

    return editor.call(call, *node.inputs, like=node)
