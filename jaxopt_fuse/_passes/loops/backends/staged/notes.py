"""What the record says about a thinned loop."""

from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._passes.loops.backends.staged.execute import Schedule
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._scan.loop import Loop


def describe(original: Loop, plan: Plan, schedule: Schedule) -> str:
    parts = what_moved(original, plan)
    if schedule.block < original.length:
        parts.append(f"it runs in blocks of {schedule.block} steps to bound memory")
    if schedule.unroll != original.scan.unroll:
        parts.append(f"it is unrolled {schedule.unroll} times")
    return "; ".join(parts)


def what_moved(original: Loop, plan: Plan) -> list[str]:
    before = [node for node in original.body.nodes if node.op in MATMULS]
    after = [n for n in plan.loop.body.nodes if n.op in MATMULS and plan.loop.is_recurrent(n)]
    parts = [f"a scan of {original.length} steps keeps {len(after)} of its {len(before)} matmuls"]
    if len(after) == len(before):
        parts = [f"a scan of {original.length} steps keeps only its recurrence"]
    if plan.sums.terms:
        parts.append(f"{len(plan.sums.terms)} carries are summed after it")
    if len(plan.stages) > 1:
        parts.append(f"it is split into {len(plan.stages)} loops")
    return parts
