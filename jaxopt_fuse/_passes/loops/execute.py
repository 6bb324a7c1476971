"""Carries out a plan on tracers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.blocks import in_blocks
from jaxopt_fuse._passes.loops.kernels import call_by_index, emit_fenced
from jaxopt_fuse._passes.loops.loop import Loop
from jaxopt_fuse._passes.loops.plan import Plan, Stage
from jaxopt_fuse._passes.loops.sums import add_up, widen


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How many steps are vectorised at a time, and how many make one turn of a loop.

    Attributes:
      fenced: Whether to keep XLA from fusing one step of a turn with the next.
      indexed: Whether steps look their xs up by number. That would make the loop's own gradient
        slow, so it is for loops that are part of a gradient already.
    """

    block: int
    unroll: int
    fenced: bool
    indexed: bool


def execute(plan: Plan, schedule: Schedule, *operands: Any) -> list[Any]:
    """The results of `plan.loop` on `operands`."""
    loop = plan.loop
    consts, carry, xs = loop.as_scan().split_inputs(operands)
    fixed = _invariants(plan, consts)
    carry = [widen(c) if index in plan.sums.terms else c for index, c in enumerate(carry)]

    def steps(carry: list[Any], xs: list[Any], length: int) -> tuple[list[Any], list[Any]]:
        return _Block(plan, schedule, fixed, length).run(carry, xs)

    carry, ys = in_blocks(steps, carry, xs, loop.length, schedule.block, loop.scan.reverse)
    return [conform(a, value) for a, value in zip([*carry, *ys], loop.results, strict=True)]


def conform(array: Any, value: ir.Value) -> Any:
    """`array` with the dtype and weak type of `value`. No function of `lax` sets the latter."""
    weak = value.aval.weak_type
    if isinstance(array, jax.Array) and (array.dtype, array.weak_type) == (value.dtype, weak):
        return array
    return lax.convert_element_type_p.bind(
        array, new_dtype=value.dtype, weak_type=weak, sharding=None
    )


def _invariants(plan: Plan, consts: Sequence[Any]) -> dict[ir.Value, Any]:
    loop = plan.loop
    values = [*loop.step_consts, *plan.hoisted, *plan.sums.factors]
    arrays = ir.emit(ir.subgraph(loop.body, loop.step_consts, values), *consts)
    return dict(zip(values, arrays, strict=True))


class _Block:
    """Some consecutive steps. `stacked` holds, by value of the body, its array over those steps."""

    def __init__(
        self, plan: Plan, schedule: Schedule, fixed: dict[ir.Value, Any], length: int
    ) -> None:
        self.plan = plan
        self.loop = plan.loop
        self.schedule = schedule
        self.fixed = fixed
        self.length = length
        self.stacked: dict[ir.Value, Any] = {}

    def run(self, init: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        plan, loop = self.plan, self.loop
        carry = dict(enumerate(init))
        self.stacked.update(zip(loop.step_xs, xs, strict=True))
        for index, increment in plan.counters.items():
            counts = lax.iota(init[index].dtype, self.length) * increment + init[index]
            self.stacked[loop.carry_in[index]] = jnp.flip(counts) if loop.scan.reverse else counts
            carry[index] = init[index] + increment * self.length
        for stage in plan.stages:
            finals = self._run_stage(stage, [init[index] for index in stage.carries])
            carry.update(zip(stage.carries, finals, strict=True))
        self._stack(plan.wanted)
        for index, total in add_up(plan.sums, loop, self.stacked, self.fixed).items():
            carry[index] = init[index] + total
        return list(carry.values()), [self.stacked[value] for value in loop.step_ys]

    def _stack(self, values: Sequence[ir.Value]) -> None:
        missing = [value for value in dict.fromkeys(values) if value not in self.stacked]
        if missing:
            graph = ir.subgraph(self.loop.body, [*self.fixed, *self.stacked], missing)
            step = functools.partial(ir.emit, graph, *self.fixed.values())
            arrays = jax.vmap(step, axis_size=self.length)(*self.stacked.values())
            self.stacked.update(zip(missing, arrays, strict=True))

    def _run_stage(self, stage: Stage, init: list[Any]) -> list[Any]:
        before = [self.loop.carry_in[index] for index in stage.carries]
        after = [self.loop.carry_out[index] for index in stage.carries]
        ys = _fewest_stacks(self.loop, stage)
        graph = ir.subgraph(self.loop.body, [*self.fixed, *before, *stage.xs], [*after, *ys])
        emit = functools.partial(ir.emit, graph)
        if self.schedule.fenced:
            emit = functools.partial(emit_fenced, graph, len(self.fixed), len(after))

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = emit(*self.fixed.values(), *carry, *x)
            return outputs[: len(after)], outputs[len(after) :]

        self._stack(stage.xs)
        finals, stacks = self._scan(step, init, [self.stacked[value] for value in stage.xs])
        self.stacked.update(zip(ys, stacks, strict=True))
        for value, array in zip(ys, stacks, strict=True):
            self._add_pieces(value, array, stage)
        for old, new, first in zip(before, after, init, strict=True):
            if old in stage.ys and old not in self.stacked:
                self.stacked[old] = self._delay(self.stacked[new], first)
        return finals

    def _scan(self, step: Any, init: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        reverse, chosen = self.loop.scan.reverse, self.loop.scan.unroll
        unroll = self.schedule.unroll
        if self.schedule.indexed:
            step, xs = functools.partial(call_by_index, step, xs), [lax.iota("int32", self.length)]
        if chosen != 1 or self.length % unroll == 0:
            return lax.scan(step, init, xs, self.length, reverse, unroll)

        def unrolled(carry: list[Any], xs: list[Any], length: int) -> tuple[list[Any], list[Any]]:
            return lax.scan(step, carry, xs, length, reverse, unroll=length)

        return in_blocks(unrolled, init, xs, self.length, unroll, reverse)

    def _add_pieces(self, value: ir.Value, array: Any, stage: Stage) -> None:
        if value.node is not None and _is_join_of(value.node, stage.ys):
            axis, pieces = value.node.params["dimension"], value.node.inputs
            arrays = lax.split(array, [piece.shape[axis] for piece in pieces], axis + 1)
            self.stacked.update(zip(pieces, arrays, strict=True))

    def _delay(self, stack: Any, first: Any) -> Any:
        """A carry at the start of each step, from its `stack` at the end of each."""
        first = lax.expand_dims(first, [0])
        parts = [stack[1:], first] if self.loop.scan.reverse else [first, stack[:-1]]
        return lax.concatenate(parts, 0)


def _is_join_of(node: ir.Node, values: Sequence[ir.Value]) -> bool:
    return node.op == "concatenate" and all(value in values for value in node.inputs)


def _fewest_stacks(loop: Loop, stage: Stage) -> list[ir.Value]:
    """What a stage's loop must write for all of `stage.ys` to be known."""
    state = [loop.carry_out[index] for index in stage.carries]
    recurrence = ir.ancestors(state)
    joins = [node for node in loop.body.nodes if node in recurrence and _is_join_of(node, stage.ys)]
    implied = {piece for node in joins for piece in node.inputs}
    for index, after in zip(stage.carries, state, strict=True):
        if after in stage.ys and after not in loop.carry_in:
            implied.add(loop.carry_in[index])
    ys = [value for value in stage.ys if value not in implied]
    return list(dict.fromkeys([*ys, *(node.outputs[0] for node in joins)]))
