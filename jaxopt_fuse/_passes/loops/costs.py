"""Decides whether a loop is worth rewriting, and in blocks of what size."""

import math
from collections.abc import Collection

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._passes.loops.execute import Schedule
from jaxopt_fuse._passes.loops.kinds import is_float, is_movable
from jaxopt_fuse._passes.loops.loop import Loop, nbytes
from jaxopt_fuse._passes.loops.memory import peak_bytes
from jaxopt_fuse._passes.loops.plan import Plan

_SPARE_SHARE = 0.08  # of memory that is in use anyway; the promise is a tenth
_NEGLIGIBLE_BYTES = 32 << 10
_SMALLEST_BLOCK = 2

# One turn of a GPU loop should keep the device busy for longer than the host takes to launch it.
_TURN_SECONDS = 120e-6
_KERNEL_SECONDS = 2e-6
_FLOPS = 300e12
_BYTES_PER_SECOND = 2.5e12
_MOST_UNROLLED = 8


def has_weights(loop: Loop) -> bool:
    """Whether every step multiplies by the same matrix, which makes a loop a candidate."""
    return loop.length > 1 and any(loop.weight_side(node) is not None for node in loop.body.nodes)


def objection(loop: Loop, graph: ir.Graph) -> str | None:
    """Why a candidate is not a recurrent network that we may rearrange, if it isn't."""
    body = loop.body
    for node in ir.Scan.of(loop.node).body.nodes:
        if not is_movable(node):
            return f"its body calls {node.op}, which may have side effects"
    if any(node.op in ("scan", "while") for node in ir.walk(body)):
        return "it holds another loop, which is considered on its own"
    readers = [user for y in loop.ys for user in graph.users(y) if user.op == "scan"]
    if any(map(_rematerialises, [loop.node, *readers])):
        return "its body is under jax.checkpoint, which asks for memory to be saved"

    state = [value for value in loop.carry_in if is_float(value) and value in loop.cycles]
    affected = ir.descendants(body, state)
    matmuls = [node for node in body.nodes if node.op in MATMULS]
    if affected.isdisjoint([*loop.step_ys, *(node.outputs[0] for node in matmuls)]):
        return "no step depends on the one before, so the loop is there to bound memory"
    for node in filter(loop.is_recurrent, matmuls):
        if any(value in loop.varying and value not in affected for value in node.inputs):
            return "each step has weights of its own, as in a scan over layers"
    return None


def _rematerialises(scan: ir.Node) -> bool:
    return any(node.op == "remat2" for node in ir.Scan.of(scan).body.nodes)


def choose_schedule(
    plan: Plan, disposable: Collection[ir.Value], resident: int, platform: str
) -> Schedule | None:
    """The largest blocks that fit in memory, or None if none do.

    Args:
      plan: What to run.
      disposable: The loop's operands that nothing else reads.
      resident: Bytes that the program is known to hold while the loop runs.
      platform: Where it will run.
    """
    loop = plan.loop
    in_use = max(resident, nbytes([*loop.operands, *loop.ys]))
    spare = loop.freed + max(int(_SPARE_SHARE * in_use), _NEGLIGIBLE_BYTES)
    unroll = loop.scan.unroll if loop.scan.unroll != 1 else _best_unroll(plan, platform)

    xs = [inner for inner, outer in zip(loop.step_xs, loop.xs, strict=True) if outer in disposable]
    extra = peak_bytes(plan, xs) - nbytes([*xs, *loop.step_ys])
    block = loop.length
    if extra * loop.length > spare:
        fits = min(spare // peak_bytes(plan, loop.step_xs), loop.length // 2)
        if fits < _SMALLEST_BLOCK:
            return None
        block = _divisor_near(loop.length, fits, multiple_of=max(unroll, 1))
    if loop.scan.unroll == 1:
        unroll = _divisor_near(block, min(unroll, block))
    return Schedule(block, unroll, fenced=platform == "gpu" and unroll != 1)


def _divisor_near(length: int, most: int, multiple_of: int = 1) -> int:
    """A block size up to `most`, and not far below it. One that leaves no odd steps is best."""
    sizes = range(most, most // 2, -1)
    return max(sizes, key=lambda size: (length % size == 0, size % multiple_of == 0))


def _best_unroll(plan: Plan, platform: str) -> int:
    if platform != "gpu":
        return 1
    loop, seconds = plan.loop, 0.0
    for node in loop.body.nodes:
        if node.op in MATMULS and loop.is_recurrent(node):
            values = [*node.inputs, *node.outputs]
            flops = 2 * math.sqrt(math.prod(value.size for value in values))
            seconds += max(flops / _FLOPS, nbytes(values) / _BYTES_PER_SECOND)
    seconds = 2 * _KERNEL_SECONDS + seconds / max(len(plan.stages), 1)
    return max(1, min(_MOST_UNROLLED, math.ceil(_TURN_SECONDS / seconds)))
