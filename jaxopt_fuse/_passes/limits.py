"""The largest and the deepest program that the passes take."""

from jaxopt_fuse._ir import Graph, bodies
from jaxopt_fuse._scan.refusal import Refusal

MOST_OPERATIONS = 1_000_000  # with those of a body counted once for each node that holds it
# Each level costs a pass some frames of Python's stack, and a trace of the levels inside it.
DEEPEST = 32


def why_too_large(graph: Graph) -> Refusal | None:
    """The limit that `graph` is over, if any. It stops counting at the first."""
    pending, count = [(graph, 0)], 0
    while pending:
        body, depth = pending.pop()
        count += len(body.nodes)
        if count > MOST_OPERATIONS:
            return Refusal("too-large", f"it has over {MOST_OPERATIONS:,} operations")
        if depth > DEEPEST:
            return Refusal("too-deep", f"its loops, branches and calls nest over {DEEPEST} deep")
        pending += ((inner, depth + 1) for node in body.nodes for inner in bodies(node))
    return None
