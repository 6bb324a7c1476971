"""A thinned loop, with a kernel for each of its stages and large matmuls around them."""

import functools
from typing import Any

from jaxopt_fuse._ir import nbytes
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends import timing
from jaxopt_fuse._passes.loops.backends.kernel.call import Call, require_whole
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.backends.staged import in_stages
from jaxopt_fuse._passes.loops.backends.staged.execute import Schedule, Spans, run_stage
from jaxopt_fuse._passes.loops.backends.staged.memory import peak_bytes, scratch_bytes
from jaxopt_fuse._passes.loops.backends.staged.notes import what_moved
from jaxopt_fuse._passes.loops.backends.staged.recurrence import Recurrence
from jaxopt_fuse._passes.loops.backends.staged.schedule import (
    NEGLIGIBLE_SCRATCH,
    SMALLEST_BLOCK,
    no_room,
    stacked_bytes,
)
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._scan.blocks import block_size
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal

_MOST_HALVINGS = 4  # of the steps that one matmul sums over, to spare it a workspace


def network_offer(plan: Plan, loop: Loop, site: Site) -> Offer:
    """Raises a `Refusal` unless every stage has a kernel."""
    require_whole([*loop.operands, *loop.results], site)
    if not plan.stages:
        raise Refusal("no-gain", "it has no recurrence left")
    spans = _largest_spans(plan, site)
    block = spans.block
    schedule = Schedule(block, unroll=min(block, 8), fenced=True, indexed=False)

    @functools.cache
    def call(number: int, length: int) -> Call:
        recurrence = Recurrence.of(plan, plan.stages[number])
        plain = functools.partial(run_stage, loop.scan, schedule, recurrence, length)
        return Call(recurrence.as_scan(loop.scan, length), plain, site.target)

    def run(recurrence: Recurrence, length: int, *operands: Any) -> list[Any]:
        return call(plan.stages.index(recurrence.stage), length)(*operands)

    kernels = [call(number, block).mapped for number in range(len(plan.stages))]
    each = sum(timing.kernel_seconds(block, x, site.target) for x in kernels)
    parts = what_moved(loop, plan)
    parts += [f"it runs in blocks of {block} steps to bound memory"] * (block < loop.length)
    parts += [f"its recurrence is one kernel, with {x.description}" for x in kernels]
    return Offer(
        each * loop.length / block + timing.blocks_seconds(plan, block, site.target),
        "one-kernel",
        "; ".join(dict.fromkeys(parts)),
        in_stages(loop, plan, spans, run, site),
        listing="\n".join(x.kernel.source for x in kernels),
    )


def _largest_spans(plan: Plan, site: Site) -> Spans:
    """Nothing that a kernel writes exists before it runs, so loops don't share what is spare."""
    loop, around = plan.loop, site.around
    room = around.spare_for(loop) - (0 if around.has_backward_loop else nbytes(plan.hoisted))
    room = max(
        room, (around.backward if loop.is_backward else around.forward).limit * loop.is_paired
    )

    per_step = peak_bytes(plan, loop.step_xs, site.target)
    sizes = [loop.length]
    while sizes[-1] >= 2 * SMALLEST_BLOCK:
        sizes.append(block_size(loop.length, sizes[-1] // 2))
    for number, block in enumerate(sizes):
        stacked = stacked_bytes(plan, site) if block == loop.length else block * per_step
        for summed in sizes[number:][: _MOST_HALVINGS + 1 if plan.sums.terms else 1]:
            scratch = max(scratch_bytes(plan, summed, site.target) - NEGLIGIBLE_SCRATCH, 0)
            if stacked + scratch <= room:
                return Spans(block, summed)
    raise no_room()
