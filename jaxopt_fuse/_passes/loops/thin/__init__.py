"""Leaves in a loop only its recurrence, and shrinks what it stores for its backward loop.

`steps` and `indexing` put a step into its plainest form. `producers`, `invariants` and `residuals`
shrink what is stored. `terms`, `matmuls` and `gates` reshape a network's step, and `stages` divides
it into small loops and the work between them, which runs for all steps at once.
"""

import dataclasses
from typing import NamedTuple

from jaxopt_fuse._ir import nbytes
from jaxopt_fuse._passes.loops.analyse.network import has_weights, may_hold_weights, why_not_thinned
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.thin import gates, matmuls, residuals, terms
from jaxopt_fuse._passes.loops.thin.indexing import scan_indexed_arrays
from jaxopt_fuse._passes.loops.thin.invariants import unstack
from jaxopt_fuse._passes.loops.thin.producers import absorb_producers
from jaxopt_fuse._passes.loops.thin.stages import Plan, make_plan
from jaxopt_fuse._passes.loops.thin.steps import simplify_step
from jaxopt_fuse._scan.loop import Loop, find_loops
from jaxopt_fuse._scan.pairing import find_pairs
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import Target

__all__ = [
    "Candidate",
    "absorb_producers",
    "candidates",
    "scan_indexed_arrays",
    "simplify_step",
    "unstack",
]


class Candidate(NamedTuple):
    """A loop as the back ends see it.

    Attributes:
      loop: As the user wrote it, but for its residuals.
      plan: Its stages, if matmuls can leave it.
      kernel_plan: The same, as suits a generated kernel for each.
      merged: With as few matmuls as can be, for a kernel that takes all of it.
      refusal: Why it has no stages although it multiplies by weights.
    """

    loop: Loop
    plan: Plan | None = None
    kernel_plan: Plan | None = None
    merged: Loop | None = None
    refusal: Refusal | None = None


def candidates(site: Site) -> tuple[list[Candidate], Site]:
    """The scans of `site.graph` in order, and the site with the memory that thinning has freed."""
    pairs = find_pairs(site.graph)
    loops = find_loops(site.graph, pairs, site.context.auto_sharded)
    thins = "loops" in site.context.passes
    refusals = {x.node: why_not_thinned(x, site) for x in loops if thins and has_weights(x)}
    networks = {node for node, refusal in refusals.items() if refusal is None}
    loops = residuals.shrink_all(loops, pairs, networks, site)
    thinned = [loop for loop in loops if loop.node in networks]
    site = site._replace(around=site.around.with_gradient(site.graph, thinned))
    return [
        _plan(x, site) if x.node in networks else Candidate(x, refusal=refusals.get(x.node))
        for x in loops
    ], site


def _plan(loop: Loop, site: Site) -> Candidate:
    gathered, context = terms.gather(loop), site.context
    # Reshaping copies weights, which may be partitioned, or for which a budget may have no room.
    may_copy = not context.auto_sharded and not isinstance(context.memory_budget, int)
    plan = make_plan(_for_launches(gathered, site.target) if may_copy else gathered)
    merged = _for_kernels(gathered, site.target) if may_hold_weights(loop, site) else None
    # Differentiation makes such copies of the weights anyway.
    if not site.around.has_backward_loop and 2 * nbytes(plan.hoisted) > site.around.spare_for(loop):
        plan = make_plan(gathered)
        small = [value for value in plan.hoisted if value.size <= loop.width]
        plan, may_copy = dataclasses.replace(plan, hoisted=small), False
    kernel_plan = make_plan(merged, rows_apart=True) if may_copy and merged else plan
    return Candidate(loop, plan, kernel_plan, merged)


def _for_launches(loop: Loop, target: Target) -> Loop:
    loop = matmuls.separate(loop, target)
    return matmuls.align(matmuls.merge(loop)) if target.launches_loops else loop


def _for_kernels(loop: Loop, target: Target) -> Loop:
    loop = matmuls.merge(matmuls.separate(matmuls.widen(loop), target), always=True)
    return gates.join_sums(matmuls.merge_after(loop)) if loop.is_backward else loop
