"""Keeps XLA's GPU backend from making copies of the weights, or from keeping them for long."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._scan.loop import Loop


def with_short_lifetimes(
    function: Callable[..., list[Any]],
    loop: Loop,
    *operands: Any,
) -> list[Any]:
    """`function(*operands)`, with barriers that only affect memory. It runs `loop`.

    XLA would otherwise lay the weights out for both passes at once, before the forward one. Each
    barrier holds one array: `jax.linear_transpose` takes all that pass through one to be linear.
    """
    weights = {x for x in loop.consts if x.ndim > 1 and loop.is_backward}
    arrays = [
        _hide(a, 0) if x in weights else a for a, x in zip(operands, loop.operands, strict=True)
    ]
    return ir.emit(_keep_apart(ir.trace(function, *map(jax.typeof, operands))), *arrays)


def _keep_apart(graph: ir.Graph) -> ir.Graph:
    """XLA joins matmuls that share an operand, even if that copies more than it saves."""
    products = {node: _factors(node) for node in graph.nodes}
    sharers = collections.Counter(value for factors in products.values() for value in factors)
    editor = ir.Editor(graph)
    for number, (node, factors) in enumerate(products.items(), 1):
        if any(sharers[value] > 1 for value in factors):
            *activations, weight = sorted(value.size for value in (*factors, *node.outputs))
            if weight > sum(activations):
                hide = functools.partial(_hide, tag=number)
                fenced = [editor.call(hide, factor)[0] for factor in factors]
                alone = ir.subgraph(graph, factors, node.outputs)
                editor.replace(node.outputs, editor.inline(alone, *fenced))
    return editor.finish()


def _factors(node: ir.Node) -> Sequence[ir.Value]:
    """The operands of a matmul, which may have a version for each platform."""
    if node.op == "cond" and node.inputs[0].op == "platform_index":
        branches = (inner for body in ir.bodies(node) for inner in body.nodes)
        return node.inputs[1:] if any(inner.op == "dot_general" for inner in branches) else ()
    return node.inputs if node.op == "dot_general" else ()


def _hide(array: Any, tag: int) -> Any:
    """`array`, which XLA cannot tell is the same as under another `tag`."""
    return lax.optimization_barrier((array, np.int32(tag)))[0]
