"""The `loops` pass. Every scan goes one way through it.

1. `analyse` finds what depends on what in its body, and what memory there is around it.
2. `thin` leaves in the loop only its recurrence, and shrinks what it stores for a gradient.
3. `choose` asks each of `backends` for a price or a refusal, and records the verdict.
4. The function of the cheapest offer is traced in place of the scan.
"""

import dataclasses

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops import thin
from jaxopt_fuse._passes.loops.analyse.surroundings import Site, Surroundings
from jaxopt_fuse._passes.loops.backends.offer import Offer
from jaxopt_fuse._passes.loops.choose import choose
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.loop import holds_scan


def run(graph: ir.Graph, context: Context) -> ir.Graph:
    if not holds_scan(graph):
        return graph
    graph = thin.unstack(graph, context)
    return _rewrite(graph, context, Surroundings.of(graph))


def _rewrite(graph: ir.Graph, context: Context, around: Surroundings) -> ir.Graph:
    if not holds_scan(graph):
        return graph
    graph = _rewrite_bodies(ir.open_calls(graph), context, around)
    candidates, site = thin.candidates(Site(graph, context, around))
    return _emit(graph, choose(candidates, site))


def _rewrite_bodies(graph: ir.Graph, context: Context, around: Surroundings) -> ir.Graph:
    loops = [node for node in graph.nodes if node.op in ("scan", "while")]
    steps = {body for node in loops for body in ir.bodies(node)}

    def rewrite(body: ir.Graph) -> ir.Graph:
        repeated = around.repeated or body in steps
        return _rewrite(body, context, dataclasses.replace(around, nested=True, repeated=repeated))

    return ir.rewrite_bodies(graph, rewrite)


def _emit(graph: ir.Graph, offers: list[Offer]) -> ir.Graph:
    editor = ir.Editor(graph)
    traced: dict[ir.Value, ir.Value] = {}  # for new residuals, which no node computed until now
    for offer in offers:
        operands = [x if x.node else traced.get(x, x) for x in offer.operands]
        results = [value for loop in offer.loops for value in loop.results]
        arrays = editor.call(offer.function, *operands, like=offer.loops[0].node)
        traced.update(zip(results, arrays, strict=True))
        original = [value for value in results if value.node is not None]
        editor.replace(original, [traced[value] for value in original])
    return editor.finish()
