"""Carries out a plan on tracers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import conform
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._passes.loops.backends.staged.barriers import call_by_index
from jaxopt_fuse._passes.loops.backends.staged.recurrence import Recurrence, is_join_of, take_step
from jaxopt_fuse._passes.loops.backends.staged.rows import with_cut_rows_copied
from jaxopt_fuse._passes.loops.backends.unrolled import scan_unrolled
from jaxopt_fuse._passes.loops.thin.stages import Plan, Stage
from jaxopt_fuse._passes.loops.thin.totals import add_up, over_time, widen
from jaxopt_fuse._scan import counters
from jaxopt_fuse._scan.blocks import scan_blocks
from jaxopt_fuse._target import MOST_STACKED


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How many steps are vectorised at a time, and how many make one iteration of a loop.

    Attributes:
      fenced: Whether to keep XLA from fusing one step of an iteration with the next.
      indexed: Whether steps look their xs up by number. That would make the loop's own gradient
        slow, so it is for loops that are part of a gradient already.
      copies_rows: Whether a step copies out each row of its xs that it goes on to cut up.
      unit_axes: How many axes of length one to give its stacks. XLA makes all empty stacks of one
        shape at once, so a backward loop's would be held throughout the forward pass.
    """

    block: int
    unroll: int
    fenced: bool
    indexed: bool
    copies_rows: bool = False
    unit_axes: int = 0


class Spans(NamedTuple):
    """How many steps are vectorised at a time, and how many of those one matmul sums over."""

    block: int
    summed: int


# (a stage's step, a number of steps, *consts, *carry, *xs) -> [*carry, *ys]
StageRunner = Callable[..., list[Any]]


def execute(plan: Plan, spans: Spans, run: StageRunner, *operands: Any) -> list[Any]:
    """The results of `plan.loop` on `operands`."""
    loop = plan.loop
    consts, carry, xs = loop.as_scan().split_inputs(operands)
    fixed = ir.emit(ir.subgraph(loop.body, loop.step_consts, plan.fixed), *consts)
    carry = [widen(c) if index in plan.sums.terms else c for index, c in enumerate(carry)]

    def steps(carry: list[Any], xs: list[Any], _: Any, length: int) -> tuple[Any, Any]:
        block = _Block(plan, fixed, carry, xs, length)
        block.run_stages(run)
        totals, ys = block.results(spans.summed)
        return add_up(plan.sums, loop, block.carry, totals, block.fixed), ys

    carry, ys = scan_blocks(
        steps, carry, xs, length=loop.length, span=spans.block, reverse=loop.scan.reverse
    )
    return [conform(a, value) for a, value in zip([*carry, *ys], loop.results, strict=True)]


def run_stage(
    scan: ir.Scan, schedule: Schedule, recurrence: Recurrence, length: int, *operands: Any
) -> list[Any]:
    """A `StageRunner` for what was `scan`, once it has the first two arguments."""
    consts, init, xs = recurrence.as_scan(scan, length).split_inputs(operands)
    step = functools.partial(take_step, recurrence.graph, schedule.fenced, consts)
    if schedule.copies_rows:
        step = functools.partial(with_cut_rows_copied, step, recurrence)
    axes = range(schedule.unit_axes)
    step = functools.partial(_with_unit_axes, step, axes)
    finals, ys = _run_steps(step, init, xs, length, scan, schedule)
    return [*finals, *(lax.squeeze(y, [1 + i for i in axes]) for y in ys)]


def _run_steps(
    step: Any, init: Any, xs: Any, length: int, scan: ir.Scan, schedule: Schedule
) -> tuple[Any, Any]:
    """Scan `step` over one block of what was `scan`."""
    unroll = schedule.unroll
    if schedule.indexed:
        # Constants take no kernel to cut up, but only in a single iteration are they known.
        numbers = (
            np.arange(length, dtype=np.int32) if length == unroll else lax.iota("int32", length)
        )
        step, xs = functools.partial(call_by_index, step, xs), [numbers]
    return scan_unrolled(step, init, xs, scan, length, unroll, MOST_STACKED)


