"""Share a step's budget among its loops, and record what each one gets."""

from jaxopt_fuse._passes.budget.pairs import Loop
from jaxopt_fuse._passes.budget.plan import Plan, choose_plan, least_bytes, unmet_budget
from jaxopt_fuse._passes.record import Context, UserError


def allot(loops: list[Loop], context: Context) -> dict[Loop, Plan]:
    """Return a plan for each loop that is to be cut into blocks."""
    if not loops:
        context.declined(None, "found no scan that keeps residuals for a backward pass")
    budget = context.memory_budget
    shares = _shares(loops, budget) if isinstance(budget, int) else {}
    plans = {}
    for loop in loops:
        node, steps = loop.forward.node, loop.forward.length
        if loop.obstacle:
            context.declined(node, f"kept all {steps} steps of a scan: {loop.obstacle}")
        elif plan := choose_plan(loop.costs, shares.get(loop) or "sqrt"):
            plans[loop] = plan
            context.applied(node, _describe(loop, plan))
        else:
            reason = "they fit the budget" if shares else "checkpoints would take no less room"
            context.declined(node, f"kept all {steps} steps of a scan: {reason}")
    return plans


def _shares(loops: list[Loop], budget: int) -> dict[Loop, int]:
    """Give each loop the least it needs, and what is left in proportion to what it could use."""
    most = {loop: loop.costs.total(()) for loop in loops}
    least = {loop: most[loop] if loop.obstacle else least_bytes(loop.costs) for loop in loops}
    spare = budget - sum(least.values())
    if spare < 0:
        subject = (
            "this function's scan" if len(loops) == 1 else f"these {len(loops)} scans together"
        )
        notes = [f" One keeps every step, as {loop.obstacle}." for loop in loops if loop.obstacle]
        raise UserError(unmet_budget(budget, budget - spare, subject) + "".join(notes[:1]))
    wanted = max(1, sum(most.values()) - sum(least.values()))
    return {loop: least[loop] + spare * (most[loop] - least[loop]) // wanted for loop in loops}


def _describe(loop: Loop, plan: Plan) -> str:
    steps, residuals = loop.forward.length, sum(value.nbytes for value in loop.residuals)
    return (
        f"cut a scan of {steps} steps into blocks of {', then '.join(map(str, plan))}: it keeps "
        f"{residuals * plan[-1] // steps:,} bytes of residuals at a time instead of {residuals:,}"
    )
