"""Joins the gradients that a cell with one matrix for each gate takes gate by gate.

The backward step joins its gates anyway, for the recurrent matmul. One matmul over that array then
gives all the weight gradients, and one sum all the bias gradients. Cutting those up again is a copy
of the weights, which is little beside the copy of each gate that a kernel's stack is spared.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.analyse.sums import find_sums
from jaxopt_fuse._scan.loop import Loop


def join_sums(loop: Loop) -> Loop:
    """Where each part of a join goes into the same kind of total, take that total of the whole."""
    body, totalled = loop.body, set(find_sums(loop).nodes)
    editor = ir.Editor(body)
    for join in body.nodes:
        if not _is_join_of_gates(join, loop):
            continue
        readers = [
            {_role(node, part): node for node in body.users(part) if node in totalled}
            for part in join.inputs
        ]
        for role, first in readers[0].items():
            if role is None or any(role not in others for others in readers):
                continue
            side = first.inputs.index(join.inputs[0])
            operands = [*first.inputs[:side], join.outputs[0], *first.inputs[side + 1 :]]
            sizes = [part.shape[-1] for part in join.inputs]
            at_once = functools.partial(_at_once, first, sizes, _last_axis_in_result(first, side))
            results = editor.call(at_once, *operands, like=first)
            editor.replace([own[role].outputs[0] for own in readers], results)
    return loop.with_body(editor.finish())


def _is_join_of_gates(node: ir.Node, loop: Loop) -> bool:
    return (
        node.op == "concatenate"
        and node.params["dimension"] == node.outputs[0].ndim - 1
        and all(part in loop.cycles for part in node.inputs)
    )


def _role(node: ir.Node, part: ir.Value) -> Hashable | None:
    """What `node` does with `part`, or None unless it treats each column of `part` on its own."""
    side = node.inputs.index(part)
    if node.op == "reduce_sum":
        used = node.params["axes"]
    elif node.op == "dot_general" and node.inputs.count(part) == 1:
        summed, batch = node.params["dimension_numbers"]
        used = (*summed[side], *batch[side])
    else:
        return None
    others = tuple(None if value is part else value for value in node.inputs)
    weak = node.outputs[0].aval.weak_type
    return None if part.ndim - 1 in used else (node.op, others, weak, *node.params.items())


def _last_axis_in_result(node: ir.Node, side: int) -> int:
    if node.op == "dot_general" and side == 0:
        (summed, _), _ = node.params["dimension_numbers"]
        return node.inputs[0].ndim - len(summed) - 1
    return node.outputs[0].ndim - 1


def _at_once(node: ir.Node, sizes: Sequence[int], axis: int, *operands: Any) -> Sequence[Any]:
    return lax.split(ir.bind(node, *operands)[0], sizes, axis)
