"""Runs neighbouring loops with one recurrence as a single loop, skewed where one reads another."""

import functools
from collections.abc import Iterator, Sequence

from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.backends.staged.execute import Schedule
from jaxopt_fuse._passes.loops.backends.staged.lifetimes import with_short_lifetimes
from jaxopt_fuse._passes.loops.backends.staged.notes import what_moved
from jaxopt_fuse._passes.loops.backends.staged.portable import portable
from jaxopt_fuse._passes.loops.backends.wavefront.execute import run_wavefront
from jaxopt_fuse._passes.loops.backends.wavefront.members import Member, growing_wavefronts
from jaxopt_fuse._passes.loops.backends.wavefront.schedule import schedule_wavefront
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._scan.loop import Loop

PASS = "loops"

_MARGIN = 1.05  # on its price, since it is much more code for an estimated gain


def offers(pending: Sequence[Candidate], site: Site) -> Iterator[Offer]:
    if pending[0].plan is None or not site.target.launches_loops:
        return
    if isinstance(site.context.memory_budget, int):
        return
    loops = [candidate.loop for candidate in pending if candidate.joint_plan is not None]
    plans = [candidate.joint_plan for candidate in pending if candidate.joint_plan is not None]
    for wavefront in reversed(list(growing_wavefronts(plans, site.graph))):
        if (found := schedule_wavefront(wavefront, site)) is None:
            continue
        (schedule, seconds), members = found, wavefront.members
        covered, operands = loops[: len(members)], wavefront.operands
        run = portable(functools.partial(run_wavefront, wavefront, schedule), plans[: len(members)])
        function = functools.partial(with_short_lifetimes, run, covered, operands)
        pairs = zip(covered, members, strict=True)
        notes = [_describe(loop, member, len(members), schedule) for loop, member in pairs]
        yield Offer(covered, _MARGIN * seconds, "wavefront", notes, function, operands)


def _describe(original: Loop, member: Member, count: int, schedule: Schedule) -> str:
    parts = what_moved(original, member.plan)
    parts.append(f"it is one of {count} that share a loop, {schedule.block} steps an iteration")
    if member.lag:
        parts.append(f"it runs {member.lag * schedule.block} steps behind the first")
    return "; ".join(parts)
