"""The `loops` pass: leaves in each recurrent network's scan only its recurrence.

`residuals` shrinks what a forward scan stores, `matmuls` splits and merges the recurrent matmuls,
`plan` divides the body into small loops and the work between them, `costs` decides how many steps
fit in memory at once, and `execute` writes the result. Other scans may have their `carries` packed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._passes.loops import carries, costs, matmuls, residuals
from jaxopt_fuse._passes.loops.costs import Surroundings
from jaxopt_fuse._passes.loops.execute import Schedule, execute
from jaxopt_fuse._passes.loops.lifetimes import with_short_lifetimes
from jaxopt_fuse._passes.loops.loop import Loop, nbytes
from jaxopt_fuse._passes.loops.plan import Plan, make_plan
from jaxopt_fuse._passes.record import Context

_Function = Callable[..., list[Any]]  # from a loop's operands to its results


def run(graph: ir.Graph, context: Context) -> ir.Graph:
    return _rewrite(graph, context, Surroundings.of(graph))


def _rewrite(graph: ir.Graph, context: Context, around: Surroundings) -> ir.Graph:
    if not any(node.op == "scan" for node in ir.walk(graph)):
        return graph
    inside = dataclasses.replace(around, nested=True)
    graph = ir.rewrite_bodies(_open_calls(graph), lambda body: _rewrite(body, context, inside))

    scans = [
        Loop.of(node, graph, context.auto_sharded) for node in graph.nodes if node.op == "scan"
    ]
    networks = [loop for loop in scans if _is_network(loop, graph, context)]
    changes = [(loop, _packed(loop, context, around)) for loop in scans if loop not in networks] + [
        (loop, _rearranged(loop, graph, context, around))
        for loop in _shrink_residuals(networks, graph, context)
    ]

    editor = ir.Editor(graph)
    traced: dict[ir.Value, ir.Value] = {}  # for new residuals, which no node computed until now
    for loop, function in changes:
        if function is not None:
            operands = [x if x.node else traced.get(x, x) for x in loop.operands]
            results = editor.call(function, *operands, like=loop.node)
            traced.update(zip(loop.results, results, strict=True))
            original = [value for value in loop.results if value.node is loop.node]
            editor.replace(original, [traced[value] for value in original])
    return editor.finish()


def _open_calls(graph: ir.Graph) -> ir.Graph:
    """The forward pass of a checkpointed layer leaves its scan in a call that means nothing."""
    editor = ir.Editor(graph)
    for node in graph.nodes:
        if node.op in ("closed_call", "eval_jaxpr") and not node.effects:
            (body,) = ir.bodies(node)
            if any(inner.op == "scan" for inner in body.nodes):
                editor.replace(node.outputs, editor.inline(body, *node.inputs))
    return editor.finish()


def _is_network(loop: Loop, graph: ir.Graph, context: Context) -> bool:
    if not costs.has_weights(loop):
        return False
    reason = costs.objection(loop, graph, context)
    if reason is not None:
        context.declined(loop.node, f"left the matmuls in a scan of {loop.length} steps: {reason}")
    return reason is None


def _packed(loop: Loop, context: Context, around: Surroundings) -> _Function | None:
    if loop.node.effects:
        return None
    buckets = carries.choose_buckets(loop, around.spare, only_given=context.auto_sharded)
    if not buckets:
        return None
    leaves = sum(map(len, buckets))
    context.applied(loop.node, f"packed {leaves} leaves of a scan's carry into {len(buckets)}")
    return functools.partial(carries.run_packed, loop, buckets)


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


def _rearranged(
    loop: Loop, graph: ir.Graph, context: Context, around: Surroundings
) -> _Function | None:
    plan = make_plan(_reshape_matmuls(loop, context))
    spare = around.spare_for(loop)
    if not around.has_backward_loop:  # differentiation makes such copies of the weights anyway
        if 2 * nbytes(plan.hoisted) > spare:
            plan = make_plan(loop)
            small = [value for value in plan.hoisted if value.size <= loop.width]
            plan = dataclasses.replace(plan, hoisted=small)
        spare -= nbytes(plan.hoisted)
    schedule = costs.choose_schedule(plan, graph, spare, context.platform)
    if schedule is None:
        context.declined(
            loop.node,
            f"left the matmuls in a scan of {loop.length} steps: running even two steps' at once "
            "would take too much memory",
        )
        return loop.as_scan().emit if loop.freed else None
    context.applied(loop.node, _describe(loop, plan, schedule))
    function = functools.partial(execute, plan, schedule)
    if context.platform == "gpu" and loop.is_on_one_device:
        return functools.partial(with_short_lifetimes, loop, function)
    return function


def _reshape_matmuls(loop: Loop, context: Context) -> Loop:
    # This copies weights, which may be partitioned, and which a budget in bytes has no room for.
    if context.auto_sharded or isinstance(context.memory_budget, int):
        return loop
    loop = matmuls.separate(loop)
    return matmuls.align(matmuls.merge(loop)) if context.platform == "gpu" else loop


def _describe(original: Loop, plan: Plan, schedule: Schedule) -> str:
    before = [node for node in original.body.nodes if node.op in MATMULS]
    after = [n for n in plan.loop.body.nodes if n.op in MATMULS and plan.loop.is_recurrent(n)]
    parts = [f"a scan of {original.length} steps keeps {len(after)} of its {len(before)} matmuls"]
    if len(after) == len(before):
        parts = [f"a scan of {original.length} steps keeps only its recurrence"]
    if plan.sums.terms:
        parts.append(f"{len(plan.sums.terms)} carries are summed after it")
    if len(plan.stages) > 1:
        parts.append(f"it is split into {len(plan.stages)} loops")
    if schedule.block < original.length:
        parts.append(f"it runs in blocks of {schedule.block} steps to bound memory")
    if schedule.unroll != original.scan.unroll:
        parts.append(f"it is unrolled {schedule.unroll} times")
    return "; ".join(parts)
