"""Decides how many steps make a block, and how many one turn of a loop."""

import math

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import REDUCTIONS
from jaxopt_fuse._passes.loops import timing
from jaxopt_fuse._passes.loops.costs import LARGEST_CELL, Surroundings
from jaxopt_fuse._passes.loops.execute import Schedule
from jaxopt_fuse._passes.loops.loop import Loop, nbytes
from jaxopt_fuse._passes.loops.memory import early_bytes, peak_bytes, scratch_bytes, wave_bytes
from jaxopt_fuse._passes.loops.plan import Plan
from jaxopt_fuse._passes.loops.room import Claim
from jaxopt_fuse._passes.loops.waves import Wave

_SMALLEST_BLOCK = 2
_NEGLIGIBLE_SCRATCH = 1 << 20  # bytes on a GPU, which are not worth giving up the rewrite for

# One turn of a GPU loop should keep the device busy for longer than the host takes to launch it.
_TURN_SECONDS = 200e-6
_MOST_UNROLLED = 8  # each copy of the step is compiled
_MOST_UNROLLED_BY_INDEX = 16  # the copies share their kernels
_HOST_SHARE = 0.5  # of a loop's time on the device; the rest of the program needs the host too

_WAVE_GAIN = 1.05  # the least estimated speedup to act on
_ODD_STEPS_PENALTY = 1.1  # they are compiled once more for each lane


def schedule_loop(
    plan: Plan, graph: ir.Graph, around: Surroundings, platform: str
) -> Schedule | None:
    """The largest blocks for which there is memory, or None if there are none."""
    loop, unroll = plan.loop, plan.loop.scan.unroll
    if unroll == 1 and platform == "gpu":
        unroll = _best_unroll(plan, around.repeated)
    block = _largest_block(plan, graph, around, platform, max(unroll, 1))
    if block is None:
        return None
    if loop.scan.unroll == 1:
        unroll = _divisor_near(block, min(unroll, block))
    fenced = platform == "gpu" and unroll != 1
    indexed = fenced and _suits_indexing(loop)
    return Schedule(block, unroll, fenced, indexed, platform == "cpu" and loop.is_on_one_device)


