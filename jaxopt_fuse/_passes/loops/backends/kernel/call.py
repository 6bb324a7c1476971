"""A scan as a call of a kernel, on arrays in the layout that the program has them in."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._kernels.launch import launch
from jaxopt_fuse._kernels.mapping import map_step
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.unrolled import run_unrolled, unroll_or_one
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal


class Call:
    """Maps the operands of `loop` to its results. Raises a `Refusal` if there is no kernel."""

    def __init__(self, loop: Loop, site: Site) -> None:
        require_whole([*loop.operands, *loop.results], site)
        self.loop = loop
        step = Step.of(loop.body, len(loop.consts), len(loop.init), loop.length, loop.scan.reverse)
        self._layouts = dict(_layouts(loop, site.graph))
        layouts = {len(step.tables) + n: order for n, order in self._layouts.items()}
        self._tables = [table.data for table in step.tables]
        self.mapped = map_step(dataclasses.replace(step, layouts=layouts), site.target)
        self._unroll = unroll_or_one(loop, site)

    def __call__(self, *operands: Any) -> list[Any]:
        count = len(operands)
        stored = self._arranged(operands, 0, undo=False)
        avals = jax.make_jaxpr(self._plain)(*self._tables, *stored).out_avals
        results = launch(self.mapped.kernel, self._plain, avals, *self._tables, *stored)
        return self._arranged(results, count, undo=True)

    def _plain(self, *stored: Any) -> list[Any]:
        operands = self._arranged(stored[len(self._tables) :], 0, undo=True)
        results = run_unrolled(self.loop, self._unroll, *operands)
        return self._arranged(results, len(operands), undo=False)

    def _arranged(self, arrays: Sequence[Any], start: int, *, undo: bool) -> list[Any]:
        """`arrays` as the kernel has them, or back. XLA cancels this with the program's own."""
        orders = [self._layouts.get(position) for position in range(start, start + len(arrays))]
        return [
            x if order is None else lax.transpose(x, np.argsort(order) if undo else order)
            for x, order in zip(arrays, orders, strict=True)
        ]


def require_whole(values: Sequence[ir.Value], site: Site) -> None:
    if site.context.auto_sharded or any(map(ir.is_partitioned, values)):
        raise Refusal("partitioned", "a kernel takes sharded arrays only inside a shard_map")


def _layouts(loop: Loop, graph: ir.Graph) -> Iterator[tuple[int, Sequence[int]]]:
    """Stacks that the program transposes, as `vmap` does, are used as they are on its side.

    Not if that moves the last axis, along which neighbouring threads read.
    """
    for position, value in enumerate([*loop.operands, *loop.results]):
        order: Sequence[int] = ()
        is_x = len(loop.operands) - len(loop.xs) <= position < len(loop.operands)
        if is_x and value.node is not None and value.op == "transpose":
            order = np.argsort(value.node.params["permutation"]).tolist()
        elif position >= len(loop.operands) + len(loop.finals) and value.node is not None:
            users = graph.users(value)
            if graph.use_count(value) == len(users) == 1 and users[0].op == "transpose":
                order = users[0].params["permutation"]
        if order and order[-1] == len(order) - 1:
            yield position, order
