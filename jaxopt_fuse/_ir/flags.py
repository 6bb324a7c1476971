"""Keeps what a product with booleans means to XLA.

XLA compiles `x * flags` as a select if the flags are cast right before the product, and have its
shape. A NaN or an infinity under a false flag then gives zero, and programs rely on that. In any
other arrangement it gives NaN. So a rewrite must neither part such a cast from its product, nor
bring the two together.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_fuse._ir.analysis import is_partitioned
from jaxopt_fuse._ir.bodies import rewrite_bodies, walk
from jaxopt_fuse._ir.editor import Editor
from jaxopt_fuse._ir.emit import conform
from jaxopt_fuse._ir.graph import Graph, Node, Value, is_float, literal
from jaxopt_fuse._ir.varying import varying_like, zeros_of

_NEUTRAL = {"mul": 1, "add": 0}


def select_by_flags(graph: Graph) -> Graph:
    """`graph`, with a select for each product that XLA would turn into one."""
    if not any(map(_flags_and_factor, walk(graph))):
        return graph
    graph = rewrite_bodies(graph, select_by_flags)
    editor = Editor(graph)
    for node in graph.nodes:
        if operands := _flags_and_factor(node):
            select = functools.partial(_select, node.outputs[0])
            editor.replace(node.outputs, editor.call(select, *operands, like=node))
    return editor.finish()


def hide_flags(editor: Editor, value: Value) -> Value:
    """`value`, in a form that stays a factor when it is put beside its product."""
    if not is_float(value) or (flags := _flags(value)) is None:
        return value

    def cast(flags: Any) -> Any:
        return varying_like(conform(flags.astype(jnp.uint8), value), value.aval)

    return editor.call(cast, flags, like=value.node)[0]


def _select(like: Value, flags: Any, factor: Any) -> Any:
    if not is_partitioned(like):
        return conform(jnp.where(flags, factor, 0), like)
    # Unlike those of a product, the operands of a select must be laid out alike.
    whole = (jnp.broadcast_to(x, like.shape) for x in (flags, factor))
    flags, factor = (jax.reshard(x, like.aval.sharding) for x in whole)
    return conform(jnp.where(flags, factor, zeros_of(like.aval)), like)


def _flags_and_factor(node: Node) -> tuple[Value, Value] | None:
    if node.op != "mul" or not is_float(result := node.outputs[0]) or _unchanged(node):
        return None
    for cast, factor in node.inputs, reversed(node.inputs):
        is_alike = (cast.shape, cast.dtype) == (result.shape, result.dtype)
        if is_alike and (flags := _flags(cast)) is not None:
            return flags, factor
    return None


def _flags(value: Value) -> Value | None:
    """The booleans of which `value` is a cast, unless XLA would cast before it broadcasts."""
    while value.node is not None and (source := _unchanged(value.node)):
        value = source
    if value.node is None or value.op != "convert_element_type":
        return None
    (source,) = value.node.inputs
    before = source.node.inputs[0] if source.node and source.op == "broadcast_in_dim" else source
    return source if source.dtype == bool and before.size == source.size else None


def _unchanged(node: Node) -> Value | None:
    """The operand that XLA puts in the place of `node`."""
    if node.op in _NEUTRAL:
        pairs = node.inputs, reversed(node.inputs)
        return next((x for x, other in pairs if literal(other) == _NEUTRAL[node.op]), None)
    is_free = node.op in ("convert_element_type", "copy", "name", "pvary", "stop_gradient")
    return node.inputs[0] if is_free and node.inputs[0].dtype == node.outputs[0].dtype else None
