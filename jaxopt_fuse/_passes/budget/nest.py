"""All the differentiated loops of a function, and the function with those loops changed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax import lax

from jaxopt_fuse._ir import Editor, Graph, Scan, nbytes, rewrite_bodies
from jaxopt_fuse._passes.budget.cut import cut
from jaxopt_fuse._passes.budget.loops import Loop, find_loops
from jaxopt_fuse._passes.budget.plan import Plan
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.pairing import find_unpaired
from jaxopt_fuse._scan.refusal import Refusal


class LoopNest:
    """The scans that reverse mode left in `graph`, at any depth.

    Attributes:
      loops: The forward scans that could be paired with their backward scans.
      unpaired: The other backward scans. Their residuals come from where we cannot follow.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._found: dict[Graph, list[Loop]] = {}
        self._look(graph)
        self.loops = [loop for loops in self._found.values() for loop in loops]
        paired = {scan.node for loop in self.loops for scan in loop.scans}
        self.unpaired = list(find_unpaired(graph, paired))

    def cut(self, plans: Mapping[Loop, Plan], context: Context) -> Graph:
        """Return the graph with each loop cut as planned, and record what each one got."""
        self._record(plans, context)

        def edit(editor: Editor, loop: Loop) -> None:
            if plans.get(loop):
                cut(editor, loop, plans[loop])

        return self._edited(self.graph, edit) if any(plans.values()) else self.graph

    def without_loops(self) -> Graph:
        """Return a graph that is only good for measuring: each loop runs a single step."""

        def edit(editor: Editor, loop: Loop) -> None:
            for scan in loop.scans:
                if not scan.node.effects:
                    step = functools.partial(_first_step, scan)
                    results = editor.call(step, *scan.node.inputs, like=scan.node)
                    editor.replace(scan.node.outputs, results)

        return self._edited(self.graph, edit)

    def _look(self, graph: Graph) -> Graph:
        self._found[graph] = find_loops(graph, is_body=graph is not self.graph)
        return rewrite_bodies(graph, self._look)

    def _edited(self, graph: Graph, edit: Callable[[Editor, Loop], None]) -> Graph:
        editor = Editor(graph)
        # The bodies that an edit makes were not looked at, so no block is cut twice.
        for loop in self._found.get(graph, ()):
            edit(editor, loop)
        return rewrite_bodies(editor.finish(), lambda body: self._edited(body, edit))

    def _record(self, plans: Mapping[Loop, Plan], context: Context) -> None:
        if not self.loops and not self.unpaired:
            context.declined(
                None, "no-residuals", "found no scan that keeps residuals for a backward pass"
            )
        is_bounded = isinstance(context.memory_budget, int)
        needless = (
            Refusal("fits-budget", "they fit the budget")
            if is_bounded
            else Refusal("saves-nothing", "checkpoints would take no less room")
        )
        for loop in self.loops:
            node, steps = loop.forward.node, loop.forward.length
            if plans.get(loop):
                context.applied(node, "cut-into-blocks", _describe(loop, plans[loop]))
            else:
                reason = loop.obstacle or needless
                context.declined(node, reason.code, f"kept all {steps} steps of a scan: {reason}")
        for scan in self.unpaired:
            context.declined(
                scan.node,
                "unpaired",
                f"kept all {scan.length} steps of a scan: its backward pass reads no residuals "
                "straight from a forward scan that can be cut",
            )


def _describe(loop: Loop, plan: Plan) -> str:
    steps, residuals = loop.forward.length, nbytes(loop.residuals)
    return (
        f"cut a scan of {steps} steps into blocks of {', then '.join(map(str, plan))}: it keeps "
        f"{residuals * plan[-1] // steps:,} bytes of residuals at a time instead of {residuals:,}"
    )


def _first_step(scan: Scan, *operands: Any) -> list[Any]:
    consts, init, xs = scan.split_inputs(operands)
    once = dataclasses.replace(scan, length=1, unroll=1)
    carry, ys = scan.split_outputs(once.emit(*consts, *init, *(x[:1] for x in xs)))
    return [*carry, *(lax.broadcast(y[0], (scan.length,)) for y in ys)]
