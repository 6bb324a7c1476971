"""Runs a wavefront: one loop, in each iteration of which every member takes a block of steps.

The members' steps are batched, and all other work of a block is each member's own. In the first and
last iterations some members have no block to take. They run all the same, and their results are
dropped.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import conform
from jaxopt_fuse._passes.loops.backends.staged.execute import (
    Block,
    Schedule,
    prepare,
    run_stage,
    run_steps,
)
from jaxopt_fuse._passes.loops.backends.staged.recurrence import take_step
from jaxopt_fuse._passes.loops.backends.wavefront.members import Member, Wavefront
from jaxopt_fuse._passes.loops.thin.totals import add_up, no_totals
from jaxopt_fuse._scan.blocks import write_block


class _State(NamedTuple):
    """What a member carries from iteration to iteration.

    Attributes:
      totals: What its accumulators are yet to be given.
      recent: For each of its ys, the last blocks that later members have yet to read, newest first.
    """

    carry: list[Any]
    totals: list[Any]
    ys: list[Any]
    recent: list[list[Any]]


def run_wavefront(wavefront: Wavefront, schedule: Schedule, *operands: Any) -> list[Any]:
    """The results of all the loops of `wavefront`, on the arrays of `wavefront.operands`."""
    runner = _Runner(wavefront, schedule, dict(zip(wavefront.operands, operands, strict=True)))
    iterations = lax.iota("int32", runner.count + wavefront.depth)
    states, _ = lax.scan(runner.iteration, runner.take_odd_steps(), iterations)
    arrays = []
    for member, fixed, state in zip(wavefront.members, runner.fixed, states, strict=True):
        known = dict(zip(member.plan.fixed, fixed, strict=True))
        arrays += [
            *add_up(member.plan.sums, member.loop, state.carry, state.totals, known),
            *state.ys,
        ]
    return [conform(array, value) for array, value in zip(arrays, wavefront.results, strict=True)]


class _Runner:
    def __init__(
        self, wavefront: Wavefront, schedule: Schedule, given: Mapping[ir.Value, Any]
    ) -> None:
        self.wavefront = wavefront
        self.schedule = schedule
        self.given = given
        self.count, self.odd = divmod(wavefront.length, schedule.block)
        self.fixed, self.first, shared = [], [], []
        for member in wavefront.members:
            loop = member.loop
            consts, init = [given[x] for x in loop.consts], [given[x] for x in loop.init]
            fixed, carry = prepare(member.plan, consts, init)
            self.fixed.append(fixed)
            buffers = [lax.full(y.shape, 0, y.dtype) for y in loop.ys]
            recent = [self._history(member, y) for y in loop.ys]
            self.first.append(_State(carry, no_totals(member.plan.sums), buffers, recent))
            shared.append([fixed[member.plan.fixed.index(x)] for x in member.recurrence.consts])
        self.consts = _stack(shared)

    def _history(self, member: Member, y: ir.Value) -> list[Any]:
        waits = (
            other.lag - member.lag for other in self.wavefront.members if y in other.inputs.sources
        )
        shape = (self.schedule.block, *y.shape[1:])
        return [lax.full(shape, 0, y.dtype) for _ in range(max(waits, default=0))]

    def take_odd_steps(self) -> list[_State]:
        """Run the steps that fill no block first, one member after another."""
        if not self.odd:
            return self.first
        states = []
        made: dict[ir.Value, Any] = {}
        for member, fixed, state in zip(
            self.wavefront.members, self.fixed, self.first, strict=True
        ):
            start, inputs = self._start(member, 0, self.odd), member.inputs
            outside = inputs.read(self.given, start, self.odd)
            xs = inputs.compute(outside, [made[y] for y in inputs.sources], self.odd)
            block = Block(member.plan, fixed, state.carry, xs, self.odd)
            block.run_stages(functools.partial(run_stage, block.loop.scan, self.schedule))
            totals, ys = block.results()
            made.update(zip(member.loop.ys, ys, strict=True))
            states.append(_State(block.carry, totals, _write(state.ys, ys, start), state.recent))
        return states

    def iteration(self, states: list[_State], number: Any) -> tuple[list[_State], None]:
        members, size = self.wavefront.members, self.schedule.block
        recent = {
            y: (member.lag, blocks)
            for member, state in zip(members, states, strict=True)
            for y, blocks in zip(member.loop.ys, state.recent, strict=True)
        }
        blocks, starts, flags = [], [], []
        for member, fixed, state in zip(members, self.fixed, states, strict=True):
            index = lax.clamp(jnp.int32(0), number - member.lag, jnp.int32(self.count - 1))
            flags.append(index + member.lag == number)
            starts.append(self._start(member, self.odd + index * size, size))
            outside = member.inputs.read(self.given, starts[-1], size)
            sources = [recent[y][1][member.lag - recent[y][0] - 1] for y in member.inputs.sources]
            fixed, carry, outside, sources = self._guard(
                flags[-1], (fixed, state.carry, outside, sources)
            )
            xs = member.inputs.compute(outside, sources, size)
            blocks.append(Block(member.plan, fixed, carry, xs, size))

        self._step_together(blocks, self._guard(jnp.stack(flags), self.consts))
        return list(map(self._keep, members, states, blocks, starts, flags)), None

    def _start(self, member: Member, done: Any, size: int) -> Any:
        """The lowest index among the `size` steps that follow the first `done`."""
        return self.wavefront.length - size - done if member.loop.scan.reverse else done

    def _step_together(self, blocks: Sequence[Block], consts: list[Any]) -> None:
        members, shared, schedule = self.wavefront.members, self.wavefront.step, self.schedule
        scan = members[0].loop.scan

        def orient(member: Member, arrays: list[Any]) -> list[Any]:
            is_opposed = member.loop.scan.reverse != scan.reverse
            return [lax.rev(array, (0,)) for array in arrays] if is_opposed else arrays

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            one_member = functools.partial(take_step, shared.graph, schedule.fenced)
            carry, ys = jax.vmap(one_member)(consts, carry, x)
            values = shared.graph.outputs[len(carry) :]
            return carry, [_pieces(y, x, shared.graph) for y, x in zip(ys, values, strict=True)]

        init, xs = [], []
        for member, block in zip(members, blocks, strict=True):
            carry, arrays = block.operands(member.recurrence)
            init.append(carry)
            xs.append(orient(member, arrays))
        finals, ys = run_steps(step, _stack(init), _stack(xs, 1), schedule.block, scan, schedule)
        ys = [lax.concatenate(pieces, pieces[0].ndim - 1) for pieces in ys]
        for i, (member, block) in enumerate(zip(members, blocks, strict=True)):
            own = orient(member, [ys[pick][:, i] for pick in shared.picks[i]])
            if member.loop.is_backward:  # a bias's sum is slow if XLA fuses the stacking into it
                own = list(map(lax.optimization_barrier, own))
            block.record(member.recurrence, [final[i] for final in finals], own)

    def _guard(self, is_busy: Any, tree: Any) -> Any:
        """`tree`, through which no derivative flows to or from an idle member.

        An idle member may compute NaN, which a zero cotangent would not cancel.
        """

        def guard(array: Any) -> Any:
            has_derivative = jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)
            return _gate(array, is_busy) if self.wavefront.depth and has_derivative else array

        return jax.tree.map(guard, tree)

    def _keep(
        self, member: Member, state: _State, block: Block, start: Any, is_busy: Any
    ) -> _State:
        totals, ys = block.results()
        recent = [[y, *older][:-1] for y, older in zip(ys, state.recent, strict=True)]

        def choose(new: Any, old: Any) -> Any:
            return lax.select(is_busy, new, old) if self.wavefront.depth else new

        totals = list(map(choose, map(lax.add, totals, state.totals), state.totals))
        carry = [
            old if index in member.plan.sums.terms else choose(new, old)
            for index, (new, old) in enumerate(zip(block.carry, state.carry, strict=True))
        ]
        # What a member writes before its time is overwritten anyway.
        if member.lag < self.wavefront.depth:
            size = self.schedule.block
            old = (
                lax.dynamic_slice_in_dim(y, start, size, allow_negative_indices=False)
                for y in state.ys
            )
            ys = list(map(choose, ys, old))
        return _State(carry, totals, _write(state.ys, ys, start), recent)


@jax.custom_jvp
def _gate(array: Any, is_open: Any) -> Any:
    return array


@_gate.defjvp
def _gate_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    (array, is_open), (tangent, _) = primals, tangents
    mask = lax.broadcast_in_dim(is_open, jnp.shape(array), tuple(range(jnp.ndim(is_open))))
    return _gate(array, is_open), lax.select(mask, tangent, lax.full_like(tangent, 0))


def _stack(rows: Sequence[Sequence[Any]], axis: int = 0) -> list[Any]:
    """From a list of arrays for each member, to a list of arrays with the members on `axis`."""
    return [jnp.stack(column, axis) for column in zip(*rows, strict=True)]


def _write(buffers: Sequence[Any], blocks: Sequence[Any], start: Any) -> list[Any]:
    return [write_block(x, block, start) for x, block in zip(buffers, blocks, strict=True)]


def _pieces(array: Any, y: ir.Value, step: ir.Graph) -> Sequence[Any]:
    """What `y` was joined from only to be stored. Joining those once a block saves kernels."""
    node = y.node
    if node is None or node.op != "concatenate" or node.params["dimension"] != y.ndim - 1:
        return [array]
    if step.users(y):
        return [array]
    return lax.split(array, [piece.shape[-1] for piece in node.inputs], array.ndim - 1)