def _with_unit_axes(step: Any, axes: Sequence[int], carry: Any, x: Any) -> tuple[Any, list[Any]]:
    carry, ys = step(carry, x)
    return carry, [lax.expand_dims(y, axes) if axes else y for y in ys]


class _Block:
    """Some consecutive steps.

    Attributes:
      carry: The loop's carry, of which each stage advances its part. Accumulators stay as they are.
      stacked: By value of the body, its array over these steps.
    """

    def __init__(
        self, plan: Plan, fixed: Sequence[Any], init: Sequence[Any], xs: Sequence[Any], length: int
    ) -> None:
        self.plan = plan
        self.loop = loop = plan.loop
        self.fixed = dict(zip(plan.fixed, fixed, strict=True))
        self.length = length
        self.carry = list(init)
        self.stacked = dict(zip(loop.step_xs, xs, strict=True))
        for index, stride in plan.counters.items():
            counts = counters.at_each_step(init[index], stride, length, loop.scan.reverse)
            self.stacked[loop.carry_in[index]] = counts
            self.carry[index] = counters.at_the_end(init[index], stride, length)

    def run_stages(self, run: StageRunner) -> None:
        for stage in self.plan.stages:
            recurrence = Recurrence.of(self.plan, stage)
            consts = [self.fixed[value] for value in recurrence.consts]
            self._stack(recurrence.xs)
            init = [self.carry[index] for index in stage.carries]
            xs = [self.stacked[value] for value in recurrence.xs]
            results = run(recurrence, self.length, *consts, *init, *xs)
            self._record(recurrence, results[: len(init)], results[len(init) :])

    def _record(self, recurrence: Recurrence, finals: Sequence[Any], ys: Sequence[Any]) -> None:
        """Take in what a stage's loop returned."""
        stage = recurrence.stage
        self.stacked.update(zip(recurrence.ys, ys, strict=True))
        for value, array in zip(recurrence.ys, ys, strict=True):
            self._add_pieces(value, array, stage)
        for index, final in zip(stage.carries, finals, strict=True):
            old, new = self.loop.carry_in[index], self.loop.carry_out[index]
            if old in stage.ys and old not in self.stacked:
                self.stacked[old] = self._delay(self.stacked[new], self.carry[index])
            self.carry[index] = final

    def results(self, span: int) -> tuple[list[Any], list[Any]]:
        """The totals over these steps and the ys, once every stage has been recorded."""
        self._stack(self.plan.wanted)
        ys = [self.stacked[value] for value in self.loop.step_ys]
        return over_time(self.plan.sums, self.stacked, span), ys

    def _stack(self, values: Sequence[ir.Value]) -> None:
        """XLA would compute a contender anew in each kernel that reads it, and not always alike."""
        needed = ir.ancestors(values, stop=self.stacked)
        fused = (n for n in self.loop.body.nodes if n in needed and kind(n) is Kind.CHEAP)
        for value in (value for node in fused for value in node.outputs):
            if value in self.loop.contenders and value in self.loop.varying:
                self._vectorise([value])
                self.stacked[value] = lax.optimization_barrier(self.stacked[value])
        self._vectorise(values)

    def _vectorise(self, values: Sequence[ir.Value]) -> None:
        missing = [value for value in dict.fromkeys(values) if value not in self.stacked]
        if missing:
            graph = ir.subgraph(self.loop.body, [*self.fixed, *self.stacked], missing)
            step = functools.partial(ir.emit, graph, *self.fixed.values())
            arrays = jax.vmap(step, axis_size=self.length)(*self.stacked.values())
            self.stacked.update(zip(missing, arrays, strict=True))

    def _add_pieces(self, value: ir.Value, array: Any, stage: Stage) -> None:
        if value.node is not None and is_join_of(value.node, stage.ys):
            axis, pieces = value.node.params["dimension"], value.node.inputs
            arrays = lax.split(array, [piece.shape[axis] for piece in pieces], axis + 1)
            self.stacked.update(zip(pieces, arrays, strict=True))

    def _delay(self, stack: Any, first: Any) -> Any:
        """A carry at the start of each step, from its `stack` at the end of each."""
        first = lax.expand_dims(first, [0])
        parts = [stack[1:], first] if self.loop.scan.reverse else [first, stack[:-1]]
        return lax.concatenate(parts, 0)
