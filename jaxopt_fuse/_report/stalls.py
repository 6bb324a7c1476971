"""The places in a graph where an accelerator may have to wait for the host."""

from collections.abc import Iterator

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._report.findings import Stall

_CALLBACKS = {
    "debug_callback": "jax.debug.callback",
    "debug_print": "jax.debug.print",
    "io_callback": "io_callback",
    "pure_callback": "jax.pure_callback",
}


def find_stalls(graph: ir.Graph) -> Iterator[Stall]:
    for node in ir.walk(graph):
        if _is_callback(node):
            name = _CALLBACKS.get(node.op, node.op)
            yield _stall("callback", node, f"`{name}` runs Python while the device waits")
        elif node.op == "while":
            yield _stall("while", node, "the trip count is data: a GPU reports back on every trip")
        elif node.op == "cond" and node.params.get("branches_platforms") is None:
            yield _stall("cond", node, "a GPU sends the predicate to the host to pick a branch")


def find_reports(graph: ir.Graph) -> Iterator[ir.Node]:
    """The user's callbacks that only report values, which the function could return instead.

    One in a branch or a `while` loop is left out: it may never run, as an error's does not.
    """
    for node in graph.nodes:
        if _is_callback(node):
            is_used = any(map(graph.use_count, node.outputs))
            if not is_used and ir.is_written_by_user(node):
                yield node
        elif node.op not in ("cond", "while"):
            for body in ir.bodies(node):
                yield from find_reports(body)


def _is_callback(node: ir.Node) -> bool:
    return node.op in _CALLBACKS or node.op.endswith("_callback")


def _stall(kind: str, node: ir.Node, message: str) -> Stall:
    return Stall(kind, message, ir.source_line(node))


def loop_steps(graph: ir.Graph) -> int:
    """How many steps the innermost loops of `graph` take in all. A `while` counts as one."""
    total = 0
    for node in graph.nodes:
        inside = sum(map(loop_steps, ir.bodies(node)))
        if node.op in ("scan", "while"):
            inside = node.params.get("length", 1) * max(inside, 1)
        total += inside
    return total
