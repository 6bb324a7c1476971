"""A scan as a call of a kernel, on arrays in the layout that the program has them in."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.stand_in import Function
from jaxopt_fuse._kernels.launch import launch
from jaxopt_fuse._kernels.mapping import map_step
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.unrolled import run_unrolled, unroll_or_one
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import Target


class Call:
    """Maps the operands of `scan` to its results, as `plain` does.

    Raises a `Refusal` if there is no kernel. `layouts` are as a `Step` has them.
    """

    def __init__(
        self,
        scan: ir.Scan,
        plain: Function,
        target: Target,
        layouts: Iterable[tuple[int, Sequence[int]]] = (),
    ) -> None:
        self._scan, self._function = scan, plain
        step = Step.of(scan.body, scan.num_consts, scan.num_carry, scan.length, scan.reverse)
        self._prologue, self._added = step.prologue, step.num_consts - scan.num_consts
        shifted = {self._added + n: order for n, order in layouts}
        self.mapped = map_step(dataclasses.replace(step, layouts=shifted), target)
        self._layouts = {n - self._added: order for n, order in self.mapped.layouts.items()}

    @classmethod
    def of(cls, loop: Loop, site: Site) -> "Call":
        require_whole([*loop.operands, *loop.results], site)
        plain = functools.partial(run_unrolled, loop, unroll_or_one(loop, site))
        return cls(loop.as_scan(), plain, site.target, _layouts(loop, site.graph))

    def __call__(self, *operands: Any) -> list[Any]:
        added = ir.emit(self._prologue, *operands[: self._scan.num_consts])[: self._added]
        stored = self._arranged(operands, 0, undo=False)
        avals = [value.aval for value in self._results]
        results = launch(self.mapped.kernel, self._plain, avals, *added, *stored)
        return self._arranged(results, len(operands), undo=True)

    @functools.cached_property
    def _results(self) -> Sequence[ir.Value]:
        """Values with the types of the kernel's results."""
        scan, body = self._scan, self._scan.body

        def stacked(*arrays: Any) -> list[Any]:
            carry, ys = scan.split_outputs(arrays)
            stacks = [lax.broadcast(y, (scan.length,)) for y in ys]
            return self._arranged([*carry, *stacks], len(body.inputs), undo=False)

        steps = *scan.split_inputs(body.inputs)[1], *scan.split_outputs(body.outputs)[1]
        return ir.trace(stacked, *(value.aval for value in steps)).outputs

    def _plain(self, *stored: Any) -> list[Any]:
        operands = self._arranged(stored[self._added :], 0, undo=True)
        results = self._arranged(self._function(*operands), len(operands), undo=False)
        return list(map(ir.conform, results, self._results))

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
