"""The `masks` pass: masking that was written one slice at a time becomes one fused select.

If step `i` reads and writes only slice `i`, the steps are independent, and one step's operations
can run on all slices at once (`steps`). The steps may be a scan's (`scans`) or those of a Python
loop (`chains`, `rolling`). Constant fills of ragged windows become a select directly (`fills`).
"""

import dataclasses

from jaxopt_fuse._ir import Editor, Graph, Scan, open_calls, rewrite_bodies
from jaxopt_fuse._passes.masks.chains import rewrite_unrolled
from jaxopt_fuse._passes.masks.fills import rewrite_fills
from jaxopt_fuse._passes.masks.scans import may_mask, note_while, rewrite_scan
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.indices import HostValues


def run(graph: Graph, context: Context) -> Graph:
    """Rewrite the serial masking in `graph`, innermost loops first."""
    return _run(graph, HostValues(), context)


def _run(graph: Graph, host: HostValues, context: Context) -> Graph:
    graph = open_calls(graph, may_mask)
    scan_bodies = {Scan.of(node).body for node in graph.nodes if node.op == "scan"}
    graph = rewrite_bodies(graph, lambda body: body if body in scan_bodies else run(body, context))
    for rewrite in (_rewrite_loops, rewrite_fills, rewrite_unrolled):
        editor = Editor(graph)
        rewrite(editor, host, context)
        graph = editor.finish()
    return graph


def _rewrite_loops(editor: Editor, host: HostValues, context: Context) -> None:
    """Go through the scans in order: differentiation moves a body's indices into earlier ones."""
    for node in editor.graph.nodes:
        if node.op == "while":
            note_while(node, context)
        if node.op != "scan" or node.effects:
            continue
        scan = Scan.of(node)
        inner = host.inside(scan.body.inputs[: scan.num_consts], node.inputs[: scan.num_consts])
        rewritten = dataclasses.replace(scan, body=_run(scan.body, inner, context))
        if not rewrite_scan(editor, host, context, rewritten) and rewritten.body is not scan.body:
            editor.replace(node.outputs, editor.call(rewritten.emit, *node.inputs, like=node))
