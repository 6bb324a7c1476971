"""Simplifies the step of a loop before the loop itself is looked at."""

import functools
from typing import Any

from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.linalg import expand_linalg


def simplify_step(step: ir.Graph, loop: ir.Node, context: Context) -> ir.Graph:
    """`step` without scans of a single step, and with small linear algebra written out."""
    step = _inline_single_steps(step, context)
    largest = context.target.largest_expanded_matrix
    expanded = expand_linalg(step, largest) if largest else step
    if expanded is not step:
        message = "wrote a step's small factorizations and solves as elementwise operations"
        context.applied(loop, "expanded-linalg", message)
    return expanded


def _inline_single_steps(graph: ir.Graph, context: Context) -> ir.Graph:
    """A cell that is applied to one step is often a scan, which would hide its weights."""
    editor = ir.Editor(graph)
    for node in graph.nodes:
        if node.op != "scan" or node.params["length"] != 1 or node.effects:
            continue
        once = functools.partial(_once, ir.Scan.of(node))
        editor.replace(node.outputs, editor.call(once, *node.inputs, like=node))
        context.applied(node, "inlined", "made a scan of one step part of the loop around it")
    return editor.finish()


def _once(scan: ir.Scan, *operands: Any) -> list[Any]:
    consts, init, xs = scan.split_inputs(operands)
    rows = [lax.squeeze(x, [0]) for x in xs]
    arrays = map(ir.conform, [*consts, *init, *rows], scan.body.inputs)
    carry, ys = scan.split_outputs(ir.emit(scan.body, *arrays))
    stacks = (lax.expand_dims(y, [0]) for y in ys)
    return list(map(ir.conform, [*carry, *stacks], scan.node.outputs))
