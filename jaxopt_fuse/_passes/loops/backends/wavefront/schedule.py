"""Chooses how many steps each member of a wavefront takes in one iteration."""

from jaxopt_fuse._ir import nbytes
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.staged.execute import Schedule
from jaxopt_fuse._passes.loops.backends.staged.memory import peak_bytes
from jaxopt_fuse._passes.loops.backends.staged.schedule import (
    SMALLEST_BLOCK,
    most_unrolled,
    suits_indexing,
)
from jaxopt_fuse._passes.loops.backends.timing import stage_seconds
from jaxopt_fuse._passes.loops.backends.wavefront.members import Wavefront
from jaxopt_fuse._target import Target

_KERNELS_PER_BLOCK = 6  # that a member runs around its steps
_ODD_STEPS_PENALTY = 1.1  # they are compiled once more for each member


def schedule_wavefront(wavefront: Wavefront, site: Site) -> tuple[Schedule, float] | None:
    """The fastest blocks for `wavefront` and its time, or None if there is no room for any."""
    members, target = wavefront.members, site.target
    loop = members[0].loop
    spare = site.around.spare + sum(x.loop.freed for x in members) - _held_bytes(wavefront)
    per_step = sum(peak_bytes(x.plan, x.loop.step_xs, target) for x in members)
    # An iteration is a whole block, unrolled. That is no more code than two loops would have been.
    most = min(most_unrolled(loop, copies=2), wavefront.length // 2, spare // max(per_step, 1))

    def cost(block: int) -> float:
        penalty = _ODD_STEPS_PENALTY if wavefront.length % block else 1
        return _seconds(wavefront, block, target) * penalty

    block = min(range(SMALLEST_BLOCK, most + 1), key=cost, default=None)
    if block is None:
        return None
    schedule = Schedule(block, block, fenced=True, indexed=suits_indexing(loop))
    return schedule, _seconds(wavefront, block, target)


def _seconds(wavefront: Wavefront, block: int, target: Target) -> float:
    """The steps, and the work that is repeated in each block instead of being done once."""
    count, odd = divmod(wavefront.length, block)
    members, plan = wavefront.members, wavefront.members[0].plan
    totals = [x.loop.carry_in[index] for x in members for index in x.plan.sums.terms]
    around = len(members) * _KERNELS_PER_BLOCK * target.kernel_seconds
    around += 4 * 4 * sum(total.size for total in totals) / target.bandwidth  # 4 trips, float32
    iteration = block * stage_seconds(plan, target, len(members)) + around
    odd_steps = odd and odd * len(members) * stage_seconds(plan, target) + around
    return (count + wavefront.depth) * iteration + odd_steps


def _held_bytes(wavefront: Wavefront) -> int:
    """What is held throughout, where each loop by itself would have held its part in turn."""
    total = nbytes(value for member in wavefront.members for value in member.recurrence.consts)
    for member in wavefront.members[1:]:
        total += nbytes(member.plan.hoisted)
        total += 4 * sum(member.loop.carry_in[index].size for index in member.plan.sums.terms)
        if not member.lag:  # it has an input and an output of its own
            total += 2 * nbytes(y for y in member.loop.ys if y.node is not None)
    return total
