"""The `loops` pass. Every scan goes one way through it.

1. `analyse` finds what depends on what in its body, and what memory there is around it.
2. `thin` leaves in the loop only its recurrence, and shrinks what it stores for a gradient.
3. `choose` asks each of `backends` for a price or a refusal, and records the verdict.
4. The function of the cheapest offer is traced in place of the scan.
"""

import dataclasses
from collections.abc import Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops import thin
from jaxopt_fuse._passes.loops.analyse.surroundings import Site, Surroundings
from jaxopt_fuse._passes.loops.backends import kernel
from jaxopt_fuse._passes.loops.backends.kernel.whiles import run_as_kernel
from jaxopt_fuse._passes.loops.choose import choose
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.refusal import Refusal

_LOOPS = "scan", "while"


def run(graph: ir.Graph, context: Context) -> ir.Graph:
    if not _holds_loop(graph):
        return graph
    graph = thin.unstack(graph, context)
    return _rewrite(graph, context, Surroundings.of(graph))


def _rewrite(graph: ir.Graph, context: Context, around: Surroundings) -> ir.Graph:
    if not _holds_loop(graph):
        return graph
    context = context.inside(graph)
    graph = thin.scan_indexed_arrays(ir.open_calls(graph), context)
    graph = _rewrite_bodies(thin.absorb_producers(graph, context), context, around)
    graph = _rewrite_whiles(Site(graph, context, around))
    candidates, site = thin.candidates(Site(graph, context, around))
    return _emit(candidates, site)


def _rewrite_bodies(graph: ir.Graph, context: Context, around: Surroundings) -> ir.Graph:
    """Inner loops go first. Those that no back end will see get their verdict here."""
    loop_of = {body: node for node in graph.nodes if node.op in _LOOPS for body in ir.bodies(node)}
    entered = set()

    def rewrite(body: ir.Graph) -> ir.Graph:
        entered.add(body)
        repeated = around.repeated or body in loop_of
        if body in loop_of:
            body = thin.simplify_step(body, loop_of[body], context)
        return _rewrite(body, context, dataclasses.replace(around, nested=True, repeated=repeated))

    rewritten = ir.rewrite_bodies(graph, rewrite)
    for node in graph.nodes:
        for body in (body for body in ir.bodies(node) if body not in entered):
            for inner in filter(lambda inner: inner.op in _LOOPS, ir.walk(body)):
                code, place = _obstacle(node)
                context.declined(inner, code, f"left a loop as it is: it is inside {place}")
    return rewritten


def _rewrite_whiles(site: Site) -> ir.Graph:
    """Of all the back ends, only a kernel can take a loop whose length is not known."""
    editor, context = ir.Editor(site.graph), site.context
    kernels = dataclasses.replace(context, pass_name=kernel.PASS)
    for node in (node for node in site.graph.nodes if node.op == "while"):
        if kernel.PASS in context.passes and site.target.architecture is not None:
            try:
                mapping, listing = run_as_kernel(editor, node, site)
            except Refusal as reason:
                kernels.declined(node, reason.code, f"made no kernel of a while loop: {reason}")
            else:
                note = f"ran a while loop as one kernel, with {mapping}"
                kernels.applied(node, "one-kernel", note, listing)
                continue
        message = "left a while loop as it is: its number of steps is known only at run time"
        context.declined(node, "unknown-length", message)
    return editor.finish()


def _obstacle(node: ir.Node) -> tuple[str, str]:
    """Why the bodies of `node` are not rewritten: a code, and what to call it."""
    if node.effects:
        return "has-effects", f"a {node.op} with side effects"
    if node.op == "remat2":
        return "checkpointed", "jax.checkpoint, and a gradient may yet be taken of it"
    if node.op in ("custom_jvp_call", "custom_vjp_call"):
        return "custom-gradient", "a function with a custom derivative"
    return "out-of-reach", f"a {node.op} that is kept whole"


def _holds_loop(graph: ir.Graph) -> bool:
    return any(node.op in _LOOPS for node in ir.walk(graph))


def _emit(candidates: Sequence[thin.Candidate], site: Site) -> ir.Graph:
    editor = ir.Editor(site.graph)
    traced: dict[ir.Value, ir.Value] = {}  # for new residuals, which no node computed until now
    for candidate in candidates:
        if (function := choose(candidate, site)) is None:
            continue
        loop = candidate.loop
        operands = [x if x.node else traced.get(x, x) for x in loop.operands]
        arrays = editor.call(function, *operands, like=loop.node)
        traced.update(zip(loop.results, arrays, strict=True))
        original = [value for value in loop.results if value.node is not None]
        editor.replace(original, [traced[value] for value in original])
    return editor.finish()
