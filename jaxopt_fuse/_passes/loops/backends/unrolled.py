"""Runs any scan with several steps to an iteration, where the host launches each iteration.

The step stays as it was written. XLA fuses the copies where it can, so that an elementwise
recurrence takes a kernel or two for a whole iteration.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._passes.loops.analyse.network import LARGEST_CELL
from jaxopt_fuse._passes.loops.analyse.sums import added_to
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends import timing
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.thin import Candidate
from jaxopt_fuse._scan.blocks import scan_blocks
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.refusal import Refusal

PASS = "loops"

# An iteration should keep the device busy for much longer than the host takes to launch it.
_LAUNCHES_PER_ITERATION = 100 / 3
_HOST_SHARE = 0.5  # of a loop's time on the device; the rest of the program needs the host too
_MOST_UNROLLED = 32
_LEAST_GAIN = 1.1  # to pay for compiling the step more than once

Step = Callable[[Any, Any], tuple[Any, Any]]


def offers(candidate: Candidate, site: Site) -> Iterator[Offer]:
    loop = candidate.loop
    unroll = choose_unroll(loop, site)
    seconds = timing.written_seconds(loop, unroll, site.target)
    note = f"unrolled a scan of {loop.length} steps {unroll} times"
    function = functools.partial(run_unrolled, loop, unroll)
    yield Offer(seconds, "unrolled", note, function)


def choose_unroll(loop: Loop, site: Site) -> int:
    """How many steps as written make an iteration. Raises a `Refusal` unless several pay."""
    target = site.target
    if loop.node.effects:
        raise Refusal("has-effects", "its step has side effects, which keep their place")
    if loop.length < 2:
        raise Refusal("tiny", "it has no steps to take together")
    if not target.launches_loops:
        raise Refusal("no-launches", "the device runs it without a launch for each step")
    if loop.scan.unroll != 1:
        raise Refusal("unrolled-by-hand", "the `unroll` that you chose is kept")
    if (by_size := LARGEST_CELL // max(_operations(loop.body), 1)) < 2:
        raise Refusal("large-step", "its step would take too long to compile twice")
    if (by_memory := site.around.spare_for(loop) // max(_held_bytes(loop), 1)) < 2:
        raise Refusal("no-room", "two steps in one iteration could take too much memory")
    most = min(_MOST_UNROLLED, by_size, by_memory, loop.length)
    seconds = timing.step_seconds(loop, target)
    unroll = best_unroll(loop.length, seconds, timing.step_kernels(loop), most, site)
    before, after = (timing.written_seconds(loop, n, target) for n in (1, unroll))
    if before < _LEAST_GAIN * after:
        raise Refusal("no-gain", "launching its steps takes little of its time")
    return unroll


def unroll_or_one(loop: Loop, site: Site) -> int:
    """`choose_unroll`, for a back end that runs `loop` whether or not unrolling pays."""
    try:
        return choose_unroll(loop, site)
    except Refusal:
        return 1


def best_unroll(length: int, seconds: float, kernels: float, most: int, site: Site) -> int:
    """How many steps, up to `most`, make an iteration. Each has these `seconds` and `kernels`."""
    sizes, target = list(range(1, most + 1)), site.target
    if not site.around.repeated:  # a short loop ends before the host has set up many copies
        host = {n: timing.host_seconds(length, kernels, min(n, length), target) for n in sizes}
        allowed = max(min(host.values()), _HOST_SHARE * length * seconds)
        sizes = [size for size in sizes if host[size] <= allowed]
    wanted = min(max(sizes), math.ceil(_LAUNCHES_PER_ITERATION * target.launch_seconds / seconds))
    near = [size for size in sizes if wanted // 2 < size < 2 * wanted] or sizes
    return min(near, key=lambda size: (length % size != 0, abs(size - wanted), -size))


def scan_unrolled(
    step: Step, carry: Any, xs: Any, scan: ir.Scan, length: int, unroll: int, group: int = 0
) -> Any:
    """`length` steps in the direction of `scan`, `unroll` to an iteration unless it has its own.

    The `unroll` of `lax.scan` would copy all of `xs` and of the results if any steps are left over.
    With `group`, an iteration stacks no more than that many results at a time.
    """

    def iteration(carry: Any, xs: Any, _: Any, size: int) -> tuple[Any, Any]:
        return _without_loop(step, scan.reverse, group or size, carry, xs, size)

    if unroll == 1 or scan.unroll != 1:
        return lax.scan(step, carry, xs, length, scan.reverse, scan.unroll)
    return scan_blocks(iteration, carry, xs, length=length, span=unroll, reverse=scan.reverse)


def _without_loop(step: Step, reverse: bool, most: int, carry: Any, xs: Any, length: int) -> Any:
    sizes = [n for n in range(most, 1, -1) if length % n == 0]
    if length <= most or not sizes:
        return lax.scan(step, carry, xs, length, reverse, unroll=length)
    group, count = sizes[0], length // sizes[0]
    groups = [lax.reshape(x, (count, group, *x.shape[1:])) for x in xs]
    steps = functools.partial(_without_loop, step, reverse, most, length=group)
    carry, ys = lax.scan(steps, carry, groups, count, reverse, unroll=count)
    return carry, jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)


def run_unrolled(loop: Loop, unroll: int, *operands: Any) -> list[Any]:
    """The results of `loop` on `operands`."""
    scan = loop.as_scan()
    consts, init, xs = scan.split_inputs(operands)

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        return scan.split_outputs(ir.emit(scan.body, *consts, *carry, *x))

    carry, ys = scan_unrolled(step, init, xs, scan, loop.length, unroll)
    return list(map(ir.conform, [*carry, *ys], loop.results))


def _operations(graph: ir.Graph) -> int:
    """Of the compiled step, in which a loop that is unrolled already counts for each copy."""

    def count(node: ir.Node) -> int:
        copies = (node.params["unroll"] or node.params["length"]) if node.op == "scan" else 1
        return copies * sum(map(_operations, ir.bodies(node))) or 1

    return sum(map(count, graph.nodes))


def _held_bytes(loop: Loop) -> int:
    """What each further step of an iteration may hold, since XLA may start on it early."""
    sums = [x for index, x in enumerate(loop.carry_in) if added_to(loop, index)]
    waits = ir.descendants(loop.body, set(filter(ir.is_float, loop.carry_in)).difference(sums))
    work = (node for node in loop.body.nodes if kind(node) is not Kind.CHEAP)
    early = [x for node in work for x in node.outputs if x in loop.varying and x not in waits]
    calls = (node for node in loop.body.nodes if node.op != "scan")  # such as a checkpoint
    inner = (x for node in calls for body in ir.bodies(node) for x in ir.walk(body))
    early += [x for node in inner if kind(node) is not Kind.CHEAP for x in node.outputs]
    return ir.nbytes([*loop.step_xs, *loop.step_ys, *early])
