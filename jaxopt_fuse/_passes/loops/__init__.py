"""The `loops` pass: leaves in each recurrent network's scan only its recurrence.

`residuals` shrinks what a forward scan stores, `matmuls` splits and merges the recurrent matmuls,
`plan` divides the body into small loops and the work between them, `costs` decides how many steps
fit in memory at once, and `execute` writes the result.
"""

import functools
from typing import Any

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._passes.loops import costs, matmuls, residuals
from jaxopt_fuse._passes.loops.execute import Schedule, execute
from jaxopt_fuse._passes.loops.loop import Loop, nbytes
from jaxopt_fuse._passes.loops.nesting import rewrite_checkpoints
from jaxopt_fuse._passes.loops.plan import Plan, make_plan
from jaxopt_fuse._passes.record import Context


def run(graph: ir.Graph, context: Context) -> ir.Graph:
    return _rewrite(graph, context, nbytes(graph.inputs))


def _rewrite(graph: ir.Graph, context: Context, resident: int) -> ir.Graph:
    """`resident` is how many bytes the program is known to hold while `graph` runs."""
    if not any(node.op == "scan" for node in ir.walk(graph)):
        return graph
    inside = functools.partial(_rewrite, context=context, resident=resident)
    graph = rewrite_checkpoints(ir.rewrite_bodies(graph, inside), inside)

    loops = _shrink_residuals(_recurrent_networks(graph, context), graph, context)
    editor = ir.Editor(graph)
    traced: dict[ir.Value, ir.Value] = {}
    for loop in loops:
        function = _implementation(loop, graph, context, resident)
        if function is None:
            continue
        operands = [value if value.node else traced.get(value, value) for value in loop.operands]
        results = editor.call(function, *operands, like=loop.node)
        traced.update(zip(loop.results, results, strict=True))
        original = [value for value in loop.results if value.node is loop.node]
        editor.replace(original, [traced[value] for value in original])
    return editor.finish()


def _recurrent_networks(graph: ir.Graph, context: Context) -> list[Loop]:
    found = []
    for node in graph.nodes:
        if node.op == "scan" and costs.has_weights(loop := Loop.of(node, graph)):
            reason = costs.objection(loop, graph)
            if reason is None:
                found.append(loop)
            else:
                context.declined(node, f"left a scan of {loop.length} steps as it is: {reason}")
    return found


def _shrink_residuals(loops: list[Loop], graph: ir.Graph, context: Context) -> list[Loop]:
    position = {loop.node: index for index, loop in enumerate(loops)}
    loops = list(loops)
    for index in range(len(loops)):
        readers = {position.get(user, -1) for y in loops[index].ys for user in graph.users(y)}
        for later in sorted(readers - {-1}):
            forward, backward = loops[index], loops[later]
            pair = residuals.shrink(
                forward, backward, residuals.private_ys(forward, backward, graph)
            )
            if pair is not None:
                if context.platform == "gpu" and not context.auto_sharded:
                    pair = residuals.join(*pair)
                loops[index], loops[later] = pair
                context.applied(
                    forward.node,
                    f"cut what a scan stores for its backward pass from {nbytes(forward.ys):,} to "
                    f"{nbytes(pair[0].ys):,} bytes, by recomputing elementwise values",
                )
    return loops


def _implementation(loop: Loop, graph: ir.Graph, context: Context, resident: int) -> Any:
    """A function from the operands of `loop` to its results, or None to keep the scan."""
    reshaped = loop
    # Both copy weights, which a budget in bytes has no room for, and which may be partitioned.
    if not context.auto_sharded and not isinstance(context.memory_budget, int):
        reshaped = matmuls.separate(reshaped)
        if context.platform == "gpu":
            reshaped = matmuls.align(matmuls.merge(reshaped))
    plan = make_plan(reshaped)
    disposable = {x for x in loop.xs if _is_disposable(x, loop, graph)}
    schedule = costs.choose_schedule(plan, disposable, resident, context.platform)
    if schedule is None:
        context.declined(
            loop.node,
            f"left the matmuls in a scan of {loop.length} steps: running even two steps' at once "
            "would take too much memory",
        )
        return loop.as_scan().emit if loop.freed else None
    context.applied(loop.node, _describe(loop, plan, schedule))
    return functools.partial(execute, plan, schedule)


def _is_disposable(value: ir.Value, loop: Loop, graph: ir.Graph) -> bool:
    """Whether the memory of an operand is free once `loop` has read it."""
    others = set(graph.users(value)) - {loop.node}
    return not (others or value in graph.returned or value in graph.inputs)


def _describe(original: Loop, plan: Plan, schedule: Schedule) -> str:
    def count(loop: Loop, only_recurrent: bool) -> int:
        nodes = [node for node in loop.body.nodes if node.op in MATMULS]
        return sum(loop.is_recurrent(node) or not only_recurrent for node in nodes)

    parts = [
        f"kept {count(plan.loop, True)} of {count(original, False)} matmuls in a scan of "
        f"{original.length} steps"
    ]
    if plan.sums.terms:
        parts.append(f"summed {len(plan.sums.terms)} of its carries after it")
    if len(plan.stages) > 1:
        parts.append(f"split it into {len(plan.stages)} loops")
    if schedule.block < original.length:
        parts.append(f"ran the rest {schedule.block} steps at a time to bound memory")
    if schedule.unroll != original.scan.unroll:
        parts.append(f"unrolled it {schedule.unroll} times")
    return ", ".join(parts)