def _largest_block(
    plan: Plan, graph: ir.Graph, around: Surroundings, platform: str, unroll: int
) -> int | None:
    loop = plan.loop
    spare = around.spare_for(loop) - (0 if around.has_backward_loop else nbytes(plan.hoisted))
    ports = zip(loop.step_xs, loop.xs, strict=True)
    xs = [inner for inner, outer in ports if _is_disposable(outer, loop, graph)]
    per_step = peak_bytes(plan, loop.step_xs, platform)
    block = loop.length
    stacked = block * (peak_bytes(plan, xs, platform) - nbytes([*xs, *loop.step_ys]))
    most = min((spare - around.negligible) // max(per_step, 1), loop.length // 2)
    # A GPU may make a stack early too. Where weight gradients are summed, it has room for that.
    early = early_bytes(plan, block) if platform == "cpu" or not plan.sums.terms else 0
    claim = Claim(lasting=max(stacked, early)) if platform == "cpu" else Claim(passing=stacked)
    if stacked > spare or not _take(loop, around, claim, early):
        if platform == "cpu":
            return _take_blocks(plan, around, most, per_step, unroll)
        if most < _SMALLEST_BLOCK:
            return None
        block = _divisor_near(loop.length, most, multiple_of=unroll)
        stacked = block * per_step
    if platform != "gpu" or not loop.freed:
        return block
    # If there is no room for scratch memory, a block is one turn: a loop in it would copy its xs.
    turns = [unroll, *(size for size in range(unroll, 0, -1) if loop.length % size == 0)]
    sizes = {block: stacked} | {n: n * per_step for n in turns if _SMALLEST_BLOCK <= n < block}
    added = {n: sizes[n] + scratch_bytes(plan, n) - around.freed for n in sizes}
    # The largest that fits, or else the leanest.
    block = min(added, key=lambda n: max(added[n], around.headroom))
    return block if added[block] <= max(around.headroom, _NEGLIGIBLE_SCRATCH) else None


def _take_blocks(
    plan: Plan, around: Surroundings, most: int, per_step: int, unroll: int
) -> int | None:
    """The largest block up to `most` that fits beside what other loops have taken."""
    while most >= _SMALLEST_BLOCK:
        block = _divisor_near(plan.loop.length, most, multiple_of=unroll)
        odd = plan.loop.length % block  # these steps run outside the loop over blocks
        claim = Claim(odd * per_step, block * per_step)
        if _take(plan.loop, around, claim, early_bytes(plan, odd)):
            return block
        most = block - 1
    return None


def _take(loop: Loop, around: Surroundings, claim: Claim, early: int) -> bool:
    """Take `claim` in the pass of `loop` and `early` bytes in any pass before it, if they fit."""
    claims = [(around.forward, claim)]
    if loop.is_backward:
        claims = [(around.forward, Claim(early)), (around.backward, claim)]
    if fits := all(room.fits(part) for room, part in claims):
        for room, part in claims:
            room.take(part)
    return fits


def _suits_indexing(loop: Loop) -> bool:
    """Whether `loop` is differentiated already, and has no reduction that an index would split."""
    recurrent = filter(loop.is_recurrent, loop.body.nodes)
    return loop.is_differentiated and not any(node.op in REDUCTIONS for node in recurrent)


def _is_disposable(value: ir.Value, loop: Loop, graph: ir.Graph) -> bool:
    """Whether the memory of an operand is free once `loop` has read it."""
    others = set(graph.users(value)) - {loop.node}
    return not (others or value in graph.returned or value in graph.inputs)


def _divisor_near(length: int, most: int, multiple_of: int = 1) -> int:
    """A block size up to `most`, and not far below it. One that leaves no odd steps is best."""
    sizes = range(most, most // 2, -1)
    return max(sizes, key=lambda size: (length % size == 0, size % multiple_of == 0))


def _most_unrolled(loop: Loop, copies: int = 1) -> int:
    most = _MOST_UNROLLED_BY_INDEX if _suits_indexing(loop) else _MOST_UNROLLED
    return max(1, min(copies * most, LARGEST_CELL // len(loop.body.nodes)))


def _best_unroll(plan: Plan, repeated: bool) -> int:
    length, step = plan.loop.length, timing.step_seconds(plan)
    sizes = list(range(1, _most_unrolled(plan.loop) + 1))
    if not repeated:  # a short loop ends before the host has set up many copies of its step
        host = {size: timing.host_seconds(plan, min(size, length)) for size in sizes}
        allowed = max(min(host.values()), _HOST_SHARE * length * step)
        sizes = [size for size in sizes if host[size] <= allowed]
    wanted = min(max(sizes), math.ceil(_TURN_SECONDS / step))
    near = [size for size in sizes if wanted // 2 < size < 2 * wanted] or sizes
    return min(near, key=lambda size: (length % size != 0, abs(size - wanted), -size))


def schedule_wave(wave: Wave, spare: int) -> Schedule | None:
    """The fastest blocks for `wave`, or None if its loops are better off one after another."""
    loop = wave.lanes[0].loop
    spare += sum(lane.loop.freed for lane in wave.lanes) - wave_bytes(wave)
    per_step = sum(peak_bytes(lane.plan, lane.loop.step_xs, "gpu") for lane in wave.lanes)
    # A turn is a whole block, unrolled. That is no more code than two of the loops would have been.
    most = min(_most_unrolled(loop, copies=2), wave.length // 2, spare // max(per_step, 1))

    def cost(block: int) -> float:
        return timing.wave_seconds(wave, block) * (_ODD_STEPS_PENALTY if wave.length % block else 1)

    block = min(range(_SMALLEST_BLOCK, most + 1), key=cost, default=None)
    apart = wave.length * sum(timing.step_seconds(lane.plan) for lane in wave.lanes)
    if block is None or timing.wave_seconds(wave, block) * _WAVE_GAIN > apart:
        return None
    return Schedule(block, block, fenced=True, indexed=_suits_indexing(loop))
