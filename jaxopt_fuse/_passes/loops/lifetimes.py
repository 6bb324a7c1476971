"""Keeps XLA's GPU backend from making copies of the weights, or from keeping them for long."""

import collections
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import versions
from jaxopt_fuse._passes.loops.loop import Loop


def with_short_lifetimes(
    loop: Loop, function: Callable[..., list[Any]], *operands: Any
) -> list[Any]:
    """`function(*operands)`, with barriers that only affect memory."""
    consts, init, xs = loop.as_scan().split_inputs(operands)
    if versions.is_transposed(loop.node.origin.source):
        # Otherwise the weights are laid out for both passes at once, before the forward one.
        consts, xs = lax.optimization_barrier((consts, xs))
    graph = ir.trace(function, *map(jax.typeof, operands))
    return ir.emit(_keep_apart(graph), *consts, *init, *xs)


def _keep_apart(graph: ir.Graph) -> ir.Graph:
    """XLA joins matmuls that share an operand, even if that copies more than it saves."""
    sharers = collections.Counter(
        value for node in graph.nodes if node.op == "dot_general" for value in node.inputs
    )
    editor = ir.Editor(graph)
    for node in graph.nodes:
        if node.op == "dot_general" and any(sharers[value] > 1 for value in node.inputs):
            *activations, weight = sorted(value.size for value in (*node.inputs, *node.outputs))
            if weight > sum(activations):
                fenced = editor.call(lambda *pair: lax.optimization_barrier(pair), *node.inputs)
                alone = ir.subgraph(graph, node.inputs, node.outputs)
                editor.replace(node.outputs, editor.inline(alone, *fenced))
    return editor.finish()
