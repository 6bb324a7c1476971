"""Estimates the time that loops take. Only the ratios between estimates matter much."""

import math

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._kernels.mapping import Mapped
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._target import Target

_ELEMENTWISE_KERNELS = 1.5  # in a step: one forward, two backward
_FUSED_KERNELS = 0.5  # in one of several steps that XLA is free to fuse
_KERNELS_PER_LOOP = 3
_KERNELS_FOR_ODD_STEPS = 6
KERNEL_MARGIN = 2  # on the price of a generated kernel, whose estimate is the roughest
_TEAM_SHARE = 0.5  # of that, for one that keeps weights on the chip
_STEPS_OF_A_WHILE = 8  # a guess, for a loop whose length is not known


def written_seconds(loop: Loop, unroll: int, target: Target) -> float:
    """All of `loop` with its step as written, and `unroll` steps to an iteration."""
    iterations = math.ceil(loop.length / unroll)
    return loop.length * step_seconds(loop, target) + iterations * _iteration_seconds(target)


def step_seconds(loop: Loop, target: Target) -> float:
    """One step as written. Each array that it writes counts as a kernel."""
    moved = ir.nbytes([*loop.step_xs, *loop.body.outputs]) / target.bandwidth
    return (
        len(loop.body.outputs) * target.kernel_seconds + moved + _graph_seconds(loop.body, target)
    )


def kernel_seconds(length: int, mapped: Mapped, target: Target) -> float:
    """A generated kernel that takes `length` steps."""
    margin = KERNEL_MARGIN * (_TEAM_SHARE if mapped.load_seconds else 1)
    return margin * (length * mapped.step_seconds + mapped.load_seconds + target.kernel_seconds)


def blocks_seconds(plan: Plan, block: int, target: Target) -> float:
    """What it adds to run `plan` in blocks: each cuts its xs out, and puts its ys in place."""
    kernels = len(plan.loop.xs) + len(plan.loop.ys) + len(plan.sums.terms) + _KERNELS_PER_LOOP
    count = plan.loop.length // block - 1
    return count * (_iteration_seconds(target) + kernels * target.kernel_seconds)


def while_step_seconds(step: ir.Graph, target: Target) -> float:
    """One step of a `while_loop`, after which the host waits to learn whether to go on."""
    moved = 2 * ir.nbytes(step.outputs) / target.bandwidth
    return moved + _graph_seconds(step, target) + 2 * _iteration_seconds(target)


def step_kernels(loop: Loop) -> float:
    """In one step as written, beyond what fuses with the steps next to it."""
    return sum(kind(node) is not Kind.CHEAP for node in loop.body.nodes) + _FUSED_KERNELS


def stage_seconds(plan: Plan, target: Target) -> float:
    """One step of one of the plan's small loops."""
    recurrent = filter(plan.loop.is_recurrent, plan.loop.body.nodes)
    seconds = sum(_node_seconds(node, target) for node in recurrent)
    return target.kernel_seconds + seconds / max(len(plan.stages), 1)


def stage_kernels(plan: Plan) -> float:
    """In one step of one of the plan's small loops."""
    recurrent = filter(plan.loop.is_recurrent, plan.loop.body.nodes)
    others = sum(kind(node) is not Kind.CHEAP for node in recurrent)
    return _ELEMENTWISE_KERNELS + others / max(len(plan.stages), 1)


def host_seconds(length: int, kernels_per_step: float, unroll: int, target: Target) -> float:
    """What the host spends on a loop that a call runs once.

    It points every kernel of the program at its buffers, then launches each iteration.
    """
    iterations, odd = divmod(length, unroll)
    kernels = (unroll + odd) * kernels_per_step
    if unroll == length:
        return kernels * target.set_up_seconds
    kernels += _KERNELS_PER_LOOP + (odd and _KERNELS_FOR_ODD_STEPS)
    return kernels * target.set_up_seconds + iterations * target.launch_seconds


def _iteration_seconds(target: Target) -> float:
    return target.launch_seconds + _KERNELS_PER_LOOP * target.kernel_seconds


def _graph_seconds(graph: ir.Graph, target: Target) -> float:
    seconds = 0.0
    for node in graph.nodes:
        inner = sum(_graph_seconds(body, target) for body in ir.bodies(node))
        if node.op == "scan":
            scan = ir.Scan.of(node)
            iterations = scan.length // (scan.unroll or scan.length or 1)
            seconds += scan.length * inner + (iterations > 1) * iterations * _iteration_seconds(
                target
            )
        elif node.op == "while":
            seconds += _STEPS_OF_A_WHILE * (inner + _iteration_seconds(target))
        else:
            seconds += max(inner, _node_seconds(node, target))
    return seconds


def _node_seconds(node: ir.Node, target: Target) -> float:
    if kind(node) is Kind.CHEAP:
        return 0.0
    if node.op not in MATMULS:
        return target.kernel_seconds
    values = [*node.inputs, *node.outputs]
    flops = 2 * math.sqrt(math.prod(value.size for value in values))
    work = max(flops / target.flops, ir.nbytes(values) / target.bandwidth)
    return target.kernel_seconds + work
