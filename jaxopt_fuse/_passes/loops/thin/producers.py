"""Moves arithmetic on a whole stack into the step that reads it, which spares a pass over memory.

XLA fuses nothing into a generated kernel. If the stack is a forward loop's result, it may then be
read by the backward loop alone, and need not be stored at all.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ARITHMETIC, MATMULS
from jaxopt_fuse._kernels.ops.scalars import has_type
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.recompute import recompute


class _Chain(NamedTuple):
    """`nodes` in turn, on `source` with its axes in `order`. Their other operands are numbers."""

    source: ir.Value
    order: Sequence[int]
    nodes: Sequence[ir.Node]


def absorb_producers(graph: ir.Graph, context: Context) -> ir.Graph:
    """A network's stacks are left to XLA, which fuses such arithmetic into its matmuls."""
    if context.target.architecture is None or "kernels" not in context.passes:
        return graph
    editor = ir.Editor(graph)
    for node in (node for node in graph.nodes if node.op == "scan" and not node.effects):
        loop = Loop.of(node, graph, context.auto_sharded)
        is_network = any(inner.op in MATMULS for inner in ir.walk(loop.body))
        if loop.length < 2 or is_network or not loop.is_on_one_device:
            continue
        chains = {x: chain for x in loop.xs if (chain := _chain_of(x, graph)).nodes}
        if chains:
            for x, chain in chains.items():
                loop = _absorb(editor, loop, x, chain)
            editor.replace(
                loop.results, editor.call(loop.as_scan().emit, *loop.operands, like=node)
            )
            message = f"a scan computes {len(chains)} of its inputs a step at a time"
            context.applied(node, "computed-in-step", message)
    return editor.finish()


def _chain_of(x: ir.Value, graph: ir.Graph) -> _Chain:
    """The longest that nothing else reads, and whose source is no larger than `x`."""
    chain = best = _Chain(x, range(x.ndim), [])
    users = graph.use_count(x)
    while (node := chain.source.node) is not None and users == 1:
        arrays = {value for value in node.inputs if _number(value) is None}
        if len(arrays) != 1 or node.op not in (*ARITHMETIC, "transpose"):
            break
        (source,) = arrays
        if has_type(x.dtype) and not has_type(source.dtype):  # that would cost the loop its kernel
            break
        if node.op == "transpose":
            order = [node.params["permutation"][axis] for axis in chain.order]
            chain = _Chain(source, order, chain.nodes)
        elif source.shape == chain.source.shape:
            chain = _Chain(source, chain.order, [node, *chain.nodes])
        else:
            break
        best = chain if source.nbytes <= x.nbytes else best
        users = graph.use_count(source) - node.inputs.count(source) + 1
    return best


def _number(value: ir.Value) -> ir.Value | None:
    """The scalar that fills `value`, if one does."""
    while value.op == "broadcast_in_dim" and value.node is not None:
        value = value.node.inputs[0]
    return None if value.ndim else value


def _absorb(editor: ir.Editor, loop: Loop, x: ir.Value, chain: _Chain) -> Loop:
    found = (_number(value) for node in chain.nodes for value in node.inputs)
    numbers = list(dict.fromkeys(number for number in found if number is not None))

    def compute(*arrays: Any) -> list[Any]:
        *scalars, step = arrays
        filled = {n: lax.broadcast(s, step.shape) for n, s in zip(numbers, scalars, strict=True)}
        for node in chain.nodes:
            (step,) = ir.bind(node, *(filled.get(_number(v), step) for v in node.inputs))  # type: ignore[arg-type]
        return [ir.conform(step, loop.step_xs[loop.xs.index(x)])]

    source = chain.source
    if not np.array_equal(chain.order, range(x.ndim)):
        transpose = functools.partial(lax.transpose, permutation=chain.order)
        (source,) = editor.call(transpose, source, like=loop.node)
    one = ir.trace(lambda stack: stack[0], source.aval).outputs[0]
    recipe = ir.trace(compute, *(number.aval for number in numbers), one.aval)
    return recompute(loop, [x], recipe, numbers, [source])
