"""Makes a step that reads `array[i]` cost what it would if it were given `array` as xs.

The gradient of such a read adds an array of zeros with one slice set to a carry of full length, in
every step. Here the slices are stacked instead, and added once after the loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ADDITIONS
from jaxopt_fuse._passes.loops.analyse.sums import added_to
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan import counters
from jaxopt_fuse._scan.indices import HostValues
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._scan.windows import (
    INDEXED_READS,
    WRITES,
    Block,
    Window,
    as_read,
    as_write,
    is_zeros,
)

Indices = Callable[[ir.Value], np.ndarray | None]


class _Slice(NamedTuple):
    """A step puts `update` in zeros of this `shape`, and adds them with their `axes` so ordered."""

    update: ir.Value
    block: Block  # where all the steps do
    shape: tuple[int, ...]
    axes: tuple[int, ...]


def scan_indexed_arrays(graph: ir.Graph, context: Context) -> ir.Graph:
    """`graph`, with the arrays that its scans go through by index as their xs and ys."""
    scans = [node for node in graph.nodes if node.op == "scan" and not node.effects]
    loops = [Loop.of(node, graph, context.auto_sharded) for node in scans]
    if context.auto_sharded or not any(map(_indexes, loops)):
        return graph
    editor, host = ir.Editor(graph), HostValues()
    for loop in loops:
        if loop.length < 2:
            continue
        stack = functools.cache(functools.partial(_stack_of, loop, ir.Editor(graph)))
        # A backward loop gets its indices from the forward one.
        for y, value in zip(loop.ys, loop.step_ys, strict=True):
            if (stacked := stack(value)) is not None:
                host.equate([y], [stacked])
        indices = functools.partial(_indices, host, stack)
        reads, sums = _whole_reads(loop, indices), _sliced_sums(loop, indices)
        if reads or sums:
            _rewrite(editor, loop, reads, sums)
            count = len(reads) + len(sums)
            message = f"a scan takes {count} arrays a step at a time, in place of indexing them"
            context.applied(loop.node, "scanned-by-index", message)
    return editor.finish()


def _indexes(loop: Loop) -> bool:
    return any(node.op in INDEXED_READS or node.op in WRITES for node in loop.body.nodes)


def _stack_of(loop: Loop, scratch: ir.Editor, value: ir.Value) -> ir.Value | None:
    """A small integer `value` of the body over all steps, if no carry but counters goes into it."""
    if not isinstance(value.dtype, np.dtype) or value.dtype.kind not in "iu" or value.size > 8:
        return None
    read = set(ir.frontier([value], lambda _: False))
    strides = {
        index: counters.stride_of(before, loop.carry_out[index])
        for index, before in enumerate(loop.carry_in)
        if before in read
    }
    if None in strides.values() or not all(x.op in HostValues.OPS for x in ir.ancestors([value])):
        return None
    recipe = ir.subgraph(loop.body, loop.body.inputs, [value])

    def over_steps(*operands: Any) -> Any:
        consts, init, xs = loop.scan.split_inputs(operands)
        counts = {
            index: counters.at_each_step(init[index], stride or 0, loop.length, loop.scan.reverse)
            for index, stride in strides.items()
        }

        def step(counts: dict[int, Any], x: list[Any]) -> list[Any]:
            return ir.emit(recipe, *consts, *(counts.get(i, c) for i, c in enumerate(init)), *x)

        return jax.vmap(step, axis_size=loop.length)(counts, xs)

    return scratch.call(over_steps, *loop.operands)[0]


def _indices(
    host: HostValues, stack: Callable[[ir.Value], ir.Value | None], value: ir.Value
) -> np.ndarray | None:
    numbers = None if (stacked := stack(value)) is None else host.get(stacked)
    return None if numbers is None else numbers.reshape(len(numbers), value.size)


def _block(window: Window, array: ir.Value) -> Block | None:
    try:
        return None if ir.is_partitioned(array) else Block.of([window])
    except Refusal:
        return None


def _whole_reads(loop: Loop, indices: Indices) -> dict[ir.Value, ir.Value]:
    """Each value that is row `t` of an operand in step `t`, with that operand.

    Any other window would have to be copied out first, and costs no more to read where it is.
    """
    outer = dict(zip(loop.step_consts, loop.consts, strict=True))
    reads = {}
    for node in loop.body.nodes:
        if node.op in INDEXED_READS and node.inputs[0] in outer:
            array, (value,) = node.inputs[0], node.outputs
            read = as_read(value, indices)
            block = read and _block(read.window, array)
            if block and block == Block(0, range(loop.length), (0,) * array.ndim, array.shape):
                squeezed = [x.outputs[0] for x in loop.body.users(value) if x.op == "squeeze"]
                reads.update(dict.fromkeys([value, *squeezed], outer[array]))
    return reads


def _sliced_sums(loop: Loop, indices: Indices) -> dict[int, list[_Slice]]:
    """The carries to which a step adds nothing but slices, each step at a place of its own."""
    sums = {}
    for index, carry in enumerate(loop.carry_in):
        terms = [(term, tuple(range(carry.ndim))) for term in added_to(loop, index)]
        slices: list[_Slice] = []
        for term, axes in terms:  # grows as we go
            if term.node is not None and term.op in ADDITIONS:
                terms += ((x, axes) for x in term.node.inputs)
                continue
            if term.node is not None and term.op == "transpose" and term.ndim == carry.ndim:
                order = term.node.params["permutation"]
                terms.append((term.node.inputs[0], tuple(order[axis] for axis in axes)))
                continue
            write = as_write(term, indices)
            is_added = write is not None and write.combine != "mul" and is_zeros(write.array)
            block = _block(write.window, carry) if write and is_added else None
            if write is None or block is None or term.size != carry.size:
                slices = []
                break
            slices.append(_Slice(write.update, block, term.shape, axes))
        if slices:
            sums[index] = slices
    return sums


def _rewrite(
    editor: ir.Editor, loop: Loop, reads: dict[ir.Value, ir.Value], sums: dict[int, list[_Slice]]
) -> None:
    arrays = list(dict.fromkeys(reads.values()))
    # A residual that is only such a row is the array itself.
    copies = {
        y: reads[value]
        for y, value in zip(loop.ys, loop.step_ys, strict=True)
        if value in reads
        and (y.shape, y.aval.weak_type) == (reads[value].shape, reads[value].aval.weak_type)
    }
    editor.replace(copies, copies.values())
    kept = {y: value for y, value in zip(loop.ys, loop.step_ys, strict=True) if y not in copies}
    carried = [index for index in range(len(loop.init)) if index not in sums]
    updates = [x.update for slices in sums.values() for x in slices]
    wanted = [*(loop.carry_out[index] for index in carried), *kept.values(), *updates]
    given = [*loop.step_consts, *(loop.carry_in[index] for index in carried), *loop.step_xs]
    body = ir.subgraph(loop.body, [*given, *reads], wanted)

    def run(*operands: Any) -> list[Any]:
        consts, init, xs = loop.scan.split_inputs(operands[len(arrays) :])
        is_read = [body.use_count(x) > 0 for x in loop.step_xs]

        def step(carry: list[Any], item: Any) -> tuple[Any, Any]:
            rows = dict(zip(arrays, item[1], strict=True))
            pieces = [lax.reshape(rows[array], value.shape) for value, array in reads.items()]
            outputs = ir.emit(body, *consts, *carry, *item[0], *pieces)
            return outputs[: len(carry)], outputs[len(carry) :]

        items = (
            [x if flag else None for x, flag in zip(xs, is_read, strict=True)],
            operands[: len(arrays)],
        )
        scan = loop.scan
        carry, ys = lax.scan(
            step, [init[i] for i in carried], items, scan.length, scan.reverse, scan.unroll
        )
        finals, stacks = dict(zip(carried, carry, strict=True)), iter(ys[len(kept) :])
        for index, slices in sums.items():
            parts = (lax.transpose(_placed(next(stacks), x.block, x.shape), x.axes) for x in slices)
            finals[index] = functools.reduce(lax.add, parts, init[index])
        results = [*(finals[index] for index in range(len(init))), *ys[: len(kept)]]
        return list(map(ir.conform, results, [*loop.finals, *kept]))

    editor.replace([*loop.finals, *kept], editor.call(run, *arrays, *loop.operands, like=loop.node))


def _placed(stack: Any, block: Block, shape: Sequence[int]) -> Any:
    """Zeros of this `shape`, with each step's slice of `stack` in its place."""
    others = [size for axis, size in enumerate(block.sizes) if axis != block.axis]
    stack = lax.reshape(stack, (len(block.rows), *others))
    stack = jax.numpy.moveaxis(stack[:: block.rows.step], 0, block.axis)
    gaps = zip(block.starts, block.sizes, shape, strict=True)
    config = [(start, whole - start - size, 0) for start, size, whole in gaps]
    return (
        stack if stack.shape == tuple(shape) else lax.pad(stack, np.zeros((), stack.dtype), config)
    )
