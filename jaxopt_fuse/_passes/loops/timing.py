"""Estimates the time that loops take on a GPU. Only the ratios between estimates matter much."""

import math

from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._passes.loops.kinds import Kind, kind
from jaxopt_fuse._passes.loops.loop import nbytes
from jaxopt_fuse._passes.loops.plan import Plan
from jaxopt_fuse._passes.loops.waves import Wave

_KERNEL_SECONDS = 2e-6
_FLOPS = 300e12
_BYTES_PER_SECOND = 2.5e12
_KERNELS_PER_BLOCK = 6  # that a lane runs around its steps

# In each call the host points every kernel of the program at its buffers, then launches each turn.
_SET_UP_SECONDS = 4.5e-6
_LAUNCH_SECONDS = 6e-6
_ELEMENTWISE_KERNELS = 1.5  # in a step: one forward, two backward
_KERNELS_PER_LOOP = 3
_KERNELS_FOR_ODD_STEPS = 6


def step_seconds(plan: Plan, lanes: int = 1) -> float:
    """One step of one of the plan's small loops, batched over `lanes`."""
    loop, seconds = plan.loop, 0.0
    for node in filter(loop.is_recurrent, loop.body.nodes):
        if kind(node) is not Kind.CHEAP:
            seconds += _KERNEL_SECONDS
        if node.op in MATMULS:
            values = [*node.inputs, *node.outputs]
            flops = 2 * math.sqrt(math.prod(value.size for value in values))
            seconds += lanes * max(flops / _FLOPS, nbytes(values) / _BYTES_PER_SECOND)
    return _KERNEL_SECONDS + seconds / max(len(plan.stages), 1)


def host_seconds(plan: Plan, unroll: int) -> float:
    """What the host spends on one of the plan's small loops, if a call runs it once."""
    loop = plan.loop
    turns, odd = divmod(loop.length, unroll)
    recurrent = filter(loop.is_recurrent, loop.body.nodes)
    others = sum(kind(node) is not Kind.CHEAP for node in recurrent)
    kernels = (unroll + odd) * (_ELEMENTWISE_KERNELS + others / max(len(plan.stages), 1))
    if unroll == loop.length:
        return kernels * _SET_UP_SECONDS
    kernels += _KERNELS_PER_LOOP + (odd and _KERNELS_FOR_ODD_STEPS)
    return kernels * _SET_UP_SECONDS + turns * _LAUNCH_SECONDS


def wave_seconds(wave: Wave, block: int) -> float:
    """The steps of `wave`, and the work that it repeats in each block instead of doing it once."""
    count, odd = divmod(wave.length, block)
    plan, lanes = wave.lanes[0].plan, len(wave.lanes)
    totals = [lane.loop.carry_in[index] for lane in wave.lanes for index in lane.plan.sums.terms]
    around = lanes * _KERNELS_PER_BLOCK * _KERNEL_SECONDS
    around += 4 * 4 * sum(total.size for total in totals) / _BYTES_PER_SECOND  # 4 trips, float32
    turn = block * step_seconds(plan, lanes) + around
    return (count + wave.depth) * turn + (odd and odd * lanes * step_seconds(plan) + around)
