"""The `budget` pass: keep checkpoints of a differentiated loop instead of every step's residuals.

The forward scan becomes a scan over blocks that keeps one carry for each. Each backward scan
becomes a scan over the same blocks, which runs a block forward again and then backward.
"""

from jaxopt_fuse._ir import Editor, Graph, rewrite_bodies
from jaxopt_fuse._passes.budget.allot import allot
from jaxopt_fuse._passes.budget.cut import cut
from jaxopt_fuse._passes.budget.pairs import Loop, find_loops
from jaxopt_fuse._passes.record import Context

__all__ = ["run"]


def run(graph: Graph, context: Context) -> Graph:
    """Fit the differentiated scans of `graph` into `context.memory_budget`."""
    found: dict[Graph, list[Loop]] = {}

    def survey(graph: Graph) -> Graph:
        found[graph] = find_loops(graph)
        return rewrite_bodies(graph, survey)

    survey(graph)
    plans = allot([loop for loops in found.values() for loop in loops], context)

    def rewrite(graph: Graph) -> Graph:
        editor = Editor(graph)
        # The bodies that `cut` makes were not surveyed, so no block is cut twice.
        for loop in found.get(graph, ()):
            if loop in plans:
                cut(editor, loop, plans[loop])
        return rewrite_bodies(editor.finish(), rewrite)

    return rewrite(graph) if plans else graph
