"""Runs a thinned loop by itself: its stages as small loops, in blocks if memory is short."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxopt_fuse._ir.derivatives import with_derivative_of
from jaxopt_fuse._passes.loops.analyse.casts import narrows_weights
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.backends.staged.execute import Spans, StageRunner, execute, run_stage
from jaxopt_fuse._passes.loops.backends.staged.lifetimes import with_short_lifetimes
from jaxopt_fuse._passes.loops.backends.staged.notes import describe
from jaxopt_fuse._passes.loops.backends.staged.portable import portable
from jaxopt_fuse._passes.loops.backends.staged.schedule import schedule_loop
from jaxopt_fuse._passes.loops.backends.timing import blocks_seconds, stage_seconds
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._scan.loop import Loop

PASS = "loops"


def offers(candidate: Candidate, site: Site) -> Iterator[Offer]:
    loop, plan, refusal = candidate.loop, candidate.plan, candidate.refusal
    if refusal is not None:
        raise refusal.detached()
    if plan is None:
        return
    schedule, claims = schedule_loop(plan, site)
    function = in_stages(
        loop,
        plan,
        Spans(schedule.block, schedule.block),
        functools.partial(run_stage, loop.scan, schedule),
        site,
    )
    seconds = loop.length * max(len(plan.stages), 1) * stage_seconds(plan, site.target)
    seconds += blocks_seconds(plan, schedule.block, site.target)
    note = describe(loop, plan, schedule)
    yield Offer(seconds, "thinned", note, function, claims)


def in_stages(
    loop: Loop, plan: Plan, spans: Spans, run: StageRunner, site: Site
) -> Callable[..., list[Any]]:
    """Maps the operands of `loop` to its results."""
    function = portable(functools.partial(execute, plan, spans, run), plan)
    if site.target.launches_loops and loop.is_on_one_device:
        function = functools.partial(with_short_lifetimes, function, loop)
    if not loop.is_differentiated and narrows_weights(loop):
        function = with_derivative_of(loop.as_scan().emit, function)
    return function
