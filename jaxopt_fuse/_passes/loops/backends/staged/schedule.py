"""Decides how many steps make a block, and how many one iteration of a loop."""

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import nbytes
from jaxopt_fuse._ir.primitives import REDUCTIONS
from jaxopt_fuse._passes.loops.analyse.network import LARGEST_CELL
from jaxopt_fuse._passes.loops.analyse.room import Claim, Room
from jaxopt_fuse._passes.loops.analyse.surroundings import Site, Surroundings
from jaxopt_fuse._passes.loops.backends import timing
from jaxopt_fuse._passes.loops.backends.staged.execute import Schedule
from jaxopt_fuse._passes.loops.backends.staged.memory import (
    early_bytes,
    peak_bytes,
    scratch_bytes,
)
from jaxopt_fuse._passes.loops.backends.unrolled import best_unroll
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._scan.blocks import block_size
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal

Claims = list[tuple[Room, Claim]]

SMALLEST_BLOCK = 2
NEGLIGIBLE_SCRATCH = 1 << 20  # bytes on a GPU, which are not worth giving up the rewrite for

_MOST_UNIT_AXES = 3
_MOST_UNROLLED = 8  # each copy of the step is compiled
_MOST_UNROLLED_BY_INDEX = 16  # the copies share their kernels


def schedule_loop(plan: Plan, site: Site) -> tuple[Schedule, Claims]:
    """The largest blocks for which there is memory. Raises a `Refusal` if there are none."""
    loop, unroll, target = plan.loop, plan.loop.scan.unroll, site.target
    if unroll == 1 and target.launches_loops:
        step = timing.stage_seconds(plan, target), timing.stage_kernels(plan)
        unroll = best_unroll(loop.length, *step, _most_unrolled(loop), site)
    block, claims = _largest_block(plan, site, max(unroll, 1))
    if loop.scan.unroll == 1:
        unroll = block_size(block, min(unroll, block))
    fenced = target.launches_loops and unroll != 1
    copies_rows = not target.keeps_barriers and loop.is_on_one_device
    unit_axes = 0
    if target.launches_loops and loop.is_backward and unroll < block == loop.length:
        early = [(site.around.forward, Claim(early_bytes(plan, block)))]
        if plan.sums.terms and _fit(early):
            claims += early
        elif plan.sums.terms:
            scans = [node for node in site.graph.nodes if node.op == "scan" and node.is_backward]
            unit_axes = 1 + scans.index(loop.node) % _MOST_UNIT_AXES
    indexed = fenced and _suits_indexing(loop)
    return Schedule(block, unroll, fenced, indexed, copies_rows, unit_axes), claims


def _largest_block(plan: Plan, site: Site, unroll: int) -> tuple[int, Claims]:
    loop, around, target = plan.loop, site.around, site.target
    is_eager = target.allocates_eagerly
    spare = around.spare_for(loop) - (0 if around.has_backward_loop else nbytes(plan.hoisted))
    per_step = peak_bytes(plan, loop.step_xs, target)
    block, stacked = loop.length, stacked_bytes(plan, site)
    most = min((spare - around.negligible) // max(per_step, 1), loop.length // 2)
    # A GPU may make a stack early too, unless it has a shape of its own: see `unit_axes`.
    early = early_bytes(plan, block) if is_eager or not plan.sums.terms else 0
    claim = Claim(lasting=max(stacked, early)) if is_eager else Claim(passing=stacked)
    claims = _claims(loop, around, claim, early)
    if stacked > spare or not _fit(claims):
        if is_eager:
            return _shared_blocks(plan, around, most, per_step, unroll)
        if most < SMALLEST_BLOCK:
            raise no_room()
        block, claims = block_size(loop.length, most, multiple_of=unroll), []
        stacked = block * per_step
    if not target.splits_sums or not (loop.freed or (plan.sums.terms and not around.nested)):
        return block, claims
    # With no room for scratch memory, a block is one iteration: a loop in it would copy its xs.
    short = [unroll, *(size for size in range(unroll, 0, -1) if loop.length % size == 0)]
    if not loop.freed:  # then its blocks are small already
        short = [block_size(loop.length, max(block // 2, unroll), multiple_of=unroll)]
    sizes = {block: stacked} | {n: n * per_step for n in short if SMALLEST_BLOCK <= n < block}
    added = {n: sizes[n] + scratch_bytes(plan, n, target) - around.freed for n in sizes}
    # The largest that fits, or else the leanest.
    block = min(added, key=lambda n: max(added[n], around.headroom))
    if loop.freed and added[block] > max(around.headroom, NEGLIGIBLE_SCRATCH):
        raise no_room()
    return block, claims


def stacked_bytes(plan: Plan, site: Site) -> int:
    """What running all steps at once adds to the loop's own xs and ys."""
    loop = plan.loop
    ports = zip(loop.step_xs, loop.xs, strict=True)
    xs = [inner for inner, outer in ports if _is_disposable(outer, loop, site.graph)]
    return loop.length * (peak_bytes(plan, xs, site.target) - nbytes([*xs, *loop.step_ys]))


def _shared_blocks(
    plan: Plan, around: Surroundings, most: int, per_step: int, unroll: int
) -> tuple[int, Claims]:
    """The largest block up to `most` that fits beside what other loops have taken."""
    while most >= SMALLEST_BLOCK:
        block = block_size(plan.loop.length, most, multiple_of=unroll)
        odd = plan.loop.length % block  # these steps run outside the loop over blocks
        claim = Claim(odd * per_step, block * per_step)
        if _fit(claims := _claims(plan.loop, around, claim, early_bytes(plan, odd))):
            return block, claims
        most = block - 1
    raise no_room()


def _claims(loop: Loop, around: Surroundings, claim: Claim, early: int) -> Claims:
    """`claim` in the pass of `loop`, and `early` bytes in any pass before it."""
    if loop.is_backward:
        return [(around.forward, Claim(early)), (around.backward, claim)]
    return [(around.forward, claim)]


def _fit(claims: Claims) -> bool:
    return all(room.fits(claim) for room, claim in claims)


def no_room() -> Refusal:
    return Refusal("no-room", "running even two steps' matmuls at once would take too much memory")


def _suits_indexing(loop: Loop) -> bool:
    """Whether `loop` is differentiated already, and has no reduction that an index would split."""
    recurrent = filter(loop.is_recurrent, loop.body.nodes)
    return loop.is_differentiated and not any(node.op in REDUCTIONS for node in recurrent)


def _is_disposable(value: ir.Value, loop: Loop, graph: ir.Graph) -> bool:
    """Whether the memory of an operand is free once `loop` has read it."""
    others = set(graph.users(value)) - {loop.node}
    return not (others or value in graph.returned or value in graph.inputs)


def _most_unrolled(loop: Loop) -> int:
    most = _MOST_UNROLLED_BY_INDEX if _suits_indexing(loop) else _MOST_UNROLLED
    return max(1, min(most, LARGEST_CELL // len(loop.body.nodes)))
