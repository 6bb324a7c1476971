"""Keeps a plan runnable on a CPU, if it was made for a device with mixed-precision matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._passes.loops.thin.totals import widened_on_cpu


def portable(function: Callable[..., list[Any]], plan: Plan) -> Callable[..., list[Any]]:
    """`function`, which carries out `plan`, with a float32 form of each such matmul."""
    if not any(map(_is_mixed, plan.loop.body.nodes)):
        return function
    return lambda *arrays: ir.emit(_widen(ir.trace(function, *map(jax.typeof, arrays))), *arrays)


def _widen(graph: ir.Graph) -> ir.Graph:
    editor = ir.Editor(graph)
    for node in filter(_is_mixed, graph.nodes):
        either = functools.partial(widened_on_cpu, functools.partial(ir.bind, node))
        editor.replace(node.outputs, editor.call(either, *node.inputs, like=node))
    return ir.rewrite_bodies(editor.finish(), _widen)


def _is_mixed(node: ir.Node) -> bool:
    if node.op != "dot_general" or not ir.is_float(node.inputs[0]):
        return False
    return node.inputs[0].dtype.itemsize < 4 <= node.outputs[0].dtype.itemsize
