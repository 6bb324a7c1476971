"""The `masks` pass: masking that was written one slice at a time becomes one fused select.

If step `i` reads and writes only slice `i`, the steps are independent, and one step's operations
can run on all slices at once (`steps`). The steps may be a scan's (`scans`) or those of a Python
loop (`chains`, `rolling`). Constant fills of ragged windows become a select directly (`fills`).
"""

from jaxopt_fuse._ir import Editor, Graph, rewrite_bodies
from jaxopt_fuse._passes.masks.chains import rewrite_unrolled
from jaxopt_fuse._passes.masks.fills import rewrite_fills
from jaxopt_fuse._passes.masks.host import HostValues
from jaxopt_fuse._passes.masks.scans import rewrite_loops
from jaxopt_fuse._passes.record import Context


def run(graph: Graph, context: Context) -> Graph:
    """Rewrite the serial masking in `graph`, innermost loops first."""
    graph = rewrite_bodies(graph, lambda body: run(body, context))
    for rewrite in (rewrite_loops, rewrite_fills, rewrite_unrolled):
        editor = Editor(graph)
        rewrite(editor, HostValues(), context)
        graph = editor.finish()
    return graph
