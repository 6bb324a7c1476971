"""The `loops` pass: leaves in each recurrent network's scan only its recurrence.

`invariants` and `residuals` shrink what a forward scan stores, `matmuls` splits and merges the
recurrent matmuls, `plan` divides the body into small loops and the work between them, `schedules`
decides how many steps run at once, and `execute` writes the result. Layers with the same recurrence
may form `waves`, which `wavefront` writes as one loop. `costs` says which scans to leave alone;
those may have their `carries` packed, where `savings` expects fewer kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops import carries, costs, gates, matmuls, notes, residuals, schedules
from jaxopt_fuse._passes.loops.casts import narrows_weights, with_derivative_of
from jaxopt_fuse._passes.loops.costs import Surroundings
from jaxopt_fuse._passes.loops.execute import execute
from jaxopt_fuse._passes.loops.invariants import unstack
from jaxopt_fuse._passes.loops.lifetimes import with_short_lifetimes
from jaxopt_fuse._passes.loops.loop import Loop, holds_scan, nbytes
from jaxopt_fuse._passes.loops.plan import Plan, make_plan
from jaxopt_fuse._passes.loops.terms import gather
from jaxopt_fuse._passes.loops.wavefront import run_wave
from jaxopt_fuse._passes.loops.waves import growing_waves
from jaxopt_fuse._passes.record import Context


class _Change(NamedTuple):
    """`function` maps `operands` to the results of all of `loops`."""

    loops: Sequence[Loop]
    function: Callable[..., list[Any]]
    operands: Sequence[ir.Value]


class _Planned(NamedTuple):
    """A loop as the user wrote it, but for its residuals, and how to run it."""

    loop: Loop
    alone: Plan
    in_wave: Plan


def run(graph: ir.Graph, context: Context) -> ir.Graph:
    if not holds_scan(graph):
        return graph
    graph = unstack(graph, context)
    return _rewrite(graph, context, Surroundings.of(graph))


def _rewrite(graph: ir.Graph, context: Context, around: Surroundings) -> ir.Graph:
    if not holds_scan(graph):
        return graph
    graph = _rewrite_bodies(ir.open_calls(graph), context, around)
    scans = [
        Loop.of(node, graph, context.auto_sharded) for node in graph.nodes if node.op == "scan"
    ]
    networks = [loop for loop in scans if _is_network(loop, graph, context, around)]
    changes = [_packed(loop, context, around) for loop in scans if loop not in networks]
    networks = _shrink_residuals(networks, graph, context)
    around = around.with_gradient(graph, networks)
    plans = [_plan(loop, context, around) for loop in networks]
    while plans:
        change = _together(plans, graph, context, around)
        change = change or _alone(plans[0].loop, plans[0].alone, graph, context, around)
        changes.append(change)
        del plans[: len(change.loops) if change else 1]

    editor = ir.Editor(graph)
    traced: dict[ir.Value, ir.Value] = {}  # for new residuals, which no node computed until now
    for loops, function, inputs in filter(None, changes):
        operands = [x if x.node else traced.get(x, x) for x in inputs]
        results = [value for loop in loops for value in loop.results]
        arrays = editor.call(function, *operands, like=loops[0].node)
        traced.update(zip(results, arrays, strict=True))
        original = [value for value in results if value.node is not None]
        editor.replace(original, [traced[value] for value in original])
    return editor.finish()


def _rewrite_bodies(graph: ir.Graph, context: Context, around: Surroundings) -> ir.Graph:
    loops = [node for node in graph.nodes if node.op in ("scan", "while")]
    steps = {body for node in loops for body in ir.bodies(node)}

    def rewrite(body: ir.Graph) -> ir.Graph:
        repeated = around.repeated or body in steps
        return _rewrite(body, context, dataclasses.replace(around, nested=True, repeated=repeated))

    return ir.rewrite_bodies(graph, rewrite)


def _is_network(loop: Loop, graph: ir.Graph, context: Context, around: Surroundings) -> bool:
    if not costs.has_weights(loop):
        return False
    reason = costs.objection(loop, graph, context, around)
    if reason is not None:
        context.declined(loop.node, f"left the matmuls in a scan of {loop.length} steps: {reason}")
    return reason is None


def _packed(loop: Loop, context: Context, around: Surroundings) -> _Change | None:
    if loop.node.effects:
        return None
    buckets = carries.choose_buckets(loop, around.spare, only_given=context.auto_sharded)
    if not buckets:
        return None
    leaves = sum(map(len, buckets))
    context.applied(loop.node, f"packed {leaves} leaves of a scan's carry into {len(buckets)}")
    return _Change([loop], functools.partial(carries.run_packed, loop, buckets), loop.operands)


def _shrink_residuals(loops: list[Loop], graph: ir.Graph, context: Context) -> list[Loop]:
    position = {loop.node: index for index, loop in enumerate(loops)}
    loops = list(loops)
    for index in range(len(loops)):
        readers = {position.get(user, -1) for y in loops[index].ys for user in graph.users(y)}
        for later in sorted(readers - {-1}):
            forward, backward = loops[index], loops[later]
            private = residuals.private_ys(forward, backward, graph)
            pair = residuals.shrink(forward, backward, private)
            if pair is None:
                continue
            if context.platform == "gpu" and not context.auto_sharded:
                pair = residuals.join(*pair)
            loops[index], loops[later] = pair
            context.applied(
                forward.node,
                f"cut what a scan stores from {nbytes(forward.ys):,} to {nbytes(pair[0].ys):,} "
                "bytes, by recomputing elementwise values in its backward pass",
            )
    return loops


def _plan(loop: Loop, context: Context, around: Surroundings) -> _Planned:
    gathered = gather(loop)
    alone, in_wave = _reshape_matmuls(gathered, context)
    plan = make_plan(alone)
    # Differentiation makes such copies of the weights anyway.
    if not around.has_backward_loop and 2 * nbytes(plan.hoisted) > around.spare_for(loop):
        plan = make_plan(gathered)
        small = [value for value in plan.hoisted if value.size <= loop.width]
        plan = dataclasses.replace(plan, hoisted=small)
        return _Planned(loop, plan, plan)
    return _Planned(loop, plan, plan if in_wave is alone else make_plan(in_wave))


def _alone(
    loop: Loop, plan: Plan, graph: ir.Graph, context: Context, around: Surroundings
) -> _Change | None:
    schedule = schedules.schedule_loop(plan, graph, around, context.platform)
    if schedule is None:
        context.declined(
            loop.node,
            f"left the matmuls in a scan of {loop.length} steps: running even two steps' at once "
            "would take too much memory",
        )
        return _Change([loop], loop.as_scan().emit, loop.operands) if loop.freed else None
    context.applied(loop.node, notes.alone(loop, plan, schedule))
    change = _Change([loop], functools.partial(execute, plan, schedule), loop.operands)
    if context.platform == "gpu" and loop.is_on_one_device:
        change = _fenced(change)
    if not loop.is_differentiated and narrows_weights(loop):
        return change._replace(
            function=functools.partial(with_derivative_of, loop, change.function)
        )
    return change


def _together(
    plans: Sequence[_Planned], graph: ir.Graph, context: Context, around: Surroundings
) -> _Change | None:
    """As many of the first loops as gain from running as a wave, if two or more do."""
    if context.platform != "gpu" or isinstance(context.memory_budget, int):
        return None
    for wave in reversed(list(growing_waves([planned.in_wave for planned in plans], graph))):
        if (schedule := schedules.schedule_wave(wave, around.spare)) is None:
            continue
        for (loop, *_), lane in zip(plans, wave.lanes, strict=False):
            context.applied(loop.node, notes.in_wave(loop, lane, wave, schedule))
        loops = [lane.loop for lane in wave.lanes]
        return _fenced(_Change(loops, functools.partial(run_wave, wave, schedule), wave.operands))
    return None


def _fenced(change: _Change) -> _Change:
    reused = {value for loop in change.loops if loop.is_backward for value in loop.consts}
    are_weights = [value in reused and value.ndim > 1 for value in change.operands]
    function = functools.partial(with_short_lifetimes, change.function, are_weights)
    return change._replace(function=function)


def _reshape_matmuls(loop: Loop, context: Context) -> tuple[Loop, Loop]:
    """`loop` as it runs best on its own, and in a wave."""
    # This copies weights, which may be partitioned, and which a budget in bytes has no room for.
    if context.auto_sharded or isinstance(context.memory_budget, int):
        return loop, loop
    loop = matmuls.separate(loop, context.platform)
    if context.platform != "gpu":
        return loop, loop
    loop = matmuls.merge(loop)
    joined = gates.join_sums(matmuls.merge_after(loop)) if loop.is_backward else loop
    alone = matmuls.align(loop)
    return alone, alone if joined is loop else matmuls.align(joined)
