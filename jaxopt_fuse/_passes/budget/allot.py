"""Propose a plan for each loop of a function, from the estimates alone."""

from typing import TypeAlias

from jaxopt_fuse._passes.budget.estimate import unpaired_bytes
from jaxopt_fuse._passes.budget.loops import Loop
from jaxopt_fuse._passes.budget.nest import LoopNest
from jaxopt_fuse._passes.budget.plan import Plan, choose_plan, leanest_plans, least_bytes

Plans: TypeAlias = dict[Loop, Plan]


def sqrt_plans(nest: LoopNest) -> Plans:
    """Return one level of blocks for each loop that gains from it."""
    return {loop: choose_plan(loop.costs, "sqrt") or () for loop in _free(nest)}


def deepening_plans(nest: LoopNest) -> list[Plans]:
    """Return the leanest plans with at most one level of blocks, at most two, and so on."""
    loops = _free(nest)
    levels = zip(*(leanest_plans(loop.costs) for loop in loops), strict=True)
    return [dict(zip(loops, plans, strict=True)) for plans in dict.fromkeys(levels)]


def estimated_least(nest: LoopNest) -> int:
    """Return the least that the loops need, if none of them reuses another's memory."""
    return sum(map(_least, nest.loops)) + sum(map(unpaired_bytes, nest.unpaired))


def shared_plans(nest: LoopNest, budget: int) -> Plans | None:
    """Give each loop the least it needs, and what is left in proportion to what it could use."""
    spare = budget - estimated_least(nest)
    if spare < 0:
        return None
    least = {loop: _least(loop) for loop in _free(nest)}
    wanted = {loop: loop.costs.total(()) - least[loop] for loop in least}
    total = max(1, sum(wanted.values()))
    return {
        loop: choose_plan(loop.costs, least[loop] + spare * wanted[loop] // total) or ()
        for loop in least
    }


def _free(nest: LoopNest) -> list[Loop]:
    return [loop for loop in nest.loops if not loop.obstacle]


def _least(loop: Loop) -> int:
    return loop.costs.total(()) if loop.obstacle else least_bytes(loop.costs)
