"""Runs a wave: one loop, in each turn of which every lane takes a block of steps.

The lanes' steps are batched, and all other work of a block is each lane's own. In the first and
last turns some lanes have no block to take. They run all the same, and their results are dropped.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.execute import Block, Schedule, conform, prepare, run_steps
from jaxopt_fuse._passes.loops.recurrence import take_step
from jaxopt_fuse._passes.loops.sums import add_up, no_totals
from jaxopt_fuse._passes.loops.waves import Lane, Wave


class _State(NamedTuple):
    """What a lane carries from turn to turn.

    Attributes:
      totals: What its accumulators are yet to be given.
      recent: For each of its ys, the last blocks that later lanes have yet to read, newest first.
    """

    carry: list[Any]
    totals: list[Any]
    ys: list[Any]
    recent: list[list[Any]]


def run_wave(wave: Wave, schedule: Schedule, *operands: Any) -> list[Any]:
    """The results of all the loops of `wave`, on the arrays of `wave.operands`."""
    runner = _Runner(wave, schedule, dict(zip(wave.operands, operands, strict=True)))
    turns = lax.iota("int32", runner.count + wave.depth)
    states, _ = lax.scan(runner.turn, runner.take_odd_steps(), turns)
    arrays = []
    for lane, fixed, state in zip(wave.lanes, runner.fixed, states, strict=True):
        known = dict(zip(lane.plan.fixed, fixed, strict=True))
        arrays += [*add_up(lane.plan.sums, lane.loop, state.carry, state.totals, known), *state.ys]
    return [conform(array, value) for array, value in zip(arrays, wave.results, strict=True)]


class _Runner:
    def __init__(self, wave: Wave, schedule: Schedule, given: Mapping[ir.Value, Any]) -> None:
        self.wave = wave
        self.schedule = schedule
        self.given = given
        self.count, self.odd = divmod(wave.length, schedule.block)
        self.fixed, self.first, shared = [], [], []
        for lane in wave.lanes:
            loop = lane.loop
            consts, init = [given[x] for x in loop.consts], [given[x] for x in loop.init]
            fixed, carry = prepare(lane.plan, consts, init)
            self.fixed.append(fixed)
            buffers = [lax.full(y.shape, 0, y.dtype) for y in loop.ys]
            recent = [self._history(lane, y) for y in loop.ys]
            self.first.append(_State(carry, no_totals(lane.plan.sums), buffers, recent))
            shared.append([fixed[lane.plan.fixed.index(x)] for x in lane.recurrence.consts])
        self.consts = _stack(shared)

    def _history(self, lane: Lane, y: ir.Value) -> list[Any]:
        waits = (other.lag - lane.lag for other in self.wave.lanes if y in other.feed.sources)
        shape = (self.schedule.block, *y.shape[1:])
        return [lax.full(shape, 0, y.dtype) for _ in range(max(waits, default=0))]

    def take_odd_steps(self) -> list[_State]:
        """Run the steps that fill no block first, one lane after another."""
        if not self.odd:
            return self.first
        states = []
        made: dict[ir.Value, Any] = {}
        for lane, fixed, state in zip(self.wave.lanes, self.fixed, self.first, strict=True):
            start, feed = self._start(lane, 0, self.odd), lane.feed
            outside = feed.read(self.given, start, self.odd)
            xs = feed.compute(outside, [made[y] for y in feed.sources], self.odd)
            block = Block(lane.plan, fixed, state.carry, xs, self.odd)
            block.run_stages(self.schedule)
            totals, ys = block.results()
            made.update(zip(lane.loop.ys, ys, strict=True))
            states.append(_State(block.carry, totals, _write(state.ys, ys, start), state.recent))
        return states

    def turn(self, states: list[_State], number: Any) -> tuple[list[_State], None]:
        lanes, size = self.wave.lanes, self.schedule.block
        recent = {
            y: (lane.lag, blocks)
            for lane, state in zip(lanes, states, strict=True)
            for y, blocks in zip(lane.loop.ys, state.recent, strict=True)
        }
        blocks, starts, flags = [], [], []
        for lane, fixed, state in zip(lanes, self.fixed, states, strict=True):
            index = lax.clamp(jnp.int32(0), number - lane.lag, jnp.int32(self.count - 1))
            flags.append(index + lane.lag == number)
            starts.append(self._start(lane, self.odd + index * size, size))
            outside = lane.feed.read(self.given, starts[-1], size)
            sources = [recent[y][1][lane.lag - recent[y][0] - 1] for y in lane.feed.sources]
            fixed, carry, outside, sources = self._guard(
                flags[-1], (fixed, state.carry, outside, sources)
            )
            xs = lane.feed.compute(outside, sources, size)
            blocks.append(Block(lane.plan, fixed, carry, xs, size))

        self._step_together(blocks, self._guard(jnp.stack(flags), self.consts))
        return list(map(self._keep, lanes, states, blocks, starts, flags)), None

    def _start(self, lane: Lane, done: Any, size: int) -> Any:
        """The lowest index among the `size` steps that follow the first `done`."""
        return self.wave.length - size - done if lane.loop.scan.reverse else done

    def _step_together(self, blocks: Sequence[Block], consts: list[Any]) -> None:
        lanes, shared, schedule = self.wave.lanes, self.wave.step, self.schedule
        scan = lanes[0].loop.scan

        def orient(lane: Lane, arrays: list[Any]) -> list[Any]:
            is_opposed = lane.loop.scan.reverse != scan.reverse
            return [lax.rev(array, (0,)) for array in arrays] if is_opposed else arrays

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            one_lane = functools.partial(take_step, shared.graph, schedule.fenced)
            carry, ys = jax.vmap(one_lane)(consts, carry, x)
            values = shared.graph.outputs[len(carry) :]
            return carry, [_pieces(y, x, shared.graph) for y, x in zip(ys, values, strict=True)]

        init, xs = [], []
        for lane, block in zip(lanes, blocks, strict=True):
            carry, arrays = block.operands(lane.recurrence)
            init.append(carry)
            xs.append(orient(lane, arrays))
        finals, ys = run_steps(step, _stack(init), _stack(xs, 1), schedule.block, scan, schedule)
        ys = [lax.concatenate(pieces, pieces[0].ndim - 1) for pieces in ys]
        for i, (lane, block) in enumerate(zip(lanes, blocks, strict=True)):
            own = orient(lane, [ys[pick][:, i] for pick in shared.picks[i]])
            if lane.loop.is_backward:  # a bias's sum is slow if XLA fuses the stacking into it
                own = list(map(lax.optimization_barrier, own))
            block.record(lane.recurrence, [final[i] for final in finals], own)

    def _guard(self, is_busy: Any, tree: Any) -> Any:
        """`tree`, through which no derivative flows to or from an idle lane.

        An idle lane may compute NaN, which a zero cotangent would not cancel.
        """

        def guard(array: Any) -> Any:
            has_derivative = jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)
            return _gate(array, is_busy) if self.wave.depth and has_derivative else array

        return jax.tree.map(guard, tree)

    def _keep(self, lane: Lane, state: _State, block: Block, start: Any, is_busy: Any) -> _State:
        totals, ys = block.results()
        recent = [[y, *older][:-1] for y, older in zip(ys, state.recent, strict=True)]

        def choose(new: Any, old: Any) -> Any:
            return lax.select(is_busy, new, old) if self.wave.depth else new

        totals = list(map(choose, map(lax.add, totals, state.totals), state.totals))
        carry = [
            old if index in lane.plan.sums.terms else choose(new, old)
            for index, (new, old) in enumerate(zip(block.carry, state.carry, strict=True))
        ]
        if lane.lag < self.wave.depth:  # what a lane writes before its time is overwritten anyway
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
    """From a list of arrays for each lane, to a list of arrays with the lanes on `axis`."""
    return [jnp.stack(column, axis) for column in zip(*rows, strict=True)]


def _write(buffers: Sequence[Any], blocks: Sequence[Any], start: Any) -> list[Any]:
    return [
        lax.dynamic_update_slice_in_dim(buffer, block, start, 0, allow_negative_indices=False)
        for buffer, block in zip(buffers, blocks, strict=True)
    ]


def _pieces(array: Any, y: ir.Value, step: ir.Graph) -> Sequence[Any]:
    """What `y` was joined from only to be stored. Joining those once a block saves kernels."""
    node = y.node
    if node is None or node.op != "concatenate" or node.params["dimension"] != y.ndim - 1:
        return [array]
    if step.users(y):
        return [array]
    return lax.split(array, [piece.shape[-1] for piece in node.inputs], array.ndim - 1)
