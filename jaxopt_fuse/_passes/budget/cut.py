"""Replace a forward scan and its backward scans by scans over blocks."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from jaxopt_fuse._ir import Editor, Scan, Value, barrier, subgraph
from jaxopt_fuse._passes.budget.loops import Loop
from jaxopt_fuse._passes.budget.plan import Plan
from jaxopt_fuse._scan.blocks import scan_blocks

Arrays = list[Any]


def cut(editor: Editor, loop: Loop, plan: Plan) -> None:
    """Add the blocked form of `loop` to `editor`, in place of the old one."""
    forward, node = loop.forward, loop.forward.node

    def first_sweep(*operands: Any) -> Any:
        consts, init, xs = forward.split_inputs(operands)
        return _sweep(_keeping(forward, loop.kept), consts, init, xs, forward.length, plan[0])

    old = [*node.outputs[: forward.num_carry], *loop.kept]
    results = editor.call(first_sweep, *node.inputs, like=node)
    new, checkpoints = results[: len(old)], results[len(old) :]
    for backward, ys in loop.backwards:
        old += [*backward.node.outputs[: backward.num_carry], *ys]
        new += _cut_backward(editor, loop, plan, _keeping(backward, ys), checkpoints)
    editor.replace(old, new)


def _cut_backward(
    editor: Editor, loop: Loop, plan: Plan, backward: Scan, checkpoints: list[Value]
) -> list[Value]:
    forward_consts, _, forward_xs = loop.forward.split_inputs(loop.forward.node.inputs)
    consts, init, xs = backward.split_inputs(backward.node.inputs)
    residuals = [y for y in loop.residuals if y in xs]
    stacked = list(dict.fromkeys(x for x in [*forward_xs, *xs] if x not in residuals))
    operands, groups = jax.tree.flatten((forward_consts, consts, init, checkpoints, stacked))

    def unwind(*arrays: Any) -> Any:
        forward_arrays, backward_arrays, carry, saved, parts = jax.tree.unflatten(groups, arrays)
        unwinder = _Unwinder(
            loop.forward, forward_arrays, backward, backward_arrays, residuals, stacked
        )
        return unwinder.blocks(plan, saved, carry, parts, backward.length)

    return editor.call(unwind, *operands, like=backward.node)


@dataclasses.dataclass(frozen=True)
class _Unwinder:
    """Runs the backward pass of a stretch of steps. `parts` are that stretch of `stacked`."""

    forward: Scan
    forward_consts: Arrays
    backward: Scan
    backward_consts: Arrays
    residuals: list[Value]
    stacked: list[Value]

    def blocks(self, plan: Plan, saved: Arrays, carry: Arrays, parts: Arrays, steps: int) -> Any:
        """Unwind blocks of `plan[0]` steps, given the forward carry `saved` before each."""

        def block(carry: Arrays, parts: Arrays, index: Any, size: int) -> Any:
            take = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
            start = list(map(take, saved))
            if isinstance(index, int):
                # No loop surrounds this block, so XLA could merge it with the first sweep, or run
                # it long before its residuals are wanted.
                start, carry, parts = barrier((start, carry, parts))
            return self.stretch(plan[1:], start, carry, parts, size)

        reverse = self.backward.reverse
        return scan_blocks(block, carry, parts, length=steps, span=plan[0], reverse=reverse)

    def stretch(self, plan: Plan, start: Arrays, carry: Arrays, parts: Arrays, steps: int) -> Any:
        """Unwind `steps` steps, given the forward carry at their `start`."""
        arrays = dict(zip(self.stacked, parts, strict=True))
        xs = [arrays[x] for x in _xs(self.forward)]
        plan = tuple(span for span in plan if span < steps)
        if plan:
            bare = _keeping(self.forward, [])
            *_, saved = _sweep(bare, self.forward_consts, start, xs, steps, plan[0])
            return self.blocks(plan, saved, carry, parts, steps)
        again = _keeping(self.forward, self.residuals)
        _, residuals = _run(again, self.forward_consts, start, xs, steps)
        arrays.update(zip(self.residuals, residuals, strict=True))
        xs = [arrays[x] for x in _xs(self.backward)]
        return _run(self.backward, self.backward_consts, carry, xs, steps)


def _sweep(scan: Scan, consts: Arrays, init: Arrays, xs: Arrays, steps: int, span: int) -> Any:
    """Run `scan`, and return its last carry, its outputs and the carry before each block."""

    def block(carry: Arrays, xs: Arrays, _: Any, size: int) -> Any:
        last, ys = _run(scan, consts, carry, xs, size)
        return last, (ys, [lax.expand_dims(leaf, [0]) for leaf in carry])

    last, (ys, saved) = scan_blocks(block, init, xs, length=steps, span=span, reverse=scan.reverse)
    return last, ys, saved


def _run(scan: Scan, consts: Arrays, init: Arrays, xs: Arrays, steps: int) -> tuple[Arrays, Arrays]:
    shorter = dataclasses.replace(scan, length=steps, unroll=min(scan.unroll, steps))
    return scan.split_outputs(shorter.emit(*consts, *init, *xs))


def _keeping(scan: Scan, ys: list[Value]) -> Scan:
    """Return `scan` with no stacked outputs but `ys`, which are results of its node."""
    body = scan.body
    outputs = [*body.outputs[: scan.num_carry], *(body.outputs[y.index] for y in ys)]
    return dataclasses.replace(scan, body=subgraph(body, body.inputs, outputs))


def _xs(scan: Scan) -> list[Value]:
    return scan.split_inputs(scan.node.inputs)[2]
